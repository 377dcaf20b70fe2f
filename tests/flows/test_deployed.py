"""What an operator sees of a deployment's runs. They run in this process, as a worker's engine runs them."""

import asyncio
import os
import re
import signal
from contextlib import suppress
from types import SimpleNamespace

import pytest
from prefect._flow_run_suspension import mark_flow_run_suspension_requested
from prefect.client.orchestration import get_client
from prefect.exceptions import Pause
from prefect.flow_engine import run_flow
from prefect.logging.loggers import flow_run_logger
from prefect.states import Cancelling, Pending, Running, Scheduled, Suspended

from meta_harness import release, remote
from meta_harness.analysis.formatting import dollars
from meta_harness.errors import MetaHarnessError
from meta_harness.flows import endings, status
from meta_harness.flows.embedded import flush_reports
from meta_harness.flows.scheduled import compaction, nightly, regression
from meta_harness.flows.scheduler import settle
from meta_harness.flows.search import search
from meta_harness.flows.stages import evaluate
from meta_harness.search import Search
from meta_harness.store.layout import Layout
from meta_harness.store.ledger import Charge, Ledger, User
from meta_harness.workspace import Workspace
from tests.support.model_server import HANG
from tests.support.prefect import eventually
from tests.support.workspaces import oracle


@pytest.fixture
def client(folder, in_process, monkeypatch):
    folder.configure(model={"price": {"input": 30, "output": 150}, "concurrency": 1})
    monkeypatch.setattr(endings, "_UI_POLL_S", 0)
    with get_client(sync_client=True) as made:
        yield made


@pytest.fixture
def queue(client, folder, request):
    def queued(flow, state=None, **parameters):
        deployment = client.create_deployment(
            client.create_flow(flow),
            request.node.name,
            parameters={"workspace": str(folder.root)},
            parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
            enforce_parameter_schema=True,
        )
        return client.create_flow_run_from_deployment(
            deployment,
            name="my-name",
            parameters=parameters,
            state=state or Pending(),
            tags=["mine", "» old"],
        )

    return queued


@pytest.fixture
def execute(client, prefect_api):
    def executed(flow, run):
        with suppress(Pause, MetaHarnessError, endings.SignalError):
            run_flow(flow, flow_run=client.read_flow_run(run.id), error_logger=flow_run_logger(run))
        flush_reports()
        run, own = client.read_flow_run(run.id), {"id": str(run.id)}
        cards = prefect_api.post("artifacts/filter", artifacts={"flow_run_id": {"any_": [own["id"]]}})
        [progress] = [card for card in cards if card["type"] == "progress"]
        log = prefect_api.logs(own)
        assert "Traceback" not in log and "Crash detected" not in log
        assert (run.name, run.tags[2:]) == ("my-name", ["mine"])
        return SimpleNamespace(state=run.state, tags=run.tags[:2], log=log, progress=progress, own=own)

    return executed


def spent(folder):
    [(usd,)] = folder.sql("select cost_usd from runs order by started_at desc limit 1")
    assert usd > 0
    return f"{dollars(usd)} of $10.00"


def pause(client, run):
    client.set_flow_run_state(run.id, state := Suspended(), force=True)
    mark_flow_run_suspension_requested(run.id, state)


def resume(client, run):
    client.resume_flow_run(run.id)
    client.set_flow_run_state(run.id, Pending())


def test_a_night_counts_every_sample_and_promotes_after_a_pause_that_follows_its_test(
    folder, client, queue, execute, monkeypatch
):
    def pause_after(self, *names, **options):
        pause(client, run)
        return testing(self, *names, **options)

    def advance(self):
        advancing(self)
        shown.append((self._doing(), self._percent()))

    folder.write("guess", 'def solve(self, query):\n    return {"label": "none"}')
    folder.configure(search={"seeds": ["guess.py"]}, schedule={"more": 0, "test": True, "promote": True})
    folder.run_trials("ask")
    testing, advancing, shown, run = Search.test, status.RunStatus.advance, [], queue(nightly)
    monkeypatch.setattr(Search, "test", pause_after)
    monkeypatch.setattr(status.RunStatus, "advance", advance)
    assert execute(nightly, run).tags[0] == "» paused at 99%"
    assert release.live(Workspace(folder.root)) is None
    # The sandbox is prepared within the first of these.
    titles = "guess", "guess on test", "ask on test"
    assert [line for line, _ in shown] == [f"{title}: {n} of 12" for title in titles for n in range(1, 13)]
    assert [percent for _, percent in shown[11::12]] == [85, 92, 99]

    resume(client, run)
    assert execute(nightly, run).tags[0] == "» released ask"
    assert release.live(Workspace(folder.root)).candidate == "ask"
    assert len(folder.sql("from looks")) == 1


def test_a_paused_search_keeps_its_budget_its_target_and_one_progress_card(
    folder, model, client, queue, execute, monkeypatch
):
    def reply(prompt):
        if len(model.prompts) == 5:
            # What an open page would read again, while the run is under way.
            eventually(lambda: re.match("» evaluating: [1-9]%", client.read_flow_run(run.id).tags[0]), 30)
        return "billing"

    def pause_after(self, findings, iteration, target):
        if iteration == 1:
            pause(client, run)
        return proposing(self, findings, iteration, target)

    monkeypatch.setattr(status, "_TICK_S", 0.5)
    folder.configure(schedule={"more": 2}, search={"candidates": 1})
    model.reply, proposing, run = reply, Search.propose, queue(search, iterations=None)
    monkeypatch.setattr(Search, "propose", pause_after)
    paused = execute(search, run)
    assert paused.tags == ["» paused at 20%", f"» {spent(folder)}"]

    resume(client, run)
    done = execute(search, run)
    assert folder.sql("select (select count(*) from iterations), (select count(*) from runs)") == [(2, 1)]
    assert done.state.is_completed() and done.state.message.endswith(f"Spent {spent(folder)}.")
    assert (done.progress["id"], done.progress["data"]) == (paused.progress["id"], 100)
    assert f"\n\nSpent {spent(folder)}" in done.progress["description"]
    assert "Iteration 2 of 2, 60% of the run. Spent $" in done.log


@pytest.mark.parametrize("asked", [True, False], ids=["cancelled", "evicted"])
def test_a_signal_ends_the_run_with_its_spend_and_no_traceback(
    folder, model, client, queue, execute, prefect_api, asked
):
    def reply(prompt):
        if len(model.prompts) < 3:
            return oracle(prompt)
        if asked:
            client.set_flow_run_state(run.id, Cancelling())
        os.kill(os.getpid(), signal.SIGTERM)
        return HANG

    model.reply, run = reply, queue(evaluate)
    ended = execute(evaluate, run)
    name, word = ("Cancelled", "cancelled") if asked else ("Crashed", "interrupted")
    assert (ended.state.name, ended.tags) == (name, [f"» {word} at 25%", f"» {spent(folder)}"])
    eventually(lambda: [task["state_name"] for task in prefect_api.task_runs(ended.own)] == ["Cancelled"], 30)


def test_a_budget_stop_has_a_state_and_an_event_of_its_own(folder, queue, execute, prefect_api):
    folder.configure(budget={"tokens": 1})
    ended = execute(search, queue(search, iterations=1))
    assert (ended.state.is_failed(), ended.state.name) == (True, "BudgetReached")
    assert "budget is reached" in ended.state.message
    assert eventually(lambda: prefect_api.events("budget-reached"), 30)[0]["scope"] == "run"


def test_a_regression_run_shows_its_verdict_and_spend(folder, queue, execute, prefect_api):
    folder.run_trials("ask")
    release.promote(Workspace(folder.root), "ask")
    ended = execute(regression, queue(regression))
    assert ended.tags == ["» holds at 100.0%", f"» {spent(folder)}"]
    assert ended.state.message.startswith("No regression: ask scores 100.0% on 12 samples")
    assert "| change in points |" in prefect_api.artifacts(ended.own)["workspace-regression"]["data"]


def test_a_compaction_run_counts_the_files(folder, client, queue):
    folder.run_trials("ask")
    run_flow(compaction, flow_run=(run := queue(compaction)))
    state = client.read_flow_run(run.id).state
    before, after = map(int, re.match(r"Parquet files: (\d+) before, (\d+) after", state.message).groups())
    assert state.is_completed() and after < before


def test_a_restart_keeps_the_runs_that_somebody_asked_for(client, queue, prefect_api):
    runs = [queue(evaluate, state) for state in (Scheduled(), Pending(), Running(), Scheduled())]
    runs[-1].auto_scheduled = True

    async def restart():
        async with get_client() as restarted:
            return [await settle(restarted, run) for run in runs]

    assert asyncio.run(restart()) == [True, True, False, False]
    left = prefect_api.post("flow_runs/filter", flow_runs={"id": {"any_": [str(run.id) for run in runs]}})
    states = {run["id"]: run["state_name"] for run in left}
    assert [states.get(str(run.id)) for run in runs] == ["Scheduled", "Scheduled", "Crashed", None]


def test_a_compaction_run_keeps_the_replies_that_another_copy_needs(folder, in_process, remote_url, tmp_path):
    folder.configure(store={"keep_days": 0})
    remote.push(folder.root, remote_url)
    remote.pull(other := tmp_path / "other", remote_url)
    for root, split in ((folder.root, "draft"), (other, "test")):
        with Ledger(Layout(root).ledger) as ledger:
            ledger.lookup(key := b"the same reply", User(root.name, "setup", split))
            ledger.record(Charge(0, split, 0, "model", None, None, "m", 1, 1, 1.0), (key, {"text": "paid"}))
    remote.push(other)
    compaction(folder.root)
    with Ledger(Layout(folder.root).ledger) as ledger:
        assert ledger.lookup(key) == {"text": "paid"}
