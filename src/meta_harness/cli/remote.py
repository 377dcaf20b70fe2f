"""`push`, `pull` and `lease`."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from meta_harness.errors import InputError, MetaHarnessError

if TYPE_CHECKING:
    from meta_harness.remote import Synced

_STORE_ONLY = click.option(
    "--store-only", is_flag=True, help="Leave out the settings, data and app, as where git brings them."
)


@click.command()
@click.argument("url", required=False)
@_STORE_ONLY
@click.pass_obj
def push(root: Path, url: str | None, store_only: bool) -> None:
    """Send what is new to the remote, having merged what is new there.

    URL is s3://BUCKET/PREFIX. Default: `[store] remote`, or the last one used.
    """
    from meta_harness import remote
    from meta_harness.cli.console import TerminalObserver

    synced = remote.push(root, url, files=not store_only, observer=TerminalObserver())
    _report(root, synced, f"Pushed {{}} to {synced.url}.", f"{synced.url} is up to date.")


@click.command()
@click.argument("url", required=False)
@_STORE_ONLY
@click.option("--join", is_flag=True, help="Merge with the remote of another workspace for the same task.")
@click.pass_obj
def pull(root: Path, url: str | None, store_only: bool, join: bool) -> None:
    """Merge what is new on the remote, or fill an empty folder from it.

    URL is s3://BUCKET/PREFIX. Default: `[store] remote`, or the last one used.
    """
    from meta_harness import remote
    from meta_harness.cli.console import TerminalObserver
    from meta_harness.evaluation.project import Project

    synced = remote.pull(root, url, files=not store_only, join=join, observer=TerminalObserver())
    if synced.files:
        # For clients of catalog.duckdb. Whatever is wrong with the settings, the next command says so.
        with suppress(MetaHarnessError):
            Project(root).analysis(register_edits=False).close()
    _report(root, synced, f"Pulled {{}} from {synced.url}.", "The workspace is up to date.")


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@click.option("--url", metavar="URL", help="The remote. Default: the workspace's.")
@click.option("--wait", "wait_s", type=click.FloatRange(0), default=0, metavar="SECONDS", help="For a turn.")
@click.pass_obj
def lease(root: Path, command: tuple[str, ...], url: str | None, wait_s: float) -> None:
    """Run COMMAND while holding the remote's lease, so that machines take turns. Exits as it does."""
    import subprocess

    from meta_harness import remote
    from meta_harness.cli.console import TerminalObserver, say

    with remote.lease(url or root, wait_s=wait_s, observer=TerminalObserver()) as held:
        try:
            process = subprocess.Popen(command)
        except OSError as error:
            raise InputError(f"Cannot run `{command[0]}`: {error.strerror}.") from None
        try:
            status = process.wait()
        finally:
            process.terminate()
            process.wait()
    if held.lost:
        say("The lease ran out meanwhile, and another took it. The next push merges both.", stderr=True)
    sys.exit(status if status >= 0 else 128 - status)


def _report(root: Path, synced: Synced, moved: str, nothing: str) -> None:
    from meta_harness.cli.console import say
    from meta_harness.core.text import counted, some
    from meta_harness.store.layout import Layout

    for note in synced.notes:
        say(note)
    amount = f"{counted(synced.files, 'changed file')} ({synced.bytes / 1e6:,.2f} MB)"
    say(moved.replace("{}", amount, 1) if synced.files else nothing)
    if synced.conflicts:
        raise MetaHarnessError(
            f"These differ here and on the remote: {some(synced.conflicts)}. Yours are untouched and are not "
            f"pushed; the remote's are in {Layout(root).conflicts}. Take what you want from each of those, "
            "delete it, and push."
        )
