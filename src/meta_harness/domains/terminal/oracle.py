"""Checks tasks by their own solutions, or by an agent that does nothing."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from meta_harness.core.config import Config
from meta_harness.core.observer import Observer
from meta_harness.domains.terminal.agents import Nothing, Oracle
from meta_harness.domains.terminal.lifecycle import Lifecycle
from meta_harness.domains.terminal.site import Site, open_site
from meta_harness.domains.terminal.splits import load_splits
from meta_harness.domains.terminal.task.records import Task
from meta_harness.errors import InputError, SandboxError
from meta_harness.records import Step


@dataclass(frozen=True)
class TaskCheck:
    """What became of one task. It is sound if there is no problem."""

    task: str
    reward: float | None
    problem: str | None
    output: str


def check_tasks(
    root: Path, config: Config, names: Sequence[str], observer: Observer, *, nothing: bool
) -> list[TaskCheck]:
    if config.task.domain != "terminal":
        raise InputError('`oracle` checks terminal tasks, and [task] domain is not "terminal".')
    tasks = {
        task.folder: task
        for name, table in config.all_datasets().items()
        for task in load_splits(root, name, table)[1].values()
    }
    if unknown := set(names) - {task.name for task in tasks.values()}:
        raise InputError(f"No split has a task named {', '.join(sorted(unknown))}. Give its folder's name.")
    chosen = [task for task in tasks.values() if not names or task.name in names]
    return asyncio.run(_check_all(root, config, chosen, observer, nothing))


async def _check_all(
    root: Path, config: Config, tasks: list[Task], observer: Observer, nothing: bool
) -> list[TaskCheck]:
    site = await open_site(root, config)
    for note in site.admit(tasks):
        observer.note(note)
    room = asyncio.Semaphore(site.settings.concurrency)

    async def in_turn(task: Task) -> TaskCheck:
        async with room:
            check = await _check(site, task, nothing)
        observer.advance()
        return check

    observer.begin("Checking tasks", 0, len(tasks))
    try:
        return await asyncio.gather(*map(in_turn, tasks))
    finally:
        observer.end()


async def _check(site: Site, task: Task, nothing: bool) -> TaskCheck:
    if not nothing and not all(step.solution for step in task.steps):
        return TaskCheck(task.name, None, "it has no solution/solve.sh", "")
    steps: list[Step] = []
    result = await Lifecycle(site, task, Nothing() if nothing else Oracle(site, task), steps.append).run()
    if result.engine_lost:
        raise SandboxError(f"{task.name} could not be checked; {result.fault}.")
    reward, problem = result.rewards.get("reward"), result.fault
    if not problem and nothing and reward == 1:
        problem = "an agent that does nothing passes it"
    elif not problem and not nothing and reward != 1:
        problem = ". ".join(filter(None, ["its solution does not pass", result.outcome.error]))
    output = "".join(step.output or "" for step in steps if step.kind == "phase")
    return TaskCheck(task.name, reward, problem, output)
