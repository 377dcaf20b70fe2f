"""Times `push` and `pull` of copies of finished workspaces, against SeaweedFS on this machine.

Each step runs in a process of its own, whose start is not timed. `source .ci/seaweedfs` installs the server.
"""

import argparse
import multiprocessing
import os
import re
import secrets
import shutil
import tempfile
import time
from pathlib import Path

from meta_harness import remote
from meta_harness.store.ledger import Charge, Ledger
from meta_harness.store.remote.bucket import S3Bucket
from meta_harness.store.tables import Store
from tests.support.s3 import seaweedfs

CALLS = 1000


def measure(command, root, url):
    requests = []

    def counted(send):
        def call(*arguments, **options):
            requests.append(send)
            return send(*arguments, **options)

        return call

    for name in ("get", "put", "list", "delete"):
        setattr(S3Bucket, name, counted(getattr(S3Bucket, name)))
    started, used = time.perf_counter(), time.process_time()
    synced = getattr(remote, command)(root, url)
    seconds = f"{time.perf_counter() - started:.1f} | {time.process_time() - used:.1f}"
    peak_mb = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3
    return f"{seconds} | {len(requests):,} | {synced.files:,} | {synced.bytes / 1e6:,.2f} | {peak_mb:,.0f}"


def add_calls(root):
    """Paid calls with replies of 400 random characters, and a step for each."""
    with Ledger(root / "store" / "calls.sqlite") as ledger:
        for _ in range(CALLS):
            charge = Charge(time.time(), "benchmark", 0, "model", None, None, "scripted", 1, 1, 0.0)
            ledger.record(charge, (secrets.token_bytes(32), secrets.token_hex(200)))
    steps = [{"trial_id": secrets.randbits(63), "output": secrets.token_hex(200)} for _ in range(CALLS)]
    Store(root / "store").append("steps", steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspaces", nargs="+", type=Path, help="they are copied, and stay as they are")
    with tempfile.TemporaryDirectory() as scratch, seaweedfs(Path(scratch)) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(server.env)
        print("| Workspace | Step | Seconds | CPU seconds | Requests | Files | MB | Peak memory, MB |")
        print("|---|---|---|---|---|---|---|---|")
        for number, source in enumerate(parser.parse_args().workspaces):
            first, second, url = Path(scratch, f"{number}-a"), Path(scratch, f"{number}-b"), server.new_url()
            built = shutil.ignore_patterns("view", "shown", "remote")
            shutil.copytree(source, first, ignore=built)
            steps = [
                ("First push", "push", first),
                ("Pull into an empty folder", "pull", second),
                ("Push with nothing new", "push", first),
                ("Pull with nothing new", "pull", second),
                (f"Push of {CALLS:,} more calls", "push", first),
                ("Pull of those", "pull", second),
            ]
            for title, command, root in steps:
                if "more calls" in title:
                    add_calls(root)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    print(
                        f"| {source.name} | {title} | {pool.apply(measure, (command, root, url))} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
