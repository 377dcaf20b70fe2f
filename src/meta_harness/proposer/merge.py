"""After an iteration, tries together the edits of two candidates that fixed different samples."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

from meta_harness.errors import InputError
from meta_harness.evaluation.evaluator import Evaluator
from meta_harness.evaluation.results import Results
from meta_harness.inputs.merge import OverlapError, merge_trees
from meta_harness.proposer.checks.checker import Checker
from meta_harness.proposer.checks.drafts import APP_FOLDER, Draft
from meta_harness.records import HARNESS_FILE, Candidate, Tree
from meta_harness.store.files import read_index, write_text, writing

ORIGIN = "merge"
_BEST, _RECENT_ITERATIONS = 8, 3
_ROUNDING = 1e-9

Scores = Mapping[str, float]
"""By sample."""


@dataclass(frozen=True)
class Pair:
    """Two rows of `versions` by their serials, the better first, and the nearest ancestor of both."""

    parent: int
    other: int
    base: int
    expected: float
    """The mean score if each edit has the effect that it had alone."""


def expected_score(base: Scores, one: Scores, other: Scores) -> float | None:
    """None unless each fixed a sample that the other did not, and the two together gain more than either.

    A sample that a candidate has not tried counts as unchanged. Where both changed one, their mean counts.
    """
    changes = [(one.get(key, old) - old, other.get(key, old) - old) for key, old in base.items()]
    gain = sum((a + b) / 2 if min(abs(a), abs(b)) > _ROUNDING else a + b for a, b in changes)
    if not (any(a > _ROUNDING >= b for a, b in changes) and any(b > _ROUNDING >= a for a, b in changes)):
        return None
    if gain <= max(map(sum, zip(*changes, strict=True))) + _ROUNDING:
        return None
    return fmean(base.values()) + gain / len(base)


def request(results: Results, iteration: int) -> None:
    """Has one merge tried once this iteration's candidates are scored, also if the run is killed first."""
    write_text(results.layout.merge_due, f'{{"iteration": {iteration}}}')


async def try_merge(evaluator: Evaluator) -> str | None:
    """If a merge is due, stores the most promising one, accepted or rejected, and returns its name."""
    results, name = evaluator.results, None
    if not (iteration := read_index(results.layout.merge_due).get("iteration")):
        return None
    config = results.task.config
    made = results.analysis.rows("from versions where origin = ? and iteration = ?", [ORIGIN, iteration])
    if config.search.merge and config.proposer.history and not made:
        name = await _merge_best(evaluator, iteration)
    with writing(results.layout.merge_due):
        results.layout.merge_due.unlink()
    return name


async def _merge_best(evaluator: Evaluator, iteration: int) -> str | None:
    """The most promising conflict on the way is recorded too, to be offered to the proposer."""
    results = evaluator.results
    versions = {row["serial"]: row for row in results.analysis.rows("from versions")}

    def record(pair: Pair, candidate: str, conflict: str | None = None) -> None:
        row = {"iteration": iteration, "candidate": candidate, "conflict": conflict}
        row |= {"parent_serial": pair.parent, "other_serial": pair.other}
        # The store takes each name once.
        results.store.append("merges", [row], name=f"{iteration:06}{'-conflict' * bool(conflict)}")

    for pair in sorted(_pairs(results, iteration), key=lambda pair: -pair.expected):
        parent, other, base = (
            results.as_candidate(versions[n]) for n in (pair.parent, pair.other, pair.base)
        )
        try:
            tree = merge_trees(base.tree, other.tree, parent.tree)
        except OverlapError as error:
            record(pair, f"merge_{iteration}_resolved", str(error))
            continue
        except InputError as error:
            evaluator.runner.observer.note(f"{parent.name} and {other.name} are not merged. {error}")
            continue
        if any(row["version"] == tree.version for row in versions.values()):
            continue
        checker = Checker(evaluator, list(results.registered()), iteration, ORIGIN, list)
        is_app = results.task.config.app is not None
        [checked] = await checker.judge([_draft(f"merge_{iteration}", tree, parent, other, is_app)])
        record(pair, checked.candidate.name)
        results.register([(checked.candidate, " ".join(checked.problems) or None)])
        return checked.candidate.name
    return None


def _pairs(results: Results, iteration: int) -> Iterator[Pair]:
    """Those not tried before that are expected to score above every candidate."""
    analysis = results.analysis
    rows = analysis.named("merge_contenders", best=_BEST, recent=_RECENT_ITERATIONS, iteration=iteration)
    contenders = {row["serial"]: row["candidate"] for row in rows}
    names, parents = dict(contenders), defaultdict(list)
    for row in analysis.rows("from ancestry"):
        parents[row["serial"]].append(row["parent_serial"])
        names.setdefault(row["parent_serial"], row["parent_ref"])
    earlier = analysis.rows("select parent_serial, other_serial from merges where iteration < ?", [iteration])
    tried, lines = {frozenset(row.values()) for row in earlier}, {n: _line(n, parents) for n in contenders}
    bases = {
        pair: base
        for pair in combinations(contenders, 2)
        if (base := max(lines[pair[0]] & lines[pair[1]], default=None))
        and base not in pair
        and frozenset(pair) not in tried
    }
    if not bases:
        return
    scores: dict[str, Scores] = {
        row["candidate"]: dict(zip(row["sample_ids"], row["scores"], strict=True))
        for row in analysis.named(
            "merge_scores", candidates=[names[n] for n in {*contenders, *bases.values()}]
        )
    }
    most = max(map(len, scores.values()), default=0)
    best = max((fmean(each.values()) for each in scores.values() if len(each) == most), default=0)
    for (one, other), base in bases.items():
        expected = expected_score(*(scores.get(names[n], {}) for n in (base, one, other)))
        if expected is not None and expected > best + _ROUNDING:
            yield Pair(one, other, base, expected)


def _line(serial: int, parents: Mapping[int, list[int]]) -> set[int]:
    """The version and its ancestors."""
    line, waiting = {serial}, [serial]
    while waiting:
        new = set(parents.get(waiting.pop(), ())) - line
        line |= new
        waiting += new
    return line


def _draft(name: str, tree: Tree, parent: Candidate, other: Candidate, is_app: bool) -> Draft:
    """The merged files as a proposal that changes `parent`."""
    prefix, paths = APP_FOLDER * is_app, tree.differences(parent.tree)
    own = [path for path in paths if path in tree.files and (is_app or path != HARNESS_FILE)]
    return Draft(
        name,
        "" if is_app else tree.source,
        parent.name,
        f"The edits of {parent.name} and {other.name} together keep the samples that each one fixed.",
        described=True,
        others=Tree({prefix + path: tree.files[path] for path in own}, tree.load),
        deleted=[path for path in paths if path not in tree.files],
    )
