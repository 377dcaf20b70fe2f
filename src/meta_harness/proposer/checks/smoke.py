"""Whether a proposal can run at all."""

import builtins
import re

from meta_harness.evaluation.evaluator import Evaluator
from meta_harness.records import Candidate, Grade

_FIRST, _MOST = 2, 12
_ERROR_CHARS = 500
_LARGE_TRAIN, _QUICK_TRAIN = 1000, 200
_HARNESS_RULE = (
    " The file must define `class Harness(BaseHarness)`, whose `solve` returns what the instructions say."
)


async def smoke_problems(evaluator: Evaluator, candidate: Candidate) -> list[str]:
    """One sample that ends well is enough, right or wrong. A provider's or sandbox's failure propagates."""
    results = evaluator.results
    search = results.scored_samples("search")
    spread = search[:: max(1, len(search) // _MOST)][:_MOST]
    # Learning from a large split can take as long as the evaluation. Only a failure needs confirming on it.
    if any(len(dataset.splits["train"]) > _LARGE_TRAIN for dataset in results.task.datasets.values()):
        quick = await evaluator.try_samples(candidate, spread[:_FIRST], _QUICK_TRAIN)
        if any(trial.grade.status == "ok" for trial in quick):
            return []
    grades: list[Grade] = []
    for samples in filter(None, (spread[:_FIRST], spread[_FIRST:])):
        grades += [trial.grade for trial in await evaluator.try_samples(candidate, samples)]
        if any(grade.status == "ok" for grade in grades):
            return []
        # Ten more would take as long again, each.
        if all(grade.status == "timeout" for grade in grades):
            break
    config = results.task.config
    if config.proposer.sees_traces:
        detail = _detail(grades[0])
    else:
        detail = _outline(grades[0], candidate) + ("" if config.app else _HARNESS_RULE)
    return [f"The smoke run failed on all {len(grades)} samples, the first with status {detail}"]


def _detail(grade: Grade) -> str:
    site = f" (at {grade.error_site})" if grade.error_site else ""
    return f"{grade.status}: {(grade.error or '')[:_ERROR_CHARS]}{site[:_ERROR_CHARS]}"


def _outline(grade: Grade, candidate: Candidate) -> str:
    """The harness chooses an error's text, and could fill it with a trace that this proposer may not see."""
    kinds = [part for part in (grade.error or "").split(": ")[:2] if hasattr(builtins, part)]
    line = re.search(r":(\d{1,5})$", grade.error_site or "")
    file = (grade.error_site or "").rsplit(":", 2)[0]
    place = f" at line {line[1]}{f' of {file}' if file in candidate.tree.files else ''}" if line else ""
    return f"{': '.join([grade.status, *kinds[:1]])}{place}."
