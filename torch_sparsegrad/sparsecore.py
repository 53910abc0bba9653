"""TensorFlow's SparseCore layout, for inputs and tables. docs/sparsecore.md describes it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _ops  # noqa: F401  (registers the fake kernels)
from ._base.library import ops
from ._base.limits import MAX_SHARDS

__all__ = ["CsrInput", "TableStack", "convert_to_csr", "shard_table", "unshard_table"]

_ALIGNMENT = 8


class CsrInput(NamedTuple):
    """One replica's packed input to the CSR ops, as `convert_to_csr` returns it.

    The entries are grouped into partitions, by core, minibatch and shard. ``row_pointers`` has the
    end of each partition. For each entry, the other three vectors have its sample within the core,
    its row within the shard, and its weight with the combiner folded in.
    """

    row_pointers: Tensor
    sorted_sample_ids: Tensor
    sorted_token_ids: Tensor
    sorted_gains: Tensor
    num_minibatches: int


class TableStack:
    """The layout of tables of one width that are stacked into one variable, and of their features.

    There is one shard for each core of each replica. Table ``k`` is rotated by
    ``k * num_sparsecores_per_device`` shards, as in TensorFlow.

    Args:
        table_rows: Each table's number of ids.
        feature_tables: The position of the table that each feature reads. By default each table has
            one feature.
        combiners: ``"sum"``, ``"mean"`` or ``"sqrt_n"``, for all tables or as a list for each.
        num_replicas: The number of devices.
        num_sparsecores_per_device: The number of cores of each device.
    """

    def __init__(
        self,
        table_rows: Sequence[int],
        feature_tables: Sequence[int] | None = None,
        *,
        combiners: str | Sequence[str] = "sum",
        num_replicas: int = 1,
        num_sparsecores_per_device: int,
    ) -> None:
        replicas, cores = num_replicas, num_sparsecores_per_device
        if replicas < 1 or cores < 1 or replicas * cores > MAX_SHARDS:
            raise ValueError(
                f"num_replicas is {replicas} and num_sparsecores_per_device is {cores}, but both "
                f"must be at least 1, and their product at most {MAX_SHARDS}"
            )
        if len(table_rows) == 0 or any(rows < 0 for rows in table_rows):
            raise ValueError(
                f"num_embeddings is {list(table_rows)}, but must be counts of rows: table_rows "
                "needs at least one entry, and none may be negative"
            )
        self._replicas, self._cores, self._shards = replicas, cores, replicas * cores
        self._table_rows = list(table_rows)
        self._feature_tables = list(
            range(len(table_rows)) if feature_tables is None else feature_tables
        )
        self._combiners = (
            [combiners] * len(table_rows) if isinstance(combiners, str) else list(combiners)
        )
        unit = _ALIGNMENT * self._shards
        self._tokens = [(rows + unit - 1) // unit * _ALIGNMENT for rows in table_rows]

    @property
    def rows_per_core(self) -> int:
        """The number of rows in one shard, padding included."""
        return sum(self._tokens)

    def convert_to_csr(
        self,
        ids: Sequence[Tensor],
        offsets: Sequence[Tensor],
        weights: Sequence[Tensor | None] | None = None,
        *,
        bucket_cuts: Sequence[int] = (),
    ) -> CsrInput:
        """Packs one replica's samples, as `sparsecore.convert_to_csr` does for one table.

        ``ids``, ``offsets`` and ``weights`` each have one entry for each feature.
        """
        gains = [None] * len(ids) if weights is None else weights
        tables = self._feature_tables, self._table_rows, self._combiners
        layout = self._replicas, self._cores, list(bucket_cuts)
        arrays = ops.convert_to_csr(ids, offsets, gains, *tables, *layout)
        return CsrInput(arrays[0], arrays[1], arrays[2], arrays[3], len(bucket_cuts) + 1)

    def _rows_on(self, by_shard: Tensor, table: int, remainder: int) -> Tensor:
        """Returns a view of the table's rows whose ids equal `remainder` modulo the shard count."""
        first = sum(self._tokens[:table])
        count = len(range(remainder, self._table_rows[table], self._shards))
        return by_shard[(remainder + table * self._cores) % self._shards, first : first + count]

    def shard(self, tables: Sequence[Tensor], padding_value: float = 0) -> Tensor:
        """Lays out ``[rows, dim]`` tables as ``[replicas, rows of a replica, dim]``.

        The rows that no id uses are filled with ``padding_value``.
        """
        shapes = [tuple(table.shape) for table in tables]
        row_shape = shapes[0][1:] if shapes else ()
        if shapes != [(rows, *row_shape) for rows in self._table_rows]:
            raise ValueError(
                f"the tables have shapes {shapes}, but must have one width and "
                f"{self._table_rows} rows"
            )
        by_shard = tables[0].new_full((self._shards, self.rows_per_core, *row_shape), padding_value)
        for k, table in enumerate(tables):
            for remainder in range(min(self._shards, len(table))):
                self._rows_on(by_shard, k, remainder).copy_(table[remainder :: self._shards])
        return by_shard.view(self._replicas, self._cores * self.rows_per_core, *row_shape)

    def unshard(self, shards: Tensor) -> list[Tensor]:
        """Inverts `shard`, and returns each table as ``[rows, dim]``."""
        expected = (self._replicas, self._cores * self.rows_per_core)
        if shards.shape[:2] != expected:
            raise ValueError(
                f"shards has shape {list(shards.shape)}, but {self._table_rows} rows on "
                f"{self._cores} core(s) a replica need it to start with {list(expected)}"
            )
        by_shard = shards.reshape(self._shards, self.rows_per_core, *shards.shape[2:])
        tables = [shards.new_empty(rows, *shards.shape[2:]) for rows in self._table_rows]
        for k, table in enumerate(tables):
            for remainder in range(min(self._shards, len(table))):
                table[remainder :: self._shards] = self._rows_on(by_shard, k, remainder)
        return tables

    def stack_activations(self, features: Sequence[Tensor]) -> Tensor:
        """Joins one ``[samples, dim]`` tensor for each feature, in the ops' order of rows."""
        per_core = self._per_core([len(feature) for feature in features])
        parts = [f.unflatten(0, (self._cores, n)) for f, n in zip(features, per_core, strict=True)]
        return torch.cat(parts, 1).flatten(0, 1)

    def unstack_activations(self, activations: Tensor, samples: Sequence[int]) -> list[Tensor]:
        """Inverts `stack_activations`. ``samples`` has each feature's number of samples."""
        per_core = self._per_core(samples)
        if len(activations) != sum(samples):
            raise ValueError(
                f"activations has {len(activations)} rows, but samples is {list(samples)}"
            )
        by_core = activations.unflatten(0, (self._cores, sum(per_core)))
        return [part.flatten(0, 1) for part in by_core.split(per_core, 1)]

    def _per_core(self, samples: Sequence[int]) -> list[int]:
        if len(samples) != len(self._feature_tables) or any(n % self._cores for n in samples):
            raise ValueError(
                f"the features have {list(samples)} samples, but there must be "
                f"{len(self._feature_tables)} of them, each a multiple of {self._cores}"
            )
        return [n // self._cores for n in samples]


def _one_table(rows: Sequence[int], replicas: int, cores: int, mode: str = "sum") -> TableStack:
    return TableStack(rows, combiners=mode, num_replicas=replicas, num_sparsecores_per_device=cores)


def convert_to_csr(
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None = None,
    *,
    num_embeddings: int,
    combiner: str = "sum",
    num_replicas: int = 1,
    num_sparsecores_per_device: int,
    bucket_cuts: Sequence[int] = (),
) -> CsrInput:
    """Packs one replica's samples of one table exactly as TensorFlow does, but never drops an id.

    Args:
        ids: A vector of all samples' ids, each below ``num_embeddings``.
        offsets: Where each sample starts in ``ids``, and then where the last one ends. The number
            of samples must be a multiple of ``num_sparsecores_per_device``.
        weights: A weight for each id, by default 1.
        combiner: ``"sum"``, ``"mean"`` or ``"sqrt_n"``, which is folded into the gains.
        num_replicas: The number of devices over which the table is sharded.
        num_sparsecores_per_device: The number of cores, and so of shards, of each device.
        bucket_cuts: Ascending numbers from 1 to 63, at which the ids' 64 buckets are split into
            minibatches.

    >>> ids, offsets = torch.tensor([5, 2]), torch.tensor([0, 2])
    >>> convert = tsg.sparsecore.convert_to_csr
    >>> csr = convert(ids, offsets, num_embeddings=8, num_sparsecores_per_device=1)
    >>> csr.row_pointers[0].item(), csr.sorted_token_ids[:2].tolist()
    (2, [2, 5])
    """
    stack = _one_table([num_embeddings], num_replicas, num_sparsecores_per_device, combiner)
    return stack.convert_to_csr([ids], [offsets], [weights], bucket_cuts=bucket_cuts)


def shard_table(
    table: Tensor, num_replicas: int, num_sparsecores_per_device: int, padding_value: float = 0
) -> Tensor:
    """Lays out a ``[rows, dim]`` table as ``[replicas, rows of a replica, dim]``.

    There are ``num_replicas * num_sparsecores_per_device`` shards, and id ``i`` goes to shard
    ``i % shards``. The table is first padded with ``padding_value`` to a multiple of ``8 * shards``
    rows.
    """
    stack = _one_table(table.shape[:1], num_replicas, num_sparsecores_per_device)
    return stack.shard([table], padding_value)


def unshard_table(shards: Tensor, num_embeddings: int, num_sparsecores_per_device: int) -> Tensor:
    """Inverts `shard_table`, and returns the ``[num_embeddings, dim]`` table."""
    if shards.dim() < 2:
        raise ValueError(f"shards has shape {list(shards.shape)}, but needs replicas and rows")
    return _one_table([num_embeddings], len(shards), num_sparsecores_per_device).unshard(shards)[0]
