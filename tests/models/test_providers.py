from dataclasses import asdict

import pytest
from pydantic import ValidationError

from meta_harness.core.config.model import ModelConfig, Price
from meta_harness.errors import InputError, ProviderRefusedError, RequestError
from meta_harness.harness.model import Model
from meta_harness.models.base import read_choice
from meta_harness.models.endpoint import find_key, find_proxy
from meta_harness.models.prices import Pricing
from meta_harness.models.request import parse_request
from tests.support.gateways import ask
from tests.support.model_server import Fault

both = pytest.mark.parametrize("provider", ["openai", "anthropic"])
USER = {"role": "user", "content": "hi"}


@both
async def test_text_stop_and_length(open_gateway, echo_server, provider):
    gateway = open_gateway(provider=provider)
    completion = await ask(gateway, "abcd", system="é")
    assert (completion.reply.text, completion.reply.input_tokens) == ("é\n\nabcd", 2)
    assert completion.cost_usd == pytest.approx(6e-6)
    assert echo_server.requests[0].get("temperature") == (0 if provider == "openai" else None)
    assert (await ask(gateway, "one\ntwo", stop="\n")).reply.text == "one"
    assert (await ask(gateway, "x" * 99, max_tokens=2)).reply.stop_reason == "length"


@both
async def test_tool_loop(open_gateway, echo_server, provider):
    gateway, tools = open_gateway(provider=provider), [{"name": "add"}]
    echo_server.reply = lambda p: (
        p if "sum" in p else [{"name": "add", "arguments": {"a": n}} for n in (1, 2)]
    )
    reply = (await ask(gateway, "hi", tools=tools)).reply
    assert (reply.stop_reason, reply.tool_calls[1]["arguments"]) == ("tool_use", {"a": 2})
    assert (await ask(gateway, "hi", tools=tools)).reply == reply
    said = {"role": "assistant", "content": "", "tool_calls": reply.tool_calls}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "sum"} for call in reply.tool_calls]
    assert (await ask(gateway, messages=[USER, said, *results], tools=tools)).reply.text.count("sum") == 2


@both
async def test_choices_are_enforced_or_else_asked_for(open_gateway, echo_server, provider):
    gateway = open_gateway(provider=provider)
    echo_server.reply = lambda _: "neither"
    assert (await ask(gateway, choices=["a cat", "dog"], max_tokens=1)).reply.text == "a cat"
    echo_server.unsupported = ("response_format", "output_config")
    assert (await ask(gateway, "again", choices=["a cat", "dog"])).reply.text == "neither"
    assert '["a cat","dog"]' in echo_server.prompts[-1]


@pytest.mark.parametrize(
    ("text", "read"),
    [('```json\n{"choice": "cat"}\n```', "cat"), (" Cat\n", "cat"), ("cat or dog", "cat or dog"), ("3", "3")],
)
def test_a_choice_is_never_guessed(text, read):
    assert read_choice(text, ("cat", "dog")) == read


async def test_our_defaults_give_way_but_the_users_settings_do_not(open_gateway, echo_server):
    echo_server.unsupported = ("temperature", "max_tokens", "stop")
    assert (await ask(open_gateway(), "a.b", stop=".")).reply.text == "a"
    assert echo_server.requests[-1]["max_completion_tokens"] == 1024
    with pytest.raises(ProviderRefusedError, match="temperature"):
        await ask(open_gateway(settings={"temperature": 1}))


@both
@pytest.mark.parametrize("asked", [None, 1])
async def test_a_choice_has_room_under_any_limit(open_gateway, provider, asked):
    gateway, choice = open_gateway(provider=provider, max_tokens=2), "退款" * 20
    assert (await ask(gateway, choices=[choice, "b"], max_tokens=asked)).reply.text == choice


async def test_thinking_is_replayed_and_the_tool_loop_cached(open_gateway, echo_server):
    gateway, tools = open_gateway(provider="anthropic"), [{"name": "add"}]
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "signed"},
        {"type": "text", "text": "Adding."},
        {"type": "redacted_thinking", "data": "sealed"},
        {"type": "tool_use", "id": "t", "name": "add", "input": {}},
    ]
    echo_server.script.append(Fault(200, body={"content": blocks, "stop_reason": "tool_use"}))
    await ask(gateway, "hi", tools=tools)
    cached = (await ask(gateway, "hi", tools=tools)).reply
    said = Model(lambda *_, **__: asdict(cached)).chat([USER]).message

    async def sent(**changes):
        result = {"role": "tool", "tool_call_id": "t", "content": "3"}
        await ask(gateway, messages=[USER, said | changes, result], tools=tools)
        return echo_server.requests[-1]["messages"][1]["content"]

    assert await sent() == blocks
    assert ["cache_control" in body for body in echo_server.requests] == [False, True]
    assert await sent(content="Edited.") == [{"type": "text", "text": "Edited."}, blocks[3]]
    assert await sent(opaque=said["opaque"].replace("redacted_thinking", "image")) == blocks[1::2]


def test_writing_to_anthropics_cache_costs_more_under_an_override():
    pricing = Pricing("anthropic", "m", override=Price(input=4, output=0))
    assert pricing.cost_usd(10**6, 0, cache_write_tokens=10**6) == 5


async def test_missing_usage_is_not_free(open_gateway, echo_server):
    echo_server.script.append(Fault(200, body={"choices": [{"message": {"content": "hello"}}]}))
    reply = (await ask(open_gateway())).reply
    assert reply.input_tokens > 0 and reply.output_tokens == 2


async def test_anthropic_input_includes_cached_tokens(open_gateway, echo_server):
    usage = {"input_tokens": 1, "output_tokens": 9, "cache_read_input_tokens": 20}
    blocks = [{"type": "thinking", "thinking": ""}, {"type": "text", "text": "a"}]
    echo_server.script.append(Fault(200, body={"content": blocks, "usage": usage}))
    reply = (await ask(open_gateway(provider="anthropic"))).reply
    assert (reply.text, reply.input_tokens, reply.cache_read_tokens) == ("a", 21, 20)


@both
async def test_keys_stay_where_they_belong(open_gateway, echo_server, provider, monkeypatch, tmp_path):
    key, variable = "made-up-key-0123456789abcdef", f"{provider.upper()}_API_KEY"
    monkeypatch.setenv(variable, key)
    await ask(open_gateway(provider=provider))
    assert "authorization" not in echo_server.headers[0]
    assert find_key(provider, None, None) == key
    echo_server.api_key, echo_server.reply = key, lambda _: key
    await ask(open_gateway(provider=provider, api_key_env=variable), "echo")
    echo_server.api_key = "another"
    with pytest.raises(ProviderRefusedError, match=r"Bearer \[hidden\]"):
        await ask(open_gateway(provider=provider, api_key_env=variable), "denied")
    assert not any(key.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


async def test_an_absent_key_is_found_before_any_call(open_gateway):
    with pytest.raises(InputError, match="NO_SUCH_KEY is not set"):
        await open_gateway(api_key_env="NO_SUCH_KEY").prepare()


async def test_redirects_are_not_followed(open_gateway, echo_server):
    echo_server.script.append(Fault(307, headers={"location": f"{echo_server.url}/chat/completions"}))
    with pytest.raises(ProviderRefusedError, match="307"):
        await ask(open_gateway())


def test_proxy_variables(monkeypatch):
    monkeypatch.setenv("http_proxy", "127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", "direct.invalid")
    assert find_proxy("http://model.invalid/v1") == "http://127.0.0.1:3128"
    assert find_proxy("http://direct.invalid/v1") is find_proxy("http://127.0.0.1:1/v1") is None


@pytest.mark.parametrize(
    "wrong",
    [
        {"settings": {"n": 5}},
        {"settings": {"temperature": 0}},
        {"base_url": "http://a:b@c"},
        {"base_url": "c"},
    ],
)
def test_wrong_settings(wrong):
    with pytest.raises(ValidationError):
        ModelConfig(provider="anthropic", name="m", **wrong)


@pytest.mark.parametrize(
    "wrong",
    [
        {"model": "a dearer one"},
        {"messages": []},
        {"messages": [{"role": "user", "content": "\ud800"}]},
        {"messages": [{"role": "user", "content": "x" * 2**23}]},
        {"messages": [USER, {"role": "assistant", "content": "prefill"}]},
        {"messages": [USER, {"role": "tool", "tool_call_id": "1", "content": ""}]},
        {"choices": []},
        {"choices": "abc"},
        {"max_tokens": True},
        {"tools": [{"name": "two words"}]},
    ],
)
def test_wrong_requests(wrong):
    with pytest.raises(RequestError):
        parse_request({"messages": [USER], **wrong}, ModelConfig())
