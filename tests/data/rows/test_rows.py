"""Users' files of rows, as they are really saved."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest
from support.row_files import random_rows, write_rows

from vlfast.data.rows.reader import EVIDENCE, read_rows
from vlfast.data.rows.row import Row
from vlfast.errors import InputError

GOOD = {"question": "what colour?", "options": ["red", "green", "blue"]}


def read(path, content, *columns, **more):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(path, columns, **more))


@pytest.mark.parametrize(
    ("suffix", "dialect"),
    [
        *((suffix, {}) for suffix in (".jsonl", ".json", ".parquet", ".csv")),
        (".csv", {"delimiter": ";"}),
        (".csv", {"delimiter": "\t", "lineterminator": "\r"}),
    ],
)
def test_every_format_gives_the_rows_back(tmp_path, suffix, dialect):
    rows = random_rows(30)
    rows[3] |= {"label": None, "relevance": None, "question": 'a "b";\nc,\td'}
    path = write_rows(tmp_path / f"rows{suffix}", rows, **dialect)
    expected = [Row(**row | {"history": list(map(tuple, row["history"]))}) for row in rows]
    (packed := tmp_path / f"rows{suffix}.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert list(read_rows(path)) == expected
    assert suffix == ".parquet" or list(read_rows(packed)) == expected


def test_a_sheet_with_a_column_for_each_option(tmp_path):
    sheet = ";;;;;;\n Text ;A;B;C;Key;r1;r2;\nq1;x;y;;B;0,5;1;\n\n;;;;;;\nq2;7;8;9;1,0;;;\n"
    columns = "question=text", "options=A,B,C", "label=key", "relevance=r1,r2"
    rows = read(tmp_path / "a.csv", sheet, *columns)
    assert rows == [
        Row(1, "q1", ["x", "y"], label=1, relevance=[0.5, 1]),
        Row(2, "q2", ["7", "8", "9"], label=1),
    ]
    assert rows[1].where.endswith("line 6")


def test_spaces_after_separators_count_unless_the_header_has_them(tmp_path):
    typed = 'sep=,\nid, question, a, b\n7, "q, or", x, y'
    (row,) = read(tmp_path / "a.csv", typed, "options=a,b")
    assert row == Row("7", "q, or", ["x", "y"]) and row.where.endswith("line 3")
    assert read(tmp_path / "a.csv", "question,id,a,b\nq, 7,x,y", "options=a,b")[0].id == " 7"


def test_lists_as_pandas_writes_them(tmp_path):
    cell = """q,"['a', ""it's""]","[('b', 'c')]",5.0"""
    (row,) = read(tmp_path / "a.csv", f",question,options,history,image\n0,{cell}\n")
    assert row == Row(1, "q", ["a", "it's"], "5.0", history=[("b", "c")])
    values = {"id": np.int64(4), "image": 5.0, "caption": np.nan, "label": np.float64(1)}
    row = Row.from_dict(GOOD | values | {"options": np.array(["a", "b"])})
    assert row == Row(4, GOOD["question"], ["a", "b"], "5", label=1) and type(row.id) is int


def test_columns_that_are_not_read_may_be_bad_or_absent(tmp_path):
    line = json.dumps(GOOD | {"id": [], "image": {"bytes": ""}})
    rows = read(tmp_path / "a.jsonl", line, "id=", "image=", "label=key", labels=False)
    assert rows == [Row(1, **GOOD)]


def test_columns_lead_into_objects_and_free_their_own_names(tmp_path):
    record = {"id": "why?", "choices": {"text": ["a", "b"]}, "label": "junk", "key": "b"}
    columns = "question=id", "options=choices.text", "label_text=key"
    assert read(tmp_path / "a.jsonl", json.dumps(record), *columns) == [
        Row(1, "why?", ["a", "b"], label=1)
    ]


@pytest.mark.parametrize(
    ("options", "label", "meant"),
    [
        (["a", "b", "c"], "c ", 2),
        (["a", "b", "c"], "C", 2),
        (["a", "b", "c"], "2", 2),
        (["2", "b", "c"], 2, 2),
        (["5", "7"], "7", 1),
        (["0", "1"], "1", 1),
        (["2", "b", "c"], "2", None),
        ([2, 3, 4], 2, None),
        (["B", "A"], "A", None),
    ],
)
def test_a_label_means_one_option(options, label, meant):
    record = {"question": "q", "options": options}
    if meant is not None:
        assert Row.from_dict(record | {"label": label}).label == meant
        return
    with pytest.raises(InputError, match=r"both an option's place.*label_index="):
        Row.from_dict(record | {"label": label})
    kinds = [Row.from_dict(record | {kind: label}).label for kind in ("label_index", "label_text")]
    assert kinds == ([0, 1] if label == "A" else [2, 0])


@pytest.mark.parametrize(
    ("others", "meant"),
    [([0] * EVIDENCE, 1), (["red"] * EVIDENCE, 0), ([0] * EVIDENCE + ["red"], None), ([0], None)],
)
def test_many_clear_labels_settle_an_ambiguous_one(tmp_path, others, meant):
    rows = [GOOD | {"options": ["1", "2"], "label": 1}, *(GOOD | {"label": n} for n in others)]
    path = write_rows(tmp_path / "a.csv", rows)
    if meant is None:
        with pytest.raises(InputError, match="line 2: Its label '1' is both"):
            list(read_rows(path))
    else:
        assert [row.label for row in read_rows(path)] == [meant, *[0] * len(others)]
    assert {row.label for row in read_rows(path, labels=False)} == {None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"question": " "}, "no question.*--columns question="),
        ({"options": "red|green"}, "must be a list.*options=A,B,C,D"),
        ({"options": "['red' 'green']"}, "must be a list"),
        ({"options": []}, "no options"),
        ({"options": ["red", None]}, "option 1 is missing"),
        ({"options": [["red"], "green"]}, "option 0 is a list"),
        ({"label": 3}, "none of its 3 options.*from 0"),
        ({"label": -1}, "none of its 3 options.*leaves it empty"),
        ({"label": True}, "none of its 3 options"),
        ({"history": ["is it day?", "no"]}, "pairs"),
        ({"relevance": [1, 0]}, "3 numbers from 0 to 1"),
        ({"relevance": [3, 1, 0]}, "Divide"),
    ],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_a_bad_row_gets_its_file_line_and_remedy(tmp_path, change, message, suffix):
    path = write_rows(tmp_path / f"a{suffix}", [GOOD, GOOD | change])
    with pytest.raises(InputError, match=rf"a{suffix}, line {2 + (suffix == '.csv')}: .*{message}"):
        list(read_rows(path))


LINE = json.dumps(GOOD)


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.json", f"[\n{LINE},\n\n{LINE}, 7]", (), "line 4, row 3: It is a"),
        ("a.json", f"{LINE}\n{LINE}", (), r"\.jsonl"),
        ("a.jsonl", f"{LINE}\n{LINE[:-3]}", (), "line 2"),
        ("a.jsonl", LINE.replace("{", '{"id": 1e300, '), (), "no exact whole number"),
        ("a.jsonl", "\n", (), "has no rows"),
        ("a.jsonl", LINE, ["label=lable"], "lable, which no row.*question, options"),
        ("a.jsonl", LINE, ["answer=label"], "NAME is one of"),
        ("a.csv", "question,a,b\nq,x,y\nq, or,x,y", ["options=a,b"], "line 3 has 4 cells"),
        ("a.csv", 'question,a,b\nq,x,y\n"q,x,y\nq,x,y', ["options=a,b"], "line 3 is not valid"),
        ("a.csv", b"question,a,b\ncaf\xe9,x,y", ["options=a,b"], "line 2 is not UTF-8"),
        ("a.csv", "My sheet,,\nquestion,a,b", ["options=a,b"], "line 1 must name the columns"),
        ("a.csv", "question,a,A\nq,x,y", ["options=a,b"], "Two columns are named a"),
        ("a.csv", "", (), "has no rows"),
        pytest.param("a.csv", "x" * 200_000, (), "line 1 is not valid CSV", id="one huge cell"),
        ("a.parquet", "PAR1", (), "not a complete Parquet"),
        ("a.xlsx", "PK", (), "as CSV"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, name, content, columns, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content, *columns)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_memory_does_not_grow_with_the_rows(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr("vlfast.data.rows.formats.PARQUET_BATCH", 20)
    peaks = []
    for count in 100, 1000:
        path = write_rows(tmp_path / f"a{suffix}", [GOOD | {"caption": "w " * 500}] * count)
        tracemalloc.start()
        assert sum(1 for _ in read_rows(path)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 200_000  # the further text is 900,000 bytes
