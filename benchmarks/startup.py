"""Fixed costs, on a simulated model: a small `eval` beside DSPy, and a whole search beside GEPA.

    python -m benchmarks.startup [--samples 200] [--all] [eval] [search]

Times are of whole processes, each in a new workspace and with default settings. CPU is that of a process and
of the children that it waited for, which leaves out a Prefect server that was running already.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import tomli_w

from benchmarks.instant_model import instant_model
from benchmarks.peers import peer_command
from benchmarks.throughput import CONCURRENCY, ENVIRONMENT, Timing, eval_command, make_workspace
from meta_harness.flows.server_process import EmbeddedServer
from meta_harness.store.login import USER
from meta_harness.workspace import Workspace

OURS = [sys.executable, "-m", "meta_harness"]
ITERATIONS = 10
LIBRARIES = """import gc, os
gc.disable()
import click, duckdb, pydantic.main, pydantic.fields, pyarrow.parquet, polars
import aiohttp, genai_prices.data, dulwich.repo, filelock
os._exit(0)
"""
PROPOSER = """import json

from meta_harness.proposer.base import Proposer


class Scripted(Proposer):
    def max_usd(self):
        return 0

    async def propose(self, context):
        (folder := context.folder / "proposals" / f"p{context.iteration}").mkdir()
        source = (self.root / "ask.py").read_text()
        (folder / "harness.py").write_text(source.replace("query.", f'("{context.iteration} " + query).'))
        (folder / "proposal.json").write_text(json.dumps({"parent": "ask", "hypothesis": "Another wording."}))
"""


def timed(command, folder, **variables):
    before, started = sum(os.times()[2:4]), time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return Timing(time.perf_counter() - started, sum(os.times()[2:4]) - before, done.stdout)


def middle(timings):
    return Timing(median(each.wall_s for each in timings), median(each.cpu_s for each in timings), "")


def report(what, timing, other=None, name=""):
    line = f"{what:44} {timing.wall_s:6.2f} s {timing.cpu_s:6.2f} s of CPU"
    if other:
        line += f"  {timing.wall_s / other.wall_s:.2f} of {name}'s time"
        line += f", {timing.cpu_s / other.cpu_s:.2f} of its CPU"
    print(line, flush=True)


def evaluations(scratch, url, options):
    dspy = peer_command("dspy", "run_dspy.py")
    timed(eval_command(), make_workspace(scratch, url, 10))  # The first on a machine binds the views.
    for samples in (10, 100, 1000):
        ours, theirs, right = [], [], len(range(0, samples, 4)) / samples
        for _ in range(options.rounds if samples < 1000 else 1):
            root = make_workspace(scratch, url, samples)
            theirs.append(timed([*dspy, "rows.jsonl", url, str(CONCURRENCY)], root))
            ours.append(timed(eval_command(), root))
            assert float(theirs[-1].output.split()[-1]) == json.loads(ours[-1].output)["score"] == right
        report(f"DSPy, {samples:,} samples", middle(theirs))
        report(f"eval, {samples:,} samples", middle(ours), middle(theirs), "DSPy")
    loads = [timed([sys.executable, "-c", LIBRARIES], root, OPENBLAS_THREAD_TIMEOUT="20") for _ in range(3)]
    report("importing eval's libraries alone", middle(loads))
    status, again, rows = (
        [timed([*OURS, *arguments], root) for _ in range(options.rounds)]
        for arguments in (["status"], ["eval", "ask.py", "--json"], ["sql", "from trials"])
    )
    assert json.loads(again[-1].output) == json.loads(ours[-1].output)
    report("status", middle(status))
    report("eval of the unchanged candidate", middle(again), middle(status), "status")
    report('sql "from trials": 200 inputs of 2 KB', middle(rows))


def search_workspace(scratch, url, samples):
    """With a package that provides the scripted proposer. Put its folder `plugin` on the import path."""
    root = make_workspace(scratch, url, samples)
    (info := root / "plugin" / "scripted-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: scripted\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[meta_harness.proposers]\nscripted = scripted:Scripted\n")
    (info.parent / "scripted.py").write_text(PROPOSER)
    with (root / "meta-harness.toml").open("a") as file:
        search = {"seeds": ["ask.py"], "iterations": ITERATIONS, "patience": ITERATIONS}
        file.write(tomli_w.dumps({"search": search, "proposer": {"kind": "scripted"}}))
    return root


def searches(scratch, url, options):
    template, home = search_workspace(scratch, url, options.samples), str(scratch / "prefect")

    def ours(name, command=(*OURS, "search"), **variables):
        root = shutil.copytree(template, scratch / name)
        timing = timed(command, root, PYTHONPATH=str(root / "plugin"), PREFECT_HOME=home, **variables)
        with Workspace(root).analysis() as analysis:
            [made] = analysis.rows("select count(distinct candidate) as n, sum(calls) as calls from trials")
            [best] = analysis.rows("select max(score) as score from leaderboard")
        assert made["n"] == ITERATIONS + 1 and abs(best["score"] - 0.25) < 0.02, (made, best)
        return timing, made["calls"]

    timings = {}
    if options.all:
        plain = [sys.executable, "-c", "import meta_harness; meta_harness.Workspace().search()"]
        timings["Workspace.search, with no Prefect"] = ours("plain", plain)
        timings["search, embedded server's first start"] = ours("first")
    (server := EmbeddedServer.shared(Path(home))).ready.result()
    login = {"PREFECT_API_URL": server.url, "PREFECT_API_AUTH_STRING": f"{USER}:{server.password}"}
    timings["search, running server"] = ours("running", **login)
    timings["search, embedded server"] = ours("embedded")
    [calls] = {calls for _, calls in timings.values()}
    sizes = map(str, (CONCURRENCY, ITERATIONS, calls))
    gepa = timed([*peer_command("gepa", "run_gepa.py"), "rows.jsonl", url, *sizes], template)
    made, candidates, score = map(float, gepa.output.split()[-3:])
    assert 0 <= calls - made <= ITERATIONS and candidates == ITERATIONS + 1 and abs(score - 0.25) < 0.05
    report(f"GEPA, {made:,.0f} calls to our {calls:,}", gepa)
    for what, (timing, _) in timings.items():
        report(what, timing, gepa, "GEPA")


PARTS = {"eval": evaluations, "search": searches}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=" or ".join(PARTS))
    parser.add_argument("--samples", type=int, default=200, help="of the search")
    parser.add_argument("--rounds", type=int, default=3, help="of each short command")
    parser.add_argument("--all", action="store_true", help="also with no Prefect, and on its first start")
    options = parser.parse_args()
    for part in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch, instant_model() as (_, url):
            PARTS[part](Path(scratch), url, options)


if __name__ == "__main__":
    main()
