"""Any task, with the workspace's own scorer and tools. Here is what a scorer is given, and may return."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import orjson

from meta_harness.core.metrics import COST_METRICS, stored_name
from meta_harness.domains.custom.code import CodeResult as CodeResult
from meta_harness.domains.custom.code import run_code as run_code

OWN_METRICS = frozenset({"accuracy", *COST_METRICS})
MAX_FEEDBACK_CHARS = 10_000
_MAX_METRICS = 100
_MAX_SIGNATURES = 5
_MAX_GROUPS = 50
_SIGNATURE_CHARS = 160
_VALUES = re.compile(r"""\B'.*?'\B|".*?"|(?:\B-)?\b\d(?:[\w.,]*\w)?""")


class ToolError(Exception):
    """A tool raises this to refuse its arguments. The harness gets the message, as a RequestError."""


@dataclass(frozen=True)
class Case:
    """A sample, as a scorer sees it."""

    input: str
    label: str | None = None
    """The label cell as text, or None where the row has none."""
    columns: dict[str, str] = field(default_factory=dict)
    """Every column of the row, as text. Lists and objects are JSON."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """What the harness called in this trial, in order: `name`, `arguments`, and `result` or `error`."""
    transcript: list[dict[str, str]] = field(default_factory=list)
    """A conversation's messages, each with its `role` (`user` or `assistant`) and `content`."""
    environment: Any = None
    """This trial's instance of `[custom] environment`, as the candidate left it."""
    retrieved: list[dict[str, str]] = field(default_factory=list)
    """The `source` and `text` of what the model was shown of the `[corpus]` folder's documents."""
    files: dict[str, str] = field(default_factory=dict, repr=False)
    """The input's images and PDFs: for each reference, the path of the store's copy, for reading."""

    def read_file(self, reference: str) -> bytes:
        """The bytes of an image or a PDF of the input, given the `[file:…]` that stands for it."""
        if reference not in self.files:
            raise ToolError(f"{reference[:100]!r} is no reference to a file of this sample.")
        return Path(self.files[reference]).read_bytes()

    @property
    def expected(self) -> Any:
        """The label as a JSON value where it reads as one, and otherwise as it is."""
        return parsed(self.label)


def parsed(value: Any) -> Any:
    """The JSON value that a text spells. Anything else comes back as it is."""
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        return value


def answer_of(output: Any) -> Any:
    """The value of `answer`, where that is an output's only key; otherwise the whole output."""
    return output["answer"] if isinstance(output, dict) and output.keys() == {"answer"} else output


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


@dataclass(frozen=True)
class ScorerVerdict:
    score: float
    feedback: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    group: str | None = None
    """Names the failure groups, one a line, where the feedback varies too much to group by."""

    def signatures(self) -> list[str]:
        """Each line of the feedback without its numbers and quotations, so that like failures group."""
        lines = [line.strip() for line in (self.group or self.feedback).splitlines() if line.strip()]
        if self.group:
            return [line[:_SIGNATURE_CHARS] for line in lines[:_MAX_GROUPS]]
        return [_VALUES.sub("…", line[:1000])[:_SIGNATURE_CHARS] for line in lines[:_MAX_SIGNATURES]]


def read_verdict(returned: Any) -> ScorerVerdict:
    """Takes a number, or a dict of `score`, `metrics` and `feedback`. Raises ValueError otherwise."""
    parts = returned if isinstance(returned, Mapping) else {"score": returned}
    if "score" not in parts or not parts.keys() <= {"score", "metrics", "feedback"}:
        raise ValueError(
            f"the keys {list(parts)[:10]}; give `score`, and optionally `metrics` and `feedback`"
        )
    feedback, metrics = parts.get("feedback") or "", parts.get("metrics") or {}
    if not isinstance(feedback, str):
        raise ValueError(f"`feedback` of type {type(feedback).__name__}; give a text")
    if not isinstance(metrics, Mapping) or len(metrics) > _MAX_METRICS:
        raise ValueError(f"`metrics` that are not a dict of at most {_MAX_METRICS} numbers")
    for name in metrics:
        if not isinstance(name, str) or name in OWN_METRICS:
            raise ValueError(
                f"a metric named {name!r}; give a text other than {', '.join(sorted(OWN_METRICS))}"
            )
    return ScorerVerdict(
        _fraction(parts["score"], "the score"),
        feedback[:MAX_FEEDBACK_CHARS].encode(errors="replace").decode(),
        {stored_name(name): _fraction(value, f"the metric `{name}`") for name, value in metrics.items()},
    )


def _fraction(value: Any, what: str) -> float:
    # NumPy's booleans are not Real.
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, Real) or number < 0 or not number <= 1:
        raise ValueError(f"{repr(value)[:80]} as {what}; give a number from 0 to 1")
    return float(number)
