"""The frozen records that pass between the parts."""

import hashlib
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from typing import Any, Literal, NamedTuple

import orjson

from meta_harness.core.text import fold

Status = Literal["ok", "error", "timeout", "oom", "invalid_output"]
MAIN_DATASET = "main"
OPEN_SPLITS = ("train", "search")
"""The splits that are not held out."""
REVISION = 2
"""Raise it when a change to meta-harness itself can change a score. Stored trials then stop being current."""
SETUP_PREFIX = f"r{REVISION}-"


def digest(*parts: Any, length: int = 16) -> str:
    """A stable hexadecimal identity for JSON-like values."""
    return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:length]


def input_key(text: str) -> str:
    """The same for inputs that count as the same."""
    return digest(fold(text))


LazyText = str | Callable[[], str]
"""A text, or a function that fetches it."""


class _Input:
    """A field that is given a `LazyText`, and reads as a text."""

    def __get__(self, sample: "Sample", _: type | None = None) -> str:
        # On the class this raises AttributeError, which tells `dataclass` that there is no default.
        text: LazyText = sample._input  # type: ignore[attr-defined]
        return text if isinstance(text, str) else text()

    def __set__(self, sample: "Sample", text: LazyText) -> None:
        object.__setattr__(sample, "_input", text)


@dataclass(frozen=True)
class Sample:
    """One row of a dataset. `targets` holds each right label; `target` is the same as one text.

    The `input` of a large file's row is on disk, and is read at each use.
    """

    __slots__ = ("_input", "dataset", "sample_id", "split", "target", "targets")

    sample_id: str
    dataset: str
    split: str
    input: _Input = _Input()
    target: str  # type: ignore[misc]
    targets: tuple[str, ...]  # type: ignore[misc]

    def __reduce__(self) -> tuple[type["Sample"], tuple[Any, ...]]:
        return Sample, astuple(self)


@dataclass(frozen=True, slots=True)
class Candidate:
    """One harness, and where it came from."""

    name: str
    source: str
    parent: str | None = None
    """A name, or `NAME@VERSION` where the name means another source by now."""
    hypothesis: str = ""
    origin: str = "user"
    """`seed`, `control`, `user`, or the kind of proposer that wrote it."""
    iteration: int = 0
    predicate: str | None = None
    """A Python expression over `text` that says which inputs the change applies to."""

    @property
    def version(self) -> str:
        return digest(self.source)


OWNER_ONLY_KINDS = ("phase", "log")
"""Steps whose output may quote what grades a sample. A proposer is shown them without it."""


class Step(NamedTuple):
    """One traced event in a trial."""

    kind: str
    input: str | None = None
    output: str | None = None
    duration_s: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0.0
    cached: bool = False
    detail: str | None = None
    """A JSON object with whatever else this kind of step knows."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one piece of work in the sandbox ended. `output` is untrusted JSON."""

    status: Status
    output: Any = None
    error: str | None = None
    """One line, such as `KeyError: 'x'`."""
    error_site: str | None = None
    """The innermost frame of the candidate's own file, such as `retrieve:42`."""


@dataclass(frozen=True, slots=True)
class SolveLimits:
    """The limits of one `solve` whose requests take time and change the world."""

    timeout_s: float
    """For the harness's own time and `served_s` together."""
    max_requests: int
    served_s: Callable[[], float]
    """The time so far that the host has spent on requests, and charges to the harness."""
    before_restart: Callable[[], None]
    """Called before the sandbox repeats the solve. It may raise to prevent that."""
    alone: bool = False
    """Have the sandbox to itself."""


@dataclass(frozen=True, slots=True)
class Grade:
    """A domain's verdict on one attempt."""

    status: Status
    score: float = 0.0
    prediction: str | None = None
    predictions: tuple[str, ...] = ()
    """Each predicted label, spelt as in the label set where it is in it."""
    error: str | None = None
    error_site: str | None = None
    feedback: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Trial:
    """One attempt at one sample, with its trajectory."""

    sample: Sample
    repeat: int
    grade: Grade
    steps: list[Step]
    retrieved_labels: list[str] | None
    """Labels of the retrieved documents; None when the harness retrieved nothing labelled."""
    started_at: float
    duration_s: float
