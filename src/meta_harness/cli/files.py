"""The commands that write results to files, and `import`, which reads trajectories from them."""

import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from meta_harness.core.text import counted
from meta_harness.errors import InputError

if TYPE_CHECKING:
    from meta_harness.traces.imports import ImportCounts
    from meta_harness.traces.samples import SampleCounts, Trust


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


@click.command()
@click.argument("folder", metavar="[DIR]", type=click.Path(file_okay=False, path_type=Path), required=False)
@click.option("--force", is_flag=True, help="Replace a copy that differs.")
def skill(folder: Path | None, force: bool) -> None:
    """Print the skill with which your coding agent sets up and drives a search, or install it in DIR.

    DIR is your agent's folder of skills, such as .claude/skills or .agents/skills.
    """
    from meta_harness.cli.console import say
    from meta_harness.core.resources import resource

    text = resource("data", "skills", "meta-harness", "SKILL.md").read_bytes()
    if folder is None:
        click.echo(text, nl=False)
        return
    target = folder / "meta-harness" / "SKILL.md"
    if target.exists() and target.read_bytes() != text and not force:
        raise InputError(f"{target} was edited, or is of another version. Pass --force to replace it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(text)
    say(f"Wrote {target}.")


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
    from meta_harness.traces.exports import export_traces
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
@click.argument("out", type=click.Path(path_type=Path))
@click.pass_obj
def harbor(root: Path, name: str, out: Path) -> None:
    """Write a terminal agent to the new folder OUT, for `harbor run --agent OUT:Agent`."""
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.release.harbor import export_for_harbor
    from meta_harness.workspace import Workspace

    for note in export_for_harbor(Workspace(root), name, out, TerminalObserver()):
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
@click.option("--score", metavar="NAME", help="The score that says whether a trace passed.")
@click.option("--pass-at", type=float, metavar="X", help="The lowest score that passes. Default: 1.")
@click.option(
    "--samples",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Store nothing, and write a new .jsonl file of samples for `init`. Needs no workspace.",
)
@click.option("--add-samples", is_flag=True, help="Also add the labelled inputs to train and search.")
@click.option(
    "--trust-answers",
    type=click.Choice(["passed", "all"]),
    help="Take the model's answer for the label: of traces that passed, or of all that did not fail.",
)
@click.pass_obj
def import_(
    root: Path,
    paths: tuple[Path, ...],
    outcome: str | None,
    score: str | None,
    pass_at: float | None,
    samples: Path | None,
    add_samples: bool,
    trust_answers: "Trust",
) -> None:
    """Read traces as evidence for the proposer, or as samples.

    PATH is a file or a folder: ATIF, Harbor jobs, chat JSON Lines, OpenTelemetry GenAI spans, or the exports
    of Langfuse or Inspect.
    """
    if samples and add_samples:
        raise InputError("Give --samples for a file, or --add-samples for this workspace, but not both.")
    if trust_answers and not (samples or add_samples):
        raise InputError("--trust-answers goes with --samples or --add-samples.")

    from meta_harness.cli.console import say
    from meta_harness.inputs.traces.read import TraceReader
    from meta_harness.traces import samples as trace_samples
    from meta_harness.traces.imports import import_traces
    from meta_harness.workspace import Workspace

    reader = TraceReader(paths, outcome, score, pass_at)
    if samples:
        made = trace_samples.write_samples(reader, samples, trust_answers)
        _say_samples(f"Wrote {made.samples:,} to {samples}" if made.samples else "Wrote none", made)
    else:
        workspace, found = Workspace(root), list(reader) if add_samples else reader
        _say_imported(import_traces(workspace, found), sorted(reader.score_names))
        if add_samples:
            made = trace_samples.add_samples(workspace, found, trust_answers)
            _say_samples(f"Added {made.samples:,}, which join the data when the next search begins", made)
    for missing, trials in reader.incomplete.items():
        say(f"In {counted(len(trials), 'Harbor trial')}, such as {trials[0].name}, there is {missing}.")
    if score and score not in reader.score_names and not reader.refused:
        names = ", ".join(map(repr, sorted(reader.score_names)[:_REFUSALS_SHOWN])) or "none"
        raise InputError(f"No trace has the score {score!r}. Scores found: {names}.")
    if reader.refused:
        shown = "\n".join(reader.refused[:_REFUSALS_SHOWN])
        raise InputError(f"Left out {len(reader.refused):,}. Mend or remove each, and import again.\n{shown}")


def _say_imported(counts: "ImportCounts", scores: list[str]) -> None:
    from meta_harness.cli.console import say

    noted = {
        "already there": counts.known,
        "brought up to date": counts.corrected,
        "erased before": counts.erased,
    }
    others = "".join(f", {count:,} {what}" for what, count in noted.items() if count)
    say(f"Imported {counts.added:,} {'trajectory' if counts.added == 1 else 'trajectories'}{others}.")
    if counts.without_outcome:
        names = ", ".join(map(repr, scores[:_REFUSALS_SHOWN]))
        ways = f"--outcome, or with --score and one of {names}" if scores else "--outcome"
        say(f"No outcome is stated for {counts.without_outcome:,}. To give one, repeat with {ways}.")
    if counts.without_trace:
        say(f"The scores of {counts.without_trace:,} more were left out: import them with their traces.")


def _say_samples(done: str, made: "SampleCounts") -> None:
    from meta_harness.cli.console import say

    say(f"Samples: {done}.")
    if made.from_answers:
        say(f"The label of {made.from_answers:,} is a model's answer.")
    if made.unlabelled:
        say(
            f"No label is known for {made.unlabelled:,}. Fill in `label` in the file that --samples writes, "
            "or take the model's answers with --trust-answers."
        )
    for reason, count in made.left_out.items():
        say(f"Left out {count:,} {reason}.")
