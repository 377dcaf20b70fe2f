"""The search: evaluate, analyze, propose, and again."""

from pathlib import Path

from prefect.runtime import deployment

from meta_harness.analysis.connection import Row
from meta_harness.flows.reporting import Reporter
from meta_harness.flows.runs import Count, open_search, reporting, workspace_flow
from meta_harness.flows.stages import analyze_history, evaluate_pending, propose_candidates
from meta_harness.flows.status import run_status
from meta_harness.search import Plan, Search


@workspace_flow
def search(workspace: str | Path = "", iterations: Count = None, more: Count = None) -> list[Row]:
    """Searches until the workspace has `iterations` in all, or for `more`. Returns the frontier.

    Everything finished is stored, so running it again resumes.

    Args:
        workspace: The workspace's folder as an absolute path, or its remote as s3://BUCKET/PREFIX.
        iterations: Stop when the workspace has this many iterations in all. Fill in this or "more", not both.
        more: Add this many iterations. With both fields empty, a deployment's run adds [schedule] more.
    """
    with open_search(workspace, labels=True) as (opened, reporter):
        if deployment.id and iterations is None and more is None:
            more = opened.project.config.schedule.more
        iterate(opened, reporter, planned(opened, iterations, more))
        return opened.frontier()


def planned(search: Search, iterations: int | None, more: int | None) -> Plan:
    """A run that is resumed or retried keeps its target, where `more` would count from the pause."""
    plan = search.plan(iterations, more)
    target = run_status().remembered("target", plan.target)
    return plan if target == plan.target else search.plan(target)


def iterate(search: Search, reporter: Reporter, plan: Plan, share: float = 1) -> None:
    """`share` is the part of the run's progress that the search stands for."""
    status, progress = run_status(), _Progress(search, plan, share)
    plan.check()
    progress.before_iterating()
    evaluate_pending(search)
    while iteration := plan.next():
        reporter.update()
        progress.proposing(iteration)
        findings = analyze_history(search, iteration)
        proposed = propose_candidates(search, findings, iteration, plan.target)
        progress.evaluating(iteration, len(proposed))
        evaluate_pending(search)
    plan.finish()
    if search.run.remark:
        status.result(search.run.remark, "")
    status.result(*reporter.standing())


class _Progress:
    """Each iteration counts the same, half for proposing and half for evaluating. So does what is pending."""

    def __init__(self, search: Search, plan: Plan, share: float) -> None:
        self._search, self._status, upcoming = search, run_status(), search.next_iteration()
        self._first, self._last = self._status.remembered("first", upcoming), upcoming + plan.remaining - 1
        self._upcoming, self._half = upcoming, share / (1 + 2 * max(0, self._last - self._first + 1))

    def before_iterating(self) -> None:
        if pending := len(self._search.pending()):
            done = self._upcoming - self._first
            self._stage(self._name(self._upcoming - 1) if done else "evaluating", 2 * done, pending)

    def proposing(self, iteration: int) -> None:
        self._stage(self._name(iteration), 2 * (iteration - self._first) + 1)
        self._status.log(f"It is the workspace's iteration {iteration}." if self._first > 1 else None)

    def evaluating(self, iteration: int, candidates: int) -> None:
        self._stage(self._name(iteration), 2 * (iteration - self._first) + 2, candidates)

    def _name(self, iteration: int) -> str:
        return f"iteration {iteration - self._first + 1} of {self._last - self._first + 1}"

    def _stage(self, name: str, halves: int, parts: int = 1) -> None:
        self._status.stage(name, halves * self._half, (halves + 1) * self._half, parts)


def continue_as_flow(opened: Search, iterations: int | None, more: int | None) -> None:
    """The same flow, for a caller that has the workspace open already."""

    @workspace_flow
    def search(workspace: str, iterations: int | None, more: int | None) -> None:
        with opened.observer.including(run_status()), reporting(opened) as reporter:
            iterate(opened, reporter, opened.plan(iterations, more))

    search(str(opened.project.root), iterations, more)
