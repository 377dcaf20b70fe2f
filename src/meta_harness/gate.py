"""The gate for CI: is the app's working tree worse than a git revision, or does it break a constraint?

Both run on the search split through the call cache. Nothing is stored but the calls and their charges.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import numpy as np

from meta_harness.analysis.connection import Row
from meta_harness.analysis.formatting import COST_NAMES, dollars, percent, points, seconds, terms_of_verdict
from meta_harness.analysis.scope import check_measured, check_objective
from meta_harness.core.config.search import LATENCY_QUANTILES, Constraint, ObjectiveConfig
from meta_harness.core.event_loop import run_sync
from meta_harness.core.observer import Observer
from meta_harness.core.text import counted
from meta_harness.errors import InputError
from meta_harness.evaluation.baseline import snapshot
from meta_harness.evaluation.costs import CostChange, Costs, compare_costs, judge, load_costs, measure
from meta_harness.evaluation.frozen import open_runner, run_unstored, temporary_views
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.statistics import ALPHA, Comparison, Terms, compare, load_terms
from meta_harness.evaluation.task import Task
from meta_harness.evaluation.trial import Runner
from meta_harness.models.budget import Budget
from meta_harness.models.gateway import Gateway
from meta_harness.records import Candidate, Trial
from meta_harness.release.pull_request import quoted, sample_paragraphs, some_paths
from meta_harness.store.ledger import Ledger
from meta_harness.store.tables import Store

CONSTRAINT_RUNS = 5
"""A narrow breach must show in this many runs in a row. A metric on its very bound does so once in 32."""
# No candidate can have these names, under which the calls are charged.
_BASE, _OWN = "gate:base", "gate:working-tree"
_COST_METRICS = ("tokens", "cost_usd")
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Gate:
    """The outcome of a gate. `low` and `high` bound `gain`, which is `score - base_score`."""

    base: str
    metric: str
    n: int
    score: float
    base_score: float
    gain: float
    low: float
    high: float
    failures: list[str]
    """Why it did not pass."""
    spent_usd: float
    markdown: str = field(repr=False)
    verdict: str
    """As the sealed test words it."""

    @property
    def passed(self) -> bool:
        return not self.failures

    def _repr_markdown_(self) -> str:
        return self.markdown


@dataclass(frozen=True)
class _Run:
    """Both sides, once each, on the samples that both were scored on."""

    terms: dict[str, dict[str, Terms]]
    """By metric and side."""
    latencies: dict[str, dict[str, Costs]]
    """The same for the latencies that the objective names."""
    judged: tuple[Comparison, CostChange | None]
    measured: set[str]
    """The metrics that the working tree has a value of."""
    results: dict[str, Row]
    pairs: list[Row]

    def values(self, metric: str) -> tuple[float, float]:
        sides = self.latencies[metric] if metric in LATENCY_QUANTILES else self.terms[metric]
        return sides[_BASE].value, sides[_OWN].value

    def compare(self, metric: str) -> Comparison:
        return compare(self.terms[metric][_OWN], self.terms[metric][_BASE], ALPHA)

    def breaks(self, constraint: Constraint) -> bool:
        base, own = self.values(constraint.metric)
        return constraint.metric not in self.measured or _is_outside(constraint, base, own, own)

    def breaks_clearly(self, constraint: Constraint) -> bool:
        """Whether the whole interval of the change lies beyond the bound."""
        base = self.values(constraint.metric)[0]
        if sides := self.latencies.get(constraint.metric):
            slower = compare_costs(sides[_OWN], sides[_BASE], ALPHA)
            return _is_outside(constraint, base, base + slower.cost_low, base + slower.cost_high)
        change = self.compare(constraint.metric)
        return _is_outside(constraint, base, base + change.low, base + change.high)

    def repeats(self, other: "_Run", metric: str) -> bool:
        return metric in self.terms and all(
            np.array_equal(own.numerators, theirs.numerators)
            and np.array_equal(own.denominators, theirs.denominators)
            for own, theirs in zip(self.terms[metric].values(), other.terms[metric].values(), strict=True)
        )


def _is_outside(constraint: Constraint, base: float, low: float, high: float) -> bool:
    floors = constraint.min, None if constraint.max_drop is None else base - constraint.max_drop
    return any(floor is not None and high < floor - _ROUNDING for floor in floors) or (
        constraint.max is not None and low > constraint.max + _ROUNDING
    )


def run_gate(project: Project, base: str, observer: Observer) -> Gate:
    """Has a `[budget]` of its own, and needs no lock. A fault that is not the app's raises."""
    if not project.config.app:
        raise InputError("`gate` needs an [app]. To compare two harnesses, `eval` both and run `diff A B`.")
    task = project.read_task()
    check_objective(task.config.objective, task.domain.metrics(task.datasets))
    now = snapshot(task)
    # As a seed, it stops the run if it lacks a setting, such as a model or a host. So it goes first.
    sides = [Candidate(_OWN, now.tree, origin="seed"), Candidate(_BASE, snapshot(task, base).tree)]
    for note in now.notes:
        observer.note(note)
    project.layout.ensure()
    store = Store(project.layout.store)
    store.create()

    async def run_both(gateway: Gateway) -> tuple[_Run, list[Constraint]]:
        try:
            async with open_runner(project, lambda: task, gateway, observer) as runner:
                first = await _run(runner, sides, 0)
                return first, await _broken(runner, sides, first)
        finally:
            await gateway.close()

    with Ledger(project.layout.ledger) as ledger:
        budget = Budget(project.config.budget, ledger)
        try:
            run, broken = run_sync(run_both(Gateway(ledger, budget)))
        finally:
            ledger.copy_charges(store)
    return _outcome(task, base, now.tree.differences(sides[1].tree), run, broken, budget.spent_usd)


async def _run(runner: Runner, sides: Sequence[Candidate], number: int) -> _Run:
    """Each `number` has replies of its own, which are cached like any."""
    task, objective = runner.task, runner.task.config.objective
    samples, by_version = task.samples("search"), dict[str, list[Trial]]()
    for side in sides:
        if side.version not in by_version:
            by_version[side.version], failed = await run_unstored(
                runner, side, samples, side.name, run=number
            )
            samples = [sample for sample in samples if sample.sample_id not in failed]
    ids = [sample.sample_id for sample in samples]
    metrics = _shown(objective)
    timed = [metric for metric in metrics if metric in LATENCY_QUANTILES]
    with temporary_views({side: by_version[side.version] for side in sides}, samples, task.scope) as analysis:
        if task.config.custom.own_scorer:
            check_measured(objective, analysis)
        names = [_BASE, _OWN]
        both = measure(analysis, objective, names, "search", ids)
        return _Run(
            {each: load_terms(analysis, names, "search", each, ids) for each in metrics if each not in timed},
            {each: load_costs(analysis, names, "search", each, ids) for each in timed},
            judge(objective, both[_OWN], both[_BASE], ALPHA),
            {
                row["metric"]
                for row in analysis.rows("select metric from metrics where candidate = ?", [_OWN])
            },
            {name: analysis.named("result", candidate=name)[0] for name in (_BASE, _OWN)},
            analysis.named("diff_samples", candidate=_OWN, other=_BASE),
        )


def _shown(objective: ObjectiveConfig) -> list[str]:
    constrained = (each.metric for each in objective.constraints)
    return list(dict.fromkeys([objective.metric, *constrained, *_COST_METRICS, objective.cost_metric]))


def _is_worse(run: _Run, objective: ObjectiveConfig) -> bool:
    """With `minimize`, a clear loss passes if it is shown to be within the margin and buys a saving."""
    return run.compare(objective.metric).verdict == "worse" and run.judged[0].verdict != "no worse"


async def _broken(runner: Runner, sides: Sequence[Candidate], first: _Run) -> list[Constraint]:
    """A narrow breach may be the model's noise, so it has to recur, in runs with new replies."""
    objective = runner.task.config.objective
    broken = list(filter(first.breaks, objective.constraints))
    if not first.results[_OWN]["works"] or _is_worse(first, objective):
        return broken
    doubted = [constraint for constraint in broken if not first.breaks_clearly(constraint)]
    for number in range(1, CONSTRAINT_RUNS):
        if not doubted or doubted != broken:
            break
        runner.observer.note("A constraint is broken narrowly. Running again, in case that was chance.")
        again = await _run(runner, sides, number)
        broken = list(filter(again.breaks, broken))
        doubted = [constraint for constraint in broken if not again.repeats(first, constraint.metric)]
    return broken


def _outcome(
    task: Task, base: str, paths: list[str], run: _Run, broken: list[Constraint], spent_usd: float
) -> Gate:
    objective, own, theirs = task.config.objective, run.results[_OWN], run.results[_BASE]
    metric, (change, costs), n = objective.metric, run.judged, len(run.pairs)
    base_score, score = run.values(metric)
    named = task.config.metric_name
    failures = [f"The app does not run: {quoted(own['fault'], 300)}."] * (not own["works"])
    failures += [f"It is worse in {quoted(named(metric))}."] * _is_worse(run, objective)
    if costs and costs.is_dearer and run.compare(metric).verdict != "better":
        failures.append(f"Its {COST_NAMES[costs.cost_metric]} is higher, and it is not shown to be better.")
    if not costs:
        verdict = _VERDICTS[change.verdict]
    else:
        verdict = f"{change.verdict}, {terms_of_verdict(asdict(costs) | {'margin': objective.margin})}"
    failures += [_breach(constraint, run) for constraint in broken]

    shown = _shown(objective)
    rows = [
        (quoted(named(name)).replace("|", "\\|"), *(_value(name, v) for v in run.values(name)))
        for name in shown
    ]
    rows.append(("trials with no answer", f"{theirs['faults']:,}", f"{own['faults']:,}"))
    table = [("", "base", "working tree"), ("---", "---:", "---:"), *rows]
    left_out = len(task.samples("search")) - n
    doubtful = [each for each in objective.constraints if run.breaks(each) and each not in broken]
    paragraphs = [
        f"## meta-harness gate: {'failed' if failures else 'passed'}",
        "\n".join(f"- {failure}" for failure in failures),
        f"Against {quoted(base)}, on {n:,} search samples, {quoted(named(metric))} changes by "
        f"{points(change.gain, change.low, change.high)}: {verdict}.",
        "\n".join(f"| {' | '.join(row)} |" for row in table),
        f"Changed: {some_paths(paths)}." if paths else "No file of the app has changed.",
        f"The base does not run: {quoted(theirs['fault'], 300)}." * (not theirs["works"]),
        f"The most common error: {quoted(own['fault'], 300)}." * bool(own["works"] and own["faults"]),
        *(f"{quoted(each.metric)} was beyond its bound, but not when it ran again." for each in doubtful),
        f"Left out, for faults that are not the app's: {counted(left_out, 'sample')}." * bool(left_out),
        *sample_paragraphs(run.pairs),
        f"This run spent {dollars(spent_usd)}.",
    ]
    markdown = "\n\n".join(filter(None, paragraphs)) + "\n"
    figures = score, base_score, change.gain, change.low, change.high
    return Gate(base, metric, n, *figures, failures, spent_usd, markdown, change.verdict)


_VERDICTS = {"better": "better", "worse": "worse", "cannot tell": "within what chance gives"}


def _breach(constraint: Constraint, run: _Run) -> str:
    metric = constraint.metric
    bounds = constraint.model_dump(exclude={"metric"}, exclude_none=True)
    stated = ", ".join(f"{name} {bound:g}" for name, bound in bounds.items())
    base, own = run.values(metric)
    value = f"is {own:.4g}" if metric in run.measured else "was not measured"
    also = " The base breaks it too." * _is_outside(constraint, base, base, base)
    return f"It breaks a constraint: {quoted(metric)} {value} ({stated}).{also}"


def _value(metric: str, value: float) -> str:
    if metric in LATENCY_QUANTILES:
        return seconds(value)
    if metric == "cost_usd":
        return f"{dollars(1000 * value)} a 1,000"
    return f"{value:,.1f} a sample" if metric in ("tokens", "calls") else percent(value)
