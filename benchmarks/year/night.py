"""One real day and night of a workspace: traffic, labels, a search, a test, the release's check, upkeep.

The model and the proposer are scripted, and Prefect is left out. All else is the product's own code.
"""

import asyncio
import json
import os
import random
import re
import threading
import time
import zlib
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import tomli_w

from benchmarks.instant_model import Server, response
from meta_harness import release
from meta_harness.proposer.folder.summary import estimate_tokens
from meta_harness.proposer.transcript import tool_step
from meta_harness.pruning import prune
from meta_harness.records import Step
from meta_harness.release_check import check_release
from meta_harness.serving.labels import Label, add_labels
from meta_harness.store.compaction import compact_tables
from meta_harness.store.generations import Generations
from meta_harness.store.layout import writer_lock
from meta_harness.workspace import Workspace

ROWS = {"train": 275, "search": 100, "test": 125}
REQUESTS = 200
"""Served each day."""
TOOL_CALLS = 12
"""In each transcript of the proposer."""
LABELS = [f"intent_{number}" for number in range(12)]
_draw = random.Random(0)
WORDS = ["".join(_draw.choices("etaoinshrdlucmfwyp", k=_draw.randint(3, 9))) for _ in range(2000)]
_HINT = """
    def hint_{0}(self, query: str) -> str:
        if len(query.split()) < {0}:
            return ""
        return "Hint 0/{0}"
"""
SEED = f'''"""Five close examples, and six hints."""

from meta_harness.harness.classifier import Classifier


class Harness(Classifier):
    def build_context(self, query, retrieved):
        hints = [{", ".join(f"self.hint_{number}" for number in range(6))}]
        return self.prompt(query, retrieved, note=". ".join(hint(query) for hint in hints))
{"".join(map(_HINT.format, range(6)))}'''


def chance(*parts):
    """From 0 to 1, and the same for the same parts."""
    return zlib.crc32(repr(parts).encode()) * 2654435761 % 2**32 / 2**32


def ticket(*key):
    return " ".join(random.Random(repr(key)).choices(WORDS, k=18))


def label_of(text):
    return LABELS[int(chance(text) * len(LABELS))]


def name_of(iteration, number):
    """As with real names, their order says nothing of their age."""
    return f"{WORDS[int(chance(iteration, number) * len(WORDS))]}_{iteration}_{number}"


def reply(prompt):
    """A hint makes a seventh of the inputs easier or harder, and one in three also does harm to all.

    The number before its slash has no effect.
    """
    text, hints = re.findall(r"Text: ([a-z ]+)", prompt)[-1], re.findall(r"Hint \d+/(\d+)", prompt)
    ease = chance(text, "ease") + sum(
        chance(text, hint) - 0.5 for hint in hints if chance(hint, text) < 1 / 7
    )
    ease -= 0.25 * sum(int(hint) % 3 == 0 and len(hint) > 1 for hint in hints)
    return label_of(text if ease > 0.35 else text[1:])


class _Connection(Server):
    def answer(self, head, body):
        prompt = body.decode()
        message = {"role": "assistant", "content": reply(prompt) if "Text: " in prompt else "ok"}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        usage = {"prompt_tokens": len(prompt) // 4, "completion_tokens": 3}
        self.transport.write(response({"object": "chat.completion", "choices": [choice], "usage": usage}))


@contextmanager
def scripted_model(port=0):
    """Serves on loopback from a thread, and yields its port."""
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(loop.create_server(_Connection, "127.0.0.1", port, backlog=1024))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()


def port_of(root):
    """The model's address is part of what makes a result current, so a workspace keeps its port."""
    return int(re.search(r":(\d+)/", Workspace(root).config.model.base_url)[1])


def create(root: Path, port):
    root.mkdir(parents=True)
    for split, count in ROWS.items():
        texts = (ticket(split, number) for number in range(count))
        (root / f"{split}.csv").write_text(
            "".join(["text,label\n", *(f"{t},{label_of(t)}\n" for t in texts)])
        )
    (root / "seed.py").write_text(SEED)
    model = {"provider": "openai", "name": "scripted", "base_url": f"http://127.0.0.1:{port}/v1"}
    settings = {
        "task": {split: f"{split}.csv" for split in ROWS} | {"input": "text", "label": "label"},
        "model": model | {"price": {"input": 1, "output": 5}},
        "sandbox": {"kind": "local"},
        "search": {"seeds": ["seed.py"]},
        "store": {"keep_days": 30},
    }
    (root / "meta-harness.toml").write_text(tomli_w.dumps(settings))


def cpu_s():
    """Of this process, and of those of its children that have ended."""
    return sum(os.times()[:4])


class ScriptedProposer:
    """Each proposal changes one hint of the leader. The transcript has the size of a short agent's."""

    def __init__(self):
        self.prompt_tokens = []

    async def propose(self, context):
        prompt = context.instructions + context.briefing
        self.prompt_tokens.append(estimate_tokens(prompt))
        context.record(Step("prompt", output=prompt))
        [leader] = context.sql(
            "select candidate, source from leaderboard join candidates using (candidate) where rank = 1"
        )
        traces = sorted((context.folder / "candidates" / leader["candidate"] / "trajectory").iterdir())
        draw = random.Random(context.iteration)
        for trace in draw.sample(traces, TOOL_CALLS):
            path = str(trace.relative_to(context.folder))
            context.record(tool_step("bash", {"command": f"cat {path}"}, trace.read_text(), paths=[path]))
        hints = list(re.finditer(r"(?<=Hint )\d+/\d+", source := leader["source"]))
        for number, hint in enumerate(draw.sample(hints, context.config.search.candidates)):
            folder = context.folder / "proposals" / name_of(context.iteration, number)
            folder.mkdir()
            edited = f"{source[: hint.start()]}0/{draw.randrange(10**6)}{source[hint.end() :]}"
            (folder / "harness.py").write_text(edited)
            about = {"parent": leader["candidate"], "hypothesis": f"Try {ticket(folder.name)}."}
            (folder / "proposal.json").write_text(json.dumps(about))
        await context.check()


def search(root, mark=lambda search: None):
    """The nightly search. `mark` is called before each iteration, and after the last."""
    proposer = ScriptedProposer()
    with (
        patch("meta_harness.proposer.rules.RulesProposer.propose", proposer.propose),
        Workspace(root).open(labels=True) as opened,
    ):
        plan = opened.plan(more=opened.project.config.schedule.more)
        plan.check()
        opened.evaluate_pending()
        mark(opened)
        while iteration := plan.next():
            opened.propose(opened.analyze(), iteration, plan.target)
            opened.evaluate_pending()
            mark(opened)
        plan.finish()
    return proposer


def send_labels(root, days, labels):
    texts = [ticket("served", day, number) for day in days for number in range(labels)]
    if texts:
        add_labels(Workspace(root), [Label(label_of(text), text) for text in texts])


async def _serve(root, day):
    from tests.support.releases import served

    async with served(SimpleNamespace(root=root)) as client:
        for number in range(REQUESTS):
            status, answer = await client.predict(ticket("served", day, number))
            assert status == 200, answer


def upkeep(root):
    """As the flow `compaction`."""
    workspace = Workspace(root)
    with writer_lock(workspace.layout):
        prune(workspace, scheduled=True)
    compact_tables(Generations(workspace.layout.store))
    workspace.analysis(register_edits=False).close()


def night(root, number, labels, *, promote):
    """With `promote`, the best candidate that is not live is tested, and released whatever the verdict."""
    workspace = Workspace(root)
    if live := release.live(workspace):
        asyncio.run(_serve(root, number))
    send_labels(root, [number], labels)
    search(root)
    if promote:
        ranked = workspace.sql("select candidate from leaderboard where origin <> 'seed'")["candidate"]
        finalist = next(name for name in ranked if not live or name != live.candidate)
        workspace.test(finalist)
        workspace.promote(finalist, force=True)
    check_release(Workspace(root))
    upkeep(root)


class Clock:
    """Moves `time.time`, so that night number `last` is tonight."""

    def __init__(self, last):
        self._last, self._real, self._behind_s = last, time.time, 0.0

    def __enter__(self):
        self._patch = patch("time.time", lambda: self._real() - self._behind_s)
        self._patch.start()
        return self

    def __exit__(self, *_):
        self._patch.stop()

    def set(self, night):
        self._behind_s = (self._last - night) * 86400.0
