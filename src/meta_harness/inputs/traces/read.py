"""Finds the trajectories under some paths, knows their formats by content, and makes rows of them."""

import gzip
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from meta_harness.core.validation import problems
from meta_harness.errors import InputError
from meta_harness.inputs.atif.read import (
    MAX_FILE_BYTES,
    TOO_DEEP,
    Agent,
    Amount,
    AtifDocument,
    AtifStep,
    Count,
    Imported,
    Row,
    canonical,
    read_atif,
    read_bytes,
    to_rows,
)
from meta_harness.inputs.traces import inspect_ai
from meta_harness.inputs.traces.chat import is_chat, read_chat
from meta_harness.inputs.traces.conversation import Trace
from meta_harness.inputs.traces.harbor import is_trial, read_trial
from meta_harness.inputs.traces.langfuse import Langfuse
from meta_harness.inputs.traces.otel import OpenTelemetry
from meta_harness.store.people import person_of

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".eval")
_INSPECT_LISTS = ("logs.json", "eval-set.json")
_MOST_FAULTS = 20
"""After so many, the rest of a file is not read."""
_NEXT_VALUE = re.compile(r"\S")
_NEXT_RECORD = re.compile(r"^\{", re.MULTILINE)
_LIST_OF_RECORDS = re.compile(r"\[\s*\{")
_NO_MESSAGES = {
    "otel": "Set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT, and import the logs too",
    "langfuse": "Export the observations with their input and output",
}


class _Stated(BaseModel):
    agent: str | None = None
    agent_version: str | None = None
    model: str | None = None
    task: str | None = None
    split: str | None = None
    input: str | None = None
    target: str | None = None
    prediction: str | None = None
    error: str | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cost_usd: Amount | None = None


class _Checked(BaseModel):
    steps: list[AtifStep]
    stated: _Stated
    scores: dict[str, Amount]


class TraceReader:
    """Reads once. What cannot be read is noted in `refused`, and stops nothing else.

    `score` names the score that decides an outcome: at `pass_at` or above, a trajectory passed.
    `outcome` is for those that are left without one.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        outcome: str | None = None,
        score: str | None = None,
        pass_at: float | None = None,
    ) -> None:
        self._sources = [source for path in paths for source in _sources(path)]
        self._outcome, self._score, self._pass_at = outcome, score, pass_at
        self._gatherers = (OpenTelemetry(), Langfuse())
        self._without_messages: Counter[tuple[str, str]] = Counter()
        self.refused: list[str] = []
        self.score_names: set[str] = set()
        self.incomplete: dict[str, list[Path]] = {}
        """Harbor trials that were read, by what they lack."""

    def __iter__(self) -> Iterator[Imported]:
        for each in self._read():
            if self._outcome and each.row["outcome"] == "unknown" and not each.is_scores_only:
                each.row["outcome"] = self._outcome
            yield each

    def _read(self) -> Iterator[Imported]:
        count = 0
        for source in self._sources:
            with self._refusing(str(source)):
                for each in [self._trial(source)] if source.is_dir() else self._file(source):
                    count += 1
                    yield each
        for gatherer in self._gatherers:
            for key, path in gatherer.places().items():
                count += 1
                with self._refusing(where := f"{path}, trace {key[:40]}"):
                    yield from self._rows(gatherer.trace(key, where))
        for (path, format), lost in self._without_messages.items():
            self.refused.append(f"{path}: {lost:,} of its traces hold no messages. {_NO_MESSAGES[format]}.")
        if not (count or self.refused):
            self.refused.append(
                f"{self._sources[0]} holds no trajectory, and no span with `gen_ai` attributes."
            )

    @contextmanager
    def _refusing(self, where: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.refused.append(str(error))
        except OSError as error:
            self.refused.append(f"Cannot read {where}: {error.strerror or error}.")
        except RecursionError:
            self.refused.append(f"{where} {TOO_DEEP}")
        except ValidationError as error:
            self.refused.append(f"{where}: {problems(error)[0]}.")
        except (ValueError, OverflowError) as error:
            self.refused.append(f"{where}: {error}.")

    def _trial(self, folder: Path) -> Imported:
        trial = read_trial(folder)
        if trial.missing:
            self.incomplete.setdefault(trial.missing, []).append(folder)
        row = trial.imported.row
        self.score_names |= trial.rewards.keys()
        if self._score and self._score in trial.rewards:
            row |= self._verdict(str(folder), self._score, trial.rewards[self._score])
        elif self._pass_at is not None and "score" in row:
            row |= self._verdict(str(folder), "reward", row["score"])
        return trial.imported

    def _file(self, path: Path) -> Iterator[Imported]:
        if _start(path) == b"PK\3\4":
            members = inspect_ai.archive_members(path)
            header = inspect_ai.Header.model_validate(json.loads(next(members)[1]))
            for name, data in members:
                with self._refusing(where := f"{path}, {name}"):
                    yield from self._rows(inspect_ai.read_sample(header, json.loads(data), str(path), where))
            return
        before = len(self.refused)
        for where, value in self._values(path):
            for place, record in _records(where, value):
                if len(self.refused) - before >= _MOST_FAULTS:
                    raise InputError(f"{place} and the rest were not read, after {_MOST_FAULTS} faults.")
                with self._refusing(place):
                    yield from self._record(record, path, place)

    def _values(self, path: Path) -> Iterator[tuple[str, Any]]:
        """JSON values that follow one another, each on a line or over many."""
        text, decoder = _text(path), json.JSONDecoder()
        found, line, counted, faults = _NEXT_VALUE.search(text), 1, 0, 0
        if not found:
            raise InputError(f"{path} is empty.")
        while found:
            line, counted = line + text.count("\n", counted, found.start()), found.start()
            try:
                value, end = decoder.raw_decode(text, found.start())
            except json.JSONDecodeError as error:
                fault = f"{path}, line {line} is not JSON: {error}."
                found, faults = _NEXT_RECORD.search(text, counted + 1), faults + 1
                if _LIST_OF_RECORDS.match(text, counted) or not found or faults == _MOST_FAULTS:
                    raise InputError(fault + " The rest was not read." * bool(found)) from None
                self.refused.append(fault)
                continue
            found = _NEXT_VALUE.search(text, end)
            yield f"{path}, line {line}" if found or line > 1 else str(path), value

    def _record(self, record: Any, path: Path, where: str) -> Iterator[Imported]:
        if not isinstance(record, dict):
            raise InputError(f"{where} is not a JSON object. Export the traces as JSON or JSON Lines.")
        if str(record.get("schema_version")).startswith("ATIF") or {"agent", "steps"} <= record.keys():
            yield read_atif(record, path, where)
        elif inspect_ai.is_log(record):
            header = inspect_ai.Header.model_validate(record)
            if not (isinstance(samples := record.get("samples"), list) and samples):
                raise InputError(f"{where} is a log of Inspect without its samples.")
            for number, sample in enumerate(samples, 1):
                with self._refusing(place := f"{where}, sample {number}"):
                    yield from self._rows(inspect_ai.read_sample(header, sample, str(path), place))
        elif is_chat(record):
            yield from self._rows(read_chat(record, str(path), where))
        elif gatherer := next((each for each in self._gatherers if each.takes(record)), None):
            gatherer.add(record, str(path))
        else:
            keys = ", ".join(ascii(key[:30]) for key in list(record)[:5]) or "none"
            raise InputError(
                f"{where} is not ATIF, a chat with `messages`, or an export of OpenTelemetry, Langfuse or "
                f"Inspect. Its keys: {keys}."
            )

    def _rows(self, trace: Trace) -> Iterator[Imported]:
        is_scores_only = not trace.steps and bool(trace.scores or trace.stated.get("target"))
        has_content = any(step["message"] or "tool_calls" in step for step in trace.steps)
        if not (has_content or is_scores_only) and trace.format in _NO_MESSAGES:
            self._without_messages[trace.path, trace.format] += 1
            return
        content = canonical({"steps": trace.steps, "stated": trace.stated, "scores": trace.scores})
        checked = _Checked.model_validate_json(content)
        stated = checked.stated.model_dump() | self._judged(trace, checked.scores) | {"format": trace.format}
        agent = Agent(name=checked.stated.agent or trace.format, version=checked.stated.agent_version or "")
        extra = {"scores": checked.scores, "id": trace.key and trace.key.encode(errors="replace").decode()}
        document = AtifDocument.model_construct(agent=agent, steps=checked.steps, extra=extra)
        identity = canonical([trace.format, trace.key]) if trace.key else content
        rows = to_rows(Path(trace.path), {"": document}, [identity], stated)
        rows = replace(rows, size=len(content), is_scores_only=is_scores_only)
        # Logs put what they like there, which is no reason to refuse the trace.
        with suppress(InputError):
            rows = replace(rows, person=person_of(trace.person))
        yield rows

    def _judged(self, trace: Trace, scores: dict[str, float]) -> Row:
        """No score is taken for a verdict by guessing: it might count faults, or seconds."""
        self.score_names |= scores.keys()
        name = self._score or trace.verdict
        if name is None or name not in scores:
            return {}
        return self._verdict(trace.where, name, scores[name])

    def _verdict(self, where: str, name: str, score: float) -> Row:
        if self._pass_at is None and not 0 <= score <= 1:
            raise InputError(f"{where}: its score {name!r} is {score:g}. Say what passes with --pass-at.")
        passed = score >= (1 if self._pass_at is None else self._pass_at)
        return {"score": score, "outcome": "passed" if passed else "failed"}


def _records(where: str, value: Any) -> Iterator[tuple[str, Any]]:
    match value:
        case [{"role": _}, *_]:
            yield where, {"messages": value}
        case list(items) | {"data": list(items), "meta": _}:
            yield from ((f"{where}, item {number}", item) for number, item in enumerate(items, 1))
        case _:
            yield where, value


def _start(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file.")
    with path.open("rb") as file:
        return file.read(4)


def _text(path: Path) -> str:
    if _start(path).startswith(b"\x1f\x8b"):
        try:
            with gzip.open(path) as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except (EOFError, zlib.error) as error:
            raise InputError(f"{path} is a damaged archive: {error}.") from None
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} unpacks to more than {MAX_FILE_BYTES // 10**6} MB. Split it.")
    else:
        data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not Unicode text. Save it as JSON in UTF-8.") from None


def _sources(path: Path) -> list[Path]:
    """Files, and folders of Harbor trials."""
    if not os.path.lexists(path):
        raise InputError(f"There is no {path}.")
    found = list(_walk(path)) if path.is_dir() else [path]
    if not found:
        raise InputError(f"{path} holds no Harbor trial, and no file that ends in {', '.join(_SUFFIXES)}.")
    return found


def _walk(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    for name, folders, files in os.walk(top, onerror=refuse):
        folder = Path(name)
        folders[:] = sorted(inner for inner in folders if not inner.startswith("."))
        if is_trial(folder):
            folders.clear()
            yield folder
        # A job's own JSON files are no trajectories.
        elif "job.log" not in files and not (
            "result.json" in files and any(is_trial(folder / f) for f in folders)
        ):
            lists = _INSPECT_LISTS if any(f.endswith(".eval") for f in files) else ()
            wanted = (f for f in sorted(files) if f.lower().removesuffix(".gz").endswith(_SUFFIXES))
            yield from (folder / f for f in wanted if f[0] != "." and f not in lists)
