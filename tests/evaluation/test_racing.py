import pytest

from meta_harness.evaluation.racing import race_for
from tests.support.contests import contestant, propose
from tests.support.workspaces import Folder, rows, write_rows


@pytest.fixture
def folder(tmp_path, model):
    """Three stages, ending at 20, 30 and 45 samples, and a seed that gets four in five right."""
    folder = Folder(tmp_path / "workspace", model.url, search=45)
    folder.write("ask", contestant("n % 5", padding=20))
    return folder


def seed(run):
    for name in run.pending():
        run.evaluate(name)


def outcome(run, name):
    query = (
        "select status, trials, reason from candidates join coverage using (candidate) where candidate = ?"
    )
    return run.results.analysis.connection.execute(query, [name]).fetchone()


def race(run, name, right="True", padding=20):
    propose(run, name, right, padding)
    run.evaluate(name)
    return outcome(run, name)


def test_the_bad_are_dropped_but_not_the_cheap_or_the_good(folder):
    with folder.open() as run:
        seed(run)
        status, trials, reason = race(run, "bad", "n % 5 == 1")
        assert (status, trials) == ("eliminated", 20)
        assert reason.startswith("after 20 of 45 samples, it trailed ask")
        assert race(run, "cheap", "n % 5 == 1", padding=0)[:2] == ("evaluated", 45)
        assert race(run, "good")[:2] == ("evaluated", 45)
        assert run.pending() == []
        ranked = run.results.analysis.rows("select candidate from leaderboard")
        assert [row["candidate"] for row in ranked] == ["good", "ask", "cheap"]
        assert len(run.results.analysis.rows("from steps where candidate = 'bad' and kind = 'model'")) == 20


def test_a_macro_objective_over_two_datasets_with_a_constraint(folder):
    write_rows(folder.root / "more.csv", rows("more", 15))
    folder.configure(
        datasets={"more": {"train": "train.csv", "search": "more.csv", "input": "text", "label": "category"}},
        objective={"metric": "f1", "constraints": [{"metric": "tokens", "max": 200}]},
    )
    with folder.open() as run:
        seed(run)
        assert race(run, "bad", "False")[:2] == ("eliminated", 20)
        status, trials, reason = race(run, "dear", padding=300)
        assert (status, trials) == ("eliminated", 20)
        assert "could not meet the bound of 200" in reason
        assert race(run, "good")[:2] == ("evaluated", 60)


def test_a_resumed_race_ends_as_an_unbroken_one(folder):
    with folder.open() as run:
        seed(run)
        unbroken = race(run, "unbroken", "n % 5 == 1")
        candidate = propose(run, "resumed", "n % 5 == 1", padding=20)
        cut = race_for(run.results, candidate)
        cut.stages = [cut.stages[0][:7]]
        run.loop.wait(run.evaluator.evaluate(candidate, race=cut))
        assert outcome(run, "resumed")[:2] == ("pending", 7)
    with folder.open() as run:
        run.evaluate("resumed")
        assert outcome(run, "resumed") == unbroken
