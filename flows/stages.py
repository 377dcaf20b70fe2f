"""The three stages as tasks, and as flows that run one alone."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from meta_harness.flows.endings import step
from meta_harness.flows.reporting import publish_analysis
from meta_harness.flows.runs import Name, announce_budget, open_search, workspace_flow
from meta_harness.flows.status import run_status
from meta_harness.proposer.folder import ProposerFolder
from meta_harness.search import Search
from meta_harness.viewer.location import viewer_url


@step("evaluate", "evaluate {title}")
def evaluate_candidates(search: Search, names: Sequence[str], title: str) -> None:
    search.evaluate(*names)
    for name in names:
        run_status().log(viewer_url(search.project, "candidate", name=name))


@step("analyze", "analyze for iteration {iteration}")
def analyze_history(search: Search, iteration: int) -> ProposerFolder:
    run_status().step("Analyzing")
    findings = search.analyze()
    publish_analysis(search, findings.summary, iteration)
    return findings


@step("propose", "propose iteration {iteration}")
def propose_candidates(search: Search, findings: ProposerFolder, iteration: int, target: int) -> list[str]:
    run_status().step("Proposing")
    return search.propose(findings, iteration, target)


def evaluate_pending(search: Search) -> None:
    if stop := search.evaluate_pending(lambda *names: evaluate_candidates(search, names, ", ".join(names))):
        announce_budget(search.budget, stop)


@workspace_flow
def evaluate(workspace: str | Path = "", candidate: Name = None) -> None:
    """Scores one harness file or candidate on the search split; by default, all that are pending.

    Args:
        workspace: The workspace's folder as an absolute path, or its remote as s3://BUCKET/PREFIX.
        candidate: A candidate's name, or the path of a harness file. If empty, all that are pending.
    """
    with open_search(workspace) as (search, reporter):
        run_status().stage("evaluating", parts=1 if candidate else len(search.pending()))
        if candidate:
            name = search.results.resolve(candidate).name
            evaluate_candidates(search, [name], name)
        else:
            evaluate_pending(search)
        run_status().result(*reporter.standing())


@workspace_flow
def analyze(workspace: str | Path = "") -> str:
    """Groups the failures, fills the proposer's folder, and returns its summary.

    Args:
        workspace: The workspace's folder as an absolute path, or its remote as s3://BUCKET/PREFIX.
    """
    with open_search(workspace) as (search, _):
        run_status().stage("analyzing")
        summary = analyze_history(search, search.next_iteration()).summary
        run_status().result("The findings are under Artifacts.", "")
        return summary


@workspace_flow
def propose(workspace: str | Path = "") -> list[str]:
    """Has the proposer write one iteration's candidates, which are left pending. Returns their names.

    If nothing has a score yet, it evaluates first, so that no proposer is paid to work without evidence.

    Args:
        workspace: The workspace's folder as an absolute path, or its remote as s3://BUCKET/PREFIX.
    """
    with open_search(workspace) as (search, _):
        run_status().stage("evaluating", 0, 0.5)
        iteration = search.begin_single_iteration(partial(evaluate_pending, search))
        run_status().stage(f"iteration {iteration}", 0.5)
        findings = analyze_history(search, iteration)
        names = propose_candidates(search, findings, iteration, iteration)
        run_status().result(f"Proposed {', '.join(names) or 'nothing'}.", f"{len(names)} proposed")
        return names
