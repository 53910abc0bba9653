"""One generated call, how its inputs are drawn, and how its results are checked."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_sparsegrad  # noqa: F401

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
MODES = ("sum", "mean", "sqrt_n")
WIDTHS = (0, 1, 1, 2, 3, 4, 5, 8, 12, 16, 17, 33, 64, 100, 128, 131, 260)
_EPSILON = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

MAKERS = {}


def maker(*names):
    """Registers a function that generates calls of the named ops.

    If an op has several makers, a suffix after a space tells them apart, as in "_look_up a stack".
    """

    def register(make):
        for name in names:
            MAKERS[name] = lambda draw, name=name: make(draw, Sample(name))
        return make

    return register


class Draw:
    """Draws the random inputs of one call.

    `size` is "empty", "small", "hot" (one long bag, of one id), "many" (many bags) or "large".
    """

    def __init__(self, random, size=None, width=None, dtype=None):
        self.random, self.pick, self.between = random, random.choice, random.randint
        self.size = size or self.pick(["small"] * 27 + ["empty"] * 3 + ["hot", "many"])
        self.width = self.pick(WIDTHS) if width is None else width
        self.dtype = dtype or self.pick(FLOATS)
        self.sum_dtype = torch.float64 if self.dtype == torch.float64 else torch.float32
        self.index_dtype = self.pick([torch.int64, torch.int32])
        self._torch = torch.Generator().manual_seed(self.between(0, 2**30))

    def flag(self):
        return self.pick([False, True])

    def _random(self, function, *args):
        return function(*args, generator=self._torch, device="cpu").to(torch.get_default_device())

    def strided(self, tensor):
        """Returns a copy of `tensor`, often in memory that is not contiguous."""
        layout = self.pick(["plain", "plain", "spaced", "reversed", "offset"])
        if layout == "plain" or tensor.dim() == 0:
            return tensor.clone()
        if layout == "reversed":
            order = list(range(tensor.dim()))[::-1]
            return tensor.permute(order).contiguous().permute(order)
        if layout == "spaced":
            return tensor.new_zeros(len(tensor), 2, *tensor.shape[1:])[:, 1].copy_(tensor)
        return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    def values(self, *shape, dtype=None):
        return self.strided(self._random(torch.randn, shape).to(dtype or self.dtype))

    def positive(self, *shape, dtype=None):
        return self.strided((self._random(torch.rand, shape) + 0.5).to(dtype or self.dtype))

    def row_shape(self):
        shapes = [(self.width,)] * 2 + [()] * (self.width == 1)
        return self.pick(shapes + [(2, self.width // 2)] * (self.width % 2 == 0))

    def rows(self):
        return {"many": 700, "large": 30_000}.get(self.size) or self.between(1, 40)

    def lengths(self, multiple_of=1):
        bags = {"empty": self.between(0, 2), "many": 300, "large": 9_000}.get(self.size)
        bags = self.between(1, 7) if bags is None else bags
        bags += -bags % multiple_of
        longest = {"empty": 0, "large": 16}.get(self.size, 4)
        lengths = self._random(torch.randint, longest + 1, (bags,))
        if self.size in ("small", "many") and self.between(0, 3) == 0:
            # With bags of equal length, the kernels drop the offsets.
            lengths.fill_(self.pick([1, 1, 3, 40]))
        if self.size in ("hot", "large"):
            lengths[self.between(0, bags - 1)] = 4_500 if self.size == "hot" else 40_000
        return lengths

    def splits(self, multiple_of=1):
        lengths = self.lengths(multiple_of)
        return self.strided(
            torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(self.index_dtype)
        )

    def ids(self, rows, *shape):
        uniform = self._random(torch.rand, shape).double()
        ids = (uniform ** self.pick([1, 4]) * rows).long()
        if self.size in ("hot", "large"):
            hot = self._random(torch.rand, shape) < (0.98 if self.size == "hot" else 0.4)
            ids = torch.where(hot, self.between(0, rows - 1), ids)
        return self.strided(ids.to(self.index_dtype if rows < 2**31 else torch.int64))


def _changed(tensor, position, value):
    copy = tensor.clone(memory_format=torch.contiguous_format)
    copy.view(-1)[position] = value
    return copy


def kind_of_error(words):
    if " is outside [" in words:
        return IndexError
    return RuntimeError if re.search("out of memory|on one device", words) else ValueError


@dataclass
class Sample:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    expected: Any = None  # computes the results; for an in-place op, the written tensors
    written: tuple[str, ...] = ()
    slack: float = 1.0  # widens the tolerance, for long sums
    has_float32_steps: bool = False  # use float32's tolerance even for a float64 result
    spoilers: list = field(default_factory=list)
    # Converts `arguments` for ops that take several of them in one list.
    pack: Any = dict

    @property
    def op(self):
        return getattr(torch.ops.torch_sparsegrad, self.name.split()[0]).default

    def given(self, expected, **arguments):
        self.arguments, self.expected = arguments, expected
        leaves = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        self.slack = 1 + max(len(leaf) if leaf.dim() else 0 for leaf in leaves) / 20
        for name, value in arguments.items():
            first = value[0] if isinstance(value, list) and value else value
            if isinstance(first, torch.Tensor) and len(leaves) > 1 and name != "learning_rate":
                self.spoil(name, lambda tensor: tensor.to("meta"), "device")
        return self

    def run(self):
        result = self.op(**self.pack(self.arguments))
        results = [self.arguments[name] for name in self.written] if self.written else result
        return [leaf for leaf in tree_leaves(results) if leaf is not None]

    def assert_close(self, results, expected):
        assert len(results) == len(expected), self.name
        for got, want in zip(results, expected, strict=True):
            assert got.shape == want.shape, f"{self.name}: {got.shape} is not {want.shape}"
            if not got.is_floating_point():
                assert torch.equal(got.long(), want.long()), f"{self.name}: {got} is not {want}"
                continue
            want = want.double()
            summed = _EPSILON[torch.float32]
            if got.dtype == torch.float64 and not self.has_float32_steps:
                summed = _EPSILON[torch.float64]
            relative = max(_EPSILON[got.dtype], summed * (1 + self.slack / 1000))
            allowed = relative * (want.abs() + 1e-3) + summed * self.slack
            close = ((got.double() - want).abs() <= allowed) | (got == want.to(got.dtype))
            assert close.all(), f"{self.name}: {got[~close][:4]} is not {want[~close][:4]}"

    def check(self):
        expected = [leaf for leaf in tree_leaves(self.expected()) if leaf is not None]
        results = self.run()
        self.assert_close(results, expected)
        return results

    def check_spoiled(self, spoiler):
        """Calls the op with one bad argument. The error must say so, and no tensor may change."""
        name, change, pattern = spoiler
        value, arguments = self.arguments[name], dict(self.arguments)
        is_tensors = isinstance(value, list) and value and isinstance(value[-1], torch.Tensor)
        if pattern == "device" and isinstance(value, list):
            arguments[name] = [change(value[0]), *value[1:]]
        else:
            arguments[name] = [*value[:-1], change(value[-1])] if is_tensors else change(value)
        before = tree_map_only(torch.Tensor, torch.clone, self.arguments)
        try:
            self.op(**self.pack(arguments))
        except Exception as error:
            assert type(error) is kind_of_error(str(error)), f"{self.name}, {name}: {error!r}"
            assert re.search(pattern, str(error)), f"{self.name}, {name}: no {pattern!r} in {error}"
        else:
            raise AssertionError(f"{self.name} took a bad {name} ({pattern})")
        for old, new in zip(tree_leaves(before), tree_leaves(self.arguments), strict=True):
            assert not isinstance(old, torch.Tensor) or torch.equal(old, new), self.name

    # Each spoiler below makes a tensor argument invalid, or the last tensor of a list argument.

    def _last(self, name):
        value = self.arguments[name]
        return value[-1] if isinstance(value, list) else value

    def spoil(self, name, change, pattern):
        self.spoilers.append((name, change, pattern))
        return self

    def spoil_value(self, name, *values):
        for value in values:
            self.spoil(name, lambda _, value=value: value, re.escape(str(value)))
        return self

    def spoil_element(self, name, position, value, pattern):
        return self.spoil(name, lambda tensor: _changed(tensor, position, value), pattern)

    def spoil_ids(self, draw, name, limit, positions=None):
        ids = self._last(name)
        positions = range(ids.numel()) if positions is None else positions
        extremes = torch.iinfo(ids.dtype)
        for value in (-1, limit, extremes.min, extremes.max) if positions else ():
            if value <= extremes.max and not 0 <= value < limit:
                at = draw.pick(positions)
                pattern = rf"{name}(\[\d+\])?\[{at}\] = {value} is outside \[0, {limit}\)"
                self.spoil_element(name, at, value, pattern)
        return self.spoil(name, torch.Tensor.float, f"{name}.* is float32")

    def spoil_offsets(self, draw, name, closed=True):
        offsets = self._last(name)
        if len(offsets):
            self.spoil_element(name, 0, 1, rf"{name}.*\[0\] = 1")
            for value in (-1, torch.iinfo(offsets.dtype).max, torch.iinfo(offsets.dtype).min):
                at = draw.between(0, len(offsets) - 1)
                self.spoil_element(name, at, value, rf"{name}.*\[{at}\] = {value}")
        if closed and offsets[-1] > 0:
            self.spoil(name, lambda t: t.clamp(max=t[-1] - 1), f"{name}.* ends short")
            self.spoil(name, lambda tensor: tensor[:0], name)
        self.spoil(name, lambda tensor: tensor[None], f"{name}.* dimension")
        return self.spoil(name, torch.Tensor.double, f"{name}.* is float64")

    def spoil_type(self, *names):
        for name in names:
            self.spoil(name, torch.Tensor.bool, "bool")
        return self

    def spoil_length(self, *names, pattern=r"\d"):
        for name in names:
            self.spoil(name, lambda t: t.new_zeros(len(t) + 1, *t.shape[1:]), pattern)
        return self

    def spoil_writes(self, *names):
        """Adds spoilers for an in-place op: expanded tensors, and slots that share memory."""
        for name in names:
            tensor = self._last(name)
            if tensor.numel() and tensor.dim() and len(tensor) > 1:
                self.spoil(name, lambda t: t[:1].expand(t.shape), "share memory")
        first, second = self._last(names[-1]), self._last(names[-2]) if len(names) > 1 else None
        if (
            second is not None
            and first.numel()
            and (first.dtype, first.shape) == (second.dtype, second.shape)
        ):
            self.spoil(names[-1], lambda _: second, "share memory")
        return self
