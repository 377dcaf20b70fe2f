"""Moves files as objects of a few megabytes: small files together, and large ones in pieces."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from meta_harness.core.observer import Observer
from meta_harness.store.files import sync
from meta_harness.store.remote import paths
from meta_harness.store.remote.bucket import TRANSFERS, Bucket
from meta_harness.store.remote.manifest import (
    OBJECTS,
    Content,
    Entry,
    Head,
    Index,
    MovedError,
    Piece,
    damaged,
    get_object,
    object_name,
    put_object,
    serial_of,
    size_of,
)

PIECE_BYTES = 8_000_000
_SMALL_BYTES = 256_000
_PACK_BYTES = 2_000_000
# Past so many small packs of one kind, they are joined, so that a first pull stays a few requests.
_MOST_SMALL_PACKS = 16

Result = TypeVar("Result")


class Source(NamedTuple):
    content: Content
    file: Path


def sha256_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


class Upload:
    """Objects whose names start with `serial`. Those that an earlier try left are not sent again."""

    def __init__(self, bucket: Bucket, serial: str, observer: Observer) -> None:
        self._bucket, self._serial, self._observer = bucket, serial, observer
        self._stored = bucket.list(OBJECTS)
        self._files: dict[str, Entry] = {}
        self._packs: dict[str, list[tuple[str, Content, bytes]]] = defaultdict(list)
        self._filled: dict[str, int] = defaultdict(int)
        self.sent_bytes = 0

    def send(
        self, before: Index, kept: Iterable[str], new: Mapping[str, Source], taken: dict[str, list[str]]
    ) -> tuple[Index, str]:
        """Returns the new index and its object. Raises MovedError if a file is not what it was said to be."""
        self._files = {path: before.files[path] for path in kept}
        self._observer.begin("Pushing", 0, len(new))
        try:
            self.sent_bytes += sum(_in_parallel(self._jobs(before, new)))
        finally:
            self._observer.end()
        index = Index.model_construct(files=dict(sorted(self._files.items())), taken=taken)
        data = index.model_dump_json().encode()
        name = object_name(self._serial, data)
        self.sent_bytes += put_object(self._bucket, name, data)
        return index, name

    def _jobs(self, before: Index, new: Mapping[str, Source]) -> Iterator[Callable[[], int]]:
        for name, members in self._to_repack(before).items():
            pack = get_object(self._bucket, name)
            for path in members:
                content, [piece] = self._files[path]
                yield from self._pack(path, content, pack[piece.start : piece.start + piece.size])
        for path, source in sorted(new.items()):
            try:
                yield from self._file(path, source)
            except FileNotFoundError:
                raise MovedError(path) from None
            self._observer.advance()
        for kind in list(self._packs):
            yield from self._close(kind)

    def _to_repack(self, before: Index) -> dict[str, list[str]]:
        """Packs that hold a removed file, whose bytes must go, and small ones where there are many."""
        members: dict[str, list[str]] = defaultdict(list)
        for path, entry in self._files.items():
            if len(entry.pieces) == 1 and entry.pieces[0].size < _SMALL_BYTES:
                members[entry.pieces[0].object].append(path)
        removed = (entry for path, entry in before.files.items() if path not in self._files)
        chosen = {piece.object for entry in removed for piece in entry.pieces}
        small: dict[str, list[str]] = defaultdict(list)
        for name, held in members.items():
            if size_of(name) < _PACK_BYTES / 4:
                small[_kind(held[0])].append(name)
        chosen.update(name for names in small.values() if len(names) > _MOST_SMALL_PACKS for name in names)
        return {name: held for name, held in members.items() if name in chosen}

    def _file(self, path: str, source: Source) -> Iterator[Callable[[], int]]:
        digest, pieces = hashlib.sha256(), list[Piece]()
        self._files[path] = Entry(source.content, pieces)
        with source.file.open("rb") as stream:
            while data := stream.read(PIECE_BYTES):
                digest.update(data)
                if not pieces and len(data) < _SMALL_BYTES:
                    yield from self._pack(path, source.content, data)
                else:
                    pieces.append(Piece(object_name(self._serial, data), 0, len(data)))
                    yield from self._put(pieces[-1].object, data)
        if digest.hexdigest() != source.content.sha256:
            raise MovedError(path)

    def _pack(self, path: str, content: Content, data: bytes) -> Iterator[Callable[[], int]]:
        kind = _kind(path)
        self._packs[kind].append((path, content, data))
        self._filled[kind] += len(data)
        if self._filled[kind] >= _PACK_BYTES:
            yield from self._close(kind)

    def _close(self, kind: str) -> Iterator[Callable[[], int]]:
        members, start = self._packs.pop(kind), 0
        del self._filled[kind]
        pack = b"".join(data for _, _, data in members)
        name = object_name(self._serial, pack)
        for path, content, data in members:
            self._files[path] = Entry(content, [Piece(name, start, len(data))])
            start += len(data)
        yield from self._put(name, pack)

    def _put(self, name: str, data: bytes) -> Iterator[Callable[[], int]]:
        if name not in self._stored:
            self._stored.add(name)
            yield partial(put_object, self._bucket, name, data)


def _kind(path: str) -> str:
    """Files that are removed at about the same time share packs."""
    if paths.is_immutable(path) or path.startswith((paths.REPLIES, paths.FROZEN)):
        return "lasting"
    if path.startswith((paths.TABLES, paths.ROWS)):
        return "tables"
    return "state" if path.startswith(paths.STORE) else "files"


def download(bucket: Bucket, entries: Iterable[Entry], folder: Path, observer: Observer) -> int:
    """Puts each into `folder` under its SHA-256, unless it is there. Returns the bytes written."""
    wanted = {each.content.sha256: each for each in entries if not (folder / each.content.sha256).exists()}
    uses: dict[str, list[tuple[str, int, Piece]]] = defaultdict(list)
    folder.mkdir(parents=True, exist_ok=True)
    for sha256, entry in wanted.items():
        (folder / f"{sha256}.part").write_bytes(b"")
        offset = 0
        for piece in entry.pieces:
            uses[piece.object].append((sha256, offset, piece))
            offset += piece.size
    lacking = {sha256: len(entry.pieces) for sha256, entry in wanted.items()}

    def fetch(name: str) -> str:
        data = memoryview(get_object(bucket, name))
        for sha256, offset, piece in uses[name]:
            with (folder / f"{sha256}.part").open("r+b") as part:
                part.seek(offset)
                part.write(data[piece.start : piece.start + piece.size])
                part.flush()
                os.fsync(part.fileno())
        return name

    def complete(sha256: str) -> None:
        part = folder / f"{sha256}.part"
        if sha256_of(part) != sha256:
            raise damaged(bucket, next((piece.object for piece in wanted[sha256].pieces), ""))
        part.rename(folder / sha256)
        observer.advance()

    observer.begin("Pulling", 0, len(wanted))
    try:
        for sha256 in [sha256 for sha256, count in lacking.items() if not count]:
            complete(sha256)
        for name in _in_parallel(partial(fetch, name) for name in uses):
            for sha256, _, _ in uses[name]:
                lacking[sha256] -= 1
                if not lacking[sha256]:
                    complete(sha256)
    finally:
        observer.end()
    sync(folder)
    return sum(piece.size for entry in wanted.values() for piece in entry.pieces)


def collect_garbage(
    bucket: Bucket, head: Head, index: Index, spent: Callable[[str], bool] = lambda _: False
) -> None:
    """Deletes what neither this head nor any later one can name, a killed push's objects included.

    `spent` names further objects to delete, which no push under way can need.
    """
    unused = bucket.list(OBJECTS) - index.objects() - {head.index}
    due = (
        name
        for name in unused
        if (serial := serial_of(name)) is not None and (serial <= head.serial or spent(name))
    )
    for _ in _in_parallel(partial(bucket.delete, f"{OBJECTS}/{name}") for name in due):
        pass


def _in_parallel(jobs: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Takes a job only when a thread is free, which bounds the memory that jobs hold."""
    with ThreadPoolExecutor(TRANSFERS) as pool:
        running: set[Future[Result]] = set()
        for job in jobs:
            running.add(pool.submit(job))
            if len(running) == TRANSFERS:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
        yield from (future.result() for future in running)
