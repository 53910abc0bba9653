"""Fake kernels for the ops on a hash table's index, and for checksums of rows."""

import torch
from torch import Tensor

from .registration import fake, needs_data, outside_autograd

fake("find_rows")(lambda slots, keys, padding_key: keys.new_empty(keys.shape, dtype=torch.int32))


@fake("find_keys")
def _(indexes: list[Tensor], feature_indexes: list[int], ids: Tensor, offsets: object) -> Tensor:
    return ids.new_empty(ids.shape, dtype=torch.int64 if min(feature_indexes) < 0 else torch.int32)


fake("_key_owners")(lambda keys, *rest: keys.new_empty(keys.shape, dtype=torch.int64))
needs_data("_list_keys", "_replace_keys_")


@fake("_row_checksums")
def _(table: Tensor, *rest: object) -> Tensor:
    return table.new_empty(table.shape[0], dtype=torch.int64)


outside_autograd("_row_checksums")
