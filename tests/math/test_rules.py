from meta_harness.core.resources import resource
from meta_harness.proposer.rules.findings import Findings
from meta_harness.proposer.rules.math import RULES, proposals
from tests.support.workspaces import harness


def findings(sources, failures):
    rows = [
        {"candidate": name, "parent": None, "source": source, "status": "evaluated"}
        for name, source in sources.items()
    ]
    return Findings(rows, rows, failures)


def seed(name):
    return {name: resource("data", "seeds", "math", f"{name}.py").read_text()}


def test_the_largest_group_is_answered_first():
    first = next(proposals(findings(seed("bm25"), {"bm25": {"cut_off": 2, "wrong_answer": 5}}), 4))
    assert (first.name, first.parent) == ("one_shot_4", "bm25")
    assert "wrong_answer group of bm25 (5 of 7 failures)" in first.hypothesis


def test_each_child_has_its_change_and_is_proposed_once():
    children = list(proposals(findings(seed("router"), None), 1))
    for rule, child in zip(RULES, children, strict=True):
        scope = {}
        exec(child.source, scope)
        assert getattr(scope["Harness"], rule.attribute) == rule.value
    known = findings(seed("router") | {child.name: child.source for child in children}, None)
    assert all(child.parent != "router" for child in proposals(known, 2))


def test_rules_that_could_change_nothing_are_left_out():
    sources = {"mine": harness(), "broken": "class", **seed("no_retrieval")}
    names = [child.name for child in proposals(findings(sources, None), 1)]
    assert names == ["guess_1", "conclude_1", "brief_1", "check_1", "vote_1"]
