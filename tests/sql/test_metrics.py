from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from meta_harness.core.config.search import Constraint, ObjectiveConfig
from meta_harness.evaluation.statistics import load_terms
from tests.support.stored import CRASH, Stored

TARGETS = st.lists(st.sampled_from(["a", "b", "c", "a b", "b c"]), min_size=1, max_size=6)
ANSWERS = st.sampled_from(["a", "b", "c", "a b", "a b c", "z", "", CRASH])


def by_hand(pairs):
    """The metrics of (right labels, predicted labels) pairs. A crash, None, is a wrong guess at each."""
    guesses = [right if said is None else said for right, said in pairs]
    pairs = [(right, said or set()) for right, said in pairs]

    def ratios(labels):
        hits = sum(len(right & said & labels) for right, said in pairs)
        precision = hits / max(1, sum(len(guess & labels) for guess in guesses))
        recall = hits / sum(len(right & labels) for right, _ in pairs)
        f1 = 2 * precision * recall / (precision + recall) if hits else 0
        return {"precision": precision, "recall": recall, "f1": f1}

    each = {label: ratios({label}) for right, _ in pairs for label in right}
    found = {"accuracy": mean(right == said for right, said in pairs)}
    for name, value in ratios(set("abcz")).items():
        found[f"micro_{name}"] = value
        found[f"macro_{name}"] = mean(values[name] for values in each.values())
        found |= {f"{name}:{label}": values[name] for label, values in each.items()}
    return found


@settings(max_examples=10)
@given(st.dictionaries(st.sampled_from(["main", "more"]), TARGETS, min_size=1), st.integers(1, 2), st.data())
def test_views_and_terms_equal_the_definitions(tmp_path_factory, datasets, repeats, data):
    stored = Stored(tmp_path_factory.mktemp("store"), search=datasets, repeats=repeats)
    samples = stored.samples["search"]
    stored.add("x")
    pairs = {name: [] for name in datasets}
    for repeat in range(repeats):
        answers = [data.draw(ANSWERS) for _ in samples]
        stored.answer("x", answers, repeat=repeat)
        for sample, answer in zip(samples, answers, strict=True):
            said = None if answer is CRASH else set(answer.split())
            pairs[sample["dataset"]].append((set(sample["targets"]), said))
    tables = [by_hand(rows) for rows in pairs.values()]
    expected = {name: mean(t[name] for t in tables if name in t) for table in tables for name in table}

    rows = stored.sql("select metric, value, low, high from metrics where low is not null")
    assert {metric: value for metric, value, *_ in rows} == pytest.approx(expected)
    assert all(0 <= low <= value + 1e-9 and value - 1e-9 <= high <= 1 for _, value, low, high in rows)
    ids = [sample["sample_id"] for sample in samples]
    for metric in ("macro_f1", *data.draw(st.permutations(sorted(expected)))[:2]):
        terms = load_terms(stored.analysis, ["x"], "search", metric, ids)["x"]
        assert terms.value == pytest.approx(expected[metric])


def test_errors_stay_in_the_denominator_and_repeats_do_not_narrow_the_interval(tmp_path):
    stored = Stored(tmp_path, search=["a"] * 100, repeats=2)
    answers = ["a"] * 80 + ["b"] * 10 + [CRASH] * 5 + [{"status": "timeout"}] * 5
    stored.add("x", answers)
    assert stored.sql("from leaderboard") == []
    stored.answer("x", answers, repeat=1)
    wilson = pytest.approx((0.8, 0.7112, 0.8666, 100), abs=1e-4)
    assert stored.sql("select score, low, high, n from leaderboard") == [wilson]


def test_timing_out_on_hard_samples_does_not_raise_precision(tmp_path):
    stored = Stored(tmp_path, search=["a", "a", "b", "b"])
    stored.add("guesses", ["a", "b", "b", "a"])
    stored.add("stalls", ["a", {"status": "timeout"}, "b", {"status": "timeout"}])
    rows = stored.sql("select distinct value from metrics where regexp_matches(metric, 'precision|f1')")
    assert rows == [(0.5,)]


def test_a_crash_does_not_raise_a_scorers_measure(tmp_path):
    stored = Stored(tmp_path, search=["a", "a"], objective={"metric": "overlap"}, labels="")
    stored.add("half", [{"prediction": "a", "metrics": {"overlap": 0.8}}, CRASH])
    stored.add("none", [CRASH, CRASH])
    assert stored.sql("select candidate, score from leaderboard") == [("half", 0.4), ("none", 0)]
    assert (
        load_terms(stored.analysis, ["half"], "search", "overlap", ["search0", "search1"])["half"].value
        == 0.4
    )


def test_no_average_is_taken_over_some_of_the_datasets(tmp_path):
    stored = Stored(tmp_path, search={"main": ["a", "b"], "more": ["a"]})
    stored.add("x", ["a", "b"])
    assert stored.sql("from metrics") == stored.sql("from dataset_metrics") == []


def test_most_precision_within_bounds_on_recall_and_tokens(tmp_path):
    bounds = [{"metric": "recall:a", "max_drop": 0.05}, {"metric": "tokens", "max": 2000}]
    objective = {"metric": "precision:a", "constraints": bounds}
    stored = Stored(tmp_path, search=["a"] * 20 + ["b"] * 4, test=["a", "b"], objective=objective)
    stored.add("dear_seed", ["a"] * 10 + ["b"] * 10 + ["a"] * 2 + ["b"] * 2, origin="seed", tokens=200)
    stored.add("seed", ["a"] * 24, origin="seed", tokens=100)
    stored.add("on_the_bounds", ["a"] * 19 + ["b"] * 4 + ["a"], tokens=2000)
    stored.add("timid", ["a"] * 18 + ["b"] * 6, tokens=100)
    stored.add("dear", ["a"] * 20 + ["b"] * 4, tokens=2001)
    assert sorted(stored.sql("from constraints")) == [("recall:a", 0.95, None), ("tokens", None, 2000)]
    assert stored.sql("select candidate from frontier") == [("on_the_bounds",), ("seed",)]
    assert stored.named("overview", "status")[2:] == [("breaks a constraint",)] * 3
    stored.answer("seed", "ab", split="test")
    stored.answer("timid", "bb", split="test")
    broken = stored.named("broken_constraints", "metric value", candidate="timid", incumbent="seed")
    assert broken == [("recall:a", 0)]


def test_plain_names_mean_macro_averages():
    objective = ObjectiveConfig(metric="precision", constraints=[{"metric": "recall", "max_drop": 0.05}])
    assert (objective.metric, objective.constraints[0].metric) == ("macro_precision", "macro_recall")


@pytest.mark.parametrize("bounds", [{}, {"min": 0.9, "max": 0.1}, {"max_drop": 5}, {"min": 80}])
def test_senseless_bounds_are_refused(bounds):
    with pytest.raises(ValidationError):
        Constraint(metric="recall", **bounds)
