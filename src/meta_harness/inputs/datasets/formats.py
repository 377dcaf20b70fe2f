"""Which reader turns a file into tables of text."""

from collections.abc import Callable, Iterator
from pathlib import Path, PurePath

from meta_harness.core.config.task import ReadingConfig
from meta_harness.inputs.datasets.delimited import read_delimited
from meta_harness.inputs.datasets.json_rows import read_json
from meta_harness.inputs.datasets.parquet import read_parquet
from meta_harness.inputs.datasets.table import Table
from meta_harness.inputs.datasets.text_files import unpacked_suffix
from meta_harness.inputs.datasets.workbook import read_workbook

READERS: dict[str, Callable[[Path, ReadingConfig], Iterator[Table]]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), read_delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm"), read_workbook),
}


def format_of(path: PurePath) -> str:
    """The suffix, or the one before `.gz` if that is of a text format."""
    inner = unpacked_suffix(path)
    return inner if READERS.get(inner) in (read_delimited, read_json) else path.suffix.lower()
