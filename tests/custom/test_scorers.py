import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from meta_harness.core.config.task import CustomConfig
from meta_harness.domains.custom import Case, ScorerVerdict, read_verdict, text_of
from meta_harness.domains.custom.scorers import SCORERS, label_problem

JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def verdict(scorer, label, answer, **settings):
    return SCORERS[scorer].grade(
        Case("q", label), {"answer": answer}, CustomConfig(scorer=scorer, **settings)
    )


@pytest.mark.parametrize(
    ("scorer", "label", "answer", "score"),
    [
        ("exact", "New York", " new  york\n", 1),
        ("exact", "007", "7", 0),
        ("exact", "1.10", "1.1", 0),
        ("exact", "42", 42, 1),
        ("exact", "1", True, 0),
        ("exact", '{"a":1,"b":[2]}', '{"b": [2], "a": 1}', 1),
        ("exact", "[1,2]", [2, 1], 0),
        ("numeric", "1234.5", "It comes to $1,234.50.", 1),
        ("numeric", "-5", "-$5", 1),
        ("numeric", "-5", "5", 0),
        ("numeric", "0.001", 1e-3, 1),
        ("numeric", "3", "2 or 3", 0),
        ("numeric", "1", True, 0),
        ("numeric", "3", "1e999", 0),
        ("json_fields", '{"a":1,"b":"x"}', '{"a": 1.0, "b": "y", "c": 0}', 0.5),
        ("json_fields", '{"a":null}', {}, 0),
        ("json_fields", '{"answer":"x"}', "x", 1),
        ("json_fields", '{"a":1}', "a is 1", 0),
        ("json_fields", '{"a":1}', 'Here it is:\n\n```json\n{"a": 1}\n```\n\nAnything else?', 1),
        ("json_fields", '{"a":"}"}', 'From [1] and {this}, I get {"a": "}"}.', 1),
        ("json_fields", '{"a":1}', 'Given {"order": 7}: {"a": 1}, that is {"a":1}', 1),
        ("json_fields", '{"a":1}', '```json\n{"a": 1}\n```\nor\n```json\n{"a": 2}\n```', 0),
        ("json_fields", '{"a":1}', 'One of [{"a": 1}, {"a": 2}]', 0),
        ("json_fields", '{"a":1}', 'Cut off: {"b": {"a": 1}, "a": ', 0),
        ("exact", "[1,2]", "Sorted:\n```json\n[1, 2]\n```", 1),
        ("exact", "[1,2]", "[1, 2] or [2, 1]", 0),
        ("exact", "Paris", "**Paris**", 1),
        ("exact", "Paris", '"Paris."', 1),
        ("exact", "Paris", "The capital of France is **Paris**.", 1),
        ("exact", "Paris", "It is on the Seine.\n\n**Answer:** Paris", 1),
        ("exact", "St. Louis", "The answer is **St. Louis**.", 1),
        ("exact", "select 1\nfrom t", "Try this:\n```sql\nselect 1\nfrom t\n```", 1),
        ("exact", "Paris", "**Paris** or **Lyon**", 0),
        ("exact", "Paris", "**Paris** or Lyon", 0),
        ("exact", "Paris", "**Paris**, Lyon", 0),
        ("exact", "Paris", "Paris\nLyon", 0),
        ("exact", "Paris", "It is not **Paris**.", 0),
        ("exact", "Paris", "Answer: Paris\nOr maybe Lyon.", 0),
        ("exact", "Paris", "Answer: Lyon\nAnswer: Paris", 0),
        ("exact", "It rains.", "It rains", 0),
        ("exact", "I left", "I left because it rained", 0),
        ("numeric", "41", "20 + 21 is\n\n**Answer:** 41", 1),
        ("numeric", "41", "After 3 days the total is **41**.", 1),
        ("numeric", "41", "20 + 21 = **41**", 1),
        ("numeric", "1234", "2 * 617 gives \\boxed{1{,}234}", 1),
        ("numeric", "41", "**41** or **42**", 0),
        ("numeric", "41", "It is not 41.", 0),
    ],
)
def test_built_in_scorers(scorer, label, answer, score):
    found = verdict(scorer, label, answer)
    assert found.score == score
    assert bool(found.feedback) == (score < 1)


def test_tolerances_include_their_edge_and_fields_narrow_the_comparison():
    assert [verdict("numeric", "1.0", x, abs_tol=0.1).score for x in ("1.1", "1.11")] == [1, 0]
    assert [verdict("numeric", "200", x, rel_tol=0.01).score for x in (198, 197)] == [1, 0]
    assert verdict("json_fields", '{"a":1,"b":2}', {"a": 1}, fields=["a"]).metrics == {"all_fields": 1}


@given(JSON)
def test_no_output_breaks_a_built_in_scorer_and_each_equals_itself(answer):
    for scorer, label in (("exact", "x"), ("numeric", "1"), ("json_fields", '{"a":1}')):
        assert 0 <= verdict(scorer, label, answer).score <= 1
    assert verdict("exact", text_of(answer), answer).score == 1


@pytest.mark.parametrize(("scorer", "label"), [("exact", ""), ("numeric", "1 or 2"), ("json_fields", "{}")])
def test_labels_that_cannot_be_graded(scorer, label):
    assert label_problem(label, CustomConfig(scorer=scorer))


@pytest.mark.parametrize(
    "returned",
    [
        *(math.nan, math.inf, -0.1, 1.01, 10**400, None, "1", (1, "good"), {"points": 1}),
        *({"score": 1, **rest} for rest in ({"feedback": 3}, {"note": ""}, {"metrics": {"tokens": 0}})),
        {"score": 1, "metrics": {"m": math.nan}},
    ],
    ids=lambda value: repr(value)[:40],
)
def test_what_a_scorer_may_not_return(returned):
    with pytest.raises(ValueError):
        read_verdict(returned)


def test_what_it_may():
    assert [read_verdict(x).score for x in (True, np.True_, np.float32(0.5), {"score": 0})] == [1, 1, 0.5, 0]
    assert read_verdict({"score": 1, "metrics": {"f1": 1}}).metrics == {"macro_f1": 1}


def test_like_feedback_has_one_signature():
    assert ScorerVerdict(0, 'got "a", 3 off\n\nit\'s late').signatures() == ["got …, … off", "it's late"]


@pytest.mark.parametrize(
    "settings",
    [{"scorer": "own.py"}, {"scorer": "judge"}, {"rubric": "x"}, {"tools": ["a.py:f", "b.py:f"]}],
)
def test_settings_that_make_no_sense(settings):
    with pytest.raises(ValidationError):
        CustomConfig(**settings)
