"""The embedded Prefect server's process. This imports no Prefect, so the two can load at the same time."""

import atexit
import os
import secrets
import socket
import sys
import tempfile
import threading
import urllib.request
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

from meta_harness.errors import MetaHarnessError
from meta_harness.flows.up import bypass_proxies, running_api, start_child
from meta_harness.store.layout import Layout
from meta_harness.store.login import USER

_START_TIMEOUT_S = 300


def start_early(layout: Layout) -> None:
    """Starts the server that `embedded.prefect_server` will want, if that is plain without asking Prefect."""
    named = os.environ.get("PREFECT_API_URL") or os.environ.get("PREFECT_PROFILE")
    # Once Prefect is imported, a server may have been chosen in code.
    if not (named or "prefect" in sys.modules or running_api(layout)):
        EmbeddedServer.shared(Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser())


class EmbeddedServer:
    """Has no UI, and a password that only this process knows. It ends when this process does."""

    _lock = threading.Lock()
    _running: "EmbeddedServer | None" = None

    @classmethod
    def shared(cls, home: Path) -> "EmbeddedServer":
        """One for all the flows of a process, since it is slow to start."""
        with cls._lock:
            if cls._running is None or cls._running._process.poll() is not None:
                cls._running = cls(home.absolute())
            return cls._running

    def __init__(self, home: Path) -> None:
        self.password = secrets.token_hex(24)
        self.ready: Future[None] = Future()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        env = os.environ | {
            "PREFECT_HOME": str(home),
            "PREFECT_SERVER_API_AUTH_STRING": f"{USER}:{self.password}",
        }
        if not env.get("PREFECT_PROFILE"):
            # The active profile could name another server's database, which this one would migrate.
            env["PREFECT_PROFILES_PATH"] = os.devnull
        bypass_proxies()
        with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            self._log = stack.enter_context(tempfile.TemporaryFile())
            options = {"stdout": self._log, "stderr": self._log, "env": env, "cwd": home}
            self._process = stack.enter_context(
                start_child(
                    "meta_harness.flows.server", listener.fileno(), pass_fds=[listener.fileno()], **options
                )
            )
            atexit.register(stack.pop_all().close)
        threading.Thread(target=self._await_health, daemon=True).start()

    def _await_health(self) -> None:
        # The socket listens already, so this request waits until the server is up, and fails if it exits.
        try:
            urllib.request.urlopen(f"{self.url}/health", timeout=_START_TIMEOUT_S).close()
        except OSError as error:
            output = b"" if self._log.closed else os.pread(self._log.fileno(), 100_000, 0)[-2000:]
            self.ready.set_exception(
                MetaHarnessError(
                    f"The embedded Prefect server did not start ({error}). Set PREFECT_HOME to an empty "
                    f"folder, or PREFECT_API_URL to a server.\n{output.decode(errors='replace')}"
                )
            )
        else:
            self.ready.set_result(None)
