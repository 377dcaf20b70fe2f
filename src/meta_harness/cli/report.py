"""The `report` command."""

from pathlib import Path

import click


@click.command()
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path), required=False)
@click.pass_obj
def report(root: Path, out: Path | None) -> None:
    """Write the search as one self-contained HTML file.

    OUT is replaced if it exists. Default: report.html in the workspace.
    """
    from meta_harness.cli.console import say
    from meta_harness.errors import InputError
    from meta_harness.viewer.report import write_report

    out = out or root / "report.html"
    if not out.parent.is_dir():
        raise InputError(f"There is no folder {out.parent}.")
    pages = write_report(root, out)
    say(f"Wrote {out}: {pages} pages, {out.stat().st_size / 1e6:.1f} MB.")
