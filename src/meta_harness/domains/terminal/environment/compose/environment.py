"""A project's containers for one trial. Compose starts them, from a document that leaves nothing open."""

import asyncio
import shlex
import subprocess
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from docker.errors import DockerException

from meta_harness.core.excerpt import Excerpt
from meta_harness.domains.terminal.environment import (
    MAX_OUTPUT_BYTES,
    Capabilities,
    OperationError,
    Spec,
    StartError,
)
from meta_harness.domains.terminal.environment.compose import cli
from meta_harness.domains.terminal.environment.compose.cli import Document
from meta_harness.domains.terminal.environment.compose.mounts import Copies, read_only
from meta_harness.domains.terminal.environment.compose.network import ProjectNetwork, split_sysctls
from meta_harness.domains.terminal.environment.compose.project import Project
from meta_harness.domains.terminal.environment.compose.rules import SERVICE_KEYS
from meta_harness.domains.terminal.environment.container import ANSWER_TIMEOUT_S, Container, checked, together
from meta_harness.domains.terminal.environment.disk import DiskLimit
from meta_harness.domains.terminal.environment.environment import (
    IDLE,
    MAX_PROCESSES,
    Environment,
    FirewallSidecar,
)
from meta_harness.domains.terminal.task import MAIN_SERVICE, NetworkPolicy
from meta_harness.sandbox.engine import DockerEngine, labels

_OF_THE_NETWORK = ("network_mode", "hostname", "extra_hosts", "sysctls")
_LOG_LINES = 40
_LOGGING = {"driver": "json-file", "options": {"max-size": "1m"}}


class ComposeEnvironment(Environment):
    """`main`, with the other services beside it. `project` has been judged, and has its images."""

    def __init__(
        self,
        spec: Spec,
        project: Project,
        engine: DockerEngine,
        owner: Path,
        capabilities: Capabilities,
        helper_image: str,
        outside: str | None,
        limit_disk: Callable[[Spec, Container], DiskLimit | None],
    ) -> None:
        # It is in the name of all that the project has, which is how the reaper finds that.
        self._token = uuid.uuid4().hex[:12]
        self._prefix = f"meta-harness-{self._token}"
        self._services = {name: Container(engine, owner, f"{self._token}-task") for name in project.services}
        main = self._services[MAIN_SERVICE]
        super().__init__(spec, main, None, capabilities.route, limit_disk(spec, main))
        self._project = project
        self._engine = engine
        self._labels = labels(owner)
        self._most_cpus = capabilities.cpus
        self._helper_image = helper_image
        self._copies = Copies(project, self._prefix)
        self._network = ProjectNetwork(
            project,
            (spec.network, *spec.later_networks),
            self._prefix,
            outside,
            lambda way_out: FirewallSidecar(main.sibling(f"{self._token}-wall"), helper_image, way_out),
        )
        self._reaper: subprocess.Popen[bytes] | None = None

    async def _start(self) -> None:
        self._reaper = self._engine.start_reaper(self._token, subprocess.PIPE)
        await self._network.start(self.spec.network, self._container, self._labels)
        if self._copies.declared:
            filler = self._container.sibling(f"{self._token}-copy")
            await filler.starting(lambda: self._copies.fill(filler, self._helper_image, self._labels))
        await self._up()
        own = (await self.config())["WorkingDir"] or "/"
        self.workdir = self.spec.workdir or own
        if self.workdir != own:
            await self.exec(
                shlex.join(["mkdir", "-p", self.workdir]), user="0", cwd="/", timeout_s=ANSWER_TIMEOUT_S
            )

    async def _up(self) -> None:
        document, secrets = self._document()
        output, limit_s = Excerpt(MAX_OUTPUT_BYTES), self._project.timeout_s
        arguments = ["up", "--detach", "--wait", "--no-build", "--pull", "never"]
        # Empty, since Compose would copy the proxies of the user's settings into the services.
        with tempfile.TemporaryDirectory(prefix="meta-harness-") as settings:
            env = {"DOCKER_HOST": f"unix://{self._engine.address}", "DOCKER_CONFIG": settings, **secrets}
            try:
                async with asyncio.timeout(limit_s):
                    if await cli.run(self._prefix, document, arguments, env, output, self._tell_reaper):
                        return
                problem, late = output.text().strip().rpartition("\n")[2].strip(), False
            except TimeoutError:
                problem, late = f"they were not all healthy within {limit_s:g} s", True
            except OSError as error:
                raise StartError(f"Compose could not run: {error}") from error
            finally:
                self._tell_reaper("idle")
        await self._container.check_engine()
        text = output.text() + await asyncio.to_thread(self._logs)
        for name, container in self._services.items():
            problem, text = problem.replace(container.name, name), text.replace(container.name, name)
        raise StartError(f"The services could not start: {problem}", text, late)

    def _logs(self) -> str:
        logs = Excerpt(MAX_OUTPUT_BYTES)
        for name, container in self._services.items():
            with suppress(DockerException, OSError):
                if printed := container.api.logs(container.name, tail=_LOG_LINES):
                    logs.add(f"\nThe end of the log of {name}:\n".encode() + printed)
        return logs.text()

    def _tell_reaper(self, news: object) -> None:
        assert self._reaper and self._reaper.stdin
        with suppress(OSError):
            self._reaper.stdin.write(f"{news}\n".encode())

    def _document(self) -> tuple[Document, dict[str, str]]:
        """With the variables that hold its secrets, under names that mean nothing to any program."""
        given = self._project.document
        variables: dict[str, str] = {}
        document: Document = {
            "services": {name: self._service(name) for name in self._services},
            "volumes": self._copies.declared,
        }
        for name, volume in given.get("volumes", {}).items():
            document["volumes"][name] = {"driver_opts": volume.get("driver_opts", {}), "labels": self._labels}
        for kind in ("configs", "secrets"):
            for name, entry in given.get(kind, {}).items():
                if "file" in entry:
                    plain = {"file": entry["file"]}
                elif "environment" in entry:
                    plain = {"environment": f"TASK_SECRET_{len(variables)}"}
                    variables[plain["environment"]] = self._project.variables.get(entry["environment"], "")
                else:
                    plain = {"content": entry.get("content", "")}
                document.setdefault(kind, {})[name] = plain
        return document, variables

    def _service(self, name: str) -> Document:
        given = self._project.services[name]
        service = {key: value for key, value in given.items() if key in SERVICE_KEYS and value is not None}
        # A variable without a value would be looked up among Compose's own.
        env = {key: value for key, value in given.get("environment", {}).items() if value is not None}
        service |= {
            "container_name": self._services[name].name,
            "labels": self._labels,
            "logging": _LOGGING,
            "environment": env,
            # Raw sockets would pass beneath the firewall.
            "cap_drop": list(dict.fromkeys([*given.get("cap_drop", ()), "NET_RAW"])),
            # An optional one may be in a profile that is off.
            "depends_on": {k: v for k, v in given.get("depends_on", {}).items() if k in self._services},
            "volumes": self._copies.mounts(name),
            **self._limits(name),
        }
        if mode := self._network.mode(name):
            service |= {"network_mode": mode, "sysctls": split_sysctls(given)[1]}
        else:
            service |= {key: given[key] for key in _OF_THE_NETWORK if key in given}
        if name == MAIN_SERVICE:
            env |= checked(self.spec.env)
            service["ipc"] = "shareable"
            service["volumes"] += [read_only(at, path) for at, path in self.spec.mounts.items()]
            service |= self._disk.settings if self._disk else {}
            if self.spec.workdir and given.get("command") == IDLE:
                service.setdefault("working_dir", self.spec.workdir)
        return service

    def _limits(self, name: str) -> Document:
        """As in Harbor, `task.toml` limits only `main`, and the Compose file overrides it."""
        given = self._project.services[name]
        deploy = given.get("deploy") or {}
        stated = deploy.get("resources", {}).get("limits", {})
        default = self.spec if name == MAIN_SERVICE else Spec("")
        processes = given.get("pids_limit") or stated.get("pids") or MAX_PROCESSES
        limits: Document = {"pids_limit": processes if 0 < processes < MAX_PROCESSES else MAX_PROCESSES}
        if cpus := min(float(given.get("cpus") or stated.get("cpus") or default.cpus or 0), self._most_cpus):
            limits["cpus"] = cpus
        if memory := given.get("mem_limit") or stated.get("memory") or (default.memory_mb or 0) * 2**20:
            limits |= {"mem_limit": memory, "memswap_limit": given.get("memswap_limit", memory)}
        if policy := deploy.get("restart_policy"):
            limits["deploy"] = {"restart_policy": policy}
        return limits

    async def service(self, name: str) -> Environment:
        container = self._services[name]
        details = await container.call(
            f"The service {name} could not be found", lambda: container.api.inspect_container(container.name)
        )
        service = Environment(Spec(details["Image"]), container, None, self.route)
        service.workdir = details["Config"]["WorkingDir"] or "/"
        return service

    async def _set_network(self, policy: NetworkPolicy) -> None:
        if self._network.sealed:
            await super()._set_network(policy)
        await self._network.apply(policy)

    async def _remove(self) -> None:
        others = (each.remove() for each in self._services.values() if each is not self._container)
        try:
            await together(super()._remove(), self._network.stop(), *others)
        finally:
            await self._reap()

    async def _reap(self) -> None:
        if not (reaper := self._reaper):
            return
        self._reaper = None
        problem, _ = await asyncio.to_thread(reaper.communicate, b"stop\n")
        if problem or reaper.returncode:
            await self._container.check_engine()
            cause = problem.decode(errors="replace") or "its reaper was killed"
            raise OperationError(f"The project {self._prefix} could not be removed: {cause}")
