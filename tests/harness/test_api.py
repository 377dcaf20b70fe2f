import asyncio
import json
import random
from pathlib import Path

import pytest

from meta_harness.errors import BudgetExhaustedError, RequestError
from tests.support.sessions import TASK, ScriptedHost, harness, rows

local_only = pytest.mark.parametrize("sandbox_config", ["local"], indirect=True)


async def test_each_stage_is_traced_once(open_session):
    source = harness("""
        def __init__(self):
            self.first = self.labels[0] + self.description + self.model("hello")
        def retrieve(self, query, context):
            self.log("first", {"is": self.first})
            print("looking")
            found = super().retrieve(query, context)
            return found + [Document(e.input, e.label, float("nan"), id=7) for e in self.examples[:1]]
    """)
    async with open_session(source) as session:
        teacher, host = ScriptedHost(), ScriptedHost(lambda _: " b\n")
        assert (await session.learn(rows(10_000), teacher)).status == "ok"
        assert (await session.freeze(teacher)).status == "ok"
        assert (await session.solve("the query", host, seed=1)).output == {"label": "b"}
    assert [step.input for step in teacher.steps] == ["learn", "freeze"]
    changed = json.loads(teacher.steps[0].output)["changed"]
    assert changed == {"examples": {"from": "list of 0", "to": "list of 10000"}}
    assert [step.kind for step in host.steps] == [
        "state",
        "retrieve",
        "build_context",
        "stdout",
        "parse_output",
    ]
    assert json.loads(host.output("state")) == {"is": "aRoute it.hello"}
    assert json.loads(host.output("retrieve")) == [{"text": "text 0", "label": "a", "score": None, "id": "7"}]
    prompt = host.calls[0][1]["messages"][0]["content"]
    assert prompt == host.output("build_context")
    assert all(part in prompt for part in ("Route it.", "- a\n- b", "text 0\nLabel: a", "the query"))


@local_only
@pytest.mark.parametrize(
    ("task", "output"),
    [({"multi_label": True}, {"label": ["a", "b"]}), ({"domain": "math"}, {"answer": "a; b;"})],
)
async def test_the_default_output_follows_the_task(open_session, task, output):
    async with open_session(harness("pass"), task=TASK | task) as session:
        assert (await session.solve("q", ScriptedHost(lambda _: "a; b;"))).output == output


@local_only
@pytest.mark.parametrize(
    ("source", "error", "site"),
    [
        ("x = 1\ndef (", "SyntaxError", "<module>:2"),
        ("import orjson", "ModuleNotFoundError", "<module>:1"),
        ("class Harness: pass", "BaseHarness", None),
        (harness("solve = 3"), "solve must be a method", None),
        (harness("def __init__(self): 1 / 0"), "ZeroDivisionError", "__init__:3"),
        ("import os; os._exit(3)", "status 3", None),
    ],
)
async def test_a_file_that_cannot_load_says_why(open_session, source, error, site):
    async with open_session(source, load=False) as session:
        outcome = await session.load(ScriptedHost())
    assert (outcome.status, outcome.error_site) == ("error", site)
    assert error in outcome.error


@local_only
async def test_a_traceback_quotes_the_candidate(open_session):
    async with open_session(harness("def parse_output(self, raw):\n    return {}['x']")) as session:
        outcome = await session.solve("q", host := ScriptedHost())
    assert (outcome.status, outcome.error, outcome.error_site) == ("error", "KeyError: 'x'", "parse_output:4")
    assert "File \"harness.py\", line 4, in parse_output\n    return {}['x']" in host.output("traceback")
    assert "worker.py" not in host.output("traceback")


@local_only
async def test_online_samples_see_all_learned_so_far(open_session):
    source = harness("""
        online = True
        def solve(self, query):
            return [example.prediction for example in self.examples]
    """)
    async with open_session(source, load=False) as session:
        host = ScriptedHost()
        assert (await session.load(host)).output == {"online": True}
        for n, row in enumerate(rows(5)):
            assert (await session.solve("q", host)).output == list(range(n))
            await session.learn([row | {"prediction": n}], host)


@local_only
async def test_tools_and_the_shell(open_session):
    source = harness("""
        def solve(self, query):
            reply = self.model.chat([], tools=[{"name": "t"}], stop="END", choices={"b", "a"})
            result = self.shell("ls")
            return [reply.message, reply.stop_reason, result.stdout, result["exit_code"]]
    """)
    calls = [{"id": "1", "name": "t", "arguments": {}}]
    answer = {"text": "", "stop_reason": "tool_use", "tool_calls": calls, "stdout": "out", "exit_code": 2}
    async with open_session(source) as session:
        outcome = await session.solve("q", host := ScriptedHost(lambda _: answer))
    assert outcome.output == [{"role": "assistant", "content": "", "tool_calls": calls}, "tool_use", "out", 2]
    assert (host.calls[0][1]["stop"], host.calls[0][1]["choices"]) == (["END"], ["a", "b"])
    assert host.calls[1] == ("shell", {"command": "ls"})


async def test_threads_call_the_model_together(open_session):
    source = harness("""
        def solve(self, query):
            from concurrent.futures import ThreadPoolExecutor
            with ThreadPoolExecutor(4) as pool:
                return list(pool.map(self.model, [letter * 300_000 for letter in "abcdefgh"])) == [
                    letter * 300_000 for letter in "abcdefgh"
                ]
    """)
    barrier = asyncio.Barrier(4)

    class Together(ScriptedHost):
        async def call(self, service, arguments):
            await barrier.wait()
            return await super().call(service, arguments)

    async with open_session(source) as session:
        assert (await session.solve("q", Together())).output is True


@local_only
async def test_only_request_errors_reach_the_harness(open_session):
    source = harness("""
        def solve(self, query):
            try:
                return self.model(query)
            except BaseException as error:
                return [isinstance(error, RequestError), error.kind, str(error)]
    """)

    def raising(error):
        def reply(_):
            raise error

        return ScriptedHost(reply)

    async with open_session(source) as session:
        outcome = await session.solve("q", raising(RequestError("too long", "context_overflow")))
        assert outcome.output == [True, "context_overflow", "too long"]
        with pytest.raises(BudgetExhaustedError):
            await session.solve("q", raising(BudgetExhaustedError("spent")))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.solve("q", ScriptedHost(delay_s=60)), 0.1)
        assert (await session.solve("fine", ScriptedHost())).output == "fine"


@local_only
async def test_hashes_and_random_numbers_repeat(open_session):
    source = harness("""
        drawn = random.random()
        def solve(self, query):
            return [hash("x"), self.drawn, random.random()]
    """)
    runs = []
    for seeds in ((1, 2), (2, 1)):
        async with open_session(source) as session:
            runs.append(
                {seed: (await session.solve("q", ScriptedHost(), seed=seed)).output for seed in seeds}
            )
    assert runs[0] == runs[1]
    assert runs[0][1] != runs[0][2]


@local_only
async def test_the_manuals_example_retrieves(open_session):
    manual = (Path(__file__).parents[2] / "docs/harness.md").read_text(encoding="utf-8")
    async with open_session(manual.split("```python\n")[1].split("```")[0]) as session:
        await session.learn(rows(9), host := ScriptedHost())
        await session.freeze(host)
        await session.solve("7", host)
    assert json.loads(host.output("retrieve"))[0]["text"] == "text 7"


async def test_random_is_seeded_when_a_trial_is_the_first_to_import_it(open_session):
    source = harness("def solve(self, query):\n    import random\n    return random.random()")
    async with open_session(source) as session:
        drawn = [(await session.solve("q", ScriptedHost(), seed)).output for seed in range(40)]
    assert drawn == [random.Random(seed).random() for seed in range(40)]
