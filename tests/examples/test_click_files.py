"""The click example's readers, on files as people save them and on broken ones."""

import bz2
import gzip
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from click_features import split
from click_files import open_log
from click_log import CRITEO, read_log
from click_options import parse_arguments
from click_stream import Stream
from delimited import DataError
from hypothesis import given
from hypothesis import strategies as st

from torch_sparsegrad.features import cross, fingerprint, strings

pytestmark = pytest.mark.cpu_only

CLEAN = "age,Clicked,city\n31,1,Zürich\n-2,0,\n7,0,007\n"
OPTIONS = ("--label", "clicked", "--numeric", "age")


def write(path, data):
    if isinstance(data, pa.Table):
        pq.write_table(data, path, row_group_size=2)
    else:
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def read(path, data, *options):
    """Ids, labels, and each list column's ids, splits and weights."""
    args = parse_arguments("", ["--data", str(write(path, data)), "--rows", "1000", *options])
    stream = Stream(open_log(args.data, args.label), args)
    ((ids, labels, bags),) = stream.batches(10**6, 0, stream.size)
    return (
        ids.tolist(),
        labels.tolist(),
        [[x if x is None else x.tolist() for x in b] for b in bags],
    )


def ids_of(name, *columns):
    return cross(columns, 1000, hash_key=fingerprint([name]).item())


def crc(*texts):
    return [zlib.crc32(text.encode()) % 1000 for text in (*texts, "bias=1")]


def read_crc(path, *options):
    blocks = list(read_log(path, 1000, *options))
    return [torch.cat(column).tolist() for column in zip(*blocks, strict=True)]


CRC_IDS = [crc("AGE=b5", "CITY=Zürich"), crc("AGE=-2", "CITY="), crc("AGE=b3", "CITY=007")]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("log.csv.GZ", gzip.compress(CLEAN.encode(), mtime=0)),
        ("log.bz2", bz2.compress(CLEAN.encode())),
        *(
            ("log", data)
            for data in (
                CLEAN.rstrip(),
                *(CLEAN.replace(",", separator) for separator in ("\t", ";", "|", ", ")),
                *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
                *(
                    CLEAN.replace("\n", e)
                    for e in ("\r\n", "\r", "\n\n", ",\n", "\n,,\n", "\n  \n")
                ),
                CLEAN.replace(",1,", ",1.0E+00,"),
                "Clicks, by city\n\n" + CLEAN,
                "Clicks\n" + CLEAN.replace("-2", "0").replace("\n0,", "\n-2,"),
                "sep=;\r\n" + CLEAN.replace(",", ";"),
                CLEAN.replace("31,1", '"31.0","true"'),
                "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
            )
        ),
    ],
)
def test_a_file_as_people_save_it(tmp_path, name, data):
    got = ids, labels, _ = read(tmp_path / name, data, *OPTIONS)
    assert got == read(tmp_path / "clean", CLEAN, *OPTIONS) and labels == [1, 0, 0]
    assert [row[1] for row in ids] == ids_of("CITY", ["Zürich", "", "007"]).tolist()
    assert read_crc(tmp_path / name, "clicked", ["age"]) == [CRC_IDS, labels]


@pytest.mark.parametrize("data", [CLEAN.encode("cp1252"), CLEAN.replace("ü", "u\u0308")])
def test_crc_ids_are_of_the_text_and_not_its_bytes(tmp_path, data):
    assert read_crc(write(tmp_path / "log", data), "clicked", ["age"])[0] == CRC_IDS


def test_windows_1252_with_a_late_accent_and_in_the_header(tmp_path):
    text = "Größe,label,city\n" + "1,0,Oslo\n" * 40_000 + "2,1,Zürich\n"
    ids, labels, _ = read(tmp_path / "log", text.encode("cp1252"), "--numeric", "größe")
    assert labels[-1] == 1 and ids[-1][1] == ids_of("CITY", [b"Z\xfcrich"]).item()


def test_criteos_format(tmp_path):
    row, path = "\t".join(["1", *"3456789012345", *["00001234"] * 25, ""]) + "\n", tmp_path / "log"
    want = read(path, row * 2)
    assert want[0][0][-3:-1] == [ids_of("C25", ["00001234"]).item(), ids_of("C26", [""]).item()]
    assert read_crc(path)[0][0][:2] == crc("I1=3", "I2=b3")[:2]
    for above in ("\ufeff", "A title\n", "\t".join(CRITEO) + "\n"):
        assert read(path, above + row * 2) == want
    with pytest.raises(DataError, match="line 1"):
        read(path, row[:-30] + "\n" + row)


def test_numbers_in_any_spelling(tmp_path):
    def ids(cells, *options):
        text = "label;x\n" + "".join(f"1;{cell}\n" for cell in cells)
        return read(tmp_path / "log", text, "--numeric", "x", *options)[0]

    want = ids(["1250.5", "0", "", "1.25"])
    assert len({row[0] for row in want}) == 4
    assert ids(["1250,5", "-0", "N/A", "1,250"], "--decimal", ",") == want
    assert ids(["1.2505e3", "0.0", "null", "1.250"], "--decimal", ".") == want


@given(st.lists(st.text("ab|", max_size=8), max_size=5), st.sampled_from(["|", "a|", "|ab"]))
def test_split(cells, separator):
    parts, splits = split(strings(cells), list(separator.encode()))
    got = (
        [[bytes(p).decode() for p in parts.to_list()[a:b]] for a, b in splits.unfold(0, 2, 1)]
        if cells
        else []
    )
    assert got == [list(filter(None, cell.split(separator))) for cell in cells]


LISTS = "label,history,city,row\n1,12^57^9,Oslo,1\n0,,Bern,2\n0,57,Oslo,3\n"
HISTORIES = [["12", "57", "9"], [], ["57"]]


def test_lists_crosses_and_ignored_columns(tmp_path):
    options = "--list", "history=^", "--cross", "city,history", "city,city", "--ignore", "row"
    got = ids, _, (history, crossed) = read(tmp_path / "log", LISTS, *options)
    cities = ["Oslo", "Bern", "Oslo"]
    plain = ids_of("CITY", cities), ids_of("CITY,CITY", cities, cities), torch.full((3,), 999)
    assert ids == torch.stack(plain, 1).tolist()
    assert history == [ids_of("HISTORY", HISTORIES).flat_values.tolist(), [0, 3, 3, 4], None]
    assert crossed[0] == ids_of("CITY,HISTORY", cities, HISTORIES).flat_values.tolist()
    for kind in (pa.list_(pa.int64()), pa.large_list(pa.int8())):
        table = {
            "label": [True, False, False],
            "history": pa.array([[12, 57, 9], None, [57]], kind),
        }
        table |= {"city": pa.array(cities).dictionary_encode(), "row": [{"any": "type"}] * 3}
        assert read(tmp_path / "log.PARQUET", pa.table(table), *options[2:]) == got


def test_parquet_gives_the_ids_of_text(tmp_path):
    table = pa.table({"age": [31.0, -2, 7], "Clicked": [1, 0, 0], "city": ["Zürich", None, "007"]})
    assert read(tmp_path / "a.parquet", table, *OPTIONS) == read(tmp_path / "a", CLEAN, *OPTIONS)


SVM = "-1 3:1 17:0.5\n+1\n1 17:-2e0\n"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *((f"log.{suffix}", SVM) for suffix in ("libsvm", "SVM", "libfm")),
        ("log.svm.gz", gzip.compress(SVM.encode(), mtime=0)),
        ("log.svm", "# a title\n\n" + SVM.replace(" ", " \t").replace("\n", " # remark\r\n")),
        ("log.svm", SVM.replace("-1 ", "0 qid:4 ").encode("utf-8-sig")),
    ],
)
def test_libsvm(tmp_path, name, data):
    keys = cross([["3", "17", "17"]] * 2)
    bags = [ids_of("FEATURES", keys).tolist(), [0, 2, 2, 3], [1, 0.5, -2]]
    assert read(tmp_path / name, data) == ([[999]] * 3, [0, 1, 1], [bags])


def test_libffm(tmp_path):
    _, _, [(ids, _, weights)] = read(tmp_path / "a.libffm", "1 0:3:1 1:3:0.5\n0 1:3:2\n")
    assert ids[0] != ids[1] == ids[2] and weights == [1, 0.5, 2]


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("a", "", OPTIONS, "no header with a column named 'CLICKED'"),
        ("a", "clicked,age\n", OPTIONS, "has 0 examples"),
        ("a", CLEAN.replace("age", "years"), OPTIONS, "no column 'AGE' for --numeric"),
        ("a", CLEAN.replace("city", "age"), OPTIONS, "two columns are named AGE"),
        ("a", CLEAN + "\n5,maybe,Oslo\n", OPTIONS, "line 6, data row 4: CLICKED is 'maybe'"),
        ("a", CLEAN + '1,1,"a\nb"\n"1,5",1,c\n', OPTIONS, "line 7.*AGE is '1,5'.*--decimal ,"),
        ("a", CLEAN + "inf,1,c\n", OPTIONS, "line 5.*AGE is 'inf'"),
        ("a", CLEAN.replace(",", ";") + "1.250;1;Oslo\n", OPTIONS, "line 5.*may mark thousands"),
        ("a", CLEAN + "5,1\n", OPTIONS, "line 5: it ends before column CITY"),
        ("a", CLEAN.encode() + b"5,1,\xfc,x\n", OPTIONS, "line 5: it goes on after column CITY"),
        ("a.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], OPTIONS, "cannot be read"),
        ("a", gzip.compress(CLEAN.encode(), mtime=0), OPTIONS, "name must end in .gz"),
        ("a", b"PK\x03\x04", OPTIONS, "workbook"),
        ("a", LISTS, ("--ignore", "label"), "LABEL has two roles"),
        ("a", LISTS, ("--ignore", "row", "--numeric", "row"), "ROW has two roles"),
        ("a", LISTS, ("--ignore", "row", "--cross", "row,city"), "ROW has two roles"),
        ("a", LISTS, ("--list", "row=^", "row=|"), "ROW has two roles"),
        ("a", LISTS, ("--ignore", "row", "city", "history"), "no column left"),
        ("a", LISTS, ("--cross", "row,town"), "no column 'TOWN' for --cross"),
        ("a", LISTS, ("--decimal", ","), "no column is --numeric"),
        ("a.parquet", CLEAN, (), "cannot be read as Parquet"),
        ("a.parquet", pa.table({"label": [1, None], "x": [1, 2]}), (), "row 2: LABEL is ''"),
        (
            "a.parquet",
            pa.table({"label": [1, 0], "x": [{"a": 1}] * 2}),
            (),
            "X is struct.*--ignore",
        ),
        ("a.svm", SVM, ("--numeric", "features"), "has no columns for --numeric"),
        ("a.svm", "#\n" + SVM + "2 1:1\n", (), "line 5: LABEL is '2'"),
        *(("a.svm", f"{SVM}1 {t}\n", (), "line 4: FEATURES.*be index:") for t in ("3", ":", "3:x")),
        ("a.libffm", SVM, (), "line 1: FEATURES.*field:index:number"),
    ],
)
def test_a_bad_file_or_option_gets_its_cause(tmp_path, name, data, options, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path / name, data, *options)
