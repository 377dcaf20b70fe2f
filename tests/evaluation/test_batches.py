"""Evaluations through both providers' Batches APIs, against the server that bills."""

import pytest

from meta_harness.core.observer import Observer
from meta_harness.evaluation import waves
from meta_harness.models.batches import queue, replay, sent
from tests.support.batch_server import BatchServer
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
    folder.configure(model={"provider": provider, "name": MODELS[provider], "base_url": url, "batches": True})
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


@both_providers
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
