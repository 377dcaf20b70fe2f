"""A program's own calls through the gateway: forwarding, translation, routing, cache, budget and blame."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meta_harness.core.config.model import BudgetConfig, ModelConfig
from meta_harness.errors import (
    BudgetExhaustedError,
    IncompleteError,
    InputError,
    ProviderRefusedError,
    ProviderUnavailableError,
    RequestError,
)
from meta_harness.models.base import ModelReply
from meta_harness.models.budget import Budget
from meta_harness.models.caller import Caller
from meta_harness.models.client import ModelClient
from meta_harness.models.formats import FORMATS
from meta_harness.models.forwarding import read_http
from meta_harness.models.gateway import Gateway
from meta_harness.store.ledger import Ledger
from tests.support.apps import CLIENT, TRIAGE
from tests.support.model_dialects import Chat, Messages, Thinking
from tests.support.model_server import Fault, ModelServer
from tests.support.workspaces import oracle

HELLO = [{"role": "user", "content": "Hello"}]
PICTURE = [
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://example.com/a"}}]}
]
SWALLOWING = TRIAGE.replace(
    "    return ask(PROMPT, text)",
    "    try:\n        return ask(PROMPT, text)\n    except Exception:\n        return 'login'",
)


class Program:
    def __init__(self, gateway, config):
        self.steps, self.budget = [], gateway.budget
        self.caller = Caller({"model": gateway.client(config)}, self.steps.append)

    async def post(self, path="/v1/chat/completions", headers=None, **body):
        text = json.dumps({"model": "scripted", "messages": HELLO, **body})
        answer = await self.caller.http(
            {"method": "POST", "path": path, "headers": headers or {}, "body": text}
        )
        return answer["body"] if body.get("stream") else json.loads(answer["body"])


@pytest.fixture
def program(tmp_path, model):
    @asynccontextmanager
    async def opened(usd=10, **settings):
        config = ModelConfig(**{"provider": "openai", "name": "scripted", "base_url": model.url, **settings})
        with Ledger(tmp_path / "ledger.sqlite") as ledger:
            gateway = Gateway(ledger, Budget(BudgetConfig(usd=usd), ledger))
            try:
                yield Program(gateway, config)
            finally:
                await gateway.close()

    return opened


async def test_a_body_is_forwarded_with_unknown_fields_and_beta_headers(program, model, monkeypatch):
    monkeypatch.setattr(Messages, "FIELDS", Messages.FIELDS | {"brand_new"})
    body = {"max_tokens": 5000, "brand_new": {"b": 1, "a": 2}, "service_tier": "auto"}
    headers = {"anthropic-beta": "new-1", "anthropic-version": "2023-06-01", "cookie": "private"}
    async with program(
        provider="anthropic", name="real", aliases=["scripted"], settings={"speed": "fast"}
    ) as app:
        await app.post("/v1/messages?beta=true", headers, **body)
    assert model.requests == [{"model": "real", "messages": HELLO, "speed": "fast", **body}]
    assert [model.headers[0].get(name) for name in headers] == ["new-1", "2023-06-01", None]


async def test_asking_again_is_a_new_draw_and_a_stream_shares_the_cache(program, model):
    model.reply = lambda _: f"draw {len(model.requests)}"
    for stream in (False, True):
        async with program() as app:
            await app.post(stream=stream)
            await app.post(stream=stream)
            await app.post(stream=stream, headers={"x-stainless-retry-count": "1"})
        assert [(step.output, step.cached) for step in app.steps] == [("draw 1", stream), ("draw 2", stream)]
        assert all(step.input == "Hello" and step.input_tokens and step.output_tokens for step in app.steps)
    assert len(model.requests) == 2


async def test_a_client_that_hung_up_gets_the_same_draw(program, model):
    model.latency_s = 0.05
    async with program() as app:
        first = asyncio.create_task(app.post())
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        await app.post()
        assert not await app.caller.settle()
    assert len(model.requests) == len(app.steps) == 1


@pytest.mark.parametrize(
    ("price", "fits", "does_not"),
    [
        ({"input": 0, "output": 1000}, {"max_tokens": 1000}, {}),
        ({"input": 0, "output": 1000}, {"max_tokens": 500, "n": 2}, {"max_tokens": 500, "n": 3}),
        ({"input": 100, "output": 0}, {}, {"messages": PICTURE}),
    ],
)
async def test_the_worst_case_is_reserved(program, model, monkeypatch, price, fits, does_not):
    monkeypatch.setattr(Chat, "FIELDS", Chat.FIELDS | {"n"})
    async with program(usd=1, price=price) as app:
        with pytest.raises(BudgetExhaustedError):
            await app.post(**does_not)
        await app.post(**fits)
        assert app.budget.spent_usd == app.steps[0].cost_usd > 0
    assert [request["max_tokens"] for request in model.requests] == [fits.get("max_tokens", 1024)]


async def test_only_a_limit_that_the_gateway_added_is_adapted(program, model):
    model.unsupported = {"max_tokens"}
    async with program() as app:
        assert "choices" in await app.post()
        assert "Unsupported parameter" in (await app.post(max_tokens=5))["error"]["message"]
        await app.post(max_completion_tokens=10**9)
    assert model.requests[-1]["max_completion_tokens"] == 1024 + 8192


async def test_a_limit_that_thinking_used_up_is_charged(program, model):
    model.thinking = Thinking("openai")
    async with program(price={"input": 0, "output": 1e6}, usd=100) as app:
        assert (await app.post(max_completion_tokens=5))["choices"][0]["finish_reason"] == "length"
        assert app.budget.spent_usd == 5


WORDS = st.sampled_from(["type", "text", "role", "user", "content", "name", "function", "tool", "format"])
ANY_JSON = st.recursive(
    st.none() | st.integers(-1, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = ["messages", "input", "system", "tools", "tool_choice", "stop", "n", "max_tokens", "text"]
FIELDS += ["response_format", "stream_options"]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.sampled_from(list(FORMATS)),
    st.sampled_from(["openai", "anthropic"]),
    st.sampled_from(FIELDS),
    ANY_JSON,
)
def test_a_wrong_body_is_the_programs_fault_and_never_a_crash(path, provider, field, value):
    body = json.dumps({"model": "a", "messages": HELLO, "input": "Hello", "stream": True, field: value})
    with suppress(RequestError):
        call = read_http({"method": "POST", "path": path, "headers": {}, "body": body}, [])
        call.request(ModelClient(ModelConfig(provider=provider, name="a"), None, None), "model")
        assert call.response(ModelReply("Hi", 1, 1))["status"] == 200


async def test_only_the_programs_own_faults_reach_it(program, model):
    async with program(outage_s=0.2) as app:
        model.script.extend([Fault(500, headers={"retry-after-ms": "1"})])
        assert "choices" in await app.post()
        model.context_tokens = 10
        too_long = await app.post(messages=[{"role": "user", "content": "word " * 100}])
        assert too_long["error"]["code"] == "context_length_exceeded"
        for wrong in (
            {"messages": 3},
            {"messages": [{}]},
            {"model": None},
            {"max_tokens": "5"},
            {"tools": [1]},
        ):
            assert (await app.post(**wrong))["error"]["code"] == "bad_request"
        assert app.caller.refusal is None
        model.fault_rate, model.faults = 1, [503]
        with pytest.raises(ProviderUnavailableError):
            await app.post()
    async with program() as app:
        model.faults = [401]
        with pytest.raises(ProviderRefusedError):
            await app.post(seed=1)


@pytest.mark.parametrize(
    ("settings", "body", "said"),
    [
        ({}, {"model": "gpt-4o-mini"}, '`[model] aliases = ["gpt-4o-mini"]`'),
        ({}, {"path": "/v1/moderations"}, "does not serve /moderations"),
        ({}, {"tools": [{"type": "web_search"}]}, "no budget could hold"),
        ({}, {"service_tier": "priority"}, 'settings = { service_tier = "priority" }'),
        ({}, {"path": "/v1/responses", "previous_response_id": "a"}, 'api = "responses"'),
        ({"provider": "anthropic"}, {"messages": PICTURE, "n": 2}, "content of type `image_url`, `n`"),
        ({"provider": "local"}, {"path": "/v1/embeddings", "input": "a"}, 'provider = "openai"'),
    ],
)
async def test_what_cannot_be_served_is_refused_with_advice(program, model, settings, body, said):
    async with program(**settings) as app:
        assert (await app.post(**body))["error"]["message"] == app.caller.refusal
    assert said in app.caller.refusal
    assert not model.requests


async def test_a_translated_tool_loop_keeps_the_models_signed_thinking(program, model):
    model.thinking = Thinking()
    model.reply = lambda prompt: "done" if "found" in prompt else [{"name": "find", "arguments": {"a": 1}}]
    tools = [{"type": "function", "function": {"name": "find"}}]
    async with program(provider="anthropic") as app:
        asked = (await app.post(tools=tools, tool_choice="required"))["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": "found"}
        answer = await app.post(tools=tools, messages=[*HELLO, asked, result])
    assert answer["choices"][0]["message"]["content"] == "done"
    assert "Answer by calling one of the tools." in model.prompts[0]


@pytest.mark.parametrize(
    ("provider", "script", "tokens"), [("anthropic", [], 2), ("anthropic", [404], 12), ("openai", [], 12)]
)
async def test_counting_tokens_is_free_and_estimated_where_the_endpoint_cannot(
    program, model, provider, script, tokens
):
    model.script.extend(script)
    async with program(usd=0, provider=provider, price={"input": 1, "output": 1}) as app:
        assert await app.post("/v1/messages/count_tokens") == {"input_tokens": tokens}
    assert not app.steps


async def test_embeddings_are_priced_from_the_list(program):
    async with program(name="text-embedding-3-small", aliases=["scripted"]) as app:
        assert len((await app.post("/v1/embeddings", input=["a" * 400, "b"]))["data"]) == 2
    assert app.steps[0].cost_usd == pytest.approx(app.steps[0].input_tokens * 0.02 / 1e6)
    assert app.steps[0].input_tokens > 100


def test_a_model_that_is_not_configured_cannot_be_swallowed(app, model):
    app.edit({"bot/triage.py": SWALLOWING})
    app.configure(model={"name": "other"})
    with pytest.raises(InputError, match=r'aliases = \["scripted"\]'):
        app.baseline()
    with app.open() as run:
        proposal = replace(run.results.resolve("baseline"), name="proposal", origin="rules", parent=None)
        run.loop.wait(run.evaluator.evaluate(proposal))
    assert app.sql(
        "select distinct status, error like '%not configured%' from stored_trials where split = 'search'"
    ) == [("error", True)]

    app.configure(model={"aliases": ["scripted"]})
    assert app.baseline()["score"] == 1
    app.configure(model={"aliases": ["scripted", "unused"]})
    assert app.baseline()["score"] == 1
    assert [request["model"] for request in model.requests] == ["other"] * 12


def test_an_app_is_not_scored_on_a_call_that_it_gave_up_on(app, model):
    impatient = CLIENT.replace("urlopen(request)", "urlopen(request, timeout=0.3)")
    app.edit({"bot/triage.py": SWALLOWING, "bot/client.py": impatient})
    model.script.append(Fault(503, headers={"retry-after": "1"}))
    assert app.baseline()["score"] == 1
    assert len(model.prompts) == len(app.sql("from steps where kind = 'model'")) == 12

    app.configure(model={"outage_s": 0.6, "settings": {"seed": 1}})
    model.fault_rate, model.faults = 1, [503]
    with pytest.raises(IncompleteError):
        app.baseline()
    assert app.sql("from trials where split = 'search'") == []


def test_an_app_is_transferred_to_another_model_with_no_alias(app, model):
    app.configure(transfer={"other": {"provider": "anthropic", "name": "other", "base_url": model.url}})
    assert app.json("transfer", "baseline")["results"][-1]["score"] == 1
    assert {request["model"] for request in model.requests} == {"other"}


def test_a_harness_picks_a_further_model_by_its_table(folder, model):
    body = 'def solve(self, query):\n    return {"label": self.model(query, model="small")}'
    with ModelServer(reply=oracle) as small:
        unused = {"provider": "anthropic", "name": "unused", "api_key_env": "NO_SUCH_KEY"}
        folder.configure(
            models={"small": {"provider": "openai", "name": "tiny", "base_url": small.url}, "unused": unused}
        )
        assert folder.evaluate("routed", body)["score"] == 1
        assert (len(small.requests), len(model.requests)) == (12, 0)
        assert folder.sql("select distinct detail ->> 'model' from steps where kind = 'model'") == [("tiny",)]
        small.api_key = "another"
        with pytest.raises(ProviderRefusedError, match=r"\[models.small\] api_key_env"):
            folder.run_trials("again", body.replace("(query,", "(query + '?',"))
    assert folder.evaluate("lost", body.replace("small", "large"))["score"] == 0
