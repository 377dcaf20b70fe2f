"""JSON and JSON Lines. Values are typed one by one, since Polars would coerce a column of mixed types."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import orjson
import polars as pl

from meta_harness.config.task import ReadingConfig
from meta_harness.datasets.columns import has_columns
from meta_harness.datasets.table import Table, as_text, check_size, in_parts
from meta_harness.datasets.text import read_lines, read_text
from meta_harness.errors import InputError


def read_json(path: Path, config: ReadingConfig) -> Iterator[Table]:
    """Reads either form under either suffix, as exports mix them up. A single document is read whole."""
    is_json = path.suffix.lower() == ".json"
    numbered = enumerate(read_lines(path, config.encoding), 1)
    lines = ((number, line) for number, line in numbered if line and not line.isspace())
    head = list(islice(lines, 2))
    first = head[0][1].strip() if head else "{}"
    is_object = first[0] + first[-1] == "{}"
    # A whole object on the first line, with more after it, cannot be the start of one document.
    if len(head) == 1 or not (is_object and _is_valid(first)):
        try:
            document = orjson.loads(read_text(path, config.encoding))
        except orjson.JSONDecodeError as error:
            if is_json and not is_object:
                raise _invalid(path, error.lineno, error) from None
        else:
            records = _records(document, config) if is_json or isinstance(document, list) else [document]
            return in_parts(path, enumerate(records, 1), partial(_table, path, {}, "record"))
    return in_parts(path, _parsed(path, chain(head, lines)), partial(_table, path, {}, "line"))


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


def _records(document: Any, config: ReadingConfig) -> list[Any]:
    """The rows of a list, or of an object: of columns, around one list of rows, or of rows by their ids."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if all(isinstance(value, dict) for value in values):
        if not has_columns(list(document), config):
            return values
        keys = dict.fromkeys(chain.from_iterable(values))
        return [{name: column.get(key) for name, column in document.items()} for key in keys]
    lists = [value for value in values if isinstance(value, list) and value]
    tables = [value for value in lists if isinstance(value[0], dict)]
    if len(tables) == 1:
        return tables[0]
    if not tables and len(lists) == len(values) and len(set(map(len, lists))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
    return [document]


def _table(path: Path, names: dict[str, None], unit: str, records: list[tuple[int, Any]]) -> Table:
    """`names` gathers the columns of the file so far."""
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(
                f'{path}, {unit} {number}: not an object. Write each row as {{"text": …, "label": …}}.'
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
