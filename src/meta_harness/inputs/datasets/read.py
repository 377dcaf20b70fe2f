"""One file of any format, as checked inputs and labels."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

import orjson
import polars as pl

from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.harness.labels import normalize
from meta_harness.inputs.datasets.columns import choose_columns, has_columns, input_names, is_label_name
from meta_harness.inputs.datasets.files import with_references
from meta_harness.inputs.datasets.folders import read_folder
from meta_harness.inputs.datasets.formats import READERS, format_of
from meta_harness.inputs.datasets.json_rows import read_json
from meta_harness.inputs.datasets.nested import chat_settings, with_nested, with_replies
from meta_harness.inputs.datasets.table import (
    MAX_CELL_CHARS,
    MAX_FILE_BYTES,
    SeveralTablesError,
    Table,
    as_list,
    as_text,
    too_large,
    whole,
    widened,
)
from meta_harness.inputs.datasets.text_files import check_packed


@dataclass(frozen=True)
class Rows:
    """The rows of one file, in its order."""

    frame: pl.DataFrame
    """`number`, `input`, `blank` (it is empty), `cell` (the label cell), and the input columns `part0`…

    For an app also `is_json`, which says whether the input is.
    """
    targets: dict[str, tuple[str, ...]]
    """The labels in each distinct label cell."""
    config: ReadingConfig
    """The settings with the columns named, so that a dataset's other files are read the same way."""
    unit: str
    notes: tuple[str, ...]


Shrink = Callable[[Rows], Rows]
"""Gets each part of a file as it is read, and may take the long texts out of it."""


def no_rows(config: ReadingConfig) -> Rows:
    return Rows(pl.DataFrame(schema={"number": int, "input": str, "cell": str}), {}, config, "row", ())


def read_rows(
    path: Path,
    config: ReadingConfig,
    *,
    categorical: bool = True,
    skip_incomplete: bool = False,
    shrink: Shrink = lambda rows: rows,
) -> Rows:
    """Raises InputError naming the file, the row and the cause. A file with no rows is no error."""
    config = with_chat_columns(path, config)
    parts = _read_parts(path, config)
    table = first_part(parts, config)
    if not table.columns:
        return shrink(no_rows(config))
    inputs, label = choose_columns(path, table.columns, config)
    names = tuple(column.name.strip() for column in inputs)
    given, config = (
        config,
        config.model_copy(
            update={"input": config.input or names, "label": config.label or label.name.strip()}
        ),
    )

    def labelled(part: Table) -> Rows:
        frame = input_frame(path, part, *choose_columns(path, part.columns, given), config)
        found = {}
        for number, cell in (
            frame.select("number", "cell").unique("cell", keep="first", maintain_order=True).rows()
        ):
            try:
                found[cell] = _targets(cell, config, categorical)
            except ValueError as error:
                raise InputError(f"{path}, {part.unit} {number}: {error}") from None
        return Rows(frame, found, config, part.unit, ())

    return gathered(path, map(labelled, chain([table], parts)), shrink, skip_incomplete)


def first_part(parts: Iterator[Table], config: ReadingConfig) -> Table:
    """Or all parts as one, if the columns must be guessed, which needs all their values."""
    table = next(parts)
    return table if has_columns([column.name for column in table.columns], config) else whole([table, *parts])


def gathered(path: Path, parts: Iterable[Rows], shrink: Shrink, skip_incomplete: bool) -> Rows:
    """The parts as one. A row with no input or no label is an error, or with `skip_incomplete` a note."""
    frames = []
    targets: dict[str, tuple[str, ...]] = {}
    for part in parts:
        unlabelled = pl.col("cell").is_in([cell for cell, labels in part.targets.items() if not labels])
        rows = shrink(replace(part, frame=part.frame.with_columns(unlabelled=unlabelled)))
        frames.append(rows.frame)
        targets |= rows.targets
    frame, notes = pl.concat(frames), []
    for name, empty in (("input", pl.col("blank")), ("label", pl.col("unlabelled"))):
        if (numbers := frame.filter(empty)["number"]).is_empty():
            continue
        problem = f"{path}, {rows.unit} {numbers[0]}: the {name} is empty"
        problem += f", as in {len(numbers) - 1:,} more" if len(numbers) > 1 else ""
        if not skip_incomplete:
            raise InputError(f"{problem}. Fill it in or remove the row (`init --skip-incomplete` does).")
        notes.append(f"{problem}; left out.")
        frame = frame.filter(~empty)
    targets = {cell: targets[cell] for cell in frame["cell"].unique()}
    return replace(rows, frame=frame.drop("unlabelled"), targets=targets, notes=tuple(notes))


def read_table(path: Path, config: ReadingConfig) -> Table:
    return whole(_read_parts(path, config))


def read_even_parts(path: Path, config: ReadingConfig) -> Iterator[Table]:
    """The parts of `read_table`, each with all its columns."""
    parts = _read_parts(path, config)
    # Only in JSON, and in shards, can a later row bring a new column.
    if not (path.is_dir() or READERS.get(format_of(path)) is read_json):
        return parts
    first = next(parts)
    if not (last := deque(parts, maxlen=1)):
        return iter([first])
    return (widened(part, last[0]) for part in _read_parts(path, config))


def tables_in(path: Path, config: ReadingConfig) -> Sequence[str]:
    """The names of a file's sheets or lists of rows, if it has several and `sheet` does not choose."""
    try:
        next(_read_parts(path, config))
    except SeveralTablesError as error:
        return error.names
    return ()


def with_chat_columns(path: Path, config: ReadingConfig) -> ReadingConfig:
    """The settings with the input and the label named, if none is and the rows are chats."""
    if not config.label:
        # Reading the rows reports what is wrong with the file.
        with suppress(InputError):
            return chat_settings(next(_read_parts(path, config)), config)
    return config


def lacks_labels(path: Path, config: ReadingConfig, split: str, other: str) -> bool:
    """Whether a split's labels are withheld: absent, empty or all -1, in a column that the `other` has."""
    config = with_chat_columns(path, config.for_split(other))
    names = {normalize(column.name) for column in next(_read_parts(path, config)).columns}
    labels = names & {normalize(config.label)} if config.label else set(filter(is_label_name, names))
    columns = (column for part in _read_parts(path, config.for_split(split)) for column in part.columns)
    return bool(labels) and all(
        column.is_in(["", "-1", "[]"]).all() for column in columns if normalize(column.name) in labels
    )


def _read_parts(path: Path, config: ReadingConfig) -> Iterator[Table]:
    try:
        yield from read_folder(path, config, _read_file) if path.is_dir() else _read_file(path, config)
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror or error}.") from None


def _read_file(path: Path, config: ReadingConfig) -> Iterator[Table]:
    if not path.is_file():
        if {"http:", "https:", "hf:"} & set(path.parts):
            raise InputError("The settings name files and folders. To fetch a URL, use `init --data URL`.")
        raise InputError(f"{path} is not a file or a folder. Check the path.")
    if format_of(path) not in READERS:
        raise InputError(
            f"{path}: unknown format. Save it as one of {', '.join(READERS)}. Text formats may end in .gz."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise too_large(path)
    check_packed(path)
    parts = with_nested(path, READERS[format_of(path)](path, config), config)
    return with_references(path, with_replies(path, parts, config), config)


def input_frame(
    path: Path, table: Table, inputs: list[pl.Series], label: pl.Series, config: ReadingConfig
) -> pl.DataFrame:
    """The chosen columns, trimmed, without empty rows and repeats of the header."""
    names = input_names(config)
    chosen = {**{f"part{at}": column for at, column in enumerate(inputs)}, "cell": label}
    parts = [pl.col(f"part{at}") for at in range(len(inputs))]
    text = parts[0]
    if len(parts) > 1:
        lines = [pl.when(p != "").then(pl.lit(f"{name}: ") + p) for name, p in zip(names, parts, strict=True)]
        text = pl.concat_str(lines, separator="\n", ignore_nulls=True).fill_null("")
    is_header = pl.all_horizontal(
        pl.col(key).str.strip_chars_start("\ufeff") == column.name.strip() for key, column in chosen.items()
    )
    frame = (
        pl.DataFrame(chosen)
        .select(
            pl.all()
            .str.replace_all("\r\n?", "\n")
            .str.replace_all("\xa0", " ", literal=True)
            .str.strip_chars()
        )
        .with_columns(number=pl.Series(table.numbers, dtype=pl.Int64), input=text)
        .with_columns(blank=pl.col("input") == "")
    )
    if config.is_for_app:
        cells = [table.values.get(column.name) or frame[f"part{at}"] for at, column in enumerate(inputs)]
        frame = frame.with_columns(**_as_json(names, cells))
    frame = frame.filter(~pl.col("blank") | (pl.col("cell") != ""), ~is_header)
    long = frame.filter(pl.any_horizontal(pl.col("input", "cell").str.len_chars() > MAX_CELL_CHARS))
    if long.height:
        where = f"{path}, {table.unit} {long['number'][0]}"
        raise InputError(f"{where}: over {MAX_CELL_CHARS:,} characters. Shorten it.")
    return frame


def _as_json(names: tuple[str, ...], columns: Sequence[Iterable[Any]]) -> dict[str, pl.Series | pl.Expr]:
    """`is_json`; and the `input` of several columns. One column's objects and lists are JSON already."""
    if len(names) == 1:
        return {
            "is_json": pl.Series([isinstance(value, dict | list) for value in columns[0]], dtype=pl.Boolean)
        }
    rows = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
    texts = [orjson.dumps(row, default=_plain).decode() for row in rows]
    return {"input": pl.Series(texts, dtype=pl.String), "is_json": pl.lit(True)}


def _plain(value: object) -> object:
    """What only Parquet has."""
    if isinstance(value, Decimal):
        return int(value) if value == int(value) and abs(value) < 2**63 else float(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def is_structured(path: Path, rows: Rows, so_far: bool | None = None) -> bool | None:
    """Whether the inputs are JSON, given what the dataset's earlier files hold. None before any row."""
    for number, is_json in rows.frame.select("number", "is_json").rows() if "is_json" in rows.frame else ():
        if so_far not in (None, is_json):
            kinds = ("an object or a list", "text")[:: 1 if is_json else -1]
            raise InputError(
                f"{path}, {rows.unit} {number}: the input is {kinds[0]}, but earlier ones are {kinds[1]}. "
                "Write them all alike."
            )
        so_far = is_json
    return so_far


def _targets(cell: str, config: ReadingConfig, categorical: bool) -> tuple[str, ...]:
    prefix = config.label_prefix.strip()
    if cell and normalize(cell[: len(prefix)]) != normalize(prefix):
        raise ValueError(
            f"the label {cell[:60]!r} does not start with {prefix!r}. Mend it or `label_prefix`."
        )
    cell = cell[len(prefix) :].strip()
    if not categorical:
        return (cell,) if cell else ()
    items = as_list(cell)
    if items is None:
        items = cell.split(config.label_separator) if config.label_separator else [cell]
    if any(isinstance(item, list | dict | tuple) for item in items):
        raise ValueError("a label is an object or a nested list. Give a text, or a list of texts.")
    labels = (" ".join(as_text(item).split()) for item in items)
    return tuple(dict.fromkeys(label for label in labels if normalize(label)))
