"""Grades a harness on a task, and settles whose fault a broken pass is."""

import asyncio
from collections.abc import Callable

from meta_harness.domains.base import Attempt
from meta_harness.domains.terminal.agents import Agent, Nothing, Oracle
from meta_harness.domains.terminal.harness_agent import HarnessAgent, RerunError
from meta_harness.domains.terminal.lifecycle import Lifecycle, PassResult
from meta_harness.domains.terminal.site import Site
from meta_harness.domains.terminal.task.folder import folder_digest
from meta_harness.domains.terminal.task.records import Task
from meta_harness.errors import InputError, UnscoredError
from meta_harness.records import Grade, Step

_FEEDBACK_CHARS = 4_000


def reward_text(reward: float) -> str:
    """Stands for the target and the prediction of a task, which has no answer to compare."""
    return f"reward {reward:g}"


async def grade(site: Site, task: Task, attempt: Attempt) -> Grade:
    """Raises UnscoredError for a fault that is not shown to be the agent's."""
    if await asyncio.to_thread(folder_digest, task.folder) != task.digest:
        raise InputError(
            f"{task.folder} was edited during the run. Run the command again to use it as it is."
        )
    redact = site.redactor(task)
    try:
        result = await _judge(site, task, attempt)
    finally:
        # The harness's own steps too: it may print what it was shown.
        attempt.steps[:] = [step if step.kind == "phase" else redact.step(step) for step in attempt.steps]
    if result.fault:
        error = f"After the agent's commands, and only then, the task broke twice; {result.fault}"
        return Grade("error", prediction=reward_text(0), error=error)
    outcome, reward = result.outcome, result.rewards["reward"]
    shown = site.settings.verifier_feedback
    return Grade(
        outcome.status,
        reward,
        reward_text(reward),
        error=outcome.error and redact(outcome.error),
        error_site=outcome.error_site and redact(outcome.error_site),
        feedback=result.verifier_output[-_FEEDBACK_CHARS:] if shown else None,
        metrics={f"reward:{redact(key)}": value for key, value in result.rewards.items() if key != "reward"},
    )


async def _judge(site: Site, task: Task, attempt: Attempt) -> PassResult:
    """A fault is the agent's if it follows its commands in two fresh containers, and a control has none."""
    alone = suspected = False
    while True:
        agent = HarnessAgent(site, attempt, alone=alone)
        try:
            result = await Lifecycle(site, task, agent, attempt.record).run()
        except RerunError:
            alone = True
        else:
            suspect = agent.acted and not result.engine_lost
            if not result.fault or (suspected and suspect):
                return result
            if not suspect or not await _is_sound(site, task, attempt.record):
                raise UnscoredError(
                    f"the task {task.name} broke in {result.fault.rstrip('.')}. "
                    "The view `phases` has its output."
                )
            suspected = True
        evidence = [step for step in attempt.steps if step.kind in ("phase", "log")]
        attempt.restart()
        attempt.steps[:] = evidence


async def _is_sound(site: Site, task: Task, keep: Callable[[Step], None]) -> bool:
    """Whether the task yields a reward without the harness. Some do so only once they are solved."""
    controls: list[Agent] = [Nothing()]
    if all(step.solution for step in task.steps):
        controls.append(Oracle(site, task))
    for agent in controls:
        result = await Lifecycle(site, task, agent, keep).run()
        # A control that stopped early says nothing of the later steps, unless no better one exists.
        if not result.fault and (result.steps == len(task.steps) or agent is controls[-1]):
            return True
    return False
