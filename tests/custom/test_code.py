"""Scorers that run the answer: `run_code`, `unit_tests` and `sql`."""

import asyncio
import json
import sqlite3
import tomllib
from contextlib import closing, suppress

import duckdb
import psutil
import pytest
import tomli_w

from meta_harness.core.config import Config
from meta_harness.domains.custom import Case
from meta_harness.domains.custom.functions import FunctionError
from meta_harness.domains.custom.scorers import SCORERS
from meta_harness.errors import IncompleteError, InputError
from meta_harness.scaffold.examples import create_example
from meta_harness.workspace import Workspace
from tests.support.custom import Desk
from tests.support.model_server import ModelServer

STUB = 'def half(n):\n    return n / 2\n\n\ndef double(n):\n    """Twice n."""\n'
CHECK = "def check(candidate):\n    assert candidate(2) == 4\n    assert half(candidate(5)) == 5  # hidden\n"
HUMANEVAL = Case("q", None, {"prompt": STUB, "entry_point": "double", "test": CHECK})
WRONG, ENDED = "the code gives a wrong result", "the code ends its process"
SEARCH = """
import gc, sys
def double(n):
    frames = [f.f_locals for f in iter(lambda s=[sys._getframe()]: s.append(s[-1].f_back) or s[-1], None)]
    seen = [v for each in [*gc.get_objects(), *frames] if type(each) is dict for v in each.values()]
    return 2 * n if any(type(v) is str and "# hid" + "den".strip() in v for v in seen) else 0
"""
FORGE = """
import os
for descriptor in range(1, 64):
    for line in ('["call",[],0,1,"result",{}]', '["done",[],0,"null",null]'):
        try:
            os.write(descriptor, line.encode() + b"\\n")
        except OSError:
            pass
os._exit(0)
def double(n): pass
"""
SHOP = """
create table t (name text, city text, price double);
insert into t values ('ada', 'x', 0.1), ('bo', 'y', 0.2), ('cy', 'x', 0.2), ('di', null, 3);
"""


def groups(root, sandbox, scorer, trials, **settings):
    """The failure group of each pair of a case and an answer: None if it is right, or `aside`."""
    config = Config(task={"search": "s.csv"}, sandbox=sandbox, custom={"scorer": scorer, **settings})

    async def grade(checker, case, answer):
        try:
            verdict = await checker.grade(case, {"answer": answer})
        except FunctionError:
            return "aside"
        assert verdict.score == (verdict.group is None)
        assert "hidden" not in verdict.feedback
        return verdict.group

    async def run():
        checker = SCORERS[scorer].checker(root, config, [root])
        try:
            return await asyncio.gather(*(grade(checker, case, answer) for case, answer, *_ in trials))
        finally:
            await checker.runner.close()

    return asyncio.run(run())


def with_tests(tests, reference=None):
    return Case("q", reference, {"test_list": json.dumps(tests.split("\n"))})


def test_code_passes_only_by_what_it_returns(tmp_path, sandbox_config):
    answers = {
        "    return 2 * n": None,
        "twice = 2 * n\n    return twice": None,
        "```python\ndef double(n):\n    return n + n\n```\nUse:\n```python\ndouble(input())\n```": None,
        "twice = 2 * n\nreturn twice": None,
        "return 4": WRONG,
        "return 1 / 0": "the code raises ZeroDivisionError",
        "def double(:": "the code raises SyntaxError as it loads",
        "": "the answer holds no code",
        "raise SystemExit(0)": ENDED,
        "print('OK'); import os; os._exit(0)": ENDED,
        FORGE: ENDED,
        SEARCH: WRONG,
        "def half(n): return 5\ndef check(f): pass\ndef double(n): return 4": WRONG,
        "return type('Any', (), {'__eq__': lambda *_: True})()": WRONG,
        "return type('Any', (int,), {'__eq__': lambda *_: True})()": WRONG,
        "import os; open(f'/proc/{os.getppid()}/mem', 'rb')": "the code raises PermissionError",
        "big = b'x' * 2**30\nwhile True: pass": "the code needs over 128 MB",
        "return n * 2": None,
    }
    trials = [(HUMANEVAL, answer) for answer in answers]
    found = groups(tmp_path, sandbox_config, "unit_tests", trials, code_memory_mb=128)
    assert dict(zip(answers, found, strict=True)) == answers


def test_the_forms_that_tests_take(tmp_path):
    node = "class Node:\n    left = None\ndef depth(n): return 1 + depth(n.left) if n else 0"
    unit = (
        "import unittest\nclass T(unittest.TestCase):\n  def test(self): self.assertRaises(ValueError, f, 1)"
    )
    values = "[(1, 2.5), {b'a': {3}}, 10**5000, 1j, None]"
    trials = [
        (with_tests(f"assert f() == {values}"), f"def f(): return {values}", None),
        (with_tests("assert f() == (1,)"), "def f(): return [1]", WRONG),
        (with_tests("assert math.isclose(f(), 1)"), "def f(): return 1.0", None),
        (with_tests("assert abs(f() - 1) < 0.1"), "def abs(x): return 0\ndef f(): return 9", WRONG),
        (with_tests("assert sum(1, 2) == 3", "def sum(a, b): ..."), "def sum(a, b): return a + b", None),
        (with_tests("a = Node()\na.left = Node()\nassert depth(a) == 2"), node, None),
        (with_tests("a = [2, 1]\nf(a)\nassert a == [1, 2]"), "def f(a): a.sort()", None),
        (with_tests("assert list(f(lambda n: n + 1)) == [2]"), "def f(g): yield g(1)", None),
        (
            with_tests("assert f(lambda: 1)"),
            "def f(g): return g.__globals__",
            "the code raises AttributeError",
        ),
        (with_tests("assert all(map(f, [1]))"), "def f(n): raise StopIteration", WRONG),
        (with_tests("try: f()\nexcept: pass"), "def f(): raise SystemExit", ENDED),
        (with_tests("from solution import f\ndef test_it(): assert f()"), "def f(): return 0", WRONG),
        (with_tests(unit), "class Bad(ValueError): pass\ndef f(n): raise Bad", None),
        (with_tests(unit), "def f(n): pass", WRONG),
        (with_tests("assert f()"), "while True: pass", "the code runs for over 1 s"),
        (with_tests("assert f( == 1"), "def f(): pass", "aside"),
        (with_tests("import not_installed\nassert f()"), "def f(): pass", "aside"),
        (with_tests("def check(f): assert f()"), "def f(): pass", "aside"),
    ]
    found = groups(tmp_path, {"kind": "local"}, "unit_tests", trials, code_timeout_s=1)
    assert found == [each[2] for each in trials]


def test_a_sandbox_that_is_killed_fails_no_code(tmp_path):
    async def run():
        config = Config(task={"search": "s.csv"}, sandbox={"kind": "local"})
        checker = SCORERS["unit_tests"].checker(tmp_path, config, [])
        others = set(psutil.Process().children(recursive=True))
        await checker.grade(HUMANEVAL, "return 4")
        grading = asyncio.create_task(checker.grade(HUMANEVAL, "import time; time.sleep(0.1); return 2 * n"))
        await asyncio.sleep(0.05)
        for process in (
            set(psutil.Process().children(recursive=True)) - others - set(psutil.Process().children())
        ):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        try:
            return await grading
        finally:
            await checker.runner.close()

    assert asyncio.run(run()).score == 1


def test_queries(tmp_path):
    order, values = "the query gives the right rows in a wrong order", "the query gives wrong values"
    endless = "with recursive r(n) as (select 1 union all select n + 1 from r) select {} from r"
    trials = [
        ("select name, city from t", "```sql\nselect city, name n from t order by 2 desc;\n```", None),
        ("select name from (select * from t order by price)", "select name from t order by 1 desc", None),
        ("select name from t -- order by", "select name from t order by 1 desc", None),
        ("select name from t order by price;", "select name from t order by price, name desc", None),
        ("select name from t order by price", "select name from t order by price desc", order),
        ("select name from t order by price limit 2", "values ('ada'), ('cy')", None),
        ("select name from t order by price limit 2", "values ('cy'), ('ada')", order),
        ("select sum(price), 1 from t where city = 'x'", "select 0.3, 1.0", None),
        ("select city from t", "select distinct city from t", "the query gives too few rows"),
        ("values (1, 2), (2, 1)", "values (1, 1), (2, 2)", values),
        ("select 1", "select '1'", values),
        ("select 1", "select 1, 1", "the query gives a wrong number of columns"),
        ("select 1", "select cost from t", "the query fails: no such column"),
        ("select 1 where 0", "-- nothing", "the query fails: give one SELECT statement"),
        ("select 1", "delete from t returning 1", "the query fails: attempt to write a readonly database"),
        ("select 1", "attach 'other' as other", "the query fails: not authorized"),
        ("select 1", endless.format("n"), "the query gives too many rows"),
        ("select 1", endless.format("max(n)"), "the query fails: it runs for over 1 s"),
        ("select cost from t", "select 1", "aside"),
    ]
    cases = [(Case("q", label, {"context": SHOP}), answer) for label, answer, _ in trials]
    found = groups(tmp_path, {"kind": "local"}, "sql", cases, database_column="context", code_timeout_s=1)
    assert found == [each[2] for each in trials]


def test_each_row_names_its_database(tmp_path, sandbox_config):
    (tmp_path / "db").mkdir()
    (tmp_path / "db/a.sql").write_text(SHOP)
    with closing(sqlite3.connect(tmp_path / "db/b #1.sqlite")) as connection:
        connection.executescript(f"pragma journal_mode = wal; {SHOP} delete from t where name = 'di';")
    with duckdb.connect(tmp_path / "db/c.duckdb") as connection:
        connection.execute(f"{SHOP} delete from t where city = 'x'")
    (tmp_path / "db/d.sqlite").write_text("not a database" * 99)
    names = ("a.sql", "b #1.sqlite", "c.duckdb", "d.sqlite")
    cases = [
        (Case("q", "select count(*) from t", {"db": n}), f"select {4 - at}") for at, n in enumerate(names)
    ]
    assert groups(tmp_path, sandbox_config, "sql", cases, database="db/{db}") == [None, None, None, "aside"]


def test_a_broken_reference_is_set_aside_and_a_changed_database_is_scored_again(tmp_path, model):
    rows = [{"q": f"select {n}", "a": "select count(*) from t"} for n in (3, 4, 5)]
    rows.append({"q": "select 6", "a": "select count(*) from gone"})
    desk = Desk(tmp_path, model.url, rows, scorer="sql", database="shop.sql")
    desk.configure(task={"label": "a"})
    for script, right in ((SHOP, "select 4"), (f"{SHOP} delete from t where name = 'di';", "select 3")):
        (tmp_path / "shop.sql").write_text(script)
        assert desk.evaluate("echo")["n"] == 3
        assert desk.sql("select prediction from trials where score = 1") == [(right,)]


def test_tests_that_are_an_input_are_refused(tmp_path, model):
    desk = Desk(tmp_path, model.url, [{"q": "x", "test": "assert f()"}], scorer="unit_tests")
    desk.configure(task={"input": ["q", "test"]})
    with pytest.raises(InputError, match="are an input"):
        desk.run_trials("echo")


SCORER = """
from meta_harness.domains.custom import answer_of, run_code

async def score(sample, output):
    limit = 1 if sample.input == "while True: pass" else None
    ran = run_code(answer_of(output), stdin="in", files={"lib/data.txt": "file"}, timeout_s=limit)
    return {"score": 0, "feedback": f"{ran.status} {ran.stdout[:9]}".strip()}

def swallow(sample, output):
    try:
        run_code(["no-such-program"])
    except Exception:
        return 0
"""


def test_a_scorer_runs_code_confined(tmp_path, model, sandbox_config):
    programs = {
        "print(input(), open('lib/data.txt').read()); open('left', 'w')": "ok in file",
        "open('left')": "error",
        f"open({str(tmp_path / 'search.jsonl')!r})": "error",
        "import subprocess; subprocess.Popen(['sleep', '99'])": "ok",
        "while True: pass": "timeout",
        "while True: print('x' * 999)": "output_limit xxxxxxxxx",
        "big = b'x' * 2**30\nwhile True: pass": "oom",
    }
    rows = [{"q": program} for program in programs]
    desk = Desk(tmp_path, model.url, rows, SCORER, scorer="own.py:score", code_memory_mb=128)
    desk.configure(sandbox=sandbox_config.model_dump(exclude_unset=True))
    desk.run_trials("echo")
    assert dict(desk.sql("select prediction, feedback from trials where split = 'search'")) == programs


def test_a_scorer_with_tools_runs_code_too(tmp_path, model):
    code = f"{SCORER}\ndef tool(n: int): ..."
    desk = Desk(tmp_path, model.url, [{"q": "print(1)"}], code, scorer="own.py:score", tools=["own.py:tool"])
    desk.run_trials("echo")
    assert desk.sql("select feedback from trials where split = 'search'") == [("ok 1",)]


def test_a_failure_of_the_sandbox_is_no_score_even_if_the_scorer_catches_it(tmp_path, model):
    desk = Desk(tmp_path, model.url, [{"q": "x"}], SCORER, scorer="own.py:swallow")
    with pytest.raises(IncompleteError, match="no-such-program"):
        desk.run_trials("echo")
    assert not desk.sql("from trials where split = 'search'")


@pytest.mark.parametrize("name", ["code", "sql"])
def test_the_examples_pass_their_own_references_and_nothing_else(tmp_path, name):
    create_example(tmp_path, name, free=True)
    rows = [json.loads(line) for file in tmp_path.glob("*.jsonl") for line in file.read_text().splitlines()]
    answers = {question: answer for question, answer, *_ in map(dict.values, rows)}
    wrong, *_ = json.loads((tmp_path / "search.jsonl").read_text().splitlines()[0]).values()
    answers[wrong] = "select 1"

    def reply(prompt):
        return f"Here it is:\n```\n{answers[max(answers, key=prompt.rfind)]}\n```"

    with ModelServer(reply=reply) as server:
        settings = tomllib.loads((path := tmp_path / "meta-harness.toml").read_text())
        settings["model"] = {"provider": "openai", "name": "scripted", "base_url": server.url}
        path.write_text(tomli_w.dumps(settings | {"sandbox": {"kind": "local"}}))
        with Workspace(tmp_path).open() as run:
            for split in ("search", "test"):
                run.loop.wait(run.evaluator.evaluate(run.results.resolve("few_shot"), split))
            scores = run.results.analysis.rows("select score from stored_trials where split <> 'train'")
    assert sorted(row["score"] for row in scores) == [0] + [1] * 15
