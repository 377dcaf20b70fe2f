"""Reads each row of a file with all its columns, since a scorer sees them. A label is optional."""

from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path

import orjson
import polars as pl

from meta_harness.core.config.task import CustomConfig, ReadingConfig
from meta_harness.errors import InputError
from meta_harness.harness.labels import fold, normalize
from meta_harness.inputs.datasets.columns import choose_inputs, input_names, is_positional
from meta_harness.inputs.datasets.read import (
    Rows,
    Shrink,
    first_part,
    gathered,
    input_frame,
    no_rows,
    read_even_parts,
    with_chat_columns,
)
from meta_harness.inputs.datasets.table import Table
from meta_harness.records import digest

_BOOKKEEPING = ("id", "index", "split")


def read_whole_rows(
    path: Path, config: ReadingConfig, *, skip_incomplete: bool = False, shrink: Shrink = lambda rows: rows
) -> Rows:
    """Each `cell` is JSON of the label and all columns, so that a sample's identity covers them."""
    if config.label_separator or config.label_prefix:
        raise InputError(
            "The custom domain keeps labels whole. Leave out `label_separator` and `label_prefix`."
        )
    config = with_chat_columns(path, config)
    # The readers find the header by the input and label columns. Without a label, they get the input twice.
    finding = config.model_copy(update={"label": config.label or next(iter(input_names(config)), None)})
    parts = read_even_parts(path, finding)
    table = first_part(parts, finding)
    if not table.columns:
        return shrink(no_rows(config))
    inputs, label = choose_inputs(path, table.columns, config)
    if label is not None and is_positional(label.name) and not any(map(is_positional, input_names(config))):
        # A file with no header takes the names that the dataset's other files have.
        known = dict(zip((inputs[0].name, label.name), (*input_names(config), config.label), strict=False))
        known = known if config.input and config.label else {}
        table = replace(
            table, columns=[each.alias(known.get(each.name) or each.name) for each in table.columns]
        )
        inputs, label = choose_inputs(path, table.columns, config)
    names = [column.name.strip() for column in table.columns if column.name.strip()]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path} has several columns named {repeated[0]!r}. Rename all but one.")
    label_name = None if label is None else label.name.strip()
    config = config.model_copy(
        update={
            "input": config.input or tuple(column.name.strip() for column in inputs),
            "label": config.label or label_name,
        }
    )

    def whole_rows(part: Table) -> Rows:
        columns = {column.name: column for column in part.columns}
        named = [column for name, column in columns.items() if name.strip()]
        records = (dict(zip(names, row, strict=True)) for row in zip(*named, strict=True))
        cells = pl.Series("cell", [_cell(record, label_name) for record in records], pl.String)
        frame = input_frame(path, part, [columns[each.name] for each in inputs], cells, config)
        frame = frame.filter(pl.col("cell") != _cell({name: name for name in names}, label_name))
        return Rows(frame, {cell: (cell,) for cell in frame["cell"]}, config, part.unit, ())

    return gathered(path, map(whole_rows, chain([table], parts)), shrink, skip_incomplete)


def with_scenarios(rows: Rows, settings: CustomConfig) -> Rows:
    """Marks rows that share an input, such as "Hi", as different samples if their user or environment is."""
    inputs = {*map(normalize, input_names(rows.config)), *_BOOKKEEPING}
    played = (settings.user.instructions, settings.user.turns) if settings.user else ()

    def scenario(cell: str) -> str:
        columns = orjson.loads(cell)["columns"]
        read = (name for name in columns if settings.environment and normalize(name) not in inputs)
        return digest({name: fold(columns.get(name, "")) for name in (*read, *played) if name})

    scenarios = pl.Series("scenario", map(scenario, rows.frame["cell"]), pl.String)
    return replace(rows, frame=rows.frame.with_columns(scenarios))


def all_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Rows from `read_whole_rows` under their own column names again."""
    return pl.DataFrame([orjson.loads(cell)["columns"] for cell in frame["cell"]])


def _cell(record: dict[str, str], label: str | None) -> str:
    """Empty only for a blank row."""
    if not any(map(str.strip, record.values())):
        return ""
    parts = {"label": record[label].strip() if label else "", "columns": record}
    return orjson.dumps(parts, option=orjson.OPT_SORT_KEYS).decode()
