"""Workers, gates, servers and analysts that have only the remote, on a real S3 server."""

import asyncio
import subprocess
import sys
import tempfile
import threading

import aiohttp
import pytest

from meta_harness import remote
from meta_harness.core.observer import Observer
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.remote import sharing
from meta_harness.serving.server import serving
from meta_harness.store.layout import BusyError
from meta_harness.store.remote.bucket import RemoteUnavailableError, S3Bucket
from meta_harness.workspace import Workspace
from tests.support.apps import AppFolder
from tests.support.prefect import eventually
from tests.support.releases import GUESS, RECALL, Client, bearer, served
from tests.support.workspaces import oracle

PRICE = {"price": {"input": 30, "output": 150}, "concurrency": 1}
PROMPT = "prompts/triage.txt"


class Notes(Observer):
    def __init__(self):
        self.text = ""

    def note(self, message):
        self.text += f"{message}\n"


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    """Lists the temporary copies on this machine."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return lambda: list(folder.glob("meta-harness-copy-*"))


@pytest.fixture
def outage(monkeypatch):
    """While it is set, no request reaches the server."""
    down, place = threading.Event(), S3Bucket._place

    def reach(bucket, key):
        if down.is_set():
            raise RemoteUnavailableError("Cannot reach it.")
        return place(bucket, key)

    monkeypatch.setattr(S3Bucket, "_place", reach)
    monkeypatch.setattr(sharing, "_FIRST_PAUSE_S", 0.05)
    return down


def share(folder, url, sync_s=0.4):
    folder.configure(
        store={"remote": url, "sync_s": sync_s}, model=PRICE | folder.settings["model"] | {"concurrency": 1}
    )
    remote.push(folder.root)


def use_own_python(app):
    (app.app / ".venv/bin").mkdir(parents=True)
    (app.app / ".venv/bin/python").symlink_to(sys.executable)
    (app.app / ".git/info/exclude").write_text(".venv\n")
    app.configure(app={"python": "../bot/.venv/bin/python"})


def pulled(url, root):
    remote.pull(root, url)
    return Workspace(root)


def test_a_run_pushes_as_it_goes_beside_anothers_news_and_when_interrupted(
    folder, model, remote_url, tmp_path, copies
):
    # Only its spending makes it push.
    folder.configure(budget={"usd": 1}, model={"price": {"input": 1000, "output": 1000}, "max_tokens": 5})
    share(folder, remote_url, sync_s=3600)

    def reply(prompt):
        if len(model.requests) == 5:
            with pytest.raises(BusyError, match="has the lease"), Workspace.shared(remote_url):
                pass
            # A candidate from a laptop cannot be merged beside the run.
            folder.run_trials("guess", GUESS)
            remote.push(folder.root)
        if len(model.requests) == 9:
            eventually(lambda: pulled(remote_url, tmp_path / "evicted").sql("from charges").height >= 6, 30)
        return oracle(prompt)

    model.reply = reply
    with pytest.raises(KeyboardInterrupt), Workspace.shared(remote_url) as workspace:
        workspace.evaluate("ask.py")
        raise KeyboardInterrupt
    assert copies() == []
    with Workspace.shared(remote_url) as workspace:
        assert workspace.evaluate("ask").spent_usd == 0
        assert workspace.sql("select candidate from leaderboard").to_series().to_list() == ["ask", "guess"]
        assert workspace.sql("from charges").height == len(model.requests)


def test_an_outage_loses_nothing(folder, model, remote_url, outage, copies, monkeypatch):
    share(folder, remote_url)
    notes = Notes()
    outage.set()
    threading.Thread(
        target=lambda: eventually(lambda: "Trying again" in notes.text) and outage.clear()
    ).start()
    with (
        pytest.raises(MetaHarnessError, match="is only in"),
        Workspace.shared(remote_url, notes) as workspace,
    ):
        outage.set()
        monkeypatch.setattr(sharing, "PATIENCE_S", 0.1)
        assert workspace.evaluate("ask.py").score == 1
    assert notes.text.count("is pushed later") == 1
    assert len(copies()) == 1
    outage.clear()
    # It could not give back the lease either, and the next run on this machine need not wait for that.
    with Workspace.shared(remote_url) as workspace:
        assert workspace.evaluate("ask").spent_usd == 0
        assert workspace.sql("from charges").height == len(model.requests)
    assert copies() == []


def test_a_workspace_on_disk_shares_its_turn(folder, remote_url, tmp_path):
    folder.configure(store={"remote": remote_url})
    with Workspace.shared(folder.root) as workspace:
        assert workspace.root == folder.root
        workspace.evaluate("ask.py")
    assert pulled(remote_url, tmp_path / "other").sql("select score from leaderboard").item() == 1


@pytest.mark.parametrize(
    ("where", "advice"), [("s3://key:hush@team/x", "no remote"), ("", "Nothing has been")]
)
def test_a_wrong_address_is_refused_at_once(remote_url, copies, where, advice):
    with pytest.raises(InputError, match=advice) as refusal, Workspace.shared(where or remote_url):
        pass
    assert "hush" not in str(refusal.value) and copies() == []


@pytest.mark.parametrize("inside", [False, True])
def test_a_worker_gets_the_app_from_the_remote_or_from_git(app, model, remote_url, inside):
    # The copy then has the name of the app's folder, and of a package in it.
    url = f"{remote_url}/bot"
    if inside:
        app.root = app.root.rename(app.app / "evals")
        app.configure(app={"root": ".."})
        app.edit({".gitignore": "/evals/store/\n/evals/view/\n*.duckdb\n"})
        app.commit()
    else:
        # The worker lacks it, and installs what the app's files name.
        use_own_python(app)
    share(app, url)
    app.baseline()
    remote.push(app.root)
    paid = len(model.requests)
    with Workspace.shared(url) as workspace:
        assert workspace.evaluate("baseline").score == 1
        assert workspace.sql("from versions").height == 1

    app.configure(app={"repository": f"{app.app.as_uri()}#main"})
    remote.push(app.root)
    app.edit({"bot/notes.py": "NEW = 1\n"})
    app.commit()
    with Workspace.shared(url, notes := Notes()) as workspace:
        assert workspace.evaluate("baseline").score == 1
    assert "is the new baseline: bot/notes.py." in notes.text
    assert len(model.requests) == paid


def test_a_gate_shares_the_cache_and_leaves_a_night_alone(
    tmp_path, model, remote_url, s3_server, monkeypatch
):
    app = AppFolder(tmp_path, model.url, search=4)
    app.root = app.root.rename(app.app / "evals")
    app.configure(app={"root": ".."}, store={"remote": remote_url}, model=PRICE)
    app.commit()

    def job(name, prompt=None):
        app.git("clone", "-q", ".", tmp_path / name)
        if prompt:
            (tmp_path / name / PROMPT).write_text(prompt)
        before, notes = len(model.prompts), Notes()
        assert Workspace(tmp_path / name / "evals", notes).gate("HEAD").passed
        return model.prompts[before:], notes.text

    assert len(job("first")[0]) >= 4
    # The workspace's owner is not shut out of a remote that a gate began.
    with app.open():
        pass
    remote.push(app.root)
    with Workspace.shared(remote_url) as night, night.open() as run:
        asked, _ = job("second", "Name the team.\n")
        assert len(asked) == 4 and all("Name the team" in prompt for prompt in asked)
        assert run.score("baseline")["spent_usd"] == 0
    assert (pulled(remote_url, tmp_path / "later").root / "store/outside/up1" / PROMPT).read_text() == (
        app.app / PROMPT
    ).read_text()
    assert Workspace(tmp_path / "later").sql("from charges").height == len(model.requests)
    for name, value in s3_server.read_only.items():
        monkeypatch.setenv(name, value)
    asked, notes = job("third", "Pick a team.\n")
    assert len(asked) == 4 and "These keys only read" in notes


async def test_an_analyst_needs_no_key_that_writes_and_nothing_of_the_app(
    app, remote_url, s3_server, tmp_path, monkeypatch
):
    use_own_python(app)
    app.configure(store={"remote": remote_url})
    app.baseline()
    Workspace(app.root).promote("baseline")
    remote.push(app.root)
    for name, value in s3_server.read_only.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(subprocess, "Popen", None)
    laptop = pulled(remote_url, tmp_path / "far/away")
    assert laptop.sql("select candidate, score from leaderboard").rows() == [("baseline", 1)]
    assert laptop.status()["live"] == "baseline"
    async with (
        serving(laptop, viewer_only=True) as url,
        aiohttp.ClientSession(headers=bearer(laptop)) as session,
    ):
        status, page = await Client(url, session).send("GET", "/candidate?name=baseline")
        assert status == 200 and "100.0%" in page
        assert (await Client(url, session).predict("a parcel"))[0] == 404


async def test_a_server_gets_releases_and_its_labels_reach_the_search(
    folder, remote_url, tmp_path, outage, monkeypatch
):
    monkeypatch.setattr("meta_harness.release.handover.FLUSH_AFTER_S", 0)
    folder.configure(model=PRICE)
    folder.run_trials("guess", GUESS)
    folder.run_trials("recall", RECALL)
    Workspace(folder.root).promote("guess")
    share(folder, remote_url)

    def night():
        with Workspace.shared(remote_url) as workspace:
            workspace.promote("recall", force=True)

    async with served(pulled(remote_url, tmp_path / "server")) as client:
        first = await client.until(200, "a served parcel")
        await asyncio.to_thread(night)
        async with asyncio.timeout(60):
            while (await client.until(200, "a parcel"))["candidate"] != "recall":
                await asyncio.sleep(0.1)
        outage.set()
        assert (await client.label(request_id=first["request_id"], label="shipping"))[0] == 200
        assert (await client.predict("a parcel", headers={"X-Person": "ann"}))[0] == 200
        for is_complete in (False, True):
            assert (await client.send("POST", "/erase", json={"person": "ann"}))[1]["complete"] == is_complete
            outage.clear()
    with Workspace.shared(remote_url) as workspace, workspace.open(labels=True):
        assert (
            workspace.sql("select target from samples where input = 'a served parcel'").item() == "shipping"
        )
        assert first["request_id"] in workspace.sql("from requests")["request_id"]
