"""Evaluations through both providers' Batches APIs, against the server that bills."""

import asyncio
import re

import pytest

from meta_harness.core.config import load_config
from meta_harness.core.observer import Observer
from meta_harness.errors import BudgetExhaustedError, InputError
from meta_harness.evaluation import waves
from meta_harness.models.batches import apis, queue, replay, sent
from meta_harness.store.batches import open_batches
from meta_harness.workspace import Workspace
from tests.remote.copies import Copy, MemoryBucket
from tests.support.apps import AppFolder
from tests.support.batch_server import Batch, BatchServer
from tests.support.billing_server import BillingServer
from tests.support.contests import contestant, propose
from tests.support.custom import Desk
from tests.support.model_server import DROP
from tests.support.workspaces import Folder, oracle

MODELS = {"anthropic": "claude-haiku-5-5", "openai": "gpt-6-luna"}
both_providers = pytest.mark.parametrize("provider", MODELS)
SAMPLES = 13
CHAIN = """
def solve(self, query):
    first = self.model(query)
    return {"label": self.model(f"{query} Is it {first}?")}
"""


class Notes(Observer):
    def __init__(self):
        self.text, self.titles = "", []

    def note(self, message):
        self.text += message + "\n"

    def begin(self, title, done, total):
        self.titles.append(title)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(waves, "_REPEAT_AFTER_S", 0)
    monkeypatch.setattr(replay, "_GATHER_S", 0)
    monkeypatch.setattr(queue, "_POLL_S", (0.01, 0.01))
    monkeypatch.setattr(sent, "_LISTED_AFTER_S", 0)


@pytest.fixture
def server():
    with BatchServer(oracle) as server:
        yield server


@pytest.fixture
def provider():
    return "anthropic"


def batched(folder, server, provider="anthropic"):
    url = server.anthropic_url if provider == "anthropic" else server.url
    model = {"provider": provider, "name": MODELS[provider], "base_url": url, "outage_s": 0.3}
    folder.configure(model=model | {"batches": True})
    return folder


@pytest.fixture
def folder(tmp_path, server, provider):
    return batched(Folder(tmp_path / "workspace", server.url, search=SAMPLES), server, provider)


def evaluate(folder, name="ask"):
    """Its result, with what the run spent, said and showed."""
    notes = Notes()
    with folder.open(notes) as run:
        row = run.score(f"{name}.py" if name != "baseline" else name)
    return row | {"notes": notes.text, "titles": notes.titles}


def assert_settled(folder, server):
    """The store's charges are the bill, and nothing is left at the provider or here."""
    [(calls, usd)] = folder.sql("select count(*), sum(cost_usd) from charges")
    assert (calls, usd) == (len(server.charges), pytest.approx(server.usd, rel=1e-9))
    assert not server.files and not [name for name in server.batches if name.startswith("msgbatch")]
    assert not list((folder.root / "store" / "batches").glob("*"))


def test_a_chain_of_calls_advances_in_waves_at_half_the_price(folder, server):
    folder.write("chain", CHAIN)
    row = evaluate(folder, "chain")
    assert (row["score"], server.sizes, len(server.requests)) == (1, [SAMPLES - 1] * 2, 2)
    assert_settled(folder, server)
    assert any(title.startswith("Waiting for a batch of") for title in row["titles"])
    list_price = sum(charge.usd / charge.share for charge in server.charges)
    assert row["cost_usd"] == pytest.approx(list_price / SAMPLES, abs=1e-9)
    assert row["spent_usd"] < 0.55 * list_price
    assert row["latency_p50_s"] is None
    assert folder.sql("select count(*) from steps where cached") == [(0,)]


class KilledError(BaseException):
    pass


def interrupt(folder, when):
    """Evaluates until `when()` holds, then stops as Ctrl-C does. Returns the notes."""

    async def until(work):
        task = asyncio.create_task(work)
        while not (task.done() or when()):
            await asyncio.sleep(0.005)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    with folder.open(notes := Notes()) as run:
        run.loop.wait(until(run.evaluator.evaluate(run.results.resolve("ask.py"))))
    return notes.text


def leave_open(folder, server):
    server.is_paused = True
    notes = interrupt(
        folder, lambda: any(each.id for each in open_batches(folder.root / "store" / "batches"))
    )
    server.is_paused = False
    return notes


def test_calls_side_by_side_share_a_wave_and_a_shared_prefix_is_written_once(folder, server, monkeypatch):
    monkeypatch.setattr(replay, "_GATHER_S", 0.3)
    folder.configure(model={"concurrency": 16})
    body = """
    def solve(self, query):
        with ThreadPoolExecutor(2) as pool:
            votes = list(pool.map(lambda _: self.model(query, system="Sort tickets.\\n" * 400), range(2)))
        return {"label": votes[0]}
    """
    folder.write("votes", body, "from concurrent.futures import ThreadPoolExecutor")
    assert evaluate(folder, "votes")["score"] == 1
    assert server.sizes == [2 * (SAMPLES - 1) - 1]
    assert all(charge.read and not charge.written for charge in server.charges if charge.share < 1)
    assert_settled(folder, server)


@both_providers
def test_errored_and_expired_calls_are_made_again_and_cost_the_candidate_nothing(folder, server):
    server.item_script += [500, "expired", 400]
    row = evaluate(folder)
    assert (row["score"], len(server.requests), len(server.charges)) == (1, 4, SAMPLES)
    assert "ended with 3 unanswered" in row["notes"]
    assert_settled(folder, server)


@pytest.mark.parametrize(("provider", "setting"), [("anthropic", "batches_s"), ("openai", "time_s")])
def test_at_the_deadline_it_cancels_collects_and_calls_for_the_rest(folder, server, setting):
    folder.configure(budget={setting: 4000})
    server.is_paused, server.done_before_cancel = True, 5

    class Late(Notes):
        def begin(self, title, done, total):
            if title.startswith("Waiting"):
                run.budget._accounts[0].started -= 4000 if setting == "batches_s" else 3000

    with folder.open(notes := Late()) as run:
        assert run.score("ask.py")["score"] == 1
    assert (len(server.requests), len(server.charges)) == (SAMPLES - 5, SAMPLES)
    assert "was cancelled with 7 unanswered" in notes.text and "time for batches is over" in notes.text
    assert_settled(folder, server)


def test_an_interrupted_runs_batch_is_held_and_collected_by_a_fresh_copy(folder, server, tmp_path):
    assert "Still open at the provider: batch msgbatch_1 (12 calls" in leave_open(folder, server)
    [shown] = Workspace(folder.root).status()["open_batches"]
    assert (shown["batch"], shown["calls"]) == ("msgbatch_1", 12)
    assert "ticket" not in next((folder.root / "store" / "batches").iterdir()).read_text()
    with folder.open() as run:
        assert run.budget.room()[0] == pytest.approx(10 - shown["most_usd"])

    bucket = MemoryBucket()
    here = Copy(folder.root, bucket)
    here.push()
    other = batched(Folder(tmp_path / "worker", server.url, search=SAMPLES), server)
    there = Copy(other.root, bucket)
    there.pull()
    assert evaluate(other)["score"] == 1
    assert (server.sizes, len(server.charges)) == ([12], SAMPLES)
    assert_settled(other, server)
    there.push()
    here.pull()
    assert_settled(folder, server)


@both_providers
def test_a_kill_before_the_id_is_recorded_or_while_collecting_pays_once(folder, server, monkeypatch):
    leave_open(folder, server)
    [record] = open_batches(records := folder.root / "store" / "batches")
    ours, record.id = server.batches[record.id], None
    record.save(records)
    # Someone else's of the same size, on the first of two pages.
    bodies = {f"theirs-{number}": body for number, body in enumerate(ours.bodies.values())}
    theirs = server.batches["theirs"] = Batch("theirs", ours.path, bodies, {}, has_ended=True)
    theirs.outcomes = dict.fromkeys(bodies, "expired")
    monkeypatch.setattr(apis, "_PAGE", 1)

    charge = sent.SentBatch._charge

    def until_killed(batch, call, reply):
        if batch.answered == 5:
            raise KilledError
        charge(batch, call, reply)

    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(sent.SentBatch, "_charge", until_killed)
        evaluate(folder)
    assert evaluate(folder)["score"] == 1
    assert (server.sizes, len(server.charges)) == ([12], SAMPLES)
    assert not server.batches["theirs"].is_cancelled
    assert_settled(folder, server)


def test_a_creation_that_fails_is_repeated_unless_it_took_effect(folder, server):
    server.create_script += [529, 429, DROP]
    assert evaluate(folder)["score"] == 1
    assert (server.sizes, len(server.charges)) == ([12], SAMPLES)
    assert_settled(folder, server)


def test_turning_the_setting_off_cancels_and_a_batch_that_never_ends_stays_held(folder, server, monkeypatch):
    leave_open(folder, server)
    agent = {"kind": "agent", "base_url": server.anthropic_url, "batches": True}
    folder.configure(model={"batches": False}, proposer=agent, budget={"batches_s": 60})
    monkeypatch.setattr(queue, "_CANCEL_S", 0.05)
    server.is_paused, server.done_before_cancel = True, None
    with folder.open(notes := Notes()) as run:
        assert run.score("ask.py")["score"] == 1
        assert run.budget.room()[0] < 10 - run.budget.spent_usd - 1e-4
    assert "Cancelling what" in notes.text and "cannot be collected now" in notes.text
    server.done_before_cancel = 2
    with folder.open() as run:
        run.evaluate_pending()
    assert len(server.charges) == SAMPLES + 2
    assert_settled(folder, server)


def test_erasure_names_an_open_batch_and_results_that_are_gone_are_charged_at_their_worst(folder, server):
    leave_open(folder, server)
    left = Workspace(folder.root).erase(words=[f"search ticket {n} about" for n in (7, 8)], dry_run=True).left
    assert any(place.startswith("The batch msgbatch_1") for place in left)
    [record] = open_batches(folder.root / "store" / "batches")
    server.batches.clear()
    row = evaluate(folder)
    assert row["score"] == 1 and "no longer has the results" in row["notes"]
    assert row["spent_usd"] > record.worst_usd


def test_a_wave_is_cut_to_the_budget_which_is_never_passed(folder, server, monkeypatch):
    monkeypatch.setattr(queue, "FEWEST_CALLS", 2)
    server.reply = lambda prompt: "x" * 4000
    folder.configure(budget={"usd": 0.0025})
    with pytest.raises(BudgetExhaustedError):
        evaluate(folder)
    assert 1 < sum(server.sizes) < SAMPLES - 1 and 0.0015 < server.usd <= 0.0025
    assert folder.sql("select count(*) from trials where split = 'search'") == [(len(server.charges),)]
    assert_settled(folder, server)


@pytest.mark.parametrize("provider", ["openai"])
def test_a_full_queue_gets_smaller_batches(folder, server, monkeypatch):
    monkeypatch.setattr(queue, "FEWEST_CALLS", 1)
    server.queued_tokens = 300
    assert evaluate(folder)["score"] == 1
    assert len(server.sizes) > 1 and sum(server.sizes) == SAMPLES - 1
    assert_settled(folder, server)


@pytest.mark.parametrize("hidden_from_the_pilot", [False, True])
def test_prompts_that_differ_on_each_run_are_not_paid_for_again_and_again(
    folder, server, monkeypatch, hidden_from_the_pilot
):
    if hidden_from_the_pilot:
        monkeypatch.setattr(waves.WaveScheduler, "_repeat_pilot", lambda *_: asyncio.sleep(0))
    body = "def solve(self, query):\n    return {'label': self.model(f'{time.time_ns()} {query}')}"
    folder.write("clock", body, "import time")
    row = evaluate(folder, "clock")
    assert (row["score"], len(server.requests), server.sizes) == (1, SAMPLES, [12] * hidden_from_the_pilot)
    assert "prompts of clock differ" in row["notes"]


TOOL = """
def stamp(text: str) -> str:
    "Logs it."
    with open(LOG, "a") as file:
        file.write(text + "\\n")
    return text


class Office:
    def __init__(self, sample):
        pass

    def stamp(self, text: str) -> str:
        "Returns it."
        return text
"""


@pytest.mark.parametrize(("setting", "waves_sent"), [("tools", 1), ("environment", 3)])
def test_a_tool_runs_once_unless_its_environment_is_rebuilt(tmp_path, server, setting, waves_sent):
    log = tmp_path / "log"
    server.reply = lambda prompt: (
        "".join(f"{m}: 4" for m in re.findall(r"GRADE-\w{12}", prompt)[:1]) or prompt
    )
    tools = {"tools": ["own.py:stamp"]} if setting == "tools" else {"environment": "own.py:Office"}
    rows, code = [{"q": f"form {n}"} for n in range(11)], f"LOG = {str(log)!r}\n{TOOL}"
    desk = batched(
        Desk(tmp_path / "desk", server.url, rows, code, scorer="judge", rubric="Right.", **tools), server
    )
    body = "return self.model('Stamped: ' + self.tools.call('stamp', text=self.model(query)))"
    desk.write("clerk", f"def solve(self, query):\n    {body}")
    assert evaluate(desk, "clerk")["score"] == 1
    assert (server.sizes, len(server.charges)) == ([10] * waves_sent, 33)
    assert setting == "environment" or len(log.read_text().splitlines()) == 11
    assert desk.sql("select calls from spend where role = 'judge'") == [(11,)]


def test_an_unchanged_app_is_batched(tmp_path, server):
    app = batched(AppFolder(tmp_path, server.url, search=11), server, "openai")
    app.configure(model={"aliases": ["scripted"]})
    assert (evaluate(app, "baseline")["score"], server.sizes) == (1, [10])
    assert_settled(app, server)


def test_proposals_share_waves_and_are_still_raced(tmp_path, server):
    folder = batched(Folder(tmp_path / "workspace", server.url, search=60), server)
    folder.write("ask", contestant("n % 5", padding=20))
    with folder.open() as run:
        run.evaluate_pending()
        propose(run, "bad", "n % 5 == 1", 40)
        propose(run, "good", "True", 60)
        del server.sizes[:]
        run.evaluate_pending()
    assert server.sizes == [2 * 29, 30]
    outcomes = "select candidate, status, trials from candidates join coverage using (candidate) order by 1"
    assert folder.sql(outcomes)[1:] == [("bad", "eliminated", 30), ("good", "evaluated", 60)]


@pytest.mark.parametrize("system", ["Sort tickets.", "Sort tickets.\n" * 400], ids=["plain", "warmed"])
def test_a_queued_call_that_another_candidate_has_bought_is_not_sent(folder, server, system):
    body = "def solve(self, query):\n    return {{'label': self.model(query, system={!r}).{}()}}"
    for name in ("strip", "lower"):
        folder.write(name, body.format(system, name))
    with folder.open() as run:
        run.evaluate(*(run.results.resolve(f"{name}.py").name for name in ("strip", "lower")))
    assert len(server.charges) == SAMPLES
    assert_settled(folder, server)


def test_where_batches_cannot_be_used_it_says_so(folder, server):
    folder.configure(objective={"minimize": "latency_p50_s"})
    with folder.open(notes := Notes()) as run:
        assert not run.evaluator.uses_batches and "names a latency" in notes.text
    del folder.settings["objective"]
    with BillingServer(oracle) as plain:
        row = evaluate(batched(folder, plain, "openai"))
    assert row["score"] == 1 and "takes no batch (HTTP 404)" in row["notes"]
    folder.configure(model={"provider": "azure"})
    with pytest.raises(InputError, match="`batches` works only where"):
        load_config(folder.root)
