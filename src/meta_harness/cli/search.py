"""The commands that evaluate, search and test, and `doctor`, which checks that they can."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meta_harness.cli.results import json_option
from meta_harness.errors import BudgetExhaustedError, IncompleteError
from meta_harness.records import BASELINE

if TYPE_CHECKING:
    from meta_harness.search import Search

_DEMO_ITERATIONS = 3


@click.command("eval")
@click.argument("harness", metavar="FILE_OR_NAME")
@click.option("--json", "as_json", is_flag=True, help="Print the result as a JSON object.")
@click.pass_obj
def evaluate_command(root: Path, harness: str, as_json: bool) -> None:
    """Score a harness on the search split.

    A file is registered under its stem, and a folder that holds harness.py under its name. Samples that
    it has been scored on already are not run again.
    """
    from meta_harness.analysis.formatting import describe_result
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.workspace import Workspace, score

    result = score(Workspace(root, TerminalObserver()), harness)
    if as_json:
        click.echo(json.dumps(result))
    else:
        say(describe_result(result))


@click.command()
@click.option(
    "--iterations", type=click.IntRange(min=0), help="Iterations that the workspace should have in all."
)
@click.option("--more", type=click.IntRange(min=0), help="Iterations beyond those that it has.")
@click.option("--dry-run", is_flag=True, help="Estimate the cost, and call no model.")
@click.pass_obj
def search(root: Path, iterations: int | None, more: int | None, dry_run: bool) -> None:
    """Search for better harnesses. Run it again to resume."""
    if dry_run:
        _print_estimate(root, iterations, more)
    else:
        _search(root, iterations, more)


@click.command()
@click.argument("folder", metavar="[DIR]", type=click.Path(path_type=Path), default="demo")
@click.pass_obj
def demo(root: Path, folder: Path) -> None:
    """Run a whole search on the bundled task: free, with no key."""
    from meta_harness.cli.console import say
    from meta_harness.core.config import CONFIG_NAME, load_config
    from meta_harness.errors import InputError
    from meta_harness.scaffold.examples import create_example

    folder = root / folder
    if not (folder / CONFIG_NAME).exists():
        create_example(folder, "tickets", free=True)
    config = load_config(folder)
    if (config.model.provider, config.proposer.kind) != ("local", "rules"):
        raise InputError(
            f"{folder} is a workspace that may spend money, which `demo` never does. "
            "Name another folder, or run `search` there."
        )
    say(f"Searching in {folder} with a small local model and the rule-based proposer: free.", stderr=True)
    _search(folder, _DEMO_ITERATIONS, None)


def _search(root: Path, iterations: int | None, more: int | None) -> None:
    from meta_harness.cli.console import TerminalObserver, invocation
    from meta_harness.flows.server_process import start_early
    from meta_harness.workspace import Workspace

    workspace = Workspace(root, TerminalObserver())
    start_early(workspace.layout)
    with workspace.open(command="search", labels=True) as search:
        plan = search.plan(iterations, more)
        plan.check()
        try:
            _run_flow(search, iterations, more)
        except KeyboardInterrupt:
            # The total, because repeating `--more` would count from wherever this run stopped.
            resume = f"{invocation(root)} search --iterations {plan.target}"
            raise IncompleteError(f"Interrupted. Finished work is kept; resume with: {resume}") from None
        except (BudgetExhaustedError, IncompleteError):
            _print_summary(search, root)
            raise
        _print_summary(search, root)


def _run_flow(search: "Search", iterations: int | None, more: int | None) -> None:
    """Evaluates what is pending until Prefect is ready, then goes on as a flow."""
    # A cluster's tasks belong to the flow, and so do hours of waiting for batches.
    waiting = [] if search.evaluator.cluster or search.evaluator.waves else search.pending()
    # The terminal shows the observer's notes; Prefect's log goes to its server only.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from meta_harness.flows.embedded import prefect_server

    with prefect_server(search.project.layout) as ready:
        from meta_harness.flows.search import continue_as_flow

        while waiting and not ready.done():
            search.evaluate(waiting.pop(0))
        if not ready.done():
            search.observer.note("Waiting for the embedded Prefect server to start.")
        ready.result()
        continue_as_flow(search, iterations, more)


def _print_summary(search: "Search", root: Path) -> None:
    from meta_harness.analysis.formatting import SCORE_HEADERS, dollars, goal, score_cells
    from meta_harness.cli.console import invocation, print_table, say

    rows = search.results.analysis.named("standing", control=search.project.domain.control)
    if not rows:
        return
    roles = {row["role"]: row["candidate"] for row in rows}
    say(
        f"\nSearch split, {rows[0]['n']} samples; score is {search.project.config.metric_name()}",
        style="bold",
    )
    print_table(["", *SCORE_HEADERS], [[row["role"], *score_cells(row)] for row in rows])
    if sentence := goal(search.project.config.objective):
        say(f"\n{sentence}")
    say(f"\nThis run spent {dollars(search.budget.spent_usd)} and {search.budget.spent_tokens:,} tokens.")
    say("The search chose on these samples, so only the sealed test shows whether a gain is real.\n")

    steps = {"test": "score the finalists on the test split"}
    if "best" in roles:
        steps[f"show {roles['best']}"] = "read the best candidate"
        if search.project.config.app and roles["best"] != BASELINE:
            steps[f"export patch {roles['best']}"] = "print its changes, for `git apply`"
        if search.project.config.task.domain == "terminal":
            steps[f"export harbor {roles['best']} winner"] = "make it an agent for `harbor run`"
    else:
        say("No candidate runs and meets the constraints yet.")
    if search.project.domain.control and not search.project.config.app and "no-model control" not in roles:
        steps[f"eval {search.project.domain.control}"] = "see what no model at all scores"
    steps["search --more 3"] = "go on"
    prefix = invocation(root)
    width = max(map(len, steps))
    say("Next:", style="bold")
    for command, purpose in steps.items():
        say(f"  {prefix} {command:{width}}  # {purpose}")


def _print_estimate(root: Path, iterations: int | None, more: int | None) -> None:
    from meta_harness.analysis.formatting import dollars
    from meta_harness.cli.console import print_table, say
    from meta_harness.estimate import estimate
    from meta_harness.workspace import Workspace

    with Workspace(root).open(quick=True) as search:
        items = estimate(search, search.plan(iterations, more))
    low, likely = sum(item.low_usd for item in items), sum(item.likely_usd for item in items)
    rows = [
        [
            item.what,
            f"{dollars(item.low_usd)} to {dollars(item.likely_usd)}",
            dollars(item.high_usd),
            item.basis,
        ]
        for item in items
    ]
    print_table(["work", "likely", "at its limits", "based on"], rows)
    cap = search.project.config.budget.usd
    estimated = f"{dollars(low)} to {dollars(likely)}"
    say(f"\nEstimated cost: {estimated}. The run stops at its budget of {dollars(cap)}.")
    say("A proposal can be dearer than any so far; calls that are cached already cost nothing.")
    if likely > cap:
        say("That may come first; running it again then resumes. Raise [budget] usd to avoid the stop.")
    say("No model was called.")


@click.command()
@click.argument("names", metavar="[FILE_OR_NAME]...", nargs=-1)
@click.option(
    "--against",
    metavar="FILE_OR_NAME",
    help="The incumbent. Default: the live release, or else the best seed.",
)
@json_option
@click.pass_obj
def test(root: Path, names: tuple[str, ...], against: str | None, as_json: bool) -> None:
    """Score the finalists against the incumbent on the sealed test split.

    The default finalists are up to three leaders of the search. The first is judged least strictly, and
    the first look less strictly than later ones, so test when the search is over.
    """
    from meta_harness.analysis.formatting import interval, percent, wear_text
    from meta_harness.cli.console import TerminalObserver, print_pass_k, print_table, say
    from meta_harness.core.text import counted
    from meta_harness.workspace import Workspace

    with Workspace(root, TerminalObserver()).open(command="test") as search:
        look, rows = search.test(names, against)
        wear = search.results.analysis.named("wear")[0]
    if as_json:
        click.echo(
            json.dumps({"look": look.number, "incumbent": look.incumbent, "results": rows, "wear": wear})
        )
        return
    again = " (shown again, at no cost)" if look.repeated else ""
    say(
        f"Sealed test, look {look.number}{again}; score is {search.project.config.metric_name()}",
        style="bold",
    )
    print_table(
        ["split", "candidate", "samples", "score", "95% interval", "gain in points", "verdict"],
        [
            [r["split"], r["candidate"], r["n"], percent(r["score"]), interval(r), *_judgement(r)]
            for r in rows
        ],
    )
    print_pass_k(rows, search.project.config.search.repeats)
    if look.finalists:
        say(
            f"\nGains are paired with {look.incumbent}; their intervals allow for "
            f"{counted(len(look.finalists), 'finalist')}{' and repeated testing' * (look.number > 1)}.\n"
            f"{wear_text(wear)}"
        )
    else:
        say(f"\nNo candidate challenges {look.incumbent} yet. Go on with `search`.")


def _judgement(row: dict[str, Any]) -> list[str]:
    from meta_harness.analysis.formatting import points, verdict_text

    if row["verdict"] is None:
        return ["", "the incumbent"]
    return [points(row["gain"], row["gain_low"], row["gain_high"], ""), verdict_text(row)]


@click.command("transfer")
@click.argument("names", metavar="[FILE_OR_NAME]...", nargs=-1)
@click.option(
    "--model", "models", metavar="NAME", multiple=True, help="Only this [transfer.NAME]. Repeatable."
)
@json_option
@click.pass_obj
def transfer_command(root: Path, names: tuple[str, ...], models: tuple[str, ...], as_json: bool) -> None:
    """Score the frontier, or the named candidates, under other base models.

    Each [transfer.NAME] table names a model. Scores are on the search split, and stay out of the leaderboard.
    """
    from meta_harness.analysis.formatting import SCORE_HEADERS, dollars, score_cells
    from meta_harness.cli.console import TerminalObserver, print_table, say
    from meta_harness.workspace import Workspace

    with Workspace(root, TerminalObserver()).open(command="transfer") as search:
        rows = search.transfer(names, models)
        spent_usd = search.budget.spent_usd
    if as_json:
        click.echo(json.dumps({"results": rows, "spent_usd": spent_usd}))
        return
    say(f"Transfer, on the search split; score is {search.project.config.metric_name()}", style="bold")
    print_table(
        ["model", *SCORE_HEADERS, "no answer"],
        [[f"{r['transfer'] or '[model]'}: {r['model']}", *score_cells(r), r["faults"]] for r in rows],
    )
    say(f"\nSpent {dollars(spent_usd)}. The search chose on these samples, so the scores flatter.")


@click.command()
@click.option("--call", is_flag=True, help="Also make one short call to the model, which may cost a little.")
@click.pass_obj
def doctor(root: Path, call: bool) -> None:
    """Check the sandbox, settings, data, keys and prices before a search. Repairs a damaged store."""
    from meta_harness.cli.console import say
    from meta_harness.diagnosis import diagnose

    healthy = True
    for finding in diagnose(root, call=call):
        healthy &= finding.ok
        mark, style = ("ok  ", "") if finding.ok else ("FAIL", "red")
        say(f"{mark}  {finding.subject:9} {finding.text}", style=style)
    if not healthy:
        sys.exit(1)
