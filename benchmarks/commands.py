"""The commands, endpoints and Python calls that no other part times, on a small and a large input.

    python -m benchmarks.commands [--small] [history] [imports] [apps] [others]

Each runs once, and is timed in CPU seconds: of a whole process with its children, or of the server for an
endpoint. The model and the history are simulated. The traces are copies of the tests' fixtures.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import tomli_w

from benchmarks.instant_model import ANSWER, instant_model
from benchmarks.release import LOGIN, build, inputs, line, send, server
from benchmarks.throughput import ENVIRONMENT, LABELS
from benchmarks.trees import APP, write_files
from meta_harness.workspace import Workspace
from tests.support.s3 import find_weed, seaweedfs

FIXTURES = Path(__file__).parents[1] / "tests" / "traces" / "fixtures"
TERMINAL_TASKS = Path(__file__).parents[1] / "data" / "examples" / "terminal" / "search"
PROPOSE = """mkdir proposals/next && sed s/Wording/Saying/ candidates/c1/harness.py >proposals/next/harness.py
echo '{"parent": "c1"}' >proposals/next/proposal.json"""
AUTHOR = {f"GIT_{who}_{what}": "a" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


def used_s():
    """By the processes that this one started, ended or not."""
    total = sum(os.times()[2:4])
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


def timed(work, *arguments, **options):
    before = used_s()
    work(*arguments, **options)
    return used_s() - before


def run(arguments, **variables):
    done = subprocess.run(arguments, env=ENVIRONMENT | AUTHOR | variables, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]


def command(root, *arguments, **variables):
    return timed(run, line(root, *arguments), **variables)


def call(root, code):
    script = f"import sys, meta_harness; meta_harness.Workspace(sys.argv[1]).{code}"
    return timed(run, [sys.executable, "-c", script, root])


def configure(root, **tables):
    file = root / "meta-harness.toml"
    file.write_text(tomli_w.dumps(tomllib.loads(file.read_text()) | tables))


def simulate(root, url):
    model = {"provider": "openai", "name": "instant", "base_url": f"{url}/v1"}
    configure(root, model=model, sandbox={"kind": "local"})


def write_rows(path, rows):
    lines = (f"Ticket {number} about an order,{LABELS[number % 4]}\n" for number in range(rows))
    path.write_text("text,label\n" + "".join(lines))
    return path


def endpoints(root):
    with server(root) as port:
        send(port, "/predict", [body | {"person": f"p{n % 10}"} for n, body in enumerate(inputs(100))])
        for page in "/candidates", "/history", "/release":
            request = Request(f"http://127.0.0.1:{port}{page}", headers=LOGIN)
            yield f"GET {page}", timed(lambda r: build_opener(ProxyHandler({})).open(r).read(), request)
        [body] = inputs(1)
        send(port, "/labels", [body | {"label": ANSWER}])
        yield "POST /labels, to withdraw", timed(send, port, "/labels", [body | {"withdraw": True}])
        yield "POST /erase", timed(send, port, "/erase", [{"person": "p1"}])


def history(folder, url, large):
    """5 candidates of 50 samples, or 100 of 1,000, with as many train rows as samples."""
    candidates, samples = (100, 1000) if large else (5, 50)
    root = build(folder, url, candidates, samples, train=samples)
    configure(root, proposer={"kind": "command", "command": ["/bin/sh", "-c", PROPOSE]})
    yield "Workspace.evaluate", call(root, "evaluate('ask.py')")
    yield "Workspace.evaluate, unchanged", call(root, "evaluate('ask.py')")
    command(root, "brief")
    yield "brief ask", command(root, "brief", "ask", "Which label?")
    yield "brief run", command(root, "brief", "run", "c1", "A ticket")
    yield "brief cv, 30 rows", command(root, "brief", "cv", "c1")
    yield "brief bash", command(root, "brief", "bash", "true")
    yield "Workspace.search, an iteration", call(root, "search(more=1)")
    yield "Workspace.promote", call(root, "promote('c1')")
    yield "Workspace.test, 200 samples", call(root, "test('c2')")
    yield "Workspace.status", call(root, "status()")
    yield "Workspace.sql", call(root, "sql('from leaderboard')")
    yield "show --file", command(root, "show", "c1", "--file", "harness.py")
    yield "drop", command(root, "drop", "c3")
    yield from endpoints(root)
    yield "prune", command(root, "prune", "--keep-days", "0")


def copies(name, count):
    """Of a fixture's text, each with ids and a question of its own."""
    text = (FIXTURES / name).read_text()
    for number in range(count):
        own = re.sub(r'(?<=")[0-9a-f]{8}(?=([0-9a-f]{8}|[0-9a-f]{24})")', f"{number:08x}", text)
        yield re.sub("Where is order|Is the caf", rf"Ticket {number}: \g<0>", own)


def imports(folder, url, large):
    """Files of about 100 traces, or 10,000. Each goes into a small workspace of its own."""
    traces = 10_000 if large else 100
    for name, fixture, each in (
        ("chats", "chat.jsonl", 2),
        ("OpenTelemetry", "otel-messages.jsonl", 3),
        ("Langfuse", "langfuse-traces.jsonl", 3),
    ):
        (file := folder / f"{name}.jsonl").write_text("".join(copies(fixture, traces // each)))
        yield f"import, {name}", command(root := build(folder, url, 1, 50), "import", file)
        assert Workspace(root).sql("select count(*) from imports").item() == traces - traces % each
    yield "brief, with those", command(root, "brief")
    log = json.loads((FIXTURES / "inspect.json").read_text())
    log["samples"] = [
        log["samples"][0] | {"id": n, "uuid": str(n), "input": f"Where is order {n}?", "target": ANSWER}
        for n in range(traces)
    ]
    (file := folder / "inspect.json").write_text(json.dumps(log))
    root = build(folder, url, 1, 50, train=50)
    yield "import, Inspect", command(root, "import", file)
    yield "import --samples", command(folder, "import", file, "--samples", folder / "samples.jsonl")
    yield "import --add-samples", command(root, "import", file, "--add-samples")


def apps(folder, url, large):
    """An app of 3 files and 100 rows, or of about 2,000 and 100,000. The search split has 20."""
    app, root = folder / "app", folder / "evals"
    write_files(app, 2000 if large else 1)
    (app / "main.py").write_text(APP)
    (app / "src" / "prompt.txt").write_text(LABELS[1])
    for words in ["init", "-q"], ["add", "-A"], ["commit", "-qm", "First"]:
        run(["git", "-C", app, *words])
    (prompt := folder / "prompt.txt").write_text("Route this ticket: {text}")
    rows = "--data", write_rows(folder / "rows.csv", 100_000 if large else 100), "--search-size", "20"
    yield "init --prompt", command(folder, "init", folder / "prompt", "--prompt", prompt, *rows)
    yield "init --app", command(folder, "init", root, "--app", app, "--entry", "main:solve", *rows)
    simulate(root, url)
    command(root, "brief")
    (edited := root / "view/proposals/next/app/src/prompt.txt").parent.mkdir(parents=True)
    edited.write_text(ANSWER)
    (root / "view/proposals/next/proposal.json").write_text('{"parent": "baseline"}')
    command(root, "submit")
    yield "export patch", command(root, "export", "patch", "next")
    yield "export branch", command(root, "export", "branch", "next")
    (app / "src" / "prompt.txt").write_text(ANSWER)
    yield "gate", command(root, "gate", "--base", "HEAD")


def others(folder, url, large):
    """8 terminal tasks or 400. The rest read no input that grows."""
    (tasks := folder / "tasks").mkdir()
    for number in range(50 if large else 1):
        for task in TERMINAL_TASKS.iterdir():
            copy = shutil.copytree(task, tasks / f"{task.name}-{number}")
            for instruction in copy.rglob("instruction.md"):
                instruction.write_text(f"{instruction.read_text()}\nThis is task {number}.\n")
    yield "init --tasks", command(folder, "init", root := folder / "shell", "--tasks", tasks)
    simulate(root, url)
    with Workspace(root).open(quick=True) as search:
        search.results.register_seeds()
    yield "export harbor", command(root, "export", "harbor", "tool_loop", folder / "agent")
    if not large:
        yield "token", command(root, "token")
        yield "skill", command(root, "skill")
        if find_weed():
            with seaweedfs(Path(tempfile.mkdtemp(dir=folder))) as s3:
                yield "lease", command(root, "lease", "--url", s3.new_url(), "true", **s3.env)


PARTS = {part.__name__: part for part in (history, imports, apps, others)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=" or ".join(PARTS))
    parser.add_argument("--small", action="store_true", help="leave out the large inputs")
    options = parser.parse_args()
    print(f"{'CPU seconds':36}{'small':>8}{'large':>8}")
    for part in options.parts or PARTS:
        columns = []
        for large in (False,) if options.small else (False, True):
            with tempfile.TemporaryDirectory() as scratch, instant_model() as (_, url):
                columns.append(dict(PARTS[part](Path(scratch), url, large)))
        for name in columns[0]:
            cells = (f"{column[name]:8.2f}" for column in columns if name in column)
            print(f"{name:36}", *cells, sep="", flush=True)


if __name__ == "__main__":
    main()
