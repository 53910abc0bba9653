"""Registers the ops that each rank runs in a sharded lookup, outside any compiler or exporter."""

from .registration import needs_data, no_gradient, outside_autograd, without_results

_ASKING = ("_route_features", "_route_stack", "_route_csr", "_number_keys", "_list_requests_")
_OWNING = ("_survey_tables", "_resolve_requests_", "_answer_queries_", "_resolve_queries")
_ROUTED = ("_pool_answers", "_sum_queries", "_drop_unused_keys")
needs_data(*_ASKING, *_OWNING, *_ROUTED, "_sample_digest", "_routed_weights_grad")
without_results("_normal_rows_")
no_gradient("_routed_weights_grad")
outside_autograd(*_ASKING, *_OWNING, *_ROUTED, "_sample_digest")
