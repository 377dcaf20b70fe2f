"""A child is compared with the source that it was made from, whatever became of its parent's file."""

import subprocess

import pytest

from meta_harness import release
from meta_harness.errors import MetaHarnessError
from meta_harness.proposer import iteration
from meta_harness.viewer.pages import PAGES
from meta_harness.viewer.reader import reading
from meta_harness.workspace import Workspace
from tests.support.proposals import asking, write_proposal
from tests.support.releases import command
from tests.support.workspaces import ASK

BILLING = "def solve(self, query):\n    return {'label': 'billing'}"


def lineage(folder):
    """All that is shown of `child` beside its parent."""
    with folder.open() as run:
        context = iteration.open_context(run.evaluator)
        history = {row["candidate"]: row for row in run.results.analysis.named("summary_history")}["child"]
        shown = {
            "gain": (history["gain"], history["fixed"], history["extra_tokens"]),
            "tool": context.diff("child"),
            "view": context.sql("from flips"),
            "summary": [line for line in run.analyze().summary.splitlines() if "why child" in line],
            "result": run.results.analysis.named("result", candidate="child"),
            "views": [run.results.analysis.rows(f"from {view}") for view in ("flips", "effects")],
        }
    with reading(folder.root) as reader:
        page = PAGES["candidate"](reader, {"name": "child"})
        flips = [each for _, rows in page["flips"].values() for each in rows]
        trace = PAGES["trace"](reader, {"candidate": "child", "sample": flips[0]["sample_id"]})
    return shown | {
        "page": (page["files"].changes, flips, page["of_parent"], page["row"]["parent_score"]),
        "trace": trace["other"]["prediction"],
        "diff": command(folder, "diff", "child"),
        "line": Workspace(folder.root).sql("lineage", {"candidate": "child"}).rows(),
    }


def test_editing_the_parent_changes_nothing_that_is_shown_of_its_child(folder):
    folder.configure(objective={"metric": "macro_f1"})
    folder.run_trials("ask", BILLING)
    original = (folder.root / "ask.py").read_text()
    with folder.open() as run:
        write_proposal(iteration.open_context(run.evaluator).folder, "child", asking("!"))
        run.evaluate(*run.loop.wait(iteration.submit(run.evaluator)).candidates)
    before = lineage(folder)
    assert before["gain"][:2] == (pytest.approx(5 / 6), 8)
    assert before["summary"]
    assert folder.evaluate("ask", ASK)["score"] == 1
    assert lineage(folder) == before
    assert (folder.root / "view/candidates/child/parent.py").read_text() == original


def test_a_parent_that_is_edited_before_its_child_is_stored(folder):
    folder.run_trials("ask", BILLING)
    original = (folder.root / "ask.py").read_text()
    with folder.open() as run:
        write_proposal(iteration.open_context(run.evaluator).folder, "child", asking("!"))
    folder.write("ask", ASK)
    with folder.open() as run:
        run.evaluate(*run.loop.wait(iteration.submit(run.evaluator)).candidates)
    assert folder.sql("select parent, parent_source from candidates where parent = 'ask'") == [
        ("ask", original)
    ]
    assert folder.sql("select fixed from effects") == [(8,)]
    show = ["git", "-C", folder.root / "store/history.git", "show", "child^:harness.py"]
    assert subprocess.check_output(show, text=True) == original


def test_a_proposal_with_further_files_keeps_them_but_for_pythons_cache(folder):
    folder.run_trials("ask")
    with folder.open() as run:
        context = iteration.open_context(run.evaluator)
        (write_proposal(context.folder, "two", asking("?")) / "prompt.txt").write_text("Route it.")
        (write_proposal(context.folder, "one", asking("!")) / "__pycache__").mkdir()
        (context.folder / "proposals/one/__pycache__/harness.pyc").touch()
        assert run.loop.wait(context.check()) == {"one": [], "two": []}
        result = run.loop.wait(iteration.submit(run.evaluator))
    assert result.candidates == ("one", "two")
    assert folder.sql("select candidate, path from files where change = 'added'") == [("two", "prompt.txt")]


@pytest.mark.parametrize(
    ("body", "preamble"),
    [
        ("pass", "import absent"),
        ("def freeze(self):\n    raise KeyError('absent')", ""),
        ("def solve(self, query):\n    raise KeyError('absent')", ""),
    ],
)
def test_a_harness_that_does_not_run_is_off_the_frontier_and_cannot_be_promoted(folder, body, preamble):
    folder.run_trials("ask")
    assert folder.evaluate("broken", body, preamble)["score"] == 0
    assert folder.sql("select candidate from frontier") == [("ask",)]
    assert "does not run" in command(folder, "status")
    with pytest.raises(MetaHarnessError, match=r"does not run.*absent"):
        release.promote(Workspace(folder.root), "broken", force=True)
