"""A workspace's deployments, and `up`: its own Prefect server, scheduler and `serve` as child processes."""

import json
import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Self

from filelock import FileLock, Timeout

from meta_harness.core.config import Config
from meta_harness.core.config.search import ScheduleConfig
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.store.files import is_locked
from meta_harness.store.layout import Layout
from meta_harness.store.login import USER, VIEWER_COOKIE, password, viewer_cookie

_HEADER = """\
# Printed by `meta-harness deployments`, for a process worker that has meta-harness installed.
# `workspace` is a folder on the worker, or s3://BUCKET/PREFIX, which each run pulls from and pushes to.
# Keys go in the worker's environment, and never here.
#   prefect work-pool create --type process {pool}
#   prefect --no-prompt deploy --all
#   prefect worker start --pool {pool} --limit 1
"""


@dataclass(frozen=True)
class Deployment:
    """`cron` is empty for one that runs only when asked."""

    name: str
    entrypoint: str
    cron: str = ""


def deployments(schedule: ScheduleConfig) -> list[Deployment]:
    flows = "meta_harness.flows"
    return [
        Deployment("nightly", f"{flows}.scheduled.nightly", schedule.search),
        Deployment("regression", f"{flows}.scheduled.regression", schedule.regression),
        Deployment("compaction", f"{flows}.scheduled.compaction", schedule.compaction),
        Deployment("search", f"{flows}.search.search"),
        *(Deployment(stage, f"{flows}.stages.{stage}") for stage in ("evaluate", "analyze", "propose")),
    ]


def prefect_yaml(
    schedule: ScheduleConfig,
    workspace: str,
    name: str | None = None,
    config: Config | None = None,
    pool: str = "meta-harness",
) -> str:
    """With a `name`, deployments are `FLOW/NAME`, so that workspaces can share a server.

    With the workspace's `config`, each says what its runs will do and may spend.
    """
    import yaml

    from meta_harness.flows.descriptions import described

    entries = [
        {
            "name": name or each.name,
            "entrypoint": each.entrypoint,
            **(described(each.name, config) if config else {}),
            "work_pool": {"name": pool},
            "parameters": {"workspace": workspace},
            "schedules": [{"cron": each.cron, "timezone": schedule.timezone}] if each.cron else [],
        }
        for each in deployments(schedule)
    ]
    return _HEADER.format(pool=shlex.quote(" ".join(pool.split()))) + yaml.safe_dump(
        {"name": "meta-harness", "pull": [], "deployments": entries}, sort_keys=False, allow_unicode=True
    )


_STOP_S = 45
# Runs a module as `-m` does, beside a thread that sends SIGTERM when standard input ends.
_CHILD = """
import os, runpy, signal, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os.kill(os.getpid(), signal.SIGTERM)), daemon=True).start()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


def start_child(module: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """Runs a module in a process that ends with its parent, even one that is killed.

    It gets SIGTERM once every process that has the other end of its `stdin` has closed that or died.
    """
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _CHILD, module, *map(str, arguments)],
        stdin=subprocess.PIPE,
        # Ctrl-C must reach the parent alone, which stops its children in order.
        start_new_session=True,
        **options,
    )


def bypass_proxies() -> None:
    os.environ["no_proxy"] = ",".join(filter(None, [urllib.request.getproxies().get("no"), "127.0.0.1"]))


def running_api(layout: Layout) -> str | None:
    """The API of the workspace's `up`, if one is running."""
    api = layout.prefect / "api"
    return api.read_text() if api.exists() and is_locked(layout.up_lock) else None


class UpProcesses:
    """Starts everything on loopback when entered, and stops it when left. Port 0 is any free one.

    `viewer_token` is that of `serve`, by default the workspace's secret.
    """

    paused: list[str]
    """The deployments whose schedules were paused when it started."""
    queued: list[str]
    """The names of the runs that were waiting then."""

    def __init__(self, layout: Layout, port: int, prefect_port: int, viewer_token: str = "") -> None:
        self._viewer_token = viewer_token
        self._layout, self._home = layout, layout.prefect
        self._port, self._prefect_port = port, prefect_port
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        with ExitStack() as self._stack:
            self._take_lock()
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
        """Never returns: raises when a child ends, or at a signal."""
        self._until(lambda: False)

    def _take_lock(self) -> None:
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
        cookie = viewer_cookie(self._viewer_token or password(self._layout))
        secret = {"PREFECT_SERVER_API_AUTH_STRING": self._login, VIEWER_COOKIE: "=".join(cookie)}
        options = self._prefect | {"env": self._prefect_env | secret}
        return self._start("The Prefect server", *arguments, pass_fds=[listener.fileno()], **options)

    def _start_scheduler(self, server: subprocess.Popen[bytes]) -> None:
        assert server.stdin
        ready, tell = map(self._stack.enter_context, socket.socketpair())
        arguments = ["meta_harness.flows.scheduler", self._layout.root, tell.fileno()]
        # It inherits the server's `stdin`, so that if this process is killed, the server stays up until the
        # scheduler has recorded how its runs ended.
        self._start(
            "The scheduler", *arguments, pass_fds=[tell.fileno(), server.stdin.fileno()], **self._prefect
        )
        self._until(lambda: bool(select.select([ready], [], [], 0)[0]))
        with ready.makefile() as lines:
            found = json.loads(lines.readline())
        self.paused, self.queued = found["paused"], found["queued"]

    @property
    def _prefect(self) -> dict[str, Any]:
        # Prefect also reads settings from the working folder.
        return {"env": self._prefect_env, "cwd": self._home}

    def _start(self, name: str, *arguments: Any, **options: Any) -> subprocess.Popen[bytes]:
        child = self._children[name] = start_child(*arguments, **options)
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
        # Also kills the flow runs of a scheduler that was killed.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
