"""The user's app as the one seed, and what becomes of the candidates when it changes."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from meta_harness.analysis.connection import Row
from meta_harness.core.observer import Observer
from meta_harness.core.text import some
from meta_harness.domains.custom.checkers import database_files
from meta_harness.errors import InputError
from meta_harness.evaluation.results import Results
from meta_harness.evaluation.sources import hidden_paths
from meta_harness.evaluation.task import Task
from meta_harness.inputs.app import Snapshot, read_app
from meta_harness.inputs.merge import OverlapError, merge_trees
from meta_harness.records import BASELINE, Candidate, Tree

Check = Callable[[Tree], str | None]
"""Runs `[app] check`, and returns its output if it fails."""


def snapshot(task: Task, ref: str | None = None) -> Snapshot:
    """The working tree of the task's app, or a git revision of it."""
    assert task.config.app
    # An app keeps the database that it queries and the documents that it searches. Neither holds labels.
    documents = () if task.domain.cleans_corpus else task.config.corpus.files
    kept = {(task.root / name).resolve() for name in documents}
    kept -= {path.resolve() for path in task.domain.files()}
    kept |= {path.resolve() for path in database_files(task.root, task.config.custom)}
    hidden = [path for path in hidden_paths(task.root, task.config, task.domain) if path not in kept]
    return read_app(task.config.app, task.root, hidden, task.datasets.values(), ref)


def register_baseline(results: Results, check: Check, observer: Observer) -> None:
    """Called once, as a run begins: edits that the user makes meanwhile wait for the next.

    If the app has changed, the leaders are merged into its new state, and all other candidates are stale.
    """
    found, known = snapshot(results.task), results.registered()
    if BASELINE in known and known[BASELINE]["version"] == found.tree.version:
        return
    for note in found.notes:
        observer.note(note)
    baseline = Candidate(BASELINE, found.tree, hypothesis="The app as it is.", origin="seed")
    carried = []
    if BASELINE in known:
        before = results.as_candidate(known[BASELINE]).tree
        observer.note(
            f"The app has changed, and is the new baseline: {some(found.tree.differences(before))}."
        )
        carried = list(_carried(results, known, before, found.tree, check, observer))
    # In one step, so that a crash cannot lose the leaders.
    results.register([(candidate, None) for candidate in (baseline, *carried)])


def require_working_baseline(results: Results) -> None:
    """Raises InputError if an app that only its domain starts has crashed in every trial, calling no model.

    As a score of 0, that would make any proposal that starts look like a gain.
    """
    if not (results.task.config.app and results.task.domain.runs_apps):
        return
    [row] = results.analysis.rows(
        "select bool_and(status = 'error' and calls = 0 and score = 0) as is_broken, mode(error) as error "
        "from trials where candidate = ? and split = 'search'",
        [BASELINE],
    )
    if row["is_broken"]:
        raise InputError(
            f"Your app as it stands fails on every task before its first model call: {row['error']}\n"
            "Mend it, or set what it lacks under [app]: `python` for packages, `env` for variables."
        )


def _carried(
    results: Results, known: dict[str, Row], before: Tree, now: Tree, check: Check, observer: Observer
) -> Iterator[Candidate]:
    """The leaders, and those that wait for a score, each as its changes to the new baseline."""
    rows = [row for row in results.standings() if row["place"]]
    names = dict.fromkeys(row["candidate"] for row in (*rows, *results.analysis.named("pending")))
    taken = {now.version: BASELINE}
    for name in (name for name in names if name != BASELINE):
        candidate = results.as_candidate(known[name])
        try:
            tree = merge_trees(before, candidate.tree, now)
        except OverlapError as error:
            observer.note(f"{name} stays behind: it and the app both changed {error}.")
            continue
        if tree.version in taken:
            observer.note(f"{name} is no longer needed: {taken[tree.version]} has its changes.")
        elif check(tree) is not None:
            observer.note(f"{name} stays behind: with the app's changes, it fails `[app] check`.")
        else:
            observer.note(f"{name} takes the app's changes, and is to be scored again.")
            taken[tree.version] = name
            hypothesis = _hypotheses(results, known[name])
            yield replace(candidate, tree=tree, parent=BASELINE, hypothesis=hypothesis, predicate=None)


def _hypotheses(results: Results, row: Row) -> str:
    """Of all its steps since the baseline, which become one."""
    steps = results.analysis.named("descent", serial=row["serial"])
    return "\n".join(step["hypothesis"] for step in steps if step["origin"] != "seed" and step["hypothesis"])
