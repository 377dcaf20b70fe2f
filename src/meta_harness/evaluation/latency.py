"""How long a trial would take alone, with no cache, queue, pacing or retry."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from meta_harness.records import Step

_MODEL_SERVICES = ("model", "http")
_OVERLAP_S = 0.1
# Each request is served in a task of its own, so this holds the model calls of one request.
_CALLS: ContextVar[list[Step]] = ContextVar("calls")


class Stopwatch:
    """Adds up the candidate's own time and the longest chain of requests that waited for each other.

    A request is taken to wait for all those that were answered before it came. The cache can answer one
    before the next of a parallel group arrives, so with `overlap` a cached reply is held back for a moment.
    """

    def __init__(self, *, overlap: bool) -> None:
        self._overlap = overlap
        self._finished_s = self._waited_s = 0.0
        self._untimed = False

    @property
    def latency_s(self) -> float | None:
        """None if a reply came from a cache that did not keep its time."""
        return None if self._untimed else self._finished_s + self._waited_s

    async def serve(self, service: str, answer: Callable[[], Awaitable[Any]]) -> Any:
        """A model call takes the model's own time. Any other request takes what it takes here."""
        before_s, started, calls = self._waited_s, time.monotonic(), list[Step]()
        _CALLS.set(calls)
        try:
            result = await answer()
            if self._overlap and (cached_s := sum(call.duration_s for call in calls if call.cached)):
                await asyncio.sleep(min(cached_s, _OVERLAP_S))
            return result
        finally:
            is_model = service in _MODEL_SERVICES
            took_s = sum(call.duration_s for call in calls) if is_model else time.monotonic() - started
            self._waited_s = max(self._waited_s, before_s + took_s)
            # The event loop keeps cancelled timers for a while, and with them this context and its prompts.
            calls.clear()

    def called(self, step: Step) -> None:
        """Takes the step of a model call, from within `serve`."""
        _CALLS.get([]).append(step)
        self._untimed |= step.cached and not step.duration_s

    def finished(self, own_s: float) -> None:
        """Ends one piece of work in the sandbox."""
        self._finished_s += self._waited_s + own_s
        self._waited_s = 0.0

    def restart(self) -> None:
        self._waited_s = 0.0
