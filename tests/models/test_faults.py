import time
from email.utils import formatdate

import pytest

from meta_harness.errors import ProviderRefusedError, ProviderUnavailableError, RequestError
from meta_harness.models.faults import classify, retry_after_s
from meta_harness.models.pacing import Backoff, Throttle
from tests.support.gateways import ask, ask_many, charges_in
from tests.support.model_server import DROP, GARBLE, HANG, Fault, ModelServer

both = pytest.mark.parametrize("provider", ["openai", "anthropic"])


@both
async def test_scattered_failures_change_nothing(open_gateway, echo_server, call_ledger, provider):
    echo_server.fault_rate = 0.1
    echo_server.faults = (408, 409, 429, 500, 529, DROP, GARBLE, Fault(200), Fault(200, body={}))
    completions = await ask_many(open_gateway(provider=provider, outage_s=20), 300)
    assert [each.reply.text for each in completions] == [f"p{n}" for n in range(300)]
    answered = [each for each in charges_in(call_ledger) if each.output_tokens < 1024]
    assert len(answered) == 300 < len(echo_server.requests)


async def test_a_timed_out_attempt_is_charged_in_full(open_gateway, echo_server, call_ledger):
    echo_server.reply = lambda _: HANG
    with pytest.raises(ProviderUnavailableError, match="timeout_s"):
        await ask(open_gateway(timeout_s=0.1))
    assert [each.output_tokens for each in charges_in(call_ledger)] == [1024] * 3


async def test_a_hung_endpoint_gets_one_more_attempt(open_gateway, echo_server):
    echo_server.reply = lambda _: HANG
    with pytest.raises(ProviderUnavailableError, match="Every call"):
        await ask(open_gateway(timeout_s=0.6, outage_s=0.3))
    assert len(echo_server.requests) == 2


async def test_a_prompt_past_the_window_and_the_budget_is_the_candidates(open_gateway, echo_server):
    gateway = open_gateway(name="gpt-4o", price=None, caps={"usd": 1})
    echo_server.context_tokens = 128_000
    for prompt, sent in (("word " * 10**6, 0), ("unusual " * 10**5, 1)):
        with pytest.raises(RequestError) as caught:
            await ask(gateway, prompt)
        assert (caught.value.kind, len(echo_server.requests)) == ("context_overflow", sent)
    assert (await ask(gateway, "next")).reply.text == "next"


@pytest.mark.parametrize(
    ("status", "said", "verdict"),
    [
        (400, "prompt is too long: 213462 tokens > 200000 maximum", "does not fit"),
        (400, "input length and `max_tokens` exceed context limit: 199000 + 1024 > 200000", "does not fit"),
        (400, "Your input exceeds the context window of this model", "does not fit"),
        (400, "This endpoint's maximum context length is 131072 tokens.", "does not fit"),
        (400, "the input length exceeds the context length", "does not fit"),
        (400, "You have reached your specified workspace API usage limits", "spend limit"),
        (403, "Key limit exceeded", "no credit"),
        (400, "a/b is not a valid model ID", "does not serve"),
        (404, 'model "a" not found, try pulling it first', "does not serve"),
    ],
)
def test_the_providers_wordings(status, said, verdict):
    assert verdict in str(classify(status, said, {}, 1024))


async def test_an_outage_ends_the_run_and_is_not_cached(open_gateway, echo_server):
    gateway, echo_server.fault_rate = open_gateway(outage_s=0.5), 1
    assert {type(each) for each in await ask_many(gateway, 5000)} == {ProviderUnavailableError}
    assert len(echo_server.requests) < 5000
    echo_server.fault_rate = 0
    gateway.recover()
    assert (await ask(gateway, "p0")).reply.text == "p0"


async def test_a_stopped_server_is_noticed_early(open_gateway):
    with ModelServer() as stopped:
        pass
    with pytest.raises(ProviderUnavailableError, match="Every call"):
        await ask(open_gateway(base_url=stopped.url, outage_s=3600))


async def test_hopeless_requests_fail_alone(open_gateway, echo_server):
    echo_server.reply = lambda prompt: 500 if prompt in ("p1", "p2") else prompt
    gateway = open_gateway(concurrency=2, outage_s=4)
    results = await ask_many(gateway, 40)
    assert [n for n, each in enumerate(results) if isinstance(each, Exception)] == [1, 2]
    assert (await ask(gateway, "later")).reply.text == "later"


async def test_a_server_with_less_room_than_the_setting(open_gateway, echo_server):
    echo_server.capacity, echo_server.latency_s = 4, 0.005
    results = await ask_many(open_gateway(concurrency=64, outage_s=20), 300)
    assert not [each for each in results if isinstance(each, Exception)]


@pytest.mark.parametrize(
    "fault",
    [
        401,
        402,
        404,
        Fault(429, code="insufficient_quota"),
        Fault(400, "Your credit balance is too low"),
        Fault(400, "something unheard of"),
        Fault(400, "This model's maximum context length is 512 tokens"),
        Fault(200, body={"error": {"code": 401, "message": "no"}}),
    ],
)
async def test_a_refusal_stops_every_call(open_gateway, echo_server, fault):
    gateway, echo_server.reply = open_gateway(concurrency=2), lambda _: fault
    assert {type(each) for each in await ask_many(gateway, 20)} == {ProviderRefusedError}
    sent = len(echo_server.requests)
    gateway.recover()
    with pytest.raises(ProviderRefusedError):
        await ask(gateway)
    assert len(echo_server.requests) == sent


@both
async def test_only_proven_faults_are_the_candidates(open_gateway, echo_server, provider):
    gateway, echo_server.context_tokens = open_gateway(provider=provider), 100
    echo_server.reply = lambda prompt: 400 if prompt == "odd" else prompt
    for prompt, kind in (("x" * 999, "context_overflow"), ("odd", "bad_request")):
        with pytest.raises(RequestError) as caught:
            await ask(gateway, prompt)
        assert caught.value.kind == kind
    echo_server.script.append(400)
    assert (await ask(gateway, "once")).reply.text == "once"


async def test_a_very_long_retry_after_stops_the_run(open_gateway, echo_server):
    echo_server.script.append(Fault(429, headers={"retry-after": "9000"}))
    with pytest.raises(ProviderUnavailableError, match="9000 s"):
        await ask(open_gateway())


def test_retry_after():
    assert retry_after_s({"retry-after-ms": "1500", "retry-after": "2"}) == 1.5
    assert 50 < retry_after_s({"retry-after": formatdate(time.time() + 100)}) <= 100
    assert retry_after_s({"retry-after": "soon"}) is retry_after_s({"retry-after": "nan"}) is None
    assert Backoff().next_delay_s(7) >= 7


@pytest.mark.parametrize("outage_s", [1, 60, 3600])
def test_one_call_gives_up_well_before_an_outage(outage_s):
    delays = list(iter(Backoff(outage_s).next_delay_s, None))
    assert len(delays) >= 9 and sum(delays) < outage_s / 2


def test_the_limit_falls_only_under_overload_and_grows_back():
    throttle = Throttle(64)
    for failing_every, limit in ((10, 64), (1, 1), (10, 64)):
        for n in range(1000):
            throttle.observe(failed=n % failing_every == 0)
        assert throttle.limit == limit
