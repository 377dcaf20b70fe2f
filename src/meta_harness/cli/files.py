"""The commands that write results to files, and `import`, which reads trajectories from them."""

import os
import sys
import tempfile
from pathlib import Path

import click

from meta_harness.errors import InputError


@click.command()
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path), required=False)
@click.pass_obj
def report(root: Path, out: Path | None) -> None:
    """Write the search as one self-contained HTML file.

    OUT is replaced if it exists. Default: report.html in the workspace; if that is read-only, here or in
    the temporary folder.
    """
    from meta_harness.cli.console import say
    from meta_harness.errors import InputError
    from meta_harness.viewer.report import write_report
    from meta_harness.workspace import Workspace

    if out is None:
        writable = (folder for folder in (root, Path()) if os.access(folder, os.W_OK))
        out = (next(writable, None) or Path(tempfile.mkdtemp())) / "report.html"
    if not out.parent.is_dir():
        raise InputError(f"There is no folder {out.parent}.")
    with Workspace(root).analysis():
        pass  # Opening it registers edited harnesses as unscored, and moves damaged files away.
    pages = write_report(root, out)
    say(f"Wrote {out}: {pages} pages, {out.stat().st_size / 1e6:.1f} MB.")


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
    from meta_harness.traces import export_traces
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


@export.command()
@click.argument("name")
@click.option(
    "--no-merge", is_flag=True, help="Diff against the candidate's baseline, even after a conflict."
)
@click.pass_obj
def patch(root: Path, name: str, no_merge: bool) -> None:
    """Print a candidate's changes to the app, as a diff that `git apply` takes.

    They are merged with whatever you have changed since its baseline. Exit status 1 for a conflict.
    """
    from meta_harness.cli.console import print_source, say
    from meta_harness.workspace import Workspace

    found = Workspace(root).export_patch(name, merge=not no_merge)
    if sys.stdout.isatty():
        print_source(found.diff.decode(errors="replace"), "diff")
    else:
        click.echo(found.diff, nl=False)
    for note in found.notes:
        say(note, stderr=True)


@export.command()
@click.argument("name")
@click.option("--branch", "branch_name", metavar="BRANCH", help="Default: meta-harness/NAME.")
@click.pass_obj
def branch(root: Path, name: str, branch_name: str | None) -> None:
    """Commit a candidate's changes on a new branch of the app, with a pull request's text.

    The branch starts at HEAD. Your working tree, index and other branches stay as they are.
    """
    from meta_harness.cli.console import say
    from meta_harness.workspace import Workspace

    made = Workspace(root).export_branch(name, branch_name)
    say(f"Committed {name} as {made.commit[:10]} on the new branch {made.name}.")
    for note in made.notes:
        say(note, stderr=True)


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
    from meta_harness.traces import import_traces
    from meta_harness.workspace import Workspace

    counts = import_traces(Workspace(root), paths, outcome)
    noted = {"already there": counts.known, "given a new outcome": counts.corrected}
    others = "".join(f", {count:,} {what}" for what, count in noted.items() if count)
    say(f"Imported {counts.added:,} {'trajectory' if counts.added == 1 else 'trajectories'}{others}.")
    if counts.without_outcome:
        say(f"No outcome is stated for {counts.without_outcome:,}. To give one, repeat with --outcome.")
    if counts.refused:
        shown = "\n".join(counts.refused[:_REFUSALS_SHOWN])
        raise InputError(f"Left out {len(counts.refused):,}. Mend or remove each, and import again.\n{shown}")
