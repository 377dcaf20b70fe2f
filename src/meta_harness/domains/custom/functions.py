"""A workspace's scorer and tools, seen from the host: their files, and the processes that run them."""

import asyncio
import hashlib
import sys
from contextlib import suppress
from importlib import metadata
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from meta_harness.core.config.task import CustomConfig
from meta_harness.core.worker import Worker
from meta_harness.errors import InputError, RequestError, UnscoredError

_LOAD_S = 120.0


class Sources:
    """The functions' files, found without running any; their digests; the versions of what they import."""

    def __init__(self, root: Path, config: CustomConfig) -> None:
        self.paths, imported = _find(root, config)
        self.packages = _versions(imported - sys.stdlib_module_names - {"meta_harness"})
        self.contents = _contents(self.paths)

    def unchanged(self) -> bool:
        return self.contents == _contents(self.paths)


def _find(root: Path, config: CustomConfig) -> tuple[list[Path], set[str]]:
    """The named scripts, the modules that they import from their own folders, and `files`; other imports."""
    references = filter(None, (config.own_scorer, *config.tools))
    scripts = sorted({root / reference.rpartition(":")[0] for reference in references})
    found = {*scripts, *(root / name for name in config.files)}
    for path in sorted(found):
        if not path.exists():
            raise InputError(f"{path} does not exist. Write it, or mend [custom].")
    imported: set[str] = set()
    for script in scripts:
        finder = ModuleFinder([str(each.parent) for each in scripts])
        # What cannot be compiled is reported, with its line, when it is run.
        with suppress(SyntaxError, ValueError, ImportError, AttributeError):
            finder.run_script(str(script))
        found |= {Path(file) for module in finder.modules.values() if (file := vars(module)["__file__"])}
        imported |= {name.partition(".")[0] for name in finder.badmodules}
    return sorted(found), imported


def _versions(modules: set[str]) -> dict[str, str]:
    providers = metadata.packages_distributions() if modules else {}
    return {name: metadata.version(name) for module in modules for name in providers.get(module, ())}


def _contents(paths: list[Path]) -> list[tuple[str, str]]:
    """The name and digest of each file, those within folders too."""
    found = []
    for path in paths:
        for file in (path, *sorted(path.rglob("*"))):
            if file.is_file() and "__pycache__" not in file.parts:
                with file.open("rb") as stream:
                    digest = hashlib.file_digest(stream, "sha256").hexdigest()
                found.append((str(file.relative_to(path.parent)), digest))
    return found


class FunctionError(UnscoredError, InputError):
    """The scorer or a tool failed on one call. It stops the run only if it fails on others too."""


class FunctionPool:
    """Starts workers as calls need them, for as long as `sources` stay as they were."""

    def __init__(self, root: Path, config: CustomConfig, sources: Sources) -> None:
        self.schemas: list[dict[str, Any]] = []
        """The tools, once a worker has started."""
        self._root, self._config, self._sources = root, config, sources
        self._slots = asyncio.Semaphore(config.workers)
        self._idle: list[Worker] = []

    async def start(self) -> None:
        """Raises InputError where the functions cannot be loaded."""
        self._idle.append(await self._spawn())

    async def call(self, method: str, title: str, **arguments: Any) -> Any:
        """Raises RequestError for the caller's fault, UnscoredError for this call's, else InputError."""
        async with self._slots:
            worker = self._idle.pop() if self._idle else await self._spawn()
            reply = await _call(worker, method, title, self._config.timeout_s, arguments)
            self._idle.append(worker)
        return _result(reply)

    async def close(self) -> None:
        while self._idle:
            await asyncio.to_thread(self._idle.pop().close)

    async def _spawn(self) -> Worker:
        if not await asyncio.to_thread(self._sources.unchanged):
            raise InputError("The scorer, a tool or one of their files changed during the run. Run again.")
        config, files = self._config, list(map(str, self._sources.paths))
        worker = Worker("meta_harness.domains.custom.worker", cwd=self._root)
        arguments = {"scorer": config.own_scorer, "tools": config.tools, "files": files}
        title, timeout_s = "Loading the functions of [custom]", max(_LOAD_S, config.timeout_s)
        reply = await _call(worker, "load", title, timeout_s, arguments)
        if "result" not in reply:
            worker.kill()
        self.schemas = _result(reply)
        return worker


async def _call(worker: Worker, method: str, title: str, timeout_s: float, arguments: dict[str, Any]) -> Any:
    failure: type[Exception] = InputError if method == "load" else FunctionError
    try:
        return await worker.acall(method, timeout_s, **arguments)
    except TimeoutError:
        # A tool may be waiting on a service that is slow just now. A scorer would overrun again.
        failure = UnscoredError if method == "tool" else failure
        raise failure(f"{title} took over {timeout_s:g} s. The limit is [custom] timeout_s.") from None
    except ChildProcessError:
        raise failure(f"{title} ended its process.") from None


def _result(reply: dict[str, Any]) -> Any:
    if "refused" in reply:
        raise RequestError(reply["refused"], reply["kind"])
    if "transient" in reply:
        raise UnscoredError(reply["transient"])
    if "failed" in reply:
        raise FunctionError(f"{reply['failed']}.")
    if "fault" in reply:
        raise InputError(f"{reply['fault']}. Mend it and run again; no candidate was charged with this.")
    return reply["result"]
