"""Reads Parquet, with the label names that Hugging Face keeps in it."""

from collections.abc import Iterator
from pathlib import Path

import orjson
import polars as pl

from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.inputs.datasets.files import from_parquet
from meta_harness.inputs.datasets.table import Table, as_text, check_size, first_part_rows

_PARQUET_ROWS = 4000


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
