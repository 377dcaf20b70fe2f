"""OpenAI's two APIs. Chat Completions is also what vLLM, Ollama, OpenRouter and llama-server speak."""

import codecs
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson

from meta_harness.models.attachments import Encoded, content_of
from meta_harness.models.base import AgentRequest, ModelReply, ModelRequest, output_schema, system_prompt
from meta_harness.models.dialect import Dialect, count, is_unchanged, rejects, tool_call
from meta_harness.models.endpoint import host_of
from meta_harness.models.faults import GARBLED, TransientError
from meta_harness.models.providers import ProviderSpec
from meta_harness.models.structured import Schema, closed, parts_of, rewritten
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

_PDF_NAME = "document.pdf"
# A server that takes images but no PDF is sent its pages. The first is Ollama's answer.
_NO_PDFS = re.compile(
    r"invalid message format|(unknown|unsupported|invalid) (chat )?(content|part)( part|\[\])?[ .]type"
    r"|(not support\w*|unsupported).{0,40}\b(file|pdf)|\b(file|pdf)s?\b.{0,40}(not supported|unsupported)",
    re.IGNORECASE,
)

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


class ChatDialect(Dialect):
    path = "/chat/completions"

    def __init__(self, name: str, base_url: str, settings: Mapping[str, Any]) -> None:
        super().__init__(name, base_url, settings)
        own = host_of(base_url) == host_of(PROVIDER.url)
        # OpenAI's current models take tools only through Responses.
        self.takes_tools = not own
        # OpenAI's reasoning models reject the old name. Servers that ignore the new one set no limit.
        self.limit_field = "max_completion_tokens" if own else "max_tokens"
        self._unsupported: set[str] = set()

    def encode(self, request: ModelRequest, *, enforce_schema: bool) -> dict[str, Any]:
        messages = [_message(message, as_pages="file" in self._unsupported) for message in request.messages]
        # DeepSeek wants the field in every turn, also in one that the harness wrote.
        if any("reasoning_content" in message for message in messages):
            messages = [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in messages]
        if system := system_prompt(request):
            messages.insert(0, {"role": "system", "content": system})
        body = {"model": self._name, "messages": messages, self.limit_field: request.max_tokens}
        if "temperature" not in self._unsupported and not isinstance(request, AgentRequest):
            body["temperature"] = 0
        if request.stop and "stop" not in self._unsupported:
            body["stop"] = request.stop
        body |= self._settings
        options = {
            "temperature": request.temperature,
            "reasoning_effort": request.effort,
            "logprobs": request.confidence,
        }
        body |= _only(options, tuple(options))
        if request.tools:
            body["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
        if enforce_schema:
            body["response_format"] = {"type": "json_schema", "json_schema": _output_format(request)}
        return body

    def adapt(self, body: dict[str, Any], complaint: str) -> bool:
        if "max_tokens" in body and re.search(r"[Uu]se \W?max_completion_tokens", complaint):
            self.limit_field = "max_completion_tokens"
            return True
        if _has_pdf(body) and _NO_PDFS.search(complaint):
            self._unsupported.add("file")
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
            cache_read_tokens=count(usage, "prompt_tokens_details", "cached_tokens"),
            cache_write_tokens=count(usage, "prompt_tokens_details", "cache_write_tokens"),
            opaque=None if is_plain else orjson.dumps(turn).decode(),
            thinking=_thinking(message),
            thinking_tokens=count(usage, "completion_tokens_details", "reasoning_tokens") or output - shown,
            logprobs=_logprobs([choice.get("logprobs")], "content"),
        )


def _output_format(request: ModelRequest) -> dict[str, Any]:
    """OpenAI enforces a schema only as `strict`, which it allows only where every property is required."""
    schema = rewritten(output_schema(request), closed)
    name = "choice" if request.choices else "answer"
    return {"name": name, "strict": all(map(_is_strict, parts_of(schema))), "schema": schema}


def _is_strict(part: Schema) -> bool:
    if not isinstance(properties := part.get("properties"), dict):
        return part.get("type") != "object"
    required = part.get("required", [])
    is_whole = isinstance(required, list) and all(name in required for name in properties)
    return is_whole and part["additionalProperties"] is False


def _logprobs(holders: list[Any], field: str) -> list[tuple[str, float]] | tuple[()]:
    """Empty if they are absent or garbled, since the reply is good without them."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    with suppress(*GARBLED):
        return [
            (decode(bytes(each.get("bytes") or each["token"].encode())), float(each["logprob"]))
            for holder in holders
            for each in holder[field]
        ] or ()
    return ()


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


def _chat_part(file: Encoded) -> dict[str, Any]:
    if file.is_pdf:
        return {"type": "file", "file": {"filename": _PDF_NAME, "file_data": file.url}}
    return {"type": "image_url", "image_url": {"url": file.url}}


def _has_pdf(body: dict[str, Any]) -> bool:
    contents = (message["content"] for message in body.get("messages", ()))
    return any(part["type"] == "file" for parts in contents if isinstance(parts, list) for part in parts)


def _message(message: dict[str, Any], *, as_pages: bool) -> dict[str, Any]:
    if "files" in message:
        return {"role": "user", "content": content_of(message, "text", _chat_part, as_pages=as_pages)}
    if message["role"] != "assistant":
        return _only(message, ("role", "content", "tool_call_id"))
    encoded = {"role": "assistant", "content": message["content"]}
    calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": orjson.dumps(call["arguments"]).decode()},
        }
        for call in message.get("tool_calls", ())
    ]
    with suppress(*GARBLED):
        turn = orjson.loads(message["opaque"])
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


class ResponsesDialect(Dialect):
    """Nothing is stored at the provider: each call carries the whole conversation."""

    path = "/responses"
    limit_field = "max_output_tokens"

    def __init__(self, name: str, base_url: str, settings: Mapping[str, Any]) -> None:
        own = {key: value for key, value in settings.items() if key not in _CHAT_SETTINGS}
        for key, (table, field) in _MOVED_SETTINGS.items():
            if key in own:
                own[table] = {field: own.pop(key), **own.get(table, {})}
        super().__init__(name, base_url, own)
        self._defaults = dict(_DEFAULTS)

    def encode(self, request: ModelRequest, *, enforce_schema: bool) -> dict[str, Any]:
        body = {
            "model": self._name,
            "input": [item for message in request.messages for item in _items(message)],
            "max_output_tokens": max(request.max_tokens, _LEAST_OUTPUT_TOKENS),
            "store": False,
            **self._defaults,
            **self._settings,
        }
        if isinstance(request, AgentRequest) and "temperature" not in self._settings:
            body.pop("temperature", None)
        if system := system_prompt(request):
            body["instructions"] = system
        if request.tools:
            # Strict, the default here, would make every optional parameter required.
            body["tools"] = [{"type": "function", **tool, "strict": False} for tool in request.tools]
        if enforce_schema:
            body["text"] = {
                **body.get("text", {}),
                "format": {"type": "json_schema", **_output_format(request)},
            }
        if request.temperature is not None:
            body["temperature"] = request.temperature
        if request.effort:
            body["reasoning"] = {**body.get("reasoning", {}), "effort": request.effort}
        if request.confidence:
            body["include"] = [*body.get("include", ()), "message.output_text.logprobs"]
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
        calls = () if status == "incomplete" else tuple(_calls(items))
        stop_reason = "refusal" if refusal else "tool_use" if calls else "end"
        if status == "incomplete":
            reason = (payload.get("incomplete_details") or {}).get("reason")
            stop_reason = "filtered" if reason == "content_filter" else "length"
        return ModelReply(
            text=_answer(items) or refusal,
            input_tokens=count(usage, "input_tokens"),
            output_tokens=count(usage, "output_tokens"),
            stop_reason=stop_reason,
            tool_calls=calls,
            cache_read_tokens=count(usage, "input_tokens_details", "cached_tokens"),
            cache_write_tokens=count(usage, "input_tokens_details", "cache_write_tokens"),
            opaque=orjson.dumps(items).decode() if stop_reason in ("tool_use", "end") else None,
            thinking="\n\n".join(
                part["text"] for item in thoughts for part in item.get("content") or item.get("summary") or ()
            ),
            thinking_tokens=count(usage, "output_tokens_details", "reasoning_tokens") or len(thoughts),
            logprobs=_logprobs(parts, "logprobs"),
        )


def _output_text(item: dict[str, Any]) -> str:
    return "".join(part["text"] for part in item["content"] if part["type"] == "output_text")


def _answer(items: list[dict[str, Any]]) -> str:
    """Commentary on the way to a final answer is no part of it."""
    messages = [item for item in items if item["type"] == "message"]
    return "".join(
        map(_output_text, [item for item in messages if item.get("phase") != "commentary"] or messages)
    )


def _calls(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        tool_call(item["call_id"], item["name"], item.get("arguments"))
        for item in items
        if item["type"] == "function_call"
    ]


def _items(message: dict[str, Any]) -> list[dict[str, Any]]:
    role, text, calls = message["role"], message["content"], list(message.get("tool_calls", ()))
    if role == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": text}]
    with suppress(*GARBLED):
        items = orjson.loads(message["opaque"])
        if is_unchanged(_answer(items), text) and _calls(items) == calls:
            return list(map(_replayed, items))
    content = content_of(message, "input_text", _input_part)
    said = [{"role": role, "content": content}] if text or not calls else []
    return said + [
        {
            "type": "function_call",
            "call_id": call["id"],
            "name": call["name"],
            "arguments": orjson.dumps(call["arguments"]).decode(),
        }
        for call in calls
    ]


def _input_part(file: Encoded) -> dict[str, Any]:
    if file.is_pdf:
        return {"type": "input_file", "filename": _PDF_NAME, "file_data": file.url}
    return {"type": "input_image", "image_url": file.url, "detail": "auto"}


def _replayed(item: dict[str, Any]) -> dict[str, Any]:
    kept = {field: item[field] for field in _REPLAYED_FIELDS[item["type"]] if item.get(field) is not None}
    if item["type"] != "message":
        return kept
    content = [{"type": "output_text", "text": _output_text(item), "annotations": []}]
    return kept | {"role": "assistant", "content": content}


PROVIDER = ProviderSpec(
    url="https://api.openai.com/v1",
    env_prefix="OPENAI",
    dialects={"chat": ChatDialect, "responses": ResponsesDialect},
)
