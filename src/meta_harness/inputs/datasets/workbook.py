"""Reads a sheet of an Excel file."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import fastexcel
import polars as pl

from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.inputs.datasets.columns import HEADER_ROWS, SAMPLE_ROWS, has_columns, read_header, width
from meta_harness.inputs.datasets.table import (
    MAX_CELLS,
    MAX_FILE_BYTES,
    Table,
    check_size,
    choose_table,
    too_large,
)

_EXTENT = re.compile(rb'<(?:\w+:)?dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,9})"')
# zipfile raises RuntimeError for a password or an unknown compression.
_DAMAGED = (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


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
            raise too_large(path, "unpacks to")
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
