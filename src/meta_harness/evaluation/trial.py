"""One trial: the harness solves a sample in the runtime, calls the gateway, and is graded by the domain."""

import asyncio
import time
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import orjson

from meta_harness.core.config.model import ModelConfig
from meta_harness.core.media import names_in, reference, sha256_of
from meta_harness.core.observer import Observer
from meta_harness.domains.base import Service, failed
from meta_harness.errors import UNREACHABLE, InputError, RequestError, UnscoredError
from meta_harness.evaluation.files import file_access, files_in, store_files
from meta_harness.evaluation.latency import Stopwatch
from meta_harness.evaluation.task import Task
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.models.batches.replay import Replay
from meta_harness.models.caller import Caller, call_step, describe
from meta_harness.models.gateway import Gateway, with_cloud_variables
from meta_harness.models.request import parse_request
from meta_harness.records import BASELINE, Candidate, Grade, Outcome, Sample, SolveLimits, Step, Trial
from meta_harness.runtime import Runtime
from meta_harness.store.blobs import Blobs
from meta_harness.store.layout import Layout

if TYPE_CHECKING:
    from meta_harness.evaluation.corpus import CorpusService
    from meta_harness.runtime.bundle import Bundle

KeepUnscored = Callable[[Sample, int, Sequence[Step]], None]
"""Takes the sample, repeat and steps of an attempt that ended in an exception."""

_MOST_RERUNS = 3
_WITHOUT_EFFECTS = ("model", "http", "corpus", "documents", "embed", "file")


class Runner:
    """All that a task's trials need. It stores nothing, so a server and a release check use it too."""

    def __init__(
        self, task: Task, runtime: Runtime, gateway: Gateway, corpora: Path, observer: Observer
    ) -> None:
        """`corpora` is the folder of the search indexes."""
        self.task, self.runtime, self.gateway, self.observer = task, runtime, gateway, observer
        self.models = {table: gateway.client(model) for table, model in task.config.all_models().items()}
        self.model = self.models["model"]
        self.blobs = Blobs(Layout(runtime.owner))
        self.pay: Callable[[], None] | None = None
        """Called before each of its trials' calls that the cache cannot answer. It may raise."""
        self._corpora = corpora
        self._prepared = False

    @staticmethod
    def of(
        task: Task, layout: Layout, hidden: Sequence[Path], gateway: Gateway, observer: Observer
    ) -> "Runner":
        """With a runtime of its own, in which no candidate can read the `hidden` paths."""
        config = task.config
        app = with_cloud_variables(config.app, config.all_models().values())
        runtime = Runtime(config.sandbox, layout.root, hidden, task.domain.concurrency, observer, app)
        return Runner(task, runtime, gateway, layout.corpora, observer)

    @cached_property
    def corpus(self) -> "CorpusService":
        from meta_harness.evaluation.corpus import CorpusService

        task, check = self.task, self.gateway.budget.check_time
        return CorpusService(
            task.domain, task.datasets, task.scope.corpus, self._corpora, self.observer.note, check
        )

    def variant(
        self, *, task: Task | None = None, gateway: Gateway | None = None, runtime: Runtime | None = None
    ) -> "Runner":
        """A runner for the same data with another model, gateway or runtime. Closing this one closes both."""
        other = Runner(
            task or self.task, runtime or self.runtime, gateway or self.gateway, self._corpora, self.observer
        )
        other.corpus, other._prepared = self.corpus, self._prepared
        return other

    async def prepare(self) -> None:
        """Raises what would keep every trial from running. Only the first call does any work."""
        if not self._prepared:
            for note in await self.task.domain.prepare():
                self.observer.note(note)
            if self.task.config.corpus.is_traced:
                await self.corpus.prepare()
            for judge in self.task.domain.judges:
                await self.gateway.client(judge).prepare()
            self._prepared = True

    async def close(self) -> None:
        if "corpus" in vars(self):
            self.corpus.close()
        await self.task.domain.close()


class TrainedHarness:
    """A candidate in its sandbox, with one dataset. If it fails to load or learn, so does each trial."""

    def __init__(
        self,
        runner: Runner,
        candidate: Candidate,
        dataset: Dataset,
        *,
        graded_by: Task | None = None,
        keep_unscored: KeepUnscored | None = None,
    ) -> None:
        """`graded_by` is another task, whose samples it is to be tried on."""
        self.runner, self.candidate, self.dataset = runner, candidate, dataset
        self.row: Sample | None = None
        """The train row that is being learned, where that is known."""
        self.shown = 0
        """How many train rows a corpus search may find."""
        self.train_files = files_in(dataset, "train")
        self._graded_by, self._keep_unscored = graded_by, keep_unscored
        # A document's label is one label, which may itself hold "; ", or a train row's several, joined.
        self._labels = {sample.target: sample.targets for sample in dataset.splits["train"]}
        self._labels.update({label: (label,) for label in dataset.labels})
        self._failure: Outcome | None = None
        self._tracebacks: list[Step] = []
        self.session = runner.runtime.session(candidate, runner.task.described(dataset))

    async def __aenter__(self) -> Self:
        if self.dataset.files:
            datasets = [self.dataset, *(self._graded_by.datasets.values() if self._graded_by else ())]
            await asyncio.to_thread(store_files, datasets, self.runner.blobs)
        await self.session.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.__aexit__()

    async def learn(self, skipped: set[str] | None = None) -> list[Trial]:
        """Loads, learns and freezes. Returns the online trials, if any, then the pass as a whole.

        Given `skipped`, even if empty, it learns a row at a time, and leaves out those ids.
        """
        attempt = Attempt(self, Sample("learn", self.dataset.name, "train", "", "", ()), 0)
        train, trials = self.dataset.splits["train"], []
        outcome = await attempt.run(partial(self.session.load, attempt))
        if outcome.status != "ok" and self.runner.runtime.app and self.candidate.name == BASELINE:
            # As a score of 0, this would make any proposal that starts look like a gain.
            place = f" at {outcome.error_site}" if outcome.error_site else ""
            raise InputError(
                f"The app cannot be imported{place}: {outcome.error}\n"
                "Mend it, or set what it lacks under [app]: `python` for packages, `env` for variables."
            )
        online = outcome.status == "ok" and (
            self.runner.task.config.task.learning == "online" or outcome.output["online"]
        )
        batches = [[sample] for sample in train] if online or skipped is not None else [train]
        for number, batch in enumerate(batches):
            if outcome.status != "ok":
                break
            self.row = batch[0] if len(batch) == 1 else None
            if self.row and self.row.sample_id in (skipped or ()):
                continue
            self.runner.gateway.budget.check_time()
            prediction = None
            if online:
                self.shown = number
                trials.append(await self.trial(batch[0], 0))
                prediction = trials[-1].grade.prediction
            self.shown = number + 1 if online else len(train)
            examples = [_example(sample, prediction) for sample in batch]
            outcome = await attempt.run(partial(self.session.learn, examples, attempt))
        self.row, self.shown = None, len(train)
        if outcome.status == "ok":
            outcome = await self.session.freeze(attempt)
        whole = attempt.finish(Grade("ok") if outcome.status == "ok" else failed(outcome), self._labels)
        attempt.reset()
        if outcome.status != "ok":
            self._failure = replace(outcome, error=f"before solving: {outcome.error}")
            self._tracebacks = [step for step in whole.steps if step.kind == "traceback"]
        return [*trials, whole]

    async def trial(self, sample: Sample, repeat: int, replay: Replay | None = None) -> Trial:
        """Raises where a fault is not the candidate's, and with `replay` where a call waits for a batch."""
        attempt = Attempt(self, sample, repeat, replay)
        if self._failure:
            attempt.steps += self._tracebacks
            return attempt.finish(failed(self._failure), self._labels)
        domain, dataset = self.runner.task.domain, self.dataset
        if self._graded_by and sample.split != "train":
            domain, dataset = self._graded_by.domain, self._graded_by.datasets[sample.dataset]
        try:
            grade = await domain.run_trial(sample, dataset, attempt)
        except BaseException:
            if self._keep_unscored:
                self._keep_unscored(sample, repeat, attempt.steps)
            raise
        finally:
            attempt.close()
        if self.runner.task.config.corpus.source:
            attempt.steps += await self.runner.corpus.check_sources(sample, attempt.steps)
        return attempt.finish(grade, self._labels)

    async def answer(self, sample: Sample) -> Trial:
        """As `serve` would answer it, so nothing grades it. The prediction is the whole output."""
        if self._failure:
            return await self.trial(sample, 0)
        with closing(Attempt(self, sample, 0)) as attempt:
            outcome = await self.runner.task.domain.answer(sample.input, attempt)
        output = orjson.dumps(outcome.output).decode()
        grade = Grade("ok", prediction=output) if outcome.status == "ok" else failed(outcome)
        return attempt.finish(grade, self._labels)


def _example(sample: Sample, prediction: str | None) -> dict[str, Any]:
    return {"input": sample.input, "label": sample.target, "labels": sample.targets, "prediction": prediction}


class Attempt:
    """The host's side of a trial, or of learning: answers the harness's requests, and traces them."""

    def __init__(
        self, harness: TrainedHarness, sample: Sample, repeat: int, replay: Replay | None = None
    ) -> None:
        self._replay = replay
        self.steps: list[Step] = []
        self.resets: list[Callable[[], None]] = []
        self._terms: dict[str, Any] = {
            "candidate": harness.candidate.name,
            "setup": harness.runner.task.scope.setups.get(sample.dataset),
            "split": sample.split,
            "sample_id": sample.sample_id,
            "replay": replay,
        }
        self._is_timed = harness.runner.task.config.objective.is_timed and sample.split in ("search", "test")
        self._stopwatch = Stopwatch(overlap=self._is_timed)
        self._own_files = names_in(sample.input) if harness.dataset.files else ()
        self._files = file_access(harness.runner.blobs, self._own_files, harness.train_files)
        self._caller = Caller(
            harness.runner.models,
            partial(_record_call, self.steps, self._stopwatch),
            self._files,
            pay=harness.runner.pay,
            repeat=repeat,
            **self._terms,
        )
        self.services: dict[str, Service] = {
            "model": self._caller.model,
            "corpus": self._search,
            "documents": self._documents,
            "embed": self._embed,
        }
        if harness.dataset.files:
            self.services["file"] = self._read_file
        if harness.runner.task.config.app:
            self.services["http"] = self._http
        self._harness, self._runner = harness, harness.runner
        self._sample, self.repeat = sample, repeat
        self._started_at, self._started = time.time(), time.monotonic()
        self._kept = 0
        self.services |= self._runner.task.domain.services(self)

    @property
    def bundle(self) -> "Bundle | None":
        return self._harness.session.bundle

    @property
    def refusal(self) -> str | None:
        return self._caller.refusal

    async def solve(self, query: str, terms: SolveLimits | None = None) -> Outcome:
        self._kept = len(self.steps)
        # From the input alone: the sample's id is a digest of its label too.
        seed = zlib.crc32(query.encode()) + self.repeat
        solving = partial(self._harness.session.solve, query, self, seed, terms)
        return await self.run(solving, _MOST_RERUNS, terms)

    async def run(
        self, work: Callable[[], Awaitable[Outcome]], reruns: int = 0, terms: SolveLimits | None = None
    ) -> Outcome:
        """Raises InputError where a seed fails for want of a setting.

        An app's client may give up on a call that queues or meets an outage, which is not the app's fault.
        The work then runs again, with the reply at hand.
        """
        try:
            outcome = await work()
            while await self._caller.settle():
                if (reruns := reruns - 1) < 0:
                    raise UnscoredError(
                        "The app's client keeps hanging up before the model replies. Raise its timeout, or "
                        "lower `[model] concurrency`."
                    )
                if terms:
                    terms.before_restart()
                self.restart()
                outcome = await work()
        finally:
            self._caller.close()
        self._stopwatch.finished(outcome.own_s)
        if self._is_timed and self._stopwatch.latency_s is None:
            raise InputError(
                "[objective] names a latency, but a batch or an earlier version of meta-harness cached these "
                "replies without their times. To pay for them again and time them, move store/calls.sqlite "
                "aside. "
                "Or take the latency out of [objective]."
            )
        refusal = self._caller.refusal
        if refusal:
            outcome = Outcome("error", error=refusal)
        if self._harness.candidate.origin == "seed" and (
            refusal or (outcome.error or "").startswith(UNREACHABLE)
        ):
            raise InputError(outcome.error)
        return outcome

    def record(self, step: Step) -> None:
        self.steps.append(step)

    def restart(self) -> None:
        """Forgets a try that the sandbox is about to repeat."""
        del self.steps[self._kept :]
        self._caller.restart()
        self._stopwatch.restart()
        self.reset()

    def reset(self) -> None:
        for reset in self.resets:
            reset()

    def close(self) -> None:
        self.reset()
        # They refer to the attempt, whose trace would stay in memory until the next collection.
        self.services.clear()
        self.resets.clear()

    async def call(self, service: str, arguments: dict[str, Any]) -> Any:
        if service not in self.services:
            raise RequestError(f"This domain has no `{service}`; it offers {', '.join(self.services)}.")
        # An environment is built anew for each run, so its tools may be called again.
        if (
            self._replay
            and service not in _WITHOUT_EFFECTS
            and not self._runner.task.config.custom.environment
        ):
            self._replay.before_side_effect()
        return await self._stopwatch.serve(service, partial(self.services[service], arguments))

    def file_paths(self) -> dict[str, str]:
        return {reference(name): str(self._runner.blobs.path(sha256_of(name))) for name in self._own_files}

    async def retrieved(self) -> list[dict[str, str]]:
        if not self._runner.task.config.corpus.is_traced:
            return []
        return await self._runner.corpus.retrieved(self._sample, self.steps)

    async def consult(self, model: ModelConfig, arguments: dict[str, Any], *, fresh: bool = False) -> str:
        request = parse_request(arguments, model)
        completion = await self._runner.gateway.client(model).complete(
            file_access(self._runner.blobs, self._own_files).attach(request),
            fresh=fresh,
            role="judge",
            pay=self._runner.pay,
            **self._terms,
        )
        # Without the system prompt, which says how to grade.
        self.record(call_step("judge", describe(request)[0], completion, {"model": model.name}))
        return completion.reply.text

    async def play_user(self, model: ModelConfig, arguments: dict[str, Any], *, fresh: bool = False) -> Step:
        completion = await self._runner.gateway.client(model).complete(
            parse_request(arguments, model),
            repeat=self.repeat,
            fresh=fresh,
            role="user",
            pay=self._runner.pay,
            **self._terms,
        )
        # Without the prompt and the thinking, which hold the user's instructions.
        step = call_step("user", "", completion, {})
        return step._replace(input=None, detail=orjson.dumps({"model": model.name}).decode())

    def finish(self, grade: Grade, known: Mapping[str, tuple[str, ...]]) -> Trial:
        """`known` gives the labels that a document's label stands for."""
        duration_s = time.monotonic() - self._started
        steps = list(self.steps)
        if app := self._runner.task.config.app:
            from meta_harness.runtime.app import app_redactor

            # It may have put a password into a prompt or its result, as in a tool's error message.
            redact = app_redactor(app)
            steps = list(map(redact.step, steps))
            grade = replace(
                grade,
                prediction=grade.prediction and redact(grade.prediction),
                predictions=tuple(map(redact, grade.predictions)),
                error=grade.error and redact(grade.error),
                feedback=grade.feedback and redact(grade.feedback),
            )
        # A batch does not time its calls.
        latency_s = None if self._replay and self._replay.has_waited else self._stopwatch.latency_s
        times = self._started_at, duration_s, latency_s
        return Trial(self._sample, self.repeat, grade, steps, _retrieved(steps, known), *times)

    async def _http(self, request: dict[str, Any]) -> Any:
        from meta_harness.models.server import answer_tools, is_for_tools

        if is_for_tools(request):
            own = self.services.get("tools")
            schemas = await own({}) if own else self._runner.task.domain.tools()
            return await answer_tools(request, schemas, partial(self.call, "tool"))
        return await self._caller.http(request)

    async def _search(self, arguments: dict[str, Any]) -> Any:
        return await self._runner.corpus.search(
            self._sample.dataset, self._harness.shown, arguments, self.record
        )

    async def _read_file(self, arguments: dict[str, Any]) -> str:
        return await asyncio.to_thread(self._files.answer, arguments)

    async def _documents(self, arguments: dict[str, Any]) -> Any:
        return await self._runner.corpus.documents(
            self._sample.dataset, self._harness.shown, arguments, self.record
        )

    async def _embed(self, arguments: dict[str, Any]) -> Any:
        return await self._runner.corpus.embed(arguments, self.record)


def _record_call(steps: list[Step], stopwatch: Stopwatch, step: Step) -> None:
    steps.append(step)
    stopwatch.called(step)


def _retrieved(steps: list[Step], known: Mapping[str, tuple[str, ...]]) -> list[str] | None:
    labels: set[str] = set()
    for step in steps:
        if step.kind == "retrieve" and step.output:
            for label in {document["label"] for document in orjson.loads(step.output)} - {None, ""}:
                labels.update(known.get(label) or label.split("; "))
    return sorted(labels) or None
