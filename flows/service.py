"""`up`: a workspace's own Prefect server, its schedules and `serve`, as three child processes."""

import os
import select
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Self

from filelock import FileLock, Timeout

from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.flows import lifeline
from meta_harness.store.layout import Layout
from meta_harness.store.login import USER, password

_STOP_S = 45


def bypass_proxies() -> None:
    os.environ["no_proxy"] = ",".join(filter(None, [urllib.request.getproxies().get("no"), "127.0.0.1"]))


def running_api(layout: Layout) -> str | None:
    """The API of the workspace's `up`, if one is running."""
    api = layout.prefect / "api"
    if not api.exists():
        return None
    try:
        with FileLock(layout.up_lock, timeout=0):
            return None
    except Timeout:
        return api.read_text()


class UpProcesses:
    """Starts everything on loopback when entered, and stops it when left. Port 0 is any free one."""

    def __init__(self, layout: Layout, port: int, prefect_port: int) -> None:
        self._layout, self._home = layout, layout.prefect
        self._port, self._prefect_port = port, prefect_port
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        with ExitStack() as self._stack:
            self._claim()
            with (
                _listen(self._prefect_port, "--prefect-port") as listener,
                _listen(self._port, "--port") as probe,
            ):
                self.prefect_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                port = probe.getsockname()[1]
                server = self._start_server(listener)
            self.serve_url = f"http://127.0.0.1:{port}"
            serve = ["meta_harness", "-C", self._layout.root, "serve", "--port", port]
            self._start("`serve`", *serve, stdout=subprocess.DEVNULL)
            self._start_scheduler(server)
            self._until(lambda: _accepts(port))
            (self._home / "api").write_text(f"{self.prefect_url}/api")
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def wait(self) -> None:
        """Returns never: raises when a child ends, or at a signal."""
        self._until(lambda: False)

    def _claim(self) -> None:
        self._login = f"{USER}:{password(self._layout)}"
        try:
            self._stack.enter_context(FileLock(self._layout.up_lock, timeout=1))
        except Timeout:
            raise MetaHarnessError(
                f"`up` is already running for {self._layout.root}. Stop it first."
            ) from None
        (self._home / "api").unlink(missing_ok=True)

    def _start_server(self, listener: socket.socket) -> subprocess.Popen[bytes]:
        bypass_proxies()
        # Settings meant for another server, its key and its database among them, must not reach this one.
        own = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
        self._prefect_env = own | {
            "PREFECT_HOME": str(self._home),
            "PREFECT_API_URL": f"{self.prefect_url}/api",
            "PREFECT_API_AUTH_STRING": self._login,
            # Runs log to the server, where a stop does not read as a traceback in the terminal.
            "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
        }
        arguments = ["meta_harness.flows.server", listener.fileno(), "full"]
        options = self._prefect | {"env": self._prefect_env | {"PREFECT_SERVER_API_AUTH_STRING": self._login}}
        return self._start("The Prefect server", *arguments, pass_fds=[listener.fileno()], **options)

    def _start_scheduler(self, server: subprocess.Popen[bytes]) -> None:
        assert server.stdin
        ready, tell = map(self._stack.enter_context, socket.socketpair())
        arguments = ["meta_harness.flows.scheduler", self._layout.root, tell.fileno()]
        # It holds the server's lifeline too, to record how its runs end after this process is killed.
        self._start(
            "The scheduler", *arguments, pass_fds=[tell.fileno(), server.stdin.fileno()], **self._prefect
        )
        self._until(lambda: bool(select.select([ready], [], [], 0)[0]))

    @property
    def _prefect(self) -> dict[str, Any]:
        # Prefect also reads settings from the working folder.
        return {"env": self._prefect_env, "cwd": self._home}

    def _start(self, name: str, *arguments: Any, **options: Any) -> subprocess.Popen[bytes]:
        child = self._children[name] = lifeline.start(*arguments, **options)
        self._stack.callback(_stop, child)
        return child

    def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            for name, child in self._children.items():
                if child.poll() is not None:
                    raise MetaHarnessError(
                        f"{name} ended with status {child.returncode}, so `up` has stopped."
                    )
            time.sleep(0.25)


def _listen(port: int, option: str) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(
            f"Port {port} cannot be used: {reason}. Free it, or name another with {option}."
        ) from None


def _accepts(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def _stop(child: subprocess.Popen[bytes]) -> None:
    assert child.stdin
    child.stdin.close()
    try:
        with suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_S)
    finally:
        # Also takes the flow runs of a scheduler that was killed.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
