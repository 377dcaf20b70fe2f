"""OpenTelemetry's GenAI spans and events, as OTLP JSON or as the Python SDK's console exporters print them.

Messages stand in `gen_ai.input.messages`, or in events such as `gen_ai.user.message`, or in indexed
attributes such as `gen_ai.prompt.0.content`. A trace's spans and events may be in different lines and files.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, Field

from meta_harness.inputs.atif.read import Row
from meta_harness.inputs.traces.conversation import Span, Trace, as_text, from_spans, parsed

_MESSAGE_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message")
_INDEXED = re.compile(r"gen_ai\.(prompt|completion)\.(\d+)\.(?:tool_calls\.(\d+)\.)?(?:function\.)?(.+)")
_MODEL_OPERATIONS = ("chat", "text_completion", "generate_content", "completion")

_PERSON = ("user.id", "enduser.id", "enduser.pseudo.id", "langfuse.user.id")


def _plain(value: Any) -> Any:
    """Undoes OTLP's wrapping of each value in the name of its type."""
    match value:
        case {"arrayValue": {"values": list(items)}}:
            return [_plain(item) for item in items]
        case {"arrayValue": _}:
            return []
        case {"kvlistValue": dict(inner)}:
            return _attributes(inner.get("values", []))
        case {"intValue": str(number) | int(number)}:
            return int(number)
        case {"stringValue": inner} | {"doubleValue": inner} | {"boolValue": inner} | {"bytesValue": inner}:
            return inner
    return value or None


def _attributes(value: Any) -> Any:
    if not isinstance(value, list):
        return value or {}
    if not all(isinstance(pair, dict) and isinstance(pair.get("key"), str) for pair in value):
        raise ValueError("an attribute has no key")
    return {pair["key"]: _plain(pair.get("value")) for pair in value}


def _seconds(time: Any) -> Any:
    """OTLP has nanoseconds, and the console ISO 8601."""
    if isinstance(time, str) and not time.isdigit():
        return datetime.fromisoformat(time).timestamp()
    return int(time) / 1e9 if isinstance(time, str | int) else time


def _id(value: Any) -> Any:
    return value.removeprefix("0x").lower() if isinstance(value, str) else value or ""


def _from(*names: str) -> Any:
    return Field(validation_alias=AliasChoices(*(AliasPath(*name.split("/")) for name in names)))


Attributes = Annotated[Row, BeforeValidator(_attributes)]
Seconds = Annotated[float | None, BeforeValidator(_seconds)]
Id = Annotated[str, BeforeValidator(_id)]


class _Event(BaseModel):
    """A span's event, or a log record."""

    name: Annotated[str | None, _from("eventName", "event_name", "name")] = None
    trace_id: Annotated[Id, _from("traceId", "trace_id")] = ""
    span_id: Annotated[Id, _from("spanId", "span_id")] = ""
    at: Annotated[
        Seconds, _from("observedTimeUnixNano", "observed_timestamp", "timeUnixNano", "timestamp")
    ] = None
    attributes: Attributes = {}
    body: Annotated[Any, BeforeValidator(_plain)] = None

    @property
    def kind(self) -> str:
        return self.name or as_text(self.attributes.get("event.name"))


class _Span(BaseModel):
    trace_id: Annotated[Id, _from("traceId", "context/trace_id")]
    span_id: Annotated[Id, _from("spanId", "context/span_id")]
    parent: Annotated[Id, _from("parentSpanId", "parent_id")] = ""
    name: str = ""
    start: Annotated[Seconds, _from("startTimeUnixNano", "start_time")] = None
    status: Annotated[int | str, _from("status/code", "status/status_code")] = 0
    status_message: Annotated[str | None, _from("status/message", "status/description")] = None
    attributes: Attributes = {}
    events: list[_Event] = []
    resource: Annotated[Attributes, _from("resource/attributes")] = {}


class _Scope(BaseModel):
    spans: list[_Span] = []
    logs: Annotated[list[_Event], _from("logRecords")] = []


class _Resource(BaseModel):
    attributes: Annotated[Attributes, _from("resource/attributes")] = {}
    scopes: Annotated[list[_Scope], _from("scopeSpans", "scopeLogs")] = []


class _Batch(BaseModel):
    resources: Annotated[list[_Resource], _from("resourceSpans", "resourceLogs")] = []


@dataclass
class _Parts:
    path: str
    spans: dict[str, _Span] = field(default_factory=dict)
    logs: dict[str, list[_Event]] = field(default_factory=dict)
    is_gen_ai: bool = False


class OpenTelemetry:
    """Gathers records from any number of files."""

    def __init__(self) -> None:
        self._parts: dict[str, _Parts] = {}

    @staticmethod
    def takes(record: Row) -> bool:
        keys = record.keys()
        is_batch = bool(keys & {"resourceSpans", "resourceLogs", "resourceMetrics", "resource_metrics"})
        return is_batch or keys >= {"context", "parent_id"} or keys >= {"body", "trace_id", "span_id"}

    def add(self, record: Row, path: str) -> None:
        spans = [_Span.model_validate(record)] if "context" in record else []
        logs = [_Event.model_validate(record)] if "body" in record else []
        for resource in _Batch.model_validate(record).resources:
            for scope in resource.scopes:
                logs += scope.logs
                spans += [span.model_copy(update={"resource": resource.attributes}) for span in scope.spans]
        for span in spans:
            parts = self._parts.setdefault(span.trace_id, _Parts(path))
            parts.spans[span.span_id] = span
            parts.is_gen_ai |= any(key.startswith("gen_ai.") for key in span.attributes)
        for log in logs:
            if log.kind.startswith("gen_ai.") and log.trace_id.strip("0"):
                parts = self._parts.setdefault(log.trace_id, _Parts(path))
                parts.is_gen_ai = True
                if log not in (known := parts.logs.setdefault(log.span_id, [])):
                    known.append(log)

    def places(self) -> dict[str, str]:
        """The first file of each trace that has to do with a model, by its id."""
        return {key: parts.path for key, parts in self._parts.items() if parts.is_gen_ai}

    def trace(self, key: str, where: str) -> Trace:
        parts = self._parts.pop(key)
        spans, scores = [], {}
        for span_id in dict.fromkeys([*parts.spans, *parts.logs]):
            logs = sorted(parts.logs.get(span_id, ()), key=lambda log: log.at or 0)
            span = parts.spans.get(span_id) or _Span.model_construct(span_id=span_id, start=logs[0].at)
            events = [*span.events, *logs]
            spans.append(_span(span, events))
            for said in (event.attributes for event in events if event.kind == "gen_ai.evaluation.result"):
                if (value := said.get("gen_ai.evaluation.score.value")) is not None:
                    scores[as_text(said.get("gen_ai.evaluation.name"))] = value
        tops = [span for span in spans if span.parent not in parts.spans]
        # The outermost span is often a web request, and the agent's span within it has the messages.
        whole = [span for span in spans if span.kind == "other" and span.input]
        root = whole[0] if len(whole) == 1 else tops[0] if len(tops) == 1 else None
        steps, stated = from_spans(spans, root)
        stated["error"] = next(
            (span.error for span in tops if span.error and len(tops) == 1), stated.get("error")
        )
        names = [span.attributes.get("gen_ai.agent.name") for span in parts.spans.values()]
        names += [span.resource.get("service.name") for span in parts.spans.values()]
        stated["agent"] = next(filter(None, names), None)
        people = (span.attributes.get(name) for name in _PERSON for span in parts.spans.values())
        person = next(filter(None, people), None)
        return Trace("otel", key, where, parts.path, steps, stated, scores, person=person)


def _span(span: _Span, events: list[_Event]) -> Span:
    said = {key: value for event in events for key, value in event.attributes.items()} | span.attributes

    def first(*names: str) -> Any:
        return next((said[key] for name in names if (key := f"gen_ai.{name}") in said), None)

    operation = first("operation.name") or said.get("llm.request.type")
    model, error = first("response.model", "request.model"), None
    if span.status in (2, "ERROR", "STATUS_CODE_ERROR"):
        error = span.status_message or as_text(
            said.get("exception.message") or said.get("error.type") or "ERROR"
        )
    kind: Literal["model", "tool", "other"] = "tool"
    if operation == "execute_tool":
        given, made = first("tool.call.arguments"), first("tool.call.result")
    else:
        (asked, replied), indexed = _from_events(events), _from_indexed(said)
        given = parsed(first("input.messages")) or asked or indexed["prompt"] or parsed(first("prompt"))
        made = (
            parsed(first("output.messages"))
            or replied
            or indexed["completion"]
            or parsed(first("completion"))
        )
        if (system := parsed(first("system_instructions"))) and isinstance(given, list):
            given = [{"role": "system", "parts": system}, *given]
        kind = "model" if operation in _MODEL_OPERATIONS or (not operation and (model or given)) else "other"
        if kind == "model" and isinstance(made, list):
            made = made[:1]  # Each is a choice.
    metrics = {
        "prompt_tokens": first("usage.input_tokens", "usage.prompt_tokens"),
        "completion_tokens": first("usage.output_tokens", "usage.completion_tokens"),
    }
    name, call_id = as_text(first("tool.name")) or span.name, first("tool.call.id")
    return Span(
        span.span_id, span.parent, span.start or 0, name, kind, given, made, error, model, call_id, metrics
    )


def _from_events(events: list[_Event]) -> tuple[list[Row], list[Row]]:
    asked, replied = [], []
    for event in events:
        body = parsed(event.body or event.attributes.get("gen_ai.event.content") or event.attributes)
        body = body if isinstance(body, dict) else {"content": body}
        if role := _MESSAGE_EVENT.fullmatch(event.kind):
            asked.append({"tool_call_id": body.get("id")} | body | {"role": role[1]})
        elif event.kind == "gen_ai.choice":
            message = parsed(body.get("message"))
            message = message if isinstance(message, dict) else {"content": message}
            replied.append({"tool_calls": body.get("tool_calls")} | message | {"role": "assistant"})
    return asked, replied


def _from_indexed(attributes: Row) -> dict[str, list[Row]]:
    messages: dict[tuple[str, int], Row] = defaultdict(dict)
    calls: dict[tuple[str, int], dict[int, Row]] = defaultdict(dict)
    for key, value in attributes.items():
        if found := _INDEXED.fullmatch(key):
            message = messages[place := (found[1], int(found[2]))]
            (calls[place].setdefault(int(found[3]), {}) if found[3] else message)[found[4]] = value
    sides: dict[str, list[Row]] = {"prompt": [], "completion": []}
    for place, message in sorted(messages.items()):
        # A list of parts is written as JSON text, which only its `type`s tell from a model's own JSON.
        match parsed(message.get("content")):
            case [{"type": "text" | "image_url" | "image" | "tool_use" | "tool_result"}, *_] as content:
                message["content"] = content
        role = "user" if place[0] == "prompt" else "assistant"
        sides[place[0]].append(
            {"role": role, "tool_calls": [call for _, call in sorted(calls[place].items())]} | message
        )
    return sides
