"""The commands that evaluate and search."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from meta_harness.errors import BudgetExhaustedError, IncompleteError

if TYPE_CHECKING:
    from meta_harness.search import Search

_DEMO_ITERATIONS = 3


@click.command("eval")
@click.argument("harness", metavar="FILE_OR_NAME")
@click.option("--json", "as_json", is_flag=True, help="Print the result as a JSON object.")
@click.pass_obj
def evaluate_command(root: Path, harness: str, as_json: bool) -> None:
    """Score a harness on the search split.

    A file is registered under its stem. Samples that it has been scored on already are not run again.
    """
    from meta_harness.analysis.formatting import result_line
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.workspace import Workspace

    with Workspace(root, TerminalObserver()).open() as search:
        result = search.score(harness)
        if as_json:
            click.echo(json.dumps(result))
        else:
            say(result_line(search.results.analysis, result["candidate"]))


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
    from meta_harness.cli.closing import print_closing
    from meta_harness.cli.console import TerminalObserver, invocation
    from meta_harness.workspace import Workspace

    with Workspace(root, TerminalObserver()).open(labels=True) as search:
        plan = search.plan(iterations, more)
        plan.check()
        try:
            _run_flow(search, iterations, more)
        except KeyboardInterrupt:
            # The total, because repeating `--more` would count from wherever this run stopped.
            resume = f"{invocation(root)} search --iterations {plan.target}"
            raise IncompleteError(f"Interrupted. Finished work is kept; resume with: {resume}") from None
        except (BudgetExhaustedError, IncompleteError):
            print_closing(search, root)
            raise
        print_closing(search, root)


def _run_flow(search: "Search", iterations: int | None, more: int | None) -> None:
    """Evaluates what is pending until Prefect is ready, then goes on as a flow."""
    # A cluster's tasks belong to the flow, so its evaluations wait for that.
    waiting = [] if search.evaluator.cluster else search.pending()
    # The terminal has its own account of the run; Prefect's log goes to its server only.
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
