"""The Chat Completions dialect: OpenAI, vLLM, Ollama, OpenRouter, llama-server."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from meta_harness.models.base import ModelReply, ModelRequest
from meta_harness.models.choices import choice_schema, system_prompt
from meta_harness.models.dialects.base import Dialect, Json, count
from meta_harness.models.endpoint import DEFAULT_URLS, host_of
from meta_harness.models.faults import TransientError

_STOP_REASONS = {"length": "length", "content_filter": "refusal"}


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
            ours = field in body and field not in self._settings
            if ours and re.search(rf"\b{field}\b", complaint) and re.search("support|deprecated", complaint):
                self._unsupported.add(field)
                return True
        return False

    def decode(self, payload: dict[str, Any]) -> ModelReply:
        choice, usage = payload["choices"][0], payload.get("usage")
        message, finish = choice["message"], choice.get("finish_reason")
        if finish in ("error", "abort"):
            raise TransientError("the endpoint broke off its reply")
        text = message.get("content") or message.get("refusal") or ""
        if not isinstance(text, str):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        calls = tuple(
            _tool_call(call, index, self._json) for index, call in enumerate(message.get("tool_calls") or ())
        )
        stop_reason = _STOP_REASONS.get(finish, "tool_use" if calls else "end")
        details = usage.get("prompt_tokens_details") if isinstance(usage, dict) else None
        prompt = count(usage, "prompt_tokens")
        return ModelReply(
            text=text,
            input_tokens=prompt,
            # Some endpoints count reasoning in the total alone.
            output_tokens=max(
                count(usage, "completion_tokens"), prompt and count(usage, "total_tokens") - prompt
            ),
            stop_reason="refusal" if message.get("refusal") else stop_reason,
            tool_calls=calls,
            cache_read_tokens=count(details, "cached_tokens"),
            cache_write_tokens=count(details, "cache_write_tokens"),
        )


def _message(message: dict[str, Any], json: Json) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": json.dumps(call["arguments"]).decode()},
        }
        for call in message["tool_calls"]
    ]
    return {"role": message["role"], "content": message["content"], "tool_calls": calls}


def _tool_call(call: dict[str, Any], index: int, json: Json) -> dict[str, Any]:
    """Broken arguments are the model's own answer, and paid for, so the harness gets them."""
    written = arguments = call["function"].get("arguments") or {}
    if isinstance(written, str):
        with suppress(ValueError):
            arguments = json.loads(written)
    return {
        "id": str(call.get("id") or f"call_{index}"),
        "name": str(call["function"]["name"]),
        "arguments": arguments if isinstance(arguments, dict) else {"invalid_json": written},
    }
