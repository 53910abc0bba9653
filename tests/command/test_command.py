"""Whole runs of the command, on logs whose right result is known."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import needs_torchscript
from processes import TORCHRUN, python
from sklearn.metrics import log_loss

import torch_sparsegrad as tsg
from torch_sparsegrad import _command
from torch_sparsegrad._command import report

pytestmark = pytest.mark.cpu_only
COUNT = 5_000


def write(path, data):
    if isinstance(data, str):
        path.write_text(data)
    elif path.suffix == ".parquet":
        pd.DataFrame(data).to_parquet(path)
    else:
        pd.DataFrame(data).to_csv(path, index=False)
    return path


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(report, "draw", lambda *args: None)

    def run(*words):
        _command.run(list(map(str, words)))
        return capsys.readouterr().out

    return run


@pytest.fixture
def train(tmp_path, command):
    def run(data, *options, name="log.csv"):
        log = write(tmp_path / name, data)
        return command(
            "train", "--data", log, "--out", tmp_path / "run", "--rows", 2**14, "--sweep", *options
        )

    return run


@pytest.fixture
def predict(tmp_path, command):
    def run(data, *options, name="new.csv"):
        log, out = write(tmp_path / name, data), tmp_path / "scores.txt"
        command("predict", tmp_path / "run", "--data", log, "--out", out, *options)
        return np.loadtxt(out, ndmin=1)

    return run


def figure(name, output):
    return float(re.search(rf"test {name} +([\d.]+)", output)[1])


def auc(output):
    return figure("AUC", output)


def shares(seed=0):
    return np.random.default_rng(seed).random(COUNT)


def site_log(seed=0):
    """Returns a log in which odd sites are always clicked, and even sites never."""
    sites = (shares(seed) * 40).astype(int) + 100 * (seed + 1)
    return {"label": sites % 2, "site": sites}


def noisy_log():
    sites = site_log()["site"]
    return {"label": (shares(1) < 0.1 + 0.3 * (sites % 2)).astype(int), "site": sites}


def history_log():
    items = np.random.default_rng(0).integers(1, 60, (COUNT, 3))
    return {
        "label": (items < 10).any(1).astype(int),
        "history": ["^".join(map(str, r)) for r in items],
    }


def svm_log(field="", extra=lambda row: ""):
    rows = enumerate(shares())
    return "".join(
        f"{1 if x > 0.5 else -1} {field}3:1 {field}17:{x - 0.5}{extra(i)}\n" for i, x in rows
    )


@pytest.mark.parametrize(
    ("scale", "model"),
    [
        (lambda x: x, "wide-and-deep"),
        (lambda x: x * -1e-12, "wide"),
        (lambda x: x * 1e15, "wide"),
        (lambda x: x - 0.3, "wide"),
        (lambda x: x + 1.7e9, "wide-and-deep"),
        (lambda x: 10 ** (x * 20), "wide"),
    ],
)
@pytest.mark.parametrize("cut", [0.5, 0.2])
def test_numbers_keep_their_information_at_any_scale(train, scale, cut, model):
    log = {"label": (shares() > cut).astype(int), "share": scale(shares())}
    assert auc(train(log, "--numeric", "share", "--model", model)) > 0.95


def test_lists_and_crosses_learn_what_plain_columns_cannot(train):
    assert auc(train(history_log())) < 0.6 < 0.9 < auc(train(history_log(), "--list", "history=^"))
    a, b = site_log()["label"], site_log(1)["label"]
    log, wide = {"label": a ^ b, "a": a, "b": b}, ("--model", "wide")
    assert auc(train(log, *wide)) < 0.8 < 0.99 < auc(train(log, *wide, "--cross", "a,b"))


def test_it_prints_the_kinds_and_points_out_numbers_and_leaks(train):
    log = noisy_log() | {"price": shares(2), "dwell": noisy_log()["label"] * 5, "city": "Oslo"}
    output = train(log)
    assert re.findall(r"Note: (\w+) (holds numbers|gives the label away)", output) == [
        *(("SITE", "holds numbers"), ("PRICE", "holds numbers"), ("DWELL", "gives the label away"))
    ]
    output = train(log, "--numeric", "price", "--ignore", "dwell", "--group", "dwell")
    kinds = {"LABEL": "label", "SITE": "category", "PRICE": "number", "DWELL": "left out"}
    assert kinds.items() < dict(re.findall(r"(?m)^  (\w+) +(.*)", output)).items()
    assert 0.6 < auc(output) < 0.8 and "test group AUC    nan" in output


def test_parquets_types_choose_the_kinds(train):
    seconds = (shares() * 10**8).astype(int)
    log = {"label": seconds // 3600 % 24 < 12, "when": pd.to_datetime(seconds, unit="s")}
    log |= {
        "price": shares(1),
        "site": np.where(seconds % 9, 101.0, np.nan),
        "seen": [["a"]] * COUNT,
    }
    output = train(log, "--group", "site", name="log.parquet")
    kinds = dict(re.findall(r"(?m)^  (\w+) +(\w+)", output))
    assert list(kinds.values()) == ["label", "time", "number", "category", "list"]
    assert auc(output) > 0.99 < figure("group AUC", output)
    assert auc(train({"label": log["label"], "when": seconds}, "--time", "when")) > 0.99
    with pytest.raises(SystemExit, match=r"WHEN has numbers such as 45304\.5, .* spreadsheet"):
        train({"label": log["label"], "when": 45304.5}, "--time", "when")


@pytest.mark.parametrize(
    ("name", "field"), [("log.libsvm", ""), ("log.libffm", "2:"), ("log.vw", "| ")]
)
def test_formats_of_tokens_train_and_predict(train, predict, name, field):
    assert auc(train(svm_log(field), 1, 2, name=name)) > 0.95
    assert ((predict(svm_log(field), name=name) > 0.5) == (shares() > 0.5)).mean() > 0.9


@pytest.mark.parametrize("model", ["wide", "wide-and-deep"])
@pytest.mark.parametrize(
    "extra", [lambda row: " 999:5e19" * (row % 300 == 0), lambda row: f" 5:{row * 7919 % 900_000}"]
)
def test_huge_values_of_pairs_do_no_harm(train, extra, model):
    assert figure("log loss", train(svm_log(extra=extra), "--model", model, name="log.svm")) < 0.69


def test_a_model_that_is_not_finite_is_not_saved(train, tmp_path):
    with pytest.raises(SystemExit, match="no longer finite"):
        train(site_log() | {"w": [1] * 3999 + [3e38] * 1001}, "--weight", "w")
    assert not (tmp_path / "run").exists()


def test_weights_count_and_dropped_negatives_leave_the_calibration(train, predict):
    assert figure("calibration", train(noisy_log(), "--keep-negatives", 0.25)) == pytest.approx(
        1, abs=0.15
    )
    train(
        {"label": np.arange(COUNT) % 2, "site": 1, "w": 1 + np.arange(COUNT) % 2 * 2},
        "--weight",
        "w",
    )
    assert predict({"site": [1]}) == pytest.approx([0.75], abs=0.02)


def test_the_best_epoch_is_kept_and_a_test_set_may_be_given(train, predict, tmp_path):
    log = noisy_log() | {"row": np.arange(COUNT)}  # a unique id, on which later epochs overfit
    test = {"label": log["label"], "site": log["site"], "row": np.arange(COUNT)[::-1]}
    options = "--test", write(tmp_path / "test.csv", test), "--l1", 0, "--batch-size", 64
    output = train(log, *options, "--epochs", 3)
    losses = list(map(float, re.findall(r"test loss of ([\d.]+)\.", output)))
    assert len(losses) == 3 and figure("log loss", output) == min(losses) < losses[-1]
    assert log_loss(test["label"], predict(test)) == pytest.approx(min(losses), abs=1e-4)
    train(log, *options, "--epochs", 3, "--stop-after", COUNT + 640)
    assert re.findall(r"Epoch 3.*", output)[0] in train(log, *options, "--resume")


def test_resuming_on_another_file_trains_on_all_of_it(train):
    train(site_log())
    assert "Resuming after 4,000" in train(site_log(), "--resume", name="renamed.csv")
    output = train(dict(reversed(site_log(1).items())), "--resume")
    assert "from its first row" in output and auc(output) > 0.99
    assert "from its first row" in train(site_log(1), "--resume", "--from-start")


def test_ids_that_a_null_has_made_floats_keep_their_weights(train):
    train(site_log())
    floats = site_log() | {"site": [None, *site_log()["site"][1:]]}
    for name in ("log.csv", "log.parquet"):
        assert auc(train(floats, "--resume", "--stop-after", 1, name=name)) == 1


def test_resuming_with_other_options(train):
    log = site_log() | {"other": site_log(1)["site"]}
    train(log, "--stop-after", 512, "--numeric", "other")
    for options, words in (
        (["--numeric", "site"], r"--numeric: the checkpoint has \['OTHER'\]"),
        (["--list", "site=^"], "--list: the checkpoint has"),
        (["--model", "wide"], "--model: the checkpoint has"),
        (["--ignore", "other"], "less --ignore: the checkpoint has"),
    ):
        with pytest.raises(SystemExit, match=words):
            train(log, "--resume", *options)
    output = train(log, "--resume", "--l1", 1e9)
    assert "non-zero weights  0 of" in output and re.search("OTHER +number", output)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--ignore", "label"], "LABEL has two roles"),
        (["--ignore", "site", "--numeric", "site"], "SITE has two roles"),
        (["--ignore", "site", "--cross", "site,x"], "SITE has two roles"),
        (["--list", "site=^", "site=|"], "SITE has two roles"),
        (["--ignore", "site", "x"], "no column left"),
        (["--cross", "site,town"], "no column 'TOWN' for --cross"),
        (["--decimal", ","], "no column is --numeric"),
        (["--numeric", "x"], "line 3: X is '1.250', but its point may mark thousands"),
        (["--out", "/dev/null/run"], "no folder that can be written"),
    ],
)
def test_a_bad_option_gets_its_cause(train, options, words):
    with pytest.raises(SystemExit, match=words):
        train("label;site;x\n1;a;5\n0;b;1.250\n", *options)


def test_an_option_without_effect_is_named(capsys):
    _command.parse_arguments(["train", "--data", "log.csv", "--examples", "9"])
    _command.parse_arguments(["train", "--numeric", "age"])
    assert re.search(r"(?s)--examples has no effect.*--numeric has no", capsys.readouterr().err)


def test_a_broken_file_leaves_the_checkpoint_whole(train):
    train(site_log(), "--stop-after", 512, "--numeric", "site")
    broken = {"label": [0, 1] * 15_000, "site": [*range(20_000), "many", *range(9_999)]}
    with pytest.raises(SystemExit, match=r"log\.csv, line 20002: SITE is 'many'"):
        train(broken, "--resume")
    assert "Resuming after 512" in train(site_log(), "--resume")


def test_a_log_sorted_by_label_gets_the_reason(train):
    output = train(site_log() | {"label": np.sort(site_log()["label"])})
    assert "all 1,000 test examples have the label 1" in output and "sorted by label" in output


@needs_torchscript
@pytest.mark.parametrize(("exports", "tokens"), [(False, False), (False, True), (True, False)])
def test_the_saved_model_and_predict_give_the_test_loss(
    train, predict, tmp_path, monkeypatch, exports, tokens
):
    if exports:
        monkeypatch.delattr(torch.jit, "script")
    if tokens:
        labels, cells = zip(*(line.split(" ", 1) for line in svm_log().splitlines()), strict=True)
        output, rows = train(svm_log(), name="log.svm"), [[cell] for cell in cells]
        predicted = predict(svm_log(), name="new.svm")
    else:
        log = history_log() | {"site": site_log()["site"], "share": shares(1)}
        output = train(log, "--list", "history=^", "--numeric", "share", "--cross", "site,history")
        labels, predicted = log.pop("label"), predict(dict(reversed(log.items())))
        rows = [[f" {cell}" for cell in row] for row in zip(*log.values(), strict=True)]
    saved = tmp_path / "run" / ("model.pt2" if exports else "model.pt")
    model = torch.export.load(saved).module() if exports else torch.jit.load(saved)

    def score(rows):
        cells = tsg.features.strings(rows)
        return model(cells.flat_values, cells.nested_row_splits[1])

    np.testing.assert_allclose(score(rows), predicted, atol=1e-6)
    loss = log_loss([int(label) > 0 for label in labels[4000:]], predicted[4000:])
    assert figure("log loss", output) == pytest.approx(loss, abs=1e-4)
    with pytest.raises((RuntimeError, ValueError), match="is '3:many'"):
        score([[*rows[0][:-1], "3:many"]] * 2)


def test_a_failed_predict_leaves_the_old_file(train, predict, tmp_path):
    train(site_log(), "--numeric", "site")
    before = predict({"site": [1, 2]})
    with pytest.raises(SystemExit, match="line 3: SITE is 'many'"):
        predict({"site": [1, "many"]})
    assert np.loadtxt(tmp_path / "scores.txt").tolist() == before.tolist()
    assert not list(tmp_path.glob(".*"))


def test_explain_names_the_values_that_matter(train, command, tmp_path):
    log = history_log() | {"site": site_log(1)["site"] % 4, "share": shares(2)}
    has_seven = np.array(["7" in each.split("^") for each in log["history"]])
    log["label"] = (has_seven | (log["site"] == 3)).astype(int)
    train(
        log,
        "--list",
        "history=^",
        "--numeric",
        "share",
        "--cross",
        "site,history",
        "--model",
        "wide",
    )
    output = command("explain", tmp_path / "run", "--data", tmp_path / "log.csv", "--top", 40)
    rows = [line.split(None, 3) for line in output.splitlines()[1:]]
    found = {tuple(row[2:]): (float(row[0]), int(row[1].replace(",", ""))) for row in rows}
    assert len(rows) == 40 and set(list(found)[:2]) == {("SITE", "3"), ("HISTORY", "7")}
    assert found["HISTORY", "7"][0] > 0
    assert found["SITE", "3"][1] == (log["site"] == 3).sum() and found["SITE,HISTORY", "0,7"][0] > 0


def test_a_new_run_moves_a_trained_one_aside_only_when_it_has_something_to_save(train, tmp_path):
    train(site_log(), "--model", "wide")
    manifest = (run := tmp_path / "run").joinpath("checkpoint", "manifest.json").read_bytes()
    with pytest.raises(SystemExit, match="CLICKED"):
        train(site_log(), "--label", "clicked")
    assert (run / "checkpoint" / "manifest.json").read_bytes() == manifest
    train(site_log(1), "--model", "wide", "--checkpoint-every", 5)
    assert (run / "earlier-1" / "checkpoint" / "manifest.json").read_bytes() == manifest
    assert [each.name for each in run.glob("earlier-*")] == ["earlier-1"]


@pytest.mark.toolchain
def test_under_torchrun_it_trains_as_one_process_does(train, tmp_path):
    options = "--list", "history=^", "--epochs", 2, "--keep-negatives", 0.5, "--batch-size", 333
    want = figure("log loss", train(history_log(), *options))
    words = "train", "--data", tmp_path / "log.csv", "--out", tmp_path / "two", "--rows", 2**14
    output = python(*TORCHRUN, "-m", "torch_sparsegrad", *words, *options, "--sweep").stdout
    assert figure("log loss", output) == pytest.approx(want, abs=3e-4)
