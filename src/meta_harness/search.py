"""The decisions of a search: what to evaluate next, and when to stop. They follow from the store alone."""

from meta_harness.analysis.session import Row
from meta_harness.analysis.words import result_line
from meta_harness.errors import IncompleteError, InputError, MetaHarnessError
from meta_harness.evaluation.evaluate import eliminate, evaluate
from meta_harness.evaluation.preflight import check_before_spending, proposer_model
from meta_harness.evaluation.racing import race_for
from meta_harness.evaluation.registry import register_seeds, stored_candidate
from meta_harness.evaluation.run import Run
from meta_harness.evaluation.set_aside import TooManyFailuresError
from meta_harness.evaluation.standings import record_standings
from meta_harness.proposer import iteration as proposer
from meta_harness.release import live

_FAILURES_IN_A_ROW = 3


def pending(run: Run) -> list[str]:
    """Candidates that a search is to evaluate, seeds first. Registers seeds that are new or edited."""
    seeds = [seed.name for seed in register_seeds(run)]
    record_standings(run)
    rows = run.analysis.named("pending")
    waiting = {row["candidate"] for row in rows}
    return [name for name in seeds if name in waiting] + [
        row["candidate"] for row in rows if row["origin"] != "seed"
    ]


def evaluate_candidate(run: Run, name: str) -> None:
    """Scores it on the search split. Only proposals are raced: seeds and your own files are baselines."""
    candidate = stored_candidate(run.analysis, name)
    raced = run.config.search.racing and candidate.origin not in ("seed", "user")
    try:
        run.wait(evaluate(run, candidate, race=race_for(run, candidate) if raced else None))
    except TooManyFailuresError as error:
        # What fails for a seed, and has worked for nobody, is a fault of the task.
        if candidate.origin == "seed" and not error.contested:
            raise
        run.observer.note(str(error))
        eliminate(run, candidate, f"{error.reason}; `eval {name}` tries again")
    record_standings(run)
    run.observer.note(result_line(run.analysis, name))


def new_finalist(run: Run) -> str | None:
    """The leader, if a look at it could say something new. One that was rolled back is not new."""
    release = live(run.workspace)
    rows = run.analysis.named("new_finalist", live=release and release.candidate)
    if not rows:
        return None
    # Once the live release's file is edited, its source goes by another name, and cannot challenge itself.
    leader = stored_candidate(run.analysis, rows[0]["candidate"])
    return None if release and release.version == leader.version else leader.name


def propose(run: Run, iteration: int, target: int) -> list[str]:
    """One turn of the proposer. Returns the candidates that passed the checks."""
    kind = run.config.proposer.kind
    if kind != "rules" and run.gateway.preflight:
        run.wait(run.gateway.preflight())
    run.observer.note(f"Iteration {iteration}: the `{kind}` proposer is working.")
    result = proposer.propose(run, iteration, target)
    for name in result.rejected:
        run.observer.note(result_line(run.analysis, name))
    if result.error:
        run.observer.note(f"Iteration {iteration} failed: {result.error}")
    elif result.status == "empty":
        run.observer.note(f"Iteration {iteration} proposed nothing.")
    return list(result.candidates)


class Plan:
    """Brings the workspace to `iterations` in all, or `more` beyond those it has.

    A failed iteration uses up one of this run's, but a later run makes up for it.
    """

    def __init__(self, run: Run, iterations: int | None = None, more: int | None = None) -> None:
        if iterations is not None and more is not None:
            raise InputError("Give `iterations` or `more`, not both.")
        if min(iterations or 0, more or 0) < 0:
            raise InputError("The number of iterations cannot be negative.")
        self._run = run
        self._adding = more is not None
        self._first = proposer.next_iteration(run)
        self._done = len(run.analysis.rows("select iteration from iterations where status <> 'failed'"))
        if more is not None:
            iterations = self._done + more
        self.target: int = run.config.search.iterations if iterations is None else iterations
        self.remaining: int = max(0, self.target - self._done)

    def check(self) -> None:
        """Raises what would fail every iteration, before the seeds are paid for."""
        config = self._run.config
        models = {"model": config.model}
        if self.remaining:
            proposer.prepare(self._run)
            self._run.wait(self._run.prepare_domain())
            if config.proposer.kind == "claude":
                models["proposer"] = proposer_model(config.proposer)
        check_before_spending(self._run, models)

    def next(self) -> int | None:
        """The iteration to run now, with its budget begun; or None, having told the user why."""
        self._run.budget.end_iteration()
        if self.remaining:
            self._run.analysis.hold(self._run.store.generations.current)
        history = self._run.analysis.named("progress")
        own = [row for row in history if row["iteration"] >= self._first]
        reason = self._reason_to_stop(history, own)
        if reason:
            self._run.observer.note(reason)
        if reason or len(own) >= self.remaining:
            return None
        iteration = proposer.next_iteration(self._run)
        self._run.budget.check_time()
        self._run.budget.begin_iteration(iteration)
        return iteration

    def finish(self) -> None:
        """Raises if the run left work undone, or its proposer ended in failure without one success."""
        own = self._run.analysis.rows("from iterations where iteration >= ?", [self._first])
        failures = [row for row in own if row["status"] == "failed" and not row["accepted"]]
        if own and (len(failures) == len(own) or _failing(own)):
            raise MetaHarnessError(
                f"The proposer failed in {len(failures)} of {len(own)} iterations. Mend the cause and run "
                f"the search again. Last error: {own[-1]['error']}"
            )
        if waiting := pending(self._run):
            raise IncompleteError(
                f"The iteration's budget ran out before {', '.join(waiting)} could be evaluated. "
                "Run the search again to go on."
            )

    def _reason_to_stop(self, history: list[Row], own: list[Row]) -> str | None:
        if not self.remaining and self.target:
            return f"Iterations done: {self._done} of {self.target} asked for. `search --more N` adds more."
        if len(own) >= self.remaining:
            return None
        if _failing(own):
            return f"Stopping: the proposer failed {_FAILURES_IN_A_ROW} times in a row."
        # Asking for more, or for a new total, renews the patience; resuming does not.
        patience = self._run.config.search.patience
        counted = own if self._adding else history
        asked = [r for r in counted if r["status"] != "failed" and r["target"] in (self.target, None)]
        if len(asked) >= patience and not any(row["advanced"] for row in asked[-patience:]):
            return (
                f"Stopping: {patience} iterations in a row added nothing to the frontier. "
                "To go on, raise [search] patience or run `search --more N`."
            )
        return None


def _failing(rows: list[Row]) -> bool:
    last = rows[-_FAILURES_IN_A_ROW:]
    return len(last) == _FAILURES_IN_A_ROW and all(
        r["status"] == "failed" and not r["accepted"] for r in last
    )
