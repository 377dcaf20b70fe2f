import socket
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from meta_harness.core.observer import Observer
from meta_harness.domains.classification import Classification
from meta_harness.errors import (
    BudgetExhaustedError,
    IncompleteError,
    InputError,
    MetaHarnessError,
    SandboxError,
    UnscoredError,
)
from meta_harness.evaluation import cluster
from meta_harness.evaluation.cluster import actor
from tests.support.apps import AppFolder
from tests.support.prefect import eventually, gone
from tests.support.trees import write_folder
from tests.support.workspaces import Folder, rows, write_rows

RICH = """
online = ONLINE

def learn(self, example):
    self.examples.append((example.label, example.prediction, self.model(f"study {example.input}")))

def retrieve(self, query, context):
    return [Document(str(row), label=row[0]) for row in self.examples[-2:]]

def solve(self, query):
    print("solving", query)
    self.log("seen", len(self.retrieve(query, {})))
    if " 7 " in query:
        raise KeyError("seven")
    if " 8 " in query:
        os._exit(3)
    if " 9 " in query:
        try:
            self.request("nothing")
        except RequestError as error:
            return {"label": error.kind}
    return {"label": self.model(f"{self.examples} {query}")}
"""
TRIALS = """select split, sample_id, prediction, score, status, error, error_site, calls, input_tokens
    from stored_trials order by all"""
STEPS = "select split, sample_id, step, kind, input, output, input_tokens from steps order by all"
TOTALS = "select count(*), count(distinct sample_id), sum(score) from trials where split = 'search'"


class Watcher(Observer):
    """Keeps the notes, and acts once each worker has finished some trials."""

    def __init__(self, act=None):
        self.notes, self.act = [], act

    def note(self, message):
        self.notes.append(message)

    def advance(self):
        if self.act and min(self.counts()) >= 3:
            act, self.act = self.act, None
            act()

    def counts(self):
        return list(self.solved.values())

    def evaluate(self, folder, name="ask"):
        with folder.open(observer=self) as run:
            self.solved = run.evaluator.cluster.solved
            run.loop.wait(run.evaluator.evaluate(run.results.resolve(f"{name}.py")))
        return self


@pytest.mark.parametrize("online", [False, True])
def test_blind_workers_give_the_local_scores_and_traces(dask, spread, model, tmp_path, online):
    for worker in dask.workers:
        assert Path(f"/proc/{worker.pid}/root{dask.covered}").is_dir()
        assert not Path(f"/proc/{worker.pid}/root{spread.root}").exists()
    local = Folder(tmp_path / "local", model.url, search=60)
    local.evaluate("rich", RICH, f"import os; ONLINE = {online}")
    asked = sorted(model.prompts)
    model.prompts.clear()
    model.peak, model.latency_s = 0, 0.05
    spread.configure(model={"concurrency": 3}, cluster={"trials": 12})
    spread.write("rich", RICH, f"import os; ONLINE = {online}")

    counts = Watcher().evaluate(spread, "rich").counts()

    assert sum(counts) == 60 + 6 * online and len(counts) == 2 and min(counts) > 0
    assert spread.sql(TRIALS) == local.sql(TRIALS)
    assert spread.sql(STEPS) == local.sql(STEPS)
    assert {"model", "retrieve", "state", "stdout", "traceback"} <= {row[3] for row in spread.sql(STEPS)}
    assert sorted(model.prompts) == asked
    assert model.peak == 3
    assert not dask.sandboxes()


def test_workers_are_sent_no_key_and_no_label_beyond_train(spread, model, monkeypatch):
    from distributed.comm import tcp

    sent, to_frames = [], tcp.to_frames

    async def spy(*arguments, **options):
        frames = await to_frames(*arguments, **options)
        sent.extend(bytes(frame).decode("latin-1") for frame in frames)
        return frames

    monkeypatch.setattr(tcp, "to_frames", spy)
    monkeypatch.setenv("MADE_UP_KEY", "withheld-key")
    model.api_key = "withheld-key"
    spread.configure(model={"api_key_env": "MADE_UP_KEY"})
    write_rows(spread.root / "search.csv", [*rows("search", 12), ("an odd invoice", "withheld-label")])
    spread.evaluate("ask")
    assert spread.sql(TOTALS) == [(13, 13, 12)]
    assert "an odd invoice" in "".join(sent) and "withheld" not in "".join(sent)


def test_a_sample_that_cannot_be_scored_is_set_aside(spread, monkeypatch):
    run_trial = Classification.run_trial

    async def failing(domain, sample, dataset, attempt):
        async def broken(_):
            raise UnscoredError("the service broke")

        if " 7 " in sample.input:
            attempt.services["model"] = broken
        return await run_trial(domain, sample, dataset, attempt)

    monkeypatch.setattr(Classification, "run_trial", failing)
    spread.evaluate("ask")
    assert spread.sql(TOTALS) == [(59, 59, 59)]
    assert spread.sql("select count(*) from set_aside") == [(1,)]


def test_a_candidate_that_cannot_load_fails_as_it_does_locally(spread, folder):
    for each in (spread, folder):
        each.evaluate("broken", "pass", "import absent")
    errors = "select distinct status, error from trials where split = 'search'"
    assert spread.sql(errors) == folder.sql(errors) != [("ok", None)]


def test_workers_get_a_candidates_helpers_and_data(spread, model):
    write_folder(spread.root / "mine")
    with spread.open() as run:
        run.results.resolve("mine")
        run.loop.wait(run.evaluator.evaluate(run.results.candidate("mine")))
        assert run.evaluator.cluster.solved
    assert spread.sql("select distinct score from trials where split = 'search'") == [(1,)]
    assert all(prompt.startswith("Route: ") for prompt in model.prompts)


def test_the_budget_holds_over_all_workers(spread, model):
    model.latency_s = 0.05
    spread.configure(budget={"tokens": 500}, model={"max_tokens": 8}, cluster={"trials": 12})
    with pytest.raises(BudgetExhaustedError):
        spread.evaluate("ask")
    [(spent, calls)] = spread.sql("select sum(input_tokens + output_tokens), count(*) from charges")
    assert 0 < spent <= 500 and calls == len(model.prompts) < 60
    assert spread.sql(TOTALS) == [(calls, calls, calls)]


def test_each_worker_runs_one_task_and_reports_to_each_new_server(spread, tmp_path, prefect_api, in_process):
    done = spread.cli("search", "--iterations", 0, env={"PREFECT_HOME": str(tmp_path / "prefect")})
    assert "Cluster: 2 workers" in done.stderr
    assert spread.sql(TOTALS) == [(60, 60, 60)]
    with closing(sqlite3.connect(tmp_path / "prefect/prefect.db")) as database:
        states = database.execute("select state_type from task_run where name like 'sandboxes%'")
        assert states.fetchall() == [("COMPLETED",)] * 2

    # That embedded server is gone, and the workers stay.
    spread.write("ask", "def solve(self, query):\n    return {'label': 'billing'}")
    spread.invoke("search", "--iterations", 0)
    [flow_run] = prefect_api.flow_runs(spread.root)

    def hosts():
        tasks = prefect_api.task_runs(flow_run)
        return {t["name"] for t in tasks if "sandboxes" in t["name"] and t["state_type"] == "COMPLETED"}

    eventually(lambda: len(hosts()) == 2, 30)


def test_prefect_is_kept_from_workers_that_would_need_a_key_or_cannot_reach_it():
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_KEY, PREFECT_API_URL, temporary_settings

    from meta_harness.flows.cluster import can_report

    # Only the text of these addresses is read.
    with temporary_settings({PREFECT_API_URL: "http://127.0.0.1:1/api"}):
        assert can_report("tcp://127.0.0.1:2")
        assert not can_report("tcp://worker.invalid:2")
        with temporary_settings({PREFECT_API_KEY: "made-up"}):
            assert not can_report("tcp://127.0.0.1:2")
        with temporary_settings({PREFECT_API_AUTH_STRING: "made:up"}):
            assert can_report("tcp://127.0.0.1:2")
            assert not can_report("tcp://worker.invalid:2")
            with temporary_settings({PREFECT_API_URL: "http://server.invalid/api"}):
                assert not can_report("tcp://127.0.0.1:2")


def test_an_unfit_worker_is_named(spread, model, monkeypatch):
    with spread.open() as run:
        run.evaluator.runner.runtime.sandbox.name = "docker"
        with pytest.raises(SandboxError, match=r"Worker tcp://127.* cannot give the `docker` sandbox"):
            run.loop.wait(run.evaluator.evaluate(run.results.resolve("ask.py")))
    monkeypatch.setattr(actor, "version", lambda _: "0.0.1")
    actor.fingerprint.cache_clear()
    try:
        with pytest.raises(
            MetaHarnessError, match=r"Worker tcp://127.* this machine has meta-harness 0\.0\.1"
        ):
            spread.evaluate("ask")
    finally:
        actor.fingerprint.cache_clear()
    assert not model.requests


def test_nothing_stays_on_workers_when_the_coordinator_is_killed(dask, spread):
    spread.write("stuck", "def solve(self, query):\n    time.sleep(600)", "import time")
    with subprocess.Popen(spread.command("eval", "stuck.py"), stderr=subprocess.DEVNULL) as coordinator:
        try:
            eventually(lambda: all(len(worker.children(True)) > 3 for worker in dask.workers))
            running = dask.sandboxes()
        finally:
            coordinator.kill()
    eventually(lambda: all(map(gone, running)), 30)


@pytest.mark.parametrize(("fault", "reason"), [("suspend", "silent for 3 s"), ("kill", "connection broke")])
def test_a_lost_worker_loses_no_sample_and_counts_none_twice(dask, spread, model, fault, reason):
    model.latency_s = 0.1
    # The harness's limit is under the worker's silence, which must not be charged to it.
    spread.configure(cluster={"timeout_s": 3}, sandbox={"timeout_s": 2})
    victim = dask.workers[0]
    try:
        watcher = Watcher(getattr(victim, fault)).evaluate(spread)
    finally:
        if fault == "suspend":
            victim.resume()
    assert [note for note in watcher.notes if "is lost" in note and reason in note]
    assert spread.sql(TOTALS) == [(60, 60, 60)]
    assert spread.sql("select count(*) from steps where kind = 'model'") == [(60,)]
    assert len(model.prompts) == len(set(model.prompts)) == 60
    eventually(lambda: not dask.sandboxes(), 30)


def test_with_no_worker_left_the_evaluation_is_incomplete_and_resumes(dask, spread, model):
    model.latency_s = 0.1
    with pytest.raises(IncompleteError, match="no worker left") as caught:
        Watcher(lambda: [worker.kill() for worker in dask.workers]).evaluate(spread)
    assert caught.value.exit_status == 1
    [(stored, _, score)] = spread.sql(TOTALS)
    assert 6 <= stored == score < 60
    model.latency_s = 0
    dask.fill(1)
    assert Watcher().evaluate(spread).counts() == [60 - stored]
    assert spread.sql(TOTALS) == [(60, 60, 60)]


def _imported_by_eval(folder):
    done = folder.cli("eval", "ask.py", env={"PYTHONPROFILEIMPORTTIME": "1"})
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_a_local_cluster_needs_no_prefect(folder):
    folder.configure(cluster={"scheduler": "local"})
    lines = _imported_by_eval(folder)
    assert {"Cluster: 2 workers at local", "distributed"} <= lines and "prefect" not in lines
    assert folder.sql(TOTALS) == [(12, 12, 12)]


def test_without_the_setting_nothing_of_dask_is_imported(folder):
    modules = _imported_by_eval(folder)
    assert "duckdb" in modules and not modules & {"dask", "distributed", "meta_harness.evaluation.cluster"}


def test_bad_settings_get_clear_errors(folder, monkeypatch):
    folder.configure(cluster={"scheduler": "127.0.0.1"})
    with pytest.raises(InputError, match=r"cluster\.scheduler: .*tls://HOST:PORT"):
        folder.run_trials("ask")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        folder.configure(cluster={"scheduler": f"tcp://127.0.0.1:{deaf.getsockname()[1]}", "timeout_s": 1})
        with pytest.raises(MetaHarnessError, match=r"The Dask scheduler .* cannot be used"):
            folder.run_trials("ask")
        folder.configure(cluster={"scheduler": f"tls://127.0.0.1:{deaf.getsockname()[1]}"})
        with pytest.raises(InputError, match="needs a certificate"):
            folder.run_trials("ask")
    monkeypatch.setattr(cluster, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"meta-harness-flows\[dask\]"):
        folder.run_trials("ask")


def test_an_app_runs_on_workers_that_cannot_see_its_repository(dask, model, tmp_path):
    (parent := dask.covered / tmp_path.name).mkdir()
    app = AppFolder(parent, model.url, search=30)
    app.configure(cluster={"scheduler": dask.address})
    with app.open() as run:
        run.loop.wait(run.evaluator.evaluate(run.results.resolve("baseline")))
        assert run.evaluator.cluster.solved.total() == 30
    assert app.sql("select count(*), sum(score), sum(calls) from trials where split = 'search'") == [
        (30, 30, 30)
    ]
