"""Real gateways on a loopback model server."""

import asyncio

import pytest

from meta_harness.core.config.model import BudgetConfig, ModelConfig
from meta_harness.models.budget import Budget
from meta_harness.models.client import ModelClient
from meta_harness.models.request import parse_request
from meta_harness.store.ledger import Ledger
from tests.support.model_server import ModelServer


def ask(gateway, prompt="hello", options=None, **arguments):
    arguments.setdefault("messages", [{"role": "user", "content": prompt}])
    return gateway.complete(parse_request(arguments, gateway.config), **(options or {}))


async def ask_many(gateway, count):
    return await asyncio.gather(*(ask(gateway, f"p{n}") for n in range(count)), return_exceptions=True)


def charges_in(ledger):
    charges = []
    ledger.export(lambda _, rows: charges.extend(rows))
    return charges


@pytest.fixture
def echo_server():
    with ModelServer(reply=lambda prompt: prompt) as server:
        yield server


@pytest.fixture
def call_ledger(tmp_path):
    with Ledger(tmp_path / "calls.sqlite") as ledger:
        yield ledger


@pytest.fixture
async def open_gateway(echo_server, call_ledger):
    opened = []

    def build(caps=None, **settings):
        defaults = {"provider": "openai", "name": "m", "base_url": echo_server.url, "outage_s": 2}
        config = ModelConfig(**{**defaults, "price": {"input": 1, "output": 2}, **settings})
        budget = Budget(BudgetConfig(**(caps or {})), call_ledger, f"run-{len(opened)}")
        opened.append(ModelClient(config, call_ledger, budget))
        return opened[-1]

    yield build
    for gateway in opened:
        await gateway.close(grace_s=0)
