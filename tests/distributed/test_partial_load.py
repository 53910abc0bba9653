"""Loading into a model that has changed since it was saved."""

import pytest
import torch
from helpers import same_bits, snapshot
from ranks import on_ranks
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad.distributed import load, save, shard


def bag(rows, width=2):
    return tsg.nn.EmbeddingBag(rows, width, mode="sum")


def model_of(rows, extra, value):
    """Returns a sharded model. `extra` names the parts that only this version of it has.

    The tests pass "old" for the saved model, and "new" for the model that loads.
    """
    stack = tsg.nn.EmbeddingStack({extra: bag(4), "grown": bag(rows), "same": bag(3)})
    parts = {"grown": bag(rows), "stack": stack, "head": torch.nn.Linear(2, 1), extra: bag(4)}
    parts[f"{extra}_keys"] = tsg.nn.HashEmbeddingBag(9, 2, init_std=1)
    model = shard(torch.nn.ModuleDict(parts | {f"{extra}_head": torch.nn.Linear(2, 1)}))
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model


def optimizers_for(model, value):
    dense = [p for name, p in model.named_parameters() if "head" in name]
    tables = [p for name, p in model.named_parameters() if "head" not in name]
    ours = tsg.optim.Adagrad(tables, lr=value, initial_accumulator_value=value)
    return [ours, torch.optim.Adam(dense, lr=value)]


def save_yesterdays(rank, world, folder):
    model = model_of(5, "old", 1)
    optimizers = optimizers_for(model, 1)
    (0 * sum(p.sum() for p in optimizers[1].param_groups[0]["params"])).backward()
    optimizers[1].step()
    save(folder, model, optimizers)


def load_into_todays(rank, world, folder):
    model = model_of(8, "new", 2)
    optimizers = optimizers_for(model, 2)
    before = snapshot(*optimizers)
    with pytest.raises(ValueError, match="does not fit"):
        load(folder, model, optimizers)
    assert same_bits(before, snapshot(*optimizers))
    with pytest.warns(UserWarning, match="was loaded in part") as caught:
        load(folder, model, optimizers, strict=False)
    (words,) = (str(each.message) for each in caught)
    for name in ("{}.weight", "{}_keys.weight", "{}_head.bias", "stack.tables.{}.weight"):
        assert f"{name.format('new')} is only in the model" in words
        assert f"{name.format('old')} is only in the checkpoint" in words
    assert "stack.tables.grown.weight keeps its rows from 5 on" in words
    assert caught[0].filename == __file__
    for _ in ("weights", "sums"):
        for table in (model["grown"], model["stack"].tables["grown"]):
            assert table.full_weight()[:, 0].tolist() == [1] * 5 + [2] * 3
        assert model["stack"].tables["same"].full_weight().eq(1).all()
        assert all(
            t.full_weight().eq(2).all() for t in (model["new"], model["stack"].tables["new"])
        )
        for parameter, state in optimizers[0].state.items():
            parameter.data.copy_(state["sum"])
    assert (model["head"].bias.item(), model["new_head"].bias.item()) == (1, 2)
    assert list(optimizers[1].state) == list(model["head"].parameters())
    assert [each.param_groups[0]["lr"] for each in optimizers] == [1, 1]


def test_what_only_one_side_has_is_skipped_and_listed(tmp_path):
    on_ranks(3, save_yesterdays, tmp_path)
    on_ranks(2, load_into_todays, tmp_path)
    load_into_todays(0, 1, tmp_path)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (lambda: bag(4), r"\[5, 2\] .* there, but a table of \[4, 2\]"),
        (lambda: bag(6, 3), r"\[5, 2\] .* there, but a table of \[5, 3\]"),
        (lambda: tsg.nn.HashEmbeddingBag(9, 2, init_std=1), "keys"),
        (lambda: torch.nn.Linear(2, 5, bias=False), "a table of"),
    ],
)
def test_what_would_lose_rows_or_mean_something_else_is_still_refused(table, words, tmp_path):
    save(tmp_path, bag(5))
    with pytest.raises(ValueError, match=words):
        load(tmp_path, table(), strict=False)


def test_new_rows_start_a_lazy_optimizers_state_at_zero(tmp_path):
    old, new = bag(2), bag(4)
    optimizers = [torch.optim.SparseAdam(each.parameters()) for each in (old, new)]
    old(torch.tensor([[0, 1]])).sum().backward()
    optimizers[0].step()
    save(tmp_path, old, optimizers[0])
    with pytest.warns(UserWarning, match="keeps its rows from 2 on"):
        load(tmp_path, new, optimizers[1], strict=False)
    assert_close(optimizers[1].state[new.weight]["exp_avg"][:, 0], torch.tensor([0.1, 0.1, 0, 0]))


def hash_table(rows, **options):
    return tsg.nn.HashEmbeddingBag(rows, 1, init_std=1, min_count=2, **options)


def load_keys(rank, world, folder, want):
    for rows, options in ((3000, {}), (50_000, {"counter_bytes": 640})):
        load(folder, table := shard(hash_table(rows, **options)))
        assert same_bits(table.items(), want) and table.num_keys < 0.6 * 3000
    with pytest.raises(ValueError, match="has 3000 keys, but max_rows is 2999"):
        load(folder, shard(hash_table(2999)))


def test_a_full_hash_table_loads_at_any_world_size_and_into_a_larger_one(tmp_path):
    (table := hash_table(3000, when_full="skip"))(torch.arange(4000).repeat(2, 1))
    save(tmp_path, table)
    for world in (2, 3):
        on_ranks(world, load_keys, tmp_path, table.items())


@pytest.mark.parametrize("make", [tsg.optim.Adagrad, torch.optim.Adagrad])
def test_the_head_over_a_stack_with_one_more_feature_is_skipped(make, tmp_path):
    def built(names, value):
        stack = tsg.nn.EmbeddingStack({name: bag(3) for name in names})
        model = torch.nn.Sequential(
            stack, torch.nn.Linear(2 * len(names), 2), torch.nn.Linear(2, 1)
        )
        for parameter in model.parameters():
            parameter.data.fill_(value)
        return model, make(model.parameters(), initial_accumulator_value=value)

    save(tmp_path, *built("a", 1))
    model, optimizer = built("ab", 2)
    with pytest.warns(UserWarning, match=r"1.bias is skipped.* 1.weight is skipped"):
        load(tmp_path, model, optimizer, strict=False)
    assert model[0].weights[0][:, 0].tolist() == [1, 1, 1, 2, 2, 2]
    for layer, value in ((model[1], 2), (model[2], 1)):
        for parameter in layer.parameters():
            assert parameter.eq(value).all() and optimizer.state[parameter]["sum"].eq(value).all()
