"""Which row is the header, and which columns hold the input and the label."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.harness.labels import normalize

HEADER_ROWS = 200
"""The header is looked for among this many rows."""

_INPUTS = {"input", "text", "question", "query", "message", "sentence", "utterance", "prompt", "problem"}
_INPUTS |= {"body", "content", "description", "review", "comment", "subject", "title", "文本", "问题", "内容"}
_LABELS = {"label", "labels", "category", "class", "intent", "answer", "target", "output", "tag", "tags"}
_LABELS |= {"topic", "sentiment", "标签", "类别", "答案"}


def input_names(config: ReadingConfig) -> tuple[str, ...]:
    return (config.input,) if isinstance(config.input, str) else config.input or ()


def has_columns(names: Sequence[str], config: ReadingConfig) -> bool:
    """Whether these are the configured column names or, where none is configured, customary ones."""
    keys = {normalize(name) for name in names}
    inputs = {normalize(name) for name in input_names(config)}
    has_label = normalize(config.label) in keys if config.label else bool(keys & _LABELS)
    return has_label and (inputs <= keys if inputs else bool(keys & _INPUTS))


def is_customary(name: str) -> bool:
    return normalize(name) in _INPUTS | _LABELS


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
    labels = labels or [column for column in free if normalize(column.name) in _LABELS]
    inputs = inputs or [column for column in free if normalize(column.name) in _INPUTS]
    taken = [column.name for column in inputs + labels]
    rest = [column for column in free if column.name not in taken]
    if not taken and len(rest) == 2:
        few, many = sorted(rest, key=pl.Series.n_unique)
        # A first row whose label comes again further down is data, not a header.
        if 2 * few.n_unique() <= many.n_unique() and not (few == few.name).any() and is_short(many.name):
            return [many], few
    if len(rest) == 1:
        # The column that is left over must look the part, or a column of ids would be taken.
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
    customary = {column.name for column in columns if normalize(column.name) in _LABELS}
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
