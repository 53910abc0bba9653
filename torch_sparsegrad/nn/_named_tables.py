"""A ModuleDict for tables with any names."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module, ModuleDict


class NamedTables(ModuleDict):
    """torch refuses a key that has a dot, or that is an attribute, such as ``type`` or ``items``.

    Such a table is registered, and so saved, with ``__`` for each dot and a final ``_``.
    """

    def __init__(self, tables: Mapping[str, Module]) -> None:
        super().__init__()
        self._key_of: dict[str, str] = {}
        for name, table in tables.items():
            key = name
            while not _is_legal(key) or (key != name and (key in tables or key in self._modules)):
                key = key.replace(".", "__") + "_"
            self._key_of[name] = key
            self.add_module(key, table)

    def __getitem__(self, name: str) -> Module:
        return super().__getitem__(self._key_of.get(name, name))

    def __setitem__(self, name: str, table: Module) -> None:
        super().__setitem__(self._key_of.get(name, name), table)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(self._key_of.pop(name, name))

    def __contains__(self, name: str) -> bool:
        return super().__contains__(self._key_of.get(name, name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> Any:
        return dict(self.items()).keys()

    def items(self) -> Any:
        name_of = {key: name for name, key in self._key_of.items()}
        return {name_of.get(key, key): table for key, table in self._modules.items()}.items()


_EMPTY = ModuleDict()


def _is_legal(key: str) -> bool:
    return bool(key) and "." not in key and not hasattr(_EMPTY, key) and key != "_key_of"


def named_tables(tables: Mapping[str, Module]) -> ModuleDict:
    return ModuleDict(tables) if all(map(_is_legal, tables)) else NamedTables(tables)
