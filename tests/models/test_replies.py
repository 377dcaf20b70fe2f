"""Thinking, and every other way in which a reply is more or less than an answer."""

import hashlib
import json
import random

import orjson
import pytest

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import ProviderRefusedError, RequestError
from meta_harness.models.base import ModelReply, ModelRequest
from meta_harness.models.dialect import Translator
from meta_harness.models.faults import TransientError
from meta_harness.models.hosted import HostedProvider
from meta_harness.models.thinking import split_thinking
from meta_harness.store.ledger import Charge
from tests.support.gateways import ask, ask_many, charges_in
from tests.support.model_dialects import Thinking
from tests.support.model_server import DROP, GARBLE, Fault

USER = {"role": "user", "content": "hello"}
INLINE, OPENED = "<think>\n{}</think>\n\n", "{}</think>\n\n"
CHAT_FORMS = ("reasoning_content", "reasoning", "parts", "signature", "openai", INLINE, OPENED)
THINKERS = [
    *(({}, Thinking(form)) for form in CHAT_FORMS),
    ({"api": "responses"}, Thinking()),
    ({"provider": "anthropic", "name": "claude-new"}, Thinking()),
]
thinkers = pytest.mark.parametrize(("settings", "thinking"), THINKERS)


def chat(content, finish="stop", read=5, **fields):
    choice = {"message": {"content": content}, "finish_reason": finish}
    usage = {"prompt_tokens": read, "completion_tokens": 1}
    return Fault(200, body={"choices": [choice], "usage": usage, **fields})


def split(text, prompt="hello", stop_reason="end"):
    request = ModelRequest(({"role": "user", "content": prompt},), 99)
    reply = split_thinking(ModelReply(text, 1, 1, stop_reason), request)
    return reply.thinking, reply.text


@pytest.mark.parametrize(
    "text",
    [
        "<think>hm</think>\n\nbilling",
        "\n<think>\nhm\n</think>billing",
        "hm</think>\n\nbilling",
        "<thinking>hm</thinking> billing",
        "<thought>hm</thought>billing",
        "[THINK]hm[/THINK]billing",
        "◁think▷hm◁/think▷billing",
        "<seed:think>hm</seed:think>billing",
        "<think>hm</think><response>billing</response>",
        "<|START_THINKING|>hm<|END_THINKING|><|START_RESPONSE|>billing<|END_RESPONSE|>",
        "<|channel>thought\nhm<channel|>billing",
        "<|channel|>analysis<|message|>hm<|channel|>final<|message|>billing",
        "<think></think><think>hm</think>billing",
    ],
)
def test_each_familys_markers(text):
    assert split(text) == ("hm", "billing")


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ("<think>", "Which tag opens <think>a</think>?"),
        ("</think>", "Which tag closes <think>a</think>?"),
        ("It ends with </think> there.", "Why does my log show </think>?"),
        ("<think>a</think>\n\nb", "Repeat: <think>a</think>\n\nb"),
        ("Write <think>a</think> first.", "How do such models reply?"),
        ("Split at `</think>` first.", "How do I drop the thought?"),
        ("<thinking>a</thinking>\nb", "Reason in <thinking> tags."),
    ],
)
def test_a_quoted_marker_stays_in_the_answer(text, prompt):
    assert split(text, prompt) == (None, text)


def test_a_thought_may_quote_the_marker_that_ends_it():
    prompt = "My log shows </think> twice"
    for opening in ("<think>", ""):
        thought = "They see </think> twice."
        assert split(f"{opening}{thought}</think>\n\nbilling", prompt) == (thought, "billing")


def test_no_part_of_a_thought_is_an_answer_wherever_it_is_cut():
    whole = "<think>Perhaps \\boxed{41}, but wait</think>"
    assert {split(whole[:end], stop_reason="length")[1] for end in range(7, len(whole) + 1)} == {""}


def test_any_text_keeps_its_answer_behind_a_thought():
    draw = random.Random(0)
    for _ in range(300):
        thought, answer = ("".join(draw.choices("ab <>/\n`é", k=20)).strip() + "." for _ in range(2))
        assert split(f"<think>{thought}</think>{answer}") == (thought, answer)
        assert split(answer) == (None, answer)


@thinkers
async def test_limits_apply_to_the_answer_alone(open_gateway, echo_server, call_ledger, settings, thinking):
    echo_server.thinking, echo_server.reply = thinking, lambda _: "billing\n" + "because " * 99
    gateway = open_gateway(**settings)
    first = (await ask(gateway, max_tokens=20, stop="\n")).reply
    assert (first.text, first.stop_reason, first.opaque) == ("billing", "end", None)
    is_hidden = thinking.form in ("signature", "openai") or "api" in settings
    assert first.thinking.strip() == ("" if is_hidden else thinking.text.strip())

    paid = len(charges_in(call_ledger))
    assert (await ask(open_gateway(**settings), max_tokens=20, stop="\n")).reply == first
    assert paid <= 3 and not charges_in(call_ledger)

    long = (await ask(gateway, "more", max_tokens=20)).reply
    assert (long.text, long.stop_reason) == (("billing\n" + "because " * 99)[:80], "length")
    assert len(charges_in(call_ledger)) == 1
    echo_server.reply = lambda _: "login"
    assert (await ask(gateway, choices=["billing", "login"], max_tokens=1)).reply.text == "login"


@thinkers
async def test_a_thought_that_never_ends_is_no_answer(open_gateway, echo_server, settings, thinking):
    echo_server.thinking = thinking
    reply = (await ask(open_gateway(thinking_tokens=20, **settings), max_tokens=20)).reply
    assert (reply.text, reply.stop_reason) == ("", "length")


@thinkers
async def test_a_tool_loop_sends_the_thinking_back(open_gateway, echo_server, settings, thinking):
    echo_server.thinking = thinking
    echo_server.reply = lambda p: "6" if p.count("sum") == 4 else [{"name": "add", "arguments": {"a": 1}}] * 2
    gateway, messages = open_gateway(**settings), [USER]
    while (reply := (await ask(gateway, messages=messages, tools=[{"name": "add"}])).reply).tool_calls:
        said = {"content": reply.text, "tool_calls": reply.tool_calls, "opaque": reply.opaque}
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "sum"} for c in reply.tool_calls]
        messages = [*messages, {"role": "assistant", **said}, *results]
    assert (reply.text, len(messages)) == ("6", 7)


async def test_claude_thinks_only_when_asked_to(open_gateway, echo_server):
    echo_server.thinking, model = (
        Thinking(optional=True),
        {"provider": "anthropic", "name": "claude-haiku-5-5"},
    )
    assert (await ask(open_gateway(**model), max_tokens=5)).reply.output_tokens == 2
    asked = open_gateway(**model, settings={"thinking": {"type": "adaptive"}})
    reply = (await ask(asked, max_tokens=5)).reply
    assert (reply.text, reply.thinking) == ("hello", Thinking.text)
    assert [body["max_tokens"] for body in echo_server.requests] == [5, 5 + 8192]


async def test_thinking_is_turned_off_in_the_way_that_the_model_asks(open_gateway, echo_server):
    echo_server.script.append(Fault(400, 'Send "thinking": {"type": "between_tools"} instead.'))
    await ask(open_gateway(provider="anthropic"))
    assert [body["thinking"]["type"] for body in echo_server.requests] == ["disabled", "between_tools"]


async def test_room_that_the_model_lacks_is_given_up(open_gateway, echo_server):
    echo_server.script.append(Fault(400, "Invalid max_tokens value, the valid range is [1, 8192]"))
    assert (await ask(open_gateway(name="deepseek-reasoner"))).reply.text == "hello"
    assert [body["max_tokens"] for body in echo_server.requests] == [9216, 4608]


def test_openais_own_endpoint_gets_tools_through_responses():
    config = ModelConfig(provider="openai", name="m", settings={"reasoning_effort": "low", "seed": 1})
    translator = Translator(config.model_dump())
    assert translator.draft(ModelRequest((USER,), 9)).dialect.url.endswith("/v1/chat/completions")
    draft = translator.draft(ModelRequest((USER,), 9, tools=({"name": "add"},)))
    assert draft.dialect.url == "https://api.openai.com/v1/responses"
    assert (draft.body["store"], draft.body["reasoning"]) == (False, {"effort": "low"})
    assert "seed" not in draft.body


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({}, DROP),
        ({}, GARBLE),
        ({}, chat(None, None)),
        ({}, chat("half", "error")),
        ({}, Fault(200, body={"choices": []})),
        ({}, Fault(200, body={"error": {"code": 502, "message": "the model's server went away"}})),
        ({"provider": "anthropic"}, Fault(200, body={"content": [], "stop_reason": None})),
        ({"api": "responses"}, Fault(200, body={"output": [], "status": "failed"})),
    ],
)
async def test_a_lost_reply_is_the_providers_failure_and_may_be_billed(echo_server, settings, fault):
    config = ModelConfig(**{"provider": "openai", "name": "m", "base_url": echo_server.url, **settings})
    provider = HostedProvider(config)
    echo_server.script.extend([fault, 503])
    for billed in (True, False):
        with pytest.raises(TransientError) as caught:
            await provider.complete(ModelRequest((USER,), 9))
        assert caught.value.billed == billed
    await provider.close()


@pytest.mark.parametrize("broken", [rb"\ud83d", "😀".encode()[:2]])
async def test_broken_unicode_is_an_ordinary_reply(open_gateway, echo_server, call_ledger, broken):
    echo_server.script.append(Fault(200, body=json.dumps(chat("😀 @").body).encode().replace(b"@", broken)))
    gateway = open_gateway()
    assert [(await ask(gateway)).reply.text for _ in range(2)] == ["😀 \ufffd"] * 2
    assert len(echo_server.requests) == len(charges_in(call_ledger)) == 1


async def test_a_spend_limit_stops_at_once(open_gateway, echo_server):
    details = {"error_code": "enforced_spend_limit_reached"}
    error = {"type": "rate_limit_error", "message": "Long. " * 200, "details": details}
    echo_server.reply = lambda _: Fault(429, body={"type": "error", "error": error})
    with pytest.raises(ProviderRefusedError, match="reached its spend limit"):
        await ask(open_gateway(provider="anthropic"))
    assert len(echo_server.requests) == 1


async def test_the_workspace_header(open_gateway, echo_server):
    await ask(open_gateway(provider="anthropic", workspace_id="wrkspc_1"))
    assert echo_server.headers[0]["anthropic-workspace-id"] == "wrkspc_1"
    assert (await ask(open_gateway(provider="anthropic"))).cached
    echo_server.script.append(Fault(400, "anthropic-workspace-id is required for this key"))
    with pytest.raises(ProviderRefusedError, match="`workspace_id`"):
        await ask(open_gateway(provider="anthropic"), "other")


async def test_choices_that_differ_by_sample_compile_few_schemas(open_gateway, echo_server):
    echo_server.reply = lambda prompt: "neither" if "stray" in prompt else "b"
    for order in (range(30), reversed(range(30))):
        gateway = open_gateway(provider="anthropic")
        assert {(await ask(gateway, choices=[f"a{n}", "b"])).reply.text for n in order} == {"b"}
        assert len(echo_server.requests) == 30
    assert sum("output_config" in body for body in echo_server.requests) == 4
    gateway = open_gateway(provider="anthropic")
    assert [(await ask(gateway, "stray", choices=[f"a{n}", "b"])).reply.text for n in range(6)][5] == "a5"


def ollama(server, window):
    """Drops the earliest turns that do not fit, and then the start of the last."""

    def reply(_):
        sizes = [len(message["content"].split()) + 3 for message in server.requests[-1]["messages"]]
        while len(sizes) > 1 and sum(sizes) > window:
            sizes.pop(0)
        return chat("ok", read=min(sum(sizes), window), system_fingerprint="fp_ollama")

    server.reply = reply


@pytest.mark.parametrize("turns", [1, 3, 21])
async def test_a_prompt_that_the_server_cut_has_no_answer(open_gateway, echo_server, turns):
    window, draw, gateway = 700, random.Random(turns), open_gateway()
    ollama(echo_server, window)
    for _ in range(40):
        sizes = [draw.randint(1, 1400 // turns) for _ in range(turns)]
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": "word " * size} for n, size in enumerate(sizes)
        ]
        if sum(sizes) + 3 * turns <= window:
            assert (await ask(gateway, messages=messages)).reply.text == "ok"
            continue
        with pytest.raises(RequestError, match="OLLAMA_CONTEXT_LENGTH") as caught:
            await ask(gateway, messages=messages)
        assert caught.value.kind == "context_overflow"


async def test_prompts_that_fit_are_seldom_checked_and_a_fixed_count_is_no_cut(open_gateway, echo_server):
    ollama(echo_server, 4096)
    gateway = open_gateway()
    for n in range(20):
        await ask(gateway, "word " * (1000 + n))
    assert len(echo_server.requests) == 21
    echo_server.reply = lambda _: chat("ok")
    assert (await ask(open_gateway(), "other " * 1000)).reply.text == "ok"


def store_as_released(ledger, url, text, stop_reason="end", *, max_tokens=1024, stop=()):
    """One entry with the key and the fields that 0.2.0 wrote."""
    identity = {"base_url": url, "max_tokens": 1024, "name": "m", "provider": "openai", "settings": {}}
    request = {"messages": [USER], "max_tokens": max_tokens, "system": None, "tools": [], "choices": []}
    key = hashlib.sha256(orjson.dumps(identity) + orjson.dumps([request | {"stop": stop}, 0, 0])).digest()
    reply = {
        "text": text,
        "input_tokens": 1,
        "output_tokens": 9,
        "stop_reason": stop_reason,
        "tool_calls": [],
    }
    ledger.record(Charge(0, "old", 0, "model", None, None, "m", 1, 9, 0), (key, reply))


@pytest.mark.parametrize(
    ("text", "stop_reason", "limit", "answer"),
    [
        ("billing", "end", 1024, "billing"),
        ("billing", "end", 8192, "billing"),
        ("<think>refund?</think>\n\nbilling", "end", 1024, "billing"),
        ("refund?</think>\n\nbilling", "end", 1024, "billing"),
        ("", "refusal", 1024, ""),
        ("", "end", 1024, "hello"),
        ("", "length", 1024, "hello"),
        ("<think>Perhaps", "length", 1024, "hello"),
        ("A long answer", "length", 8192, "hello"),
    ],
)
async def test_replies_of_the_last_release(
    open_gateway, echo_server, call_ledger, text, stop_reason, limit, answer
):
    store_as_released(call_ledger, echo_server.url, text, stop_reason)
    completion = await ask(open_gateway(max_tokens=limit))
    assert (completion.reply.text, completion.cached) == (answer, answer != "hello")
    assert (await ask(open_gateway(max_tokens=limit))).cached


async def test_a_starved_seed_call_is_answered_by_its_cached_second_try(
    open_gateway, echo_server, call_ledger
):
    store_as_released(call_ledger, echo_server.url, "", "length", max_tokens=9, stop=["\n"])
    store_as_released(call_ledger, echo_server.url, "billing\nbecause")
    assert (await ask(open_gateway(), max_tokens=9, stop="\n")).reply.text == "billing"
    assert not echo_server.requests


async def test_the_budget_holds_with_a_model_that_thinks(open_gateway, echo_server):
    echo_server.thinking = Thinking(text="hm " * 9000)
    gateway = open_gateway({"usd": 0.1}, provider="anthropic")
    await ask_many(gateway, 30)
    billed = sum(usage["input_tokens"] + 2 * usage["output_tokens"] for usage in echo_server.usages) / 1e6
    assert 0.07 < billed <= 0.1
