"""A dataset's files as samples. Test rows that a search has seen are left out."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from meta_harness.core.config.task import DatasetConfig, ReadingConfig
from meta_harness.core.media import Files
from meta_harness.errors import InputError
from meta_harness.harness.labels import normalize
from meta_harness.inputs.datasets.spool import Spool
from meta_harness.records import OPEN_SPLITS, LazyText, Sample, digest, fetch
from meta_harness.store.files import read_index
from meta_harness.store.layout import Layout

if TYPE_CHECKING:
    import polars as pl

    from meta_harness.inputs.datasets.read import Rows, Shrink


@dataclass(frozen=True)
class Dataset:
    """Nothing in `labels`, `multi_label` or the train and search splits depends on a sealed split."""

    name: str
    splits: dict[str, list[Sample]]
    """`train` (maybe empty), `search`, `test` if configured, and `ood:STEM` for each such file."""
    labels: tuple[str, ...]
    """Those of the train split and the settings, sorted. Empty where targets are not categories."""
    multi_label: bool
    notes: tuple[str, ...]
    """For the user, never the proposer: they count rows of the sealed splits too."""
    columns: tuple[str, ...] = ()
    """The names of the input columns."""
    structured: bool = False
    """Whether an input is JSON text, which an app is given parsed."""
    files: Files | None = None
    """The images and PDFs that inputs refer to, if any."""
    skipped: tuple[dict[str, str], ...] = ()
    """The rows of the view `skipped_tasks`."""

    @property
    def file_columns(self) -> list[str]:
        """The input columns that hold images or PDFs."""
        return [name for name in self.columns if self.files and normalize(name) in self.files.columns]


def load_dataset(
    root: Path,
    name: str,
    config: DatasetConfig,
    *,
    categorical: bool = True,
    cleans_train: bool = False,
    read: "Callable[[Path, ReadingConfig, Shrink], Rows] | None" = None,
) -> Dataset:
    """Reads every split. Raises InputError naming the file, the row and the cause.

    A search row whose input is in train is left out, unless the caller `cleans_train` of such inputs.
    """
    from meta_harness.inputs.datasets.columns import input_names
    from meta_harness.inputs.datasets.read import is_structured, read_rows
    from meta_harness.inputs.datasets.split import (
        inspect,
        is_seen,
        joined_labels,
        require_known_label,
        require_rows,
        unknown_labels,
        with_meanings,
    )

    splits: dict[str, list[Sample]] = {"train": []}
    notes: list[str] = []
    files = Files(root, read_index(Layout(root).frozen_files).get(name))
    reading: ReadingConfig = config.gathering(files)
    spellings = _spell((label.strip(), 1) for label in config.labels) if categorical else {}
    labels = set(spellings.values())
    seen: list[pl.Series] = []
    train_keys: list[pl.Series] = []
    structured = None
    for split, file in split_files(config).items():
        texts, reading = _Texts(categorical), reading.for_split(split)
        if read:
            rows = read(root / file, reading, texts.take)
        else:
            rows = read_rows(root / file, reading, categorical=categorical, shrink=texts.take)
        reading, structured = rows.config, is_structured(root / file, rows, structured)
        known, targets = _unify(rows, spellings) if categorical else ({}, rows.targets)
        frame = with_meanings(rows, categorical=True) if categorical else rows.frame
        notes += inspect(file, split, rows, frame, seen)
        frame = frame.filter(~is_seen(seen))
        if split in OPEN_SPLITS:
            spellings = known
            if split == "search" or not cleans_train:
                seen.append(frame["key"])
            else:
                train_keys.append(frame["key"])
        if split == "search":
            seen += train_keys
        if split == "train":
            labels = set(known.values())
        else:
            require_rows(root / file, split, rows, frame)
            if split == "search":
                require_known_label(
                    root / file, {each for cell in frame["cell"].unique() for each in targets[cell]}, labels
                )
            notes += unknown_labels(file, rows.unit, frame, targets, labels)
        splits[split] = _samples(name, split, frame, texts, targets)
    several = (len(sample.targets) > 1 for split in OPEN_SPLITS for sample in splits[split])
    multi_label = categorical and (any(several) or config.label_separator is not None)
    notes += joined_labels(labels)
    columns = input_names(reading)
    dataset = Dataset(
        name, splits, tuple(sorted(labels)), multi_label, tuple(notes), columns, bool(structured)
    )
    return replace(dataset, files=files if files.sources or files.cells else None)


class _Texts:
    """One file's inputs, and its labels unless they are categories, taken out of its rows."""

    def __init__(self, categorical: bool) -> None:
        self.inputs: list[LazyText] = []
        self.labels: list[LazyText] = []
        self._categorical = categorical
        self._spool = Spool()

    def take(self, rows: "Rows") -> "Rows":
        """Leaves `key` for the input, `meaning` for a label taken, and `at`, an index into the lists."""
        import polars as pl

        from meta_harness.inputs.datasets.split import keyed

        small = keyed(rows.frame).drop("input", "^part.*$").with_row_index("at", len(self.inputs))
        self.inputs += map(self._spool.keep, rows.frame["input"].to_list())
        if self._categorical:
            return replace(rows, frame=small)
        labels = ["".join(rows.targets[cell]) for cell in small["cell"].to_list()]
        self.labels += map(self._spool.keep, labels)
        small = small.with_columns(meaning=pl.Series(labels, dtype=pl.String).hash(), cell=pl.lit(""))
        return replace(rows, frame=small, targets={"": ()})


def _spell(counts: Iterable[tuple[str, int]]) -> dict[str, str]:
    """The commonest spelling of each label, by its normal form. Row order plays no part."""
    totals: Counter[str] = Counter()
    for label, count in counts:
        totals[label] += count
    return {normalize(label): label for label in sorted(totals, key=lambda label: (totals[label], label))}


def _unify(rows: "Rows", known: dict[str, str]) -> tuple[dict[str, str], dict[str, tuple[str, ...]]]:
    """`known` spellings with the file's new ones added, and each label cell's labels in those spellings."""
    counts = rows.frame["cell"].value_counts().rows()
    known = _spell((label, count) for cell, count in counts for label in rows.targets[cell]) | known
    return known, {
        cell: tuple(dict.fromkeys(known[normalize(label)] for label in labels))
        for cell, labels in rows.targets.items()
    }


def split_files(config: DatasetConfig) -> dict[str, str]:
    files = {"train": config.train, "search": config.search, "test": config.test}
    for file in config.ood:
        split = f"ood:{Path(file).stem}"
        if split in files:
            raise InputError(f"The ood files {files[split]} and {file} share a name. Rename one.")
        files[split] = file
    return {split: file for split, file in files.items() if file is not None}


def _samples(
    name: str, split: str, frame: "pl.DataFrame", texts: _Texts, targets: dict[str, tuple[str, ...]]
) -> list[Sample]:
    cells = {cell: ("; ".join(labels), labels, sorted(labels)) for cell, labels in targets.items()}
    occurrences: dict[str, int] = {}
    samples = []
    for at, cell in frame.select("at", "cell").iter_rows():
        text = texts.inputs[at]
        target, labels, ordered = (
            (texts.labels[at], None, [fetch(texts.labels[at])]) if texts.labels else cells[cell]
        )
        identity = digest(name, split, fetch(text), ordered, length=12)
        count = occurrences[identity] = occurrences.get(identity, 0) + 1
        samples.append(
            Sample(f"{identity}-{count}" if count > 1 else identity, name, split, text, target, labels)
        )
    return samples
