"""Reads CSV, TSV, JSON, JSON Lines, Parquet and Excel files into tables of text.

CSV goes through `csv`: Polars takes a quote inside an unquoted cell, as in `5" screen`, for the start of a
quoted one, and cannot say in which row a file is broken. JSON values are typed one by one, since Polars would
coerce a column of mixed types.
"""

import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, count, islice
from pathlib import Path, PurePath
from typing import Any, TextIO, TypeGuard

import fastexcel
import orjson
import polars as pl

from meta_harness.core.chats import read_messages
from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.inputs.datasets.columns import (
    HEADER_ROWS,
    SAMPLE_ROWS,
    find_header,
    has_columns,
    read_grid,
    read_header,
    width,
)
from meta_harness.inputs.datasets.files import from_parquet
from meta_harness.inputs.datasets.json_lists import list_items, outline
from meta_harness.inputs.datasets.table import (
    MAX_CELL_CHARS,
    MAX_CELLS,
    MAX_FILE_BYTES,
    Table,
    as_text,
    check_size,
    choose_table,
    first_part_rows,
    in_parts,
    split_tables,
)

_SEPARATORS = "\t,;|"
_Lines = Callable[[], Iterator[str]]
"""Reads the file from its start."""

_PARQUET_ROWS = 4000
_EXTENT = re.compile(rb'<(?:\w+:)?dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,9})"')
# zipfile raises RuntimeError for a password or an unknown compression.
_DAMAGED = (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


def format_of(path: PurePath) -> str:
    """The suffix, or the one before `.gz` if that is of a text format."""
    suffix, inner = path.suffix.lower(), PurePath(path.stem).suffix.lower()
    return inner if suffix == ".gz" and READERS.get(inner) in (read_delimited, read_json) else suffix


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")


def check_packed(path: Path) -> None:
    """Raises InputError for a .gz file that is damaged or unpacks to too much, before any of it is kept."""
    if path.suffix.lower() != ".gz":
        return
    try:
        with _open(path) as file:
            file.seek(MAX_FILE_BYTES)
            if file.read(1):
                raise InputError(
                    f"{path} unpacks to over {MAX_FILE_BYTES >> 30} GiB. Export only what the task needs."
                )
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be unpacked ({error}). Download or compress it again.") from None


def read_text(path: Path, encoding: str | None) -> str:
    """Unicode by default. A code page is never guessed, since its bytes are valid in others too."""
    with _open(path) as file:
        data, name = file.read(), _codec(path, encoding)
    try:
        return data.decode(name).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(name, "replace").count("\n") + 1
        raise InputError(
            f"{path}, line {line}: not valid {name} text, so the file is damaged there or in another "
            "encoding. Save it as UTF-8, or set `encoding` (--encoding): Excel on Windows writes cp1252 in "
            "Western Europe and the Americas, cp1251 for Cyrillic, gb18030 in China and cp932 in Japan."
        ) from None
    except (LookupError, UnicodeError):
        raise InputError(
            f"There is no text encoding {name!r}. Give a name such as cp1252 or gb18030."
        ) from None


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The same text a line at a time, each with its own ending."""
    try:
        with _open_text(path, encoding) as file:
            yield file.readline().lstrip("\ufeff")
            yield from file
    except (LookupError, UnicodeError) as error:
        read_text(path, encoding)  # Raises the same error, with its line number.
        raise InputError(f"{path} cannot be read as text: {error}.") from None


@contextmanager
def _open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    with _open(path) as binary, io.TextIOWrapper(binary, _codec(path, encoding), newline="") as file:
        yield file


def _codec(path: Path, encoding: str | None) -> str:
    # "utf-16" leaves the byte order open.
    if encoding and encoding.lower() not in ("utf-16", "utf16"):
        return encoding
    with _open(path) as file:
        return json.detect_encoding(file.read(4))


def read_delimited(path: Path, config: ReadingConfig) -> Iterator[Table]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARS))
    lines = partial(read_lines, path, config.encoding)
    separator = max(_SEPARATORS, key=lambda separator: _fit(lines, separator, config))
    quoted = separator != "\t" or not _is_bare(lines)
    numbers = count(1)
    try:
        yield from read_grid(
            path, zip(numbers, _rows(lines(), separator, quoted=quoted), strict=False), config
        )
    except csv.Error as error:
        cause = f"a cell has over {MAX_CELL_CHARS:,} characters" if "field limit" in str(error) else error
        raise InputError(
            f"{path}, row {next(numbers) - 1}: a cell cannot be read ({cause}). "
            "Close the quote, and write each quote inside a quoted cell twice."
        ) from None


def _rows(
    lines: Iterable[str], separator: str, *, quoted: bool = True, strict: bool = True
) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )


def _fit(lines: _Lines, separator: str, config: ReadingConfig) -> tuple[bool, bool, int, int]:
    """How well a separator explains the start of the file; greater is better."""
    try:
        rows = list(islice(_rows(lines(), separator, strict=False), HEADER_ROWS))
    except csv.Error:
        short = (line[:MAX_CELL_CHARS] for line in lines())
        rows = list(islice(_rows(short, separator, quoted=False), HEADER_ROWS))
    header = rows[find_header(rows, config)] if rows else []
    # A comma with a space after it is more likely part of a sentence.
    spaced = sum(f"{separator} " in line for line in islice(lines(), HEADER_ROWS))
    return has_columns(header, config), width(header) > 1, Counter(map(len, rows))[len(header)], -spaced


def _is_bare(lines: _Lines) -> bool:
    """Whether the file has no quoting at all, as many programs write tab-separated text."""
    try:
        deque(_rows(lines(), "\t"), maxlen=0)
    except csv.Error:
        return len({line.count("\t") for line in lines() if line.strip()}) == 1
    return False


def read_json(path: Path, config: ReadingConfig) -> Iterator[Table]:
    """Reads either form under either suffix, as exports mix them up."""
    is_json = format_of(path) == ".json"
    if (streamed := _streamed(path, config)) is not None:
        return _parts(path, enumerate(streamed, 1), config, "record")
    numbered = enumerate(read_lines(path, config.encoding), 1)
    lines = ((number, line) for number, line in numbered if line and not line.isspace())
    head = list(islice(lines, 2))
    first = head[0][1].strip() if head else "{}"
    is_row = first[0] + first[-1] in ("{}", "[]")
    # A whole row on the first line, with more after it, cannot be the start of one document.
    if len(head) == 1 or not (is_row and _is_valid(first)):
        try:
            document = orjson.loads(read_text(path, config.encoding))
        except orjson.JSONDecodeError as error:
            if is_json and not is_row:
                raise _invalid(path, error.lineno, error) from None
        else:
            is_record = not is_json and isinstance(document, dict) and _is_record(document, config)
            records = [document] if is_record else _records(path, document, config)
            return _parts(path, enumerate(records, 1), config, "record")
    return _parts(path, _parsed(path, chain(head, lines)), config, "line")


def _streamed(path: Path, config: ReadingConfig) -> Iterator[Any] | None:
    """The rows of a large document, if they stand in it as a list. Any other document is read whole."""

    def rows(key: str | None) -> Iterator[Any]:
        with _open_text(path, config.encoding) as file:
            try:
                yield from list_items(file, key)
            except ValueError:
                raise InputError(f"{path} changed while it was read. Run the command again.") from None

    document = None
    with suppress(LookupError, UnicodeError), _open_text(path, config.encoding) as file:
        document = outline(file)
    if _holds(document, dict | list):
        return rows(None)
    if isinstance(document, dict) and format_of(path) == ".json":
        lists = [key for key, value in document.items() if _holds(value, dict)]
        # Beside a list of objects, no other list's length plays a part in the choice.
        chosen = _records(path, document, config) if lists else None
        return next((rows(key) for key in lists if document[key] is chosen), None)
    return None


def _is_record(document: dict[str, Any], config: ReadingConfig) -> bool:
    """Whether a lone object is one row. A chat's messages are no rows, unless they have the columns."""
    return has_columns(list(document), config) or any(
        any(message["role"] in ("user", "assistant") for message in read_messages(value))
        and not has_columns(list(value[0]), config)
        for value in document.values()
    )


def _parts(
    path: Path, records: Iterator[tuple[int, Any]], config: ReadingConfig, unit: str
) -> Iterator[Table]:
    """Rows are all objects or all lists."""
    head = list(islice(records, 1))
    if head and isinstance(head[0][1], list):
        return read_grid(path, _cells(path, unit, chain(head, records)), config, unit)
    return in_parts(path, chain(head, records), partial(_table, path, {}, unit, config.is_for_app))


def _cells(path: Path, unit: str, records: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, list[str]]]:
    for number, record in records:
        if not isinstance(record, list):
            raise InputError(
                f"{path}, {unit} {number}: not a list, as the first row is. Write all rows alike."
            )
        try:
            yield number, list(map(as_text, record))
        except orjson.JSONEncodeError:
            raise InputError(f"{path}, {unit} {number}: a value is nested too deep. Flatten it.") from None


def _is_valid(text: str) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True


def _invalid(path: Path, line: int, error: orjson.JSONDecodeError) -> InputError:
    return InputError(f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg}). Mend it.")


def _parsed(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    for number, line in lines:
        try:
            yield number, orjson.loads(line.rstrip())
        except orjson.JSONDecodeError as error:
            raise _invalid(path, number, error) from None


def _records(path: Path, document: Any, config: ReadingConfig) -> list[Any]:
    """The rows of a list, or of an object: of columns, around lists of rows, or of rows by their ids."""
    if not isinstance(document, dict):
        is_row = isinstance(document, list) and document and not isinstance(document[0], dict | list)
        return document if isinstance(document, list) and not is_row else [document]
    names, rows = document.get("columns"), document.get("data")
    # As pandas writes it with `orient="split"`.
    if _holds(names, str | int) and _holds(rows, list):
        return [
            dict(zip(map(str, names), row, strict=False)) if isinstance(row, list) else row for row in rows
        ]
    is_columns = has_columns(list(document), config)
    tables = [key for key, value in document.items() if _holds(value, dict)]
    if not (tables or is_columns):
        splits = split_tables(document).values()
        tables = [
            key
            for key, value in document.items()
            if _holds(value, list) or (key in splits and value and isinstance(value, dict))
        ]
    values = list(document.values())
    is_even = all(isinstance(value, list) and value and len(value) == len(values[0]) for value in values)
    if is_even and not any(_holds(value, dict) for value in values) and len(tables) < len(values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if tables and not (is_columns and len(tables) > 1):
        key = config.sheet if config.sheet in tables else choose_table(path, "keys", tables, config)
        return _records(path, document[key], config)
    if not all(isinstance(value, dict) for value in values):
        return [document]
    if not is_columns:
        return values
    keys = dict.fromkeys(chain.from_iterable(values))
    return [{name: column.get(key) for name, column in document.items()} for key in keys]


def _holds(value: Any, kind: Any) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and bool(value) and isinstance(value[0], kind)


def _table(
    path: Path, names: dict[str, None], unit: str, typed: bool, records: list[tuple[int, Any]]
) -> Table:
    """`names` gathers the columns of the file so far."""
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(
                f'{path}, {unit} {number}: not an object. Write each row as {{"text": …, "label": …}}, '
                'or each as ["text", "label"].'
            )
    names |= dict.fromkeys(chain.from_iterable(record for _, record in records))
    check_size(path, rows=len(records), columns=len(names))
    columns = []
    for name in names:
        try:
            columns.append(pl.Series(name, [as_text(record.get(name)) for _, record in records], pl.String))
        except orjson.JSONEncodeError:
            raise InputError(f"{path}: a value of {name!r} is nested too deep. Flatten it.") from None
    values = {name: [record.get(name) for _, record in records] for name in names if typed}
    return Table(columns, [number for number, _ in records], unit, values)


def read_parquet(path: Path, config: ReadingConfig) -> Iterator[Table]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Polars would unpack a whole row group, which is often the whole file.
        with path.open("rb") as binary, pq.ParquetFile(binary, buffer_size=2**20, pre_buffer=False) as file:
            schema = file.schema_arrow
            check_size(path, rows=file.metadata.num_rows, columns=len(schema))
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            size, rows = sum(group.total_byte_size for group in groups), file.metadata.num_rows
            batches = (
                file.iter_batches(first_part_rows(_PARQUET_ROWS, rows, size))
                if rows
                else [schema.empty_table()]
            )
            classes = _class_names(schema.metadata) if config.is_for_init else {}
            first = 1
            for batch in batches:
                frame = from_parquet(path, pl.DataFrame(batch), first, config)
                frame = frame.with_columns(
                    _named(frame[name], classes[name]) for name in classes if name in frame
                )
                values = frame.to_dict(as_series=False) if config.is_for_app else {}
                yield Table(list(map(_text_column, frame)), range(first, first + len(batch)), values=values)
                first += len(batch)
    except (pl.exceptions.PolarsError, pa.ArrowException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} cannot be read as Parquet ({cause}). Export it again.") from None


def _class_names(metadata: dict[bytes, bytes] | None) -> dict[str, list[str]]:
    """By column, the names of a `ClassLabel`, which Hugging Face's `datasets` keeps beside the numbers."""
    try:
        features = orjson.loads((metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, orjson.JSONDecodeError):
        return {}
    found = {}
    for name, feature in (features or {}).items():
        item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(item, dict) and item.get("_type") == "ClassLabel" and item.get("names"):
            found[name] = list(map(str, item["names"]))
    return found


def _named(column: pl.Series, names: list[str]) -> pl.Series:
    """-1 stands for no label."""
    known = {"-1": None} | {str(number): name for number, name in enumerate(names)}
    if isinstance(column.dtype, pl.List):
        return column.list.eval(pl.element().cast(pl.String).replace(known))
    return column.cast(pl.String).replace(known)


def _text_column(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype.is_float() or column.dtype == pl.Duration:
        return pl.Series(column.name, [as_text(value) for value in column.to_list()], pl.String)
    try:
        return column.cast(pl.String).fill_null("")
    except pl.exceptions.PolarsError:
        # Bytes that are not text become empty cells: an error only if the column is used.
        return pl.Series(column.name, [""] * len(column), pl.String)


def read_workbook(path: Path, config: ReadingConfig) -> Iterator[Table]:
    try:
        _check_unpacked_size(path)
        book = fastexcel.read_excel(path)
        if config.sheet is not None and config.sheet not in book.sheet_names:
            raise InputError(f"{path} has no sheet {config.sheet!r}. Choose among {book.sheet_names}.")
        names = book.sheet_names if config.sheet is None else [config.sheet]
        frames = {name: _sheet(path, book, name) for name in names}
    except _DAMAGED as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} cannot be read as a workbook ({cause}). Save it again as xlsx.") from None
    heads = {name: frame.head(SAMPLE_ROWS).rows() for name, frame in frames.items() if not frame.is_empty()}
    if not heads:
        yield Table([], [])
        return
    fitting = [
        name for name, rows in heads.items() if any(has_columns(row, config) for row in rows[:HEADER_ROWS])
    ]
    tables = [name for name, rows in heads.items() if sum(width(row) > 1 for row in rows) > 1]
    sheet = choose_table(path, "sheets", fitting or tables or list(heads), config)
    header, start = read_header(path, heads[sheet], config)
    header += [""] * (frames[sheet].width - len(header))
    columns = [column[start:].alias(name) for name, column in zip(header, frames[sheet], strict=True)]
    yield Table(columns, range(start + 1, frames[sheet].height + 1))


def _check_unpacked_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
            raise InputError(
                f"{path} unpacks to over {MAX_FILE_BYTES >> 30} GiB. Export only what the task needs."
            )
        # The reader sets memory aside for every cell up to the last, filled or not.
        for name in archive.namelist():
            with archive.open(name) as member:
                extent = _EXTENT.search(member.read(4096))
            if extent:
                letters, rows = extent[1].decode(), int(extent[2])
                columns = sum((ord(letter) - 64) * 26**place for place, letter in enumerate(letters[::-1]))
                if rows * columns > MAX_CELLS:
                    raise InputError(
                        f"{path} has a sheet of over {MAX_CELLS:,} cells, reaching to {letters}{rows}. "
                        "Delete the unused rows and columns, or export only what the task needs."
                    )


def _sheet(path: Path, book: fastexcel.ExcelReader, name: str) -> pl.DataFrame:
    sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
    check_size(path, rows=sheet.height, columns=sheet.width)
    return sheet.to_polars().fill_null("")


READERS: dict[str, Callable[[Path, ReadingConfig], Iterator[Table]]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), read_delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm"), read_workbook),
}
