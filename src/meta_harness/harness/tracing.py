"""Turns what a harness does into steps."""

import json
import reprlib
import traceback
from collections.abc import Callable, Iterator, Sized
from time import perf_counter
from typing import Any

from meta_harness.harness import wire

STAGES = ("retrieve", "build_context", "parse_output")
FILENAME = "harness.py"
_encode = json.JSONEncoder(ensure_ascii=False, default=repr, allow_nan=False).encode


class ReportedError(Exception):
    """A failure that another process has described. Its arguments are the status, error, site and stack."""

    def __init__(self, status: str, error: str, site: str | None = None, stack: str | None = None) -> None:
        super().__init__(status, wire.clip(error), site, stack and wire.clip(stack))


class Trace:
    """The steps that the host has not been sent yet."""

    def __init__(self) -> None:
        self.steps: list[tuple[str, str | bool | None, Any, float]] = []
        self.retrieving = 0
        """Calls of `retrieve` under way."""
        self.begin()

    def begin(self, query: Any = None) -> None:
        self._query = query
        # The host enforces the limits. One step past them lets it see that it must say so.
        self.room = wire.MAX_STEPS + 1
        self._chars = 0

    def add(self, kind: str, given: str | None, made: Any, duration_s: float = 0.0) -> None:
        if self.room > 0:
            self.room -= 1
            sent = wire.QUERY if given and given is self._query else given
            self.steps.append((kind, sent, made, round(duration_s, 6)))
            size = sum(len(row[0]) for row in made) if type(made) is list else len(made or "")
            self._chars += size + len(given or "")
            if self._chars > wire.MAX_TRACE_CHARS:
                self.room = 0

    def stage(self, kind: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """The method, adding a step whenever it is called."""
        show = _documents if kind == "retrieve" else describe

        def traced(*args: Any, **kwargs: Any) -> Any:
            if self.room <= 0:
                return method(*args, **kwargs)
            given = describe(args[0] if args else kwargs.get("query", kwargs.get("raw")))
            started = perf_counter()
            self.retrieving += kind == "retrieve"
            try:
                result = method(*args, **kwargs)
                if kind == "retrieve" and isinstance(result, Iterator):
                    result = list(result)
            except BaseException:
                self.add(kind, given, None, perf_counter() - started)
                raise
            finally:
                self.retrieving -= kind == "retrieve"
            duration_s = perf_counter() - started
            self.add(kind, given, show(result), duration_s)
            return result

        return traced


def describe(value: Any) -> str:
    """Any value as bounded text: itself, else JSON, else its outline."""
    if isinstance(value, str):
        return wire.clip(value)
    try:
        return wire.clip(_encode(value))
    except Exception:
        return _outline(value)


def _outline(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except Exception:
        return type(value).__name__


def _documents(retrieved: Any) -> list[list[Any]]:
    """Text, label, score and id of each. Tracing never fails a harness that returns something else."""
    if not isinstance(retrieved, list | tuple):
        retrieved = [] if retrieved is None else [retrieved]
    retrieved = retrieved[: wire.MAX_DOCUMENTS]
    share = wire.MAX_STEP_CHARS // (len(retrieved) or 1)
    rows = []
    for found in retrieved:
        text = found.text if hasattr(found, "text") else getattr(found, "input", found)
        label, score, name = (getattr(found, key, None) for key in ("label", "score", "id"))
        finite = isinstance(score, int | float) and abs(score) < 1e300
        rows.append(
            [
                wire.clip(describe(text), share),
                None if label is None else wire.clip(describe(label), 1000),
                float(score or 0) if finite else None,
                None if name is None else wire.clip(describe(name), 200),
            ]
        )
    return rows


def attributes(harness: object) -> dict[str, str]:
    """A line on what each attribute holds."""
    summaries = {}
    for name, value in list(vars(harness).items())[:200]:
        if name not in STAGES:
            summaries[name] = wire.clip(_summary(value), 200)
    return summaries


def _summary(value: Any) -> str:
    if value is None or isinstance(value, int | float | str):
        return _outline(value)
    try:
        return f"{type(value).__name__} of {len(value)}" if isinstance(value, Sized) else type(value).__name__
    except Exception:
        return type(value).__name__


def state_change(before: dict[str, str], after: dict[str, str]) -> str:
    changed = {
        name: {"from": before.get(name), "to": after.get(name)}
        for name in before | after
        if before.get(name) != after.get(name)
    }
    return describe({"attributes": after, "changed": changed})


def report(error: BaseException, folder: str = "") -> tuple[str, str | None, str]:
    """The error in one line, its site in the candidate's code, and its traceback.

    `folder` holds the candidate's files. It differs from run to run, so paths are given relative to it.
    """
    details = traceback.TracebackException.from_exception(error, lookup_lines=False)
    details.stack = _without_runtime(details.stack)
    frames = [(frame.filename, frame.name, frame.lineno) for frame in details.stack]
    if isinstance(error, SyntaxError):
        frames.append((str(error.filename), "<module>", error.lineno))
    message = str(details)
    line = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return _shown(line, folder), _site(frames, folder), _shown("".join(details.format()), folder)


def report_stack(stack: traceback.StackSummary, folder: str = "") -> tuple[str | None, str]:
    """The site and the traceback of code that is still running."""
    stack = _without_runtime(stack)
    site = _site([(frame.filename, frame.name, frame.lineno) for frame in stack], folder)
    return site, _shown("Stopped at (most recent call last):\n" + "".join(stack.format()), folder)


def _shown(text: str, folder: str) -> str:
    return wire.clip(text.replace(f"{folder}/", "") if folder else text)


def _without_runtime(stack: traceback.StackSummary) -> traceback.StackSummary:
    hidden = {
        f"meta_harness/harness/{name}.py"
        for name in (
            "app",
            "boot",
            "entry",
            "link",
            "processes",
            "seeding",
            "supervisor",
            "tracing",
            "worker",
        )
    } | {"<string>"}
    return traceback.StackSummary.from_list([frame for frame in stack if frame.filename not in hidden])


def _site(frames: list[tuple[str, str, int | None]], folder: str) -> str | None:
    for file, function, line in reversed(frames):
        if file == FILENAME:
            return f"{function}:{line}"
        if folder and file.startswith(f"{folder}/"):
            return f"{file.removeprefix(f'{folder}/')}:{function}:{line}"
    return None
