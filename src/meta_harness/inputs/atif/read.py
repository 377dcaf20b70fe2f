"""Reads ATIF 1.x files into rows of `imports` and `imported_steps`.

Only the fields that we use are checked; others are kept.
"""

import hashlib
import json
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import to_json

from meta_harness.core.validation import problems
from meta_harness.errors import InputError

MAX_FILE_BYTES = 256_000_000
TOO_DEEP = "is nested too deeply. The limit is 200 levels."

Count = Annotated[int, Field(ge=0, le=10**12)]
Amount = Annotated[float, Field(allow_inf_nan=False)]
M = TypeVar("M", bound=BaseModel)

Row = dict[str, Any]
_STEP_COLUMNS = {"source", "reasoning_content", "tool_calls", "observation"}
_USAGE = {"input_tokens": "prompt_tokens", "output_tokens": "completion_tokens", "cost_usd": "cost_usd"}


class Open(BaseModel):
    """A later 1.x version may add fields."""

    model_config = ConfigDict(extra="allow")


class Agent(Open):
    name: str
    version: str
    model_name: str | None = None


class Part(Open):
    type: str
    text: str | None = None
    source: dict[str, Any] | None = None


class ToolCall(Open):
    tool_call_id: str
    function_name: str
    arguments: dict[str, Any]


class Observation(Open):
    results: list[dict[str, Any]]


class Metrics(Open):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    cost_usd: Amount | None = None


class FinalMetrics(Open):
    total_prompt_tokens: Count | None = None
    total_completion_tokens: Count | None = None
    total_cost_usd: Amount | None = None


class AtifStep(Open):
    step_id: int
    source: Literal["system", "user", "agent"]
    message: str | list[Part]
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    observation: Observation | None = None
    metrics: Metrics | None = None

    @property
    def text(self) -> str:
        if isinstance(self.message, str):
            return self.message
        return "\n".join(
            part.text if part.text is not None else f"[{part.type}: {(part.source or {}).get('path')}]"
            for part in self.message
        )


class AtifDocument(Open):
    schema_version: str = "ATIF-v1.8"
    trajectory_id: str | None = None
    agent: Agent
    steps: Annotated[list[AtifStep], Field(min_length=1, fail_fast=True)]
    final_metrics: FinalMetrics | None = None
    extra: dict[str, Any] | None = None
    subagent_trajectories: list["AtifDocument"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_version_1(cls, data: Any) -> Any:
        version = data.get("schema_version", "ATIF-v1.") if isinstance(data, dict) else "ATIF-v1."
        if not str(version).startswith("ATIF-v1."):
            raise ValueError(f"its schema_version is {str(version)[:40]!r}")
        return data

    @model_validator(mode="after")
    def _has_every_step(self) -> Self:
        for number, step in enumerate(self.steps, 1):
            if step.step_id != number:
                raise ValueError(
                    f"step {number} has step_id {step.step_id}, so steps are missing or out of order"
                )
        return self


def read_bytes(path: Path) -> bytes:
    try:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):
            raise InputError(f"{path} is not a regular file.")
        if found.st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the {MAX_FILE_BYTES // 10**6} MB that a file may have.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def canonical(value: Any) -> bytes:
    """JSON that spacing, key order and encoding do not change."""
    # Output that was cut inside a character leaves half a surrogate pair, which Parquet cannot hold.
    return json.dumps(value, ensure_ascii=False, sort_keys=True).encode(errors="replace")


def _checked(value: Any, model: type[M], refusal: str) -> tuple[M, bytes]:
    try:
        return model.model_validate_json(content := canonical(value)), content
    except ValidationError as error:
        raise InputError(f"{refusal}: {problems(error)[0]}.") from None


def read_json(path: Path, model: type[M], what: str) -> tuple[M, bytes]:
    """The checked content, and its canonical bytes."""
    try:
        return _checked(json.loads(read_bytes(path)), model, f"{path} is not {what}")
    except RecursionError:
        raise InputError(f"{path} {TOO_DEEP}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{path} is not one JSON document: {error}.") from None


def read_document(path: Path) -> tuple[AtifDocument, bytes]:
    return read_json(path, AtifDocument, "an ATIF 1.x trajectory")


@dataclass(frozen=True)
class Imported:
    """One trajectory, ready to store."""

    row: Row
    steps: list[Row]
    size: int
    """Bytes of its JSON."""
    has_one_input: bool
    """Whether `input` is all that was asked: it is stated as such, or the user spoke once."""
    is_scores_only: bool = False
    """Whether it only adds to a trajectory that is stored already."""
    person: str | None = None
    """The end user's identifier, if its source states one."""


class _Exported(Open):
    """What `export traces` says of a trial, under `extra`."""

    sample_id: str
    split: str
    score: Amount
    target: str | None = None
    prediction: str | None = None
    error: str | None = None


def read_atif(record: Row, path: Path, where: str) -> Imported:
    document, content = _checked(record, AtifDocument, f"{where} is not an ATIF 1.x trajectory")
    stated: Row = {"format": "atif"}
    try:
        trial = _Exported.model_validate(document.extra)
    except ValidationError:
        # Other programs put what they like there.
        stated["split"] = split if isinstance(split := (document.extra or {}).get("split"), str) else None
    else:
        stated |= trial.model_dump(include={"split", "score", "target", "prediction", "error"})
        stated |= {"task": trial.sample_id, "outcome": outcome_of(trial.score)}
        stated["input"] = next((step.text for step in document.steps if step.source == "user"), None)
    return to_rows(path, {"": document}, [content], stated)


def outcome_of(score: float) -> str:
    return "passed" if score >= 1 else "failed"


def to_rows(
    path: Path, documents: Mapping[str, AtifDocument], contents: list[bytes], stated: Row
) -> Imported:
    """`documents` are the parts of one trajectory, by name. What is `stated` overrules what they say."""
    parts = [part for name, document in documents.items() for part in _parts(name, document)]
    steps = [{"part": name, **_step(step)} for name, document in parts for step in document.steps]
    import_id = hashlib.sha256(b"\n".join(contents)).hexdigest()[:16]
    row: Row = {
        "import_id": import_id,
        "path": str(path.absolute()).encode(errors="replace").decode(),
        "outcome": "unknown",
        "input": next((step["message"] for step in steps if step["source"] == "user"), None),
        "steps": len(steps),
        "detail": _json({name: _dump(each, {"steps", "subagent_trajectories"}) for name, each in parts}),
    }
    if parts:
        agent = parts[0][1].agent
        row |= {"agent": agent.name, "agent_version": agent.version, "model": agent.model_name}
    # Whether a part's totals include the other parts is not defined, so only a lone file's are used.
    totals = parts[0][1].final_metrics if len(documents) == 1 else None
    for column, field in _USAGE.items():
        total = getattr(totals, f"total_{field}", None)
        known = [step[column] for step in steps if step[column] is not None]
        row[column] = sum(known) if total is None and known else total
    row |= {column: value for column, value in stated.items() if value is not None}
    numbered = [{"import_id": import_id, "step": number, **step} for number, step in enumerate(steps)]
    asked = sum(step["source"] == "user" for step in steps)
    return Imported(row, numbered, sum(map(len, contents)), bool(stated.get("input")) or asked == 1)


def _parts(name: str, document: AtifDocument) -> Iterator[tuple[str, AtifDocument]]:
    yield name, document
    for number, inner in enumerate(document.subagent_trajectories or (), 1):
        yield from _parts(f"{name}#{inner.trajectory_id or number}", inner)


def _step(step: AtifStep) -> Row:
    metrics = step.metrics or Metrics()
    return {
        "source": step.source,
        "message": step.text,
        "reasoning": step.reasoning_content,
        "tool_calls": _json([_dump(call) for call in step.tool_calls]) if step.tool_calls else None,
        "observation": _json(_dump(step.observation)) if step.observation else None,
        **{column: getattr(metrics, field) for column, field in _USAGE.items()},
        "detail": _json(
            _dump(step, _STEP_COLUMNS | ({"message"} if isinstance(step.message, str) else set()))
        ),
    }


def _dump(model: Open, without: set[str] | None = None) -> Row:
    return model.model_dump(exclude=without, exclude_unset=True)


def _json(value: Any) -> str:
    return to_json(value, inf_nan_mode="null").decode()
