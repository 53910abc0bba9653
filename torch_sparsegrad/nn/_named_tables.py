"""A ModuleDict for many tables with any names."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch.nn import Module, ModuleDict


class NamedTables(ModuleDict):
    """A ModuleDict that accepts any string as a table's name.

    torch refuses a key that has a dot, or that is an attribute, such as ``type`` or ``items``. Such
    a table is registered, and so saved, with ``__`` for each dot and a final ``_``.
    """

    def __init__(self, tables: Mapping[str, Module]) -> None:
        super().__init__()
        self._key_of: dict[str, str] = {}
        for name, table in tables.items():
            key = name
            while not _is_legal(key) or (key != name and (key in tables or hasattr(self, key))):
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
        return {name_of.get(key, key): table for key, table in super().items()}.items()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Splits the state dict by table in one pass, and arranges for each table to get its part.

        torch would scan all the keys once for each table, which takes quadratic time.
        """
        super()._load_from_state_dict(state, prefix, *rest)
        own: dict[str, dict[str, Any]] = {key: {} for key in super().keys()}  # noqa: SIM118
        for key in list(state):
            if (entries := own.get(key.removeprefix(prefix).partition(".")[0])) is not None:
                entries[key] = state.pop(key)
        keys_of: dict[Module, list[dict[str, Any]]] = {}  # a table may have several names
        for key, table in super().items():
            keys_of.setdefault(table, []).append(own[key])
        for table, shares in keys_of.items():
            vars(table)["_load_from_state_dict"] = partial(_load_own, table, shares, rest[2])


def _load_own(table: Module, entries: list[Any], missing: object, state: Any, *rest: Any) -> None:
    """Replaces a table's `_load_from_state_dict` for one load, to hand the table its entries.

    `missing` is that load's list of missing keys, by whose identity a later load is told apart.
    """
    state.update(entries.pop(0) if rest[3] is missing else {})
    if rest[3] is not missing or not entries:
        del vars(table)["_load_from_state_dict"]
    table_class: Any = type(table)
    table_class._load_from_state_dict(table, state, *rest)


_EMPTY = ModuleDict()


def _is_legal(key: str) -> bool:
    return bool(key) and "." not in key and not hasattr(_EMPTY, key) and key != "_key_of"
