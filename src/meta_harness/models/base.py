"""What the gateway asks of a provider."""

from dataclasses import dataclass
from typing import Any, Protocol

DEFAULT_MAX_TOKENS = 1024
SMALLEST_WINDOW = 256
"""No server is taken to cut a prompt of fewer tokens."""


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """One call, in no provider's dialect.

    A message is `{"role": "user" | "assistant", "content": str}`. An assistant's may add `tool_calls`,
    each `{"id", "name", "arguments": dict}`, answered by `{"role": "tool", "tool_call_id", "content"}`.
    With it goes `opaque`, where the reply had it.
    A tool is `{"name", "description", "parameters": JSON schema}`.

    Its JSON is part of the call cache's key, so a new field would orphan every cached reply.
    """

    messages: tuple[dict[str, Any], ...]
    max_tokens: int
    system: str | None = None
    tools: tuple[dict[str, Any], ...] = ()
    choices: tuple[str, ...] = ()
    """If given, the reply's text is one of these, wherever the endpoint can enforce that."""
    stop: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ModelReply:
    """`input_tokens` is the whole prompt, including what the provider read from its own cache."""

    text: str
    input_tokens: int
    output_tokens: int
    stop_reason: str = "end"
    """`end`, `length`, `tool_use`, `refusal`, `filtered`, or `malformed` where it broke a tool's schema."""
    tool_calls: tuple[dict[str, Any], ...] = ()
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    opaque: str | None = None
    """What the provider wants back with these tool calls, such as signed thinking."""
    estimated: bool = False
    """The endpoint left out a token count."""
    thinking: str | None = None
    """The thinking that the provider shows. None in a reply that 0.2.0 cached."""
    thinking_tokens: int = 0
    """At least this many of `output_tokens` went on thinking, shown or not."""
    stop_details: str | None = None
    """The provider's account of a refusal."""


class Provider(Protocol):
    """One way to reach a model."""

    async def prepare(self) -> None:
        """Gets ready, without calling the model."""

    async def complete(self, request: ModelRequest) -> ModelReply:
        """Makes one attempt.

        Raises RequestError where the request itself is at fault (kind `context_overflow` for a prompt past
        the window), and ProviderRefusedError where no request can succeed. The failures in `faults.py` leave
        the verdict to the gateway.
        """

    async def close(self) -> None: ...
