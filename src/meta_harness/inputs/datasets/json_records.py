"""JSON and JSON Lines. Values are typed one by one, since Polars would coerce a column of mixed types."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeGuard

import orjson
import polars as pl

from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.inputs.datasets.columns import has_columns
from meta_harness.inputs.datasets.grid import read_grid
from meta_harness.inputs.datasets.table import (
    Table,
    as_text,
    check_size,
    choose_table,
    in_parts,
    split_tables,
)
from meta_harness.inputs.datasets.text import read_lines, read_text


def read_json(path: Path, config: ReadingConfig) -> Iterator[Table]:
    """Reads either form under either suffix, as exports mix them up. A single document is read whole."""
    is_json = path.suffix.lower() == ".json"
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
            is_record = not is_json and isinstance(document, dict) and has_columns(list(document), config)
            records = [document] if is_record else _records(path, document, config)
            return _parts(path, enumerate(records, 1), config, "record")
    return _parts(path, _parsed(path, chain(head, lines)), config, "line")


def _parts(
    path: Path, records: Iterator[tuple[int, Any]], config: ReadingConfig, unit: str
) -> Iterator[Table]:
    """Rows are all objects or all lists."""
    head = list(islice(records, 1))
    if head and isinstance(head[0][1], list):
        return read_grid(path, _cells(path, unit, chain(head, records)), config, unit)
    return in_parts(path, chain(head, records), partial(_table, path, {}, unit))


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


def _table(path: Path, names: dict[str, None], unit: str, records: list[tuple[int, Any]]) -> Table:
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
    return Table(columns, [number for number, _ in records], unit)
