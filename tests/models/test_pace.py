"""The real dispatcher against simulated rate limits, on a clock that never waits."""

import asyncio
import math
import random
import selectors
from collections import deque

import pytest

from meta_harness.core.config.model import BudgetConfig, ModelConfig
from meta_harness.errors import ProviderUnavailableError
from meta_harness.models.base import ModelReply
from meta_harness.models.budget import Budget
from meta_harness.models.client import ModelClient
from meta_harness.models.faults import TransientError
from tests.support.gateways import ask


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now, loop = 0.0, self

        class Jumping(selectors.DefaultSelector):
            def select(self, timeout=None):
                loop.now += timeout
                return []

        super().__init__(Jumping())

    def time(self):
        return self.now


def bucket(a_minute, burst):
    """A limit takes the time and a call's weight. It returns 0 to admit the call, or the seconds to wait."""
    level, last = burst, 0.0

    def limit(now, weight):
        nonlocal level, last
        level, last = min(burst, level + (now - last) * a_minute / 60), now
        if level < weight:
            return (weight - level) * 60 / a_minute
        level -= weight
        return 0

    return limit


def window(a_minute):
    admitted = deque()

    def limit(now, _):
        while admitted and admitted[0] <= now - 60:
            admitted.popleft()
        if len(admitted) >= a_minute:
            return admitted[0] + 60 - now
        admitted.append(now)
        return 0

    return limit


class Endpoint:
    def __init__(self, limit, *, tells=False, latency_s=1.0, weight=lambda n: 1):
        self.limit, self.tells, self.latency_s, self.weight = limit, tells, latency_s, weight
        self.refusals = 0

    async def prepare(self):
        pass

    close = prepare

    async def complete(self, request):
        await asyncio.sleep(0.02)
        weight = self.weight(int(request.messages[0]["content"]))
        if wait_s := self.limit(asyncio.get_running_loop().time(), weight):
            self.refusals += 1
            await asyncio.sleep(0.02)
            raise TransientError("HTTP 429", "rate_limit", math.ceil(wait_s) if self.tells else None)
        await asyncio.sleep(self.latency_s)
        return ModelReply("ok", 1, 1)


@pytest.fixture
def seconds_for(call_ledger):
    """Makes `count` calls as an evaluation does, and raises if any of them fails."""

    async def calls(endpoint, count, concurrency):
        config = ModelConfig(concurrency=concurrency)
        gateway = ModelClient(config, call_ledger, Budget(BudgetConfig(), call_ledger, "run"), endpoint)
        queue = iter(range(count))

        async def lane():
            for n in queue:
                await ask(gateway, str(n), {"fresh": True})

        await asyncio.gather(*(lane() for _ in range(concurrency)))
        return asyncio.get_running_loop().time()

    def run(endpoint, count, concurrency=16):
        random.seed(0)
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            return runner.run(calls(endpoint, count, concurrency))

    return run


either = pytest.mark.parametrize("tells", [False, True], ids=["silent", "retry-after"])


@either
@pytest.mark.parametrize(
    ("a_minute", "count", "concurrency", "latency_s"),
    [
        (50, 30, 16, 0),
        (50, 100, 16, 1),
        (50, 100, 16, 10),
        (50, 100, 1, 0),
        (50, 100, 2, 0.5),
        (50, 300, 256, 1),
        (3, 40, 16, 1),
        (500, 500, 16, 0.3),
    ],
)
def test_a_limit_with_no_bursts_is_used_nearly_in_full(
    seconds_for, tells, a_minute, count, concurrency, latency_s
):
    endpoint = Endpoint(bucket(a_minute, 1), tells=tells, latency_s=latency_s)
    assert seconds_for(endpoint, count, concurrency) < 1.25 * ((count - 1) * 60 / a_minute + latency_s)
    assert endpoint.refusals < 2 * (concurrency + count) + 60


@either
@pytest.mark.parametrize("burst", [10_000, 30_000])
def test_a_limit_on_tokens(seconds_for, tells, burst):
    sizes = random.Random(0).choices([200, 500, 3000], k=200)
    endpoint = Endpoint(bucket(30_000, burst), tells=tells, weight=sizes.__getitem__)
    assert seconds_for(endpoint, 200) < 1.25 * (sum(sizes) - burst) * 60 / 30_000


@either
def test_a_whole_minute_of_refusals_is_no_outage(seconds_for, tells):
    assert seconds_for(Endpoint(window(50), tells=tells, latency_s=0.1), 250) < 1.25 * 240


@either
def test_a_limit_that_lifts_is_forgotten(seconds_for, tells):
    limit = bucket(50, 1)
    endpoint = Endpoint(lambda now, weight: now < 120 and limit(now, weight), tells=tells)
    assert seconds_for(endpoint, 2000) < 1.25 * (120 + 1900 / 16 * 1.02)


def test_an_endpoint_with_no_limit_is_never_waited_for(seconds_for):
    assert seconds_for(Endpoint(lambda *_: 0), 160) == pytest.approx(10 * 1.02)


def test_stray_refusals_set_no_pace(seconds_for):
    luck = random.Random(0)
    assert seconds_for(Endpoint(lambda *_: luck.random() < 0.1), 1600) < 1.1 * 100 * 1.02


def test_a_call_keeps_its_retries_while_others_get_through(seconds_for):
    endpoint = Endpoint(lambda now, n: n == 0 and now < 300, weight=lambda n: n)
    assert seconds_for(endpoint, 400, concurrency=2) < 1.25 * 400


def test_nothing_but_refusals_stops_the_run(seconds_for):
    with pytest.raises(ProviderUnavailableError, match=r"failed for 18\d s.*rate limits"):
        seconds_for(Endpoint(lambda *_: 1), 100)
