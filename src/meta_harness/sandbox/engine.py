"""A Docker engine, for sandboxes and terminal tasks alike: containers, pulls and builds."""

import json
import os
import platform
import queue
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import docker
import psutil
from docker.constants import DEFAULT_DOCKER_API_VERSION
from docker.errors import APIError, DockerException, ImageNotFound
from docker.types import LogConfig

from meta_harness.errors import SandboxError
from meta_harness.sandbox.supervisor import ProcessStat

ANSWER_TIMEOUT_S = 5
_REQUEST_TIMEOUT_S = 120
OWNER, MACHINE, PID, STARTED = (f"meta-harness.{name}" for name in ("owner", "machine", "pid", "started"))

PULL_STALL_S = 30.0

Event = dict[str, Any]
Request = Callable[[docker.APIClient], Iterable[Event]]


def explain(error: BaseException) -> str:
    """The engine's own message, if the client's error holds one."""
    return str(getattr(error, "explanation", None) or error)


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Turns the client's failures, which include `requests`' OSErrors, into SandboxError."""
    try:
        yield
    except (DockerException, OSError) as error:
        raise SandboxError(f"{problem} ({explain(error)})") from error


class DockerEngine:
    """Docker, or Podman through the same API. Raises SandboxError unless it answers and will do."""

    def __init__(self, address: Path, *, needs_limits: bool = True) -> None:
        self.address = address
        with failing_as(f"no Docker engine answers at {address}"):
            # Only the ping must be prompt. For its version, Podman asks the package manager.
            with docker.APIClient(f"unix://{address}", DEFAULT_DOCKER_API_VERSION) as first:
                ping = first.get(f"{first.base_url}/_ping", timeout=ANSWER_TIMEOUT_S)
            version = ping.headers.get("API-Version", "auto")
            self.api = docker.APIClient(f"unix://{address}", version, timeout=12 * ANSWER_TIMEOUT_S)
            self.info = info = self.api.info()
        self.api.timeout = _REQUEST_TIMEOUT_S
        self.is_podman = "BuildahVersion" in info
        self.rootless = "name=rootless" in (info.get("SecurityOptions") or ())
        # Rootless Podman claims the limits on cgroup v1 too, where it ignores them.
        ignores_limits = self.rootless and info.get("CgroupVersion") == "1"
        self.has_limits = bool(info.get("MemoryLimit") and info.get("PidsLimit")) and not ignores_limits
        """Whether it can limit a container's memory and processes."""
        if info.get("OSType") != "linux" or (needs_limits and not self.has_limits):
            raise SandboxError("the Docker engine cannot limit the memory and processes of Linux containers")
        self._removing = threading.Lock()

    def create(self, image: str, name: str, owner: Path, host: dict[str, Any], **settings: Any) -> None:
        """A container labelled for `remove_orphans`, with no log, health check or proxy settings."""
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
        # Podman would hand a body to the container as its input.
        return self._upgrade(f"containers/{container}/attach?stream=1&stdin=1&stdout=1&stderr=1", "")

    def start_exec(self, exec_id: str, tty: bool) -> socket.socket:
        """The standard streams of a further program in a container."""
        return self._upgrade(f"exec/{exec_id}/start", json.dumps({"Tty": tty}))

    def _upgrade(self, path: str, content: str) -> socket.socket:
        """By hand, since the client reads ahead on a socket that it takes over, and loses early output."""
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
                length = re.search(rb"(?i)content-length: *(\d+)", head)
                body = _receive(connection, int(length[1])) if length else b""
                answer = (body or head.partition(b"\r\n")[0]).decode(errors="replace").strip()
                raise DockerException(answer or "the engine hung up")
            return connection.dup()

    def remove(self, container: str, reaper: subprocess.Popen[bytes] | None = None) -> None:
        """Kills and removes a container, then its reaper. One that is gone, or already going, is no error."""
        try:
            if self.is_podman:
                self._remove_from_podman(container)
            else:
                self.api.remove_container(container, force=True, v=True)
        except APIError as error:
            if error.status_code not in (404, 409):
                raise
        if reaper:
            reaper.kill()
            reaper.wait()

    def _remove_from_podman(self, container: str) -> None:
        """Through Docker's API, Podman keeps a container whose namespaces another has joined."""
        options = {"force": "true", "depend": "true", "timeout": "0", "v": "true", "volumes": "true"}
        url = f"{self.api.base_url}/v4.0.0/libpod/containers/{container}"
        # Of two removals that take the same container along, one fails.
        with self._removing:
            response = self.api.delete(url, params=options, timeout=_REQUEST_TIMEOUT_S)
        if not response.ok:
            raise APIError(response.reason, response, response.text)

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
        with failing_as("The Docker sandbox could not start"):
            reaper = self.start_reaper(name, subprocess.DEVNULL)
        assert reaper.stdin
        with reaper.stdin:
            yield reaper

    def start_reaper(self, token: str, output: int) -> subprocess.Popen[bytes]:
        """Runs `reaper.py`, which outlives the host, for all that has `token` in its name."""
        return subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("reaper.py"), self.address, token],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env={},
            start_new_session=True,
        )

    def remove_orphans(self) -> None:
        """Removes the containers, networks and volumes of processes on this machine that have died."""
        api, ours = self.api, {"label": f"{MACHINE}={_machine()}"}
        with failing_as("the Docker engine could not list its containers"):
            made: list[tuple[Any, Callable[[str], None], str]] = [
                *((each, self.remove, "Id") for each in api.containers(all=True, filters=ours)),
                *((each, api.remove_network, "Id") for each in api.networks(filters=ours)),
                *((each, api.remove_volume, "Name") for each in api.volumes(filters=ours)["Volumes"] or ()),
            ]
        for each, remove, key in made:
            found = each["Labels"]
            # What cannot be checked or removed now is no reason to stop this run.
            with suppress(APIError, psutil.AccessDenied, PermissionError):
                if _started(int(found[PID])) != found[STARTED]:
                    remove(each[key])


def _receive(connection: socket.socket, size: int) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.read(size)


def labels(owner: Path) -> dict[str, str]:
    """Marks a container as belonging to this process and to a workspace."""
    pid = os.getpid()
    return {OWNER: str(owner), MACHINE: _machine(), PID: str(pid), STARTED: str(_started(pid))}


def _machine() -> str:
    """Names the pid namespace, since processes in several containers can share an engine."""
    namespace = os.readlink("/proc/self/ns/pid") if sys.platform == "linux" else ""
    return f"{platform.node()}/{os.getuid()}/{namespace}"


def _started(pid: int) -> str | None:
    """A live process's start time, which tells it from an earlier one with the same pid."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        # On Linux psutil's time moves when the clock is set, and the kernel's own count does not.
        return str(ProcessStat(pid).started if sys.platform == "linux" else process.create_time())
    except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        return None


def pull(image: str) -> Request:
    return lambda api: api.pull(image, stream=True, decode=True)


def require_image(engine: DockerEngine, image: str) -> str:
    """Its id. Pulls it unless the engine holds it. Raises SandboxError, also if the pull stalls."""
    with failing_as(f"the image {image} could not be had"):
        with suppress(ImageNotFound):
            return str(engine.api.inspect_image(image)["Id"])  # type: ignore[no-untyped-call]
        news: queue.SimpleQueue[Event | str] = queue.SimpleQueue()
        with ImageJob(engine, pull(image), news.put, news.put):
            try:
                while not isinstance(problem := news.get(timeout=PULL_STALL_S), str):
                    pass
            except queue.Empty:
                problem = f"the pull made no progress for {PULL_STALL_S:g} s"
        if problem:
            raise DockerException(problem)
        return str(engine.api.inspect_image(image)["Id"])  # type: ignore[no-untyped-call]


class ImageJob:
    """A pull or a build that runs while its block lasts. Only closing its own connection cancels it.

    Its thread hands each event to `on_event`, and then the engine's error message, or "", to `on_end`.
    """

    def __init__(
        self,
        engine: DockerEngine,
        request: Request,
        on_event: Callable[[Event], None],
        on_end: Callable[[str], None],
    ) -> None:
        self._engine, self._request = engine, request
        self._on_event, self._on_end = on_event, on_end
        self._connection: socket.socket | None = None
        self._abandoned = False

    def __enter__(self) -> None:
        # Long builds must not use up the threads that every other request shares.
        threading.Thread(target=lambda: self._on_end(self._follow()), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._abandoned = True
        self._hang_up()

    def _follow(self) -> str:
        try:
            with docker.APIClient(f"unix://{self._engine.address}", self._engine.api.api_version) as api:
                api.hooks["response"].append(self._connected)
                for event in self._request(api):
                    if "error" in event:
                        return str(event["error"])
                    self._on_event(event)
        except Exception as error:
            return explain(error)
        return ""

    def _connected(self, response: Any, **_: object) -> None:
        self._connection = socket.socket(fileno=os.dup(response.raw.fileno()))
        if self._abandoned:
            self._hang_up()

    def _hang_up(self) -> None:
        if connection := self._connection:
            with suppress(OSError), connection:
                connection.shutdown(socket.SHUT_RDWR)
