"""Packs `history.git`. A candidate adds three small objects, and each takes a whole block of the disk."""

from contextlib import suppress
from pathlib import Path

from dulwich.objects import ObjectID

from meta_harness.pruning.plan import Freed, Removal
from meta_harness.store.files import sync
from meta_harness.store.history import writable
from meta_harness.store.layout import Layout

FEWEST_PACKED = 1000
_MOST_PACKED_BYTES = 64_000_000
_BLOCK_BYTES = 512


def loose_objects(layout: Layout) -> Removal:
    """None where there is a remote: a pull fetches again each of these files that is missing."""
    found = [] if layout.remote.exists() else sorted(layout.history.glob(f"objects/??/{'[0-9a-f]' * 38}"))
    paths: list[Path] = []
    size = unused = 0
    for path in found if len(found) >= FEWEST_PACKED else ():
        with suppress(FileNotFoundError):
            status = path.stat()
            # A pack is made in memory. The next takes the rest.
            if size + status.st_size <= _MOST_PACKED_BYTES:
                paths.append(path)
                size += status.st_size
                unused += max(0, status.st_blocks * _BLOCK_BYTES - status.st_size)

    def apply() -> None:
        with writable(layout.history) as repository:
            store = repository.object_store
            keys = [ObjectID(f"{path.parent.name}{path.name}".encode()) for path in paths if path.exists()]
            store.add_objects([(store[key], None) for key in keys])
            packs = layout.history / "objects" / "pack"
            for path in (*packs.glob("pack-*"), packs):
                sync(path)
            for path in paths:
                path.unlink(missing_ok=True)

    return Removal(Freed("loose git objects", len(paths), unused), apply if paths else lambda: None)
