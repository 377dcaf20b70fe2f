"""A score belongs to the source, data, model and settings that made it."""

import copy
import shutil
import subprocess
import sys

import duckdb
import pytest

from meta_harness.errors import InputError
from meta_harness.workspace import Workspace
from tests.support.custom import Desk
from tests.support.proposals import store_history
from tests.support.workspaces import ASK, Folder, harness, rows, write_rows

SCORES = "select candidate, score from leaderboard"
WRONG = "def solve(self, query):\n    return {'label': 'unknown'}"
SETTINGS = [
    {"model": {"name": "another"}},
    {"model": {"provider": "local"}},
    {"model": {"settings": {"temperature": 0.5}}},
    {"model": {"max_tokens": 5}},
    {"model": {"price": {"input": 1, "output": 1}}},
    {"task": {"description": "Route it."}},
    {"task": {"learning": "online"}},
    {"task": {"labels": ["refund"]}},
    {"sandbox": {"timeout_s": 7}},
    {"sandbox": {"image": "another"}},
]


def plain_client(folder):
    with duckdb.connect(folder.root / "catalog.duckdb", read_only=True) as connection:
        return connection.execute(SCORES).fetchall()


def assert_scores(folder, expected):
    assert folder.sql(SCORES) == expected
    assert plain_client(folder) == expected


def test_a_changed_setting_hides_the_score_and_changing_back_restores_it(folder, model):
    folder.run_trials("ask")
    original = folder.settings
    for change in SETTINGS:
        folder.settings = copy.deepcopy(original)
        folder.configure(**change)
        assert folder.sql(SCORES) == plain_client(folder) == [], change
    folder.settings = original
    folder.configure(model={"concurrency": 2}, budget={"usd": 3})
    assert_scores(folder, [("ask", 1)])
    assert len(model.requests) == 12
    assert not list(folder.root.glob("catalog-*"))


@pytest.mark.parametrize("split", ["train", "search"])
def test_changed_data_hides_the_score_and_changing_back_restores_it(folder, split):
    folder.run_trials("ask")
    path = folder.root / f"{split}.csv"
    original = path.read_bytes()
    path.write_bytes(original.replace(b"ticket 1 ", b"ticket X "))
    assert_scores(folder, [])
    path.write_bytes(original)
    assert_scores(folder, [("ask", 1)])


def test_after_a_change_only_baselines_leaders_and_the_unjudged_are_scored_again(folder):
    with folder.open() as run:
        store_history(run, "mine", lambda n: False, origin="user")
        for right in (1, 2, 3, 7, 9, 8):
            kept = store_history(run, f"p{right}", lambda n, right=right: n < right)
            if right == 2:
                run.results.store.append(
                    "releases", [{"serial": 1, "candidate": "p2", "version": kept.version}]
                )
        dropped = store_history(run, "dropped", limit=2)
        row = {
            "candidate": "dropped",
            "version": dropped.version,
            "scope": run.results.task.scope.id,
            "reason": "it trailed",
        }
        run.results.store.append("eliminations", [row])
        store_history(run, "unjudged", limit=2)
        assert run.pending() == ["ask", "unjudged"]
        assert len(run.results.analysis.named("rescored")) == 5
    due = ["ask", "p2", "p9", "p8", "p7", "mine", "unjudged"]
    write_rows(folder.root / "search.csv", rows("search", 13))
    with folder.open() as run:
        assert run.pending() == due
    # A second change, before anything was scored under the first.
    write_rows(folder.root / "train.csv", rows("train", 7))
    with folder.open() as run:
        assert run.pending() == due
        run.evaluate("ask")
        store_history(run, "p9", lambda n: False)
    with folder.open() as run:
        assert run.pending() == ["p2", "p8", "p7", "mine", "unjudged"]
        for name in run.pending():
            store_history(run, name)
        run.plan(0).finish()
        records = run.results.analysis.rows("from standings")
        assert run.pending() == [] and len(run.results.analysis.rows("from standings")) == len(records)
        left = [row for row in run.results.analysis.named("overview") if row["status"] == "pending"]
    assert [row["candidate"] for row in left] == ["p1", "p3", "dropped"]
    assert all(row["score"] is None and f"`eval {row['candidate']}`" in row["reason"] for row in left)
    shown = folder.invoke("status").stdout
    assert "p1, p3, dropped" in shown and "`eval NAME`" in shown and "`search` evaluates" not in shown
    assert folder.json("eval", "p1")["status"] == "evaluated"


def test_a_link_that_points_to_other_data_hides_the_score(folder):
    link = folder.root / "search.csv"
    link.rename(folder.root / "old.csv")
    link.symlink_to("old.csv")
    folder.run_trials("ask")
    write_rows(folder.root / "new.csv", rows("new", 3))
    link.unlink()
    link.symlink_to("new.csv")
    assert_scores(folder, [])


@pytest.mark.parametrize("name", ["ask", "mine", "../outside"])
def test_an_edited_file_loses_its_score_at_the_next_command(folder, model, name):
    stem = name.removeprefix("../")
    folder.write(name, ASK)
    folder.evaluate(name) if name == stem else folder.invoke("eval", f"{name}.py")
    folder.write(name, WRONG)
    assert_scores(folder, [])
    assert folder.sql("select status, source from candidates") == [("pending", harness(WRONG))]
    folder.write(name, ASK)
    assert_scores(folder, [(stem, 1)])
    (folder.root / f"{name}.py").unlink()
    assert_scores(folder, [(stem, 1)])
    assert len(model.requests) == 12


def test_the_commands_show_no_stale_score(folder):
    folder.run_trials("mine", ASK)
    folder.write("mine", WRONG)
    assert [row["score"] for row in folder.json("status")["candidates"]] == [None]
    folder.write("mine", ASK)
    assert folder.json("sql", SCORES) == [{"candidate": "mine", "score": 1}]
    folder.write("mine", WRONG)
    assert folder.json("eval", "mine")["score"] == 0


def test_a_crash_while_the_catalog_changes_leaves_no_stale_copy(folder, monkeypatch):
    folder.run_trials("ask")
    folder.configure(model={"name": "another"})
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("meta_harness.evaluation.project.write_text", lambda *_: sys.exit())
        folder.sql(SCORES)
    folder.configure(model={"name": "scripted"})
    assert_scores(folder, [("ask", 1)])


def test_a_copied_or_moved_workspace_stands_alone(folder, model, tmp_path):
    folder.run_trials("ask")
    original, folder.root = folder.root, shutil.copytree(folder.root, tmp_path / "copy")
    folder.run_trials("wrong", WRONG)
    assert_scores(folder, [("ask", 1), ("wrong", 0)])
    assert Workspace(original).sql(SCORES).rows() == [("ask", 1)]
    shutil.rmtree(original)
    folder.root = folder.root.rename(tmp_path / "moved")
    folder.write("wrong", ASK)
    assert_scores(folder, [("ask", 1)])
    assert folder.evaluate("wrong")["score"] == 1
    assert len(model.requests) == 12


@pytest.mark.parametrize("name", ['it\'s "a" [b] {c,d} *? %20 #é日本', "split=test; $HOME:x\nend"])
def test_odd_characters_in_the_path(tmp_path, model, name):
    folder = Folder(tmp_path / name, model.url)
    folder.run_trials("ask")
    assert_scores(folder, [("ask", 1)])


@pytest.mark.parametrize("name", ["back\\slash", "latin\udce9"])
def test_a_path_that_duckdb_cannot_read_is_refused(tmp_path, model, name):
    with pytest.raises(InputError, match="Move the workspace"):
        Folder(tmp_path / name, model.url).sql(SCORES)


def test_a_client_holding_the_catalog_blocks_nothing_and_keeps_its_work(folder):
    folder.sql(SCORES)
    script = "import duckdb; c = duckdb.connect('catalog.duckdb'); c.sql('create table mine as select 7')"
    script += "; print(flush=True); input(); print(c.sql('select score from leaderboard').fetchall())"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd=folder.root, **pipes) as client:
        client.stdout.readline()
        assert folder.evaluate("ask")["score"] == 1
        assert folder.sql(SCORES) == [("ask", 1)]
        folder.configure(model={"name": "another"})
        assert_scores(folder, [])
        assert client.communicate("\n")[0] == "[(1.0,)]\n"
    [kept] = folder.root.glob("catalog-*.duckdb")
    with duckdb.connect(kept) as connection:
        assert connection.execute("from mine").fetchall() == [(7,)]


def test_a_copys_catalog_is_refused_beside_the_originals(folder, tmp_path):
    folder.run_trials("ask")
    moved = shutil.copytree(folder.root, tmp_path / "copy")
    with duckdb.connect() as connection:
        for name, root in (("original", folder.root), ("moved", moved)):
            connection.execute(f"attach '{root}/catalog.duckdb' as {name} (read_only)")
        with pytest.raises(duckdb.Error, match="moved or copied"):
            connection.execute("use moved; from leaderboard").fetchall()


def test_a_misspelt_constraint_is_refused_also_once_trials_exist(folder, tmp_path, model):
    code = "def score(case, output):\n    return {'score': 1, 'metrics': {'polite': 0}}"
    desk = Desk(tmp_path / "desk", model.url, [{"q": "a"}], code, scorer="own.py:score")
    for each, seed, wrong, right in ((folder, "ask", "calsl", "calls"), (desk, "echo", "polit", "polite")):
        each.evaluate(seed)
        each.configure(objective={"constraints": [{"metric": wrong, "min": 2}]})
        with pytest.raises(InputError, match=f"`{wrong}`. Try {right}"):
            each.sql(SCORES)
        with pytest.raises(InputError, match=wrong):
            each.evaluate(seed)
        each.configure(objective={"constraints": [{"metric": right, "min": 2}]})
        assert each.sql("select feasible from leaderboard") == [(False,)]
