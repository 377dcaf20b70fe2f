"""Which Prefect server a flow reports to, and the one that is started where none was chosen."""

import json
import os
import select
import signal
import socket
import subprocess
import sys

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
        cwd=folder.root,
        env=env | {"PREFECT_HOME": str(home)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )

    def servers():
        assert process.poll() is None, process.stderr.read()
        return [child for child in process.children() if "meta_harness.flows.server" in child.cmdline()]

    return process, eventually(servers)[0]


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


def test_a_chosen_server_that_refuses_the_login_stops_the_search_before_any_call(folder, model, prefect_env):
    done = folder.cli("search", env=prefect_env | {"PREFECT_API_AUTH_STRING": "admin:wrong"}, status=1)
    assert "401" in done.stderr and "PREFECT_API_AUTH_STRING" in done.stderr
    assert not model.requests


@pytest.fixture
def unasked(folder, home):
    """A socket that the active profile and every settings file name as the server. Nothing may connect."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        url = f"http://{address}/api/accounts/a/workspaces/w"
        variables = (
            f'PREFECT_API_URL="{url}"\nPREFECT_API_KEY="pnu_made_up"\n'
            f'PREFECT_CLOUD_API_URL="http://{address}/api"\n'
            f'PREFECT_SERVER_DATABASE_CONNECTION_URL="postgresql+asyncpg://me@{address}/prefect"\n'
        )
        (home / "profiles.toml").write_text(f'active = "cloud"\n[profiles.cloud]\n{variables}')
        (folder.root / ".env").write_text(variables)
        headers = '[client.custom_headers]\nAuthorization = "Bearer made-up"\n'
        (folder.root / "prefect.toml").write_text(f'[api]\nurl = "{url}"\n{headers}')
        (folder.root / "pyproject.toml").write_text(f'[tool.prefect.api]\nurl = "{url}"\n')
        yield url
        assert not select.select([listener], [], [], 0)[0]


def run_in(folder, home, *command, **env):
    env = os.environ | {"PREFECT_HOME": str(home), **env}
    done = subprocess.run(command, cwd=folder.root, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


FROM_PYTHON = """
import json, sys, httpx, psutil
from prefect.settings import get_current_settings
from meta_harness.flows.stages import analyze, evaluate

seen = []
def look(*_):
    url = get_current_settings().api.url
    seen.append([url, httpx.post(f"{url}/flow_runs/filter").status_code])

evaluate.with_options(on_completion=[look])(sys.argv[1])
analyze.on_completion(look)
analyze(workspace=sys.argv[1])
servers = [each.pid for each in psutil.Process().children() if "meta_harness.flows.server" in each.cmdline()]
print(json.dumps([seen, servers, get_current_settings().api.url]))
"""


def test_a_private_server_is_started_and_settings_files_are_left_alone(folder, model, home, unasked):
    """One test, since a new home's database is slow to make."""
    a_search_scores_seeds_while_its_server_starts_and_ends_it(folder, model, home)
    flows_from_python_share_one_server(folder, home, unasked)
    run_in(folder, home, *folder.command("promote", "ask"))


def a_search_scores_seeds_while_its_server_starts_and_ends_it(folder, model, home):
    with FileLock(home / "meta-harness-migration.lock"):
        process, server = start(folder, home)
        settings = server.environ()
        eventually(lambda: sum("ticket" in prompt for prompt in model.prompts) == 12)
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert (settings["DO_NOT_TRACK"], settings["PREFECT_SERVER_ANALYTICS_ENABLED"]) == ("1", "false")
    assert len(settings["PREFECT_SERVER_API_AUTH_STRING"]) > 40
    assert (home / "prefect.db").exists()
    assert gone(server)


def flows_from_python_share_one_server(folder, home, unasked):
    output = run_in(folder, home, sys.executable, "-c", FROM_PYTHON, folder.root)
    [first, second], [server], callers_own = json.loads(output)
    assert first == second and first[1] == 401
    assert callers_own == unasked != first[0]
    assert not psutil.pid_exists(server)


IN_CODE = """
import sys
from prefect import flow
from prefect.context import use_profile
from prefect.settings import temporary_settings
from meta_harness.flows.stages import analyze

root, url, login = sys.argv[1:]
with use_profile("mine"):
    analyze(root)
with temporary_settings({"api.url": url, "api.auth_string": login}):
    analyze(root)
    flow(lambda: analyze(root), name="mine")()
"""


def test_a_server_is_chosen_by_naming_its_profile_or_in_code(folder, home, unasked, prefect_env, prefect_api):
    url, login = prefect_env["PREFECT_API_URL"], prefect_env["PREFECT_API_AUTH_STRING"]
    mine = f'[profiles.mine]\nPREFECT_API_URL="{url}"\nPREFECT_API_AUTH_STRING="{login}"\n'
    with (home / "profiles.toml").open("a") as profiles:
        profiles.write(mine)
    run_in(folder, home, *folder.command("search", "--iterations", 0), PREFECT_PROFILE="mine")
    # A caller's own Prefect context holds whatever Prefect has read for it.
    for name in ".env", "prefect.toml", "pyproject.toml":
        (folder.root / name).unlink()
    (home / "profiles.toml").write_text(f'active = "ephemeral"\n{mine}')
    run_in(folder, home, sys.executable, "-c", IN_CODE, folder.root, url, login)
    names = [run["name"] for run in prefect_api.flow_runs(folder.root)]
    assert names == ["search workspace", *["analyze workspace"] * 3]
