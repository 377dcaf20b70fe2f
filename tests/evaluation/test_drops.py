"""`drop`: out of the running, and still on record."""

import pytest

from meta_harness.errors import InputError
from meta_harness.workspace import Workspace
from tests.support.proposals import asking, store_history, write_proposal
from tests.support.releases import command
from tests.support.stored import Stored
from tests.support.workspaces import ASK, contents, rows, write_rows


def test_the_views_follow_the_latest_word_on_the_current_version(tmp_path):
    stored = Stored(tmp_path, search=["a", "b", "c"])
    stored.add("seed", ["a", "", ""], origin="seed")
    stored.add("best", ["a", "b", "c"], parent="seed", version="b1", iteration=1)
    stored.add("child", ["a", "b", ""], parent="best", iteration=2)

    def say(at, **row):
        row = {"at": at, "candidate": "best", "version": "b1", "is_undone": False, **row}
        stored.store.append("drops", [row])

    def ranked():
        return stored.sql("select candidate, rank from leaderboard")

    before, without = ranked(), [("child", 1), ("seed", 2)]
    say(1, reason="leaks")
    assert ranked() == without
    assert stored.named("overview", "candidate status score reason")[-1] == ("best", "dropped", 1, "leaks")
    assert stored.named("result", "parent_score", candidate="child") == [(1,)]
    assert stored.named("finalists", "candidate", incumbent="seed", count=3) == [("child",)]
    assert stored.named("new_finalist", "candidate", live=None) == [("child",)]
    assert ("best",) not in stored.named("merge_contenders", "candidate", best=9, recent=9, iteration=2)
    say(2, is_undone=True)
    assert ranked() == before
    say(3)
    stored.add("best", ["a", "b", "c"], version="b2")
    assert ranked() == before
    stored.add("best", version="b1")
    assert ranked() == without
    stored.store.append(
        "releases", [{"serial": 1, "action": "rollback", "candidate": "best", "version": "b1"}]
    )
    assert ranked() == before


def test_a_dropped_leader_costs_no_call_and_is_no_parent(folder, model, scripted_proposer):
    workspace, summaries = Workspace(folder.root), []

    async def propose(context):
        summaries.append((context.folder / "summary.md").read_text())
        write_proposal(context.folder, "heir", asking(" heir"), parent="leader")

    scripted_proposer(propose)
    with folder.open() as run:
        store_history(run, "leader", parent="ask", iteration=1)
        run.results.record_standings()
        run.analyze()
        run.results.analysis.enable_cache()
        assert run.frontier()[0]["candidate"] == "leader"
        before = contents(folder.root)
        assert "would be dropped" in command(folder, "drop", "leader", "--dry-run")
        assert contents(folder.root) == before
        assert "is dropped" in command(folder, "drop", "leader", "--reason", "It quotes\nnames.")
        assert run.frontier() == []
    write_rows(folder.root / "train.csv", rows("train", 7))
    assert workspace.search(more=1).best == "ask"
    for refused in (workspace.evaluate, workspace.test, workspace.promote):
        with pytest.raises(InputError, match="--undo"):
            refused("leader")
    assert "- leader: It quotes names." in summaries[0]
    assert folder.sql("select distinct candidate from charges where role = 'model'") == [("ask",)]
    [(rejection,)] = folder.sql("select rejection from versions where candidate = 'heir'")
    assert "dropped its parent `leader` (It quotes names.)" in rejection
    assert "leader: It quotes names." in command(folder, "status")
    assert not workspace.drop("leader").changed
    assert workspace.drop("leader", undo=True).changed
    assert folder.sql("select status from candidates where candidate = 'leader'") == [("pending",)]


def test_what_others_are_measured_against_cannot_be_dropped(folder):
    workspace = Workspace(folder.root)
    folder.write("second", ASK + "# Another seed.")
    with folder.open() as run:
        run.evaluate_pending()
    with pytest.raises(InputError, match="only seed"):
        workspace.drop("ask")
    folder.configure(search={"seeds": ["ask.py", "second.py"]})
    with folder.open() as run:
        run.evaluate_pending()
        run.test(["second"])
    with pytest.raises(InputError, match="lower the bar"):
        workspace.drop("ask")
    workspace.promote("ask")
    with pytest.raises(InputError, match="is live"):
        workspace.drop("ask")
    workspace.promote("second", force=True)
    assert workspace.drop("ask").can_roll_back
    assert workspace.status()["wear"]["mean_looks"] == 1
    assert workspace.rollback().candidate == "ask"
    assert folder.sql("from drops") == []
