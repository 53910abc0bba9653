"""The private ops that apply a rule in place."""

from .registration import fake, outside_autograd


@fake("_update_")
@fake("_csr_update_rows_", any_device=(3,))
def _(*args: object) -> None:
    return None


outside_autograd("_update_", "_csr_update_rows_")
