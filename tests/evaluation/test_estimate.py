import re
from itertools import pairwise

import pytest

from meta_harness.estimate import estimate
from meta_harness.serving.labels import Label, add_labels
from meta_harness.workspace import Workspace
from tests.support.billing_server import BillingServer
from tests.support.custom import Desk
from tests.support.workspaces import Folder, write_rows

PRICE = {"input": 100, "output": 100}


def most_usd(folder, more):
    with folder.open() as run:
        return sum(item.high_usd for item in estimate(run, run.plan(more=more)))


def spent_usd(folder):
    return folder.sql("select sum(cost_usd) from spend")[0][0]


def test_the_judge_is_part_of_what_proposals_will_cost(tmp_path, model):
    model.reply = lambda prompt: re.search(r"GRADE-\w{12}", prompt)[0] + ": 3"
    desk = Desk(tmp_path / "desk", model.url, [{"q": "Say hello"}], scorer="judge", rubric="Be warm.")
    desk.configure(model={"price": PRICE}, proposer={"kind": "rules"}, search={"seeds": ["echo.py"]})
    desk.run_trials("echo")
    # Two proposals and a merge.
    assert most_usd(desk, more=1) == pytest.approx(3 * spent_usd(desk)) != 0


def test_labels_that_are_about_to_join_cost_a_new_evaluation(folder):
    folder.configure(model={"price": PRICE})
    folder.run_trials("ask")
    assert most_usd(folder, more=0) == 0
    add_labels(Workspace(folder.root), [Label("login", "another password", split="train")])
    assert most_usd(folder, more=0) == pytest.approx(spent_usd(folder)) != 0


def test_the_range_holds_a_bill_that_caching_has_lowered(tmp_path):
    documents = [f"Handbook {number}.\n" + "Each rule holds for all staff.\n" * 400 for number in range(2)]
    with BillingServer(lambda prompt: "login") as server:
        folder = Folder(tmp_path / "documents", server.url)
        folder.configure(model={"provider": "anthropic", "name": "claude-haiku-5-5"})
        asked = [(f"{documents[number % 2]}Question {number}", "login") for number in range(24)]
        write_rows(folder.root / "search.csv", asked)
        with folder.open() as run:
            [item] = estimate(run, run.plan(more=0))
        folder.run_trials("ask")
    [(listed,)] = folder.sql("select sum(cost_usd) from trials")
    assert item.low_usd <= server.usd == pytest.approx(spent_usd(folder)) and server.usd < listed / 3
    assert server.usd <= item.likely_usd < item.high_usd and listed <= item.high_usd
    # Each document's questions ran together.
    seen = ["Handbook 0" in prompt for prompt in server.prompts if "Handbook" in prompt]
    assert sum(a != b for a, b in pairwise(seen)) < 8


def test_an_agent_is_estimated_from_its_price(folder):
    def proposer(model):
        folder.configure(proposer={"kind": "agent", "model": model, "base_url": "http://127.0.0.1:9"})
        with folder.open() as run:
            return estimate(run, run.plan(more=1))[-1]

    dear, cheap = proposer("claude-opus-5-6"), proposer("claude-haiku-5-5")
    assert 0 < cheap.low_usd < dear.low_usd < cheap.high_usd < 1 and dear.high_usd == 4
    assert 2 * dear.low_usd < dear.likely_usd < 10 * dear.low_usd
