"""The `[search]` and `[objective]` tables."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from meta_harness.core.config.section import Section

_RATIOS = ("precision", "recall", "f1")
_FRACTIONS = ("accuracy", *(f"{average}_{ratio}" for average in ("macro", "micro") for ratio in _RATIOS))

# Macro, because with one label a row the micro averages only repeat accuracy.
Metric = Annotated[str, AfterValidator(lambda name: f"macro_{name}" if name in _RATIOS else name)]


class SearchConfig(Section):
    """The loop."""

    seeds: tuple[str, ...] = ()
    """Harness files, or names of bundled seeds. Default: the domain's own."""
    iterations: int = Field(default=5, ge=0)
    """The default of `search --iterations`."""
    candidates: int = Field(default=2, ge=1, le=100)
    """Proposals an iteration, at most."""
    patience: int = Field(default=5, ge=1)
    """Stop after this many iterations in a row that add nothing to the frontier."""
    racing: bool = True
    """Drop a proposal once it cannot plausibly reach the frontier."""
    repeats: int = Field(default=1, ge=1, le=1000)
    """Attempts at each sample, for noisy models."""


class Constraint(Section):
    """A bound on one metric. A candidate that breaks it is not on the frontier."""

    metric: Metric
    """Any metric that the objective may name, or `tokens`, `calls` or `cost_usd` a sample."""
    min: float | None = None
    """The lowest value allowed."""
    max: float | None = None
    """The highest value allowed."""
    max_drop: float | None = Field(default=None, ge=0)
    """How far the metric may fall under the best seed's value; 0.05 is 5 points."""

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.min is None and self.max is None and self.max_drop is None:
            raise ValueError("give `min`, `max` or `max_drop`")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`")
        is_fraction = self.metric in _FRACTIONS or self.metric.partition(":")[0] in _RATIOS
        if is_fraction and any(bound and bound > 1 for bound in (self.min, self.max, self.max_drop)):
            raise ValueError("this metric runs from 0 to 1, so write 5 points as 0.05")
        return self


class ObjectiveConfig(Section):
    """What the search maximizes."""

    metric: Metric = "accuracy"
    """The metric shown as `score`, such as `macro_f1` or `recall:LABEL`. Plain `precision`, `recall` and `f1`
    mean the macro averages."""
    constraints: tuple[Constraint, ...] = ()
    """Bounds on other metrics, or on `tokens` or `cost_usd` a sample."""
