"""One iteration's own cost under a running Prefect server, early and late in a search.

    python -m benchmarks.iteration [--late 100] [--samples 50] [--rounds 3]

The proposer and the model are simulated and instant. Each figure is the median of consecutive iterations of
the real flow. CPU is that of this process and its sandboxes; the server's is not in it.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import tomli_w

from benchmarks.history import SOURCE, add_history
from benchmarks.instant_model import instant_model
from benchmarks.throughput import make_workspace
from meta_harness.core.observer import Observer
from meta_harness.workspace import Workspace


class Stopwatch(Observer):
    """Reads the clocks at the same point of each iteration."""

    def __init__(self):
        self.marks = []

    def note(self, message):
        if message.endswith("proposer is working."):
            self.marks.append((time.perf_counter(), sum(os.times()[:4])))


async def propose(_, context):
    folder = context.folder / "proposals" / f"p{context.iteration}"
    folder.mkdir()
    (folder / "harness.py").write_text(SOURCE.format(number=context.iteration))
    (folder / "proposal.json").write_text(json.dumps({"parent": "ask", "hypothesis": "Another wording."}))


def measure(root, rounds):
    """The first iteration is not counted: it pays for imports, and renders what was added to the store."""
    from meta_harness.flows.search import continue_as_flow

    watch = Stopwatch()
    with (
        Workspace(root, watch).open() as run,
        patch("meta_harness.proposer.rules.RulesProposer.propose", propose),
    ):
        continue_as_flow(run, None, rounds + 2)
        rows = run.results.analysis.rows("from candidates order by serial")[-rounds - 2 :]
    assert all(row["status"] == "evaluated" and row["origin"] == "rules" for row in rows), rows
    spans = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(watch.marks[1:])]
    wall_s, cpu_s = map(statistics.median, zip(*spans, strict=True))
    print(f"from iteration {rows[1]['iteration']:3}: {wall_s:5.2f} s, {cpu_s:5.2f} s of CPU", flush=True)
    return wall_s


def main(options, scratch):
    os.environ.update(PREFECT_HOME=str(scratch / "prefect"), PREFECT_LOGGING_LEVEL="INFO")
    os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "WARNING"
    (scratch / "prefect").mkdir()
    from meta_harness.flows.embedded import prefect_server

    with instant_model() as (_, url):
        root = make_workspace(scratch, url, options.samples, input_bytes=120)
        with (root / "meta-harness.toml").open("a") as file:
            file.write(tomli_w.dumps({"search": {"seeds": ["ask.py"], "patience": 1000}}))
        with prefect_server(Workspace(root).layout) as ready:
            ready.result()
            early_s = measure(root, options.rounds)
            with Workspace(root).open() as run:
                # These score less than the instant model, so that every race runs to its end.
                add_history(run, range(options.rounds + 3, options.late - 1), accuracy=0.1, raced=True)
            late_s = measure(root, options.rounds)
    print(f"late against early: {late_s / early_s:.2f}x (targets: under 3 s, and at most 2x)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("late", 100), ("samples", 50), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
