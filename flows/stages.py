"""The three stages as tasks, and as flows that run one alone."""

from functools import partial
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from meta_harness.flows.runs import announce_budget, open_search, workspace_flow
from meta_harness.proposer.folder import ProposerFolder
from meta_harness.search import Search


@task(name="evaluate", task_run_name="evaluate {candidate}", cache_policy=NO_CACHE, persist_result=False)
def evaluate_candidate(search: Search, candidate: str) -> None:
    search.evaluate(candidate)


@task(
    name="analyze",
    task_run_name="analyze for iteration {iteration}",
    cache_policy=NO_CACHE,
    persist_result=False,
)
def analyze_history(search: Search, iteration: int) -> ProposerFolder:
    return search.analyze()


@task(
    name="propose", task_run_name="propose iteration {iteration}", cache_policy=NO_CACHE, persist_result=False
)
def propose_candidates(search: Search, findings: ProposerFolder, iteration: int, target: int) -> list[str]:
    search.observer.begin(f"Proposing for iteration {iteration}", 0, 0)
    search.observer.end()
    return search.propose(findings, iteration, target)


def evaluate_pending(search: Search) -> None:
    if stop := search.evaluate_pending(partial(evaluate_candidate, search)):
        announce_budget(search, stop)


@workspace_flow
def evaluate(workspace: str | Path = "", candidate: str | None = None) -> None:
    """Scores one harness file or candidate on the search split; by default, all that are pending."""
    with open_search(workspace) as (search, _):
        if candidate:
            evaluate_candidate(search, search.results.resolve(candidate).name)
        else:
            evaluate_pending(search)


@workspace_flow
def analyze(workspace: str | Path = "") -> str:
    """Groups the failures, fills the proposer's folder, and returns its summary."""
    with open_search(workspace) as (search, _):
        return analyze_history(search, search.next_iteration()).summary


@workspace_flow
def propose(workspace: str | Path = "") -> list[str]:
    """Has the proposer write one iteration's candidates, which are left pending. Returns their names.

    If nothing has a score yet, it evaluates first, so that no proposer is paid to work without evidence.
    """
    with open_search(workspace) as (search, _):
        iteration = search.begin_single_iteration(partial(evaluate_pending, search))
        findings = analyze_history(search, iteration)
        return propose_candidates(search, findings, iteration, iteration)
