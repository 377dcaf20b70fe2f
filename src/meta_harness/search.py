"""The steps of a search, and when it stops. Every decision follows from the store alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

from meta_harness.analysis.connection import Row
from meta_harness.analysis.formatting import result_line
from meta_harness.analysis.lookup import with_pass_k
from meta_harness.core.event_loop import EventLoop
from meta_harness.core.observer import Observers
from meta_harness.errors import BudgetExhaustedError, InputError, MetaHarnessError, StoppedError
from meta_harness.evaluation.evaluator import Evaluator
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.set_aside import TooManyFailuresError
from meta_harness.records import BASELINE, Candidate
from meta_harness.store.releases import live_release
from meta_harness.store.runs import Run

if TYPE_CHECKING:
    from meta_harness.evaluation.sealed import Look
    from meta_harness.proposer.folder import ProposerFolder

_FAILURES_IN_A_ROW = 3


class Search:
    """An open workspace's steps as plain calls, for `Workspace`, commands and flows to put in order."""

    def __init__(
        self, project: Project, evaluator: Evaluator, loop: EventLoop, observer: Observers, run: Run
    ) -> None:
        self.run = run
        self.project, self.evaluator, self.loop, self.observer = project, evaluator, loop, observer
        self.results, self.budget = evaluator.results, evaluator.runner.gateway.budget

    def plan(self, iterations: int | None = None, more: int | None = None) -> Plan:
        return Plan(self, iterations, more)

    def pending(self) -> list[str]:
        """Candidates to evaluate, seeds first. Registers seeds that are new or edited."""
        seeds = [seed.name for seed in self.results.register_seeds()]
        self.results.record_standings()
        rows = self.results.analysis.named("pending")
        waiting = {row["candidate"] for row in rows}
        others = [row["candidate"] for row in rows if row["origin"] != "seed"]
        return [name for name in seeds if name in waiting] + others

    def groups(self, names: Sequence[str]) -> list[Sequence[str]]:
        """What to pass to each `evaluate`. Candidates share batches, but a race needs the baselines first."""
        if not self.evaluator.uses_batches:
            return [[name] for name in names]
        return [
            list(group) for _, group in groupby(names, lambda n: self._is_raced(self.results.candidate(n)))
        ]

    def evaluate(self, *names: str) -> None:
        """Scores them on the search split."""
        self.loop.wait(self.evaluator.together([partial(self._evaluate, name) for name in names]))

    def _is_raced(self, candidate: Candidate) -> bool:
        """Only proposals are: seeds and your own files are baselines."""
        return self.results.task.config.search.racing and candidate.origin not in ("seed", "user")

    async def _evaluate(self, name: str) -> None:
        from meta_harness.evaluation.racing import race_for

        results, candidate = self.results, self.results.candidate(name)
        if results.is_dropped(name):
            self.observer.note(result_line(results.analysis, name))
            return
        self.run.enter("evaluate", name)
        try:
            race = race_for(results, candidate) if self._is_raced(candidate) else None
            await self.evaluator.evaluate(candidate, race=race)
        except TooManyFailuresError as error:
            # If a seed fails on samples that no candidate was ever scored on, the task is at fault.
            if candidate.origin == "seed" and not error.contested:
                raise
            self.observer.note(str(error))
            results.eliminate(candidate, f"{error.reason}; `eval {name}` tries again")
        results.record_standings()
        self.observer.note(result_line(results.analysis, name))

    def evaluate_pending(self, evaluate: Callable[..., None] | None = None) -> BudgetExhaustedError | None:
        """What an iteration's budget cannot pay for waits for the next. Returns that stop, if any."""
        try:
            for names in self.groups(self.pending()):
                (evaluate or self.evaluate)(*names)
            if self.evaluator.waves:
                self.evaluate()  # An earlier run's batches, if nothing was pending.
            for name in self.merge():
                (evaluate or self.evaluate)(name)
        except BudgetExhaustedError as error:
            if error.scope != "iteration":
                raise
            self.observer.note(str(error))
            return error
        return None

    def merge(self) -> list[str]:
        """Once after each iteration, merges two candidates. Returns the result if it passed the checks."""
        from meta_harness.proposer.merge import try_merge

        if not (name := self.loop.wait(try_merge(self.evaluator))):
            return []
        row = self.results.registered()[name]
        self.observer.note(f"{name}: {row['hypothesis']}")
        if row["rejection"]:
            self.observer.note(result_line(self.results.analysis, name))
        return [] if row["rejection"] else [name]

    def begin_single_iteration(self, evaluate_pending: Callable[[], object]) -> int:
        """For a proposal outside a plan. Evaluates first if nothing has a score to give the proposer."""
        self.prepare_proposer()
        if not self.results.analysis.named("best"):
            evaluate_pending()
        iteration = self.next_iteration()
        self.budget.begin_iteration(iteration)
        self.run.count(iteration, 1, 1)
        return iteration

    def prepare_proposer(self) -> None:
        """Raises what would keep any proposal from being made or accepted."""
        from meta_harness.proposer import iteration as proposer
        from meta_harness.proposer.checks.checker import require_passing_baseline

        proposer.prepare(self.evaluator)
        self.loop.wait(require_passing_baseline(self.evaluator))

    def next_iteration(self) -> int:
        from meta_harness.proposer import iteration as proposer

        return proposer.next_iteration(self.results)

    def analyze(self) -> ProposerFolder:
        """The findings, with the history behind them, as the proposer is to see them."""
        from meta_harness.proposer import iteration as proposer

        self.run.enter("analyze")
        return proposer.analyze(self.evaluator)

    def propose(self, findings: ProposerFolder, iteration: int, target: int) -> list[str]:
        """One turn of the proposer. Returns the candidates that passed the checks."""
        from meta_harness.evaluation.baseline import require_working_baseline
        from meta_harness.proposer import iteration as proposer

        self.run.enter("propose")
        require_working_baseline(self.results)
        kind, preflight = self.project.config.proposer.kind, self.evaluator.runner.model.preflight
        # Nothing is paid for proposals while the model that would evaluate them is out of reach.
        if preflight and proposer.configured(self.results.task).max_usd() != 0:
            self.loop.wait(preflight())
        count = self.project.config.proposer.parallel
        who = f"the `{kind}` proposer is" if count == 1 else f"{count} `{kind}` proposers are"
        self.observer.note(f"Iteration {iteration}: {who} working.")
        result = self.loop.wait(proposer.propose(self.evaluator, findings, iteration, target))
        for name in result.rejected:
            self.observer.note(result_line(self.results.analysis, name))
        if result.error:
            self.observer.note(
                f"Iteration {iteration} failed{' in part' * (result.status != 'failed')}: {result.error}"
            )
        elif result.status == "empty":
            self.observer.note(f"Iteration {iteration} proposed nothing.")
        return list(result.candidates)

    def frontier(self) -> list[Row]:
        return self.results.analysis.rows(
            "select candidate, score, low, high, tokens, cost_usd, latency_p50_s, latency_p95_s from frontier"
        )

    def score(self, harness: str) -> Row:
        """Scores a file or a candidate on the whole search split, and returns its row of `result`."""
        candidate, analysis = self.results.resolve(harness), self.results.analysis
        self.run.enter("evaluate", candidate.name)
        self.loop.wait(self.evaluator.evaluate(candidate))
        self.results.record_standings()
        [row] = analysis.named("result", candidate=candidate.name)
        return row | {"spent_usd": self.budget.spent_usd}

    def new_finalist(self) -> str | None:
        """The leader, if it beats the incumbent on the search split and was never tested or released."""
        release = live_release(self.results.layout)
        rows = self.results.analysis.named("new_finalist", live=release and release.candidate)
        if not rows:
            return None
        # The live release's source may be registered under another name too. Do not test it against itself.
        leader = self.results.candidate(rows[0]["candidate"])
        return None if release and release.version == leader.version else leader.name

    def test(
        self, names: Sequence[str] = (), against: str | None = None, *, nightly: bool = False
    ) -> tuple[Look, list[Row]]:
        """One look at the sealed split, and a row for each candidate and split."""
        from meta_harness.evaluation.sealed import sealed_test

        if self.project.config.app and not names:
            # If the app has changed, who leads is known only once the leaders are scored with the changes.
            self.evaluate_pending()
        self.run.enter("test")
        look = self.loop.wait(sealed_test(self.project, self.evaluator, names, against, nightly=nightly))
        analysis = self.results.analysis
        return look, with_pass_k(analysis, analysis.named("look", look_id=look.look_id))

    def transfer(self, names: Sequence[str] = (), models: Sequence[str] = ()) -> list[Row]:
        from meta_harness.evaluation.transfer import transfer

        self.run.enter("transfer")
        return self.loop.wait(transfer(self.project, self.evaluator, names, models))


class Plan:
    """Brings the workspace to `iterations` in all, or `more` beyond those it has.

    A failed iteration counts toward this run's number, but not toward the workspace's total.
    """

    def __init__(self, search: Search, iterations: int | None = None, more: int | None = None) -> None:
        if iterations is not None and more is not None:
            raise InputError("Give `iterations` or `more`, not both.")
        if min(iterations or 0, more or 0) < 0:
            raise InputError("The number of iterations cannot be negative.")
        self._search, self._results = search, search.results
        results = search.results
        self._adding = more is not None
        self._first = search.next_iteration()
        self._done = len(results.analysis.rows("select iteration from iterations where status <> 'failed'"))
        if more is not None:
            iterations = self._done + more
        self.target: int = results.task.config.search.iterations if iterations is None else iterations
        self.remaining: int = max(0, self.target - self._done)

    def check(self) -> None:
        """Raises what would fail every iteration, before the seeds are paid for."""
        from meta_harness.proposer import iteration as proposer

        search, task = self._search, self._results.task
        models = {"model": task.config.model}
        if self.remaining:
            self._results.analysis.enable_cache()
            search.prepare_proposer()
            search.loop.wait(search.evaluator.runner.prepare())
            if model := proposer.configured(task).model():
                models["proposer"] = model
        search.evaluator.runner.gateway.check_before_spending(models | task.judges())

    def next(self) -> int | None:
        """The iteration to run now, with its budget begun; or None, having told the user why."""
        self._search.budget.end_iteration()
        history = self._results.analysis.named("progress")
        own = [row for row in history if row["iteration"] >= self._first]
        reason = self._reason_to_stop(history, own)
        if reason:
            self._search.observer.note(reason)
            self._search.run.remark = reason
        if reason or len(own) >= self.remaining:
            return None
        if self._results.task.config.app:
            self._require_running_app()
        iteration = self._search.next_iteration()
        self._search.budget.check_time()
        self._search.budget.begin_iteration(iteration)
        self._search.run.count(iteration, len(own) + 1, self.remaining)
        return iteration

    def finish(self) -> None:
        """Raises if the run left work undone, or its proposer ended in failure without one success."""
        own = self._results.analysis.rows("from iterations where iteration >= ?", [self._first])
        failures = [row for row in own if row["status"] == "failed" and not row["accepted"]]
        if own and (len(failures) == len(own) or _failing(own)):
            raise MetaHarnessError(
                f"The proposer failed in {len(failures)} of {len(own)} iterations. Mend the cause and run "
                f"the search again. Last error: {own[-1]['error']}"
            )
        if waiting := self._search.pending():
            raise StoppedError(
                f"The iteration's budget ran out before {', '.join(waiting)} could be evaluated. "
                "Run the search again to go on."
            )
        self._search.run.count(None)

    def _require_running_app(self) -> None:
        """A better prompt may mend an app that cannot read its replies, but not one that never asks."""
        for row in self._results.analysis.named("result", candidate=BASELINE):
            if row["status"] == "evaluated" and not (row["works"] or row["tokens"]):
                raise InputError(
                    "Your app fails on every sample before it calls a model, so there is nothing to search "
                    "from. `trace baseline` shows where. Mend the app or [app], and search again. If the "
                    "cause was a service or a variable's value, any edit to the app has it scored again.\n\n"
                    f"{row['fault']}"
                )

    def _reason_to_stop(self, history: list[Row], own: list[Row]) -> str | None:
        if not self.remaining and self.target:
            return f"Iterations done: {self._done} of {self.target} asked for. `search --more N` adds more."
        if len(own) >= self.remaining:
            return None
        if _failing(own):
            return f"Stopping: the proposer failed {_FAILURES_IN_A_ROW} times in a row."
        # `more` or a new total restarts the count toward `patience`; resuming does not.
        patience = self._results.task.config.search.patience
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
