"""Stores trajectories that were read from other tools' files."""

import secrets
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from filelock import FileLock

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.evaluation.project import Project
from meta_harness.inputs.atif.read import Imported
from meta_harness.store.tables import Store, microseconds

_BATCH_BYTES = 16_000_000
_JUDGEMENT = ("outcome", "score", "target")
_LINKED = "select import_id, person from people where import_id is not null"


@dataclass
class ImportCounts:
    """What one import did."""

    added: int = 0
    corrected: int = 0
    """Stored before, with another outcome, score or target, or with fewer steps."""
    known: int = 0
    without_outcome: int = 0
    """Of those added."""
    erased: int = 0
    """Left out, since `erase` had removed them."""
    without_trace: int = 0
    """Traces of which only scores were found, here or in the store."""


def import_traces(workspace: Project, found: Iterable[Imported]) -> ImportCounts:
    """Stores each trajectory whole or not at all. What a later copy does not state stays as it was."""
    counts = ImportCounts()
    store = Store(workspace.layout.store)
    with workspace.analysis() as analysis, FileLock(workspace.layout.import_lock):
        stored = analysis.rows("select import_id, steps, outcome, score, target from imports")
        known = {row["import_id"]: row for row in stored}
        linked = {(row["import_id"], row["person"]) for row in analysis.rows(_LINKED)}
        people: list[Row] = []
        erased = erased_imports(analysis)
        batch: dict[str, Imported] = {}
        judged: dict[str, Row] = {}
        size = 0
        for each in found:
            key = each.row["import_id"]
            if key in erased:
                counts.erased += 1
                continue
            old = known.get(key)
            if old is None and each.is_scores_only:
                counts.without_trace += 1
                continue
            if each.person and (key, each.person) not in linked:
                linked.add((key, each.person))
                people.append({"at": microseconds(time.time()), "person": each.person, "import_id": key})
            said = {name: value for name in _JUDGEMENT if (value := each.row.get(name)) is not None}
            if old and said["outcome"] == "unknown":
                del said["outcome"]
            new = known[key] = (old or {}) | said
            if old is None or len(each.steps) > old["steps"]:
                new["steps"] = len(each.steps)
                each.row.update(new)
                batch[key], size = each, size + each.size
            if old is None:
                counts.added += 1
                counts.without_outcome += new["outcome"] == "unknown"
            elif new == old:
                counts.known += 1
            else:
                counts.corrected += 1
                judged[key] = new
            if size >= _BATCH_BYTES:
                _write(store, batch.values(), people)
                batch, size, people = {}, 0, []
        _write(store, batch.values(), people)
    if judged:
        _correct(workspace, judged)
    return counts


def erased_imports(analysis: Analysis) -> set[str]:
    """Their ids, so that importing the same export again does not bring a person back."""
    return {row["id"] for row in analysis.rows("select unnest(import_ids) as id from erasures")}


def _write(store: Store, batch: Collection[Imported], people: list[Row]) -> None:
    """Steps come first, and show only once their batch has its rows in `imports`."""
    if people:
        store.append("people", people)
    if batch:
        mark = {"batch": secrets.randbits(63), "at": microseconds(time.time())}
        store.append("imported_steps", [step | mark for each in batch for step in each.steps])
        store.append("imports", [each.row | mark for each in batch])


def _correct(workspace: Project, judged: dict[str, Row]) -> None:
    """Writes the rows again with their new outcomes. They keep their batch, and so their steps."""
    query = 'select * exclude ("at") from imports where import_id in (select unnest(?))'
    with workspace.analysis() as analysis, FileLock(workspace.layout.import_lock):
        at = {"at": microseconds(time.time())}
        rows = [row | judged[row["import_id"]] | at for row in analysis.rows(query, [list(judged)])]
        Store(workspace.layout.store).append("imports", rows)
