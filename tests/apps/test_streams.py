"""Streams through the gateway, read by the providers' own clients."""

import asyncio
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meta_harness.models.caller import Caller
from meta_harness.models.server import GatewayServer
from meta_harness.models.streams import Relay
from tests.support.gateways import charges_in
from tests.support.model_dialects import Chat, Messages, Responses, Thinking
from tests.support.model_server import DROP, GARBLE, HANG, Fault, Midway
from tests.support.model_streams import STREAMS, encode, words

TEXT = "Caffè, one two three four five six\r\nseven eight nine ten 🙂"
ASKED = [{"role": "user", "content": TEXT}]
APIS = {"chat": {}, "responses": {"api": "responses"}, "messages": {"provider": "anthropic"}}
READER = """
import json
import os
import urllib.request


def classify(text):
    body = {"model": "scripted", "stream": True, "messages": [{"role": "user", "content": text}]}
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url, said = os.environ["OPENAI_BASE_URL"] + "/chat/completions", ""
    try:
        for line in urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), key)):
            if line.startswith(b"data: {"):
                said += json.loads(line[6:])["choices"][0]["delta"].get("content") or ""
    except Exception:
        pass
    return said.split()[-1]
"""


@pytest.fixture
def connect(open_gateway):
    @asynccontextmanager
    async def connected(api="chat", **model):
        steps = []
        caller = Caller({"model": open_gateway(**APIS[api], **model)}, steps.append)
        async with GatewayServer() as server:
            with server.caller(caller.http, streams=True) as key:
                url = f"http://127.0.0.1:{server.port}"
                kind = anthropic.AsyncAnthropic if api == "messages" else openai.AsyncOpenAI
                async with kind(base_url=url, api_key=key, max_retries=0) as client:
                    yield SimpleNamespace(steps=steps, caller=caller, pieces=lambda: pieces(client, api))

    return connected


async def pieces(client, api):
    if api == "messages":
        async with client.messages.stream(model="m", messages=ASKED, max_tokens=99) as events:
            async for text in events.text_stream:
                yield text
    elif api == "responses":
        async with client.responses.stream(model="m", input=ASKED) as events:
            async for event in events:
                if event.type == "response.output_text.delta":
                    yield event.delta
    else:
        async with await client.chat.completions.create(model="m", messages=ASKED, stream=True) as chunks:
            async for chunk in chunks:
                if text := chunk.choices[0].delta.content:
                    yield text


async def read(stream):
    return [piece async for piece in stream]


@pytest.mark.parametrize("api", APIS)
async def test_tokens_arrive_as_they_are_written_and_the_cache_gives_the_same(connect, echo_server, api):
    echo_server.script.append(Midway(HANG))
    async with connect(api) as live, connect(api) as joined, connect(api) as cached, asyncio.timeout(20):
        joined.caller._clients = live.caller._clients
        first = await anext(stream := live.pieces())
        joining = asyncio.create_task(read(joined.pieces()))
        while not joined.caller._sent:
            await asyncio.sleep(0.005)
        assert not live.steps
        echo_server.resumed.set()
        assert [first, *await read(stream)] == await joining == await read(cached.pieces()) == words(TEXT)
        assert not await live.caller.settle()
    [usage], [step] = echo_server.usages, live.steps
    assert (step.output, step.cached) == (TEXT, False)
    assert step.output_tokens == usage.get("output_tokens", usage.get("completion_tokens"))
    assert joined.steps == cached.steps == [step._replace(cached=True)]


@pytest.mark.parametrize(
    ("api", "fault"),
    [
        *[("chat", fault) for fault in (DROP, GARBLE, None, Fault(400), Fault(429))],
        *[(api, fault) for api in ("messages", "responses") for fault in (None, Fault(529))],
    ],
)
async def test_a_stream_that_breaks_never_looks_whole(connect, echo_server, call_ledger, api, fault):
    echo_server.script.append(Midway(fault))
    async with connect(api, outage_s=0.5) as app:
        with pytest.raises((openai.APIConnectionError, anthropic.APIConnectionError)):
            await read(app.pieces())
        assert await app.caller.settle()
        app.caller.restart()
        assert "".join(await read(app.pieces())) == TEXT
        assert not await app.caller.settle()
    assert len(echo_server.requests) == len(charges_in(call_ledger)) == 2


@pytest.mark.parametrize(
    ("fault", "may_be_billed"),
    [
        (Midway(Fault(529), after=2), False),
        (Midway(Fault(529), after=3), True),
        (Midway(DROP, after=2), True),
        (Fault(500), False),
    ],
)
async def test_a_failure_before_the_first_token_is_not_seen(
    connect, echo_server, call_ledger, fault, may_be_billed
):
    echo_server.script.append(fault)
    async with connect("messages", outage_s=0.5) as app:
        assert await read(app.pieces()) == words(TEXT)
        assert not await app.caller.settle()
    assert len(charges_in(call_ledger)) == 1 + may_be_billed


async def test_a_client_that_hangs_up_loses_no_reply(connect, echo_server, call_ledger):
    echo_server.script.append(Midway(HANG))
    async with connect() as app, asyncio.timeout(20):
        await anext(stream := app.pieces())
        await stream.aclose()
        while not app.caller._abandoned:
            await asyncio.sleep(0.005)
        echo_server.resumed.set()
        assert await app.caller.settle()
        app.caller.restart()
        assert await read(app.pieces()) == words(TEXT)
    [charge] = charges_in(call_ledger)
    assert charge.output_tokens == echo_server.usages[0]["completion_tokens"]


async def test_an_endpoint_that_takes_no_stream_is_asked_for_one_once(connect, echo_server):
    echo_server.unsupported = {"stream_options"}
    async with connect() as app:
        assert await read(app.pieces()) == await read(app.pieces()) == [TEXT]
    assert ["stream" in request for request in echo_server.requests] == [True, False, False]


async def test_a_key_is_hidden_even_if_it_is_spread_over_tokens(connect, echo_server, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", key := "made-up-key-0123456789-0123456789")
    echo_server.reply, seen = lambda _: f"The key is {key}.", []
    echo_server.script.append(Midway(HANG, after=5))
    async with connect(api_key_env="MODEL_KEY") as app:
        with pytest.raises(openai.APIConnectionError):
            async for piece in app.pieces():
                seen.append(piece)
                echo_server.resumed.set()
        assert "".join(seen) == "The key is made-up-"
        assert await read(app.pieces()) == ["The key is [hidden]."]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.sampled_from([("chat", Chat), ("messages", Messages), ("responses", Responses)]),
    st.text(min_size=1, max_size=30) | st.just([{"name": "find", "arguments": {"a": "b c", "d": [1]}}] * 2),
    st.booleans(),
    st.sampled_from([b"\n", b"\r\n"]),
    st.integers(1, 400),
)
def test_events_add_up_to_the_plain_reply_however_they_are_cut(kind, answer, thinks, newline, size):
    (api, dialect), sent = kind, []
    body = {"model": "m", "messages": ASKED, "input": ASKED, "max_tokens": 999, "max_output_tokens": 999}
    body |= {"thinking": {"type": "adaptive"}, "stream_options": {"include_usage": True}}
    payload = dialect.respond(body, TEXT, answer, Thinking("reasoning_content") if thinks else None)
    [events] = [write(payload, body) for write in STREAMS.values() if write.__name__ == api]
    data = b"".join(map(encode, events))

    async def chunks():
        written = data.replace(b"\n", newline)
        for start in range(0, len(written), size):
            yield written[start : start + size]

    async def send(events):
        sent.append(events)

    relay = Relay(api, body, send)
    assert json.loads(asyncio.run(relay.read(chunks(), ()))) == payload
    assert b"".join([*sent, relay.ending]) == data


def test_an_app_is_not_scored_on_a_stream_that_broke(app, model):
    app.edit({"bot/triage.py": READER})
    answer, model.reply = model.reply, lambda prompt: f"{TEXT} {answer(prompt)}"
    model.script.extend([Midway(DROP), Midway(Fault(500)), Midway(None)])
    app.configure(model={"outage_s": 1})
    assert app.baseline()["score"] == 1
    assert len(app.sql("from steps where kind = 'model'")) == len(model.requests) - 3 == 12
