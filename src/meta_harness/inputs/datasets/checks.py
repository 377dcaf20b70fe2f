"""Duplicates, conflicting labels and overlap between splits."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from meta_harness.errors import InputError
from meta_harness.harness.labels import fold, normalize
from meta_harness.inputs.datasets.read import Rows
from meta_harness.records import OPEN_SPLITS


def with_keys(rows: Rows, *, categorical: bool = True) -> pl.DataFrame:
    """The rows with the forms under which inputs (`key`) and label cells (`meaning`) are compared."""
    return with_meanings(replace(rows, frame=keyed(rows.frame)), categorical=categorical)


def with_meanings(rows: Rows, *, categorical: bool) -> pl.DataFrame:
    meanings = {
        cell: "\n".join(sorted(set(map(normalize, labels)) if categorical else labels))
        for cell, labels in rows.targets.items()
    }
    return rows.frame.with_columns(meaning=pl.col("cell").replace(meanings))


def keyed(frame: pl.DataFrame) -> pl.DataFrame:
    """With `key`, a 64-bit hash of the folded input, good within this process only."""
    inputs = frame["input"]
    # Folding only lowers the case of ASCII words with single spaces, which spares most rows a Python call.
    unusual = inputs.str.contains("[^ -~]|  ").arg_true()
    folded = pl.Series([fold(text) for text in inputs.gather(unusual).to_list()], dtype=pl.String)
    return frame.with_columns(key=inputs.str.to_lowercase().scatter(unusual, folded).hash())


def is_repeat() -> pl.Expr:
    return ~pl.struct("key", "meaning").is_first_distinct()


def is_seen(seen: list[pl.Series]) -> pl.Expr:
    return pl.col("key").is_in(pl.concat(seen).implode()) if seen else pl.lit(False)


def inspect(
    file: str, split: str, rows: Rows, frame: pl.DataFrame, seen: list[pl.Series], *, repeats: str = "kept"
) -> list[str]:
    """Notes on one file. `frame` is from `with_keys`; `seen` holds the keys of the open splits before it."""
    overlap = "train or search too (dropped from the test)"
    if split in OPEN_SPLITS:
        overlap = "train too (dropped from search)"
    shared = frame.filter(pl.col("key").is_duplicated())
    findings = {
        f"a duplicate of an earlier row ({repeats})": shared.filter(is_repeat()),
        "an earlier row's input under a conflicting label (kept)": shared.filter(
            ~is_repeat(), ~pl.col("key").is_first_distinct()
        ),
        f"an overlap: the input is in {overlap}": frame.filter(is_seen(seen)),
    }
    notes = [_note(file, rows.unit, finding, found) for finding, found in findings.items() if found.height]
    return [*rows.notes, *notes]


def require_rows(path: Path, split: str, rows: Rows, kept: pl.DataFrame) -> None:
    if kept.is_empty():
        earlier = "train" if split == "search" else "train or search"
        cause = f"has only inputs that are in {earlier} too" if rows.frame.height else "has no rows"
        raise InputError(f"{path} {cause}. The {split} split needs rows of its own.")


def require_known_label(path: Path, found: set[str], offered: set[str]) -> None:
    """Raises InputError if no label of the search split is offered to harnesses: all would score 0."""
    if offered and not set(map(normalize, found)) & set(map(normalize, offered)):
        some, others = (
            ", ".join(repr(label[:40]) for label in sorted(each)[:3]) for each in (found, offered)
        )
        raise InputError(
            f"{path}: none of its labels ({some}) occurs in train ({others}), so no harness could be right. "
            "Check `label` (--label) and `label_separator`, and that both files name their labels alike. "
            "If these are meant to be new labels, list them as `labels` under [task]."
        )


def unknown_labels(
    file: str, unit: str, frame: pl.DataFrame, targets: dict[str, tuple[str, ...]], labels: set[str]
) -> list[str]:
    cells = [cell for cell, found in targets.items() if labels and not labels.issuperset(found)]
    found = frame.filter(pl.col("cell").is_in(cells))
    return (
        [_note(file, unit, "a label that is not in train or `labels` (kept)", found)] if found.height else []
    )


def _note(file: str, unit: str, finding: str, found: pl.DataFrame) -> str:
    places = ", ".join(map(str, found["number"][:5]))
    if found.height == 1:
        return f"{file}: 1 row has {finding}: {unit} {places}."
    return f"{file}: {found.height:,} rows have {finding}: {unit}s {places}{'…' if found.height > 5 else '.'}"


def joined_labels(labels: set[str]) -> list[str]:
    """A note where one label looks like several with no separator set."""
    for label in sorted(labels):
        for separator in ";|,；":
            if separator in label and all(part.strip() in labels for part in label.split(separator)):
                return [
                    f"{label!r} counts as one label, though its parts are labels too. "
                    f"If it is several, set `label_separator` (--label-separator) to {separator!r}."
                ]
    return []
