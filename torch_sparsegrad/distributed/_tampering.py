"""Notices when something has treated a sharded table as if every rank held the same rows.

A broadcast or an average leaves all shards equal, so the ranks compare a sample of their rows.
Every lookup's status header carries a digest of one table's sample. An *audit* compares the samples
of all the lookup's tables, on lookups 1, 2, 4, 8 and so on, and when the digests newly coincide.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.library import ops
from .._gradient.deferred import DeferredGradient
from .._gradient.terms import term_of
from .._ranks.peers import Peers
from .._tables.table import Table

_SAMPLED_ROWS = 64
# How many distinct values must agree on all ranks to count as tampering. Training can make one
# sampled row equal on all ranks, but hardly three rows with different values.
_FEWEST_VALUES = 3
Sample = tuple[float, ...]


def _sampled_rows(table: Table) -> range:
    """Returns evenly spaced local rows that every rank's shard has."""
    own = table._own_rows()
    common = own.stop // own.step
    return range(0, common, common // _SAMPLED_ROWS + 1)


def _sample(table: Table) -> Sample:
    """Returns the first element of each sampled row."""
    weight, rows = table._rows_in(table._parameter().detach()), _sampled_rows(table)
    if weight.is_meta or weight.numel() == 0:
        return ()
    return tuple(weight[: rows.stop : rows.step, 0].tolist())


def digest_of(table: Table) -> Tensor:
    """Returns a hash of the sample, on the table's device, or 0 if its values are all equal."""
    rows = _sampled_rows(table)
    return ops._sample_digest(table._parameter(), table._first_row, len(rows), rows.step)


def _total(gradient: Tensor | None) -> float:
    return 0.0 if gradient is None else float(term_of(gradient).grad.sum(dtype=torch.float64))


class Report(NamedTuple):
    """One rank's view of a table at the last audit, and now."""

    old: Sample
    new: Sample
    trained: bool
    old_gradient: float
    new_gradient: float


class ShardHistory:
    """What a shard held when it was last known to be right."""

    def __init__(self, table: Table) -> None:
        self._known = _sample(table)
        self.common_digest = 0  # a digest that all ranks shared, and that an audit accepted
        self._lookups, self._trained = 0, False
        self._gradient: Tensor | None = None
        self._gradient_total = 0.0

    def is_due(self) -> bool:
        return self._lookups & (self._lookups + 1) == 0

    def saw_lookup(self) -> None:
        self._lookups += 1

    def saw_gradient(self, gradient: Tensor | None) -> None:
        """Notes that the shard is training, and keeps the gradient's sum if an audit is due.

        A deferred gradient needs no audit, as it refuses collectives itself.
        """
        self._trained = True
        if self.is_due() and not isinstance(gradient, DeferredGradient):
            self._gradient, self._gradient_total = gradient, _total(gradient)

    def report(self, table: Table) -> Report:
        totals = self._gradient_total, _total(self._gradient)
        return Report(self._known, _sample(table), self._trained, *totals)

    def accept(self, report: Report) -> None:
        self._known, self._trained = report.new, False
        self._gradient, self._gradient_total = None, 0.0


def _is_reduction(result: float, parts: Sequence[float]) -> bool:
    totals = sum(parts), sum(parts) / len(parts)
    return any(math.isclose(result, total, rel_tol=1e-3) for total in totals)


def _has_common_gradient(reports: Sequence[Report]) -> bool:
    """Returns whether the ranks' gradients have been summed or averaged since their delivery."""
    old, new = [r.old_gradient for r in reports], {r.new_gradient for r in reports}
    return len(set(old)) > 1 and len(new) == 1 and new != {0} and _is_reduction(new.pop(), old)


def _was_overwritten(reports: Sequence[Report]) -> bool:
    """Returns whether a broadcast or a reduction made the shards equal, given that they are."""
    common, olds = reports[0].new, [report.old for report in reports]
    rows = list(zip(common, zip(*olds, strict=False), strict=False))
    merged = {value for value, before in rows if len(set(before)) > 1}
    if any(report.trained for report in reports):
        return len(merged) >= _FEWEST_VALUES
    return bool(merged) and (common in olds or all(_is_reduction(*row) for row in rows))


def _was_filled_alike(reports: Sequence[Report], are_equal: bool) -> bool:
    """Returns whether every rank has written the same values into its shard.

    The write may cover only some rows, as `weight[1:].normal_()` does under one seed.
    """
    if any(report.trained or report.old == report.new for report in reports):
        return False
    olds = zip(*(report.old for report in reports), strict=False)
    news = zip(*(report.new for report in reports), strict=False)
    written = {new for old, new in zip(olds, news, strict=False) if new != old}
    all_alike = all(len(set(new)) == 1 for new in written)
    return are_equal or (all_alike and len(written) >= _FEWEST_VALUES)


def audit(tables: Sequence[Table], peers: Peers) -> None:
    """Raises on every rank if the tables' shards show signs of tampering. It is a collective."""
    own = [table._shard.history.report(table) for table in tables]
    for table, reports in zip(tables, zip(*peers.gather(own), strict=True), strict=True):
        name, common = f"sharded table #{table._shard.number}", reports[0].new
        are_equal = len(set(common)) > 1 and all(report.new == common for report in reports)
        if (are_equal and _was_overwritten(reports)) or _has_common_gradient(reports):
            raise RuntimeError(
                f"{name}, or its gradient, was broadcast or averaged over the ranks, though each "
                "holds other rows. Leave it out of that, as tsg.distributed.data_parallel does, "
                "and then load or initialise it again"
            )
        if _was_filled_alike(reports, are_equal):
            raise RuntimeError(
                f"every rank has written the same values into its rows of {name}, so ids in runs "
                f"of {peers.size} have equal rows. Use torch.nn.init on the weight itself, or "
                "reset_parameters(), or write each rank's own rows, whole[rank::world]"
            )
        table._shard.history.accept(reports[peers.rank])


def is_audit_due(tables: Sequence[Table]) -> bool:
    return any([table._shard.history.is_due() for table in tables])


def audit_if_asked(
    tables: Sequence[Table], peers: Peers, is_due: bool, digests: Sequence[int]
) -> None:
    """Counts a lookup, and audits the tables if an audit is due or the digests newly coincide.

    `digests` has each rank's digest of the first table.
    """
    first, common = tables[0]._shard.history, digests[0] if len(set(digests)) == 1 else 0
    if is_due or common not in (0, first.common_digest):
        audit(tables, peers)
        first.common_digest = common
    for table in tables:
        table._shard.history.saw_lookup()
