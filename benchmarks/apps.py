"""`eval` of an app on the `openai` SDK, beside Inspect's `agent_bridge` on the same file.

    python -m benchmarks.apps [--samples 2000] [--alone] [APP ...]

Times are of whole processes, on a simulated model. Ours runs with its defaults: a fresh sandboxed process for
each trial, the call cache and full traces. The bridge takes only asynchronous clients.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import tomllib
from functools import partial

import tomli_w

from benchmarks.instant_model import ANSWER, instant_model
from benchmarks.peers import peer_command
from benchmarks.throughput import CONCURRENCY, make_workspace, report, timed

# The bridge answers only to this name.
MODEL = "inspect"
ASK = """
    messages = [dict(role="system", content="Name the team."), dict(role="user", content=text)]
    reply = {wait}client.chat.completions.create(model="inspect", messages=messages)
    return reply.choices[0].message.content
"""
ON_IMPORT = "import openai\n\nclient = openai.{client}()\n\n\n{define} classify(text):" + ASK
IN_CALL = "import openai\n\n\n{define} classify(text):\n    client = openai.{client}()" + ASK
ASYNC = {"client": "AsyncOpenAI", "define": "async def", "wait": "await "}
SYNC = {"client": "OpenAI", "define": "def", "wait": ""}
APPS = {
    "async": ON_IMPORT.format(**ASYNC),
    "async-in-call": IN_CALL.format(**ASYNC),
    "sync": ON_IMPORT.format(**SYNC),
    "sync-in-call": IN_CALL.format(**SYNC),
}
# The least that a process for each trial costs: the warm app in a bare fork, and one forker a core.
FORKS = """import asyncio, gc, json, os, sys
sys.path.insert(0, "app")
from app import classify
from meta_harness.harness.warming import warm
warm(os.path.abspath("app"), os.environ["OPENAI_BASE_URL"], "none", lambda: True)
cores = len(os.sched_getaffinity(0))
texts = [json.loads(line)["text"] for line in open("rows.jsonl")]
gc.freeze()
for core in range(cores):
    if not os.fork():
        for text in texts[core::cores]:
            if not os.fork():
                os._exit(asyncio.run(classify(text)) != sys.argv[1])
            assert not os.wait()[1]
        os._exit(0)
assert not any(os.wait()[1] for _ in range(cores))
"""


def app_workspace(scratch, url, samples, source, **tables):
    """A workspace around the one file `app/app.py`, whose entry is `classify`."""
    root = make_workspace(scratch, url, samples)
    (root / "app").mkdir()
    (root / "app/app.py").write_text(source)
    subprocess.run(["git", "init", "-q", root / "app"], check=True)
    settings = tomllib.loads((root / "meta-harness.toml").read_text())
    settings["app"] = {"root": "app", "entry": "app:classify", "python": sys.executable}
    for name, table in tables.items():
        settings[name] = settings.get(name, {}) | table
    (root / "meta-harness.toml").write_text(tomli_w.dumps(settings))
    return root


def evaluate(root, server):
    timing = timed([sys.executable, "-m", "meta_harness", "eval", "baseline", "--json"], root, server)
    return timing, json.loads(timing.output)


def measure(name, samples, run):
    """CPU is that of the runner's own processes, which is true on a busy machine too."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    timing = run()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    faults = (after.ru_minflt - before.ru_minflt) / samples
    report(name, samples, timing := timing._replace(cpu_s=cpu_s), f"{faults:,.0f} page faults each")
    return timing


def ours(root, server):
    timing, result = evaluate(root, server)
    assert abs(result["score"] - 0.25) < 0.02 and not result["faults"], result
    return timing


def with_client(command, root, server, url):
    """The bridge answers in place of the app's client, which still wants a key and an address."""
    return timed(["env", "OPENAI_API_KEY=none", f"OPENAI_BASE_URL={url}/v1", *command], root, server)


def theirs(script, root, server, url):
    timing = with_client([*script, "app/app.py", "rows.jsonl", url, str(CONCURRENCY)], root, server, url)
    assert abs(float(timing.output.split()[-1]) - 0.25) < 0.02, timing.output
    return timing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("apps", nargs="*", metavar="APP", help=", ".join(APPS))
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--alone", action="store_true", help="without Inspect")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, instant_model() as (server, url):
        for name in options.apps or APPS:
            root = app_workspace(scratch, url, options.samples, APPS[name], model={"aliases": [MODEL]})
            own = measure(f"{name}, ours", options.samples, partial(ours, root, server))
            if name.startswith("async") and not options.alone:
                bridged = partial(theirs, peer_command("inspect", "bridge_inspect.py"), root, server, url)
                peer = measure(f"{name}, inspect", options.samples, bridged)
                print(f"{peer.wall_s / own.wall_s:.1f}x by the clock, {peer.cpu_s / own.cpu_s:.1f}x by CPU")
                forking = partial(with_client, [sys.executable, "-c", FORKS, ANSWER], root, server, url)
                forks = measure(f"{name}, forking alone", options.samples, forking)
                print(f"{peer.wall_s / forks.wall_s:.1f}x at most")


if __name__ == "__main__":
    main()
