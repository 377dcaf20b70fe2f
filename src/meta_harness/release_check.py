"""The regression check: does the live release still score as it did when it was released?"""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import compress
from zipfile import BadZipFile

import numpy as np

from meta_harness.analysis.scope import is_outdated
from meta_harness.core.event_loop import run_sync
from meta_harness.core.observer import Observer, Observers
from meta_harness.errors import InputError
from meta_harness.evaluation.frozen import open_release, score_release
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.statistics import Terms, compare
from meta_harness.models.budget import Budget
from meta_harness.models.gateway import Gateway
from meta_harness.release import live
from meta_harness.store.ledger import Ledger
from meta_harness.store.releases import Release
from meta_harness.store.runs import new_run_id, record_run
from meta_harness.store.tables import Store, microseconds

# It may run each night, so it must raise a false alarm more rarely than a test that is taken once.
_ALPHA = 0.01


@dataclass(frozen=True)
class ReleaseCheck:
    """One row of `release_checks`. `low` and `high` bound `gain`, which is `score - released_score`."""

    release_id: str
    candidate: str
    run_id: str
    metric: str
    n: int
    score: float
    released_score: float
    gain: float
    low: float
    high: float
    dropped: bool


def check_release(
    workspace: Project,
    observer: Observer | None = None,
    *,
    on_budget: Callable[[Budget], object] | None = None,
) -> ReleaseCheck:
    """Scores the live release on its own search split with no cached reply, and stores the result.

    Has a `[budget]` of its own, and needs no lock. A provider's fault raises; it is never a drop.
    `on_budget` is given that budget before anything is spent.
    """
    release = live(workspace)
    if release is None:
        raise InputError("Nothing is live, so there is nothing to check. Run `promote NAME` first.")
    store = Store(workspace.layout.store)
    store.create()
    with (
        record_run(workspace.layout, "regression", new_run_id()) as run,
        Ledger(workspace.layout.ledger) as ledger,
    ):
        budget = Budget(workspace.config.budget, ledger, run.event.run_id)
        run.enter("evaluate", release.candidate)
        if on_budget:
            on_budget(budget)
        try:
            observers = Observers(observer or Observer(), run)
            before, now = run_sync(_score(workspace, release, Gateway(ledger, budget), observers))
        finally:
            ledger.copy_charges(store)
    found = compare(now, before, _ALPHA)
    check = ReleaseCheck(
        release_id=release.release_id,
        candidate=release.candidate,
        run_id=budget.run_id,
        metric=release.metric,
        n=len(now),
        score=now.value,
        released_score=before.value,
        gain=found.gain,
        low=found.low,
        high=found.high,
        dropped=found.verdict == "worse",
    )
    store.append("release_checks", [{**asdict(check), "at": microseconds(time.time())}])
    return check


async def _score(
    workspace: Project, release: Release, gateway: Gateway, observer: Observer
) -> tuple[Terms, Terms]:
    """At release, and now, on the samples that were scored both times."""
    candidate = release.harness(workspace.layout)
    try:
        async with open_release(workspace, release, gateway, observer) as runner:
            samples = runner.task.samples("search")
            # From the cached replies of that time, so that a change in scoring is not taken for a drop.
            if stored := _stored_terms(workspace, release):
                before, kept = stored
            else:
                measured, kept = await score_release(runner, candidate, samples)
                before = measured.terms
            now, scored = await score_release(runner, candidate, list(compress(samples, kept)), fresh=True)
    finally:
        await gateway.close()
    return before.only(kept).only(scored), now.terms.only(scored)


def _stored_terms(workspace: Project, release: Release) -> tuple[Terms, list[bool]] | None:
    """With which samples were scored. None if they are damaged, or an earlier revision scored them."""
    if is_outdated(release.setups.values()):
        return None
    try:
        with np.load(release.terms_path(workspace.layout)) as arrays:
            saved = dict(arrays)
        left_out = set(saved.pop("left_out", ()))
        terms = Terms(**saved)
        return terms, [row not in left_out for row in range(len(terms))]
    except (OSError, EOFError, ValueError, BadZipFile):
        return None
