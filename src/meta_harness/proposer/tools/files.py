"""The host's access to the proposer's folder, `root`, whose contents the proposer controls.

Every path is opened one name at a time from the descriptor of `root`, following no link. So swapping in a
link between a check and the use gains the proposer nothing.
"""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from meta_harness.errors import RequestError
from meta_harness.store.layout import Layout

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def inside(root: Path, path: str) -> PurePosixPath:
    """`path` relative to `root`. Raises RequestError if its spelling leads elsewhere."""
    named = PurePosixPath(path)
    if named.is_relative_to(root):
        named = named.relative_to(root)
    if named.is_absolute() or ".." in named.parts or "\0" in path:
        raise RequestError(f"{path!r} is outside your working folder. Give a path from there, without `..`.")
    return named


@contextmanager
def open_folder(root: Path, path: PurePosixPath, create: bool = False) -> Iterator[int]:
    """A descriptor of a folder under `root`. Raises OSError at a link."""
    folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in path.parts:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            parent, folder = folder, os.open(name, _FOLDER, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


@contextmanager
def open_file(root: Path, path: PurePosixPath) -> Iterator[int]:
    """A descriptor of a plain file that has no name outside the folder. Raises OSError or RequestError."""
    with open_folder(root, path.parent) as folder:
        # Without O_NONBLOCK, opening a FIFO waits for a writer.
        file = os.open(path.name or ".", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        status = os.fstat(file)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(0, "Is a directory")
        if not stat.S_ISREG(status.st_mode) or (status.st_nlink > 1 and not _is_shown_file(root, status)):
            raise RequestError(f"{path} is a hard link or a special file. Only plain files can be read.")
        yield file
    finally:
        os.close(file)


def _is_shown_file(root: Path, status: os.stat_result) -> bool:
    """Whether it is one of the files that candidates share by hard links."""
    copies = Layout(root.parent).shown_files
    return copies.is_dir() and any(
        os.path.samestat(status, entry.stat()) for entry in list(os.scandir(copies))
    )


def read_file(root: Path, path: PurePosixPath, limit: int) -> bytes:
    """The start of a plain file under `root`. Raises OSError or RequestError for anything else."""
    with open_file(root, path) as descriptor, open(descriptor, "rb", closefd=False) as file:
        return file.read(limit)


def list_folder(root: Path, path: PurePosixPath) -> list[str]:
    """The sorted names in a folder; those of folders end in a slash."""
    with open_folder(root, path) as folder, os.scandir(folder) as entries:
        return sorted(entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in entries)


def write_file(root: Path, path: PurePosixPath, data: bytes) -> None:
    """Replaces the name in one step, so that nothing is written through a link or left half done."""
    draft = f".{secrets.token_hex(8)}"
    with open_folder(root, path.parent, create=True) as folder:
        try:
            with open(
                os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), "wb"
            ) as file:
                file.write(data)
            os.replace(draft, path.name or ".", src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=folder)
