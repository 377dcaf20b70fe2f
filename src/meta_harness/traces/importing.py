"""Finds trajectories under some paths, and stores those that are new."""

import os
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from meta_harness.errors import InputError
from meta_harness.evaluation.project import Project
from meta_harness.inputs.atif.harbor import is_trial, read_trial
from meta_harness.inputs.atif.rows import Imported, read_atif
from meta_harness.store.tables import Store, microseconds

_BATCH_BYTES = 16_000_000


@dataclass
class Tally:
    """What one import did."""

    added: int = 0
    corrected: int = 0
    """Stored before, with another outcome."""
    known: int = 0
    without_outcome: int = 0
    """Of those added."""
    refused: list[str] = field(default_factory=list)
    """Why each file or trial was left out."""


def import_traces(workspace: Project, paths: Sequence[Path], outcome: str | None = None) -> Tally:
    """Stores each trajectory whole or not at all. `outcome` is for those that state none."""
    tally = Tally()
    sources = [source for path in paths for source in _sources(path)]
    store = Store(workspace.layout.store)
    with workspace.analysis() as analysis, FileLock(workspace.layout.store / "import.lock"):
        known = dict(analysis.connection.execute("select import_id, outcome from imports").fetchall())
        batch: list[Imported] = []
        size = 0
        for source in sources:
            try:
                each = read_trial(source) if source.is_dir() else read_atif(source)
            except InputError as error:
                tally.refused.append(str(error))
                continue
            if outcome and each.row["outcome"] == "unknown":
                each.row["outcome"] = outcome
            if _is_news(each, known, tally):
                batch.append(each)
                size += each.size
            if size >= _BATCH_BYTES:
                _write(store, batch)
                batch, size = [], 0
        _write(store, batch)
    return tally


def _is_news(each: Imported, known: dict[str, str], tally: Tally) -> bool:
    import_id, outcome = each.row["import_id"], each.row["outcome"]
    if import_id not in known:
        tally.added += 1
        tally.without_outcome += outcome == "unknown"
    elif outcome in (known[import_id], "unknown"):
        tally.known += 1
        return False
    else:
        tally.corrected += 1
    known[import_id] = outcome
    return True


def _write(store: Store, batch: list[Imported]) -> None:
    """Steps come first, and show only once their batch has its rows in `imports`."""
    if batch:
        mark = {"batch": secrets.randbits(63), "at": microseconds(time.time())}
        store.append("imported_steps", [step | mark for each in batch for step in each.steps])
        store.append("imports", [each.row | mark for each in batch])


def _sources(path: Path) -> list[Path]:
    """ATIF files, and folders of Harbor trials."""
    if not os.path.lexists(path):
        raise InputError(f"There is no {path}.")
    found = list(_walk(path)) if path.is_dir() else [path]
    if not found:
        raise InputError(f"{path} holds no .json file and no Harbor trial.")
    return found


def _walk(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    for name, folders, files in os.walk(top, onerror=refuse):
        folder = Path(name)
        folders[:] = sorted(inner for inner in folders if not inner.startswith("."))
        if is_trial(folder):
            folders.clear()
            yield folder
        # A job's own JSON files are no trajectories.
        elif "job.log" not in files and not (
            "result.json" in files and any(is_trial(folder / f) for f in folders)
        ):
            yield from (folder / f for f in sorted(files) if f.lower().endswith(".json") and f[0] != ".")
