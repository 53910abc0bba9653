"""The local halves of a sharded lookup. They run outside every compiler and exporter."""

from torch import Tensor

from .registration import fake, needs_data, no_gradient, outside_autograd, without_results

_ROUTING = ("_route_features", "_route_stack", "_route_csr")
_ROUTED = ("_pool_answers_", "_sum_queries", "_drop_unused_keys")
needs_data(*_ROUTING, *_ROUTED, "_routed_weights_grad")


@fake("_answer_queries")
def _(shards: list[Tensor], first_keys: object, keys: Tensor, lengths: Tensor | None) -> Tensor:
    return shards[0].new_empty((keys if lengths is None else lengths).shape[0], shards[0].shape[1])


without_results("_normal_rows_")
no_gradient("_routed_weights_grad")
outside_autograd(*_ROUTING, *_ROUTED, "_answer_queries")
