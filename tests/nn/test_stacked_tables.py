"""A stack's tables go by their names, and say so where they cannot act as tables of their own."""

import pytest
import torch
from helpers import count_calls, flat
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad.distributed import load, save
from torch_sparsegrad.nn import EmbeddingBag, EmbeddingBagCollection, EmbeddingStack

T = torch.tensor
RATES = {"a": 0.5, "b": 0.01}


def tables_of(names, **options):
    rows = {"a": torch.ones(3, 2), "b": torch.full((3, 2), 2.0)}
    options = {"mode": "sum", "fused": True} | options
    return {name: EmbeddingBag.from_pretrained(rows[name], False, **options) for name in names}


def step(model, optimizers):
    out = model({"a": T([0]), "b": T([1])})
    (sum(out.values()) if isinstance(out, dict) else out).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def with_own_rates(names, apart, rates=RATES):
    stack = EmbeddingStack(tables_of(names), groups={name: name for name in names})
    groups = [{"params": [stack.parameter_of(name)], "lr": rates[name]} for name in names]
    return stack, [
        tsg.optim.SparseAdam(own) for own in ([[g] for g in groups] if apart else [groups])
    ]


@pytest.mark.parametrize("apart", [False, True], ids=["groups", "optimizers"])
def test_tables_keep_their_rates_and_state_in_another_order(apart, tmp_path):
    saved, loaded = with_own_rates("ab", apart), with_own_rates("ba", apart, {"a": 1, "b": 1})
    step(*saved), save(tmp_path, *saved), load(tmp_path, *loaded)
    step(*saved), step(*loaded)
    assert_close(saved[0].state_dict(), dict(loaded[0].state_dict()), rtol=0, atol=0)


def test_tables_whose_rates_differed_do_not_load_into_one_parameter(tmp_path):
    save(tmp_path, *with_own_rates("ab", False))
    stack = EmbeddingStack(tables_of("ab"))
    with pytest.raises(ValueError, match=r"a.weight and tables.b.weight had different settings"):
        load(tmp_path, stack, tsg.optim.SparseAdam(stack.parameters()))


@pytest.mark.parametrize(
    "kinds", [(EmbeddingStack, EmbeddingBagCollection), (EmbeddingBagCollection, EmbeddingStack)]
)
def test_optimizer_state_moves_between_a_stack_and_a_collection(kinds, tmp_path):
    models = [kind(tables_of("ab")) for kind in kinds]
    saved, loaded = ((model, [tsg.optim.Adagrad(model.parameters(), 0.1)]) for model in models)
    step(*saved), save(tmp_path, *saved), load(tmp_path, *loaded)
    for model, (optimizer,) in (saved, loaded):
        model.tables["a"](T([[0]])).sum().backward()
        optimizer.step()
    assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


def test_a_feature_added_at_the_end_is_not_taken_for_another_order(tmp_path):
    saved, longer = (
        torch.nn.Sequential(EmbeddingStack(tables_of(names)), torch.nn.Linear(4, 1))
        for names in ("a", "ab")
    )
    torch.nn.init.normal_(saved[0].weights[0])
    save(tmp_path, saved)
    with pytest.warns(UserWarning, match=r"in part: 0.tables.b.weight is only in the model$"):
        load(tmp_path, longer, strict=False)
    assert torch.equal(longer[0].tables["a"].weight, saved[0].tables["a"].weight)


@pytest.mark.parametrize("way", ["checkpoint", "state dict"])
def test_features_in_another_order_under_a_head_are_refused(way, tmp_path):
    saved, other = (
        torch.nn.Sequential(EmbeddingStack(tables_of(names)), torch.nn.Linear(4, 1))
        for names in ("ab", "ba")
    )
    save(tmp_path, saved)
    with pytest.raises((ValueError, RuntimeError), match=r"saved as \['a', 'b'\].*saved order"):
        load(tmp_path, other) if way == "checkpoint" else other.load_state_dict(saved.state_dict())
    if way == "checkpoint":
        with pytest.warns(UserWarning, match="would read other columns"):
            load(tmp_path, other, strict=False)
    else:
        assert len(other.load_state_dict(saved.state_dict(), strict=False).unexpected_keys) == 1


def test_a_table_with_a_parameter_of_its_own_freezes_and_joins_a_group():
    stack = EmbeddingStack(tables_of("ab"), groups={"a": 1})
    optimizer = tsg.optim.SGD(stack.tables["a"].parameters(), lr=0.25)
    for parameter in stack.tables["b"].parameters():
        parameter.requires_grad = False
    step(stack, [optimizer])
    assert flat(stack.tables["a"].weight[0]) == [0.5, 0.5] and stack.parameter_of("b").grad is None
    assert list(stack.tables.parameters()) == list(stack.parameters())


@pytest.mark.parametrize(
    "action",
    [
        lambda table: [setattr(each, "requires_grad", False) for each in table.parameters()],
        lambda table: [each.requires_grad_(False) for each in table.parameters()],
        lambda table: tsg.optim.SGD(table.parameters()),
        lambda table: torch.optim.SGD([table.weight]),
        lambda table: table.weight.register_hook(print),
        lambda table: table.weight.register_post_accumulate_grad_hook(print),
    ],
)
def test_what_would_not_reach_a_shared_parameter_is_refused(action):
    stack = EmbeddingStack(tables_of("ab"))
    with pytest.raises((RuntimeError, ValueError), match=r"stack.parameter_of\(name\)"):
        action(stack.tables["a"])
    assert sum(each.numel() for each in stack.tables["a"].parameters()) == 6


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_on_a_table_stops_the_stack_until_it_is_removed(kind):
    want = (stack := EmbeddingStack(tables_of("ab")))(ids := T([[0, 1]]))
    with (
        getattr(stack.tables["b"], f"register_{kind}_hook")(lambda *arguments: None),
        pytest.raises(RuntimeError, match=r"\['b'\] have hooks.*put the hooks on the stack"),
    ):
        stack(ids)
    assert torch.equal(stack(ids), want)


@pytest.mark.parametrize("options", [{}, {"fused": False}])
def test_gather_from_a_stacked_table_updates_its_rows_alone(options):
    stack = EmbeddingStack(tables_of("ab", padding_idx=2, **options))
    optimizer = tsg.optim.SparseAdam(stack.parameters(), lr=0.5)
    step(stack, [optimizer])  # so that other rows have momentum
    before = stack.weights[0].detach().clone()
    rows = tsg.gather(stack.tables["b"].weight, T([[2], [0]]))
    assert torch.equal(rows, before[T([[5], [3]])])
    rows.sum().backward()
    assert "Deferred" in repr(stack.weights[0].grad) or stack.weights[0].grad.is_sparse
    optimizer.step()
    assert (stack.weights[0] != before).any(1).nonzero()[:, 0].tolist() == [3, 5]


@pytest.mark.parametrize("kind", [EmbeddingStack, EmbeddingBagCollection])
def test_loading_a_state_dict_is_linear_in_the_tables(kind):
    def calls(count):
        first, second = (kind({f"t{i}": EmbeddingBag(2, 1) for i in range(count)}) for _ in "ab")
        state = first.state_dict()
        found = count_calls(lambda: second.load_state_dict(state))
        assert_close(second.state_dict(), state)
        return found

    assert calls(400) < 10.5 * calls(40)


def test_a_load_that_fails_leaves_nothing_for_the_next():
    stack = EmbeddingStack(tables_of("ab"))
    zeros = {name: 0 * rows for name, rows in stack.state_dict().items()}
    failing = stack.tables["a"].register_load_state_dict_pre_hook(lambda *arguments: 1 / 0)
    with failing, pytest.raises(ZeroDivisionError):
        stack.load_state_dict(zeros)
    stack.tables["b"].load_state_dict({"weight": torch.full((3, 2), 7.0)})
    assert flat(stack(T([[0, 0]]))) == [1, 1, 7, 7]
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*tables.b.weight.*Unexpected.*b.wait"):
        stack.load_state_dict({"tables.a.weight": zeros["tables.a.weight"], "tables.b.wait": T(1)})


@pytest.mark.parametrize("kind", [EmbeddingStack, EmbeddingBagCollection])
def test_in_a_dict_a_vector_has_one_id_a_bag(kind):
    model, ids, weights = kind(tables_of("ab")), T([2, 0, 1]), T([1.0, 2.0, 3.0])
    got = model({"a": ids, "b": ids}, None, {"b": weights})
    assert_close(got, model({"a": ids[:, None], "b": ids[:, None]}, None, {"b": weights[:, None]}))
