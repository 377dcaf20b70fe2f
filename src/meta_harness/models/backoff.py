"""How long to wait before trying again, and when to stop."""

import math
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

# Where one attempt in ten fails, one call in ten billion uses them all.
MIN_ATTEMPTS = 10
# A timed-out attempt is slow and may be billed, so a call gets three at most.
_TIMEOUT_WEIGHT = 4


def retry_after_s(headers: Mapping[str, str]) -> float | None:
    """The wait that a response asks for, by `retry-after-ms` or by `retry-after` in seconds or as a date."""
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            seconds = float(headers.get(name, "")) * unit_s
            return max(0.0, seconds) if math.isfinite(seconds) else None
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return None


class Backoff:
    """The retries of one call: doubling waits with jitter, never shorter than the endpoint asks for.

    A call gives up in under half of `outage_s`, so a few hopeless calls do not pass for an outage.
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
