"""What every installed domain promises. A new one joins by adding its workspace to `WORKSPACES`."""

from importlib.metadata import entry_points

import orjson
import pytest

from meta_harness.domains.base import ENTRY_POINT_GROUP
from meta_harness.errors import IncompleteError
from meta_harness.proposer.instructions import render
from meta_harness.proposer.rules.source import Source
from meta_harness.workspace import Workspace
from tests.support.custom import Desk
from tests.support.model_server import Fault


def _rows(request, name):
    url = request.getfixturevalue("model").url
    desk = Desk(request.getfixturevalue("tmp_path") / name, url, [{"q": "Six times seven?", "answer": "42"}])
    desk.configure(task={"domain": name, "label": "answer"})
    return desk


def _tasks(request, name):
    yard = request.getfixturevalue("yard")
    yard.task("only")
    return yard


WORKSPACES = {
    "classification": (_rows, '{"label": "42"}'),
    "custom": (_rows, '{"answer": "42"}'),
    "math": (_rows, '{"answer": "42"}'),
    "terminal": (_tasks, 'self.shell("touch /app/done")'),
}
"""For each domain: what makes a workspace with one search sample, and a right result of `solve`."""


@pytest.fixture(params=sorted(entry_points(group=ENTRY_POINT_GROUP).names))
def name(request):
    assert request.param in WORKSPACES, f"Add a workspace for the domain {request.param}."
    return request.param


@pytest.fixture
def space(request, name):
    return WORKSPACES[name][0](request, name)


def test_it_describes_itself_and_reads_the_same_twice(space, name, model):
    first, second = Workspace(space.root), Workspace(space.root)
    domain, loaded = first.domain, first.load()[0]
    assert domain.name == name and domain.concurrency >= 1
    assert loaded.scope == second.load()[0].scope
    assert orjson.dumps(domain.identity()) == orjson.dumps(second.domain.identity())
    assert {"accuracy", "tokens", "cost_usd", "calls"} <= domain.metrics(loaded.datasets)
    assert space.root / first.config.task.search in domain.files()
    assert domain.seeds() and all(Source(path.read_text("utf-8")) for path in domain.seeds().values())
    assert domain.control in (None, *domain.seeds())
    (sample,) = loaded.datasets["main"].splits["search"]
    assert sample.input not in render(first.config, first.root, domain)
    assert not model.requests


def test_right_scores_one_and_wrong_odd_or_crashing_scores_zero(space, name):
    answers = {"right": WORKSPACES[name][1], "wrong": '{"label": "7", "answer": "7"}', "odd": "[None]"}
    for harness, answer in {**answers, "crash": "1 / 0"}.items():
        result = space.evaluate(harness, f"def solve(self, query):\n    return {answer}")
        assert (result["status"], result["score"]) == ("evaluated", harness == "right")
    assert space.sql("select status from trials where candidate = 'crash'") == [("error",)]
    assert space.sql("select distinct candidate from steps where kind = 'traceback'") == [("crash",)]
    assert space.sql("select count(distinct candidate) from failure_groups") == [(3,)]


def test_the_providers_failure_is_not_scored(space, model):
    model.reply = lambda prompt: Fault(500)
    space.configure(model={"outage_s": 0.05})
    with pytest.raises(IncompleteError):
        space.evaluate("asks", "def solve(self, query):\n    return self.model(query)")
    assert space.sql("from trials") == []
