import asyncio
import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meta_harness.core.config.model import BudgetConfig
from meta_harness.core.config.search import ServeConfig
from meta_harness.errors import BudgetExhaustedError, InputError
from meta_harness.models.budget import Budget
from meta_harness.models.prices import Pricing
from meta_harness.serving.budget import RollingBudget
from meta_harness.store.ledger import Ledger
from tests.support.gateways import ask, ask_many, charges_in
from tests.support.model_server import DROP, GARBLE, HANG, Fault

LOOPBACK = "http://127.0.0.1:1/v1"
CHOICES = [{"message": {"role": "assistant", "content": "a"}, "finish_reason": "stop"}]


async def spend(budget, usd):
    async with budget.reserve(usd=usd, tokens=2) as hold:
        hold.send("proposer", "m", 1, 1)
        hold.settle(1, 1, usd)


@pytest.mark.parametrize("caps", [{"usd": 0.01}, {"tokens": 5000}])
async def test_concurrency_cannot_overshoot(open_gateway, echo_server, call_ledger, caps):
    echo_server.reply = lambda _: "x" * 400
    results = await ask_many(open_gateway(caps=caps, max_tokens=100, concurrency=64), 200)
    paid = charges_in(call_ledger)
    assert sum(isinstance(each, BudgetExhaustedError) for each in results) == 200 - len(paid)
    assert 0.009 < sum(each.cost_usd for each in paid) <= 0.01
    assert sum(each.input_tokens + each.output_tokens for each in paid) <= 5000


@pytest.mark.parametrize("fault", [DROP, GARBLE, Fault(200, body={}), Fault(200, body={"choices": CHOICES})])
async def test_a_server_that_bills_lost_replies_in_full_stays_under_the_cap(open_gateway, echo_server, fault):
    echo_server.fault_rate, echo_server.faults = 0.4, (fault,)
    results = await ask_many(open_gateway(caps={"usd": 0.05}, outage_s=20), 400)
    lost = len(echo_server.requests) - len(echo_server.prompts)
    assert 0.03 < lost * (10 + 2 * 1024) / 1e6 <= 0.05
    assert any(isinstance(each, BudgetExhaustedError) for each in results)


async def test_what_is_turned_down_costs_nothing(open_gateway, echo_server, call_ledger):
    echo_server.script.extend([429, 500, 529])
    paid = (await ask(open_gateway())).cost_usd
    assert [each.cost_usd for each in charges_in(call_ledger)] == [paid]


async def test_a_call_cut_off_by_the_end_of_the_run_is_charged(open_gateway, echo_server, call_ledger):
    gateway, echo_server.reply = open_gateway(concurrency=2), lambda _: HANG
    asking = asyncio.create_task(ask_many(gateway, 5))
    while len(echo_server.requests) < 2:
        await asyncio.sleep(0.01)
    await gateway.close(grace_s=0)
    await asking
    assert [each.output_tokens for each in charges_in(call_ledger)] == [1024] * 2


async def test_an_endpoint_that_bills_past_max_tokens_gets_more_room(open_gateway, echo_server, call_ledger):
    usage = {"prompt_tokens": 10, "completion_tokens": 5000}
    echo_server.reply = lambda _: Fault(200, body={"choices": CHOICES, "usage": usage})
    gateway = open_gateway(caps={"usd": 0.1}, max_tokens=10)
    await ask(gateway)
    await ask_many(gateway, 50)
    assert 0.07 < sum(each.cost_usd for each in charges_in(call_ledger)) <= 0.1


def test_calls_lost_to_a_kill_are_charged_once(folder, model):
    model.reply = lambda _: HANG
    folder.configure(model={"price": {"input": 0, "output": 1000}, "max_tokens": 100, "concurrency": 2})
    with subprocess.Popen(folder.command("eval", "ask.py")) as process:
        while len(model.requests) < 2 and process.poll() is None:
            time.sleep(0.01)
        with Ledger(folder.root / "store" / "calls.sqlite") as ledger:
            while_alive = charges_in(ledger)
        process.kill()
    assert while_alive == []
    for _ in range(2):
        with folder.open():
            pass
    assert folder.sql("select candidate, calls, cost_usd from spend") == [("ask", 2, 0.2)]
    assert not list((folder.root / "store" / "holders").iterdir())


async def test_two_servers_share_one_cap(call_ledger):
    with Ledger(call_ledger.path) as other:
        first, second = (RollingBudget(ServeConfig(usd=1), ledger) for ledger in (call_ledger, other))
        async with first.reserve(usd=0.6, tokens=2) as hold:
            hold.send("model", "m", 1, 1)
            with pytest.raises(BudgetExhaustedError, match=r"\[serve\] usd"):
                await spend(second, 0.6)
            hold.settle(1, 1, 0.1)
        await spend(second, 0.6)
    assert [each.cost_usd for each in charges_in(call_ledger)] == [0.1, 0.6]


async def test_reservations_wait_for_each_other(open_gateway, echo_server):
    results = await ask_many(open_gateway(caps={"usd": 0.003}), 30)
    assert not [each for each in results if isinstance(each, Exception)]
    assert echo_server.peak == 1


async def test_scopes_and_resuming(call_ledger):
    config = BudgetConfig(usd=5, iteration_usd=1)
    budget = Budget(config, call_ledger, "run")
    await spend(budget, 3)
    budget.begin_iteration(1)
    await spend(budget, 1)
    budget = Budget(config, call_ledger, "run")
    assert (budget.spent_usd, budget.spent_tokens) == (4, 4)
    for iteration, scope in ((1, "iteration"), (2, "search")):
        budget.begin_iteration(iteration)
        with pytest.raises(BudgetExhaustedError) as caught:
            await spend(budget, 1)
            await spend(budget, 0.1)
        assert caught.value.scope == scope
    assert budget.spent_usd == 5
    assert Budget(config, call_ledger, "another").spent_usd == 0


async def test_time(call_ledger):
    budget = Budget(BudgetConfig(iteration_time_s=0.01), call_ledger, "run")
    assert budget.remaining_s() is None
    budget.begin_iteration(1)
    await asyncio.sleep(0.02)
    with pytest.raises(BudgetExhaustedError, match="iteration_time_s"):
        await spend(budget, 0)
    budget.end_iteration()
    await spend(budget, 0)


def test_which_models_are_free():
    assert Pricing("local", "gpt-4o-mini").free
    assert Pricing("openai", "unheard-of", "http://127.0.0.1:1/v1").free
    assert Pricing("openai", "gpt-4o-mini", "http://127.0.0.1:1/v1").cost_usd(1000, 1000) > 0
    for base_url in (None, "https://model.invalid/v1"):
        with pytest.raises(InputError, match=r"\[model\] price"):
            Pricing("openai", "unheard-of", base_url)


@pytest.mark.parametrize(
    "name", ["gpt-oss-20b", "deepseek-r1", "mistral-7b", "mistral-nemo", "kimi-k2", "GLM-5"]
)
def test_open_weights_on_your_own_server_are_free(name, caplog):
    assert Pricing("openai", name, LOOPBACK).free
    assert "[model] price" in caplog.text
    assert not Pricing("openai", name, "https://model.invalid/v1").free


@pytest.mark.parametrize(
    "name",
    ["claude-haiku-5-5", "gpt-5", "openai/gpt-5", "gemini-2.5-pro", "deepseek-chat", "mistral-small-latest"],
)
def test_a_private_endpoint_for_a_model_that_nobody_can_host_is_a_proxy(name):
    assert not Pricing("openai", name, LOOPBACK).free


def test_a_proxy_for_a_closed_model_that_is_too_new_for_the_list_needs_a_price():
    with pytest.raises(InputError, match="No price is known"):
        Pricing("openai", "claude-unheard-of", LOOPBACK)


@given(st.sampled_from(["claude-haiku-5-5", "claude-opus-5-6"]), st.tuples(*[st.integers(0, 200_000)] * 5))
def test_the_bound_covers_tiers_and_cache_writes(name, counts):
    plain, read, written, output, slack = counts
    pricing, total = Pricing("anthropic", name), plain + read + written
    assert pricing.cost_usd(total, output, read, written) <= pricing.max_cost_usd(total + slack, output)
