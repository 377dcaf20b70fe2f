"""A damaged file is set aside and rebuilt, and a read-only workspace is read."""

import os
import shutil

import pytest

from meta_harness import release
from meta_harness.diagnosis import diagnose
from meta_harness.errors import MetaHarnessError
from meta_harness.evaluation.sealed import _log_look
from meta_harness.records import Candidate, Tree
from meta_harness.serving.labels import Label, add_labels
from meta_harness.workspace import Workspace
from tests.support.contests import contestant, propose
from tests.support.model_server import ModelServer
from tests.support.releases import command
from tests.support.workspaces import ASK, Folder, compact, oracle, run_read_only

STATE = (
    # A trial that is done again is timed again.
    "select * replace (latency_p50_s > 0 as latency_p50_s, latency_p95_s > 0 as latency_p95_s)"
    " from leaderboard",
    "select * exclude (created_at) from versions order by serial",
    'select * exclude ("at") from releases',
    "from charges order by all",
    "select look_id, look, candidates from looks",
    "select candidate, verdict, alpha from verdicts",
    "select candidate, split, count(*) from steps group by all order by all",
    "from samples order by all",
)


def catch_up(folder):
    with folder.open() as run:
        for name in run.pending():
            run.evaluate(name)
        run.test(["good"], against="ask")[0]
        run.analyze()


def state(folder):
    with Workspace(folder.root).analysis() as analysis:
        return [analysis.rows(query) for query in STATE]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with ModelServer(reply=oracle) as model:
        folder = Folder(tmp_path_factory.mktemp("damage") / "workspace", model.url, search=6, test=24)
        folder.write("ask", contestant("n % 2"))
        folder.run_trials("ask")
        add_labels(Workspace(folder.root), [Label("login", "sent ticket 1 about my password", split="train")])
        with folder.open(labels=True) as run:
            propose(run, "good", padding=1)
            odd = Candidate("odd", Tree.of("pass"), "ask", "Two\n\nparts: yes", "hand", 1, "'a' in text\n")
            run.results.register([(odd, "It is no harness.")])
        catch_up(folder)
        for name in ("ask", "good"):
            release.promote(Workspace(folder.root), name)
    # With the model gone, whatever is done again must come from the cache.
    return folder, state(folder)


@pytest.fixture
def copied(original, tmp_path):
    folder = Folder.__new__(Folder)
    folder.root = shutil.copytree(original[0].root, tmp_path / "copy")
    return folder


def cut(folder, pattern):
    paths = list(folder.root.glob(f"store/{pattern}"))
    assert paths
    for path in paths:
        os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    "tables", ["trials candidates looks", "steps charges releases verdicts", "samples standings eliminations"]
)
def test_cut_tables_are_rebuilt_with_no_call(original, copied, tables):
    for table in tables.split():
        cut(copied, f"tables/*/{table}/*.parquet")
    assert "Live: good" in command(copied, "status")
    catch_up(copied)
    assert state(copied) == original[1]
    assert list(copied.root.glob("store/damaged/*.parquet"))


@pytest.mark.parametrize("old_generation", [True, False])
def test_cut_merged_files(original, copied, old_generation):
    with copied.open() as run:
        compact(run)
    if not old_generation:
        shutil.rmtree(copied.root / "store/tables/0")
    cut(copied, "tables/*/*/+merged*")
    catch_up(copied)
    assert state(copied) == original[1]


def test_doctor_finds_damage_inside_a_file(original, copied):
    path = max(copied.root.glob("store/tables/*/trials/good-*"))
    with path.open("r+b") as file:
        file.seek(4)
        file.write(b"\xff" * 600)
    with pytest.raises(MetaHarnessError, match="doctor"), copied.open() as run:
        run.results.analysis.connection.execute("from trials").fetchall()
    assert [path.name in found.text for found in diagnose(copied.root) if not found.ok] == [True]
    catch_up(copied)
    assert state(copied) == original[1]


@pytest.mark.parametrize("loss", ["cut", "deleted", "cut before its verdicts"])
def test_a_lost_look_still_counts(copied, loss):
    def look(name):
        with copied.open() as run:
            return _log_look(
                run.results, Candidate("ask", Tree.of("")), [Candidate(name, Tree.of(""))], None
            ).number

    interrupted = loss == "cut before its verdicts"
    if interrupted:
        assert look("second") == 2
    if loss == "deleted":
        next(copied.root.glob("store/tables/*/looks/??*.parquet")).unlink()
    else:
        cut(copied, "tables/*/looks/*.parquet")
    assert look("next") == 2 + interrupted


@pytest.mark.parametrize("content", ["", "[1]"])
def test_damaged_indexes_block_nothing(original, copied, content):
    (copied.root / "store/iteration.json").touch()
    state(copied)
    for pattern in ("*.json", "scopes/*", "shown/cache.json"):
        for path in copied.root.glob(f"store/{pattern}"):
            path.write_text(content)
    assert "Live: good" in command(copied, "status")
    assert state(copied) == original[1]
    catch_up(copied)
    assert "ask is live again" in command(copied, "rollback")
    (copied.root / "store/live.json").unlink()
    assert "`rollback` goes back to ask" in command(copied, "promote", "good")
    assert copied.sql("select serial from releases") == [(1,), (2,), (3,), (4,)]
    copied.write("ask", ASK)
    assert copied.sql("select candidate from leaderboard") == [("good",)]


def test_a_read_only_workspace_is_read(copied, tmp_path):
    copied.write("ask", ASK)
    cut(copied, "tables/*/releases/000001.parquet")
    script = '"$@" status --json; "$@" diff good; "$@" report; "$@" export harness good exported'
    printed = run_read_only(copied, script, tmp_path)
    assert '"candidate": "ask", "status": "pending"' in printed
    assert "fixed: 3" in printed
    assert "good" in (tmp_path / "report.html").read_text()
