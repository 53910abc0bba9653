"""The local halves of a sharded lookup. They run outside every compiler and exporter."""

from typing import NoReturn

import torch
from torch import Tensor

from .registration import fake, no_gradient, outside_autograd, without_results

_ROUTING = ("_route_features", "_route_stack", "_route_csr")
_ROUTED = ("_pool_answers_", "_sum_queries", "_drop_unused_keys")


@fake(*_ROUTING)
@fake(*_ROUTED, "_routed_weights_grad", any_device=(0,))
def _(*arguments: object) -> NoReturn:
    raise RuntimeError("a sharded lookup needs real ids and rows; it cannot run on the meta device")


@fake("_answer_queries")
def _(shards: list[Tensor], first_keys: object, keys: Tensor, lengths: Tensor | None) -> Tensor:
    return shards[0].new_empty((keys if lengths is None else lengths).shape[0], shards[0].shape[1])


@fake("_number_keys")
def _(keys: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    ids = keys.new_empty(keys.shape, dtype=torch.int64)
    return ids, ids.new_empty(keys.numel())


without_results("_normal_rows_")
no_gradient("_routed_weights_grad")
outside_autograd(*_ROUTING, *_ROUTED, "_answer_queries")
