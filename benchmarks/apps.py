"""`eval` of an app on the `openai` SDK, beside Inspect's `agent_bridge` on the same file.

    python -m benchmarks.apps [--samples 2000] [--alone] [APP ...]

Times are of whole processes, on a simulated model. Ours runs with its defaults: a fresh sandboxed process for
each trial, the call cache and full traces. The bridge takes only asynchronous clients.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import tomllib

import tomli_w

from benchmarks.instant_model import instant_model
from benchmarks.peers import peer_command
from benchmarks.throughput import CONCURRENCY, make_workspace, report, timed

# The bridge answers only to this name.
MODEL = "inspect"
ASK = f"""reply = {{wait}}client.chat.completions.create(
        model="{MODEL}",
        messages=[{{{{"role": "system", "content": "Name the team."}}}}, {{{{"role": "user", "content": text}}}}],
    )
    return reply.choices[0].message.content
"""
ON_IMPORT = "import openai\n\nclient = openai.{client}()\n\n\n{define} classify(text):\n    " + ASK
IN_CALL = "import openai\n\n\n{define} classify(text):\n    client = openai.{client}()\n    " + ASK
ASYNC = {"client": "AsyncOpenAI", "define": "async def", "wait": "await "}
SYNC = {"client": "OpenAI", "define": "def", "wait": ""}
APPS = {
    "async": ON_IMPORT.format(**ASYNC),
    "async-in-call": IN_CALL.format(**ASYNC),
    "sync": ON_IMPORT.format(**SYNC),
    "sync-in-call": IN_CALL.format(**SYNC),
}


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("apps", nargs="*", metavar="APP", help=", ".join(APPS))
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--alone", action="store_true", help="without Inspect")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, instant_model() as (server, url):
        for name in options.apps or APPS:
            root = app_workspace(scratch, url, options.samples, APPS[name], model={"aliases": [MODEL]})
            ours, result = evaluate(root, server)
            assert abs(result["score"] - 0.25) < 0.02 and not result["faults"], result
            remark = ""
            if name.startswith("async") and not options.alone:
                # The bridge answers in place of the app's client, which still wants a key and an address.
                command = ["env", "OPENAI_API_KEY=none", f"OPENAI_BASE_URL={url}/v1"]
                command += [*peer_command("inspect", "bridge_inspect.py"), "app/app.py", "rows.jsonl"]
                theirs = timed([*command, url, str(CONCURRENCY)], root, server)
                assert abs(float(theirs.output.split()[-1]) - 0.25) < 0.02, theirs.output
                report(f"{name}, inspect", options.samples, theirs)
                remark = f"{theirs.wall_s / ours.wall_s:.1f}x inspect"
            report(f"{name}, ours", options.samples, ours, remark)


if __name__ == "__main__":
    main()
