"""The agent's loop: ask, run the tools, and hand failed proposals back."""

import asyncio
import json
import math
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from meta_harness.errors import (
    BudgetExhaustedError,
    ProposerError,
    ProviderRefusedError,
    ProviderUnavailableError,
    RequestError,
)
from meta_harness.models.base import AgentRequest, ModelReply
from meta_harness.models.batches.queue import BatchQueue
from meta_harness.models.batches.turns import BatchedTurns
from meta_harness.models.client import ModelClient
from meta_harness.models.dispatch import paid_for
from meta_harness.models.gateway import advice_for
from meta_harness.models.prefixes import HOUR_S, MOST_WAIT_S
from meta_harness.proposer.agent.conversation import Conversation
from meta_harness.proposer.context import ProposerContext, needs_repair, repair_request
from meta_harness.proposer.tools.toolbox import Toolbox
from meta_harness.records import Step
from meta_harness.store.files import read_index, write_text

OPENING = (
    "Write this iteration's proposals. You have at most {turns} replies and {minutes:.0f} minutes, so make "
    "independent tool calls together. Nobody will answer questions. Run `check` before you finish."
)
WRAP_UP = "You are near the limit of your replies, time or money. Finish writing your proposals now."
HANDOVER = (
    "This conversation is nearly full, and you will go on in a new one with only your files. Call no tool. "
    "Reply with what you will need: your findings and where the evidence is, what you have written, and "
    "what is left."
)
RESTARTED = "\n\nYou began this in an earlier conversation. Your files are as you left them."
RESUMED = "The search was stopped here and has resumed. Your last tool calls may or may not have run."
NO_VISION = "The model does not take images, so you cannot view them."
INTERRUPTIONS = {
    "length": "Your reply was too long and was cut off. None of its tool calls ran. Take smaller steps.",
    "malformed": "Your reply did not fit the tools' schemas, so none of its tool calls ran.",
}
_ROLE = "proposer"
_SHORTEST_USEFUL_REPLY = 4_096
_WRAP_UP_SHARE = 0.75
_RECALLED_CALLS = 30


class CapReachedError(Exception):
    """The proposer has used up one of its own caps. The message is the setting's name."""


@dataclass
class Progress:
    """Saved after each turn, so that a search which is stopped does not pay for those turns again."""

    conversation: Conversation
    turns: int = 0
    repairs: int = 0
    spent_usd: float = 0.0
    warned: bool = False
    handing_over: bool = False
    takes_images: bool = True
    recent_calls: list[str] = field(default_factory=list)
    first_draw: int = field(default_factory=lambda: secrets.randbits(48))
    """Replies from batches go through the call cache. By this a resumed search finds them, and no other."""

    def save(self, path: Path) -> None:
        write_text(path, json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """None if it is absent or damaged."""
        if not (saved := read_index(path)):
            return None
        # 0.2.0 saved its messages in Anthropic's format. The files and what was spent carry over.
        if "said_bytes" in (conversation := saved.pop("conversation")):
            return cls(Conversation("", "", [], conversation["messages"][:1]), **saved)
        return cls(Conversation(**conversation), **saved)


class Agent:
    def __init__(self, context: ProposerContext, client: ModelClient) -> None:
        self._context, self._client, self._settings = context, client, context.config.proposer
        self._toolbox = Toolbox(context)
        system = context.instructions
        # Signed thinking is good only for the model that wrote it, through the same API.
        model = json.dumps(client.config.model_dump(include={"provider", "name", "base_url", "api"}))
        self._preamble = model, system, self._toolbox.definitions()
        saved = Progress.load(context.checkpoint)
        self._state, self._has_resumed = saved or Progress(Conversation(*self._preamble)), bool(saved)
        self._spent_before_usd = self._state.spent_usd
        self._recurs = context.idle_s < HOUR_S
        self._batches = _batched_turns(context, client)
        self._started, self._allowed_s = (
            time.monotonic(),
            self._settings.allowed_s(context.budget.remaining_s()),
        )
        budget = context.config.budget
        self._allowed_usd = min(
            self._settings.max_usd,
            budget.usd - context.budget.spent_usd + self._spent_before_usd,
            math.inf if budget.iteration_usd is None else budget.iteration_usd,
        )

    async def run(self) -> None:
        """Closes the client."""
        left_usd = self._settings.max_usd - self._spent_before_usd
        with self._context.budget.capped(_ROLE, left_usd, role=_ROLE) as self._account:
            try:
                async with asyncio.timeout(self._allowed_s) as self._clock:
                    await self._open()
                    while await self._turn():
                        self._save()
                return
            except CapReachedError as error:
                cap = str(error)
            except TimeoutError:
                if not self._clock.expired():
                    raise
                self._context.budget.check_time()
                cap = "timeout_s"
            finally:
                self._context.has_begun.set()
                try:
                    # This charges a call that is still under way.
                    await self._client.close(grace_s=0)
                finally:
                    self._save()
                    await self._batches.close()
        self._context.record(
            Step("text", output=f"Stopped at proposer.{cap}.", detail=json.dumps({"cap": cap}))
        )
        # Failing the iteration rejects the unfinished drafts, and keeps the finished ones.
        drafts = self._context.drafts()
        if not drafts or not all(draft.described for draft in drafts):
            raise ProposerError(
                f"The agent reached proposer.{cap} with a proposal unwritten. Raise that cap."
            )

    @property
    def _spent_usd(self) -> float:
        """In this iteration, together with the proposers that work at the same time."""
        return self._spent_before_usd + self._account.usd

    def _save(self) -> None:
        self._state.spent_usd = self._spent_usd
        self._context.save_work()
        self._state.save(self._context.checkpoint)

    async def _open(self) -> None:
        if self._context.member > 1 and self._client.pricing.cost_usd(1000, 0):
            # The first writes the instructions to the provider's cache, and the others read them.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._context.has_begun.wait(), MOST_WAIT_S)
        saved = self._state.conversation
        if not saved.messages:
            self._begin("")
        elif (saved.model, saved.system, saved.tools) != self._preamble:
            # The API rejects saved thinking blocks once the model, system prompt or tools have changed.
            self._start_again("")
        elif saved.messages[-1]["role"] == "assistant":
            await self._respond(saved.messages[-1].get("tool_calls", ()), "the search was stopped.", RESUMED)

    async def _turn(self) -> bool:
        """One reply and what follows from it. False once the agent is done."""
        state = self._state
        if state.turns >= self._settings.max_turns:
            raise CapReachedError("max_turns")
        try:
            reply = await self._ask()
        except ProviderUnavailableError as error:
            raise ProposerError(advice_for(_ROLE, error)) from None
        except (RequestError, ProviderRefusedError) as error:
            self._start_again(self._way_around(error))
            return True
        state.turns += 1
        self._context.has_begun.set()
        if reply.stop_reason in ("refusal", "filtered"):
            details = f": {reply.stop_details}" if reply.stop_details else "."
            raise ProposerError(
                f"{self._settings.model} stopped with the reason `{reply.stop_reason}`{details}"
            )
        if state.handing_over:
            for call in reply.tool_calls:
                self._toolbox.decline(call["name"], call["arguments"], "the conversation is full.")
            self._start_again(f"Your last message there:\n{reply.text}" if reply.text else "")
            return True
        state.conversation.add_reply(reply)
        self._save()
        return await self._answer(reply)

    async def _ask(self) -> ModelReply:
        """Allows a shorter reply where the worst case of a full one does not fit a cap."""
        tokens = self._settings.max_tokens
        if reply := await self._ask_in_batch():
            return reply
        while True:
            try:
                completion = await self._client.complete(self._request(tokens), fresh=True, role=_ROLE)
            except BudgetExhaustedError as error:
                if tokens <= _SHORTEST_USEFUL_REPLY:
                    raise (CapReachedError("max_usd") if error.scope == _ROLE else error) from None
                tokens = max(tokens // 2, _SHORTEST_USEFUL_REPLY)
            else:
                self._record(completion.reply, paid_for(completion.reply, self._client.pricing))
                return completion.reply

    async def _ask_in_batch(self) -> ModelReply | None:
        """None if the turn is to be an ordinary call."""
        request, draw = self._request(self._settings.max_tokens), self._state.first_draw + self._state.turns
        turn = await self._batches.find(request, draw) if self._has_resumed else None
        self._has_resumed = False
        if turn:
            # It was bought after the search was stopped, so the saved spend lacks it.
            self._account.usd += turn.paid_usd
        elif self._batches.is_on:
            self._save()
            with self._clock_stopped():
                turn = await self._batches.ask(request, draw, self._state.conversation.likely_tokens)
        if turn:
            self._record(turn.reply, turn.paid_usd, turn.found_cache)
        return turn.reply if turn else None

    def _request(self, max_tokens: int) -> AgentRequest:
        return self._state.conversation.request(max_tokens, self._settings.effort, recurs=self._recurs)

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        """Waiting for a batch uses up none of `timeout_s`, though it does use the budget's time."""
        used_s = time.monotonic() - self._started
        self._clock.reschedule(None)
        try:
            yield
        finally:
            if (budget_s := self._context.budget.remaining_s()) is not None:
                self._allowed_s = min(self._allowed_s, used_s + budget_s)
            self._started = time.monotonic() - used_s
            self._clock.reschedule(asyncio.get_running_loop().time() + self._allowed_s - used_s)

    def _way_around(self, error: RequestError | ProviderRefusedError) -> str:
        """What to say in a new conversation. Raises if that would fail as well."""
        state, is_refusal = self._state, isinstance(error, ProviderRefusedError)
        if (isinstance(error, RequestError) and error.kind == "context_overflow") or "HTTP 413" in str(error):
            if not state.conversation.replies:
                raise ProposerError(
                    "The instructions do not fit the model. Shorten instructions.md."
                ) from None
            return ""
        if is_refusal and state.takes_images and "request with an image" in str(error):
            state.takes_images = False
            self._client.recover(refused=True)
            return NO_VISION
        # A first request holds nothing but our settings, so its rejection would recur in every iteration.
        failure = ProviderRefusedError if is_refusal or not state.conversation.replies else ProposerError
        raise failure(f"The proposer's call failed. {advice_for(_ROLE, error)}") from None

    def _record(self, reply: ModelReply, paid_usd: float, found_cache: bool | None = None) -> None:
        detail: dict[str, object] = {
            "model": self._settings.model,
            "stop_reason": reply.stop_reason,
            "estimated": reply.estimated,
            "cache_read_tokens": reply.cache_read_tokens,
            "cache_write_tokens": reply.cache_write_tokens,
        }
        detail |= {"ignored": reply.ignored} if reply.ignored else {}
        detail |= {"stop_details": json.loads(reply.stop_details)} if reply.stop_details else {}
        detail |= {"batch": reply.batch} if reply.batch else {}
        detail |= {} if found_cache is None else {"found_cache": found_cache}
        usage = reply.input_tokens, reply.output_tokens, paid_usd
        self._context.record(Step("model", None, None, reply.latency_s, *usage, detail=json.dumps(detail)))
        for kind, text in (("thinking", reply.thinking), ("text", reply.text)):
            if text:
                self._context.record(Step(kind, output=text))

    async def _answer(self, reply: ModelReply) -> bool:
        interruption = INTERRUPTIONS.get(reply.stop_reason)
        if interruption or reply.tool_calls:
            await self._respond(reply.tool_calls, interruption and "the reply was incomplete.", interruption)
            return True
        problems = await self._context.check()
        if needs_repair(problems) and self._state.repairs < self._settings.repairs:
            self._state.repairs += 1
            await self._respond((), None, repair_request(problems))
            return True
        if not problems:
            raise ProposerError("The agent finished without writing a proposal.")
        return False

    async def _respond(self, calls: Sequence[dict[str, Any]], declined: str | None, note: str | None) -> None:
        """Adds the calls' results, all or none. With `declined`, that reason stands in the place of each."""
        conversation, images = self._state.conversation, list[str]()
        results = [await self._run_tool(call, declined, images) for call in calls]
        for call, result in zip(calls, results, strict=True):
            conversation.add_result(call, *result)
        if images:
            conversation.add_images(images)
        self._add_notes(note)

    async def _run_tool(
        self, call: dict[str, Any], declined: str | None, images: list[str]
    ) -> tuple[str, bool]:
        """The call's output, and whether it is an error. What it views is added to `images`."""
        name, arguments, state = call["name"], call["arguments"], self._state
        if declined:
            return self._toolbox.decline(name, arguments, declined)
        if pages := await self._toolbox.look(name, arguments):
            if not state.takes_images:
                return NO_VISION, True
            if not (kept := state.conversation.keep_images(pages, images)):
                return "This conversation has no room for more images.", True
            images += kept
            return f"{len(kept)} image(s) follow.", False
        result = await self._toolbox.call(name, arguments)
        state.recent_calls.append(f"- {name} {json.dumps(arguments, ensure_ascii=False)[:200]}")
        del state.recent_calls[:-_RECALLED_CALLS]
        return result

    def _add_notes(self, note: str | None) -> None:
        state, notes = self._state, [note] if note else []
        if not state.warned and self._near_a_cap():
            state.warned = True
            notes.append(WRAP_UP)
        # At least two replies first: with a low `context_tokens`, the agent would only ever hand over.
        if (
            state.conversation.replies > 1
            and state.conversation.likely_tokens > self._settings.context_tokens
        ):
            state.handing_over = True
            notes.append(HANDOVER)
        for text in notes:
            self._context.record(Step("prompt", text))
        if notes:
            state.conversation.add_user_message("\n\n".join(notes))

    def _near_a_cap(self) -> bool:
        tokens = self._state.conversation.likely_tokens
        next_usd = self._client.pricing.cost_usd(tokens, _SHORTEST_USEFUL_REPLY, cache_write_tokens=tokens)
        return (
            self._state.turns >= _WRAP_UP_SHARE * self._settings.max_turns
            or self._spent_usd + next_usd > _WRAP_UP_SHARE * self._allowed_usd
            or time.monotonic() - self._started >= _WRAP_UP_SHARE * self._allowed_s
        )

    def _start_again(self, note: str) -> None:
        calls = "\n".join(self._state.recent_calls)
        self._begin(
            RESTARTED
            + (f"\n\n{note}" if note else "")
            + (f"\n\nYour last tool calls:\n{calls}" if calls else "")
        )

    def _begin(self, recap: str) -> None:
        state, left_s = self._state, self._allowed_s - (time.monotonic() - self._started)
        request = OPENING.format(turns=self._settings.max_turns - state.turns, minutes=left_s / 60)
        opening = f"{self._context.briefing}\n{request}{recap}"
        state.conversation, state.warned, state.handing_over = Conversation(*self._preamble), False, False
        self._context.record(Step("prompt", state.conversation.system, detail='{"role": "system"}'))
        self._context.record(Step("prompt", opening))
        state.conversation.add_user_message(opening)


def _batched_turns(context: ProposerContext, client: ModelClient) -> BatchedTurns:
    """The iterations that are left share the time for batches. Batched evaluations get half of each."""
    config, queue = context.config, BatchQueue(context.layout.batches, context.budget, context.observer)
    shares = context.iterations_left * (2 if config.model.batches else 1)
    reads = context.batched_reads if client.config.batches else []
    patience_s = context.budget.batches_left_s() / shares
    return BatchedTurns(
        client, queue, context.budget, patience_s, reads, is_shared=config.proposer.parallel > 1
    )
