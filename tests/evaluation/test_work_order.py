import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meta_harness.evaluation.scheduler import _lane_count, _related_together
from meta_harness.records import Sample


def work_of(inputs):
    return [(Sample(str(at), "main", "search", text, "", None), 0) for at, text in enumerate(inputs)]


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.sampled_from(["", "a", "b", "c"]), max_size=10))
def test_samples_follow_the_first_that_has_their_document(documents):
    work = work_of(f"{document * 2000} question {at}" for at, document in enumerate(documents))
    firsts = [documents.index(document) if document else at for at, document in enumerate(documents)]
    assert _related_together(work) == [work[at] for at in sorted(range(len(work)), key=firsts.__getitem__)]


@pytest.mark.parametrize(
    ("chars", "concurrency", "lanes"),
    [(125_000, 64, 64), (10, 500, 100), (250_000, 64, 32), (1_000_000, 16, 8), (1_000_000, 2, 2)],
)
def test_fewer_trials_run_at_once_only_on_very_long_inputs(chars, concurrency, lanes):
    assert _lane_count(work_of(["x" * chars] * 100), concurrency) == lanes
