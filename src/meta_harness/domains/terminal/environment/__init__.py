"""Where a terminal task runs. `engine.open_engine` is the way in.

The records and errors are here, so that using them loads no Docker client.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from meta_harness.domains.terminal.task import NetworkPolicy
from meta_harness.errors import SandboxError

MAX_OUTPUT_BYTES = 2**16
MAX_DOWNLOAD_BYTES = 2**28
MAX_DOWNLOAD_ENTRIES = 10_000
MAX_ALLOWED_HOSTS = 256


class SetupError(SandboxError):
    """`output` is what the builder, or Compose and the services, wrote."""

    def __init__(self, message: str, output: str = "", timed_out: bool = False) -> None:
        super().__init__(message)
        self.output = output
        self.timed_out = timed_out


class BuildError(SetupError):
    """The image could not be built or fetched, or not in time."""


class StartError(SetupError):
    """The engine answers, but the container would not start."""


class ContainerLostError(SandboxError):
    """The engine answers, but the container has stopped or is gone."""


class EngineLostError(SandboxError):
    """The engine does not answer."""


class OperationError(SandboxError):
    """The container runs, but a transfer, a change of network or killing its processes failed."""


class MissingPathError(OperationError):
    """The path to download does not exist in the container."""


class TooLargeError(OperationError):
    """A download passed its limit of bytes or entries. Nothing was written."""


@dataclass(frozen=True)
class Capabilities:
    """What an engine can enforce."""

    cpus: int
    """The largest CPU limit; 0 if the engine cannot limit CPU time."""
    memory_mb: int
    """The largest memory limit; 0 if the engine cannot limit memory."""
    route: bool
    """Whether there is an outside. Without one, every network mode starts and reaches nothing."""
    firewall_problem: str | None = None
    """Why traffic to the outside cannot be filtered, which leaves only `no-network`."""
    quotas: bool = False
    """Whether the engine itself can limit a container's disk. If not, the disk is only watched."""

    def unmet(
        self, cpus: float | None = None, memory_mb: int | None = None, networks: Iterable[NetworkPolicy] = ()
    ) -> dict[str, str]:
        """A sentence for each of `cpus`, `memory` and `network` that cannot be enforced."""
        problems = {}
        if (cpus or 0) > self.cpus:
            problems["cpus"] = f"it needs a limit of {cpus:g} CPUs, and the engine offers {self.cpus}"
        if (memory_mb or 0) > self.memory_mb:
            problems["memory"] = f"it needs {memory_mb} MB of memory, and the engine offers {self.memory_mb}"
        for policy in networks:
            if self.firewall_problem and policy.mode != "no-network":
                problems["network"] = f"its network cannot be filtered: {self.firewall_problem}"
            elif len(policy.allowed_hosts) > MAX_ALLOWED_HOSTS:
                problems["network"] = f"it allows more than {MAX_ALLOWED_HOSTS} hosts"
        return problems


@dataclass(frozen=True)
class Image:
    id: str
    """The engine's digest, `sha256:...`."""
    output: str = ""
    """What the build or the pull printed. Empty if the engine already held the image."""


@dataclass(frozen=True)
class Spec:
    """A container to start. What is None stays unlimited, or as the image has it."""

    image: str
    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    """For what the container writes. Its image does not count."""
    workdir: str | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    network: NetworkPolicy = field(default_factory=NetworkPolicy)
    """In force before the container's first instruction."""
    later_networks: tuple[NetworkPolicy, ...] = ()
    """What `set_network` may be given. A container that is `no-network` throughout can never be opened."""
    mounts: Mapping[str, Path] = field(default_factory=dict)
    """Folders of this machine that the agent's container may read, by their paths there."""


@dataclass(frozen=True)
class CommandResult:
    """Output is UTF-8 with bad bytes replaced. Past its limit, each stream keeps its head and its tail."""

    stdout: str
    stderr: str
    exit_code: int
    """124 after a timeout; 126 if no shell could be started, as for an unknown user."""
    timed_out: bool = False
    truncated: bool = False


@dataclass(frozen=True)
class TerminalOutput:
    """What an interactive program wrote since the last read, with its escape sequences."""

    output: str
    running: bool
    truncated: bool = False


@dataclass(frozen=True)
class Download:
    files: tuple[str, ...]
    """Sorted paths below the target folder. Devices and links that leave it are never written."""
    links: tuple[str, ...] = ()
    """The symbolic links that were written. Each leads to another path of the download."""
