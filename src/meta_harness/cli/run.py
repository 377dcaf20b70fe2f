"""The commands that evaluate and search."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from meta_harness.errors import BudgetExhaustedError, IncompleteError

if TYPE_CHECKING:
    from meta_harness.evaluation.run import Run

_DEMO_ITERATIONS = 3


@click.command("eval")
@click.argument("harness", metavar="FILE_OR_NAME")
@click.option("--json", "as_json", is_flag=True, help="Print the result as a JSON object.")
@click.pass_obj
def evaluate_command(root: Path, harness: str, as_json: bool) -> None:
    """Score a harness on the search split.

    A file is registered under its stem. Samples that it has been scored on already are not run again.
    """
    from meta_harness.analysis.session import STANDINGS
    from meta_harness.analysis.words import result_line
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.evaluation.evaluate import evaluate
    from meta_harness.evaluation.registry import resolve
    from meta_harness.evaluation.run import Run
    from meta_harness.evaluation.standings import record_standings
    from meta_harness.workspace import Workspace

    with Run(Workspace(root), TerminalObserver()) as run:
        candidate = resolve(run, harness)
        run.wait(evaluate(run, candidate))
        run.analysis.keep(*STANDINGS)
        record_standings(run)
        if as_json:
            result = run.analysis.named("result", candidate=candidate.name)[0]
            click.echo(json.dumps({**result, "spent_usd": run.budget.spent_usd}))
        else:
            say(result_line(run.analysis, candidate.name))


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
        from meta_harness.cli.estimate import print_estimate

        print_estimate(root, iterations, more)
    else:
        _search(root, iterations, more)


@click.command()
@click.argument("folder", metavar="[DIR]", type=click.Path(path_type=Path), default="demo")
@click.pass_obj
def demo(root: Path, folder: Path) -> None:
    """Run a whole search on the bundled task: free, with no key."""
    from meta_harness.cli.console import say
    from meta_harness.config import CONFIG_NAME, load_config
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
    from meta_harness.cli.closing import print_closing
    from meta_harness.cli.console import TerminalObserver, invocation
    from meta_harness.evaluation.run import Run
    from meta_harness.search import Plan
    from meta_harness.workspace import Workspace

    with Run(Workspace(root), TerminalObserver()) as run:
        plan = Plan(run, iterations, more)
        run.join_labels()
        plan.check()
        try:
            _run_flow(run, iterations, more)
        except KeyboardInterrupt:
            # The total, because repeating `--more` would count from wherever this run stopped.
            resume = f"{invocation(root)} search --iterations {plan.target}"
            raise IncompleteError(f"Interrupted. Finished work is kept; resume with: {resume}") from None
        except (BudgetExhaustedError, IncompleteError):
            print_closing(run, root)
            raise
        print_closing(run, root)


def _run_flow(run: "Run", iterations: int | None, more: int | None) -> None:
    """Evaluates what is pending until Prefect is ready, then hands the run to the flow."""
    from meta_harness.search import evaluate_candidate, pending

    # A cluster's tasks belong to the flow, so its evaluations wait for that.
    waiting = [] if run.cluster else pending(run)
    # The terminal has its own account of the run; Prefect's log goes to its server only.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from meta_harness.flows.embedded import prefect_server

    with prefect_server(run.workspace.layout) as ready:
        from meta_harness.flows.runs import lent_run
        from meta_harness.flows.search import search as search_flow

        while waiting and not ready.done():
            evaluate_candidate(run, waiting.pop(0))
        if not ready.done():
            run.observer.note("Waiting for the embedded Prefect server to start.")
        ready.result()
        lent = lent_run.set(run)
        try:
            search_flow(str(run.workspace.root), iterations, more)
        finally:
            lent_run.reset(lent)
