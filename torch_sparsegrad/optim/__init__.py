"""Optimizers that take dense, sparse and deferred gradients together."""

from . import _foreign  # noqa: F401  (it registers a hook)
from ._adagrad import Adagrad
from ._clip import clip_grad_norm_, clip_grad_value_
from ._ftrl import FTRL
from ._rowwise_adagrad import RowwiseAdagrad
from ._sgd import SGD
from ._sparse_adam import SparseAdam

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "RowwiseAdagrad",
    "SparseAdam",
    "clip_grad_norm_",
    "clip_grad_value_",
]
