"""The three stages as tasks, and as flows that run one alone."""

from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from meta_harness import search
from meta_harness.errors import BudgetExhaustedError
from meta_harness.evaluation.registry import resolve
from meta_harness.evaluation.run import Run
from meta_harness.flows.runs import announce_budget, open_run, workspace_flow
from meta_harness.proposer import iteration as proposer


@task(name="evaluate", task_run_name="evaluate {candidate}", cache_policy=NO_CACHE, persist_result=False)
def evaluate_candidate(run: Run, candidate: str) -> None:
    search.evaluate_candidate(run, candidate)


@task(
    name="analyze",
    task_run_name="analyze for iteration {iteration}",
    cache_policy=NO_CACHE,
    persist_result=False,
)
def analyze_history(run: Run, iteration: int) -> str:
    return proposer.analyze(run)


@task(
    name="propose", task_run_name="propose iteration {iteration}", cache_policy=NO_CACHE, persist_result=False
)
def propose_candidates(run: Run, iteration: int, target: int) -> list[str]:
    run.observer.begin(f"Proposing for iteration {iteration}", 0, 0)
    run.observer.end()
    return search.propose(run, iteration, target)


def evaluate_pending(run: Run) -> None:
    """What an iteration's budget cannot pay for waits for the next iteration."""
    for candidate in search.pending(run):
        try:
            evaluate_candidate(run, candidate)
        except BudgetExhaustedError as error:
            if error.scope != "iteration":
                raise
            run.observer.note(str(error))
            announce_budget(run, error)
            return


@workspace_flow
def evaluate(workspace: str | Path = "", candidate: str | None = None) -> None:
    """Scores one harness file or candidate on the search split; by default, all that are pending."""
    with open_run(workspace) as (run, _):
        if candidate:
            evaluate_candidate(run, resolve(run, candidate).name)
        else:
            evaluate_pending(run)


@workspace_flow
def analyze(workspace: str | Path = "") -> str:
    """Groups the failures, renders the proposer's view, and returns its summary."""
    with open_run(workspace) as (run, _):
        return analyze_history(run, proposer.next_iteration(run))


@workspace_flow
def propose(workspace: str | Path = "") -> list[str]:
    """Has the proposer write one iteration's candidates, which are left pending. Returns their names.

    If nothing has a score yet, it evaluates first, so that no proposer is paid to work without evidence.
    """
    with open_run(workspace) as (run, _):
        proposer.prepare(run)
        if not run.analysis.rows("select candidate from leaderboard limit 1"):
            evaluate_pending(run)
        iteration = proposer.next_iteration(run)
        run.budget.begin_iteration(iteration)
        analyze_history(run, iteration)
        return propose_candidates(run, iteration, iteration)
