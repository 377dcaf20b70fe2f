"""One batch, from its record to its deletion at the provider. Any step may be repeated after a kill."""

import time
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from meta_harness.core.config.model import ModelConfig
from meta_harness.models.base import ForwardedRequest, ModelReply, ModelRequest
from meta_harness.models.batches.apis import BatchApi, MissingError, State, custom_id, open_api
from meta_harness.models.budget import Budget
from meta_harness.models.dialect import Draft, Translator
from meta_harness.models.dispatch import paid_for
from meta_harness.models.faults import TransientError
from meta_harness.models.prices import Pricing, pricing_of
from meta_harness.store.batches import BatchedCall, OpenBatch
from meta_harness.store.ledger import Charge

# A batch whose creation went unanswered may take a moment to be listed.
_LISTED_AFTER_S = 30.0


def batch_pricing(config: ModelConfig) -> Pricing:
    """The price list's batch prices; a model that has none there is charged in full. `price` is halved."""
    price = config.price
    if price:
        price = price.model_copy(update={k: v / 2 for k, v in price.model_dump(exclude_none=True).items()})
    settings = config.settings | {"processing": "batch"}
    return pricing_of(config.model_copy(update={"price": price, "settings": settings}))


class SentBatch:
    """The budget holds its worst case from construction until its replies are charged."""

    def __init__(self, record: OpenBatch, folder: Path, budget: Budget) -> None:
        self.record = record
        self.state = State(False, 0)
        self.answered = 0
        self.is_lost = False
        """Its results were gone, so its worst case was charged."""
        self.failed_polls = 0
        self._folder, self._budget = folder, budget
        calls = () if record.is_collected else record.calls
        self._unsettled = {custom_id(record, number): call for number, call in enumerate(calls)}
        self._has_cancelled = False
        tokens = sum(call.input_tokens + call.output_tokens for call in record.calls)
        if not record.is_collected:
            budget.commit(record.name, record.worst_usd, tokens)

    def __str__(self) -> str:
        return str(self.record)

    @property
    def model(self) -> str:
        return str(self.record.model.get("name"))

    @cached_property
    def config(self) -> ModelConfig:
        return ModelConfig.model_validate(self.record.model)

    @cached_property
    def api(self) -> BatchApi:
        return open_api(self.config)

    async def create(self, content: IO[bytes], headers: dict[str, str]) -> None:
        self.record.save(self._folder)
        self.record.id = await self.api.create(self.record, content, headers)
        self.record.save(self._folder)

    def cancel(self) -> None:
        """The next `poll` tells the provider."""
        if not self.record.cancelled_at:
            self.record.cancelled_at = time.time()
            self.record.save(self._folder)

    async def poll(self) -> bool:
        """Whether it is over, with its replies cached and charged."""
        record = self.record
        if record.id is None:
            record.id = await self.api.find(record)
            if record.id is None:
                if time.time() - record.sent_at < _LISTED_AFTER_S:
                    return False
                self.state = State(True, 0, TransientError("it never reached the provider"))
                self._budget.release(record.name)
                return True
            record.save(self._folder)
        try:
            self.state = await self.api.state(record.id)
            if not self.state.has_ended:
                if record.cancelled_at and not self._has_cancelled:
                    await self.api.cancel(record.id)
                    self._has_cancelled = True
                return False
            await self._collect()
        except MissingError:
            self.write_off()
        self._budget.release(record.name)
        return True

    def write_off(self) -> None:
        """Charges the worst case of each call whose result will never be known."""
        for call in self._unsettled.values():
            if not self._is_charged(call):
                self._charge(call, None)
                self.is_lost = True
        self._unsettled.clear()

    async def delete(self) -> None:
        self.record.is_collected = True
        self.record.save(self._folder)
        with suppress(MissingError):
            if self.record.id and not self.state.has_ended:
                self.state = await self.api.state(self.record.id)
            await self.api.delete(self.state)
        self.forget()

    def forget(self) -> None:
        self.record.remove(self._folder)
        self._budget.release(self.record.name)

    async def close(self) -> None:
        if "api" in vars(self):
            await self.api.close()

    async def _collect(self) -> None:
        async with aclosing(self.api.results(self.state)) as results:
            async for name, payload in results:
                if payload is None or name not in self._unsettled:
                    continue
                call = self._unsettled[name]
                if self._is_charged(call):
                    self.answered += 1
                else:
                    self._charge(call, self._decode(call, payload))
                del self._unsettled[name]
        self._unsettled.clear()

    def _is_charged(self, call: BatchedCall) -> bool:
        """A reply is stored with its charge and names its batch, so this holds in any copy of the cache."""
        stored = self._budget.ledger.lookup(bytes.fromhex(call.key))
        return stored is not None and stored.get("batch") == self.record.name

    @cached_property
    def _translator(self) -> Translator:
        return Translator(self.config.model_dump())

    @cached_property
    def _pricing(self) -> Pricing:
        return batch_pricing(self.config)

    def _decode(self, call: BatchedCall, payload: Any) -> ModelReply | None:
        """None if it is garbled, or does not say what it used."""
        api, request = self.record.api, ModelRequest((), 0)
        if call.is_forwarded:
            request = ForwardedRequest((), 0, api=api, body={}, headers={})
        draft = Draft(request, self._translator.dialects[api], {}, False, tuple(call.ignored))
        draft = draft._replace(unmarked=draft) if call.is_marked else draft
        try:
            reply = self._translator.decode(draft, payload)
        except TransientError:
            return None
        return replace(reply, batch=self.record.name) if reply.input_tokens else None

    def _charge(self, call: BatchedCall, reply: ModelReply | None) -> None:
        used = call.input_tokens, call.output_tokens, call.cost_usd
        if reply:
            used = reply.input_tokens, reply.output_tokens, paid_for(reply, self._pricing)
        # `[proposer] max_usd` is for an iteration, whichever run collects its turns.
        iteration = self.record.iteration if self.record.is_turn else self._budget.iteration
        span = time.time(), self._budget.run_id, iteration
        charge = Charge(*span, call.role, call.candidate, call.split, self.model, *used)
        entry = (bytes.fromhex(call.key), reply) if reply else None
        self._budget.charge(charge, entry, None, call.sample_id)
        self.answered += reply is not None
