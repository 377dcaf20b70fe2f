"""Parquet files and Excel workbooks."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import fastexcel
import polars as pl

from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.inputs.datasets.columns import HEADER_ROWS, has_columns, width
from meta_harness.inputs.datasets.grid import SAMPLE_ROWS, read_header
from meta_harness.inputs.datasets.table import (
    MAX_CELLS,
    MAX_FILE_BYTES,
    Table,
    as_text,
    check_size,
    choose_table,
)

_PARQUET_ROWS = 4000
_EXTENT = re.compile(rb'<(?:\w+:)?dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,9})"')
# zipfile raises RuntimeError for a password or an unknown compression.
_DAMAGED = (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


def read_parquet(path: Path, config: ReadingConfig) -> Iterator[Table]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Polars would unpack a whole row group, which is often the whole file.
        with path.open("rb") as binary, pq.ParquetFile(binary, buffer_size=2**20, pre_buffer=False) as file:
            schema = file.schema_arrow
            check_size(path, rows=file.metadata.num_rows, columns=len(schema))
            batches = file.iter_batches(_PARQUET_ROWS) if file.metadata.num_rows else [schema.empty_table()]
            first = 1
            for batch in batches:
                yield Table(list(map(_text_column, pl.DataFrame(batch))), range(first, first + len(batch)))
                first += len(batch)
    except (pl.exceptions.PolarsError, pa.ArrowException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} cannot be read as Parquet ({cause}). Export it again.") from None


def _text_column(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype.is_float() or column.dtype == pl.Duration:
        return pl.Series(column.name, [as_text(value) for value in column.to_list()], pl.String)
    try:
        return column.cast(pl.String).fill_null("")
    except pl.exceptions.PolarsError:
        # Bytes that are not text, such as images, become empty cells: an error only if the column is used.
        return pl.Series(column.name, [""] * len(column), pl.String)


def read_workbook(path: Path, config: ReadingConfig) -> Iterator[Table]:
    try:
        _check_unpacked_size(path)
        book = fastexcel.read_excel(path)
        if config.sheet is not None and config.sheet not in book.sheet_names:
            raise InputError(f"{path} has no sheet {config.sheet!r}. Choose among {book.sheet_names}.")
        names = book.sheet_names if config.sheet is None else [config.sheet]
        frames = {name: _sheet(path, book, name) for name in names}
    except _DAMAGED as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} cannot be read as a workbook ({cause}). Save it again as xlsx.") from None
    heads = {name: frame.head(SAMPLE_ROWS).rows() for name, frame in frames.items() if not frame.is_empty()}
    if not heads:
        yield Table([], [])
        return
    fitting = [
        name for name, rows in heads.items() if any(has_columns(row, config) for row in rows[:HEADER_ROWS])
    ]
    tables = [name for name, rows in heads.items() if sum(width(row) > 1 for row in rows) > 1]
    sheet = choose_table(path, "sheets", fitting or tables or list(heads), config)
    header, start = read_header(path, heads[sheet], config)
    header += [""] * (frames[sheet].width - len(header))
    columns = [column[start:].alias(name) for name, column in zip(header, frames[sheet], strict=True)]
    yield Table(columns, range(start + 1, frames[sheet].height + 1))


def _check_unpacked_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
            raise InputError(
                f"{path} unpacks to over {MAX_FILE_BYTES >> 30} GiB. Export only what the task needs."
            )
        # The reader sets memory aside for every cell up to the last, filled or not.
        for name in archive.namelist():
            with archive.open(name) as member:
                extent = _EXTENT.search(member.read(4096))
            if extent:
                letters, rows = extent[1].decode(), int(extent[2])
                columns = sum((ord(letter) - 64) * 26**place for place, letter in enumerate(letters[::-1]))
                if rows * columns > MAX_CELLS:
                    raise InputError(
                        f"{path} has a sheet of over {MAX_CELLS:,} cells, reaching to {letters}{rows}. "
                        "Delete the unused rows and columns, or export only what the task needs."
                    )


def _sheet(path: Path, book: fastexcel.ExcelReader, name: str) -> pl.DataFrame:
    sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
    check_size(path, rows=sheet.height, columns=sheet.width)
    return sheet.to_polars().fill_null("")
