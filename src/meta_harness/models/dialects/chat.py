"""The Chat Completions dialect: OpenAI, vLLM, Ollama, OpenRouter, llama-server."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from meta_harness.models.base import ModelReply, ModelRequest, choice_schema, system_prompt
from meta_harness.models.dialects.base import Dialect, Json, count, is_unchanged, rejects, tool_call
from meta_harness.models.endpoint import DEFAULT_URLS, host_of
from meta_harness.models.faults import TransientError
from meta_harness.models.thinking import has_marker

_STOP_REASONS = {
    "length": "length",
    "model_length": "length",
    "content_filter": "filtered",
    "refusal": "refusal",
}
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
# What servers want back. A harness can rewrite what it hands back, so no other field goes with it.
_MESSAGE_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks", "extra_content")
_CALL_FIELDS = ("extra_content", "thought_signature", "provider_specific_fields")
_THINKING_PARTS = ("thinking", "reasoning")


class ChatDialect(Dialect):
    def __init__(self, name: str, base_url: str | None, settings: Mapping[str, Any], json: Json) -> None:
        base_url = base_url or DEFAULT_URLS["openai"]
        super().__init__(f"{base_url}/chat/completions", name, settings, json)
        # OpenAI's reasoning models reject the old name. Servers that ignore the new one set no limit.
        own = host_of(base_url) == host_of(DEFAULT_URLS["openai"])
        self._limit_field = "max_completion_tokens" if own else "max_tokens"
        self._unsupported: set[str] = set()

    def encode(self, request: ModelRequest, *, enforce_choices: bool) -> dict[str, Any]:
        messages = [_message(message, self._json) for message in request.messages]
        # DeepSeek wants the field in every turn, also in one that the harness wrote.
        if any("reasoning_content" in message for message in messages):
            messages = [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in messages]
        if system := system_prompt(request):
            messages.insert(0, {"role": "system", "content": system})
        body = {"model": self._name, "messages": messages, self._limit_field: request.max_tokens}
        if "temperature" not in self._unsupported:
            body["temperature"] = 0
        if request.stop and "stop" not in self._unsupported:
            body["stop"] = request.stop
        body |= self._settings
        if request.tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
        if enforce_choices:
            schema = {"name": "choice", "strict": True, "schema": choice_schema(request.choices)}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body

    def adapt(self, body: dict[str, Any], complaint: str) -> bool:
        if "max_tokens" in body and re.search(r"[Uu]se \W?max_completion_tokens", complaint):
            self._limit_field = "max_completion_tokens"
            return True
        for field in ("temperature", "stop"):
            if field in body and field not in self._settings and rejects(complaint, field):
                self._unsupported.add(field)
                return True
        return False

    def decode(self, payload: dict[str, Any]) -> ModelReply:
        choice, usage = payload["choices"][0], payload.get("usage")
        message, finish = choice["message"], choice.get("finish_reason")
        if finish in _BROKEN_OFF:
            raise TransientError("the endpoint broke off its reply", billed=True)
        content, written_calls = message.get("content") or "", message.get("tool_calls") or ()
        text = _text(content) or message.get("refusal") or ""
        if not (finish or text or written_calls):
            raise TransientError("the reply had no content and no finish reason", billed=True)
        calls = tuple(
            tool_call(
                call.get("id") or f"call_{index}",
                call["function"]["name"],
                call["function"].get("arguments"),
                self._json,
            )
            for index, call in enumerate(written_calls)
        )
        stop_reason = _STOP_REASONS.get(finish, "tool_use" if calls else "end")
        turn = {
            "content": content,
            "fields": _only(message, _MESSAGE_FIELDS),
            "calls": {
                call["id"]: fields
                for call, written in zip(calls, written_calls, strict=True)
                if (fields := _only(written, _CALL_FIELDS))
            },
        }
        is_plain = not (turn["fields"] or turn["calls"] or isinstance(content, list) or has_marker(text))
        output_details = usage.get("completion_tokens_details") if isinstance(usage, dict) else None
        details = usage.get("prompt_tokens_details") if isinstance(usage, dict) else None
        prompt = count(usage, "prompt_tokens")
        shown = count(usage, "completion_tokens")
        # Some endpoints count reasoning in the total alone.
        output = max(shown, prompt and count(usage, "total_tokens") - prompt)
        return ModelReply(
            text=text,
            input_tokens=prompt,
            output_tokens=output,
            stop_reason="refusal" if message.get("refusal") else stop_reason,
            tool_calls=calls,
            cache_read_tokens=count(details, "cached_tokens"),
            cache_write_tokens=count(details, "cache_write_tokens"),
            opaque=None if is_plain else self._json.dumps(turn).decode(),
            thinking=_thinking(message),
            thinking_tokens=count(output_details, "reasoning_tokens") or output - shown,
        )


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def _thinking(message: dict[str, Any]) -> str:
    """Routers repeat one thought in several fields, so the first that has it is taken."""
    content = message.get("content")
    parts = [part for part in content if part["type"] in _THINKING_PARTS] if isinstance(content, list) else []
    return next(filter(None, map(_texts_in, [*map(message.get, _MESSAGE_FIELDS), parts])), "")


def _texts_in(value: Any) -> str:
    if isinstance(value, dict):
        value = [value.get(key) for key in ("text", "summary", *_THINKING_PARTS)]
    if isinstance(value, list):
        return "".join(map(_texts_in, value))
    return value if isinstance(value, str) else ""


def _only(source: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
    return {field: source[field] for field in fields if source.get(field) is not None}


def _message(message: dict[str, Any], json: Json) -> dict[str, Any]:
    if message["role"] != "assistant":
        return message
    encoded = {"role": "assistant", "content": message["content"]}
    calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": json.dumps(call["arguments"]).decode()},
        }
        for call in message.get("tool_calls", ())
    ]
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        turn = json.loads(message["opaque"])
        encoded |= _only(turn["fields"], _MESSAGE_FIELDS)
        calls = [call | _only(turn["calls"].get(call["id"], {}), _CALL_FIELDS) for call in calls]
        if is_unchanged(_text(content := turn["content"]), message["content"]):
            encoded["content"] = content if isinstance(content, str) else list(map(_part, content))
    return encoded | {"tool_calls": calls} if calls else encoded


def _part(part: dict[str, Any]) -> dict[str, Any]:
    """Raises ValueError for any part but text and thinking, which could have the server fetch a URL."""
    if part["type"] not in ("text", *_THINKING_PARTS):
        raise ValueError(part["type"])
    return part
