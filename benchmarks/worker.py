"""Nights on workers that have no workspace: a Prefect server, process workers and SeaweedFS, all real.

The workspace is an app, which each run clones. The model and the proposer are scripted. One worker is evicted
in the middle of an evaluation; this prints what that cost, and fails if any other call is paid for twice.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from meta_harness import remote
from meta_harness.workspace import Workspace
from tests.support.apps import AppFolder
from tests.support.model_server import HANG, ModelServer
from tests.support.prefect import PrefectApi, eventually
from tests.support.s3 import seaweedfs
from tests.support.workers import WorkPool
from tests.support.workspaces import oracle

KEY = "made-up-model-key-0123456789"
ROWS, SYNC_S, CALL_S = 40, 2, 0.25
# Each iteration adds a line to the prompt.
PROPOSE = """
n=$(ls candidates | wc -l); mkdir -p proposals/hint_$n/app/prompts; cd proposals/hint_$n
printf 'Say which team should answer this ticket.\\nHint %s.\\n' $n > app/prompts/triage.txt
echo "$0" > proposal.json
"""


@contextmanager
def prefect_server(home):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"PREFECT_HOME": str(home), "PREFECT_API_URL": f"http://127.0.0.1:{port}/api", "DO_NOT_TRACK": "1"}
    command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "PREFECT_UI_ENABLED": "false"}

    def is_up():
        with suppress(OSError):
            return urllib.request.urlopen(f"{env['PREFECT_API_URL']}/health").status

    home.mkdir()
    with psutil.Popen(command, cwd=home, env=os.environ | env | quiet, stdout=subprocess.DEVNULL) as server:
        try:
            eventually(is_up, 300)
            yield env
        finally:
            for each in (*server.children(recursive=True), server):
                each.kill()


def make_app(top, model, url):
    app = AppFolder(top, model.url, search=ROWS, test=ROWS)
    described = json.dumps({"parent": "baseline", "hypothesis": "A hint helps."})
    app.configure(
        app={"repository": f"{app.app.as_uri()}#main"},
        model={"api_key_env": "MODEL_KEY", "price": {"input": 30, "output": 150}, "concurrency": 1},
        proposer={"kind": "command", "command": ["sh", "-c", PROPOSE, described]},
        search={"racing": False},
        budget={"usd": 50},
        schedule={"search": "", "regression": "", "compaction": "", "more": 1, "test": True, "promote": True},
        store={"remote": url, "sync_s": SYNC_S},
    )
    remote.push(app.root)
    return app


def nights(top, model, url, pool):
    def look():
        remote.pull(top / "laptop", url)
        return Workspace(top / "laptop")

    def repeated():
        """Every run also makes one small call to check the model."""
        return sum(count - 1 for prompt, count in Counter(model.prompts).items() if "ticket" in prompt)

    def finish(run, title, expected="Completed"):
        started, state = time.monotonic(), pool.api.ending(run, 600)
        print(
            f"{title}: {state['name']} in {time.monotonic() - started:.0f} s. {state['message']}", flush=True
        )
        assert state["name"] == expected, pool.api.logs(run)

    with pool.worker(top / "first", MODEL_KEY=KEY):
        run = pool.start("nightly")
        eventually(lambda: any("Hint" in prompt for prompt in model.prompts), 600)
        model.latency_s = CALL_S
        eventually(lambda: sum("Hint" in prompt for prompt in model.prompts) > 0.75 * ROWS, 600)
    model.latency_s = 0
    time.sleep(2 * CALL_S)
    answered, counted = len(model.prompts), look().sql("from charges").height
    print(f"Evicted after {answered} paid calls. The remote has {counted} of them.", flush=True)

    with pool.worker(top / "second", MODEL_KEY=KEY):
        pool.api.post(f"flow_runs/{run['id']}/set_state", state={"type": "SCHEDULED"}, force=True)
        finish(run, "Night 1, retried on a second worker")
    lost, laptop = repeated(), look()
    print(f"Calls that were paid for twice: {lost}.")
    assert lost == answered - counted
    assert laptop.sql("select distinct run_id from charges").height == 1
    assert (laptop.status()["live"], laptop.sql("from iterations").height) == ("hint_1", 1)

    with pool.worker(top / "third", MODEL_KEY=KEY):
        finish(pool.start("nightly"), "Night 2, on a third")
        assert (repeated(), look().sql("from iterations").height) == (lost, 2)
        finish(pool.start("regression"), "The regression check")
        finish(pool.start("compaction"), "The upkeep")

        before = len(model.requests)
        model.script.extend([None] * 5 + [HANG])
        run = pool.start("nightly")
        eventually(lambda: len(model.requests) > before + 5, 600)
        pool.api.post(f"flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"})
        finish(run, "Night 3, cancelled", "Cancelled")
        eventually(lambda: not list((top / "third/tmp").glob("meta-harness-copy-*")))
    laptop = look()
    # The call that hung is charged at its reservation.
    assert laptop.sql("from charges").height == len(model.prompts) - lost + 1
    assert laptop.sql("select dropped from release_checks").rows() == [(False,)]
    with remote.lease(url):
        print("The remote has every later charge, and the lease is free.")


def main():
    with ExitStack() as stack:
        top = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (top / "s3").mkdir()
        s3 = stack.enter_context(seaweedfs(top / "s3"))
        for name in [name for name in os.environ if name.startswith(("AWS_", "PREFECT_"))]:
            del os.environ[name]
        os.environ.update(s3.env)
        model = stack.enter_context(
            ModelServer(lambda p: oracle(p) if "Hint" in p else "billing", api_key=KEY)
        )
        env, url = stack.enter_context(prefect_server(top / "prefect")), s3.new_url()
        printed = make_app(top, model, url).cli("deployments").stdout
        pool = WorkPool("meta-harness", printed, top / "deploy", PrefectApi(env["PREFECT_API_URL"]), env)
        nights(top, model, url, pool)
        recorded = b"".join(path.read_bytes() for path in (top / "prefect").glob("prefect.db*"))
        keys = KEY, s3.env["AWS_ACCESS_KEY_ID"], s3.env["AWS_SECRET_ACCESS_KEY"]
        assert recorded and not any(key.encode() in recorded for key in keys)
        print("No key is in Prefect's database.")


if __name__ == "__main__":
    main()
