"""A fault of the provider never becomes a score; a fault of the candidate never leaves the denominator."""

import subprocess

import pytest

from meta_harness.errors import BudgetExhaustedError, IncompleteError, InputError, ProviderRefusedError
from meta_harness.evaluation import scheduler
from tests.support.model_server import DROP, GARBLE, Fault
from tests.support.workspaces import ANY_LATENCY, Folder, oracle

FINAL = Fault(500, headers={"x-should-retry": "false"})
CATCHES = """
def solve(self, query):
    try:
        return {"label": self.model(query)}
    except BaseException:
        return {"label": "billing"}
"""
LEARNS = f"\ndef learn(self, example):\n    self.model('note ' + example.input)\n{CATCHES}"
TRIALS = "select sample_id, prediction, score, status, calls, input_tokens from trials order by 1"


def test_one_failed_call_in_ten_changes_no_score(tmp_path, model):
    model.reply = lambda prompt: oracle(prompt) if "7" not in prompt else "unknown"
    clean, faulty = (Folder(tmp_path / name, model.url, search=300) for name in ("clean", "faulty"))
    expected = clean.evaluate("ask")
    model.fault_rate, model.faults = 0.1, (429, 500, 529, DROP)
    faulty.configure(model={"concurrency": 16})
    assert faulty.evaluate("ask") == expected | ANY_LATENCY
    assert len(model.requests) > 615 and 0.7 < expected["score"] < 0.9
    assert faulty.sql(TRIALS) == clean.sql(TRIALS)
    assert faulty.sql("select sum(calls) from spend") == [(300,)]


@pytest.mark.parametrize("fault", [429, 503, DROP, GARBLE])
def test_an_outage_is_neither_scored_nor_cached_even_if_the_harness_catches_it(folder, model, fault):
    folder.configure(model={"outage_s": 0.2})
    model.script.extend([None] * 5)
    model.fault_rate, model.faults = 1, (fault,)
    with pytest.raises(IncompleteError, match="7 of its samples are pending"):
        folder.run_trials("catches", CATCHES)
    assert folder.sql("select count(*), min(score) from trials") == [(5, 1)]
    assert folder.sql("select status from candidates") == [("pending",)]
    assert folder.sql("from leaderboard") == []
    model.fault_rate = 0
    folder.configure(model={"outage_s": 60})
    assert folder.evaluate("catches")["score"] == 1
    assert len(model.prompts) == 12


def test_a_call_that_fails_for_a_while_is_tried_again_at_the_end(folder, model):
    model.script.extend([None, FINAL])
    result = folder.evaluate("catches", CATCHES)
    assert (result["score"], result["n"]) == (1, 12)
    assert folder.sql("from set_aside") == []


@pytest.mark.parametrize("online", [False, True])
def test_an_outage_while_learning_stores_nothing_and_resumes(folder, model, online):
    model.script.extend([None, None, FINAL, FINAL])
    with pytest.raises(IncompleteError, match="could not finish learning"):
        folder.run_trials("learns", f"online = {online}{LEARNS}")
    assert folder.sql("from stored_trials") == []
    assert folder.evaluate("learns")["score"] == 1
    assert len(model.prompts) == len(set(model.prompts)) == 18 + 6 * online


@pytest.mark.parametrize("online", [False, True])
def test_a_train_row_whose_call_always_fails_is_left_out(folder, model, online):
    model.reply = lambda prompt: FINAL if "train ticket 2 " in prompt else oracle(prompt)
    result = folder.evaluate("learns", f"online = {online}{LEARNS}")
    assert (result["score"], result["n"]) == (1, 12)
    assert sum(prompt.startswith("note") for prompt in model.prompts) == 5
    [(text,)] = folder.sql("select input from set_aside join samples using (sample_id)")
    assert text.startswith("train ticket 2 ")


def test_a_low_limit_on_open_files_lowers_the_concurrency_and_says_so(folder):
    folder.configure(model={"concurrency": 256})
    for flag, is_lowered in (("-n", True), ("-Sn", False)):
        folder.write("ask", f"# {flag}{CATCHES}")
        command = ["bash", "-c", f'ulimit {flag} 256 && exec "$@"', "-", *folder.command("eval", "ask.py")]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert ("64 trials at once, not 256" in done.stderr) == is_lowered
        assert "100.0% of 12" in done.stdout


@pytest.mark.parametrize(
    ("fault", "answered"),
    [(401, 0), (401, 9), (402, 9), (Fault(404, "The model was retired", "model_not_found"), 0), (410, 9)],
)
def test_a_bad_key_or_retired_model_stops_at_once_and_scores_nothing(tmp_path, model, fault, answered):
    folder = Folder(tmp_path / "many", model.url, search=300)
    model.script.extend([None] * answered)
    model.fault_rate, model.faults = 1, (fault,)
    with pytest.raises(ProviderRefusedError):
        folder.run_trials("catches", CATCHES)
    assert len(model.requests) <= answered + 4
    assert folder.sql("from trials where score < 1") == folder.sql("from leaderboard") == []


def test_a_missing_key_stops_the_first_call(folder, model):
    folder.configure(model={"api_key_env": "META_HARNESS_ABSENT_KEY"})
    with pytest.raises((InputError, ProviderRefusedError), match="META_HARNESS_ABSENT_KEY"):
        folder.run_trials("catches", CATCHES)
    assert folder.sql("from trials") == model.requests == []


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("raise ValueError('no')", "error", "ValueError"),
        ("os._exit(0)", "error", "exited"),
        ("return None", "invalid_output", "dict"),
        ("time.sleep(600)", "timeout", "more than 1 s"),
        ("[self.model('again') for _ in range(9)]", "timeout", "more than 3 requests"),
        ("self.model('word ' * 5000)", "error", "context window"),
    ],
)
def test_its_own_faults_score_zero_and_stay_in_the_denominator(folder, model, fault, status, words):
    """Nine of twelve are right. Faults on two of the three others may not make that nine of ten."""
    model.context_tokens = 2000
    model.reply = lambda prompt: "unknown" if prompt.split()[2:3] in (["0"], ["1"], ["2"]) else oracle(prompt)
    folder.configure(sandbox={"max_requests": 3, "timeout_s": 1 if "sleep" in fault else 300})
    body = f"""
    def solve(self, query):
        if query.split()[2] in ("0", "1"):
            {fault}
        return {{"label": self.model(query)}}
    """
    result = folder.evaluate("faulty", body, "import os, time")
    assert (result["score"], result["n"], result["faults"]) == (0.75, 12, 2)
    assert words in result["fault"]
    assert folder.sql("select distinct status, score from trials where status <> 'ok'") == [(status, 0)]
    assert folder.sql("select value from metrics where metric = 'macro_recall'") == [(0.75,)]


def test_waiting_for_the_provider_is_not_the_candidates_time(folder, model):
    folder.configure(sandbox={"timeout_s": 1})
    model.script.append(Fault(429, headers={"retry-after": "1.5"}))
    assert folder.evaluate("ask")["score"] == 1


@pytest.mark.parametrize("per_iteration", [False, True])
@pytest.mark.parametrize(("cap", "amount"), [("usd", 0.5), ("tokens", 500), ("time_s", 0.3)])
def test_a_budget_stop_keeps_what_was_paid_for_and_resumes(tmp_path, model, cap, amount, per_iteration):
    folder = Folder(tmp_path / "many", model.url, search=60)
    model.latency_s = 0.05 * (cap == "time_s")
    folder.configure(model={"price": {"input": 1000, "output": 1000}, "max_tokens": 8})
    folder.configure(budget={f"iteration_{cap}" if per_iteration else cap: amount})
    with pytest.raises(BudgetExhaustedError) as stop, folder.open() as run:
        candidate = run.results.resolve("ask.py")
        run.budget.begin_iteration(1)
        run.loop.wait(run.evaluator.evaluate(candidate))
    assert stop.value.scope == ("iteration" if per_iteration else "search")
    if cap != "time_s":
        assert 0 < getattr(run.budget, f"spent_{cap}") <= amount
    assert folder.sql("select count(*) from trials") == [(len(model.prompts),)]
    assert folder.sql("from leaderboard") == []
    model.latency_s, folder.settings["budget"] = 0, {}
    folder.configure()
    assert folder.evaluate("ask")["score"] == 1
    assert folder.sql("select sum(calls) from spend") == [(len(model.requests),)] == [(60,)]


def test_a_budget_stop_waits_for_slow_replies(folder, model, monkeypatch):
    monkeypatch.setattr(scheduler, "_FINISH_AFTER_BUDGET_S", 1.0)
    model.latency_s = 2.5
    folder.configure(budget={"tokens": 3000}, model={"max_tokens": 8})
    body = """
    def solve(self, query):
        if query.split()[2] == "3":
            time.sleep(0.5)
            query *= 1000
        return {"label": self.model(query)}
    """
    with pytest.raises(BudgetExhaustedError):
        folder.run_trials("slow", body, "import time")
    assert folder.sql("select count(*) from charges") == [(len(model.requests),)] != [(0,)]
    assert folder.sql("select count(*) from trials") != [(0,)]
