"""The `test` command."""

import json
from pathlib import Path
from typing import Any

import click

from meta_harness.cli.look import json_option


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
    each new look makes later verdicts stricter, so test once, when the search is over.
    """
    from meta_harness.analysis.formatting import interval, percent
    from meta_harness.cli.console import TerminalObserver, print_table, say
    from meta_harness.workspace import Workspace

    with Workspace(root, TerminalObserver()).open() as search:
        look, rows = search.test(names, against)
    if as_json:
        click.echo(json.dumps({"look": look.number, "incumbent": look.incumbent, "results": rows}))
        return
    again = " (shown again, at no cost)" if look.repeated else ""
    say(
        f"Sealed test, look {look.number}{again}; score is {search.project.config.objective.metric}",
        style="bold",
    )
    print_table(
        ["split", "candidate", "samples", "score", "95% interval", "gain in points", "verdict"],
        [
            [r["split"], r["candidate"], r["n"], percent(r["score"]), interval(r), *_judgement(r)]
            for r in rows
        ],
    )
    if look.finalists:
        say(
            f"\nGains are paired with {look.incumbent}; their intervals allow for "
            f"{len(look.finalists)} finalist(s) and {look.number - 1} earlier look(s). "
            "Testing other candidates on these samples will be stricter."
        )
    else:
        say(f"\nNo candidate challenges {look.incumbent} yet. Go on with `search`.")


def _judgement(row: dict[str, Any]) -> list[str]:
    if row["verdict"] is None:
        return ["", "the incumbent"]
    gain = f"{100 * row['gain']:+.1f} ({100 * row['gain_low']:+.1f} to {100 * row['gain_high']:+.1f})"
    if row["samples_needed"]:
        return [gain, f"cannot tell with this many samples, about {row['samples_needed']:,} needed"]
    return [gain, ": ".join(filter(None, [row["verdict"], row["veto"]]))]
