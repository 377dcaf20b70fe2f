"""The sealed test: finalists against the incumbent, on samples that the search never saw."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import groupby
from operator import itemgetter

from meta_harness.analysis.connection import Row
from meta_harness.core.config.search import ObjectiveConfig
from meta_harness.core.text import counted
from meta_harness.errors import InputError
from meta_harness.evaluation.costs import Measured, judge, measure
from meta_harness.evaluation.evaluator import Evaluator
from meta_harness.evaluation.frozen import is_released_with, open_release, score_release
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.results import Results
from meta_harness.evaluation.statistics import FALSE_ALARM_RATE, compare, compare_within, levels, load_terms
from meta_harness.records import BASELINE, Candidate, digest
from meta_harness.store.releases import Release, live_release
from meta_harness.store.repair import restore_looks
from meta_harness.store.tables import microseconds

_FINALISTS = 3


@dataclass(frozen=True)
class Look:
    """One sealed test. Its results are in the `verdicts` and `metrics` views."""

    look_id: str
    number: int
    incumbent: str
    finalists: tuple[str, ...]
    """The first is judged least strictly."""
    repeated: bool
    """Whether the same look had been taken before, which costs nothing more."""


async def sealed_test(
    project: Project,
    evaluator: Evaluator,
    names: Sequence[str] = (),
    against: str | None = None,
    *,
    nightly: bool = False,
) -> Look:
    """Scores and judges the named candidates; by default the leaders, against the live or best seed.

    A `nightly` look is one of a series, so even the first has no more than its share of the error rate.
    """
    results = evaluator.results
    _check_split(results)
    release = live_release(results.layout)
    incumbent = results.resolve(against) if against else _incumbent(results, release)
    # Its source is scored under today's data and model, which need not be those that it is served with.
    served = release if release and release.version == incumbent.version else None
    served = served if served and not is_released_with(results.task, served, results.layout) else None
    if names:
        chosen = [results.resolve(name) for name in names]
    else:
        rows = results.analysis.named("finalists", incumbent=incumbent.name, count=_FINALISTS)
        chosen = [results.candidate(row["candidate"]) for row in rows]
    finalists = list({c.name: c for c in chosen if c.name != incumbent.name}.values())
    if names and against and not finalists:
        raise InputError(f"`{incumbent.name}` cannot be tested against itself. Name another candidate.")
    look = _log_look(results, incumbent, finalists, served)
    splits = [
        "test",
        *sorted({s for d in results.task.datasets.values() for s in d.splits if s.startswith("ood:")}),
    ]
    everyone = (incumbent, *finalists)
    await evaluator.together(
        [partial(evaluator.evaluate, each, split) for each in everyone for split in splits]
    )
    look, alphas = _same_as_earlier(results, look, incumbent, finalists) or (
        look,
        _levels(results, look, incumbent, nightly),
    )
    if results.analysis.rows("select 1 from verdicts where look_id = ?", [look.look_id]):
        return look
    rows = [row for each in finalists for row in _judge(results, look, each, incumbent, splits, alphas)]
    await _veto_drift(evaluator, incumbent, [row for row in rows if row["verdict"] == "no worse"])
    if rows and served:
        rows += await _judge_as_served(
            project, evaluator, served, [row for row in rows if row["split"] == "test"]
        )
    if costs := [row for row in rows if "cost_metric" in row]:
        results.store.append("verdict_costs", costs, name=look.look_id)
    if rows:
        results.store.append("verdicts", rows)
    return look


def _levels(results: Results, look: Look, incumbent: Candidate, nightly: bool) -> dict[str, float]:
    """The chance of a false win allowed to each finalist."""
    objective, ids = results.task.config.objective, [s.sample_id for s in results.task.samples("test")]
    earlier = results.analysis.named("earlier_gains", version=incumbent.version, ids=ids)
    # With `minimize` a finalist need not lead, so who led says nothing of false wins.
    gains = [] if objective.minimize else [row["gain"] for row in earlier]
    allowed = levels(len(look.finalists), one_off=look.number == 1 and not nightly, earlier_gains=gains)
    return dict(zip(look.finalists, allowed, strict=True))


def references(incumbent: str, wins: Sequence[Row]) -> list[str]:
    """The versions besides the incumbent's that a finalist must be no worse than.

    `wins` are the earlier verdicts of `no worse`. Of the versions that they lead back to, these are the one
    that they began with and the one that scored highest. Otherwise each release could lose another margin.
    """
    lead, queue, origins = {incumbent: 0.0}, [incumbent], []
    for version in queue:
        beaten = [row for row in wins if row["version"] == version]
        if not beaten:
            origins.append(version)
        for row in beaten:
            if row["incumbent_version"] not in lead:
                lead[row["incumbent_version"]] = lead[version] - row["gain"]
                queue.append(row["incumbent_version"])
    highest = (max(versions, key=lead.__getitem__) for versions in (origins, queue) if versions)
    return [version for version in dict.fromkeys(highest) if version != incumbent]


async def _veto_drift(evaluator: Evaluator, incumbent: Candidate, winners: list[Row]) -> None:
    """Vetoes each `no worse` that does not hold against the `references` too."""
    if not winners:
        return
    results, objective = evaluator.results, evaluator.results.task.config.objective
    samples = results.scored_samples("test")
    names, ids = [row["candidate"] for row in winners], [sample.sample_id for sample in samples]
    terms = load_terms(results.analysis, names, "test", objective.metric, ids)
    for version in references(incumbent.version, results.analysis.named("no_worse_verdicts")):
        # By version, since its name may mean other files by now.
        found = results.analysis.rows("from versions where version = ? order by serial limit 1", [version])
        reference = results.as_candidate(found[0])
        measured, scored = await score_release(evaluator.runner, reference, samples)
        other = measured.terms.only(scored)
        for row in winners:
            own = terms[row["candidate"]].only(scored)
            if compare_within(own, other, row["alpha"], objective.margin).verdict != "no worse":
                veto = (
                    f"not shown to be within the margin of the earlier {reference.name} ({other.value:.1%})"
                )
                row.update(verdict="vetoed", veto=veto)


def _check_split(results: Results) -> None:
    """Refuses a test that could say nothing, before it costs a look."""
    untested = [name for name, dataset in results.task.datasets.items() if "test" not in dataset.splits]
    if untested:
        raise InputError(f"Dataset `{untested[0]}` has no test split. Name a file as `test` in its settings.")
    objective = results.task.config.objective
    labels = {label for sample in results.task.samples("test") for label in sample.targets}
    for metric in (objective.metric, *(constraint.metric for constraint in objective.constraints)):
        label = metric.partition(":")[2]
        if results.task.domain.has_labels and label and label not in labels:
            raise InputError(f"No test sample has the label `{label}`, which `{metric}` needs. Add some.")


def _incumbent(results: Results, release: Release | None) -> Candidate:
    if release:
        return _released(results, release)
    if results.task.config.app:
        return results.candidate(BASELINE)
    standing = {row["role"]: row["candidate"] for row in results.analysis.named("standing", control=None)}
    if "best seed" not in standing:
        raise InputError(
            "No seed has a score under the present data and model, so there is nothing to beat. "
            "Run `search` first, or name an incumbent with --against."
        )
    return results.candidate(standing["best seed"])


def _released(results: Results, release: Release) -> Candidate:
    """The live source, under another name if its own means something else by now."""
    known = results.registered()
    names = release.candidate, f"{release.candidate[:60]}-live-{release.version[:6]}"
    for name in names:
        if name in known and known[name]["version"] == release.version:
            return results.as_candidate(known[name])
    tree = release.harness(results.layout).tree
    candidate = Candidate(names[1], tree, hypothesis=f"{release.candidate} as released")
    results.register([(candidate, None)])
    return candidate


async def _judge_as_served(
    project: Project, evaluator: Evaluator, release: Release, rows: list[Row]
) -> list[Row]:
    """Compares each finalist with the frozen release too, and vetoes one that does not win there."""
    results, present = evaluator.results, evaluator.runner
    samples = results.scored_samples("test")
    ids = [sample.sample_id for sample in samples]
    objective = results.task.config.objective
    measured = measure(results.analysis, objective, [row["candidate"] for row in rows], "test", ids)
    await present.prepare()
    async with open_release(project, release, present.gateway, present.observer) as frozen:
        candidate = release.harness(results.layout)
        served, scored = await score_release(frozen, candidate, samples, graded_by=results.task)
    served = served.only(scored)
    added = []
    for row in rows:
        figures = _figures(objective, measured[row["candidate"]].only(scored), served, row["alpha"])
        added.append(row | figures | {"split": release.served_split, "veto": None})
        if row["verdict"] == objective.winning_verdict != figures["verdict"]:
            veto = (
                f"not shown to beat the live release with its own data and model ({served.terms.value:.1%})"
            )
            row.update(verdict="vetoed", veto=veto)
    return added


def _log_look(
    results: Results, incumbent: Candidate, finalists: list[Candidate], served: Release | None
) -> Look:
    """Logged before any scoring, since even an interrupted look leaves scores to be seen."""
    identities = [(c.name, c.version) for c in (incumbent, *sorted(finalists, key=lambda c: c.name))]
    look_id = digest(results.task.scope.sealed_id, identities, *([served.release_id] if served else []))
    ids = [sample.sample_id for sample in results.task.samples("test")]
    restore_looks(results.store)
    earlier = results.analysis.rows(
        "select look_id, look, candidates, told_nothing_new from looks where list_has_any(sample_ids, ?)",
        [ids],
    )
    for row in earlier:
        if row["look_id"] == look_id:
            # In the logged order, or reordering the names would be a free second chance.
            return Look(look_id, row["look"], incumbent.name, tuple(row["candidates"][1:]), repeated=True)
    # A look at the incumbent alone gave no verdict, so it had no chance of a false one.
    number = 1 + sum(len(row["candidates"]) > 1 and not row["told_nothing_new"] for row in earlier)
    look = Look(look_id, number, incumbent.name, tuple(c.name for c in finalists), repeated=False)
    row = {"look_id": look_id, "look": number, "at": microseconds(time.time()), "sample_ids": ids}
    results.store.append("looks", [{**row, "candidates": [look.incumbent, *look.finalists]}], name=look_id)
    return look


def _same_as_earlier(
    results: Results, look: Look, incumbent: Candidate, finalists: list[Candidate]
) -> tuple[Look, dict[str, float]] | None:
    """The look with an earlier one's number, order and levels, if the same sources give its results again.

    That follows an upgrade or a change of settings which altered no outcome. It has shown nothing new.
    """
    ids, objective = (
        [sample.sample_id for sample in results.task.samples("test")],
        results.task.config.objective,
    )
    earlier = results.analysis.named("alike_looks", number=look.number, ids=ids, metric=objective.metric)
    ids = [sample.sample_id for sample in results.scored_samples("test")]
    sources = {(finalist.name, finalist.version, incumbent.version) for finalist in finalists}

    def is_same(row: Row) -> bool:
        measured = measure(results.analysis, objective, [row["candidate"], incumbent.name], "test", ids)
        now = _figures(objective, measured[row["candidate"]], measured[incumbent.name], row["alpha"])
        figures = ("score", "incumbent_score", "gain", "low", "high")
        return all(math.isclose(now[key], row[key], abs_tol=1e-9) for key in figures)

    for _, group in groupby(earlier, itemgetter("look_id")):
        rows = list(group)
        then = {(row["candidate"], row["version"], row["incumbent_version"]) for row in rows}
        if then == sources and all(map(is_same, rows)):
            order = tuple(rows[0]["candidates"][1:])
            again = replace(look, number=rows[0]["look"], finalists=order, repeated=True)
            return again, {row["candidate"]: row["alpha"] for row in rows}
    return None


def _figures(
    objective: ObjectiveConfig, own: Measured, other: Measured, alpha: float, *, score_only: bool = False
) -> Row:
    """The columns of `verdicts` that one comparison gives."""
    scores, change = (
        (compare(own.terms, other.terms, alpha), None) if score_only else judge(objective, own, other, alpha)
    )
    row = {"n": len(own.terms), "score": own.terms.value, "incumbent_score": other.terms.value}
    return row | asdict(scores) | (asdict(change) | {"margin": objective.margin} if change else {})


def _removed_by_rivals(results: Results, incumbent: Candidate) -> int:
    query = "from set_aside where split = 'test' and is_contested and candidate <> ?"
    return len(results.analysis.rows(query, [incumbent.name]))


def _judge(
    results: Results,
    look: Look,
    finalist: Candidate,
    incumbent: Candidate,
    splits: list[str],
    alphas: dict[str, float],
) -> list[Row]:
    objective = results.task.config.objective
    rows: list[Row] = []
    vetoes = []
    for split in splits:
        # A veto guards against harm, so it is not made harder by looks or finalists.
        alpha = alphas[finalist.name] if split == "test" else FALSE_ALARM_RATE
        ids = [sample.sample_id for sample in results.scored_samples(split)]
        measured = measure(results.analysis, objective, [finalist.name, incumbent.name], split, ids)
        own, other = measured[finalist.name], measured[incumbent.name]
        rows.append(
            {
                "look_id": look.look_id,
                "look": look.number,
                "at": microseconds(time.time()),
                "scope": results.task.scope.sealed_id,
                "split": split,
                "candidate": finalist.name,
                "version": finalist.version,
                "incumbent": incumbent.name,
                "incumbent_version": incumbent.version,
                "metric": objective.metric,
                "alpha": alpha,
                **_figures(objective, own, other, alpha, score_only=split != "test"),
            }
        )
        if split == "test" and (lost := _removed_by_rivals(results, incumbent)):
            # Or a finalist could win by breaking the scorer on the samples that it gets wrong.
            worst = (
                replace(own, terms=own.terms.padded(lost, right=False)),
                replace(other, terms=other.terms.padded(lost, right=True)),
            )
            if judge(objective, *worst, alpha)[0].verdict != objective.winning_verdict:
                vetoes.append(f"the win depends on leaving out {counted(lost, 'sample')} in `set_aside`")
    floor = -objective.margin if objective.minimize else 0
    vetoes += [f"worse on {r['split']}" for r in rows[1:] if r["verdict"] == "worse" and r["low"] < floor]
    broken = results.analysis.named("broken_constraints", candidate=finalist.name, incumbent=incumbent.name)
    vetoes += [
        f"its {row['metric']} of {row['value']:.4g} on the test split breaks a constraint" for row in broken
    ]
    if vetoes and rows[0]["verdict"] == objective.winning_verdict:
        rows[0].update(verdict="vetoed", veto="; ".join(vetoes))
    return rows
