"""Sends an agent's turns as batches of one call, for as long as that is the cheaper way.

A batch halves the price, but a turn that does not find its conversation in the prompt cache pays for all of
it again, which is several times an ordinary turn. Providers promise no hits in a batch. So no turn waits
longer than the cache lasts, and the misses so far decide whether the next turn is sent.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import DeferredError
from meta_harness.models.base import AgentRequest, ModelReply
from meta_harness.models.batches.queue import BatchQueue
from meta_harness.models.batches.replay import Asked, Replay
from meta_harness.models.batches.sent import batch_pricing
from meta_harness.models.budget import Budget
from meta_harness.models.client import ModelClient
from meta_harness.models.dispatch import Call, paid_for
from meta_harness.models.prices import Pricing

_ROLE = "proposer"
# The rest of the cache's lifetime is for cancelling, and for the ordinary call.
_WAIT_SHARE = 0.8
_LIKELY_REPLY_TOKENS = 1000
# An open batch counts as spent, so it must leave room for another agent's ordinary call, at twice its price.
_SHARED_ROOM = 3
_DELETE_S = 5.0


class Turn(NamedTuple):
    reply: ModelReply
    paid_usd: float
    found_cache: bool | None = None
    """Whether it read its conversation from the prompt cache. None if there was none to read."""


class BatchedTurns:
    """One agent's, in one iteration. Once a turn is an ordinary call, so are all later ones.

    It waits for `patience_s` in all. `reads` are the `found_cache` of earlier turns. It `is_shared` if other
    agents spend from the same budget meanwhile.
    """

    def __init__(
        self,
        client: ModelClient,
        queue: BatchQueue,
        budget: Budget,
        patience_s: float,
        reads: Sequence[bool],
        *,
        is_shared: bool,
    ) -> None:
        self.is_on = client.config.batches
        self._client, self._queue, self._budget = client, queue, budget
        self._patience_s, self._reads, self._is_shared = patience_s, list(reads), is_shared
        self._answered_at: float | None = None
        self._prompt_tokens = 0

    async def find(self, request: AgentRequest, draw: int) -> Turn | None:
        """The turn, if a batch has answered it."""
        found = await self._look_up(request, draw)
        return found if isinstance(found, Turn) else None

    async def ask(self, request: AgentRequest, draw: int, likely_tokens: int) -> Turn | None:
        """None if the turn is to be an ordinary call. Nothing has then been paid for it."""
        started, turn = time.monotonic(), None
        # A new conversation has no count, and the last reply is new to the cache.
        cached = self._prompt_tokens * bool(request.counted_tokens) * self._client.config.prompt_cache
        if self._is_cheaper(cached, likely_tokens):
            await self._send(request, draw)
            turn = await self.find(request, draw)
        if turn and cached:
            self._reads.append(turn.reply.cache_read_tokens > cached / 2)
            turn = turn._replace(found_cache=self._reads[-1])
        self._prompt_tokens = turn.reply.input_tokens if turn else 0
        self.is_on, self._answered_at = turn is not None, time.monotonic()
        self._patience_s -= self._answered_at - started
        return turn

    async def close(self) -> None:
        """After a stop the provider gets a moment to delete the last batch. Else the next run does it."""
        is_stopping = (task := asyncio.current_task()) and task.cancelling()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_DELETE_S if is_stopping else None):
                    await self._queue.delete_collected()
        finally:
            await self._queue.close()

    @cached_property
    def _pricing(self) -> Pricing:
        return batch_pricing(self._client.config)

    def _is_cheaper(self, cached: int, tokens: int) -> bool:
        sizes = tokens, _LIKELY_REPLY_TOKENS
        ordinary = self._client.pricing.cost_usd(*sizes, cached, tokens)
        hit, miss = (self._pricing.cost_usd(*sizes, read, tokens, tokens) for read in (cached, 0))
        misses = self._reads.count(False) / max(1, len(self._reads))
        return hit + misses * (miss - hit) < ordinary

    async def _send(self, request: AgentRequest, draw: int) -> None:
        if isinstance(key := await self._look_up(request, draw), Turn):
            return
        dispatcher = await self._client.ready()
        assert self._client.prefixes
        marked, lifetime_s = await self._client.prefixes.for_batched_turn(request)
        idle_s = time.monotonic() - self._answered_at if self._answered_at else 0
        wait_s = min(self._patience_s, _WAIT_SHARE * lifetime_s - idle_s)
        most_usd = dispatcher.most_usd(marked, dispatcher.most_tokens(marked), self._pricing)
        if wait_s > 0 and _SHARED_ROOM * most_usd * self._is_shared <= self._budget.room()[0]:
            await self._queue.send_alone(key, Asked(self._client, marked, Call(None, None, _ROLE)), wait_s)

    async def _look_up(self, request: AgentRequest, draw: int) -> Turn | bytes:
        """The turn from the call cache, or else the key under which it is to be stored."""

        def stop(_replay: Replay, key: bytes, _model: ModelConfig) -> bool:
            raise DeferredError(key)

        try:
            reply = (await self._client.complete(request, draw=draw, role=_ROLE, replay=Replay(stop))).reply
        except DeferredError as missing:
            return bytes(missing.args[0])
        return Turn(reply, paid_for(reply, self._pricing))
