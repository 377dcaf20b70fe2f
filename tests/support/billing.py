"""What Anthropic and OpenAI charge for a call, by their published rules. It uses none of the product's code.

A token is four bytes. Where the rules leave room, the dearer reading is taken: an entry matches only if the
blocks before it are divided alike, and any change of tools, thinking or output format misses.
"""

import hashlib
import json
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.support.model_dialects import require

MARKS = ("cache_control", "prompt_cache_breakpoint")
LIFETIMES_S = {"5m": 300, "30m": 1800, "1h": 3600}
MOST_MARKS = 4
LOOK_BACK = 20
_SETTINGS = ("model", "prompt_cache_key", "thinking", "output_config", "response_format", "text", "reasoning")


class Tariff(NamedTuple):
    """Dollars for a million tokens of a short prompt, and the fewest tokens that are cached."""

    input: float
    output: float
    read: float
    least_tokens: int
    has_marks: bool = True


TARIFFS = {
    "claude-haiku-4-5": Tariff(1, 5, 0.1, 4096),
    "claude-haiku-5-5": Tariff(0.1, 0.5, 0.01, 512),
    "claude-sonnet-5-5": Tariff(2, 10, 0.1, 512),
    "claude-opus-5-5": Tariff(4, 20, 0.2, 512),
    "claude-opus-5-6": Tariff(4, 20, 0.2, 512),
    "gpt-4.1-mini": Tariff(0.4, 1.6, 0.1, 1024, has_marks=False),
    "gpt-5.6-luna": Tariff(0.2, 1.2, 0.02, 1024),
    "gpt-6-luna": Tariff(0.1, 0.5, 0.01, 1024),
}


class Block(NamedTuple):
    """`key` stands for the prompt up to the block's end, and `tokens` is its length."""

    key: bytes
    tokens: int
    ttl: str | None
    ends_message: bool


@dataclass
class Charge:
    """`input_tokens` is the whole prompt. `written` is by lifetime; the reply leaves `entries`."""

    model: str
    input_tokens: int
    read: int = 0
    written: dict = field(default_factory=dict)
    entries: dict = field(default_factory=dict)
    output_tokens: int = 0
    share: float = 1.0
    """Of the full price: a half in a batch."""

    @property
    def parts(self):
        """The tokens and the dollars of each kind."""
        tariff, written = TARIFFS[self.model], self.written.items()
        priced = {
            "replies": (self.output_tokens, tariff.output),
            "uncached": (self.input_tokens - self.read - sum(self.written.values()), tariff.input),
            "read": (self.read, tariff.read),
            **{f"written {ttl}": (n, tariff.input * (2 if ttl == "1h" else 1.25)) for ttl, n in written},
        }
        return {kind: (n, self.share * n * price / 1e6) for kind, (n, price) in priced.items()}

    @property
    def usd(self):
        return sum(usd for _, usd in self.parts.values())


class PromptCache:
    """One account's entries. A lifetime runs from the start of the last call that wrote or read the entry."""

    def __init__(self):
        self._entries = {}

    def look_up(self, body, now_s):
        """At the start of a call. What it writes can be read only after `store`."""
        tariff, blocks = TARIFFS[body["model"]], blocks_of(body)
        if body["model"].startswith("claude-"):
            marked, looked = _anthropic_breakpoints(body, blocks)
        elif tariff.has_marks:
            marked, looked = _openai_breakpoints(body, blocks)
        else:
            require("prompt_cache_options" not in body, "prompt_cache_options is not supported on this model")
            require(not any(block.ttl for block in blocks), "prompt_cache_breakpoint is not supported")
            marked = looked = _every_128_tokens(body)
        charge = Charge(body["model"], blocks[-1].tokens)
        for block in looked:
            used_s, lifetime_s = self._entries.get(block.key, (0, -1))
            if lifetime_s >= 0 and now_s - used_s <= lifetime_s:
                self._entries[block.key] = now_s, lifetime_s
                charge.read = max(charge.read, block.tokens)
        paid = charge.read
        for block in marked:
            if block.tokens >= tariff.least_tokens:
                charge.entries[block.key] = now_s, LIFETIMES_S[block.ttl]
                if block.tokens > paid and tariff.has_marks:
                    charge.written[block.ttl] = charge.written.get(block.ttl, 0) + block.tokens - paid
                    paid = block.tokens
        return charge

    def store(self, charge):
        self._entries |= charge.entries
        charge.entries = {}


def _anthropic_breakpoints(body, blocks):
    if (automatic := body.get("cache_control")) and not blocks[-1].ttl:
        blocks = [*blocks[:-1], blocks[-1]._replace(ttl=automatic.get("ttl", "5m"))]
    places = [place for place, block in enumerate(blocks) if block.ttl]
    require(len(places) <= MOST_MARKS, "A maximum of 4 blocks with cache_control may be provided.")
    lifetimes = [LIFETIMES_S[blocks[place].ttl] for place in places]
    require(lifetimes == sorted(lifetimes, reverse=True), "cache_control: 1h must not come after 5m")
    looked = [block for place in places for block in blocks[max(0, place + 1 - LOOK_BACK) : place + 1]]
    return [blocks[place] for place in places], looked


def _openai_breakpoints(body, blocks):
    marked = [block for block in blocks if block.ttl]
    if body.get("prompt_cache_options", {}).get("mode") == "explicit":
        return marked[-MOST_MARKS:], marked
    endings = [block for block in blocks if block.ends_message][-LOOK_BACK - 1 :]
    return [*marked[1 - MOST_MARKS :], blocks[-1]._replace(ttl="30m")], marked + endings


def _every_128_tokens(body):
    text = b"".join(role.encode()[:1] + data for role, data, _, _ in _contents(body))
    digest, blocks = _digest(body), []
    for end in range(512, len(text) + 1, 512):
        digest.update(text[end - 512 : end])
        blocks.append(Block(digest.digest(), end // 4, "5m", False))
    total = blocks_of(body)[-1].tokens
    return [block for block in blocks if block.tokens <= total]


def _digest(body):
    return hashlib.sha256(json.dumps([body.get(name) for name in _SETTINGS]).encode())


def blocks_of(body):
    digest, size, blocks = _digest(body), 0, []
    for role, data, ttl, is_last in _contents(body):
        digest.update(f"{role} {len(data)} ".encode() + data)
        size += len(data)
        blocks.append(Block(digest.digest(), max(1, -(-size // 4)), ttl, is_last))
    return blocks


def _contents(body):
    """Each block's role, bytes and lifetime, and whether it ends a message: tools, system, then messages."""
    turns = body.get("messages") or body["input"]
    turns = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    system = body.get("system") or body.get("instructions")
    for turn in [
        {"role": "tools", "content": body.get("tools")},
        {"role": "system", "content": system},
        *turns,
    ]:
        parts = turn.get("content") or turn.get("output") or ([] if "role" in turn else [turn])
        parts = [{"text": parts}] if isinstance(parts, str) else parts
        parts = [*parts, *turn.get("tool_calls", ())]
        for place, part in enumerate(parts, 1):
            ttl = None
            if "cache_control" in part:
                require("thinking" not in part.get("type", ""), "cache_control cannot be set on thinking")
                ttl = part["cache_control"].get("ttl", "5m")
            elif "prompt_cache_breakpoint" in part:
                require(part["type"] != "output_text", "Unknown parameter: 'prompt_cache_breakpoint'")
                ttl = "30m"
            text = part["text"] if "text" in part else json.dumps(_bare(part), ensure_ascii=False)
            yield turn.get("role", "item"), text.encode(), ttl, place == len(parts)


def _bare(part):
    return {key: value for key, value in part.items() if key not in MARKS}


def unmarked(body):
    """The request as the model reads it: with no marks, and adjacent texts joined."""

    def joined(parts):
        if not isinstance(parts, list):
            return parts
        whole = []
        for part in map(_bare, parts):
            require(part.get("text", "x").strip(), "text content blocks must be non-empty")
            if whole and "text" in part and "text" in whole[-1]:
                part = part | {"text": whole.pop()["text"] + part["text"]}
            whole.append(part)
        is_text = len(whole) == 1 and whole[0].get("type") in ("text", "input_text")
        return whole[0]["text"] if is_text else whole

    def turn(each):
        return {key: joined(value) if key in ("content", "output") else value for key, value in each.items()}

    plain = {key: value for key, value in _bare(body).items() if not key.startswith("prompt_cache_")}
    for key in plain.keys() & {"messages", "input"}:
        plain[key] = plain[key] if isinstance(plain[key], str) else list(map(turn, plain[key]))
    return plain | ({"system": joined(plain["system"])} if "system" in plain else {})


def usage_of(path, charge, usage):
    """`usage` with the prompt's counts, in the form of the API at `path`."""
    written = sum(charge.written.values())
    if path == "/v1/messages":
        return usage | {
            "input_tokens": charge.input_tokens - charge.read - written,
            "cache_read_input_tokens": charge.read,
            "cache_creation_input_tokens": written,
            "cache_creation": {f"ephemeral_{t}_input_tokens": charge.written.get(t, 0) for t in ("5m", "1h")},
        }
    name = "input_tokens" if path == "/v1/responses" else "prompt_tokens"
    return usage | {
        name: charge.input_tokens,
        f"{name}_details": {"cached_tokens": charge.read, "cache_write_tokens": written},
        "total_tokens": charge.input_tokens + charge.output_tokens,
    }
