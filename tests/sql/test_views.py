import random
import re

import pytest

from meta_harness.analysis.connection import named_query
from meta_harness.analysis.formatting import dollars, result_line
from meta_harness.analysis.views import load_views
from meta_harness.core.resources import resource
from tests.support import stored as stored_module
from tests.support.stored import CRASH, Stored


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    stored = Stored(tmp_path_factory.mktemp("store"), search=list("aabc"))
    stored.add("control", "abaa", origin="seed")
    stored.add("seed", "bbbc", origin="seed", tokens=50)
    stored.add("child", "aaba", parent="seed", iteration=1, tokens=80)
    stored.add("twin", "aaba", parent="child", iteration=2, tokens=80)
    stored.add("dropped", "a", parent="child", iteration=2)
    stored.add("refused", rejection="it leaks", iteration=2)
    stored.add("waiting", iteration=3)
    dropped = {"candidate": "dropped", "version": "1", "scope": "scope", "reason": "it trailed"}
    stored.store.append("eliminations", [dropped, {**dropped, "candidate": "waiting", "scope": "old"}])
    stored.store.append("iterations", [{"iteration": 1, "status": "proposed"}])
    charge = {"run_id": "r", "role": "model", "input_tokens": 3, "output_tokens": 1, "cost_usd": 0.25}
    stored.store.append("charges", [charge, charge, {**charge, "role": "proposer"}])
    return stored


def test_an_empty_store_gives_no_rows(tmp_path):
    stored = Stored(tmp_path, search=[])
    for view in load_views():
        assert view.description
        assert stored.sql(f"from {view.name}") == [], view.name
    for name in ("finalists", "look", "overview", "pending", "progress", "result", "standing", "trial"):
        names = set(re.findall(r"\$(\w+)", re.sub("--.*", "", named_query(name))))
        assert stored.analysis.named(name, **{n: 1 if n in ("count", "repeat") else "x" for n in names}) == []
    assert stored.named("totals", "n iterations spent_usd spent_tokens") == [(0, 0, 0, 0)]


def test_views_avoid_the_function_that_duckdb_1_cannot_read_from_the_catalog():
    assert [view.name for view in load_views() if re.search(r"\bif\(", view.sql)] == []


def test_every_query_says_what_a_row_is():
    assert all(path.read_text().startswith("-- ") for path in resource("sql", "queries").glob("*.sql"))


def test_only_full_scores_are_ranked_and_the_first_of_equals_leads(search):
    assert search.named("overview", "candidate status score on_frontier") == [
        ("child", "evaluated", 0.75, True),
        ("twin", "evaluated", 0.75, False),
        ("seed", "evaluated", 0.5, True),
        ("control", "evaluated", 0.25, True),
        ("dropped", "eliminated", None, False),
        ("refused", "rejected", None, False),
        ("waiting", "pending", None, False),
    ]
    assert search.named("pending", "candidate") == [("waiting",)]
    assert search.named("recently_evaluated", "candidate", count=2) == [("twin",), ("child",)]


def test_standing_and_finalists(search):
    assert search.named("standing", "role candidate", control="control") == [
        ("best seed", "seed"),
        ("best", "child"),
        ("no-model control", "control"),
    ]
    assert search.named("finalists", "candidate", incumbent="seed", count=3) == [("child",), ("control",)]


def test_the_winner_is_the_first_finalist_even_when_tied_with_a_dearer_one(tmp_path):
    stored = Stored(tmp_path, search=list("ab"))
    stored.add("seed", "aa", origin="seed", tokens=9)
    stored.add("dear", "ab", tokens=9)
    stored.add("free", "ab")
    assert stored.named("finalists", "candidate", incumbent="seed", count=3) == [("free",), ("dear",)]


def test_changes_against_the_parent(search):
    flips = search.sql("select sample_id, change from flips where candidate in ('child', 'twin')")
    assert flips == [("search3", "broke"), ("search0", "fixed"), ("search1", "fixed")]
    effects = search.sql("select paired, fixed, broke, gain, no_effect from effects order by candidate")
    assert effects == [(4, 2, 1, 0.25, False), (1, 0, 0, 0, False), (4, 0, 0, 0, True)]
    assert (
        result_line(search.analysis, "child")
        == "child: 75.0% of 4, 80 tokens a sample, $0.0800 a 1,000, +25.0 points on seed"
    )
    assert "no effect" in result_line(search.analysis, "twin")
    assert result_line(search.analysis, "dropped") == "dropped: eliminated: it trailed"


def test_no_effect_is_not_claimed_from_a_part_of_the_samples(tmp_path):
    stored = Stored(tmp_path, search=list("aab"))
    stored.add("dropped", "a")
    stored.add("child", "abb", parent="dropped")
    stored.add("swapped", "bab", parent="child")
    assert stored.sql("select reason from candidates") == [(None,)] * 3


def test_a_flip_shows_the_repeat_that_differs(tmp_path):
    stored = Stored(tmp_path, search=list("aa"), repeats=2)
    stored.add("seed", "ba")
    stored.answer("seed", "cb", repeat=1)
    stored.add("child", "bb", parent="seed")
    stored.answer("child", "aa", repeat=1)
    flips = stored.sql("select sample_id, change, parent_prediction, prediction, repeat from flips")
    assert flips == [("search0", "fixed", "c", "a", 1)]


def test_a_sealed_row_that_shares_an_id_stays_out_of_the_findings(tmp_path, monkeypatch):
    numbered = stored_module._samples
    monkeypatch.setattr(
        stored_module, "_samples", lambda *given: [{**row, "sample_id": "1"} for row in numbered(*given)]
    )
    stored = Stored(tmp_path, search=["a"], test=["c"])
    stored.add("seed", "b")
    stored.add("child", "a", parent="seed")
    assert stored.sql("select target from flips") == [("a",)]
    assert stored.named("folder_unsolved", "target", candidates=["seed"]) == [("a",)]


def test_confusions_ease_and_the_worst_trial(search):
    confusions = search.sql(
        "select target, prediction, n, sample_ids from confusions where candidate = 'seed'"
    )
    assert confusions == [("a", "b", 2, ["search0", "search1"])]
    ease = search.named("ease", "ease best_score", candidates=["seed", "child"], best="child")
    assert ease == [(0.5, 1), (0.5, 1), (1, 1), (0.5, 0)]
    assert search.named("trial", "sample_id", candidate="child", sample=None, repeat=0, sealed=True)[0] == (
        "search3",
    )


def test_progress_and_spend(search):
    progress = search.named("progress", "iteration accepted rejected advanced best_score")
    assert progress == [(1, 1, 0, True, 0.75), (2, 2, 1, False, 0.75), (3, 1, 0, False, 0.75)]
    assert search.named("totals", "n iterations spent_usd spent_tokens") == [(4, 3, 0.75, 12)]
    assert sorted(search.sql("select role, calls, cost_usd from spend")) == [
        ("model", 2, 0.5),
        ("proposer", 1, 0.25),
    ]
    assert [dollars(amount) for amount in (0, 0.00001, 0.0123, 1234.5)] == [
        "$0.00",
        "<$0.0001",
        "$0.0123",
        "$1,234.50",
    ]


def test_the_frontier_is_exactly_the_undominated(tmp_path):
    stored, draw = Stored(tmp_path, search=["a"] * 8), random.Random(0)
    points = [(cost + draw.randrange(3), cost) for cost in draw.choices(range(7), k=20)]
    for number, (right, cost) in enumerate(points):
        stored.add(str(number), "a" * right + "b" * 8, tokens=cost)
    best = {p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)}
    assert 1 < len(best) < len(set(points))
    assert stored.sql("select candidate from frontier") == [
        (str(points.index(p)),) for p in sorted(best)[::-1]
    ]


def test_results_of_another_source_or_setup_are_not_shown(tmp_path):
    stored = Stored(tmp_path, search=["a"])
    stored.add("edited", "a")
    stored.add("edited", version="2")
    stored.answer("edited", "a", setup="another model")
    assert stored.sql("from trials") == stored.sql("from leaderboard") == []
    assert len(stored.sql("from stored_trials")) == 2


def test_each_cause_of_failure(tmp_path):
    causes = {
        "crash": CRASH,
        "timeout": {"status": "timeout"},
        "out_of_memory": {"status": "oom"},
        "invalid_output": {"status": "invalid_output", "error": "no label"},
        "label_outside_set": {"prediction": "z", "retrieved_labels": ["a"]},
        "never_retrieved": {"prediction": "b", "retrieved_labels": ["b"]},
        "retrieved_not_chosen": {"prediction": "b", "retrieved_labels": ["b", "a"]},
        "wrong_label": "a b c",
    }
    stored = Stored(tmp_path, search=["a"] * 10, test=["a"])
    stored.add("x", [*causes.values(), "a", "a"])
    stored.answer("x", [CRASH], split="test")
    groups = stored.sql("select cause, share, sample_ids from failure_groups order by sample_ids")
    assert groups == [(cause, 0.1, [f"search{n}"]) for n, cause in enumerate(causes)]


def test_crashes_group_by_kind_and_place_but_not_by_value(tmp_path):
    groups = [
        ("solve:3", ["KeyError: 'a'", 'KeyError: "it\'s"', "KeyError: 'b 7'"]),
        ("solve:9", ["KeyError: 'a'"]),
        ("solve:3", ["IndexError: index 12 of 3.5", "IndexError: index -1 of 0x7f3a"]),
        ("solve:3", ["TypeError: can't add 'a', won't try", "TypeError: can't add 'b', won't try"]),
    ]
    answers = [{**CRASH, "error": error, "error_site": site} for site, errors in groups for error in errors]
    stored = Stored(tmp_path, search=["a"] * len(answers))
    stored.add("x", answers)
    assert stored.sql("select signature, n from failure_groups") == [
        ("KeyError: … at solve:3", 3),
        ("IndexError: index N of N at solve:3", 2),
        ("TypeError: can't add …, won't try at solve:3", 2),
        ("KeyError: … at solve:9", 1),
    ]
