"""The `promote`, `rollback` and `check` commands."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from meta_harness.cli.look import json_option

if TYPE_CHECKING:
    from meta_harness.store.layout import Layout
    from meta_harness.store.releases import Release


@click.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Without a sealed verdict of `better`. This is recorded.")
@click.pass_obj
def promote(root: Path, name: str, force: bool) -> None:
    """Freeze a candidate with its data and settings, and make it live.

    It needs a full evaluation and, once something is live, a sealed verdict of `better` against that.
    """
    from meta_harness import release
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.workspace import Workspace

    workspace = Workspace(root)
    before = release.live(workspace)
    now = release.promote(workspace, name, force=force, observer=TerminalObserver())
    if now == before:
        say(f"{name} is live already.")
    else:
        say(f"{name} is live" + (f"; `rollback` goes back to {before.candidate}." if before else "."))
        _announce("promotion", workspace.layout, name, before)


@click.command()
@click.pass_obj
def rollback(root: Path) -> None:
    """Make the release before the live one live again. Repeat it to go further back."""
    from meta_harness.cli.console import say
    from meta_harness.core.config import CONFIG_NAME, load_config
    from meta_harness.store.layout import Layout
    from meta_harness.store.releases import LiveState, step_back

    # Broken settings must not stand in the way, so they are read only to say that there are none.
    if not (root / CONFIG_NAME).exists():
        load_config(root)
    layout = Layout(root.resolve())
    before, now = LiveState.read(layout).live, step_back(layout)
    say(f"{now.candidate} is live again.")
    _announce("rollback", layout, now.candidate, before)


def _announce(event: str, layout: "Layout", candidate: str, before: "Release | None") -> None:
    from meta_harness.cli.console import say
    from meta_harness.flows.by_hand import announce_by_hand

    if warning := announce_by_hand(event, layout, candidate=candidate, previous=before and before.candidate):
        say(warning, stderr=True)


@click.command()
@json_option
@click.pass_obj
def check(root: Path, as_json: bool) -> None:
    """Score the live release again with no cached reply. Exit status 1 if it has dropped."""
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.errors import MetaHarnessError
    from meta_harness.release_check import check_release
    from meta_harness.workspace import Workspace

    found = check_release(Workspace(root), TerminalObserver())
    if as_json:
        click.echo(json.dumps(asdict(found)))
    else:
        say(
            f"{found.candidate}: {found.metric} {found.score:.1%} on {found.n:,} samples, "
            f"{found.released_score:.1%} at release; a change of {100 * found.gain:+.1f} points "
            f"({100 * found.low:+.1f} to {100 * found.high:+.1f})."
        )
    if found.dropped:
        raise MetaHarnessError("The live release has dropped. Its model may have changed: search again.")
