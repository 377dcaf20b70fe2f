"""What was installed where the last run took place, so that its results can be read anywhere.

Results belong to the app's environment, the container images and the grader's packages. A machine that only
reads a copy has others, or none, so it goes by this record. A run always goes by its own machine.
"""

import json
import platform
from pathlib import Path
from typing import Any

from meta_harness.records import digest
from meta_harness.store.files import read_index, write_text, writing
from meta_harness.store.layout import Layout


def installed_elsewhere(root: Path) -> dict[str, Any]:
    """The record, by `app`, `packages` and `images`. Empty if the last run was in this very folder."""
    layout = Layout(root)
    record = read_index(layout.machine)
    return {} if read_index(_marker(layout)) == _mark(layout, record) else record


def begin_run_here(layout: Layout) -> None:
    """From now on, what this machine has counts. Needs the writer's lock."""
    mark = _mark(layout, read_index(layout.machine))
    if read_index(marker := _marker(layout)) != mark:
        with writing(marker):
            marker.parent.mkdir(exist_ok=True)
        write_text(marker, json.dumps(mark))


def record_installed(
    layout: Layout, app: str | None, packages: dict[str, str], images: dict[str, str]
) -> None:
    """The file names no machine, so it changes only with what is installed. Needs the writer's lock."""
    if read_index(layout.machine) != (record := {"app": app, "packages": packages, "images": images}):
        write_text(layout.machine, json.dumps(record, sort_keys=True))
        begin_run_here(layout)


def _marker(layout: Layout) -> Path:
    return layout.scopes / "last-run.json"


def _mark(layout: Layout, record: dict[str, Any]) -> dict[str, str]:
    return {"here": digest(platform.node(), str(layout.root), json.dumps(record, sort_keys=True))}
