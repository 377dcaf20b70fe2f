"""For a read-only workspace: views, edits and repairs go to a temporary folder of links to its store."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from meta_harness.store.generations import Generations
from meta_harness.store.layout import Layout


def for_reading(layout: Layout) -> Layout:
    """Itself if it is writable. Else a mirror of all that is stored by now, which lasts as this process."""
    if all(os.access(folder, os.W_OK) for folder in (layout.root, layout.store) if folder.exists()):
        return layout
    tables = Generations(layout.store).current
    # Files are only added to a table. These are replaced, or could take a name that the mirror has used.
    replaced = [layout.joined, layout.sources, layout.images, tables / "candidates"]
    state = tuple(path.stat().st_mtime_ns for path in replaced if path.exists())
    folder, linked = _folder(tables, state)
    mirror = Layout(layout.root, folder)
    files = [*layout.store.glob("*.json"), *layout.store.glob("calls.sqlite"), *tables.glob("*/*")]
    if not mirror.history.exists():
        files += filter(Path.is_file, layout.history.rglob("*"))
        for name in ("objects/pack", "refs/heads") if layout.history.exists() else ():
            (mirror.history / name).mkdir(parents=True, exist_ok=True)
    # Each is linked once, so that one which was set aside stays so.
    for file in set(files) - linked:
        link = mirror.store / file.relative_to(layout.store)
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(file)
        linked.add(file)
    return mirror


@cache
def _folder(_tables: Path, _state: tuple[int, ...]) -> tuple[Path, set[Path]]:
    folder = tempfile.mkdtemp(prefix="meta-harness-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder).resolve(), set()
