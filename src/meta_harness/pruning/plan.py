"""One kind of thing to remove, measured before it goes."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from meta_harness.proposer.folder.cache import remove

_GOING = ".pruned-"


@dataclass(frozen=True)
class Freed:
    """One kind of thing that `prune` removes."""

    kind: str
    count: int
    bytes: int


class Removal(NamedTuple):
    freed: Freed
    apply: Callable[[], object]


def removal_of(kind: str, paths: Iterable[Path]) -> Removal:
    """Of files and folders."""
    paths = list(paths)
    return Removal(Freed(kind, len(paths), size_of(paths)), lambda: list(map(discard, paths)))


def discard(path: Path) -> None:
    """A folder is renamed first, since one that exists is taken to be whole. No plan keeps the new name."""
    if path.is_dir() and not path.name.startswith(_GOING):
        remove(going := path.with_name(_GOING + path.name))
        path = path.rename(going)
    with suppress(FileNotFoundError):
        remove(path)


def size_of(paths: Iterable[Path], without: Iterable[Path] = ()) -> int:
    """Bytes of their files. Hard links to one file count once, and not at all if one is in `without`."""
    sizes = {(each.st_dev, each.st_ino): each.st_size for each in _files(paths)}
    for each in _files(without) if sizes else ():
        sizes.pop((each.st_dev, each.st_ino), None)
    return sum(sizes.values())


def _files(paths: Iterable[Path]) -> Iterator[os.stat_result]:
    """Follows no link."""
    waiting = [str(path) for path in paths]
    while waiting:
        with suppress(OSError):
            status = os.lstat(path := waiting.pop())
            if stat.S_ISDIR(status.st_mode):
                waiting += (f"{path}/{name}" for name in os.listdir(path))
            else:
                yield status
