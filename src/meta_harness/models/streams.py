"""Passes an endpoint's server-sent events on to a client, and adds them up to the payload of a plain call."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Collection
from contextlib import suppress
from io import StringIO
from typing import Any, ClassVar

import orjson
from pydantic_core import from_json

from meta_harness.models.faults import GARBLED, REAL_KEY_LENGTH, TransientError, load_json
from meta_harness.models.marks import hide_caching

Json = dict[str, Any]
Send = Callable[[bytes], Awaitable[None]]
"""Writes events to a client. It waits for no slow client, and ignores one that is gone."""

# Each token comes with some 300 bytes around it.
_MAX_STREAM_BYTES = 128 * 2**20
_KEY_START = 12
# Servers repeat these in each delta, or send them once. Any other text comes in pieces.
_LABELS = ("role", "id", "type", "name", "format", "channel")
_BESIDE_TEXT = ("finish_reason", "logprobs", "error")


class UnreadableStreamError(TransientError):
    """The events are not those of the endpoint's API."""


class Relay:
    """One client's stream, across all attempts at its call.

    Nothing is sent before the model's first token, so an attempt that fails until then leaves no trace.
    The last events wait until the reply is charged and traced, so a failed reply never looks whole.
    """

    def __init__(self, api: str, body: Json, send: Send) -> None:
        self.is_open = True
        """Whether the next attempt may stream."""
        self.has_begun = False
        """Whether the client has got any event."""
        self.ending: bytes | None = None
        """What completes the client's stream, if the attempt that began it came to its end."""
        self.hides_caching = False
        """Whether the attempt has marks that the client did not set."""
        self._kind, self._send = _READERS[api], send
        self._wants_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        self.reader = self._kind()

    @property
    def fields(self) -> Json:
        """What asks the endpoint for a stream, with its usage."""
        return self._kind.fields

    def begin_attempt(self) -> None:
        self.reader = self._kind()

    async def read(self, chunks: AsyncIterable[bytes], secrets: Collection[str]) -> bytes:
        """The stream as the body of a plain response, which may report an error."""
        try:
            return await self._read(chunks, _KeyWatch(secrets))
        except (*GARBLED, RecursionError):
            raise UnreadableStreamError("the stream was not in the endpoint's format", billed=True) from None

    def take_back(self) -> None:
        """The attempt has failed after all."""
        self.ending = None

    async def _read(self, chunks: AsyncIterable[bytes], keys: "_KeyWatch") -> bytes:
        reader, held, rest, size = self.reader, list[bytes](), b"", 0
        async for chunk in chunks:
            if (size := size + len(chunk)) > _MAX_STREAM_BYTES:
                message = f"the stream was longer than {_MAX_STREAM_BYTES:,} bytes"
                raise TransientError(message, "final", billed=True)
            rest += chunk
            *blocks, rest = (rest.replace(b"\r\n", b"\n") if b"\r" in rest else rest).split(b"\n\n")
            ready = 0
            for block in blocks:
                keys.see(block, self._add(block, held))
                if reader.has_output and not reader.is_ending:
                    ready = len(held)
            if ready and not keys.found:
                self.is_open, self.has_begun = False, True
                await self._send(_joined(held[:ready]))
                del held[:ready]
        if rest.strip():
            # Only some servers close their last event, but one that is cut short is no garbled one.
            with suppress(ValueError):
                keys.see(rest, self._add(rest.strip(), held))
        if not reader.is_whole:
            raise TransientError("the endpoint broke off its stream", billed=True)
        self.ending = _joined(held) if self.has_begun and not keys.found else None
        return orjson.dumps(reader.payload(), default=StringIO.getvalue)

    def _add(self, block: bytes, held: list[bytes]) -> str:
        reader, data, piece = self.reader, _data(block), ""
        if data == b"[DONE]":
            reader.is_ending = reader.is_whole = True
        elif data:
            event = load_json(data)
            piece = reader.add(event)
            # Clients that did not ask for the usage count on a choice in each chunk.
            if event.get("choices") == [] and not (self._wants_usage and event.get("usage")):
                return piece
            if self.hides_caching and event.keys() & {"message", "usage", "response"} and "type" in event:
                block = _without_caching(data)
        held.append(block)
        return piece


class _KeyWatch:
    """Finds the start of a key, also one that is spread over several tokens, before all of it is sent."""

    def __init__(self, secrets: Collection[str]) -> None:
        self.found = False
        self._starts = [secret[:_KEY_START] for secret in secrets if len(secret) >= REAL_KEY_LENGTH]
        self._text = ""

    def see(self, block: bytes, piece: str) -> None:
        self._text = self._text[-_KEY_START:] + piece
        for start in self._starts:
            self.found |= start in self._text or start.encode() in block


def _data(block: bytes) -> bytes:
    if block.startswith(b"data: ") and b"\n" not in block:
        return block[6:]
    return b"\n".join(line[5:].strip() for line in block.split(b"\n") if line.startswith(b"data:"))


def _without_caching(data: bytes) -> bytes:
    event = load_json(data)
    told = event.get("message") or event.get("response")
    hide_caching(told if isinstance(told, dict) else event)
    return b"event: %b\ndata: %b" % (event["type"].encode(), orjson.dumps(event))


def _joined(blocks: list[bytes]) -> bytes:
    return b"\n\n".join([*blocks, b""])


class Reader(ABC):
    """Adds up one API's events. A garbled one raises a lookup, type, attribute or value error."""

    fields: ClassVar[Json] = {"stream": True}

    def __init__(self) -> None:
        self.has_output = self.is_ending = self.is_whole = False
        self.has_block = False
        """Whether the model has begun a part of its reply, which may be thinking that is not shown."""
        self._payload: Json = {}
        self._error: Json | None = None
        self._pieces: dict[int, list[int]] = {}

    @property
    def pieces(self) -> tuple[int, ...]:
        """The lengths of the pieces in which the answer's texts came, text by text."""
        return tuple(size for _, sizes in sorted(self._pieces.items()) for size in sizes)

    def add(self, event: Json) -> str:
        """Returns what the model wrote in it."""
        if event.get("error") or "error" in (event.get("type"), event.get("object")):
            self._error = self._error or {"error": event.get("error") or event}
            self.is_ending = self.is_whole = True
        if self._error or not (piece := self._add(event)):
            return ""
        self.has_output = True
        return piece

    def payload(self) -> Json:
        """Its texts may be buffers."""
        return self._error or self._whole()

    @abstractmethod
    def _add(self, event: Json) -> str: ...

    def _whole(self) -> Json:
        return self._payload


class _ChatReader(Reader):
    fields: ClassVar[Json] = {"stream": True, "stream_options": {"include_usage": True}}

    def __init__(self) -> None:
        super().__init__()
        self._choices: dict[int, Json] = {}

    def _add(self, event: Json) -> str:
        parts, piece = event.get("choices") or [], ""
        if len(parts) == 1 and not event.get("usage") and (token := self._add_token(parts[0])):
            return token
        self._payload |= {key: value for key, value in event.items() if value or key not in self._payload}
        for part in parts:
            index, delta = part.get("index") or 0, part.get("delta") or {}
            if not (choice := self._choices.get(index)):
                choice = self._choices[index] = {"message": {"role": "assistant", "content": None}}
            piece += _merge(choice["message"], delta)
            if (text := delta.get("content")) and isinstance(text, str):
                self._pieces.setdefault(index, []).append(len(text))
            for key, value in part.items():
                if key == "logprobs":
                    _merge(choice, {key: value})
                elif key != "delta" and (value or key not in choice):
                    choice[key] = value
            if part.get("finish_reason") or part.get("error"):
                self.is_ending = True
                self.is_whole = all(each.get("finish_reason") for each in self._choices.values())
        return piece

    def _add_token(self, part: Json) -> str:
        """A short way for nearly all chunks, which hold only the next piece of a text. Else empty."""
        index, delta = part.get("index"), part.get("delta") or {}
        if len(delta) > 1 or index not in self._pieces or any(map(part.get, _BESIDE_TEXT)):
            return ""
        if text := delta.get("content") or "":
            self._pieces[index].append(self._choices[index]["message"]["content"].write(text))
        return text

    def _whole(self) -> Json:
        choices = [choice for _, choice in sorted(self._choices.items())]
        for choice in choices:
            for call in choice["message"].get("tool_calls") or ():
                call.pop("index", None)
        self._payload.pop("obfuscation", None)
        return self._payload | {"object": "chat.completion", "choices": choices}


class _MessagesReader(Reader):
    def _add(self, event: Json) -> str:
        message = self._payload
        match event["type"]:
            case "content_block_delta":
                block, delta = message["content"][event["index"]], event["delta"]
                if delta["type"] == "citations_delta":
                    delta = {"citations": [delta["citation"]]}
                elif delta["type"] == "text_delta" and delta["text"]:
                    self._pieces.setdefault(event["index"], []).append(len(delta["text"]))
                return _merge(block, {key: value for key, value in delta.items() if key != "type"})
            case "message_start":
                self._payload = event["message"]
            case "content_block_start":
                self.has_block = True
                message["content"].append(event["content_block"])
            case "content_block_stop" if event.get("incomplete"):
                del message["content"][event["index"]]
                self._pieces.pop(event["index"], None)
            case "message_delta":
                # The counts are totals, and those that did not change may be null.
                counts = {key: n for key, n in (event.get("usage") or {}).items() if n is not None}
                others = {
                    key: value for key, value in event.items() if key not in ("type", "delta") and value
                }
                message |= others | event["delta"] | {"usage": (message.get("usage") or {}) | counts}
                self.is_ending = True
            case "message_stop":
                self.is_ending = self.is_whole = True
        return ""

    def _whole(self) -> Json:
        for block in self._payload["content"]:
            if written := block.pop("partial_json", None):
                # A reply may be cut off in the middle of a tool's input.
                with suppress(ValueError):
                    block["input"] = from_json(written.getvalue(), allow_partial=True)
        return self._payload


class _ResponsesReader(Reader):
    """The last event holds the whole response."""

    def __init__(self) -> None:
        super().__init__()
        self._items: list[Json] = []

    def _add(self, event: Json) -> str:
        kind = event["type"]
        if kind in ("response.completed", "response.incomplete", "response.failed"):
            self._payload = event["response"] | {"output": event["response"].get("output") or self._items}
            self.is_ending = self.is_whole = True
        elif kind == "response.output_item.added":
            self.has_block = True
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif (piece := event.get("delta")) and isinstance(piece, str):
            if kind == "response.output_text.delta":
                self._pieces.setdefault(event.get("output_index", 0), []).append(len(piece))
            return piece
        return ""


_READERS: dict[str, type[Reader]] = {
    "chat": _ChatReader,
    "messages": _MessagesReader,
    "responses": _ResponsesReader,
}


def _merge(whole: Json, delta: Json) -> str:
    """Adds a delta to what came before it. Returns the text that it added."""
    added = ""
    for key, value in delta.items():
        before = whole.get(key)
        if not value:
            if before is None:
                whole[key] = value
        elif isinstance(value, str) and key not in _LABELS:
            if not isinstance(before, StringIO):
                whole[key] = StringIO(newline="")
                whole[key].write(before or "")
            whole[key].write(value)
            added += value
        elif isinstance(value, dict):
            whole[key] = before or {}
            added += _merge(whole[key], value)
        elif isinstance(value, list):
            whole[key] = before or []
            added += "".join([_merge_item(whole[key], item) for item in value])
        else:
            whole[key] = before + value if key == "name" and before and before != value else value
    return added


def _merge_item(items: list[Any], item: Any) -> str:
    """An item with an index goes on with an earlier one, unless its id or its type is another."""
    if not (isinstance(item, dict) and "index" in item):
        items.append(item)
        return ""
    for each in reversed(items):
        if each.get("index") == item["index"] and not any(
            each.get(key) and item.get(key) and each[key] != item[key] for key in ("id", "type")
        ):
            return _merge(each, item)
    items.append({})
    return _merge(items[-1], item)
