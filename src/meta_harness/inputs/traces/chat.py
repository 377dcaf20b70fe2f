"""Chat JSON Lines: a conversation a line, as fine-tuning sets and request logs keep them."""

from typing import Any

from pydantic import AliasChoices, AliasPath, Field

from meta_harness.inputs.atif.read import Amount, Count, Open, Row
from meta_harness.inputs.traces.conversation import Conversation, Trace, as_text, messages_in, read_messages

# Ours, then those of OpenAI's and Anthropic's requests.
_PERSON: tuple[str | AliasPath, ...] = (
    "person",
    "user_id",
    "safety_identifier",
    "user",
    AliasPath("metadata", "user_id"),
)


class _Usage(Open):
    prompt_tokens: Count | None = None
    input_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    output: Count | None = Field(None, validation_alias=AliasChoices("completion_tokens", "output_tokens"))

    @property
    def input(self) -> int | None:
        """Anthropic's `input_tokens` leaves out those of the cache."""
        if self.prompt_tokens is not None or self.input_tokens is None:
            return self.prompt_tokens
        return (
            self.input_tokens + (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        )


class _Line(Open):
    messages: list[Any] = Field(validation_alias=AliasChoices("messages", "conversations"), min_length=1)
    system: Any = None
    response: Any = None
    model: str | None = None
    usage: _Usage | None = None
    score: Amount | None = Field(None, validation_alias=AliasChoices("score", "reward"))
    # Not `label`, which in preference data says whether the answer was liked.
    target: Any = Field(None, validation_alias=AliasChoices("target", "expected", "expected_output", "ideal"))
    split: Any = None
    error: Any = None
    person: Any = Field(None, validation_alias=AliasChoices(*_PERSON))


def is_chat(record: Row) -> bool:
    return "messages" in record or "conversations" in record


def read_chat(record: Row, path: str, where: str) -> Trace:
    line = _Line.model_validate(record)
    messages = read_messages([{"role": "system", "content": line.system}] * bool(line.system))
    messages += read_messages(line.messages)
    if line.response:
        messages += messages_in(line.response) or read_messages(
            [{"role": "assistant", "content": line.response}]
        )
    conversation = Conversation(messages)
    counted = line.usage or (line.response.get("usage") if isinstance(line.response, dict) else None)
    usage = _Usage.model_validate(counted or {})
    stated: Row = {name: as_text(getattr(line, name)) or None for name in ("target", "split", "model")}
    stated |= {"prediction": conversation.answer, "error": as_text(line.error or None) or None}
    stated |= {"input_tokens": usage.input, "output_tokens": usage.output}
    scores = {} if line.score is None else {"score": line.score}
    verdict = next(iter(scores), None)
    return Trace("chat", None, where, path, conversation.steps, stated, scores, verdict, line.person)
