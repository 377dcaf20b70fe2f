"""Flows called from Python."""

import json
import os
import subprocess
import sys

from tests.support.prefect import eventually

ALONE = """
import json, sys
from pathlib import Path
from meta_harness.errors import InputError
from meta_harness.flows import reporting
from meta_harness.flows.search import search
from meta_harness.flows.stages import analyze, evaluate, propose
from meta_harness.workspace import Workspace

def statuses():
    with Workspace(root).analysis() as analysis:
        return dict(analysis.connection.execute("select candidate, status from candidates").fetchall())

root, seen = sys.argv[1], {"refused": []}
for arguments in [], ["."]:
    try:
        search(*arguments)
    except InputError as error:
        seen["refused"].append(str(error))
evaluate(Path(root))
seen |= {"seeds": statuses(), "summary": analyze(root), "proposed": propose(root), "before": statuses()}
reporting.report_page = lambda *_: 1 / 0
evaluate(root, seen["proposed"][0])
print(json.dumps(seen | {"after": statuses()}))
"""


def python(*arguments, cwd, env):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_proposing_first_scores_the_seeds(folder, model, prefect_env):
    model.reply = lambda prompt: "billing"
    code = "import sys; from meta_harness.flows.stages import propose; propose(sys.argv[1])"
    python("-c", code, folder.root, cwd=folder.root, env=prefect_env)
    assert folder.sql("select candidate from leaderboard") == [("ask",)]
    assert folder.sql("select distinct parent from candidates where status = 'pending'") == [("ask",)]


def test_each_stage_runs_alone_and_a_broken_report_is_only_a_warning(folder, model, prefect_env, prefect_api):
    model.reply = lambda prompt: "billing"
    seen = json.loads(python("-c", ALONE, folder.root, cwd=folder.root, env=prefect_env))
    assert ["absolute path" in message for message in seen["refused"]] == [True, True]
    assert seen["seeds"] == {"ask": "evaluated"}
    assert "wrong_label" in seen["summary"]
    assert {seen["before"][name] for name in seen["proposed"]} == {"pending"}
    assert seen["after"] == seen["before"] | {seen["proposed"][0]: "evaluated"}
    runs = prefect_api.flow_runs(folder.root)
    assert "wrong\\_label" in prefect_api.artifacts(runs[0])["workspace-report"]["data"]
    assert runs[-1]["state_name"] == "Completed"
    eventually(lambda: "An artifact could not be made" in prefect_api.logs(runs[-1]))
    names = [run["name"] for run in runs]
    assert names == [f"{stage} workspace" for stage in ("evaluate", "analyze", "propose", "evaluate")]
