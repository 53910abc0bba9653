"""The order of a log's examples: over passes, ranks and resumes."""

import json
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks

import torch_sparsegrad as tsg

pytestmark = pytest.mark.cpu_only
SIZES = [23, 0, 40, 1, 37]


def write_days(folder, sizes=SIZES):
    """Writes one file per day. Column `n` numbers the examples, and every fourth is a click."""
    for day in range(len(sizes)):
        numbers = range(sum(sizes[:day]), sum(sizes[: day + 1]))
        rows = "".join(f"{int(n % 4 == 0)},{n},{1 + n % 2}\n" for n in numbers)
        (folder / f"day{day}.csv").write_text(f"y,n,w\n{rows}")
    return folder


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    return write_days(tmp_path_factory.mktemp("days"))


def numbers(batches):
    return [int(n) for batch in batches for n in batch["n"].to_pylist()]


def test_batches_span_files_and_every_pass_starts_anew(days):
    log = tsg.data.read(days, 16, label="y", weight="w")
    assert log.columns == ["y", "n", "w"] and len(first := next(iter(log))) == 16
    assert first.labels[:5].tolist() == [1, 0, 0, 0, 1] and first.weights[:3].tolist() == [1, 2, 1]
    assert list(map(len, log)) == [16] * 6 + [5] and numbers(log) == list(range(101))
    assert numbers(torch.utils.data.DataLoader(log, batch_size=None)) == list(range(101))


def test_workers_are_refused(days):
    loader = torch.utils.data.DataLoader(tsg.data.read(days, 16), batch_size=None, num_workers=1)
    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(loader)


def test_a_shuffle_stays_within_its_windows_and_follows_the_seed_and_the_pass(days):
    log, same, other = (tsg.data.read(days, 7, shuffle=30, seed=seed) for seed in (0, 0, 1))
    first = numbers(log)
    assert first == numbers(same) != numbers(other) and numbers(log) != first != sorted(first)
    assert [n // 30 for n in first] == [n // 30 for n in range(101)] and len(set(first)) == 101


def test_dropped_negatives_leave_their_weight_to_the_rest(tmp_path):
    log = tsg.data.read(
        write_days(tmp_path, [40_000]), 10**5, label="y", weight="w", keep_negatives=0.25
    )
    (batch,), (again,) = log, log
    assert batch.labels.sum() == 10_000 and set(batch.weights.tolist()) == {1, 4, 8}
    assert (batch.weights * (1 - batch.labels)).sum() == pytest.approx(50_000, rel=0.03)
    assert numbers([batch]) != numbers([again])


@given(
    st.sampled_from([0, 7, 50, 500]),
    st.sampled_from([1, 0.5]),
    st.lists(st.tuples(st.integers(1, 30), st.integers(0, 4)), max_size=4),
)
def test_resuming_anywhere_gives_the_unbroken_order(days, shuffle, kept, stops):
    def open_log(size):
        return tsg.data.read(days, size, label="y", shuffle=shuffle, keep_negatives=kept)

    unbroken, got = open_log(9), []
    list(unbroken), (want := numbers(unbroken))  # `want` is the order of the second pass
    list(log := open_log(9)), got.extend(numbers(islice(log, 1)))
    for size, count in [*stops, (5, None)]:
        state, log = json.loads(json.dumps(log.state_dict())), open_log(size)
        log.load_state_dict(state)
        # Fitting an encoder must not count as a pass over the log.
        tsg.features.Encoder({"n": tsg.features.Number()}).fit(log)
        got += numbers(islice(log, count))
    assert got == want


@pytest.mark.parametrize("shuffle", [0, 30])
@pytest.mark.parametrize("batches", [2, 12, None])
def test_it_resumes_into_files_that_were_added(tmp_path, shuffle, batches):
    got = numbers(islice(log := tsg.data.read(write_days(tmp_path), 8, shuffle=shuffle), batches))
    longer = tsg.data.read(write_days(tmp_path, [*SIZES, 50]), 8, shuffle=shuffle)
    longer.load_state_dict(log.state_dict())
    assert sorted(got + numbers(longer)) == list(range(151))


def test_the_state_of_another_log_is_refused(days):
    state = tsg.data.read(days, 8).state_dict()
    with pytest.raises(ValueError, match=r"has the file day0\.csv"):
        tsg.data.read(days / "day[1-4].csv", 8).load_state_dict(state)
    with pytest.raises(ValueError, match="shuffle was 0"):
        tsg.data.read(days, 8, shuffle=5).load_state_dict(state)


def read_some(rank, world, days, state, count):
    log = tsg.data.read(days, 6, label="y", shuffle=20, seed=3)
    encoder = tsg.features.Encoder({"n": tsg.features.Number()}).fit(next(iter(log)))
    log.load_state_dict(state or tsg.data.read(days, 6, label="y", shuffle=20, seed=3).state_dict())
    batches = list(islice(log, count))
    assert sum(len(encoder(batch)) for batch in batches) == len(numbers(batches))
    return (
        numbers(batches),
        len(batches),
        log.state_dict(),
        encoder.state_dict()["fitted.of_n.values"].item(),
    )


def test_on_1_2_and_3_ranks_every_example_is_read_once(days):
    got, state = [], None
    for world, count in ((2, 3), (1, 2), (3, None)):
        own, counts, states, medians = zip(
            *on_ranks(world, read_some, days, state, count), strict=True
        )
        assert len(set(counts)) == len(set(medians)) == len({s["position"] for s in states}) == 1
        got, state = got + [n for each in own for n in each], states[-1]
    assert sorted(got) == list(range(101))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"paths": []}, "paths is empty"),
        ({"paths": "missing/*.csv"}, "is no file"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"keep_negatives": 0}, "keep_negatives is 0"),
        ({"keep_negatives": 0.5}, "give the label"),
        ({"shuffle": -1}, "shuffle is -1"),
        ({"format": "xml"}, "format is 'xml'"),
        ({"names": "abc"}, "names is 'abc'"),
        ({"separator": "::"}, "one ASCII character"),
        ({"encoding": "none"}, "encoding is 'none'"),
        ({"weight": "size"}, "no column 'SIZE'"),
    ],
)
def test_bad_arguments(days, options, words):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=words):
        tsg.data.read(**{"paths": days, "batch_size": 4} | options)
