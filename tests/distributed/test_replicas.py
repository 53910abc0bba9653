"""Ordinary code on several ranks must end with equal replicas, or with an error on every rank."""

import copy
import functools
import pickle

import pytest
import torch
import torch.distributed as dist
from helpers import both_modes, count_calls, flat, same_bits
from ranks import on_ranks
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_sparsegrad as tsg
from torch_sparsegrad.distributed import ShardedEmbeddingBag, data_parallel, save


def six_rows(kind=ShardedEmbeddingBag, **options):
    return kind.from_pretrained(
        torch.arange(1.0, 7.0)[:, None], freeze=False, mode="sum", **options
    )


def every_id():
    return torch.arange(6)[:, None]


def with_head(table):
    return torch.nn.Sequential(table, torch.nn.Linear(1, 1))


def wrap_with_torchs(rank, world):
    model = with_head(six_rows())
    # data_parallel must not leave the table hidden from other wrappers.
    kept = data_parallel(model)
    with pytest.raises(TypeError, match=r"0 is a sharded table.* tsg.distributed.data_parallel"):
        DistributedDataParallel(model)
    assert flat(kept.module[0](every_id())) == [1, 2, 3, 4, 5, 6]
    wrapped = DistributedDataParallel(with_head(six_rows(tsg.nn.EmbeddingBag, fused=True)))
    with torch.no_grad():
        wrapped(every_id())
    with pytest.raises(RuntimeError, match=r"fused table.* tsg.distributed.data_parallel"):
        wrapped(every_id())


def test_torchs_wrapper_is_refused():
    on_ranks(2, wrap_with_torchs)


class KeepsItsParametersToItself(torch.nn.Linear):
    """Overrides `named_parameters` as the modules that TorchRec wraps do."""

    def named_parameters(self, prefix="", recurse=True, remove_duplicate=True):
        assert remove_duplicate
        return super().named_parameters(prefix, recurse)


def wrap_a_model_without_tables(rank, world):
    wrapped = DistributedDataParallel(KeepsItsParametersToItself(1, 1))
    wrapped(torch.tensor([[float(rank)]])).backward()
    assert wrapped.module.weight.grad.item() == 0.5


def test_torchs_wrapper_is_left_alone_without_our_tables():
    on_ranks(2, wrap_a_model_without_tables)


def average(tensor):
    dist.all_reduce(tensor)
    tensor /= dist.get_world_size()


def tamper(rank, world, folder):
    spoiled = "was broadcast or averaged over the ranks"
    for steps in (0, 5):
        for change in (lambda tensor: dist.broadcast(tensor, 0), average):
            table = six_rows(fused=True)
            for _ in range(steps):
                table(every_id()).square().sum().backward()
                tsg.optim.SGD(table.parameters()).step()
            change(table.weight.data)
            for _ in range(2):
                with pytest.raises(RuntimeError, match=spoiled):
                    table(every_id())
            with pytest.raises(RuntimeError, match=spoiled):
                save(folder, table)
            table.reset_parameters()
            table(every_id())
    for kind in ({}, {"sparse": False}, {"fused": True}):
        table = six_rows(**kind)
        table(every_id()).square().sum().backward()
        with pytest.raises(RuntimeError, match="data_parallel"):
            average(table.weight.grad)
            table.zero_grad()
            table(every_id())


@pytest.mark.cpu_only
def test_a_shard_notices_a_broadcast_or_an_average(tmp_path):
    on_ranks(2, tamper, tmp_path)


def initialise(rank, world):
    table = ShardedEmbeddingBag(6, 2)
    torch.nn.init.normal_((partly := ShardedEmbeddingBag(20, 2)).weight[1:].data)
    with pytest.raises(RuntimeError, match="runs of 2 have equal rows"):
        partly(every_id())
    table.weight.data.copy_(torch.randn(3, 2))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"runs of 2 have equal rows.* reset_parameters"):
            table(every_id())
    for each in (
        copy.deepcopy(table),
        ShardedEmbeddingBag(6, 2, device="meta").to_empty(device=table.weight.device),
    ):
        torch.nn.init.normal_(each.weight)
        assert len(each(every_id()).unique(dim=0)) == 6
    dist.all_gather_object(draws := [None] * world, torch.rand(()).item())
    assert draws[0] == draws[1]  # the ranks' generators have stayed in step
    table.reset_parameters()
    table.weight.data.mul_(0.01)
    assert len(table(every_id()).unique(dim=0)) == 6
    # In these tables the ranks' shards are legitimately equal, which must not raise an error.
    for start in ([1.0, 1, 3, 3, 5, 5], [0.0] * 6):
        table = ShardedEmbeddingBag.from_pretrained(torch.tensor(start)[:, None], freeze=False)
        for step in range(12):
            table(torch.tensor([[step % 6]])).backward()
            tsg.optim.SGD(table.parameters(), lr=1).step()
            table.zero_grad()


def test_one_seed_on_every_rank_gives_other_rows_or_is_refused():
    on_ranks(2, initialise)


class Model(torch.nn.Module):
    def __init__(self, sharded, fused):
        super().__init__()
        self.replicated = six_rows(tsg.nn.EmbeddingBag, fused=fused)
        self.sharded = six_rows(ShardedEmbeddingBag if sharded else tsg.nn.EmbeddingBag)
        self.head, self.late = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1).requires_grad_(False)

    def logits(self, ids):
        pooled = self.late(self.replicated(ids) + self.sharded(ids))
        return checkpoint(self.head, pooled, use_reentrant=True)

    def forward(self, ids, wrap=lambda logits: logits):
        return wrap(self.logits(ids))


CALLS = {
    "a distribution": lambda p, ids: p(ids, lambda x: torch.distributions.Bernoulli(logits=x)).mean,
    "a closure": lambda parallel, ids: parallel(ids, lambda x: lambda: x)(),
    "forward": lambda parallel, ids: parallel.forward(ids),
    "the module": lambda parallel, ids: getattr(parallel, "module", parallel)(ids),
    "a method": lambda parallel, ids: getattr(parallel, "module", parallel).logits(ids),
}


def train_however_called(rank, world, fused):
    for name, call in CALLS.items():
        torch.manual_seed(0)
        whole = Model(False, fused)
        torch.manual_seed(0)
        parallel = data_parallel(Model(True, fused))
        parallel = copy.deepcopy(parallel) if name == "a closure" else parallel
        model = parallel.module
        optimizers = [tsg.optim.SGD(each.parameters(), lr=0.01) for each in (whole, model)]
        for step in range(4):
            for each in (whole, model):
                each.late.requires_grad_(step > 1)
            ids = torch.tensor([[step], [5 - step]])
            call(whole, ids).square().mean().backward()
            call(parallel, ids[rank : rank + 1]).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        got = dict(model.named_parameters()) | {"sharded.weight": model.sharded.full_weight()}
        assert_close(got, dict(whole.named_parameters()), msg=lambda text, n=name: f"{n}: {text}")
    with parallel.no_sync():  # under no_sync, one rank may still run backward alone
        if rank == 0:
            model.replicated(ids).sum().backward()


@both_modes
def test_replicas_stay_equal_however_the_model_is_called(fused):
    on_ranks(2, train_however_called, fused)


def broadcast_a_view(rank, world):
    full = torch.arange(12.0).view(3, 4) + 100 * rank
    want = full.clone()
    want[:, :2] -= 100 * rank
    data_parallel(tsg.nn.EmbeddingBag.from_pretrained(full[:, :2], freeze=False))
    assert torch.equal(full, want)


def test_a_table_that_is_a_view_is_broadcast_alone():
    on_ranks(2, broadcast_a_view)


def fall_out_of_step(rank, world):
    def out_of_step():
        return pytest.raises(RuntimeError, match="the ranks are out of step")

    with out_of_step():
        data_parallel(tsg.nn.EmbeddingBag(5 + rank, 1))
    table = six_rows()
    with pytest.raises(ValueError if rank else RuntimeError, match="max_norm is -1"):
        tsg.optim.clip_grad_norm_(table.parameters(), -1 if rank else 1)
    for model in (table, data_parallel(with_head(six_rows()))):
        loss = model(every_id()).sum()
        with out_of_step():
            if rank == 0:
                loss.backward()
            tsg.optim.clip_grad_norm_(model.parameters(), 1)
    model = data_parallel(torch.nn.Sequential(six_rows(), torch.nn.BatchNorm1d(1)))
    loss = model(every_id()).sum()
    with out_of_step():
        loss.backward() if rank == 0 else model(every_id())


def test_every_collective_turns_a_mismatch_into_an_error():
    on_ranks(2, fall_out_of_step)


def other_backward_passes(rank, world):
    table, other, seen = six_rows(), six_rows(), []
    table.weight.register_hook(lambda gradient: gradient * 3)
    table.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(flat(weight.grad)))
    (table(every_id()) + other(every_id())).sum().backward(inputs=[table.weight])
    assert seen == [flat(table.weight.grad)] == [[3] * 3] and other.weight.grad is None
    with pytest.raises(RuntimeError, match=r"torch.autograd.grad cannot return it"):
        torch.autograd.grad(other(every_id()).sum(), other.weight, allow_unused=True)
    assert other.weight.grad is None

    csr = tsg.sparsecore.convert_to_csr(
        *(torch.tensor([1]), torch.tensor([0, 1])),
        num_embeddings=16,
        num_replicas=world,
        num_sparsecores_per_device=1,
    )
    csr.sorted_gains.requires_grad_(rank == 0)
    shard, topology = torch.ones(8, 1, requires_grad=True), {"num_sparsecores_per_device": 1}
    out = tsg.distributed.sparse_dense_matmul_with_csr_input(*csr[:4], shard, 1, 1, **topology)
    with pytest.raises(RuntimeError, match="sorted_gains requires a gradient"):
        out.backward()
    updated = tsg.distributed.sparse_dense_matmul_grad_with_sgd_and_csr_input(
        *csr[:4], torch.ones(1, 1), torch.ones(1), shard, 1, **topology
    )
    with pytest.raises(RuntimeError, match="is not differentiable"):
        updated.sum().backward()


def test_other_ways_to_run_backward():
    on_ranks(2, other_backward_passes)


@both_modes
def test_a_late_micro_batch_costs_what_an_early_one_does(fused):
    table = ShardedEmbeddingBag(50, 2, fused=fused)

    def accumulate():
        for _ in range(20):
            table(torch.randint(50, (8, 3))).sum().backward()

    counts = [count_calls(accumulate) for _ in range(10)]
    assert counts[-1] < 1.2 * counts[1]


def take_a_state_dict(rank, world):
    table = six_rows()
    optimizers = tsg.optim.Adagrad(table.parameters()), torch.optim.SparseAdam(table.parameters())
    table(every_id()).sum().backward()
    optimizers[1].step()
    takers = [each.state_dict for each in (table, *optimizers)]
    takers += [functools.partial(pickle.dumps, each) for each in (table, *optimizers)]
    for take in takers:
        with pytest.raises(RuntimeError, match=r"this rank's rows.* tsg.distributed.save"):
            take()
    with tsg.distributed.local_shards():
        return next(iter([take() for take in takers]))["weight"].round()


def test_one_ranks_part_takes_an_explicit_request():
    want = torch.arange(1.0, 7.0).view(3, 1, 2).unbind(2)
    assert same_bits(on_ranks(2, take_a_state_dict), want)


def take_a_norm(rank, world):
    for kind in ({}, {"sparse": False}, {"fused": True}):
        table = six_rows(**kind)
        for passes in (1, 2):
            table(every_id()).sum().backward()
            gradient = table.weight.grad
            for each in (gradient, gradient.detach(), gradient.data):
                with pytest.raises(RuntimeError, match=r"tsg.optim.clip_grad_norm_"):
                    each.norm()
            with pytest.raises(RuntimeError, match=r"tsg.optim.clip_grad_norm_"):
                torch.nn.utils.clip_grad_norm_(table.parameters(), 1.0, foreach=passes == 2)
        assert tsg.optim.clip_grad_norm_(table.parameters(), 10).item() == pytest.approx(24**0.5)
        with tsg.distributed.local_shards():
            assert table.weight.grad.norm().item() == pytest.approx(12**0.5)


def test_the_norm_of_a_shards_gradient_is_refused():
    on_ranks(2, take_a_norm)


def rewrap_and_use_momentum(rank, world, folder):
    table = six_rows(sparse=False)
    for alias in (lambda w: w, lambda w: w.data, torch.Tensor.detach, lambda w: w.detach()):
        table.weight = torch.nn.Parameter(alias(table.weight))
        torch.nn.init.normal_(table.weight.detach())
        assert len(table(every_id()).unique()) == 6
    optimizer = torch.optim.SGD(table.parameters(), momentum=0.9)
    table(every_id()).sum().backward()
    optimizer.step()
    save(folder, table, optimizer)
    assert type(optimizer.state[table.weight]["momentum_buffer"]) is torch.Tensor


def test_a_shards_weight_and_gradient_serve_where_plain_tensors_do(tmp_path):
    on_ranks(2, rewrap_and_use_momentum, tmp_path)


def train_in_16_bits(rank, world, name, wrap, seed):
    torch.manual_seed(rank)  # the ranks' seeds differ, as in a program that sets none
    table = tsg.nn.EmbeddingBag(6, 4, fused=wrap is data_parallel, sparse=wrap is data_parallel)
    model = torch.nn.Sequential(table, torch.nn.Linear(4, 4)).bfloat16()
    parallel = wrap(model)
    optimizer = getattr(tsg.optim, name)(model.parameters(), lr=0.01, seed=seed and seed + rank)
    for _ in range(50):
        parallel(torch.randint(6, (3, 2))).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [each.detach() for each in model.parameters()]


def train_with_each(rank, world):
    with pytest.raises(RuntimeError, match=r"seeds .* one seed on all ranks"):
        train_in_16_bits(rank, world, "SGD", data_parallel, 5)
    return [
        each
        for name in ("Adagrad", "RowwiseAdagrad", "SGD", "SparseAdam")
        for wrap in (data_parallel, DistributedDataParallel)
        for each in train_in_16_bits(rank, world, name, wrap, None)
    ]


def test_16_bit_replicas_keep_equal_bits():
    assert same_bits(*on_ranks(2, train_with_each))


def defer_a_received_gradient(rank, world):
    table, received = six_rows(tsg.nn.EmbeddingBag, fused=True), torch.empty(6, 1)
    dist.all_to_all_single(received, torch.ones(6, 1))
    table(every_id()).backward(received)
    assert not torch._C._is_cow_tensor(received)
    assert flat(table.weight.grad) == [1] * 6


def test_no_lazy_copy_is_left_for_gloos_threads_to_free():
    on_ranks(2, defer_a_received_gradient)


def collect_bags_from_shard(rank, world):
    tables = {"a": tsg.distributed.shard(six_rows(tsg.nn.EmbeddingBag)), "b": six_rows()}
    pooled = tsg.distributed.ShardedEmbeddingBagCollection(tables)(dict.fromkeys("ab", every_id()))
    assert flat(pooled["a"]) == flat(pooled["b"]) == [1, 2, 3, 4, 5, 6]


def test_a_sharded_collection_takes_bags_from_shard():
    on_ranks(2, collect_bags_from_shard)
