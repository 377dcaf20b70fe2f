"""Writes the marks of a provider's prompt cache into a request's body. The text stays as it is."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from meta_harness.models.base import Marks, Place

Json = dict[str, Any]

TOOLS, SYSTEM, FIRST_MESSAGE = 0, 1, 2
"""The numbers of a prompt's first turns."""

_TEXTS = ("text", "input_text")
FILES = ("image", "document", "image_url", "file", "input_image", "input_file")
_MARKABLE = frozenset({*_TEXTS, *FILES, "tool_use", "tool_result"})


class Style(NamedTuple):
    """How one API marks a block."""

    field: str
    mark: Json
    text_type: str = "text"


_ANTHROPIC = Style("cache_control", {"type": "ephemeral"})
_CHAT = Style("prompt_cache_breakpoint", {"mode": "explicit"})
_RESPONSES = _CHAT._replace(text_type="input_text")


class Prompt:
    """A body as a row of turns, in the order that the model reads them: tools, system, then messages.

    `is_ours` unless an app wrote the body. The body itself is never changed.
    """

    def __init__(self, body: Json, path: str, *, is_ours: bool) -> None:
        self.is_anthropic = path.endswith("/messages")
        self._field = "input" if "input" in body else "messages"
        self._style = _ANTHROPIC if self.is_anthropic else _RESPONSES if "input" in body else _CHAT
        said = body[self._field]
        said = [{"role": "user", "content": said}] if isinstance(said, str) else said
        if is_ours and "instructions" in body:
            # `instructions` can hold no mark.
            body = dict(body)
            said = [{"role": "developer", "content": body.pop("instructions")}, *said]
        self._body = body
        self.turns: list[Json] = [
            {"role": "tools", "content": body.get("tools")},
            {"role": "system", "content": body.get("system") or body.get("instructions")},
            *said,
        ]
        # Claude refuses its earlier thinking if what came before has changed, as a new cut would change it.
        self.may_cut = (
            not self.is_anthropic
            or body.get("thinking") == {"type": "disabled"}
            or (is_ours and not body.get("tools"))
        )

    def blocks(self, number: int) -> Iterator[tuple[Json, bool]]:
        """Each block of a turn, and whether it can take a mark."""
        turn = self.turns[number]
        content = turn.get(content_field(turn)) or ()
        is_open = self.is_anthropic or (number > SYSTEM and turn.get("role") != "assistant")
        for block in (
            [{"type": self._style.text_type, "text": content}] if isinstance(content, str) else content
        ):
            is_markable = number == TOOLS or block.get("type") in _MARKABLE
            text = text_in(block)
            yield block, is_open and is_markable and (text is None or bool(text and not text.isspace()))

    @property
    def instructions_end(self) -> Place:
        """In a body of ours that has a system prompt."""
        return Place(SYSTEM if self.is_anthropic else FIRST_MESSAGE, 0, None)

    @property
    def last_reply(self) -> int:
        """The last turn that the model wrote, or 0."""
        written = (
            number
            for number, turn in enumerate(self.turns)
            if turn.get("role") == "assistant" or turn.get("type") == "function_call"
        )
        return max(written, default=0)

    def marked(self, marks: Marks) -> Json:
        """The body with these marks in place of the provider's automatic one."""
        turns = list(self.turns)
        for number in {place.turn for place in (*marks.cuts, *marks.breakpoints) if place.turn < len(turns)}:
            content = [
                piece
                for index, (block, is_markable) in enumerate(self.blocks(number))
                for piece in (self._pieces(block, (number, index), marks) if is_markable else [block])
            ]
            turns[number] = turns[number] | {content_field(turns[number]): content}
        body = self._body | {self._field: turns[FIRST_MESSAGE:]}
        if not self.is_anthropic:
            return body | {"prompt_cache_options": {"mode": "explicit"}}
        body.pop("cache_control", None)
        return body | {turn["role"]: turn["content"] for turn in turns[:FIRST_MESSAGE] if turn["content"]}

    def _pieces(self, block: Json, where: tuple[int, int], marks: Marks) -> list[Json]:
        pieces: dict[int | None, Json] = {None: block}
        cuts = sorted(cut.offset for cut in marks.cuts if cut[:2] == where and cut.offset)
        if cuts and self.may_cut and (text := text_in(block)):
            parts = {end: text[start:end] for start, end in pairwise([0, *cuts, None])}
            # No API takes a block of white space alone.
            if all(map(str.strip, parts.values())):
                pieces = {end: block | {"text": part} for end, part in parts.items()}
        lifetime = {"ttl": "1h"} if self.is_anthropic and where[0] < marks.hour_turns else {}
        mark = {self._style.field: self._style.mark | lifetime}
        return [
            each | mark if Place(*where, end) in marks.breakpoints else each for end, each in pieces.items()
        ]


def content_field(turn: Json) -> str:
    return "output" if turn.get("type") == "function_call_output" else "content"


def text_in(block: Json) -> str | None:
    """None unless the block is plain text, which can be cut in two."""
    return block["text"] if block.get("type") in _TEXTS and len(block) == 2 else None


def hide_caching(payload: Json) -> None:
    """Makes a reply read as it would have without our marks, since apps size their context by its usage."""
    if isinstance(usage := payload.get("usage"), dict):
        for field in ("cache_read_input_tokens", "cache_creation_input_tokens"):
            if isinstance(usage.get(field), int):
                if isinstance(usage.get("input_tokens"), int):
                    usage["input_tokens"] += usage[field]
                usage[field] = 0
        if isinstance(usage.get("cache_creation"), dict):
            usage["cache_creation"] = dict.fromkeys(usage["cache_creation"], 0)
    if isinstance(options := payload.get("prompt_cache_options"), dict):
        options["mode"] = "implicit"
