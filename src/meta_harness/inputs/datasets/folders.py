"""A folder as a dataset: a file or shards for each split, or a subfolder for each label."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath

import polars as pl

from meta_harness.core import media
from meta_harness.core.config.task import ReadingConfig
from meta_harness.errors import InputError
from meta_harness.inputs.datasets.files import with_references
from meta_harness.inputs.datasets.formats import READERS, format_of
from meta_harness.inputs.datasets.table import (
    MAX_CELL_CHARS,
    MAX_FILE_BYTES,
    SPLIT_NAMES,
    Table,
    check_size,
    choose_table,
    in_parts,
)
from meta_harness.inputs.datasets.text_files import read_text

_TEXTS = (".txt", ".md", ".eml", ".html", ".htm", ".rst", "")
_ABOUT = re.compile(
    r"(?:readme|licen[sc]e|changelog|citation|notice)(?:\.\w+)?|(?:dataset_(?:infos?|dict)|state|config)\.json"
    r"|_success|thumbs\.db|[.~].*|__\w+",
    re.IGNORECASE,
)
_SPLIT_WORDS = {word for words in SPLIT_NAMES.values() for word in words}
OTHER = "other"
"""Names the files that are of no split."""


def split_word(name: str) -> str | None:
    """As in `train`, `en_dev.csv` or `test-00000-of-00002.parquet`."""
    return next((word for word in re.split(r"[^a-z]+", name.lower()) if word in _SPLIT_WORDS), None)


def is_data(file: PurePath) -> bool:
    """Whether a path within a folder may hold rows or one input."""
    is_known = format_of(file) in READERS or file.suffix.lower() in (*_TEXTS, *media.SUFFIXES)
    return is_known and not any(map(_ABOUT.fullmatch, file.parts))


def by_split(files: Iterable[PurePath]) -> dict[str, list[PurePath]]:
    """The files that hold rows, under the names of their splits. Paths are relative to the folder."""
    files = sorted(filter(is_data, files))
    groups: dict[str, list[PurePath]] = defaultdict(list)
    if items := _labelled_items(files):
        for file in items:
            groups[file.parts[0].lower() if _is_in_split(file) else OTHER].append(file)
        return dict(groups)
    for file in (file for file in files if format_of(file) in READERS):
        groups[next(filter(None, map(split_word, file.parts)), OTHER)].append(file)
    return dict(groups)


def _is_in_split(file: PurePath) -> bool:
    return len(file.parts) > 2 and file.parts[0].lower() in _SPLIT_WORDS


def _labelled_items(files: Sequence[PurePath]) -> list[PurePath]:
    """Those in subfolders that name labels, unless the folder has a table."""
    if any(format_of(file) in READERS and file.suffix.lower() != ".txt" for file in files):
        return []
    if in_splits := list(filter(_is_in_split, files)):
        return in_splits
    items = [file for file in files if len(file.parts) > 1]
    return [] if all(file.parts[0].lower() in _SPLIT_WORDS for file in items) else items


def read_folder(
    folder: Path, config: ReadingConfig, read_file: Callable[[Path, ReadingConfig], Iterator[Table]]
) -> Iterator[Table]:
    """The split's files as one table, whose rows are counted through them in the order of their names."""
    groups = by_split(_walk(folder))
    if not groups:
        raise InputError(
            f"{folder} holds no data. Give a folder of files such as train.csv, or with a subfolder of "
            "texts or images for each label."
        )
    if config.sheet in groups:
        name, config = config.sheet or "", config.model_copy(update={"sheet": None})
    else:
        name = choose_table(folder, "splits", list(groups), config)
    files = groups[name]
    if _labelled_items(files):
        is_text = [file.suffix.lower() in _TEXTS for file in files]
        if len(set(is_text)) > 1:
            raise InputError(
                f"{folder} holds both texts ({files[is_text.index(True)]}) and images or PDFs "
                f"({files[is_text.index(False)]}). Keep one kind, or list the inputs in a CSV file."
            )
        parts = in_parts(folder, iter(enumerate(files, 1)), partial(_items, folder, config, is_text[0]))
        return parts if is_text[0] else with_references(folder / "file", parts, config)
    if sum((folder / file).stat().st_size for file in files) > MAX_FILE_BYTES:
        raise InputError(f"{folder} has over {MAX_FILE_BYTES >> 30} GiB in one split. Give fewer shards.")
    namesakes = Counter(file.name for file in files if split_word(file.name))
    if len(set(map(format_of, files))) > 1 or max(namesakes.values(), default=0) > 1:
        raise InputError(
            f"{folder} has files that are not shards of one table, such as {files[0]} and {files[-1]}. "
            "Give one file, or a folder of one dataset in one format."
        )
    return _joined(folder, (read_file(folder / file, config) for file in files))


def _walk(folder: Path) -> Iterator[PurePath]:
    def fail(error: OSError) -> None:
        raise error

    for place, folders, names in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not _ABOUT.fullmatch(name)]
        yield from (PurePath(place, name).relative_to(folder) for name in names)


def _items(folder: Path, config: ReadingConfig, is_text: bool, files: list[tuple[int, PurePath]]) -> Table:
    def text(path: Path) -> str:
        if not path.is_file() or path.stat().st_size > 4 * MAX_CELL_CHARS:
            raise InputError(f"{path} is not a file of at most {MAX_CELL_CHARS:,} characters. Remove it.")
        return read_text(path, config.encoding)

    inputs = [text(folder / file) if is_text else file.as_posix() for _, file in files]
    labels = [file.parts[_is_in_split(file)] for _, file in files]
    columns = [
        pl.Series("text" if is_text else "file", inputs, pl.String),
        pl.Series("label", labels, pl.String),
    ]
    return Table(columns, [number for number, _ in files], "file")


def _joined(folder: Path, shards: Iterable[Iterator[Table]]) -> Iterator[Table]:
    """Columns are matched by name, and by order among those of one name."""
    known: dict[tuple[str, int], None] = {}
    last = 0
    for parts in shards:
        start = last
        for part in (part for part in parts if part.columns):
            seen: Counter[str] = Counter()
            columns = {}
            for column in part.columns:
                columns[column.name, seen[column.name]] = column
                seen[column.name] += 1
            known |= dict.fromkeys(columns)
            blank = pl.Series([""] * len(part.numbers), dtype=pl.String)
            numbers = [start + number for number in part.numbers]
            last = max(numbers, default=last)
            check_size(folder, rows=last, columns=len(known))
            aligned = [columns.get(key, blank).alias(key[0]) for key in known]
            values = {name: part.values.get(name, [None] * len(numbers)) for name, _ in known if part.values}
            yield replace(part, columns=aligned, numbers=numbers, values=values)
    if not known:
        yield Table([], [])
