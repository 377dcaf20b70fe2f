"""The engine and the workspace's settings together: which tasks may run, and in what containers."""

import asyncio
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from meta_harness.core.config import Config
from meta_harness.domains.terminal.environment import base
from meta_harness.domains.terminal.hooks import Hook, load_hooks
from meta_harness.domains.terminal.secrets import Redactor, secret_values
from meta_harness.domains.terminal.task.records import EnvironmentSpec, NetworkPolicy, Task
from meta_harness.domains.terminal.task.variables import resolve_env
from meta_harness.errors import InputError

if TYPE_CHECKING:
    from meta_harness.domains.terminal.environment.engine import TaskEngine
    from meta_harness.domains.terminal.environment.environment import Environment

NO_OUTSIDE = "outside_network"
_WAIVABLE = ("cpus", "memory", "storage", "skills", "mcp")
_REFUSALS_SHOWN = 20


async def open_site(root: Path, config: Config) -> "Site":
    from meta_harness.domains.terminal.environment.engine import open_engine

    hooks = await asyncio.to_thread(load_hooks, root, config.terminal.hooks)
    return Site(await open_engine(root, config.sandbox.image, config.terminal.network), config, hooks)


class Site:
    """Shared by all trials of a run."""

    def __init__(self, engine: "TaskEngine", config: Config, hooks: Sequence[Hook]) -> None:
        self.engine = engine
        self.config = config
        self.settings = config.terminal
        self.hooks = hooks
        self._image_ids: dict[str, str] = {}
        self._env = self.resolve(self.settings.env)
        allowed = {name: os.environ[name] for name in self.settings.host_variables if name in os.environ}
        self._secrets = secret_values(allowed)
        self.redact = Redactor(self._secrets)
        """For what the harness, and so the model, is shown."""

    def admit(self, tasks: Iterable[Task]) -> list[str]:
        """Raises InputError naming what each task needs and cannot have. Returns notes for the user."""
        refusals: list[str] = []
        waived: set[str] = set()
        ignored: set[str] = set()
        for task in tasks:
            refusals += [f"  {task.name}: {problem}" for problem in self._problems(task)]
            waived.update(self.waived(task))
            ignored.update(task.ignored_keys)
        if refusals:
            more = [f"  … and {len(refusals) - _REFUSALS_SHOWN} more"] * (len(refusals) > _REFUSALS_SHOWN)
            heading = "Nothing was started, because these tasks cannot run here. Mend or remove them:"
            raise InputError("\n".join([heading, *refusals[:_REFUSALS_SHOWN], *more]))
        notes = []
        if NO_OUTSIDE in waived:
            notes.append("The Docker engine has no outside network, so tasks that allow one reach nothing.")
        if waived := waived - {NO_OUTSIDE}:
            notes.append(f"Some tasks run without what they ask for, as waived: {', '.join(sorted(waived))}.")
        if ignored:
            notes.append(f"Keys of task.toml that mean nothing here: {', '.join(sorted(ignored))}.")
        return notes

    def waived(self, task: Task) -> list[str]:
        """What an admitted task goes without."""
        reaches_out = any(policy.mode != "no-network" for policy in task.network_policies)
        return sorted(self._unmet(task)) + [NO_OUTSIDE] * (reaches_out and not self.engine.capabilities.route)

    def resolve(self, env: Mapping[str, str]) -> dict[str, str]:
        return resolve_env(env, self.settings.host_variables)

    def variables(self, spec: EnvironmentSpec) -> dict[str, str]:
        """Those of one container: the workspace's, and over them its own."""
        return self._env | self.resolve(spec.env)

    def redactor(self, task: Task) -> Redactor:
        """For what is stored. A secret that the task itself spells out may be one that the agent needs."""
        tables = [self.settings.env, *_variables(task)]
        named = (secret_values(self.resolve(env), by_name_only=True) for env in tables)
        return Redactor(self._secrets.union(*named))

    async def image(self, spec: EnvironmentSpec) -> base.Image:
        if spec.image:
            # A run keeps to one image, even if its name is given to another meanwhile.
            name = self._image_ids.get(spec.image, spec.image)
            image = await self.engine.fetch(name, timeout_s=spec.build_timeout_s)
            self._image_ids[spec.image] = image.id
            return image
        return await self.engine.build(
            spec.context, timeout_s=spec.build_timeout_s, args=self.settings.build_args
        )

    def environment(
        self, spec: EnvironmentSpec, image: str, env: Mapping[str, str], later: Iterable[NetworkPolicy]
    ) -> "Environment":
        unmet = self.engine.capabilities.unmet(spec.cpus, spec.memory_mb)
        return self.engine.environment(
            base.Spec(
                image,
                cpus=None if "cpus" in unmet else spec.cpus,
                memory_mb=None if "memory" in unmet else spec.memory_mb,
                workdir=spec.workdir,
                env=env,
                network=spec.network,
                later_networks=tuple(later),
            )
        )

    def _problems(self, task: Task) -> Iterator[str]:
        for kind, problem in self._unmet(task).items():
            if kind not in self.settings.waive:
                yield problem + f'. To go without, add "{kind}" to [terminal] waive.' * (kind in _WAIVABLE)
        for env in _variables(task):
            try:
                self.resolve(env)
            except InputError as error:
                yield str(error)

    def _unmet(self, task: Task) -> dict[str, str]:
        unmet: dict[str, str] = {need.kind: f"it needs {need.detail}" for need in task.needs}
        for spec in task.containers:
            unmet |= self.engine.capabilities.unmet(spec.cpus, spec.memory_mb, task.network_policies)
        return unmet


def _variables(task: Task) -> list[Mapping[str, str]]:
    verifiers = (step.verifier.env for step in task.steps)
    return [*(spec.env for spec in task.containers), *verifiers, task.solution_env]
