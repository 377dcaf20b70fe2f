"""The files that other tools wrote (see make_fixtures.py), their other spellings, and bad ones."""

import gzip
import json
import re
import sys
import zipfile
from pathlib import Path

import pytest

from meta_harness.inputs.traces import inspect_ai, read
from meta_harness.inputs.traces.read import TraceReader

FIXTURES = Path(__file__).parent / "fixtures"
ASKED = {"role": "user", "content": "Hello"}
CHAT = json.dumps({"messages": [ASKED]})


def traces(*paths, **options):
    reader = TraceReader(paths, **options)
    found = list(reader)
    assert reader.refused == []
    return found


def saved(tmp_path, *records):
    (path := tmp_path / "file").write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize("path", sorted(FIXTURES.iterdir()), ids=lambda path: path.name)
def test_each_tool_tells_the_same_run(path):
    format = re.match("[a-z]+", path.name)[0]
    good, bad, *broken = traces(path, score="correct" if format == "langfuse" else None)
    assert [(step["source"], step["message"]) for step in good.steps] == [
        ("system", "You answer for a shop."),
        ("user", "Where is order 17?"),
        ("agent", ""),
        ("agent", "shipped"),
    ]
    call = {"tool_call_id": "c1", "function_name": "order_status", "arguments": {"order": 17}}
    assert json.loads(good.steps[2]["tool_calls"]) == [call]
    result = {"source_call_id": "c1", "content": "left on Monday"}
    assert json.loads(good.steps[2]["observation"]) == {"results": [result]}
    assert [bad.row[name] for name in ("format", "input", "prediction")] == [
        format,
        "Is the café open?",
        "no",
    ]
    if format != "chat":
        assert (good.row["input_tokens"], good.row["output_tokens"], good.row["agent"]) == (40, 6, "shop")
        assert "out of order" in broken[0].row["error"] and broken[0].row["outcome"] == "unknown"
    outcomes = ["passed", "failed"] if format in ("langfuse", "inspect") else ["unknown"] * 2
    assert [good.row["outcome"], bad.row["outcome"]] == outcomes
    assert bad.row.get("target") == ("yes" if format == "inspect" or path.is_dir() else None)


def test_langfuse_rows_of_blob_storage_and_of_the_ui(tmp_path):
    rows = json.loads((FIXTURES / "langfuse/observations.json").read_text())["data"]
    snake = [{re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in row.items()} for row in rows]
    for row in snake:
        row |= {
            "start_time": row["start_time"].replace("T", " ")[:-1],
            "provided_model_name": row.pop("model"),
        }
    (blob := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, snake)).encode()))
    assert [each.steps for each in traces(blob.parent)] == [
        each.steps for each in traces(FIXTURES / "langfuse")
    ]
    table = {
        "id": "t",
        "timestamp": "",
        "tags": [],
        "input": {"a": 1},
        "output": "b",
        "stars": [2, 4],
        "x": None,
    }
    reader = TraceReader([path := saved(tmp_path, [table])], score="stars")
    assert not list(reader) and "--pass-at" in reader.refused[0]
    assert traces(path)[0].row["outcome"] == "unknown"
    [row] = (each.row for each in traces(path, score="stars", pass_at=4))
    assert (row["input"], row["prediction"], row["score"], row["outcome"]) == ('{"a": 1}', "b", 3, "failed")


def span(number, parent, operation, **said):
    attributes = {f"gen_ai.{key.replace('__', '.')}": value for key, value in said.items()}
    return {
        "context": {"trace_id": "0x1", "span_id": f"0x{number}"},
        "parent_id": parent and f"0x{parent}",
        "start_time": f"2027-01-01T00:00:0{number}Z",
        "attributes": attributes | {"gen_ai.operation.name": operation},
    }


def test_an_agents_spans_count_tokens_once_and_keep_its_tools(tmp_path):
    call = {"input__messages": [ASKED], "usage__input_tokens": 5}
    verdict = {"gen_ai.evaluation.name": "good", "gen_ai.evaluation.score.value": 0}
    spans = [
        span(1, None, "invoke_agent", agent__name="bot", **call),
        span(
            2, 1, "execute_tool", tool__name="find", tool__call__arguments='{"q": 1}', tool__call__result="x"
        ),
        span(3, 1, "chat", **call),
        span(4, 3, "chat", **call)
        | {"events": [{"name": "gen_ai.evaluation.result", "attributes": verdict}]},
    ]
    [found] = traces(saved(tmp_path, *spans, *spans), score="good")
    assert [found.row[name] for name in ("input_tokens", "agent", "outcome")] == [5, "bot", "failed"]
    assert '"q":1' in found.steps[0]["tool_calls"] and '"x"' in found.steps[0]["observation"]


def test_chats_as_anthropic_and_sharegpt_spell_them(tmp_path):
    use = [{"type": "thinking", "thinking": "hm"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "7"}]}
    shown = [{"type": "text", "text": "Cut \ud83d"}, {"type": "image", "source": {"data": "AAAA"}}]
    turns = [("user", shown), ("assistant", use), ("user", [result]), ("assistant", '{"type": "text"}')]
    line = {"system": "Be brief", "messages": [{"role": role, "content": said} for role, said in turns]}
    line["usage"] = {"input_tokens": 1, "cache_read_input_tokens": 2}
    shared = {
        "conversations": [{"from": who, "value": "a"} for who in ("human", "gpt", "human")],
        "reward": 0,
    }
    first, second = traces(saved(tmp_path, line, shared))
    assert [step["message"] for step in first.steps] == ["Be brief", "Cut ?\n[image]", "", '{"type": "text"}']
    assert first.steps[2]["reasoning"] == "hm" and '"7"' in first.steps[2]["observation"]
    assert first.has_one_input and first.row["input_tokens"] == 3
    assert not second.has_one_input and second.row["outcome"] == "failed"


@pytest.mark.parametrize(
    ("content", "kept", "words"),
    [
        (f'{CHAT}\n{{"messages": [\n{CHAT}\n', 2, "line 2 is not JSON"),
        (f"{CHAT}\n\n3", 1, "line 3 is not a JSON object"),
        ('{"messages": [{"role": "pirate"}]}', 0, "message 1 has no role"),
        ('{"messages": "hi"}', 0, "messages: Input should be a valid list"),
        ('{"resourceSpans": [{"scopeSpans": [{"spans": [{}]}]}]}', 0, "spans.0.traceId: Field required"),
        (json.dumps(span(1, None, "chat")), 0, "CAPTURE_MESSAGE_CONTENT"),
        ('{"resourceSpans": []}', 0, "holds no trajectory"),
        ('{"version": 2, "eval": {"task": "t", "run_id": "r", "model": "m"}}', 0, "without its samples"),
        ("{}\n" * 100, 0, "the rest were not read"),
        ("id,input\n1,a", 0, "line 1 is not JSON"),
        (b"\xe9\xe9\xe9", 0, "not Unicode"),
        (gzip.compress(CHAT.encode())[:-9], 0, "damaged archive"),
        (gzip.compress(b" " * 20_000), 0, "unpacks to more than"),
        (b"PK\3\4 and no more", 0, "damaged archive"),
    ],
    ids=range(14),
)
def test_a_fault_is_named_and_costs_only_its_own_record(tmp_path, monkeypatch, content, kept, words):
    monkeypatch.setattr(read, "MAX_FILE_BYTES", 10_000)
    (path := tmp_path / "bad").write_bytes(content.encode() if isinstance(content, str) else content)
    reader = TraceReader([path])
    assert len(list(reader)) == kept
    assert str(path) in reader.refused[-1] and words in reader.refused[-1]


def test_an_archive_needs_the_extra_a_header_and_a_modest_size(tmp_path, monkeypatch):
    def refusal(path):
        reader = TraceReader([path])
        assert not list(reader)
        return reader.refused[0]

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.json", CHAT)
    assert "no log of Inspect" in refusal(tmp_path / "a.zip")
    monkeypatch.setattr(inspect_ai, "MAX_FILE_BYTES", 1000)
    assert "unpacks to more than" in refusal(FIXTURES / "inspect.eval")
    if sys.version_info < (3, 14):
        monkeypatch.setitem(sys.modules, "backports.zstd", None)
        assert "[inspect]" in refusal(FIXTURES / "inspect.eval")


def test_each_format_says_whose_a_trace_is(tmp_path):
    named = [{"user": "a"}, {"metadata": {"user_id": 7}}, {"user": {"no": "identifier"}}]
    chats = saved(tmp_path, *({"messages": [ASKED]} | each for each in named))
    assert [each.person for each in traces(chats)] == ["a", "7", None]
    rows = json.loads((FIXTURES / "langfuse/observations.json").read_text())["data"]
    assert {each.person for each in traces(saved(tmp_path, *(row | {"userId": "b"} for row in rows)))} == {
        "b"
    }
    attribute = '{"key": "enduser.id", "value": {"stringValue": "c"}}'
    spans = re.sub(
        r'"attributes": ?\[(?=\{)', rf"\g<0>{attribute},", (FIXTURES / "otel-messages.jsonl").read_text()
    )
    (tmp_path / "file").write_text(spans)
    assert {each.person for each in traces(tmp_path / "file")} == {"c"}
