import json
import subprocess

import pytest

from meta_harness.errors import IncompleteError, InputError, MetaHarnessError
from meta_harness.release import NotBetterError, live, rollback
from meta_harness.release_check import check_release
from meta_harness.store.layout import writer_lock
from meta_harness.store.tables import Store
from meta_harness.workspace import Workspace
from tests.support.releases import GUESS, RECALL, command, promote
from tests.support.workspaces import oracle, rows, write_rows


def look(folder, *names):
    with folder.open() as run:
        return run.test(names)[0]


def test_a_release_is_earned_recorded_and_undone(pair, monkeypatch):
    write_rows(pair.root / "test.csv", rows("test", 30))
    workspace = Workspace(pair.root)
    with pytest.raises(InputError, match="Nothing is live"):
        rollback(workspace)
    assert "guess is live." in command(pair, "promote", "guess")
    assert "live already" in command(pair, "promote", "guess")
    with pytest.raises(NotBetterError, match="Run `test recall`"):
        promote(pair, "recall")

    # The live source stays the incumbent when its name comes to mean something else.
    pair.write("guess", GUESS.replace("billing", "login"))
    with pytest.raises(MetaHarnessError, match="no full score"):
        promote(pair, "guess", force=True)
    assert look(pair, "recall").incumbent.startswith("guess-live-")
    promote(pair, "recall")
    pair.evaluate("guess")
    assert look(pair, "guess").incumbent == "recall"
    with pytest.raises(NotBetterError, match="`worse`"):
        promote(pair, "guess")

    append = Store.append

    def crash(store, table, found, **options):
        if found and found[0].get("forced"):
            raise KeyboardInterrupt
        append(store, table, found, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "append", crash)
        promote(pair, "guess", force=True)
    assert json.loads(command(pair, "status", "--json"))["live"] == "guess"

    with writer_lock(workspace.layout):
        (pair.root / "meta-harness.toml").write_text("broken")
        assert "recall is live again" in command(pair, "rollback")
        assert rollback(workspace) == live(workspace)
        with pytest.raises(InputError, match="no earlier release"):
            rollback(workspace)
    pair.configure()
    assert '"billing"' in live(workspace).harness(workspace.layout).source
    assert pair.sql("select action, candidate, forced, verdict, is_live from releases") == [
        ("promote", "guess", False, None, False),
        ("promote", "recall", False, "better", False),
        ("promote", "guess", True, "worse", False),
        ("rollback", "recall", False, None, False),
        ("rollback", "guess", False, None, True),
    ]
    git = ["git", "--git-dir", workspace.layout.history, "log", "--reverse", "--format=%H%n%B", "@live"]
    log = subprocess.run(git, capture_output=True, text=True, check=True).stdout
    assert all(commit in log for (commit,) in pair.sql('select "commit" from releases'))
    assert log.count("Forced: yes") == 1 and log.count("Roll back to") == 2


def test_a_challenger_must_beat_the_release_as_it_is_served(folder):
    write_rows(folder.root / "test.csv", rows("test", 30))
    folder.configure(objective={"metric": "macro_f1"})
    folder.run_trials("recall", RECALL)
    promote(folder, "recall")
    # On these rows the live source does badly, but the release has kept its own.
    write_rows(folder.root / "train.csv", [(f"other {label} row", label) for _, label in rows("", 3)])
    folder.run_trials("ask")
    look(folder, "ask")
    found = folder.sql("select split[:7], verdict, incumbent_score = 1 from verdicts order by 1")
    assert found == [("release", "cannot tell", True), ("test", "vetoed", False)]
    with pytest.raises(NotBetterError, match="vetoed"):
        promote(folder, "ask")


def test_a_verdict_lapses_with_its_data_and_is_earned_again(pair):
    write_rows(pair.root / "test.csv", rows("test", 45))
    promote(pair, "guess")
    look(pair, "recall")
    write_rows(pair.root / "train.csv", rows("train", 9))
    pair.evaluate("recall")
    with pytest.raises(NotBetterError, match="no current sealed verdict"):
        promote(pair, "recall")
    look(pair, "recall")
    assert promote(pair, "recall").candidate == "recall"


def test_the_check_passes_the_cache_by_and_needs_none_of_the_files(folder, model):
    folder.configure(model={"outage_s": 0.2})
    with pytest.raises(InputError, match="Nothing is live"):
        check_release(Workspace(folder.root))
    folder.run_trials("ask")
    promote(folder, "ask")
    folder.configure(model={"name": "another"})
    (folder.root / "search.csv").rename(folder.root / "away.csv")
    workspace = Workspace(folder.root)
    assert json.loads(command(folder, "check", "--json"))["dropped"] is False
    assert [request["model"] for request in model.requests] == ["scripted"] * 24
    model.reply = lambda prompt: "billing" if "ticket 0 " not in prompt else oracle(prompt)
    with writer_lock(workspace.layout):
        assert check_release(workspace).dropped
    model.reply = lambda prompt: 500
    with pytest.raises(IncompleteError):
        check_release(workspace)
    (folder.root / "away.csv").rename(folder.root / "search.csv")
    assert folder.sql("select n, round(score, 2), released_score, dropped from release_checks") == [
        (12, 1, 1, False),
        (12, 0.33, 1, True),
    ]
    assert folder.sql("select sum(calls) from spend") == [(36,)]
