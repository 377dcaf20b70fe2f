"""Failure groups of free text. The reasons here are model-written."""

import re

from meta_harness.proposer.iteration import open_context
from meta_harness.viewer.pages import PAGES
from meta_harness.viewer.reader import reading
from tests.support.custom import Desk
from tests.support.stored import CRASH, Stored

REFUND = [
    "The reply is polite, but never mentions the refund deadline.",
    "It omits the deadline for a refund, which the rubric asks for.",
    "No refund deadline is given.",
]
FRENCH = [
    "It was written in French though the customer used English.",
    "The customer wrote English and got French.",
]


def failing(*texts, **columns):
    return [{"score": 0.0, "feedback": text, **columns} for text in texts]


def groups(stored, cause, candidate="x"):
    query = "select signature, sample_ids from failure_groups where cause = ? and candidate = ?"
    return stored.sql(query, cause, candidate)


def test_reasons_cluster_under_titles_that_candidates_share_and_sealed_trials_leave_alone(tmp_path):
    stored = Stored(tmp_path, labels="", free_feedback="judge_reason", search=["a"] * 9, test=["a"] * 9)
    others = ["没有提到退款期限", "回答未提到退款的期限", "Far too long.", "the answer half meets the rubric"]
    stored.add("x", failing(*REFUND, *FRENCH, *others))
    stored.add("y", failing("Where is the refund deadline?"))
    found = groups(stored, "judge_reason")
    assert sorted("".join(name[-1] for name in names) for _, names in found) == ["012", "34", "56", "7"]
    assert found[0][0].startswith("deadline, refund, ")
    assert groups(stored, "judge_reason", "y") == [(found[0][0], ["search0"])]
    before = stored.sql("from failure_groups")
    stored.answer("x", failing(*(f"secret refund deadline {c}" for c in "bcdefghjk")), split="test")
    assert stored.sql("from failure_groups") == before


def test_a_scorers_fixed_phrases_stay_apart_and_a_trial_counts_once_in_a_group(tmp_path):
    stored = Stored(tmp_path, labels="", free_feedback="feedback", search=["a"] * 8)
    phrases = ["price too high by 3", "price too high by 4.5", "price too low by 1", "price too low by 2"]
    stored.add("x", failing(*phrases, "\n\n".join(REFUND), "?!", "", None))
    found = dict(groups(stored, "feedback"))
    assert found.pop("price too high by …") == ["search0", "search1"]
    assert found.pop("price too low by …") == ["search2", "search3"]
    assert found.pop("?!") == ["search5"]
    assert list(found.values()) == [["search4"]]
    assert stored.sql("select max(n) from failure_groups where cause = 'feedback'") == [(2,)]


def test_errors_cluster_within_a_type_and_are_titled_by_what_they_share(tmp_path):
    errors = [f"ValueError: no rate for {city} in the table" for city in ("Oslo", "New York", "Lima")]
    errors += ["LookupError: no rate for Oslo in the table", "ValueError: empty reply"]
    stored = Stored(tmp_path, search=["a"] * 5)
    stored.add("x", [CRASH | {"error": error} for error in errors])
    assert stored.sql("select signature, n from failure_groups") == [
        ("ValueError: no rate for … in the table at solve:3", 3),
        ("LookupError: no rate for Oslo in the table at solve:3", 1),
        ("ValueError: empty reply at solve:3", 1),
    ]


def test_an_example_is_an_attempt_that_is_in_the_group(tmp_path):
    stored = Stored(tmp_path, search=["a"], repeats=3)
    stored.add("x", ["b"])
    for repeat in (1, 2):
        stored.answer("x", [CRASH], repeat=repeat)
    assert stored.named("summary_failures", "cause n repeats", candidate="x") == [
        ("crash", 2, [1]),
        ("wrong_label", 1, [0]),
    ]


def test_a_flip_shows_an_attempt_that_goes_its_way(tmp_path):
    stored = Stored(tmp_path, search=["a"], repeats=3)
    stored.add("old", ["a"])
    stored.add("new", ["b"], parent="old")
    for repeat in (1, 2):
        stored.answer("old", ["b"], repeat=repeat)
        stored.answer("new", ["a"], repeat=repeat)
    assert stored.sql("select change, repeat, parent_prediction, prediction from flips") == [
        ("fixed", 1, "b", "a")
    ]


def test_the_proposer_and_the_viewer_get_the_titles_that_sql_gives(tmp_path, model):
    def reply(prompt):
        reason = (REFUND + FRENCH)[int(re.search(r'"answer":"(\d)', prompt)[1])]
        return f"{reason}\nGRADE-{prompt.partition('GRADE-')[2][:12]}: 1"

    model.reply = reply
    desk = Desk(tmp_path / "desk", model.url, [{"q": "0"}, {"q": "3"}], scorer="judge", rubric="Helps.")
    query = "select candidate, signature from failure_groups where cause = 'judge_reason' order by all"
    for name, shift in (("first", 0), ("second", 1)):
        desk.run_trials(name, f"def solve(self, query):\n    return str(int(query) + {shift})")
        with desk.open() as run:
            seen = [tuple(row.values()) for row in open_context(run.evaluator).sql(query)]
        assert seen == desk.sql(query)
    titles = {title for _, title in seen}
    assert (len(seen), len(titles)) == (4, 2)
    assert "deadline, refund" in (desk.root / "view" / "summary.md").read_text()
    with reading(desk.root) as reader:
        page = PAGES["candidate"](reader, {"name": "second"})
    assert {group["signature"] for group in page["groups"] if group["cause"] == "judge_reason"} == titles
