"""One trial of an app, in each sandbox: forked or started anew, and who its model calls belong to."""

import asyncio
import json
import textwrap
from contextlib import asynccontextmanager

import pytest

from meta_harness.core.config.task import AppConfig
from meta_harness.core.observer import Observer
from meta_harness.errors import UNREACHABLE, ProviderUnavailableError
from meta_harness.records import Candidate, Tree
from meta_harness.runtime import Runtime
from tests.support.apps import CLIENT
from tests.support.sessions import ScriptedHost

UNSET = "[type=missing, input_value={}, input_type=dict]"
TASK = {"has_labels": False, "columns": ["text"], "structured": False}


class Notes(Observer):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


def echo(arguments):
    text = json.loads(arguments["body"])["messages"][-1]["content"]
    return {"status": 200, "headers": {}, "body": json.dumps({"choices": [{"message": {"content": text}}]})}


@pytest.fixture
def open_app(sandbox_config, tmp_path):
    @asynccontextmanager
    async def opened(source, files=None, task=None, limits=None, **settings):
        files = {"main.py": textwrap.dedent(source), "client.py": CLIENT, **(files or {})}
        tree = Tree().changed({path: text.encode() for path, text in files.items()})
        app = AppConfig(
            **(settings if {"command", "prompt"} & settings.keys() else {"entry": "main:run", **settings})
        )
        observer = Notes()
        runtime = Runtime(sandbox_config.model_copy(update=limits or {}), tmp_path, (), 8, observer, app)
        async with runtime.session(Candidate("app", tree), TASK | (task or {})) as session:
            session.loaded, session.notes = await session.load(ScriptedHost(echo)), observer.notes
            yield session

    return opened


async def answers(session, *inputs):
    hosts = [ScriptedHost(echo, delay_s=0.01) for _ in inputs]
    outcomes = await asyncio.gather(*map(session.solve, inputs, hosts))
    assert {outcome.status for outcome in outcomes} == {"ok"}, outcomes
    return [outcome.output["answer"] for outcome in outcomes], hosts


def is_anew(session):
    return any("anew" in note for note in session.notes)


async def test_calls_from_threads_and_children_land_in_their_own_trial(open_app):
    source = """
        import asyncio, subprocess, sys
        from client import ask
        SEEN = [ask("", "on import")]

        async def run(text):
            SEEN.append(await asyncio.to_thread(ask, "", text))
            child = f"from client import ask; print(ask('', {text!r} * 2))"
            return [*SEEN, subprocess.check_output([sys.executable, "-c", child], text=True).strip()]
    """
    async with open_app(source) as session:
        results, hosts = await answers(session, *"abcd")
    assert results == [["on import", text, text * 2] for text in "abcd"]
    for text, host in zip("abcd", hosts, strict=True):
        assert [json.loads(call["body"])["messages"][-1]["content"] for _, call in host.calls] == [
            text,
            text * 2,
        ]
    assert not is_anew(session)


@pytest.mark.parametrize(
    "on_import",
    [
        "import threading, time; threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
        "import logging; logging.basicConfig(filename='app.log')",
        "open(__file__ + '.started', 'w').close()",
        "",
    ],
)
async def test_an_app_that_cannot_be_forked_starts_anew_and_keeps_nothing(open_app, on_import):
    source = f"""
        {on_import}
        from client import ask

        def run(text):
            with open(__file__ + ".seen", "a+") as seen:
                seen.write(ask("", text))
                seen.seek(0)
                return seen.read()
    """
    async with open_app(source) as session:
        results, hosts = await answers(session, *"abc")
    assert results == list("abc")
    assert [len(host.calls) for host in hosts] == [1, 1, 1]
    assert is_anew(session)


async def test_columns_reach_a_function_by_name_or_as_one_object(open_app):
    row = {"subject": "Late", "items": [1, 2]}
    for signature, result in (("items, subject", "[subject, items]"), ("row", "list(row.values())")):
        async with open_app(f"def run({signature}): return {result}", task={"structured": True}) as session:
            assert (await answers(session, json.dumps(row)))[0] == [["Late", [1, 2]]]


@pytest.mark.parametrize("signature", ["amount: float, gift: bool, n: int | None, code: Absent", "o: Order"])
async def test_cells_become_what_the_annotations_ask_for(open_app, signature):
    source = f"""
        from __future__ import annotations
        from dataclasses import dataclass

        @dataclass
        class Order:
            amount: float
            gift: bool
            n: int | None
            code: str

        def run({signature}):
            return list(vars(o).values() if "o" in locals() else locals().values())
    """
    rows = [{"amount": amount, "gift": "False", "n": "", "code": "007"} for amount in ("90.5", "unknown")]
    async with open_app(source, task={"structured": True}) as session:
        results, _ = await answers(session, *map(json.dumps, rows))
    assert results == [[90.5, False, None, "007"], ["unknown", False, None, "007"]]


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("import os; os.environ['SHOP_NAME']", "`[app] env`"),
        ("open('logs/app.log', 'a')", "`.gitkeep`"),
        (f"raise ValueError('2 validation errors for Settings a {UNSET} b {UNSET}')", "a b. The app gets no"),
    ],
)
async def test_a_missing_variable_or_folder_comes_with_advice(open_app, source, advice):
    async with open_app(source) as session:
        assert advice in session.loaded.error


@pytest.mark.parametrize("fork", [True, False])
async def test_a_failure_names_its_place_in_the_app(open_app, fork):
    files = {"harness.py": "def fail(text):\n    raise KeyError(text)\n"}
    async with open_app("from harness import fail as run", files, fork=fork) as session:
        outcome = await session.solve("x", ScriptedHost())
    assert (outcome.status, outcome.error, outcome.error_site) == (
        "error",
        "KeyError: 'x'",
        "harness.py:fail:2",
    )


async def test_a_command_reads_its_input_and_ends_with_json(open_app):
    script = """
        read -r job
        echo working
        case "$job" in *bad*) echo "No such order" >&2; exit 3;; esac
        echo "$job"
    """
    async with open_app("", {"run.sh": script}, command=["sh", "run.sh"]) as session:
        good, bad = (
            await session.solve("é", host := ScriptedHost()),
            await session.solve("bad", ScriptedHost()),
        )
    assert (good.output, host.output("stdout")) == ({"input": "é"}, "working\n")
    assert bad.error == "The program ended with status 3. No such order"


async def test_a_fixed_address_is_reported_though_the_app_hides_the_failure(open_app):
    # The name is refused inside the trial's process, before any lookup.
    source = """
        import socket

        def run(text):
            try:
                socket.getaddrinfo("api.openai.com", 443)
            except OSError:
                return "a fallback"
    """
    async with open_app(source) as session:
        outcome = await session.solve("x", ScriptedHost())
    assert outcome.error.startswith(f"{UNREACHABLE}api.openai.com:443")
    assert "OPENAI_BASE_URL" in outcome.error


async def test_the_providers_failure_and_the_limit_on_calls_cannot_be_caught(open_app):
    source = """
        from client import ask

        def run(text):
            for _ in range(5):
                try:
                    ask("", text)
                except OSError:
                    pass
            return "a fallback"
    """

    def outage(arguments):
        raise ProviderUnavailableError("down")

    async with open_app(source, limits={"max_requests": 3}) as session:
        with pytest.raises(ProviderUnavailableError):
            await session.solve("x", ScriptedHost(outage))
        outcome = await session.solve("x", host := ScriptedHost(echo))
    assert (outcome.status, len(host.calls)) == ("timeout", 3)


async def test_a_value_from_this_machine_reaches_the_app_and_not_its_trace(open_app, monkeypatch):
    monkeypatch.setenv("ORDERS_PASSWORD", "hunter2-of-orders")
    source = """
        import os

        def run(text):
            print(os.environ["DSN"], len(os.environ["DSN"]), "ORDERS_PASSWORD" in os.environ)
            raise OSError(os.environ["DSN"])
    """
    async with open_app(source, env={"DSN": "me:$ORDERS_PASSWORD"}) as session:
        outcome = await session.solve("x", host := ScriptedHost())
    assert (outcome.error, host.output("stdout")) == ("OSError: me:[redacted]", "me:[redacted] 20 False\n")
    assert "hunter2" not in host.output("traceback")
