"""The limits of csrc/core/limits.h that Python must know before it calls an op."""

MAX_ROWS = 1 << 48
MAX_IDS = (1 << 31) - 1
MAX_RAGGED_RANK = 64
MAX_SHARDS = 1 << 16
