"""Registers the private ops that apply an optimizer's update rule in place."""

from .registration import outside_autograd, without_results

without_results("_update_")
without_results("_csr_update_rows_", any_device=(3,))
outside_autograd("_update_", "_csr_update_rows_")
