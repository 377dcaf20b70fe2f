"""The `serve` and `label` commands."""

from pathlib import Path

import click


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, help="Default: 8000. With 0, any free one."
)
@click.option("--host", default="127.0.0.1", help="Default: 127.0.0.1.")
@click.pass_obj
def serve(root: Path, port: int, host: str) -> None:
    """Serve the viewer, and the live release at POST /predict."""
    import asyncio

    from meta_harness.cli.console import TerminalObserver
    from meta_harness.serving import server
    from meta_harness.workspace import Workspace

    asyncio.run(server.serve(Workspace(root), host, port, TerminalObserver()))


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
@click.argument("labels", metavar="LABEL...", nargs=-1, required=True)
@click.option("--input", "text", metavar="TEXT", help="The input that has this label.")
@click.option("--request", metavar="ID", help="Or the id of the served request that has it.")
@click.pass_obj
def label(root: Path, labels: tuple[str, ...], text: str | None, request: str | None) -> None:
    """Give the right label of an input. It joins the data when the next search begins."""
    from meta_harness.cli.console import say
    from meta_harness.serving.labels import Label, add_labels
    from meta_harness.workspace import Workspace

    new = add_labels(
        Workspace(root), [Label(labels[0] if len(labels) == 1 else labels, text, request)], "cli"
    )
    say("Stored. It joins the data when the next search begins." if new else "That label is stored already.")
