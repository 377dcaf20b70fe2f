"""What a corpus is made from: its files, their entries, and its identity."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from meta_harness.core.config.task import CorpusConfig, ReadingConfig
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.inputs.corpus import folder as folders
from meta_harness.inputs.corpus.repeats import Instructions, held_out
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.records import LazyText, digest, fetch

FORMAT = 1
"""Raised whenever the same files would give other documents, or other scores."""
MODEL_FILES = ("onnx/model.onnx", "tokenizer.json")


class Entry(NamedTuple):
    """One document, as the host keeps it."""

    text: str
    """What is searched, and what is compared with the held-out inputs."""
    label: str | None
    id: str
    metadata: dict[str, Any]
    """JSON. A filter matches a field's value, or any item of a list."""


def corpus_files(root: Path, config: CorpusConfig) -> list[Path]:
    """The user's files that decide what a search finds."""
    folder = root / config.embedding_model
    model = [folder / file for file in MODEL_FILES] if folder.is_dir() else []
    documents = folders.DocumentFolder(root, config).files.values() if config.folder else ()
    return [*(root / file for file in config.files), *documents, *model]


def corpus_identity(root: Path, config: CorpusConfig, datasets: Iterable[Dataset], cleaned: bool) -> str:
    """A digest of all that decides search results, other than the train split and the domain."""
    settings = config.model_dump(exclude={"files", "folder", "exclude", "source", "solved"})
    before = [FORMAT, settings, file_digests(corpus_files(root, config))]
    after = [folders.FORMAT, list(folders.DocumentFolder(root, config).files)] if config.folder else []
    if not cleaned:
        return digest(*before, None, *after)
    avoided = held_out(datasets)
    # Added only if there are any, so that corpora without them keep their identity and stored results.
    instructions = Instructions(avoided)
    return _digest_around(before, _sorted(avoided), [*after, *instructions.openings, *instructions.endings])


def _sorted(texts: Iterable[LazyText]) -> Iterator[str]:
    """The distinct ones in order. SQLite sorts on disk what does not fit in a few megabytes."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("create table texts (data blob)")
            database.executemany("insert into texts values (?)", ((fetch(each).encode(),) for each in texts))
            for (data,) in database.execute("select data from texts group by data order by data"):
                yield data.decode()
    except sqlite3.OperationalError as error:
        raise MetaHarnessError(f"Could not sort the inputs: {error}. Free some space in TMPDIR.") from None


def _digest_around(before: list[Any], texts: Iterable[str], after: list[Any]) -> str:
    """`digest(*before, list(texts), *after)`, with one of the texts in memory at a time."""
    dumps = partial(orjson.dumps, option=orjson.OPT_SORT_KEYS)
    hashed = hashlib.sha256(dumps([*before, []]).removesuffix(b"]]"))
    for at, text in enumerate(texts):
        hashed.update(b"," * bool(at) + dumps(text))
    hashed.update(dumps([[], *after]).removeprefix(b"[["))
    return hashed.hexdigest()[: len(digest())]


def file_digests(paths: Iterable[Path]) -> list[str]:
    digests = []
    for path in paths:
        try:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}. Check [corpus].") from None
    return digests


def read_entries(path: Path, config: CorpusConfig) -> Iterator[Entry]:
    """Each row that has a text. Raises InputError naming the file and the cause."""
    # Imported here: every command needs a corpus's identity, and few need Polars.
    import polars as pl

    from meta_harness.inputs.datasets.columns import input_names, named_column
    from meta_harness.inputs.datasets.read import read_table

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
