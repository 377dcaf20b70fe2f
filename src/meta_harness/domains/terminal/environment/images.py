"""Task images, each built or fetched once."""

import asyncio
import hashlib
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import docker
from docker.errors import DockerException, NotFound
from docker.utils.build import exclude_paths
from filelock import FileLock, Timeout

from meta_harness.domains.terminal.environment.base import MAX_OUTPUT_BYTES, BuildError, Image
from meta_harness.domains.terminal.environment.capture import Capture
from meta_harness.domains.terminal.environment.container import engine_lost
from meta_harness.domains.terminal.secrets import Redactor, secret_values
from meta_harness.domains.terminal.task.dockerfile import base_images
from meta_harness.sandbox.engine import DockerEngine, explain
from meta_harness.sandbox.image_job import Event, ImageJob, Request, pull

REPOSITORY = "meta-harness-task"


def content_key(folder: Path, args: Mapping[str, str]) -> str:
    """A digest of the arguments and of what is sent: names, modes, links and content, but no times."""
    ignore = folder / ".dockerignore"
    lines = map(str.strip, ignore.read_text().splitlines() if ignore.exists() else ())
    patterns = [line for line in lines if line and not line.startswith("#")]
    entries = []
    for name in sorted(exclude_paths(str(folder), patterns)):
        path, content = folder / name, ""
        if path.is_symlink():
            content = os.readlink(path)
        elif path.is_file():
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        entries.append((name, path.lstat().st_mode, content))
    return hashlib.sha256(json.dumps([entries, sorted(args.items())]).encode()).hexdigest()


class Images:
    def __init__(self, engine: DockerEngine, network: str) -> None:
        self._engine = engine
        self._network = network
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def fetch(self, name: str, timeout_s: float) -> Image:
        return await self._once(name, f"The image {name}", pull(name), timeout_s, {})

    async def build(self, folder: Path, args: Mapping[str, str], timeout_s: float) -> Image:
        try:
            # With the ids of its bases, so that it is built again when one of them was.
            bases = {f"FROM {name}": await self._find(name) or "" for name in base_images(folder, args)}
            tag = f"{REPOSITORY}:{await asyncio.to_thread(content_key, folder, {**args, **bases})}"
        except (OSError, UnicodeError) as error:
            raise BuildError(f"{folder} cannot be read: {error}") from error

        def request(api: docker.APIClient) -> Iterable[Event]:
            options = {"buildargs": dict(args), "network_mode": self._network, "rm": True, "forcerm": True}
            return api.build(str(folder), tag, decode=True, **options)  # type: ignore[arg-type]

        return await self._once(tag, f"The image of {folder}", request, timeout_s, args)

    async def _once(
        self, name: str, subject: str, request: Request, timeout_s: float, args: Mapping[str, str]
    ) -> Image:
        if found := await self._find(name):
            return Image(found, reused=True)
        async with self._turns[name], _exclusive(f"{self._engine.address} {name}"):
            if found := await self._find(name):
                return Image(found, reused=True)
            output, redact = Capture(MAX_OUTPUT_BYTES), Redactor(secret_values(args))
            try:
                problem = await asyncio.wait_for(_run(self._engine, request, output, redact), timeout_s)
            except TimeoutError:
                raise BuildError(f"{subject} took over {timeout_s:g} s", output.text(), True) from None
            if not (found := await self._find(name)):
                raise BuildError(f"{subject} could not be had: {problem}", output.text())
            return Image(found, reused=False, output=output.text())

    async def _find(self, name: str) -> str | None:
        try:
            return str((await asyncio.to_thread(self._engine.api.inspect_image, name))["Id"])
        except NotFound:
            return None
        except DockerException as error:
            raise BuildError(f"The image {name} cannot be looked up: {explain(error)}") from error
        except OSError as error:
            raise engine_lost(error) from error


@asynccontextmanager
async def _exclusive(key: str) -> AsyncIterator[None]:
    """Among this user's runs on this machine."""
    digest = hashlib.sha256(f"{os.getuid()} {key}".encode()).hexdigest()
    lock = FileLock(Path(tempfile.gettempdir(), f"meta-harness-image-{digest}.lock"))
    while not lock.is_locked:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            await asyncio.sleep(0.2)
    try:
        yield
    finally:
        lock.release()


async def _run(engine: DockerEngine, request: Request, output: Capture, redact: Redactor) -> str:
    """Adds what the engine prints to `output`. Returns its complaint, if it had one."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Queue[str] = asyncio.Queue()

    def keep(event: Event) -> None:
        if not event.get("progressDetail"):
            text = event.get("stream") or (f"{event['status']}\n" if "status" in event else "")
            output.add(redact(text).encode(errors="replace"))

    def end(problem: str) -> None:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(ended.put_nowait, redact(problem))

    with ImageJob(engine, request, keep, end):
        return await ended.get()
