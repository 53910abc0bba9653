"""Every form of served model applies a change at a cost set by its size, even during requests."""

import copy
import pickle
import threading

import pytest
import torch
from helpers import needs_torchscript
from served_models import EveryKind, change, every_id, hash_tables_of
from torch.utils._python_dispatch import TorchDispatchMode

from torch_sparsegrad import nn

FORMS = {
    "copy": copy.deepcopy,
    "compact": nn.compact,
    "half copy": lambda model: copy.deepcopy(model).half(),
    "compact, then bfloat16": lambda model: nn.compact(model).bfloat16(),
    "int8, then half": lambda model: nn.compact(model, dtype="int8").half(),
    **{
        dtype: lambda model, dtype=dtype: nn.compact(model, dtype=dtype)
        for dtype in ("int8", "int4", "float16", "bfloat16")
    },
}


@pytest.mark.parametrize("serve", FORMS.values(), ids=FORMS)
def test_each_form_ends_where_a_new_one_starts(serve):
    model, ids = EveryKind().eval(), every_id()
    served, tracker, days = serve(model), nn.ChangeTracker(model), []
    for day, count in enumerate((10, 600, 10, 2000, 150, 10)):
        change(model, count)
        days.append(tracker.take())
        if day == 3:
            served = pickle.loads(pickle.dumps(served))
        if day > 1:
            with pytest.raises(ValueError, match="out of order"):
                nn.apply_changes(served, days[-3])
        nn.apply_changes(served, days[-1])
        assert torch.equal(served(ids), serve(model)(ids)), day
    with pytest.raises(ValueError, match="has these changes already"):
        nn.apply_changes(served, days[-1])


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_loaded_state_dict_decides_which_change_is_next(dtype):
    model = nn.EmbeddingStack({"a": nn.EmbeddingBag(99, 8), "b": nn.EmbeddingBag(99, 8)})
    served, tracker = nn.compact(model, dtype=dtype), nn.ChangeTracker(model)
    first = copy.deepcopy(served.state_dict())
    model.tables["b"].weight.data[3] = 0
    nn.apply_changes(served, changes := tracker.take())
    served.load_state_dict(first)
    model.tables["a"].weight.data[5] = 1
    with pytest.raises(ValueError, match=r"out of order.* differs is .weights.0"):
        nn.apply_changes(served, tracker.take())
    nn.apply_changes(served, changes)
    assert not served(torch.tensor([[0, 3]]))[0, 8:].any()


def test_a_write_to_the_served_model_is_noticed():
    model = torch.nn.Sequential(nn.EmbeddingBag(9, 2), torch.nn.Linear(2, 1))
    tracker = nn.ChangeTracker(model)
    for index in (0, 1):
        nn.apply_changes(served := copy.deepcopy(model), tracker.take())
        with torch.no_grad():
            served[index].weight[0] += 1
        with pytest.raises(ValueError, match="of another model"):
            nn.apply_changes(served, tracker.take())
    tracker = nn.ChangeTracker(model.half())
    with pytest.raises(ValueError, match="neither the tracked one nor narrower"):
        nn.apply_changes(copy.deepcopy(model).float(), tracker.take())


@pytest.mark.parametrize("serve", [copy.deepcopy, nn.compact])
def test_under_inference_mode(serve):
    model, ids = EveryKind().eval(), every_id()
    tracker = nn.ChangeTracker(model)
    with torch.inference_mode():
        served = serve(model)
    for is_inference in (True, False):
        change(model, 900)
        with torch.inference_mode(is_inference):
            nn.apply_changes(served, tracker.take())
        with torch.inference_mode():
            assert torch.equal(served(ids), model(ids))


def test_tensors_that_are_not_contiguous_go_the_way_of_a_gpus():
    model, ids = EveryKind().eval(), every_id()
    served, tracker = nn.compact(model), nn.ChangeTracker(model)
    for each in (served.bag.rows, served.bag.coarse, served.bag.fine, served.head.weight):
        each.data = torch.stack([each, each], -1)[..., 0]
    for count in (10, 10, 2000, 10):
        change(model, count)
        nn.apply_changes(served, tracker.take())
        assert torch.equal(served.bag(ids), model.bag(ids))
        assert torch.equal(served.head.weight, model.head.weight)


def test_a_copy_that_has_taken_changes_can_train_new_keys():
    model = EveryKind().eval()
    served, tracker = copy.deepcopy(model), nn.ChangeTracker(model)
    change(model, 900)
    nn.apply_changes(served, tracker.take())
    for each in (model, served):
        each.train()(every_id())
    for first, second in zip(hash_tables_of(model), hash_tables_of(served), strict=True):
        assert all(map(torch.equal, first.items(), second.items()))


def test_a_stacked_hash_table_without_room_refuses():
    def stack(rows):
        return nn.EmbeddingStack({name: nn.HashEmbeddingBag(rows, 2, init_std=1) for name in "ab"})

    model, served = stack(10), stack(2)
    tracker = nn.ChangeTracker(model)
    model(torch.tensor([[1, 1], [1, 2], [1, 3]]))
    with pytest.raises(ValueError, match=r"tables.b: it needs 3 rows, but has 2; raise"):
        nn.apply_changes(served, tracker.take())
    assert served.tables["a"].num_keys == 0


class LargestArgument(TorchDispatchMode):
    """Records the size of the largest tensor that torch's ops or our kernels receive.

    The serving ops, which apply changes, are exempt: they get whole tables by design.
    """

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "serving" not in op.namespace:
            sizes = [each.numel() for each in args if isinstance(each, torch.Tensor)]
            self.size = max([self.size, *sizes])
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [None, "int8"])
@pytest.mark.parametrize("is_hashed", [False, True])
def test_a_thousand_changes_neither_read_nor_grow_the_table(is_hashed, dtype):
    size, ids = 20_000, torch.arange(20_000)[:, None]
    table = nn.EmbeddingBag.from_pretrained(torch.randn(size, 8) * (ids % 2))
    if is_hashed:
        table = nn.HashEmbeddingBag(size, 8, init_std=1)
        table(ids[1::2])
    served, tracker = nn.compact(table, dtype=dtype), nn.ChangeTracker(table)
    sizes, present = [each.numel() for each in served.buffers()], ids[:, 0] % 2 == 1
    for step in range(1000):
        count = 20 if step else 2
        going, coming = (
            own[torch.randperm(len(own))[:count]] for own in (ids[present], ids[~present])
        )
        present[going], present[coming] = False, True
        if is_hashed:
            table.weight.data[table._row_index(going).long()] = 0
            table.evict(None, zero=True), table(coming)
        else:
            table.weight.data[going], table.weight.data[coming] = 0, torch.randn(count, 1, 8)
        changes = tracker.take()
        if step == 0:
            with LargestArgument() as largest:
                nn.apply_changes(served, changes)
            assert largest.size < 100
        else:
            nn.apply_changes(served, changes)
    assert torch.equal(served(ids), nn.compact(table, dtype=dtype)(ids))
    # A table with a bitmap index moves its rows in runs, which leaves small gaps.
    growth = 1 if is_hashed else 1.3
    assert all(a.numel() <= b * growth for a, b in zip(served.buffers(), sizes, strict=True))


def require_whole_versions(served, apply, versions, days, ids):
    """Checks that every score comes from one whole version, while three threads keep scoring.

    Each change waits for another round of the threads' calls. Returns the versions that were seen.
    """
    seen, has_scored, is_done = [], threading.Semaphore(0), threading.Event()

    def read():
        while not is_done.is_set():
            seen.append(served(ids))
            has_scored.release()

    readers = [threading.Thread(target=read) for _ in range(3)]
    [reader.start() for reader in readers]
    try:
        for changes in days:
            while has_scored.acquire(blocking=False):
                pass
            assert all(has_scored.acquire(timeout=120) for _ in readers)
            apply(changes)
    finally:
        is_done.set()
        [reader.join() for reader in readers]
    found = [[torch.allclose(own, each, atol=1e-5) for each in versions] for own in seen]
    assert all(map(any, found))
    return {matches.index(True) for matches in found}


def days_of(model, count, dtype=None):
    ids, tracker, days = every_id()[::30], nn.ChangeTracker(model), []
    versions = [nn.compact(model, dtype=dtype)(ids)]
    for _ in range(count):
        change(model)
        days.append(tracker.take())
        versions.append(nn.compact(model, dtype=dtype)(ids))
    return versions, days, ids


@pytest.mark.cpu_only
@pytest.mark.toolchain
def test_readers_of_an_eager_model_see_whole_versions():
    served = nn.compact(model := EveryKind().eval())
    versions = require_whole_versions(
        served, lambda changes: nn.apply_changes(served, changes), *days_of(model, 12)
    )
    assert len(versions) > 6


@needs_torchscript
@pytest.mark.parametrize("serve", [copy.deepcopy, nn.compact, FORMS["int8"]])
def test_a_scripted_copy_stays_as_it_was(serve):
    model, ids = EveryKind().eval(), every_id()
    served, tracker = serve(model), nn.ChangeTracker(model)
    scripted, table = torch.jit.script(served), served.hashed
    old = scripted(ids)
    for _ in range(2):
        change(model, 900)
        nn.apply_changes(served, tracker.take())
        assert torch.equal(scripted(ids), old) and torch.equal(served(ids), serve(model)(ids))
    assert served.hashed is table and torch.equal(torch.jit.script(served)(ids), served(ids))
