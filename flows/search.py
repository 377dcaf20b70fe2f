"""The search: evaluate, analyze, propose, and again."""

from pathlib import Path

from meta_harness.analysis.connection import Row
from meta_harness.flows.reporting import Reporter, RunLog
from meta_harness.flows.runs import open_publisher, open_search, reporting, workspace_flow
from meta_harness.flows.stages import analyze_history, evaluate_pending, propose_candidates
from meta_harness.search import Plan, Search


@workspace_flow
def search(workspace: str | Path = "", iterations: int | None = None, more: int | None = None) -> list[Row]:
    """Searches until the workspace has `iterations` in all, or for `more`. Returns the frontier.

    Everything finished is stored, so running it again resumes.
    """
    with open_search(workspace, labels=True) as (opened, reporter):
        iterate(opened, reporter, opened.plan(iterations, more))
        return opened.frontier()


def iterate(search: Search, reporter: Reporter, plan: Plan) -> None:
    plan.check()
    evaluate_pending(search)
    while iteration := plan.next():
        reporter.update()
        findings = analyze_history(search, iteration)
        propose_candidates(search, findings, iteration, plan.target)
        evaluate_pending(search)
    plan.finish()


def continue_as_flow(opened: Search, iterations: int | None, more: int | None) -> None:
    """The same flow, for a caller that has the workspace open already."""

    @workspace_flow
    def search(workspace: str, iterations: int | None, more: int | None) -> None:
        with (
            open_publisher(workspace) as publisher,
            opened.observer.including(RunLog()),
            reporting(opened, publisher) as reporter,
        ):
            iterate(opened, reporter, opened.plan(iterations, more))

    search(str(opened.project.root), iterations, more)
