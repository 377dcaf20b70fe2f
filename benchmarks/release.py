"""The commands and endpoints of a release, on a small and a large workspace. The model is simulated.

    python -m benchmarks.release [--keep DIR]

Commands are timed as whole processes; endpoints from a client, as medians. The large workspace has also
served requests, one a second and each labelled, with no compaction since: the most files they can leave.
"""

import argparse
import http.client
import json
import re
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

import tomli_w

from benchmarks.history import add_history
from benchmarks.instant_model import ANSWER, instant_model
from benchmarks.throughput import ENVIRONMENT, LABELS, make_workspace
from meta_harness.store.tables import Store
from meta_harness.workspace import Workspace

# Candidates, search samples, and seconds of earlier traffic.
SIZES = (5, 50, 0), (100, 2000, 10_000)
TEST_SAMPLES = 200
CROWD, CLIENTS = 4000, 16
NUMBERS = count()
TOKEN = secrets.token_hex(24)
LOGIN = {"Authorization": f"Bearer {TOKEN}"}


def build(folder, url, candidates, samples, train=0):
    root = make_workspace(folder, url, samples, input_bytes=120)
    settings = tomllib.loads((root / "meta-harness.toml").read_text())
    for split, size in ("test", TEST_SAMPLES), ("train", train):
        if rows := [{"text": f"Ticket {n} of {split}", "label": LABELS[n % 4]} for n in range(size)]:
            (root / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            settings["task"][split] = f"{split}.jsonl"
    settings["search"] = {"seeds": ["ask.py"]}
    (root / "meta-harness.toml").write_text(tomli_w.dumps(settings))
    with Workspace(root).open() as run:
        # Under the simulated model's quarter, so that `check` finds no drop.
        add_history(run, range(candidates), accuracy=0.2)
    return root


def line(root, *arguments):
    return [sys.executable, "-m", "meta_harness", "-C", root, *arguments]


def command(root, *arguments):
    started = time.perf_counter()
    done = subprocess.run(line(root, *arguments), env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return time.perf_counter() - started


@contextmanager
def server(root):
    """Yields its port."""
    arguments = line(root, "serve", "--port", "0")
    with subprocess.Popen(
        arguments, env=ENVIRONMENT | {"META_HARNESS_TOKEN": TOKEN}, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield int(re.search(r":(\d+)/$", process.stderr.readline())[1])
        finally:
            process.terminate()


def send(port, path, bodies):
    """Each request's seconds and reply, over one connection. A body of None makes a GET."""
    results = []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for body in bodies:
            started = time.perf_counter()
            connection.request("POST" if body else "GET", path, body and json.dumps(body).encode(), LOGIN)
            response = connection.getresponse()
            reply = json.load(response)
            assert response.status == 200, reply
            results.append((time.perf_counter() - started, reply))
    return results


def median(port, path, bodies):
    return statistics.median(seconds for seconds, _ in send(port, path, bodies))


def inputs(n):
    """New ones, so that the call cache answers none."""
    return [{"input": f"Served ticket {next(NUMBERS)}"} for _ in range(n)]


def add_traffic(root, seconds):
    """Copies the files of one request and its label, under the names of earlier seconds."""
    tables = Store(Workspace(root).layout.store).generations.current
    for table in "requests", "request_steps", "labels":
        [file] = (file for file in (tables / table).iterdir() if file.stem != "0")
        for age in range(1, seconds + 1):
            shutil.copyfile(file, file.with_stem(f"{int(time.time()) - 600 - age:x}-{age}"))


def labels(replies):
    return [{"request_id": reply["request_id"], "label": ANSWER} for _, reply in replies]


def endpoints(root, seconds):
    with server(root) as port:
        send(port, "/labels", labels(send(port, "/predict", inputs(1))))
    add_traffic(root, seconds)
    started = time.perf_counter()
    with server(root) as port:
        send(port, "/predict", inputs(1))
        yield "serve, to its first prediction", time.perf_counter() - started
        yield "GET /healthz", median(port, "/healthz", [None] * 200)
        yield "POST /predict", median(port, "/predict", inputs(200))
        started = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(lambda _: send(port, "/predict", inputs(CROWD // CLIENTS)), range(CLIENTS)))
        yield f"POST /predict, {CROWD:,} from {CLIENTS} clients", time.perf_counter() - started
        yield "POST /predict, after those", median(port, "/predict", inputs(200))
        served = labels(send(port, "/predict", inputs(106)))
        yield "POST /labels, a server's first", median(port, "/labels", served[:1])
        yield "POST /labels, by request", median(port, "/labels", served[1:6])
        yield "POST /labels, by input", median(port, "/labels", [b | {"label": ANSWER} for b in inputs(5)])
        yield "POST /labels, 100 at once", median(port, "/labels", [served[6:]])
        yield "promote --force, beside serve", command(root, "promote", "c3", "--force")
    yield "label", command(root, "label", ANSWER, "--input", "A ticket by hand")


def measure(root, seconds):
    yield "doctor", command(root, "doctor")
    yield "search --dry-run", command(root, "search", "--dry-run")
    yield "promote", command(root, "promote", "c1")
    yield f"test, {TEST_SAMPLES} samples", command(root, "test", "c2")
    yield "check", command(root, "check")
    yield "export harness", command(root, "export", "harness", "c1", root / "exported")
    yield from endpoints(root, seconds)
    yield "rollback", command(root, "rollback")


def main(folder):
    with instant_model() as (_, url):
        columns = [dict(measure(build(folder, url, *size[:2]), size[2])) for size in SIZES]
    print(f"{'':42}", *(f"{f'{c * n:,} trials':>16}" for c, n, _ in SIZES))
    print(f"{'':42}", *(f"{f'{seconds:,} s served':>16}" for *_, seconds in SIZES))
    for name, small in columns[0].items():
        large = columns[1][name]
        print(f"{name:42} {1000 * small:13,.1f} ms {1000 * large:13,.1f} ms {large / small:7.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="An existing folder in which to leave the workspaces.")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().keep or Path(scratch))
