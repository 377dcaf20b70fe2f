"""Finds what would stop a search, before it starts."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from meta_harness.core.config import CONFIG_NAME
from meta_harness.core.config.search import SandboxConfig
from meta_harness.core.event_loop import run_sync
from meta_harness.core.observer import Observer
from meta_harness.errors import InputError, MetaHarnessError, RequestError, SandboxError
from meta_harness.evaluation.evaluator import Evaluator
from meta_harness.evaluation.task import Task
from meta_harness.evaluation.trial import Runner
from meta_harness.models.request import parse_request
from meta_harness.proposer import iteration as proposer
from meta_harness.proposer.checks.checker import require_passing_baseline
from meta_harness.release import live
from meta_harness.sandbox import Command, Sandbox, open_sandbox
from meta_harness.store.layout import LOCK_WAIT_S, writer_lock
from meta_harness.store.repair import repair
from meta_harness.workspace import Workspace

_LOW_DISK_BYTES = 200_000_000


class Finding(NamedTuple):
    subject: str
    ok: bool
    text: str


class _Notes(Observer):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def note(self, message: str) -> None:
        self.messages.append(message)


def diagnose(root: Path, *, call: bool = False) -> Iterator[Finding]:
    """Outside a workspace only the sandbox is checked. The model is called only with `call`."""
    if not root.is_dir():
        raise InputError(f"There is no folder {root}.")
    if not (root / CONFIG_NAME).exists():
        yield _check("sandbox", lambda: _sandbox(open_sandbox(SandboxConfig(), owner=root, hidden=())))
        yield Finding("workspace", True, f"none in {root.resolve()}; `init` or `demo` makes one")
        return
    try:
        workspace = Workspace(root, notes := _Notes())
        with writer_lock(workspace.layout, LOCK_WAIT_S):
            repaired = repair(workspace.layout, thorough=True)
        yield from (Finding("store", False, note) for note in repaired)
        with workspace.open(quick=True) as search:
            runner, wait = search.evaluator.runner, search.loop.wait
            yield _check("release", lambda: _release(workspace))
            yield from _data(runner.task)
            yield _check("seeds", lambda: ", ".join(seed.name for seed in search.results.register_seeds()))
            yield _check("sandbox", lambda: _sandbox(runner.runtime.sandbox))
            if runner.runtime.app:
                yield _check("app", lambda: _app(search.evaluator))
            yield _check("domain", lambda: wait(_domain(runner, notes)))
            yield _check("model", lambda: wait(_model(runner, call)))
            yield _check("proposer", lambda: wait(_proposer(search.evaluator)))
            free = shutil.disk_usage(root).free
            yield Finding("disk", free > _LOW_DISK_BYTES, f"{free / 1e9:.1f} GB free")
    except MetaHarnessError as error:
        yield Finding("workspace", False, str(error))


def _check(subject: str, probe: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, probe())
    except (MetaHarnessError, RequestError) as error:
        return Finding(subject, False, str(error))


def _data(task: Task) -> Iterator[Finding]:
    for name, dataset in task.datasets.items():
        sizes = [f"{len(samples):,} {split}" for split, samples in dataset.splits.items()]
        labels = [f"{len(dataset.labels)} labels"] if dataset.labels else []
        yield Finding("data", True, f"{name}: {', '.join([*sizes, *labels])}")
        for note in dataset.notes:
            yield Finding("data", True, note)


def _release(workspace: Workspace) -> str:
    release = live(workspace)
    return f"{release.harness(workspace.layout).name} is live" if release else "nothing is live"


def _sandbox(sandbox: Sandbox) -> str:
    async def try_to_read(path: str) -> bytes:
        script = "import sys\ntry: open(sys.argv[1])\nexcept OSError: print('refused')"
        async with sandbox.spawn(Command((sandbox.python, "-c", script, path))) as process:
            return await process.stdout.read()

    with tempfile.NamedTemporaryFile() as file:
        if run_sync(try_to_read(file.name)).strip() != b"refused":
            raise SandboxError(f"A trial program did not run confined in the {sandbox.name} sandbox.")
    return sandbox.description


def _app(evaluator: Evaluator) -> str:
    tree = evaluator.results.resolve("baseline").tree
    return f"runs on {evaluator.runner.runtime.environment(tree).description}"


async def _domain(runner: Runner, notes: _Notes) -> str:
    """Prepares as a search does, which covers the scorer, the documents and the judges."""
    notes.messages.clear()
    await runner.prepare()
    return " ".join(notes.messages) or runner.task.domain.name


async def _model(runner: Runner, call: bool) -> str:
    model = runner.model.config
    await runner.model.prepare()
    price = "free" if runner.model.pricing.free else f"at most ${runner.task.config.budget.usd:g} a run"
    if not call:
        return f"{model.name} through `{model.provider}`, {price}; --call tries it"
    request = parse_request({"messages": [{"role": "user", "content": "Say ok."}], "max_tokens": 16}, model)
    completion = await runner.model.complete(request, fresh=True)
    return f"{model.name} answered in {completion.reply.latency_s:.2f} s; {price}"


async def _proposer(evaluator: Evaluator) -> str:
    proposer.prepare(evaluator)
    await require_passing_baseline(evaluator)
    return evaluator.results.task.config.proposer.kind
