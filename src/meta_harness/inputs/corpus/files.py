"""The files of a `[corpus]` table, as documents."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from meta_harness.core.config.task import CorpusConfig, ReadingConfig
from meta_harness.inputs.corpus.identity import Entry
from meta_harness.inputs.datasets.columns import input_names, named_column
from meta_harness.inputs.datasets.read import read_table
from meta_harness.records import digest


def read_entries(path: Path, config: CorpusConfig) -> Iterator[Entry]:
    """Each row that has a text. Raises InputError naming the file and the cause."""
    reading = ReadingConfig(input=config.text, encoding=config.encoding, sheet=config.sheet)
    texts = input_names(reading)
    names = [*texts, *filter(None, [config.label]), *config.metadata]
    # The readers know the header row by its label column, which a corpus need not have.
    table = read_table(path, reading.model_copy(update={"label": names[-1]}))
    if not table.columns:
        return
    frame = pl.DataFrame({name: named_column(path, table.columns, name) for name in names})
    for cells in frame.iter_rows(named=True):
        row = {name: cell.strip() for name, cell in cells.items()}
        if text := "\n".join(filter(None, (row[name] for name in texts))):
            label = row[config.label] if config.label else ""
            metadata = {name: row[name] for name in config.metadata}
            # From the content: gaps between row numbers would tell how many documents were dropped.
            yield Entry(text, label or None, digest(text, label, metadata), metadata)
