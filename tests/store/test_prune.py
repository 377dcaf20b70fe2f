"""`prune` frees what it says, and nothing that a result, a release or a likely evaluation needs."""

import json
import os
import random
import sqlite3
import time
from contextlib import closing

import pytest

from meta_harness.pruning import prune
from meta_harness.pruning.machine import environments
from meta_harness.pruning.plan import size_of
from meta_harness.runtime.cache import cached_folder, environments_folder
from meta_harness.store.compaction import compact_tables
from meta_harness.store.history import read_branches
from meta_harness.store.layout import BusyError
from meta_harness.store.ledger import Charge, Ledger, User
from meta_harness.store.reply_uses import UnneededReplies
from meta_harness.workspace import Workspace
from tests.support.releases import command
from tests.support.stored import Stored
from tests.support.workspaces import contents, rows, write_rows

# Its prompts change with the train rows, and it calls the model to learn.
TAUGHT = """
def learn(self, example):
    super().learn(example)
    if len(self.examples) == 1:
        self.model(f"learning {WORD}")

def solve(self, query):
    return {"label": self.model(f"{WORD} {len(self.examples)} {query}")}
"""
UNCHANGED = ("candidates", "scores", "spend", "verdicts", "releases", "stored_trials", "steps", "flips")
DAY_US = 86400 * 10**6


def snapshot(folder):
    with Workspace(folder.root).analysis() as analysis:
        return [sorted(map(repr, analysis.rows(f"from {view}"))) for view in UNCHANGED]


def test_it_frees_what_it_says_and_nobody_pays_again(folder, model, monkeypatch):
    monkeypatch.setattr("meta_harness.pruning.history.FEWEST_PACKED", 1)
    monkeypatch.setattr("meta_harness.workspace.LOCK_WAIT_S", 0)
    workspace = Workspace(folder.root)

    def night(train, word):
        write_rows(folder.root / "train.csv", rows("train", train))
        folder.write("ask", TAUGHT, f"WORD = {word!r}")
        workspace.evaluate("ask")

    night(6, "released")
    workspace.promote("ask")
    night(7, "undone")
    workspace.promote("ask", force=True)
    workspace.rollback()
    night(8, "present")
    with folder.open() as run:
        run.analyze()
        compact_tables(run.results.store.generations)
        with pytest.raises(BusyError):
            workspace.prune()
    before, files, size = snapshot(folder), contents(folder.root), size_of([folder.root / "store" / "tables"])
    kinds = json.loads(command(folder, "prune", "--dry-run", "--json"))["kinds"]
    assert {each["kind"] for each in kinds} == {"catalogs", "old tables", "loose git objects"}
    planned = workspace.prune(dry_run=True, keep_days=0)
    assert contents(folder.root) == files
    with monkeypatch.context() as later:
        later.setattr("meta_harness.pruning._DAY_S", 0)
        by_default = prune(workspace, dry_run=True, scheduled=True)
    assert {"traces", "cached replies", "rolled-back releases"}.isdisjoint(k.kind for k in by_default.kinds)
    commits = read_branches(workspace.layout.history, live=False)
    assert workspace.prune(keep_days=0) == planned
    freed = {kind.kind: kind for kind in planned.kinds}
    counts = {"traces": 13, "cached replies": 13, "rolled-back releases": 3, "proposer's copies": 1}
    assert {kind: freed[kind].count for kind in counts} == counts
    shrunk = size - size_of([folder.root / "store" / "tables"])
    # The record of which files were replaced has grown by a line or two.
    assert shrunk == pytest.approx(freed["traces"].bytes + freed["old tables"].bytes, abs=200)
    assert snapshot(folder) == before
    assert read_branches(workspace.layout.history, live=False) == commits
    assert "nothing to free" in command(folder, "prune", "--keep-days", 0)

    paid = len(model.requests)
    folder.write("ask", TAUGHT + "# A comment.", "WORD = 'present'")
    workspace.evaluate("ask")
    night(6, "released")
    with folder.open() as run:
        assert any((run.analyze().path / "candidates" / "ask" / "trajectory").iterdir())
    assert len(model.requests) == paid


@pytest.mark.parametrize("seed", range(3))
def test_no_history_loses_a_trace_that_is_read(tmp_path, seed):
    chance, stored, at = random.Random(seed), Stored(tmp_path, search=["a"]), 0
    history, versions, parents = [], {}, set()
    for setup in ("first", "second", "third", "setup"):
        for _ in range(5):
            name, parent = chance.choice("pqrs"), chance.choice([None, *versions])
            parent = None if parent == name else parent
            parents.add((parent, versions.get(parent)))
            versions[name], at = chance.choice("123"), at + DAY_US
            stored.add(name, version=versions[name], parent=parent, created_at=at)
            stored.answer(name, ["a"], setup=setup, started_at=at)
            history.append((name, versions[name], setup))
    released = chance.choice(history)

    def expired(day):
        terms = {"since": day * 86400, "releases": [" ".join(released[1:])], "pending": []}
        found = stored.named("prune_evaluations", "candidate version setup is_expired", **terms)
        return {row[:3] for row in found if row[3]}

    read = {each for each in history if each[2] == "setup" and each[:2] in {*versions.items(), *parents}}
    assert expired(99) == {each for each in set(history) - read if each[1:] != released[1:]}
    # The second setup took over on day 6.
    assert expired(1) == set()
    assert {each for each in expired(99) if each[2] == "first"} <= expired(6) <= expired(99)


@pytest.mark.parametrize("seed", range(3))
def test_a_reply_goes_only_if_it_was_bought_here_and_nobody_needs_it(tmp_path, seed):
    chance, path = random.Random(seed), tmp_path / "calls.sqlite"
    keys = [chance.randbytes(32) for _ in range(200)]
    charge, users = Charge(0, "run", 0, "model", None, None, "m", 0, 0, 0), {key: set() for key in keys}
    with Ledger(path) as ledger:
        for key in keys[:20]:
            ledger.record(charge, (key, {"text": "from before"}))
        for key in chance.choices(keys, k=500):
            users[key].add(name := chance.choice("abcd"))
            if ledger.lookup(key, User(name)) is None:
                ledger.record(charge, (key, {"text": "x" * 5000}))
    for needed in ({"a", "b"}, {"a"}, set()):
        size = path.stat().st_size
        unneeded = UnneededReplies(
            path, time.time() + 1, lambda user, needed=needed: user.candidate in needed
        )
        unneeded.remove()
        with closing(sqlite3.connect(path)) as cache:
            left = {key for (key,) in cache.execute("SELECT key FROM replies")}
        assert left == {*keys[:20], *(key for key in keys if users[key] & needed)}
        assert path.stat().st_size <= size - unneeded.bytes < size


def test_an_environment_stays_while_it_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    held = cached_folder("held", lambda folder: (folder / "file").write_text("abc"))
    for name in ("idle", "recent"):
        (environments_folder() / name).mkdir()
        (environments_folder() / name / "file").write_text("abcde")
    for folder in (held, held.with_name("idle")):
        os.utime(folder, (0, 0))
    removal = environments(time.time() - 60)
    removal.apply()
    assert (removal.freed.count, removal.freed.bytes) == (1, 5)
    assert {path.name for path in held.parent.glob("*/")} == {"held", "recent"}
