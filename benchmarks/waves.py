"""`eval` of one call a sample with batches, against ordinary calls: the bill, the memory and the CPU.

The model is scripted, on the loopback server that bills. No two prompts share a start.
"""

import argparse
import tempfile
from pathlib import Path

import pytest

from benchmarks.scale import command
from tests.support.batch_server import BatchServer
from tests.support.workspaces import Folder, oracle

BODY = "def solve(self, query):\n    return {{'label': self.model((query + ' ') * ({size} // len(query)))}}"


def run(root, samples, prompt_bytes, batches):
    with BatchServer(lambda prompt: oracle(prompt[:100])) as server:
        folder = Folder(root, server.url, search=samples)
        folder.write("ask", BODY.format(size=prompt_bytes))
        model = {"provider": "anthropic", "name": "claude-haiku-5-5", "base_url": server.anthropic_url}
        folder.configure(model=model | {"batches": batches, "concurrency": 16}, budget={"usd": 100})
        _, cpu_s, peak_mb = command("-C", str(root), "eval", "ask.py")
    assert folder.sql("select score from leaderboard") == [(1,)]
    assert folder.sql("select count(*), sum(cost_usd) from charges") == [(samples, pytest.approx(server.usd))]
    print(f"batches {server.sizes}: ${server.usd:.4f}, {peak_mb:.0f} MB, {cpu_s:.1f} s of CPU", flush=True)
    return server.usd, peak_mb, cpu_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--prompt-bytes", type=int, default=4000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        plain, batched = (
            run(Path(scratch, str(batches)), options.samples, options.prompt_bytes, batches)
            for batches in (False, True)
        )
    for name, before, after in zip(("bill", "peak memory", "CPU"), plain, batched, strict=True):
        print(f"{name}: {after / before:.2f} times")


if __name__ == "__main__":
    main()
