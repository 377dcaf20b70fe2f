"""Files, documents, environments, conversations, checkers and several models, in combination."""

import asyncio
import json
import re
import subprocess
import sys
from base64 import b64encode

import pytest

from meta_harness.core import media
from meta_harness.errors import IncompleteError
from meta_harness.evaluation.baseline import snapshot
from meta_harness.release.export import export_harness
from meta_harness.workspace import Workspace
from tests.media.test_media import picture, seen, shown_in  # noqa: F401
from tests.support.apps import CLIENT
from tests.support.custom import Desk
from tests.support.releases import command, promote, served

pytestmark = pytest.mark.usefixtures("seen")


def data_url(data):
    return f"data:image/png;base64,{b64encode(data).decode()}"


def seed(folder, name):
    folder.settings["search"] = {}
    folder.configure()
    with folder.open() as run:
        run.loop.wait(run.evaluator.evaluate(run.results.resolve(name)))
        return run.results.analysis.named("result", candidate=name)[0]


def as_app(folder, code):
    (bot := folder.root.parent / "bot").mkdir()
    (bot / "bot.py").write_text(CLIENT + code)
    folder.configure(app={"root": "../bot", "entry": "bot:reply"})


def test_the_judge_sees_a_conversations_image_once(tmp_path, model):
    rows = [{"q": data_url(picture(8)), "label": "red", "later": ["Sure?"]}]
    folder = Desk(tmp_path, model.url, rows, scorer="judge", rubric="Right.", user={"turns": "later"})
    model.reply = lambda prompt: (
        "".join(f"{mark}: 4" for mark in re.findall(r"GRADE-\w{12}", prompt)) or "red"
    )
    assert seed(folder, "zero_shot")["score"] == 1
    assert [len(shown_in(prompt)) for prompt in model.prompts if shown_in(prompt)] == [1, 1, 1]
    assert "GRADE-" in model.prompts[-1]


SCANS = """
class Scan:
    def __init__(self, sample):
        self.data = sample.read_file(sample.columns["scan"]) if sample.columns["scan"] else b""

    def size(self) -> int:
        return len(self.data)

def score(sample, output):
    return output["answer"] == sum(len(sample.read_file(each)) for each in sample.files)
"""


@pytest.mark.parametrize("is_app", [False, True])
def test_an_optional_file_reaches_the_scorer_and_is_served_and_labelled(tmp_path, model, is_app):
    rows = [{"q": "none", "scan": "", "label": "x"}, {"q": "one", "scan": data_url(picture(8)), "label": "x"}]
    own = {} if is_app else {"environment": "own.py:Scan"}
    folder = Desk(tmp_path / "desk", model.url, rows, SCANS, scorer="own.py:score", **own)
    folder.configure(task={"input": ["q", "scan"]})
    if is_app:
        as_app(folder, "def reply(row):\n    return os.path.getsize(row['scan']) if row['scan'] else 0")
        assert seed(folder, "baseline")["score"] == 1
    else:
        body = "def solve(self, query):\n    return {'answer': self.tools.call('size')}"
        assert folder.evaluate("size", body)["score"] == 1
    promote(folder, "baseline" if is_app else "size", force=True)
    (path := tmp_path / "new.png").write_bytes(new := picture(900))

    async def ask():
        async with served(folder) as client:
            first = await client.until(200, {"q": "new", "scan": data_url(new)})
            raw = await client.send("POST", "/predict", data=new, headers={"Content-Type": "image/png"})
            assert first["answer"] == raw[1]["answer"] == len(new)
            assert (await client.predict({"q": "new"}))[1]["answer"] == 0
            assert (await client.predict({"q": "new", "scan": str(path)}))[0] == 400
            assert (await client.label(request_id=first["request_id"], label={"total": 5}))[1]["new"] == 1
            assert (await client.label(input={"q": "b", "scan": data_url(picture(7))}, label="y"))[0] == 200

    asyncio.run(ask())
    assert "Stored" in command(folder, "label", "z", "--file", path)
    with folder.open(labels=True) as run:
        assert run.analyze()
    found = dict(folder.sql("select target, input from samples where target <> 'x'"))
    assert {label: media.names_in(text) for label, text in found.items()} == {
        label: [media.name_of(data, "")]
        for label, data in (('{"total":5}', new), ("y", picture(7)), ("z", new))
    }


def test_a_chat_is_served_and_exported_as_it_was_scored(tmp_path, model):
    image = {"type": "image_url", "image_url": {"url": data_url(picture(8))}}
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "user", "content": [{"type": "text", "text": "What is it?"}, image]},
    ]
    reply = {"role": "assistant", "content": "red"}
    folder = Desk(tmp_path, model.url, [{"q": [*each, reply]} for each in (chat[::2], chat)])
    folder.run_trials("echo")
    [(scored,)] = folder.sql("select prediction from trials where input like '%look%'")
    assert scored.startswith('system: Be brief.\nassistant: {"name":"look","arguments":{"at":1}}\nuser: What')
    promote(folder, "echo", force=True)

    async def ask():
        async with served(folder) as client:
            return (await client.until(200, chat))["answer"]

    assert asyncio.run(ask()) == scored
    export_harness(Workspace(folder.root), "echo", out := folder.root / "out")
    code = f"import predict; print(predict.load().predict({chat})['answer'])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=out, text=True) == scored + "\n"


def test_an_export_takes_several_columns_of_text_as_the_server_does(tmp_path, model):
    folder = Desk(tmp_path, model.url, [{"q": "a", "n": 0, "label": "x"}])
    folder.configure(task={"input": ["q", "n"]})
    folder.run_trials("echo")
    export_harness(Workspace(folder.root), "echo", out := folder.root / "out")
    code = "import predict; print(predict.load().predict({'n': 0, 'q': 'a'})['answer'])"
    assert subprocess.check_output([sys.executable, "-Sc", code], cwd=out, text=True) == "q: a\nn: 0\n"


LEASE = """
import pathlib, time

class Lease:
    def __init__(self, sample):
        self.path = pathlib.Path(sample.columns["path"])
        self.path.touch(exist_ok=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        time.sleep(0.2)
        self.path.unlink()

    def drop(self) -> None:
        self.path.unlink()
"""


def test_an_environment_is_left_before_the_next_trial_and_a_failure_to_is_reported(tmp_path, model):
    rows = [{"q": q, "label": q, "path": str(tmp_path / "lease")} for q in "ab"]
    folder = Desk(tmp_path / "desk", model.url, rows, LEASE, environment="own.py:Lease")
    folder.configure(model={"concurrency": 1})
    assert folder.evaluate("echo")["score"] == 1
    assert folder.sql("select count(*) from trials") == [(2,)]
    assert not (tmp_path / "lease").exists()
    with pytest.raises(IncompleteError, match="Leaving the environment raised FileNotFoundError"):
        folder.run_trials("dropper", "def solve(self, query):\n    return self.tools.call('drop')")


SHOP = """
class Shop:
    def __init__(self, sample):
        self.days = None

    def extend(self, days: int) -> str:
        self.days = days
        return "extended"

def score(sample, output):
    return sample.environment.days == sample.expected and "35 days" in sample.retrieved[0]["text"]
"""
PAGES = {
    "bin": "Deleted files stay in the bin for 35 days, and then they are gone for good.",
    "link": "A public link works until its owner turns it off on the page of the file.",
}


@pytest.mark.parametrize("corpus", [{"folder": "help"}, {"files": ["help.jsonl"], "metadata": ["name"]}])
def test_a_seed_converses_with_documents_and_an_environment(tmp_path, model, corpus):
    rows = [
        {"q": "Hello", "later": ["Keep my deleted files."], "label": "35", "page": "bin"},
        {"q": "Hi", "later": ["Keep my deleted files."], "label": "36", "page": "bin"},
    ]
    folder = Desk(
        tmp_path,
        model.url,
        rows,
        SHOP,
        scorer="own.py:score",
        environment="own.py:Shop",
        user={"turns": "later"},
    )
    (tmp_path / "help").mkdir()
    for name, text in PAGES.items():
        (tmp_path / "help" / f"{name}.md").write_text(text)
    lines = (json.dumps({"name": name, "text": text}) for name, text in PAGES.items())
    (tmp_path / "help.jsonl").write_text("\n".join(lines))
    folder.configure(corpus=corpus | {"source": "page"})
    extend = [{"name": "extend", "arguments": {"days": 35}}]
    model.reply = lambda prompt: extend if "35 days" in prompt and "extended" not in prompt else "Yes."
    assert seed(folder, "documents_and_tools")["score"] == 0.5
    causes = folder.sql("select cause, n from failure_groups where cause like '%retrieved%'")
    assert causes == [("retrieved_answered_wrongly", 1)]


@pytest.mark.parametrize(
    ("row", "custom", "answer"),
    [
        ({"tests": "assert double(2) == 4"}, {"scorer": "unit_tests"}, "def double(x): return 2 * x"),
        ({"label": "select 2"}, {"scorer": "sql", "database": "../shop.sql"}, "select count(*) from t"),
    ],
)
def test_an_apps_cascade_writes_code_and_is_released(tmp_path, model, row, custom, answer):
    (tmp_path / "shop.sql").write_text("create table t(a); insert into t values (1), (2);")
    folder = Desk(
        tmp_path / "desk", model.url, [{"q": q, "label": "", **row} for q in ("easy", "hard")], **custom
    )
    as_app(folder, "def reply(q):\n    return ask('small', q, 'little').strip('?') or ask('large', q)")
    price = {"input": 1, "output": 1}
    folder.configure(models={"small": folder.settings["model"] | {"name": "little", "price": price}})
    model.reply = lambda prompt: "?" if "small" in prompt and "hard" in prompt else f"```\n{answer}\n```"
    assert seed(folder, "baseline")["score"] == 1
    assert sorted(request["model"] for request in model.requests)[-3:] == ["little", "little", "scripted"]
    assert folder.sql("select calls from trials where cost_usd > 0 order by input") == [(1,), (2,)]
    release = promote(folder, "baseline")
    (tmp_path / "shop.sql").unlink()
    assert Workspace(release.workspace_path(Workspace(folder.root).layout)).datasets()


@pytest.mark.parametrize(("solved", "kept"), [(False, {"faq.csv"}), (True, set())])
def test_an_app_keeps_its_database_and_its_documents_unless_they_are_solved_problems(
    tmp_path, model, solved, kept
):
    rows = [{"q": "a", "label": "select 1"}]
    folder = Desk(tmp_path / "desk", model.url, rows, scorer="sql", database="../bot/shop.sql")
    as_app(folder, "def reply(q): ...")
    (tmp_path / "bot/shop.sql").write_text("create table t(a);")
    (tmp_path / "bot/faq.csv").write_text("text\nThe table t has the orders.\n")
    folder.configure(corpus={"files": ["../bot/faq.csv"], "solved": solved})
    assert set(snapshot(Workspace(folder.root).read_task()).tree.files) == {"bot.py", "shop.sql", *kept}


def test_a_call_with_a_schema_is_timed_in_either_sandbox(tmp_path, model, sandbox_config):
    folder = Desk(tmp_path, model.url, [{"q": "a", "label": "7"}])
    objective = {"constraints": [{"metric": "latency_p95_s", "max": 60}]}
    folder.configure(sandbox=sandbox_config.model_dump(include={"kind", "image"}), objective=objective)
    model.reply, model.latency_s = lambda prompt: '{"n": 7}', 0.2
    body = """
    def solve(self, query):
        schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
        return {"answer": self.model.chat([{"role": "user", "content": query}], schema=schema).data["n"]}
    """
    row = folder.evaluate("typed", body)
    assert (row["score"], row["latency_p50_s"] >= 0.2) == (1, True)
    assert model.requests[-1]["response_format"]["type"] == "json_schema"
