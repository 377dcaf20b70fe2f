"""Anthropic's Messages API."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson

from meta_harness.models.attachments import Encoded, content_of
from meta_harness.models.base import AgentRequest, ModelReply, ModelRequest, output_schema, system_prompt
from meta_harness.models.dialect import Dialect, count, is_unchanged, rejects
from meta_harness.models.endpoint import Post
from meta_harness.models.faults import TransientError
from meta_harness.models.providers import ProviderSpec, bearer
from meta_harness.models.structured import Schema, closed, rewritten

_VERSION = "2026-10-21"
_STOP_REASONS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_use",
    "refusal": "refusal",
    "schema_enforcement_failed": "malformed",
}
# The API rejects other keywords, such as `minimum`. The prompt shows the model the whole schema.
_KEYWORDS = frozenset(
    {"type", "properties", "required", "additionalProperties", "items", "enum", "const", "anyOf", "allOf"}
    | {"$ref", "$defs", "definitions", "title", "description"}
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
_LEAST_EFFORTS = ("none", "minimal")
_THINKING = ("thinking", "redacted_thinking")
# A harness can rewrite what it hands back, and other blocks could have the API fetch a URL or bill more.
_REPLAYED_FIELDS = {
    "thinking": ("type", "thinking", "signature"),
    "redacted_thinking": ("type", "data"),
    "text": ("type", "text"),
    "tool_use": ("type", "id", "name", "input"),
}


class MessagesDialect(Dialect):
    path = "/v1/messages"

    def __init__(self, name: str, base_url: str, settings: Mapping[str, Any]) -> None:
        super().__init__(name, base_url.removesuffix("/v1"), settings)
        # Unasked-for thinking multiplies what a short answer costs. An effort is a request for thinking.
        is_asked_for = "thinking" in settings or "effort" in settings.get("output_config", {})
        self._thinking = None if is_asked_for else {"type": "disabled"}
        self._caches = self._marks_system = True
        self.ignores = ("confidence", "temperature") if "claude-" in name else ("confidence",)

    def encode(self, request: ModelRequest, *, enforce_schema: bool) -> dict[str, Any]:
        body = {
            "model": self._name,
            "max_tokens": request.max_tokens,
            "messages": _messages(request.messages),
            **self._settings,
        }
        if self._thinking and request.effort in (None, *_LEAST_EFFORTS):
            body["thinking"] = self._thinking
        if request.effort:
            effort = "low" if request.effort in _LEAST_EFFORTS else request.effort
            body["output_config"] = {**body.get("output_config", {}), "effort": effort}
        if request.temperature is not None:
            body["temperature"] = request.temperature
        # Without this, newer models leave the text of their thinking out of the reply.
        if "claude-" in self._name and body.get("thinking") == {"type": "adaptive"}:
            body["thinking"] = {"type": "adaptive", "display": "summarized"}
        if system := system_prompt(request):
            body["system"] = system
        # The API rejects a stop sequence of white space alone; those are applied to the reply.
        if stops := [stop for stop in request.stop if stop.strip()]:
            body["stop_sequences"] = stops
        if request.tools:
            body["tools"] = [
                {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
                for tool in request.tools
            ]
        # Writing costs extra, which only a conversation that goes on earns back. Turns without tool calls
        # are as often examples made up for one call.
        goes_on = request.messages[-1]["role"] == "tool" or (request.tools and len(request.messages) > 1)
        if (goes_on or isinstance(request, AgentRequest)) and self._caches:
            body.setdefault("cache_control", {"type": "ephemeral"})
        # A breakpoint of its own lets the agent's next conversation reuse the instructions.
        if isinstance(request, AgentRequest) and system and self._marks_system:
            mark = body.get("cache_control", {"type": "ephemeral"})
            body["system"] = [{"type": "text", "text": system, "cache_control": mark}]
        if enforce_schema:
            output_format = {"type": "json_schema", "schema": rewritten(output_schema(request), _enforceable)}
            body["output_config"] = {**body.get("output_config", {}), "format": output_format}
        return body

    def adapt(self, body: dict[str, Any], complaint: str) -> bool:
        if "cache_control" in body.keys() - self._settings.keys() and rejects(complaint, "cache_control"):
            self._caches = False
            return True
        if isinstance(body.get("system"), list) and rejects(complaint, "cache_control"):
            self._marks_system = False
            return True
        if "thinking" not in body or "thinking" in self._settings:
            return False
        was_disabled = body["thinking"]["type"] == "disabled"
        if was_disabled and "between_tools" in complaint:
            self._thinking = {"type": "between_tools"}
        elif rejects(complaint, "thinking") or "cannot be disabled" in complaint:
            self._thinking = {"type": "adaptive"} if was_disabled and "adaptive" in complaint else None
        else:
            return False
        return True

    def decode(self, payload: dict[str, Any]) -> ModelReply:
        blocks, usage = payload["content"], payload.get("usage")
        if not (payload.get("stop_reason") or any(block["type"] not in _THINKING for block in blocks)):
            raise TransientError("the reply had no content and no stop reason", billed=True)
        stop_reason = _STOP_REASONS.get(payload.get("stop_reason") or "", "end")
        read, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
        thoughts = [block.get("thinking") for block in blocks if block["type"] in _THINKING]
        # The calls of a reply that was cut off or refused are incomplete and must not be run.
        calls = tuple(
            {"id": block["id"], "name": block["name"], "arguments": dict(block["input"])}
            for block in blocks
            if block["type"] == "tool_use" and stop_reason in ("tool_use", "end")
        )
        details = payload.get("stop_details")
        return ModelReply(
            text="".join(block["text"] for block in blocks if block["type"] == "text"),
            input_tokens=count(usage, "input_tokens") + read + written,
            output_tokens=count(usage, "output_tokens"),
            stop_reason=stop_reason,
            tool_calls=calls,
            cache_read_tokens=read,
            cache_write_tokens=written,
            cache_write_1h_tokens=count(usage, "cache_creation", "ephemeral_1h_input_tokens"),
            opaque=orjson.dumps(blocks).decode() if thoughts and (calls or stop_reason == "end") else None,
            thinking="\n\n".join(filter(None, thoughts)),
            thinking_tokens=count(usage, "output_tokens_details", "thinking_tokens") or len(thoughts),
            stop_details=orjson.dumps(details).decode() if details else None,
        )


def _enforceable(part: Schema) -> Schema:
    return {
        "anyOf" if key == "oneOf" else key: value
        for key, value in closed(part).items()
        if key in _KEYWORDS
        or key == "oneOf"
        or (key == "format" and value in _FORMATS)
        or (key == "minItems" and value in (0, 1))
    }


def _messages(messages: tuple[dict[str, Any], ...]) -> list[dict[str, Any]]:
    encoded: list[dict[str, Any]] = []
    previous_role = None
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "tool":
            if previous_role != "tool":
                encoded.append({"role": "user", "content": []})
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}
            encoded[-1]["content"].append(result | ({"is_error": True} if message.get("is_error") else {}))
        elif calls := message.get("tool_calls"):
            said = [{"type": "text", "text": text}] if text.strip() else []
            uses = [
                {"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["arguments"]}
                for call in calls
            ]
            encoded.append({"role": role, "content": _replay(message, uses) or said + uses})
        # A model may reply with nothing, but the API does not take an empty turn back.
        elif role == "user" or text.strip():
            encoded.append(
                {"role": role, "content": _replay(message, []) or content_of(message, "text", _file_block)}
            )
        previous_role = role
    return encoded


def _file_block(file: Encoded) -> dict[str, Any]:
    source = {"type": "base64", "media_type": file.type, "data": file.base64}
    return {"type": "document" if file.is_pdf else "image", "source": source}


def _replay(message: dict[str, Any], uses: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """The turn as the model wrote it, thinking included, unless the harness has since changed it."""
    with suppress(LookupError, TypeError, ValueError):
        blocks = [
            {field: block[field] for field in _REPLAYED_FIELDS[block["type"]]}
            for block in orjson.loads(message["opaque"])
        ]
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        if is_unchanged(text, message["content"]) and uses == [
            block for block in blocks if block["type"] == "tool_use"
        ]:
            kept = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
            # The API takes no turn that ends in thinking.
            while kept[-1]["type"] in _THINKING:
                kept.pop()
            return kept
    return None


def for_cloud(post: Post) -> Post:
    """Bedrock and Vertex take the model in the URL, and the API's version in the body."""
    headers = dict(post.headers)
    body = {"anthropic_version": headers.pop("anthropic-version", _VERSION), **post.body}
    del body["model"]
    return Post(post.url, body, headers)


def _headers(model: Mapping[str, Any], key: str | None) -> dict[str, str]:
    headers = bearer(model, key) | {"anthropic-version": _VERSION}
    if workspace := model.get("workspace_id"):
        headers["anthropic-workspace-id"] = workspace
    return headers


PROVIDER = ProviderSpec(
    url="https://api.anthropic.com",
    env_prefix="ANTHROPIC",
    dialects={"messages": MessagesDialect},
    headers=_headers,
    sdk="anthropic",
    cache_write_factor=1.25,
    cache_write_1h_factor=2,
    compiles_schemas=True,
)
