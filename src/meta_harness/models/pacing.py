"""When to send a call: backoff between retries, rate limits, concurrency and outages."""

import asyncio
import math
import random
from collections import deque

# Where one attempt in ten fails, one call in ten billion uses them all.
MIN_ATTEMPTS = 10
# A timed-out attempt is slow and may be billed, so a call gets three at most.
_TIMEOUT_WEIGHT = 4

_WINDOW = 20
_OVERLOAD_SHARE = 0.3
_MIN_STREAK = 5
_NEVER_REACHED_S = 2.0
# A limit by the minute may refuse everything for a whole one, which is the default `outage_s`.
_RATE_LIMIT_PATIENCE = 3
# Tuned against the simulated limits in the tests.
_SHORTEST_GAP_S = 0.001
_FIRST_GAP_S = 1.0
_FIRST_WAIT_SHARE = 0.06
_WAIT_GROWTH = 1.5
_LOST_SHARE = 0.7
_GAP_GROWTH = 0.07
_SPEED_UP = 0.002


class Backoff:
    """The retries of one call: doubling waits with jitter, never shorter than the endpoint asks for.

    A call gives up in under half of `outage_s`, so a few calls that always fail are not taken for an outage.
    """

    def __init__(self, outage_s: float = 60) -> None:
        self._outage_s = outage_s
        self._step_s = min(0.25, outage_s / 240)
        self._attempts = 0
        self._waited_s = 0.0

    def too_long(self, retry_after_s: float | None) -> bool:
        """Whether the endpoint asks for a longer wait than the run should sit through."""
        return (retry_after_s or 0) > 2 * self._outage_s

    def next_delay_s(self, retry_after_s: float | None = None, *, timed_out: bool = False) -> float | None:
        """Call after each failure. Returns the seconds to wait, or None to give up."""
        self._attempts += _TIMEOUT_WEIGHT if timed_out else 1
        used_up = self._attempts >= MIN_ATTEMPTS and (timed_out or self._waited_s >= self._outage_s / 3)
        if used_up or self.too_long(retry_after_s):
            return None
        delay_s = self.delay_s(retry_after_s)
        self._waited_s += delay_s
        return delay_s

    def delay_s(self, retry_after_s: float | None) -> float:
        """The seconds to wait after a failure that uses up none of the retries."""
        delay_s = (retry_after_s or 0) + self._step_s * random.uniform(0.5, 1)
        self._step_s = min(2 * self._step_s, self._outage_s / 12)
        return delay_s


class Pace:
    """Spaces attempts to fit a limit on requests or tokens that is known only by its refusals.

    A refusal is followed by short, growing waits until an attempt gets through. The time so lost, shared
    among the attempts admitted since the previous refusals, widens the gap between attempts. The gap then
    shrinks ever faster, so a limit that has lifted is soon forgotten. With no refusal there is no gap.
    """

    def __init__(self, longest_wait_s: float) -> None:
        self.next_start = -math.inf
        """The earliest time for the next attempt."""
        self._longest_wait_s = longest_wait_s
        self._gap_s = self._widest_s = self._wait_s = self._last_start = 0.0
        self._started = self._refused = self._admitted_before = 0
        self._first_after_refusal = -1
        """The number of the first attempt after the latest refusal."""
        self._refusals_in_a_row = 0
        self._admitted = 1
        self._growth = _GAP_GROWTH

    def start(self, now: float, retries: int | None) -> int:
        """Notes an attempt, and returns its number. `retries` is the number of the one that it repeats."""
        number = self._started
        if number == self._first_after_refusal:
            self._widen(now - self._last_start, stray=self._refusals_in_a_row == 1 and retries != number - 1)
        self._gap_s *= max(0.0, 1 - _SPEED_UP * (number - self._first_after_refusal))
        if self._gap_s < _SHORTEST_GAP_S:
            self._gap_s = 0.0
        self._last_start, self.next_start = now, now + self._gap_s
        self._started += 1
        return number

    def refused(self, number: int, now: float, retry_after_s: float | None) -> None:
        self._refused += 1
        if number < self._first_after_refusal:
            return
        if number == self._first_after_refusal:
            self._refusals_in_a_row += 1
            self._wait_s = min(_WAIT_GROWTH * self._wait_s, self._longest_wait_s)
            # Now `retry-after` holds for every call, less the second that it may have been rounded up by.
            self.next_start = now + max(self._wait_s, (retry_after_s or 0) - 1)
        else:
            self._refusals_in_a_row = 1
            self._wait_s = max(_FIRST_WAIT_SHARE * self._gap_s, 2 * _SHORTEST_GAP_S)
            self.next_start = now + self._wait_s
        self._first_after_refusal = self._started

    def _widen(self, lost_s: float, *, stray: bool) -> None:
        """A `stray` refusal, a single one that may be chance, can widen a gap but not start one."""
        if self._refusals_in_a_row == 1:
            admitted = self._started - self._refused
            self._admitted, self._admitted_before = max(1, admitted - self._admitted_before), admitted
            # Many refusals say little about the pace after them. Only a gap that keeps failing may double.
            self._growth = min(2 * self._growth, 1) if self._admitted == 1 else _GAP_GROWTH
            self._widest_s = (1 + self._growth) * self._gap_s
        widest_s = self._widest_s if stray else max(self._widest_s, _FIRST_GAP_S / self._admitted)
        self._gap_s = min(self._gap_s + _LOST_SHARE * lost_s / self._admitted, widest_s)


class Throttle:
    """A limit on calls in flight that halves under overload and grows back.

    It goes by the share of failures among many attempts, since scattered ones say nothing about load.
    """

    def __init__(self, ceiling: int) -> None:
        self.limit = self._ceiling = ceiling
        self._busy = self._attempts = self._failures = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def acquire(self, *, urgent: bool = False) -> None:
        """Takes a slot. Retries are urgent, so that they do not queue behind all newer calls."""
        if self._busy < self.limit:
            self._busy += 1
            return
        turn = asyncio.get_running_loop().create_future()
        (self._waiting.appendleft if urgent else self._waiting.append)(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        self._busy -= 1
        self._admit()

    def observe(self, *, failed: bool) -> None:
        self._attempts += 1
        self._failures += failed
        if self._attempts < max(_WINDOW, self.limit):
            return
        if self._failures > _OVERLOAD_SHARE * self._attempts:
            self.limit = max(1, self.limit // 2)
        else:
            self.limit = min(self._ceiling, self.limit + max(1, self.limit // 4))
        self._attempts = self._failures = 0
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._busy < self.limit:
            turn = self._waiting.popleft()
            if not turn.done():
                self._busy += 1
                turn.set_result(None)


class OutageClock:
    """Adds up the time for which calls have done nothing but fail. Idle time does not count."""

    def __init__(self, outage_s: float) -> None:
        self._outage_s = outage_s
        self._reached = False
        self.reset()

    def reset(self) -> None:
        self.down_s = self.limited_s = 0.0
        self._streak = 0
        self._counted_until = asyncio.get_running_loop().time()

    def answered(self) -> None:
        self._reached = True
        self.reset()

    def failed(self, call_started: float, kind: str) -> bool:
        """Notes a failure of a call first sent at `call_started`. Returns whether the endpoint is down."""
        now = asyncio.get_running_loop().time()
        elapsed_s, self._counted_until = now - max(self._counted_until, call_started), now
        self._streak += 1
        self._reached |= kind != "unreachable"
        if kind == "rate_limit":
            self.limited_s += elapsed_s
            return self._streak >= _MIN_STREAK and self.limited_s >= _RATE_LIMIT_PATIENCE * self._outage_s
        self.down_s += elapsed_s
        patience_s = self._outage_s if self._reached else min(self._outage_s, _NEVER_REACHED_S)
        return self._streak >= _MIN_STREAK and self.down_s >= patience_s
