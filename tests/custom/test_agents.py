"""Tools with state, conversations, and pass^k."""

import asyncio
import json
import subprocess
import sys

import psutil
import pytest

from meta_harness.errors import IncompleteError, InputError
from meta_harness.proposer.instructions import render
from meta_harness.release.export import export_harness
from meta_harness.scaffold.examples import create_example
from meta_harness.viewer.report import write_report
from meta_harness.workspace import Workspace
from tests.support.custom import Desk
from tests.support.model_server import ModelServer
from tests.support.releases import command, promote, served

ROWS = [{"q": f"row {n}", "label": "x", "start": n} for n in range(4)]
TILL = '''
import random
from meta_harness.domains.custom import ToolError

RUNG = []

def ring() -> int:
    RUNG.append(1)
    return len(RUNG)

class Till:
    shared = []

    def __init__(self, sample):
        self.start, self.luck = int(sample.columns.get("start", 0)), random.random()

    async def add(self, amount: int) -> list:
        """Puts money in."""
        if amount < 0:
            raise ToolError("not below zero")
        self.shared.append(amount)
        return [self.start + sum(self.shared), self.luck]

    @property
    def total(self):
        return sum(self.shared)

    def _empty(self):
        self.shared.clear()

def score(sample, output):
    total = sample.environment.total if sample.environment else 5
    said = "|".join(message["content"] for message in sample.transcript)
    return {"score": (total, len(RUNG)) == (5, 1), "feedback": said}
'''
SECRET = "You lost parcel seven and would accept a voucher if pressed."
TALK = [{"q": "Hello", "label": "x", "persona": SECRET}]


@pytest.fixture
def desk(tmp_path, model):
    def make(code=TILL, rows=ROWS, **custom):
        usual = {"scorer": "own.py:score", "environment": "own.py:Till", "tools": ["own.py:ring"]}
        custom = {key: value for key, value in (usual | custom).items() if value}
        return Desk(tmp_path / "desk", model.url, rows, code, **custom)

    yield make
    assert not [child for child in psutil.Process().children() if "custom.worker" in str(child.cmdline())]


@pytest.mark.parametrize("start", ["", "import threading\nthreading.Timer(60, print).start()"])
def test_no_state_reaches_another_trial_whether_or_not_the_tools_can_be_forked(desk, start):
    folder = desk(TILL + start, workers=4)
    folder.configure(search={"repeats": 2})
    body = "def solve(self, query):\n    return [self.tools.call('ring'), *self.tools.call('add', amount=5)]"
    assert folder.evaluate("first", body)["score"] == folder.evaluate("second", body + " # ")["score"] == 1
    found = folder.sql("select input, repeat, list(distinct prediction) from trials group by all")
    assert all(json.loads(one)[:2] == [1, int(text[-1]) + 5] for text, _, (one,) in found)
    assert len({json.loads(one)[2] for *_, (one,) in found}) == 8


def test_plain_tools_keep_state_for_one_trial_and_its_scorer(desk):
    body = "def __init__(self):\n    self.tools.call('ring')\n\n"
    body += "def solve(self, query):\n    return self.tools.call('ring')"
    assert desk(environment=None).evaluate("ringer", body)["score"] == 1


def test_a_turn_that_the_sandbox_runs_again_starts_from_the_state_before_it(desk):
    folder = desk(rows=[{"q": "2", "label": "x", "later": ["3"]}], user={"turns": "later"})
    body = """
    def __init__(self):
        open("notes", "w").close()

    def solve(self, query):
        from meta_harness.harness import messages_of
        *earlier, last = messages_of(query)
        total = self.tools.call("add", amount=int(last["content"]))[0]
        if earlier:
            self.tools.call("ring")
            open("notes", "a").close()  # Refused at first, so the turn runs again with the learner's files.
        return {"answer": f"{total} after {earlier and earlier[-1]['state']}", "state": "kept"}
    """
    folder.run_trials("adder", body)
    assert folder.sql("select score, feedback from trials") == [(1, "2|2 after []|3|5 after kept")]
    kinds = folder.sql("select list(kind order by step) from steps where split = 'search'")[0][0]
    assert kinds == ["user", "tool", "reply", "user", "tool", "tool", "reply", "score"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("class Till:\n    def add(self): ...", "takes one argument, the sample"),
        ("class Till:\n    def __init__(self, sample): ...", "no public method"),
        (TILL.replace("amount: int", "amount"), r"Till\.add.*type annotation"),
        (TILL.replace("async def add", "def ring"), "same name"),
        (TILL.replace('get("start", 0)', "pop('x')"), r"(?s)environment raised KeyError.*line 14.*row"),
        (
            TILL.replace(
                "random.random()", "__import__('sqlite3').connect('db').execute('create table t(a)')"
            ),
            "changes db, which all trials share",
        ),
    ],
    ids=range(6),
)
def test_a_faulty_environment_stops_the_run_and_scores_nothing(desk, code, message):
    folder = desk(code + "\ndef ring(): ...\ndef score(sample, output): ...", ROWS[:1])

    with pytest.raises(InputError, match=message):
        folder.run_trials("echo")
    assert folder.sql("from trials") == []


def test_a_model_plays_the_user_apart_from_the_candidate_and_the_judge_reads_it_all(desk, model):
    def reply(prompt):
        if "GRADE-" in prompt:
            return f"GRADE-{prompt.partition('GRADE-')[2][:12]}: {4 * ('Yes, do' in prompt)}"
        return "Yes, do. [END]" if "I was told" in prompt else f"I was told: {SECRET}"

    model.reply = reply
    user = {"instructions": "persona"}
    folder = desk("", TALK, scorer="judge", rubric="Helps.", environment=None, tools=None, user=user)
    folder.configure(search={"repeats": 2})
    assert folder.evaluate("curt", "def solve(self, query):\n    return 'Go on.'")["score"] == 1
    said = "select list(output order by step) from steps where kind = 'user' group by repeat"
    assert folder.sql(said) == [(["Hello", "I was told: […]", "Yes, do. [END]"],)] * 2
    assert folder.sql("select calls from spend where role = 'user'") == [(4,)]
    assert folder.sql("select sum(calls + input_tokens) from trials") == [(0,)]
    workspace = Workspace(folder.root)
    told = render(workspace.config, workspace.root, workspace.domain)
    assert "messages_of" in told
    assert "voucher" not in told + str(folder.sql("select input, output, detail from steps"))


@pytest.mark.parametrize("fault", ["", 400])
def test_the_users_failure_is_never_the_candidates(desk, model, fault):
    model.reply = lambda prompt: fault if SECRET in prompt else "ok"
    folder = desk(rows=TALK, user={"instructions": "persona"})
    with pytest.raises(IncompleteError, match="The user's model"):
        folder.run_trials("echo")
    assert folder.sql("from trials") == []


@pytest.mark.parametrize(
    ("user", "message"),
    [
        ({"instructions": "q"}, "cannot be an input"),
        ({"turns": "script"}, "no column `script`"),
        ({"turns": "persona"}, "not a JSON list of texts"),
    ],
)
def test_a_user_that_cannot_be_played_is_refused_at_once(desk, user, message):
    with pytest.raises(InputError, match=message):
        desk(rows=TALK, user=user).sql("from samples")


def test_rows_that_share_an_opening_are_duplicates_only_if_their_scenario_is_too(desk):
    folder = desk(rows=[{"q": "Hi", "label": "x", "id": 0, "start": 1}])
    sealed = [{"q": "hi", "label": "x", "id": n, "start": n} for n in (1, 2, 3)]
    (folder.root / "test.jsonl").write_text("\n".join(map(json.dumps, [*sealed, sealed[2] | {"q": "Hi"}])))
    folder.configure(task={"test": "test.jsonl"})
    assert folder.sql("select count(*) from samples where split = 'test'") == [(3,)]


APP = """
import json, os, sys, urllib.error, urllib.request

URL, KEY = os.environ["META_HARNESS_TOOLS_URL"], os.environ["OPENAI_API_KEY"]

def send(path, body=None):
    request = urllib.request.Request(URL + path, body, {"Authorization": f"Bearer {KEY}"})
    try:
        return json.load(urllib.request.urlopen(request))
    except urllib.error.HTTPError as error:
        return json.load(error)["error"]["code"]

def reply(messages):
    if len(messages) == 1:
        send("/ring", b"")
        refusals = [send("/add", b'{"amount": -1}'), send("/add", b"{")]
        return " ".join([tool["name"] for tool in send("")] + refusals)
    return str(send("/add", b'{"amount": 5}')[0])

if __name__ == "__main__":
    print(json.dumps(reply(json.load(sys.stdin)["input"])))
"""


@pytest.mark.parametrize(
    "app", [{"entry": "bot:reply"}, {"command": ["python", "bot.py"]}, {"prompt": "p.txt"}]
)
def test_an_app_converses_and_calls_the_tools(desk, model, tmp_path, app):
    folder = desk(rows=[{"q": q, "label": "x", "later": ["Pay"]} for q in "ab"], user={"turns": "later"})
    (tmp_path / "bot").mkdir()
    (tmp_path / "bot" / "bot.py").write_text(APP)
    (tmp_path / "bot" / "p.txt").write_text("Take payments.")
    calls = [{"name": "ring", "arguments": {}}, {"name": "add", "arguments": {"amount": 5}}]
    model.reply = lambda prompt: "done" if "[5," in prompt else calls
    folder.settings["search"] = {}
    folder.configure(app={"root": "../bot", **app})
    with folder.open() as run:
        run.loop.wait(run.evaluator.evaluate(run.results.resolve("baseline")))
    said = "done|Pay|done" if "prompt" in app else "ring add tool_error bad_request|Pay|5"
    assert folder.sql("select score, feedback from trials order by input") == [
        (1, f"{q}|{said}") for q in "ab"
    ]


def test_a_release_answers_each_request_in_a_new_environment(desk):
    folder = desk(rows=[{"q": "a", "label": "x", "later": []}], user={"turns": "later"})
    body = "def solve(self, query):\n    return [query.count('role'), self.tools.call('add', amount=5)[0]]"
    folder.run_trials("adder", body)
    promote(folder, "adder", force=True)
    turns = [{"role": role, "content": "hi"} for role in ("user", "assistant", "user")]

    async def ask():
        async with served(folder) as client:
            await client.until(200, "hi")
            return [await client.predict(given) for given in ("hi", turns, ["hi"])]

    replies = [(status, body.get("answer")) for status, body in asyncio.run(ask())]
    assert replies == [(200, [1, 5]), (200, [3, 5]), (400, None)]
    export_harness(Workspace(folder.root), "adder", out := folder.root / "out")
    own = "predict.load(services={'tool': lambda **call: [7]})"
    code = f"import predict; own = {own}; print(own.predict('hi'), own.predict({turns}))"
    printed = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=out, text=True)
    assert printed == "{'answer': [1, 7]} {'answer': [3, 7]}\n"


def test_pass_k_counts_each_repeat_as_a_call_of_its_own(tmp_path):
    replies = {"sure": iter("xxx"), "shaky": iter("xxy"), "lost": iter("yyy")}
    with ModelServer(reply=lambda prompt: next(replies[prompt.strip()])) as model:
        folder = Desk(tmp_path, model.url, [{"q": q, "label": "x"} for q in replies])
        folder.configure(search={"repeats": 3})
        folder.run_trials("ask", "def solve(self, query):\n    return self.model(query)")
    values = [value for (value,) in folder.sql("select value from pass_k order by k")]
    assert values == pytest.approx([5 / 9, 4 / 9, 1 / 3])
    assert "pass^3" in command(folder, "status")


def test_the_refunds_example_can_be_solved_and_its_seed_keeps_its_tool_calls(tmp_path, model):
    create_example(tmp_path, "refunds", free=True)
    settings = tmp_path / "meta-harness.toml"
    own = settings.read_text().partition("[model]")[0].replace("repeats = 3", "repeats = 2")
    table = f'[model]\nprovider = "openai"\nname = "scripted"\nbase_url = "{model.url}"\n'
    settings.write_text(f'{own}{table}[sandbox]\nkind = "local"\n')
    look = [{"name": "get_order", "arguments": {"order_id": "A100"}}]
    model.reply = lambda prompt: "No." if "final_sale" in prompt else look
    workspace = Workspace(tmp_path)
    assert workspace.evaluate(tmp_path / "by_the_book.py").score == 1
    rows = workspace.test("by_the_book", against="tool_loop")
    assert dict(rows.select("candidate", "pass_k").rows()) == pytest.approx(
        {"by_the_book": 1, "tool_loop": 5 / 12}
    )
    with workspace.analysis() as analysis:
        calls = (
            "select countif(kind = 'tool') as n from steps where candidate = 'tool_loop' group by trial_id"
        )
        assert {row["n"] for row in analysis.rows(calls)} - {0} == {1}
    write_report(tmp_path, tmp_path / "report.html")
    assert "by_the_book" in (tmp_path / "report.html").read_text().partition('id="pass-k"')[2]
