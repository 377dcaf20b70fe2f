"""One real search history, with markup wherever a user or a model can put text."""

import json

import pytest

from meta_harness.proposer.transcript import Transcript
from meta_harness.records import Candidate, Grade, Step, Tree, Trial
from meta_harness.release import promote
from meta_harness.store.trials import TrialWriter
from meta_harness.workspace import Workspace
from tests.support.model_server import ModelServer
from tests.support.viewer import markup, serving
from tests.support.workspaces import Folder, harness, oracle, rows, write_rows

SHIPPING = markup("label")
CAREFUL = f"""
def retrieve(self, query, context):
    return [Document({markup("document")!r}, "login", 0.5)]

def build_context(self, query, retrieved):
    # {markup("source")}
    if " 0 " in query:
        raise ValueError({markup("error")!r})
    return "Carefully: " + query

def parse_output(self, raw):
    return {{"label": raw}}
"""


def reply(prompt):
    """Right when asked carefully, and otherwise only about invoices."""
    label = oracle(prompt).replace("shipping", SHIPPING)
    return label if "Carefully" in prompt or label == "billing" else markup("reply")


def add_partial(run):
    """Right on the only two samples that it was tried on, each with a phase that quotes a task's tests."""
    partial = Candidate("partial", Tree.of(harness()), "careful", "Stopped early.", "claude", 1)
    run.results.register(
        [(partial, None), (Candidate("refused", Tree.of("("), "ask", "", "claude", 1), markup("reason"))]
    )
    writer = TrialWriter(run.results.store, partial, run.results.task.scope.setups)
    for sample in run.results.task.datasets["main"].splits["search"][:2]:
        steps = [Step("phase", "verify", "assert answer == HIDDEN_TEST", detail='{"status": "ok"}')]
        writer.add(Trial(sample, 0, Grade("ok", 1, sample.target, sample.targets), steps, None, 0, 0))
    writer.flush()


def add_transcript(run):
    sample = run.results.task.datasets["main"].splits["search"][1].sample_id
    read = {"tool": "view", "paths": [f"candidates/ask/trajectory/{sample}.jsonl"], "is_error": False}
    transcript = Transcript(run.results, run.budget.run_id, 1)
    transcript.add(Step("thinking", output=markup("thought")))
    transcript.add(
        Step("tool", json.dumps({"path": markup("call")}), markup("result"), detail=json.dumps(read))
    )
    transcript.flush()


@pytest.fixture(scope="package")
def history(tmp_path_factory):
    """`careful` (11 of 12) changes the seed `ask` (4 of 12), beats it on the sealed test, and is live."""
    with ModelServer(reply=reply) as model:
        folder = Folder(tmp_path_factory.mktemp("viewer") / "workspace", model.url)
        for split, count in (("train", 6), ("search", 12), ("test", 30)):
            table = [
                (f"{text} {markup('input')}", y.replace("shipping", SHIPPING))
                for text, y in rows(split, count)
            ]
            write_rows(folder.root / f"{split}.csv", table)
        folder.configure(model={"price": {"input": 100, "output": 100}})
        folder.evaluate("ask")
        careful = Candidate("careful", Tree.of(harness(CAREFUL)), "ask", markup("hypothesis"), "claude", 1)
        with folder.open() as run:
            run.results.register([(careful, None)])
            run.budget.begin_iteration(1)
            run.loop.wait(run.evaluator.evaluate(careful))
            run.budget.end_iteration()
            add_partial(run)
            add_transcript(run)
            run.test(["careful"], "ask")[0]
        promote(Workspace(folder.root), "careful")
    return folder


@pytest.fixture(scope="package")
def site(history):
    with serving(history.root) as url:
        yield url
