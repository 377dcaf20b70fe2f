"""Turns ATIF documents into rows of `imports` and `imported_steps`."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from meta_harness.inputs.atif.document import Amount, AtifDocument, AtifStep, Metrics, Open, read_document

Row = dict[str, Any]
_STEP_COLUMNS = {"source", "reasoning_content", "tool_calls", "observation"}
_USAGE = {"input_tokens": "prompt_tokens", "output_tokens": "completion_tokens", "cost_usd": "cost_usd"}


@dataclass(frozen=True)
class Imported:
    """One trajectory, ready to store."""

    row: Row
    steps: list[Row]
    size: int
    """Bytes of its JSON."""


class _Exported(Open):
    """What `export traces` says of a trial, under `extra`."""

    sample_id: str
    split: str
    score: Amount
    target: str | None = None
    prediction: str | None = None
    error: str | None = None


def read_atif(path: Path) -> Imported:
    document, content = read_document(path)
    stated: Row = {"format": "atif"}
    try:
        trial = _Exported.model_validate(document.extra)
    except ValidationError:
        # Other programs put what they like there.
        stated["split"] = split if isinstance(split := (document.extra or {}).get("split"), str) else None
    else:
        stated |= trial.model_dump(include={"split", "score", "target", "prediction", "error"})
        stated |= {"task": trial.sample_id, "outcome": outcome_of(trial.score)}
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
    return Imported(row, numbered, sum(map(len, contents)))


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
