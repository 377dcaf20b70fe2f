"""The lines of `trajectory/`, from steps that come in any order."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from meta_harness.proposer.folder.trajectories import RowFile, write_trajectories
from meta_harness.records import Sample
from meta_harness.store.schema import SCHEMAS


def test_a_sample_has_its_steps_in_order_wherever_they_are_stored(tmp_path):
    def step(sample_id, repeat, number, kind, **rest):
        place = {"candidate": "c", "dataset": "main", "sample_id": sample_id, "repeat": repeat}
        return place | {"step": number, "kind": kind} | rest

    chat = '[{"role":"user"}]'
    steps = [
        step("a", 1, 0, "retrieve", output='[\n{"id": null}]'),
        step("a", 0, 1, "model", input=chat[:-1] + ",{}]", detail='{"stop": null, "n": 1}'),
        step("a", 0, 0, "state", candidate="d"),
        step("learn", 0, 0, "parse_output", output="no JSON", detail="{"),
        step("a", 0, 0, "model", input=chat, input_tokens=3, output_tokens=0),
    ]
    trials = [step(name, 0, 0, None, status="ok", score=1.0) for name in "ab"]
    schemas = {
        "steps": SCHEMAS["steps"].append(pa.field("thinking", pa.string())),
        "trials": SCHEMAS["trials"],
    }
    for name, rows in (("steps", steps), ("trials", trials)):
        pq.write_table(pa.Table.from_pylist(rows, schemas[name]), tmp_path / name, row_group_size=2)
    samples = {name: Sample(name, "main", "search", f"input {name}", "", ()) for name in "ab"}
    write_trajectories(
        "c", RowFile(tmp_path / "steps"), RowFile(tmp_path / "trials"), samples, out := tmp_path / "out"
    )

    ending = {"status": "ok", "score": 1.0}
    assert {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in out.iterdir()} == {
        "a": [
            {
                "step": 0,
                "kind": "model",
                "trial": ending | {"input": "input a"},
                "input": chat,
                "input_tokens": 3,
            },
            {"step": 1, "kind": "model", "input": "[…,{}]", "detail": {"n": 1}},
            {"step": 0, "kind": "retrieve", "repeat": 1, "output": [{"id": None}]},
        ],
        "b": [{"step": 0, "kind": "result", "trial": ending | {"input": "input b"}}],
        "learn": [{"step": 0, "kind": "parse_output", "output": "no JSON"}],
    }
