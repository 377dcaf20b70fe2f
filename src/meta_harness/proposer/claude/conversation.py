"""One conversation. It only ever grows: thinking signatures and the prompt cache both bind to its past."""

import json
from dataclasses import dataclass, field
from typing import Any

Block = dict[str, Any]
_CACHE = {"type": "ephemeral"}
# The API adds its own text about tool use and the built-in editor.
_HIDDEN_TOKENS = 2_000


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def tool_calls(blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if block["type"] == "tool_use"]


def _size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False).encode())


@dataclass
class Conversation:
    model: str
    system: str
    tools: list[Block]
    messages: list[Block] = field(default_factory=list)
    replies: int = 0
    counted_tokens: int = _HIDDEN_TOKENS
    """The length up to the end of the last reply, as the API reported it."""
    said_bytes: int = 0
    """The size of the user messages since then."""

    @property
    def most_tokens(self) -> int:
        """A bound on the next request's input: no token is shorter than a byte."""
        return self.counted_tokens + self._uncounted_bytes()

    @property
    def likely_tokens(self) -> int:
        return self.counted_tokens + self._uncounted_bytes() // 3

    @property
    def unanswered(self) -> list[Block]:
        return tool_calls(self.messages[-1]["content"])

    def request(self) -> dict[str, Any]:
        return {
            "model": self.model,
            # A breakpoint of its own lets the next conversation reuse the instructions.
            "system": [text_block(self.system) | {"cache_control": _CACHE}],
            "tools": self.tools,
            "messages": self.messages,
            "cache_control": _CACHE,
        }

    def add_user_message(self, blocks: list[Block]) -> None:
        self.messages.append({"role": "user", "content": blocks})
        self.said_bytes += _size(blocks)

    def add_reply(self, blocks: list[Block], total_tokens: int) -> None:
        """Adds a reply, less what the API would refuse to take back: blank text, and thinking at the end."""
        kept = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
        while kept and kept[-1]["type"] in ("thinking", "redacted_thinking"):
            kept.pop()
        if kept:
            self.messages.append({"role": "assistant", "content": kept})
        self.counted_tokens, self.said_bytes = total_tokens, 0
        self.replies += 1

    def _uncounted_bytes(self) -> int:
        return self.said_bytes + (0 if self.replies else _size([self.system, self.tools]))
