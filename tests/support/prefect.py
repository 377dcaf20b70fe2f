"""One real Prefect server for a whole test session, xdist workers included, and a temporary Prefect home."""

import json
import os
import select
import signal
import socket
import tempfile
import threading
import time
import urllib.request
from base64 import b64encode
from contextlib import ExitStack
from urllib.error import HTTPError

import psutil
import pytest

from meta_harness.flows.up import start_child

_HOME, _URL = "META_HARNESS_TEST_PREFECT_HOME", "META_HARNESS_TEST_PREFECT_URL"
_LOGIN = "admin:made-up-for-the-tests"


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and every command that a test starts would inherit that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if not hasattr(config, "workerinput"):
        stack = ExitStack()
        config.add_cleanup(stack.close)
        os.environ[_HOME] = stack.enter_context(tempfile.TemporaryDirectory(prefix="prefect-"))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        os.environ[_URL] = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        ended, end = map(stack.enter_context, socket.socketpair())
        thread = threading.Thread(target=_serve_on_demand, args=(listener, ended), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(end.close)
    # Whatever a test imports or starts, it stays out of the user's ~/.prefect and sends no telemetry.
    os.environ.update(
        PREFECT_HOME=os.environ[_HOME], DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false"
    )


def _serve_on_demand(listener, ended):
    """Starts the server at the first connection, so that a session with no use for it pays nothing."""
    if ended in select.select([listener, ended], [], [])[0]:
        return
    home = os.path.join(os.environ[_HOME], "server")
    os.mkdir(home)
    with start_child(
        "meta_harness.flows.server",
        listener.fileno(),
        pass_fds=[listener.fileno()],
        env={**os.environ, "PREFECT_HOME": home, "PREFECT_SERVER_API_AUTH_STRING": _LOGIN},
    ):
        listener.close()
        ended.recv(1)


@pytest.fixture(scope="session")
def prefect_env():
    """Variables to add to a subprocess's environment: `folder.cli("search", env=prefect_env)`."""
    urllib.request.urlopen(f"{os.environ[_URL]}/health", timeout=240).close()
    return {
        "PREFECT_API_URL": os.environ[_URL],
        "PREFECT_HOME": os.environ[_HOME],
        "PREFECT_API_AUTH_STRING": _LOGIN,
    }


def post(url, body, method="POST", **headers):
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json", **headers}, method=method
    )

    def answered():
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                return [json.loads(response.read() or "null")]
        except HTTPError as error:
            # Prefect answers so while SQLite is locked, and its own client tries again too.
            if error.code == 503 and "/api/" in url:
                return None
            raise

    return eventually(answered, 30)[0]


class PrefectApi:
    """Reads what a server has recorded."""

    def __init__(self, url, **headers):
        self.url, self.headers = url, headers

    def post(self, path, /, **body):
        return post(f"{self.url}/{path}", body, **self.headers)

    def flow_runs(self, workspace):
        """The runs on one workspace, oldest first."""
        runs = self.post("flow_runs/filter", sort="START_TIME_DESC")
        return [run for run in reversed(runs) if run["parameters"].get("workspace") == str(workspace)]

    def ending(self, flow_run, timeout_s=240):
        """Waits for its last state. It asks seldom, since each answer takes CPU from the run."""

        def state():
            [now] = self.post("flow_runs/filter", flow_runs={"id": {"any_": [flow_run["id"]]}})
            return now["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and now["state"]

        return eventually(state, timeout_s, pause_s=1)

    def task_runs(self, flow_run):
        """Oldest first. The server records them a moment after they end."""
        own = {"id": {"any_": [flow_run["id"]]}}
        return self.post("task_runs/filter", flow_runs=own, sort="EXPECTED_START_TIME_ASC")

    def artifacts(self, flow_run):
        """By key."""
        found = self.post("artifacts/filter", artifacts={"flow_run_id": {"any_": [flow_run["id"]]}})
        return {artifact["key"]: artifact for artifact in found}

    def logs(self, flow_run):
        found = self.post("logs/filter", logs={"flow_run_id": {"any_": [flow_run["id"]]}})
        return "\n".join(log["message"] for log in found)

    def events(self, name):
        """The payloads of `meta-harness.NAME`. The server stores them within five seconds."""
        found = self.post("events/filter", filter={"event": {"name": [f"meta-harness.{name}"]}})
        return [event["payload"] for event in found["events"]]


@pytest.fixture(scope="session")
def prefect_api(prefect_env):
    return PrefectApi(
        prefect_env["PREFECT_API_URL"], Authorization=f"Basic {b64encode(_LOGIN.encode()).decode()}"
    )


@pytest.fixture
def in_process(prefect_env):
    """Flows that the test calls report to the shared server. It saves starting Python and Prefect."""
    from prefect.settings import temporary_settings

    from meta_harness.flows.embedded import flush_reports

    with temporary_settings({"api.url": prefect_env["PREFECT_API_URL"], "api.auth_string": _LOGIN}):
        yield
        flush_reports()


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def eventually(condition, timeout_s=120, pause_s=0.2):
    """Waits for what another process does, and returns the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(pause_s)
    return value
