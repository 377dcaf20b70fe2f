"""A copy of a workspace on a machine that has other packages, other images, or no app."""

import asyncio
import shutil

import pytest

from meta_harness.domains.custom import functions
from meta_harness.proposer import iteration
from meta_harness.sandbox import endpoint
from meta_harness.workspace import Workspace
from tests.support.custom import Desk
from tests.support.messages_server import KEY, MessagesServer, Turn, create, proposal, text
from tests.support.workspaces import harness

SCORES = "select candidate, score from leaderboard"
REBUILT = shutil.ignore_patterns("view", "shown", "scopes", "catalog.duckdb")


def copy_of(folder, target):
    """Without file times, and without what is built again."""
    return Workspace(shutil.copytree(folder.root, target, copy_function=shutil.copy, ignore=REBUILT))


def test_a_reader_goes_by_the_last_runs_packages_and_a_run_by_its_own(tmp_path, model, monkeypatch):
    code = "import yaml\ndef score(sample, output):\n    return 1"
    desk = Desk(tmp_path / "desk", model.url, [{"q": "one"}], code, scorer="own.py:score")
    desk.run_trials("echo")
    laptop = copy_of(desk, tmp_path / "laptop")
    monkeypatch.setattr(functions, "_versions", lambda _: {})
    assert laptop.sql(SCORES).rows() == [("echo", 1)]
    with laptop.open() as run:
        assert run.pending() == ["echo"]
    assert laptop.sql(SCORES).rows() == []


def test_a_readers_own_image_hides_no_score(folder, tmp_path, monkeypatch):
    folder.configure(sandbox={"kind": "auto"})
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    monkeypatch.setattr(endpoint, "_image_ids", lambda names, _: [(name, "the worker's") for name in names])
    folder.run_trials("ask")
    laptop = copy_of(folder, tmp_path / "laptop")
    monkeypatch.setattr(endpoint, "_image_ids", lambda names, _: [(name, "another") for name in names])
    assert laptop.sql(SCORES).rows() == [("ask", 1)]
    assert folder.sql(SCORES) == []

    # The first machine pulls what a run with a newer image has stored.
    monkeypatch.setattr(endpoint, "_image_ids", lambda names, _: [(name, "a third") for name in names])
    laptop.evaluate("ask")
    shutil.copytree(laptop.layout.store, folder.root / "store", dirs_exist_ok=True, ignore=REBUILT)
    monkeypatch.setattr(endpoint, "_image_ids", lambda names, _: [(name, "another") for name in names])
    assert folder.sql(SCORES) == [("ask", 1)]


def test_a_proposer_goes_on_with_its_drafts_and_notes(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PROPOSER_KEY", KEY)
    folder.run_trials("ask")
    source = harness('def solve(self, query):\n    return {"label": self.model("Ticket: " + query)}')
    written = Turn(*proposal("framed", source, "ask"), create("notes.md", "A frame helps."))
    server = MessagesServer([written, Turn(fault="stalled"), Turn(text("Done."))])

    async def killed_while_waiting(run):
        work = asyncio.create_task(iteration.propose(run.evaluator, findings, 1, 1))
        while len(server.requests) < 2:
            await asyncio.sleep(0.01)
        worker = copy_of(folder, tmp_path / "worker")
        work.cancel()
        await asyncio.wait([work])
        return worker

    with server.in_thread():
        folder.configure(proposer={"kind": "claude", "base_url": server.url, "api_key_env": "PROPOSER_KEY"})
        with folder.open() as run:
            findings = run.analyze()
            worker = run.loop.wait(killed_while_waiting(run))
        assert worker.search(1).spent_usd > 0
    assert len(server.requests) == 3
    assert worker.sql("select source from versions where candidate = 'framed'").item() == source
    assert (worker.root / "view/notes.md").read_text() == "A frame helps."


def test_a_run_that_goes_on_elsewhere_keeps_its_budget(folder, tmp_path):
    folder.configure(model={"price": {"input": 30, "output": 150}})
    with folder.open(run_id="night") as run:
        paid = run.score("ask.py")["spent_usd"]
    worker = copy_of(folder, tmp_path / "worker")
    worker.layout.ledger.unlink()
    for run_id, spent_usd in ("night", paid), ("next night", 0):
        with worker.open(run_id=run_id) as run:
            assert run.budget.spent_usd == pytest.approx(spent_usd)
    assert paid > 0
