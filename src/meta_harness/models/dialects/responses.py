"""OpenAI's Responses dialect. Nothing is stored at the provider: each call carries the whole conversation."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from meta_harness.models.base import ModelReply, ModelRequest, choice_schema, system_prompt
from meta_harness.models.dialects.base import Dialect, Json, count, is_unchanged, rejects, tool_call
from meta_harness.models.endpoint import DEFAULT_URLS
from meta_harness.models.faults import TransientError

_LEAST_OUTPUT_TOKENS = 16
_DEFAULTS = {"temperature": 0, "include": ["reasoning.encrypted_content"]}
# One table of settings serves both of OpenAI's dialects.
_MOVED_SETTINGS = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}
_CHAT_SETTINGS = ("seed", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs")
# A harness can rewrite what it hands back, and other items could have the API fetch a URL or bill more.
_REPLAYED_FIELDS = {
    "reasoning": ("type", "id", "summary", "content", "encrypted_content"),
    "message": ("type", "id", "status", "phase"),
    "function_call": ("type", "id", "call_id", "name", "arguments"),
}


class ResponsesDialect(Dialect):
    def __init__(self, name: str, base_url: str | None, settings: Mapping[str, Any], json: Json) -> None:
        own = {key: value for key, value in settings.items() if key not in _CHAT_SETTINGS}
        for key, (table, field) in _MOVED_SETTINGS.items():
            if key in own:
                own[table] = {field: own.pop(key), **own.get(table, {})}
        super().__init__(f"{base_url or DEFAULT_URLS['openai']}/responses", name, own, json)
        self._defaults = dict(_DEFAULTS)

    def encode(self, request: ModelRequest, *, enforce_choices: bool) -> dict[str, Any]:
        body = {
            "model": self._name,
            "input": [item for message in request.messages for item in _items(message, self._json)],
            "max_output_tokens": max(request.max_tokens, _LEAST_OUTPUT_TOKENS),
            "store": False,
            **self._defaults,
            **self._settings,
        }
        if system := system_prompt(request):
            body["instructions"] = system
        if request.tools:
            # Strict, the default here, would make every optional parameter required.
            body["tools"] = [{"type": "function", **tool, "strict": False} for tool in request.tools]
        if enforce_choices:
            schema = {"name": "choice", "strict": True, "schema": choice_schema(request.choices)}
            body["text"] = {**body.get("text", {}), "format": {"type": "json_schema", **schema}}
        return body

    def adapt(self, body: dict[str, Any], complaint: str) -> bool:
        for field in _DEFAULTS:
            if field in body and field not in self._settings and rejects(complaint, field):
                self._defaults.pop(field, None)
                return True
        return False

    def decode(self, payload: dict[str, Any]) -> ModelReply:
        items, usage, status = payload["output"], payload.get("usage"), payload.get("status")
        if status not in ("completed", "incomplete") and (status or not items):
            raise TransientError("the endpoint broke off its reply", billed=True)
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        refusal = "".join(part["refusal"] for part in parts if part["type"] == "refusal")
        thoughts = [item for item in items if item["type"] == "reasoning"]
        # The calls of a reply that was cut off are incomplete and must not be run.
        calls = () if status == "incomplete" else tuple(_calls(items, self._json))
        stop_reason = "refusal" if refusal else "tool_use" if calls else "end"
        if status == "incomplete":
            reason = (payload.get("incomplete_details") or {}).get("reason")
            stop_reason = "filtered" if reason == "content_filter" else "length"
        read, written = (
            usage.get(f"{side}_tokens_details") if isinstance(usage, dict) else None
            for side in ("input", "output")
        )
        return ModelReply(
            text=_answer(items) or refusal,
            input_tokens=count(usage, "input_tokens"),
            output_tokens=count(usage, "output_tokens"),
            stop_reason=stop_reason,
            tool_calls=calls,
            cache_read_tokens=count(read, "cached_tokens"),
            cache_write_tokens=count(read, "cache_write_tokens"),
            opaque=self._json.dumps(items).decode() if stop_reason in ("tool_use", "end") else None,
            thinking="\n\n".join(
                part["text"] for item in thoughts for part in item.get("content") or item.get("summary") or ()
            ),
            thinking_tokens=count(written, "reasoning_tokens") or len(thoughts),
        )


def _text(item: dict[str, Any]) -> str:
    return "".join(part["text"] for part in item["content"] if part["type"] == "output_text")


def _answer(items: list[dict[str, Any]]) -> str:
    """Commentary on the way to a final answer is no part of it."""
    messages = [item for item in items if item["type"] == "message"]
    return "".join(map(_text, [item for item in messages if item.get("phase") != "commentary"] or messages))


def _calls(items: list[dict[str, Any]], json: Json) -> list[dict[str, Any]]:
    return [
        tool_call(item["call_id"], item["name"], item.get("arguments"), json)
        for item in items
        if item["type"] == "function_call"
    ]


def _items(message: dict[str, Any], json: Json) -> list[dict[str, Any]]:
    role, text, calls = message["role"], message["content"], list(message.get("tool_calls", ()))
    if role == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": text}]
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        items = json.loads(message["opaque"])
        if is_unchanged(_answer(items), text) and _calls(items, json) == calls:
            return list(map(_replayed, items))
    said = [{"role": role, "content": text}] if text or not calls else []
    return said + [
        {
            "type": "function_call",
            "call_id": call["id"],
            "name": call["name"],
            "arguments": json.dumps(call["arguments"]).decode(),
        }
        for call in calls
    ]


def _replayed(item: dict[str, Any]) -> dict[str, Any]:
    kept = {field: item[field] for field in _REPLAYED_FIELDS[item["type"]] if item.get(field) is not None}
    if item["type"] != "message":
        return kept
    content = [{"type": "output_text", "text": _text(item), "annotations": []}]
    return kept | {"role": "assistant", "content": content}
