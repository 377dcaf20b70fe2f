"""The `export` commands."""

from pathlib import Path

import click


@click.group()
def export() -> None:
    """Write results in forms that other tools read."""


@export.command()
@click.argument("out", type=click.Path(path_type=Path))
@click.option(
    "--format",
    type=click.Choice(["atif", "jsonl"]),
    default="atif",
    help="atif (default): a folder with an ATIF 1.8 file for each trial. jsonl: a file with a line for each.",
)
@click.option(
    "--candidate", metavar="NAME", multiple=True, help="Only this candidate. Repeat it for several."
)
@click.option(
    "--split",
    metavar="NAME",
    multiple=True,
    help="Default: search. A sealed split is exported only if named.",
)
@click.pass_obj
def traces(root: Path, out: Path, format: str, candidate: tuple[str, ...], split: tuple[str, ...]) -> None:
    """Write the trajectories of scored trials to OUT, which must not exist yet."""
    from meta_harness.cli.console import say
    from meta_harness.traces.export import export_traces
    from meta_harness.workspace import Workspace

    count = export_traces(Workspace(root), out, format=format, candidates=candidate, splits=split)
    say(f"Wrote {count:,} {'trajectory' if count == 1 else 'trajectories'} to {out}.")
    if set(split) - {"search"}:
        say("They hold sealed samples and their answers. Keep them away from the proposer.", stderr=True)


@export.command()
@click.argument("name")
@click.argument("out", type=click.Path(path_type=Path))
@click.pass_obj
def harness(root: Path, name: str, out: Path) -> None:
    """Write a candidate to the new folder OUT, to run without meta-harness.

    The live candidate is written as it was released, and any other with the present data and model.
    """
    from meta_harness.cli.console import say
    from meta_harness.release.export import export_harness
    from meta_harness.workspace import Workspace

    for note in export_harness(Workspace(root), name, out):
        say(note)
