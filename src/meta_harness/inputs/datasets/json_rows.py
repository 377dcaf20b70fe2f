"""Finds the rows of a JSON or JSON Lines file.

Values are typed one by one, since Polars would coerce a column of mixed types.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeGuard

import orjson
import polars as pl

from meta_harness.core.chats import read_messages
from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.inputs.datasets.columns import has_columns, read_grid
from meta_harness.inputs.datasets.json_lists import list_items, outline
from meta_harness.inputs.datasets.table import (
    Table,
    as_text,
    check_size,
    choose_table,
    in_parts,
    split_tables,
)
from meta_harness.inputs.datasets.text_files import open_text, read_lines, read_text, unpacked_suffix


def read_json(path: Path, config: ReadingConfig) -> Iterator[Table]:
    """Reads either form under either suffix, as exports mix them up."""
    is_json = unpacked_suffix(path) == ".json"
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
        with open_text(path, config.encoding) as file:
            try:
                yield from list_items(file, key)
            except ValueError:
                raise InputError(f"{path} changed while it was read. Run the command again.") from None

    document = None
    with suppress(LookupError, UnicodeError), open_text(path, config.encoding) as file:
        document = outline(file)
    if _holds(document, dict | list):
        return rows(None)
    if isinstance(document, dict) and unpacked_suffix(path) == ".json":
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
