"""Pulls and builds the images of tasks, each once for all trials and runs."""

import asyncio
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import docker
from docker.api.build import process_dockerfile
from docker.errors import DockerException, NotFound
from docker.utils import version_gte
from docker.utils.build import exclude_paths, tar
from filelock import FileLock, Timeout

from meta_harness.core.excerpt import Excerpt
from meta_harness.core.secrets import Redactor, secret_values
from meta_harness.domains.terminal.environment import MAX_OUTPUT_BYTES, BuildError, Image
from meta_harness.domains.terminal.environment.container import engine_lost
from meta_harness.domains.terminal.task import base_images
from meta_harness.errors import MetaHarnessError
from meta_harness.records import digest
from meta_harness.sandbox.engine import DockerEngine, Event, ImageJob, Request, explain, pull
from meta_harness.store.files import write_text
from meta_harness.store.layout import Layout

REPOSITORY = "meta-harness-task"

Write = Callable[[str], None]
Job = Callable[[Write], Awaitable[str]]
"""Makes an image and writes what it prints. Returns its error message, if it had one."""

_HEREDOCS_API = "1.42"
_STANDARD_SYNTAX = re.compile(
    rb"\A#\s*syntax\s*=\s*(?:docker\.io/)?docker/dockerfile(?::(?:latest|1[\d.]*))?[ \t\r]*$", re.I | re.M
)
_NEEDS_BUILDKIT = re.compile(
    rb"^\s*(?:RUN|COPY|ADD)\s(?:.*\\\n)*.*(?:<<|--(?:mount|chmod|link)\b)", re.I | re.M
)
_MAX_LINE_BYTES = 2**22


@dataclass(frozen=True)
class Recipe:
    """What a Compose file may say of a build."""

    dockerfile: str = "Dockerfile"
    """Absolute, or relative to the context."""
    target: str | None = None
    contexts: Mapping[str, str] = field(default_factory=dict)
    """Further folders, or `docker-image://NAME`, by the names that the Dockerfile uses."""


def content_key(folder: Path, args: Mapping[str, str], dockerfile: str = "Dockerfile") -> str:
    """A digest of the arguments and of what is sent: names, modes, links and content, but no times."""
    entries = []
    for name in sorted(exclude_paths(str(folder), _ignored(folder, dockerfile), dockerfile)):
        path, content = folder / name, ""
        if path.is_symlink():
            content = os.readlink(path)
        elif path.is_file():
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        entries.append((name, path.lstat().st_mode, content))
    return hashlib.sha256(json.dumps([entries, sorted(args.items())]).encode()).hexdigest()


def _recipe_key(folder: Path, recipe: Recipe) -> dict[str, str]:
    """What else decides an image, in the form of arguments."""
    if recipe == Recipe():
        return {}
    key = {
        "-f": hashlib.sha256((folder / recipe.dockerfile).read_bytes()).hexdigest(),
        "-t": recipe.target or "",
    }
    for name, place in recipe.contexts.items():
        key[f"--from {name}"] = content_key(Path(place), {}) if os.path.isabs(place) else place
    return key


def _ignored(folder: Path, dockerfile: str) -> list[str]:
    """As in BuildKit, a Dockerfile's own ignore file replaces the folder's."""
    ignore = next(
        filter(Path.exists, (folder / f"{dockerfile}.dockerignore", folder / ".dockerignore")), None
    )
    lines = map(str.strip, ignore.read_text().splitlines() if ignore else ())
    return [line for line in lines if line and not line.startswith("#")]


class Images:
    """`network` is the one through which builds reach the outside, if there is any."""

    def __init__(self, engine: DockerEngine, network: str | None, owner: Path) -> None:
        self._engine, self._layout = engine, Layout(owner)
        self._network = "default" if network == "bridge" else network or "none"
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._has_buildx = False

    async def fetch(self, name: str, timeout_s: float) -> Image:
        job = partial(_request, self._engine, pull(name))
        return await self._once(name, f"The image {name}", job, timeout_s, {})

    async def build(self, folder: Path, args: Mapping[str, str], timeout_s: float, recipe: Recipe) -> Image:
        try:
            # With the ids of its bases, so that it is built again when one of them was.
            names = base_images(folder, args, recipe.dockerfile)
            bases = {f"FROM {name}": await self._find(name) or "" for name in names}
            key = await asyncio.to_thread(
                lambda: content_key(
                    folder, {**args, **bases, **_recipe_key(folder, recipe)}, recipe.dockerfile
                )
            )
            tag, dockerfile = f"{REPOSITORY}:{key}", (folder / recipe.dockerfile).read_bytes()
        except (OSError, UnicodeError) as error:
            raise BuildError(f"{folder} cannot be read: {error}") from error
        job = partial(self._build, folder, recipe, dockerfile, tag, args)
        is_new = not await self._find(tag)
        image = await self._once(tag, f"The image of {folder}", job, timeout_s, args)
        self._record(tag, folder, digest(sorted(args.items()), recipe.dockerfile, recipe.target), is_new)
        return image

    def _record(self, tag: str, folder: Path, recipe: str, is_new: bool) -> None:
        """Tells `prune` which images this workspace built, and which of a folder's it used last."""
        layout, path = self._layout, self._layout.built_images / f"{tag.partition(':')[2]}.json"
        with suppress(OSError, MetaHarnessError):
            if is_new or path.exists():
                # Fails where there is no store, as in an export.
                layout.built_images.mkdir(exist_ok=True)
                place = (
                    os.path.relpath(folder, layout.root)
                    if folder.is_relative_to(layout.root)
                    else str(folder)
                )
                write_text(path, json.dumps({"tag": tag, "folder": place, "recipe": recipe}))

    async def _build(
        self, folder: Path, recipe: Recipe, dockerfile: bytes, tag: str, args: Mapping[str, str], write: Write
    ) -> str:
        request = partial(self._api_build, folder, recipe, tag, args)
        if self._engine.is_podman:
            return await _request(self._engine, request, write)
        if lack := await self._why_not_buildkit():
            problem = await _request(self._engine, request, write)
            needed = problem and (recipe.contexts or _NEEDS_BUILDKIT.search(dockerfile))
            return f"{problem}. It seems to need BuildKit, {lack}" if needed else problem
        options = ["--tag", tag, "--network", self._network, f"--target={recipe.target or ''}"]
        options += [f"--build-context={name}={place}" for name, place in recipe.contexts.items()]
        file = folder.absolute() / recipe.dockerfile
        options += [f"--build-arg={name}={value}" for name, value in args.items()]
        # The engine has the standard syntax built in, which saves asking a registry for it at each build.
        if _STANDARD_SYNTAX.match(dockerfile) and version_gte(self._engine.api.api_version, _HEREDOCS_API):
            with tempfile.TemporaryDirectory(prefix="meta-harness-") as scratch:
                (plain := Path(scratch, "Dockerfile")).write_bytes(_STANDARD_SYNTAX.sub(b"", dockerfile))
                with suppress(FileNotFoundError):
                    shutil.copy(f"{file}.dockerignore", f"{plain}.dockerignore")
                problem = await self._buildx(folder, [*options, "--file", str(plain)], write)
            if "dockerfile parse error" not in problem:
                return problem
        return await self._buildx(folder, [*options, "--file", str(file)], write)

    def _api_build(
        self, folder: Path, recipe: Recipe, tag: str, args: Mapping[str, str], api: docker.APIClient
    ) -> Iterator[Event]:
        """By Docker's classic builder, or by Podman's, which knows BuildKit's syntax."""
        named = process_dockerfile(recipe.dockerfile, str(folder))
        ignored = _ignored(folder, recipe.dockerfile)
        if self._engine.is_podman:
            # Podman ignores `network_mode`, and would build in the machine's own network.
            network = {"Name": "network", "Path": "" if self._network == "default" else self._network}
            api.params = {"nsoptions": json.dumps([{"Name": "user", "Host": True}, network])}
            if (folder / f"{recipe.dockerfile}.dockerignore").exists():
                # It reads only `.dockerignore`, which `tar` writes anew for a Dockerfile given as text.
                named = (".dockerfile.given", (folder / recipe.dockerfile).read_text())
        with tempfile.TemporaryFile() as context:
            tar(folder, ignored, named, context)
            yield from api.build(
                fileobj=context,
                custom_context=True,
                dockerfile=named[0],
                tag=tag,
                target=recipe.target,
                buildargs=dict(args),
                network_mode=self._network,
                rm=True,
                forcerm=True,
                decode=True,
            )

    async def _why_not_buildkit(self) -> str | None:
        if self._network not in ("default", "none"):
            return "which cannot join the network that [terminal] network names"
        self._has_buildx = self._has_buildx or not await self._docker(["buildx", "version"], lambda _: None)
        return None if self._has_buildx else "so install Docker's buildx plugin"

    async def _buildx(self, folder: Path, options: Sequence[str], write: Write) -> str:
        # The `default` builder is the engine's own, which sees its images. The current one may be remote.
        command = ["buildx", "build", "--builder", "default", "--progress", "plain", "--load"]
        return await self._docker([*command, *options, str(folder.absolute())], write)

    async def _docker(self, arguments: Sequence[str], write: Write) -> str:
        """Runs the `docker` command against this engine. Returns its error message, if it failed."""
        env = {name: value for name, value in os.environ.items() if name != "DOCKER_CONTEXT"}
        env |= {"DOCKER_HOST": f"unix://{self._engine.address}", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
        try:
            process = await asyncio.create_subprocess_exec(
                "docker",
                *arguments,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=env,
                start_new_session=True,
                limit=_MAX_LINE_BYTES,
            )
        except OSError as error:
            return f"`docker` could not start: {error.strerror}"
        assert process.stdout
        problem = ""
        try:
            # By lines, so that no secret is cut in two before it is masked.
            while line := await _line(process.stdout):
                write(line)
                if line.startswith("ERROR: ") or (line.strip() and not problem.startswith("ERROR: ")):
                    problem = line.strip()
            return (problem.removeprefix("ERROR: ") or "it was killed") if await process.wait() else ""
        finally:
            if process.returncode is None:
                # The plugin is a child of `docker`. The engine cancels a build whose client has gone.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.communicate()

    async def _once(
        self, name: str, subject: str, job: Job, timeout_s: float, args: Mapping[str, str]
    ) -> Image:
        if found := await self._find(name):
            return Image(found)
        async with self._locks[name], _exclusive(f"{self._engine.address} {name}"):
            if found := await self._find(name):
                return Image(found)
            output, redact = Excerpt(MAX_OUTPUT_BYTES), Redactor(secret_values(args))
            try:
                async with asyncio.timeout(timeout_s):
                    problem = await job(lambda text: output.add(redact(text).encode(errors="replace")))
            except TimeoutError:
                raise BuildError(f"{subject} took over {timeout_s:g} s", output.text(), True) from None
            if not (found := await self._find(name)):
                raise BuildError(f"{subject} could not be had: {redact(problem)}", output.text())
            return Image(found, output.text())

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
    """A lock among this user's runs on this machine."""
    name = hashlib.sha256(f"{os.getuid()} {key}".encode()).hexdigest()
    lock = FileLock(Path(tempfile.gettempdir(), f"meta-harness-image-{name}.lock"))
    while not lock.is_locked:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            await asyncio.sleep(0.2)
    try:
        yield
    finally:
        lock.release()


async def _line(stream: asyncio.StreamReader) -> str:
    try:
        return (await stream.readline()).decode(errors="replace")
    except ValueError:
        return "[... a long line omitted ...]\n"


async def _request(engine: DockerEngine, request: Request, write: Write) -> str:
    """A job that the engine's API does by itself."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Queue[str] = asyncio.Queue()

    def keep(event: Event) -> None:
        if not event.get("progressDetail"):
            write(event.get("stream") or (f"{event['status']}\n" if "status" in event else ""))

    def end(problem: str) -> None:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(ended.put_nowait, problem)

    with ImageJob(engine, request, keep, end):
        return await ended.get()
