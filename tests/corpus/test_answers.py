"""Answers from a folder of documents, from `init` to an export."""

import json
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner

from meta_harness.cli.init import init
from meta_harness.diagnosis import diagnose
from meta_harness.errors import InputError
from meta_harness.release.export import export_harness
from meta_harness.scaffold.examples import create_example
from meta_harness.workspace import Workspace
from tests.support.apps import CLIENT, AppFolder
from tests.support.workspaces import Folder

BIN = "Deleted files stay in the bin for 35 days."
LINK = "A public link works for 90 days unless you set another date. Anyone who has it can download the file."
CAUSES = "select cause, signature, n from failure_groups where cause like '%retrieved%' order by all"


class Helpdesk(Folder):
    def __init__(self, root, url):
        self.root = create_example(root, "helpdesk", free=True).root
        self.settings = tomllib.loads((root / "meta-harness.toml").read_text())
        self.settings["model"] = {"provider": "openai", "name": "scripted", "base_url": url}
        self.configure(sandbox={"kind": "local"})
        self.rows = [json.loads(line) for line in (root / "search.jsonl").read_text().splitlines()]

    def ask(self, *rows):
        keyed = (dict(zip(("question", "answer", "page"), row, strict=True)) for row in rows)
        (self.root / "search.jsonl").write_text("\n".join(map(json.dumps, keyed)))


@pytest.fixture
def desk(tmp_path, model):
    return Helpdesk(tmp_path / "helpdesk", model.url)


def test_the_example_is_searched_released_and_exported(desk, model, tmp_path, embedder):
    def reader(prompt):
        """Right whenever the answer is among the passages, except about resets."""
        shown, _, task = prompt.rpartition("Task: ")
        answer = next((row["answer"] for row in desk.rows if row["question"] in task), "0")
        return answer if re.search(rf"[ $]{answer}\b", shown) and "reset" not in task else "0"

    model.reply = reader
    workspace = Workspace(desk.root)
    with workspace.open() as run:
        run.evaluate_pending()
        folder = run.analyze()
        names = run.propose(folder, 1, 1)
        run.evaluate_pending()
    scores = dict(desk.sql("select candidate, score from leaderboard"))
    assert scores["zero_shot"] == 0 < scores["from_documents"] < max(scores[name] for name in names)
    assert "not_retrieved" in folder.summary and "retrieved_answered_wrongly" in folder.summary
    assert "| Studio | 150 |" in (folder.path / "documents/files/restore.html.txt").read_text()
    assert len(list((workspace.layout.corpora / "pages").iterdir())) == 2
    assert "class Answerer" in (folder.path / "INSTRUCTIONS.md").read_text()

    release = workspace.promote("from_documents", force=True)
    shutil.rmtree(desk.root / "help/files")
    export_harness(workspace, "from_documents", tmp_path / "out")
    assert (release.workspace_path(workspace.layout) / "help/files/restore.html").exists()
    script = "import predict; print(predict.load(model=lambda prompt: prompt).predict('deleted bin'))"
    done = subprocess.run(
        [sys.executable, "-Sc", script], cwd=tmp_path / "out", capture_output=True, text=True
    )
    assert BIN in done.stdout, done.stderr


def test_failures_split_by_what_reached_the_model(desk, model):
    model.reply = lambda prompt: "0"
    desk.ask(
        ("public link", "90", "sharing"),
        ("traffic paused", "40", "sharing"),
        ("port", "35", "restore"),
        ("unknown", "1", ""),
    )
    desk.run_trials("one", "def retrieve(self, query, context):\n    return self.corpus.search(query, 1)")
    assert desk.sql(CAUSES) == [
        ("not_retrieved", "document missed", 1),
        ("not_retrieved", "passage missed", 1),
        ("retrieved_answered_wrongly", "", 1),
    ]
    assert desk.sql("select shown from retrievals where sources = 'restore'") == [(["files/uploads.md"],)]
    desk.ask(("port", "35", "nowhere.md"))
    calls = len(model.requests)
    with pytest.raises(InputError, match=r"'nowhere\.md' is not the name of a document"):
        desk.run_trials("one")
    assert len(model.requests) == calls


def test_an_apps_own_retrieval_is_judged_and_split_too(tmp_path, model):
    code = f"from bot.client import ask\ndef classify(text):\n    return ask({LINK!r} + ' It is free.', text)"
    app = AppFolder(tmp_path, model.url, {"bot/client.py": CLIENT, "bot/triage.py": code, "help/bin.md": BIN})
    app.edit({"help/link.md": LINK})
    app.commit()
    (app.root / "search.csv").write_text("text,category,page\nLinks?,90,link\nBin?,35,bin\n")
    app.settings["task"] = {"domain": "custom", "search": "search.csv", "input": "text", "label": "category"}
    app.configure(
        corpus={"folder": "../bot/help", "source": "page"}, custom={"scorer": "judge", "rubric": "Be true."}
    )
    model.reply = lambda prompt: (
        "".join(f"{mark}: 1" for mark in re.findall(r"GRADE-\w{12}", prompt)) or "No."
    )
    assert app.baseline()["score"] == 0.25
    assert [row[0] for row in app.sql(CAUSES)] == ["not_retrieved", "retrieved_answered_wrongly"]
    for (material,) in (judged := app.sql("select input from steps where kind = 'judge'")):
        assert json.loads(material)["retrieved"] == [{"source": "link.md", "text": LINK}]
    assert len(judged) == 2


@pytest.mark.parametrize(
    ("corpus", "kept"),
    [
        ({"folder": "faq"}, 1),
        ({"files": ["faq.csv"]}, 1),
        ({"files": ["faq.csv"], "solved": True}, 0),
        ({"files": ["faq.csv"], "label": "category"}, 0),
    ],
)
def test_only_solved_problems_are_decontaminated(folder, corpus, kept):
    page = "search ticket 0 about my invoice: pay"
    (folder.root / "faq").mkdir()
    (folder.root / "faq/pay.md").write_text(page)
    (folder.root / "faq.csv").write_text(f"text,category\n{page},billing\n")
    folder.configure(corpus=corpus)
    with folder.open() as run:
        listed = run.loop.wait(run.evaluator.runner.corpus.documents("main", 0, {"start": 0}, print))
    assert [each["text"] for each in listed["documents"]] == [page] * kept


def test_results_follow_the_documents_which_never_include_the_data(desk):
    def scope():
        return Workspace(desk.root).load()[0].scope.id

    before = scope()
    (desk.root / "help/files/uploads.md").rename(desk.root / "help/files/sending.md")
    assert scope() != before
    (desk.root / "help/key.txt").symlink_to(desk.root / "test.jsonl")
    with pytest.raises(InputError, match="is the task's data"):
        scope()
    desk.configure(corpus={"folder": "."})
    with pytest.raises(InputError, match="holds the workspace"):
        scope()


def test_doctor_finds_a_document_that_a_search_could_not_read(desk):
    (desk.root / "help" / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    [finding] = (finding for finding in diagnose(desk.root) if not finding.ok)
    assert "broken.pdf" in finding.text


def test_init_points_at_the_folder_and_judges_free_text(desk, tmp_path):
    desk.ask(*((f"Question {n}?", f"They stay in the bin for {n} days.", "restore") for n in range(40)))
    options = ["--data", desk.root / "search.jsonl", "--corpus", desk.root / "help", "--source", "page"]
    done = CliRunner().invoke(init, list(map(str, [tmp_path / "new", *options])), catch_exceptions=False)
    assert "8 documents" in done.output
    config = Workspace(tmp_path / "new").config
    assert (config.corpus.folder, config.corpus.source) == ("../helpdesk/help", "page")
    assert (config.custom.scorer, config.task.label) == ("judge", "answer")
