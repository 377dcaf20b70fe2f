"""The printed `prefect.yaml`, on a real server and a real worker that has no workspace."""

import json

from meta_harness import remote
from meta_harness.workspace import Workspace
from tests.support.prefect import eventually
from tests.support.releases import command
from tests.support.workers import WorkPool
from tests.support.workspaces import Folder, harness, oracle

KEY = "made-up-model-key-0123456789"
FRAMED = harness('def solve(self, query):\n    return {"label": self.model("Ticket: " + query)}')
PROPOSE = 'mkdir proposals/framed; cd proposals/framed; echo "$0" > harness.py; echo "$1" > proposal.json'


def test_an_empty_worker_resumes_and_promotes(model, remote_url, prefect_api, prefect_env, tmp_path):
    folder = Folder(tmp_path / "tickets", model.url, test=36)
    model.reply = lambda prompt: oracle(prompt) if "Ticket:" in prompt else "billing"
    described = json.dumps({"parent": "ask", "hypothesis": "A frame helps."})
    folder.configure(
        proposer={"kind": "command", "command": ["sh", "-c", PROPOSE, FRAMED, described]},
        schedule={"search": "", "regression": "", "compaction": "", "more": 1, "test": True, "promote": True},
        store={"remote": remote_url},
    )
    folder.run_trials("ask")
    folder.configure(model={"api_key_env": "MODEL_KEY"})
    model.api_key = KEY
    remote.push(folder.root)
    printed = command(folder, "deployments", "--pool", "empty", "--name", "empty")
    pool = WorkPool("empty", printed, tmp_path / "deploy", prefect_api, prefect_env)
    assert pool.deployment("nightly")["parameters"] == {"workspace": remote_url}

    with pool.worker(tmp_path / "worker", MODEL_KEY=KEY):
        with remote.lease(remote_url):
            run = pool.start("nightly")
            eventually(lambda: "has the lease" in prefect_api.logs(run))
        assert pool.api.ending(run)["name"] == "Completed", prefect_api.logs(run)
        assert not list((tmp_path / "worker/tmp").glob("meta-harness-copy-*"))
    assert len(set(model.prompts)) == len(model.prompts)
    remote.pull(folder.root)
    assert Workspace(folder.root).status()["live"] == "framed"
    assert KEY not in prefect_api.logs(run)
