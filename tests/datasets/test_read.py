import csv
import io
import json

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.inputs.datasets import read, table
from meta_harness.inputs.datasets import workbook as excel

HEADER = ("text", "label")
ROWS = [
    ("Where is my café order, please?", "007"),
    ('The 5" screen; it said "no"', "NA"),
    ("two\nlines", "None"),
    ("I’d like £20 back", "NULL"),
    ("nothing came", "7"),
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def delimited(rows=(HEADER, *ROWS), separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows(rows)
    return out.getvalue()


def workbook(**sheets):
    out = io.BytesIO()
    with xlsxwriter.Workbook(out) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return out.getvalue()


def parquet(frame):
    out = io.BytesIO()
    frame.write_parquet(out)
    return out.getvalue()


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def pairs(name, content, **settings):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = read.read_rows(folder / name, ReadingConfig(**settings))
        return [(text, *rows.targets[cell]) for text, cell in rows.frame.select("input", "cell").rows()]

    return pairs


FORMS = {
    "plain.csv": delimited(),
    "tabs.tsv": delimited(separator="\t"),
    "semicolons.csv": "sep=;\n" + delimited(separator=";"),
    "pipes.txt": delimited(separator="|"),
    "bom.CSV": delimited().encode("utf-8-sig"),
    "excel.txt": delimited(separator="\t").encode("utf-16"),
    "titled.csv": "Export, May\n,\n\n" + delimited([(" Text ", "LABEL"), *ROWS]) + ",\n\n",
    "joined.csv": delimited([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "indexed.csv": delimited([("", *HEADER), *((n, *row) for n, row in enumerate(ROWS))]),
    "list.json": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps(pl.DataFrame(RECORDS).to_dict(as_series=False)),
    "pandas.json": json.dumps({name: {n: row[name] for n, row in enumerate(RECORDS)} for name in HEADER}),
    "by_id.json": json.dumps(dict(enumerate(RECORDS))),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"),
    "odd[1].parquet": parquet(pl.DataFrame(RECORDS).with_columns(pl.col("label").cast(pl.Categorical))),
    "book.xlsx": workbook(cover=[["Read me"]], empty=[], rows=[[], ["Title"], [], HEADER, *ROWS]),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("settings", [{}, {"input": "TEXT", "label": "label"}])
def test_every_form_gives_the_same_rows(pairs, name, settings):
    assert pairs(name, FORMS[name], **settings) == ROWS


PAIRS = [*ROWS, *((f"{text} again", label) for text, label in ROWS)]
HEADERLESS = {
    "a.tsv": delimited(PAIRS, "\t"),
    "a.csv": "sep=;\n" + delimited(PAIRS, ";"),
    "label_first.csv": delimited([row[::-1] for row in PAIRS]),
    "ids.csv": delimited([(f"T-{n}", *row) for n, row in enumerate(PAIRS)]),
    "a.json": json.dumps(PAIRS),
    "headed.json": json.dumps({"range": "A:B", "values": [HEADER, *PAIRS]}),
    "train.json": json.dumps({"train": PAIRS}, indent=1),
    "pandas.json": json.dumps({"columns": HEADER, "index": list(range(10)), "data": PAIRS}),
    "a.jsonl": "\n".join(map(json.dumps, PAIRS)),
    "lines.json": "\n".join(map(json.dumps, PAIRS)),
    "a.parquet": parquet(pl.DataFrame(PAIRS, orient="row")),
    "a.xlsx": workbook(cover=[["Read me"], ["From the help desk"]], rows=[[], *PAIRS]),
}


@pytest.mark.parametrize("name", HEADERLESS)
@pytest.mark.parametrize("settings", [{}, {"input": "text", "label": "label"}])
def test_rows_with_no_header_are_all_read(pairs, name, settings):
    assert pairs(name, HEADERLESS[name], **settings) == PAIRS


@pytest.mark.parametrize(
    ("content", "settings", "first"),
    [
        ("how do I pay,question\nit broke,bug\nwhere is it,question\n", {}, ("how do I pay", "question")),
        ("Who wrote it?,Ann\nWhere is it?,Rome\n", {}, ("Who wrote it?", "Ann")),
        ("Hi, it broke;bug\nHi, no mail;bug\n", {}, ("Hi, it broke", "bug")),
        ("2 + 2,4\n2 + 3,5\n", {}, ("2 + 2", "4")),
        ("cat,chat\ndog,chien\n", {"header": False}, ("cat", "chat")),
        ("cat,chat\ndog,chien\n", {"input": "column_2", "label": "column_1"}, ("chat", "cat")),
        ("What broke?,Which team?\nit,x\nmail,x\n", {"header": True}, ("it", "x")),
        ("0,1\nit broke,1\nno mail,1\n", {"input": "0", "label": "1"}, ("it broke", "1")),
        ("message,spam\nbuy it,spam\nhi you,ham\nwin it,spam\n", {}, ("buy it", "spam")),
    ],
)
def test_the_first_row_of_data(pairs, content, settings, first):
    assert pairs("a.csv", content, **settings)[0] == first


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_chinese(pairs, encoding):
    rows = [("我的订单在哪里，请尽快发货", "物流"), ("这个商品有质量问题，我要退款", "退款")]
    assert pairs("a.csv", delimited([("文本", "标签"), *rows]).encode(encoding)) == rows


@pytest.mark.parametrize("encoding", ["cp1252", "cp1250", "gb18030", "mac_roman"])
def test_a_code_page_is_asked_for(pairs, encoding):
    content = "text,label\ncafé au lait,a\n".encode(encoding)
    with pytest.raises(InputError, match=r"line 2: not valid utf-8.*`encoding`"):
        pairs("a.csv", content)
    assert pairs("a.csv", content, encoding=encoding) == [("café au lait", "a")]


def test_one_damaged_byte_is_refused(pairs):
    with pytest.raises(InputError, match=r"line 2: .*damaged"):
        pairs("a.csv", delimited().encode().replace(b"\xa9", b"?"))


def test_an_oversized_workbook_is_not_unpacked(pairs, monkeypatch):
    monkeypatch.setattr(excel, "MAX_FILE_BYTES", 50_000)
    monkeypatch.delattr(excel.fastexcel, "read_excel")
    with pytest.raises(InputError, match="unpacks to over"):
        pairs("a.xlsx", workbook(rows=[HEADER, *ROWS * 500]))


def test_a_stray_far_cell_is_refused(pairs):
    with pytest.raises(InputError, match="reaching to ALL60001"):
        pairs("a.xlsx", workbook(rows=[HEADER, *[[]] * 59_999, [None] * 999 + ["stray"]]))


def test_a_given_encoding_is_obeyed(tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes("text,label\ncafé,a\n".encode("mac_roman"))
    assert read.read_rows(path, ReadingConfig(encoding="mac_roman")).frame["input"][0] == "café"


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected"),
    [
        ("a.csv", 'text,label\na 5" one,x\na 7" one,y\n', {}, [('a 5" one', "x"), ('a 7" one', "y")]),
        ("a.tsv", 'text\tlabel\n"Hi" she said\tx\n', {}, [('"Hi" she said', "x")]),
        ("a.csv", "text,label\na,x; y;\n", {"label_separator": ";"}, [("a", "x", "y")]),
        (
            "a.csv",
            "text,label\na,罪名:甲;乙\n",
            {"label_separator": ";", "label_prefix": "罪名:"},
            [("a", "甲", "乙")],
        ),
        (
            "a.csv",
            "text,label\na,['x' 'y']\nb,\"['x', 'z']\"\nc,[x]\n",
            {},
            [("a", "x", "y"), ("b", "x", "z"), ("c", "[x]")],
        ),
        (
            "a.jsonl",
            '{"text":"a","label":["x",2]}\n{"text":1,"label":false}',
            {},
            [("a", "x", "2"), ("1", "false")],
        ),
        ("a.parquet", parquet(pl.DataFrame({"text": ["a"], "label": [["x", "y"]]})), {}, [("a", "x", "y")]),
        (
            "a.parquet",
            parquet(pl.DataFrame({"text": ["a"], "label": [2.0], "raw": [b"\xff"]})),
            {},
            [("a", "2")],
        ),
        (
            "a.xlsx",
            workbook(s=[HEADER, ("a", 2), ("b", 0.5), ("c", True)]),
            {},
            [("a", "2"), ("b", "0.5"), ("c", "true")],
        ),
        ("a.xlsx", workbook(s=[HEADER, ("a", "x")], t=[HEADER, ("b", "y")]), {"sheet": "t"}, [("b", "y")]),
        (
            "a.csv",
            "s,b,label\nHi,Help,x\n,Me,y\n",
            {"input": ("s", "b")},
            [("s: Hi\nb: Help", "x"), ("b: Me", "y")],
        ),
        ("a.csv", "team,ticket\nx,a\nx,b\n", {}, [("a", "x"), ("b", "x")]),
        ("a.csv", "ticket,label\nhelp me,x\n", {}, [("help me", "x")]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_cells(pairs, name, content, settings, expected):
    assert pairs(name, content, **settings) == expected


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.csv", "text,label\na,x\nb, c,y\n", {}, "row 3: 3 cells in a table of 2"),
        ("a.csv", 'text,label\na,x\n"b,y\nc,z\n', {}, "row 3: a cell cannot be read"),
        ("a.csv", "text,label\n" + "a,x\n" * 300 + '"b,y\n', {}, "row 302: a cell cannot be read"),
        ("a.csv", "Title\n\ntext,label\na,x\nb,\n", {}, "row 5: the label is empty"),
        ("a.xlsx", workbook(s=[[], [], HEADER, ("a", "x"), ("", "y")]), {}, "row 5: the input is empty"),
        ("a.csv", "subject,body,label\na,b,x\n", {}, "cannot tell .*'subject', 'body', 'label'"),
        ("a.csv", "id,label\n1,x\n2,x\n", {}, "cannot tell"),
        ("a.csv", "id,text\n1,a\n2,b\n", {}, "cannot tell"),
        ("a.csv", "cat,chat\ndog,chien\n", {}, "first row .*'cat', 'chat'.*--no-header"),
        ("a.csv", "What went wrong?,Which team?\n" + "it broke,x\nno mail,x\n" * 2, {}, "--header"),
        ("a.tsv", "it broke\tx\tp\nno mail\tx\tq\nno card\ty\tq\n", {}, r"'column_2' \('x'.*--input"),
        ("a.tsv", "it broke\t\nno mail\tx\nno card\tx\n", {}, "row 1: the label is empty"),
        ("a.json", '[["a","x"], {"text": "b"}]', {}, "record 2: not a list"),
        ("a.json", '{"old": [["a","x"]], "new": [["b","y"]]}', {}, "keys .*'old', 'new'.*--sheet"),
        ("a.csv", "text,label\na,x\n", {"label": "queue"}, "no column 'queue'.*'text', 'label'"),
        ("a.csv", "text,label,label\na,x,y\n", {"label": "label"}, "2 columns named"),
        ("a.csv", "text,label\na,x\n", {"input": "text", "label": "Text"}, "each column once"),
        ("a.csv", "text,label\na,x\n", {"label_prefix": "Tag:"}, "row 2: .* does not start with 'Tag:'"),
        ("a.csv", b"text,label\ncaf\xe9,x\n", {"encoding": "utf-8"}, "line 2: not valid utf-8"),
        ("a.jsonl", '{"text":"a","label":"x"}\n\n{"text":', {}, "line 3, column .*not valid JSON"),
        ("a.jsonl", '{"text":"a","label":{"x":1}}\n', {}, "1: a label is an object"),
        ("a.json", '[{"text":"a"}, 7]', {}, "record 2: not an object"),
        ("a.json", "[" * 5000, {}, "not valid JSON"),
        ("a.parquet", FORMS["odd[1].parquet"][:-20], {}, "cannot be read as Parquet"),
        ("a.xlsx", "text,label", {}, "cannot be read as a workbook"),
        ("a.xlsx", workbook(s=[HEADER, ("a", "x")], t=[HEADER, ("b", "y")]), {}, "sheets .*--sheet"),
        ("a.pdf", "x", {}, "unknown format"),
        ("a.csv", "text,label\n" + "a" * (table.MAX_CELL_CHARS + 1) + ",x", {}, "row 2: .*over 1,000,000"),
        ("a.csv", "text,label" + ",c" * table.MAX_COLUMNS, {}, "over 1,000 columns"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_cause(pairs, name, content, settings, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        pairs(name, content, **settings)


@given(
    st.lists(st.text("ab,;|\t\n\"' é退", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=6),
    st.sampled_from(",;|\t"),
)
def test_any_text_survives_any_separator(pairs, texts, separator):
    rows = [(text, "x") for text in texts]
    assert pairs("a.csv", delimited([HEADER, *rows], separator)) == rows


def test_rows_stay_aligned_over_batches(pairs):
    rows = [(f"row {n}", str(n % 7)) for n in range(20_005)]
    records = [dict(zip(HEADER, row, strict=True)) for row in rows]
    records[-1]["late"] = 1
    assert pairs("a.csv", delimited([HEADER, *rows])) == rows
    assert pairs("a.jsonl", "\n".join(map(json.dumps, records))) == rows
    assert pairs("a.parquet", parquet(pl.DataFrame(rows, HEADER, orient="row"))) == rows


def test_a_column_that_appears_late_is_empty_before(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "a"}\n' * 2000 + '{"text": "b", "late": 1}')
    text, late = read.read_table(path, ReadingConfig()).columns
    assert (text[-2:].to_list(), late.to_list()) == (["a", "b"], [""] * 2000 + ["1"])
