"""The `import` command."""

from pathlib import Path

import click

from meta_harness.errors import InputError

_REFUSALS_SHOWN = 20


@click.command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--outcome", type=click.Choice(["failed", "passed"]), help="For the trajectories that state no score."
)
@click.pass_obj
def import_(root: Path, paths: tuple[Path, ...], outcome: str | None) -> None:
    """Read ATIF files, folders of them, and Harbor jobs, as evidence for the proposer."""
    from meta_harness.cli.console import say
    from meta_harness.traces.importing import import_traces
    from meta_harness.workspace import Workspace

    tally = import_traces(Workspace(root), paths, outcome)
    counts = {"already there": tally.known, "given a new outcome": tally.corrected}
    others = "".join(f", {count:,} {words}" for words, count in counts.items() if count)
    say(f"Imported {tally.added:,} {'trajectory' if tally.added == 1 else 'trajectories'}{others}.")
    if tally.without_outcome:
        say(f"No outcome is stated for {tally.without_outcome:,}. To give one, repeat with --outcome.")
    if tally.refused:
        shown = "\n".join(tally.refused[:_REFUSALS_SHOWN])
        raise InputError(f"Left out {len(tally.refused):,}. Mend or remove each, and import again.\n{shown}")
