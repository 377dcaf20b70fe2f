"""The agents that work on a task: a candidate harness, and two controls that check the task itself."""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import orjson
from pydantic import BaseModel, ConfigDict, Field

from meta_harness.core.validation import parse_arguments
from meta_harness.domains.base import Attempt
from meta_harness.domains.terminal.files import stage
from meta_harness.domains.terminal.phases import Phase
from meta_harness.domains.terminal.provision import Provisioner, TaskContainer, masked
from meta_harness.domains.terminal.task import Task, TaskStep
from meta_harness.domains.terminal.task_tools import TaskTools
from meta_harness.errors import RequestError
from meta_harness.records import Outcome, SolveLimits, Step

if TYPE_CHECKING:
    from meta_harness.domains.terminal.environment.shell import Interactive


MAX_PROGRAMS = 16
_LONGEST_WAIT_S = 86_400


class Agent(Protocol):
    name: str

    async def work(self, container: TaskContainer, step: TaskStep, phase: Phase, timeout_s: float) -> Outcome:
        """Its own failure is an Outcome. A failure of the container is raised."""


class Nothing:
    """Touches nothing. A task that it passes tests nothing."""

    name = "nothing"

    async def work(self, container: TaskContainer, step: TaskStep, phase: Phase, timeout_s: float) -> Outcome:
        return Outcome("ok")


class Oracle:
    """Runs the task's own solution."""

    name = "oracle"

    def __init__(self, provisioner: Provisioner, task: Task) -> None:
        self._folder = task.folder
        self._env = {"DEBIAN_FRONTEND": "noninteractive"} | provisioner.resolve(task.solution_env)

    async def work(self, container: TaskContainer, step: TaskStep, phase: Phase, timeout_s: float) -> Outcome:
        if step.solution is None:
            return Outcome("error", error="There is no solution/solve.sh")
        with tempfile.TemporaryDirectory(prefix="meta-harness-") as staged:
            await asyncio.to_thread(stage, [step.solution], self._folder, Path(staged))
            await container.environment.upload(Path(staged), "/solution")
        result = await container.run(phase, "/solution/solve.sh", timeout_s, step.agent.user, self._env)
        await container.run_as_root("rm -rf /solution")
        if result.timed_out:
            return Outcome("timeout", error=f"The solution ran for more than {timeout_s:g} s")
        if result.exit_code:
            return Outcome("error", error=f"The solution exited with status {result.exit_code}")
        return Outcome("ok")


class AgentClock:
    """Times an agent's commands and model calls. Overlapping work counts once, and queueing not at all."""

    def __init__(self) -> None:
        self._spent_s = 0.0
        self._until = time.monotonic()
        self._running = 0

    def read(self) -> float:
        now = time.monotonic()
        if self._running:
            self._spent_s += now - self._until
            self._until = now
        return self._spent_s

    @contextmanager
    def running(self) -> Iterator[None]:
        self.read()
        self._until = time.monotonic()
        self._running += 1
        try:
            yield
        finally:
            self.read()
            self._running -= 1

    def add(self, duration_s: float) -> None:
        """Counts work that has just ended."""
        self.read()
        now = time.monotonic()
        self._spent_s += min(duration_s, now - self._until)
        self._until = now


class RerunError(Exception):
    """The sandbox must repeat a solve that has changed its container, so the task must start afresh."""


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


class _Start(_Request):
    command: str


class _Command(_Start):
    timeout_s: float | None = Field(default=None, gt=0, le=_LONGEST_WAIT_S)


class _Program(_Request):
    program: int


class _Keys(_Program):
    keys: str = ""
    wait_s: float = Field(default=1, ge=0, le=_LONGEST_WAIT_S)


class HarnessAgent:
    """A candidate, for one run of a task. It stays in its sandbox, and reaches the container by requests.

    With `alone` no other trial shares the sandbox, so a crash of the sandbox is this trial's doing.
    """

    name = "harness"

    def __init__(self, provisioner: Provisioner, attempt: Attempt, *, alone: bool) -> None:
        self.acted = False
        """Whether it has run anything in the container."""
        self._provisioner = provisioner
        self._attempt = attempt
        self._alone = alone
        self._model = attempt.services["model"]

    async def work(self, container: TaskContainer, step: TaskStep, phase: Phase, timeout_s: float) -> Outcome:
        self._container, self._phase, self._clock = container, phase, AgentClock()
        self._shell = container.environment.shell(user=step.agent.user, env=container.env)
        self._programs: dict[int, Interactive] = {}
        self._opened = 0
        services = self._attempt.services
        services.update(
            model=self._ask, shell=self._run, interact=self._open, keys=self._type, hang_up=self._close
        )
        tools = TaskTools(self._provisioner, container, step.agent.user, self._traced)
        limit = self._provisioner.settings.max_requests
        limits = SolveLimits(timeout_s, limit, lambda: self._clock.read(), self._before_restart, self._alone)
        try:
            async with tools.offered(services, phase, acted=self.acted):
                return await self._attempt.solve(step.instruction, limits)
        except RerunError:
            if not self._alone:
                raise
            return Outcome("error", error="The harness brought its sandbox down, also when it ran alone")
        finally:
            services["model"] = self._model
            self._shell.close()

    def _before_restart(self) -> None:
        if self.acted:
            raise RerunError("The sandbox has to repeat the solve, which needs a fresh container")
        self._clock = AgentClock()

    async def _ask(self, arguments: dict[str, Any]) -> Any:
        reply = await self._model(arguments)
        # The step's duration is that of the reply alone, without queueing or retries.
        if not (step := self._attempt.steps[-1]).cached:
            self._clock.add(step.duration_s)
        return reply

    async def _run(self, arguments: dict[str, Any]) -> dict[str, Any]:
        request = parse_arguments(_Command, arguments)
        timeout_s = request.timeout_s or self._provisioner.settings.command_timeout_s
        with self._traced("shell", request.command) as detail:
            result = await self._shell.run(request.command, timeout_s=timeout_s)
            self._container.report(self._phase, result)
            reply = asdict(masked(result, self._provisioner.redact))
            detail |= {name: reply[name] for name in ("exit_code", "timed_out", "truncated")}
            gap = "\n" if reply["stdout"] and reply["stderr"] and reply["stdout"][-1] != "\n" else ""
            detail["output"] = reply["stdout"] + gap + reply["stderr"]
        return reply

    async def _open(self, arguments: dict[str, Any]) -> int:
        command = parse_arguments(_Start, arguments).command
        number = self._opened = self._opened + 1
        if len(self._programs) >= MAX_PROGRAMS:
            raise RequestError(f"At most {MAX_PROGRAMS} interactive programs may be open. Close one.")
        with self._traced("shell", command) as detail:
            detail["program"] = number
            self._programs[number] = await self._shell.open(command)
        return number

    async def _type(self, arguments: dict[str, Any]) -> dict[str, Any]:
        request = parse_arguments(_Keys, arguments)
        program = self._program(request)
        with self._traced("keys", request.keys) as detail:
            program.send(request.keys)
            screen = await program.read(timeout_s=request.wait_s)
            self._phase.write(self._container.redact.pieces(screen.output))
            reply = {**asdict(screen), "output": self._provisioner.redact.pieces(screen.output)}
            detail |= {"program": request.program, **reply}
        return reply

    async def _close(self, arguments: dict[str, Any]) -> None:
        request = parse_arguments(_Program, arguments)
        program = self._program(request)
        del self._programs[request.program]
        with self._clock.running():
            await program.close()

    def _program(self, request: _Program) -> "Interactive":
        if request.program not in self._programs:
            raise RequestError("That program is closed. Start one with `self.interact`.")
        return self._programs[request.program]

    @contextmanager
    def _traced(self, kind: str, text: str) -> Iterator[dict[str, Any]]:
        self.acted = True
        with traced(self._attempt, kind, text) as detail, self._clock.running():
            yield detail


@contextmanager
def traced(attempt: Attempt, kind: str, text: str) -> Iterator[dict[str, Any]]:
    """Records the step also if it is cut short, as by the agent's timeout."""
    detail: dict[str, Any] = {}
    started = time.monotonic()
    try:
        yield detail
    except BaseException as error:
        detail["error"] = str(error) or "The agent's run ended first"
        raise
    finally:
        output, duration_s = detail.pop("output", None), time.monotonic() - started
        attempt.record(Step(kind, text, output, duration_s, detail=orjson.dumps(detail).decode()))
