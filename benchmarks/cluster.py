"""What a sample costs the coordinator and the workers of a `local` cluster, on a simulated model.

    python -m benchmarks.cluster [SAMPLES]

The figures are of a second candidate, so that starting the cluster is left out. No call is cached.
"""

import sys
import tempfile
import time

import psutil
from distributed.comm import tcp

from benchmarks.instant_model import instant_model
from benchmarks.throughput import make_workspace
from meta_harness.workspace import Workspace

moved = {"out": 0, "in": 0}


def count_bytes():
    """All that this process sends and receives through Dask, the `local` scheduler included."""
    to_frames, from_frames = tcp.to_frames, tcp.from_frames

    async def sending(*arguments, **options):
        frames = await to_frames(*arguments, **options)
        moved["out"] += sum(map(len, frames))
        return frames

    async def receiving(frames, *arguments, **options):
        moved["in"] += sum(map(len, frames))
        return await from_frames(frames, *arguments, **options)

    tcp.to_frames, tcp.from_frames = sending, receiving


def totals(server):
    """CPU seconds of this process, then of its descendants but the model, and the bytes moved."""
    own = psutil.Process()
    others = [child.cpu_times()[:4] for child in own.children(recursive=True) if child.pid != server]
    return time.process_time(), sum(map(sum, others)) + sum(own.cpu_times()[2:4]), *moved.values()


def measure(root, server, samples):
    source = (root / "ask.py").read_text()
    (root / "other.py").write_text(source.replace("return query", "return '!' + query"))
    with Workspace(root).open() as run:
        run.loop.wait(run.evaluator.evaluate(run.results.resolve("ask.py")))
        candidate, before = run.results.resolve("other.py"), totals(server)
        run.loop.wait(run.evaluator.evaluate(candidate))
        return [(after - first) / samples for first, after in zip(before, totals(server), strict=True)]


def main(samples):
    count_bytes()
    with tempfile.TemporaryDirectory() as scratch, instant_model() as (server, url):
        for name, table in (("no cluster", ""), ("two workers", '[cluster]\nscheduler = "local"\n')):
            root = make_workspace(scratch, url, samples)
            with (root / "meta-harness.toml").open("a") as settings:
                settings.write(table)
            own_s, others_s, sent, received = measure(root, server, samples)
            print(
                f"{name:12} coordinator {1000 * own_s:.2f} ms, others {1000 * others_s:.2f} ms, "
                f"{sent:,.0f} bytes out, {received:,.0f} in",
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5000)
