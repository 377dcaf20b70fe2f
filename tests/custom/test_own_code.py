import json

import psutil
import pytest

from meta_harness.domains.custom import ScorerVerdict
from meta_harness.domains.custom.scorers import SCORERS, Scorer
from meta_harness.errors import IncompleteError, InputError
from meta_harness.proposer.instructions import render
from meta_harness.workspace import Workspace
from tests.support.custom import Desk

ROWS = [{"q": "one", "label": {"n": 1}, "tier": "gold"}, {"q": "two", "tier": "tin"}]
TOOLS = '''
import os, time
from meta_harness.domains.custom import ToolError

async def add(a: int, json: int = 1) -> int:
    """Adds two numbers.

    Args:
        a: The first.
    """
    if a < 0:
        raise ToolError("not below zero")
    return a + json  # private remark

def broken(how: str):
    if how == "hang":
        time.sleep(60)
    raise {"down": ConnectionError, "bug": KeyError}[how]("x")

def score(sample, output):
    return {"score": 1, "feedback": str([call.get("result") for call in sample.tool_calls])}
'''


@pytest.fixture
def desk(tmp_path, model):
    def make(code, rows=ROWS, **custom):
        return Desk(tmp_path / "desk", model.url, rows, code, **{"scorer": "own.py:score", **custom})

    yield make
    assert not [child for child in psutil.Process().children() if "custom.worker" in str(child.cmdline())]


def test_a_scorer_sees_the_whole_row_and_its_words_and_metrics_are_kept(desk):
    folder = desk(
        """
        async def score(sample, output):
            print("noise")
            gold = sample.columns["tier"] == "gold"
            words = f"{sample.expected} for '{output['answer']}'"
            return {"score": gold / 2, "metrics": {"polite": 0.75}, "feedback": words}
        """
    )
    folder.configure(objective={"metric": "polite"})
    assert folder.json("eval", "echo.py")["score"] == 0.75
    expected = [("one", 0.5, "{'n': 1} for 'one'"), ("two", 0, "None for 'two'")]
    assert folder.sql("select input, score, feedback from trials order by input") == expected
    assert ("None for …", 1) in folder.sql("select signature, n from failure_groups where cause = 'feedback'")
    assert folder.sql("select count(*) from steps where kind = 'score'") == [(2,)]
    assert folder.evaluate("crash", "def solve(self, query):\n    1 / 0")["score"] == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return {}['k']", r"KeyError: 'k' at .*own\.py, line 2"),
        ("return float('nan')", r"own\.py, line 1\) returned nan"),
        ("return (", r"SyntaxError.*own\.py, line 2"),
        ("import os; os._exit(0)", "ended its process"),
        ("import re; re.match('(a+)+$', 'a' * 99 + '!')", "took over 1 s"),
        ("return len(open('search.jsonl').read()) > 0", r"reads search\.jsonl, which \[custom\] files"),
        ("return 1", "names the metric `polite`"),
    ],
)
def test_a_faulty_scorer_stops_the_run_and_scores_nothing(desk, body, message):
    folder = desk(f"def score(sample, output):\n    {body}\n", timeout_s=1)
    folder.configure(objective={"metric": "polite"})
    with pytest.raises(InputError, match=message):
        folder.run_trials("echo")
    assert folder.sql("from trials") == []


def test_results_belong_to_the_code_its_imports_its_files_and_the_columns_but_readers_run_none(desk):
    code = "import helper\nopen('ran', 'w').close()\ndef score(sample, output):\n    return helper.MARK\n"
    folder = desk(code, files=["table.txt"])
    files = {"helper.py": "MARK = 1\n", "table.txt": "a\n", "own.py": code}
    for name, text in files.items():
        (folder.root / name).write_text(text)
    assert folder.evaluate("echo")["score"] == 1
    (folder.root / "ran").unlink()
    for name, text in files.items():
        assert folder.root / name in Workspace(folder.root).domain.files()
        (folder.root / name).write_text(text + "# edited\n")
        assert folder.sql("from trials") == []
        (folder.root / name).write_text(text)
    folder.rows([ROWS[0], {**ROWS[1], "tier": "lead"}])
    assert folder.sql("select input from trials") == [("one",)]
    assert not (folder.root / "ran").exists()


def test_results_belong_to_the_versions_of_imported_packages(desk, monkeypatch):
    folder = desk("import orjson\ndef score(sample, output):\n    return 1\n")
    folder.run_trials("echo")
    assert len(folder.sql("from trials")) == 2
    monkeypatch.setattr("importlib.metadata.version", lambda _: "999")
    with folder.open() as run:
        assert run.results.analysis.rows("from trials") == []


def test_an_edit_during_a_run_stops_it(desk):
    folder = desk("def score(sample, output):\n    return 1\n")
    with folder.open() as run, pytest.raises(InputError, match="changed during the run"):
        folder.code("def score(sample, output):\n    return 0\n")
        run.loop.wait(run.evaluator.runner.prepare())


def test_tools_are_described_checked_and_traced(desk):
    folder = desk(TOOLS, ROWS[:1], tools=["own.py:add"])
    body = """
    def __init__(self):
        self.early = self.tools.call("add", a=1)

    def solve(self, query):
        kinds = []
        for name, args in [("add", {"a": "x"}), ("add", {"a": 1, "b": 1}), ("add", {"a": -1}), ("score", {})]:
            try:
                self.tools.call(name, **args)
            except RequestError as error:
                kinds.append(error.kind)
        return [self.early, self.tools.call("add", a=2, json=3), kinds, self.tools]
    """
    folder.run_trials("caller", body)
    ((prediction, feedback),) = folder.sql("select prediction, feedback from trials")
    early, total, kinds, (schema,) = json.loads(prediction)
    assert (early, total, feedback) == (2, 5, "[None, None, None, None, 5]")
    assert kinds == ["bad_request", "bad_request", "tool_error", "bad_request"]
    assert (schema["description"], schema["parameters"]["required"]) == ("Adds two numbers.", ["a"])
    assert schema["parameters"]["properties"] == {
        "a": {"type": "integer", "description": "The first."},
        "json": {"type": "integer", "default": 1},
    }
    workspace = Workspace(folder.root)
    told = render(workspace.config, workspace.root, workspace.domain)
    assert "Adds two numbers." in told and "private remark" not in told


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("bug", InputError, r"KeyError: 'x' at .*own\.py, line 17"),
        ("down", IncompleteError, "ConnectionError"),
        ("hang", IncompleteError, "took over 1 s"),
    ],
)
def test_a_tools_own_failure_is_never_the_candidates(desk, how, error, message):
    folder = desk(TOOLS, ROWS[:1], tools=["own.py:broken"], timeout_s=1)
    with pytest.raises(error, match=message):
        folder.run_trials(
            "caller", f"def solve(self, query):\n    return self.tools.call('broken', how={how!r})"
        )
    assert folder.sql("from trials") == []


def test_a_tools_missing_number_arrives_as_null(desk):
    code = "def row():\n    return {'price': float('nan'), 'range': [0, float('inf')]}\n"
    folder = desk(code, [{"q": "one", "label": "x"}], scorer="exact", tools=["own.py:row"])
    folder.run_trials("caller", "def solve(self, query):\n    return self.tools.call('row')")
    assert folder.sql("select prediction from trials") == [('{"price":null,"range":[0,null]}',)]


def test_a_harness_cannot_read_its_scorer(desk):
    folder = desk(TOOLS, ROWS[:1])
    folder.run_trials(
        "reader", f"def solve(self, query):\n    return open({str(folder.root / 'own.py')!r}).read()"
    )
    assert folder.sql("select status, split_part(error, ':', 1) from trials") == [
        ("error", "PermissionError")
    ]


def test_a_row_that_a_built_in_scorer_cannot_grade_is_refused_at_once(desk):
    with pytest.raises(InputError, match=r"search\.jsonl.*'two'.*no label"):
        desk("", scorer="exact").sql("from samples")


def test_an_unknown_scorer_gets_the_list_of_built_in_ones(desk):
    with pytest.raises(InputError, match="one of exact, json_fields, numeric, unit_tests, sql, judge"):
        desk("", scorer="exakt").sql("from samples")


def test_a_built_in_scorer_is_added_in_one_place(desk, monkeypatch):
    long = Scorer(lambda case, output, config: ScorerVerdict(len(output["answer"]) / 4), "Longer is better.")
    monkeypatch.setitem(SCORERS, "long", long)
    folder = desk("", ROWS[:1], scorer="long")
    assert folder.evaluate("echo")["score"] == 0.75
    workspace = Workspace(folder.root)
    assert "Longer is better." in render(workspace.config, workspace.root, workspace.domain)
