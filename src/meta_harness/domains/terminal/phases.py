"""Records each phase of one run of a task as a step, and tells the user's hooks."""

import asyncio
import inspect
import runpy
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import orjson

from meta_harness.core.excerpt import Excerpt
from meta_harness.core.secrets import Redactor
from meta_harness.domains.terminal.environment import (
    BuildError,
    ContainerLostError,
    EngineLostError,
    OperationError,
    StartError,
)
from meta_harness.errors import InputError, SandboxError
from meta_harness.records import Step

KEPT_CHARS = 64_000


@dataclass(frozen=True)
class Event:
    """Something that happened in a trial. Secrets are already masked."""

    kind: Literal["start", "output", "end"]
    phase: str
    task: str
    attempt: str
    """The same for all events of one run of the task."""
    text: str = ""
    """For `output`: what a command printed."""
    record: Mapping[str, Any] = field(default_factory=dict)
    """For `end`: the phase's `status`, `error`, `exception_type` and the rest, as in the `phases` view."""


Hook = Callable[[Event], object]


def load_hooks(root: Path, references: Sequence[str]) -> list[Hook]:
    """The functions named as `FILE.py:NAME`. Each file runs once."""
    modules: dict[str, dict[str, Any]] = {}
    hooks = []
    for reference in references:
        file, _, name = reference.rpartition(":")
        try:
            if file not in modules:
                modules[file] = runpy.run_path(str(root / file))
        except Exception as error:
            raise InputError(f"Cannot load the hook {reference}: {type(error).__name__}: {error}") from None
        if not callable(hook := modules[file].get(name)):
            raise InputError(f"{root / file} defines no function `{name}`. Mend [terminal] hooks.")
        if inspect.iscoroutinefunction(hook):
            raise InputError(f"The hook {reference} is async. Make it a plain function.")
        hooks.append(hook)
    return hooks


class CommandError(Exception):
    """A command that the task itself gives, such as its health check, did not succeed."""


class RewardError(Exception):
    """The verifier left no usable reward."""


FAULTS = (
    BuildError,
    StartError,
    ContainerLostError,
    EngineLostError,
    OperationError,
    CommandError,
    RewardError,
    TimeoutError,
)
"""What can go wrong with one task's container, as opposed to the run as a whole."""


class PhaseError(Exception):
    """One of `FAULTS` ended a phase."""


@dataclass
class Phase:
    """A phase under way. Its body fills in what it learns."""

    name: str
    on_output: Callable[[str], None]
    identity: str | None = None
    user: str | None = None
    network: str | None = None
    status: str = "ok"
    exception_type: str | None = None
    errors: list[str] = field(default_factory=list)
    artifacts: dict[str, str] = field(default_factory=dict)
    output: Excerpt = field(default_factory=lambda: Excerpt(KEPT_CHARS))

    def fail(self, status: str, exception_type: str, message: str) -> None:
        """The first failure decides the status. Later ones are appended."""
        if self.status == "ok":
            self.status, self.exception_type = status, exception_type
        self.errors.append(message)

    def write(self, text: str) -> None:
        """Keeps what a command printed, and tells the hooks. Secrets must be masked already."""
        if text:
            self.output.add(text.encode(errors="replace"))
            self.on_output(text)


@dataclass
class PhaseLog:
    """Records the phases of one run of a task."""

    task: str
    agent: str
    waived: Sequence[str]
    redact: Redactor
    hooks: Sequence[Hook]
    keep: Callable[[Step], None]
    task_step: str | None = None
    attempt: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def record(self, step: Step) -> None:
        self.keep(self.redact.step(step))

    @asynccontextmanager
    async def phase(self, name: str, limit_s: float | None = None) -> AsyncIterator[Phase]:
        """Turns one of `FAULTS` into PhaseError. Anything else is recorded too, and passes through."""
        phase: Phase = Phase(name, lambda text: self._fire(phase, "output", text=text))
        started_at, started = time.time(), time.monotonic()
        self._fire(phase, "start")
        try:
            async with asyncio.timeout(limit_s):
                yield phase
        except FAULTS as error:
            late = isinstance(error, TimeoutError) or getattr(error, "timed_out", False)
            message = self.redact(
                ". ".join([str(error) or "It took too long", *getattr(error, "__notes__", ())])
            )
            phase.write(self.redact(getattr(error, "output", "")))
            phase.fail("timeout" if late else "error", type(error).__name__, message)
            raise PhaseError(f"{name}: {message}") from error
        except BaseException as error:
            status = "error" if isinstance(error, SandboxError) else "interrupted"
            phase.fail(status, type(error).__name__, str(error) or "The run was stopped")
            raise
        finally:
            self._fire(phase, "end", record=self._describe(phase, started_at))
            detail = orjson.dumps(self._describe(phase, started_at)).decode()
            # Not masked as a whole: a password may be a word such as "agent", or the task's name.
            output = self.redact(phase.output.text())
            self.keep(Step("phase", name, output, time.monotonic() - started, detail=detail))

    def _describe(self, phase: Phase, started_at: float) -> dict[str, Any]:
        return {
            "task": self.task,
            "task_step": self.task_step,
            "attempt": self.attempt,
            "agent": self.agent,
            "status": phase.status,
            "started_at": started_at,
            "identity": phase.identity,
            "user": phase.user,
            "network": phase.network,
            "artifacts": {self.redact(path): digest for path, digest in phase.artifacts.items()},
            "waived": list(self.waived),
            "exception_type": phase.exception_type,
            "error": self.redact("\n".join(phase.errors)) or None,
        }

    def _fire(self, phase: Phase, kind: Any, **fields: Any) -> None:
        for hook in self.hooks:
            try:
                hook(Event(kind, phase.name, self.task, self.attempt, **fields))
            except Exception as error:
                # A hook's bug must neither change a score nor keep a container alive.
                if (message := f"A hook failed: {type(error).__name__}: {error}") not in phase.errors:
                    phase.errors.append(message)
