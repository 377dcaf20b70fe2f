"""Kills a real `search` with SIGKILL at random moments, resumes it, and compares it with an unbroken run.

    python -m benchmarks.crashes [--kills 50] [--seed 0] [--image IMAGE]

The model is scripted and the rows are generated. Each search is forked from a process that has done the
imports, so that the kills land in the work. With --image, candidates run in Docker.
"""

import argparse
import multiprocessing
import os
import random
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
import pyarrow.parquet as pq

from meta_harness.sandbox.engine import OWNER
from meta_harness.store.layout import Layout
from tests.support.model_server import ModelServer
from tests.support.workspaces import LABELS, Folder, write_rows

CONCURRENCY = 4
PRELOADED = ["meta_harness.cli", "meta_harness.flows.search", "tests.support.workspaces", "polars", "psutil"]
# The scripted replies have two tokens at most. A call lost to a kill is charged for its longer limit.
ANSWERED = "output_tokens <= 2"
RESULTS = (
    "select candidate, version, parent, status, iteration, origin from candidates order by serial",
    "select candidate, score, tokens from leaderboard order by candidate",
    "select candidate, sample_id, repeat, prediction, score, status, calls from trials order by all",
    "select candidate, sample_id, count(*) from steps where split = 'search' group by all order by all",
    "select iteration, status, accepted, rejected from iterations order by iteration",
    "select count(*), sum(input_tokens), sum(output_tokens), round(sum(cost_usd), 9) from charges "
    f"where role <> 'check' and {ANSWERED}",
)


def reply(prompt):
    """Right for about two prompts in three, and always the same for one prompt."""
    number = int([0, *re.findall(r"ticket (\d+)", prompt)][-1])
    return LABELS[(number + (zlib.crc32(prompt.encode()) % 3 == 0)) % 3]


def make_folder(root, server, iterations, image):
    folder, draw = Folder(root, server.url), random.Random(0)
    for split, first, count in (("train", 0, 30), ("search", 300, 90)):
        numbers = range(first, first + count)
        words = {n: " ".join(f"w{draw.randrange(20) + 4 * (n % 3)}" for _ in range(4)) for n in numbers}
        write_rows(root / f"{split}.csv", [(f"ticket {n} {words[n]}", LABELS[n % 3]) for n in numbers])
    folder.configure(
        search={"seeds": ["nearest_neighbour", "few_shot"], "iterations": iterations},
        model={"concurrency": CONCURRENCY, "max_tokens": 16, "price": {"input": 1, "output": 5}},
        sandbox={"kind": "docker", "image": image} if image else {},
    )
    return folder


def search_in_child(root, events, environment):
    """The command itself, reporting when each stage begins and ends."""
    os.environ.update(environment)
    from meta_harness import search
    from meta_harness.cli import main

    def report(owner, stage):
        inner = getattr(owner, stage)

        def reported(*arguments, **options):
            events.send(stage)
            try:
                return inner(*arguments, **options)
            finally:
                events.send("between")

        setattr(owner, stage, reported)

    for stage in ("evaluate", "analyze", "propose"):
        report(search.Search, stage)
    log = os.open(f"{root}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv = ["meta-harness", "-C", str(root), "search"]
    main()


class Search:
    """One run of the command. `stage` is where it was last known to be."""

    def __init__(self, folder, environment):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self._events, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=search_in_child, args=(folder.root, theirs, environment))
        self._process.start()
        theirs.close()
        self._log = Path(f"{folder.root}.log")
        self.stage = "between"

    def stages(self):
        """Yields at each change of stage. The command must then end well."""
        with suppress(EOFError):
            while True:
                self.stage = self._events.recv()
                yield self.stage
        self._process.join()
        assert self._process.exitcode == 0, self._log.read_text()

    def finish(self):
        """The median time that each stage took."""
        marks = [(stage, time.monotonic()) for stage in self.stages()]
        spans = [(stage, end - start) for (stage, start), (_, end) in pairwise(marks)]
        return {stage: median(took for name, took in spans if name == stage) for stage, _ in spans}

    def has_ended(self):
        assert self._process.exitcode in (None, 0), self._log.read_text()
        return self._process.exitcode == 0

    def kill(self):
        """Kills the command alone, and checks that all that it started follows it."""
        process = psutil.Process(self._process.pid)
        process.suspend()
        started = process.children(recursive=True)
        process.kill()
        self._process.join()
        with suppress(EOFError):
            while self._events.poll():
                self.stage = self._events.recv()
        wait_until(lambda: not any(map(is_alive, started)), f"processes were left: {started}")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, complaint):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, complaint
        time.sleep(0.05)


def recorded_calls(folder):
    with closing(sqlite3.connect(f"file:{folder.root}/store/calls.sqlite?mode=ro", uri=True)) as ledger:
        return ledger.execute(f"select count(*) from charges where {ANSWERED}").fetchone()[0]


def read_every_file(folder):
    for path in (folder.root / "store").rglob("*.parquet"):
        pq.read_table(path)


def containers_of(folder):
    listing = ["docker", "ps", "-aq", f"--filter=label={OWNER}={folder.root}"]
    return subprocess.run(listing, capture_output=True, check=True).stdout


def break_search(folder, server, environment, durations, count, draw):
    """Kills up to `count` searches on one workspace, and sees it to its end. Returns each kill's facts."""
    server.prompts.clear()
    kills, lost = [], 0
    while len(kills) < count:
        search = Search(folder, environment)
        target = draw.choice(("evaluate", "evaluate", "analyze", "propose", "propose"))
        if target not in search.stages():
            break
        time.sleep(draw.uniform(0, 1.3 * durations[search.stage]))
        if search.has_ended():
            break
        search.kill()
        time.sleep(5 * server.latency_s)
        read_every_file(folder)
        in_flight = len(server.prompts) - recorded_calls(folder) - lost
        assert 0 <= in_flight <= CONCURRENCY, f"one kill lost {in_flight} replies"
        lost += in_flight
        kills.append((search.stage, in_flight))
        print(f"killed in {search.stage}, replies lost: {in_flight}", flush=True)
    else:
        Search(folder, environment).finish()
    [(answered, charged)] = folder.sql(f"select count(*) filter ({ANSWERED}), count(*) from charges")
    assert answered == len(server.prompts) - lost and charged >= len(server.prompts)
    return kills


def measure(scratch, environment, kills, *, seed=0, iterations=2, image=None):
    """Raises AssertionError at any difference. `environment` names the Prefect server."""
    draw = random.Random(seed)
    done, workspaces = [], 0
    with ModelServer(reply=reply, latency_s=0.005) as server:
        unbroken = make_folder(scratch / "unbroken", server, iterations, image)
        durations = Search(unbroken, environment).finish()
        expected, calls = [unbroken.sql(query) for query in RESULTS], len(server.prompts)
        while len(done) < kills:
            workspaces += 1
            folder = make_folder(scratch / f"broken-{workspaces}", server, iterations, image)
            done += break_search(folder, server, environment, durations, kills - len(done), draw)
            for query, rows in zip(RESULTS, expected, strict=True):
                assert folder.sql(query) == rows, f"{folder.root} differs in: {query}"
            read_every_file(folder)
            subprocess.run(
                ["git", "-C", folder.root / "store/history.git", "fsck", "--no-dangling"], check=True
            )
            assert not (image and containers_of(folder)), "a container was left"
            print(f"workspace {workspaces} equals the unbroken run; {len(done)} kills so far", flush=True)
    return {
        "kills": dict(Counter(stage for stage, _ in done)),
        "workspaces": workspaces,
        "candidates": dict(Counter(row[3] for row in expected[0])),
        "calls_a_search": calls,
        "replies_lost": sum(lost for _, lost in done),
        "most_lost_at_once": max(lost for _, lost in done),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--image")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PREFECT_HOME"] = f"{scratch}/prefect"
        import meta_harness.flows.embedded

        with meta_harness.flows.embedded.prefect_server(Layout(Path(scratch))) as ready:
            from prefect.settings import get_current_settings

            ready.result()
            api = get_current_settings().api
            environment = {
                "PREFECT_API_URL": api.url,
                "PREFECT_API_AUTH_STRING": api.auth_string.get_secret_value(),
            }
            print(measure(Path(scratch), environment, options.kills, seed=options.seed, image=options.image))


if __name__ == "__main__":
    main()
