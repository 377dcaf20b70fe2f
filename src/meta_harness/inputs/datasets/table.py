"""What every format is read into."""

import ast
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import orjson
import polars as pl

from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.harness.labels import normalize

MAX_FILE_BYTES = 2**30
MAX_ROWS = 5_000_000
MAX_COLUMNS = 1_000
MAX_CELLS = 50_000_000
MAX_CELL_CHARS = 1_000_000
FIRST_PART_ROWS = 500
_PART_BYTES = 4_000_000
_FIRST_PART_BYTES = 16_000_000
_PROBE_ROWS = 8
_PART_CELLS = 100_000

SPLIT_NAMES = {
    "train": ("train", "training"),
    "search": ("search", "validation", "valid", "val", "dev", "development", "eval"),
    "test": ("test", "testing"),
}

Row = TypeVar("Row")


@dataclass(frozen=True)
class Table:
    """Columns of text under the file's own names, which may repeat. An absent value is empty text."""

    columns: Sequence[pl.Series]
    numbers: Sequence[int]
    """Where each row is in the file, counted as the user's editor does."""
    unit: str = "row"
    values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """By column, the values with their types and nesting: for an app, from a format that has them."""


class SeveralTablesError(InputError):
    """A file has several sheets or lists of rows, and nothing says which to read."""

    names: Sequence[str] = ()


def split_tables(names: Iterable[str]) -> dict[str, str]:
    """Which of a file's tables are named after a split, by that split."""
    known = {normalize(name).removesuffix(" set").removesuffix(" data"): name for name in names}
    return {
        split: found[0]
        for split, customary in SPLIT_NAMES.items()
        if (found := [known[name] for name in customary if name in known])
    }


def choose_table(path: Path, kind: str, names: Sequence[str], config: ReadingConfig) -> str:
    """The only one, or that of the split being read."""
    if len(names) == 1:
        return names[0]
    if name := split_tables(names).get("test" if "ood:" in (config.split or "") else config.split or ""):
        return name
    unnamed = f", none of them named after the {config.split} split" if config.split else ""
    error = SeveralTablesError(
        f"{path} has the {kind} {list(names[:40])}{unnamed}. Choose one with `sheet` (--sheet)."
    )
    error.names = names
    raise error


def in_parts(path: Path, rows: Iterator[Row], build: Callable[[list[Row]], Table]) -> Iterator[Table]:
    """At least one table, each of a few megabytes. Raises InputError once they are past a limit."""
    probe = list(islice(rows, _PROBE_ROWS))
    count, total = first_part_rows(FIRST_PART_ROWS, len(probe), _size(build(probe))), 0
    rows = chain(probe, rows)
    while True:
        batch = list(islice(rows, count))
        part = build(batch)
        total += len(part.numbers)
        check_size(path, rows=total, columns=len(part.columns))
        yield part
        if len(batch) < count:
            return
        count = 1 + int(min(count * _PART_BYTES / (_size(part) or 1), _PART_CELLS / (len(part.columns) or 1)))


def first_part_rows(most: int, rows: int, size: float) -> int:
    """Guesses about a file come from its first part, so that has `most` rows unless they are very long.

    `rows` of them take `size` bytes.
    """
    return min(most, max(_PROBE_ROWS, int(rows * _FIRST_PART_BYTES / (size or 1))))


def _size(table: Table) -> float:
    return sum(column.estimated_size() for column in table.columns)


def whole(parts: Iterable[Table]) -> Table:
    """A file's parts as one table. A later part may have further columns."""
    *earlier, last = tables = list(parts)
    if not earlier:
        return last

    def cells(part: Table, at: int) -> pl.Series:
        return (
            part.columns[at]
            if at < len(part.columns)
            else pl.Series([""] * len(part.numbers), dtype=pl.String)
        )

    columns = [
        pl.concat([cells(part, at) for part in tables]).alias(column.name)
        for at, column in enumerate(last.columns)
    ]
    values = {
        name: [value for part in tables for value in part.values.get(name, [None] * len(part.numbers))]
        for name in last.values
    }
    return Table(columns, list(chain.from_iterable(part.numbers for part in tables)), last.unit, values)


def widened(part: Table, last: Table) -> Table:
    """With the further columns of a later part, as it would be in `whole`."""
    columns = [column.clear() for column in last.columns]
    return whole([part, Table(columns, [], last.unit, dict.fromkeys(last.values, ()))])


def as_text(value: Any) -> str:
    """A typed value as a cell: lists and objects become JSON."""
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return ""
    if isinstance(value, bool | list | dict):
        return orjson.dumps(value, default=str).decode()
    # A column of whole numbers is often stored as floats in one file and as integers in the next.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_list(cell: str) -> Sequence[object] | None:
    """The items of a list written as JSON, or as pandas writes a Python or NumPy one into a CSV."""
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return None
    try:
        items = orjson.loads(cell)
    except orjson.JSONDecodeError:
        try:
            with warnings.catch_warnings(action="ignore"):
                # NumPy writes no commas, and Python would join the neighbours into one text.
                items = ast.literal_eval(re.sub(r"""(['"])\s+(?=['"])""", r"\1,", cell))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
    return items if isinstance(items, list) else [items] if isinstance(items, dict) else None


def check_size(path: Path, *, rows: int = 0, columns: int = 0) -> None:
    """Raises InputError where a table is past a limit."""
    for count, limit, unit in (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
    ):
        if count > limit:
            raise InputError(f"{path} has over {limit:,} {unit}. Export only the part that the task needs.")


def too_large(path: Path, verb: str = "is") -> InputError:
    return InputError(f"{path} {verb} over {MAX_FILE_BYTES >> 30} GiB. Export only what the task needs.")
