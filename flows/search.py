"""The search: evaluate, analyze, propose, and again."""

from pathlib import Path

from meta_harness.analysis.session import Row
from meta_harness.evaluation.run import Run
from meta_harness.flows.reporter import Reporter
from meta_harness.flows.runs import lent_run, open_run, workspace_flow
from meta_harness.flows.stages import analyze_history, evaluate_pending, propose_candidates
from meta_harness.search import Plan


@workspace_flow
def search(workspace: str | Path = "", iterations: int | None = None, more: int | None = None) -> list[Row]:
    """Searches until the workspace has `iterations` in all, or for `more`. Returns the frontier.

    Everything finished is stored, so running it again resumes.
    """
    with open_run(workspace) as (run, reporter):
        iterate(run, reporter, Plan(run, iterations, more))
        return run.analysis.rows("select candidate, score, low, high, tokens, cost_usd from frontier")


def iterate(run: Run, reporter: Reporter, plan: Plan) -> None:
    # The lender of a run has joined them already, before the trials that it began with.
    if not lent_run.get():
        run.join_labels()
    plan.check()
    evaluate_pending(run)
    while iteration := plan.next():
        reporter.update()
        analyze_history(run, iteration)
        propose_candidates(run, iteration, plan.target)
        evaluate_pending(run)
    plan.finish()
