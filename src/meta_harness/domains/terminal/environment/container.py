"""One container: its life, the programs started in it, and files copied in and out. Nothing is mounted."""

import asyncio
import io
import posixpath
import shutil
import socket
import tarfile
import tempfile
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeVar, cast

from docker.errors import DockerException, NotFound
from docker.utils import decode_json_header

from meta_harness.domains.terminal.environment import (
    MAX_DOWNLOAD_ENTRIES,
    ContainerLostError,
    Download,
    EngineLostError,
    MissingPathError,
    OperationError,
    StartError,
    TooLargeError,
)
from meta_harness.errors import InputError
from meta_harness.sandbox.attachment import Attachment
from meta_harness.sandbox.engine import DockerEngine, explain

T = TypeVar("T")
P = TypeVar("P", bound=asyncio.Protocol)
ANSWER_TIMEOUT_S = 120.0

_HEADER_ALLOWANCE_BYTES = 2048 * MAX_DOWNLOAD_ENTRIES
_MAX_DEPTH = 100
_FOLDER_BIT = 1 << 31


def engine_lost(error: BaseException) -> EngineLostError:
    return EngineLostError(f"The Docker engine stopped answering ({error}). Check it with `docker info`")


def checked(env: Mapping[str, str]) -> dict[str, str]:
    """Refuses bad variables before the engine does, since its message would quote the value."""
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise InputError(f"The variable {name.partition('=')[0]!r} has a bad name or holds a NUL byte")
    return dict(env)


async def to_completion(work: "asyncio.Future[T]") -> T:
    """Holds back a cancellation, however often repeated, until the work is done."""
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from work.exception()
    return work.result()


async def together(*work: Awaitable[T]) -> list[T]:
    """Runs them at once. Even after a failure or a cancellation, it returns only when all have ended."""
    results = await to_completion(asyncio.gather(*work, return_exceptions=True))
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast(list[T], results)


class Container:
    def __init__(self, engine: DockerEngine, owner: Path, role: str) -> None:
        self.name = f"meta-harness-{role}-{uuid.uuid4().hex}"
        self.api = engine.api
        self._engine = engine
        self._owner = owner
        self._reaping = ExitStack()
        self._created = False
        self._killed_for: str | None = None
        self._streams: set[asyncio.Transport] = set()
        self._readers: set[asyncio.Task[None]] = set()

    def sibling(self, role: str) -> "Container":
        """Another container of the same engine and workspace, not yet created."""
        return Container(self._engine, self._owner, role)

    async def run(self, image: str, host: dict[str, Any], argv: Sequence[str], **settings: Any) -> Attachment:
        """Creates and starts it as a helper: one program, run by root, with its standard streams open."""
        await self.create(
            image, host, entrypoint=list(argv), working_dir="/", user="0", stdin_open=True, **settings
        )
        process = await self.attach()
        await self.start()
        return process

    async def create(self, image: str, host: dict[str, Any], **settings: Any) -> None:
        """From here on the container goes when this process does, whether or not `remove` is reached."""
        self._reaper = self._reaping.enter_context(self._engine.reaper(self.name))
        self._created = True
        await self.starting(lambda: self._engine.create(image, self.name, self._owner, host, **settings))

    async def start(self) -> None:
        await self.starting(lambda: self.api.start(self.name))

    async def starting(self, step: Callable[[], T]) -> T:
        """Runs a blocking request that makes something. Raises StartError or EngineLostError."""
        try:
            # A cancelled step goes on in its thread, and must finish before the removal.
            return await to_completion(asyncio.ensure_future(asyncio.to_thread(step)))
        except DockerException as error:
            raise StartError(f"The container could not start: {explain(error)}") from None
        except OSError as error:
            raise engine_lost(error) from error

    async def kill(self, cause: str) -> None:
        """Stops it at once. Errors then say "The container", and `cause`."""
        self._killed_for = cause
        await self.call("The container could not be stopped", lambda: self.api.kill(self.name))

    async def remove(self) -> None:
        for stream in self._streams:
            stream.abort()
        self._streams.clear()
        if not self._created:
            return
        self._created = False
        # If this fails, closing the reaper's input makes it try again.
        with self._reaping:
            try:
                await asyncio.to_thread(self._engine.remove, self.name, self._reaper)
            except DockerException as error:
                raise OperationError(f"{self.name} could not be removed: {explain(error)}") from error
            except OSError as error:
                raise engine_lost(error) from error

    async def inspect(self) -> dict[str, Any]:
        """Raises ContainerLostError or EngineLostError unless the container is running."""
        try:
            found = await asyncio.to_thread(self.api.inspect_container, self.name)
        except NotFound:
            raise ContainerLostError("The container is gone: something removed it") from None
        except (DockerException, OSError) as error:
            raise engine_lost(error) from error
        state = found["State"]
        if self._killed_for or not state["Running"]:
            cause = "ran out of memory" if state["OOMKilled"] else f"stopped with status {state['ExitCode']}"
            raise ContainerLostError(f"The container {self._killed_for or cause}")
        return dict(found)

    async def check_engine(self) -> None:
        with suppress(ContainerLostError):
            await self.inspect()

    def keep(self, task: asyncio.Task[None]) -> None:
        """Keeps a reference to a stream's reader, since the loop holds tasks only weakly."""
        self._readers.add(task)
        task.add_done_callback(self._readers.discard)

    async def call(self, problem: str, request: Callable[[], T]) -> T:
        """Runs a blocking request. The error says whether the engine, the container or the request failed."""
        try:
            return await asyncio.to_thread(request)
        except (DockerException, OSError) as error:
            await self.inspect()
            raise OperationError(f"{problem}: {explain(error)}") from error

    async def attach(self) -> Attachment:
        return await self._connect(lambda: self._engine.attach(self.name), lambda: Attachment(_no_status))

    async def spawn(self, argv: Sequence[str], user: str | None, env: Mapping[str, str]) -> Attachment:
        """Starts a program as the leader of a new session."""
        return await self.spawn_with(lambda: Attachment(_no_status), argv, user, env, tty=False)

    async def spawn_with(
        self,
        protocol: Callable[[], P],
        argv: Sequence[str],
        user: str | None,
        env: Mapping[str, str],
        tty: bool,
    ) -> P:
        variables = checked(env)
        created = await self.call(
            "A command could not start",
            lambda: self.api.exec_create(
                self.name,
                list(argv),
                stdin=True,
                tty=tty,
                user=user or "",
                environment=variables,
                workdir="/",
            ),
        )
        return await self._connect(lambda: self._engine.start_exec(created["Id"], tty), protocol)

    async def _connect(self, request: Callable[[], socket.socket], protocol: Callable[[], P]) -> P:
        connection = await self.call("A stream could not be opened", request)
        transport, reader = await asyncio.get_running_loop().create_unix_connection(protocol, sock=connection)
        self._streams = {transport, *(stream for stream in self._streams if not stream.is_closing())}
        return reader


async def _no_status() -> int:
    """Exit codes travel in the stream, which saves a request."""
    return 0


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
    entry.mode = 0o755 if entry.isdir() or entry.mode & 0o100 else 0o644
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


async def make_folders(container: Container, paths: Sequence[str]) -> None:
    """As an archive, which takes a tenth of the time of a command."""
    spool = io.BytesIO()
    with tarfile.open(fileobj=spool, mode="w") as archive:
        for path in paths:
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.type, entry.mode, entry.mtime = tarfile.DIRTYPE, 0o777, int(time.time())
            archive.addfile(entry)
    await container.call(
        f"{', '.join(paths)} could not be made",
        lambda: container.api.put_archive(container.name, "/", spool.getvalue()),
    )


async def save(container: Container, source: str, archive: Path) -> bool:
    def receive() -> bool:
        try:
            chunks, _ = container.api.get_archive(container.name, f"{source}/.")
        except NotFound:
            return False
        with closing(chunks), archive.open("wb") as file:
            file.writelines(chunks)
        return True

    if not (found := await container.call(f"{source} could not be read", receive)):
        await container.inspect()
    return found


async def restore(container: Container, archive: Path, target: str) -> None:
    def send() -> None:
        with archive.open("rb") as file:
            container.api.put_archive(container.name, target, file)

    await container.call(f"{target} could not be restored", send)


async def is_folder(container: Container, path: str) -> bool:
    """Asks the engine, so the container needs no shell and may have stopped."""
    api = container.api
    url = f"{api.base_url}/v{api.api_version}/containers/{container.name}/archive"
    reply = await container.call(
        f"{path} could not be read", lambda: api.head(url, params={"path": path}, timeout=ANSWER_TIMEOUT_S)
    )
    stat = reply.headers.get("X-Docker-Container-Path-Stat")
    return bool(stat and decode_json_header(stat)["mode"] & _FOLDER_BIT)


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
    files, folders = set(), set()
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
                continue
            if entry.isdir():
                target.mkdir(parents=True, exist_ok=True)
                folders.add(str(path))
            elif entry.issym():
                links[str(path)] = entry.linkname
            else:
                _write(archive, content, target)
                files.add(str(path))
    written = _link(folder, source, links, files, folders) if top else set()
    return Download(tuple(sorted(files)), tuple(sorted(written)))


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
