"""`eval` beside DSPy and Inspect, on a simulated model. Run it on an idle machine.

    python -m benchmarks.throughput [--samples 10000] [--image IMAGE] [PART ...]

Times are of whole processes. CPU is the whole machine's, less the model's, so that containers count too.
Ours runs with its defaults: sandbox, call cache and full traces. With --image it also runs in Docker.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import tomli_w

from benchmarks.instant_model import ANSWER, instant_model
from benchmarks.peers import QUIET, peer_command
from meta_harness.workspace import Workspace

CONCURRENCY = 64
PROMPT_BYTES = 2048
CACHED_RUNS = 5
LABELS = (ANSWER, "login", "shipping", "refund")
ENVIRONMENT = {
    name: os.environ[name] for name in ("PATH", "HOME", "DOCKER_HOST") if name in os.environ
} | QUIET
HARNESS = """from meta_harness.harness import BaseHarness


class Harness(BaseHarness):
    def build_context(self, query, retrieved):
        return query.rjust({size}, ".")
"""

# The least that a process for each trial costs: no sandbox, model, cache or trace, and one forker a core.
FORKS = """import gc, json, os, sys
gc.freeze()
for _ in range(int(sys.argv[1])):
    if not os.fork():
        json.loads(json.dumps({"prompt": "x" * 2048}))
        os._exit(0)
    os.wait()
"""


class Timing(NamedTuple):
    wall_s: float
    cpu_s: float
    output: str


def busy_s(server):
    machine, model = psutil.cpu_times(), psutil.Process(server).cpu_times()
    return machine.user + machine.nice + machine.system + machine.softirq - model.user - model.system


def timed(command, folder, server):
    before, started = busy_s(server), time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return Timing(time.perf_counter() - started, busy_s(server) - before, done.stdout)


def make_workspace(scratch, url, samples, provider="openai", image=None, input_bytes=PROMPT_BYTES):
    """Every input is different, and a quarter of them have the model's one answer as their label."""
    root, draw = Path(tempfile.mkdtemp(dir=scratch)), random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlucmfwyp", k=draw.randint(3, 9))) for _ in range(5000)]
    with (root / "rows.jsonl").open("w") as file:
        for number in range(samples):
            text = f"{number} {' '.join(draw.choices(words, k=input_bytes // 6))}"[: input_bytes - 1] + "."
            print(json.dumps({"text": text, "label": LABELS[number % 4]}), file=file)
    (root / "ask.py").write_text(HARNESS.format(size=PROMPT_BYTES))
    model = {"provider": provider, "name": "instant", "concurrency": CONCURRENCY}
    settings = {
        "task": {"search": "rows.jsonl", "input": "text", "label": "label", "labels": LABELS},
        "model": {**model, "base_url": f"{url}/v1" if provider == "openai" else url},
        "sandbox": {"kind": "docker", "image": image} if image else {"kind": "local"},
    }
    (root / "meta-harness.toml").write_text(tomli_w.dumps(settings))
    return root


def eval_command(name="ask"):
    return [sys.executable, "-m", "meta_harness", "eval", f"{name}.py", "--json"]


def ours(root, server, name="ask"):
    timing = timed(eval_command(name), root, server)
    result = json.loads(timing.output)
    assert abs(result["score"] - 0.25) < 0.02 and not result["faults"], result
    return timing


def report(what, samples, timing, remark=""):
    rate, cpu_ms = samples / timing.wall_s, 1000 * timing.cpu_s / samples
    print(
        f"{what:28} {timing.wall_s:7.2f} s {rate:7.0f} samples/s {cpu_ms:6.2f} ms CPU each  {remark}",
        flush=True,
    )


def against_peers(scratch, options):
    with instant_model() as (server, url):
        root, peers = make_workspace(scratch, url, options.samples), {}
        for peer in ("dspy", "inspect"):
            command = [*peer_command(peer, f"run_{peer}.py"), root / "rows.jsonl", url, str(CONCURRENCY)]
            peers[peer] = timed(command, root, server)
            assert abs(float(peers[peer].output.split()[-1]) - 0.25) < 0.02, peers[peer].output
            report(peer, options.samples, peers[peer])
        forks = forking_alone(options.samples, root, server)
        report("forking alone", options.samples, forks, ratios(peers, forks))
        last = variants(scratch, options, server, url, peers)
        # Ours has now evaluated twice, so Inspect does too.
        timed(command, root, server)
        grouping = timed([*peer_command("inspect", "group_inspect.py"), "inspect-logs"], root, server)
    read, theirs_s = map(float, grouping.output.split())
    assert read == 2 * options.samples, read
    with Workspace(last).analysis() as analysis:
        started = time.perf_counter()
        analysis.rows("from failure_groups")
        ours_s = time.perf_counter() - started
    print(
        f"failure groups of {read:,.0f} trials: {ours_s:.3f} s; samples_df {theirs_s:.2f} s, "
        f"{theirs_s / ours_s:.0f} times as long"
    )


def forking_alone(samples, root, server):
    cores = len(os.sched_getaffinity(0))
    script = f'for _ in $(seq {cores}); do "$0" -S -c "$1" {samples // cores} & done; wait'
    return timed(["sh", "-c", script, sys.executable, FORKS], root, server)


def ratios(peers, timing):
    return ", ".join(f"{theirs.wall_s / timing.wall_s:.1f}x {peer}" for peer, theirs in peers.items())


def variants(scratch, options, server, url, peers):
    for image in dict.fromkeys([options.image, None]):
        for provider in ("anthropic", "openai"):
            root = make_workspace(scratch, url, options.samples, provider, image)
            timing = ours(root, server)
            name = f"{provider}, {'docker' if image else 'local'}"
            report(name, options.samples, timing, ratios(peers, timing))
    shutil.copy(root / "ask.py", root / "again.py")
    # So short a run feels every disturbance. Each has its own copy of the workspace, with its views built.
    copies = [shutil.copytree(root, f"{root}-{number}") for number in range(CACHED_RUNS)]
    for copy in copies:
        Workspace(copy).load()
    timings = sorted(ours(copy, server, "again") for copy in copies)
    spread = f"median of {CACHED_RUNS}, from {timings[0].wall_s:.2f} to {timings[-1].wall_s:.2f} s"
    report("again, all cached", options.samples, timings[CACHED_RUNS // 2], spread)
    return copies[-1]


def alone(scratch, options):
    with instant_model() as (server, url):
        variants(scratch, options, server, url, {})


def latency(scratch, options):
    with instant_model(0.2) as (server, url):
        timing = ours(make_workspace(scratch, url, options.samples), server)
    ideal_s = 0.2 * options.samples / CONCURRENCY
    report("200 ms of latency", options.samples, timing, f"{timing.wall_s / ideal_s - 1:.1%} over the ideal")


def small(scratch, options):
    with instant_model() as (server, url):
        root = make_workspace(scratch, url, 50)
        report("50 samples, new workspace", 50, ours(root, server))
        for arguments in (["--help"], ["status"], ["sql", "from leaderboard"]):
            runs = [timed([sys.executable, "-m", "meta_harness", *arguments], root, server) for _ in range(5)]
            print(f"{arguments[0]:28} {sorted(run.wall_s for run in runs)[2]:7.2f} s")


PARTS = {"peers": against_peers, "latency": latency, "small": small}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; or `alone`, with no peers"
    )
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--image", default=os.environ.get("META_HARNESS_TEST_IMAGE"))
    options = parser.parse_args()
    for part in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            {**PARTS, "alone": alone}[part](scratch, options)


if __name__ == "__main__":
    main()
