"""Sends one call: pacing, budget, retries, and deciding whose fault a failure is."""

import asyncio
import copy
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import MetaHarnessError, ProviderRefusedError, ProviderUnavailableError, RequestError
from meta_harness.models.attachments import attachment_tokens, attachments_of, blank_image
from meta_harness.models.base import AgentRequest, ForwardedRequest, ModelReply, ModelRequest, Provider
from meta_harness.models.budget import Budget
from meta_harness.models.faults import RejectedError, TransientError
from meta_harness.models.marks import FIRST_MESSAGE
from meta_harness.models.pacing import Backoff, OutageClock, Pace, Throttle
from meta_harness.models.prices import Pricing
from meta_harness.models.request import max_input_tokens, min_input_tokens
from meta_harness.store.ledger import LedgerError

_CONTROL_TOOL = {"name": "wait", "description": "Waits.", "parameters": {"type": "object", "properties": {}}}
# Stands in for a window that the price list does not give. A larger bill raises later reservations.
_ASSUMED_WINDOW = 200_000
_RESUME = "Nothing paid for is lost; run again to go on."


@dataclass(slots=True)
class Call:
    """Who pays for a request, and how many still want its reply."""

    candidate: str | None
    split: str | None
    role: str = "model"
    sample_id: str | None = None
    waiters: int = 0


@dataclass(frozen=True, slots=True)
class Completion:
    """`cost_usd` is the reply's `cost_of`. If `cached`, nothing was paid for it this time."""

    reply: ModelReply
    cost_usd: float
    cached: bool


def cost_of(reply: ModelReply, pricing: Pricing) -> float:
    """Today's list price, by which candidates are compared: no discount that depends on other calls."""
    return pricing.cost_usd(reply.input_tokens, reply.output_tokens)


def paid_for(reply: ModelReply, pricing: Pricing) -> float:
    cached = reply.cache_read_tokens, reply.cache_write_tokens, reply.cache_write_1h_tokens
    return pricing.cost_usd(reply.input_tokens, reply.output_tokens, *cached)


class Dispatcher:
    """Sends all calls to one model, so that they share its rate limit and its outages."""

    def __init__(self, config: ModelConfig, provider: Provider, pricing: Pricing, budget: Budget) -> None:
        self.provider = provider
        self.throttle = Throttle(config.concurrency)
        self._config = config
        self._pricing = pricing
        self._budget = budget
        self._outage = OutageClock(config.outage_s)
        self._halt_error: MetaHarnessError | None = None
        self._halted = asyncio.Event()
        self._now = asyncio.get_running_loop().time
        self._pace = Pace(config.outage_s / 12)
        self._queue = asyncio.Lock()
        self._pace_changed = asyncio.Event()
        self._sent: set[int] = set()
        self._excess = 0, 0
        """Room for the input and output tokens that this endpoint has billed beyond a request's limits."""

    def halt(self, error: MetaHarnessError) -> MetaHarnessError:
        """Fails every call that is not yet sent. A refusal replaces an earlier outage as the reason."""
        if self._halt_error is None or isinstance(self._halt_error, ProviderUnavailableError):
            self._halt_error = error
        self._halted.set()
        self._pace_changed.set()
        return copy.copy(self._halt_error)

    def recover(self, *, refused: bool = False) -> None:
        if refused or isinstance(self._halt_error, ProviderUnavailableError):
            self._halt_error = None
            self._halted.clear()
        self._outage.reset()

    async def send(self, request: ModelRequest, call: Call, key: bytes | None) -> Completion:
        """Gets the reply, and stores it under `key` with its charge."""
        if attachments_of(request):
            # Measures each file, so that pricing an attempt does not hold up the loop.
            await asyncio.to_thread(attachment_tokens, request, self._config.name)
        try:
            with suppress(RejectedError):
                return await self._retry(request, call, key)
            # The request is to blame only if a harmless one of the same form passes and it then fails again.
            try:
                await self._retry(_control(request, self._config.max_tokens), call, None)
            except (RejectedError, RequestError) as error:
                using = " with an image" if attachments_of(request) else " with tools" * bool(request.tools)
                raise ProviderRefusedError(
                    f"The endpoint rejects even a trivial request{using} "
                    f"({error}). Check `[model] name`, `max_tokens` and `settings`."
                ) from None
            return await self._retry(request, call, key)
        except RejectedError as error:
            raise RequestError(f"The model rejected this request ({error}).") from None
        except (ProviderRefusedError, LedgerError) as error:
            raise self.halt(error) from None

    def most_tokens(self, request: ModelRequest) -> tuple[int, int]:
        """Of input and of output. Raises RequestError for a prompt that cannot fit the model."""
        limits = self._billable(request)
        return limits[0] + self._excess[0], limits[1] + self._excess[1]

    def most_usd(self, request: ModelRequest, tokens: tuple[int, int], pricing: Pricing) -> float:
        """For its `most_tokens`. Only what may be cached for an hour is counted at that price."""
        hour_turns = request.marks.hour_turns if request.marks else 0
        has_own_marks = isinstance(request, ForwardedRequest) or "cache_control" in self._config.settings
        usd = pricing.max_cost_usd(*tokens, cached_for_an_hour=has_own_marks or hour_turns > FIRST_MESSAGE)
        if not hour_turns:
            return usd
        instructions = max_input_tokens(ModelRequest((), 0, request.system, request.tools))
        return max(usd, pricing.cost_usd(*tokens, 0, tokens[0], instructions))

    async def _retry(self, request: ModelRequest, call: Call, key: bytes | None) -> Completion:
        backoff, started, number = Backoff(self._config.outage_s), None, None
        while True:
            self._check(call)
            await self.throttle.acquire(urgent=started is not None)
            try:
                number = await self._wait_for_pace(call, number)
                started = self._now() if started is None else started
                return await self._attempt(request, call, key, number)
            except TransientError as failure:
                assert started is not None and number is not None
                delay_s = self._retry_delay_s(failure, backoff, started, number)
            finally:
                self.throttle.release()
            await self._pause(delay_s, self._halted)

    async def _wait_for_pace(self, call: Call, retries: int | None) -> int:
        """Waits, in order of arrival, until the pace allows an attempt. Returns the attempt's number."""
        async with self._queue:
            while (wait_s := self._pace.next_start - self._now()) > 0:
                self._check(call)
                self._budget.check_time()
                self._pace_changed.clear()
                await self._pause(wait_s, self._pace_changed)
            return self._pace.start(self._now(), retries)

    async def _pause(self, seconds: float, unless: asyncio.Event) -> None:
        remaining_s = self._budget.remaining_s()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds if remaining_s is None else min(seconds, remaining_s)):
                await unless.wait()

    async def _attempt(self, request: ModelRequest, call: Call, key: bytes | None, number: int) -> Completion:
        limits = self._billable(request)
        most = limits[0] + self._excess[0], limits[1] + self._excess[1]
        usd = self.most_usd(request, most, self._pricing)
        async with self._budget.reserve(usd=usd, tokens=sum(most), role=call.role) as hold:
            self._check(call)
            hold.send(
                call.role,
                self._config.name,
                *most,
                candidate=call.candidate,
                split=call.split,
                sample_id=call.sample_id,
            )
            started = self._now()
            self._sent.add(number)
            try:
                reply = await self._complete(request)
            except TransientError as failure:
                if not failure.billed:
                    hold.waive()
                raise
            except (RequestError, RejectedError, ProviderRefusedError) as error:
                # A filter may have blocked a reply that the model had already written.
                if not (isinstance(error, RequestError) and error.kind == "filtered"):
                    hold.waive()
                self._outage.answered()
                raise
            finally:
                self._sent.remove(number)
            reply = replace(reply, latency_s=reply.latency_s or self._now() - started)
            completion = Completion(reply, cost_of(reply, self._pricing), False)
            entry = (key, reply) if key else None
            if reply.estimated and hold.capped:
                hold.forfeit(entry)
            else:
                hold.settle(reply.input_tokens, reply.output_tokens, paid_for(reply, self._pricing), entry)
        self._excess = (
            max(self._excess[0], 2 * (reply.input_tokens - limits[0])),
            max(self._excess[1], 2 * (reply.output_tokens - limits[1])),
        )
        self._outage.answered()
        self.throttle.observe(failed=False)
        return completion

    def _billable(self, request: ModelRequest) -> tuple[int, int]:
        """The most input and output tokens that can be charged."""
        if not isinstance(request, ForwardedRequest):
            return self._billable_input(request), request.max_tokens
        most, window = max_input_tokens(request), self._pricing.context_window
        if request.api == "count_tokens":
            return 0, 0
        if request.unseen_tokens is None:
            most = window or max(most, _ASSUMED_WINDOW)
        # The window bounds each text to embed, but not their sum.
        elif request.api != "embeddings":
            most = min(most + request.unseen_tokens, window or most + request.unseen_tokens)
        return most, request.max_tokens * request.replies

    def _billable_input(self, request: ModelRequest) -> int:
        """The most input that can be charged: a prompt past the window is turned down, at no cost."""
        counted, rest = 0, request
        if isinstance(request, AgentRequest) and request.counted_tokens:
            counted = request.counted_tokens
            rest = ModelRequest(request.messages[request.counted_messages :], request.max_tokens)
        most = counted + max_input_tokens(rest) + attachment_tokens(rest, self._config.name)
        window = self._pricing.context_window
        if window is None or most <= window:
            return most
        if (least := min_input_tokens(request)) > window:
            message = f"The prompt has at least {least:,} tokens; the model's context window is {window:,}."
            raise RequestError(message, "context_overflow")
        return window

    async def _complete(self, request: ModelRequest) -> ModelReply:
        """An endpoint that has answered nothing for a whole `timeout_s` gets only `outage_s` more."""
        if self._outage.down_s < self._config.timeout_s:
            return await self.provider.complete(request)
        try:
            async with asyncio.timeout(self._config.outage_s):
                return await self.provider.complete(request)
        except TimeoutError:
            message = "no reply within `[model] timeout_s`, nor since"
            raise TransientError(message, "timeout", billed=True) from None

    def _check(self, call: Call) -> None:
        if self._halt_error:
            # A copy, since one exception raised for every sample would keep all their tracebacks.
            raise copy.copy(self._halt_error)
        if not call.waiters:
            raise asyncio.CancelledError

    def _retry_delay_s(self, failure: TransientError, backoff: Backoff, started: float, number: int) -> float:
        """The seconds until the next attempt. Raises ProviderUnavailableError if there is to be none."""
        limited = failure.kind == "rate_limit"
        if limited:
            self._pace.refused(number, self._now(), failure.retry_after_s)
            self._pace_changed.set()
        else:
            self.throttle.observe(failed=True)
        # An endpoint that refuses more work while it does earlier work is busy, and not down.
        busy = limited and any(other < number for other in self._sent)
        down = self._outage.failed(started, failure.kind) and not busy
        if down or self._outage.down_s >= self._config.timeout_s + self._config.outage_s:
            failing_s = self._outage.down_s + self._outage.limited_s
            advice = (
                "the account's rate limits"
                if limited
                else "that the endpoint is up and `[model] base_url` right"
            )
            raise self.halt(
                ProviderUnavailableError(
                    f"Every call to {self._config.name} has failed for {failing_s:.0f} s "
                    f"({failure}). Check {advice}. {_RESUME}"
                )
            ) from None
        if backoff.too_long(failure.retry_after_s):
            raise self.halt(
                ProviderUnavailableError(
                    f"The endpoint asks to wait {failure.retry_after_s:.0f} s ({failure}). {_RESUME} "
                    "To sit through such waits, raise `[model] outage_s`."
                )
            ) from None
        if limited:
            return backoff.delay_s(failure.retry_after_s)
        delay_s = backoff.next_delay_s(failure.retry_after_s, timed_out=failure.kind == "timeout")
        if delay_s is None or failure.kind == "final":
            raise ProviderUnavailableError(
                f"A call to {self._config.name} kept failing ({failure}). {_RESUME}"
            ) from None
        return delay_s


def _control(request: ModelRequest, limit: int) -> ModelRequest:
    """A request that uses the same features, with none of the candidate's content."""
    if isinstance(request, ForwardedRequest):
        if request.api == "embeddings":
            return replace(request, body={"model": request.body["model"], "input": "yes"}, headers={})
        request = replace(request, max_tokens=limit)
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Say yes."}]
    if attachments_of(request):
        image, files = blank_image()
        messages = [{"role": "user", "content": f"{image} Say yes.", "files": files}]
    if len(request.messages) > 1:
        messages = [*messages, {"role": "assistant", "content": "yes"}, *messages]
    return ModelRequest(
        messages=tuple(messages),
        max_tokens=request.max_tokens,
        system=request.system and "Be brief.",
        tools=request.tools and (_CONTROL_TOOL,),
        choices=request.choices and ("yes", "no"),
        stop=request.stop and ("END",),
    )
