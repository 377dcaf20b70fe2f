import pytest

from meta_harness.errors import BudgetExhaustedError, InputError, MetaHarnessError
from tests.support.custom import Desk
from tests.support.model_server import ModelServer
from tests.support.workspaces import ASK


@pytest.fixture
def other():
    with ModelServer(reply=lambda prompt: "billing") as server:
        price = {"input": 1000, "output": 1000}
        server.table = {"provider": "openai", "name": "small", "base_url": server.url, "price": price}
        yield server


def test_the_frontier_is_scored_apart_and_once(folder, other):
    folder.run_trials("ask")
    before = [folder.sql(f"from {view}") for view in ("leaderboard", "trials order by trial_id")]
    folder.configure(transfer={"cheap": other.table})
    first = folder.json("transfer")
    own, moved = first["results"]
    assert (own["transfer"], own["score"], moved["transfer"], moved["n"]) == (None, 1, "cheap", 12)
    assert moved["low"] < moved["score"] == pytest.approx(1 / 3) and moved["score"] < moved["high"]
    [(check_usd,)] = folder.sql("select cost_usd from spend where role = 'check'")
    assert first["spent_usd"] == pytest.approx(12 * moved["cost_usd"] + check_usd) and moved["tokens"] > 0
    assert "cheap: small" in folder.invoke("transfer").stdout
    assert len(other.prompts) == 1 + 12 and all("search ticket" in prompt for prompt in other.prompts[1:])
    assert [folder.sql(f"from {view}") for view in ("leaderboard", "trials order by trial_id")] == before
    assert folder.sql("select transfer, model, candidate from transfers") == [("cheap", "small", "ask")]
    folder.write("ask", ASK + "# edited")
    assert folder.sql("from transfers") == []


def test_all_models_share_one_budget(folder, other):
    folder.configure(transfer={"a": other.table, "b": {**other.table, "name": "large"}})
    with folder.open() as run:
        (row,) = run.transfer(["ask.py"], ["a"])
    # Enough for one model and the hold on a call, but not for two.
    limits = {"max_tokens": 4, "concurrency": 1}
    tables = {name: {**other.table, **limits, "name": name} for name in "abcdefgh"}
    folder.configure(transfer=tables, budget={"usd": 5 * 12 * row["cost_usd"]})
    with folder.open() as run, pytest.raises(BudgetExhaustedError):
        run.transfer(["ask.py"])
    assert 1 <= len(folder.sql("from transfers where model <> 'small'")) <= 5
    assert folder.sql("from leaderboard") == []


def test_mistakes_are_found_before_anything_is_spent(folder, other):
    with folder.open() as run, pytest.raises(InputError, match=r"\[transfer.NAME\]"):
        run.transfer()
    folder.configure(transfer={"a": other.table, "b": {**other.table, "api_key_env": "NO_SUCH_VARIABLE"}})
    with folder.open() as run:
        for arguments, message in [((), "empty"), ((["ask.py"], ["c"]), "a, b"), ((["ask.py"],), "NO_SUCH")]:
            with pytest.raises(MetaHarnessError, match=message):
                run.transfer(*arguments)
    assert not other.requests


def test_the_judge_stays_the_same(tmp_path, model, other):
    model.reply = lambda prompt: "4"
    desk = Desk(tmp_path / "desk", model.url, [{"q": "Hello"}], scorer="judge", rubric="Be warm.")
    desk.configure(transfer={"cheap": other.table})
    with desk.open() as run:
        assert [row["score"] for row in run.transfer(["zero_shot"])] == [1]
    assert len(other.prompts) == 2 and "Be warm." in model.prompts[1]
