"""Tests the messages between ranks, and how communication overlaps with other work."""

import random

import pytest
import torch
import torch.distributed as dist
from helpers import count_calls
from ranks import on_ranks

import torch_sparsegrad as tsg
from torch_sparsegrad._ranks.channel import Payload
from torch_sparsegrad._ranks.peers import Peers
from torch_sparsegrad.distributed._exchange.groups import TableGroup

FORMS = {1: (torch.int32, ()), 2: (torch.bfloat16, (3,)), 3: (torch.float64, (0,))}
# With this many payloads, their entries overflow the part of a message that is read first.
FORMS |= {label: (torch.int64, (2,)) for label in range(4, 44)}
FOR_HOST = {2, 7, 30}  # payloads that the sender also gets back itself


def rows_between(sender, receiver, meeting):
    """Returns the rows that `sender` sends to `receiver`, by label.

    A rank may lack any label, and some payloads are too large to be appended to the status header.
    """
    chance, draw = random.Random(meeting), random.Random(f"{sender} {receiver} {meeting}")
    labels = range(1, chance.choice([1, 4, 4, 44]))
    used = [
        label for label in labels if random.Random(f"{sender} {label} {meeting}").random() < 0.8
    ]
    found = {}
    for label in used:
        dtype, shape = FORMS[label]
        count = draw.choice([0, 1, 7, 50, *[300_000] * (label < 3)])
        count *= sender != receiver or label in FOR_HOST
        values = torch.arange(count * torch.Size(shape).numel()) % 251 + sender
        found[label] = values.to(dtype).view(count, *shape)
    return found


def as_payloads(by_rank):
    return {
        label: Payload(
            torch.cat([each[label] for each in by_rank if label in each]),
            [len(each.get(label, ())) for each in by_rank],
            label in FOR_HOST,
        )
        for label in sorted({label for each in by_rank for label in each})
    }


def meetings(rank, world):
    peers = Peers()
    for i in range(40):
        sent = as_payloads([rows_between(rank, other, i) for other in range(world)])
        expected = as_payloads([rows_between(other, rank, i) for other in range(world)])
        meeting = peers.meet(f"kind {i % 3}", None, [rank, i], sent, torch.tensor([-rank]))
        assert list(meeting.notes) == [n for other in range(world) for n in (other, i, -other)]
        assert meeting.arrived.keys() == expected.keys()
        for label, (values, counts, _) in expected.items():
            assert meeting.arrived[label].counts == counts
            torch.testing.assert_close(meeting.arrived[label].values, values, rtol=0, atol=0)


@pytest.mark.parametrize("world", [2, 3])
def test_payloads_of_any_size_arrive_whichever_ranks_have_them(world):
    on_ranks(world, meetings)


def order_of_events(rank, world):
    events, swap, answer = [], dist.all_to_all_single, TableGroup.answer

    class Noted:
        def __init__(self, *arguments, **options):
            events.append("send")
            self.work = swap(*arguments, **options)

        def wait(self):
            events.append("wait")
            self.work.wait()

    def noted_answer(group, queries, out=None):
        events.append("answer the others" if out is None else "answer itself")
        return answer(group, queries, out)

    def reduce_later(state, bucket):
        """Leaves DDP's reduction pending until the table has its gradient.

        If DDP waited for the reduction before the table's gradient was sent, the ranks would hang.
        """
        events.append("reduce")
        reductions.append((torch.futures.Future(), bucket.buffer()))
        return reductions[-1][0]

    def finish_reductions(weight):
        events.append("the table has its gradient")
        for future, buffer in reductions:
            future.set_result(buffer)
        reductions.clear()

    model = torch.nn.Sequential(tsg.nn.EmbeddingBag(50, 2), torch.nn.Linear(2, 1))
    parallel, reductions = tsg.distributed.data_parallel(tsg.distributed.shard(model)), []
    parallel.register_comm_hook(None, reduce_later)
    model[0].weight.register_post_accumulate_grad_hook(finish_reductions)
    dist.all_to_all_single, TableGroup.answer = Noted, noted_answer
    for _ in range(5):
        events.clear()
        parallel(torch.tensor([[1, 2]])).sum().backward()
    return events


def test_a_rank_answers_itself_while_rows_travel_and_dense_gradients_travel_beside_the_tables():
    lookup = ["send", "wait", "answer the others", "send", "answer itself", "wait"]
    backward = ["send", "wait", "reduce", "send", "wait", "the table has its gradient"]
    assert on_ranks(2, order_of_events, timeout=20) == [lookup + backward] * 2


def calls_of_hash_stacks(rank, world):
    calls = []
    for count in (2, 26):
        tables = {
            str(i): tsg.nn.HashEmbeddingBag(99, 2, init_std=1, fused=True) for i in range(count)
        }
        stack, ids = (
            tsg.distributed.shard(tsg.nn.EmbeddingStack(tables)),
            torch.ones(3, count).long(),
        )
        # Module.zero_grad would visit every table, so its cost would grow with their number.
        stack.zero_grad = stack.weights.zero_grad
        for _ in range(5):
            found = count_calls(lambda stack=stack, ids=ids: stack(ids).sum().backward())
            stack.zero_grad()
        calls.append(found)
    return calls


def test_a_sharded_hash_stack_does_no_python_work_for_each_table():
    for few, many in on_ranks(2, calls_of_hash_stacks):
        assert many <= 1.1 * few


def beside_an_unsharded_hash_table(rank, world):
    def collection():
        torch.manual_seed(0)
        keyed = tsg.nn.HashEmbeddingBag(9, 2, init_std=1)
        return {"plain": tsg.nn.EmbeddingBag(9, 2), "keyed": keyed}

    whole, tables = tsg.nn.EmbeddingBagCollection(collection()), collection()
    mixed = tsg.nn.EmbeddingBagCollection(
        tables | {"plain": tsg.distributed.shard(tables["plain"])}
    )
    inputs = dict.fromkeys(tables, torch.tensor([[1, 2 + rank]]))
    results = [model(inputs) for model in (mixed, whole)]
    torch.testing.assert_close(*results)
    for result in results:
        sum(result.values()).sum().backward()
    torch.testing.assert_close(*(m.tables["keyed"].weight.grad.to_dense() for m in (mixed, whole)))


def test_a_collection_may_have_a_hash_table_that_is_not_sharded():
    on_ranks(2, beside_an_unsharded_hash_table)


def with_a_bad_table_on_one_rank(rank, world, fault):
    tables = {name: tsg.nn.HashEmbeddingBag(50, 2, init_std=1.0) for name in "ab"}
    model = tsg.distributed.shard(tsg.nn.EmbeddingStack(tables))
    if rank == 1 and fault == "written":
        torch.nn.init.ones_(model.tables["b"].weight)
    elif rank == 1 and fault == "averaged":
        model.tables["b"]._row_index.words[0] = 0
    elif rank == 1:
        model.tables["b"].min_count = 2
    with pytest.raises(ValueError if rank == 1 else RuntimeError, match=fault):
        model(torch.arange(20).view(10, 2))
    return model.tables["a"].num_keys


@pytest.mark.parametrize("fault", ["written", "averaged", "min_count is 2"])
def test_a_hash_table_that_fails_its_checks_on_one_rank_raises_on_all_and_none_changes(fault):
    assert on_ranks(2, with_a_bad_table_on_one_rank, fault) == [0, 0]
