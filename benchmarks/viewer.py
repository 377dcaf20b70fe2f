"""Times each viewer page in Chromium over a long history. The trials are scripted: no model is called.

Run from the checkout: python -m benchmarks.viewer [CANDIDATES] [SAMPLES]
"""

import os
import statistics
import sys
import time
from pathlib import Path

from benchmarks.scripted import long_history
from meta_harness.viewer.report import write_report
from tests.support.browser import chromium_page
from tests.support.viewer import serving

ROUNDS = 3


def cpu_s() -> float:
    """Of this process, which holds the server, and of the ended processes that answered its SQL."""
    return sum(os.times()[:4])


def load(page, url: str) -> tuple[float, float]:
    """Seconds until the page has loaded, and the server's CPU seconds."""
    wall, cpu = time.perf_counter(), cpu_s()
    assert page.goto(url).ok, url
    return time.perf_counter() - wall, cpu_s() - cpu


def measure(root: Path, last: int, sample: str) -> None:
    name = f"candidate_{last}"
    paths = ["/", "/lineage", f"/candidate?name={name}", "/grid", f"/trace?candidate={name}"]
    paths += [f"/iteration?number={last}", f"/api/trace?candidate={name}", "/live"]
    paths += ["/grid?q=card+has+come", f"/sample?id={sample}", "/compare", "/sql?q=from+leaderboard"]
    print(f"{'':36}{'new server':>22}{'again':>22}    (seconds to load / of server CPU; medians of {ROUNDS})")
    with chromium_page() as page:
        for path in paths:
            first, again = [], []
            for _ in range(ROUNDS):
                with serving(root) as url:
                    first.append(load(page, url + path))
                    again.append(load(page, url + path))
            medians = [map(statistics.median, zip(*times, strict=True)) for times in (first, again)]
            print(f"{path:36}" + "".join(f"{wall:15.2f} / {cpu:.2f}" for wall, cpu in medians))


def main(candidates: int = 100, samples: int = 1000) -> None:
    with long_history(candidates, samples) as run:
        root = run.project.root
        measure(root, candidates - 1, run.results.task.samples("search")[0].sample_id)
        cpu, report = time.process_time(), root / "report.html"
        pages = write_report(root, report)
        cpu = time.process_time() - cpu
        print(f"Report: {pages} pages, {report.stat().st_size / 1e6:.1f} MB, {cpu:.1f} s of CPU")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
