"""The files of a workspace that are no table: copies that are made again, and a proposer's own."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from meta_harness.erasure.mentions import Mentions
from meta_harness.proposer.context import checkpoint_path
from meta_harness.proposer.folder import NOTES
from meta_harness.proposer.folder.cache import remove
from meta_harness.store.blobs import Blobs
from meta_harness.store.files import TEMPORARY_GLOB, changed_before, read_index, write_text
from meta_harness.store.layout import Layout

_CHUNK_BYTES, _OVERLAP_BYTES = 4_000_000, 4000
# A younger one may be a running server's.
_ABANDONED_AFTER_S = 10


def holds(path: Path, mentions: Mentions) -> bool:
    """Whether a file's bytes, or those of any in a folder, have one. Nothing is unpacked."""
    if path.is_dir():
        return any(holds(each, mentions) for each in files_in(path))
    with suppress(OSError), path.open("rb") as file:
        end = b""
        while mentions and (chunk := file.read(_CHUNK_BYTES)):
            if mentions.is_in(end + chunk):
                return True
            end = chunk[-_OVERLAP_BYTES:]
    return False


def files_in(folder: Path, without: Iterable[Path] = ()) -> Iterator[Path]:
    """Plain files. Follows no link, and enters no installed packages or repository."""
    skipped = set(without)
    for top, folders, names in os.walk(folder):
        folders[:] = [
            name
            for name in folders
            if name not in (".git", "node_modules", "__pycache__")
            and Path(top, name) not in skipped
            and not os.path.exists(f"{top}/{name}/pyvenv.cfg")
        ]
        paths = (Path(top, name) for name in sorted(names))
        yield from (
            path for path in paths if path not in skipped and path.is_file() and not path.is_symlink()
        )


def unreadable(layout: Layout) -> list[Path]:
    """Files that were set aside as damaged, or left half written. None can be shown to lack the person."""
    folders = (layout.root, layout.store, *layout.store.glob("*/"))
    temporary = (path for folder in folders for path in folder.glob(TEMPORARY_GLOB))
    abandoned = (path for path in temporary if changed_before(path, time.time() - _ABANDONED_AFTER_S))
    return list(dict.fromkeys([*layout.damaged.glob("*"), *abandoned]))


def remove_copies(layout: Layout, mentions: Mentions, for_proposer: Mentions) -> None:
    """Each is made again when it is needed."""
    for home in map(layout.of_proposer, layout.proposers()):
        _clear_view(home.view, for_proposer)
        remove(home.shown_files.parent)
        _drop_unfinished(layout, home, for_proposer)
    for folder in layout.corpora.glob("*/"):
        if folder.name.startswith(".") or holds(folder, mentions):
            # Renamed first, since one that exists is taken to be whole.
            remove(
                folder if folder.name.startswith(".") else folder.rename(folder.with_name(f".{folder.name}"))
            )
    for path in (*layout.store.glob("references/*"), layout.refused_tasks):
        if holds(path, mentions):
            path.unlink()


def _clear_view(view: Path, mentions: Mentions) -> None:
    """The notes and the proposals are the proposer's own work, and lose only their lines."""
    for entry in list(view.iterdir()) if view.is_dir() and not view.is_symlink() else ():
        if entry.name not in (NOTES.name, "proposals"):
            remove(entry)
    for path in list(files_in(view)) if not view.is_symlink() else ():
        if holds(path, mentions):
            try:
                write_text(path, mentions.redact(path.read_bytes().decode()))
            except UnicodeDecodeError:
                path.unlink()


def _drop_unfinished(layout: Layout, home: Layout, mentions: Mentions) -> None:
    """A conversation cannot go on with a part missing, so its iteration begins again."""
    journal, checkpoint, blobs = read_index(home.journal), checkpoint_path(home), Blobs(layout)
    others = (file[0] for draft in journal.get("drafts", ()) for file in draft.get("others", {}).values())
    if mentions.within(json.dumps(journal)) or any(holds(blobs.path(each), mentions) for each in others):
        checkpoint.unlink(missing_ok=True)
        home.journal.unlink()
    elif holds(checkpoint, mentions):
        checkpoint.unlink()
