"""What a trial may ask of the place where its task runs. Importing this loads no Docker client.

engine = await open_engine(owner, helper_image)
engine.capabilities.unmet(Needs(...))                      # empty, or what cannot be enforced
image = await engine.build(folder, timeout_s=600)          # or engine.fetch(name, timeout_s=600)
async with engine.environment(Spec(image.id, ...)) as environment:   # or start() and stop()
    await environment.exec("make")
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from meta_harness.domains.terminal.task.records import NetworkPolicy as NetworkPolicy
from meta_harness.errors import SandboxError

OutputCallback = Callable[[str, bytes], None]
"""Gets "stdout" or "stderr" and each piece as it arrives, before any cut. What it raises is raised again."""

MAX_OUTPUT_BYTES = 2**16
MAX_DOWNLOAD_BYTES = 2**28
MAX_DOWNLOAD_ENTRIES = 10_000
MAX_ALLOWED_HOSTS = 256


class BuildError(SandboxError):
    """The image could not be built or fetched, or not in time. `output` is what the builder wrote."""

    def __init__(self, message: str, output: str = "", timed_out: bool = False) -> None:
        super().__init__(message)
        self.output = output
        self.timed_out = timed_out


class StartError(SandboxError):
    """The engine answers, but the container would not start."""


class ContainerLostError(SandboxError):
    """The engine answers, but the container has stopped or is gone."""


class EngineLostError(SandboxError):
    """The engine does not answer."""


class OperationError(SandboxError):
    """The container runs, but a transfer, a change of network or a sweep of its processes failed."""


class MissingPathError(OperationError):
    """The path to download does not exist in the container."""


class TooLargeError(OperationError):
    """A download passed its limit of bytes or entries. Nothing was written."""


@dataclass(frozen=True)
class Needs:
    """What a task asks for, over all its phases."""

    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    gpus: int = 0
    compose: bool = False
    networks: tuple[NetworkPolicy, ...] = ()


@dataclass(frozen=True)
class Capabilities:
    """What an engine can enforce. Storage limits, GPUs and Compose are never among it."""

    cpus: int
    """The largest CPU limit; 0 if the engine cannot limit CPU time."""
    memory_mb: int
    route: bool
    """Whether there is an outside. Without one, every network mode starts and reaches nothing."""
    firewall_problem: str | None = None
    """Why traffic to the outside cannot be filtered, which leaves only `no-network`."""

    def unmet(self, needs: Needs) -> dict[str, str]:
        """A sentence for each need that cannot be enforced: cpus, memory, storage, gpus, compose, network."""
        problems = {}
        if (needs.cpus or 0) > self.cpus:
            problems["cpus"] = f"it needs a limit of {needs.cpus:g} CPUs, and the engine offers {self.cpus}"
        if (needs.memory_mb or 0) > self.memory_mb:
            problems["memory"] = f"it needs {needs.memory_mb} MB of memory, and there are {self.memory_mb}"
        if needs.storage_mb:
            problems["storage"] = f"its storage limit of {needs.storage_mb} MB cannot be enforced"
        if needs.gpus:
            problems["gpus"] = "it needs a GPU, and containers are given none"
        if needs.compose:
            problems["compose"] = "it needs Docker Compose, and only single containers are run"
        if self.firewall_problem and any(policy.mode != "no-network" for policy in needs.networks):
            problems["network"] = f"its network cannot be filtered: {self.firewall_problem}"
        if any(len(policy.allowed_hosts) > MAX_ALLOWED_HOSTS for policy in needs.networks):
            problems["network"] = f"it allows more than {MAX_ALLOWED_HOSTS} hosts"
        return problems


@dataclass(frozen=True)
class Image:
    id: str
    """The engine's digest, `sha256:...`."""
    reused: bool
    """Whether the engine already held it."""
    output: str = ""


@dataclass(frozen=True)
class Spec:
    """A container to start. What is None stays unlimited, or as the image has it."""

    image: str
    cpus: float | None = None
    memory_mb: int | None = None
    workdir: str | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    network: NetworkPolicy = field(default_factory=NetworkPolicy)
    """In force before the container's first instruction."""
    later_networks: tuple[NetworkPolicy, ...] = ()
    """What `set_network` may be given. A container that is `no-network` throughout can never be opened."""


@dataclass(frozen=True)
class Result:
    """Output is UTF-8 with bad bytes replaced. Past its limit, each stream keeps its head and its tail."""

    stdout: str
    stderr: str
    exit_code: int
    """124 after a timeout; 126 if no shell could be started, as for an unknown user."""
    timed_out: bool = False
    truncated: bool = False


@dataclass(frozen=True)
class Screen:
    """What an interactive program wrote since the last read, with its escape sequences."""

    output: str
    running: bool
    truncated: bool = False


@dataclass(frozen=True)
class Download:
    files: tuple[str, ...]
    """What was written, as sorted paths below the target folder."""
    skipped: tuple[str, ...]
    """Links, devices and the like, which are never written."""


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    parent: int
    session: int
    started: int
    """Clock ticks since boot, which tell it from another process that had its number."""
