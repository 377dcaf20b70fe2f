"""The `report` command."""

import os
import tempfile
from pathlib import Path

import click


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
        pass  # Opening it takes the old score from an edited file, and sets a damaged one aside.
    pages = write_report(root, out)
    say(f"Wrote {out}: {pages} pages, {out.stat().st_size / 1e6:.1f} MB.")
