"""The regression check: does the live release still score as it did when it was released?"""

import asyncio
import time
from dataclasses import asdict, dataclass
from itertools import compress
from zipfile import BadZipFile

import numpy as np

from meta_harness.analysis.scope import is_outdated
from meta_harness.errors import InputError
from meta_harness.evaluation.evaluate import samples_of
from meta_harness.evaluation.observer import Observer
from meta_harness.evaluation.run import new_run_id
from meta_harness.models.budget import Budget
from meta_harness.models.ledger import Ledger
from meta_harness.records import Sample
from meta_harness.release import live
from meta_harness.release.run import have_trials, open_release, terms_of, try_samples
from meta_harness.release.state import Release
from meta_harness.statistics.comparison import compare
from meta_harness.statistics.terms import Terms
from meta_harness.store.charges import store_charges
from meta_harness.store.tables import Store, microseconds
from meta_harness.workspace import Workspace

# It may run each night, so it must cry wolf more rarely than a test that is taken once.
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


def check_release(workspace: Workspace, observer: Observer | None = None) -> ReleaseCheck:
    """Scores the live release on its own search split with no cached reply, and stores the result.

    Has a `[budget]` of its own, and needs no lock. A provider's fault raises; it is never a drop.
    """
    release = live(workspace)
    if release is None:
        raise InputError("Nothing is live, so there is nothing to check. Run `promote NAME` first.")
    store, run_id = Store(workspace.layout.store), new_run_id()
    store.create()
    with Ledger(workspace.layout.ledger) as ledger:
        budget = Budget(workspace.config.budget, ledger, run_id)
        try:
            before, now = asyncio.run(_score(workspace, release, ledger, budget, observer or Observer()))
        finally:
            store_charges(ledger, store)
    found = compare(now, before, _ALPHA)
    check = ReleaseCheck(
        *(release.release_id, release.candidate, run_id, release.metric, len(now), now.value, before.value),
        *(found.gain, found.low, found.high, found.verdict == "worse"),
    )
    store.append("release_checks", [{**asdict(check), "at": microseconds(time.time())}])
    return check


async def _score(
    workspace: Workspace, release: Release, ledger: Ledger, budget: Budget, observer: Observer
) -> tuple[Terms, Terms]:
    """At release, and now, on the samples that were scored both times."""
    async with open_release(workspace, release, ledger, budget, observer) as run:

        async def terms(samples: list[Sample], fresh: bool) -> tuple[Terms, list[bool]]:
            trials = await try_samples(run, samples, run.config.search.repeats, fresh)
            return terms_of(run.candidate, trials, samples, run.frozen_scope), have_trials(samples, trials)

        samples = samples_of(run, "search")
        # From the cached replies of that time, so that a change in scoring is not taken for a drop.
        before, kept = _stored_terms(workspace, release) or await terms(samples, fresh=False)
        now, scored = await terms(list(compress(samples, kept)), fresh=True)
        return before.only(kept).only(scored), now.only(scored)


def _stored_terms(workspace: Workspace, release: Release) -> tuple[Terms, list[bool]] | None:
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
