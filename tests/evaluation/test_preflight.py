"""Every model is tried once before a search pays for anything, and never if it pays for nothing."""

import pytest

from meta_harness.errors import ProviderRefusedError
from tests.support.custom import Desk
from tests.support.model_server import ModelServer

CALLS = "select role, model, calls from spend order by all"


@pytest.fixture
def other(monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "right")
    with ModelServer(api_key="right") as server:
        yield server


def score_seeds(folder):
    with folder.open() as run:
        run.plan(1).check()
        for name in run.pending():
            run.evaluate(name)


def test_the_proposer_is_checked_before_the_seeds_and_only_if_they_cost(folder, model, other, monkeypatch):
    folder.configure(proposer={"kind": "claude", "base_url": other.anthropic_url, "api_key_env": "OTHER_KEY"})
    other.api_key = "another"
    with pytest.raises(
        ProviderRefusedError, match=r"claude-opus-5-6 of \[proposer\].*\[proposer\] api_key_env"
    ):
        score_seeds(folder)
    assert len(model.requests) == len(other.requests) == 1
    other.api_key = "right"
    score_seeds(folder)
    assert folder.sql("select count(*) from leaderboard") == [(1,)]
    assert (len(model.requests), len(other.requests)) == (14, 2)
    assert other.requests[-1]["max_tokens"] < 100
    folder.configure(model={"price": {"input": 1, "output": 1}})
    score_seeds(folder)
    assert folder.sql("select cost_usd > 0 from leaderboard") == [(True,)]
    assert (len(model.requests), len(other.requests)) == (14, 2)


def test_the_judge_is_checked_before_the_model_is_paid(tmp_path, model, other):
    judge = {"provider": "openai", "name": "critic", "base_url": other.url}
    desk = Desk(tmp_path / "desk", model.url, [{"q": "a"}], scorer="judge", rubric="Be warm.", judge=judge)
    desk.write("echo", "def solve(self, query):\n    return self.model(query)")
    with pytest.raises(ProviderRefusedError, match=r"critic of \[custom.judge\]"):
        score_seeds(desk)
    assert desk.sql(CALLS) == [("check", "scripted", 1)]


def test_the_last_transfer_model_is_checked_before_the_first_is_paid(folder, model, other):
    tables = {"a": model.url, "b": other.url}
    folder.configure(
        transfer={n: {"provider": "openai", "name": n, "base_url": url} for n, url in tables.items()}
    )
    with folder.open() as run, pytest.raises(ProviderRefusedError, match=r"\[transfer.b\]"):
        run.transfer(["ask.py"])
    assert folder.sql(CALLS) == [("check", "a", 1)]
