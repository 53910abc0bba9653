import io

import pytest
import torch
from helpers import needs_torchscript, threads

import torch_sparsegrad as tsg


def sparse_table(rows, kept, width=1, **options):
    weight = torch.zeros(rows, width)
    weight[torch.randperm(rows)[:kept]] = torch.randn(kept, width)
    return tsg.nn.EmbeddingBag.from_pretrained(weight, freeze=False, **options)


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrt_n"])
@pytest.mark.parametrize("kept", [0, 300, 3000])
@pytest.mark.parametrize(("width", "padding_idx"), [(3, 7), (1, 7), (1, None)])
def test_same_predictions(mode, kept, width, padding_idx):
    table = sparse_table(3000, kept, width, mode=mode, padding_idx=padding_idx)
    small, ids = tsg.nn.compact(table), torch.cat([torch.arange(3000), torch.full((30,), 7)])
    ids, weights = ids[torch.randperm(3030)].view(-1, 5), torch.rand(606, 5)
    assert torch.equal(small(ids), table(ids)) and len(small.rows) <= kept * 1.02 + 1
    assert torch.equal(small(ids, None, weights), table(ids, None, weights))
    assert table.weight.requires_grad and table.training and not small.training


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
# The largest count makes the CPU kernel flatten the table's index to one level.
@pytest.mark.parametrize("count", [0, 500, 70_001])
def test_a_linear_model_at_any_batch_size(count, dtype, thread_count):
    table = sparse_table(70_001, 3000, mode="sum")
    small, ids = tsg.nn.compact(table), torch.randperm(70_001, dtype=dtype)[:count]
    # Repeating each offset makes every other bag empty.
    offsets = torch.arange(0, count, 7, dtype=dtype).repeat_interleave(2)
    want = torch.nn.functional.embedding_bag(ids, table.weight.double(), offsets, mode="sum")
    with threads(thread_count):
        torch.testing.assert_close(small(ids, offsets), want.float())


@pytest.mark.parametrize("batch", [1, 50_000])
@pytest.mark.parametrize("damaged", ["coarse", "fine"])
def test_a_linear_model_refuses_only_the_ids_that_reach_damage(damaged, batch):
    weight = torch.zeros(2000, 1)
    weight[[5, 1500]] = 2
    small = tsg.nn.compact(tsg.nn.EmbeddingBag.from_pretrained(weight))
    getattr(small, damaged)[-1] += 1000 << 32
    ids = torch.full((batch, 1), 5)
    assert small(ids).eq(2).all()
    for last, message in [(1500, "damaged"), (2000, "2000 is outside"), (-1, "-1 is outside")]:
        ids[-1] = last
        with pytest.raises(ValueError if message == "damaged" else IndexError, match=message):
            small(ids)


def test_a_nan_row_is_kept_and_a_bad_id_is_named():
    small = tsg.nn.compact(tsg.nn.EmbeddingBag.from_pretrained(torch.tensor([[0], [torch.nan]])))
    assert small(torch.tensor([[1]])).isnan()
    with pytest.raises(IndexError, match=r"ids\[0\] = 2 is outside \[0, 2\)"):
        small(torch.tensor([[2]]))


@needs_torchscript
def test_the_scripted_file_is_over_20_times_smaller():
    def size(model):
        file = io.BytesIO()
        torch.jit.save(torch.jit.script(model), file)
        return file.tell()

    table = sparse_table(2**20, 7291)
    assert size(table) > 20 * size(tsg.nn.compact(table))


def test_loads_the_state_of_another_run():
    first, second = (tsg.nn.compact(sparse_table(500, kept)) for kept in (10, 200))
    first.load_state_dict(second.state_dict())
    ids = torch.arange(500)[:, None]
    assert torch.equal(first(ids), second(ids))


@needs_torchscript
def test_a_compacted_collection_is_one_op_in_every_form():
    tables = {"a": tsg.nn.EmbeddingBag(9, 2, padding_idx=0), "b": tsg.nn.EmbeddingBag(9, 1)}
    model = tsg.nn.EmbeddingBagCollection(tables)
    small, ids = tsg.nn.compact(model), {"b": torch.tensor([[2, 3]]), "a": torch.tensor([[1, 0]])}
    exported = torch.export.export(small, (ids,))
    assert str(exported.graph).count("torch_sparsegrad.") == 1
    traced = torch.jit.trace(small, (ids,), strict=False)
    for form in (small, torch.jit.script(small), traced, exported.module()):
        torch.testing.assert_close(form(ids), model(ids))


@pytest.mark.parametrize("fault", ["lacks fine", "other width", "other rows"])
def test_a_state_dict_that_does_not_fit_leaves_a_compacted_table_whole(fault):
    def compacted(*shape):
        return tsg.nn.compact(tsg.nn.EmbeddingBag.from_pretrained(torch.rand(shape) + 1))

    table, ids = compacted(5, 2), torch.arange(5)[:, None]
    want = table(ids)
    saved = compacted(
        5000 if fault == "other rows" else 4, 2 + (fault == "other width")
    ).state_dict()
    if fault == "lacks fine":
        del saved["fine"]
    with pytest.raises(RuntimeError, match="needs rows, coarse and fine"):
        table.load_state_dict(saved, strict=False)
    assert torch.equal(table(ids), want)
