"""How runs end, and what the record says of it."""

import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

from meta_harness.cli import cli
from meta_harness.errors import BudgetExhaustedError, IncompleteError, InputError
from meta_harness.store.runs import KILLED, settle_runs
from meta_harness.store.tables import Store, microseconds
from meta_harness.workspace import Workspace

RUN = """
import pathlib, sys
from meta_harness.store.layout import Layout
from meta_harness.store.ledger import Charge, Ledger
from meta_harness.store.runs import record_run

layout = Layout(pathlib.Path(sys.argv[1]))
with record_run(layout, "search", "doomed") as run, Ledger(layout.ledger) as ledger:
    ledger.hold(Charge(0, "doomed", 7, "model", "ask", "search", "scripted", 10, 5, 0.25))
    run.count(7, 2, 3)
    run.begin("ask", 5, 12)
    run.enter("evaluate", "ask")
    print(flush=True)
    sys.stdin.read()
"""


def status(folder):
    return CliRunner().invoke(cli, ["-C", str(folder.root), "status"], catch_exceptions=False).output


def test_a_run_is_running_until_it_is_killed(folder):
    layout = Workspace(folder.root).layout
    layout.ensure()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", RUN, folder.root], **pipes) as process:
        process.stdout.readline()
        assert settle_runs(layout) == {"doomed": {"title": "ask", "done": 5, "total": 12}}
        said = status(folder)
        assert "Running: `search`" in said and "evaluating ask in iteration 7 (2 of 3 in this run)" in said
        process.kill()
    ended = folder.sql("select state, stage, candidate, cause, ended_at > started_at, cost_usd from runs")
    assert ended == [("failed", "evaluate", "ask", KILLED, True, 0.25)]
    assert KILLED in status(folder) and not list(layout.running.iterdir())


def test_each_ending_has_its_state_stage_and_cause(folder):
    workspace = Workspace(folder.root)
    folder.configure(model={"price": {"input": 100, "output": 100}}, budget={"usd": 0.0001})
    with pytest.raises(BudgetExhaustedError):
        workspace.search(0)
    folder.configure(budget={"usd": 10})
    spent = workspace.evaluate("ask").spent_usd
    with workspace.open(quick=True):
        pass
    for stage, error in ("propose", KeyboardInterrupt()), ("test", IncompleteError("test ticket 3")):
        with pytest.raises(type(error)), workspace.open() as search:
            search.run.enter(stage)
            raise error
    kept = (folder.root / "test.csv").read_text()
    (folder.root / "test.csv").write_text("secret,columns\n1,2\n")
    with pytest.raises(InputError, match="secret"):
        workspace.test()
    (folder.root / "test.csv").write_text(kept)

    rows = folder.sql("select command, state, stage, cause, cost_usd from runs order by started_at")
    assert [row[:3] for row in rows] == [
        ("search", "stopped", "evaluate"),
        ("eval", "finished", "evaluate"),
        ("python", "stopped", "propose"),
        ("python", "failed", "test"),
        ("test", "failed", "load"),
    ]
    assert "budget is reached" in rows[0][3] and rows[1][3:] == (None, pytest.approx(spent))
    assert "test ticket" not in rows[3][3] and "secret" not in rows[4][3]
    # A search that did not finish is not hidden by the commands after it.
    assert [run["command"] for run in workspace.status()["runs"]] == ["test", "search"]


def test_a_run_on_another_machine_that_fell_silent_is_not_running(folder):
    assert folder.sql("from runs") == []
    beats = [("recent", 600), ("silent", 1000)]
    rows = [{"run_id": run, "state": "running", "at": microseconds(time.time() - ago)} for run, ago in beats]
    Store(folder.root / "store").append("run_events", rows)
    assert folder.sql("select run_id, state from runs") == [("recent", "running"), ("silent", "unknown")]
