"""The whole circle on one `up`: serve, label, scheduled search, sealed test, promote, roll back.

It is one test, in steps, because a Prefect server is slow to start.
"""

import json
import os
import re
import signal
import subprocess
import sys
from base64 import b64encode
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.error import HTTPError

import psutil
import pytest

from meta_harness import release
from meta_harness.sandbox.engine import OWNER
from meta_harness.workspace import Workspace
from tests.support.model_server import HANG
from tests.support.prefect import PrefectApi, eventually, gone, post
from tests.support.sandboxes import IMAGE, image_is_present
from tests.support.workspaces import Folder, harness, oracle

KEY = "sk-circle-0123456789abcdef"
FRAMED = harness('def solve(self, query):\n    return {"label": self.model("Ticket: " + query)}')
HYPOTHESIS = "A frame helps. <b>bold</b> ![x](http://127.0.0.1:1/x.png) | www.example.test `a`"
PROPOSE = 'mkdir proposals/framed; cd proposals/framed; echo "$0" > harness.py; echo "$1" > proposal.json'
RARELY = "0 2 29 2 *"


class Up:
    """A running `up`, and what an operator does with it."""

    def __init__(self, folder, process):
        self.folder, self.process = folder, process
        self.links = [process.stdout.readline().split()[-1] for _ in range(2)]
        (self.ui, self.password), (self.serve, _) = (link.split("/?token=") for link in self.links)
        self.password_file = folder.root / "store/prefect/password"
        self.basic = b64encode(f"admin:{self.password}".encode()).decode()
        self.login = {"Authorization": f"Basic {self.basic}"}
        self.api = PrefectApi(f"{self.ui}/api", **self.login)
        self.env = os.environ | {"PREFECT_API_URL": self.api.url, "MODEL_KEY": KEY}
        self.env["PREFECT_API_AUTH_STRING"] = f"admin:{self.password}"

    def predict(self):
        return post(f"{self.serve}/predict", {"input": "a served ticket about my parcel"}, **self.login)

    def deployment(self, flow):
        only = {"flows": {"name": {"any_": [flow]}}, "deployments": {"name": {"any_": [flow]}}}
        return self.api.post("deployments/filter", **only)[0]

    def start(self, flow, **parameters):
        path = f"deployments/{self.deployment(flow)['id']}/create_flow_run"
        return self.api.post(path, parameters=parameters, state={"type": "SCHEDULED"})

    def schedule(self, deployment, times):
        """Sets a schedule that falls due soon, each second, and returns the runs that Prefect makes of it."""
        first = datetime.now(UTC) + timedelta(seconds=12)
        rule = f"DTSTART:{first:%Y%m%dT%H%M%S}\nRRULE:FREQ=SECONDLY;COUNT={times}"
        post(
            f"{self.api.url}/deployments/{deployment['id']}",
            {"schedules": [{"schedule": {"rrule": rule}}]},
            "PATCH",
            **self.login,
        )
        due = {
            "deployment_id": {"any_": [deployment["id"]]},
            "expected_start_time": {
                "after_": (first - timedelta(seconds=1)).isoformat(),
                "before_": (first + timedelta(seconds=times)).isoformat(),
            },
        }
        return eventually(lambda: self.api.post("flow_runs/filter", flow_runs=due), 20)

    def python(self, *arguments):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=self.folder.root, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


@contextmanager
def running(command, **options):
    """Leaves nothing behind when a step fails."""
    with psutil.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in (*process.children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


@contextmanager
def up(folder):
    env = {name: value for name, value in os.environ.items() if name != "DO_NOT_TRACK"} | {"MODEL_KEY": KEY}
    command = folder.command("up", "--port", 0, "--prefect-port", 0)
    with running(command, env=env, stdout=subprocess.PIPE) as process:
        yield Up(folder, process)


@pytest.mark.timeout(600)
def test_the_whole_circle(tmp_path, model, browse, monkeypatch):
    model.api_key, model.reply = KEY, lambda prompt: oracle(prompt) if "Ticket:" in prompt else "billing"
    monkeypatch.setenv("MODEL_KEY", KEY)
    folder = Folder(tmp_path / "tickets", model.url, search=24, test=36)
    described = json.dumps({"parent": "ask", "hypothesis": HYPOTHESIS})
    folder.configure(
        model={"api_key_env": "MODEL_KEY", "price": {"input": 30, "output": 150}},
        proposer={"kind": "command", "command": ["sh", "-c", PROPOSE, FRAMED, described]},
        schedule={
            "search": RARELY,
            "regression": "",
            "compaction": "",
            "more": 1,
            "test": True,
            "promote": True,
        },
    )
    folder.run_trials("ask")
    release.promote(Workspace(folder.root), "ask")
    with up(folder) as service:
        it_is_private_and_alone(service)
        served = service.predict()
        assert (served["candidate"], served["label"]) == ("ask", "billing")
        post(
            f"{service.serve}/labels",
            {"request_id": served["request_id"], "label": "shipping"},
            **service.login,
        )

        nightly = a_night_runs_when_its_turn_comes(service)
        assert folder.sql("select target from samples where input like 'a served%'") == [("shipping",)]
        eventually(lambda: service.predict()["candidate"] == "framed")
        assert service.predict()["label"] == "shipping"

        folder.cli("rollback")
        eventually(lambda: service.predict()["candidate"] == "ask", 30)
        missed_runs_are_one_run_that_leaves_the_rollback_alone(service)
        a_regression_fails_and_sets_off_the_documented_automation(service, model)
        a_search_by_hand_logs_in(service)
        cancelling_leaves_nothing(service, model)

        last = hanging_run(service, model)
        children = service.process.children(recursive=True)
        service.process.kill()
        eventually(lambda: all(map(gone, children)))
    recorded = b"".join(path.read_bytes() for path in folder.root.glob("store/prefect/prefect.db*"))
    assert not any(secret.encode() in recorded for secret in (KEY, service.password, service.basic))
    first_password = service.password
    with up(folder) as service:
        assert service.password == first_password
        assert service.deployment("nightly")["paused"]
        the_ui_shows_the_search(service, nightly, browse)
        assert service.api.ending(last)["type"] == "CANCELLED"
        children = service.process.children(recursive=True)
        service.process.send_signal(signal.SIGTERM)
        assert service.process.wait() == 0
        assert all(map(gone, children))


def it_is_private_and_alone(service):
    [schedule] = service.deployment("nightly")["schedules"]
    assert schedule["schedule"]["cron"] == RARELY
    assert service.deployment("compaction")["schedules"] == []
    children = service.process.children()
    listening = [c for child in children for c in child.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    assert {child.environ()["DO_NOT_TRACK"] for child in children} == {"1"}
    for header in {"Origin": "http://elsewhere.test"}, {"Host": "elsewhere.test"}:
        with pytest.raises(HTTPError, match="403"):
            post(f"{service.api.url}/deployments/filter", {}, **header)
    assert service.folder.invoke("token").stdout == f"{service.password}\n"
    assert service.password_file.stat().st_mode & 0o777 == 0o600
    for url in f"{service.api.url}/deployments/filter", f"{service.serve}/labels", f"{service.serve}/predict":
        with pytest.raises(HTTPError, match="401"):
            post(url, {})
    assert "already running" in service.folder.cli("up", status=1).stderr


def a_night_runs_when_its_turn_comes(service):
    folder, api = service.folder, service.api
    with folder.open():
        run = service.start("nightly")
        eventually(lambda: "Waiting for it" in api.logs(run))
    ending = service.api.ending(run)
    assert ending["name"] == "Completed", ending["message"]
    assert folder.sql("select candidate, incumbent, verdict from verdicts where split = 'test'") == [
        ("framed", "ask", "better")
    ]
    assert eventually(lambda: api.events("promotion")) == [
        {"candidate": "framed", "previous": "ask", "forced": False}
    ]
    bests = eventually(lambda: api.events("new-best"))
    assert [(best["candidate"], best["score"]) for best in bests] == [("framed", 1)]
    return run


def the_links_log_a_browser_in(service, page):
    assert page.goto(f"{service.ui}/?token=wrong").status == 401
    page.goto(service.links[0])
    # The UI forgets its login if the page is left while it is checking that.
    page.get_by_text("Logout").wait_for()
    # This is the older of Prefect's two UIs. The run's pages are in the newer.
    page.goto(f"{service.ui}/deployments")
    page.get_by_role("link", name="compaction").first.wait_for()
    page.goto(service.links[1])
    assert page.url == f"{service.serve}/"
    page.get_by_role("link", name="framed").first.wait_for()


def the_ui_shows_the_search(service, run, browse):
    with browse(width=1200, height=940) as page:
        page.set_default_timeout(60_000)
        the_links_log_a_browser_in(service, page)
        # Without a graphics card, Prefect's animated timeline takes a whole core.
        blank = {"body": "export const FlowRunGraph = () => null", "content_type": "text/javascript"}
        page.route("**/flow-run-graph-*.js", lambda route: route.fulfill(**blank))
        page.goto(f"{service.ui}/v2/runs/flow-run/{run['id']}?tab=TaskRuns")
        for name in "propose iteration 1", "evaluate framed", "test framed", "promote framed":
            page.get_by_text(name, exact=True).first.wait_for()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text(re.compile(r"Spent \$0\.\d+ of \$10\.00")).wait_for()
        artifacts = service.api.artifacts(run)

        def artifact(name):
            page.goto(f"{service.ui}/v2/artifacts/artifact/{artifacts[f'tickets-{name}']['id']}")
            shown = page.get_by_test_id("markdown-display")
            shown.locator("p").first.wait_for()
            return shown

        report = artifact("report")
        assert "framed\t100.0%" in report.inner_text()
        assert "Failure groups of framed" in report.inner_text()
        eventually(lambda: report.locator("img").evaluate("image => image.naturalWidth"), 10)
        proposal = artifact("iteration-1")
        assert HYPOTHESIS in proposal.inner_text().replace("\u2060", "")
        assert proposal.locator('a:not([href*="?n"]), b, img').count() == 0
        assert "points on ask" in proposal.inner_text()
        assert "Ticket: " in proposal.locator("pre").inner_text()
    assert "| better |" in artifacts["tickets-sealed-test"]["data"]


def missed_runs_are_one_run_that_leaves_the_rollback_alone(service):
    folder = service.folder
    described = service.deployment("nightly")["description"]
    folder.configure(schedule={"more": 0})
    # Prefect makes a deployment's future runs anew, with other ids, when its description changes.
    eventually(lambda: service.deployment("nightly")["description"] != described, 30)
    with folder.open():
        runs = service.schedule(service.deployment("nightly"), times=2)
        last = max(datetime.fromisoformat(run["expected_start_time"]) for run in runs)
        eventually(lambda: datetime.now(UTC) > last)
    assert sorted(service.api.ending(run)["name"] for run in runs) == ["Completed", "Skipped"]
    assert len(folder.sql("from looks")) == 1
    assert release.live(Workspace(folder.root)).candidate == "ask"


def a_regression_fails_and_sets_off_the_documented_automation(service, model):
    manual = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
    service.python("-c", re.search("```python\n(.*?)```", manual, re.DOTALL)[1])
    release.promote(Workspace(service.folder.root), "framed")
    model.reply = lambda prompt: "login"
    ending = service.api.ending(service.start("regression"))
    assert (ending["type"], ending["name"]) == ("FAILED", "Regression"), ending["message"]
    assert "scored 100.0% when it was released" in ending["message"]
    eventually(lambda: service.deployment("nightly")["paused"], 30)


def a_search_by_hand_logs_in(service):
    service.folder.cli("search", "--more", 0, env={"PREFECT_API_URL": ""})
    run = service.api.flow_runs(service.folder.root)[-1]
    assert (run["name"], run["state_name"]) == ("search tickets", "Completed")
    assert "Iterations done" in eventually(lambda: service.api.logs(run), 20)


def hanging_run(service, model):
    service.folder.write(
        "stuck", 'def solve(self, query):\n    return {"label": self.model("Stuck: " + query)}'
    )
    model.script.append(HANG)
    run = service.start("evaluate", candidate=str(service.folder.root / "stuck.py"))
    eventually(lambda: not model.script)
    return run


def cancelling_leaves_nothing(service, model):
    """In Docker, where there is an engine."""
    folder, containers = service.folder, list
    if image_is_present():
        import docker

        folder.configure(sandbox={"kind": "docker", "image": IMAGE})

        def containers():
            return docker.from_env().api.containers(all=True, filters={"label": f"{OWNER}={folder.root}"})

    run = hanging_run(service, model)
    [scheduler] = [c for c in service.process.children() if "meta_harness.flows.scheduler" in c.cmdline()]
    processes = scheduler.children(recursive=True)
    assert processes
    assert bool(containers()) == image_is_present()
    service.api.post(f"flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"})
    assert service.api.ending(run)["type"] == "CANCELLED"
    eventually(lambda: all(map(gone, processes)) and not containers(), 20)
    folder.configure(sandbox={"kind": "local"})
