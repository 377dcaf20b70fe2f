"""Who works on a task, and the two who check the task itself."""

from typing import Protocol

from meta_harness.domains.terminal.box import Box
from meta_harness.domains.terminal.phases import Phase
from meta_harness.domains.terminal.site import Site
from meta_harness.domains.terminal.task.records import Task, TaskStep
from meta_harness.records import Outcome


class Agent(Protocol):
    name: str

    async def work(self, box: Box, step: TaskStep, phase: Phase, timeout_s: float) -> Outcome:
        """Its own failure is an Outcome. A failure of the container is raised."""


class Nothing:
    """Touches nothing. A task that it passes tests nothing."""

    name = "nothing"

    async def work(self, box: Box, step: TaskStep, phase: Phase, timeout_s: float) -> Outcome:
        return Outcome("ok")


class Oracle:
    """Runs the task's own solution."""

    name = "oracle"

    def __init__(self, site: Site, task: Task) -> None:
        self._env = site.resolve(task.solution_env)

    async def work(self, box: Box, step: TaskStep, phase: Phase, timeout_s: float) -> Outcome:
        if step.solution is None:
            return Outcome("error", error="There is no solution/solve.sh")
        await box.environment.upload(step.solution, "/solution")
        await box.chore("chmod -R a+rX /solution && chmod a+x /solution/solve.sh")
        result = await box.run(phase, "/solution/solve.sh", timeout_s, step.agent.user, self._env)
        await box.chore("rm -rf /solution")
        if result.timed_out:
            return Outcome("timeout", error=f"The solution ran for more than {timeout_s:g} s")
        if result.exit_code:
            return Outcome("error", error=f"The solution exited with status {result.exit_code}")
        return Outcome("ok")
