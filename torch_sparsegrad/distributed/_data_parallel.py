"""DistributedDataParallel for models with tables."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .._base.bags import Bags
from .._base.memory import sum_dtype
from .._base.torch_internals import hide_from_ddp, inside_compiled, outside_compiler, pytree
from .._gradient.deferred import terms_of
from .._gradient.terms import Term, sum_terms, sum_to_dense
from .._table import tables
from ._exchange.backward import BackwardPass, set_gradient
from ._modules import ShardedEmbeddingBag
from ._peers import Peers

_NO_GRADIENT, _DENSE = -1, -2  # in place of a count of rows
_wrappers_built = itertools.count()


class _Tables:
    """The parameters that DDP is kept away from, and what is done for them in its place."""

    def __init__(self, model: torch.nn.Module, peers: Peers, sparse: Iterable[Tensor]) -> None:
        self.peers, self.number = peers, next(_wrappers_built)
        self.sharded: list[ShardedEmbeddingBag] = []
        self.replicated: dict[Tensor, bool] = {}  # whether each is fused
        for table in tables(model).values():
            if isinstance(table, ShardedEmbeddingBag):
                self.sharded.append(table)
            elif table.sparse:
                self.replicated[table.weight] = table.fused
        for parameter in sparse:
            self.replicated.setdefault(parameter, False)

    def watch(self, output: object, average: bool) -> None:
        """Any backward pass through `output` joins the exchanges, whichever tables it reaches."""

        def join(grad: Tensor) -> None:
            backward = BackwardPass.current()
            for table in self.sharded:
                backward.records_for(table._peers)
            if average and self.replicated and self.peers.size > 1:
                backward.afterwards[self.number] = self._average_replicated

        for tensor in _tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(join)

    def _average_replicated(self) -> None:
        """Every rank adds the same rows in the same order, so the replicas keep the same bits."""
        peers, weights = self.peers, list(self.replicated)
        terms = peers.together(
            "averaging the replicated tables", lambda: list(map(_summed, weights))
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
                dist.all_reduce(dense, group=peers.group)
                set_gradient(table, [Term(dense)], False, False)
            elif set(counts) != {_NO_GRADIENT}:
                counts = [max(count, 0) for count in counts]
                values = torch.cat(peers.gather_rows(term.grad / peers.size, counts))
                ids = torch.cat(peers.gather_rows(term.rows(), counts))
                set_gradient(table, [Term(values, Bags(ids))], True, self.replicated[table])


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


class _NoDenseLayers(torch.nn.Module):
    """Stands in for DDP, which refuses a model that leaves it nothing to reduce."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module
        self.require_backward_grad_sync = True

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.module(*args, **kwargs)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The model without the wrappers of data_parallel and torch.compile."""
    if isinstance(model, (DistributedDataParallel, _NoDenseLayers)):
        return unwrapped(model.module)
    inner = inside_compiled(model)
    return model if inner is None else unwrapped(inner)


def data_parallel(
    model: torch.nn.Module, *, sparse_parameters: Iterable[Tensor] = (), **ddp_arguments: Any
) -> Any:
    """DistributedDataParallel for any mix of dense layers, sharded and replicated tables.

    The result has ``module`` and ``no_sync``, also for a model of tables alone, or with no process
    group. Replicated tables start from rank 0's and average their gradients; a rank's loss may skip
    any table. ``sparse_parameters`` names other parameters with row-sparse gradients, such as those
    that `gather` reads.
    """
    peers = Peers(ddp_arguments.get("process_group"))
    apart = _Tables(model, peers, sparse_parameters)
    ours = {*apart.replicated, *(table.weight for table in apart.sharded)}
    named = list(model.named_parameters(remove_duplicate=False))
    wrapper: Any
    if peers.name and any(p.requires_grad and p not in ours for _, p in named):
        names = [name for name, parameter in named if parameter in ours]
        hide_from_ddp(model, names + [f".{name}" for name in names])  # as DDP spells the root's
        wrapper = DistributedDataParallel(model, **ddp_arguments)
        to_broadcast = list(apart.replicated)
    else:
        sharded = {table.weight for table in apart.sharded}
        wrapper = _NoDenseLayers(model)
        to_broadcast = [t for t in (*model.parameters(), *model.buffers()) if t not in sharded]
    for tensor in to_broadcast if peers.size > 1 else ():
        dist.broadcast(tensor.detach(), group=peers.group, group_src=0)

    @outside_compiler
    def watch(wrapper: Any, inputs: object, output: object) -> None:
        apart.watch(output, wrapper.require_backward_grad_sync)

    wrapper.register_forward_hook(watch)
    return wrapper
