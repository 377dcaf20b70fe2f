"""The providers' APIs from the server's side: reads what a client sent, and writes its reply."""

from abc import ABC, abstractmethod
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import orjson

from meta_harness.core import media
from meta_harness.errors import InputError
from meta_harness.models.base import EFFORTS, ModelReply, json_instruction
from meta_harness.models.dialect import tool_call
from meta_harness.models.structured import unfenced

Json = dict[str, Any]

# These tune sampling, storage or caching. Another API's model answers the same question without them.
_HINTS = frozenset(
    {"temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty", "verbosity"}
    | {"reasoning", "reasoning_effort", "thinking", "context_management", "truncation", "include"}
    | {"user", "metadata", "store", "safety_identifier", "service_tier", "parallel_tool_calls"}
    | {"cache_control", "prompt_cache_key", "prompt_cache_retention", "stream", "stream_options"}
)
_TEXT_PARTS = ("text", "input_text", "output_text")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")


@dataclass
class Reading:
    """What a body asks, in the terms of `ModelRequest`."""

    system: list[str] = field(default_factory=list)
    messages: list[Json] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)
    instructions: list[str] = field(default_factory=list)
    """What the API would enforce, put as text for a model behind another API."""
    wants_json: bool = False
    schema: Json | None = None
    temperature: float | None = None
    effort: str | None = None
    lost: list[str] = field(default_factory=list)
    """What those terms cannot express."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The images and PDFs that it holds in base64, by their names."""
    file_bytes: int = 0

    def text(self, content: Any, role: str = "") -> str:
        """An image or a PDF is shown by a reference, and any other part that is no text by its type."""
        if content is None or isinstance(content, str):
            return content or ""
        texts = []
        for part in content:
            kind = "text" if isinstance(part, str) else part["type"]
            if kind in (*_TEXT_PARTS, "refusal"):
                texts.append(part if isinstance(part, str) else part.get("text") or part.get("refusal") or "")
            elif kind not in _THOUGHTS:
                name = self._take_file(part)
                if not (name and role == "user"):
                    self.lost.append(f"content of type `{kind}`")
                texts.append(media.reference(name) if name else f"[{kind}]")
        return "\n".join(texts)

    def _take_file(self, part: Json) -> str | None:
        match part:
            case (
                {"source": {"type": "base64", "data": str(text)}}
                | {"image_url": str(text) | {"url": str(text)}}
                | {"file_data": str(text)}
                | {"file": {"file_data": str(text)}}
            ):
                with suppress(ValueError, InputError):
                    data = b64decode(text.rpartition(";base64,")[2], validate=True)
                    self.files[name := media.name_of(data, "")] = data
                    self.file_bytes += len(text)
                    return name
        return None

    def say(self, role: str, content: Any, calls: list[Json] | None = None) -> None:
        if role in ("system", "developer"):
            self.system.append(self.text(content))
        else:
            message = {"role": role, "content": self.text(content, role)}
            self.messages.append({**message, "tool_calls": calls} if calls else message)

    def result(self, call_id: str, content: Any) -> None:
        self.messages.append({"role": "tool", "content": self.text(content), "tool_call_id": call_id})

    def tool(self, kind: str, tool: Json, schema: str) -> None:
        if kind != "function":
            self.lost.append(f"a tool of type `{kind}`")
        parameters = tool.get(schema) or {"type": "object", "properties": {}}
        name, description = tool.get("name") or kind, tool.get("description") or ""
        self.tools.append({"name": name, "description": description, "parameters": parameters})

    def choose_tool(self, choice: Any) -> None:
        kind = choice.get("type") if isinstance(choice, dict) else choice
        if kind in ("function", "tool"):
            self.instructions.append(
                f"Answer by calling the tool `{choice.get('function', choice)['name']}`."
            )
        elif kind in ("required", "any"):
            self.instructions.append("Answer by calling one of the tools.")
        elif kind == "none":
            self.instructions.append("Answer without calling a tool.")
        elif kind not in (None, "auto"):
            self.lost.append(f"a `tool_choice` of type `{kind}`")

    def output_format(self, form: Json | None) -> None:
        if form and form.get("type") != "text":
            schema = form.get("json_schema", form).get("schema")
            if isinstance(schema, dict) and schema.get("type") == "object":
                self.schema = schema
            else:
                self.instructions.append(json_instruction(schema))
            self.wants_json = True

    def answer(self, text: str) -> str:
        return unfenced(text) if self.wants_json else text


class Format(ABC):
    api: str
    title: str
    limit_fields: tuple[str, ...] = ()
    """The fields that limit the reply's tokens."""
    _fields: tuple[str, ...]

    def read(self, body: Json) -> Reading:
        """Raises a lookup, type or attribute error for a body that is not in this format."""
        reading = Reading()
        self._read(body, reading)
        reading.temperature = body.get("temperature")
        tables = [body[key] for key in ("reasoning", "output_config") if isinstance(body.get(key), dict)]
        efforts = [body.get("reasoning_effort"), *(table.get("effort") for table in tables)]
        reading.effort = next((effort for effort in efforts if effort in EFFORTS), None)
        known = {"model", *_HINTS, *self.limit_fields, *self._fields}
        reading.lost += [f"`{key}`" for key, value in body.items() if value and key not in known]
        if not reading.messages and reading.system:
            reading.say("user", reading.system.pop())
        return reading

    @abstractmethod
    def _read(self, body: Json, reading: Reading) -> None: ...

    @abstractmethod
    def write(self, reply: ModelReply, body: Json, reply_id: str) -> Json:
        """The payload for a reply that came in another format."""


class ChatFormat(Format):
    api, title = "chat", "Chat Completions"
    limit_fields = ("max_completion_tokens", "max_tokens")
    _fields = ("messages", "tools", "tool_choice", "stop", "response_format", "n")

    def _read(self, body: Json, reading: Reading) -> None:
        for message in body["messages"]:
            if message["role"] == "tool":
                reading.result(message["tool_call_id"], message.get("content"))
                continue
            calls = []
            for call in message.get("tool_calls") or ():
                called = call.get("function") or call[call["type"]]
                calls.append(tool_call(call.get("id"), called["name"], called.get("arguments")))
            reading.say(message["role"], message.get("content"), calls)
        for tool in body.get("tools") or ():
            kind = tool.get("type", "function")
            reading.tool(kind, tool.get(kind) or {}, "parameters")
        stop = body.get("stop") or []
        reading.stop = [stop] if isinstance(stop, str) else list(stop)
        reading.choose_tool(body.get("tool_choice"))
        reading.output_format(body.get("response_format"))
        if body.get("n") not in (None, 1):
            reading.lost.append("`n`")

    def write(self, reply: ModelReply, body: Json, reply_id: str) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else "")}
        if reply.tool_calls:
            message["tool_calls"] = [
                {"id": call["id"], "type": "function", "function": _function(call)}
                for call in reply.tool_calls
            ]
        reasons = {"length": "length", "filtered": "content_filter", "refusal": "content_filter"}
        finish = reasons.get(reply.stop_reason, "tool_calls" if reply.tool_calls else "stop")
        return {
            "id": f"chatcmpl-{reply_id}",
            "object": "chat.completion",
            # Any time would differ between runs, and some clients take 0 for none.
            "created": 1,
            "model": body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": finish, "logprobs": None}],
            "usage": {
                "prompt_tokens": reply.input_tokens,
                "completion_tokens": reply.output_tokens,
                "total_tokens": reply.input_tokens + reply.output_tokens,
            },
        }


class MessagesFormat(Format):
    api, title = "messages", "Anthropic Messages"
    limit_fields: tuple[str, ...] = ("max_tokens",)
    _fields = (
        "messages",
        "system",
        "tools",
        "tool_choice",
        "stop_sequences",
        "output_config",
        "output_format",
    )

    def _read(self, body: Json, reading: Reading) -> None:
        if body.get("system"):
            reading.say("system", body["system"])
        for message in body["messages"]:
            content = message["content"]
            said, calls = [], []
            for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
                if block["type"] == "tool_result":
                    reading.result(block["tool_use_id"], block.get("content"))
                elif block["type"] == "tool_use":
                    calls.append(tool_call(block["id"], block["name"], block["input"]))
                else:
                    said.append(block)
            if said or calls:
                reading.say(message["role"], said, calls)
        for tool in body.get("tools") or ():
            kind = tool.get("type") or "custom"
            reading.tool("function" if kind == "custom" else kind, tool, "input_schema")
        reading.stop = list(body.get("stop_sequences") or ())
        reading.choose_tool(body.get("tool_choice"))
        reading.output_format((body.get("output_config") or {}).get("format") or body.get("output_format"))

    def write(self, reply: ModelReply, body: Json, reply_id: str) -> Json:
        uses = [
            {"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["arguments"]}
            for call in reply.tool_calls
        ]
        reasons = {"length": "max_tokens", "filtered": "refusal", "refusal": "refusal"}
        return {
            "id": f"msg_{reply_id}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": [{"type": "text", "text": reply.text}, *uses] if reply.text or not uses else uses,
            "stop_reason": reasons.get(reply.stop_reason, "tool_use" if uses else "end_turn"),
            "stop_sequence": None,
            "usage": {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens},
        }


class CountFormat(MessagesFormat):
    api = "count_tokens"
    limit_fields = ()

    def write(self, reply: ModelReply, body: Json, reply_id: str) -> Json:
        """An estimate, at four bytes a token, for an endpoint that does not count."""
        return {
            "input_tokens": len(orjson.dumps({key: value for key, value in body.items() if key != "model"}))
            // 4
        }


class ResponsesFormat(Format):
    api, title = "responses", "Responses"
    limit_fields = ("max_output_tokens",)
    _fields = ("input", "instructions", "tools", "tool_choice", "text")

    def _read(self, body: Json, reading: Reading) -> None:
        if body.get("instructions"):
            reading.say("system", body["instructions"])
        items = body.get("input") or []
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            kind = item.get("type") or "message"
            if kind == "message":
                reading.say(item["role"], item["content"])
            elif kind == "function_call":
                if not reading.messages or reading.messages[-1]["role"] != "assistant":
                    reading.say("assistant", "")
                call = tool_call(item["call_id"], item["name"], item.get("arguments"))
                reading.messages[-1].setdefault("tool_calls", []).append(call)
            elif kind == "function_call_output":
                reading.result(item["call_id"], item["output"])
            elif kind != "reasoning":
                reading.say("user", [item])
        for tool in body.get("tools") or ():
            reading.tool(tool["type"], tool, "parameters")
        reading.choose_tool(body.get("tool_choice"))
        reading.output_format((body.get("text") or {}).get("format"))

    def write(self, reply: ModelReply, body: Json, reply_id: str) -> Json:
        output: list[Json] = [
            {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], **_function(call)}
            for call in reply.tool_calls
        ]
        if reply.text or not output:
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            output.insert(
                0, {"type": "message", "id": f"msg_{reply_id}", "role": "assistant", "content": content}
            )
        reasons = {"length": "max_output_tokens", "filtered": "content_filter", "refusal": "content_filter"}
        reason = reasons.get(reply.stop_reason)
        return {
            "id": f"resp_{reply_id}",
            "object": "response",
            "created_at": 1,
            "model": body["model"],
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "error": None,
            "output": [item | {"status": "completed"} for item in output],
            "parallel_tool_calls": True,
            "tool_choice": body.get("tool_choice") or "auto",
            "tools": body.get("tools") or [],
            "usage": {
                "input_tokens": reply.input_tokens,
                "input_tokens_details": {"cached_tokens": reply.cache_read_tokens},
                "output_tokens": reply.output_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.thinking_tokens},
                "total_tokens": reply.input_tokens + reply.output_tokens,
            },
        }


class EmbeddingsFormat(Format):
    api, title = "embeddings", "embeddings"
    _fields = ("input", "dimensions", "encoding_format")

    def _read(self, body: Json, reading: Reading) -> None:
        texts = body["input"]
        reading.say("user", texts if isinstance(texts, str) else json_text(texts))
        reading.lost.append("embeddings")

    def write(self, reply: ModelReply, body: Json, reply_id: str) -> Json:
        """Placeholders, for an estimate of cost, which calls no model."""
        texts = body["input"]
        count = len(texts) if isinstance(texts, list) and texts and not isinstance(texts[0], int) else 1
        vector = [1.0] * (body.get("dimensions") or 1536)
        data = [{"object": "embedding", "index": index, "embedding": vector} for index in range(count)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), reply.input_tokens)
        return {"object": "list", "model": body["model"], "data": data, "usage": usage}


FORMATS: dict[str, Format] = {
    "/chat/completions": ChatFormat(),
    "/responses": ResponsesFormat(),
    "/embeddings": EmbeddingsFormat(),
    "/messages": MessagesFormat(),
    "/messages/count_tokens": CountFormat(),
}
"""By the path below `/v1`."""


def _function(call: Json) -> Json:
    arguments = call["arguments"]
    broken = arguments.get("invalid_json")
    return {"name": call["name"], "arguments": broken if isinstance(broken, str) else json_text(arguments)}


def json_text(value: Any) -> str:
    return orjson.dumps(value).decode()
