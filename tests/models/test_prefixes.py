"""Prompt caching, judged by the bill of a server that follows the providers' rules."""

import asyncio
import json
import random

import pytest

from meta_harness.models import prefixes
from meta_harness.models.caller import Caller
from meta_harness.models.request import parse_request
from meta_harness.store.ledger import SERVED_SPLIT
from tests.support.billing import TARIFFS, unmarked
from tests.support.billing_server import BillingServer
from tests.support.gateways import ask, charges_in
from tests.support.model_dialects import Rejection, require
from tests.support.model_server import HANG, Fault

CLAUDE, GPT, OLD_GPT = "claude-haiku-5-5", "gpt-6-luna", "gpt-4.1-mini"
TOOL = {"name": "run", "description": "Runs a command.", "parameters": {"type": "object", "properties": {}}}


def prose(seed, lines=100, end="\n"):
    draws = random.Random(seed)
    return "".join(
        f"Rule {draws.random()} applies to {draws.random()} of these texts.{end}" for _ in range(lines)
    )


@pytest.fixture
def echo_server():
    with BillingServer() as server:
        yield server


@pytest.fixture
def model(open_gateway, echo_server):
    async def build(name=CLAUDE, **settings):
        provider = "anthropic" if "claude" in name else "openai"
        client = open_gateway(**{"provider": provider, "name": name, "price": None, **settings})
        await client.prepare()
        client.prefixes.now = echo_server.now_s
        return client

    return build


def share(server):
    """The bill for prompts, over what it would be with no cache."""
    paid = listed = 0
    for charge in server.charges:
        tariff = TARIFFS[charge.model]
        paid += 1e6 * charge.usd - charge.output_tokens * tariff.output
        listed += charge.input_tokens * tariff.input
    return round(paid / listed, 9)


@pytest.mark.parametrize(
    ("name", "api", "most"),
    [(CLAUDE, None, 0.2), (GPT, None, 0.2), (GPT, "responses", 0.2), (OLD_GPT, None, 0.35)],
)
@pytest.mark.parametrize("where", ["message", "one line", "system"])
async def test_one_call_writes_a_shared_start(model, echo_server, call_ledger, name, api, most, where):
    client, echo_server.latency_s = await model(name, api=api), 0.02
    texts = [prose(0, end=" " if where == "one line" else "\n") + f"Text {n}" for n in range(40)]
    calls = [ask(client, "?", system=text) if where == "system" else ask(client, text) for text in texts]
    completions = await asyncio.gather(*calls)

    assert share(echo_server) < most
    assert sum(bool(charge.written) for charge in echo_server.charges) == (name != OLD_GPT)
    assert {prompt.removesuffix("\n\n?") for prompt in echo_server.prompts} == set(texts)
    assert sum(charge[-1] for charge in charges_in(call_ledger)) == pytest.approx(echo_server.usd)
    # Whoever paid for the write, each costs the list price, now and from the call cache.
    for each in [*completions, await ask(client, texts[-1])]:
        listed = each.reply.input_tokens * TARIFFS[name].input + TARIFFS[name].output
        assert each.cost_usd == pytest.approx(listed / 1e6)


@pytest.mark.parametrize("name", [CLAUDE, GPT])
@pytest.mark.parametrize("case", ["nothing shared", "short start", "pairs", "sparse"])
async def test_the_bill_is_no_larger_where_nothing_is_gained(model, echo_server, name, case):
    client = await model(name)
    for n in range(12):
        start = {
            "nothing shared": "",
            "short start": prose(0, 20),
            "pairs": prose(n // 2),
            "sparse": prose(0),
        }[case]
        await ask(client, start + prose(100 + n, 70))
        echo_server.advance(2000 * (case == "sparse"))
    assert share(echo_server) == 1


async def test_random_traffic_of_any_density_costs_next_to_nothing_more(model, echo_server):
    for seed, mean_gap_s in enumerate([3000, 600, 60]):
        client, draws = await model(), random.Random(seed)
        echo_server.charges.clear()
        for n in range(100):
            await ask(client, f"{prose(seed, 40)}Text {n}", {"split": SERVED_SPLIT})
            echo_server.advance(draws.expovariate(1 / mean_gap_s))
        assert share(echo_server) < (0.25 if mean_gap_s == 60 else 1.01)


async def test_a_document_is_cached_behind_the_instructions(model, echo_server):
    client = await model()
    for document in range(1, 5):
        start = prose(0, 40) + prose(document)
        await asyncio.gather(*(ask(client, f"{start}Question {n}") for n in range(8)))
    assert [charge.read > 2000 for charge in echo_server.charges[-8:]] == [False] * 2 + [True] * 6
    assert all(charge.read for charge in echo_server.charges[-8:])


async def test_votes_learn_to_write_at_the_first_draw(model, echo_server):
    client = await model()
    for sample in range(4):
        for draw in range(3):
            await ask(client, prose(sample), {"draw": draw})
    assert [bool(charge.read) for charge in echo_server.charges[-3:]] == [False, True, True]


@pytest.mark.parametrize(("name", "api"), [(CLAUDE, None), (GPT, None), (GPT, "responses")])
@pytest.mark.parametrize("calls_a_turn", [0, 1, 15])
async def test_a_conversation_reads_its_last_turn(model, echo_server, name, api, calls_a_turn):
    client = await model(name, api=api)
    for sample in range(3):
        messages = [{"role": "user", "content": prose(sample)}]
        for turn in range(4):
            await ask(client, messages=messages, system=prose(9, 10), tools=[TOOL] * bool(calls_a_turn))
            calls = [{"id": f"c{turn}_{n}", "name": "run", "arguments": {}} for n in range(calls_a_turn)]
            results = [
                {"role": "tool", "tool_call_id": call["id"], "content": prose(turn, 5)} for call in calls
            ]
            said = {"role": "assistant", "content": "Next.", "tool_calls": calls}
            messages = [*messages, said, *(results or [{"role": "user", "content": prose(turn, 5)}])]
    last = echo_server.charges[-4:]
    assert [charge.read for charge in last[1:]] == [charge.input_tokens for charge in last[:-1]]


async def test_no_text_is_divided_where_thinking_may_come_back(model, echo_server):
    client = await model(settings={"thinking": {"type": "adaptive"}})
    for n in range(5):
        await ask(client, f"{prose(0)}Task {n}", tools=[TOOL], system=prose(1))
    assert echo_server.charges[-1].read
    assert all(body["messages"][0]["content"][-1:] in "01234" for body in echo_server.requests)


async def test_waiting_is_no_latency_and_outlasts_no_failure(model, echo_server, monkeypatch):
    client = await model(concurrency=2)
    monkeypatch.setattr(prefixes, "MOST_WAIT_S", 0.3)
    echo_server.script.extend([None, None, HANG])
    for n in range(2):
        await ask(client, f"{prose(0)}{n}")
    writer, *sharers = [asyncio.create_task(ask(client, f"{prose(0)}{n}")) for n in range(2, 6)]
    await asyncio.sleep(0.1)
    assert len(echo_server.requests) <= 3
    started = asyncio.get_running_loop().time()
    done = await asyncio.gather(*sharers)
    assert all(each.reply.latency_s < asyncio.get_running_loop().time() - started - 0.1 for each in done)
    writer.cancel()


async def test_a_sharer_takes_over_from_a_writer_that_fails(model, echo_server):
    client = await model()
    for n in range(2):
        await ask(client, f"{prose(0)}{n}")
    echo_server.script.append(Fault(400, "prompt is too long: 9 tokens > 1 maximum"))
    results = await asyncio.gather(
        *(ask(client, f"{prose(0)}{n}") for n in range(2, 8)), return_exceptions=True
    )
    assert [isinstance(each, Exception) for each in results] == [True] + [False] * 5
    assert [bool(charge.read) for charge in echo_server.charges[2:]] == [False] + [True] * 4


@pytest.mark.parametrize("name", [CLAUDE, GPT])
async def test_a_proxy_that_refuses_marks_gets_none(model, echo_server, name):
    begin = echo_server._begin

    def refuse(path, body, headers):
        require(body == unmarked(body), "Input does not match the schema.")
        return begin(path, body, headers)

    client, echo_server._begin = await model(name), refuse
    for n in range(6):
        assert (await ask(client, f"{prose(0)}{n}", choices=["ok", "no"])).reply.text == "ok"
    assert (
        len(echo_server.requests) == 7
        and {"output_config", "response_format"} & echo_server.requests[-1].keys()
    )


@pytest.mark.parametrize("is_for_marks", [True, False])
async def test_a_proxy_that_breaks_on_marks_is_told_from_an_outage(model, echo_server, is_for_marks):
    begin = echo_server._begin

    def fail(path, body, headers):
        if body != unmarked(body) if is_for_marks else 3 <= len(echo_server.requests) <= 8:
            raise Rejection(502, "Bad gateway")
        return begin(path, body, headers)

    client, echo_server._begin = await model(outage_s=1), fail
    for n in range(12):
        assert (await ask(client, f"{prose(0, 30)}{n}")).reply.text == "ok"
    assert bool(echo_server.charges[-1].read) != is_for_marks
    assert len(echo_server.requests) <= 18


async def test_a_reply_with_no_usage_says_nothing_of_what_is_cached(model, echo_server):
    client = await model(GPT)
    silent = {"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]}
    echo_server.script.extend([None, None, Fault(200, body=silent)])
    for n in range(6):
        await ask(client, f"{prose(0, 70)}{n}")
    assert echo_server.charges[-1].read


async def test_a_marked_call_that_thinks_up_to_its_limit_is_not_bought_again(model, echo_server):
    caller = Caller({"model": await model(GPT)}, lambda step: None)
    echo_server.script.append(Fault(400, "Could not finish the message: model output limit was reached."))
    for n, finish in enumerate(["length", "stop"]):
        messages = [{"role": "user", "content": prose(n)}]
        body = json.dumps({"model": GPT, "max_completion_tokens": 9, "messages": messages})
        request = {"method": "POST", "path": "/v1/chat/completions", "headers": {}, "body": body}
        assert json.loads((await caller.http(request))["body"])["choices"][0]["finish_reason"] == finish
    assert ["prompt_cache_options" in body for body in echo_server.requests] == [True, True]


async def test_a_cache_that_never_hits_is_given_up(model, echo_server, monkeypatch):
    client, echo_server.cache.store = await model(), lambda charge: None
    monkeypatch.setattr(prefixes, "_MOST_MISSES", 3)
    for n in range(10):
        await ask(client, f"{prose(0)}{n}")
    assert sum(bool(charge.written) for charge in echo_server.charges) == 4


@pytest.mark.parametrize("name", [CLAUDE, GPT])
async def test_it_can_be_turned_off(model, echo_server, name):
    client = await model(name, prompt_cache=False)
    for n in range(5):
        await ask(client, f"{prose(0)}{n}")
    assert share(echo_server) == 1


@pytest.mark.parametrize("has_own", [False, True])
async def test_an_app_is_cached_unseen_unless_it_has_marks(model, echo_server, has_own):
    caller, sent = Caller({"model": await model()}, lambda step: None), []
    system = [
        {"type": "text", "text": prose(0)} | ({"cache_control": {"type": "ephemeral"}} if has_own else {})
    ]
    for n in range(5):
        messages = [{"role": "user", "content": f"Text {n}"}]
        sent.append({"model": CLAUDE, "max_tokens": 9, "system": system, "messages": messages})
        request = {"method": "POST", "path": "/v1/messages", "headers": {}, "body": json.dumps(sent[-1])}
        usage = json.loads((await caller.http(request))["body"])["usage"]
    assert echo_server.charges[-1].read and (echo_server.requests == sent) == has_own
    assert list(map(unmarked, echo_server.requests)) == list(map(unmarked, sent))
    assert (usage["input_tokens"] == echo_server.charges[-1].input_tokens) != has_own


async def test_an_apps_stream_shows_no_caching(model, echo_server):
    caller, events = Caller({"model": await model()}, lambda step: None), []

    async def send(data):
        events.extend(json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: "))

    for n in range(4):
        events.clear()
        body = {"model": CLAUDE, "max_tokens": 9, "system": prose(0), "stream": True}
        body["messages"] = [{"role": "user", "content": f"Text {n}"}]
        request = {"method": "POST", "path": "/v1/messages", "headers": {}, "body": json.dumps(body)}
        await caller.http(request | {"send": send})
    assert echo_server.charges[-1].read
    assert events[0]["message"]["usage"]["input_tokens"] == echo_server.charges[-1].input_tokens


async def test_a_batch_is_marked_where_many_of_its_calls_agree(model):
    client = await model()
    texts = [prose(0) + prose(1 + n // 2) + str(n) for n in range(10)] + [prose(99)]
    requests = [
        parse_request({"messages": [{"role": "user", "content": text}]}, client.config) for text in texts
    ]
    *marks, alone = [request.marks for request in await client.prefixes.for_batch(requests)]
    [[place]] = {each.breakpoints for each in marks}
    assert 0.95 < place.offset / len(prose(0)) <= 1 and not alone.breakpoints


async def test_any_text_arrives_unchanged(model, echo_server):
    client, draws = await model(), random.Random(0)
    pieces = [
        "\n" * 300,
        " " * 1500,
        "\t\n",
        "字" * 400,
        "word " * 90,
        "x" * 2000,
        "line\n" * 40,
        "\u3000" * 200,
    ]
    texts = []
    for _ in range(12):
        parts = draws.choices(pieces, k=12)
        texts += [
            "".join([*parts[: draws.randint(9, 12)], f"{len(texts)}.{n}", *parts[:2]]) for n in range(6)
        ]
    for text in texts:
        await ask(client, text)
    assert (
        echo_server.prompts == texts and len(echo_server.requests) == len(texts) and share(echo_server) < 0.9
    )
