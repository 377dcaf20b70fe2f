"""Rows of cells, as CSV, a sheet and JSON lists hold them: whether the first is a header, and the table."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

import polars as pl

from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.harness.labels import normalize
from meta_harness.inputs.datasets.columns import (
    HEADER_ROWS,
    find_header,
    has_columns,
    input_names,
    is_customary,
    is_positional,
    is_short,
    positional_names,
    width,
)
from meta_harness.inputs.datasets.table import Table, check_size, in_parts

SAMPLE_ROWS = 5000
"""A first row with no known name is compared with so many others."""
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?")

Grid = Sequence[Sequence[str]]


def read_grid(
    path: Path, rows: Iterator[tuple[int, list[str]]], config: ReadingConfig, unit: str = "row"
) -> Iterator[Table]:
    """`rows` come with their numbers."""
    head = list(islice(rows, HEADER_ROWS))
    if not any(has_columns(row, config) for _, row in head):
        head += islice(rows, SAMPLE_ROWS - HEADER_ROWS)
    header, start = read_header(path, [row for _, row in head], config, usual=unit == "row")
    names = header[: width(header)]
    check_size(path, columns=len(names))
    return in_parts(path, chain(head[start:], rows), partial(_table, path, names, unit))


def read_header(
    path: Path, rows: Grid, config: ReadingConfig, *, usual: bool = True
) -> tuple[list[str], int]:
    """The columns' names, and the index of the first row of data.

    Raises InputError where the first row could be either, and a header is `usual` in the format.
    """
    if not any(map(width, rows)):
        return [], len(rows)
    top = find_header(rows, config)
    first = list(rows[top])
    is_header = config.header
    if is_header is None:
        is_header = has_columns(first, config) or _is_header(first[: width(first)], rows[top + 1 :], config)
    if is_header is None and usual:
        shown = ", ".join(repr(cell[:40]) for cell in first[: min(width(first), 5)])
        raise InputError(
            f"{path}: cannot tell whether the first row ({shown}) is a header or data. "
            "Say so with --header or --no-header, or `header` in the settings."
        )
    if is_header:
        return first, top + 1
    # No row above is skipped as a title: it may be data that lacks a cell.
    start = next(at for at, row in enumerate(rows) if width(row) and not row[0].startswith("sep="))
    return positional_names(width(first)), start


def _is_header(first: Sequence[str], below: Grid, config: ReadingConfig) -> bool | None:
    """By how like the cells under it each cell is. None if that does not settle it."""
    names = {normalize(name) for name in (*input_names(config), config.label or "") if name}
    keys = [normalize(cell) for cell in first]
    # pandas names columns by their places.
    if names & set(keys) or list(filter(None, keys)) == [str(at) for at in range(sum(map(bool, keys)))]:
        return True
    rows = [row for row in below if width(row) and list(row[: len(first)]) != list(first)]
    columns = [
        [normalize(row[at]) for row in rows if at < len(row) and row[at].strip()] for at in range(len(first))
    ]
    recurs = [
        key in cells or bool(cells and all(map(_NUMBER.fullmatch, [key, *cells])))
        for key, cells in zip(keys, columns, strict=True)
    ]
    short = all(map(is_short, first))
    if any(is_customary(key) and (short or not again) for key, again in zip(keys, recurs, strict=True)):
        return True
    if any(recurs) or any(map(is_positional, names)):
        return False
    if not rows or any(cells and all(map(_NUMBER.fullmatch, cells)) for cells in columns):
        return True
    repeats = any(cells and 2 * len(set(cells)) <= len(cells) for cells in columns)
    if short:
        return (
            True if repeats or any(not is_short(cell) for cells in columns for cell in cells[:20]) else None
        )
    # A survey's header is sentences too, but does not end as its answers do.
    ends_alike = any(
        cell.strip()[-1:] in tuple("?.？。")
        and 2 * sum("".join(row[at : at + 1]).strip()[-1:] == cell.strip()[-1] for row in rows) > len(rows)
        for at, cell in enumerate(first)
    )
    return False if (ends_alike and not repeats) or max(map(len, first)) > 200 else None


def _table(path: Path, names: list[str], unit: str, rows: list[tuple[int, list[str]]]) -> Table:
    size = len(names)
    cells: list[str] = []
    numbers: list[int] = []
    for number, row in rows:
        if len(row) != size:
            if not any(row):
                continue
            if width(row) > size:
                raise InputError(
                    f"{path}, {unit} {number}: {width(row)} cells in a table of {size} columns. "
                    "Put quotes around a cell that holds the separator, or name the further column."
                )
            row = (row + [""] * size)[:size]
        cells += row
        numbers.append(number)
    columns = [pl.Series(name, cells[at::size], pl.String) for at, name in enumerate(names)]
    return Table(columns, numbers, unit)
