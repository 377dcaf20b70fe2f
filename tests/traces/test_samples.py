"""Imported traces in a workspace: stored once, made into samples, and kept from the proposer if sealed."""

import json
from pathlib import Path

import pytest
import tomli_w
from click.testing import CliRunner

from meta_harness import Workspace
from meta_harness.cli import cli
from meta_harness.core.config import CONFIG_NAME
from meta_harness.core.media import reference
from meta_harness.inputs.traces.read import TraceReader
from meta_harness.proposer.folder import ProposerFolder
from meta_harness.proposer.folder.imported import SealedSamples
from meta_harness.records import Sample
from meta_harness.traces.imports import import_traces
from meta_harness.traces.samples import write_samples
from tests.support.workspaces import rows, write_rows

FIXTURES = Path(__file__).parent / "fixtures"


def run(*arguments):
    done = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    return " ".join(done.output.split())


def chats(path, *lines):
    with path.open("w") as file:
        for asked, answer, fields in lines:
            turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": turns, **fields}), file=file)
    return path


def shown(workspace):
    with workspace.open(labels=True) as search:
        ProposerFolder(search.results)
    return "".join(path.read_text() for path in workspace.root.glob("view/imported/*"))


def test_a_trace_is_stored_once_and_later_files_complete_it(folder, tmp_path):
    def load(*paths, **options):
        reader = TraceReader([FIXTURES / path for path in paths], **options)
        counts = import_traces(Workspace(folder.root), reader)
        return counts.added, counts.corrected, counts.known, counts.without_trace

    (half := tmp_path / "half").write_text((FIXTURES / "otel-messages.jsonl").read_text().splitlines()[0])
    assert load(half, "inspect.eval", outcome="failed")[0] == 4
    assert load("otel-messages-console.txt", "inspect.json") == (2, 1, 3, 0)
    assert load(half, "otel-messages.jsonl") == (0, 0, 3, 0)
    assert load("langfuse/scores.json") == (0, 0, 0, 2)
    assert load("langfuse/observations.json") == (3, 0, 0, 0)
    assert load("langfuse/scores.json", score="correct") == (0, 2, 0, 0)
    assert load("langfuse") == (0, 0, 3, 0)
    query = "select format, outcome, prediction, count(*) from imports join imported_steps using (import_id)"
    assert folder.sql(f"{query} where input like 'Where%' group by all order by 1") == [
        ("inspect", "passed", "shipped", 4),
        ("langfuse", "passed", "shipped", 4),
        ("otel", "failed", "shipped", 4),
    ]


@pytest.mark.parametrize(
    ("trust", "labels"),
    [(None, ["t", "", "", ""]), ("passed", ["t", "2", "", ""]), ("all", ["t", "2", "3", ""])],
)
def test_an_answer_is_a_label_only_when_trusted(tmp_path, trust, labels):
    lines = [("a", "1", {}), ("A", "0", {"target": "t"}), ("b", "2", {"score": 1}), ("c", "3", {})]
    lines += [("d", "4", {"score": 0}), ("e", "5", {"split": "test"}), ([{"type": "image"}], "6", {})]
    lines += [("f password=made-up-1", "6", {"target": target}) for target in "xy"]
    write_samples(TraceReader([chats(tmp_path / "in", *lines)]), out := tmp_path / "out.jsonl", trust)
    *found, disputed = map(json.loads, out.read_text().splitlines())
    assert [row["label"] for row in found] == labels
    assert (disputed["input"], disputed["label"]) == ("f password=[redacted]", "")


def test_init_reads_the_samples_and_their_sealed_traces_stay_hidden(folder, tmp_path):
    lines = [
        (f"token=made-up-{n:04} {text}", "?", {"target": y}) for n, (text, y) in enumerate(rows("a", 40))
    ]
    logs, out = chats(tmp_path / "in", *lines), tmp_path / "out.jsonl"
    assert "Wrote 40" in run("-C", tmp_path / "nowhere", "import", logs, "--samples", out)
    assert "Input: 'input'. Label: 'label'." in run("init", tmp_path / "new", "--data", out)
    sealed = Workspace(tmp_path / "new").sql("select input, target from samples where split = 'test'").rows()
    write_rows(folder.root / "test.csv", sealed)
    run("-C", folder.root, "import", logs)
    files = shown(Workspace(folder.root))
    assert sealed and [text for text, _ in sealed if text in files] == [] and "ticket" in files


def test_a_column_of_a_sealed_row_counts_wherever_a_prompt_puts_it():
    held = [("test", "subject: A broken kettle lid\nshop: The High Street branch"), ("test", "hi")]
    held += [
        ("test", '{"ask": ["Where is my teapot"]}'),
        ("search", "subject: Hm\nshop: The High Street branch"),
    ]
    sealed = SealedSamples(Sample("s", "main", split, text, "", ()) for split, text in held)
    seen = [("", "<a>A broken kettle lid</a>"), ("", "Q where is my teapot?"), ("Hi", "Route 'Hi' now")]
    found = [
        ({"task": None, "split": None, "input": asked}, [{"source": "user", "message": text}])
        for asked, text in (*seen, ("", "At the High Street branch"))
    ]
    assert sealed.touched(found) == [True, True, True, False]
    pictured = [({"task": None, "split": None}, [{"source": "user", "message": "Read this\n[image_url]"}])]
    scans = SealedSamples([Sample("s", "main", "test", reference("0" * 64 + ".png"), "", ())])
    assert scans.touched(pictured) + sealed.touched(pictured) == [True, False]


def test_the_example(tmp_path, model):
    run("init", root := tmp_path / "shop", "--example", "traces")
    task = (root / CONFIG_NAME).read_text().partition("[model]")[0]
    served = {"provider": "openai", "name": "scripted", "base_url": model.url}
    (root / CONFIG_NAME).write_text(task + tomli_w.dumps({"model": served, "sandbox": {"kind": "local"}}))
    said = run("-C", root, "import", root / "chats.jsonl", "--add-samples")
    for words in "Imported 13", "Added 6", "No label is known for 6", "1 quoting a sealed sample":
        assert words in said
    workspace = Workspace(root)
    files = shown(workspace)
    assert "pay my invoice" in files and "billed again" not in files
    assert workspace.sql("select count(*), count_if(split = 'test') from samples").rows() == [(30, 9)]
    assert workspace.sql("imported_failures").height == 2
    assert workspace.evaluate("zero_shot").n >= 9
    again = run("-C", root, "import", root / "chats.jsonl", "--add-samples")
    assert "13 already there" in again and "Added 0" in again
