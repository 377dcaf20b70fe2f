"""Dollars, latency, and the objective "cheapest that is no worse"."""

import csv
import sqlite3
import tomllib

import numpy as np
import pytest
import tomli_w

from benchmarks.sealed import mean_of, no_worse, rate
from meta_harness.core.config.search import ObjectiveConfig
from meta_harness.errors import InputError
from meta_harness.evaluation.costs import Costs, Measured, judge
from meta_harness.evaluation.racing import _may_be_cheaper, _surely_above
from meta_harness.gate import run_gate
from meta_harness.release import NotBetterError
from meta_harness.scaffold.examples import create_example
from meta_harness.workspace import Workspace
from tests.support.apps import CLIENT, AppFolder
from tests.support.model_server import Fault, ModelServer
from tests.support.stored import Stored
from tests.support.workspaces import Folder

CHEAPEST = {"minimize": "cost_usd", "margin": 0.1}


def hosted(name, url, price):
    return {"provider": "openai", "name": name, "base_url": url, "price": {"input": price, "output": price}}


def costs(values, metric="cost_usd"):
    return Costs(metric, np.array(values, dtype=float)[:, None], np.zeros(len(values), dtype=np.intp))


def test_dollars_decide_the_frontier_and_the_margin_the_leader(tmp_path):
    def board(folder, objective):
        (tmp_path / folder).mkdir()
        stored = Stored(tmp_path / folder, search=["a"] * 10, objective=objective)
        # A cascade has the most tokens. The last two are free.
        for name, right, tokens, usd in (
            ("seed", 9, 100, 9),
            ("dear", 10, 100, 20),
            ("cascade", 8, 150, 3),
            ("wordy", 5, 90, 0),
            ("terse", 5, 40, 0),
        ):
            stored.add(name, origin="seed" if name == "seed" else "rules")
            stored.answer(name, "a" * right + "b" * (10 - right), tokens=tokens, cost_usd=usd)
        return stored

    assert board("plain", {}).sql("select candidate from frontier") == [
        (name,) for name in ("dear", "seed", "cascade", "terse")
    ]
    stored = board("cheapest", CHEAPEST)
    assert stored.sql("select candidate from frontier where no_worse") == [("cascade",), ("seed",), ("dear",)]
    assert stored.named("finalists", "candidate", incumbent="seed", count=3) == [("cascade",)]
    assert stored.named("new_finalist", "candidate", live=None) == [("cascade",)]
    assert stored.named("new_finalist", "candidate", live="cascade") == []


@pytest.mark.parametrize(
    ("lost", "usd", "tokens", "verdict"),
    [
        (0, (1, 3), (9, 5), "no worse"),
        (0, (0, 0), (5, 9), "no worse"),
        (0, (3, 3), (5, 9), "not cheaper"),
        (16, (1, 3), (5, 5), "cannot tell"),
        (60, (1, 3), (5, 5), "worse"),
    ],
)
def test_verdicts(lost, usd, tokens, verdict):
    scores = np.arange(200) >= lost, np.ones(200)
    own, other = (
        Measured(
            mean_of(1.0 * scores[side]), (costs([usd[side]] * 200), costs([tokens[side]] * 200, "tokens"))
        )
        for side in (0, 1)
    )
    found, change = judge(ObjectiveConfig(**CHEAPEST), own, other, 0.04)
    assert (found.verdict, change.cost_metric) == (verdict, "cost_usd" if any(usd) else "tokens")
    assert (found.samples_needed or 0) > 200 or verdict != "cannot tell"


def test_a_loss_at_the_margin_is_seldom_called_no_worse():
    assert rate(300, no_worse, 200, 0.05, 0.05, 0) <= 0.04 < 0.9 < rate(20, no_worse, 200, 0.05, 0, 0)


def test_racing_keeps_what_may_be_cheaper_and_drops_what_is_surely_slow():
    cascade = costs([1, 1, 1, 11] * 10)
    assert _may_be_cheaper(cascade, costs([10] * 40), 20)
    assert not _may_be_cheaper(cascade, cascade, 20)
    assert _surely_above(costs([1, 9] * 10, "latency_p95_s"), 0.95, 5)
    assert not _surely_above(costs([1] * 18 + [9] * 2, "latency_p95_s"), 0.95, 5)


def test_latency_is_the_models_own_time_and_survives_the_cache(tmp_path, model):
    folder = Folder(tmp_path / "workspace", model.url, search=3)
    bound = {"metric": "latency_p95_s", "max": 60}
    folder.configure(model={"concurrency": 1}, objective={"constraints": [bound]})
    model.script.append(Fault(429, headers={"retry-after": "0.2"}))
    body = """
    def solve(self, query):
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.model, [query + "?", query + "!"]))
        return {"label": self.model(query)}
    """
    preamble = "from concurrent.futures import ThreadPoolExecutor"
    folder.run_trials("first", body, preamble)

    def rewrite(change):
        with sqlite3.connect(folder.root / "store/calls.sqlite") as cache:
            cache.execute(f"update replies set reply = cast({change} as blob)")
        cache.close()

    assert folder.sql("select bool_and(duration_s > 0) from steps where kind = 'model'") == [(True,)]
    rewrite("json_set(cast(reply as text), '$.latency_s', 100)")
    paid = len(model.requests)
    row = folder.evaluate("again", body, preamble)
    assert 200 <= row["latency_p50_s"] <= row["latency_p95_s"] < 250
    assert (row["feasible"], len(model.requests)) == (False, paid)
    assert folder.sql("select distinct cardinality(metrics) from trials") == [(0,)]

    rewrite("json_remove(cast(reply as text), '$.latency_s')")
    with pytest.raises(InputError, match="without their times"):
        folder.run_trials("old", body, preamble)


def test_the_example_finds_a_cascade_and_releases_it(tmp_path):
    root = tmp_path / "cascade"
    create_example(root, "cascade", free=True)
    labels = {}
    for split in ("search", "test"):
        with (root / f"{split}.csv").open(encoding="utf-8") as file:
            labels |= {row["text"]: row["category"] for row in csv.DictReader(file)}

    def knows(prompt):
        return labels.get(prompt.rpartition("Text: ")[2].removesuffix("Label:").strip(), "yes")

    def guesses(prompt):
        return knows(prompt) if len(prompt) % 4 else "unsure"

    with ModelServer(knows) as large, ModelServer(guesses) as small:
        settings = tomllib.loads((root / "meta-harness.toml").read_text())
        settings |= {"model": hosted("large", large.url, 10), "sandbox": {"kind": "local"}}
        settings |= {"models": {"small": hosted("little", small.url, 1)}}
        (root / "meta-harness.toml").write_text(tomli_w.dumps(settings))
        workspace = Workspace(root)
        found = workspace.search(iterations=1)
        assert found.frontier["candidate"].to_list() == ["cascade_small_1", "on_small_1"]
        workspace.promote("few_shot")
        with pytest.raises(NotBetterError):
            workspace.promote(found.best)
        verdict = workspace.test().row(1, named=True)
        assert (verdict["candidate"], verdict["verdict"], verdict["margin"]) == (found.best, "no worse", 0.05)
        assert verdict["cost"] < 0.9 * verdict["incumbent_cost"]
        assert workspace.promote(found.best).candidate == found.best
        assert workspace.evaluate("by_hand.py").score == 1
    summary = (root / "view/summary.md").read_text()
    assert "large (model): $10 a million tokens in and $10 out; a call takes" in summary
    assert "Lower **cost_usd**" in (root / "view/INSTRUCTIONS.md").read_text()


def test_an_app_moves_to_a_cheaper_model_and_the_gate_refuses_the_way_back(tmp_path, model):
    app = AppFolder(tmp_path, model.url)
    objective = {
        "minimize": "cost_usd",
        "margin": 0.5,
        "constraints": [{"metric": "latency_p50_s", "max": 60}],
    }
    app.configure(model=hosted("scripted", model.url, 9), objective=objective, search={"candidates": 1})
    app.configure(models={"small": hosted("little", model.url, 1)})
    workspace = Workspace(app.root)
    assert workspace.search(iterations=1).best == "on_small_1"
    app.edit({"bot/client.py": CLIENT.replace("scripted", "little")})
    assert run_gate(workspace, "HEAD", workspace.observer).verdict == "no worse"
    app.commit()
    app.edit({"bot/client.py": CLIENT})
    gate = run_gate(workspace, "HEAD", workspace.observer)
    assert gate.failures == ["Its cost a 1,000 is higher, and it is not shown to be better."]
    assert "not cheaper, at a margin of 50 points" in gate.markdown
