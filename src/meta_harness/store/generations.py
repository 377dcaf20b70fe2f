"""Complete copies of all tables, `store/tables/NUMBER/TABLE/*.parquet`, that share files by hard links.

No file ever leaves a generation, and each new file enters all of them. So a reader sees every row once,
whichever it reads. The highest number is the current one; a number is the second in which it took over.
"""

import errno
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from meta_harness.store.files import atomic, sync

MERGED = "merged.txt"
"""In a table's folder: the names, one a line, of files that were merged or rewritten."""
BECAME = "/"
"""Starts the line after each group of those. The rest of it names the file that took their place, if any."""
REWRITTEN = "+merged"
"""Starts the name of a file that holds the rows of others."""
READ_BY_NAME = ("samples",)
"""The views read a file of these tables by its name. It is never merged, and can be stored again."""
GRACE_S = 7 * 86400
"""How long a generation outlives the start of the next, unless `MOST_KEPT` newer ones come sooner."""
MOST_KEPT = 8


class Generations:
    """The generations of one store."""

    def __init__(self, store: Path) -> None:
        self.folder = store / "tables"
        self.draft = self.folder / ".draft"
        self._entering = self.folder / "entering.txt"

    def all(self) -> list[Path]:
        """Oldest first."""
        names = os.listdir(self.folder) if self.folder.exists() else []
        numbers = sorted(int(name) for name in names if name.isdecimal())
        return [self.folder / str(number) for number in numbers or [0]]

    @property
    def current(self) -> Path:
        return self.all()[-1]

    def has_rows(self, table: str) -> bool:
        """Whether it has a file besides the empty one that every table begins with."""
        return len(list(self.current.glob(f"{table}/*.parquet"))) > 1

    def fresh_prefix(self) -> str:
        """For new names. `add` knows without looking that one with the current prefix was never merged."""
        return _prefix(self.current)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held for a moment by whoever adds a file or a generation. Readers never take it."""
        from filelock import FileLock

        with FileLock(self.folder / "append.lock", poll_interval=0.002):
            if self._entering.exists():
                self._spread(os.fsdecode(self._entering.read_bytes()))
            yield

    @contextmanager
    def rewriting(self, wait_s: float = -1) -> Iterator[None]:
        """Held by whoever drafts a generation, or needs the current one to stay. A thread may nest it.

        Raises TimeoutError after `wait_s`.
        """
        from filelock import FileLock

        with FileLock(self.folder / "rewrite.lock", is_singleton=True).acquire(wait_s):
            yield

    def replacements(self, table: str) -> list[tuple[list[str], str | None]]:
        """Oldest first: the files that left the table together, and the one that took their place."""
        index, found = self.current / table / MERGED, []
        names: list[str] = []
        for line in filter(None, os.fsdecode(index.read_bytes()).split("\n")) if index.exists() else ():
            if line.startswith(BECAME):
                found.append((names, line.removeprefix(BECAME) or None))
                names = []
            else:
                names.append(line)
        # Format 1 did not say what they became.
        return found + [(names, None)] * bool(names)

    def add(self, file: Path, table: str, name: str, *, unique: bool) -> None:
        """Moves a file into a table, unless that ever had one of this name. `unique` says that it has not."""
        with self.locked():
            *older, current = self.all()
            target = current / table / name
            if not unique and (target.exists() or _was_merged(target)):
                return
            target.parent.mkdir(parents=True, exist_ok=True)
            if older:
                self._entering.write_bytes(os.fsencode(f"{table}/{name}"))
            file.rename(target)
            if older:
                self._spread(f"{table}/{name}")

    def switch(self) -> None:
        """Makes the draft current. Needs `locked`."""
        for folder in (*self.draft.iterdir(), self.draft):
            sync(folder)
        self.draft.rename(self.folder / str(max(int(time.time()), int(self.current.name) + 1)))
        sync(self.folder)

    def retire(self, *, everything: bool = False, grace_s: float | None = None) -> None:
        """Removes the generations whose grace has passed, and what a killed compaction left.

        One that is `in_use` stays, unless `everything` but the current one is to go. Needs `rewriting`.
        """
        grace_s = GRACE_S if grace_s is None else grace_s
        with self.locked():
            found = self.all()
            for place, old in enumerate(found[:-1]):
                # A number may be ahead of the clock, if several generations began in one second.
                age_s = max(0, time.time() - int(found[place + 1].name))
                if everything or age_s >= grace_s or len(found) - place > MOST_KEPT + 1:
                    with unless_in_use(old) as is_free:
                        # Renamed first, so that a late reader gets an error and never a part of the rows.
                        if everything or is_free:
                            old.rename(self.folder / f".retired-{old.name}")
        for folder in (*self.folder.glob(".retired-*"), *self.folder.glob(self.draft.name)):
            shutil.rmtree(folder)

    def _spread(self, entry: str) -> None:
        """Gives the older generations a file of the current one. After a kill, the next lock holder does."""
        *older, current = self.all()
        if (current / entry).is_file():
            for generation in older:
                if not (generation / entry).exists():
                    link(current / entry, generation / entry)
        self._entering.unlink()


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Keeps a folder such as a generation, where the file system can lock one. It may be gone already."""
    with ExitStack() as stack:
        with suppress(OSError):
            _lock_folder(stack, folder, fcntl.LOCK_SH)
        yield


@contextmanager
def unless_in_use(folder: Path) -> Iterator[bool]:
    """Yields whether nobody has it `in_use`. If so, nobody can begin to within the block."""
    with ExitStack() as stack:
        is_free = True
        try:
            _lock_folder(stack, folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


def _lock_folder(stack: ExitStack, folder: Path, kind: int) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    fcntl.flock(descriptor, kind)


def link(file: Path, target: Path) -> None:
    """A hard link, or a copy on a file system that has none."""
    target.parent.mkdir(exist_ok=True)
    try:
        target.hardlink_to(file)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.EXDEV, errno.EMLINK):
            raise
        with atomic(target) as temporary:
            shutil.copy(file, temporary)


def rewritten_name() -> str:
    return f"{REWRITTEN}-{secrets.token_hex(8)}.parquet"


def _prefix(generation: Path) -> str:
    return f"g{generation.name}-"


def _was_merged(file: Path) -> bool:
    # Only a new generation merges files, so none that was named during this one.
    if file.name.startswith(_prefix(file.parents[1])) or file.parent.name in READ_BY_NAME:
        return False
    index = file.with_name(MERGED)
    return index.exists() and os.fsencode(f"\n{file.name}\n") in index.read_bytes()
