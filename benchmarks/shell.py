"""What a step of the agent's shell costs, beside `docker exec` from the command line.

Usage: python -m benchmarks.shell IMAGE. Fails if a step costs more than a third as much.
"""

import asyncio
import statistics
import subprocess
import sys
import time
from pathlib import Path

from meta_harness.domains.terminal.environment import Spec
from meta_harness.domains.terminal.environment.engine import open_engine
from meta_harness.domains.terminal.task import NetworkPolicy

ROUNDS = 30
COMMAND = "ls /"


async def measure(image: str) -> tuple[float, float]:
    """Median seconds of each way, taking turns in one container."""
    engine = await open_engine(Path.cwd(), image)
    steps, execs = [], []
    async with engine.environment(Spec(image, network=NetworkPolicy("no-network"))) as environment:
        shell = environment.shell()
        argv = ["docker", "exec", environment.name, "bash", "-c", COMMAND]
        for _ in range(ROUNDS):
            start = time.perf_counter()
            ours = await shell.run(COMMAND, timeout_s=60)
            middle = time.perf_counter()
            theirs = subprocess.run(argv, capture_output=True, text=True, check=True)
            execs.append(time.perf_counter() - middle)
            steps.append(middle - start)
            assert ours.stdout == theirs.stdout
    return statistics.median(steps), statistics.median(execs)


if __name__ == "__main__":
    step_s, exec_s = asyncio.run(measure(sys.argv[1]))
    print(f"shell step {step_s * 1e3:.1f} ms, docker exec {exec_s * 1e3:.1f} ms, ratio {step_s / exec_s:.3f}")
    sys.exit(step_s > exec_s / 3)
