"""The `custom` domain."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from meta_harness.core.config import Config
from meta_harness.core.config.model import ModelConfig
from meta_harness.core.config.task import DatasetConfig
from meta_harness.domains.base import Attempt, Domain, Service, failed
from meta_harness.domains.custom.api import Case, answer_of, text_of
from meta_harness.domains.custom.judge import MAX_ANSWER_CHARS, judge
from meta_harness.domains.custom.pool import FunctionError, FunctionPool
from meta_harness.domains.custom.scorers import SCORERS, VERSION, label_problem
from meta_harness.domains.custom.sources import Sources
from meta_harness.domains.custom.verdict import OWN_METRICS, ScorerVerdict
from meta_harness.errors import InputError, RequestError
from meta_harness.inputs.datasets.load import Dataset, load_dataset, split_files
from meta_harness.records import MAIN_DATASET, Grade, Sample, Step


class Custom(Domain):
    """The workspace's code runs only once a trial or a proposer needs it, and never in this process."""

    name = "custom"

    def __init__(self, root: Path, config: Config) -> None:
        super().__init__(root, config)
        self.settings = config.custom
        self._columns: dict[str, dict[str, str]] = {}
        self._blank_row: dict[str, str] = {}
        self._sources = Sources(root, self.settings)
        self._pool = FunctionPool(root, self.settings, self._sources)
        # A dry run's empty replies must reach no judge, which costs money, and none of the workspace's code.
        self.open_ended = bool(self.settings.tools) or self.settings.scorer not in SCORERS
        objective = config.objective
        self._wanted = {objective.metric, *(each.metric for each in objective.constraints)} - OWN_METRICS

    @property
    def judges(self) -> list[ModelConfig]:
        return [self.settings.judge or self.config.model] if self.settings.scorer == "judge" else []

    def seeds(self) -> dict[str, Path]:
        """Those for tools only where there are tools, and where the model can call them if it must."""
        names = ["zero_shot", "few_shot"]
        if self.settings.tools:
            names += ["look_up"] if self.config.model.provider == "local" else ["look_up", "tool_loop"]
        bundled = super().seeds()
        return {name: bundled[name] for name in names}

    def files(self) -> list[Path]:
        return [*super().files(), *self._sources.paths]

    def identity(self) -> Any:
        settings = self.settings.model_dump(mode="json", exclude={"workers", "timeout_s", "judge"})
        return [
            VERSION if self.settings.scorer in SCORERS else 1,
            settings,
            self._sources.contents,
            [model.identity() for model in self.judges],
            *sorted(self._sources.packages.items()),
        ]

    def load(self, name: str, table: DatasetConfig) -> Dataset:
        from meta_harness.domains.custom.rows import read_whole_rows

        dataset = load_dataset(self.root, name, table, categorical=False, read=read_whole_rows)
        splits = {split: list(map(self._unpack, samples)) for split, samples in dataset.splits.items()}
        for split, file in split_files(table).items():
            for sample in splits[split] if split != "train" else ():
                if problem := label_problem(sample.target, self.settings):
                    raise InputError(
                        f"{self.root / file}: the scorer `{self.settings.scorer}` cannot grade the row "
                        f"{sample.input[:60]!r}: {problem}. Mend it, `label`, or [custom] scorer."
                    )
        if name == MAIN_DATASET:
            self._blank_row = dict.fromkeys(self._columns[splits["search"][0].sample_id], "")
        return replace(dataset, splits=splits)

    def labelled(self, sample: Sample, replaced: Sample | None = None) -> Sample:
        if problem := label_problem(sample.target, self.settings):
            raise InputError(f"The scorer `{self.settings.scorer}` cannot grade by this label: {problem}.")
        task = self.config.task
        if replaced:
            columns = self._columns[replaced.sample_id]
        else:
            # A scorer that missed a column would stop every search, and a label cannot be taken back.
            columns = self._blank_row | _input_cells(sample.input, task.input or ())
        self._columns[sample.sample_id] = columns | ({task.label: sample.target} if task.label else {})
        return sample

    def metrics(self, datasets: dict[str, Dataset]) -> set[str]:
        """What the workspace's own scorer measures is known only when it returns, and is checked then."""
        built_in = {"all_fields"} if self.settings.scorer == "json_fields" else set()
        return super().metrics(datasets) | (self._wanted if self.settings.own_scorer else built_in)

    async def prepare(self) -> list[str]:
        if self.settings.own_scorer or self.settings.tools:
            await self._pool.start()
        return []

    async def close(self) -> None:
        await self._pool.close()

    def tools(self) -> list[dict[str, Any]]:
        if self.settings.tools and not self._pool.schemas:
            # A proposer's instructions are written with or without a loop running, and before any trial.
            with ThreadPoolExecutor(1) as thread:
                self._pool.schemas = thread.submit(asyncio.run, self._describe_tools()).result()
        return self._pool.schemas

    def services(self, attempt: Attempt) -> dict[str, Service]:
        return {"tool": partial(self._call_tool, attempt)}

    async def run_trial(self, sample: Sample, dataset: Dataset, attempt: Attempt) -> Grade:
        outcome = await attempt.solve(sample.input)
        nothing = dict.fromkeys(self._wanted, 0.0)
        if outcome.status != "ok":
            return replace(failed(outcome), metrics=nothing)
        prediction = text_of(answer_of(outcome.output))
        if self.judges and len(prediction) > MAX_ANSWER_CHARS:
            return Grade("invalid_output", error=f"the answer is over {MAX_ANSWER_CHARS:,} characters")
        if sample.split == "train" and label_problem(sample.target, self.settings):
            return Grade("ok", prediction=prediction)
        calls = [_tool_call(step) for step in attempt.steps if step.kind == "tool"]
        case = Case(sample.input, sample.target or None, self._columns[sample.sample_id], calls)
        started = time.monotonic()
        verdict = await self._score(case, outcome.output, attempt)
        detail = text_of({"score": verdict.score, "metrics": verdict.metrics})
        feedback = verdict.feedback or None
        attempt.record(
            Step("score", self.settings.scorer, feedback, time.monotonic() - started, detail=detail)
        )
        for signature in verdict.signatures() if verdict.score < 1 else ():
            attempt.record(Step("symptom", "feedback", signature))
        return Grade("ok", verdict.score, prediction, feedback=feedback, metrics=verdict.metrics)

    async def _score(self, case: Case, output: Any, attempt: Attempt) -> ScorerVerdict:
        scorer = self.settings.scorer
        if scorer in SCORERS:
            return SCORERS[scorer](case, output, self.settings)
        if self.judges:
            return await judge(case, output, self.settings.rubric, self.judges[0], attempt)
        try:
            verdict = ScorerVerdict(
                **await self._pool.call("score", f"The scorer {scorer}", case=case, output=output)
            )
        except FunctionError as error:
            raise FunctionError(
                f"{error}\nThe input was {case.input[:200]!r}, and the output {text_of(output)[:200]}"
            ) from None
        if absent := sorted(self._wanted - verdict.metrics.keys()):
            raise FunctionError(
                f"[objective] names the metric `{absent[0]}`, but the scorer {scorer} returned "
                f"{', '.join(verdict.metrics) or 'no metrics'}. Return it for every sample, or mend the name."
            )
        return verdict

    async def _call_tool(self, attempt: Attempt, request: dict[str, Any]) -> Any:
        name, arguments = request.get("name"), request.get("arguments")
        names = [schema["name"] for schema in self._pool.schemas]
        started = time.monotonic()

        def record(output: str | None, **detail: str) -> None:
            call = text_of({"name": name, "arguments": arguments})
            attempt.record(Step("tool", call, output, time.monotonic() - started, detail=text_of(detail)))

        try:
            if name not in names:
                raise RequestError(
                    f"There is no tool {str(name)[:64]!r}. Tools: {', '.join(names) or 'none'}."
                )
            if not isinstance(arguments, dict):
                raise RequestError("A tool's arguments are a dict.")
            result = await self._pool.call("tool", f"The tool {name}", name=name, arguments=arguments)
        except RequestError as error:
            record(None, error=str(error), kind=error.kind)
            attempt.record(
                Step("symptom", "tool_refused", f"{name if name in names else 'unknown'}: {error.kind}")
            )
            raise
        record(orjson.dumps(result).decode())
        return result

    async def _describe_tools(self) -> list[dict[str, Any]]:
        pool = FunctionPool(self.root, self.settings, self._sources)
        await pool.start()
        await pool.close()
        return pool.schemas

    def _unpack(self, sample: Sample) -> Sample:
        row = orjson.loads(sample.target)
        self._columns[sample.sample_id] = row["columns"]
        return replace(sample, target=row["label"], targets=(row["label"],) if row["label"] else ())


def _input_cells(text: str, names: str | tuple[str, ...]) -> dict[str, str]:
    """The cells that an input is made of. Several are shown as lines of `name: cell`, in order."""
    names = (names,) if isinstance(names, str) else names
    if len(names) == 1:
        return {names[0]: text}
    cells, rest = {}, f"\n{text}"
    for name in reversed(names):
        if (heading := f"\n{name}: ") in rest:
            rest, _, cells[name] = rest.rpartition(heading)
    return cells


def _tool_call(step: Step) -> dict[str, Any]:
    call: dict[str, Any] = orjson.loads(step.input or "{}")
    if step.output is None:
        return {**call, "error": orjson.loads(step.detail or "{}")["error"]}
    return {**call, "result": orjson.loads(step.output)}
