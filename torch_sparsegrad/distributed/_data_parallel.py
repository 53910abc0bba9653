"""DistributedDataParallel for models with tables."""

import copy
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .._base.bags import Bags
from .._base.library import ops
from .._base.memory import sum_dtype
from .._base.torch_internals import (
    hidden_from_ddp,
    hide_from_ddp,
    outside_compiler,
    pytree,
)
from .._gradient.deferred import terms_of
from .._gradient.forms import Form
from .._gradient.terms import Term, sum_terms, sum_to_dense
from .._ranks.peers import Peers, fingerprint
from .._ranks.wrappers import NoDenseLayers, WithTables
from .._tables.hash_table import HashTable
from .._tables.table import tables
from ..optim._base import RowOptimizer
from ._exchange.backward import BackwardPass, gradient_of

_NO_GRADIENT, _DENSE = -1, -2  # in place of a count of rows
_wrappers_built = itertools.count()


class _Replicas:
    """Averages replicated tables' gradients, and the dense layers' too when DDP is bypassed.

    DDP is bypassed when the user calls the model itself and not its wrapper. A backward pass signs
    up for the collectives as soon as it reaches the wrapper's output or any parameter, so whether
    the ranks meet depends neither on how the model was called nor on what it returned.
    """

    def __init__(self, model: torch.nn.Module, peers: Peers, sparse: Iterable[Tensor]) -> None:
        self.peers, self.number = peers, next(_wrappers_built)
        sharded: dict[Tensor, Peers] = {}
        self.replicated: dict[Tensor, bool] = {}  # maps each weight to whether it is fused
        self.keyed: dict[str, Any] = {}
        for path, table in tables(model).items():
            if table._shard:
                sharded[table._parameter()] = table._shard.peers
            elif isinstance(table, HashTable):
                self.keyed[path] = table
            elif table.sparse and isinstance(table._parameter(), torch.nn.Parameter):
                self.replicated[table._parameter()] = table.fused
        for parameter in sparse:
            self.replicated.setdefault(parameter, False)
        self.apart = {*self.replicated, *sharded, *(t._parameter() for t in self.keyed.values())}
        self._groups = list({each.name: each for each in sharded.values()}.values())
        hidden = {name.removeprefix(".") for name in hidden_from_ddp(model)}
        self.dense = [
            p for n, p in model.named_parameters() if p not in self.apart and n not in hidden
        ]
        self._unknown_to_ddp = [p for p in self.dense if not p.requires_grad]
        self._unwatched = [*self.replicated, *self.dense]
        self._wrapper: Callable[[], Any] = lambda: None
        # Whether any call of the wrapper since the last backward pass was outside no_sync. None if
        # the wrapper has not been called since then.
        self._syncs: bool | None = None
        self._has_finished = False  # whether a backward pass has ended since the last call began
        self._has_compared_seeds = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Replicas":
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        twin.number, twin._unwatched = next(_wrappers_built), [*twin.replicated, *twin.dense]
        return twin

    def require_frozen_keys(self) -> None:
        for path, table in self.keyed.items():
            if self.peers.size > 1 and table._parameter().requires_grad:
                raise TypeError(
                    f"{path or 'the model'} is a hash table that trains, whose replicas would give "
                    "their rows to different keys; freeze it, or call tsg.distributed.shard first"
                )

    def watch_parameters(self, wrapper: torch.nn.Module) -> None:
        """Hooks each parameter once. A frozen one cannot take a hook, so later calls try again."""
        self._wrapper, replicas = weakref.ref(wrapper), weakref.ref(self)

        def join(parameter: Tensor) -> None:
            if (alive := replicas()) is not None:  # the hooks outlive the wrapper
                alive._join()

        for parameter in self._unwatched:
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(join)
        self._unwatched = [each for each in self._unwatched if not each.requires_grad]

    @outside_compiler
    def before_call(self, wrapper: Any, inputs: object) -> None:
        self.require_frozen_keys()
        self._has_finished = False
        if getattr(wrapper, "is_joining", False):
            self.peers.meet(f"a call of model #{self.number} inside join()")
        elif isinstance(wrapper, WithTables) and wrapper.will_sync_module_buffers():
            self.peers.meet(f"the broadcast of the buffers of model #{self.number}")

    @outside_compiler
    def after_call(self, wrapper: Any, inputs: object, output: object) -> None:
        if not torch.is_grad_enabled():
            return
        self.watch_parameters(wrapper)
        # Under Lightning's manual optimisation, the backward pass ends inside the call.
        if not self._has_finished:
            self._syncs = bool(self._syncs) or wrapper.require_backward_grad_sync
        for tensor in _tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda grad: self._join())

    def _join(self) -> None:
        """Schedules this model's collectives for the end of the running backward pass, once."""
        backward, wrapper = BackwardPass.current(), self._wrapper()
        if self.number in backward.afterwards:
            return
        is_bypassed = self._syncs is None
        syncs = self._syncs or (
            is_bypassed and getattr(wrapper, "require_backward_grad_sync", True)
        )
        syncs = syncs and self.peers.size > 1 and dist.is_initialized()
        dense = [
            p for p in (self.dense if is_bypassed else self._unknown_to_ddp) if p.requires_grad
        ]
        averaged = [*self.replicated, *dense] if syncs else []
        backward.afterwards[self.number] = partial(self._finish, averaged, syncs)
        for peers in self._groups if syncs or not is_bypassed else ():
            backward.join(peers)
        if syncs and isinstance(wrapper, WithTables):
            # DDP's own collectives have no status header, so they would hang if a rank were out of
            # step. Meeting first turns that hang into an error.
            self.peers.meet(f"the start of a backward pass, {_describe_call(is_bypassed)}")

    def _finish(self, averaged: list[Tensor], syncs: bool) -> None:
        self._syncs, self._has_finished = None, True
        if syncs and not self._has_compared_seeds:
            self._require_equal_rounding()
            self._has_compared_seeds = True
        if averaged:
            self._average(averaged)

    def _require_equal_rounding(self) -> None:
        """Raises if the ranks' optimizers round a replicated 16-bit weight with different seeds.

        Our optimizers round such weights stochastically, so replicas stay equal only under one
        seed.
        """
        narrow = [p for p in (*self.replicated, *self.dense) if p.dtype.itemsize == 2]
        if not narrow:
            return
        states = [optimizer.state for optimizer in list(RowOptimizer._alive)]
        own = [{state[p].get("seed") for state in states if p in state} for p in narrow]
        self.peers.meet("comparing the optimizers' seeds")
        for seeds in zip(*self.peers.gather(own), strict=True):
            if not set.intersection(*(held := [each for each in seeds if each] or [{None}])):
                raise RuntimeError(
                    f"the ranks round a replicated 16-bit parameter with the seeds {held}, so its "
                    "replicas would drift apart; give the optimizer one seed on all ranks, or none"
                )

    def _average(self, weights: list[Tensor]) -> None:
        """Replaces each weight's gradient with its mean over the ranks.

        Every rank adds the same rows in the same order, so the replicas stay bitwise equal.
        """
        peers = self.peers
        terms = peers.together(
            f"averaging {_describe(weights)}", lambda: list(map(_summed, weights))
        )
        sizes = [
            _NO_GRADIENT if table.grad is None else _DENSE if term.bags is None else len(term.grad)
            for table, term in zip(weights, terms, strict=True)
        ]
        sent = torch.tensor([sizes], device=weights[0].device)
        by_table = torch.cat(peers.gather_rows(sent, [1] * peers.size)).t().tolist()
        for table, term, counts in zip(weights, terms, by_table, strict=True):
            if _DENSE in counts:
                dense = sum_to_dense([term], table.shape).to(sum_dtype(table.dtype)) / peers.size
                table.grad = peers.add_up(dense).to(table.dtype)
            elif set(counts) != {_NO_GRADIENT}:
                counts = [max(count, 0) for count in counts]
                values = torch.cat(peers.gather_rows(term.grad / peers.size, counts))
                ids = torch.cat(peers.gather_rows(term.rows(), counts))
                form = Form(table.shape, table.dtype, True, self.replicated.get(table, False))
                table.grad = gradient_of(form, [Term(values, Bags(ids))])


def _describe(tensors: Sequence[Tensor]) -> str:
    shapes = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
    return f"{len(shapes)} tensors, whose shapes and types hash to {fingerprint(str(shapes)):x}"


def _describe_call(is_bypassed: bool) -> str:
    return "of the model itself" if is_bypassed else "of the model's wrapper"


def _summed(table: Tensor) -> Term:
    return sum_terms([] if table.grad is None else terms_of(table.grad), table)


def _tensors_in(output: object) -> Iterator[Tensor]:
    for leaf in pytree.tree_leaves(output):
        if isinstance(leaf, Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from _tensors_in(
                [getattr(leaf, field.name) for field in dataclasses.fields(leaf)]
            )


def own_to_each_rank(model: torch.nn.Module) -> list[str]:
    """Returns the names of the tensors that must not be broadcast: shards and hash tables."""
    own: set[Tensor] = set()
    for table in tables(model).values():
        if isinstance(table, HashTable):
            own.update(table._row_index.buffers())
        if table._shard or isinstance(table, HashTable):
            own.add(table._parameter())
    named = (
        model.named_parameters(remove_duplicate=False),
        model.named_buffers(remove_duplicate=False),
    )
    return [name for name, tensor in itertools.chain(*named) if tensor in own]


def data_parallel(
    model: torch.nn.Module, *, sparse_parameters: Iterable[Tensor] = (), **ddp_arguments: Any
) -> Any:
    """Wraps ``model`` like DistributedDataParallel, for any mix of dense layers and tables.

    Tables may be sharded or replicated. Replicated tables start from rank 0's weights and average
    their gradients, and a rank's loss may skip any table. The wrapper has ``module`` and
    ``no_sync``, even if the model has only tables or there is no process group. While the wrapper
    exists, every backward pass outside ``no_sync`` that reaches the model is a collective, even if
    the model was called directly.

    Args:
        model: The model, after `shard` if any of its tables are to be sharded.
        sparse_parameters: Other parameters whose gradients are row-sparse, such as those that
            `gather` reads.
        ddp_arguments: Keywords for DistributedDataParallel, such as ``process_group``.
    """
    peers = Peers.of_model(model, ddp_arguments.get("process_group"))
    replicas = _Replicas(model, peers, sparse_parameters)
    replicas.require_frozen_keys()
    for path, table in replicas.keyed.items() if peers.size > 1 else ():
        keys, rows = table.items()
        digest = int(ops._row_checksums(rows, keys, 0, 0).sum())
        peers.meet(f"data_parallel over the hash table {path}, whose items hash to {digest:x}")
    has_ddp = bool(peers.name) and any(p.requires_grad for p in replicas.dense)
    own = set(own_to_each_rank(model))
    buffers = [buffer for name, buffer in model.named_buffers() if name not in own]
    to_broadcast = [*replicas.replicated, *(() if has_ddp else (*replicas.dense, *buffers))]
    peers.meet(f"data_parallel over {_describe([*to_broadcast, *replicas.dense])}")
    wrapper: torch.nn.Module
    if has_ddp:
        named = model.named_parameters(remove_duplicate=False)
        names = [name for name, parameter in named if parameter in replicas.apart]
        with hide_from_ddp(model, [*names, *own]):
            kind = WithTables if replicas.apart else DistributedDataParallel
            wrapper = kind(model, **ddp_arguments)
    else:
        wrapper = NoDenseLayers(model)
    vars(wrapper)["peers"] = peers
    for tensor in to_broadcast:
        peers.broadcast(tensor)
    wrapper.register_forward_pre_hook(replicas.before_call)
    wrapper.register_forward_hook(replicas.after_call)
    replicas.watch_parameters(wrapper)
    return wrapper
