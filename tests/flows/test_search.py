"""Whole searches, on the shared Prefect server."""

import json
import os
import signal
import subprocess

import pytest

from meta_harness.errors import MetaHarnessError
from meta_harness.flows.search import search
from tests.support.messages_server import KEY, MessagesServer, Turn, call, proposal, text
from tests.support.model_server import HANG
from tests.support.prefect import eventually
from tests.support.workspaces import harness, oracle

FRAMED = harness('def solve(self, query):\n    return {"label": self.model("Ticket: " + query)}')


@pytest.fixture
def needs_a_frame(model):
    model.reply = lambda prompt: oracle(prompt) if "Ticket:" in prompt else "billing"


def test_rules_improve_on_the_seed_and_every_run_has_a_readable_name(folder, model, prefect_env, prefect_api):
    model.reply = lambda prompt: "billing"
    done = folder.cli("search", "--iterations", 1, env=prefect_env)
    scores = dict(folder.sql("select candidate, score from leaderboard"))
    assert max(scores.values()) > scores["ask"]
    for expected in "best", "This run spent", f"-C {folder.root} search --more 3":
        assert expected in done.stdout
    [run] = prefect_api.flow_runs(folder.root)
    assert (run["name"], run["state_type"]) == ("search workspace", "COMPLETED")
    assert set(prefect_api.artifacts(run)) == {
        f"workspace-{key}" for key in ("progress", "report", "analysis", "iteration-1")
    }
    assert run["tags"][0].startswith("» new leader: ") and "is the new leader" in run["state"]["message"]
    expected = ["evaluate ask", "analyze for iteration 1", "propose iteration 1"]
    expected += [
        f"evaluate {name}" for (name,) in folder.sql("select candidate from candidates where iteration = 1")
    ]
    eventually(lambda: sorted(task["name"] for task in prefect_api.task_runs(run)) == sorted(expected))


def test_a_command_proposes_and_a_finished_search_is_not_repeated(
    folder, model, needs_a_frame, prefect_api, in_process
):
    script = 'mkdir proposals/framed; cd proposals/framed; echo "$0" > harness.py; echo "$1" > proposal.json'
    described = json.dumps({"parent": "ask", "hypothesis": "A frame helps."})
    folder.configure(proposer={"kind": "command", "command": ["sh", "-c", script, FRAMED, described]})
    assert "show framed" in folder.invoke("search", "--iterations", 1).stdout
    assert folder.sql("select score, parent from leaderboard where candidate = 'framed'") == [(1, "ask")]
    calls = len(model.requests)
    assert search(folder.root, iterations=1)[0]["candidate"] == "framed"
    message = prefect_api.flow_runs(folder.root)[-1]["state"]["message"]
    assert "--more" in message and "No new leader: framed still leads" in message
    assert (len(model.requests), len(folder.sql("from iterations"))) == (calls, 1)


def test_claude_proposes_in_the_docker_sandbox(folder, needs_a_frame, docker_image, in_process):
    study = Turn(call("sql", query="FROM failure_groups"), call("bash", command="cat summary.md"))
    server = MessagesServer([study, Turn(*proposal("framed", FRAMED, "ask")), Turn(text("Done."))])
    with server.in_thread():
        folder.configure(
            sandbox={"kind": "docker", "image": docker_image},
            proposer={"kind": "claude", "base_url": server.url, "api_key_env": "PROPOSER_KEY"},
        )
        done = folder.invoke("search", "--iterations", 1, env={"PROPOSER_KEY": KEY})
    assert not server.rejections
    assert "wrong_label" in json.dumps(server.requests[1]["messages"][-1])
    assert "docker" in done.stderr.lower()
    assert "spent $0.00 " not in done.stdout
    assert folder.sql("select score, origin from leaderboard where candidate = 'framed'") == [(1, "claude")]


def test_a_failed_search_is_a_failed_flow_run(folder, in_process, prefect_api):
    folder.configure(proposer={"kind": "command", "command": ["sh", "-c", "echo no luck >&2; exit 3"]})
    with pytest.raises(MetaHarnessError, match="The proposer failed in 3 of 3 iterations"):
        search(folder.root, iterations=9)
    [run] = prefect_api.flow_runs(folder.root)
    assert (run["state_type"], run["state_name"]) == ("FAILED", "Failed")
    assert "no luck" in run["state"]["message"] and "Stage: iteration 3 of 9." in run["state"]["message"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_signal_says_how_to_resume_and_keeps_what_was_paid_for(
    folder, model, prefect_env, prefect_api, number
):
    folder.configure(model={"concurrency": 1})
    model.script.extend([None] * 5 + [HANG])
    with subprocess.Popen(
        folder.command("search", "--more", 2), env=os.environ | prefect_env, stderr=subprocess.PIPE, text=True
    ) as process:
        eventually(lambda: not model.script or process.poll() is not None)
        process.send_signal(number)
        _, *lines = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert len(lines) == 1, lines
    assert "Interrupted" in lines[0]
    assert lines[0].endswith(f"-C {folder.root} search --iterations 2")
    assert [run["state_type"] for run in prefect_api.flow_runs(folder.root)] == ["CANCELLED"]
    assert folder.evaluate("ask")["score"] == 1
    assert sum("ticket" in prompt for prompt in model.prompts) == 12
