"""What a trial records and how it is graded, through the real sandbox and a scripted model."""

import json

import pytest

from meta_harness.domains.classification import grade
from tests.support.workspaces import ANY_LATENCY, ASK, LABELS, oracle, rows, write_rows

PRICE = {"input": 1000, "output": 5000}
COUNTING = """
def freeze(self):
    self.log("seen", [[e.label, e.prediction] for e in self.examples])

def solve(self, query):
    return {"label": f"after {len(self.examples)}"}
"""


@pytest.mark.parametrize("mode", ["labels", "online by setting", "online by harness"])
def test_learning(folder, mode):
    if mode == "online by setting":
        folder.configure(task={"learning": "online"})
    folder.run_trials("counts", f"online = {mode == 'online by harness'}\n{COUNTING}")
    guesses = [None if mode == "labels" else f"after {n}" for n in range(6)]
    [(seen,)] = folder.sql("select output from steps where sample_id = 'learn' and input = 'seen'")
    assert json.loads(seen) == [[LABELS[n % 3], guess] for n, guess in enumerate(guesses)]
    train = folder.sql("select prediction from trials where split = 'train' order by 1")
    assert train == [(guess,) for guess in guesses if guess]
    assert folder.sql("select prediction, count(*) from trials where split = 'search' group by 1") == [
        ("after 6", 12)
    ]


def test_a_trace_holds_everything_and_a_cache_hit_gives_it_again_for_nothing(folder, model):
    folder.configure(model={"price": PRICE, "max_tokens": 8})
    body = """
    def retrieve(self, query, context):
        print("to out")
        print("to err", file=sys.stderr)
        self.log("mood", {"calm": True})
        return [Document(self.examples[0].input, label=self.examples[0].label, id=7)]

    def parse_output(self, raw):
        return {"label": {"billing": "billing", "login": "login"}[raw]}
    """
    first = folder.evaluate("first", body, "import sys")
    steps = folder.sql(
        "select kind, s.input, output from steps s join trials t using (trial_id) "
        "where t.input like 'search ticket 2 %'"
    )
    step = {kind: (given, made) for kind, given, made in steps}
    assert step["model"] == (step["build_context"][1], "shipping")
    assert step["model"][0] in model.prompts
    assert json.loads(step["retrieve"][1])[0]["text"] == "train ticket 0 about my invoice"
    assert (step["stdout"][1], step["stderr"][1]) == ("to out\n", "to err\n")
    assert (step["state"][0], json.loads(step["state"][1])) == ("mood", {"calm": True})
    assert "KeyError: 'shipping'" in step["traceback"][1]
    assert folder.sql(
        "select distinct error, error_site like 'parse_output:%' from trials where score = 0"
    ) == [("KeyError: 'shipping'", True)]
    totals = "select sum(input_tokens), sum(output_tokens), round(sum(cost_usd), 9) from "
    [(asked, answered, usd)] = spent = folder.sql(totals + "spend")
    assert usd == pytest.approx(asked / 1000 + answered / 200) and usd > 0
    assert folder.sql(totals + "trials") == folder.sql(totals + "steps") == spent

    second = folder.evaluate("second", body, "import sys  # another source, the same prompts")
    assert len(model.prompts) == 12
    assert folder.sql(totals + "spend") == spent
    assert {**second, "candidate": "first"} == first | ANY_LATENCY
    calls = (
        "select sample_id, input, output, cost_usd from steps where kind = 'model' and cached = ? order by 1"
    )
    assert folder.sql(calls, True) == folder.sql(calls, False) != []


@pytest.mark.parametrize(
    ("output", "targets", "status", "score"),
    [
        ({"label": ' "Billing." '}, ("billing",), "ok", 1),
        ({"label": ["billing"]}, ("billing",), "ok", 1),
        ({"label": "billing, login, shipping"}, ("billing",), "ok", 0),
        ({"label": list(LABELS)}, ("billing",), "ok", 0),
        ({"label": "not billing"}, ("billing",), "ok", 0),
        ({"label": "billing" + " " * 5000 + "login"}, ("billing",), "ok", 0),
        ({"label": ""}, ("billing",), "ok", 0),
        ({"label": []}, ("billing",), "ok", 0),
        ({"label": ["LOGIN", "billing", "login"]}, ("billing", "login"), "ok", 1),
        ({"label": ["billing"]}, ("billing", "login"), "ok", 0),
        ({"answer": "billing"}, ("billing",), "invalid_output", 0),
        ({"label": None}, ("billing",), "invalid_output", 0),
        ({"label": 0}, ("billing",), "invalid_output", 0),
        ({"label": ["billing", 1]}, ("billing",), "invalid_output", 0),
        ("billing", ("billing",), "invalid_output", 0),
    ],
)
def test_grading(output, targets, status, score):
    result = grade(output, targets, {label: label for label in LABELS})
    assert (result.status, result.score) == (status, score)
    assert bool(result.error) == (status != "ok")


def test_wrong_shapes_and_hedges_reach_the_failure_groups(folder):
    body = """
    def solve(self, query):
        shapes = [{"answer": "login"}, *({"label": x} for x in (3, ", ".join(self.labels), self.labels))]
        return shapes[int(query.split()[2]) % 4]
    """
    assert folder.evaluate("shapes", body)["score"] == 0
    assert folder.sql("select cause, sum(n) from failure_groups group by 1 order by 1") == [
        ("invalid_output", 6),
        ("label_outside_set", 3),
        ("wrong_label", 3),
    ]


@pytest.mark.parametrize(
    ("cell", "reading", "labels"),
    [("law; tax", {}, ["law; tax"]), ("law; tax|art", {"label_separator": "|"}, ["art", "law; tax"])],
)
def test_a_label_may_hold_the_mark_that_joins_labels(folder, cell, reading, labels):
    for split in ("train", "search", "test"):
        write_rows(folder.root / f"{split}.csv", [(f"{split} one", cell), (f"{split} two", "other")])
    folder.configure(task=reading)
    body = """
    def retrieve(self, query, context):
        return [Document("first", label=self.examples[0].label)]

    def solve(self, query):
        self.retrieve(query, {})
        return {"label": list(self.examples[0].labels)}
    """
    assert folder.evaluate("first", body)["score"] == 0.5
    assert folder.sql("select predictions, retrieved_labels from trials where score = 1") == [
        (labels, labels)
    ]


def test_a_candidate_reads_no_file_of_the_workspace_or_the_data(folder, tmp_path):
    outside = tmp_path / "elsewhere.csv"
    write_rows(outside, rows("test", 3))
    folder.configure(task={"test": str(outside)})
    names = ("search.csv", "meta-harness.toml", "store/format.json", "catalog.duckdb")
    paths = [outside, *(folder.root / name for name in names)]
    body = f"""
    def solve(self, query):
        for path in {[str(path) for path in paths]}:
            try:
                open(path, "rb").read()
                return {{"label": path}}
            except OSError:
                pass
        return {{"label": "none"}}
    """
    folder.run_trials("reads", body)
    assert all(path.exists() for path in paths)
    assert folder.sql("select distinct prediction from trials") == [("none",)]


def test_repeats_are_separate_draws_and_only_missing_ones_are_paid(folder, model):
    folder.run_trials("ask")
    model.reply = lambda prompt: "unknown"
    folder.configure(search={"repeats": 3})
    assert folder.sql("from leaderboard") == []
    result = folder.evaluate("ask")
    assert (result["score"], result["n"], len(model.prompts)) == (pytest.approx(1 / 3), 12, 36)


def test_asking_twice_in_one_trial_is_two_draws(folder, model):
    folder.run_trials("votes", "def solve(self, q):\n    return {'label': [self.model(q), self.model(q)]}")
    assert len(model.prompts) == 24


def test_datasets_weigh_the_same_and_a_partial_set_has_no_score(folder, model):
    folder.run_trials("ask", ASK)
    write_rows(folder.root / "more.csv", rows("more", 3))
    table = {"train": "train.csv", "search": "more.csv", "input": "text", "label": "category"}
    folder.configure(datasets={"more": table})
    assert folder.sql("select count(*) from trials") == [(12,)]
    assert folder.sql("from leaderboard") == folder.sql("from metrics") == []
    model.reply = lambda prompt: "unknown" if "more" in prompt else oracle(prompt)
    assert folder.evaluate("ask")["score"] == 0.5
    assert len(model.prompts) == 15


@pytest.mark.parametrize("body", ["def solve(:", "def learn(self, example):\n    1 / 0"])
def test_a_harness_that_cannot_load_or_learn_fails_every_sample(folder, body):
    result = folder.evaluate("broken", body)
    assert (result["score"], result["faults"]) == (0, 12)
    assert result["fault"].startswith("before solving: ")


@pytest.mark.parametrize("provider", ["anthropic", "local"])
def test_a_harness_that_calls_no_model_needs_no_key_and_no_download(folder, monkeypatch, provider):
    monkeypatch.setattr("meta_harness.models.client._open_provider", lambda _: pytest.fail("was opened"))
    folder.settings["model"] = {"provider": provider, "name": "absent"}
    folder.configure()
    assert folder.evaluate("fixed", "def solve(self, q):\n    return {'label': 'login'}")["faults"] == 0
