"""Takes logs and artifacts out of a container."""

import asyncio
import hashlib
import shlex
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from meta_harness.domains.terminal.box import Box
from meta_harness.domains.terminal.environment.base import MissingPathError, TooLargeError
from meta_harness.domains.terminal.phases import KEPT_CHARS, Phase, PhaseLog
from meta_harness.domains.terminal.task.records import Artifact, TaskStep
from meta_harness.records import Step

_KEPT_FILES = 20
_LISTED_FILES = 1000

Handover = list[tuple[Path, str]]
"""Copies on the host, each with the folder of the container that its content came from."""


class Collector:
    """Notes each file's digest on the phase, and keeps the text of the first few as `log` steps."""

    def __init__(self, box: Box, phase: Phase, log: PhaseLog, scratch: Path) -> None:
        self._box = box
        self._phase = phase
        self._log = log
        self._scratch = scratch

    async def collect(self, step: TaskStep | None) -> Handover:
        """Without a step, takes only the logs, for which the container need not be running."""
        await self.take("/logs/agent")
        for command in step.verifier.collect if step else ():
            result = await self._box.run(self._phase, command.command, command.timeout_s, command.user)
            if result.exit_code:
                self._phase.fail("error", "CommandError", f"A collect command exited with {result.exit_code}")
        handover = [(await self.take("/logs/artifacts"), "/logs/artifacts")]
        return handover + [await self._artifact(artifact) for artifact in (step.artifacts if step else ())]

    async def take(self, source: str, home: str | None = None, exclude: Sequence[str] = ()) -> Path:
        """A folder with what `source` holds, empty if that is absent or too large. `home` names its files."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            download = await self._box.environment.download(source, folder)
        except MissingPathError:
            return folder
        except TooLargeError as error:
            self._phase.fail("error", type(error).__name__, f"{source} was left behind: {error}")
            return folder
        for name in download.files:
            if _is_excluded(name, exclude):
                (folder / name).unlink()
            elif len(self._phase.artifacts) < _LISTED_FILES:
                await self._note(folder / name, str(PurePosixPath(home or source, name)))
        for name in download.links:
            if _is_excluded(name, exclude):
                (folder / name).unlink()
        return folder

    async def _artifact(self, artifact: Artifact) -> tuple[Path, str]:
        source = PurePosixPath(self._box.environment.workdir, artifact.source)
        is_folder = await self._box.chore(f"if [ -d {shlex.quote(str(source))} ]; then echo yes; fi")
        home = str(source if is_folder else source.parent)
        return await self.take(str(source), home, artifact.exclude), home

    async def _note(self, file: Path, path: str) -> None:
        path = path.encode(errors="replace").decode()
        self._phase.artifacts[path], start = await asyncio.to_thread(_read, file)
        if len(self._phase.artifacts) <= _KEPT_FILES and "\0" not in start:
            redact = self._log.redact
            self._log.record(Step("log", path, redact.pieces(start) if len(start) == KEPT_CHARS else start))


def _read(file: Path) -> tuple[str, str]:
    with file.open("rb") as data, file.open(encoding="utf-8", errors="replace") as text:
        return hashlib.file_digest(data, "sha256").hexdigest(), text.read(KEPT_CHARS)


def _is_excluded(name: str, patterns: Sequence[str]) -> bool:
    """As tar does it: a pattern may match any run of the path's parts."""
    plain = (pattern.removeprefix("./").rstrip("/") for pattern in patterns)
    return any(fnmatch(f"/{name}/", f"*/{pattern}/*") for pattern in plain)
