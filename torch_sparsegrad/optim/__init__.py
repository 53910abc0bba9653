"""Optimizers that take dense, sparse and deferred gradients together."""

from ._adagrad import Adagrad
from ._clip import clip_grad_norm_
from ._ftrl import FTRL

__all__ = ["FTRL", "Adagrad", "clip_grad_norm_"]
