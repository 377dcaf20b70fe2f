"""Finds the starts that prompts share, and has the provider cache those that will be read again.

Writing to the cache costs a quarter more than plain input, and reading a tenth or less. So a prefix is
written only once it has recurred, or where others like it have, and one call writes while its sharers wait.
Only hashes are kept, and only in memory.
"""

import asyncio
import logging
import math
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import orjson

from meta_harness.core.config.model import ModelConfig
from meta_harness.models.attachments import has_files, prepare_attachments
from meta_harness.models.base import (
    STORED_INPUT,
    AgentRequest,
    ForwardedRequest,
    Marks,
    ModelReply,
    ModelRequest,
    Place,
)
from meta_harness.models.dialect import Draft, Translator
from meta_harness.models.dispatch import Call, Completion
from meta_harness.models.marks import FILES, FIRST_MESSAGE, Prompt, content_field, text_in
from meta_harness.models.prices import Pricing
from meta_harness.models.request import request_bytes
from meta_harness.store.ledger import SERVED_SPLIT

HOUR_S = 3600
MOST_WAIT_S = 10.0
"""An entry can be read once its call's reply begins. That is not seen here, but is well within this."""

_LEAST_TOKENS = (
    (re.compile(r"claude-(haiku-4|opus-4-[56])"), 4096),
    (re.compile(r"claude-(opus-4-7|3.*haiku)"), 2048),
    (re.compile(r"claude-(?!sonnet-5(?!-\d\b))[a-z]+-[5-9]"), 512),
)
_OTHERS_LEAST_TOKENS = 1024
_TAKES_BREAKPOINTS = re.compile(r"(^|/)gpt-(5\.[6-9]|[6-9])")
_OWN_MARKS = re.compile(rb'"(cache_control|prompt_cache_(options|breakpoint|retention))":')
# A change to one of these misses the cache.
_SETTINGS = (
    "thinking",
    "output_config",
    "tool_choice",
    "response_format",
    "text",
    "reasoning",
    "reasoning_effort",
)

_FEWEST_BYTES_A_TOKEN, _MOST_BYTES_A_TOKEN = 2, 6
_FILE_BYTES = 4000
_LEAST_GAIN_BYTES = 512
_LEAST_STEP, _STEPS_TO_DOUBLE, _REACH = 128, 64, 1024
_LINE_END = re.compile(r"\n+")
_MOST_PREFIXES = 50_000
_MOST_SIGHTINGS, _MOST_TURNS = 8, 3
_MOST_MARKS = 4
_LOOPS_ON_TRUST = 32
_MOST_MISSES, _PAUSE_S = 32, 3600


def least_cached_tokens(name: str) -> int:
    """A shorter prefix is not cached, and marking it costs nothing."""
    return next((tokens for names, tokens in _LEAST_TOKENS if names.search(name)), _OTHERS_LEAST_TOKENS)


@dataclass(slots=True)
class _Odds:
    """Of the prefixes of one kind: how many there were, their bytes, and the bytes of those that recurred."""

    count: int = 0
    size: int = 0
    recurred: int = 0


@dataclass(slots=True)
class _Prefix:
    seen_at: float
    sightings: int = 0
    """With less than an entry's lifetime between them."""
    was_whole: bool = False
    """Whether it has been a whole prompt."""
    owed: tuple[_Odds, int] | None = None
    """What to credit if it recurs."""
    cached_until: float = 0.0
    cuts: tuple[Place, ...] = ()
    """Where the call that wrote it divided its blocks. A reader must do the same."""
    writing: asyncio.Event | None = None


class _Stop(NamedTuple):
    """A place in a prompt where a mark could go. `size` is in bytes."""

    prefix: _Prefix
    size: int
    place: Place


class _Reading(NamedTuple):
    draft: Draft
    prompt: Prompt
    stops: list[_Stop]
    needs_marks: bool
    """If not, the provider caches every prompt by itself, at no charge."""


class Prefixes:
    """Gives one model's calls their marks."""

    def __init__(self, config: ModelConfig, pricing: Pricing, translator: Translator) -> None:
        self.now: Callable[[], float] = time.monotonic
        self._config, self._translator = config, translator
        plain = pricing.cost_usd(1000, 0)
        self._saving = plain - pricing.cost_usd(1000, 0, cache_read_tokens=1000)
        written = pricing.cost_usd(1000, 0, cache_write_tokens=1000)
        self._premium = written - plain
        # Without a price of its own, an hour would be counted too low.
        self._has_hours = pricing.cost_usd(1000, 0, 0, 1000, 1000) > written
        self._is_claude = "claude-" in config.name
        self._is_new_gpt = bool(_TAKES_BREAKPOINTS.search(config.name))
        self._lifetime_s = 1800 if self._is_new_gpt else 300
        self._least_tokens = least_cached_tokens(config.name)
        self._least_size = _FEWEST_BYTES_A_TOKEN * self._least_tokens
        self._is_users = bool(_OWN_MARKS.search(orjson.dumps(config.settings)))
        self._young: dict[int, _Prefix] = {}
        self._old: dict[int, _Prefix] = {}
        self._odds: defaultdict[Hashable, _Odds] = defaultdict(_Odds)
        self._misses, self._paused_until = 0, 0.0

    async def send(
        self, request: ModelRequest, call: Call, send: Callable[[ModelRequest], Awaitable[Completion]]
    ) -> Completion:
        """Sends the request with its marks, once any call that is writing its prefix has done so."""
        if not (reading := await self._read(request)):
            return await send(request)
        draft, prompt, stops, needs_marks = reading
        # A served request has a person waiting for it.
        source = await self._source(stops, may_wait=call.split != SERVED_SPLIT)
        new = [stop for stop in stops if stop.size > (source.size if source else 0)]
        if needs_marks:
            new = new and self._worth_writing(stops, new, source, call, _trust(draft, prompt))
            marks = _chosen(source, new)
            if isinstance(request, AgentRequest):
                marks = self._for_agent(request, reading, FIRST_MESSAGE * request.recurs)
            request = replace(request, marks=marks)
        done, expires = asyncio.Event(), self.now() + self._lifetime_s
        new = [stop for stop in new if not stop.prefix.writing]
        for stop in new:
            stop.prefix.cached_until, stop.prefix.writing = expires, done
        if source:
            source.prefix.cached_until = expires
        try:
            completion = await send(request)
        except BaseException:
            for stop in new:
                stop.prefix.cached_until = 0.0
            raise
        finally:
            for stop in new:
                stop.prefix.writing = None
            done.set()
        if needs_marks and (source or new) and self._translator.has_taken_marks:
            self._learn(completion.reply, source, new)
        return completion

    async def for_batch(self, requests: Sequence[ModelRequest]) -> list[ModelRequest]:
        """The requests, marked at what many of them share.

        Only some calls of a batch find what another wrote, and the next batch comes too late for any.
        """
        readings = [await self._read(request) for request in requests]
        return [
            replace(request, marks=_common(reading.stops)) if reading and reading.needs_marks else request
            for request, reading in zip(requests, readings, strict=True)
        ]

    async def for_batched_turn(self, request: AgentRequest) -> tuple[ModelRequest, float]:
        """The request with marks that last as long as they can, and for how many seconds that is."""
        reading = await self._read(request)
        if not (reading and reading.needs_marks):
            return request, self._lifetime_s
        marks = self._for_agent(request, reading, len(reading.prompt.turns))
        return replace(request, marks=marks), HOUR_S if marks.hour_turns else self._lifetime_s

    def _for_agent(self, request: AgentRequest, reading: _Reading, hour_turns: int) -> Marks:
        """At the instructions, for the next conversation; at the last prompt's end, to read; and to write."""
        prompt, places = reading.prompt, [stop.place for stop in reading.stops]
        if not places:
            return Marks()
        last_reply = prompt.last_reply
        earlier = [place for place in places if place.turn < last_reply]
        chosen = [prompt.instructions_end] * bool(request.system) + earlier[-1:] + places[-1:]
        return Marks(tuple(chosen), (), hour_turns * (self._has_hours and prompt.is_anthropic))

    def _may_gain(self, request: ModelRequest) -> bool:
        if self._is_users or not (request.max_tokens and self._translator.takes_marks):
            return False
        if not self._config.prompt_cache:
            return True
        is_long = request_bytes(request) >= _FEWEST_BYTES_A_TOKEN * self._least_tokens
        return self._saving > 0 and (is_long or has_files(request))

    async def _read(self, request: ModelRequest) -> _Reading | None:
        """Counts a sighting of each of the prompt's prefixes. None if the request is to be left as it is."""
        if not self._may_gain(request):
            return None
        await prepare_attachments(request)
        draft = self._translator.draft(request)
        body, is_ours = draft.body, not isinstance(request, ForwardedRequest)
        if not is_ours and (_OWN_MARKS.search(orjson.dumps(body)) or any(map(body.get, STORED_INPUT))):
            return None
        try:
            prompt = Prompt(body, draft.dialect.path, is_ours=is_ours)
            start = hash(orjson.dumps([draft.dialect.path, *map(body.get, _SETTINGS)]))
            found = [each for each in _prefixes(prompt, start) if each[1] >= self._least_size]
        except (LookupError, TypeError, AttributeError):
            return None  # The provider will tell the app what is wrong with it.
        now = self.now()
        if len(self._young) > _MOST_PREFIXES:
            self._young, self._old = {}, self._young
        if now < self._paused_until or not self._config.prompt_cache:
            found = []
        stops = [_Stop(self._sight(key, now), size, place) for key, size, place in found]
        return _Reading(draft, prompt, stops, self._is_claude if prompt.is_anthropic else self._is_new_gpt)

    def _sight(self, key: int, now: float) -> _Prefix:
        prefix = self._young.get(key) or self._old.get(key)
        if prefix is None or now - prefix.seen_at > self._lifetime_s:
            prefix = _Prefix(now)
        elif prefix.owed:
            prefix.owed[0].recurred += prefix.owed[1]
            prefix.owed = None
        self._young[key] = prefix
        prefix.seen_at, prefix.sightings = now, prefix.sightings + 1
        return prefix

    async def _source(self, stops: list[_Stop], *, may_wait: bool) -> _Stop | None:
        """The longest prefix that can be read. A call waits only for calls that wait no more."""
        deadline = time.monotonic() + MOST_WAIT_S
        while True:
            now = self.now()
            cached = [stop for stop in stops if stop.prefix.cached_until > now]
            ready = next((stop for stop in reversed(cached) if not stop.prefix.writing), None)
            if not (cached and may_wait and _is_gain(cached[-1], ready) and cached[-1].prefix.writing):
                return ready
            if (left_s := deadline - time.monotonic()) <= 0:
                return cached[-1]
            with suppress(TimeoutError):
                async with asyncio.timeout(left_s):
                    await cached[-1].prefix.writing.wait()

    def _worth_writing(
        self, stops: list[_Stop], new: list[_Stop], source: _Stop | None, call: Call, trust: float
    ) -> list[_Stop]:
        """At most the longest prefix that other prompts share, and the whole prompt."""
        chosen: list[_Stop] = []
        sightings = 1
        for stop in reversed(new):
            if stop.prefix.writing:
                break
            if stop.prefix.sightings > sightings and _is_gain(stop, source):
                sightings = stop.prefix.sightings
                # A second sighting is often the last, and a third seldom is.
                if self._pays(stop, source, min(sightings, _MOST_SIGHTINGS), on_trust=sightings > 2):
                    chosen.append(stop)
                    break
        whole, turn = new[-1], min(sum(stop.prefix.was_whole for stop in stops), _MOST_TURNS)
        whole.prefix.was_whole = True
        if whole not in chosen and (whole.prefix.sightings == 1 or trust == math.inf):
            kind = call.candidate, call.role, turn
            chosen += [whole] * self._pays(whole, chosen[0] if chosen else source, kind, trust)
        return chosen

    def _pays(self, stop: _Stop, before: _Stop | None, kind: Hashable, on_trust: float) -> bool:
        """Whether enough of its kind recurred to pay for writing them all. The first few go `on_trust`."""
        odds, size = self._odds[kind], stop.size - (before.size if before else 0)
        pays = odds.count < on_trust or self._saving * odds.recurred > self._premium * odds.size
        odds.count, odds.size, stop.prefix.owed = odds.count + 1, odds.size + size, (odds, size)
        return pays

    def _learn(self, reply: ModelReply, source: _Stop | None, new: list[_Stop]) -> None:
        if reply.estimated:
            return
        if reply.cache_read_tokens:
            self._misses = 0
        elif not reply.cache_write_tokens:
            # It had fewer tokens than are cached.
            longest = max(stop.size for stop in (source, *new) if stop)
            most = _MOST_BYTES_A_TOKEN * self._least_tokens
            self._least_size = max(self._least_size, min(longest + 1, most))
        elif source:
            self._misses += 1
            if self._misses == _MOST_MISSES:
                self._misses, self._paused_until = 0, self.now() + _PAUSE_S
                logging.getLogger(__name__).warning(
                    f"{self._config.name} charges for caching prompts, but does not find them again, as "
                    "when a proxy spreads calls over accounts. Nothing more is cached for an hour."
                )


def _trust(draft: Draft, prompt: Prompt) -> float:
    """How many such prompts are written whole before any has gone on. A tool loop is expected to."""
    if isinstance(draft.request, AgentRequest):
        return math.inf
    return _LOOPS_ON_TRUST * (
        "cache_control" in draft.body if prompt.is_anthropic else bool(draft.request.tools)
    )


def _chosen(source: _Stop | None, new: list[_Stop]) -> Marks:
    cuts = source.prefix.cuts if source else ()
    for stop in new:
        stop.prefix.cuts = cuts = (*cuts, stop.place) if stop.place.offset else cuts
    return Marks(tuple(stop.place for stop in (source, *new) if stop), cuts)


def _common(stops: list[_Stop]) -> Marks:
    common = [stop for stop in stops if stop.prefix.sightings >= _MOST_SIGHTINGS]
    ends: list[_Stop] = []
    for _, same in groupby(common, lambda stop: stop.prefix.sightings):
        *_, end = same
        ends += [end] * _is_gain(end, ends[-1] if ends else None)
    places = tuple(end.place for end in ends[:_MOST_MARKS])
    return Marks(places, tuple(place for place in places if place.offset))


def _is_gain(stop: _Stop, before: _Stop | None) -> bool:
    return before is None or stop.size - before.size >= max(_LEAST_GAIN_BYTES, before.size // 32)


def _prefixes(prompt: Prompt, key: int) -> Iterator[tuple[int, int, Place]]:
    """The hash, size and end of each prefix that could be marked."""
    size = 0
    for number, turn in enumerate(prompt.turns):
        field = content_field(turn)
        rest = orjson.dumps({name: value for name, value in turn.items() if name != field})
        key, size = hash((key, rest)), size + len(rest)
        for index, (block, is_markable) in enumerate(prompt.blocks(number)):
            if (text := text_in(block)) is None:
                data = orjson.dumps({name: value for name, value in block.items() if name != "cache_control"})
                key, size = (
                    hash((key, data)),
                    size + (_FILE_BYTES if block.get("type") in FILES else len(data)),
                )
            else:
                start = 0
                for end in (*(_cuts(text, size) if is_markable and prompt.may_cut else ()), None):
                    part, start = text[start:end], end or 0
                    key, size = hash((key, part)), size + len(part if part.isascii() else part.encode())
                    if end:
                        yield key, size, Place(number, index, end)
            key = hash((key, index))
            if is_markable:
                yield key, size, Place(number, index, None)


def _cuts(text: str, before: int) -> Iterator[int]:
    """Where a text may be divided: after a line or else before a word, and more sparsely further on."""
    at, end = 0, len(text.rstrip())
    while (at := at + max(_LEAST_STEP, (before + at) // _STEPS_TO_DOUBLE)) < end:
        line = _LINE_END.search(text, at, at + _REACH)
        cut = line.end() if line else text.find(" ", at, at + _REACH)
        if 0 < cut < end:
            yield cut
        at = max(at, cut)
