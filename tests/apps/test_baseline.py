"""What becomes of a search's candidates when the user's repository moves on."""

import shutil

import pytest

from meta_harness.errors import InputError
from meta_harness.proposer import iteration
from meta_harness.records import Candidate
from meta_harness.workspace import Workspace
from tests.apps.test_runtime import Notes
from tests.support.apps import AppFolder

RULES = "\n".join(f"# rule {n}" for n in range(9)) + "\nKNOWN = {}\n"
MAIN = """
from rules import KNOWN

def classify(text):
    return KNOWN.get(text.split()[-1], "login")
"""
ONE = RULES.replace("{}", '{"invoice": "billing"}')
TWO = RULES.replace("{}", '{"invoice": "billing", "parcel": "shipping"}')


@pytest.fixture
def searched(tmp_path, model):
    """`second` leads, and is built on `first`. `noted` adds a file."""
    app = AppFolder(tmp_path, model.url, {"main.py": MAIN, "rules.py": RULES, ".env": "KEY=hush"}, search=3)
    app.configure(app={"entry": "main:classify"}, search={"racing": False})
    with app.open() as run:
        for name, parent, files in (
            ("first", "baseline", {"rules.py": ONE}),
            ("second", "first", {"rules.py": TWO}),
            ("noted", "baseline", {"notes.md": "ours"}),
        ):
            tree = run.results.candidate(parent).tree.changed({p: t.encode() for p, t in files.items()})
            run.results.register([(Candidate(name, tree, parent, f"{name}.", "rules", 1), None)])
        run.evaluate_pending()
    return app


def statuses(app):
    return dict(app.sql("select candidate, status from candidates"))


def test_the_leaders_take_the_users_changes_and_are_tested_against_them(searched):
    app, observer = searched, Notes()
    app.edit({"rules.py": RULES.replace("rule 0", "mine"), "notes.md": "theirs"})
    assert set(statuses(app).values()) == {"evaluated"}

    verdicts = Workspace(app.root, observer).test()

    assert statuses(app) == {
        "baseline": "evaluated",
        "first": "evaluated",
        "second": "evaluated",
        "noted": "stale",
    }
    assert "noted stays behind: it and the app both changed notes.md." in observer.notes
    assert verdicts["candidate"].to_list() == ["baseline", "second"]
    assert app.sql("select distinct is_current from verdicts") == [(True,)]
    assert app.sql("select accepted from iterations") == [(3,)]
    assert app.sql("select count(*), count(*) filter (is_stale) from versions") == [(7, 4)]
    with app.open(again := Notes()) as run:
        second = run.results.resolve("second")
        assert second.tree.text("rules.py") == TWO.replace("rule 0", "mine")
        assert second.tree.text("notes.md") == "theirs"
        assert (second.parent, second.hypothesis) == ("baseline", "first.\nsecond.")
        with pytest.raises(InputError, match="earlier state of the app"):
            run.results.resolve("noted")
        assert again.notes == []
        view = run.analyze().path
        (folder := view / "proposals/later/app").mkdir(parents=True)
        (folder / "rules.py").write_text(ONE)
        (folder.parent / "proposal.json").write_text('{"parent": "noted", "hypothesis": "More."}')
        assert not run.loop.wait(iteration.submit(run.evaluator)).candidates
        assert "`noted` is built on an earlier state" in run.results.registered()["later"]["rejection"]
    assert not any(b"hush" in path.read_bytes() for path in app.root.rglob("*") if path.is_file())


def test_an_applied_patch_is_the_baseline_and_undoing_it_brings_the_leader_back(searched):
    app, observer = searched, Notes()
    app.configure(app={"check": ["sh", "-c", "! test -e notes.md"]})
    app.edit({"rules.py": TWO})

    assert Workspace(app.root, observer).evaluate("baseline").score == 1

    assert "second is no longer needed: baseline has its changes." in observer.notes
    assert "noted stays behind: with the app's changes, it fails `[app] check`." in observer.notes
    assert app.sql("select candidate from leaderboard") == [("baseline",)]
    app.edit({"rules.py": RULES})
    with app.open() as run:
        assert run.pending() == []
        assert run.frontier()[0]["candidate"] == "second"

    shutil.rmtree(app.app)
    assert len(Workspace(app.root).status()["candidates"]) == 4
    with pytest.raises(InputError, match="Mend `root`"):
        Workspace(app.root).evaluate("baseline")


def test_an_app_that_cannot_be_imported_gets_no_score(app):
    app.edit({"bot/client.py": "import undeclared\n"})
    with pytest.raises(InputError, match=r"cannot be imported at bot/client\.py.*'undeclared'"):
        app.baseline()
    assert app.sql("select count(*) from trials") == [(0,)]


def test_a_search_stops_if_the_app_fails_before_any_call(tmp_path, model):
    app = AppFolder(tmp_path, model.url, search=3)
    app.edit({"bot/client.py": "import os\ndef ask(*_): os.environ['SHOP_NAME']\n"})
    with app.open() as run:
        run.evaluate_pending()
        with pytest.raises(InputError, match=r"(?s)nothing to search from.*SHOP_NAME.*\[app\] env"):
            run.plan(1).next()


def test_a_password_in_a_prompt_or_a_result_is_not_stored(tmp_path, model, monkeypatch):
    monkeypatch.setenv("ORDERS_PASSWORD", "hunter2-of-orders")
    source = """
        import os
        from bot.client import ask

        def classify(text):
            ask("Cannot log in with " + os.environ["DSN"], text)
            return os.environ["DSN"]
    """
    app = AppFolder(tmp_path, model.url, search=3)
    app.edit({"bot/triage.py": source})
    app.configure(app={"env": {"DSN": "$ORDERS_PASSWORD"}})
    app.baseline()
    stored = str(
        [app.sql("select input, output, detail from steps"), app.sql("select prediction from trials")]
    )
    assert "hunter2" in model.prompts[-1] and "log in with [redacted]" in stored and "hunter2" not in stored
