import json

import pytest

from meta_harness.errors import InputError
from meta_harness.inputs.atif.write import to_atif
from meta_harness.records import Step
from meta_harness.traces.exports import export_traces
from meta_harness.workspace import Workspace
from tests.support.workspaces import ASK

VALIDATE = """
import json, pathlib, sys
from harbor.models.trajectories import Trajectory
texts = [pathlib.Path(path).read_text() for path in sys.argv[1:]]
print(json.dumps([len(Trajectory.model_validate_json(text).steps) for text in texts]))
"""
TRIAL = {"trial_id": "1", "candidate": "c", "version": "v", "input": "task"}
TRIAL |= {"input_tokens": 0, "output_tokens": 0, "cost_usd": 0.0}
BASH = {"name": "bash", "description": "", "parameters": {"type": "object"}}
CALL = {"id": "c1", "name": "bash", "arguments": {"command": "ls"}}
TASK = {"role": "user", "content": "task"}
ASKED = {"role": "assistant", "content": "Looking.", "tool_calls": [CALL]}


def call(messages, reply, **detail):
    prompt = messages[0]["content"] if len(messages) == 1 else json.dumps(messages)
    return Step("model", prompt, reply, input_tokens=3, output_tokens=2, detail=json.dumps(detail))


def answer(text):
    return {"role": "tool", "content": text, "tool_call_id": "c1"}


def convert(*steps):
    return to_atif(TRIAL, [{**step._asdict(), "step": n} for n, step in enumerate(steps)], "scripted")


def told(trajectory):
    return [(step["source"], step["message"]) for step in trajectory["steps"]]


TOOL_LOOP = (
    call([TASK], "Looking.", system="Be brief.", tools=[BASH], tool_calls=[CALL]),
    Step("shell", "ls", "a b c", detail='{"exit_code": 0}'),
    call([TASK, ASKED, answer("a ...")], "Done.", system="Be brief.", tools=[BASH]),
)
REWRITTEN = (*TOOL_LOOP, call([TASK, ASKED, answer("[cut]")], "Again.", system="Be brief."))
FAILING = (
    Step("shell", "pwd", "/app"),
    Step("stdout", output="noise", detail="not JSON"),
    call([{"role": "user", "content": "[1, 2]"}], None, error="too long", kind="context_overflow"),
    call([{"role": "user", "content": "q"}, ASKED, answer("a")], "b"),
)


def test_a_conversation_is_told_once_with_each_result_beside_its_call():
    trajectory = convert(*TOOL_LOOP)
    assert told(trajectory) == [
        ("system", "Be brief."),
        ("user", "task"),
        ("agent", "Looking."),
        ("agent", "Done."),
    ]
    [result] = trajectory["steps"][2]["observation"]["results"]
    assert (result["source_call_id"], result["content"]) == ("c1", "a ...")
    assert (result["extra"]["output"], result["extra"]["exit_code"]) == ("a b c", 0)
    assert trajectory["agent"]["tool_definitions"] == [{"type": "function", "function": BASH}]


def test_a_rewritten_history_is_marked_and_leaves_earlier_steps_alone():
    steps = convert(*REWRITTEN)["steps"]
    assert steps[:4] == convert(*TOOL_LOOP)["steps"]
    assert steps[4]["extra"] == {"kind": "new_context", "kept_messages": 3}
    assert steps[5]["observation"] == {"results": [{"content": "[cut]"}]}


def test_commands_refusals_examples_and_events_are_not_taken_for_replies():
    trajectory = convert(*FAILING)
    steps = trajectory["steps"]
    assert (steps[1]["llm_call_count"], steps[1]["tool_calls"][0]["arguments"]) == (0, {"command": "pwd"})
    assert (steps[2]["message"], steps[3]["extra"]["kind"]) == ("[1, 2]", "context_overflow")
    assert [step["message"] for step in steps if "metrics" in step] == ["b"]
    assert [step["message"] for step in steps if step.get("is_copied_context")] == ["Looking."]
    assert [(event["after_step_id"], event["output"]) for event in trajectory["extra"]["events"]] == [
        (2, "noise")
    ]


def test_harbor_validates_the_export(folder, harbor, tmp_path):
    folder.run_trials("ask")
    folder.run_trials("crash", "def solve(self, query): raise KeyError(query)")
    assert "24 trajectories" in folder.invoke("export", "traces", tmp_path / "out").stdout
    files = list((tmp_path / "out").glob("*/*.json"))
    totals = [json.loads(file.read_text())["final_metrics"]["total_prompt_tokens"] for file in files]
    assert [(sum(totals),)] == folder.sql("select sum(input_tokens) from trials")
    for number, steps in enumerate([(), TOOL_LOOP, REWRITTEN, FAILING]):
        files.append(tmp_path / f"{number}.json")
        files[-1].write_text(json.dumps(convert(*steps)))
    assert sorted(harbor(VALIDATE, *files)) == [1] * 13 + [2] * 12 + [4, 7, 8]


def test_a_sealed_split_is_exported_only_by_name(folder, tmp_path):
    folder.run_trials("ask")
    folder.run_trials("other", ASK + "# another\n")
    folder.invoke("test", "other", "--against", "ask")
    workspace = Workspace(folder.root)
    assert export_traces(workspace, tmp_path / "open", format="jsonl") == 24
    assert "test ticket" not in (tmp_path / "open").read_text()
    export_traces(workspace, tmp_path / "sealed", format="jsonl", splits=["test"], candidates=["ask"])
    lines = [json.loads(line) for line in (tmp_path / "sealed").read_text().splitlines()]
    assert [(line["candidate"], line["split"]) for line in lines] == [("ask", "test")] * 12
    assert all(line["steps"][0]["input"] == line["input"] for line in lines)


def test_a_wrong_request_writes_nothing(folder, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(InputError, match="no trials to export"):
        export_traces(Workspace(folder.root), out)
    folder.run_trials("ask")
    for options, message in ({"candidates": ["aks"]}, "among ask"), ({"splits": ["test"]}, "among search"):
        with pytest.raises(InputError, match=message):
            export_traces(Workspace(folder.root), out, **options)
    assert not out.exists()
    with pytest.raises(InputError, match="never overwritten"):
        export_traces(Workspace(folder.root), folder.root / "search.csv")
