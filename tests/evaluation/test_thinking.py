"""What thinking and unfinished replies do to scores, traces and estimates."""

import json
import re
import subprocess
import sys

import pytest

from meta_harness.core.config import load_config
from meta_harness.estimate import estimate
from meta_harness.harness.math_solver import MathSolver
from meta_harness.harness.model import Model
from meta_harness.proposer.folder import ProposerFolder
from meta_harness.release.export import export_harness
from meta_harness.scaffold.settings import CLAUDE_MODEL
from meta_harness.workspace import Workspace
from tests.support.custom import Desk
from tests.support.model_dialects import Thinking
from tests.support.model_server import Fault
from tests.support.viewer import get, serving
from tests.support.workspaces import oracle

OWN_TURN = """
def solve(self, query):
    asked, tools = {"role": "user", "content": "Look it up."}, [{"name": "look"}]
    calls = self.model.chat([asked], tools=tools).tool_calls
    found = {"role": "tool", "tool_call_id": calls[0]["id"], "content": query}
    said = {"role": "assistant", "tool_calls": calls}
    return {"label": self.model.chat([asked, said, found], tools=tools).text}
"""


LOOP = """
def solve(self, query):
    messages = [{"role": "user", "content": query}]
    for _ in range(6):
        reply = self.model.chat(messages, tools=[{"name": "look"}], max_tokens=20)
        messages += [reply.message, *map(self.tools.answer, reply.tool_calls)]
        if not reply.tool_calls:
            break
    return {"label": reply.text}
"""


def test_thinking_is_traced_and_shown_to_the_proposer(folder, model):
    model.thinking = Thinking("<think>{}</think>\n\n", "refund? login?")
    assert folder.evaluate("ask")["score"] == 1
    assert folder.sql("select distinct thinking from steps where kind = 'model'") == [("refund? login?",)]
    assert "thinking: refund? login?" in folder.invoke("trace", "ask").stdout
    with serving(folder.root) as site:
        assert "refund? login?" in get(f"{site}/trace?candidate=ask")[1]
    with folder.open() as run:
        trace = next(
            (ProposerFolder(run.results).path / "candidates/ask/trajectory").glob("[!l]*")
        ).read_text()
    assert trace.count("refund? login?") == 1
    assert "refund? login?" in [json.loads(line).get("thinking") for line in trace.splitlines()]


def test_a_judges_thinking_is_no_verdict_and_is_kept_from_the_proposer(tmp_path, model):
    model.reply = lambda p: "<think>Be warm?\n{0}: 0\n</think>\n{0}: 4".format(
        re.search(r"GRADE-\w{12}", p)[0]
    )
    desk = Desk(tmp_path / "desk", model.url, [{"q": "Say hello"}], scorer="judge", rubric="Be warm.")
    assert desk.evaluate("echo")["score"] == 1
    assert desk.sql("select count(*) from steps where thinking like 'Be warm?%'") == [(1,)]
    with desk.open() as run:
        assert "Be warm?" not in str(ProposerFolder(run.results).tables.rows("from steps"))


def test_a_turn_that_the_harness_wrote_gets_its_thinking_back(folder, model):
    model.thinking = Thinking("signature")
    model.reply = lambda prompt: oracle(prompt) if "ticket" in prompt else [{"name": "look", "arguments": {}}]
    assert folder.evaluate("own", OWN_TURN)["score"] == 1


@pytest.mark.parametrize("form", ["reasoning_content", "{}</think>\n\n"])
def test_an_export_gives_thinking_room_and_leaves_it_out(folder, model, tmp_path, form):
    model.thinking = Thinking(form)
    body = "def solve(self, query):\n    return {'label': self.model(query, max_tokens=9, stop='\\n')}"
    assert folder.evaluate("short", body)["score"] == 1
    export_harness(Workspace(folder.root), "short", tmp_path / "out")
    printed = subprocess.check_output([sys.executable, "-I", tmp_path / "out/predict.py", "my invoice"])
    assert json.loads(printed) == {"label": "billing"}


def test_each_ending_has_its_cause(folder, model):
    def ending(message, finish):
        return Fault(200, body={"choices": [{"message": message, "finish_reason": finish}]})

    endings = {
        "0": ending({"content": None, "refusal": "I can't."}, "stop"),
        "1": ending({"content": None}, "content_filter"),
        "2": Fault(400, "The prompt triggered a content policy.", "content_filter"),
        "3": "The label of this is " * 999,
        "4": "other",
    }
    model.reply = lambda prompt: endings.get(prompt.split()[2]) or oracle(prompt)
    folder.run_trials("ask")
    causes = ["refused", "filtered", "filtered", "cut_off", "label_outside_set"]
    assert folder.sql("select cause from failures order by input") == [(cause,) for cause in causes]


@pytest.mark.parametrize("settings", [{}, {"thinking": {"type": "adaptive"}}])
def test_the_dry_run_holds_the_default_models_bill(folder, model, settings):
    model.thinking = Thinking(text="hm " * 900, optional=True)
    folder.settings["search"] = {"seeds": ["zero_shot", "few_shot"]}
    hosted = {"provider": "anthropic", "name": CLAUDE_MODEL, "price": {"input": 1, "output": 5}}
    folder.configure(model=hosted | {"settings": settings})
    with folder.open() as run:
        items = estimate(run, run.plan(more=0))
    with folder.open() as run:
        for seed in run.results.register_seeds():
            run.loop.wait(run.evaluator.evaluate(seed))
    assert folder.sql("select avg(score), count(*) from trials") == [(1, len(model.usages))]
    billed = sum(usage["input_tokens"] + 5 * usage["output_tokens"] for usage in model.usages) / 1e6
    assert sum(item.low_usd for item in items) <= billed <= sum(item.high_usd for item in items)


def test_the_dry_run_counts_every_turn_of_a_tool_loop(folder, model):
    model.reply = lambda _: [{"name": "look", "arguments": {}}]
    folder.write("ask", LOOP)
    folder.configure(model={"price": {"input": 0, "output": 5}})
    with folder.open() as run:
        [item] = estimate(run, run.plan(more=0))
    folder.run_trials("ask")
    assert (
        item.low_usd <= 5 * sum(usage["completion_tokens"] for usage in model.usages) / 1e6 <= item.high_usd
    )


@pytest.mark.parametrize(
    ("domain", "settings", "tokens"),
    [
        ("math", {}, 8192),
        ("terminal", {}, 8192),
        ("classification", {}, 1024),
        ("math", {"max_tokens": 9}, 9),
    ],
)
def test_long_work_has_room_by_default(folder, domain, settings, tokens):
    folder.configure(task={"domain": domain}, model=settings)
    assert load_config(folder.root).model.max_tokens == tokens


def test_a_math_reply_may_restate_its_problem_but_not_answer_another():
    whole = "Restated.\nProblem: 40 + 1\nSo \\boxed{41}.\nProblem: 1 + 1\nSo \\boxed{2}."
    solver = MathSolver()
    solver.model = Model(
        lambda _, stop, **__: {"text": whole.split(stop[0])[0] if stop else whole, "stop_reason": "end"}
    )
    assert solver.draw("40 + 1", "Problem: 40 + 1") == "41"
