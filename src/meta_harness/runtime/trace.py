"""Checks and bounds what the sandbox reports, before the host records it."""

from collections.abc import Callable
from typing import Any

import orjson

from meta_harness.harness import wire
from meta_harness.records import Step

_KINDS = ("retrieve", "build_context", "parse_output", "state")
_STREAMS = {wire.STDOUT: "stdout", wire.STDERR: "stderr"}


class RecordingError(Exception):
    """Keeps a failure of the host's own from passing for a malformed message."""


class Recorder:
    """The steps of one execution. Raises ValueError or TypeError at a malformed one."""

    def __init__(self, record: Callable[[Step], None]) -> None:
        self.query: Any = None
        """What a step means by `wire.QUERY`."""
        self._keep = record
        self._steps = 0
        self._chars = 0
        self._full = False
        self._closed: set[str] = set()
        self._printed = dict.fromkeys(_STREAMS, 0)
        self._unrecorded: dict[int, bytes] = {}

    def reported(self, steps: list[Any]) -> None:
        for kind, given, made, duration_s in steps:
            if self._full:
                break
            if kind not in _KINDS or not 0 <= duration_s < 1e9:
                raise ValueError("not a step")
            output = _documents(made) if kind == "retrieve" else text(made)
            given = text(self.query if given is wire.QUERY else given)
            self._steps += 1
            self._chars += len(given or "") + len(output or "")
            if self._steps > wire.MAX_STEPS or self._chars > wire.MAX_TRACE_CHARS:
                self._full = True
                limits = f"{wire.MAX_STEPS} steps or {wire.MAX_TRACE_CHARS} characters"
                self._record(Step("state", "trace", f"[truncated: the trace is past {limits}]"))
            else:
                self._record(Step(kind, given, output, float(duration_s)))

    def summary(self, job: Any, state: Any) -> None:
        self._record_once(Step("state", line(job), text(state)))

    def traceback(self, stack: Any) -> None:
        if stack is not None:
            self._record_once(Step("traceback", None, text(stack)))

    def _record(self, step: Step) -> None:
        try:
            self._keep(step)
        except Exception as error:
            raise RecordingError from error

    def _record_once(self, step: Step) -> None:
        """For the closing steps, which even a full trace has room for."""
        if step.kind not in self._closed:
            self._closed.add(step.kind)
            self.flush()
            self._record(step)

    def printed(self, stream: int, data: bytes) -> None:
        room = wire.MAX_OUTPUT_BYTES - self._printed[stream]
        if room < 0:
            return
        self._printed[stream] += len(data)
        if len(data) > room:
            data = data[:room] + b"\n[truncated at %d bytes]\n" % wire.MAX_OUTPUT_BYTES
        self._unrecorded[stream] = self._unrecorded.get(stream, b"") + data

    def flush(self) -> None:
        """Records what was printed since the last time, as one step a stream."""
        if self._unrecorded:
            printed, self._unrecorded = self._unrecorded, {}
            for stream, data in sorted(printed.items()):
                self._record(Step(_STREAMS[stream], None, data.decode(errors="replace")))


def text(value: Any, limit: int = wire.MAX_STEP_CHARS) -> str | None:
    if value is None:
        return None
    if type(value) is not str:
        raise TypeError("not text")
    return wire.clip(value, limit)


def line(value: Any) -> str | None:
    """Untrusted text as one short line."""
    return " ".join((text(value, 500) or "").split()) or None


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(wire.MAX_DEPTH):
        level = [
            item
            for container in level
            if type(container) in (dict, list)
            for item in (container.values() if type(container) is dict else container)
        ]
        if not level:
            return False
    return True


def _documents(rows: Any) -> str:
    documents = [
        {
            "text": text(body),
            "label": text(label),
            "score": score if type(score) is float else None,
            "id": text(name),
        }
        for body, label, score, name in (rows or ())[: wire.MAX_DOCUMENTS]
    ]
    return orjson.dumps(documents).decode()
