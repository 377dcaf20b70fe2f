"""`Workspace`, as a script uses it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from meta_harness import Workspace
from meta_harness.domains.classification import Classification
from meta_harness.errors import InputError
from meta_harness.evaluation.project import Project
from meta_harness.release import NotBetterError
from meta_harness.store.layout import writer_lock
from tests.support.workspaces import harness

GUESS = "def solve(self, query):\n    return {'label': 'billing'}"


def test_evaluate_takes_a_file_or_a_name_and_repeats_no_call(folder, model, capsys):
    workspace = Workspace(folder.root)
    first = workspace.evaluate(folder.root / "ask.py")
    assert (first.candidate, first.score, first.n, first.faults) == ("ask", 1, 12, 0)
    assert 0.7 < first.low < first.high == 1 and first.tokens > 0
    calls = len(model.requests)
    assert workspace.evaluate("ask") == first and len(model.requests) == calls
    with pytest.raises(InputError, match="neither a file nor a candidate"):
        workspace.evaluate("absent.py")
    assert capsys.readouterr() == ("", "")


async def test_from_search_to_rollback_inside_a_running_loop(folder):
    folder.write("guess", GUESS)
    folder.configure(search={"seeds": ["guess.py"]})
    workspace = Workspace(folder.root)
    assert workspace.search(iterations=0).best == "guess"
    assert workspace.promote("guess").candidate == "guess"

    workspace.evaluate("ask.py")
    result = workspace.search(iterations=0)
    assert result.best == "ask" and result.frontier["candidate"].to_list() == ["ask", "guess"]
    with pytest.raises(NotBetterError, match="no current sealed verdict"):
        workspace.promote("ask")

    verdicts = workspace.test()
    assert dict(verdicts.select("candidate", "verdict").rows()) == {"guess": None, "ask": "better"}
    assert workspace.promote("ask").candidate == workspace.status()["live"] == "ask"
    assert workspace.rollback().candidate == workspace.status()["live"] == "guess"


def test_a_search_in_which_nothing_runs_has_no_best(folder):
    folder.write("ask", "def solve(self, query):\n    raise ValueError")
    result = Workspace(folder.root).search(iterations=0)
    assert result.best is None and result.frontier["candidate"].is_empty()
    assert "Best: none" in result._repr_html_()


def test_sql_takes_a_query_or_a_name(folder):
    workspace = Workspace(folder.root)
    assert workspace.sql("select candidate from leaderboard").shape == (0, 1)
    folder.write("guess", GUESS)
    workspace.evaluate("guess.py")
    assert workspace.sql("select rank from leaderboard where candidate = ?", ["guess"]).item() == 1
    assert workspace.sql("confused_labels", {"candidate": "guess"})["n"].to_list() == [4, 4]
    with pytest.raises(InputError, match="absent"):
        workspace.sql("from absent")


def test_duckdb_shows_no_progress_bar_in_an_interactive_session(folder):
    """DuckDB takes `python -c` for one."""
    query = "select current_setting('enable_progress_bar')"
    code = f"""import duckdb, meta_harness
print(duckdb.connect().sql("{query}").fetchall()[0][0], meta_harness.Workspace().sql("{query}").item())"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=folder.root, text=True) == "True False\n"


def test_an_unchanged_candidate_runs_nothing_and_any_change_runs_it_again(folder, monkeypatch):
    workspace = Workspace(folder.root)
    first = workspace.evaluate("ask.py")
    with writer_lock(workspace.layout), monkeypatch.context() as patch:
        patch.delattr(Project, "datasets")
        assert workspace.evaluate("ask.py") == workspace.evaluate("ask") == first

    away = (folder.root / "ask.py").rename(folder.root / "away")
    with pytest.raises(InputError, match="Cannot read the harness"):
        workspace.evaluate("ask")
    away.rename(folder.root / "ask.py")

    # The same text in another place is followed there from now on.
    (folder.root / "other").mkdir()
    moved = shutil.copy(folder.root / "ask.py", folder.root / "other")
    assert workspace.evaluate(moved) == first
    Path(moved).write_text(harness(GUESS))
    assert workspace.status()["candidates"][0]["status"] == "pending"
    assert workspace.evaluate(moved).score == pytest.approx(1 / 3)

    monkeypatch.setattr(Classification, "identity", lambda _: "another version of the scorer")
    workspace.evaluate(moved)
    assert workspace.sql("select distinct setup from stored_trials").height == 2


def test_a_harness_is_scored_without_the_libraries_of_other_work(folder):
    script = "import sys, meta_harness; meta_harness.Workspace().evaluate('ask.py'); print(*sys.modules)"
    first, again = (
        set(subprocess.check_output([sys.executable, "-c", script], cwd=folder.root, text=True).split())
        for _ in range(2)
    )
    assert not first & {"aiohttp.web", "pyarrow.compute", "prefect", "meta_harness.proposer"}
    assert not again & {"aiohttp", "pyarrow", "polars", "numpy", "asyncio"}
    script = "import sys; from meta_harness.cli import cli; cli(['status'], standalone_mode=False)"
    status = subprocess.check_output(
        [sys.executable, "-c", f"{script}; print(*sys.modules)"], cwd=folder.root
    )
    assert not set(status.decode().split()) & {"rich", "pyarrow", "polars", "asyncio"}
