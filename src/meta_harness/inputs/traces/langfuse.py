"""Langfuse's traces, observations and scores, from its UI, its API or blob storage, joined by trace id."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from statistics import fmean
from typing import Any, Literal

from pydantic import AliasChoices, ConfigDict, Field
from pydantic.alias_generators import to_camel

from meta_harness.inputs.atif.read import Amount, Count, Open, Row
from meta_harness.inputs.traces.conversation import Span, Trace, as_text, from_spans, messages_in, parsed

_KINDS: dict[str, Literal["model", "tool"]] = {"GENERATION": "model", "TOOL": "tool", "RETRIEVER": "tool"}


class _Record(Open):
    """The UI and the API write camelCase, and blob storage snake_case."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)

    id: str
    name: str | None = None
    user_id: Any = None

    def score_columns(self) -> dict[str, float]:
        """The UI gives each score a column, with a list of its values."""
        return {
            name: fmean(values)
            for name, values in (self.model_extra or {}).items()
            if isinstance(values, list) and values and all(type(each) in (int, float) for each in values)
        }


class _Observation(_Record):
    trace_id: str
    type: str
    start_time: datetime
    parent_observation_id: str | None = None
    is_root_observation: bool | None = None
    trace_name: str | None = None
    level: str | None = None
    status_message: str | None = None
    input: Any = None
    output: Any = None
    model: str | None = Field(
        None, validation_alias=AliasChoices("model", "providedModelName", "provided_model_name")
    )
    usage_details: dict[str, Count | None] | None = None
    cost_details: dict[str, Amount | None] | None = None
    total_cost: Amount | None = None

    def span(self) -> Span:
        def tokens(side: str) -> int | None:
            """Kinds such as `input_cached_tokens` are counted beside `input`, not within it."""
            counts = [count or 0 for kind, count in (self.usage_details or {}).items() if side in kind]
            return sum(counts) if counts else None

        metrics = {"prompt_tokens": tokens("input"), "completion_tokens": tokens("output")}
        return Span(
            self.id,
            self.parent_observation_id,
            _seconds(self.start_time),
            self.name or "",
            _KINDS.get(self.type, "other"),
            _argument(self.input),
            self.output,
            (self.status_message or "ERROR") if self.level == "ERROR" else None,
            self.model or None,
            metrics=metrics | {"cost_usd": (self.cost_details or {}).get("total", self.total_cost)},
        )


class _Subject(Open):
    kind: str
    id: str
    trace_id: str | None = Field(None, alias="traceId")


class _Score(_Record):
    name: str
    data_type: str
    timestamp: datetime
    value: bool | Amount | str | None = None
    string_value: str | None = None
    source: str | None = None
    trace_id: str | None = None
    observation_id: str | None = None
    subject: _Subject | None = None


class _Trace(_Record):
    input: Any = None
    output: Any = None
    observations: list[Any] = []
    scores: Any = None


@dataclass
class _Parts:
    path: str
    trace: _Trace | None = None
    observations: dict[str, _Observation] = field(default_factory=dict)
    scores: dict[str, _Score] = field(default_factory=dict)


def _seconds(time: datetime) -> float:
    """Blob storage has UTC, and does not say so."""
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _argument(value: Any) -> Any:
    """`@observe` records a function's arguments. A lone one is the input itself."""
    match parsed(value):
        case {"args": [only], "kwargs": dict(named)} if not named:
            return only
        case {"args": [], "kwargs": dict(named)}:
            return next(iter(named.values())) if len(named) == 1 else named
    return value


def _kind(record: Row) -> str | None:
    keys = {key.replace("_", "").lower() for key in record}
    if isinstance(record.get("trace"), dict) and "observations" in keys:
        return "download"
    if {"id", "traceid", "type", "starttime"} <= keys:
        return "observation"
    if {"id", "name", "datatype"} <= keys:
        return "score"
    return "trace" if {"id", "timestamp", "tags"} <= keys else None


class Langfuse:
    """Gathers records from any number of files."""

    def __init__(self) -> None:
        self._parts: dict[str, _Parts] = {}

    @staticmethod
    def takes(record: Row) -> bool:
        return _kind(record) is not None

    def add(self, record: Row, path: str) -> None:
        def parts(trace_id: str) -> _Parts:
            return self._parts.setdefault(trace_id, _Parts(path))

        match _kind(record):
            case "download":
                self.add(record["trace"] | {"observations": record["observations"]}, path)
            case "observation":
                observation = _Observation.model_validate(record)
                parts(observation.trace_id).observations[observation.id] = observation
            case "score":
                score = _Score.model_validate(record)
                if subject := score.subject:
                    score.trace_id = subject.id if subject.kind == "trace" else subject.trace_id
                    score.observation_id = subject.id if subject.kind == "observation" else None
                if score.trace_id:  # Others are about a session or an experiment.
                    parts(score.trace_id).scores[score.id] = score
            case _:
                trace = _Trace.model_validate(record)
                parts(trace.id).trace = trace
                # A list of traces has only the ids of these.
                for inner in (*trace.observations, *(trace.scores if isinstance(trace.scores, list) else ())):
                    if isinstance(inner, dict):
                        self.add({"traceId": trace.id} | inner, path)

    def places(self) -> dict[str, str]:
        """The first file of each trace, by its id."""
        return {key: parts.path for key, parts in self._parts.items()}

    def trace(self, key: str, where: str) -> Trace:
        """It has no steps if the files held only its scores."""
        parts = self._parts.pop(key)
        seen = parts.observations.values()
        tops = [each for each in seen if each.is_root_observation or not each.parent_observation_id]
        top = tops[0] if len(tops) == 1 else None
        root = top.span() if top else None
        if (own := parts.trace) and (own.input or own.output):
            root = Span(
                "", None, 0, "", "other", _argument(own.input), own.output, root.error if root else None
            )
        steps, stated = from_spans([each.span() for each in seen], root)
        stated["agent"] = (own and own.name) or (top and (top.trace_name or top.name)) or None
        values, whole = defaultdict(list), (None, "", top and top.id)
        for score in sorted(parts.scores.values(), key=lambda score: _seconds(score.timestamp)):
            if score.data_type in ("NUMERIC", "BOOLEAN") and score.value is not None:
                values[score.name].append(float(score.value))
            # A correction of an inner call is no answer to the whole trace, and a judge's is unreviewed.
            elif score.data_type == "CORRECTION" and score.source != "EVAL" and score.observation_id in whole:
                text = score.value if isinstance(score.value, str) else score.string_value
                reply = messages_in(text)
                stated["target"] = (reply[-1].text if reply else as_text(text)) or None
        columns = {
            name: value for each in (*seen, own) if each for name, value in each.score_columns().items()
        }
        scores = columns | {name: fmean(each) for name, each in values.items()}
        person = next((each.user_id for each in (own, *seen) if each and each.user_id), None)
        return Trace("langfuse", key, where, parts.path, steps, stated, scores, person=person)
