"""Every shipped query, reading command and endpoint over a simulated store of 1 million trials.

    python -m benchmarks.scale [--scale 1] [--keep DIR] [--real WORKSPACE] [PART ...]

The parts are queries, commands, upkeep, init and disk; disk needs --real. upkeep runs only when named, since
its first `brief` writes every trace as text, 4 GB in all. `!` marks a figure that misses its target.
The store has one file for 5,000 trials, not one for each stage of a race.
Memory is the peak of the whole process. Queries have the connection's metadata cache, as in a search.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import duckdb
import psutil

from benchmarks.history import STEPS, add_history
from benchmarks.throughput import ENVIRONMENT, make_workspace
from meta_harness.analysis.library import answer, library
from meta_harness.analysis.lookup import find_trajectory
from meta_harness.store.compaction import compact_tables
from meta_harness.store.generations import Generations
from meta_harness.workspace import Workspace
from tests.support.viewer import get, serving

CANDIDATES, SAMPLES, INIT_ROWS = 100, 10_000, 1_000_000
QUERY_S, QUERY_MB, TRACE_S, INIT_S = 2, 2000, 0.1, 10
REPORTS = (
    "leaderboard",
    "frontier",
    "candidates",
    "metrics",
    "failure_groups",
    "confusions",
    "flips",
    "spend",
)
COMMANDS = (
    ("status",),
    ("sql", "from leaderboard"),
    ("sql", "regressions"),
    ("sql", "from trials"),
    ("show", "c2"),
    ("diff", "c2"),
    ("trace", "c2"),
    ("report",),
)
EXPORT = ("export", "traces", "--format", "jsonl", "--candidate", "c2")
ENDPOINTS = ("/api/trace?candidate=c2", "/", "/candidate?name=c2", "/grid", "/iteration?number=2", "/live")


def build(folder, candidates, samples):
    """Reuses a workspace of this size that was built to its end."""
    root = folder / f"{candidates}x{samples}"
    if not root.exists():
        started = time.perf_counter()
        draft = make_workspace(folder, "http://127.0.0.1:9", samples, input_bytes=120)
        with Workspace(draft).open() as run:
            add_history(run, range(candidates), accuracy=0.7)
        draft.rename(root)
        trials = candidates * samples
        print(
            f"built {trials:,} trials and {trials * STEPS:,} steps in {time.perf_counter() - started:.0f} s"
        )
    Workspace(root).load()
    return root


@contextmanager
def measured(what, most_s, most_mb=QUERY_MB):
    process, done, peaks = psutil.Process(), threading.Event(), [0]

    def watch():
        while not done.wait(0.02):
            peaks.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    done.set()
    watcher.join()
    peak_mb = max(*peaks, process.memory_info().rss) / 1e6
    print(f"{what:26} {cell(wall, cpu, peak_mb)} {'!' * (wall > most_s or peak_mb > most_mb)}", flush=True)


def cell(wall_s, cpu_s, peak_mb=None):
    return f"{wall_s:6.2f} s {cpu_s:6.2f} CPU " + (f"{peak_mb:5.0f} MB" if peak_mb else " " * 8)


def queries(options):
    with Workspace(build(options.folder, CANDIDATES, options.samples)).analysis() as analysis:
        sample = analysis.rows("select max(sample_id) as id from samples")[0]["id"]
        for view in REPORTS:
            with measured(view, QUERY_S):
                analysis.connection.sql(f"from {view}").to_arrow_table()
        values = {"candidate": "c2", "other": "c1", "sample": sample}
        for name, query in library().items():
            given = {each.name: values[each.name] for each in query.parameters if each.default is None}
            with measured(name, QUERY_S), answer(analysis, name, given) as relation:
                relation.to_arrow_table()
        with measured("one trace", TRACE_S):
            assert len(find_trajectory(analysis, "c2", sample)["steps"]) == STEPS


def command(*arguments):
    """The seconds, CPU seconds and peak megabytes of a whole process."""
    started, line = time.perf_counter(), [sys.executable, "-m", "meta_harness", *arguments]
    with subprocess.Popen(line, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as process:
        # A child's `ru_maxrss` starts from its parent's, so it would show this process's peak.
        child, peak = psutil.Process(process.pid), 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, child.memory_info().rss)
            time.sleep(0.01)
    assert ended[1] == 0, line
    return time.perf_counter() - started, ended[2].ru_utime + ended[2].ru_stime, peak / 1e6


def clocked(work, *arguments):
    """The seconds and CPU seconds of work in this process."""
    wall, cpu = time.perf_counter(), time.process_time()
    work(*arguments)
    return time.perf_counter() - wall, time.process_time() - cpu


def fetch(url):
    assert get(url)[0] == 200, url


def small_and_large(options):
    """Both workspaces, after the heading of a table that compares them."""
    roots = build(options.folder, 5, 50), build(options.folder, CANDIDATES, options.samples)
    print(f"{'':26} {'250 trials':30}{CANDIDATES * options.samples:,} trials")
    return roots


def compare(what, figures):
    print(f"{what:26}", *(cell(*each) for each in figures), flush=True)


def commands(options):
    roots = small_and_large(options)
    for arguments in COMMANDS:
        compare(" ".join(arguments), [command("-C", root, *arguments) for root in roots])
    with tempfile.TemporaryDirectory() as out:
        compare("export traces of c2", [command("-C", root, *EXPORT, Path(out, root.name)) for root in roots])
    with serving(roots[0]) as small, serving(roots[1]) as large:
        for path in ENDPOINTS:
            compare(path, [clocked(fetch, url + path) for url in (small, large)])


def upkeep(options):
    """What writes to a workspace, and therefore runs on copies."""
    with tempfile.TemporaryDirectory() as folder:
        copies = [shutil.copytree(root, Path(folder, root.name)) for root in small_and_large(options)]
        for root in copies:
            # `brief` first evaluates the seeds. This one calls no model.
            with (root / "meta-harness.toml").open("a") as settings:
                settings.write('[search]\nseeds = ["nearest_neighbour"]\n')
            command("-C", root, "eval", "nearest_neighbour")
        compare("compaction", [clocked(compact_workspace, root) for root in copies])
        compare("status, compacted", [command("-C", root, "status") for root in copies])
        for what in ("brief, from nothing", "brief, again"):
            compare(what, [command("-C", root, "brief") for root in copies])
        with Workspace(root := copies[-1]).open() as run:
            add_history(run, [CANDIDATES], accuracy=0.7)
        started = time.time_ns()
        figures = command("-C", root, "brief")
        times = [path.stat().st_ctime_ns for path in (root / "view").rglob("*") if path.is_file()]
        written = sum(each >= started for each in times)
        print(f"{'brief, one more candidate':57}{cell(*figures)}; wrote {written:,} of {len(times):,} files")


def compact_workspace(root):
    with Workspace(root).open() as run:
        compact_tables(run.results.store.generations)


def init(options):
    rows = round(INIT_ROWS * options.scale)
    with tempfile.TemporaryDirectory() as folder:
        table = "select 'My card ' || md5(range::text) || ' has not come, though I ordered it two weeks ago.'"
        table += f" as text, 'intent_' || range % 77 as label from range({rows})"
        duckdb.sql(table).write_csv(data := f"{folder}/rows.csv")
        figures = command("init", f"{folder}/new", "--data", data, "--input", "text", "--label", "label")
    print(f"{f'init, {rows:,} rows':26} {cell(*figures)} {'!' * (figures[0] > INIT_S)}")


def disk(options):
    """JSON Lines with no spaces and no null fields: the least that the same rows could take as JSON."""
    if not options.real:
        return
    tables = Generations(Workspace(options.real).layout.store).current
    files = [file for table in ("trials", "steps") for file in (tables / table).glob("*.parquet")]
    parquet_bytes, json_bytes = sum(file.stat().st_size for file in files), 0
    for file in files:
        for (text,) in duckdb.execute("select to_json(t) from read_parquet(?) t", [str(file)]).fetchall():
            row = {name: value for name, value in json.loads(text).items() if value is not None}
            json_bytes += len(json.dumps(row, ensure_ascii=False, separators=(",", ":")).encode()) + 1
    share = parquet_bytes / json_bytes
    print(
        f"trials and steps: {parquet_bytes / 1e6:.2f} MB in {len(files)} Parquet files, "
        f"{json_bytes / 1e6:.2f} MB as JSON: {share:.1%} {'!' * (share > 0.2)}"
    )


PARTS = {part.__name__: part for part in (queries, commands, upkeep, init, disk)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[name for name in PARTS if name != "upkeep"])
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--real", type=Path)
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        chosen.folder, chosen.samples = (
            (chosen.keep or Path(scratch)).resolve(),
            round(SAMPLES * chosen.scale),
        )
        chosen.folder.mkdir(parents=True, exist_ok=True)
        for name in chosen.parts:
            PARTS[name](chosen)
