"""The `custom` domain."""

import asyncio
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import orjson

from meta_harness.core.config import Config
from meta_harness.core.config.model import ModelConfig
from meta_harness.core.config.task import DatasetConfig, ReadingConfig, UserConfig
from meta_harness.core.metrics import stored_name
from meta_harness.domains.base import Attempt, Domain, Service, failed
from meta_harness.domains.custom import OWN_METRICS, Case, ScorerVerdict, answer_of, text_of
from meta_harness.domains.custom.checkers import database_files
from meta_harness.domains.custom.code import code_sandbox
from meta_harness.domains.custom.conversation import Conversation, row_problem
from meta_harness.domains.custom.episode import Episode, tool_calls
from meta_harness.domains.custom.functions import FunctionError, FunctionPool, Sources
from meta_harness.domains.custom.scorers import MAX_ANSWER_CHARS, SCORERS, judge, label_problem
from meta_harness.errors import InputError, SandboxError, UnscoredError
from meta_harness.harness.conversation import messages_of
from meta_harness.harness.labels import normalize
from meta_harness.inputs.datasets.load import Dataset, load_dataset, split_files
from meta_harness.inputs.datasets.spool import Spool
from meta_harness.records import MAIN_DATASET, Grade, LazyText, Outcome, Sample, Step, fetch

if TYPE_CHECKING:
    from meta_harness.inputs.datasets.read import Rows, Shrink

_UNSCORED = Grade("ok", feedback="Not scored: the row has only an input and a label.")


class _Header(NamedTuple):
    """The columns of the main search file, by their role."""

    inputs: dict[str, str]
    """By the name that the settings, and so the lines of an input, give them."""
    label: str | None
    others: list[str]

    @classmethod
    def of(cls, columns: Collection[str], reading: ReadingConfig) -> Self:
        from meta_harness.inputs.datasets.columns import input_names

        named = {normalize(name): name for name in columns} | {name: name for name in columns}
        inputs = {name: named.get(name) or named.get(normalize(name), name) for name in input_names(reading)}
        label = reading.label and (named.get(reading.label) or named.get(normalize(reading.label)))
        return cls(inputs, label, [name for name in columns if name not in (*inputs.values(), label)])


class Custom(Domain):
    """The workspace's code runs only once a trial or a proposer needs it, and never in this process."""

    name = "custom"

    def __init__(self, root: Path, config: Config) -> None:
        super().__init__(root, config)
        self.settings = config.custom
        self.built_in = SCORERS.get(self.settings.scorer)
        """None for the judge and for the workspace's own scorer."""
        if not self.settings.own_scorer and self.settings.scorer not in (names := [*SCORERS, "judge"]):
            raise InputError(f"[custom] `scorer` is one of {', '.join(names)}, or FILE.py:FUNCTION.")
        if not self.built_in:
            self.free_feedback = "feedback" if self.settings.own_scorer else "judge_reason"
        self._rows: dict[str, LazyText] = {}
        """By sample id, JSON that has the whole row under `columns`."""
        self._header: _Header | None = None
        self._sources = Sources(root, self.settings, database_files(root, self.settings))
        hidden = [root, *self.files()]
        self._code = {
            "sandbox": code_sandbox(config).model_dump(),
            "hidden": list(map(str, hidden)),
            "timeout_s": self.settings.code_timeout_s,
        }
        self._pool = FunctionPool(root, self.settings, self._sources, self._code)
        checker = self.built_in.checker if self.built_in else None
        self._checker = checker(root, config, hidden) if checker else None
        # No dry run: its empty replies would reach a judge, which costs money, or the workspace's code.
        self.conversational = self.settings.user is not None
        self.open_ended = self.settings.has_tools or self.conversational or not self.built_in
        objective = config.objective
        self._wanted = {objective.metric, *(each.metric for each in objective.constraints)} - OWN_METRICS

    @property
    def judges(self) -> list[ModelConfig]:
        """The judge first, then the model that plays the user."""
        user = self.settings.user
        judges = [self.settings.judge or self.config.model] if self.settings.scorer == "judge" else []
        return judges + ([self._user_model] if user and user.instructions else [])

    @property
    def _user_model(self) -> ModelConfig:
        return (self.settings.user and self.settings.user.model) or self.config.model

    def seeds(self) -> dict[str, Path]:
        """`look_up` calls every tool that it can, which suits no environment. Local models call none."""
        settings, has_documents = self.settings, self.config.corpus.is_traced
        calls_tools = settings.has_tools and self.config.model.provider != "local"
        wanted = {
            "zero_shot": True,
            "few_shot": not (self.conversational or has_documents),
            "from_documents": has_documents,
            "look_up": settings.tools and not settings.environment,
            "tool_loop": calls_tools,
            "documents_and_tools": has_documents and calls_tools,
        }
        names = [name for name, is_wanted in wanted.items() if is_wanted]
        bundled = super().seeds()
        return {name: bundled[name] for name in names}

    def files(self) -> list[Path]:
        return [*super().files(), *self._sources.paths]

    def installed_packages(self) -> dict[str, str]:
        return self._sources.packages

    def identity(self) -> Any:
        settings = self.settings.model_dump(mode="json", exclude={"workers", "timeout_s", "judge"})
        if settings["user"]:
            del settings["user"]["model"]
        # Only where they are set, so that the results of a task without them stay current.
        later = {"environment", "user", "ordered", "day_first", "tests", "database", "database_column"}
        for name in {*later, "code_timeout_s", "code_memory_mb"} - self.settings.model_fields_set:
            del settings[name]
        return [
            self.built_in.version if self.built_in else 1,
            settings,
            self._sources.contents,
            [model.identity() for model in self.judges],
            *sorted(self.packages.items()),
        ]

    def load(self, name: str, table: DatasetConfig) -> Dataset:
        from meta_harness.domains.custom.rows import read_whole_rows, with_scenarios
        from meta_harness.inputs.datasets.columns import input_names

        readings: dict[Path, ReadingConfig] = {}

        def read(path: Path, reading: ReadingConfig, shrink: "Shrink") -> "Rows":
            def take(rows: "Rows") -> "Rows":
                has_scenarios = self.settings.environment or self.conversational
                return shrink(with_scenarios(rows, self.settings) if has_scenarios else rows)

            rows = read_whole_rows(path, reading, shrink=take)
            readings[path] = rows.config
            return rows

        dataset = load_dataset(self.root, name, table, categorical=False, read=read)
        splits, labels = dataset.splits, Spool()
        for samples in splits.values():
            for at, sample in enumerate(samples):
                self._rows[sample.sample_id] = sample.lazy_target
                label = orjson.loads(sample.target)["label"]
                samples[at] = sample.with_target(labels.keep(label), None if label else ())
        for split, file in split_files(table).items():
            for sample in splits[split] if split != "train" else ():
                if problem := self._row_problem(sample, input_names(readings[self.root / file])):
                    raise InputError(
                        f"{self.root / file}: the scorer `{self.settings.scorer}` cannot grade the row "
                        f"{sample.input[:60]!r}: {problem}. Mend it, `label`, or [custom] scorer."
                    )
            if self.settings.user and splits[split]:
                self._check_user(
                    self.settings.user, self.root / file, readings[self.root / file], splits[split]
                )
        if name == MAIN_DATASET:
            columns = self._columns(splits["search"][0])
            self._header = _Header.of(columns, readings[self.root / table.search])
        return dataset

    def _columns(self, sample: Sample) -> dict[str, str]:
        """Empty for a row that has only an input and a label."""
        row = self._rows.get(sample.sample_id)
        return orjson.loads(fetch(row))["columns"] if row else {}

    def can_grade(self, sample: Sample) -> bool:
        has_columns = not self.settings.own_scorer or sample.sample_id in self._rows
        return has_columns and not self._row_problem(sample)

    def _row_problem(self, sample: Sample, inputs: Collection[str] = ()) -> str | None:
        if (problem := label_problem(sample.target, self.settings)) or not self._checker:
            return problem
        columns = self._columns(sample)
        if not columns and self.missing_columns():
            return "it has only an input and a label"
        return self._checker.row_problem(Case(sample.input, sample.target or None, columns), inputs)

    def _check_user(
        self, user: UserConfig, path: Path, reading: ReadingConfig, samples: list[Sample]
    ) -> None:
        header = _Header.of(first := self._columns(samples[0]), reading)
        for column in filter(None, (user.instructions, user.turns)):
            if column in (*header.inputs.values(), header.label):
                raise InputError(
                    f"{path}: `{column}` is the user's, so it cannot be an input or the label, which "
                    "candidates see. Set `input` to the column of the user's first message."
                )
            if column not in first:
                raise InputError(
                    f"{path} has no column `{column}`, which [custom.user] names. It has {', '.join(first)}."
                )
        for sample in samples:
            if problem := row_problem(self._columns(sample), user):
                raise InputError(f"{path}: the row {sample.input[:60]!r} is no conversation: {problem}.")

    def labelled(self, sample: Sample, replaced: Sample | None = None) -> Sample:
        if problem := label_problem(sample.target, self.settings):
            raise InputError(f"The scorer `{self.settings.scorer}` cannot grade by this label: {problem}.")
        if (header := self._header) and (replaced or not self.missing_columns()):
            row = self._columns(replaced) if replaced else self._cells(sample.input, header)
            row |= {header.label: sample.target} if header.label else {}
            self._rows[sample.sample_id] = orjson.dumps({"columns": row}).decode()
        return sample

    def source_cell(self, sample: Sample) -> str:
        """Empty for a row that has only an input and a label."""
        name, header = self.config.corpus.source or "", self._header
        if header and normalize(name) not in map(normalize, header.others):
            raise InputError(
                f"[corpus] source is {name!r}, but besides the input and the label the rows have "
                f"{', '.join(map(repr, header.others)) or 'no column'}."
            )
        row = self._columns(sample)
        return next((cell for column, cell in row.items() if normalize(column) == normalize(name)), "")

    def missing_columns(self) -> list[str]:
        """The judge, and the built-in scorers that run nothing, read only the input and the label."""
        reads_any = self.settings.own_scorer or self.settings.environment or self.conversational
        if not (reads_any or self._checker):
            return []
        if self._header is None:
            self.load(MAIN_DATASET, self.config.all_datasets()[MAIN_DATASET])
        others = self._header.others if self._header else []
        if self._checker and not reads_any:
            return [name for name in self._checker.columns(others) if name in others]
        return others

    def metrics(self, datasets: dict[str, Dataset]) -> set[str]:
        """What the workspace's own scorer measures is known only when it returns, and is checked then."""
        built_in = set(map(stored_name, self.built_in.metrics if self.built_in else ()))
        return super().metrics(datasets) | (self._wanted if self.settings.own_scorer else built_in)

    async def prepare(self) -> list[str]:
        if self.settings.own_scorer or self.settings.has_tools:
            await self._pool.start()
        if reason := self._pool.not_forked:
            return [f"Each trial imports the tools anew, which is slower, because they {reason} on import."]
        return []

    async def close(self) -> None:
        await self._pool.close()
        if self._checker:
            await self._checker.runner.close()

    def tools(self) -> list[dict[str, Any]]:
        if self.settings.has_tools and not self._pool.schemas:
            # This is called before any trial, with or without a running loop, so it needs a loop of its own.
            with ThreadPoolExecutor(1) as thread:
                self._pool.schemas = thread.submit(asyncio.run, self._describe_tools()).result()
        return self._pool.schemas

    def services(self, attempt: Attempt) -> dict[str, Service]:
        return {"tool": Episode(self._pool, attempt)}

    async def answer(self, text: str, attempt: Attempt) -> Outcome:
        """A request is one turn, in a new environment whose sample has only the input's columns."""
        query = text_of(messages_of(text)) if self.conversational else text
        if not self.settings.environment:
            return await attempt.solve(query)
        columns = self._cells(text, self._header) if self._header else {}
        episode = await self._episode(attempt)
        async with episode.environment(Case(text, None, columns, files=attempt.file_paths()), None):
            return await attempt.solve(query)

    async def run_trial(self, sample: Sample, dataset: Dataset, attempt: Attempt) -> Grade:
        columns = self._columns(sample)
        case = Case(sample.input, sample.target or None, columns, files=attempt.file_paths())
        episode = await self._episode(attempt)
        if not self.settings.environment:
            return await self._grade(sample, case, attempt, episode)
        if not columns:
            return _UNSCORED
        async with episode.environment(case, attempt.repeat):
            return await self._grade(sample, case, attempt, episode)

    async def _grade(self, sample: Sample, case: Case, attempt: Attempt, episode: Episode) -> Grade:
        if user := self.settings.user:
            conversation = Conversation(sample.input, attempt)
            outcome = await conversation.run(case.columns, user, self._user_model)
            case = replace(case, transcript=conversation.transcript)
        else:
            outcome = await attempt.solve(sample.input)
        await episode.settle()
        nothing = dict.fromkeys(self._wanted, 0.0)
        if outcome.status != "ok":
            return replace(failed(outcome), metrics=nothing)
        prediction = text_of(answer_of(outcome.output))
        if self.settings.scorer == "judge" and len(prediction) > MAX_ANSWER_CHARS:
            return Grade("invalid_output", error=f"the answer is over {MAX_ANSWER_CHARS:,} characters")
        if sample.split == "train" and self._row_problem(sample):
            return Grade("ok", prediction=prediction)
        if self.settings.own_scorer and sample.sample_id not in self._rows:
            return replace(_UNSCORED, prediction=prediction)
        case = replace(case, tool_calls=tool_calls(attempt.steps))
        if not self.built_in:
            case = replace(case, retrieved=await attempt.retrieved())
        started = time.monotonic()
        verdict = await self._score(case, outcome.output, attempt, episode)
        detail = text_of({"score": verdict.score, "metrics": verdict.metrics})
        feedback = verdict.feedback or None
        attempt.record(
            Step("score", self.settings.scorer, feedback, time.monotonic() - started, detail=detail)
        )
        for signature in verdict.signatures() if verdict.score < 1 else ():
            attempt.record(Step("symptom", "feedback", signature))
        return Grade("ok", verdict.score, prediction, feedback=feedback, metrics=verdict.metrics)

    async def _score(self, case: Case, output: Any, attempt: Attempt, episode: Episode) -> ScorerVerdict:
        scorer = self.settings.scorer
        if self._checker:
            try:
                return await self._checker.grade(case, output)
            except SandboxError as error:
                raise UnscoredError(str(error)) from None
        if self.built_in and self.built_in.grade:
            verdict = self.built_in.grade(case, output, self.settings)
            return replace(verdict, metrics={stored_name(name): v for name, v in verdict.metrics.items()})
        if scorer == "judge":
            return await judge(case, output, self.config, self.judges[0], attempt)
        score = episode.score if self.settings.has_tools else partial(self._pool.call, "score")
        try:
            verdict = ScorerVerdict(**await score(f"The scorer {scorer}", case=asdict(case), output=output))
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

    async def _episode(self, attempt: Attempt) -> Episode:
        """A release calls its own frozen tools, unless this task's scorer has to read what they did."""
        episode = attempt.services.get("tool")
        if isinstance(episode, Episode) and episode.pool is self._pool:
            return episode
        own = Episode(self._pool, attempt)
        if self.settings.has_tools:
            await self._pool.start()
            if self.settings.environment or (
                isinstance(episode, Episode) and episode.pool.has_same_tools(self._pool)
            ):
                attempt.services["tool"] = own
        return own

    def _cells(self, text: str, header: _Header) -> dict[str, str]:
        return (_object_cells if self.config.app else _input_cells)(text, header.inputs)

    async def _describe_tools(self) -> list[dict[str, Any]]:
        pool = FunctionPool(self.root, self.settings, self._sources, self._code)
        await pool.start()
        await pool.close()
        return pool.schemas


def _input_cells(text: str, columns: dict[str, str]) -> dict[str, str]:
    """The cells that an input is made of. Several are lines of `name: cell`, without the blank ones."""
    if len(columns) == 1:
        return dict.fromkeys(columns.values(), text)
    cells, rest = dict.fromkeys(columns.values(), ""), f"\n{text}"
    for name, column in reversed(columns.items()):
        if (heading := f"\n{name}: ") in rest:
            rest, _, cells[column] = rest.rpartition(heading)
    return cells


def _object_cells(text: str, columns: dict[str, str]) -> dict[str, str]:
    """The same for an app's input, where several are a JSON object."""
    from meta_harness.inputs.datasets.table import as_text

    with suppress(orjson.JSONDecodeError):
        if len(columns) > 1 and isinstance(row := orjson.loads(text), dict):
            return {column: as_text(row.get(name)) for name, column in columns.items()}
    return _input_cells(text, columns)
