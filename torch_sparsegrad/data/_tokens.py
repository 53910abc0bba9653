"""libsvm, libffm and Vowpal Wabbit's text: a label, a weight, and a column of `Pairs`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ._rows import Rows, trimmed
from ._text import TextFile


class Tokens(TextFile):
    """A format with one example a line. The groups of a subclass's `_pattern` are the columns."""

    _names: tuple[str, ...]
    _pattern: str
    _form: str  # the pattern in words, for errors

    def columns(self) -> Sequence[str]:
        return self._names

    def label_and_weight(self) -> tuple[str | None, str | None]:
        return self.options.label or "label", self.options.weight or "weight"

    def _without_comments(self, lines: Any) -> Any:
        return pc.replace_substring_regex(lines, r"(?s)\s*#.*", "")

    def blocks(self) -> Iterator[Rows]:
        for cells, numbers, _ in self.lines():
            lines = self._without_comments(trimmed(cells).view(pa.large_binary()))
            is_filled = pc.binary_length(lines).to_numpy() > 0
            lines, numbers = lines.filter(is_filled), numbers[is_filled]
            parts = pc.extract_regex(lines, self._pattern)
            if parts.null_count:
                at = pc.index(parts.is_null(), True).as_py()
                text = lines[at].as_py()[:80].decode(errors="replace")
                raise self.error(numbers[at], f"{text!r} must have the form {self._form}")
            columns = dict(zip(self._names, map(trimmed, parts.flatten()), strict=True))
            columns["weight"] = pc.if_else(pc.equal(columns["weight"], ""), "1", columns["weight"])
            yield Rows.of(pa.table(columns), numbers)


class Libsvm(Tokens):
    _names = "label", "weight", "qid", "features"
    _start = r"^(?P<label>[^\s:]+)(?::(?P<weight>\S*))?(?:\s+qid:(?P<qid>\S*))?"
    _pattern = _start + r"(?P<features>(?:\s.*)?)$"
    _form = "label[:weight] index[:value] ..."


class Libffm(Libsvm):
    _pattern = Libsvm._start + r"(?P<features>(?:\s+[^\s:]+:[^\s:]+:\S+)*)$"
    _form = "label[:weight] field:index:value ..."


class VowpalWabbit(Tokens):
    """Vowpal Wabbit's text format, in which labels are optional.

    A tag starts with an apostrophe, or touches the first bar.
    """

    _names = "label", "weight", "tag", "features"
    _pattern = (
        r"^(?:(?P<label>[^\s|']+)\s+(?:(?P<weight>[^\s|']+)\s+)?)?"
        r"(?P<tag>'[^\s|]*\s*|[^\s|]*)(?P<features>\|.*)$"
    )
    _form = "[label [weight]] ['tag] |namespace name[:value] ..."

    def _without_comments(self, lines: Any) -> Any:
        return pc.replace_substring_regex(lines, r"(?s)^#.*", "")  # a name may hold a #

    @cached_property
    def _starts_with_label(self) -> bool:
        first = next((block for block in self.blocks() if block.size), None)
        return first is None or first.table["label"][0].as_py() != ""

    def label_and_weight(self) -> tuple[str | None, str | None]:
        label, weight = super().label_and_weight()
        has_labels = self.options.reads_labels and (self.options.label or self._starts_with_label)
        return label if has_labels else None, weight
