"""Hashed logistic regression, 256 examples a step, with a summed loss, lr 0.1 and l1 = l2 = 1.

It runs on a generated log against the float64 reference. Given --click-log and --click-state, it
also runs on a real one against TensorFlow's weights. The real log's terms keep it out of this
repository.
"""

import io
import zlib

import numpy as np
import pytest
import reference
import torch
from helpers import both_modes, needs_torchscript
from ranks import on_ranks
from sklearn.metrics import roc_auc_score

import torch_sparsegrad as tsg

ROWS = 2**20
pytestmark = pytest.mark.cpu_only


def generate_log(examples):
    """Returns ids and labels for twenty Zipf-distributed columns. Few values affect the label."""
    random = np.random.default_rng(0)
    ids = random.integers(ROWS, size=(20, 50_000))[
        range(20), random.zipf(1.25, (examples, 20)) % 50_000
    ]
    logits = (random.normal(0, 0.8, ROWS) * (random.random(ROWS) < 0.15))[ids].sum(1) - 1
    clicked = random.random(examples) < 1 / (1 + np.exp(-logits))
    return torch.from_numpy(ids), torch.from_numpy(clicked).float()


def read_log(path):
    """Returns the ids that TensorFlow trained on, and the labels.

    An id is the CRC-32 of `COLUMN=value` modulo ROWS, with counts bucketed by bit length.
    """

    def cell(name, text):
        if name[0] == "I" and text:
            count = int(float(text))
            text = count if count < 4 else f"b{count.bit_length()}"
        return zlib.crc32(f"{name}={text}".encode()) % ROWS

    (batch,) = tsg.data.read(path, 2**20, label="label")
    columns = [[cell(n, text) for text in batch[n].to_pylist()] for n in batch.columns[1:]]
    return torch.tensor([*columns, [cell("bias", "1")] * len(batch)]).t().contiguous(), batch.labels


def training_batches(log):
    return zip(*(each[: len(each) * 4 // 5].split(256) for each in log), strict=True)


def train(rank, world, examples, fused, state=None):
    options = {"freeze": False, "mode": "sum", "fused": fused}
    if world == 1:
        table = tsg.nn.EmbeddingBag.from_pretrained(torch.zeros(ROWS, 1), **options)
    else:
        table = tsg.distributed.ShardedEmbeddingBag.from_pretrained(
            torch.zeros(ROWS, 1), average_gradients=False, **options
        )
    optimizer = tsg.optim.FTRL(table.parameters(), lr=0.1, l1=1, l2=1)
    for ids, labels in training_batches(examples):
        criterion = torch.nn.BCEWithLogitsLoss(reduction="sum")
        criterion(table(ids[rank::world]), labels[rank::world, None]).backward()
        optimizer.step()
        optimizer.zero_grad()
    if state is not None:
        state.update(optimizer.state[table.weight])
    return table if world == 1 else table.full_weight()


@pytest.fixture(scope="module", params=["generated", "real"])
def log_and_weights(request):
    if request.param == "generated":
        examples = generate_log(10_000)
        state = [torch.full((ROWS, 1), value, dtype=torch.float64) for value in (0, 0.1, 0)]
        for ids, labels in training_batches(examples):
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
        return examples, state[0].float()
    log, saved = request.config.getoption("click_log"), request.config.getoption("click_state")
    if not (log and saved):
        pytest.skip("needs --click-log and --click-state")
    weights, arrays = torch.zeros(ROWS, 1), np.load(saved)
    weights[arrays["rows"]] = torch.tensor(arrays["weight"]).view(-1, 1)
    return read_log(log), weights


def auc(weights, examples):
    ids, labels = (each[len(each) * 4 // 5 :] for each in examples)
    return roc_auc_score(labels, weights[ids].sum((1, 2)))


@both_modes
def test_one_process(log_and_weights, fused):
    examples, want = log_and_weights
    table = train(0, 1, examples, fused)
    got, kept = table.weight.detach(), int(table.weight.count_nonzero())
    print(
        f"difference {(got - want).abs().max():.2g}, {kept} non-zero, AUC {auc(got, examples):.6f}"
    )
    assert (got - want).abs().max() < 1e-5 and abs(kept - want.count_nonzero()) <= 2 < kept


def test_the_state_on_the_real_log_is_tensorflows(request):
    log, saved = request.config.getoption("click_log"), request.config.getoption("click_state")
    if not (log and saved):
        pytest.skip("needs --click-log and --click-state")
    train(0, 1, read_log(log), True, state := {})
    arrays = np.load(saved)
    for name, values in state.items():
        want = torch.tensor(arrays[name]).flatten()
        torch.testing.assert_close(values[arrays["rows"], 0], want, atol=1e-3, rtol=1e-5)


@needs_torchscript
def test_the_compacted_model(log_and_weights):
    examples, _ = log_and_weights
    table = train(0, 1, examples, True)
    full, small = torch.jit.script(table), torch.jit.script(tsg.nn.compact(table))
    files = [io.BytesIO(), io.BytesIO()]
    for model, file in zip((full, small), files, strict=True):
        torch.jit.save(model, file)
    assert files[0].tell() >= 20 * files[1].tell()
    assert torch.equal(small(examples[0]), table(examples[0]))


@pytest.mark.parametrize(("world", "fused"), [(2, True), (3, False)])
def test_sharded(log_and_weights, world, fused):
    examples, _ = log_and_weights
    difference = (
        (on_ranks(world, train, examples, fused)[0] - train(0, 1, examples, fused).weight)
        .abs()
        .max()
    )
    print(f"difference {difference:.2g}")
    assert difference < 1e-5
