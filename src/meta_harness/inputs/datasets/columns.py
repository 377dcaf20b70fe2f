"""Which row is the header, and which columns hold the input and the label."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

import polars as pl

from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.harness.labels import normalize
from meta_harness.harness.wire import FILE_REFERENCE
from meta_harness.inputs.datasets.table import Table, check_size, in_parts

HEADER_ROWS = 200
"""The header is looked for among this many rows."""

_INPUTS = {"input", "text", "question", "query", "message", "sentence", "utterance", "prompt", "problem"}
_INPUTS |= {"body", "content", "description", "review", "comment", "subject", "title", "文本", "问题", "内容"}
_LABELS = {"label", "labels", "category", "class", "intent", "answer", "target", "output", "tag", "tags"}
_LABELS |= {"topic", "sentiment", "标签", "类别", "答案"}

SAMPLE_ROWS = 5000
"""A first row with no known name is compared with so many others."""
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?")

Grid = Sequence[Sequence[str]]


def input_names(config: ReadingConfig) -> tuple[str, ...]:
    return (config.input,) if isinstance(config.input, str) else config.input or ()


def has_columns(names: Sequence[str], config: ReadingConfig) -> bool:
    """Whether these are the configured column names or, where none is configured, customary ones."""
    keys = {normalize(name) for name in names}
    keys |= {
        normalize(name) for name in (*input_names(config), config.label or "") if outer_name(name, names)
    }
    inputs = {normalize(name) for name in input_names(config)}
    has_label = normalize(config.label) in keys if config.label else bool(keys & _LABELS)
    return has_label and (inputs <= keys if inputs else bool(keys & _INPUTS))


def outer_name(name: str, columns: Collection[str]) -> str | None:
    """The column that a name such as `meta.label` is a path into. None if the name is a column's own."""
    if "." not in name or name in columns:
        return None
    return max((column for column in columns if name.startswith(f"{column}.")), key=len, default=None)


def is_customary(name: str) -> bool:
    return normalize(name) in _INPUTS | _LABELS


def is_label_name(name: str) -> bool:
    return normalize(name) in _LABELS


def positional_names(count: int) -> list[str]:
    """For a table with no header."""
    return [f"column_{at + 1}" for at in range(count)]


def is_positional(name: str) -> bool:
    return bool(re.fullmatch(r"column \d+", normalize(name)))


def width(row: Sequence[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return next((n for n in range(len(row), 0, -1) if row[n - 1].strip()), 0)


def find_header(rows: Sequence[Sequence[str]], config: ReadingConfig) -> int:
    """The index of the first row that has the columns or, failing that, is as wide as the table."""
    rows = rows[:HEADER_ROWS]
    for index, row in enumerate(rows):
        if has_columns(row, config):
            return index
    widths = Counter(width(row) for row in rows if width(row))
    usual = max(widths, key=lambda n: (widths[n], n), default=0)
    return next((index for index, row in enumerate(rows) if width(row) >= usual), 0)


def choose_columns(
    path: Path, columns: Sequence[pl.Series], config: ReadingConfig
) -> tuple[list[pl.Series], pl.Series]:
    """The input columns and the label column. Raises InputError unless there is one sensible reading."""
    if all(is_positional(column.name) for column in columns) and (pair := _unnamed_pair(columns, config)):
        return [pair[0]], pair[1]
    inputs = [named_column(path, columns, name) for name in input_names(config)]
    labels = [named_column(path, columns, config.label)] if config.label else []
    taken = [column.name for column in inputs + labels]
    if len(set(taken)) < len(taken):
        raise InputError(f"{path}: name each column once, either as an input or as the label.")
    if inputs and labels:
        return inputs, labels[0]
    free = [column for column in columns if column.name.strip() and column.name not in taken]
    labels = labels or [column for column in free if is_label_name(column.name)]
    inputs = inputs or [
        column
        for column in free
        if normalize(column.name) in _INPUTS or column.head(100).str.contains(FILE_REFERENCE.pattern).any()
    ]
    taken = [column.name for column in inputs + labels]
    rest = [column for column in free if column.name not in taken]
    if not taken and len(rest) == 2:
        few, many = sorted(rest, key=pl.Series.n_unique)
        # A first row whose label comes again further down is data, not a header.
        if 2 * few.n_unique() <= many.n_unique() and not (few == few.name).any() and is_short(many.name):
            return [many], few
    if len(rest) == 1:
        # The column that is left over must look like inputs or labels, or a column of ids would be taken.
        inputs = inputs or [column for column in rest if column.str.contains(r"\pL \pL|\p{Han}").any()]
        labels = labels or [column for column in rest if column.n_unique() < len(column)]
    if taken and len(labels) == 1 and (len(inputs) == 1 or input_names(config)):
        return inputs, labels[0]
    raise InputError(
        f"{path}: cannot tell the input and the label among {_listed(columns)}. Name them with `input` and "
        "`label` (--input, --label)."
        + ("" if is_positional(columns[0].name) else " If that row is data, give --no-header.")
    )


def _unnamed_pair(columns: Sequence[pl.Series], config: ReadingConfig) -> tuple[pl.Series, pl.Series] | None:
    """The input and the label of a table with no header, unless the settings give their places.

    Other names in the settings are those of the dataset's files that do have a header.
    """
    if len(input_names(config)) > 1 or any(map(is_positional, (*input_names(config), config.label or ""))):
        return None
    if len(columns) > 2:
        ids = r"^[\w-]*\d[\w-]*$"
        columns = [each for each in columns if not (each.is_unique().all() and each.str.contains(ids).all())]
    if len(columns) > 2:
        columns = [each for each in columns if each.n_unique() > 1]
    if len(columns) != 2:
        return None
    is_text = [2 * column.str.contains(r"\S \S|\p{Han}{8}").sum() > len(column) for column in columns]
    counts = [column.n_unique() for column in columns]
    if 2 * counts[0] <= counts[1] and is_text[1] >= is_text[0]:
        return columns[1], columns[0]
    # A pair is written input first. But a word before a sentence may be a label, an id or a term to define.
    return (columns[0], columns[1]) if is_text[0] >= is_text[1] or 2 * counts[1] <= counts[0] else None


def choose_inputs(
    path: Path, columns: Sequence[pl.Series], config: ReadingConfig
) -> tuple[list[pl.Series], pl.Series | None]:
    """The same where a label is optional: beside named inputs, only a customary name is taken for one."""
    unnamed = all(is_positional(column.name) for column in columns)
    if unnamed and not any(map(is_positional, input_names(config))):
        return choose_columns(path, columns, config)
    inputs = [named_column(path, columns, name) for name in input_names(config)]
    customary = {column.name for column in columns if is_label_name(column.name)}
    if inputs and not config.label and customary <= {column.name for column in inputs}:
        return inputs, None
    return choose_columns(path, columns, config)


def is_short(name: str) -> bool:
    return len(name) <= 24 and len(name.split()) <= 2


def named_column(path: Path, columns: Sequence[pl.Series], name: str) -> pl.Series:
    found = [column for column in columns if column.name == name] or [
        column for column in columns if normalize(column.name) == normalize(name)
    ]
    if len(found) > 1:
        raise InputError(f"{path} has {len(found)} columns named {name!r}. Rename all but one.")
    if not found:
        raise InputError(f"{path} has no column {name!r}. Choose among {_listed(columns)}.")
    return found[0]


def _listed(columns: Sequence[pl.Series]) -> str:
    names = ", ".join(
        repr(column.name[:60])
        + (f" ({column[0][:30]!r}…)" if is_positional(column.name) and len(column) else "")
        for column in columns[:40]
    )
    return f"its columns {names}" + (f" and {len(columns) - 40} more" if len(columns) > 40 else "")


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
    """Decides by how much each cell resembles those under it. None if that is not conclusive."""
    names = {normalize(name) for name in (*input_names(config), config.label or "") if name}
    keys = [normalize(cell) for cell in first]
    # pandas names unnamed columns 0, 1, 2 and so on.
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
