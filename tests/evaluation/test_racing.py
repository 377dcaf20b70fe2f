import math
import time

import numpy as np
import pytest

from benchmarks import racing
from meta_harness.core.config.model import BudgetConfig
from meta_harness.evaluation.forecast import Forecast, forecast_mean, should_drop
from meta_harness.evaluation.racing import cost_ratio, race_for
from meta_harness.store.ledger import Charge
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
        begun = race_for(run.results, run.results.candidate("bad"))
        assert race(run, "cheap", "n % 5 == 1", padding=0)[:2] == ("evaluated", 45)
        assert race(run, "good")[:2] == ("evaluated", 45)
        assert run.pending() == []
        ranked = run.results.analysis.rows("select candidate from leaderboard")
        assert [row["candidate"] for row in ranked] == ["good", "ask", "cheap"]
        assert len(run.results.analysis.rows("from steps where candidate = 'bad' and kind = 'model'")) == 20

        # A rival that is dropped during a race eliminates nobody.
        assert begun.verdict(0) == reason
        row = {"candidate": "ask", "version": run.results.candidate("ask").version}
        run.results.store.append("drops", [row | {"at": 1, "is_undone": False}])
        assert begun.verdict(0) is None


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


def pay_proposer(run, usd):
    run.budget.ledger.record(Charge(time.time(), "run", 1, "proposer", None, None, "large", 900, 100, usd))
    run.evaluator.store_charges()


def test_a_dear_proposal_is_finished_and_later_spending_does_not_change_a_race(folder):
    folder.configure(model={"price": {"input": 1, "output": 1}})
    with folder.open() as run:
        seed(run)
        pay_proposer(run, 0.0001)
        propose(run, "early", "False", padding=20)
        pay_proposer(run, 1)
    with folder.open() as run:
        run.evaluate("early")
        assert outcome(run, "early")[:2] == ("eliminated", 20)
        assert race(run, "dear", "False")[:2] == ("evaluated", 45)
        [cost] = run.results.analysis.named("proposal_cost", candidate="dear")
        assert cost == pytest.approx({"usd": 0.50005, "calls": 1, "tokens": 1000, "seconds": 0})


def used(usd=0, calls=0, tokens=0, seconds=0):
    return {"usd": usd, "calls": calls, "tokens": tokens, "seconds": seconds}


@pytest.mark.parametrize(
    ("proposal", "evaluation", "caps", "origin", "ratio"),
    [
        (used(1, 30, 9000, 60), used(0.05, 300, 90_000, 600), {}, "claude", 20),
        (used(1, 30, 9000, 60), used(0.05, 300, 90_000, 600), {"tokens": 10**6}, "claude", 0.1),
        (used(1, 30, 9000, 60), used(0.05, 300, 90_000, 30), {"time_s": 600}, "claude", 2),
        (used(1, 30, 9000, 60), used(0, 300, 90_000, 3000), {}, "claude", 0.02),
        (used(1, 30, 9000, 60), used(0, 300, 90_000, 3), {}, "claude", 20),
        (used(0, 30, 9000, 60), used(0, 300, 90_000, 3), {}, "claude", 0.1),
        (used(0, 30, 9000, 60), used(seconds=3), {}, "claude", math.inf),
        (used(seconds=600), used(1, 300, 90_000, 30), {}, "command", 20),
        (used(seconds=1), used(seconds=3), {}, "rules", 0),
    ],
)
def test_costs_are_compared_in_what_is_scarce(proposal, evaluation, caps, origin, ratio):
    assert cost_ratio(proposal, evaluation, BudgetConfig(**caps), origin) == pytest.approx(ratio)


def test_a_near_miss_gets_one_more_stage():
    hopeful, near, far = (Forecast(gap, 0.05, 0.9) for gap in (-0.05, -0.11, -0.2))
    assert not should_drop(near, None, 0)
    assert not should_drop(near, hopeful, 0)
    assert not should_drop(hopeful, near, 0)
    assert should_drop(near, near, 0)
    assert not should_drop(near, near, 4)
    assert should_drop(far, None, 4)
    assert not should_drop(far, far, 9)


def test_many_races_at_once_are_forecast_as_each_alone():
    own, theirs, ease = np.random.default_rng(0).random((3, 4, 50))
    together, alone = forecast_mean(own[:, :20], theirs, ease), forecast_mean(own[2, :20], theirs[2], ease[2])
    assert (together.gap[2], together.error[2]) == pytest.approx((alone.gap, alone.error))


@pytest.mark.parametrize("edits", racing.EDITS)
def test_racing_ends_higher_at_equal_dollars_and_about_level_at_equal_proposals(edits):
    [gains] = racing.measure(racing.Regime(edits, 0.8, 200), (0,), searches=150, seed=0)
    assert gains.at_dollars.mean() > 0
    assert gains.at_proposals.mean() > -0.15
    assert gains.evaluated.mean() < 0.9
