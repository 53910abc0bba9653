"""Divides a model into the parts whose changes are tracked: tables, and dense tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.digests import digest_of
from .._base.torch_internals import is_saved_buffer
from .._tables.store import ROW_FORMATS, Holding, Store
from .._tables.table import Table, TorchTable
from ._stack_input import Stack

# A change carries each part's digest in the part's own type (None), and after rounding to each of
# these types, so that a served copy in a narrower type can be checked too.
PRECISIONS = (None, torch.float32, torch.float16, torch.bfloat16)
_KINDS = ("dense", "plain", "bitmap", "hashed")


class Part(NamedTuple):
    """A dense tensor or a table, whose changes are tracked as a unit.

    All plain tables in one of a stack's matrices form one part, which has a store for each table.
    """

    name: str
    like: Tensor  # the dense tensor itself, or a tensor with the table's width and type
    stores: Sequence[Store] = ()
    pooling: str = ""

    def shape(self) -> str:
        if not self.stores:
            return str(list(self.like.shape))
        sizes = [store.size for store in self.stores]
        return f"{'hashed' if None in sizes else sum(filter(None, sizes))} x {self.like.shape[1]}"

    def describe(self) -> str:
        return f"{self.shape()} {self.like.dtype}{self.pooling}"

    def together(self, read: Callable[[], Any]) -> Any:
        """Returns `read()`. For a sharded table, an error on any rank is raised on every rank."""
        doing = f"tracking the changes of {self.name}"
        return self.stores[0].table._together(doing, read) if self.stores else read()

    def holding(self) -> Holding:
        return self.stores[0].holding() if self.stores else Holding("dense", self.like)

    def digest(self) -> Tensor:
        """Returns the digest of the part's current values, as a vector of one int64.

        That reads the whole of a table, unless it is quantised.
        """
        if not self.stores:
            return torch.tensor([digest_of({"": self.like})], device="cpu")
        first, *others = (store.digest() for store in self.stores)
        return sum(others, first)


def _parts_of_stack(path: str, stack: Any) -> list[Part]:
    features_of: dict[str, list[object]] = {}
    for feature, columns in stack.columns.items():
        features_of.setdefault(stack.features[feature], []).append((feature, columns.start))
    parts, matrices = [], set(stack._read)
    for name in features_of.keys() & set(stack.tables):
        if (table := stack.tables[name])._row_index:
            matrices.discard(stack._slices[name].matrix)
            pooling = f" {table.mode} {table._row_index.settings.padding_key} {features_of[name]}"
            parts.append(_table_part(f"{path}.tables.{name}", [table], pooling))
    for i in matrices:
        pooling = f" mean {stack._layouts[stack._read.index(i)]}"
        parts.append(_table_part(f"{path}.weights.{i}", stack._tables_in(i), pooling))
    return parts


def _table_part(name: str, tables: Sequence[Table], pooling: str) -> Part:
    stores = [table._store() for table in tables]
    return Part(name, stores[0].weight, stores, pooling)


def _own_parts(path: str, module: Any) -> list[Part]:
    parts = _parts_of_stack(path, module) if isinstance(module, Stack) else []
    holds_rows: Sequence[str] = ()
    if isinstance(module, (Table, torch.nn.Embedding, torch.nn.EmbeddingBag)):
        weight = getattr(module, "weight", None)
        if isinstance(weight, Tensor) and not isinstance(weight, torch.nn.Parameter):
            raise TypeError(f"the weight of {path or 'model'} is computed, but must be a Parameter")
        table = module if isinstance(module, Table) else TorchTable(module)
        parts.append(_table_part(path, [table], f" {table.mode}" if table is module else ""))
        holds_rows = parts[-1].stores[0].tensor_names
    buffers = [b for b in module.named_buffers(recurse=False) if is_saved_buffer(module, b[0])]
    tensors = (*module.named_parameters(recurse=False), *buffers)
    return parts + [
        Part(f"{path}.{name}", each) for name, each in tensors if name not in holds_rows
    ]


def parts_of(model: torch.nn.Module) -> list[Part]:
    """Returns the model's parts, sorted by name. A compacted copy has the same names and shapes."""
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"the model is a {type(model).__name__}, but must be an eager Module")
    parts: list[Part] = []
    inside_stacks: set[torch.nn.Module] = set()
    for path, module in model.named_modules():
        if module not in inside_stacks:
            parts += _own_parts(path, module)
        if isinstance(module, Stack):
            holders = (getattr(module, name, None) for name in ("weights", "tables", "matrices"))
            inside_stacks.update(part for each in holders if each for part in each.modules())
    for part in parts:
        if part.like.is_meta or part.like.layout != torch.strided:
            raise ValueError(
                f"{part.name or 'the model'} is sparse or on the meta device, but changes need "
                "dense tensors that hold values"
            )
    return sorted(parts, key=lambda part: part.name)


def outline_of(parts: Sequence[Part]) -> int:
    """Returns a digest of the parts' names, shapes and pooling options."""
    return digest_of({}, "\n".join(f"{p.name!a} {p.shape()}{p.pooling}" for p in parts))


def printable_names(parts: Sequence[Part]) -> list[str]:
    """Returns the parts' names in ASCII, for the error messages of csrc/serving/receiver.h."""
    return [ascii(part.name)[1:-1] for part in parts]


def describe_parts(
    parts: Sequence[Part], digests: Sequence[Tensor], state: list[Tensor]
) -> list[int]:
    """Returns the parts as a flat list of the PartFields of csrc/serving/receiver.h.

    Those refer to tensors by their positions in `state`, to which any missing tensor is appended.
    """
    positions = {id(tensor): i for i, tensor in enumerate(state)}

    def position(tensor: Tensor) -> int:
        if positions.setdefault(id(tensor), len(state)) == len(state):
            state.append(tensor)
        return positions[id(tensor)]

    fields: list[int] = []
    for part, digest in zip(parts, digests, strict=True):
        own = part.holding()
        precision = PRECISIONS.index(own.rows.dtype) if own.rows.dtype in PRECISIONS else 0
        sizes = (part.like.shape[1], part.stores[0].size or 0) if part.stores else (0, 0)
        fields += _KINDS.index(own.kind), precision, ROW_FORMATS.index(own.row_format), *sizes
        fields += own.drops_zeros, own.may_grow, position(digest), position(own.rows)
        fields += [*map(position, own.indexes), 0, 0][:2]
    return fields
