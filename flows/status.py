"""How far a flow run is, what it has spent and what came of it, where Prefect's UI shows that.

On an open page, Prefect's UI reads a run's tags and log again every five seconds, and its artifacts never.
So the tags hold the present, the log holds the history, and the `progress` artifact is a dated copy.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.context import FlowRunContext

from meta_harness.analysis.formatting import dollars
from meta_harness.core.config.model import BudgetConfig
from meta_harness.core.observer import Observer, WorkCount
from meta_harness.flows.descriptions import TAG_MARK
from meta_harness.flows.events import slug
from meta_harness.flows.markdown import Markdown, escaped
from meta_harness.models.budget import Budget

_TICK_S = 4
_CLOSE_S = 15
_LOG_EVERY_S = (10, 300)
_LABEL = "meta-harness."

_current: ContextVar["RunStatus"] = ContextVar("run_status")


def run_status() -> "RunStatus":
    """That of the flow run that is calling."""
    return _current.get()


def is_in_run() -> bool:
    return _current.get(None) is not None


class RunStatus(Observer):
    """Only counts as the work goes. A thread sends what has changed, and a failure in that is a warning."""

    def __init__(self, workspace: Path) -> None:
        context = FlowRunContext.get()
        assert context and context.flow_run and context.flow and isinstance(context.client, SyncPrefectClient)
        self.flow_name = context.flow.name
        self.workspace, self._run, self._client = workspace, context.flow_run, context.client
        self._log = get_run_logger()
        self._started = self._logged_at = time.monotonic()
        self._logged = ""
        self._budget: tuple[Budget, BudgetConfig] | None = None
        self._stage, self._step = "starting", ""
        self._span, self._parts, self._fraction = (0.0, 0.0), 1, 0.0
        self._shares_done: dict[str, float] = {}
        self._work: list[WorkCount] = []
        self.results: list[str] = []
        self._headline = self._ending = ""
        self._pausing = False
        self._waiting: dict[str, tuple[str, Any, str]] = {}
        self._ids: dict[str | None, UUID] | None = None
        self._sent: tuple[list[str], list[str]] | None = None
        self._failing = False
        self._closing = threading.Event()

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Makes it the `run_status`. What it holds at the end of the block is sent before that is left."""
        thread = threading.Thread(target=copy_context().run, args=[self._keep_sending], daemon=True)
        token = _current.set(self)
        thread.start()
        try:
            yield
        finally:
            _current.reset(token)
            self._closing.set()
            thread.join(_CLOSE_S)

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._started

    def remembered(self, name: str, value: Any) -> Any:
        """The value that this run had before it was paused or retried. The first time, `value`."""
        key = _LABEL + name
        if key not in self._run.labels and value is not None:
            self._client.update_flow_run_labels(self._run.id, {key: value})
            self._run.labels[key] = value
        return self._run.labels.get(key)

    def watch(self, budget: Budget, caps: BudgetConfig) -> None:
        self._budget = budget, caps

    def stage(self, name: str, start: float = 0, end: float = 1, parts: int = 1) -> None:
        """Work begins that takes the run from the fraction `start` to `end`, in `parts` evaluations."""
        self._stage, self._step = name, ""
        self._span, self._parts, self._shares_done = (start, end), max(1, parts), {}
        self._fraction = max(self._fraction, start)

    def step(self, name: str) -> None:
        """What the stage is doing, where there is nothing to count."""
        self._step = name

    def begin(self, title: str, done: int, total: int) -> None:
        self._work.append(WorkCount(title, done, total))

    def advance(self) -> None:
        for work in self._work[-1:]:
            work.done += 1

    def end(self) -> None:
        self._percent()
        self._work.pop()

    def note(self, message: str) -> None:
        get_run_logger().info("%s", message)

    def result(self, sentence: str, headline: str) -> None:
        """Something that came of the run. The last `headline`, of about 20 characters, stays as its tag."""
        self.results.append(sentence)
        self._headline = headline

    def finish(self, ending: str, reason: str = "") -> str:
        """`ending` is `finished`, or a word for why not. Returns the message for the run's state."""
        if ending == "finished":
            self._fraction = 1
            opening = self.results
        else:
            where = "" if self._stage == "starting" else f" Stage: {self._stage}."
            opening = [(reason or f"The run was {ending}. Finished work is kept.") + where, *self.results]
        self._ending = ending
        return " ".join([*opening, *[f"Spent {self.spend()}."] * bool(self._budget)]) or "Finished."

    def spend(self) -> str:
        """What this run has spent, and its budget."""
        return " and ".join(self._spend())

    def log(self, more: str | None = None) -> None:
        """Writes a line of progress and spend to the log."""
        self._logged, self._logged_at = self._line(), time.monotonic()
        self._log.info("%s", f"{self._logged} {more}" if more else self._logged)

    def publish(self, name: str, page: str, *description: str) -> None:
        """Keeps one Markdown artifact of this name in the run. Its card cuts a line at about 32 letters."""
        self._waiting[name] = ("markdown", page, _card(description))

    def _spend(self) -> list[str]:
        if not self._budget:
            return []
        budget, caps = self._budget
        tokens = [] if caps.tokens is None else [f"{budget.spent_tokens:,} of {caps.tokens:,} tokens"]
        return [f"{dollars(budget.spent_usd)} of {dollars(caps.usd)}", *tokens]

    def _percent(self) -> int:
        """Of the whole run. It never falls, and only a finished run has 100."""
        # Only the outermost work is the stage's own, and that of a single unit is a preparation.
        # They are kept by title, since evaluations that share batches take turns.
        for work in self._work[:1]:
            if work.total > 1:
                self._shares_done[work.title] = work.done / work.total
        parts = sum(self._shares_done.copy().values())
        start, end = self._span
        now = start + (end - start) * min(1, parts / self._parts)
        self._fraction = max(self._fraction, now)
        return 100 if self._ending == "finished" else min(99, int(100 * self._fraction))

    def _doing(self) -> str:
        for work in self._work[-1:]:
            return str(work) if work.total > 1 else work.title
        return self._step

    def _line(self) -> str:
        spent = self._budget and f"Spent {self.spend()}"
        parts = [f"{self._stage.capitalize()}, {self._percent()}% of the run", self._doing(), spent]
        return " ".join(f"{part}." for part in parts if part)

    def _tags(self) -> list[str]:
        if self._ending == "finished":
            first = self._headline
        elif self._ending:
            first = "" if self._ending == "skipped" else f"{self._ending} at {self._percent()}%"
        else:
            first = "pausing soon" if self._pausing else f"{self._stage}: {self._percent()}%"
        return [TAG_MARK + tag for tag in (first, *self._spend()[:1]) if tag]

    def _card_lines(self) -> list[str]:
        spent = [Markdown(f"{'Spent' if n == 0 else 'and'} {each}") for n, each in enumerate(self._spend())]
        if self._ending == "finished":
            return ["Finished", self._headline[:1].upper() + self._headline[1:], *spent]
        where = Markdown(f"{self._stage.capitalize()}, {self._percent()}%")
        return [self._ending.capitalize(), where, *spent] if self._ending else [where, self._doing(), *spent]

    def _keep_sending(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_TICK_S)
            # A long run logs more rarely, so that its log stays short enough to read.
            least, most = _LOG_EVERY_S
            due = time.monotonic() - self._logged_at >= min(most, max(least, self.age_s / 10))
            if due and not self._ending and self._line() != self._logged:
                self.log()
            try:
                self._send()
            except Exception as error:
                if not self._failing:
                    self._log.warning("Prefect did not take the run's progress or an artifact: %s", error)
                self._failing = True
            else:
                self._failing = False

    def _send(self) -> None:
        run = self._client.read_flow_run(self._run.id)
        was_pausing, self._pausing = self._pausing, bool(run.state and run.state.is_paused())
        if self._pausing and not (was_pausing or self._ending):
            self._log.info(
                "The run pauses when this step is done, and spends until then. Cancel to stop now."
            )
        tags, lines = now = self._tags(), self._card_lines()
        if now != self._sent:
            others = [tag for tag in run.tags if not tag.startswith(TAG_MARK)]
            self._client.update_flow_run(run.id, tags=[*tags, *others])
            dated = [] if self._ending else [time.strftime("As of %H:%M:%S UTC", time.gmtime())]
            if self._budget:
                self._save("progress", "progress", self._percent(), _card([*lines, *dated]))
            self._sent = now
        for name in list(self._waiting):
            artifact = self._waiting.pop(name)
            try:
                self._save(name, *artifact)
            except Exception:
                self._waiting.setdefault(name, artifact)
                raise

    def _save(self, name: str, kind: str, data: Any, description: str) -> None:
        if self._ids is None:
            # A run that is resumed or retried goes on with the artifacts that it has.
            own = ArtifactFilter.model_validate({"flow_run_id": {"any_": [self._run.id]}})
            self._ids = {each.key: each.id for each in self._client.read_artifacts(artifact_filter=own)}
        key = f"{slug(self.workspace)}-{name}"
        if key in self._ids:
            self._client.update_artifact(self._ids[key], ArtifactUpdate(data=data, description=description))
        else:
            new = ArtifactCreate(
                key=key, type=kind, data=data, description=description, flow_run_id=self._run.id
            )
            self._ids[key] = self._client.create_artifact(new).id


def _card(lines: Iterable[str]) -> str:
    return "\n\n".join(escaped(line) for line in lines if line)
