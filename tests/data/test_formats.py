"""Logs load in the forms in which people save them, and broken files are refused."""

import bz2
import csv
import gzip
import io
import json
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_sparsegrad as tsg
from torch_sparsegrad.data import _text
from torch_sparsegrad.features import Category, Encoder, Number, Pairs

pytestmark = pytest.mark.cpu_only

CLEAN = "age,Clicked,city\n31,1,Zürich\n-2,0,\n7,0,007\n"
COLUMNS = {"age": [31, -2, 7], "Clicked": [1, 0, 0], "city": ["Zürich", None, "007"]}
JSON = "".join(json.dumps(row) + "\n" for row in pa.table(COLUMNS).to_pylist())
ENCODER = Encoder({"age": Number(), "city": Category()}, 1000).fit(COLUMNS)
CRITEO_ROW = "\t".join(["1", *"3456789012345", *["0000abcd"] * 25, ""]) + "\n"


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(data, dict):
        pq.write_table(pa.table(data), path, row_group_size=2)
    else:
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def read(path, size=100, encoder=ENCODER, **options):
    """Returns the file's labels, and the encoded ids of each row."""
    log, labels, rows = tsg.data.read(path, size, **{"label": "clicked"} | options), [], []
    for batch in log:
        ids = encoder(batch)
        assert ids.values.tolist() == encoder(*encoder.pack(batch)).values.tolist()
        labels += [] if batch.labels is None else batch.labels.tolist()
        rows += zip(*(ids[name].to_list() for name in ids.names), strict=True)
    assert tsg.data.read(path, size, **{"label": "clicked"} | options)._log.count() == len(rows)
    return labels, rows


WANT = [1, 0, 0], list(zip(*(ENCODER(COLUMNS)[n].to_list() for n in ("age", "city")), strict=True))
QUOTED = CLEAN.replace("31,1", '"31.0","true"')
TEXTS = [
    *(CLEAN.rstrip(), CLEAN + "\x1a", QUOTED, CLEAN.upper().replace("ZÜRICH", "Zürich")),
    *(CLEAN.replace(",", separator) for separator in ("\t", ";", "|", ", ")),
    *(text.encode(encoding) for encoding in ("utf-8-sig", "utf-16") for text in (CLEAN, QUOTED)),
    *(
        text.replace("\n", end)
        for end in ("\r\n", "\r", "\n\n", ",\n", "\n,,\n", "\n  \n")
        for text in (CLEAN, QUOTED)
    ),
    *(
        CLEAN.replace(",1,", f",{one},").replace(",0,", f",{zero},")
        for one, zero in (("1.0E+00", "0"), ("+1", "-1"), ("YES", "no"))
    ),
    *(title + CLEAN for title in ("Clicks, by city\n\n", "Clicks,,\n", '"Clicks"\n', "\n \n")),
    "sep=;\r\n" + CLEAN.replace(",", ";"),
    "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
]


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        *(("log", data, {}) for data in TEXTS),
        ("log.csv.GZ", gzip.compress(CLEAN.encode(), mtime=0), {}),
        ("log.bz2", bz2.compress(CLEAN.encode()), {}),
        ("log.zst", pa.compress(CLEAN.encode(), "zstd", asbytes=True), {}),
        ("part", gzip.compress(JSON.encode(), mtime=0), {"format": "jsonl.gz"}),
        ("log", CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        ("log", CLEAN.replace(",", "\x01"), {"separator": "\x01"}),
        ("log", CLEAN.partition("\n")[2], {"names": list(COLUMNS)}),
        ("log", CLEAN, {"names": list(COLUMNS)}),
        ("log.PARQUET", COLUMNS, {}),
        ("log.pq", COLUMNS | {"age": [31.0, -2, 7], "Clicked": [True, False, False]}, {}),
        ("log.jsonl", JSON, {}),
        (
            "log.json",
            JSON.replace(', "city": null', "").replace("\n", "\r\n\r\n").encode("utf-8-sig"),
            {},
        ),
    ],
)
def test_a_file_as_people_save_it(tmp_path, name, data, options):
    assert read(write(tmp_path / name, data), **options) == WANT


@pytest.mark.parametrize("text", [CLEAN, "Clicks, by city\n\n" + CLEAN.replace(",", ";"), QUOTED])
def test_without_a_label_the_header_is_found_and_empty_rows_are_examples(tmp_path, text):
    separator = text.splitlines()[-1][1]
    labels, rows = read(write(tmp_path / "log", f"{text}\n{separator * 2}\n"), label=None)
    assert labels == [] and rows[:3] == WANT[1] and len(rows) == 4


@settings(max_examples=150)
@given(
    st.lists(st.lists(st.text('ab ,"\n\r', max_size=4), min_size=2, max_size=2), max_size=12),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(40, 70),
)
def test_blocks_of_any_size_give_the_cells_that_python_wrote(tmp_path_factory, rows, end, size):
    lines = [io.StringIO() for _ in range(len(rows) + 2)]
    for line, row in zip(
        lines, [["y", "a", "b"], *([1, *row] for row in rows), ["?", 0, 0]], strict=True
    ):
        csv.writer(line, lineterminator="\r\n").writerow(row)
    good, bad = ("".join(line.getvalue()[:-2] + end for line in own) for own in (lines[:-1], lines))
    path = tmp_path_factory.getbasetemp() / "blocks"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_text, "LONGEST_ROW", size)
        batches = list(tsg.data.read(write(path, good), 5, label="y", format="quoted"))
        with pytest.raises(ValueError, match=f"line {len(good.encode().splitlines()) + 1}: y is"):
            list(tsg.data.read(write(path, bad), 5, label="y", format="quoted"))
    for i, name in enumerate("ab"):
        assert [c for batch in batches for c in batch[name].to_pylist()] == [
            r[i].strip() for r in rows
        ]


def test_files_of_a_folder_come_in_the_order_of_their_names_and_may_differ(tmp_path):
    reordered = "CITY;clicked;extra;age\nZürich;1;x;31\n;0;x;-2\n007;0;x;7\n"
    days = {"day_2/a.csv": CLEAN, "day_2/empty.csv": "", "day_9.parquet": COLUMNS}
    days |= {"day_10.csv": reordered, "day_11.jsonl": JSON, "day_12.csv": CLEAN.split()[0]}
    for name, data in (days | dict.fromkeys(["_SUCCESS", ".a.crc", "_temporary/0/a"], "x")).items():
        write(tmp_path / name, data)
    for size in (2, 100):
        for paths in (
            tmp_path,
            f"file://{tmp_path}",
            tmp_path / "**",
            [tmp_path / "day_*", tmp_path / "*.csv"],
        ):
            assert read(paths, size) == (WANT[0] * 4, WANT[1] * 4)
    places = [batch._place(0) for batch in tsg.data.read(tmp_path, 3)]
    ends = [
        "day_2/a.csv, line 2",
        "day_9.parquet, row 1",
        "day_10.csv, line 2",
        "day_11.jsonl, line 1",
    ]
    assert places == [f"{tmp_path}/{end}" for end in ends]
    assert len(read(tmp_path / "**" / "*.csv")[0]) == 6


def test_criteos_format_needs_no_header(tmp_path):
    for above in ("", "\ufeff", "A title\n"):
        (batch,) = tsg.data.read(write(tmp_path / "log", above + CRITEO_ROW * 2), 9, label="label")
        assert batch.labels.tolist() == [1, 1] and batch["c25"].to_pylist() == ["0000abcd"] * 2
    assert tsg.data.read(write(tmp_path / "log", CRITEO_ROW[2:]), 9).columns == batch.columns[1:]


def test_json_keeps_its_values_as_they_were_written(tmp_path):
    row = {"day": "2024-01-31", "user": {"id": 2**63 + 5, "days": ["2024-01-31"]}}
    (batch,) = tsg.data.read(write(tmp_path / "a.jsonl", json.dumps(row)), 9)
    found = {name: batch[name].to_pylist() for name in batch.columns}
    assert found == {"day": ["2024-01-31"], "user.id": [2**63 + 5], "user.days": [["2024-01-31"]]}


SVM = "-1 3:1 17:0.5\n+1:2.0\n1 17\n"
VW = "-1 |a 3:1 17:0.5\n1 2.0 'tag |a\n1 tag|a 17\n"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *((f"log.{suffix}", SVM) for suffix in ("libsvm", "SVM", "libfm")),
        ("log.svm", "# a title\n\n" + SVM.replace(" ", " \t").replace("\n", " # remark\r\n")),
        ("log.svm", SVM.replace("-1 ", "0 qid:4 ").encode("utf-8-sig")),
        ("log.libffm", "0 a:3:1 a:17:0.5\n1:2\n1 a:17:1\n"),
        ("log.vw", VW),
        ("log.vw.gz", gzip.compress(VW.replace("\n", "\n\n").encode(), mtime=0)),
    ],
)
def test_formats_of_tokens(tmp_path, name, data):
    (batch,) = tsg.data.read(write(tmp_path / name, data), 9)
    ids = Encoder({"features": Pairs()})(batch)
    assert batch.labels.tolist() == [0, 1, 1] and batch.weights.tolist() == [1, 2, 1]
    assert ids.weights_of("features").to_list() == [[1, 0.5], [], [1]]
    assert ids.values[0] != ids.values[1] == ids.values[2]


def test_vowpal_wabbits_text_without_labels(tmp_path):
    (batch,) = tsg.data.read(write(tmp_path / "a.vw", "|a 1\n'x |a 2\ny|a 3\n"), 9)
    assert batch.labels is None and batch["features"].to_pylist() == ["|a 1", "|a 2", "|a 3"]


STRAY = "clicked\tcity\tage\n" + '1\t"best\t1\n' + "0\tx\t2\n" * 3000 + '1\tdisk 5"\t3\n'


def test_a_stray_quote_takes_no_rows(tmp_path):
    with pytest.raises(ValueError, match=r"line 2: a quote in column city.*format='unquoted'"):
        read(write(tmp_path / "log.tsv", STRAY))
    assert len(read(tmp_path / "log.tsv", format="unquoted")[0]) == 3002
    assert len(read(tmp_path / "log.tsv", format="quoted")[0]) == 1


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a", "", "a is empty"),
        ("a.vw", "", "a.vw is empty"),
        ("a", CLEAN.replace("Clicked", "y"), "no column 'CLICKED'.*--label"),
        ("a", CLEAN.replace("city", "town"), r"/a: the batch has no column 'city'"),
        ("a", CLEAN.replace("city", "AGE"), "two columns are named AGE"),
        ("a", CLEAN + "\n5,maybe,Oslo\n", "/a, line 6: clicked is 'maybe'"),
        ("a", CLEAN + "5,-1,Oslo\n", "line 5: clicked is '-1'"),
        ("a", CLEAN + '1,1,"a\nb"\n\n"1,5",1,c\n', "/a, line 8: age is '1,5'.*--decimal ,"),
        ("a", CLEAN + "\n\nmany,1,c\n", "/a, line 7: age is 'many'"),
        ("a", CLEAN + "5,1\n", "line 5: it ends before column city"),
        ("a", QUOTED + "5,1,a,b\n", "line 5: it goes on after column city"),
        ("a", CLEAN + '5,1,"a\n6,0,b\n', "line 5: it opens a quote that is not closed"),
        ("a", CLEAN.encode("cp1252"), "line 2: the byte 0xfc is not UTF-8.*cp1252"),
        ("a", CRITEO_ROW[:-30] + "\n" + CRITEO_ROW, "line 1: .* neither a title"),
        ("a", CLEAN.partition("\n")[2], "has no header.*names="),
        ("a.txt", "1 0:3:1 1:3:0.5\n", "format='libffm'"),
        ("a.txt", SVM, "format='libsvm'"),
        ("a.txt", VW, "format='vw'"),
        ("a.txt", JSON, "format='jsonl'"),
        ("a", COLUMNS, "format='parquet'"),
        ("a", struct.pack("<QI", 9, 0x12345678) + b"\n\x07" + bytes(20), "TFRecord.*Parquet"),
        ("a", b"PK\x03\x04", "workbook"),
        ("a", gzip.compress(CLEAN.encode(), mtime=0), "name must end in .gz"),
        ("a.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "a.gz cannot be read"),
        ("a.parquet", CLEAN, "cannot be read as Parquet"),
        ("a.parquet", COLUMNS | {"Clicked": [1, None, 0]}, "row 2: clicked is ''"),
        ("a.parquet", COLUMNS | {"city": [1, 2, 2.5]}, "a.parquet, row 3: city is 2.5"),
        ("a.jsonl", JSON + '\n{"age": 1,}\n', "line 5: JSON parse error"),
        ("a.jsonl", JSON + '{"age": "1"}\n', r"line 4: .*Column\(/age\)"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_place_and_its_cure(tmp_path, name, data, words):
    with pytest.raises(ValueError, match=words):
        read(write(tmp_path / name, data))


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.svm", "#\n" + SVM + "2 1:1\n", "line 5: label is '2'"),
        ("a.svm", SVM + "1:-1 1:1\n", "line 4: weight is '-1'"),
        ("a.svm", SVM + "1 3:x\n", "line 4: features is '3:x'"),
        ("a.libffm", SVM, "line 1: .*field:index:value"),
        ("a.vw", VW + "1 a b\n", r"line 4: .*\|namespace"),
    ],
)
def test_a_bad_line_of_tokens(tmp_path, name, data, words):
    with pytest.raises(ValueError, match=words):
        read(write(tmp_path / name, data), encoder=Encoder({"features": Pairs()}), label=None)


@pytest.mark.parametrize(("start", "piece"), [("", "x" * 64), ('"', "a\n" * 32)])
def test_a_row_past_the_limit_is_refused(tmp_path, start, piece):
    with pytest.raises(ValueError, match=r"line 5: .*4,194,304 bytes"):
        read(write(tmp_path / "a", CLEAN + "1,1," + start + piece * 150_000))
