"""A checked connection to a Docker engine, and what sandboxes and terminal tasks both ask of it."""

import json
import os
import platform
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import docker
import psutil
from docker.errors import APIError, DockerException
from docker.types import LogConfig

from meta_harness.errors import SandboxError
from meta_harness.sandbox.jail.tree import Member

ANSWER_TIMEOUT_S = 5
_REQUEST_TIMEOUT_S = 120
OWNER, MACHINE, PID, STARTED = (f"meta-harness.{name}" for name in ("owner", "machine", "pid", "started"))


def explain(error: BaseException) -> str:
    """The engine's own words, where a failure of the client holds them."""
    return str(getattr(error, "explanation", None) or error)


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Turns the client's failures, which include `requests`' OSErrors, into SandboxError."""
    try:
        yield
    except (DockerException, OSError) as error:
        raise SandboxError(f"{problem} ({explain(error)})") from error


class DockerEngine:
    """Raises SandboxError unless the engine answers promptly and can enforce the limits."""

    def __init__(self, address: Path) -> None:
        self.address = address
        with failing_as(f"no Docker engine answers at {address}"):
            self.api = docker.APIClient(f"unix://{address}", version="auto", timeout=ANSWER_TIMEOUT_S)
            self.api.timeout = 3 * ANSWER_TIMEOUT_S
            info = self.api.info()
        self.api.timeout = _REQUEST_TIMEOUT_S
        if info.get("OSType") != "linux" or not (info.get("MemoryLimit") and info.get("PidsLimit")):
            raise SandboxError("the Docker engine cannot limit the memory and processes of Linux containers")
        self.rootless = "name=rootless" in (info.get("SecurityOptions") or ())

    def create(self, image: str, name: str, owner: Path, host: dict[str, Any], **settings: Any) -> None:
        """A container that `sweep` can judge, with no log, health check or proxy from the user's settings."""
        self.api.create_container(
            image,
            name=name,
            labels=labels(owner),
            use_config_proxy=False,
            healthcheck={"test": ["NONE"]},
            host_config=self.api.create_host_config(log_config=LogConfig(type="none"), **host),
            **settings,
        )

    def attach(self, container: str) -> socket.socket:
        """The standard streams of a container, which need not have started."""
        return self._upgrade(f"containers/{container}/attach?stream=1&stdin=1&stdout=1&stderr=1", {})

    def start_exec(self, exec_id: str, tty: bool) -> socket.socket:
        """The standard streams of a further program in a container."""
        return self._upgrade(f"exec/{exec_id}/start", {"Tty": tty})

    def _upgrade(self, path: str, body: object) -> socket.socket:
        """The client reads ahead when it takes over a socket, which loses a quick program's first output."""
        content = json.dumps(body)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_REQUEST_TIMEOUT_S)
            connection.connect(str(self.address))
            connection.sendall(
                f"POST /v{self.api.api_version}/{path} HTTP/1.1\r\nHost: docker\r\nConnection: Upgrade\r\n"
                f"Upgrade: tcp\r\nContent-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
                f"{content}".encode()
            )
            head = b""
            while not head.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
                head += byte
            if not head.startswith(b"HTTP/1.1 101"):
                raise DockerException(head.partition(b"\r\n")[0].decode() or "the engine hung up")
            return connection.dup()

    def remove(self, container: str, reaper: subprocess.Popen[bytes] | None = None) -> None:
        """Kills and removes a container, then its reaper. One that is gone, or already going, is no error."""
        try:
            self.api.remove_container(container, force=True, v=True)
        except APIError as error:
            if error.status_code not in (404, 409):
                raise
        if reaper:
            reaper.kill()
            reaper.wait()

    def was_signalled(self, container: str) -> bool:
        """Whether a client or the engine's shutdown has just stopped, killed or removed the container."""
        # The engine's clock may be a virtual machine's, and a later time would be waited for.
        now = datetime.fromisoformat(self.api.info()["SystemTime"]).timestamp()
        filters = {"container": container, "event": "kill"}
        # The engine takes fractions of a second, which the client's annotations leave out.
        until = cast(int, f"{now:.6f}")
        with closing(self.api.events(since=1, until=until, filters=filters, decode=True)) as events:
            return any(events)

    @contextmanager
    def reaper(self, name: str) -> Iterator[subprocess.Popen[bytes]]:
        """A process that removes the container when the block or the host ends, unless it is killed."""
        script = Path(__file__).with_name("reaper.py")
        with failing_as("The Docker sandbox could not start"):
            reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", script, self.address, name],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
                start_new_session=True,
            )
        assert reaper.stdin
        with reaper.stdin:
            yield reaper

    def sweep(self) -> None:
        """Removes the containers of this machine's dead hosts."""
        with failing_as("the Docker engine could not list its containers"):
            containers = self.api.containers(all=True, filters={"label": f"{MACHINE}={_machine()}"})
        for container in containers:
            found = container["Labels"]
            # What cannot be judged or removed now is no reason to stop this run.
            with suppress(APIError, psutil.AccessDenied, PermissionError):
                if _started(int(found[PID])) != found[STARTED]:
                    self.remove(container["Id"])


def labels(owner: Path) -> dict[str, str]:
    """Marks a container as belonging to this process and to a workspace."""
    pid = os.getpid()
    return {OWNER: str(owner), MACHINE: _machine(), PID: str(pid), STARTED: str(_started(pid))}


def _machine() -> str:
    """Where this process's number has a meaning: hosts in containers can share an engine."""
    namespace = os.readlink("/proc/self/ns/pid") if sys.platform == "linux" else ""
    return f"{platform.node()}/{os.getuid()}/{namespace}"


def _started(pid: int) -> str | None:
    """Tells a live process from any other that has had its number."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        # On Linux psutil's time moves when the clock is set, and the kernel's own count does not.
        return str(Member(pid).started if sys.platform == "linux" else process.create_time())
    except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        return None
