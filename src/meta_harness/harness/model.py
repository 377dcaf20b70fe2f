"""The frozen model, as a harness sees it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


class RequestError(Exception):
    """The host refused a request through the harness's own fault. `kind` says why."""

    def __init__(self, message: str, kind: str = "bad_request") -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True)
class Reply:
    """One answer, without the model's thinking. Append `message` to the conversation to go on from it."""

    text: str
    tool_calls: list[dict[str, Any]]
    stop_reason: str
    message: dict[str, Any]


class Model:
    """Call it with a prompt for text, or use `chat` for conversations and tools."""

    def __init__(self, request: Callable[..., Any]) -> None:
        self._request = request

    def __call__(
        self,
        prompt: str,
        *,
        system: str | None = None,
        choices: Iterable[str] | None = None,
        max_tokens: int | None = None,
        stop: Iterable[str] | None = None,
        model: str | None = None,
    ) -> str:
        """`model` is the NAME of a `[models.NAME]` table. By default, `[model]` answers."""
        messages = [{"role": "user", "content": prompt}]
        return self.chat(
            messages, system=system, choices=choices, max_tokens=max_tokens, stop=stop, model=model
        ).text

    def chat(
        self,
        messages: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        system: str | None = None,
        choices: Iterable[str] | None = None,
        max_tokens: int | None = None,
        stop: Iterable[str] | None = None,
        model: str | None = None,
    ) -> Reply:
        reply = self._request(
            "model",
            messages=messages,
            system=system,
            tools=tools,
            choices=_texts(choices),
            stop=_texts(stop),
            max_tokens=max_tokens,
            **({} if model is None else {"model": model}),
        )
        text, calls = reply["text"], reply.get("tool_calls") or []
        message = {"role": "assistant", "content": text}
        if calls:
            message["tool_calls"] = calls
        if reply.get("opaque"):
            message["opaque"] = reply["opaque"]
        return Reply(text, calls, reply.get("stop_reason", "end"), message)


def _texts(texts: Iterable[str] | None) -> list[str] | None:
    if texts is None:
        return None
    if isinstance(texts, set | frozenset):
        return sorted(texts)
    return [texts] if isinstance(texts, str) else list(texts)
