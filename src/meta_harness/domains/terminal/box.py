"""A started container, as the phases use it: commands that report to a phase, and our own chores."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from meta_harness.domains.terminal.environment.base import CommandResult
from meta_harness.domains.terminal.phases import CommandError, Phase
from meta_harness.domains.terminal.secrets import Redactor
from meta_harness.domains.terminal.task.records import EnvironmentSpec, Healthcheck, NetworkPolicy

if TYPE_CHECKING:
    from meta_harness.domains.terminal.environment.environment import Environment

_ROOT = "0"
_CHORE_S = 120.0
_LOG_FOLDERS = "/logs/agent /logs/verifier /logs/artifacts"


class Box:
    def __init__(
        self, environment: "Environment", spec: EnvironmentSpec, env: Mapping[str, str], redact: Redactor
    ) -> None:
        self.environment = environment
        self.spec = spec
        self.env = env
        self.has_tests = False
        """Whether the image came with a /tests folder."""
        self.redact = redact

    async def start(self, phase: Phase) -> None:
        await self.environment.start()
        await self.enter(phase)
        found = await self.chore(
            f"mkdir -p {_LOG_FOLDERS} && chmod 777 {_LOG_FOLDERS} && ls -d /tests/. /logs; :"
        )
        self.has_tests = "/tests/." in found.split()
        if self.spec.upload_context:
            await self.environment.upload(self.spec.context, self.environment.workdir)

    async def enter(
        self, phase: Phase, network: NetworkPolicy | None = None, user: str | None = None
    ) -> None:
        """Puts the phase's network in force, and notes where and as whom the phase runs."""
        phase.identity, phase.user = self.environment.name, user
        if network and network != self.environment.network:
            await self.environment.set_network(network)
        phase.network = self.environment.network.mode

    async def run(
        self,
        phase: Phase,
        command: str,
        timeout_s: float,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> CommandResult:
        env = {**self.env, **(env or {})}
        result = await self.environment.exec(command, user=user, env=env, timeout_s=timeout_s)
        self.report(phase, result)
        return result

    def report(self, phase: Phase, result: CommandResult) -> None:
        shown = masked(result, self.redact)
        phase.write(shown.stdout)
        phase.write(shown.stderr)

    async def chore(self, command: str) -> str:
        """Runs one of our own commands, as root. Raises CommandError unless it succeeds."""
        result = await self.environment.exec(command, user=_ROOT, cwd="/", timeout_s=_CHORE_S)
        if result.exit_code:
            await self.environment.check()
            raise CommandError(f"The container cannot run a plain command: {result.stderr.strip()[:300]}")
        return result.stdout

    async def wait_until_healthy(self, phase: Phase, check: Healthcheck | None) -> None:
        """Failures in the start period are free. After it, `retries` in a row raise CommandError."""
        started, failures = time.monotonic(), 0
        while check:
            starting = time.monotonic() - started < check.start_period_s
            result = await self.run(phase, check.command, check.timeout_s)
            if result.exit_code == 0:
                return
            failures += not starting
            if failures >= max(1, check.retries):
                if result.timed_out:
                    raise TimeoutError(f"The health check gave no answer within {check.timeout_s:g} s")
                raise CommandError(f"The health check kept failing, last with status {result.exit_code}")
            await asyncio.sleep(check.start_interval_s if starting else check.interval_s)


def masked(result: CommandResult, redact: Redactor) -> CommandResult:
    mask = redact.pieces if result.truncated or result.timed_out else redact
    return replace(result, stdout=mask(result.stdout), stderr=mask(result.stderr))
