"""Reads CSV and TSV, whatever the separator.

They go through `csv`: Polars takes a quote inside an unquoted cell, as in `5" screen`, for the start of a
quoted one, and cannot say in which row a file is broken.
"""

import csv
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path

from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.inputs.datasets.columns import HEADER_ROWS, find_header, has_columns, read_grid, width
from meta_harness.inputs.datasets.table import MAX_CELL_CHARS, Table
from meta_harness.inputs.datasets.text_files import read_lines

_SEPARATORS = "\t,;|"
_Lines = Callable[[], Iterator[str]]
"""Reads the file from its start."""


def read_delimited(path: Path, config: ReadingConfig) -> Iterator[Table]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARS))
    lines = partial(read_lines, path, config.encoding)
    separator = max(_SEPARATORS, key=lambda separator: _fit(lines, separator, config))
    quoted = separator != "\t" or not _is_bare(lines)
    numbers = count(1)
    try:
        yield from read_grid(
            path, zip(numbers, _rows(lines(), separator, quoted=quoted), strict=False), config
        )
    except csv.Error as error:
        cause = f"a cell has over {MAX_CELL_CHARS:,} characters" if "field limit" in str(error) else error
        raise InputError(
            f"{path}, row {next(numbers) - 1}: a cell cannot be read ({cause}). "
            "Close the quote, and write each quote inside a quoted cell twice."
        ) from None


def _rows(
    lines: Iterable[str], separator: str, *, quoted: bool = True, strict: bool = True
) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )


def _fit(lines: _Lines, separator: str, config: ReadingConfig) -> tuple[bool, bool, int, int]:
    """How well a separator explains the start of the file; greater is better."""
    try:
        rows = list(islice(_rows(lines(), separator, strict=False), HEADER_ROWS))
    except csv.Error:
        short = (line[:MAX_CELL_CHARS] for line in lines())
        rows = list(islice(_rows(short, separator, quoted=False), HEADER_ROWS))
    header = rows[find_header(rows, config)] if rows else []
    # A comma with a space after it is more likely part of a sentence.
    spaced = sum(f"{separator} " in line for line in islice(lines(), HEADER_ROWS))
    return has_columns(header, config), width(header) > 1, Counter(map(len, rows))[len(header)], -spaced


def _is_bare(lines: _Lines) -> bool:
    """Whether the file has no quoting at all, as many programs write tab-separated text."""
    try:
        deque(_rows(lines(), "\t"), maxlen=0)
    except csv.Error:
        return len({line.count("\t") for line in lines() if line.strip()}) == 1
    return False
