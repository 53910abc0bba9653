"""Hashed logistic regression, 256 examples a step, with a summed loss, lr 0.1 and l1 = l2 = 1.

It runs on a generated log against the float64 reference. Given --click-log and --click-state, it
also runs on a real one against TensorFlow's weights. The real log's terms keep it out of this
repository.
"""

import io
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from helpers import both_modes, needs_torchscript
from ranks import on_ranks

pytest.importorskip("pyarrow")
from click_log import batches, generate_log, read_log
from click_model import train_step
from click_report import Scores

import torch_sparsegrad as tsg

ROWS = 2**20
pytestmark = pytest.mark.cpu_only


def training_batches(blocks):
    return batches(blocks, 256, 0, sum(len(ids) for ids, _ in blocks) * 4 // 5)


def train(rank, world, blocks, fused, state=None):
    options = {"freeze": False, "mode": "sum", "fused": fused}
    if world == 1:
        table = tsg.nn.EmbeddingBag.from_pretrained(torch.zeros(ROWS, 1), **options)
    else:
        table = tsg.distributed.ShardedEmbeddingBag.from_pretrained(
            torch.zeros(ROWS, 1), average_gradients=False, **options
        )
    optimizer = tsg.optim.FTRL(table.parameters(), lr=0.1, l1=1, l2=1)
    for ids, labels in training_batches(blocks):
        train_step(table, [optimizer], ids[rank::world], labels[rank::world, None])
    if state is not None:
        state.update(optimizer.state[table.weight])
    return table if world == 1 else table.full_weight()


@pytest.fixture(scope="module", params=["generated", "real"])
def log_and_weights(request):
    if request.param == "generated":
        blocks = list(generate_log(ROWS, 10_000))
        state = [torch.full((ROWS, 1), value, dtype=torch.float64) for value in (0, 0.1, 0)]
        for ids, labels in training_batches(blocks):
            entries = reference.Entries.of_bags(ids, mode="sum")
            values, rows = entries.row_gradient(
                entries.lookup(state[0]).sigmoid() - labels[:, None]
            )
            for each, new in zip(
                state,
                reference.ftrl(*(s[rows] for s in state), values, 0.1, l1=1, l2=1),
                strict=True,
            ):
                each[rows] = new
        return blocks, state[0].float()
    log, saved = request.config.getoption("click_log"), request.config.getoption("click_state")
    if not (log and saved):
        pytest.skip("needs --click-log and --click-state")
    weights, arrays = torch.zeros(ROWS, 1), np.load(saved)
    weights[arrays["rows"]] = torch.tensor(arrays["weight"]).view(-1, 1)
    return list(read_log(Path(log), ROWS)), weights


def auc(weights, blocks):
    scores, size = Scores(), sum(len(ids) for ids, _ in blocks)
    for ids, labels in batches(blocks, 4096, size * 4 // 5, size):
        scores.add(weights[ids].sum((1, 2)), labels)
    return scores.auc


@both_modes
def test_one_process(log_and_weights, fused):
    blocks, want = log_and_weights
    table = train(0, 1, blocks, fused)
    got, kept = table.weight.detach(), int(table.weight.count_nonzero())
    print(f"difference {(got - want).abs().max():.2g}, {kept} non-zero, AUC {auc(got, blocks):.6f}")
    assert (got - want).abs().max() < 1e-5 and abs(kept - want.count_nonzero()) <= 2 < kept


def test_the_state_on_the_real_log_is_tensorflows(request):
    log, saved = request.config.getoption("click_log"), request.config.getoption("click_state")
    if not (log and saved):
        pytest.skip("needs --click-log and --click-state")
    train(0, 1, list(read_log(Path(log), ROWS)), True, state := {})
    arrays = np.load(saved)
    for name, values in state.items():
        want = torch.tensor(arrays[name]).flatten()
        torch.testing.assert_close(values[arrays["rows"], 0], want, atol=1e-3, rtol=1e-5)


@needs_torchscript
def test_the_compacted_model(log_and_weights):
    blocks, _ = log_and_weights
    table = train(0, 1, blocks, True)
    full, small = torch.jit.script(table), torch.jit.script(tsg.nn.compact(table))
    files = [io.BytesIO(), io.BytesIO()]
    for model, file in zip((full, small), files, strict=True):
        torch.jit.save(model, file)
    assert files[0].tell() >= 20 * files[1].tell()
    assert all(torch.equal(small(ids), table(ids)) for ids, _ in blocks)


@pytest.mark.parametrize(("world", "fused"), [(2, True), (3, False)])
def test_sharded(log_and_weights, world, fused):
    blocks, _ = log_and_weights
    difference = (
        (on_ranks(world, train, blocks, fused)[0] - train(0, 1, blocks, fused).weight).abs().max()
    )
    print(f"difference {difference:.2g}")
    assert difference < 1e-5
