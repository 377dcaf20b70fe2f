"""Which stored results are current: those of the present data, model and objective."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Self

from meta_harness.analysis.connection import Analysis
from meta_harness.core.config.search import ObjectiveConfig
from meta_harness.core.metrics import COST_METRICS
from meta_harness.errors import InputError
from meta_harness.records import SETUP_PREFIX, digest


@dataclass(frozen=True)
class Scope:
    """What the views filter on."""

    setups: dict[str, str]
    """For each dataset, a digest of all that decides a trial besides its source and its sample."""
    samples: str
    """A digest of every split's rows."""
    id: str
    """Changes whenever a score on the search split could."""
    labels: dict[str, list[str]]
    objective: ObjectiveConfig
    repeats: int
    corpus: str = ""
    """A digest of what the corpus is made from, and of the embedding model."""
    images: dict[str, str] = field(default_factory=dict)
    """The id of each image that was rebuilt since the workspace first saw it."""
    is_app: bool = False
    free_feedback: str = ""
    """The cause under which feedback is clustered: `judge_reason`, `feedback`, or none for fixed text."""
    skipped: tuple[dict[str, str], ...] = ()
    """The rows of the view `skipped_tasks`."""
    parts: dict[str, str] = field(default_factory=dict)
    """What the digests are made from, by name, to say what has changed. See `analysis.earlier`."""

    @property
    def sealed_id(self) -> str:
        """Changes whenever a score on any split could."""
        return digest(self.id, self.samples)

    def to_json(self) -> str:
        return json.dumps(
            vars(self) | {"objective": self.objective.model_dump(mode="json", exclude_unset=True)}
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        objective = ObjectiveConfig.model_validate_json(json.dumps(stored["objective"]))
        return cls(**stored | {"objective": objective, "skipped": tuple(stored["skipped"])})


def is_outdated(setups: Iterable[str]) -> bool:
    """Whether all of these come from an earlier version of meta-harness, which graded differently."""
    return not any(setup.startswith(SETUP_PREFIX) for setup in setups)


def check_objective(objective: ObjectiveConfig, known: Collection[str]) -> None:
    for metric in named_metrics(objective):
        if metric not in known:
            likely = get_close_matches(metric, known, n=5) or sorted(m for m in known if ":" not in m)
            raise InputError(f"[objective] names no known metric: `{metric}`. Try {', '.join(likely)}.")
    if objective.metric in COST_METRICS:
        raise InputError(
            f"[objective] metric is maximized; bound `{objective.metric}` in a constraint, or set "
            f'`minimize = "{objective.metric}"`.'
        )


def check_measured(objective: ObjectiveConfig, analysis: Analysis) -> None:
    """Checks the objective against stored trials, since only they tell which metrics a user's scorer has."""
    if are_sums(named_metrics(objective)):
        return
    [row] = analysis.rows(
        "select flatten(list(distinct map_keys(metrics))) as metrics from trials "
        "where status = 'ok' and split <> 'train'"
    )
    if row["metrics"] is not None:
        check_objective(objective, {"accuracy", *COST_METRICS, *row["metrics"]})


def are_sums(metrics: Iterable[str]) -> bool:
    """Whether all come from a trial's score and costs, and none from its labels or a scorer's measures."""
    return set(metrics) <= {"accuracy", *COST_METRICS}


def named_metrics(objective: ObjectiveConfig) -> list[str]:
    return [objective.metric, *(constraint.metric for constraint in objective.constraints)]
