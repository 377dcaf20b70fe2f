"""The commands that keep a workspace tidy over time."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from meta_harness.cli.results import json_option
from meta_harness.core.text import some

_NAMED = 10
dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")


@click.command()
@click.argument("name")
@click.option("--reason", metavar="TEXT", help="Why. It is recorded, and the proposer is told.")
@click.option("--undo", is_flag=True, help="Put it back in the running.")
@dry_run_option
@click.pass_obj
def drop(root: Path, name: str, reason: str | None, undo: bool, dry_run: bool) -> None:
    """Take a candidate out of the running, and keep its record.

    It is no longer ranked, scored, built on, tested or promoted. A running search need not stop.
    """
    from meta_harness.cli.console import say
    from meta_harness.workspace import Workspace

    done = Workspace(root).drop(name, reason, undo=undo, dry_run=dry_run)
    verb = "would be" if dry_run else "is"
    if not done.changed:
        say(f"{name} is not dropped." if undo else f"{name} is dropped already.")
        return
    say(f"{name} {verb} back in the running." if undo else f"{name} {verb} dropped; --undo puts it back.")
    say(f"The leader {verb} {done.leader}." if done.leader else "No candidate leads.")
    if done.children and not undo:
        say(f"Made from it, and still in the running: {some(done.children, _NAMED)}.")
    if done.can_roll_back and not undo:
        say("It is an earlier release, and `rollback` can still make it live.")


@click.command()
@click.option(
    "--keep-days",
    type=click.FloatRange(min=0),
    metavar="DAYS",
    help="Keep what was superseded or used within this many days. Default: [store] keep_days.",
)
@click.option(
    "--shared", is_flag=True, help="Also the apps' environments that none of your workspaces has used."
)
@dry_run_option
@json_option
@click.pass_obj
def prune(root: Path, keep_days: float | None, shared: bool, dry_run: bool, as_json: bool) -> None:
    """Free the space of what no result, release or lineage needs.

    Scores, spend, verdicts and candidates stay, and so do the cached replies of current results.
    """
    from meta_harness.analysis.formatting import size
    from meta_harness.cli.console import print_table, say
    from meta_harness.workspace import Workspace

    workspace = Workspace(root)
    done = workspace.prune(dry_run=dry_run, keep_days=keep_days, shared=shared)
    if as_json:
        click.echo(json.dumps(asdict(done) | {"bytes": done.bytes, "dry_run": dry_run}))
        return
    if done.kinds:
        print_table(["kind", "count", "size"], [[k.kind, f"{k.count:,}", size(k.bytes)] for k in done.kinds])
        say(f"\n{'It would free' if dry_run else 'Freed'} {size(done.bytes)}.")
    else:
        say("There is nothing to free.")
    for note in done.notes:
        say(note)
    if days := workspace.config.store.keep_days if keep_days is None else 0:
        say(f"What was superseded in the last {days:g} days stays; --keep-days changes that.")


@click.command()
@click.option(
    "--person", "people", metavar="ID", multiple=True, help="The identifier sent with their requests."
)
@click.option(
    "--request", "request_ids", metavar="ID", multiple=True, help="The id of one of their requests."
)
@click.option(
    "--words", metavar="TEXT", multiple=True, help="What only they would write, such as an e-mail address."
)
@dry_run_option
@json_option
@click.pass_obj
def erase(
    root: Path,
    people: tuple[str, ...],
    request_ids: tuple[str, ...],
    words: tuple[str, ...],
    dry_run: bool,
    as_json: bool,
) -> None:
    """Erase one person's traces for good, the cache included. Each option can be repeated.

    Exit status 1 if something had to stay: each such place is named, with what to do.
    """
    from meta_harness.cli.console import print_table, say
    from meta_harness.erasure.request import Subject
    from meta_harness.errors import IncompleteError
    from meta_harness.evaluation.project import Project
    from meta_harness.remote.erasing import erase_everywhere

    done = erase_everywhere(Project(root), Subject(people, request_ids, words), dry_run=dry_run)
    if as_json:
        click.echo(json.dumps(asdict(done) | {"dry_run": dry_run}))
    else:
        if done.counts:
            heading = "would be erased" if dry_run else "erased"
            print_table([heading, "count"], [[kind, f"{count:,}"] for kind, count in done.counts.items()])
        else:
            say("There is nothing to erase.")
        for line in (*done.notes, *(f"Left: {each}" for each in done.left)):
            say(line)
        if done.counts and not dry_run:
            say("Out of reach: exports, reports, backups, and the logs of your model's provider.")
    if done.left and not dry_run:
        raise IncompleteError("Some of it had to stay.")
