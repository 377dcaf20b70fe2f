"""No single sample blocks a workspace, and no candidate loses or gains by one."""

import re

import pytest

from meta_harness.errors import IncompleteError, InputError
from meta_harness.release import promote
from meta_harness.release_check import check_release
from meta_harness.workspace import Workspace
from tests.support.custom import ECHO, Desk
from tests.support.model_server import Fault
from tests.support.workspaces import ASK, oracle

FINAL = Fault(500, headers={"x-should-retry": "false"})
ROWS = [{"q": f"q{n}"} for n in range(12)]
BOARD = "select candidate, n, score from leaderboard order by candidate"
SET_ASIDE = "select input, candidate from set_aside join samples using (sample_id) order by input"
SCORER = """
import os, time

def score(sample, output):
    if output["answer"] == "odd":
        {fault}
    return output["answer"] == sample.input
"""


def answers(wrong=(), odd=()):
    choice = f"'odd' if query in {list(odd)} else 'no' if query in {list(wrong)} else query"
    return f"def solve(self, query):\n    return {{'answer': {choice}}}"


@pytest.fixture
def desk(tmp_path, model):
    return Desk(tmp_path / "desk", model.url, ROWS, SCORER.format(fault="1 / 0"), scorer="own.py:score")


def test_a_sample_whose_call_always_fails_is_named_once_and_counts_for_nobody(folder, model):
    model.reply = lambda prompt: FINAL if "ticket 4 " in prompt else oracle(prompt)
    folder.run_trials("constant", "def solve(self, query):\n    return {'label': 'login'}")
    said = folder.invoke("eval", "ask.py").stderr
    [(sample_id, reason)] = folder.sql("select sample_id, reason from set_aside")
    assert "HTTP 500" in reason and sample_id in said and sample_id in folder.invoke("status").stdout
    before = len(model.requests)
    folder.run_trials("twin", f"# twin{ASK}")
    assert len(model.requests) == before
    assert folder.sql(BOARD) == [("ask", 11, 1), ("constant", 11, pytest.approx(3 / 11)), ("twin", 11, 1)]
    promote(Workspace(folder.root), "ask", force=True)
    model.reply = lambda prompt: FINAL if "ticket 5 " in prompt else oracle(prompt)
    check = check_release(Workspace(folder.root))
    assert (check.n, check.score, check.released_score) == (10, 1, 1)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("time.sleep(60)", "took over"), ("os._exit(9)", "ended its"), ("1 / 0", "ZeroDivision")],
)
def test_one_answer_that_breaks_the_scorer(desk, fault, words):
    desk.code(SCORER.format(fault=fault))
    desk.configure(custom={"timeout_s": 1 if "sleep" in fault else 30})
    desk.run_trials("echo")
    desk.run_trials("odd", answers(odd=["q3"]))
    assert desk.sql(BOARD) == [("echo", 11, 1), ("odd", 11, 1)]
    assert desk.sql(SET_ASIDE) == [("q3", "odd")]
    assert words in desk.sql("select reason from set_aside")[0][0]
    desk.code(SCORER.format(fault="return 0"))
    assert desk.evaluate("odd")["n"] == 12


@pytest.mark.parametrize(
    "fault", [Fault(400, "blocked", "content_filter"), "I cannot help with that.", FINAL]
)
def test_one_call_that_the_judge_will_not_answer(tmp_path, model, fault):
    def judge(prompt):
        mark = re.search(r"GRADE-\w{12}", prompt)
        return fault if '"q3"' in prompt else f"{mark and mark[0]}: 4"

    model.reply, model.unsupported = judge, ("response_format",)
    desk = Desk(tmp_path / "desk", model.url, ROWS, scorer="judge", rubric="Be warm.")
    assert desk.evaluate("echo")["n"] == 11
    # A judge that has stopped grading is an outage, though its earlier verdicts are cached.
    model.reply = lambda _: "I cannot help with that."
    with pytest.raises(IncompleteError, match="no readable verdict"):
        desk.run_trials("other", answers(wrong=["q5"]))
    assert desk.sql(SET_ASIDE) == [("q3", "echo")]


def test_a_candidate_that_breaks_the_scorer_where_it_would_be_wrong_gets_no_score(desk):
    desk.run_trials("echo", answers(wrong=["q0"]))
    with pytest.raises(IncompleteError, match="too many to set aside"):
        desk.run_trials("sly", answers(odd=["q1", "q2"]))
    with desk.open() as run:
        run.evaluate("sly")
        assert run.pending() == []
    assert desk.sql(BOARD) == [("echo", 12, pytest.approx(11 / 12))]
    assert desk.sql("select status from candidates where candidate = 'sly'") == [("eliminated",)]
    assert desk.sql("from set_aside") == []


@pytest.mark.parametrize(("wins", "verdict"), [(6, "vetoed"), (20, "better")])
def test_a_sealed_win_cannot_rest_on_a_sample_that_the_finalist_removed(desk, wins, verdict):
    (desk.root / "test.csv").write_text("q\n" + "".join(f"t{n}\n" for n in range(30)))
    desk.configure(task={"test": "test.csv"})
    desk.run_trials("echo", answers(wrong=[f"t{n}" for n in range(wins)]))
    desk.write("sly", answers(odd=["t29"]))
    with desk.open() as run:
        run.test([run.results.resolve("sly.py").name])
    assert desk.sql("select n, verdict from verdicts") == [(29, verdict)]


def test_a_scorer_that_is_broken_for_all_stops_the_run_early(desk):
    desk.rows([{"q": f"q{n}"} for n in range(500)])
    desk.code("def score(sample, output):\n    print(file=open('.calls', 'a'))\n    1 / 0\n")
    with pytest.raises(InputError, match="ZeroDivisionError"):
        desk.run_trials("echo")
    assert len((desk.root / ".calls").read_text()) < 50
    assert desk.sql("from set_aside") == []


def test_a_scorer_whose_service_goes_down_sets_nothing_aside(desk):
    desk.code("import os\ndef score(sample, output):\n    assert not os.path.exists('.down')\n    return 1\n")
    desk.run_trials("echo")
    (desk.root / ".down").touch()
    desk.write("later", f"# later\n{ECHO}")
    with desk.open() as run, pytest.raises(InputError, match="AssertionError"):
        run.evaluate(run.results.resolve("later.py").name)
    assert desk.sql("from set_aside") == desk.sql("from eliminations") == []
