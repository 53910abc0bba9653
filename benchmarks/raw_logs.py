"""Benchmarks hashing against TensorFlow, and the whole command against Vowpal Wabbit."""

import importlib.util
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peers
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import torch
from timing import Contender, Row, Settings, race

import torch_sparsegrad as tsg

LONG, LONGEST = 4_000_000, 12_000_000
COUNTS, CATEGORIES = range(1, 14), range(14, 40)  # the columns of Criteo's format
OUR_OPTIONS = "--model wide --rows 4194304 --batch-size 4096 --sweep"
VW_OPTIONS = "--ftrl --ftrl_alpha 0.1 --l1 1 --l2 1 -b 22 --loss_function logistic"
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


def _names(numbers: Any) -> Any:
    """Formats each number as eight hexadecimal digits, like Criteo's categories."""
    digits = _HEX[(numbers[:, None] >> np.arange(28, -1, -4)) & 15]
    return pa.array(np.ascontiguousarray(digits).view("S8")[:, 0]).cast(pa.string())


def hashing(settings: Settings) -> list[Row]:
    """hash_bucket on an Arrow column of a million strings, in ms."""
    random, rows = np.random.default_rng(0), []
    short = _names(random.integers(2**32, size=10**6))
    for name, repeats in (("8", np.ones(10**6, int)), ("8 to 96", random.integers(1, 13, 10**6))):
        column = pc.binary_repeat(short, pa.array(repeats))
        contenders = {"ours": _our_hashing(column)}
        if tf := peers.optional("tensorflow"):
            contenders["TensorFlow"] = _tensorflow_hashing(tf, column)
        times = race(contenders)
        row: Row = {"bytes a string": name, **times}
        rows.append(row | ({"speed-up": times["TensorFlow"] / times["ours"]} if tf else {}))
    return rows


def _our_hashing(column: Any) -> Contender:
    return lambda _: tsg.features.hash_bucket(column, 1_000_003)


def _tensorflow_hashing(tf: Any, column: Any) -> Contender:
    strings = tf.constant(column.to_pylist())
    return lambda _: tf.strings.to_hash_bucket_fast(strings, 1_000_003)


def _sample(path: Path | None) -> list[Any]:
    """Returns the columns of a log in Criteo's format. Without a path, they are random."""
    if path is None:
        random, size = np.random.default_rng(0), 30_000
        numbers = [random.random(size) < 0.25, *(random.zipf(1.5, size) % 10**4 for _ in COUNTS)]
        texts = [pa.array(each.astype(int)).cast(pa.string()) for each in numbers]
        return texts + [_names(random.zipf(1.3, size) % 2**32) for _ in CATEGORIES]
    names = [str(i) for i in range(CATEGORIES.stop)]
    table = pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(column_names=names),
        pyarrow.csv.ParseOptions(delimiter="\t"),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    return [column.combine_chunks() for column in table.columns]


def _as_tokens(columns: list[Any]) -> list[Any]:
    """Returns the label and the count columns as Vowpal Wabbit's tokens.

    Counts are bucketed by bit length, which serves Vowpal Wabbit far better than raw counts.
    """
    tokens = [pc.if_else(pc.equal(columns[0], "1"), "1 |", "-1 |")]
    for i in COUNTS:
        counts = [text and int(float(text)) for text in columns[i].to_pylist()]
        tokens.append(
            pa.array([f"{i}={n if n == '' or n < 4 else f'b{n.bit_length()}'}" for n in counts])
        )
    return tokens


def _write(path: Path, columns: list[Any], separator: str) -> None:
    lines = pc.binary_join_element_wise(pc.binary_join_element_wise(*columns, separator), "", "\n")
    with path.open("ab") as file:
        file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])


def _as_typed(columns: list[Any]) -> Any:
    """Returns the columns as a warehouse stores them: integers, strings, and nulls if empty."""
    with_nulls = [pc.if_else(pc.equal(each, ""), None, each) for each in columns]
    counts = [each.cast(pa.float64()).cast(pa.int64()) for each in with_nulls[: CATEGORIES.start]]
    names = ["label", *(f"I{i}" for i in COUNTS), *(f"C{i - COUNTS[-1]}" for i in CATEGORIES)]
    return pa.table(counts + with_nulls[CATEGORIES.start :], names)


def write_logs(sample: list[Any], rows: int | None, stem: Path) -> None:
    """Writes a log of `rows` rows drawn from the sample, or the sample itself if `rows` is None.

    A category that occurs only once in the sample gets a fresh name each time it is drawn, so the
    vocabulary keeps growing.
    """
    random, tokens, size = np.random.default_rng(0), _as_tokens(sample), len(sample[0])
    codes = [sample[i].dictionary_encode().indices.to_numpy() for i in CATEGORIES]
    unique = [np.bincount(each)[each] == 1 for each in codes]
    (parts := stem.with_suffix(".parts")).mkdir()
    for part in range(rows // 100_000 if rows else 1):
        drawn = random.integers(size, size=100_000) if rows else np.arange(size)
        columns, own_tokens = ([each.take(drawn) for each in both] for both in (sample, tokens))
        for i, once in zip(CATEGORIES, unique, strict=True):
            if rows:
                fresh = _names(random.integers(2**32, size=int(once[drawn].sum())))
                columns[i] = pc.replace_with_mask(columns[i], pa.array(once[drawn]), fresh)
            own_tokens.append(pc.binary_join_element_wise(str(i), columns[i], "="))
        _write(stem.with_suffix(".tsv"), columns, "\t")
        _write(stem.with_suffix(".vw"), own_tokens, " ")
        if rows == LONGEST:
            pyarrow.parquet.write_table(_as_typed(columns), parts / f"part-{part}.parquet")


class Run(NamedTuple):
    seconds: float
    megabytes: float
    test_loss: float


_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print("peak", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _run(*command: object) -> Run:
    """Runs a Python command, and returns its time, peak memory and test loss.

    A small process launches the command, because a child's peak memory starts at its parent's size.
    """
    start = time.perf_counter()
    words = [sys.executable, "-S", "-c", _MEASURE, sys.executable, *map(str, command)]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    seconds, output = time.perf_counter() - start, result.stdout + result.stderr
    loss, peak = (
        float(re.findall(pattern, output)[-1])
        for pattern in (r"(?:log loss|average loss =) +([\d.]+)", r"peak (\d+)")
    )
    return Run(seconds, peak / 1024, loss)


def _ours(data: Path, batch_size: int = 4096) -> Run:
    options = OUR_OPTIONS.replace("4096", str(batch_size)).split()
    return _run("-m", "torch_sparsegrad", "train", "--data", data, "--out", data.parent, *options)


def _vowpal_wabbit(stem: Path, rows: int, *more: object) -> Run | None:
    if not importlib.util.find_spec("vowpalwabbit"):
        return None
    files = "-d", f"{stem}.vw", "-f", f"{stem}.model", "--holdout_after", rows * 4 // 5
    return _run("-m", "vowpalwabbit", *files, *VW_OPTIONS.split(), *more)


def _write_cache(stem: Path) -> None:
    if importlib.util.find_spec("vowpalwabbit"):
        words = "-m", "vowpalwabbit", "-d", f"{stem}.vw", "-b", "22", "--cache", "--noop", "--quiet"
        subprocess.run([sys.executable, *words], check=True)


def _compared(rows: int, form: str, ours: Run, theirs: Run | None) -> Row:
    row: Row = {"rows": rows, "from": form, "ours": ours.seconds, "our peak MB": ours.megabytes}
    if theirs is not None:
        row |= {"Vowpal Wabbit": theirs.seconds, "speed-up": theirs.seconds / ours.seconds}
        if rows < LONG:  # the long logs repeat their rows, so their test loss means nothing
            row |= {"our test loss": f"{ours.test_loss:.4f}", "its": f"{theirs.test_loss:.4f}"}
    return row


def raw_log(settings: Settings) -> list[Row]:
    """The whole command on a log, in seconds. Both train on four fifths, and test on the rest."""
    sample, rows = _sample(settings.click_log), []
    for size in (None, LONG, LONGEST):
        with tempfile.TemporaryDirectory() as folder:
            write_logs(sample, size, stem := Path(folder, "log"))
            count, ours = (
                size or len(sample[0]),
                _ours(stem.with_suffix(".tsv"), 4096 if size else 256),
            )
            rows.append(_compared(count, "text", ours, _vowpal_wabbit(stem, count)))
            if size == LONGEST:
                _write_cache(stem)
                cached = _vowpal_wabbit(stem, count, "--cache")
                rows.append(
                    _compared(count, "Parquet, cache", _ours(stem.with_suffix(".parts")), cached)
                )
    return rows


def one_row(settings: Settings) -> list[Row]:
    """The command's saved linear model scores raw rows of 39 columns, in ms."""
    sample, contenders = _sample(settings.click_log), {}
    with tempfile.TemporaryDirectory() as folder:
        write_logs(sample, None, stem := Path(folder, "log"))
        _ours(stem.with_suffix(".tsv"), 256)
        model = torch.jit.load(Path(folder, "model.pt"))
    for count in (1, 100):
        cells = tsg.features.strings(
            [[each[i].as_py() for each in sample[1:]] for i in range(count)]
        )
        packed = cells.flat_values, cells.nested_row_splits[1]
        contenders[f"{count} row(s)"] = lambda _, packed=packed: model(*packed)
    return [dict(race(contenders))]
