"""The `doctor` command."""

import sys
from pathlib import Path

import click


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
