"""The SASRec example: its model, its metric, its reader, and whole runs."""

import argparse
import copy
import gzip
import math
import re

import pytest
import torch
import train_sasrec
from sasrec import SASRec, group_by_length
from sequence_data import generate_histories, read_histories
from torch import nn
from train_sasrec import Quality, evaluate

import torch_sparsegrad as tsg

pytestmark = pytest.mark.cpu_only
ITEMS, WIDTH, WINDOW = 30, 16, 12
LENGTHS = [5, 1, 20, 3, 12, 2, 4, 9, 5]


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = SASRec(ITEMS, WIDTH, window=WINDOW).double().eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)  # the usual 0.02 leaves attention nearly uniform
    return model


@pytest.fixture
def histories():
    ids = torch.randint(ITEMS, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0))
    return tsg.RaggedTensor.from_row_lengths(ids, LENGTHS)


def stock_layer(block):
    layer = nn.TransformerEncoderLayer(
        WIDTH, 2, 4 * WIDTH, 0.0, "gelu", 1e-12, batch_first=True, dtype=torch.float64
    )
    layer.self_attn.in_proj_weight = block.query_key_value.weight
    layer.self_attn.in_proj_bias = block.query_key_value.bias
    layer.self_attn.out_proj = block.output
    layer.linear1, _, layer.linear2 = block.feed_forward
    layer.norm1, layer.norm2 = block.attention_norm, block.feed_forward_norm
    return layer


def padded_reference(model, rows):
    """Runs the model's weights in torch's own layers, with every row padded on the left."""
    ids = torch.tensor([([-1] * WINDOW + row)[-WINDOW:] for row in rows])
    hidden = torch.ones(WINDOW, WINDOW, dtype=torch.bool).triu(1) | (ids < 0)[:, None]
    hidden &= ~torch.eye(WINDOW, dtype=torch.bool)  # or the padding's softmax would be NaN
    states = model.norm(model.items.weight[ids] + model.positions.weight)
    for block in model.blocks:
        states = stock_layer(block)(states, hidden.repeat_interleave(2, 0))
    return states[ids >= 0]


def test_values_and_gradients_equal_those_of_a_padded_stock_transformer(model, histories):
    reference = copy.deepcopy(model)
    states, expected = model(histories), padded_reference(reference, histories.to_list())
    assert states.row_lengths().tolist() == [min(length, WINDOW) for length in LENGTHS]
    torch.testing.assert_close(states.values, expected)
    upstream = torch.randn_like(expected)
    states.values.backward(upstream)
    expected.backward(upstream)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(tsg.IndexedSlices.from_grad(ours).to_dense(), theirs.grad)


def test_an_item_changes_only_its_own_and_later_states_of_its_history(model, histories):
    histories = histories[:, :WINDOW]
    user, position = histories.value_rowids(), histories.positions().values
    changed = (histories.values + ((user == 7) & (position == 4))) % ITEMS
    difference = model(histories).values - model(histories.with_flat_values(changed)).values
    assert torch.equal(difference.abs().amax(1) > 1e-9, (user == 7) & (position >= 4))


def test_attention_pads_a_history_to_less_than_twice_its_length():
    groups = group_by_length(torch.arange(1, 51))
    assert [int(each[-1]) for each in groups] == [1, 2, 4, 8, 16, 32, 50]


@pytest.mark.parametrize(
    ("history", "rank"),
    [
        ([19, 0], 1),
        ([19, 2], 3),
        ([0, 1, 2], 1),  # the two better items were seen
        ([19, 9], 10),
        ([19, 10], None),
        ([3, 10], 10),
        ([0, 0], None),  # a repeat
    ],
)
def test_the_metric_when_lower_ids_score_higher(history, rank):
    histories = tsg.RaggedTensor.from_list([history, [19, 18]])  # the second user is a miss
    quality = evaluate(lambda seen: -torch.arange(20.0).repeat(len(seen), 1), histories)
    assert quality == pytest.approx((0.5, 0.5 / math.log2(1 + rank)) if rank else (0, 0))


@pytest.mark.parametrize("score", [0.0, math.nan])
def test_a_model_that_scores_all_items_alike_has_no_hits(score):
    histories = tsg.RaggedTensor.from_list([[5, item] for item in range(20)])
    assert evaluate(lambda seen: torch.full((len(seen), 20), score), histories) == (0, 0)


def test_training_keeps_the_best_epoch_and_never_reads_the_validation_item(monkeypatch):
    def weights_after(histories, ndcgs):
        results = iter(ndcgs)
        monkeypatch.setattr(train_sasrec, "evaluate", lambda *_: Quality(0, next(results)))
        torch.manual_seed(0)
        model = SASRec(ITEMS + 1, WIDTH)
        args = {"epochs": len(ndcgs), "batch_size": 8, "negatives": 8, "lr": 0.01, "item_lr": 0.01}
        assert train_sasrec.train(model, histories, argparse.Namespace(**args)) == 2
        return model.state_dict()

    histories = generate_histories(20, ITEMS)
    other = tsg.RaggedTensor.cat([histories[:, :-1], histories[:, -1:] * 0], 1)
    expected = weights_after(histories, [0.1, 0.3])
    torch.testing.assert_close(weights_after(other, [0.1, 0.3, 0.2]), expected)


def test_it_learns_on_generated_histories(capsys):
    train_sasrec.main(["--epochs", "8"])
    ours, popularity = re.findall(r"test, \w+: +hit rate at 10 ([\d.]+)", capsys.readouterr().out)
    assert float(ours) > 2 * float(popularity) > 0.2


CLEAN = "1 5 6 7 8\n2 900000000000 5 6\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\n \n\n"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace("\n", " \r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
    ],
)
def test_spellings_of_one_file(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(text.encode()))
    for name in ("a.txt", "a.txt.gz"):
        assert read_histories(tmp_path / name).to_list() == [[5, 6, 7, 8], [900000000000, 5, 6]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1 5 6 7 8\n\n2 5 0 6\n", "line 3: the item 0 is not positive"),
        (b"1 5 -6 7 8\n", "line 1: the item -6 is not positive"),
        (b"1 5 6 7 8\n2 5 soap\n", "line 2: 'soap' is not an integer"),
        (b"1,5,6,7,8\n", "line 1: '1,5,6,7,8' is not an integer.*spaces or tabs"),
        (b"1 5 6 7 " + b"9" * 19, "line 1: .* at most 18 digits"),
        (CLEAN.encode("utf-16"), "line 1: .*UTF-8"),
        (b"1 5\n1 6\n", "line 2: the user 1 is on line 1 too"),
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"1 5 6 7\n2\n", "no user in .* has 4 items"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (path := tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        train_sasrec.main(["--data", str(path)])


def test_missing_and_truncated_files(tmp_path):
    (tmp_path / "cut.txt.gz").write_bytes(gzip.compress(CLEAN.encode())[:-10])
    for name in ("cut.txt.gz", "absent.txt"):
        with pytest.raises(SystemExit, match=f"cannot read .*{name}"):
            train_sasrec.main(["--data", str(tmp_path / name)])


def test_short_histories_are_left_out_and_ids_may_have_gaps(tmp_path, capsys):
    (path := tmp_path / "a.txt").write_text(CLEAN + "3 44 45\n4\n")
    train_sasrec.main(["--data", str(path), "--epochs", "1"])
    printed = capsys.readouterr().out
    assert "Left out 2 user(s)" in printed and "2 users, 5 items, 7 events" in printed
