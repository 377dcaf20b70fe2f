"""The user's app as the one seed, and what becomes of the candidates when it changes."""

from meta_harness.core.observer import Observer
from meta_harness.evaluation.results import Results
from meta_harness.evaluation.sources import hidden_paths
from meta_harness.evaluation.task import Task
from meta_harness.inputs.app import Snapshot, read_app
from meta_harness.records import BASELINE, Candidate


def snapshot(task: Task, ref: str | None = None) -> Snapshot:
    """The working tree of the task's app, or a git revision of it."""
    assert task.config.app
    hidden = hidden_paths(task.root, task.config, task.domain)
    return read_app(task.config.app, task.root, hidden, task.datasets.values(), ref)


def register_baseline(results: Results, observer: Observer) -> None:
    """Called once, as a run begins: edits that the user makes meanwhile wait for the next."""
    found, before = snapshot(results.task), results.registered().get(BASELINE)
    if before and before["version"] == found.tree.version:
        return
    results.register([(Candidate(BASELINE, found.tree, hypothesis="The app as it is.", origin="seed"), None)])
    for note in found.notes:
        observer.note(note)
