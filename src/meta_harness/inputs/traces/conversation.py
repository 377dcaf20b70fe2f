"""What the formats have in common: messages in any provider's spelling, and spans, told as ATIF steps."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import Any, Literal

from meta_harness.inputs.atif.read import Row

ATTACHMENT = re.compile(r"\[(?:input_)?(?:image|file|document|audio|video|blob|uri)(?:_url)?[\]:]")
"""What stands in a message for a file."""
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "gpt", "model"), "agent"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_CALLS = ("tool_call", "tool_use", "function_call")
_RESULTS = ("tool_call_response", "tool_result", "function_call_output")
_THOUGHTS = ("reasoning", "thinking")


@dataclass
class Trace:
    """One trajectory, before it is checked."""

    format: str
    key: str | None
    """Its id in the tool that wrote it. Without one, its content tells it from others."""
    where: str
    """The file, and the place in it."""
    path: str
    steps: list[Row]
    stated: Row = field(default_factory=dict)
    """Columns of `imports`."""
    scores: dict[str, float] = field(default_factory=dict)
    verdict: str | None = None
    """The score that says whether it passed, where the format settles that."""
    person: Any = None
    """What the format has for the end user's identifier."""


@dataclass
class Message:
    role: str
    """`system`, `user`, `agent` or `tool`."""
    text: str = ""
    calls: list[Row] = field(default_factory=list)
    call_id: str = ""
    reasoning: str = field(default="", compare=False)


def parsed(value: Any) -> Any:
    """Tracing tools keep objects and lists as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _first(item: Row, *names: str) -> Any:
    return next((item[name] for name in names if item.get(name) is not None), None)


def _role(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    if item.get("type") in (*_CALLS, *_RESULTS, *_THOUGHTS):  # Items of OpenAI's Responses API.
        return "agent"
    if "role" not in item and not item.keys() & {"content", "value"}:
        return None
    return _ROLES.get(str(_first(item, "role", "from", "type")).lower())


def read_messages(items: Iterable[Any]) -> list[Message]:
    """As OpenAI, Anthropic, OpenTelemetry, Inspect, LangChain or ShareGPT spell them. Raises ValueError."""
    found: list[Message] = []
    for number, item in enumerate(items, 1):
        if not (role := _role(item)):
            raise ValueError(f"message {number} has no role of system, user, assistant or tool")
        message = Message(role, call_id=as_text(item.get("tool_call_id")) * (role == "tool"))
        message.reasoning = as_text(item.get("reasoning_content"))
        is_part = item.get("type") in (*_CALLS, *_RESULTS, *_THOUGHTS)
        results = _read_parts(
            message, [item] if is_part else _first(item, "content", "parts", "value", "refusal")
        )
        calls = parsed(item.get("tool_calls")) or (
            [item["function_call"]] if item.get("function_call") else []
        )
        # LangChain gives a call both as a part and here.
        message.calls = [
            _call(call) for call in (calls if isinstance(calls, list) else [calls])
        ] or message.calls
        if isinstance(error := item.get("error"), dict):
            message.text = f"{message.text}\nError: {error.get('message')}".strip()
        found += results
        if message.text or message.calls or message.reasoning or not results:
            found.append(message)
    return found


def _read_parts(message: Message, content: Any) -> list[Message]:
    """Fills the message in, and returns the results of tools that stood among its parts."""
    texts, results = [], []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _CALLS:
            message.calls.append(_call(part))
        elif kind in _RESULTS:
            result = Message("tool", call_id=as_text(_first(part, "tool_use_id", "call_id", "id")))
            _read_parts(result, _first(part, "response", "result", "content", "output"))
            results.append(result)
        elif kind in _THOUGHTS:
            names = ("summary",) if part.get("redacted") else (kind, "content", "text", "summary")
            _read_parts(thought := Message("agent"), _first(part, *names))
            message.reasoning += thought.text
        elif isinstance(part, dict) and ("text" in part or kind in ("text", "refusal")):
            texts.append(as_text(_first(part, "text", "content", "refusal")))
        elif isinstance(kind, str) and isinstance(content, list) and message.role != "tool":
            texts.append(f"[{part.get('modality') or kind}]")
        else:
            texts.append("[image]" if kind == "image" else as_text(part))
    message.text = "\n".join(texts)
    return results


def _call(call: Any) -> Row:
    if not isinstance(call, dict):
        raise ValueError("a tool call is not an object")
    inner = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = parsed(_first(inner, "arguments", "input", "args")) or {}
    return {
        "tool_call_id": as_text(_first(call, "call_id", "id")),
        "function_name": as_text(_first(inner, "name", "function")),
        # A model may write arguments that are no JSON, and that is evidence too.
        "arguments": arguments if isinstance(arguments, dict) else {"input": arguments},
    }


def messages_in(value: Any) -> list[Message] | None:
    """The messages of a request or a reply. None if it is some other value."""
    match value := parsed(value):
        case {"messages": list(items)} | {"input": list(items)} if items and all(map(_role, items)):
            system = _first(value, "system", "instructions")
            return read_messages([*[{"role": "system", "content": system}] * bool(system), *items])
        case {"choices": [{"message": dict(reply)}, *_]}:
            return read_messages([{"role": "assistant"} | reply])
        case [_, *_] if all(map(_role, value)):
            return read_messages(value)
    return read_messages([value]) if _role(value) else None


def question(messages: list[Message]) -> str | None:
    """The user's message, if there is just one."""
    asked = [message.text for message in messages if message.role == "user"]
    return asked[0] if len(asked) == 1 else None


@dataclass
class Span:
    """A model call, a tool's run or other work. `input` and `output` are as the tool recorded them."""

    id: str
    parent: str | None
    start_s: float
    name: str
    kind: Literal["model", "tool", "other"]
    input: Any = None
    output: Any = None
    error: str | None = None
    model: str | None = None
    call_id: str | None = None
    metrics: Row = field(default_factory=dict)
    """As in ATIF."""


class Conversation:
    """ATIF steps. Each request repeats the messages before it, and a step tells each of them once."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.steps: list[Row] = []
        self._context: list[Message] = []
        self._unanswered: list[tuple[Row, Row]] = []
        """Each call that the model has no result of yet, with its step."""
        for message in messages:
            self.add(message)

    @property
    def answer(self) -> str | None:
        """The agent's last words, if the conversation ends with them."""
        last = self.steps[-1] if self.steps else {}
        return (
            (last["message"] or None) if last.get("source") == "agent" and "tool_calls" not in last else None
        )

    def add(self, message: Message) -> None:
        if message.role == "tool":
            waiting = [each for each in self._unanswered if message.call_id in ("", each[0]["tool_call_id"])]
            if waiting:
                self._unanswered.remove(waiting[0])
                _result(*waiting[0])["content"] = message.text
            else:
                self._step("system", "")["observation"] = {"results": [{"content": message.text}]}
            return
        step = self._step(message.role, message.text)
        if message.reasoning:
            step["reasoning_content"] = message.reasoning
        for place, call in enumerate(message.calls):
            call = call | {"tool_call_id": call["tool_call_id"] or f"call-{len(self.steps)}-{place}"}
            step.setdefault("tool_calls", []).append(call)
            self._unanswered.append((call, step))

    def model_call(self, span: Span) -> None:
        request = messages_in(span.input) or [Message("user", as_text(span.input))] * bool(span.input)
        kept = len(list(takewhile(bool, map(eq, request, self._context))))
        for message in request[kept:]:
            self.add(message)
        reply = messages_in(span.output) or [Message("agent", as_text(span.output))]
        for message in reply:
            self.add(message)
        self._context = request + reply
        self.steps[-1] |= {"metrics": span.metrics, "model_name": span.model}
        if span.error:
            self.steps[-1]["observation"] = {"results": [{"content": f"Error: {span.error}"}]}

    def tool_run(self, span: Span) -> None:
        """Answers the model's call of that tool, or else is a step of its own."""
        open_calls = [(call, step) for call, step in self._unanswered if "content" not in _result(call, step)]
        name, wanted = ("tool_call_id", span.call_id) if span.call_id else ("function_name", span.name)
        found = next((each for each in open_calls if each[0][name] == wanted), None)
        if not found:
            self.add(Message("agent", calls=[_call({"id": span.id, "name": span.name, "input": span.input})]))
            found = self._unanswered.pop()
        _result(*found)["content"] = f"Error: {span.error}" if span.error else as_text(span.output)

    def _step(self, source: str, text: str) -> Row:
        self.steps.append({"step_id": len(self.steps) + 1, "source": source, "message": text})
        return self.steps[-1]


def _result(call: Row, step: Row) -> Row:
    results: list[Row] = step.setdefault("observation", {"results": []})["results"]
    found = next((each for each in results if each.get("source_call_id") == call["tool_call_id"]), None)
    if found is None:
        results.append(found := {"source_call_id": call["tool_call_id"]})
    return found


def from_spans(spans: Iterable[Span], root: Span | None) -> tuple[list[Row], Row]:
    """The steps of one trace, and its columns of `imports`. `root` is the whole run, if it was recorded."""
    ordered = sorted(spans, key=lambda span: span.start_s)
    calls = [span for span in ordered if span.kind == "model"]
    # A framework's span and the client's span inside it are one call, and its tokens count once.
    outer = {span.parent for span in calls if span.input}
    told = {span.id for span in calls if span.input and span.id not in outer}
    conversation = Conversation()
    for span in ordered:
        if span.kind == "tool":
            conversation.tool_run(span)
        elif span.kind == "model" and span.id not in outer and (span.input or span.parent not in told):
            conversation.model_call(span)
    stated: Row = {"model": calls[-1].model, "error": calls[-1].error} if calls else {}
    answer, steps = conversation.answer, conversation.steps
    if root and root.kind != "model":
        request, reply = messages_in(root.input), messages_in(root.output)
        stated["input"] = question(request) if request else as_text(root.input) or None
        answer = (Conversation(reply).answer if reply else as_text(root.output)) or answer
        stated["error"] = root.error or stated.get("error")
        if not told and (root.input or root.output):
            before = Conversation(request or [Message("user", as_text(root.input))]).steps
            steps = [*before, *steps, {"source": "agent", "message": answer or ""}]
            steps = [step | {"step_id": number} for number, step in enumerate(steps, 1)]
    return steps, stated | {"prediction": None if stated.get("error") else answer}
