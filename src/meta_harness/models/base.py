"""A request, a reply, and the interface of a provider. Standard library only, since exports carry it."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from meta_harness.models.streams import Relay

DEFAULT_MAX_TOKENS = 1024
SMALLEST_WINDOW = 256
"""No server is taken to cut a prompt of fewer tokens."""

ABOUT_SCHEMA = re.compile(
    r"response_format|output_config|output format|schema|structured|grammar", re.IGNORECASE
)
"""Found in an endpoint's complaint if it may take the request with its schema not enforced."""
OPTIONS = ("schema", "temperature", "effort", "confidence")
"""The fields of a request that not every model takes."""
STORED_INPUT = ("previous_response_id", "conversation", "prompt")
"""The fields of a forwarded body that name input which the provider keeps."""
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Place(NamedTuple):
    """A point in a body's prompt, as `marks.Prompt` numbers it. With no `offset`, the end of the block."""

    turn: int
    block: int
    offset: int | None


@dataclass(frozen=True, slots=True)
class Marks:
    """Where the provider is to read or write its prompt cache, and where texts are divided for that."""

    breakpoints: tuple[Place, ...] = ()
    cuts: tuple[Place, ...] = ()
    hour_turns: int = 0
    """In so many turns from the start, Claude keeps what is marked for an hour, not for five minutes."""


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """One call, in no provider's dialect.

    A message is `{"role": "user" | "assistant", "content": str}`. An assistant's may add `tool_calls`,
    each `{"id", "name", "arguments": dict}`, answered by `{"role": "tool", "tool_call_id", "content"}`.
    With it goes `opaque`, where the reply had it.
    A user's may add `files`, the `Attachment`s that its content refers to.
    A tool is `{"name", "description", "parameters": JSON schema}`.
    """

    messages: tuple[dict[str, Any], ...]
    max_tokens: int
    system: str | None = None
    tools: tuple[dict[str, Any], ...] = ()
    choices: tuple[str, ...] = ()
    """If given, the reply's text is one of these, wherever the endpoint can enforce that."""
    stop: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None
    """If given, the reply's text is a JSON object of this form, wherever the endpoint can enforce that."""
    temperature: float | None = None
    effort: str | None = None
    confidence: bool | None = None
    """Asks for the probabilities of the reply's tokens."""
    marks: Marks | None = None
    """No part of its identity. None leaves caching to the dialect and the provider."""

    @property
    def options(self) -> dict[str, Any]:
        """Those of `OPTIONS` that are set."""
        return {name: value for name in OPTIONS if (value := getattr(self, name)) is not None}

    @property
    def identity(self) -> Any:
        """What the call cache knows it by. A new field may count only where it is set, to keep old keys."""
        always = ("messages", "max_tokens", "system", "tools", "choices", "stop")
        return {name: getattr(self, name) for name in always} | self.options


@dataclass(frozen=True, slots=True, kw_only=True)
class ForwardedRequest(ModelRequest):
    """A body in the endpoint's own format, to be sent as it is. The inherited fields only describe it."""

    api: str
    """A dialect's name, `embeddings` or `count_tokens`. The last two have a `max_tokens` of 0."""
    body: dict[str, Any]
    headers: dict[str, str]
    limit_fields: tuple[str, ...] = ()
    """The fields in which the body limits the reply. They, or one that is added, are set to `max_tokens`."""
    replies: int = 1
    unseen_tokens: int | None = 0
    """The most input beyond the body's text, such as images. None if only the context window bounds it."""
    file_bytes: int = 0
    """How much of the body is images and PDFs in base64, which are not counted as text."""
    relay: "Relay | None" = None
    """Where a provider may stream the reply to. It returns the whole reply all the same."""

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.api, self.body, self.headers


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentRequest(ModelRequest):
    """A turn of our own agent, whose conversation only grows. `max_tokens` includes thinking.

    It is cached at the provider from the first turn, and sampled at the provider's own temperature.
    A tool's message may add `is_error`.
    """

    counted_messages: int = 0
    counted_tokens: int = 0
    """The provider's count of that many messages, with the system prompt and the tools. 0 if unknown."""
    recurs: bool = False
    """Whether another conversation is likely to have the same system prompt and tools within the hour."""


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
    raw: str | None = None
    """The endpoint's own JSON, in reply to a `ForwardedRequest`."""
    cache_write_1h_tokens: int = 0
    """Those of `cache_write_tokens` that are kept for an hour, which costs more."""
    latency_s: float = field(default=0.0, compare=False)
    """How long the model took over the attempt that it answered. 0 in a reply that 0.2.0 cached."""
    ignored: Sequence[str] = ()
    """The request's options that the model does not take."""
    logprobs: Sequence[tuple[str, float]] = ()
    """Each token's text and the logarithm of its probability, where they were asked for."""
    confidence: float | None = None
    """The probability of the answer."""
    batch: str | None = field(default=None, compare=False)
    """Our name of the batch that bought it. Its `latency_s` is then 0."""
    pieces: Sequence[int] = field(default=(), compare=False)
    """The lengths of the pieces in which its text was streamed, so that the cache can give the same."""


class Provider(Protocol):
    """One way to reach a model."""

    async def prepare(self) -> None:
        """Gets ready, without calling the model."""

    async def complete(self, request: ModelRequest) -> ModelReply:
        """Makes one attempt.

        Raises RequestError where the request itself is at fault (kind `context_overflow` for a prompt past
        the window), and ProviderRefusedError where no request can succeed. The failures in `faults.py` leave
        it to `Dispatcher` to decide whose fault they are.
        """

    async def close(self) -> None: ...


def choice_schema(choices: tuple[str, ...]) -> dict[str, Any]:
    """Endpoints want an object at the top of a schema, so the enum is wrapped in one."""
    return {
        "type": "object",
        "properties": {"choice": {"type": "string", "enum": choices}},
        "required": ["choice"],
        "additionalProperties": False,
    }


def output_schema(request: ModelRequest) -> dict[str, Any] | None:
    return choice_schema(request.choices) if request.choices else request.schema


def json_instruction(schema: Any) -> str:
    written = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    return "Give your answer as nothing but a JSON object" + (
        f" that fits this schema: {written}" if schema else "."
    )


def system_prompt(request: ModelRequest) -> str | None:
    """The request's system prompt and, with choices or a schema, an instruction.

    Some servers enforce a schema without showing it, and some ignore it, so the prompt says it too.
    """
    if request.schema:
        return "\n\n".join(filter(None, [request.system, json_instruction(request.schema)]))
    if not request.choices:
        return request.system
    instruction = 'Reply only with JSON of the form {"choice": "..."}.'
    shown = "\n".join([request.system or "", *(message["content"] for message in request.messages)])
    # The product bounds the search; past it, listing the choices is cheaper than looking for them.
    if len(shown) * len(request.choices) > 10**8 or not all(choice in shown for choice in request.choices):
        listed = json.dumps(request.choices, ensure_ascii=False, separators=(",", ":"))
        instruction += f" The choice is one of {listed}."
    return f"{request.system}\n\n{instruction}" if request.system else instruction


def read_choice(text: str, choices: tuple[str, ...]) -> str:
    """The choice that the reply states. Any other answer is left as it is: a guess would alter scores."""
    if text in choices:
        return text
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        stated = json.loads(text.strip().removeprefix("```json").strip("`"))["choice"]
        # Encoding it refuses half a surrogate pair, which JSON can spell but no text can hold.
        text = stated.encode().decode() if isinstance(stated, str) else text
    if text in choices:
        return text
    wanted = text.strip().strip('"').casefold()
    matches = [choice for choice in choices if choice.casefold() == wanted]
    return matches[0] if len(matches) == 1 else text
