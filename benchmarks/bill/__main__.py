"""The bill of a default five-iteration search, against that of 0.2.0 on the same billing server.

    python -m benchmarks.bill DATA [--tasks TASK...] [--samples N] [--model claude-haiku-5-5] [--no-batches]

DATA has a folder for each task. The model and the proposer are scripted. 0.2.0 is taken from this repository.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import tomli_w

from benchmarks.bill.tasks import SIZES, TASK_SETTINGS, Model, Proposer, write_task
from meta_harness.estimate import estimate
from meta_harness.workspace import Workspace
from tests.support.batch_server import BatchServer

RELEASE = "9720039"
PROPOSER = "claude-opus-5-6"
KEY_VARIABLE = "BILL_KEY"
BETWEEN_ITERATIONS_S, BETWEEN_TURNS_S, IN_A_BATCH_S = 600, 20, 180
OUTCOME = {
    "scores": "select candidate, round(score, 9) from leaderboard",
    "frontier": "select candidate from frontier order by score desc",
    "trials": "select count(*) from trials where split = 'search'",
    "spent": "select sum(cost_usd) from spend",
}
RUN_RELEASE = """
import json, sys
from meta_harness.cli import main
from meta_harness.workspace import Workspace
sys.argv = ["meta-harness", "search"]
try:
    main()
except SystemExit as ending:
    assert not ending.code, ending.code
with open("outcome.json", "w") as file:
    json.dump({name: Workspace(".").sql(query).rows() for name, query in %r.items()}, file)
"""


class Server(BatchServer):
    def __init__(self, task, rows):
        super().__init__(Model(task, rows), latency_s=0.02)
        self._proposer = Proposer(task)

    def _begin(self, path, body, headers, share=1.0):
        if body["model"] != PROPOSER or "tools" not in body:
            return super()._begin(path, body, headers, share)
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        self.advance((BETWEEN_TURNS_S if turn else BETWEEN_ITERATIONS_S) + IN_A_BATCH_S * (share < 1))
        # 0.2.0 uses a tool whose schema the provider supplies.
        tools = [{"input_schema": {"type": "object"}} | tool for tool in body["tools"]]
        _, respond = super()._begin(path, body | {"tools": tools}, headers, share)
        return "", lambda _: respond(self._proposer(turn))

    def split(self):
        """Dollars for the evaluated model, and for the proposer."""
        proposer = sum(charge.usd for charge in self.charges if charge.model == PROPOSER)
        return self.usd - proposer, proposer

    def kinds(self):
        """The proposer's tokens and dollars, by what was done with them."""
        tokens, usd = Counter(), Counter()
        for charge in (each for each in self.charges if each.model == PROPOSER):
            for kind, (count, cost) in charge.parts.items():
                tokens[kind] += count
                usd[kind] += cost
        return {kind: (tokens[kind], usd[kind]) for kind in tokens}


def search_now(root):
    """The outcome, and the dry run's range before the search and after its first iteration."""
    workspace, ranges, spent = Workspace(root), [], 0
    for iterations in (1, 5):
        with workspace.open(quick=True) as run:
            items = estimate(run, run.plan(5))
        ranges.append((spent + sum(i.low_usd for i in items), spent + sum(i.likely_usd for i in items)))
        spent += workspace.search(iterations).spent_usd
    outcome = {name: workspace.sql(query).rows() for name, query in OUTCOME.items()}
    return json.loads(json.dumps(outcome)) | {"ranges": ranges}


def search_release(root):
    scratch = root.parent
    if not (scratch / "src").exists():
        archive = subprocess.run(["git", "archive", RELEASE], capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
    env = os.environ | {"PYTHONPATH": str(scratch / "src"), "PREFECT_HOME": str(scratch / "prefect")}
    ran = subprocess.run(
        [sys.executable, "-c", RUN_RELEASE % OUTCOME], cwd=root, env=env, capture_output=True
    )
    assert not ran.returncode, (ran.stdout + ran.stderr).decode()[-3000:]
    return json.loads((root / "outcome.json").read_text())


def measure(root, options, task, search, **settings):
    root.mkdir()
    with Server(task, write_task(root, options.data, task, options.samples)) as server:
        is_claude, key = options.model.startswith("claude-"), {"api_key_env": KEY_VARIABLE}
        provider, url = ("anthropic", server.anthropic_url) if is_claude else ("openai", server.url)
        config = {
            "task": {"train": "train.jsonl", "search": "search.jsonl", **TASK_SETTINGS[task]},
            "model": {"provider": provider, "name": options.model, "base_url": url, **key, **settings},
            "proposer": {"kind": "claude", "base_url": server.anthropic_url, **key},
        }
        (root / "meta-harness.toml").write_text(tomli_w.dumps(config))
        outcome = search(root)
    assert abs(outcome["spent"][0][0] - server.usd) < 1e-9, (outcome["spent"], server.usd)
    return outcome | {"usd": server.split(), "kinds": server.kinds()}


def report(name, outcome, release):
    parts = [*outcome["usd"], sum(outcome["usd"])]
    ratios = [now / then for now, then in zip(parts, [*release["usd"], sum(release["usd"])], strict=True)]
    cells = "".join(f"  ${usd:.4f} ({ratio:.2f})" for usd, ratio in zip(parts, ratios, strict=True))
    frontier = ", ".join(row[0] for row in outcome["frontier"])
    print(f"  {name:8}{cells}  {outcome['trials'][0][0]} trials; frontier: {frontier}")
    if kinds := [f"{kind} {count:,} (${usd:.3f})" for kind, (count, usd) in outcome["kinds"].items()]:
        print(f"    the proposer's tokens: {', '.join(kinds)}")
    for when, (low, high) in zip(
        ("at the start", "after 1 iteration"), outcome.get("ranges", ()), strict=False
    ):
        print(
            f"    dry run {when}: ${low:.2f} to ${high:.2f}"
            + ("" if low <= parts[-1] <= high else ": MISSED")
        )
    scores, theirs = dict(outcome["scores"]), dict(release["scores"])
    assert all(scores[name] == theirs[name] for name in scores.keys() & theirs), (scores, theirs)
    assert outcome["frontier"] == release["frontier"]


def main(options, scratch):
    os.environ[KEY_VARIABLE] = "not-a-real-key"
    print(f"{options.model} and {PROPOSER}, scripted. Model, proposer and total, with the ratio to 0.2.0.")
    for task in options.tasks:
        print(task, flush=True)
        release = measure(scratch / f"{task}-release", options, task, search_release)
        report("0.2.0", release, release)
        report("now", measure(scratch / f"{task}-now", options, task, search_now), release)
        if not options.no_batches:
            report(
                "batches",
                measure(scratch / f"{task}-batches", options, task, search_now, batches=True),
                release,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--samples", type=int, help="of the search split; `init` takes up to 300")
    parser.add_argument("--model", default="claude-haiku-5-5")
    parser.add_argument("--no-batches", action="store_true")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
