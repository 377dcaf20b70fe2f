"""Files into and out of a container, as archives. Nothing of the host is ever mounted."""

import asyncio
import posixpath
import shutil
import tarfile
import tempfile
from contextlib import closing
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO

from docker.errors import NotFound

from meta_harness.domains.terminal.environment.base import (
    MAX_DOWNLOAD_ENTRIES,
    Download,
    MissingPathError,
    OperationError,
    TooLargeError,
)
from meta_harness.domains.terminal.environment.container import Container
from meta_harness.errors import InputError

_HEADER_ALLOWANCE_BYTES = 2048 * MAX_DOWNLOAD_ENTRIES
_MAX_DEPTH = 100


async def upload(container: Container, source: Path, target: str) -> None:
    path = PurePosixPath(target)
    if not path.is_absolute() or not source.exists():
        raise InputError(f"{source} cannot be copied to {target}: it must exist, and the target be absolute")

    def send() -> None:
        with tempfile.TemporaryFile() as spool:
            with tarfile.open(fileobj=spool, mode="w") as archive:
                # An entry for the target folder would reset its owner and mode, or replace a link to it.
                children = sorted(source.iterdir()) if source.is_dir() else []
                for child in children:
                    archive.add(child, str(path / child.name), filter=_owned_by_root)
                if not children:
                    archive.add(source.resolve(), str(path), filter=_owned_by_root)
            spool.seek(0)
            container.api.put_archive(container.name, "/", spool)

    await container.call(f"{source.name} could not be copied to {target}", send)


def _owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Readable by every user in the container, whatever the host's umask."""
    mode = 0o755 if entry.isdir() or entry.mode & 0o100 else 0o644
    return entry.replace(uid=0, gid=0, uname="", gname="", mode=mode, deep=False)


async def save(container: Container, source: str, archive: Path) -> None:
    def receive() -> None:
        chunks, _ = container.api.get_archive(container.name, f"{source}/.")
        with closing(chunks), archive.open("wb") as file:
            file.writelines(chunks)

    await container.call(f"{source} could not be read", receive)


async def restore(container: Container, archive: Path, target: str) -> None:
    def send() -> None:
        with archive.open("rb") as file:
            container.api.put_archive(container.name, target, file)

    await container.call(f"{target} could not be restored", send)


async def download(container: Container, source: str, folder: Path, max_bytes: int) -> Download:
    def receive(spool: IO[bytes]) -> bool:
        try:
            chunks, _ = container.api.get_archive(container.name, source)
        except NotFound:
            return False
        with closing(chunks):
            for chunk in chunks:
                spool.write(chunk)
                if spool.tell() > max_bytes + _HEADER_ALLOWANCE_BYTES:
                    raise TooLargeError(f"{source} holds more than {max_bytes} bytes")
        spool.seek(0)
        return True

    with tempfile.TemporaryFile() as spool:
        if not await container.call(f"{source} could not be read", lambda: receive(spool)):
            await container.inspect()
            raise MissingPathError(f"{source} does not exist in the container")
        try:
            return await asyncio.to_thread(extract, spool, folder, max_bytes, source)
        except (OSError, tarfile.TarError) as error:
            raise OperationError(f"{source} could not be saved in {folder}: {error}") from error


def extract(spool: IO[bytes], folder: Path, max_bytes: int, source: str = "/") -> Download:
    """Writes an untrusted archive's plain files and the links among them, without owners or special modes.

    The engine puts a folder's content under the folder's name, which is dropped. `source` is its path.
    """
    files, folders, skipped = set(), set(), set()
    links: dict[str, str] = {}
    with tarfile.open(fileobj=spool, mode="r:") as archive:
        entries = list(islice(archive, MAX_DOWNLOAD_ENTRIES + 1))
        plain = {entry.name: entry for entry in entries if entry.isfile()}
        # A hard link is written as a copy.
        contents = [plain.get(entry.linkname, entry) if entry.islnk() else entry for entry in entries]
        if len(entries) > MAX_DOWNLOAD_ENTRIES or sum(content.size for content in contents) > max_bytes:
            raise TooLargeError(f"A download may hold {max_bytes} bytes in {MAX_DOWNLOAD_ENTRIES} entries")
        folder.mkdir(parents=True, exist_ok=True)
        folder = folder.resolve()
        top = len(PurePosixPath(entries[0].name).parts) if entries and entries[0].isdir() else 0
        for entry, content in zip(entries, contents, strict=True):
            path = PurePosixPath(*PurePosixPath(entry.name).parts[top:])
            target = folder / path
            if not ((content.isfile() or entry.isdir() or entry.issym()) and _stays_inside(path, target)):
                skipped.add(str(path))
            elif entry.isdir():
                target.mkdir(parents=True, exist_ok=True)
                folders.add(str(path))
            elif entry.issym():
                links[str(path)] = entry.linkname
            else:
                _write(archive, content, target)
                files.add(str(path))
    written = _link(folder, source, links, files, folders) if top else set()
    skipped |= links.keys() - written
    return Download(tuple(sorted(files)), tuple(sorted(skipped)), tuple(sorted(written)))


def _link(folder: Path, source: str, links: dict[str, str], files: set[str], folders: set[str]) -> set[str]:
    """A link lies in a real folder and names an entry by the shortest path, so no chain leads outside."""
    written = set()
    for name, text in links.items():
        parent = posixpath.dirname(name) or "."
        goal = posixpath.relpath(posixpath.join(source, parent, text), source)
        if parent in folders and name not in folders and (goal in files or goal in folders or goal in links):
            (folder / name).symlink_to(posixpath.relpath(f"/{goal}", f"/{parent}"))
            written.add(name)
    return written


def _stays_inside(path: PurePosixPath, target: Path) -> bool:
    plain = not path.is_absolute() and ".." not in path.parts and len(path.parts) <= _MAX_DEPTH
    return plain and target.resolve() == target


def _write(archive: tarfile.TarFile, entry: tarfile.TarInfo, target: Path) -> None:
    content = archive.extractfile(entry)
    assert content
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        shutil.copyfileobj(content, file)
    target.chmod(0o755 if entry.mode & 0o100 else 0o644)
