"""A year of nights: disk use, `status`, the first page and an iteration, after night 1 and night 365.

    python -m benchmarks.year [--labels 1] [--keep DIR] [--rounds 3]
    python -m benchmarks.year --check 5

The model and the proposer are scripted. Nights 1, 2 and the last are real, and those between are copies of
night 2. `--check N` compares such a history of N nights with one whose nights are all real.
With `--keep`, workspaces that were built before are used again. Each measurement adds a night to the old one.
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.year import night as real
from benchmarks.year.copies import PROMOTE_EVERY, Pattern, ledger_rows
from meta_harness.store.schema import SCHEMAS
from meta_harness.workspace import Workspace

UPKEEP_EVERY = 60
LAST_NIGHTS = 8
"""These have their upkeep one by one, since a week of earlier generations of the tables stays on disk."""
PARTS = {
    "Parquet tables": "store/tables",
    "call cache and ledger": "store/calls.sqlite*",
    "history.git": "store/history.git",
    "the proposer's folder": "view",
}


def say(text):
    print(f"{text} ({real.cpu_s():.0f} s of CPU so far)", file=sys.stderr, flush=True)


def begin(folder, labels, nights):
    """The first two nights, unless they are there. Returns the workspace as it is after each."""
    first, second, root = (folder / name for name in ("night-1", "night-2", "building"))
    if not second.exists():
        shutil.rmtree(folder, ignore_errors=True)
        with real.scripted_model() as port, real.Clock(nights) as clock:
            real.create(root, port)
            for number, kept in enumerate((first, second), 1):
                clock.set(number)
                real.night(root, number, labels, promote=True)
                copy(root, kept)
                say(f"Night {number}")
    shutil.rmtree(root, ignore_errors=True)
    return first, second


def copy(root, target):
    shutil.rmtree(target, ignore_errors=True)
    # Unlike `copytree`, it keeps the hard links between generations of the tables.
    subprocess.run(["cp", "-a", root, target], check=True)
    return target


def grow(root, first, labels, clock, last):
    """Copies night 2 up to night `last`."""
    clock.set(2)
    pattern, done = Pattern(root, first, 2, labels), 2
    for end in range(3, last + 1):
        if end % UPKEEP_EVERY == 0 or end > last - LAST_NIGHTS:
            pattern.copy(range(done + 1, end + 1), clock)
            real.upkeep(root)
            say(f"Night {(done := end)}")


def render(root):
    """Brings the proposer's folder up to date, which after a move or an upgrade means writing all of it."""
    with Workspace(root).open(quick=True) as search:
        search.results.analysis.enable_cache()
        search.analyze()


def build(folder, labels, nights):
    first, second = begin(folder, labels, nights)
    root = copy(second, folder / f"night-{nights}")
    with real.scripted_model(real.port_of(root)), real.Clock(nights) as clock:
        grow(root, first, labels, clock, nights - 1)
        clock.set(nights)
        render(root)
        say("The proposer's folder")
        real.night(root, nights, labels, promote=True)
        say(f"Night {nights}")
    (folder / f"built-{nights}").touch()


def check(folder, labels, nights, year):
    first, second = begin(folder, labels, year)
    played, copied = (copy(second, folder / name) for name in ("played", "copied"))
    with real.scripted_model(real.port_of(played)), real.Clock(year) as clock:
        grow(copied, first, labels, clock, nights)
        for number in range(3, nights + 1):
            clock.set(number)
            real.night(played, number, labels, promote=number % PROMOTE_EVERY == 0)
    before, *after = map(contents, (second, played, copied))
    added = [{name: value - before.get(name, 0) for name, value in each.items()} for each in after]
    table(["Added by real nights", "By copies"], added)


def disk_mb(paths):
    """As `du` counts it: whole blocks, and a file with several names once."""
    found = [path for each in paths for path in (each, *each.rglob("*"))]
    return sum({(stat := path.lstat()).st_ino: stat.st_blocks for path in found}.values()) * 512 / 1e6


def contents(root):
    with Workspace(root).analysis() as analysis:
        rows = {
            name: analysis.rows(f"select count(*) as n from stored('{name}')")[0]["n"] for name in SCHEMAS
        }
        newest = disk_mb([analysis.generation])
    found = {f"Rows of {name}": count for name, count in rows.items() if count}
    found["Cached replies"] = ledger_rows(root, "select count(*) from replies")[0][0]
    found |= {f"MB: {name}": disk_mb(root.glob(pattern)) for name, pattern in PARTS.items()}
    return found | {"MB: the newest generation of the tables": newest, "MB in all": disk_mb([root])}


def clocks():
    return time.perf_counter(), real.cpu_s()


def timed(title, work):
    before = clocks()
    work()
    return spent(title, before, clocks())


def spent(title, before, after):
    return {f"{title}, s": after[0] - before[0], f"{title}, s of CPU": after[1] - before[1]}


def reading(root):
    """`status` as a whole process. The page comes from a new server, which has cached nothing."""
    from tests.support.viewer import get, serving

    def page():
        status, text = get(url)
        assert status == 200, text
        found["The first page, KB"] = len(text) / 1000

    command = [sys.executable, "-m", "meta_harness", "-C", root, "status"]
    found = timed("`status`", lambda: subprocess.run(command, check=True, capture_output=True))
    with serving(root) as url:
        found |= timed("The first page", page)
        return found | timed("The first page again", page)


def next_night(root, labels):
    """Runs in a process of its own, as a scheduled search does. An iteration's figures are a mean."""
    workspace, marks = Workspace(root), []
    [(last,)] = ledger_rows(root, "select max(id) from charges")
    paid = f"select count(*), total(cost_usd) from charges where id > {last}"

    def mark(_=None):
        marks.append((*clocks(), *ledger_rows(root, paid)[0]))

    with real.scripted_model(real.port_of(root)):
        real.send_labels(root, [f"after {workspace.status()['iterations']}"], labels)
        earlier = [time.time(), workspace.sql("select candidate from versions")["candidate"].to_list()]
        mark()
        proposer = real.search(root, mark)
    means = [[value / (len(marks) - 2) for value in each] for each in (marks[1], marks[-1])]
    found = spent("An iteration", *means) | spent("Before the first iteration", *marks[:2])
    found |= spent("The night's search", marks[0], marks[-1])
    again = (
        "select count(distinct candidate) from stored_trials where epoch(started_at) > ? and candidate in ?"
    )
    return found | {
        "An iteration's model calls": means[1][2] - means[0][2],
        "An iteration's model calls, cents": 100 * (means[1][3] - means[0][3]),
        "The proposer's first message, tokens": statistics.mean(proposer.prompt_tokens),
        "Earlier candidates scored again": workspace.sql(again, earlier).item(),
        "Calls paid for them": marks[1][2] - marks[0][2],
        "Search samples": workspace.status()["n"],
        "Peak memory of the search, MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000,
    }


def searching(root, labels):
    render(root)
    command = [sys.executable, "-m", "benchmarks.year", "--labels", str(labels), "--next-night", root]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    real.upkeep(root)
    return found


def measure(folder, options):
    first, last, labels = folder / "night-1", folder / f"night-{options.nights}", options.labels
    titles, results = {first: "Night 1", last: f"Night {options.nights}"}, defaultdict(list)
    for root in (first, last):
        reading(root)  # Imports the viewer, and builds the views if the code has changed.
        results[root].append(contents(root))
    for root in (first, last) * options.rounds:
        results[root].append(reading(root))
    # An iteration also slows with the data, so one young workspace gets all of the year's labels at once.
    young = {first: (), **({"data": range(2, options.nights + 1)} if labels else {})}
    for _ in range(options.searches):
        for key, days in young.items():
            real.send_labels(root := copy(first, folder / "young"), days, labels)
            results[key].append(searching(root, labels))
        results[last].append(searching(last, labels))
    titles |= {"data": "Night 1 with the year's data"} if "data" in results else {}
    table(list(titles.values()), [medians(results[key]) for key in titles])


def medians(results):
    names = dict.fromkeys(name for each in results for name in each)
    return {name: statistics.median(each[name] for each in results if name in each) for name in names}


def table(titles, columns):
    def cell(value):
        return "" if value is None else f"{value:,.0f}" if value % 1 == 0 or value > 99 else f"{value:.2f}"

    print(f"| | {' | '.join(titles)} | Second to first |\n|---|{'---|' * (len(titles) + 1)}")
    for name, late in columns[1].items():
        ratio = f"{late / early:.2f}" if (early := columns[0].get(name)) else ""
        print(f"| {name} | {' | '.join(cell(each.get(name)) for each in columns)} | {ratio} |")


def main(options, folder):
    folder /= f"labels-{options.labels}"
    if options.next_night:
        print(json.dumps(next_night(options.next_night, options.labels)))
    elif options.check:
        check(folder, options.labels, options.check, options.nights)
    else:
        if not (folder / f"built-{options.nights}").exists():
            build(folder, options.labels, options.nights)
        if options.rounds:
            measure(folder, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--labels", type=int, default=1, help="sent each day; with 0 the data never changes")
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where the workspaces are built, and stay")
    parser.add_argument("--rounds", type=int, default=3, help="of `status` and the page; 0 only builds")
    parser.add_argument("--searches", type=int, default=1, help="nights to time in each workspace")
    parser.add_argument("--check", type=int, metavar="N")
    parser.add_argument("--next-night", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments, (arguments.keep or Path(scratch)).resolve())
