"""Erasure, retention and a server's own compaction, on a workspace and on one ten times its size.

    python -m benchmarks.erasure

Each is a whole process, timed in CPU seconds. The model, the history and the traffic are simulated.
"""

import hashlib
import os
import resource
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import orjson

from benchmarks.instant_model import instant_model
from benchmarks.release import build, line
from benchmarks.throughput import ENVIRONMENT, LABELS
from meta_harness.records import input_key
from meta_harness.serving.labels import Label, add_labels
from meta_harness.serving.request_log import new_request_id
from meta_harness.store.compaction import compact_tables
from meta_harness.store.tables import Store, microseconds
from meta_harness.workspace import Workspace

# Candidates, search samples, requests over 31 days, and seconds of traffic since the last compaction.
SIZES = (10, 500, 10_000, 360), (50, 1000, 100_000, 3600)
DAYS = 31
PROMPT = "Label the ticket as the examples show.\n" + "Ticket: an earlier one\nLabel: its label\n" * 20


def add_requests(layout, numbers, times):
    """With their steps, people and cached replies, as one file of each table."""
    store, rows, steps, replies = Store(layout.store), [], [], []
    for number, at in zip(numbers, times, strict=True):
        person, name = number % 2000, new_request_id(at)
        text = f"Ticket {number} about order {os.urandom(8).hex()}, from person{person}@example.org"
        row = {"request_id": name, "at": microseconds(at), "input": text, "person": f"p{person}"}
        rows.append(row | {"input_key": input_key(text)})
        steps.append({"request_id": name, "kind": "model", "input": PROMPT + text, "output": LABELS[0]})
        reply = {"text": f"{LABELS[0]}, since {os.urandom(100).hex()}", "input_tokens": 9, "output_tokens": 9}
        replies.append((hashlib.sha256(text.encode()).digest(), orjson.dumps(reply), name, at))
    for table, own in (("people", rows), ("request_steps", steps), ("requests", rows)):
        store.append(table, own)
    with closing(sqlite3.connect(layout.ledger)) as cache, cache:
        cache.executemany("INSERT INTO replies VALUES (?, ?)", (each[:2] for each in replies))
        cache.executemany("INSERT INTO buyers VALUES (?, ?, ?)", ((key, *rest) for key, _, *rest in replies))
    return rows


def add_small_files(layout, seconds):
    """Copies of one request's, as many as a request a second leaves."""
    add_requests(layout, [1999], [time.time()])
    for table in "people", "request_steps", "requests":
        file = max((Store(layout.store).generations.current / table).glob("[0-9]?*.parquet"))
        for second in range(seconds):
            shutil.copyfile(file, file.with_stem(f"{time.time_ns():x}-{second:08x}"))


def cpu_s(arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])


def measure(folder, url, candidates, samples, requests, seconds):
    root = build(folder, url, candidates, samples)
    workspace = Workspace(root)
    layout, start, step = workspace.layout, time.time() - (DAYS + 1) * 86_400, DAYS * 86_400 / requests
    hers = []
    for part in range(0, requests, 5000):
        numbers = range(part, part + 5000)
        hers += [
            r
            for r in add_requests(layout, numbers, [start + n * step for n in numbers])
            if r["person"] == "p7"
        ]
    add_labels(workspace, [Label(LABELS[0], row["input"], split="search") for row in hers[-5:]])
    with workspace.open(labels=True):
        compact_tables(Store(layout.store).generations)
    yield "label --withdraw", cpu_s(line(root, "label", "--withdraw", "--input", hers[-1]["input"]))
    yield "erase --person, nothing labelled", cpu_s(line(root, "erase", "--person", "p5"))
    words = "erase", "--words", "person7@example.org"
    yield "erase --words --dry-run", cpu_s(line(root, *words, "--dry-run"))
    yield "erase --words, 5 inputs in the data", cpu_s(line(root, *words))
    upkeep = [sys.executable, "-m", "meta_harness.serving.upkeep", root]
    yield "retention, of the oldest day or two", cpu_s([*upkeep, str(DAYS - 1)])
    add_small_files(layout, seconds)
    yield "compaction in serve", cpu_s([*upkeep, "0"])


def main():
    with tempfile.TemporaryDirectory() as scratch, instant_model() as (_, url):
        columns = [dict(measure(Path(scratch), url, *size)) for size in SIZES]
    print("CPU seconds".ljust(40), *(f"{size[2]:>10,}" for size in SIZES), "requests")
    for name in columns[0]:
        print(name.ljust(40), *(f"{column[name]:10.1f}" for column in columns))


if __name__ == "__main__":
    main()
