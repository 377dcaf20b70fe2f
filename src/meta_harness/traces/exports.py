"""Writes a workspace's trials as ATIF files or as JSON Lines."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import orjson

from meta_harness.analysis.connection import Analysis
from meta_harness.errors import InputError
from meta_harness.evaluation.project import Project
from meta_harness.inputs.atif.write import Json, to_atif
from meta_harness.store.files import new_output

Trace = tuple[Json, list[Json]]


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
    with workspace.analysis() as analysis:
        splits = list(splits or ["search"])
        traces = _traces(analysis, _choose(analysis, candidates, splits), splits)
        with new_output(out) as draft:
            if format == "atif":
                return _write_atif(traces, draft, workspace.config.model.name)
            return _write_lines(traces, draft)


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
