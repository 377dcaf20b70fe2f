"""When a search stops. These decisions need no Prefect."""

import pytest

from meta_harness.errors import InputError


def iterate(folder, **asked):
    """The numbers of the iterations that one run makes."""
    made = []
    with folder.open() as run:
        plan = run.plan(**asked)
        while iteration := plan.next():
            run.propose(run.analyze(), iteration, plan.target)
            made.append(iteration)
        plan.finish()
    return made


@pytest.fixture
def idle(folder):
    """Its seed never fails, so `rules` has nothing to propose."""
    folder.run_trials("ask")
    return folder


def test_iterations_is_a_total_and_more_adds(idle):
    assert iterate(idle, iterations=1) == [1]
    assert iterate(idle, iterations=1) == []
    assert iterate(idle, iterations=2) == [2]
    assert iterate(idle, more=1) == [3]


def test_patience_outlasts_resuming_and_more_renews_it(idle):
    idle.configure(search={"patience": 2})
    assert iterate(idle, iterations=5) == [1, 2]
    assert iterate(idle, iterations=5) == []
    assert iterate(idle, more=3) == [3, 4]


@pytest.mark.parametrize("asked", [{"iterations": 1, "more": 1}, {"more": -1}, {"iterations": -1}])
def test_a_senseless_number_is_refused(folder, asked):
    with pytest.raises(InputError, match="iterations"):
        iterate(folder, **asked)
