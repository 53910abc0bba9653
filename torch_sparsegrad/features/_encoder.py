"""From the columns of a batch to the ids of its features, in one op."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.library import ops
from .._base.torch_internals import outside_compiler
from .._ragged.ids import Ids
from ._functions import as_word
from ._kinds import Kind, Number, Pairs
from ._plan import Use, plan_of, uses_of

_MOST_SAMPLED = 1 << 18  # the most numbers of one feature that `fit` keeps


class _Fitted(torch.nn.Module):
    """One feature's median or boundaries. NaN means that `fit` has yet to find them."""

    values: Tensor

    def __init__(self, kind: Number) -> None:
        super().__init__()
        values = kind.boundaries or [math.nan] * ((kind.quantiles or 2) - 1)
        self.register_buffer("values", torch.tensor(values, dtype=torch.float64, device="cpu"))


class _Value(Number):
    """A feature for `fit`, whose "id" is the number's float64 bits, or NaN's if it is missing."""

    def _plan_words(self) -> tuple[object, ...]:
        return "value", self.decimal, 0


class _Sample:
    """Collects numbers: all of them while they are few, and then a uniform random sample."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []
        self._count, self._chance = 0, 1.0
        self._random = torch.Generator().manual_seed(0)

    def _thinned(self, numbers: Tensor, chance: float) -> Tensor:
        return numbers[torch.rand(len(numbers), generator=self._random, device="cpu") < chance]

    def add(self, numbers: Tensor) -> None:
        numbers = numbers[~numbers.isnan()]
        self._parts.append(numbers if self._chance == 1 else self._thinned(numbers, self._chance))
        self._count += len(self._parts[-1])
        while self._count > _MOST_SAMPLED:
            self._parts, self._chance = (
                [self._thinned(torch.cat(self._parts), 0.5)],
                self._chance / 2,
            )
            self._count = len(self._parts[0])

    def fitted(self, quantiles: int | None) -> Tensor:
        """Returns the boundaries between `quantiles` buckets, or for None the lower median.

        An empty sample gives zeros.
        """
        ordered = torch.cat(self._parts).sort().values
        ordered = ordered if len(ordered) else ordered.new_zeros(1)
        if quantiles is None:
            return ordered[(len(ordered) - 1) // 2][None]
        return ordered[torch.arange(1, quantiles, device="cpu") * len(ordered) // quantiles]


@contextmanager
def _naming_places(batch: Any) -> Iterator[None]:
    """Adds the file and the line to an error about a cell, if the batch came from a log."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not hasattr(type(batch), "_place"):
            raise
        found = re.fullmatch(r"(?s)(?:encode: )?(?:row (\d+): )?(.*)", str(error))
        assert found is not None
        raise type(error)(f"{batch._place(found[1] and int(found[1]))}: {found[2]}") from None


def _encode(
    batch: Any, uses: Mapping[str, Use], plan: str, fitted: list[Tensor]
) -> tuple[Tensor, Tensor | None, Tensor]:
    from ._cells import cells_of

    with _naming_places(batch):
        values, splits, weights = ops.encode(plan, fitted, *cells_of(batch, uses), True)
    return values, splits if len(splits) else None, weights


_uncompiled = outside_compiler(lambda function, *arguments: function(*arguments))


class Encoder(torch.nn.Module):
    """Turns the raw columns of a batch into `Ids`, which tables take as their input.

    The attribute ``columns`` lists the columns that the encoder reads.

    Args:
        features: Maps each feature's name to its kind: a `Category`, `Number`, `Time`, `Pairs` or
            `Cross`. The name is hashed into the feature's ids, so renaming a feature changes them.
        num_bins: Ids are in ``[0, num_bins)``. With 0 they are 64-bit keys, for hash tables.

    >>> kinds = {"city": tsg.features.Category(), "seen": tsg.features.Category(separator="|")}
    >>> ids = tsg.features.Encoder(kinds, 1000)({"city": ["Oslo", "Bern"], "seen": ["a|b", ""]})
    >>> ids["seen"].row_lengths().tolist(), tsg.nn.EmbeddingBag(1000, 4)(ids).shape
    ([2, 0], torch.Size([2, 4]))
    """

    __jit_ignored_attributes__ = ["features", "_uses"]  # noqa: RUF012
    _anchor: Tensor

    def __init__(self, features: Mapping[str, Kind], num_bins: int = 0) -> None:
        super().__init__()
        if not isinstance(features, Mapping) or not features:
            raise ValueError(f"features is {features!r}, but must map some names to their kinds")
        for name, kind in features.items():
            if not isinstance(name, str) or not isinstance(kind, Kind):
                raise TypeError(
                    f"features has {name!r}: {kind!r}, but must map a str to a Category(), "
                    "Number(), Time(part=...), Pairs() or Cross(...)"
                )
        if as_word("num_bins", num_bins, 2**63) < 0:
            raise ValueError(f"num_bins is {num_bins}, but must be at least 0")
        self.features, self.num_bins, self._names = dict(features), int(num_bins), list(features)
        self._plan = plan_of(features, self.num_bins)
        self._has_pairs = any(isinstance(kind, Pairs) for kind in features.values())
        self._uses = uses_of(features)
        self.columns = list(self._uses)
        numbers = {name: kind for name, kind in features.items() if isinstance(kind, Number)}
        self.fitted = torch.nn.ModuleDict({_key(n): _Fitted(kind) for n, kind in numbers.items()})
        self.register_buffer("_anchor", torch.empty(0, device="cpu"), persistent=False)
        self.to(torch.get_default_device())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows only a move to a real device. A new dtype or the meta device would alter ids."""
        device = fn(self._anchor.new_empty(1)).device
        return self if device.type == "meta" else super()._apply(lambda each: each.to(device))

    def fit(self, batches: Any) -> Self:
        """Finds the medians and quantiles of the `Number` features, and returns the encoder.

        ``batches`` is one batch, or an iterable of batches. Past 2^18 numbers of a feature, a
        random sample is used. A batch of `data.read` counts together with the other ranks' examples
        of the same step, so that all ranks find the same values.
        """
        wanted = {
            name: _Value(kind.column, quantiles=kind.quantiles, decimal=kind.decimal)
            for name, kind in self.features.items()
            if isinstance(kind, Number) and kind.boundaries is None
        }
        if not wanted:
            return self
        plan, samples, rows = plan_of(wanted, 0), {name: _Sample() for name in wanted}, 0
        for batch in _each_batch(batches):
            ids = Ids(*_encode(batch, uses_of(wanted), plan, [])[:2], None, list(wanted))
            rows += len(ids)
            for name, sample in samples.items():
                sample.add(ids[name].flat_values.view(torch.float64))
        if rows == 0:
            raise ValueError("batches has no example to fit the encoder to")
        for name, sample in samples.items():
            self._fitted_values(name).copy_(sample.fitted(wanted[name].quantiles))
        return self

    def _fitted_values(self, name: str) -> Tensor:
        return self.fitted[_key(name)].get_buffer("values")

    def pack(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Returns a batch's cells as a uint8 vector of their text, and a vector of splits.

        The cells go example by example, in the order of ``columns``, so there are
        ``examples * len(columns) + 1`` splits. Each item of a list ends in the byte 0x1f, and an
        empty list is that byte alone.
        """
        from ._cells import pack

        with _naming_places(batch):
            text, splits = pack(batch, self._uses)
        return text.to(self._anchor.device), splits.to(self._anchor.device)

    def forward(self, batch: Tensor, splits: Tensor | None = None) -> Ids:
        """Returns the `Ids` of a batch, on the encoder's device.

        ``batch`` is a batch of `data.read`, an Arrow table or record batch, a pandas or Polars
        frame, or a dict of columns. Alternatively, ``batch`` and ``splits`` are the two results of
        `pack`. Only that form can be scripted, exported and compiled.
        """
        fitted = torch.jit.annotate(list[Tensor], [])
        for each in self.fitted.values():
            fitted.append(each.values)
        may_omit_splits = True
        if not torch.jit.is_scripting():
            if not isinstance(batch, Tensor):
                return self._encode_batch(batch, fitted)
            may_omit_splits = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        if splits is None:
            raise TypeError("the encoder got bytes without their splits; pass both results of pack")
        # AOTInductor would lose an empty list, so `_anchor` stands in if nothing is fitted.
        positions, fitted = (
            list(range(len(self.columns))),
            fitted if len(fitted) else [self._anchor],
        )
        all_splits = torch.jit.annotate(list[Tensor | None], [splits])
        values, own_splits, weights = ops.encode(
            self._plan,
            fitted,
            [batch],
            all_splits,
            positions,
            len(self.columns),
            may_omit_splits,
        )
        is_even = may_omit_splits and own_splits.shape[0] == 0
        return Ids(
            values,
            None if is_even else own_splits,
            weights if self._has_pairs else None,
            self._names,
        )

    def _encode_batch(self, batch: Any, fitted: list[Tensor]) -> Ids:
        # As a decorator, outside_compiler would import the compiler.
        if torch.compiler.is_dynamo_compiling():
            return _uncompiled(self._encode_batch, batch, fitted)
        values, splits, weights = _encode(batch, self._uses, self._plan, [e.cpu() for e in fitted])
        ids = Ids(values, splits, weights if self._has_pairs else None, self._names)
        return ids if self._anchor.is_cpu else ids.to(self._anchor.device)

    def extra_repr(self) -> str:
        kinds = (f"{name!r}: {kind}" for name, kind in self.features.items())
        return "\n".join([*kinds, f"num_bins={self.num_bins}"])


def _key(name: str) -> str:
    """Returns a feature's key in a ModuleDict, which allows no dot and no attribute's name."""
    return "of_" + quote(name, safe="").replace(".", "%2E")


def _each_batch(batches: Any) -> Iterable[Any]:
    if hasattr(type(batches), "_whole_batches"):  # a log, whose position must stay where it is
        return batches._whole_batches()
    is_one = isinstance(batches, Mapping) or any(
        hasattr(batches, name) for name in ("columns", "column_names")
    )
    each = [batches] if is_one else batches
    return (batch._whole() if hasattr(type(batch), "_whole") else batch for batch in each)
