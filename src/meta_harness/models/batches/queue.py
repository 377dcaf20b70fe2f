"""Gathers a wave of calls on disk, sends it as batches that fit the budget, and waits until the deadline."""

import asyncio
import math
import os
import secrets
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import orjson
from pydantic import ValidationError

from meta_harness.core.config.model import ModelConfig
from meta_harness.core.observer import Observer
from meta_harness.errors import (
    BudgetExhaustedError,
    InputError,
    ProviderRefusedError,
    ProviderUnavailableError,
    RequestError,
)
from meta_harness.models.attachments import prepare_attachments
from meta_harness.models.base import ForwardedRequest
from meta_harness.models.batches.apis import MissingError, NoRoomError, open_api
from meta_harness.models.batches.replay import Asked
from meta_harness.models.batches.sent import SentBatch, batch_pricing
from meta_harness.models.budget import Budget
from meta_harness.models.client import ModelClient
from meta_harness.models.faults import GARBLED, RejectedError, TransientError
from meta_harness.models.hosted import HostedProvider
from meta_harness.models.prices import Pricing
from meta_harness.models.request import request_bytes
from meta_harness.store.batches import BatchedCall, OpenBatch
from meta_harness.store.files import writing

FEWEST_CALLS = 10
"""A smaller batch saves too little to wait for."""
_CALLS_IN_MEMORY, _BYTES_IN_MEMORY = 256, 16 * 2**20
# What a batch adds to each body, at most.
_LINE_BYTES = 128
_MOST_FAILURES = 3
_POLL_S, _POLL_GROWTH = (0.1, 60.0), 1.3
# OpenAI takes up to ten minutes to cancel.
_CANCEL_S = 900.0
# Neither provider keeps results for longer.
_KEPT_S = 31 * 86_400
_REFUSALS = (ProviderRefusedError, RejectedError, RequestError, MissingError, InputError, ValidationError)


class _Queued(NamedTuple):
    call: BatchedCall
    offset: int
    size: int


@dataclass(eq=False)
class _Lane:
    """Calls that can share a batch, and what the provider has shown of its limits."""

    config: ModelConfig
    api: str
    headers: dict[str, str]
    pricing: Pricing
    most_calls: int
    most_bytes: int
    queued: deque[_Queued] = field(default_factory=deque)
    sent: dict[SentBatch, list[_Queued]] = field(default_factory=dict)
    one_at_a_time: bool = False
    failures: int = 0


class BatchQueue:
    """The batches of one run's evaluations, or of one agent. `left_open` are those of earlier runs.

    Its only effect on a trial is a reply in the call cache. A call that it drops, for whatever reason, is
    simply not found there, and is then made in the ordinary way.
    """

    def __init__(
        self, folder: Path, budget: Budget, observer: Observer, left_open: Sequence[OpenBatch] = ()
    ) -> None:
        self._folder, self._budget, self._observer = folder, budget, observer
        earlier = [SentBatch(record, folder, budget) for record in left_open]
        self._watched = [batch for batch in earlier if not batch.record.is_collected]
        self._collected = [batch for batch in earlier if batch.record.is_collected]
        self._lanes: dict[tuple[ModelClient, str, bytes], _Lane] = {}
        self._keys: set[bytes] = set()
        self._unwritten: dict[bytes, Asked] = {}
        self._unwritten_bytes = 0
        self._warming: dict[tuple[ModelClient, str | None, str], tuple[bytes, Asked]] = {}
        self._spool: IO[bytes] | None = None
        self._refused: list[ModelConfig] = []
        self._has_told_deadline = False
        self._alone_until = math.inf
        """The deadline of a call that is a batch by itself."""

    def takes(self, model: ModelConfig) -> bool:
        """Whether a call to this model may still wait for a batch."""
        if not model.batches or model in self._refused:
            return False
        if not (is_in_time := self._budget.batches_left_s() > 0) and not self._has_told_deadline:
            self._has_told_deadline = True
            self._observer.note("The time for batches is over, so calls are now made at the ordinary price.")
        return is_in_time

    async def add(self, key: bytes, asked: Asked) -> None:
        if key in self._keys:
            return
        self._keys.add(key)
        self._unwritten[key] = asked
        self._unwritten_bytes += request_bytes(asked.request)
        if len(self._unwritten) >= _CALLS_IN_MEMORY or self._unwritten_bytes >= _BYTES_IN_MEMORY:
            await self._write()

    async def resume(self, *, keep_waves: bool, keep_turns: bool) -> None:
        """Collects what earlier runs left open. Call it first, so that no call is bought twice.

        Evaluations' batches and the proposer's are cancelled first, unless they are to be kept.
        """
        kept = [each for each in self._watched if (keep_turns if each.record.is_turn else keep_waves)]
        unwanted = [each for each in self._watched if each not in kept]
        for doing, batches in (("Cancelling", unwanted), ("Waiting for", kept)):
            if batches:
                self._observer.note(f"{doing} what an earlier run left open: {_listed(batches)}.")
        for batch in unwanted:
            batch.cancel()
        if self._watched:
            await self._wait()

    async def send(self) -> bool:
        """Sends the queued calls, and waits. Returns whether every one now has its reply."""
        await self.delete_collected()
        before = len(self._collected)
        try:
            await self._write()
            # Another candidate's ordinary call may have bought one since it was written.
            for lane in self._lanes.values():
                lane.queued = deque(q for q in lane.queued if self._is_wanted(bytes.fromhex(q.call.key)))
            await self._warm()
            count = len(self._keys)
            await self._wait()
        finally:
            self.clear()
        return sum(batch.answered for batch in self._collected[before:]) == count

    async def send_alone(self, key: bytes, asked: Asked, most_wait_s: float) -> None:
        """Sends one call, marked as it is, and waits. A batch that takes longer is cancelled."""
        await self.delete_collected()
        self._alone_until = time.monotonic() + most_wait_s
        try:
            await self._enqueue(key, asked)
            await self._wait()
        finally:
            self._alone_until = math.inf
            self.clear()

    def clear(self) -> None:
        """Drops the calls that are not sent."""
        self._keys.clear()
        self._warming.clear()
        self._unwritten, self._unwritten_bytes = {}, 0
        # The limits that were learned stay, unless they ended in failure.
        self._lanes = {name: lane for name, lane in self._lanes.items() if lane.failures < _MOST_FAILURES}
        for lane in self._lanes.values():
            lane.queued.clear()
            lane.sent.clear()
            lane.failures = 0
        if self._spool:
            self._spool.close()
            self._spool = None

    async def delete_collected(self) -> None:
        """Not at once, since until a push the provider has the only copy that outlives this machine."""
        while self._collected:
            batch = self._collected[-1]
            try:
                await batch.delete()
            except (TransientError, *_REFUSALS, *GARBLED) as error:
                self._observer.note(
                    f"Batch {batch} could not be deleted at the provider ({error}). The next run tries again."
                )
            await self._collected.pop().close()

    async def close(self) -> None:
        self.clear()
        if self._watched:
            table = "proposer" if self._watched[0].record.is_turn else "model"
            self._observer.note(
                f"Still open at the provider: {_listed(self._watched)}, for at most "
                f"${sum(batch.record.worst_usd for batch in self._watched):.4f}. "
                f"Run again to collect the replies, or with `[{table}] batches = false` to cancel."
            )
        for batch in (*self._watched, *self._collected):
            await batch.close()

    async def _write(self) -> None:
        """Marks what the calls in memory share, and moves them to the disk."""
        calls, self._unwritten, self._unwritten_bytes = self._unwritten, {}, 0
        for client in dict.fromkeys(asked.client for asked in calls.values()):
            await client.ready()
            assert client.prefixes
            own = {
                key: asked for key, asked in calls.items() if asked.client is client and self._is_wanted(key)
            }
            marked = await client.prefixes.for_batch([asked.request for asked in own.values()])
            for (key, (_, _, call)), request in zip(own.items(), marked, strict=True):
                group = client, call.candidate, call.role
                if request.marks and request.marks.breakpoints and group not in self._warming:
                    self._warming[group] = key, Asked(client, request, call)
                    continue
                with suppress(RequestError):
                    await self._enqueue(key, Asked(client, request, call))

    def _is_wanted(self, key: bytes) -> bool:
        """Takes a call off the wave if the cache has its reply by now."""
        if self._budget.ledger.lookup(key):
            self._keys.discard(key)
        return key in self._keys

    async def _enqueue(self, key: bytes, asked: Asked) -> None:
        client, request, call = asked
        await prepare_attachments(request)
        dispatcher = await client.ready()
        assert isinstance(dispatcher.provider, HostedProvider)
        translator, tokens = dispatcher.provider.translator, dispatcher.most_tokens(request)
        draft = translator.draft(request)
        api = next(api for api, dialect in translator.dialects.items() if dialect is draft.dialect)
        lane = self._lane(client, api, request.headers if isinstance(request, ForwardedRequest) else {})
        payer = call.role, call.candidate, call.split, call.sample_id
        worst = *tokens, dispatcher.most_usd(request, tokens, lane.pricing)
        form = isinstance(request, ForwardedRequest), bool(draft.unmarked), draft.ignored
        body = orjson.dumps(draft.body)
        with writing(self._folder):
            self._spool = self._spool or tempfile.TemporaryFile(dir=self._folder.parent)  # noqa: SIM115
            lane.queued.append(
                _Queued(BatchedCall(key.hex(), *payer, *worst, *form), self._spool.tell(), len(body))
            )
            self._spool.write(body)
            self._spool.flush()

    async def _warm(self) -> None:
        """Makes one of each candidate's marked calls first, or all that start together would pay to write."""
        for key, (client, request, call) in self._warming.values():
            with suppress(RequestError, ProviderUnavailableError, BudgetExhaustedError):
                if self._is_wanted(key):
                    await (await client.ready()).send(request, replace(call, waiters=1), key)
                    self._keys.remove(key)

    def _lane(self, client: ModelClient, api: str, headers: dict[str, str]) -> _Lane:
        name = client, api, orjson.dumps(headers, option=orjson.OPT_SORT_KEYS)
        if name not in self._lanes:
            config, limits = client.config, open_api(client.config)
            self._lanes[name] = _Lane(
                config, api, headers, batch_pricing(config), limits.most_calls, limits.most_bytes
            )
        return self._lanes[name]

    async def _wait(self) -> None:
        await self._fill()
        while self._watched:
            models = ", ".join(dict.fromkeys(batch.model for batch in self._watched))
            which = "a batch" if len(self._watched) == 1 else f"{len(self._watched)} batches"
            total = sum(len(batch.record.calls) for batch in self._watched)
            self._observer.begin(
                f"Waiting for {which} of {models} until {self._deadline()} at most", 0, total
            )
            try:
                await self._wait_for_one()
            finally:
                self._observer.end()
            await self._fill()

    async def _wait_for_one(self) -> None:
        """Polls ever more seldom, and anew from the deadline, until a batch is no longer watched."""
        batches, pause_s, shown = list(self._watched), _POLL_S[0], 0
        while True:
            left_s = self._left_s()
            for batch in batches:
                if not left_s:
                    batch.cancel()
                await self._poll(batch)
            if batches != self._watched:
                return
            while shown < sum(batch.state.done for batch in batches):
                shown += 1
                self._observer.advance()
            self._budget.check_time()
            await asyncio.sleep(min(pause_s, left_s or self._budget.remaining_s() or pause_s))
            pause_s = _POLL_S[0] if 0 < left_s <= pause_s else min(_POLL_GROWTH * pause_s, _POLL_S[1])

    @property
    def _is_alone(self) -> bool:
        return self._alone_until < math.inf

    def _left_s(self) -> float:
        return max(0.0, min(self._budget.batches_left_s(), self._alone_until - time.monotonic()))

    def _deadline(self) -> str:
        return time.strftime("%H:%M %Z", time.localtime(time.time() + self._left_s()))

    async def _fill(self) -> None:
        """Sends all that the budget and the provider have room for."""
        fewest = 1 if self._is_alone else FEWEST_CALLS
        for lane in self._lanes.values():
            while lane.queued and self.takes(lane.config) and lane.failures < _MOST_FAILURES:
                if (lane.one_at_a_time and lane.sent) or len(part := self._cut(lane)) < fewest:
                    break
                await self._create(lane, part)

    def _cut(self, lane: _Lane) -> list[_Queued]:
        usd, tokens = self._budget.room()
        room_bytes, part = lane.most_bytes, []
        for queued in islice(lane.queued, lane.most_calls):
            usd -= queued.call.cost_usd
            tokens -= queued.call.input_tokens + queued.call.output_tokens
            room_bytes -= queued.size + _LINE_BYTES
            if min(usd, tokens, room_bytes) < 0:
                break
            part.append(queued)
        return part

    async def _create(self, lane: _Lane, part: list[_Queued]) -> None:
        assert self._spool
        model = lane.config.model_dump(mode="json", exclude_unset=True)
        record = OpenBatch(secrets.token_hex(8), model, lane.api, time.time(), [each.call for each in part])
        record.iteration = self._budget.iteration
        batch = SentBatch(record, self._folder, self._budget)
        bodies = (os.pread(self._spool.fileno(), each.size, each.offset) for each in part)
        lane.sent[batch] = [lane.queued.popleft() for _ in part]
        try:
            await batch.api.check()
            with writing(self._folder), tempfile.TemporaryFile(dir=self._folder.parent) as content:
                content.writelines(batch.api.encode(record, bodies))
                content.seek(0)
                self._watched.append(batch)
                await batch.create(content, lane.headers)
        except (TransientError, NoRoomError, *_REFUSALS, *GARBLED) as error:
            if batch in self._watched:
                if isinstance(error, GARBLED) or (isinstance(error, TransientError) and error.billed):
                    return  # It may exist, which polling finds out.
                self._watched.remove(batch)
            batch.forget()
            self._turned_down(batch, error)
            if isinstance(error, TransientError | NoRoomError):
                await asyncio.sleep(min(lane.config.outage_s / _MOST_FAILURES, self._left_s()))
        else:
            if not self._is_alone:
                self._observer.note(
                    f"Sent batch {batch} for at most ${record.worst_usd:.4f}. "
                    f"Waiting until {self._deadline()} at most."
                )
        finally:
            if batch not in self._watched:
                await batch.close()

    def _turned_down(self, batch: SentBatch, fault: Exception) -> None:
        """Queues its calls again, unless the endpoint will never take them."""
        lane = next((lane for lane in self._lanes.values() if batch in lane.sent), None)
        if lane is None:
            return
        part = lane.sent.pop(batch)
        lane.queued.extendleft(reversed(part))
        if isinstance(fault, NoRoomError):
            lane.one_at_a_time = True
            # Beside others of ours, its own size may not be the cause.
            if not lane.sent and len(part) >= 2 * FEWEST_CALLS:
                lane.most_bytes = sum(each.size + _LINE_BYTES for each in part[: len(part) // 2])
            elif not lane.sent:
                lane.failures += 1
        elif isinstance(fault, TransientError):
            lane.failures += 1
        elif lane.config not in self._refused:
            self._refused.append(lane.config)
            self._observer.note(
                f"The endpoint of {batch.model} takes no batch ({fault}), "
                "so its calls are made at the ordinary price."
            )
        if lane.failures == _MOST_FAILURES:
            self._observer.note(f"No batch could be sent ({fault}), so this wave is at the ordinary price.")

    async def _poll(self, batch: SentBatch) -> None:
        problem: object = "it has not ended since it was cancelled"
        try:
            if await batch.poll():
                self._ended(batch)
                return
        except _REFUSALS as error:
            await self._leave(batch, error)
            return
        except (TransientError, *GARBLED) as error:
            problem, batch.failed_polls = error, batch.failed_polls + 1
            if batch.failed_polls == _MOST_FAILURES:
                self._observer.note(f"There is no news of batch {batch} ({error}). Still waiting.")
        if batch.record.cancelled_at and time.time() - batch.record.cancelled_at > _CANCEL_S:
            await self._leave(batch, problem)

    def _ended(self, batch: SentBatch) -> None:
        self._watched.remove(batch)
        self._collected.append(batch)
        missing = len(batch.record.calls) - batch.answered
        if batch.state.fault:
            self._turned_down(batch, batch.state.fault)
        elif batch.is_lost:
            self._observer.note(
                f"The provider no longer has the results of batch {batch}. The most that they could have "
                "cost is counted as spent, and the calls are made again."
            )
        elif missing:
            how = "was cancelled" if batch.record.cancelled_at else "ended"
            self._observer.note(f"Batch {batch} {how} with {missing:,} unanswered, which are asked again.")
        for lane in self._lanes.values():
            lane.sent.pop(batch, None)

    async def _leave(self, batch: SentBatch, problem: object) -> None:
        """Its record stays for the next run, and its worst case stays held."""
        self._watched.remove(batch)
        for lane in self._lanes.values():
            lane.sent.pop(batch, None)
        await batch.close()
        if time.time() - batch.record.sent_at > _KEPT_S:
            batch.write_off()
            batch.forget()
            return
        self._observer.note(
            f"Batch {batch} cannot be collected now ({problem}). Its calls are made again, the budget keeps "
            f"${batch.record.worst_usd:.4f} aside for it, and the next run looks for it."
        )


def _listed(batches: list[SentBatch]) -> str:
    return ", ".join(f"batch {batch}" for batch in batches)
