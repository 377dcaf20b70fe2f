"""One model behind the call cache. No reply is paid for twice."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import orjson

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import ProviderRefusedError, ProviderUnavailableError, RequestError
from meta_harness.models.base import (
    DEFAULT_MAX_TOKENS,
    AgentRequest,
    ForwardedRequest,
    ModelReply,
    ModelRequest,
    Provider,
)
from meta_harness.models.batches.replay import Replay
from meta_harness.models.budget import Budget
from meta_harness.models.dispatch import Call, Completion, Dispatcher, cost_of
from meta_harness.models.prices import Pricing, pricing_of
from meta_harness.models.thinking import Calls, ThinkingPolicy, split_thinking
from meta_harness.store.ledger import Ledger, User

if TYPE_CHECKING:
    from meta_harness.models.prefixes import Prefixes

_CHECK = ModelRequest(({"role": "user", "content": "Say yes."},), max_tokens=16)


class ModelClient:
    """Belongs to one event loop. `provider` replaces the one that the settings name."""

    def __init__(
        self, config: ModelConfig, ledger: Ledger, budget: Budget, provider: Provider | None = None
    ) -> None:
        self.config = config
        self.preflight: Callable[[], Coroutine[Any, Any, None]] | None = None
        """Awaited before each call that the cache cannot answer, other than a `check`."""
        self.uncached_roles: set[str] = set()
        """The roles whose calls are all `fresh`."""
        self._ledger = ledger
        self._budget = budget
        self._provider = provider
        self.thinking = ThinkingPolicy(config.model_dump())
        self._identities = {
            limit: orjson.dumps(config.identity() | {"max_tokens": limit}, option=orjson.OPT_SORT_KEYS)
            for limit in (config.max_tokens, DEFAULT_MAX_TOKENS)
        }
        self._dispatcher: Dispatcher | None = None
        self.prefixes: Prefixes | None = None
        self._preparing = asyncio.Lock()
        self._closed = False
        self._in_flight: dict[object, tuple[Call, asyncio.Task[Completion]]] = {}

    @cached_property
    def pricing(self) -> Pricing:
        return pricing_of(self.config)

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    async def prepare(self) -> None:
        """Checks key and price and fetches a local model, with no call. The first miss does so too."""
        await self.ready()

    async def check(self) -> None:
        """Makes one small call, past the cache. Raises if the model does not answer it."""
        request = replace(_CHECK, max_tokens=self.thinking.most_output_tokens(_CHECK))
        try:
            await self._fetch(request, None, Call(None, None, "check"))
        except RequestError as error:
            raise ProviderRefusedError(f"The endpoint rejects even a trivial request. {error}") from None

    async def complete(
        self,
        request: ModelRequest,
        *,
        repeat: int = 0,
        draw: int = 0,
        candidate: str | None = None,
        split: str | None = None,
        setup: str | None = None,
        sample_id: str | None = None,
        fresh: bool = False,
        role: str = "model",
        pay: Callable[[], None] | None = None,
        replay: Replay | None = None,
    ) -> Completion:
        """Answers from the cache, from an identical call in flight, or from the model.

        Calls that differ in `repeat` or `draw` get replies of their own; a `fresh` one neither reads nor
        writes the cache. Only RequestError is the candidate's fault. Cancelling loses no paid reply.
        `pay` is called before each request that goes to the model, and may raise to prevent it.
        With `replay`, such a request may be put off for a batch, which raises DeferredError.
        """
        fresh, user = fresh or role in self.uncached_roles, User(candidate, setup, split)

        def cached(asked: ModelRequest, limit: int) -> Completion | None:
            return None if fresh else self._look_up(self._key(asked, repeat, draw, limit), user, replay)

        def send(asked: ModelRequest) -> Awaitable[Completion]:
            key = None if fresh else self._key(asked, repeat, draw, self.config.max_tokens)
            return self._fetch(asked, key, Call(candidate, split, role, sample_id), user, pay, replay)

        def probe(asked: ModelRequest) -> Awaitable[Completion]:
            return self._fetch(
                asked, self._key(asked, 0, 0, self.config.max_tokens), Call(None, None, "check"), user
            )

        if isinstance(request, ForwardedRequest):
            return await send(request)
        if isinstance(request, AgentRequest):
            completion = await send(request)
            return replace(completion, reply=split_thinking(completion.reply, request))
        completion, reply = await self.thinking.complete(request, Calls(send, probe, cached))
        return completion if reply is completion.reply else replace(completion, reply=reply)

    def _key(self, request: ModelRequest, repeat: int, draw: int, limit: int) -> bytes:
        return hashlib.sha256(
            self._identities[limit] + orjson.dumps((request.identity, repeat, draw))
        ).digest()

    def _look_up(self, key: bytes, user: User | None, replay: Replay | None = None) -> Completion | None:
        stored = self._ledger.lookup(key, user)
        if stored is None:
            return None
        for field in ("tool_calls", "ignored", "logprobs"):
            stored[field] = tuple(stored.get(field, ()))
        reply = ModelReply(**stored)
        return Completion(reply, cost_of(reply, self.pricing), not (replay and replay.claims(key)))

    async def _fetch(
        self,
        request: ModelRequest,
        key: bytes | None,
        call: Call,
        user: User | None = None,
        pay: Callable[[], None] | None = None,
        replay: Replay | None = None,
    ) -> Completion:
        """The reply as the provider gave it."""
        if key and (completion := self._look_up(key, user, replay)):
            return completion
        if key and replay and key not in self._in_flight:
            await replay.defer(key, self, request, call)
            return await self._fetch(request, key, call, user, pay)
        name = key or object()
        joined = name in self._in_flight
        if not joined:
            if pay:
                pay()
            sending = asyncio.create_task(self._dispatch(name, request, call, key))
            # Its waiters may all be gone by the time it fails.
            sending.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._in_flight[name] = call, sending
        call, sending = self._in_flight[name]
        call.waiters += 1
        try:
            completion = await asyncio.shield(sending)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self._closed and task and not task.cancelling():
                raise _closed() from None
            raise
        finally:
            call.waiters -= 1
        return replace(completion, cached=True) if joined else completion

    def recover(self, *, refused: bool = False) -> None:
        """Lets calls through again after an outage, for a retry pass. A refusal stands unless `refused`."""
        if self._dispatcher and not self._closed:
            self._dispatcher.recover(refused=refused)

    async def close(self, grace_s: float = 5) -> None:
        """Starts no more calls, and gives those already sent a moment to reach the cache."""
        self._closed = True
        if self._dispatcher:
            self._dispatcher.halt(_closed())
        tasks = [task for _, task in self._in_flight.values()]
        try:
            if tasks and self._dispatcher:
                await asyncio.wait(tasks, timeout=grace_s)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            if self._provider:
                await self._provider.close()

    async def _dispatch(
        self, name: object, request: ModelRequest, call: Call, key: bytes | None
    ) -> Completion:
        try:
            if self.preflight and call.role != "check":
                await self.preflight()
            dispatcher = self._dispatcher or await self.ready()
            if self.prefixes:
                return await self.prefixes.send(
                    request, call, lambda marked: dispatcher.send(marked, call, key)
                )
            return await dispatcher.send(request, call, key)
        finally:
            del self._in_flight[name]

    async def ready(self) -> Dispatcher:
        async with self._preparing:
            if self._closed:
                raise _closed()
            if self._dispatcher is None:
                self._provider = self._provider or _open_provider(self.config, self.pricing)
                dispatcher = Dispatcher(self.config, self._provider, self.pricing, self._budget)
                await self._provider.prepare()
                self.prefixes = _open_prefixes(self.config, self.pricing, self._provider)
                self._dispatcher = dispatcher
            return self._dispatcher


def _closed() -> ProviderUnavailableError:
    return ProviderUnavailableError("The run ended before this call was answered. Run again to go on.")


def _open_prefixes(config: ModelConfig, pricing: Pricing, provider: Provider) -> "Prefixes | None":
    if not (translator := getattr(provider, "translator", None)):
        return None
    from meta_harness.models.prefixes import Prefixes

    return Prefixes(config, pricing, translator)


def _open_provider(config: ModelConfig, pricing: Pricing) -> Provider:
    if config.provider == "local":
        from meta_harness.models.local import LocalProvider

        return LocalProvider(config)
    from meta_harness.models.hosted import HostedProvider

    return HostedProvider(config, free=pricing.free)
