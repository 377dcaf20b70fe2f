"""One pass through a task's phases, from its image to its reward."""

import asyncio
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from meta_harness.domains.terminal.agents import Agent
from meta_harness.domains.terminal.box import Box
from meta_harness.domains.terminal.collect import Collector, Handover
from meta_harness.domains.terminal.environment.base import EngineLostError
from meta_harness.domains.terminal.phases import FAULTS, CommandError, Phase, PhaseError, PhaseLog
from meta_harness.domains.terminal.rewards import Rewards, combine, reaches
from meta_harness.domains.terminal.site import Site
from meta_harness.domains.terminal.task.records import EnvironmentSpec, Task, TaskStep, VerifierSpec
from meta_harness.domains.terminal.verifier import verify
from meta_harness.records import Outcome, Step

_SETUP_S = 360.0
_TRANSFER_S = 600.0
_LAST_LOGS_S = 20.0


@dataclass
class PassResult:
    """How a pass ended. It has rewards unless it has a fault."""

    rewards: Rewards = field(default_factory=dict)
    outcome: Outcome = field(default_factory=lambda: Outcome("ok"))
    """The agent's first failure, if it had one."""
    fault: str | None = None
    """The phase that broke, and how."""
    engine_lost: bool = False
    steps: int = 0
    """How many of the task's steps were graded."""
    verifier_output: str = ""


class Lifecycle:
    """Whatever happens, the logs are collected, the containers removed and each phase recorded."""

    def __init__(self, site: Site, task: Task, agent: Agent, keep: Callable[[Step], None]) -> None:
        self._site = site
        self._task = task
        self._agent = agent
        self._log = PhaseLog(task.name, agent.name, site.waived(task), site.redactor(task), site.hooks, keep)
        self._images: dict[tuple[Path, str | None], str] = {}
        self._boxes: list[Box] = []
        self._uncollected: Box | None = None
        self._image_tests: Path | None = None
        self._result = PassResult()

    async def run(self) -> PassResult:
        with tempfile.TemporaryDirectory(prefix="meta-harness-", ignore_cleanup_errors=True) as scratch:
            self._scratch = Path(scratch)
            try:
                await self._steps(await self._prepare())
            except PhaseError as error:
                self._result.fault = str(error)
                self._result.engine_lost = isinstance(error.__cause__, EngineLostError)
            finally:
                try:
                    if self._uncollected:
                        with suppress(PhaseError):
                            await self._collect(self._uncollected, None)
                finally:
                    await self._clean_up()
        return self._result

    async def _prepare(self) -> Box:
        async with self._log.phase("build") as phase:
            for spec in self._task.containers:
                image = await self._site.image(spec)
                self._images[spec.context, spec.image] = image.id
                phase.identity = phase.identity or image.id
                phase.write(self._log.redact(image.output))
            if not all(step.verifier.environment for step in self._task.steps):
                await self._site.engine.fetch_helper()
        async with self._log.phase("start", _TRANSFER_S) as phase:
            box = await self._start(self._task.environment, phase)
            self._uncollected = box
            if box.has_tests:
                # The agent may change them, and the task's tests may build on them.
                self._image_tests = self._scratch / "tests.tar"
                await box.environment.save("/tests", self._image_tests)
        async with self._log.phase("health_check") as phase:
            await box.enter(phase)
            await box.wait_until_healthy(phase, box.spec.healthcheck)
        return box

    async def _start(self, spec: EnvironmentSpec, phase: Phase) -> Box:
        env = self._site.variables(spec)
        image = self._images[spec.context, spec.image]
        environment = self._site.environment(spec, image, env, self._task.network_policies)
        self._boxes.append(box := Box(environment, spec, env, self._log.redact))
        await box.start(phase)
        return box

    async def _steps(self, box: Box) -> None:
        earned: list[Rewards] = []
        for step in self._task.steps:
            self._log.task_step, self._uncollected = step.name, box
            await self._set_up(box, step)
            await self._work(box, step)
            earned.append(await self._verify(box, step, await self._collect(box, step)))
            if not reaches(earned[-1], step.min_reward):
                break
        self._result.steps = len(earned)
        self._result.rewards = combine(earned, self._task.reward_strategy)

    async def _set_up(self, box: Box, step: TaskStep) -> None:
        async with self._log.phase("agent_setup") as phase:
            await box.enter(phase, box.spec.network, step.agent.user)
            if step.files:
                await box.environment.upload(step.files, box.environment.workdir)
            has_script = step.files and (step.files / "setup.sh").is_file()
            # Without a script, this still shows that the agent's user can have a shell.
            result = await box.run(phase, "bash setup.sh" if has_script else ":", _SETUP_S, step.agent.user)
            if result.timed_out:
                raise TimeoutError(f"The set-up ran for more than {_SETUP_S:g} s")
            if result.exit_code:
                what = "setup.sh" if has_script else "The agent's shell"
                raise CommandError(f"{what} exited with status {result.exit_code}")
            await box.wait_until_healthy(phase, step.healthcheck)

    async def _work(self, box: Box, step: TaskStep) -> None:
        async with self._log.phase("agent_run") as phase:
            await box.enter(phase, step.agent.network, step.agent.user)
            timeout_s = step.agent.timeout_s or self._site.settings.agent_timeout_s
            outcome = await self._agent.work(box, step, phase, timeout_s)
            if outcome.status != "ok":
                late = outcome.status == "timeout"
                kind = "AgentTimeout" if late else "AgentError"
                phase.fail("timeout" if late else "error", kind, outcome.error or outcome.status)
                if self._result.outcome.status == "ok":
                    self._result.outcome = outcome
            await box.environment.check()

    async def _collect(self, box: Box, step: TaskStep | None) -> Handover:
        self._uncollected = None
        limit_s = _TRANSFER_S + sum(c.timeout_s for c in step.verifier.collect) if step else _LAST_LOGS_S
        async with self._log.phase("collect_logs", limit_s) as phase:
            await box.enter(phase)
            return await Collector(box, phase, self._log, self._scratch).collect(step)

    async def _verify(self, box: Box, step: TaskStep, handover: Handover) -> Rewards:
        spec, last = step.verifier, step is self._task.steps[-1]
        async with self._log.phase("verify", spec.timeout_s + _TRANSFER_S) as phase:
            if spec.environment:
                if last:
                    await self._remove(box, phase)
                return await self._verify_separately(spec, spec.environment, handover, phase)
            await box.enter(phase, spec.network, spec.user)
            environment = self._site.engine.verifier_environment(box.environment)
            self._boxes.append(tests := Box(environment, box.spec, box.env, box.redact))
            await environment.start()
            if self._image_tests:
                await environment.restore(self._image_tests, "/tests")
            rewards = await self._run_tests(tests, spec, phase)
            if not last:
                await environment.release()
                await box.chore("rm -rf /tests; chmod 777 /logs/verifier")
            return rewards

    async def _verify_separately(
        self, spec: VerifierSpec, environment: EnvironmentSpec, handover: Handover, phase: Phase
    ) -> Rewards:
        box = await self._start(environment, phase)
        await box.wait_until_healthy(phase, box.spec.healthcheck)
        for folder, home in handover:
            if any(folder.iterdir()):
                await box.environment.upload(folder, home)
        await box.enter(phase, spec.network, spec.user)
        return await self._run_tests(box, spec, phase)

    async def _run_tests(self, box: Box, spec: VerifierSpec, phase: Phase) -> Rewards:
        """Removes `box` once it has given a reward."""
        collector = Collector(box, phase, self._log, self._scratch)
        rewards = await verify(box, spec, phase, collector, self._site.resolve(spec.env), self._scratch)
        self._result.verifier_output = phase.output.text()
        await self._remove(box, phase)
        return rewards

    async def _clean_up(self) -> None:
        self._log.task_step = None
        async with self._log.phase("clean_up") as phase:
            phase.identity = self._boxes[0].environment.name if self._boxes else None
            await asyncio.gather(*(self._remove(box, phase) for box in list(self._boxes)))

    async def _remove(self, box: Box, phase: Phase) -> None:
        """A failure is noted on the phase, and replaces neither an earlier error nor a reward."""
        try:
            await box.environment.stop()
        except FAULTS as error:
            phase.fail("error", type(error).__name__, str(error))
        else:
            self._boxes.remove(box)
