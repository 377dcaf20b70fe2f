"""Takes a sample that cannot be scored out of every candidate's score, within limits.

Scoring it 0 would hold an outside fault against one candidate, and leaving it out for that one alone would
unpair the comparisons. But leaving it out for all takes points from those who had earned them, and a harness
can provoke such faults. So each candidate may remove only very few samples on which another has scored.
"""

from collections import Counter
from collections.abc import Sequence

import orjson

from meta_harness.core.observer import Observer
from meta_harness.errors import IncompleteError, InputError, ProviderUnavailableError
from meta_harness.evaluation.results import Results
from meta_harness.evaluation.scheduler import Failure
from meta_harness.records import Candidate, Step

_NAMED = 3


class TooManyFailuresError(IncompleteError):
    """More samples fail for this candidate than can be set aside, though the model and the scorer work."""

    def __init__(self, candidate: str, failures: Sequence[Failure], *, contested: bool = False) -> None:
        tried = [failure for failure in failures if failure.error]
        names = ", ".join(failure.sample.sample_id for failure in tried[:_NAMED])
        self.contested = contested
        """Whether other candidates have scored on some of the samples."""
        self.reason = (
            f"{len(tried)} of its samples could not be scored, too many to set aside, such as {names}"
        )
        """Without the errors, which may quote the scorer."""
        super().__init__(
            f"The evaluation of {candidate} is incomplete: {self.reason}. Nothing was scored as wrong. "
            f"Mend the cause and run it again. First error: {tried[0].error}"
        )
        if isinstance(tried[0].error, InputError):
            self.exit_status = InputError.exit_status


def most_set_aside(size: int) -> int:
    """Of one dataset's split with this many samples, for all candidates together."""
    return min(size // 2, max(3, size // 10))


def set_aside(
    results: Results, candidate: Candidate, split: str, failures: Sequence[Failure], observer: Observer
) -> None:
    """Stores all of the failures, or raises TooManyFailuresError."""
    earlier = results.analysis.rows("from set_aside where split = ?", [split])
    known = {row["sample_id"] for row in earlier}
    failures = [failure for failure in failures if failure.sample.sample_id not in known]
    contested = _contested(results, candidate, failures) if failures and split != "train" else set()
    counts = Counter([*(row["dataset"] for row in earlier), *(each.sample.dataset for each in failures)])
    sizes = {name: len(dataset.splits.get(split, ())) for name, dataset in results.task.datasets.items()}
    taken = sum(row["is_contested"] for row in earlier if row["candidate"] == candidate.name)
    if split != "train" and (
        not all(failure.error for failure in failures)
        or any(counts[each.sample.dataset] > most_set_aside(sizes[each.sample.dataset]) for each in failures)
        or (contested and taken + len(contested) > max(1, sum(sizes.values()) // 100))
    ):
        raise TooManyFailuresError(candidate.name, failures, contested=bool(contested))
    for sample, error in failures:
        detail = orjson.dumps({"is_contested": sample.sample_id in contested}).decode()
        step = Step("set_aside", output=str(error), detail=detail)
        results.add_unscored(candidate, sample, 0, [step])
        effect = f"{candidate.name} learns without it" if split == "train" else "it counts for no candidate"
        observer.note(f"Set aside {split} sample {sample.sample_id}; {effect}. {error}")


def _contested(results: Results, candidate: Candidate, failures: Sequence[Failure]) -> set[str]:
    """The samples on which another candidate scored, having come through the step that failed here."""
    rows = results.analysis.rows(
        "select sample_id, max(calls) as calls from trials "
        "where candidate <> ? and score > 0 and list_contains(?, sample_id) group by sample_id",
        [candidate.name, [failure.sample.sample_id for failure in failures]],
    )
    calls = {row["sample_id"]: row["calls"] for row in rows}
    return {
        sample.sample_id
        for sample, error in failures
        if sample.sample_id in calls
        and (calls[sample.sample_id] or not isinstance(error, ProviderUnavailableError))
    }
