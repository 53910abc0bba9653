"""Compares the encoder with its rules in plain Python, and tests it inside models."""

import copy
import datetime
import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from helpers import needs_torchscript
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks
from reference_encoder import encode
from torch.testing import assert_close

import torch_sparsegrad as tsg
from torch_sparsegrad.features import Category, Cross, Encoder, Number, Pairs, Time, strings

pytestmark = pytest.mark.cpu_only


def lists(ids):
    return {name: ids[name].to_list() for name in ids.names}


def ids_of(kind, cells):
    return Encoder({"x": kind}).fit({"x": [1]})({"x": cells})["x"].to_list()


WORDS = st.one_of(
    st.text("01.-aT \t\\Né", max_size=18), st.sampled_from(["True", "FALSE", "-0.0", "101.00"])
)
INTEGERS = st.integers(-(2**63), 2**63 - 1) | st.integers(-9, 10**9)
# Multiples of 1/64 survive a round trip through text exactly.
FLOATS = st.integers(-(10**9), 10**9).map(lambda n: n / 64)
TIMES = st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1))
TYPED = {
    "word": (WORDS, pa.string()),
    "id": (INTEGERS, pa.int64()),
    "big": (st.integers(0, 2**64 - 1), pa.uint64()),
    "whole": (st.integers(-(2**53), 2**53).map(float), pa.float64()),
    "flag": (st.booleans(), pa.bool_()),
    "price": (FLOATS, pa.float64()),
    "count": (st.integers(-(10**14), 10**14) | st.integers(-1, 999), pa.int64()),
    "seen": (st.lists(st.none() | st.integers(0, 9), max_size=4), pa.list_(pa.int8())),
    "sizes": (st.lists(FLOATS, max_size=3), pa.large_list(pa.float64())),
    "when": (TIMES, pa.timestamp("us")),
    "seconds": (st.integers(10**8, 2**33) | st.integers(-(2**33), 10**6), pa.int64()),
}
FEATURES = {
    **{name: Category() for name in ("word", "id", "big", "whole", "flag")},
    "seen": Category(last=2),
    "price": Number(quantiles=3),
    "count": Number(),
    "sizes": Number(boundaries=[-1, 0.5]),
    **{
        f"{c} {p}": Time(c, part=p)
        for c in ("when", "seconds")
        for p in ("hour", "weekday", "day", "month")
    },
    "plain cross": Cross("flag", "count"),
    "list cross": Cross("seen", "word", "sizes"),
}


def as_text(name, value):
    if name in ("seen", "sizes"):
        return "".join(as_text("", item) + "\x1f" for item in value or [None])
    return "" if value is None else f"{value:.1f}" if name == "whole" else str(value)


@given(
    st.lists(
        st.fixed_dictionaries({n: st.none() | s for n, (s, _) in TYPED.items()}),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from([0, 1000, 2**20]),
)
def test_typed_columns_their_text_and_pack_give_the_ids_of_the_rules(rows, bins):
    table = pa.Table.from_pylist(rows, pa.schema({n: kind for n, (_, kind) in TYPED.items()}))
    texts = [{name: as_text(name, value) for name, value in row.items()} for row in rows]
    encoder = Encoder(FEATURES, bins).fit(table)
    fitted = {name: encoder._fitted_values(name).tolist() for name in ("price", "count", "sizes")}
    by_row = [encode(FEATURES, bins, row, fitted) for row in texts]
    want = {name: [[each for each, _ in row[name]] for row in by_row] for name in FEATURES}
    columns = {name: [row[name] for row in texts] for name in TYPED}
    for batch in (table, table.to_batches()[0], pl.from_arrow(table), columns):
        assert lists(encoder(batch)) == want == lists(encoder(*encoder.pack(batch)))
    without_empty_lists = {name: each for name, each in want.items() if "s" not in name}
    assert without_empty_lists.items() <= lists(encoder(table.to_pydict())).items()


@given(st.lists(st.text("019.-e x", max_size=11) | st.text("019", max_size=9), max_size=200))
def test_the_quick_loops_agree_with_the_general_ones(cells):
    """A final \\x1f makes a cell a list of one item, which takes the general code path."""
    cells = [cell for cell in cells if cell.strip()]
    numbers = [c for c in cells if not tsg.features.to_number([c.strip()]).isnan()]
    for kind, own in ((Category(), cells), (Number(), numbers)):
        assert ids_of(kind, own) == ids_of(kind, [cell + "\x1f" for cell in own])


@pytest.mark.parametrize(
    "cells",
    [
        [101, 101.0, "101", "101.0", b" 101\t", np.int16(101), np.float32(101)],
        [True, "true", "TRUE", " True"],
        [None, "", " ", float("nan"), "\\N"],
        [2**63 + 5, str(2**63 + 5)],
    ],
)
def test_a_value_has_one_id_however_it_arrives(cells):
    (want,) = ids_of(Category(), cells[:1])
    assert (
        ids_of(Category(), cells) == [want] * len(cells) != ids_of(Category(), ["x"] * len(cells))
    )
    for cell in cells:
        for column in (
            [cell],
            np.array([cell]),
            pd.Series([cell]),
            pd.Series([cell], dtype="category"),
        ):
            assert ids_of(Category(), column) == [want]


def test_tensors_as_columns():
    want = ids_of(Category(), [["1", "2"], ["3", "4"]])
    for column in (torch.tensor([[1, 2], [3, 4]]), tsg.RaggedTensor.from_list([[1.0, 2], [3, 4]])):
        assert ids_of(Category(), column) == want
    assert ids_of(Category(), strings([["1", "2"], ["3", "4"]])) == want
    assert ids_of(Category(), torch.tensor([1, 3], dtype=torch.uint8)) == [
        [want[0][0]],
        [want[1][0]],
    ]


def test_spellings_of_numbers():
    missing = ["", None, "\\N", "inf", "-Infinity", "#DIV/0!", "#N/A", "nan", "NULL", "1e999"]
    assert ids_of(Number(), missing) == ids_of(Number(), [np.inf, -np.inf, np.nan, *[None] * 7])
    assert len({each for (each,) in ids_of(Number(), missing)}) == 1
    want = ids_of(Number(), [1250.5, 0, 1])
    assert ids_of(Number(decimal=","), ["1250,5", "-0", "true"]) == want and want[0] != want[1]


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-03-01T00:30:00Z", "2024-02-29 23:30:00.5-01:00", "2024-03-01T05:45+0530"),
        *("20240301T003000Z", "2024-03-01 00:30:00 UTC", "2024-03-01", 20240301, "1709253000.25"),
        pd.Timestamp("2024-03-01 09:30", tz="Asia/Tokyo"),
        datetime.date(2024, 3, 1),
    ],
)
def test_spellings_of_times(cell):
    for part in ("hour", "weekday", "day", "month"):
        own, same, other = (ids_of(Time(part=part), [c]) for c in (cell, 1709251200, 1709251199))
        assert own == same != other


def test_pairs_are_weights():
    encoder = Encoder({"x": Pairs(), "c": Category(), "both": Cross("x", "c")}, 50)
    ids = encoder({"x": ["3:0.5 17", "", "f:3:-2e0", "|f:2 3:-1|g 3"], "c": list("abca")})
    assert ids.weights_of("both").to_list() == [[0.5, 1], [], [-2], [-2, 1]]
    (three, _), _, (in_field,), (first, second) = ids["x"].to_list()
    assert three != in_field == first != second and ids.weights_of("c").to_list() == [[1]] * 4


def test_fit_finds_medians_and_quantiles_and_the_state_dict_holds_them():
    values = np.random.default_rng(0).lognormal(size=1001)
    kinds = {"a.b": Number("x"), "keys": Number("x", quantiles=4)}
    batches = [{"x": [*part, None]} for part in np.array_split(values, 7)]
    encoder, fresh = Encoder(kinds).fit(iter(batches)), Encoder(dict(reversed(kinds.items())))
    median, quartiles = encoder.state_dict().values()
    assert_close(median.item(), np.median(values))
    assert_close(quartiles.numpy(), np.quantile(values, [0.25, 0.5, 0.75]))
    with pytest.raises(ValueError, match="has not been fitted to column x; call fit"):
        fresh(batches[0])
    fresh.load_state_dict(encoder.state_dict())
    for other in (
        fresh,
        pickle.loads(pickle.dumps(encoder)),
        copy.deepcopy(encoder).half().to("meta"),
    ):
        assert lists(other(batches[0])) == lists(encoder(batches[0]))


def test_fit_samples_all_of_many_numbers():
    encoder = Encoder({"x": Number()}).fit({"x": part} for part in torch.arange(10**6).split(10**5))
    assert encoder._fitted_values("x").item() == pytest.approx(5e5, rel=0.01)


LONG = "|".join(map(str, range(1025)))


@pytest.mark.parametrize(
    ("kinds", "cells", "words"),
    [
        ({"x": Category()}, [1.0, 1.5], "row 1: x is 1.5, which has a fraction"),
        ({"x": Category()}, ["a", 1.5], "row 1: x is 1.5, which has a fraction"),
        ({"x": Category()}, [[1.0], [], [2.0, 0.5]], "row 2: x is 0.5"),
        ({"x": Category()}, [1e17], "has lost digits"),
        ({"x": Category()}, ["a", "b" * (2**22 + 1)], r"row 1: x is 'b{200}'\.\.\..*4194304 bytes"),
        ({"y": Category()}, [1], r"no column 'y'; it has \['x'\]"),
        ({"x": Number()}, ["1", "mäny", "no"], r"row 1: x is 'm\\xc3\\xa4ny'.*as a category"),
        ({"x": Number()}, ["1,5"], "decimal=','"),
        ({"x": Time(part="day")}, ["01/02/2024"], "row 0: x is '01/02/2024'.*ISO 8601"),
        ({"x": Time(part="day")}, ["2023-02-29"], "ISO 8601"),
        ({"x": Time(part="day")}, [1709251200000], "'1709251200000'.*milliseconds"),
        *(
            ({"x": Pairs()}, ["1", c], "row 1.*index:number")
            for c in (":", "1:x", "1:1e39", "1:2:3:4")
        ),
        (
            {"x": Category(separator="|"), "y": Cross("x", "x")},
            ["", LONG],
            "row 1: the cross of x, x",
        ),
    ],
)
def test_a_bad_cell_is_named(kinds, cells, words):
    with pytest.raises(ValueError, match=words):
        Encoder(kinds).fit({"x": [1]})({"x": cells})


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: Encoder({}), "must map some names"),
        (lambda: Encoder({"x": Category}), r"must map a str to a Category\(\)"),
        (lambda: Encoder({"x": Category()}, -1), "num_bins is -1"),
        (lambda: Encoder({"x": Cross("a", "b")}), "'x' crosses 'a', but the features are"),
        (lambda: Encoder({"x": Cross("x", "x")}), "a part of itself"),
        (lambda: Category(separator=""), "separator is ''"),
        (lambda: Category(last=0), "last is 0"),
        (lambda: Number(quantiles=1), "quantiles is 1"),
        (lambda: Number(boundaries=[2, 1]), "ascend"),
        (lambda: Number(quantiles=2, boundaries=[1]), "not both"),
        (lambda: Time(part="year"), "part is 'year'"),
        (lambda: Cross("a"), "two or more"),
        (lambda: Encoder({"x": Number()}).fit([]), "no example"),
        (lambda: Encoder({"x": Category()})([1]), "batch is a list"),
        (lambda: Encoder({"x": Category()})({"x": "abc"}), "a value for each example"),
        (lambda: Encoder({"x": Category()})({"x": [{"a": 1}]}), "column x holds struct"),
        (lambda: Encoder({"x": Pairs(), "y": Pairs()})({"x": [1], "y": []}), "one length"),
    ],
)
def test_bad_arguments(action, words):
    with pytest.raises((TypeError, ValueError), match=words):
        action()


BATCH = {
    "city": ["a", "b", "a"],
    "age": [1, None, 30],
    "tags": ["x|y", "", "y"],
    "p": ["1:2", "", "3"],
}
KINDS = {
    "plain": {"city": Category(), "age": Number(), "both": Cross("city", "age")},
    "lists": {"tags": Category(separator="|"), "age": Number(), "city": Pairs("p")},
}
each_form = pytest.mark.parametrize("form", KINDS)


class Model(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = Encoder(KINDS[form], 97).fit(BATCH)
        self.bag = tsg.nn.EmbeddingBag(97, 1, mode="sum", fused=True)
        tables = {name: tsg.nn.EmbeddingBag(97, 2, fused=True) for name in ("age", "city")}
        self.stack = tsg.nn.EmbeddingStack(tables)

    def forward(self, text: torch.Tensor, splits: torch.Tensor) -> torch.Tensor:
        ids = self.encoder(text, splits)
        return torch.cat([self.bag(ids), self.stack(ids)], 1)


@each_form
def test_bags_stacks_and_collections_take_the_ids(form):
    ids = (model := Model(form)).encoder(BATCH)
    parts = {name: (ids[name], None, ids.weights_of(name)) for name in ids.names}
    assert_close(model.bag(ids), sum(model.bag(*each) for each in parts.values()))
    tables = {
        name: tsg.nn.EmbeddingBag.from_pretrained(t.weight)
        for name, t in model.stack.tables.items()
    }
    want = {name: table(*parts[name]) for name, table in tables.items()}
    assert_close(tsg.nn.EmbeddingBagCollection(tables)(ids), want)
    assert_close(model.stack(ids), torch.cat(list(want.values()), 1))
    assert model.stack(model.encoder({name: [] for name in BATCH})).shape == (0, 4)
    with pytest.raises(ValueError, match="the ids lack the feature 'other'"):
        tsg.nn.EmbeddingStack({"other": tsg.nn.EmbeddingBag(97, 2)})(ids)


@each_form
def test_hash_tables_take_its_keys(form):
    ids = Encoder(KINDS[form]).fit(BATCH)(BATCH)
    stack = tsg.nn.EmbeddingStack({n: tsg.nn.HashEmbeddingBag(9, 2, init_std=1) for n in ids.names})
    stack(ids)
    for name, table in stack.tables.items():
        assert table.items()[0].tolist() == ids[name].flat_values.unique().tolist()


@needs_torchscript
@each_form
# The buffer's warning comes from torch 2.11's own `torch.export.load`.
@pytest.mark.filterwarnings("error::UserWarning", "ignore:The given buffer is not writable")
@pytest.mark.parametrize("way", ["script", "trace", "export", "compile"])
def test_a_model_that_takes_packed_cells(form, way):
    model, file = Model(form), io.BytesIO()
    example = model.encoder.pack(BATCH)
    other = model.encoder.pack(
        {n: cells * 2 for n, cells in BATCH.items()} | {"city": [["a", "b"]] * 6}
    )
    if way == "export":
        sizes = [{0: torch.export.Dim.DYNAMIC}] * 2
        torch.export.save(torch.export.export(model, example, dynamic_shapes=sizes), file)
        served = torch.export.load(io.BytesIO(file.getvalue())).module()
    elif way == "compile":
        served = torch.compile(model, fullgraph=True, backend="aot_eager")
    else:
        torch.jit.save(
            torch.jit.trace(model, example)
            if way == "trace"
            else torch.jit.script(tsg.nn.compact(model)),
            file,
        )
        served = torch.jit.load(io.BytesIO(file.getvalue()))
    for arguments in (example, other):
        assert_close(served(*arguments), model(*arguments))
    with pytest.raises((RuntimeError, ValueError), match="age is 'many'"):
        served(*model.encoder.pack(BATCH | {"age": ["1", "many", ""]}))


def test_a_compiled_model_may_take_columns():
    model = Model("lists")
    compiled = torch.compile(lambda batch: model.stack(model.encoder(batch)), backend="eager")
    assert_close(compiled(pa.table(BATCH)), model.stack(model.encoder(BATCH)))


def train_and_serve(rank, world, folder):
    model = tsg.distributed.shard(Model("lists"))
    parallel, optimizer = tsg.distributed.data_parallel(model), tsg.optim.SGD(model.parameters(), 1)
    own = {name: cells[rank::world] for name, cells in BATCH.items()}
    (parallel(*model.encoder.pack(own)).square().sum() * world).backward()
    optimizer.step()
    tsg.distributed.save(folder, model)
    with torch.device("meta"):
        outline = Model("lists")
    outline.encoder = Encoder(KINDS["lists"], 97)
    return tsg.distributed.load_for_serving(folder, outline)(*model.encoder.pack(BATCH))


def test_sharded_it_trains_and_serves_as_one_process_does(tmp_path):
    assert_close(on_ranks(2, train_and_serve, tmp_path / "two")[0], train_and_serve(0, 1, tmp_path))
