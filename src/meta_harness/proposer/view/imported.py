"""`imported/` in the view: the imported trajectories that touch no sealed split, and an index of them."""

import json
import os
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from meta_harness.analysis.connection import Row
from meta_harness.evaluation.results import Results
from meta_harness.inputs.atif.credentials import Credentials
from meta_harness.proposer.view.integrity import Seals, remove
from meta_harness.records import digest

IMPORTED = "imported"
_FORMAT = 2
"""Raised whenever less of the same trajectories may be shown."""
_INDEX = "index.jsonl"
_BATCH_STEPS = 10_000
_INDEXED_CHARS = 300


def write_imported(results: Results, view: Path, seals: Seals) -> list[Row]:
    """Returns the rows of the index, failures first. The splits may change, so each rendering checks them."""
    folder = view / IMPORTED
    rows = results.analysis.named("view_imports") if results.task.config.proposer.sees_traces else []
    if not rows:
        remove(folder)
        return []
    key = digest(_FORMAT, results.task.scope.sealed_id, [(row["import_id"], row["outcome"]) for row in rows])
    seals.ensure(folder, key, lambda free: _write(results, rows, free))
    return [json.loads(line) for line in (folder / _INDEX).read_bytes().splitlines()]


def _write(results: Results, rows: list[Row], folder: Path) -> None:
    from meta_harness.proposer.view.sealed_inputs import Sealed

    sealed = Sealed(
        s for data in results.task.datasets.values() for split in data.splits.values() for s in split
    )
    mask = Credentials(os.environ).mask
    folder.mkdir()
    index = []
    for batch in _batches(rows):
        found = results.analysis.named("view_imported_steps", ids=[row["import_id"] for row in batch])
        steps = {key: list(group) for key, group in groupby(found, itemgetter("import_id"))}
        whole = [(row, steps.get(row["import_id"], [])) for row in batch]
        for (row, own), touched in zip(whole, sealed.touched(whole), strict=True):
            if not touched:
                row, *lines = mask([row, *map(_step, own)])
                (folder / f"{row['import_id']}.jsonl").write_bytes(b"".join(map(_line, [row, *lines])))
                index.append(
                    row | {name: row[name] and row[name][:_INDEXED_CHARS] for name in ("input", "error")}
                )
    (folder / _INDEX).write_bytes(b"".join(map(_line, index)))


def _batches(rows: list[Row]) -> Iterator[list[Row]]:
    start = steps = 0
    for end, row in enumerate(rows, 1):
        steps += row["steps"]
        if steps >= _BATCH_STEPS or end == len(rows):
            yield rows[start:end]
            start, steps = end, 0


def _step(step: Row) -> Row:
    nested = {name: json.loads(step[name] or "null") for name in ("tool_calls", "observation")}
    return step | nested | {"import_id": None}


def _line(row: Row) -> bytes:
    shown = {name: value for name, value in row.items() if value is not None}
    return json.dumps(shown, ensure_ascii=False).encode() + b"\n"
