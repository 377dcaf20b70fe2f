"""The commands that run a workspace on a schedule."""

from contextlib import suppress
from pathlib import Path

import click

_PORT = click.IntRange(0, 65535)


@click.command()
@click.option("--port", type=_PORT, default=8000, show_default=True, help="The port of `serve`.")
@click.option("--prefect-port", type=_PORT, default=4200, show_default=True, help="The port of Prefect's UI.")
@click.pass_obj
def up(root: Path, port: int, prefect_port: int) -> None:
    """Run a Prefect server, the schedules and `serve`, on loopback, until Ctrl-C."""
    from meta_harness.analysis.formatting import dollars
    from meta_harness.cli.console import invocation, say
    from meta_harness.flows.deployments import deployments
    from meta_harness.flows.service import UpProcesses
    from meta_harness.store.login import password, viewer_link
    from meta_harness.workspace import Workspace

    workspace = Workspace(root)
    layout, schedule = workspace.layout, workspace.config.schedule
    say("Starting the Prefect server, the schedules and `serve`.", stderr=True)
    with suppress(KeyboardInterrupt), UpProcesses(layout, port, prefect_port) as service:
        say(f"Prefect UI:          {service.prefect_url}/?token={password(layout)}")
        say(f"Viewer and /predict: {viewer_link(service.serve_url, layout, workspace.config.serve)}")
        say(f"Keep these links private. `{invocation(root)} token` prints the token for clients.")
        for each in deployments(schedule):
            if each.cron:
                say(f"Schedule {each.name + ':':12}{each.cron} ({schedule.timezone})")
        say(f"Each run may spend {dollars(workspace.config.budget.usd)}. Ctrl-C stops everything.")
        service.wait()
    say("Stopped.", stderr=True)


@click.command("deployments")
@click.option("--name", help="The deployments' name on the server. Default: the workspace folder's.")
@click.pass_obj
def deployments_command(root: Path, name: str | None) -> None:
    """Print a `prefect.yaml` for this workspace, for your own Prefect server and worker."""
    from meta_harness.core.config import load_config
    from meta_harness.flows.deployments import prefect_yaml

    root = root.resolve()
    click.echo(prefect_yaml(load_config(root).schedule, str(root), name or root.name), nl=False)
