"""How much of a rate limit one `eval` uses: 50 requests a minute, with no bursts."""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path

from tests.support.model_server import Fault, ModelServer
from tests.support.workspaces import Folder, oracle

GAP_S = 60 / 50


def measure(samples: int, *, retry_after: bool) -> None:
    admitted: list[float] = []

    def reply(prompt: str) -> str | Fault:
        now = time.monotonic()
        if admitted and (wait_s := admitted[-1] + GAP_S - now) > 0:
            return Fault(429, headers={"retry-after": str(math.ceil(wait_s))} if retry_after else {})
        admitted.append(now)
        return str(oracle(prompt))

    with tempfile.TemporaryDirectory() as scratch, ModelServer(reply) as server:
        folder = Folder(Path(scratch), server.url, search=samples)
        folder.configure(model={"concurrency": 16})
        started = time.monotonic()
        result = json.loads(folder.cli("eval", "ask.py", "--json").stdout)
        whole_s = time.monotonic() - started
    print(
        f"retry-after {retry_after}: {result['n']} samples in {whole_s:.1f} s, of which "
        f"{admitted[-1] - admitted[0]:.1f} s from the first call to the last; the limit allows "
        f"{(len(admitted) - 1) * GAP_S:.1f} s. {len(server.requests) - len(admitted)} refusals."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100)
    for retry_after in (False, True):
        measure(parser.parse_args().samples, retry_after=retry_after)
