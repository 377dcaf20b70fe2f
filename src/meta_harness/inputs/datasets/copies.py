"""Finds a dataset's scored rows in other files, whatever their format, so that no copy reaches a trial."""

import bz2
import gzip
import io
import json
import lzma
import re
import sqlite3
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import islice
from typing import Any, NamedTuple

import orjson
import polars as pl

from meta_harness.core.media import kind_of, name_of, names_in
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.records import MAX_TREE_BYTES

# What every format writes as it is: no quotes, backslashes, markup, or spaces other than single ones.
_PHRASE = re.compile(r"""[^\s"'\\/<>&|,;{}\[\]]+(?: [^\s"'\\/<>&|,;{}\[\]]+)*""")
_EDGE_CHARS, _MOST_PHRASES, _LONG_BYTES = 600, 12, 12
_NEAR_CHARS, _MOST_PLACES = 150, 50
# A search for many phrases takes about 100 bytes for each of their characters.
_ROWS_AT_ONCE, _MIDDLE_CHARS, _PHRASES_AT_ONCE = 5000, 24, 5000
_SPACES = "".join(char if char.isalnum() or not char.isascii() else " " for char in map(chr, range(256)))
_ENCODINGS = ("utf-8", "cp1252", "cp1251", "gb18030", "cp932", "big5", "cp949")
_PACKED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_UNREADABLE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


class Found(NamedTuple):
    """The scored rows that one file holds."""

    labelled: int
    """Those with their labels, and with inputs too long to be there by chance."""
    is_most: bool
    """Whether it has most of a split: with the labels, or sentences under any label."""


class _Row(NamedTuple):
    split: tuple[str, str]
    inputs: frozenset[str]
    labels: frozenset[str]
    anchor: str
    """The phrase that tells it best from other rows and other texts."""
    is_sentence: bool
    """Whether that is one, and this row's alone. Names and numbers may be in the app's own records too."""


def find_rows(datasets: Collection[Dataset], files: Mapping[str, bytes]) -> dict[str, Found]:
    """By path, for the files that hold rows of any split but train."""
    # SQLite keeps numbers in binary. The app's own records may hold the inputs, so labels must be there too.
    dumps = {
        path: _as_text(_dumped(data)) for path, data in files.items() if data.startswith(b"SQLite format 3\0")
    }
    texts = {path: _as_text(data) for path, data in files.items()}
    rows, sizes = _likely(_rows(datasets), [*dumps.values(), *texts.values()])
    found = _find([row._replace(is_sentence=False) for row in rows], sizes, dumps)
    for path, plain in _find(rows, sizes, texts).items():
        other = found.get(path, plain)
        found[path] = Found(max(plain.labelled, other.labelled), plain.is_most or other.is_most)
    return found


def find_files(datasets: Collection[Dataset], files: Mapping[str, bytes]) -> list[str]:
    """The paths of those that are, under any name, an image or a PDF of a split other than train."""
    scored = {
        name
        for dataset in datasets
        for split, samples in dataset.splits.items()
        if dataset.files and split != "train"
        for sample in samples
        for name in names_in(sample.input)
    }
    return [
        path for path, data in files.items() if scored and kind_of(data) and name_of(data, path) in scored
    ]


def _likely(rows: Iterator[_Row], texts: list[str]) -> tuple[list[_Row], Counter[tuple[str, str]]]:
    """The rows whose anchor has its middle in a text, and how many rows each split has in all."""

    def middle(spelling: str) -> str:
        start = max(0, len(spelling) - _MIDDLE_CHARS) // 2
        return spelling[start : start + _MIDDLE_CHARS]

    kept, sizes, series = [], Counter[tuple[str, str]](), pl.Series(texts, dtype=pl.String)
    while block := [(row, set(map(middle, _spellings(row.anchor)))) for row in islice(rows, _ROWS_AT_ONCE)]:
        sizes.update(row.split for row, _ in block)
        seen = set().union(*_present(series, {each for _, middles in block for each in middles}))
        kept += [row for row, middles in block if middles & seen]
    return kept, sizes


def _find(rows: list[_Row], sizes: Mapping[tuple[str, str], int], texts: dict[str, str]) -> dict[str, Found]:
    if not (rows and texts):
        return {}
    # One pass over all files looks for the anchors, and only then is the rest of a row looked for.
    by_anchor: dict[str, list[_Row]] = defaultdict(list)
    for row in rows:
        for spelling in _spellings(row.anchor):
            by_anchor[spelling].append(row)
    found = {}
    for (path, text), anchors in zip(
        texts.items(), _present(pl.Series(list(texts.values())), by_anchor), strict=True
    ):
        held = {row for anchor in anchors for row in by_anchor[anchor]}
        if not _is_most(held, sizes):
            held = {row for row in held if _is_long(row.anchor)}
        if held and any(result := _count(held, text, sizes)):
            found[path] = result
    return found


def _present(texts: pl.Series, phrases: Iterable[str]) -> list[set[str]]:
    """The phrases in each text."""
    found: list[set[str]] = [set() for _ in range(len(texts))]
    rest = iter(phrases)
    while some := list(islice(rest, _PHRASES_AT_ONCE)):
        matches = texts.str.extract_many(some, overlapping=True).list.unique().to_list()
        for own, more in zip(found, matches, strict=True):
            own.update(more)
    return found


def _is_most(rows: Collection[_Row], sizes: Mapping[tuple[str, str], int]) -> bool:
    return any(2 * count > sizes[split] > 2 for split, count in Counter(row.split for row in rows).items())


def _is_long(phrase: str) -> bool:
    return len(phrase.encode()) >= _LONG_BYTES


def _count(rows: set[_Row], text: str, sizes: Mapping[tuple[str, str], int]) -> Found:
    spellings = {phrase: _spellings(phrase) for row in rows for phrase in row.inputs | row.labels}
    seen = _present(pl.Series([text]), set().union(*spellings.values()))[0]
    present = {phrase: min(each & seen) for phrase, each in spellings.items() if each & seen}
    rows = {row for row in rows if row.inputs <= present.keys()}
    labelled = {
        row
        for row in rows
        if row.labels <= present.keys() and (row.is_sentence or _stands_together(row, present, text))
    }
    return Found(
        sum(_is_long(row.anchor) for row in labelled),
        _is_most({row for row in rows if row.is_sentence or row in labelled}, sizes),
    )


def _stands_together(row: _Row, spelt: Mapping[str, str], text: str) -> bool:
    """Whether all its phrases and its label are in one place, each as whole words."""
    phrases, anchor = [spelt[phrase] for phrase in row.inputs | row.labels], spelt[row.anchor]
    reach, at = _NEAR_CHARS + sum(map(len, phrases)), -1
    for _ in range(_MOST_PLACES if row.labels else 0):
        if (at := text.find(anchor, at + 1)) < 0:
            break
        near = f" {text[max(0, at - reach) : at + reach].translate(_SPACES)} "
        if all(f" {phrase.translate(_SPACES)} " in near for phrase in phrases):
            return True
    return False


def _rows(datasets: Collection[Dataset]) -> Iterator[_Row]:
    """The distinct ones. Only hashes are kept of all rows at once."""
    scored = [
        (dataset, split, samples)
        for dataset in datasets
        for split, samples in dataset.splits.items()
        if split != "train"
    ]
    uses, distinct = Counter[int](), set[int]()
    for inputs in (_phrases(each.input, data.structured) for data, _, samples in scored for each in samples):
        if hash(inputs) not in distinct:
            distinct.add(hash(inputs))
            uses.update(map(hash, inputs))
    for dataset, split, samples in scored:
        distinct.clear()
        for sample in samples:
            inputs = _phrases(sample.input, dataset.structured)
            labels = frozenset(phrase for target in sample.targets for phrase in _phrases(target, True))
            if not inputs or (key := hash((inputs, labels))) in distinct:
                continue
            distinct.add(key)
            anchor = min(inputs, key=lambda each: (not _is_long(each), uses[hash(each)], -len(each), each))
            is_prose = anchor.count(" ") >= 3 or len(anchor.encode()) >= len(anchor) + _LONG_BYTES
            is_sentence = is_prose and _is_long(anchor) and uses[hash(anchor)] == 1
            yield _Row((dataset.name, split), inputs, labels, anchor, is_sentence)


def _phrases(text: str, may_be_json: bool) -> frozenset[str]:
    texts = [text]
    if may_be_json and text.startswith(("{", "[")):
        with suppress(orjson.JSONDecodeError):
            texts = list(_values(orjson.loads(text)))
    edges = (edge for each in texts for edge in (each[:_EDGE_CHARS], each[_EDGE_CHARS:][-_EDGE_CHARS:]))
    found = {phrase.strip() for edge in edges for phrase in _PHRASE.findall(edge)}
    return frozenset(sorted(found, key=lambda phrase: (-len(phrase), phrase))[:_MOST_PHRASES])


def _values(value: Any) -> Iterator[str]:
    """The texts and whole numbers in it. Other values have several spellings."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values(item)
    elif type(value) in (str, int):
        yield str(value)


def _spellings(phrase: str) -> set[str]:
    """As `_as_text` would give it, in each encoding that a file may have."""
    if phrase.isascii():
        return {phrase.lower()}
    forms = [json.dumps(phrase)[1:-1].encode()]
    for encoding in _ENCODINGS:
        with suppress(UnicodeError):
            forms.append(phrase.encode(encoding))
    return {form.lower().decode("latin-1") for form in forms}


def _as_text(data: bytes) -> str:
    """A character for each byte, with ASCII in lower case."""
    with suppress(*_UNREADABLE, pl.exceptions.PolarsError):
        data = _unpacked(data)
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        data = data.decode("utf-16", "replace").encode()
    return data.lower().decode("latin-1")


def _dumped(database: bytes) -> bytes:
    """A line for each row of each table that can be read."""
    lines = []
    with suppress(sqlite3.Error), closing(sqlite3.connect(":memory:")) as connection:
        # These two bytes mark WAL mode, which a database in memory cannot have.
        connection.deserialize(database[:18] + b"\1\1" + database[20:])
        connection.text_factory = lambda data: data.decode(errors="replace")
        for (name,) in connection.execute("select name from sqlite_master where rootpage and type = 'table'"):
            quoted = name.replace('"', '""')
            with suppress(sqlite3.Error):
                for row in connection.execute(f'select * from "{quoted}"'):
                    lines.append(",".join(str(cell) for cell in row if not isinstance(cell, bytes)))
    return "\n".join(lines).encode()


def _unpacked(data: bytes) -> bytes:
    if data.startswith(b"PAR1"):
        frame = pl.read_parquet(io.BytesIO(data))
        return frame.drop(pl.selectors.binary()).write_ndjson().encode()
    if data.startswith(b"PK\x03\x04"):
        whole = bytearray()
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                with archive.open(name) as member:
                    whole += member.read(MAX_TREE_BYTES - len(whole))
        # Some programs write a workbook's other characters as XML references.
        return re.sub(rb"&#(\d{1,5});", lambda code: chr(int(code[1])).encode(errors="ignore"), bytes(whole))
    for start, opener in _PACKED.items():
        if data.startswith(start):
            with opener(io.BytesIO(data)) as file:
                return bytes(file.read(MAX_TREE_BYTES))
    return data
