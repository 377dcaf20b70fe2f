"""The commands that keep a workspace tidy over time."""

from pathlib import Path

import click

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
        more = f" and {len(done.children) - _NAMED:,} more" * (len(done.children) > _NAMED)
        say(f"Made from it, and still in the running: {', '.join(done.children[:_NAMED])}{more}.")
    if done.can_roll_back and not undo:
        say("It is an earlier release, and `rollback` can still make it live.")
