import asyncio
import re
import signal
import subprocess
import time
from asyncio import to_thread

import aiohttp
import pytest

from meta_harness.core.config.search import ServeConfig
from meta_harness.errors import BudgetExhaustedError, InputError, MetaHarnessError
from meta_harness.release import live, rollback
from meta_harness.serving.budget import RollingBudget
from meta_harness.store.layout import writer_lock
from meta_harness.store.ledger import Charge, Ledger
from meta_harness.workspace import Workspace
from tests.support.releases import GUESS, RECALL, Client, bearer, promote, served
from tests.support.workspaces import oracle, write_rows


async def test_switches_under_32_clients_drop_nothing(folder):
    folder.configure(model={"concurrency": 33})
    for name, body in (("guess", GUESS), ("recall", RECALL)):
        # Slow enough that each client has a request in the sandbox at every switch.
        body = body.replace("    return", "    time.sleep(0.3)\n    return")
        await to_thread(folder.evaluate, name, body, "import time")
    await to_thread(promote, folder, "guess")
    workspace, replies, going = Workspace(folder.root), [], True
    process = await asyncio.create_subprocess_exec(
        *folder.command("serve", "--port", 0), stderr=subprocess.PIPE
    )
    try:
        url = re.search(r"http://[^/]+", (await process.stderr.readline()).decode())[0]
        async with aiohttp.ClientSession(headers=bearer(folder)) as session:
            client = Client(url, session)

            async def call():
                while going:
                    replies.append(await client.predict("my parcel"))

            callers = asyncio.gather(*(call() for _ in range(32)))
            with writer_lock(workspace.layout):
                for _ in range(3):
                    await to_thread(promote, folder, "recall", force=True)
                    replies.append(await client.predict("my parcel"))
                    assert replies[-1][1]["candidate"] == "recall"
                    await to_thread(rollback, workspace)
                    replies.append(await client.predict("my parcel"))
                    assert replies[-1][1]["candidate"] == "guess"
            going = False
            await callers
    finally:
        process.send_signal(signal.SIGTERM)
        log = (await process.communicate())[1].decode()
    assert process.returncode == 0 and "Traceback" not in log, log
    found = {(status, body["candidate"], body["by"], body["label"]) for status, body in replies}
    assert found == {(200, "guess", "guess", "billing"), (200, "recall", "recall", "shipping")}
    stored = folder.sql("select request_id, candidate from requests")
    assert sorted(stored) == sorted((body["request_id"], body["candidate"]) for _, body in replies)


async def test_a_slow_learner_is_ready_before_the_switch_and_a_broken_one_never_goes_live(folder, model):
    slow = 'def freeze(self):\n    self.label = self.model("password")\n'
    await to_thread(folder.evaluate, "guess", GUESS)
    await to_thread(
        folder.evaluate, "slow", slow + 'def solve(self, query):\n    return {"label": self.label}'
    )
    workspace = Workspace(folder.root)
    workspace.layout.ledger.unlink()
    async with served(folder) as client:
        status, body = await client.predict("text")
        assert status == 503 and "promote" in body["error"]
        assert (await client.send("GET", "/"))[0] == (await client.send("GET", "/healthz"))[0] == 200
        await to_thread(promote, folder, "guess")

        model.reply = lambda prompt: 401
        with pytest.raises(MetaHarnessError, match="Nothing was promoted"):
            await to_thread(promote, folder, "slow", force=True)
        model.reply, model.latency_s, calls = oracle, 1, len(model.requests)
        promotion = asyncio.create_task(to_thread(promote, folder, "slow", force=True))
        while len(model.requests) == calls:
            await asyncio.sleep(0.01)
        assert (await client.predict("text"))[1]["candidate"] == live(workspace).candidate == "guess"
        await promotion
        assert (await client.predict("text"))[1]["label"] == "login"
        assert (await client.send("GET", "/healthz"))[1]["answering"] == "slow"


async def test_a_release_keeps_its_files_wherever_they_lay(folder, tmp_path):
    write_rows(tmp_path / "corpus.csv", [("the old passage", "login")])
    (folder.root / "train.csv").rename(tmp_path / "train.csv")
    folder.configure(task={"train": "../train.csv"}, corpus={"files": [str(tmp_path / "corpus.csv")]})
    body = """
    def solve(self, query):
        found = [document.text for document in self.corpus.search("passage")]
        return {"label": self.model(query), "found": found, "rows": len(self.examples), "labels": self.labels}
    """
    await to_thread(folder.evaluate, "reader", body)
    await to_thread(promote, folder, "reader")
    for path in (tmp_path / "corpus.csv", tmp_path / "train.csv"):
        write_rows(path, [("a new passage", "other")])
    folder.write("reader", GUESS)
    folder.configure(model={"base_url": folder.settings["model"]["base_url"] + "/elsewhere"})
    subprocess.run(["rm", "-r", folder.root / "store" / "corpora"], check=True)
    folder.root = folder.root.rename(tmp_path / "moved")
    async with served(folder) as client:
        _, reply = await client.predict("my parcel")
    assert (reply["label"], reply["found"], reply["rows"]) == ("shipping", ["the old passage"], 6)
    assert reply["labels"] == ["billing", "login", "shipping"]


async def test_a_release_outlives_the_file_of_its_tools(folder):
    (folder.root / "own.py").write_text(
        'def team(word: str) -> str:\n    """A team."""\n    return "login"\n'
    )
    folder.configure(task={"domain": "custom"}, custom={"tools": ["own.py:team"]})
    await to_thread(
        folder.evaluate, "user", 'def solve(self, query):\n    return self.tools.call("team", word=query)'
    )
    await to_thread(promote, folder, "user")
    (folder.root / "own.py").unlink()
    async with served(folder) as client:
        status, reply = await client.predict("my password")
    assert (status, reply.get("answer")) == (200, "login"), reply


async def test_each_fault_has_its_status_and_spend_is_capped_over_restarts(folder, model):
    body = """
    def solve(self, query):
        if query == "crash":
            raise KeyError("oops")
        return {"label": 3 if query == "number" else self.model(query)}
    """
    price = {"input": 0, "output": 1e6}
    folder.configure(model={"outage_s": 0.2, "max_tokens": 2, "price": price}, budget={"usd": 100})
    folder.configure(serve={"usd": 7, "max_body_bytes": 200, "max_pending": 2})
    await to_thread(folder.evaluate, "moody", body)
    await to_thread(promote, folder, "moody")
    async with served(folder) as client:
        for data in (b"", b"[1]", b'{"input": 1}', b'{"input": " "}', b'{"input": {"x": "y"}}', b"\xff"):
            assert (await client.send("POST", "/predict", data=data))[0] == 400
        assert (await client.predict("x" * 200))[0] == 413
        status, reply = await client.predict("crash")
        assert (status, reply["candidate"]) == (500, "moody") and "KeyError" in reply["error"]
        assert (await client.predict("number"))[1]["status"] == "invalid_output"
        for fault in (500, 401):
            model.reply = lambda prompt, fault=fault: fault
            assert (await client.predict(f"parcel {fault}"))[0] == 503
            model.reply = oracle
            assert (await client.until(200, f"parcel {fault}"))["label"] == "shipping"
        model.latency_s = 0.5
        crowd = await asyncio.gather(*(client.predict({"text": "invoice"}) for _ in range(4)))
        assert sorted(status for status, _ in crowd) == [200, 200, 503, 503]
        model.latency_s = 0
        statuses = [(await client.predict(f"parcel {n}"))[0] for n in range(6)]
        assert statuses[-1] == 429
    async with served(folder) as client:
        assert (await client.predict("a new parcel"))[0] == 429
    [(spent,)] = folder.sql("select sum(cost_usd) from spend where split = 'live'")
    assert 5 < spent <= 7
    assert folder.sql("select count(*) from trials") == [(12,)]
    assert {status for (status,) in folder.sql("select status from requests")} == {
        *("ok", "error", "invalid_output", "unanswered")
    }
    steps = (
        "select distinct s.output from request_steps s join requests r using (request_id) where r.input = ?"
    )
    assert folder.sql(steps + " and kind = 'model'", "invoice") == [("billing",)]


async def test_old_charges_and_those_of_searches_leave_the_cap_free(tmp_path, monkeypatch):
    with Ledger(tmp_path / "calls.sqlite") as ledger:
        for at, run_id in ((0, "serve"), (950, "serve"), (990, "a search")):
            ledger.record(Charge(at, run_id, 0, "model", None, None, "m", 1, 1, 0.75))
        budget = RollingBudget(ServeConfig(usd=1, window_s=100), ledger)
        monkeypatch.setattr(time, "time", lambda: 1000)
        async with budget.reserve(usd=0.25, tokens=0):
            pass
        with pytest.raises(BudgetExhaustedError):
            await budget.reserve(usd=1, tokens=0).__aenter__()
        monkeypatch.setattr(time, "time", lambda: 1051)
        async with budget.reserve(usd=1, tokens=0):
            assert budget.spent_usd == 0


async def test_the_terminal_domain_says_that_it_cannot_be_served(tmp_path, folder):
    folder.settings = {"task": {"domain": "terminal", "search": "tasks"}}
    folder.configure()
    with pytest.raises(InputError, match="terminal domain cannot be served"):
        promote(folder, "any")
    async with served(folder) as client:
        assert "terminal domain cannot be served" in (await client.predict("ls"))[1]["error"]


async def test_a_request_sees_nothing_of_an_earlier_one(folder):
    body = """
    def solve(self, query):
        seen = [os.environ.get("LAST"), os.listdir(tempfile.gettempdir())]
        os.environ["LAST"] = query
        tempfile.mkstemp()
        return {"label": "billing", "seen": seen}
    """
    await to_thread(folder.evaluate, "nosy", body, "import os, tempfile")
    await to_thread(promote, folder, "nosy")
    async with served(folder) as client:
        replies = [await client.until(200, f"secret {n}") for n in range(3)]
    assert [reply["seen"] for reply in replies] == [[None, []]] * 3
