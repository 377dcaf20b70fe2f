"""Whole searches: resumed, killed and estimated."""

import json
import re

import pytest

from benchmarks import crashes
from meta_harness.analysis.formatting import result_line
from meta_harness.records import Candidate, Tree
from tests.support.workspaces import ASK, harness

FIXED = "def solve(self, query):\n    return {'label': 'login'}"


def test_four_kills_change_nothing(tmp_path, prefect_env):
    figures = crashes.measure(tmp_path, prefect_env, kills=4, iterations=1)
    assert sum(figures["kills"].values()) == 4
    assert figures["calls_a_search"] > 90


def test_a_resume_after_failed_proposals_goes_on_and_does_not_pay_for_the_seed(folder, model, in_process):
    folder.write("ask", "def solve(self, query):\n    return {'label': self.model(query + ' parcel')}")
    folder.configure(proposer={"kind": "command", "command": ["false"]})
    assert "proposer failed" in folder.invoke("search", "--iterations", 1, status=1).stderr
    # With no cache to hide it, evaluating the seed again would show as calls.
    for path in (folder.root / "store").glob("calls.sqlite*"):
        path.unlink()
    script = 'mkdir -p proposals/plain; cd proposals/plain; echo "$0" > harness.py; echo "$1" > proposal.json'
    described = json.dumps({"parent": "ask", "hypothesis": "The added word misleads the model."})
    folder.configure(proposer={"command": ["sh", "-c", script, harness(ASK), described]})
    said = folder.invoke("search", "--iterations", 1).stderr
    assert folder.sql("select status from iterations") == [("failed",), ("proposed",)]
    assert folder.sql("select sum(calls) from spend where candidate = 'ask'") == [(12,)]
    assert sum("ticket" in prompt for prompt in model.prompts) == 24
    assert "+66.7 points" in said


def test_each_new_best_reports_its_gain_over_its_parent(folder):
    folder.run_trials("fixed", FIXED)
    two = "def solve(self, query):\n    return {'label': 'login' if 'password' in query else 'billing'}"
    with folder.open() as run:
        for number, (name, body, parent) in enumerate([("two", two, "fixed"), ("all", ASK, "two")], 1):
            run.results.register(
                [(Candidate(name, Tree.of(harness(body)), parent, origin="rules", iteration=number), None)]
            )
            run.evaluate(name)
            assert "+33.3 points" in result_line(run.results.analysis, name)
        best = [row["best_score"] for row in run.results.analysis.named("progress") if row["advanced"]]
    assert best == pytest.approx([2 / 3, 1])
    assert folder.sql("select round(gain, 3), fixed, broke from effects") == [(0.333, 4, 0)] * 2


@pytest.mark.parametrize("iterations", [0, 2])
def test_a_dry_run_calls_no_model_and_its_range_holds_the_real_cost(tmp_path, model, prefect_env, iterations):
    model.reply = crashes.reply
    folder = crashes.make_folder(tmp_path / "estimated", model, iterations, None)
    said = folder.invoke("search", "--dry-run").stdout
    low, high = map(float, re.search(r"Estimated cost: \$([\d.]+) to \$([\d.]+\d)", said).groups())
    assert model.requests == folder.sql("from stored_trials") == folder.sql("from spend") == []
    crashes.Search(folder, prefect_env).finish()
    [(spent,)] = folder.sql("select sum(cost_usd) from spend")
    assert 0 < low <= spent <= high
    # A merge may never be tried, so it adds to the high end alone.
    merges = sum(map(float, re.findall(r"merges +\$[\d.]+ +\$([\d.]+)", said)))
    assert high - merges < 30 * low
