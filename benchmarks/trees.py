"""What a large tree adds to an iteration, and to the store. The harness calls no model.

An iteration here checks, runs and stores one proposal that edits one file, and renders the proposer's folder.
Run from the checkout: python -m benchmarks.trees [FILES] [ITERATIONS]
"""

import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.view import write_workspace
from meta_harness.proposer import iteration
from meta_harness.workspace import Workspace

HARNESS = """from meta_harness.harness import BaseHarness
class Harness(BaseHarness):
    def solve(self, query):
        return {"label": "intent_1"}
"""


def cpu_s() -> float:
    """Of this process and of the sandboxes that have ended."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def stored_bytes(root: Path) -> int:
    parts = ("blobs/*/*", "history.git/objects/*/*", "tables/*/trees/*", "tables/*/candidates/*")
    return sum(path.stat().st_size for part in parts for path in (root / "store").glob(part))


def measure(root: Path, files: int, iterations: int) -> None:
    write_workspace(root, 154)
    with (root / "meta-harness.toml").open("a") as file:
        file.write('[sandbox]\nkind = "local"\n')
    draws = random.Random(0)
    for number in range(files):
        path = root / f"mine/src/{number // 10}/{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(draws.randbytes(4000).hex("\n", 40))
    (root / "mine/harness.py").write_text(HARNESS)
    with Workspace(root).open() as run:
        wall, cpu = time.perf_counter(), cpu_s()
        parent = run.results.resolve("mine").name
        view = run.analyze().path
        print(
            f"{files:,} files, first time: {time.perf_counter() - wall:.2f} s, {cpu_s() - cpu:.2f} s of CPU"
        )
        before, times = stored_bytes(root), []
        for number in range(iterations):
            folder = view / f"proposals/next_{number}"
            (folder / "src").mkdir(parents=True)
            (folder / "src/prompt.txt").write_text(f"Version {number}")
            (folder / "proposal.json").write_text(json.dumps({"parent": parent}))
            wall, cpu = time.perf_counter(), cpu_s()
            (parent,) = run.loop.wait(iteration.submit(run.evaluator)).candidates
            times.append((time.perf_counter() - wall, cpu_s() - cpu))
    wall, cpu = map(median, zip(*times, strict=True))
    added = (stored_bytes(root) - before) / iterations
    print(f"{files:,} files, an iteration: {wall:.2f} s, {cpu:.2f} s of CPU, {added:,.0f} bytes stored")


def main(files: int = 2000, iterations: int = 10) -> None:
    for count in (1, files):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), count, iterations)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
