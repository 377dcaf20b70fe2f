"""Workspaces that earlier releases stored open whole. Never make the archives again with later code.

Both are a `Folder` with a scripted model after `eval`, `search`, `test` and promoting `ask`, then `framed`.
`format-1.tar.xz` is by 0.1.0, and its `views.json` holds the rows that 0.1.0 gave for each view.
`searched-0.2.0.tar.xz` is by 0.2.0 (commit 9720039), and has that release's `leaderboard.json`.
"""

import asyncio
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from meta_harness import release
from meta_harness.models import client
from meta_harness.release_check import check_release
from meta_harness.workspace import Workspace
from tests.support.releases import command, served
from tests.support.workspaces import Folder, compact, run_read_only

# Their rows do not depend on which trials are current.
RECORDS = ("versions", "charges", "spend", "iterations", "looks", "releases", "samples", "standings")


@pytest.fixture(autouse=True)
def no_call_is_paid_for(model, monkeypatch):
    """The address in the archives' settings is part of each cache key, so it is replaced only for sending."""

    def moved(config, *rest):
        return open_provider(config.model_copy(update={"base_url": model.url}), *rest)

    open_provider = client._open_provider
    monkeypatch.setattr(client, "_open_provider", moved)
    yield
    assert model.requests == []


def unpack(name, root):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(root)
    folder = Folder.__new__(Folder)
    folder.root = root
    return folder


@pytest.fixture
def searched(tmp_path):
    return unpack("searched-0.2.0", tmp_path / "searched")


def comparable(rows, columns):
    """In any order, and without the last digits, which the order of a sum decides."""
    parsed = (json.loads(row, parse_float=lambda number: round(float(number), 9)) for row in rows)
    return sorted(json.dumps([row[column] for column in columns]) for row in parsed)


def assert_rows(folder, view, then, without=()):
    now = [row for (row,) in folder.sql(f'select to_json(t)::text from "{view}" t')]
    columns = [column for column in then[0] if column not in without]
    assert comparable(now, columns) == comparable(map(json.dumps, then), columns), view


def score_again(folder):
    with folder.open() as run:
        for name in run.pending():
            run.evaluate(name)


@pytest.mark.parametrize("compacted", [False, True])
def test_every_record_is_kept_and_the_scores_return_with_no_call(tmp_path, compacted):
    folder = unpack("format-1", tmp_path)
    then = json.loads((tmp_path / "views.json").read_text())
    if compacted:
        with folder.open() as run:
            result = compact(run)
        assert result.files_after < result.files_before
    for view in RECORDS:
        assert_rows(folder, view, then[view])
    for view in ("stored_trials", "verdicts"):
        assert_rows(folder, view, then[view], without=["is_current"])
    assert folder.sql("from trials") == []
    score_again(folder)
    for view in ("leaderboard", "flips", "effects"):
        assert_rows(folder, view, then[view], without=["feasible"])
    assert folder.sql("select candidate from leaderboard where not feasible") == [("broken",)]
    assert release.rollback(Workspace(tmp_path)).candidate == "ask"


def test_status_says_why_there_is_no_score_until_a_search_has_run(searched):
    assert searched.sql("select count(*) > 0, bool_or(is_current) from stored_trials") == [(True, False)]
    assert "search --iterations 0" in " ".join(command(searched, "status").split())
    score_again(searched)
    assert_rows(searched, "leaderboard", json.loads((searched.root / "leaderboard.json").read_text()))
    assert "earlier version" not in command(searched, "status")


def test_the_release_serves_and_rolls_back_and_the_same_test_costs_no_look(searched):
    async def predict():
        async with served(searched) as client:
            return await client.until(200, "search ticket 1 about my password")

    assert asyncio.run(predict())["label"] == "login"
    assert release.rollback(Workspace(searched.root)).candidate == "ask"
    score_again(searched)
    assert "live already" in command(searched, "promote", "ask")
    with searched.open() as run:
        again = run.test(["framed"])[0]
        assert (again.number, again.repeated) == (1, True)
        assert run.test(["ask_skip_when_sure_2"])[0].number == 2
    judged = "select split, verdict, alpha from verdicts where is_current and candidate = 'framed'"
    assert searched.sql(judged) == [("test", "better", pytest.approx(0.04))]
    assert release.promote(Workspace(searched.root), "framed").candidate == "framed"


@pytest.mark.parametrize("dropped", [False, True])
def test_the_check_compares_with_the_cached_replies(searched, model, dropped):
    if dropped:
        model.reply = lambda _: "unknown"
    check = check_release(Workspace(searched.root))
    assert (check.released_score, check.dropped, len(model.requests)) == (1, dropped, 12)
    model.requests.clear()


def test_its_candidates_are_rebuilt_from_its_history(searched):
    query = "select * exclude (created_at, serial) from versions order by candidate"
    before = searched.sql(query)
    for path in searched.root.glob("store/tables/*/candidates/*.parquet"):
        path.write_bytes(b"")
    assert searched.sql(query) == before


def stored_files(root):
    paths = (path for path in root.glob("store/**/*") if path.is_file())
    return {path: path.read_bytes() for path in paths if path.suffix not in (".lock", ".pid")}


def test_the_upgrade_changes_only_the_marker(searched):
    before, marker = stored_files(searched.root), searched.root / "store/format.json"
    assert json.loads(before.pop(marker)) == {"version": 1}
    assert searched.sql("select distinct path from files") == [("harness.py",)]
    assert json.loads(marker.read_text()) == {"version": 2}
    assert before.items() <= stored_files(searched.root).items()


KILLED_AT_EACH_RENAME = """
import itertools, os, shutil, signal, sys
from meta_harness.workspace import Workspace

def kill_at(left):
    def hook(event, arguments):
        nonlocal left
        if event == "os.rename" and "/killed-" in str(arguments[1]) and (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for step in itertools.count():
    copy = shutil.copytree("searched", f"killed-{step}")
    if not (pid := os.fork()):
        kill_at(step)
        Workspace(copy).analysis().close()
        os._exit(0)
    if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) != -signal.SIGKILL:
        sys.exit(code)
"""


def test_an_upgrade_that_is_killed_at_any_step_loses_nothing(searched, tmp_path):
    """Each file appears by a rename, so these are all the states that a kill can leave."""
    subprocess.run([sys.executable, "-c", KILLED_AT_EACH_RENAME], cwd=tmp_path, check=True, timeout=300)
    queries = [f"select count(*) from {view}" for view in (*RECORDS, "stored_trials", "files")]
    query = f"select {', '.join(f'({each})' for each in queries)}"
    expected, copies = searched.sql(query), sorted(tmp_path.glob("killed-*"))
    assert {json.loads((copy / "store/format.json").read_text())["version"] for copy in copies} == {1, 2}
    for searched.root in copies:
        assert searched.sql(query) == expected
        assert release.live(Workspace(searched.root)).candidate == "framed"


def test_a_read_only_workspace_of_format_1_is_read_and_exported(searched, tmp_path):
    script = '"$@" sql "from files"; "$@" diff framed; "$@" export harness framed exported'
    assert "framed" in run_read_only(searched, script, tmp_path)
    assert (tmp_path / "exported/harness.py").exists()
    assert json.loads((searched.root / "store/format.json").read_text()) == {"version": 1}
