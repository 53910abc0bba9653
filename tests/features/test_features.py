"""Compares hashes and crosses with TensorFlow's, for every kind of column."""

import io
import itertools
import math
import random

import farmhash
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from helpers import count_calls, golden, needs_torchscript
from hypothesis import given
from hypothesis import strategies as st
from processes import lacking, python
from samples.features import signed

from torch_sparsegrad import RaggedTensor
from torch_sparsegrad.features import cross, fingerprint, hash_bucket, strings, to_number

pytestmark = pytest.mark.cpu_only
CASES = golden("features")


def each_case(kind):
    cases = {name: case for name, case in CASES.items() if case["kind"] == kind}
    return pytest.mark.parametrize("case", cases.values(), ids=list(cases))


def cut(items, offsets):
    return [items[begin:end] for begin, end in itertools.pairwise(offsets.tolist())]


def stored(case, name):
    if f"{name}_bytes" in case:
        return cut(case[f"{name}_bytes"].tobytes(), case[f"{name}_offsets"])
    return case[name].tolist() if name in case else None


def objects(items):
    array = np.empty(len(items), object)
    for i, item in enumerate(items):
        array[i] = item
    return array


def decoded(items):
    try:
        return [item.decode() for item in items]
    except UnicodeError:
        return None


def arrow_forms(array):
    yield from (array, pa.concat_arrays([array, array]).slice(len(array)))
    yield pa.chunked_array([array[:1], array[:0], array[1:]])


def every_kind(items):
    """Yields the same flat column in each form that Python, NumPy and other libraries give it."""
    yield from (items, tuple(items), objects(items), pd.Series(objects(items)), pl.Series(items))
    if isinstance(items[0], int):
        yield from (torch.tensor(items), np.array(items), np.array(items[::-1])[::-1])
        yield from (pd.Series(items), pd.Series(items, dtype="Int64"), list(np.array(items)))
        yield from (*arrow_forms(pa.array(items)), pa.array(items).dictionary_encode())
        return
    yield strings(items)
    for kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        yield from arrow_forms(pa.array(items, kind))
    yield from arrow_forms(pa.array(items).dictionary_encode())
    if not any(item.endswith(b"\0") for item in items):  # NumPy's string types drop trailing NULs
        yield np.array(items)
    if texts := decoded(items):
        yield from (texts, np.array(texts, "T"), pd.Series(texts), pl.Series(texts))
        yield pl.Series(texts, dtype=pl.Categorical)
        yield from (pa.array(texts, kind) for kind in (pa.string(), pa.string_view()))


@each_case("fingerprint")
def test_fingerprints(case):
    for column in every_kind(items := stored(case, "input")):
        assert fingerprint(column).tolist() == case["output"].tolist(), type(column)
        assert list(map(bytes, strings(column).to_list())) == items


@each_case("bucket")
def test_buckets(case):
    (mask,) = stored(case, "mask") or [None]
    for column in every_kind(stored(case, "input")):
        ids = hash_bucket(column, int(case["num_buckets"]), mask_value=mask)
        assert ids.tolist() == case["output"].tolist(), type(column)


def as_ragged(rows):
    items = list(itertools.chain(*rows))
    flat = torch.tensor(items) if items and isinstance(items[0], int) else strings(items)
    return RaggedTensor.from_row_lengths(flat, list(map(len, rows)))


def as_list_view(rows):
    return pa.array(rows, pa.list_view(pa.array(rows).type.value_type))


@each_case("cross")
@pytest.mark.parametrize(
    "kind", [list, objects, pd.Series, pa.array, as_list_view, as_ragged, "chunked", "polars"]
)
def test_crosses(case, kind):
    kinds = {
        "chunked": lambda rows: list(arrow_forms(pa.array(rows)))[2],
        "polars": lambda rows: pl.from_arrow(pa.array(rows)),
    }
    columns = [cut(stored(case, f"col{i}"), case[f"col{i}_splits"]) for i in case["order"]]
    if len(columns[0]) == 0 and kind is as_list_view:
        kind = pa.array
    given = [kinds.get(kind, kind)(rows) if rows else as_ragged(rows) for rows in columns]
    options = {"num_bins": int(case["num_buckets"]), "hash_key": int(case["hash_key"])}
    assert cross(given, **options).to_list() == cut(case["output"].tolist(), case["output_splits"])
    if all(len(row) == 1 for rows in columns for row in rows):
        flat = [[row[0] for row in rows] for rows in columns]
        assert cross(flat, **options).tolist() == case["output"].tolist()


@each_case("bucketize")
def test_torchs_bucketize_is_keras_discretization(case):
    got = torch.bucketize(torch.tensor(case["input"]), torch.tensor(case["boundaries"]), right=True)
    assert got.tolist() == case["output"].tolist()


@given(seed=st.integers(0, 2**32))
def test_every_length_agrees_with_farmhash(seed):
    texts = [random.Random(seed + size).randbytes(size) for size in range(301)]
    assert torch.equal(fingerprint(texts), signed(map(farmhash.fingerprint64, texts)))


@pytest.mark.toolchain
def test_salted_hashes_match_keras():
    program = """
import keras, torch_sparsegrad as tsg
texts = ["", "é", *("abcdefghi"[i % 9] * i + "z" for i in range(70))]
for values, mask in ((texts, None), (texts, ""), ([-7, 0, 2**62], 0)):
    for salt in (0, 133, [133, 137], (2**63 - 1, 5)):
        want = keras.layers.Hashing(2**31 - 1, mask_value=mask, salt=salt)(values).numpy().tolist()
        got = tsg.features.hash_bucket(values, 2**31 - 1, mask_value=mask, salt=salt).tolist()
        assert got == want, (values, mask, salt)
"""
    result = python("-c", program, check=False)
    if "No module named 'keras'" in result.stderr:
        lacking("keras", "the test of salted hashes")
    assert result.returncode == 0, result.stderr[-2000:]


def test_siphash_gives_its_authors_example():
    key = [int.from_bytes(bytes(range(first, first + 8)), "little") for first in (0, 8)]
    assert hash_bucket([bytes(range(15))], 2**62, salt=key).item() == 0xA129CA6149BE45E5 % 2**62


def test_nulls_are_empty():
    want, with_nulls = fingerprint(["a", "", "a"]).tolist(), pa.array(["a", None, "a"])
    hidden = pa.array(["a", "hidden", "a"]).buffers()[1:]
    for column in (
        ["a", None, "a"],
        with_nulls,
        with_nulls.dictionary_encode(),
        pa.Array.from_buffers(pa.string(), 3, [with_nulls.buffers()[0], *hidden]),
        pd.Series(["a", math.nan, "a"], dtype=object),
        pd.Series(["a", None, "a"], dtype="category"),
        pl.Series(["a", None, "a"]),
    ):
        assert fingerprint(column).tolist() == want
    for kind in (list, pa.array, pl.Series, pd.Series):
        assert fingerprint(kind([["a", None], None, ["a"]])).to_list() == [want[:2], [], want[:1]]
    assert fingerprint(pa.nulls(1)).tolist() == want[1:2]


def test_shapes():
    matrix = np.array([["a", "b", "c"], ["d", "e", "f"]])
    assert torch.equal(fingerprint(matrix), fingerprint(list("abcdef")).view(2, 3))
    assert fingerprint(strings(matrix)).to_list() == fingerprint(matrix).tolist()
    assert hash_bucket(torch.ones(2, 0, 3, dtype=torch.int16), 5).shape == (2, 0, 3)
    assert fingerprint([]).shape == fingerprint(pa.chunked_array([], pa.string())).shape == (0,)
    assert fingerprint([[["a"], []], []]).ragged_rank == 2
    assert cross([matrix[:, :1], [1, 2]]).shape == (2,)
    assert cross([matrix, [1, 2]]).row_lengths().tolist() == [3, 3]
    assert torch.equal(cross([["a"], ["b"]]), cross([fingerprint(["a"]), fingerprint(["b"])]))


def test_arrows_strings_are_read_in_place():
    small, large = (pa.array(["some text"] * size).slice(1) for size in (10, 100_000))
    hash_bucket(small, 7)
    before = pa.total_allocated_bytes()
    assert count_calls(lambda: hash_bucket(small, 7)) == count_calls(lambda: hash_bucket(large, 7))
    with torch.profiler.profile(profile_memory=True) as profile:
        ids = hash_bucket(large, 7)
    assert sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) == ids.nbytes
    strings(large).flat_values.zero_()
    assert pa.total_allocated_bytes() == before and large[0].as_py() == "some text"


def test_numbers():
    good = ["0", "-0.5", "+1e3", ".5", "5.", "1E-2", "007", "123456789012345", "1e999", "1e-999"]
    assert to_number(good).tolist() == list(map(float, good))
    bad = ["", "-", ".", "e5", "1e", "1e+", "1 ", "1,5", "1.2.3", "0x1", "nan", "+-1", "1_0"]
    assert to_number(bad).isnan().all()
    assert to_number(bad, empty=7).nan_to_num().tolist() == [7] + [0] * (len(bad) - 1)


def with_offsets(offsets, validity=None):
    buffers = [pa.py_buffer(bytes(offsets := np.array(offsets, "i4"))), pa.py_buffer(b"abcd")]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, [validity, *buffers])


def text_with_splits(*splits):
    return RaggedTensor(torch.zeros(4, dtype=torch.uint8), [torch.tensor(splits)], False)


def long_lists(rows, length):
    return torch.zeros(rows, length, dtype=torch.int64)


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (lambda: fingerprint([1.5]), TypeError, "values holds 1.5"),
        (lambda: fingerprint(["a", 1]), TypeError, "values holds 'a' among"),
        (lambda: fingerprint([True]), TypeError, "values holds True"),
        (lambda: fingerprint(torch.ones(1)), TypeError, "holds torch.float32"),
        (lambda: fingerprint(np.ones(1)), TypeError, "holds float64"),
        (lambda: fingerprint(pa.array([[1.0]])), TypeError, "holds double"),
        (lambda: fingerprint(pd.Series([1, None])), TypeError, "holds float64"),
        (lambda: fingerprint([1, None]), ValueError, "null integer at position 1"),
        (lambda: fingerprint(pl.Series([1, None])), ValueError, "null integer at position 1"),
        (lambda: fingerprint([2**64]), ValueError, "18446744073709551616"),
        (lambda: fingerprint([-1, 2**63]), ValueError, "must fit int64 or uint64"),
        (lambda: fingerprint("text"), TypeError, "values is a str, but must be a column"),
        (lambda: fingerprint([["a"], "b"]), ValueError, "mixes lists with single values"),
        (lambda: fingerprint(text_with_splits(0, 9, 4)), ValueError, r"splits\[1\] = 9 is past"),
        (lambda: fingerprint(text_with_splits(0, 5)), ValueError, r"splits\[1\] = 5 is past"),
        (lambda: fingerprint(with_offsets([0, 99, 4])), ValueError, r"splits\[1\] = 99 is past"),
        (lambda: strings(with_offsets([0, -9, 4])), ValueError, r"splits\[1\] = -9"),
        (lambda: strings(with_offsets([0, 99, 4], pa.py_buffer(b"\1"))), ValueError, "ffset"),
        (lambda: strings([1]), TypeError, "holds integers, but must hold strings"),
        (lambda: hash_bucket(["a"], 0), ValueError, "num_bins is 0"),
        (lambda: hash_bucket(["a"], 2.0), TypeError, "num_bins is 2.0"),
        (lambda: hash_bucket(["a"], 2, salt=[1, 2, 3]), ValueError, "salt has 3"),
        (lambda: hash_bucket(["a"], 2, mask_value=1.5), TypeError, "mask_value is 1.5"),
        (lambda: cross([]), ValueError, "columns is empty"),
        (lambda: cross([["a"], ["b", "c"]]), ValueError, "column 1 has 2 rows, but column 0 has 1"),
        (lambda: cross([["a"]], -1), ValueError, "num_bins is -1"),
        (lambda: cross([[[["a"]]]]), ValueError, r"columns\[0\] has 3 dimensions"),
        (lambda: cross([long_lists(1, 2**16)] * 5), ValueError, "past the limit of 2147483647"),
        (lambda: cross([long_lists(4096, 1024)] * 2), ValueError, "4294967296 values"),
    ],
)
def test_bad_input(action, error, words):
    with pytest.raises(error, match=words):
        action()


@pytest.mark.parametrize(
    "make",
    [
        list,
        lambda numbers: np.array(numbers, "u8"),
        lambda numbers: pa.array(numbers, "uint64"),
        lambda numbers: pl.Series(numbers, dtype=pl.UInt64),
        lambda numbers: torch.tensor(numbers, dtype=torch.uint64),
    ],
)
def test_uint64_has_the_ids_of_keras(make):
    column = make([2**63 + 5, 7])
    assert hash_bucket(column, 1000).tolist() == [311, 88]
    assert cross([column], 1000).tolist() == cross([[5 - 2**63, 7]], 1000).tolist()


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "uint32"])
def test_any_narrow_integer_type(dtype):
    column = torch.tensor([100, 7], dtype=getattr(torch, dtype))
    assert fingerprint(column).tolist() == fingerprint(["100", "7"]).tolist()
    assert cross([column]).tolist() == cross([[100, 7]]).tolist()


@pytest.mark.cpu_only
def test_a_dictionary_is_read_only_where_the_batch_uses_it():
    damaged = with_offsets([0, 2, 99, 4])  # validating the whole dictionary would fail

    def column(*codes):
        return pa.DictionaryArray.from_arrays(pa.array(codes), damaged, safe=False)

    assert fingerprint(column(0, None)).tolist() == fingerprint(["ab", ""]).tolist()
    with pytest.raises(ValueError, match="a dictionary has offsets"):
        fingerprint(column(0, 1))


class Ids(torch.nn.Module):
    def forward(self, text: torch.Tensor, splits: torch.Tensor) -> torch.Tensor:
        words = strings(RaggedTensor.from_row_splits(text, splits))
        bins = hash_bucket(words, 1000, mask_value="é", salt=3)
        numbers = to_number(words, decimal=",").nan_to_num().long()
        crossed = cross([words, bins], 99, hash_key=5) + cross([words, words], 9) + cross([bins], 9)
        return torch.stack([bins, fingerprint(numbers), crossed, hash_bucket(bins, 9, salt=[1, 2])])


@needs_torchscript
def test_a_saved_model_takes_raw_strings():
    example, other = (
        (t.flat_values, t.row_splits) for t in map(strings, (["ab", "c"], ["é", "2,5", "x"]))
    )
    file, sizes = io.BytesIO(), ({0: torch.export.Dim.DYNAMIC},) * 2
    torch.export.save(torch.export.export(Ids(), example, dynamic_shapes=sizes), file)
    compiled = torch.compile(Ids(), fullgraph=True, backend="aot_eager")
    for model in (torch.jit.script(Ids()), torch.export.load(file).module(), compiled):
        assert torch.equal(model(*other), Ids()(*other))


@pytest.mark.toolchain
def test_lists_need_no_other_package():
    blocked = "import sys; sys.modules.update(pyarrow=None, numpy=None, pandas=None)"
    call = "import torch_sparsegrad as tsg; print(tsg.features.hash_bucket(['A'], 3).item())"
    assert python("-c", f"{blocked}; {call}").stdout == "1\n"
