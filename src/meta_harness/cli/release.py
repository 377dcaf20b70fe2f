"""The commands that release a candidate, serve it, and run the workspace on a schedule."""

import json
import sys
import traceback
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import click

from meta_harness.cli.results import json_option

if TYPE_CHECKING:
    from meta_harness.store.layout import Layout
    from meta_harness.store.releases import Release


@click.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Without a winning sealed verdict. This is recorded.")
@click.pass_obj
def promote(root: Path, name: str, force: bool) -> None:
    """Freeze a candidate with its data and settings, and make it live.

    It needs a full evaluation and, once something is live, a sealed verdict of `better` against that.
    With `[objective] minimize`, the verdict is `no worse`.
    """
    from meta_harness import release
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.workspace import Workspace

    workspace = Workspace(root, TerminalObserver())
    before, now = release.live(workspace), workspace.promote(name, force=force)
    if now == before:
        say(f"{name} is live already.")
    else:
        say(f"{name} is live" + (f"; `rollback` goes back to {before.candidate}." if before else "."))
        _announce("promotion", workspace.layout, name, before, forced=force)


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


def _announce(event: str, layout: "Layout", candidate: str, before: "Release | None", **more: bool) -> None:
    from meta_harness.cli.console import say
    from meta_harness.flows.events import announce_from_command

    if warning := announce_from_command(
        event, layout, candidate=candidate, previous=before and before.candidate, **more
    ):
        say(warning, stderr=True)


@click.command()
@json_option
@click.pass_obj
def check(root: Path, as_json: bool) -> None:
    """Score the live release again with no cached reply. Exit status 1 if it has dropped."""
    from meta_harness.analysis.formatting import points
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.errors import MetaHarnessError
    from meta_harness.release_check import check_release
    from meta_harness.workspace import Workspace

    found = check_release(workspace := Workspace(root), TerminalObserver())
    if as_json:
        click.echo(json.dumps(asdict(found)))
    else:
        say(
            f"{found.candidate}: {workspace.config.metric_name(found.metric)} {found.score:.1%} "
            f"on {found.n:,} samples, "
            f"{found.released_score:.1%} at release; a change of {points(found.gain, found.low, found.high)}."
        )
    if found.dropped:
        raise MetaHarnessError("The live release has dropped. Its model may have changed: search again.")


_NO_VERDICT = 3


@click.command()
@click.option("--base", metavar="REF", required=True, help="The git revision to compare with.")
@click.option(
    "--summary",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    envvar="GITHUB_STEP_SUMMARY",
    help="Also append the Markdown to this file. Default: $GITHUB_STEP_SUMMARY.",
)
@json_option
@click.pass_obj
def gate(root: Path, base: str, summary: Path | None, as_json: bool) -> None:
    """Compare the app's working tree with REF on the search split, and print a summary in Markdown.

    Exit status: 0 passed; 1 it is worse, breaks a constraint or does not run; 2 bad input; 3 no verdict,
    as when the provider is down or the budget ran out.
    """
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.errors import InputError, MetaHarnessError
    from meta_harness.workspace import Workspace

    if summary and not summary.parent.is_dir():
        raise InputError(f"There is no folder {summary.parent}.")
    try:
        found = Workspace(root, TerminalObserver()).gate(base)
        click.echo(
            json.dumps(asdict(found) | {"passed": found.passed}) if as_json else found.markdown.strip()
        )
        if summary:
            with summary.open("a", encoding="utf-8") as file:
                file.write(f"{found.markdown}\n")
    # Any of these would otherwise end in status 1, which here blames the change.
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, MetaHarnessError) and error.exit_status == InputError.exit_status:
            raise
        expected = isinstance(error, MetaHarnessError | OSError | KeyboardInterrupt)
        reason = (str(error) or "Interrupted.") if expected else traceback.format_exc()
        say(f"Error: The gate has no verdict. {reason}", style="red", stderr=True)
        sys.exit(_NO_VERDICT)
    sys.exit(0 if found.passed else 1)


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, help="Default: 8000. With 0, any free one."
)
@click.option("--host", default="127.0.0.1", help="Default: 127.0.0.1.")
@click.option("--viewer-only", is_flag=True, help="Start no release. It then needs no model key or sandbox.")
@click.pass_obj
def serve(root: Path, port: int, host: str, viewer_only: bool) -> None:
    """Serve the viewer, and the live release at POST /predict.

    With `[store] remote`, it pulls new results and releases, and pushes requests and labels.
    """
    import asyncio

    from meta_harness.cli.console import TerminalObserver
    from meta_harness.serving import server
    from meta_harness.workspace import Workspace

    asyncio.run(server.serve(Workspace(root), host, port, TerminalObserver(), viewer_only=viewer_only))


@click.command()
@click.option("--header", is_flag=True, help="Print it as an HTTP header, for `curl -H @-`.")
@click.pass_obj
def token(root: Path, header: bool) -> None:
    """Print the token that `serve` asks of every client."""
    from meta_harness.core.config import load_config
    from meta_harness.store.layout import Layout
    from meta_harness.store.login import serve_token

    settings = load_config(root).serve
    secret = serve_token(Layout(root), settings)
    click.echo(f"Authorization: Bearer {secret}" if header else secret)


@click.command()
@click.argument("labels", metavar="LABEL...", nargs=-1)
@click.option("--input", "text", metavar="TEXT", help="The input that has this label.")
@click.option("--file", type=click.File("rb"), metavar="PATH", help="Or the image or PDF that has it.")
@click.option("--request", metavar="ID", help="Or the id of the served request that has it.")
@click.option("--person", metavar="ID", help="Whose input it is, for `erase`.")
@click.option("--withdraw", is_flag=True, help="In place of LABEL: take back the one that was sent.")
@click.pass_obj
def label(
    root: Path,
    labels: tuple[str, ...],
    text: str | None,
    file: BinaryIO | None,
    request: str | None,
    person: str | None,
    withdraw: bool,
) -> None:
    """Give, correct or withdraw the label of an input. That counts when the next search begins."""
    from meta_harness.cli.console import say
    from meta_harness.serving.labels import Label, add_labels
    from meta_harness.workspace import Workspace

    if file and text is not None:
        raise click.UsageError("Give --input or --file, not both.")
    if withdraw == bool(labels):
        raise click.UsageError("Give either a LABEL or --withdraw.")
    given, right = file.read() if file else text, labels[0] if len(labels) == 1 else labels or None
    new = add_labels(Workspace(root), [Label(right, given, request, person=person)], "cli")
    if not withdraw:
        say(
            "Stored. It joins the data when the next search begins."
            if new
            else "That label is stored already."
        )
    elif new:
        say("Withdrawn. It leaves the data when the next search begins.")
    else:
        say("That input has no label to withdraw. To change one in a data file, edit the file.")


_PORT = click.IntRange(0, 65535)


@click.command()
@click.option("--port", type=_PORT, default=8000, show_default=True, help="The port of `serve`.")
@click.option("--prefect-port", type=_PORT, default=4200, show_default=True, help="The port of Prefect's UI.")
@click.pass_obj
def up(root: Path, port: int, prefect_port: int) -> None:
    """Run a Prefect server, the schedules and `serve`, on loopback, until Ctrl-C."""
    from meta_harness.analysis.formatting import dollars
    from meta_harness.cli.console import invocation, say
    from meta_harness.flows.up import UpProcesses, deployments
    from meta_harness.store.login import password, serve_token, viewer_link
    from meta_harness.workspace import Workspace

    workspace = Workspace(root)
    layout, schedule = workspace.layout, workspace.config.schedule
    say("Starting the Prefect server, the schedules and `serve`.", stderr=True)
    processes = UpProcesses(layout, port, prefect_port, serve_token(layout, workspace.config.serve))
    with suppress(KeyboardInterrupt), processes as service:
        say(f"Prefect UI:          {service.prefect_url}/?token={password(layout)}")
        say(f"Viewer and /predict: {viewer_link(service.serve_url, layout, workspace.config.serve)}")
        say(f"Keep these links private. `{invocation(root)} token` prints the token for clients.")
        for each in deployments(schedule):
            if each.cron:
                paused = ", paused: resume it in Prefect's UI" * (each.name in service.paused)
                say(f"Schedule {each.name + ':':12}{each.cron} ({schedule.timezone}){paused}")
        if service.queued:
            say(f"Still queued, and starting now: {', '.join(service.queued)}")
        say(f"Each run may spend {dollars(workspace.config.budget.usd)}. Ctrl-C stops everything.")
        service.wait()
    say("Stopped.", stderr=True)


@click.command("deployments")
@click.option("--name", help="The deployments' name on the server. Default: the workspace folder's.")
@click.option("--pool", default="meta-harness", show_default=True, help="The work pool.")
@click.option("--local", is_flag=True, help="Have the worker use this folder, though there is a remote.")
@click.pass_obj
def deployments_command(root: Path, name: str | None, pool: str, local: bool) -> None:
    """Print a `prefect.yaml` for this workspace, for your own Prefect server and worker.

    With `[store] remote`, the worker needs no workspace on disk: each run pulls it, and pushes its work.
    """
    from meta_harness.core.config import load_config
    from meta_harness.flows.up import prefect_yaml

    root = root.resolve()
    config = load_config(root)
    where = config.store.remote if config.store.remote and not local else str(root)
    click.echo(prefect_yaml(config.schedule, where, name or root.name, config, pool), nl=False)
