"""The lines of `trajectory/`, from steps that come in any order."""

import json

import duckdb
import pyarrow as pa

from meta_harness.proposer.folder.trajectories import Trajectory, TrajectoryWriter
from meta_harness.records import Sample
from meta_harness.store.schema import SCHEMAS


def test_a_sample_has_its_steps_in_order_wherever_they_are_stored(tmp_path):
    def step(sample_id, repeat, number, kind, **rest):
        place = {"candidate": "c", "dataset": "main", "sample_id": sample_id, "repeat": repeat}
        place["trial_id"] = hash((sample_id, repeat, rest.get("candidate")))
        return place | {"step": number, "kind": kind} | rest

    chat = '[{"role":"user"}]'
    steps = [
        step("a", 1, 0, "retrieve", output='[\n{"id": null}]'),
        step("a", 0, 1, "model", input=chat[:-1] + ",{}]", detail='{"stop": null, "n": 1}'),
        step("a", 0, 0, "state", candidate="d"),
        step("learn", 0, 0, "parse_output", output="no JSON", detail="null"),
        step("learn", 0, 1, "parse_output", input='"é"\n\0', output="[NaN]", detail="{"),
        step("a", 0, 0, "model", input=chat, input_tokens=3, output_tokens=0),
    ]
    schema = SCHEMAS["steps"].append(pa.field("thinking", pa.string()))
    trials = [
        step(name, repeat, 0, None, status="ok", score=1.0, is_graded=name != "learn")
        for name, repeat in (("a", 0), ("a", 1), ("b", 0), ("learn", 0))
    ]
    endings = pa.Table.from_pylist(trials, SCHEMAS["trials"].append(pa.field("is_graded", pa.bool_())))
    samples = {name: Sample(name, "main", "search", f"input {name}", "", ()) for name in "ab"}
    writer = TrajectoryWriter(duckdb.connect(), {"c": Trajectory(tmp_path, None)}, endings, samples)
    writer.add(pa.Table.from_pylist(steps, schema))
    writer.finish(schema)

    found = {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in tmp_path.iterdir()}
    assert all(line.pop("sample_id") == name for name, lines in found.items() for line in lines)
    ending = {"status": "ok", "score": 1.0}
    assert found == {
        "a": [
            {
                "step": 0,
                "kind": "model",
                "trial": ending | {"input": "input a"},
                "input": chat,
                "input_tokens": 3,
            },
            {"step": 1, "kind": "model", "input": "[…,{}]", "detail": {"n": 1}},
            {
                "step": 0,
                "kind": "retrieve",
                "repeat": 1,
                "trial": ending | {"input": "input a"},
                "output": [{"id": None}],
            },
        ],
        "b": [{"step": 0, "kind": "result", "trial": ending | {"input": "input b"}}],
        "learn": [
            {"step": 0, "kind": "parse_output", "output": "no JSON"},
            {"step": 1, "kind": "parse_output", "input": '"é"\n\0', "output": "[NaN]", "detail": "{"},
        ],
    }
