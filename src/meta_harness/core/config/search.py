"""The tables that say how a search runs: its goal and limits, where, when, and how its result is served."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from meta_harness.core.config.model import Section
from meta_harness.core.metrics import RATIOS, CostMetric, stored_name

_FRACTIONS = ("accuracy", *(f"{average}_{ratio}" for average in ("macro", "micro") for ratio in RATIOS))
LATENCY_QUANTILES = {"latency_p50_s": 0.5, "latency_p95_s": 0.95}
_MARGIN = 0.02

Metric = Annotated[str, AfterValidator(stored_name)]


class SearchConfig(Section):
    """The loop."""

    seeds: tuple[str, ...] = ()
    """Harness files, folders that hold a harness.py, or names of bundled seeds. Default: the domain's own."""
    iterations: int = Field(default=5, ge=0)
    """The default of `search --iterations`."""
    candidates: int = Field(default=2, ge=1, le=100)
    """Proposals an iteration from each proposer, at most."""
    patience: int = Field(default=5, ge=1)
    """Stop after this many iterations in a row that add nothing to the frontier."""
    racing: bool = True
    """Eliminate a proposal once its chance of reaching the frontier is not worth finishing it."""
    merge: bool = True
    """After each iteration, try together the edits of two candidates that fixed different samples."""
    repeats: int = Field(default=1, ge=1, le=1000)
    """Attempts at each sample, for noisy models."""


class Constraint(Section):
    """A bound on one metric. A candidate that breaks it is not on the frontier."""

    metric: Metric
    """Any metric that the objective may name, as `metric` or as `minimize`."""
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
        is_fraction = self.metric in _FRACTIONS or self.metric.partition(":")[0] in RATIOS
        if is_fraction and any(bound and bound > 1 for bound in (self.min, self.max, self.max_drop)):
            raise ValueError("this metric runs from 0 to 1, so write 5 points as 0.05")
        return self


class ObjectiveConfig(Section):
    """What the search is after: the highest score, or the least cost at a score that is no worse."""

    metric: Metric = "accuracy"
    """The metric shown as `score`, such as `macro_f1` or `recall:LABEL`. Plain `precision`, `recall` and `f1`
    mean the macro averages."""
    constraints: tuple[Constraint, ...] = ()
    """Bounds on other metrics, on cost or on latency."""
    minimize: CostMetric | None = None
    """Look for the candidate with the least of this among those whose score is no worse."""
    margin: float = Field(default=_MARGIN, gt=0)
    """With `minimize`: how far under the incumbent's a score is still no worse; 0.02 is 2 points."""

    @model_validator(mode="after")
    def _check_margin(self) -> Self:
        if self.margin >= 1:
            raise ValueError("scores run from 0 to 1, so write a `margin` of 2 points as 0.02")
        if self.margin != _MARGIN and not self.minimize:
            raise ValueError('`margin` has no effect without `minimize`, such as `minimize = "cost_usd"`')
        return self

    @property
    def cost_metric(self) -> str:
        """What the frontier sets against the score."""
        return self.minimize or "cost_usd"

    @property
    def is_timed(self) -> bool:
        """Whether latency decides anything."""
        named = self.minimize, *(constraint.metric for constraint in self.constraints)
        return any(metric in LATENCY_QUANTILES for metric in named)

    @property
    def winning_verdict(self) -> str:
        """The sealed verdict that allows a promotion."""
        return "no worse" if self.minimize else "better"

    def identity(self) -> dict[str, Any]:
        """Without what has no effect, so that the verdicts of earlier versions stay current."""
        return self.model_dump(exclude=None if self.minimize else {"minimize", "margin"})


class LimitsConfig(Section):
    """What a proposal must keep to, so that you can deploy and review it."""

    python: str = Field(default="3.11", pattern=r"^3\.\d+$")
    """The oldest Python that the harness must run on."""
    banned_imports: tuple[str, ...] = ()
    """Modules that a proposal may not import."""
    max_edit_lines: int | None = Field(default=None, ge=1)
    """Lines that a proposal should change at most against its parent. Over twice as many rejects it.

    A rewritten file counts as its new length. Default: no limit.
    """
    try_samples: int = Field(default=30, ge=0)
    """Samples that a proposer may try its drafts on in one iteration."""
    lab_calls: int = Field(default=300, ge=0)
    """Model calls that a proposer's `try`, `run`, `cv` and `ask` may pay for in one iteration."""


class SandboxConfig(Section):
    """Where candidates run, and their limits."""

    kind: Literal["auto", "docker", "local"] = "auto"
    """`auto` takes Docker when an engine answers and the image can be had."""
    image: str = "python:3.11-slim"
    """Any image with `python3` 3.11 or later."""
    timeout_s: float = Field(default=300, gt=0)
    """Seconds a sample, not counting time spent waiting for the model."""
    memory_mb: int = Field(default=4096, ge=64)
    """Memory of one sandbox, over all its processes. Past it, the largest of them is killed."""
    max_requests: int = Field(default=200, ge=1)
    """Requests to the host a sample, such as model calls. One more ends the trial as a timeout."""


class ClusterConfig(Section):
    """Runs the sandboxes of an evaluation on the workers of a Dask cluster."""

    scheduler: str | None = None
    """`tls://HOST:PORT`, `tcp://HOST:PORT`, or `local` to start one here. Unset, Dask is not used."""
    local_workers: int = Field(default=2, ge=1, le=256)
    """Worker processes of a `local` cluster."""
    trials: int | None = Field(default=None, ge=1, le=16_384)
    """Trials at once, over all workers. Default: `[model] concurrency`, which limits calls either way."""
    timeout_s: float = Field(default=30, ge=1)
    """Seconds of silence after which a worker, or the scheduler, is given up."""

    @field_validator("scheduler")
    @classmethod
    def _is_an_address(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"local|(tcp|tls)://[\w.:\[\]-]+:\d{1,5}", value):
            raise ValueError('must be "local", "tls://HOST:PORT" or "tcp://HOST:PORT"')
        return value


def _cron(expression: str) -> str:
    from cronsim import CronSim, CronSimError

    advice = 'give five cron fields, as in "0 2 * * *", or "" for no schedule'
    if expression:
        if len(expression.split()) != 5:
            raise ValueError(advice)
        try:
            CronSim(expression, datetime.now())
        except CronSimError as error:
            raise ValueError(f"{error}; {advice}") from None
    return expression


def _timezone(name: str) -> str:
    from zoneinfo import ZoneInfo

    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError('name an IANA time zone, such as "Europe/Paris"') from None
    return name


def _public_url(url: str) -> str:
    if url and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w.~%/-]*)?", url):
        raise ValueError(
            'give an address with no login or query in it, such as "https://tickets.example.com"'
        )
    return url


Cron = Annotated[str, AfterValidator(_cron)]


class ScheduleConfig(Section):
    """What `up`, or a Prefect worker, runs by itself. Each run has the whole `[budget]`."""

    search: Cron = "0 2 * * *"
    """When the nightly search starts, in cron's five fields. An empty text turns a schedule off."""
    regression: Cron = "0 6 * * *"
    """When the live release is checked for a drop in its score."""
    compaction: Cron = "0 7 * * *"
    """When small Parquet files are merged, and the store is pruned."""
    timezone: Annotated[str, AfterValidator(_timezone)] = "UTC"
    """The IANA time zone of the three schedules."""
    more: int = Field(default=3, ge=0)
    """Iterations that each nightly search adds."""
    test: bool = False
    """After a nightly search that has a new leader, run the sealed test on it."""
    promote: bool = False
    """Release that leader if the sealed test finds it better. Needs `test`."""

    @model_validator(mode="after")
    def _tested_first(self) -> Self:
        if self.promote and not self.test:
            raise ValueError("`promote` needs `test = true`")
        return self


def check_remote(url: str) -> str:
    """Its message never quotes the address, which may hold a key."""
    if not re.fullmatch(r"s3://[\w.-]+(/(?!\.\.?(/|$))[\w.=+-]+)*/?", url):
        raise ValueError(
            "give s3://BUCKET/PREFIX, in letters, digits and `_.=+-`. Keys and the endpoint go in variables"
        )
    return url.rstrip("/")


class StoreConfig(Section):
    """What the workspace keeps, and where it is shared."""

    remote: Annotated[str, AfterValidator(check_remote)] | None = None
    """`s3://BUCKET/PREFIX`, for [`push` and `pull`](remote.md)."""
    sync_s: float = Field(default=20, gt=0)
    """Seconds between the pushes of a flow that is running, and between the pulls and pushes of `serve`."""
    keep_days: float = Field(default=30, ge=0)
    """Days that `prune` keeps traces and cached replies once superseded. Unset, the schedule keeps all."""


class ServeConfig(Section):
    """Who may call `serve`, and its limits. Read when it starts."""

    token_env: str = Field(default="META_HARNESS_TOKEN", pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The variable that may hold a token of your own, in place of the workspace's."""
    url: Annotated[str, AfterValidator(_public_url)] = ""
    """Where people reach the viewer, for the links in Prefect. Default: the address of a running `serve`."""
    hosts: tuple[str, ...] = ()
    """Host names, without a port, that the server may be called by besides its own address."""
    usd: float = Field(default=10, ge=0)
    """Dollars that served requests may cost within any `window_s`, over all restarts."""
    window_s: float = Field(default=86_400, gt=0)
    """Seconds over which `usd` is counted."""
    retention_days: int | None = Field(default=None, ge=1)
    """Days after which a request goes, with its steps, cached replies and files. Default: it stays."""
    max_body_bytes: int = Field(default=1_000_000, ge=1)
    """The largest request body. Unless it is set, a task with images or PDFs takes 32 MB."""
    max_pending: int = Field(default=256, ge=1)
    """Requests under way or waiting. One more is turned away at once."""
    timeout_s: float = Field(default=120, gt=0)
    """Seconds for one prediction, waiting included."""
    ready_s: float = Field(default=1800, gt=0)
    """Seconds that a promotion waits for running servers to learn its release. Each promotion reads it."""
