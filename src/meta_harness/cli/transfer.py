"""The `transfer` command."""

import json
from pathlib import Path

import click

from meta_harness.cli.look import json_option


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

    with Workspace(root, TerminalObserver()).open() as search:
        rows = search.transfer(names, models)
        spent_usd = search.budget.spent_usd
    if as_json:
        click.echo(json.dumps({"results": rows, "spent_usd": spent_usd}))
        return
    say(f"Transfer, on the search split; score is {search.project.config.objective.metric}", style="bold")
    print_table(
        ["model", *SCORE_HEADERS, "no answer"],
        [[f"{r['transfer'] or '[model]'}: {r['model']}", *score_cells(r), r["faults"]] for r in rows],
    )
    say(f"\nSpent {dollars(spent_usd)}. The search chose on these samples, so the scores flatter.")
