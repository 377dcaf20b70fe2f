"""The Docker engine as terminal tasks use it: what it can enforce, its images, its containers."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from docker.errors import DockerException

from meta_harness.domains.terminal.environment import (
    BuildError,
    Capabilities,
    Image,
    OperationError,
    Spec,
    StartError,
)
from meta_harness.domains.terminal.environment.compose.environment import ComposeEnvironment
from meta_harness.domains.terminal.environment.compose.project import Project
from meta_harness.domains.terminal.environment.compose.projects import Projects
from meta_harness.domains.terminal.environment.container import Container, engine_lost, to_completion
from meta_harness.domains.terminal.environment.disk import DiskLimit, may_have_quotas, quota
from meta_harness.domains.terminal.environment.environment import (
    Environment,
    FirewallSidecar,
)
from meta_harness.domains.terminal.environment.images import Images, Recipe
from meta_harness.domains.terminal.environment.verifier import VerifierEnvironment
from meta_harness.domains.terminal.task import NetworkPolicy
from meta_harness.errors import InputError, SandboxError
from meta_harness.sandbox.endpoint import engine_socket
from meta_harness.sandbox.engine import DockerEngine

_DEFAULT_OUTSIDE = "bridge"
_HELPER_FETCH_TIMEOUT_S = 600


async def open_engine(owner: Path, helper_image: str, outside: str | None = None) -> "TaskEngine":
    """Removes what dead runs left and finds out what can be enforced. Open one for a whole run.

    `owner` is the workspace, `helper_image` any image with `python3` and `sh`, and `outside` the Docker
    network that stands for the world (by default the engine's bridge, if it has one). Raises SandboxError
    without an engine, and InputError for an unusable `outside`.
    """
    try:
        docker = await asyncio.to_thread(lambda: DockerEngine(engine_socket(), needs_limits=False))
    except SandboxError as error:
        raise SandboxError(
            f"Terminal tasks run in Docker, but {error}. Check `docker info`. "
            "For Podman, run `systemctl --user start podman.socket`."
        ) from error
    engine = await asyncio.to_thread(TaskEngine, docker, owner, helper_image, outside)
    await engine.probe()
    return engine


class TaskEngine:
    def __init__(self, engine: DockerEngine, owner: Path, helper_image: str, outside: str | None) -> None:
        self._engine = engine
        self._owner = owner.resolve()
        self._helper_image = helper_image
        engine.remove_orphans()
        info = engine.info
        try:
            drivers = {network["Name"]: network["Driver"] for network in engine.api.networks()}
        except (DockerException, OSError) as error:
            raise engine_lost(error) from error
        if outside and drivers.get(outside) != "bridge":
            raise InputError(f"{outside!r} is not a bridge network of the engine. See `docker network ls`")
        self._outside = outside or (_DEFAULT_OUTSIDE if _DEFAULT_OUTSIDE in drivers else None)
        self._images = Images(engine, self._outside, self._owner)
        self.projects = Projects(engine, self._images)
        self.capabilities = Capabilities(
            cpus=info["NCPU"] if info["CpuCfsQuota"] and engine.has_limits else 0,
            memory_mb=info["MemTotal"] // 2**20 if engine.has_limits else 0,
            route=self._outside is not None,
            quotas=may_have_quotas(info),
        )

    async def probe(self) -> None:
        """Tries a quota and a firewall, since no setting of the engine says whether they work."""
        if self.capabilities.quotas:
            await self._probe_quotas()
        if not (firewall := self._firewall()):
            return
        try:
            await self.fetch_helper()
            await firewall.start(NetworkPolicy("no-network"))
        except (BuildError, StartError, OperationError) as error:
            self.capabilities = replace(self.capabilities, firewall_problem=str(error))
        finally:
            await to_completion(asyncio.ensure_future(firewall.stop()))

    async def _probe_quotas(self) -> None:
        container = Container(self._engine, self._owner, "probe")
        try:
            await container.create((await self.fetch_helper()).id, quota(1024), command=["sh"])
        except (BuildError, StartError):
            self.capabilities = replace(self.capabilities, quotas=False)
        finally:
            await to_completion(asyncio.ensure_future(container.remove()))

    async def fetch(self, name: str, *, timeout_s: float) -> Image:
        """Pulls the image unless the engine holds it. Raises BuildError or EngineLostError."""
        return await self._images.fetch(name, timeout_s)

    async def fetch_helper(self) -> Image:
        """The image of the firewall's and the verifier's containers."""
        return await self.fetch(self._helper_image, timeout_s=_HELPER_FETCH_TIMEOUT_S)

    async def build(self, folder: Path, *, timeout_s: float, args: Mapping[str, str] | None = None) -> Image:
        """Builds `folder/Dockerfile` unless this content was built with these arguments, in any run.

        Raises BuildError or EngineLostError. Arguments that may be secrets are masked in the output.
        """
        return await self._images.build(folder, args or {}, timeout_s, Recipe())

    def environment(self, spec: Spec, project: Project | None = None) -> Environment:
        """Not yet started. Raises InputError for a spec that cannot be enforced."""
        policies = (spec.network, *spec.later_networks)
        if unmet := self.capabilities.unmet(spec.cpus, spec.memory_mb, policies):
            raise InputError(f"The task cannot run on this engine: {'; '.join(unmet.values())}")
        if project:
            return ComposeEnvironment(
                spec,
                project,
                self._engine,
                self._owner,
                self.capabilities,
                self._helper_image,
                self._outside,
                self._disk,
            )
        firewall = self._firewall() if any(policy.mode != "no-network" for policy in policies) else None
        container = Container(self._engine, self._owner, "task")
        return Environment(spec, container, firewall, self.capabilities.route, self._disk(spec, container))

    def _disk(self, spec: Spec, container: Container) -> DiskLimit | None:
        if not spec.storage_mb:
            return None
        return DiskLimit(container, spec.storage_mb, self.fetch_helper, self.capabilities.quotas)

    def verifier_environment(self, task: Environment) -> VerifierEnvironment:
        """Not yet started. It needs `task` running, and `fetch_helper` done."""
        return VerifierEnvironment(task, self._engine, self._owner, self._helper_image)

    def _firewall(self) -> FirewallSidecar | None:
        if not self._outside:
            return None
        return FirewallSidecar(
            Container(self._engine, self._owner, "firewall"), self._helper_image, self._outside
        )
