"""Picks the sandbox that the settings ask for and the machine can give."""

from collections.abc import Sequence
from pathlib import Path

from meta_harness.core.config.search import SandboxConfig
from meta_harness.errors import SandboxError
from meta_harness.sandbox.base import Sandbox
from meta_harness.sandbox.endpoint import engine_socket
from meta_harness.sandbox.local import LocalSandbox

_ASKED = "chosen in the settings"


def open_sandbox(config: SandboxConfig, *, owner: Path, hidden: Sequence[Path]) -> Sandbox:
    """A sandbox for the workspace `owner`. It needs no closing. May block while Docker pulls the image.

    No program can read the `hidden` paths, except for what its Command grants strictly inside one of them.
    Raises SandboxError if code cannot be confined as asked.
    """
    if config.kind == "local":
        return LocalSandbox(config, hidden, _ASKED)
    try:
        return _open_docker(config, owner, hidden)
    except SandboxError as error:
        if config.kind == "docker":
            raise SandboxError(
                f'The Docker sandbox cannot be used: {error}. Mend that, or set kind = "auto" in [sandbox].'
            ) from error
        obstacle = str(error)
    try:
        return LocalSandbox(config, hidden, obstacle)
    except SandboxError as error:
        raise SandboxError(f"Candidates cannot be confined here: {obstacle}. {error}") from error


def _open_docker(config: SandboxConfig, owner: Path, hidden: Sequence[Path]) -> Sandbox:
    socket = engine_socket()
    from meta_harness.sandbox.docker import DockerSandbox

    reason = _ASKED if config.kind == "docker" else "an engine answers and holds the image"
    return DockerSandbox(config, socket, owner, hidden, reason)
