"""The server that `search` starts where none is configured."""

import os
import signal
import socket
import subprocess

import psutil
import pytest
from filelock import FileLock

from tests.support.model_server import HANG
from tests.support.prefect import eventually, gone


@pytest.fixture
def home(tmp_path):
    (tmp_path / "prefect").mkdir()
    return tmp_path / "prefect"


def start(folder, home):
    """The search's process and its server's. The product must turn telemetry off by itself."""
    env = {k: v for k, v in os.environ.items() if k != "DO_NOT_TRACK" and not k.startswith("PREFECT_")}
    process = psutil.Popen(
        folder.command("search", "--iterations", 0),
        env=env | {"PREFECT_HOME": str(home)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )

    def servers():
        assert process.poll() is None, process.stderr.read()
        return [child for child in process.children() if "meta_harness.flows.server" in child.cmdline()]

    return process, eventually(servers)[0]


def test_seeds_are_scored_while_it_starts_and_it_ends_with_the_search(folder, model, home):
    folder.configure(proposer={"kind": "command", "command": ["true"]})
    with FileLock(home / "meta-harness-migration.lock"):
        process, server = start(folder, home)
        settings = server.environ()
        eventually(lambda: len(model.prompts) == 12)
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert (settings["DO_NOT_TRACK"], settings["PREFECT_SERVER_ANALYTICS_ENABLED"]) == ("1", "false")
    assert len(settings["PREFECT_SERVER_API_AUTH_STRING"]) > 40
    assert (home / "prefect.db").exists()
    assert gone(server)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill-9"])
def test_no_process_outlives_a_signal(folder, model, home, number):
    model.script.append(HANG)
    process, _ = start(folder, home)
    eventually(lambda: model.requests)
    children = process.children(recursive=True)
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    errors = process.communicate()[1]
    eventually(lambda: all(map(gone, children)))
    assert ("resume with" in errors) == (number == signal.SIGINT)
    assert "Traceback" not in errors


def test_a_configured_server_that_is_down_stops_the_search_before_any_call(folder, model):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/api"
        done = folder.cli("search", env={"PREFECT_API_URL": url}, status=1)
    assert f"{url} does not answer" in done.stderr
    assert not model.requests
