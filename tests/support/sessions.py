"""A scripted host, and harness sessions in real sandboxes."""

import asyncio
import textwrap
from contextlib import asynccontextmanager

import pytest

from meta_harness.records import Tree
from meta_harness.runtime.session import HarnessSession
from meta_harness.sandbox import open_sandbox

TASK = {"domain": "classification", "description": "Route it.", "labels": ["a", "b"], "multi_label": False}
IMPORTS = (
    "import os, random, signal, sys, threading, time; "
    "from meta_harness.harness import BaseHarness, Document, RequestError\n"
)


class ScriptedHost:
    """Answers with `reply(arguments)`, or else with the last message's text."""

    def __init__(self, reply=None, delay_s=0.0):
        self.reply = reply or (lambda arguments: arguments["messages"][-1]["content"])
        self.delay_s = delay_s
        self.steps = []
        self.calls = []
        self.restarts = 0

    def record(self, step):
        self.steps.append(step)

    def restart(self):
        self.restarts += 1
        self.steps.clear()
        self.calls.clear()

    async def call(self, service, arguments):
        self.calls.append((service, arguments))
        if self.delay_s:
            await asyncio.sleep(self.delay_s)
        reply = self.reply(arguments)
        return {"text": reply, "stop_reason": "end", "tool_calls": []} if isinstance(reply, str) else reply

    def output(self, kind):
        return "".join(step.output for step in self.steps if step.kind == kind)


def harness(body):
    """Source whose line 3 is the first line of the class's body."""
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return f"{IMPORTS}class Harness(BaseHarness):\n{body}\n"


def rows(count):
    return [{"input": f"text {n}", "label": "ab"[n % 2], "labels": ["ab"[n % 2]]} for n in range(count)]


@pytest.fixture
def open_session(sandbox_config, tmp_path):
    """Opens a session on each kind of sandbox in turn, and loads the source unless told not to."""

    @asynccontextmanager
    async def opened(source, *, task=TASK, concurrency=8, load=True, **limits):
        config = sandbox_config.model_copy(update=limits)
        sandbox = open_sandbox(config, owner=tmp_path, hidden=())
        tree = Tree.of(source) if isinstance(source, str) else source
        async with HarnessSession(sandbox, config, tree, task=task, concurrency=concurrency) as session:
            if load:
                outcome = await session.load(ScriptedHost())
                assert outcome.status == "ok", outcome
            yield session

    return opened
