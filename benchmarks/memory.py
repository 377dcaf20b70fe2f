"""Peak memory of a command and all its descendants, with shared pages counted once. The model is simulated.

    python -m benchmarks.memory [--samples 10000] [--trials 200] [CASE ...]

A case is DOMAIN.FORMAT, such as math.parquet: `eval` on so many search samples of 2 KB, and on ten times as
many. A budget of tokens ends it after about `--trials`. The case `large` is 100 inputs of 1 MB.
"""

import argparse
import random
import re
import shutil
import sys
import tempfile
import time
import tomllib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import polars as pl
import psutil
import tomli_w

from benchmarks.instant_model import instant_model
from benchmarks.throughput import ENVIRONMENT, LABELS, PROMPT_BYTES, eval_command, make_workspace
from meta_harness.workspace import Workspace

CASES = ("classification.jsonl", "math.parquet", "custom.json", "app.csv", "large")
WRITERS = {
    "jsonl": pl.DataFrame.write_ndjson,
    "json": pl.DataFrame.write_json,
    "csv": pl.DataFrame.write_csv,
    "parquet": pl.DataFrame.write_parquet,
}
TOKENS_A_CALL, TRAIN_ROWS = 502, 200


class Peak(NamedTuple):
    mb: float
    libraries_mb: float
    """The part that is files mapped into memory, which the kernel can drop and read again."""
    cpu_s: float
    status: int


def kilobytes(member, file):
    """From /proc, as a block for each mapping: its path and its sizes."""
    with suppress(OSError):
        for block in re.split(r"\n(?=[0-9a-f]+-)", Path(f"/proc/{member.pid}/{file}").read_text()):
            head, *lines = block.splitlines() or [""]
            sizes = (line.split() for line in lines if line.endswith("kB"))
            yield head.split(), Counter({name[:-1]: int(size) for name, size, _ in sizes})


def family_of(process):
    """Without a child that has yet to run its program: after `vfork` it reports its parent's pages again."""
    family, command = [process], process.cmdline()
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if child.cmdline() != command:
                family.append(child)
    return family


def own_mb(family):
    """A page that several of them share is divided between them."""
    blocks = (sizes for member in family for _, sizes in kilobytes(member, "smaps_rollup"))
    return sum(sizes["Pss_Anon"] + sizes["Pss_Shmem"] for sizes in blocks) * 1024 / 1e6


def libraries_mb(family):
    """Each counts once and in full. PSS would give a part to any other process that has it, as this one."""
    most = Counter()
    for member in family:
        for head, sizes in kilobytes(member, "smaps"):
            if head[5:] and head[5].startswith("/"):
                part = (head[5], head[2])
                most[part] = max(most[part], sizes["Rss"] - sizes["Anonymous"])
    return most.total() * 1024 / 1e6


def peak(root, command):
    most = libraries = due = 0
    with (root / "output.txt").open("w") as output:
        process = psutil.Popen(command, cwd=root, env=ENVIRONMENT, stdout=output, stderr=output)
        before = psutil.Process().cpu_times()
        while process.poll() is None:
            with suppress(psutil.Error):
                family = family_of(process)
                # They are slow to measure, and only grow.
                if time.monotonic() > due:
                    libraries, due = max(libraries, libraries_mb(family)), time.monotonic() + 0.5
                most = max(most, own_mb(family) + libraries)
            time.sleep(0.1)
    after = psutil.Process().cpu_times()
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    return Peak(most, libraries, cpu_s, process.returncode)


def texts(count, size, seed):
    """Different texts, each a number and then a slice of one long run of made-up words."""
    draw = random.Random(seed)
    words = ["".join(draw.choices("etaoinshrdlucmfwyp", k=draw.randint(3, 9))) for _ in range(20_000)]
    run = " ".join(draw.choices(words, k=1_000_000))
    starts = (draw.randrange(len(run) - size) for _ in range(count))
    return [f"{number} {run[start : start + size]}"[: size - 1] + "." for number, start in enumerate(starts)]


def rows(domain, count, size, seed):
    """Math has worked solutions, and the custom domain a long answer and a further column."""
    columns = {"text": texts(count, size, seed), "label": [LABELS[at % 4] for at in range(count)]}
    if domain == "math":
        worked = enumerate(texts(count, 500, seed + 1))
        columns["label"] = [f"{text} So \\boxed{{{at % 1000}}}." for at, text in worked]
    elif domain == "custom":
        columns |= {"label": texts(count, 500, seed + 1), "context": texts(count, 500, seed + 2)}
    return pl.DataFrame(columns)


def workspace(scratch, url, case, count, size=PROMPT_BYTES, **tables):
    domain, suffix = case.split(".")
    root = make_workspace(scratch, url, 0)
    settings = tomllib.loads((root / "meta-harness.toml").read_text()) | tables
    settings["task"]["search"] = f"search.{suffix}"
    WRITERS[suffix](rows(domain, count, size, 0), root / f"search.{suffix}")
    if domain in ("math", "custom"):
        del settings["task"]["labels"]
        settings["task"] |= {"domain": domain, "train": f"train.{suffix}"}
        WRITERS[suffix](rows(domain, TRAIN_ROWS, size, 10), root / f"train.{suffix}")
    if domain == "app":
        (root / "app").mkdir()
        (root / "app" / "prompt.txt").write_text("Which team is this for?\n{text}\n")
        settings["app"] = {"root": "app", "prompt": "prompt.txt"}
    (root / "meta-harness.toml").write_text(tomli_w.dumps(settings))
    return root


def many(scratch, url, case, options):
    command = eval_command()
    if case.startswith("app"):
        command[command.index("ask.py")] = "baseline"
    figures = []
    for count in (options.samples, 10 * options.samples):
        root = workspace(scratch, url, case, count, budget={"tokens": options.tokens})
        figures.append(peak(root, command))
        with Workspace(root).analysis() as analysis:
            [found] = analysis.rows(
                "select count(*) filter (split = 'search') as trials, "
                "(select count(*) from samples where split = 'search') as samples from trials"
            )
        assert found["samples"] == count and found["trials"], (root / "output.txt").read_text()
        shutil.rmtree(root)
    low, high = figures
    print(
        f"{case:24} {low.mb:5.0f} MB, then {high.mb:5.0f} MB at 10x ({high.mb / low.mb - 1:+.0%}), "
        f"{high.libraries_mb:.0f} of it libraries; {low.cpu_s:.1f} and {high.cpu_s:.1f} s of CPU; "
        f"{found['trials']:,} trials",
        flush=True,
    )


def large(scratch, url):
    settings = {"search": {"seeds": ["ask.py"], "candidates": 1}, "proposer": {"kind": "rules"}}
    root = workspace(scratch, url, "classification.jsonl", 100, 1_000_000, **settings)
    for arguments in (["search", "--iterations", "1"], ["brief"]):
        shutil.rmtree(root / "view", ignore_errors=True)
        shutil.rmtree(root / "store" / "shown", ignore_errors=True)
        most, libraries, cpu_s, status = peak(root, [sys.executable, "-m", "meta_harness", *arguments])
        assert status == 0, (root / "output.txt").read_text()
        print(
            f"{arguments[0] + ', 100 of 1 MB':24} {most:5.0f} MB, {libraries:.0f} of it libraries; "
            f"{cpu_s:.1f} s of CPU",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE")
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--trials", type=int, default=200)
    options = parser.parse_args()
    options.tokens = options.trials * TOKENS_A_CALL
    with tempfile.TemporaryDirectory() as scratch, instant_model() as (_, url):
        for case in options.cases:
            large(scratch, url) if case == "large" else many(scratch, url, case, options)


if __name__ == "__main__":
    main()
