"""What a large harness folder or app adds to an iteration, and to the store. Neither calls a model.

An iteration here checks, runs and stores one proposal that edits one file, and renders the proposer's folder.
Run from the checkout: python -m benchmarks.trees [FILES] [ITERATIONS]
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks.scripted import write_workspace
from meta_harness.evaluation.baseline import snapshot
from meta_harness.proposer import iteration
from meta_harness.workspace import Workspace

HARNESS = """from meta_harness.harness import BaseHarness
class Harness(BaseHarness):
    def solve(self, query):
        return {"label": "intent_1"}
"""
APP = """from pathlib import Path
def solve(text):
    prompt = Path(__file__).parent / "src/prompt.txt"
    return prompt.read_text() if prompt.exists() else "intent_1"
"""
APP_TABLE = '[app]\nroot = "mine"\nentry = "main:solve"\n'


def cpu_s() -> float:
    """Of this process and of the sandboxes that have ended."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def stored_bytes(root: Path) -> int:
    parts = ("blobs/*/*", "history.git/objects/*/*", "tables/*/trees/*", "tables/*/candidates/*")
    return sum(path.stat().st_size for part in parts for path in (root / "store").glob(part))


def write_files(folder: Path, files: int) -> None:
    draws = random.Random(0)
    folder.mkdir()
    for number in range(files):
        path = folder / f"src/{number // 10}/{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(draws.randbytes(4000).hex("\n", 40))


@contextmanager
def timed(times: list[tuple[float, float]]) -> Iterator[None]:
    wall, cpu = time.perf_counter(), cpu_s()
    yield
    times.append((time.perf_counter() - wall, cpu_s() - cpu))


def report(what: str, times: list[tuple[float, float]], stored: float | None = None) -> None:
    wall, cpu = map(median, zip(*times, strict=True))
    print(f"  {what}: {wall:.2f} s, {cpu:.2f} s of CPU", *[f"{stored:,.0f} bytes stored"] if stored else [])
    times.clear()


def measure(root: Path, files: int, iterations: int, is_app: bool) -> None:
    print(f"{'An app' if is_app else 'A harness'} of {files:,} files")
    write_workspace(root, 154)
    with (root / "meta-harness.toml").open("a") as file:
        file.write('[sandbox]\nkind = "local"\n' + APP_TABLE * is_app)
    write_files(mine := root / "mine", files)
    (mine / ("main.py" if is_app else "harness.py")).write_text(APP if is_app else HARNESS)
    for words in (["init", "-q"], ["add", "-A"]) if is_app else ():
        subprocess.run(["git", "-C", mine, *words], check=True)
    times: list[tuple[float, float]] = []
    with ExitStack() as stack:
        with timed(times):
            run = stack.enter_context(Workspace(root).open())
            parent = run.results.resolve("baseline" if is_app else "mine").name
            view = run.analyze().path
        report("first time", times)
        before = stored_bytes(root)
        for number in range(iterations):
            folder = view / f"proposals/next_{number}"
            (prompt := folder / f"{'app/' * is_app}src/prompt.txt").parent.mkdir(parents=True)
            prompt.write_text(f"Version {number}")
            (folder / "proposal.json").write_text(json.dumps({"parent": parent}))
            with timed(times):
                (parent,) = run.loop.wait(iteration.submit(run.evaluator)).candidates
        report("an iteration", times, (stored_bytes(root) - before) / iterations)
        if is_app:
            with timed(times):
                snapshot(run.results.task)
            report("reading the repository, once a run", times)


def main(files: int = 2000, iterations: int = 10) -> None:
    for is_app, count in product((False, True), (1, files)):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), count, iterations, is_app)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
