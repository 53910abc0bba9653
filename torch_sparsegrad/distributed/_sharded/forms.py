"""A module's sharded form is a subclass of its class, so hooks and references to it stay valid."""

import copy
import functools
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from ..._base.torch_internals import is_exporting, outside_compiler, tracing_state
from ...nn._rewriting import require_replaceable
from .._peers import Peers

if TYPE_CHECKING:
    from torch.nn import Module as _Base
else:
    _Base = object


@functools.cache
def _sharded_class(mixin: type, plain: type) -> type:
    """The mixin goes before our own class, but after a user's subclass of that."""
    ours = next(kind for kind in plain.__mro__ if kind.__module__.startswith("torch_sparsegrad."))
    bases = (mixin, plain) if plain is ours else (plain, _sharded_class(mixin, ours))
    return type(f"Sharded{plain.__name__}", bases, {"_made_of": (mixin, plain)})


def give_form(module: torch.nn.Module, mixin: type) -> None:
    plain: type = type(module)
    module.__class__ = _sharded_class(mixin, plain)


def new_sharded(mixin: type, plain: type) -> object:
    """Pickles name this function, and the mixins."""
    kind: Any = _sharded_class(mixin, plain)
    return kind.__new__(kind)


def _refuse_export() -> NoReturn:
    raise RuntimeError(
        "a sharded module cannot be scripted, traced or exported; save the model, and use "
        "tsg.distributed.load_for_serving"
    )


class Collective(_Base):
    """A module whose lookup every rank makes. A bad input on one raises on all."""

    if TYPE_CHECKING:
        _made_of: tuple[type, Any]

        @property
        def _peers(self) -> Peers: ...

    @outside_compiler
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_exporting() or tracing_state() is not None:
            _refuse_export()
        self._check_world()
        with self._peers.sharing_errors():
            return super().forward(*args, **kwargs)

    def _check_world(self) -> None:
        built, now = self._peers, Peers(self._peers.group)
        if (built.rank, built.size) != (now.rank, now.size):
            raise RuntimeError(
                f"this table is shard {built.rank} of {built.size}, but runs on rank {now.rank} of "
                f"{now.size}; build it after init_process_group, and use it before "
                "destroy_process_group"
            )

    def __prepare_scriptable__(self) -> NoReturn:
        _refuse_export()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle cannot find a class that was made at run time."""
        if "_made_of" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return new_sharded, self._made_of, self.__getstate__()

    def _plain_class(self) -> Any:
        return self._made_of[1]

    def _plain_state(self) -> dict[str, Any]:
        """The attributes that it would have if it were not sharded."""
        return {k: v for k, v in self.__getstate__().items() if k not in _SHARDED_ONLY}

    def _stand_ins(self) -> dict[Any, Any]:
        """For each of its parts that holds a shard, a whole one on the meta device."""
        return {}


_SHARDED_ONLY = {"_peers", "_number", "average_gradients", "_lines"}
_SHARDED_ONLY |= {"_first_key", "_leads", "_aligned"}  # of a stack


def unsharded_outline(model: torch.nn.Module) -> torch.nn.Module:
    """A copy whose sharded tables are plain ones on the meta device, or else the model itself."""
    sharded = [module for module in model.modules() if isinstance(module, Collective)]
    if not sharded:
        return model
    for path, module in model.named_modules():
        if isinstance(module, Collective) and "_made_of" not in vars(type(module)):
            require_replaceable(path, module)  # as it becomes another class
    memo = {id(old): new for module in sharded for old, new in module._stand_ins().items()}
    memo |= {id(each): each._plain_class().__new__(each._plain_class()) for each in sharded}
    for module in sharded:
        vars(memo[id(module)]).update(copy.deepcopy(module._plain_state(), memo))
    return copy.deepcopy(model, memo)
