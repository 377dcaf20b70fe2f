"""Imports trajectories into a workspace, and exports its trials."""

import os
import re
import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import orjson
from filelock import FileLock

from meta_harness.analysis.connection import Analysis
from meta_harness.errors import InputError
from meta_harness.evaluation.project import Project
from meta_harness.inputs.atif.read import Imported, is_trial, read_atif, read_trial
from meta_harness.inputs.atif.write import Json, to_atif
from meta_harness.store.files import writing
from meta_harness.store.tables import Store, microseconds

_BATCH_BYTES = 16_000_000

Trace = tuple[Json, list[Json]]


@dataclass
class ImportCounts:
    """What one import did."""

    added: int = 0
    corrected: int = 0
    """Stored before, with another outcome."""
    known: int = 0
    without_outcome: int = 0
    """Of those added."""
    refused: list[str] = field(default_factory=list)
    """Why each file or trial was left out."""


def import_traces(workspace: Project, paths: Sequence[Path], outcome: str | None = None) -> ImportCounts:
    """Stores each trajectory whole or not at all. `outcome` is for those that state none."""
    counts = ImportCounts()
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
                counts.refused.append(str(error))
                continue
            if outcome and each.row["outcome"] == "unknown":
                each.row["outcome"] = outcome
            if _is_new_or_changed(each, known, counts):
                batch.append(each)
                size += each.size
            if size >= _BATCH_BYTES:
                _write(store, batch)
                batch, size = [], 0
        _write(store, batch)
    return counts


def _is_new_or_changed(each: Imported, known: dict[str, str], counts: ImportCounts) -> bool:
    import_id, outcome = each.row["import_id"], each.row["outcome"]
    if import_id not in known:
        counts.added += 1
        counts.without_outcome += outcome == "unknown"
    elif outcome in (known[import_id], "unknown"):
        counts.known += 1
        return False
    else:
        counts.corrected += 1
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


def export_traces(
    workspace: Project,
    out: Path,
    *,
    format: str = "atif",
    candidates: Sequence[str] = (),
    splits: Sequence[str] = (),
) -> int:
    """Writes a new folder (`atif`) or file (`jsonl`), whole or not at all, and returns the number of trials.

    No `candidates` means all of them. No `splits` means the search split: a sealed one must be named.
    """
    if os.path.lexists(out):
        raise InputError(f"{out} exists already, and is never overwritten. Choose another name.")
    with workspace.analysis() as analysis, writing(out):
        splits = list(splits or ["search"])
        traces = _traces(analysis, _choose(analysis, candidates, splits), splits)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
            staged = Path(scratch, "traces")
            if format == "atif":
                count = _write_atif(traces, staged, workspace.config.model.name)
            else:
                count = _write_lines(traces, staged)
            staged.rename(out)
    return count


def _choose(analysis: Analysis, candidates: Sequence[str], splits: list[str]) -> list[str]:
    """The candidates to export. Every name that was given must select something."""
    stored = analysis.rows("select distinct candidate, split from trials")
    if not stored:
        raise InputError("There are no trials to export. Run `meta-harness search` first.")
    for column, names in ("split", splits), ("candidate", candidates):
        known = sorted({row[column] for row in stored})
        if absent := [name for name in names if name not in known]:
            raise InputError(
                f"The {column} {absent[0]!r} has no trials here. Choose among {', '.join(known)}."
            )
        stored = [row for row in stored if not names or row[column] in names]
    return sorted({row["candidate"] for row in stored})


def _traces(analysis: Analysis, candidates: list[str], splits: list[str]) -> Iterator[Trace]:
    """Holds one candidate in memory at a time."""
    for candidate in candidates:
        # Trials first: a running search stores a trial only after its steps.
        trials = analysis.named("export_trials", candidate=candidate, splits=splits)
        rows = analysis.named("export_steps", candidate=candidate, splits=splits)
        steps = {trial_id: list(group) for trial_id, group in groupby(rows, itemgetter("trial_id"))}
        for trial in trials:
            yield trial, steps.get(trial["trial_id"], [])


def _write_atif(traces: Iterator[Trace], folder: Path, model_name: str) -> int:
    count = 0
    for trial, steps in traces:
        name = "-".join(_slug(trial[part]) for part in ("split", "sample_id", "trial_id"))
        path = folder / _slug(trial["candidate"]) / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(orjson.dumps(to_atif(trial, steps, model_name), option=orjson.OPT_APPEND_NEWLINE))
        count += 1
    return count


def _write_lines(traces: Iterator[Trace], path: Path) -> int:
    count = 0
    with path.open("wb") as file:
        for trial, steps in traces:
            file.write(orjson.dumps({**trial, "steps": steps}, option=orjson.OPT_APPEND_NEWLINE))
            count += 1
    return count


def _slug(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text)[:40]
