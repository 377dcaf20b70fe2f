"""All that a proposer may use in one iteration. It shows nothing that its folder does not."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from meta_harness.analysis.connection import Parameters, Row
from meta_harness.errors import RequestError
from meta_harness.evaluation.evaluator import Evaluator
from meta_harness.proposer import diff, instructions
from meta_harness.proposer.checks.checker import Checker
from meta_harness.proposer.checks.drafts import Draft
from meta_harness.proposer.folder import ProposerFolder
from meta_harness.proposer.tools.lab import Lab
from meta_harness.proposer.transcript import Transcript
from meta_harness.records import Candidate, Step, Tree
from meta_harness.sandbox import Sandbox, open_sandbox
from meta_harness.store.layout import Layout

Problems = Mapping[str, Sequence[str]]
"""What to repair in each proposal. An empty list means that it passes."""


def checkpoint_path(layout: Layout) -> Path:
    return layout.store / "proposer.checkpoint"


class ProposerContext:
    """`origin` is what its candidates are stored with; by default, the configured kind of proposer."""

    def __init__(
        self, evaluator: Evaluator, findings: ProposerFolder, iteration: int, origin: str | None = None
    ) -> None:
        self._evaluator, self._findings = evaluator, findings
        runner, results = evaluator.runner, evaluator.results
        self.folder = findings.path
        self.root = results.task.root
        self.iteration = iteration
        self.member, self.assignment = findings.member, ""
        """With `[proposer] parallel`: which proposer this is, from 1, and the failures that are its part."""
        self.multi_label = any(dataset.multi_label for dataset in results.task.datasets.values())
        self.labels = sorted({label for each in results.task.datasets.values() for label in each.labels})
        self.config, self.budget = results.task.config, runner.gateway.budget
        self.hidden = runner.runtime.hidden
        """The paths that untrusted code must not read."""
        self.checkpoint = checkpoint_path(findings.home)
        """A file outside the folder for the proposer's own state, kept until the iteration is recorded."""
        self.save_work: Callable[[], object] = lambda: None
        """Stores the drafts and notes, so that the checkpoint is of use on another machine too."""
        self.checker = Checker(
            evaluator, findings.names, iteration, origin or results.task.config.proposer.kind, self.drafts
        )
        self.transcript = Transcript(results, self.budget.run_id, iteration)
        self.observer, self.layout = runner.observer, results.layout
        self.iterations_left = 1
        """In this run, with this one."""
        self.has_begun = asyncio.Event()
        """Set once the first of the iteration's proposers has had a reply."""
        self._experiments = Lab(evaluator, self.folder, iteration)

    @cached_property
    def instructions(self) -> str:
        """The text of INSTRUCTIONS.md, made afresh since the proposer can write that file."""
        task = self._evaluator.results.task
        return instructions.render(self.config, self.root, task.domain, has_files=task.has_files)

    @property
    def briefing(self) -> str:
        """What a first message should hold: the summary, the notes as they are now, and the tables."""
        return "\n".join(filter(None, [self._findings.briefing(), self.assignment]))

    @property
    def idle_s(self) -> float:
        """The seconds since the last iteration's proposer ended; 0 in the first."""
        query = "select max(epoch(started_at) + duration_s) as ended from iterations"
        ended = self._evaluator.results.analysis.rows(query)[0]["ended"]
        return time.time() - ended if ended else 0

    @property
    def batched_reads(self) -> list[bool]:
        """For each of this run's earlier turns in a batch, whether it found its conversation cached."""
        query = (
            "select (detail ->> 'found_cache') = 'true' as found from proposer_steps "
            "where run_id = ? and kind = 'model' and contains(detail, '\"found_cache\"')"
        )
        return [row["found"] for row in self._evaluator.results.analysis.rows(query, [self.budget.run_id])]

    @property
    def sandbox(self) -> Sandbox:
        return self._evaluator.runner.runtime.sandbox

    @cached_property
    def host_sandbox(self) -> Sandbox:
        """The operating system's sandbox, for programs that are installed on the host."""
        local = self.config.sandbox.model_copy(update={"kind": "local"})
        return open_sandbox(local, owner=self.root, hidden=self.hidden)

    def sql(self, query: str, parameters: Parameters = None) -> list[Row]:
        """A trusted query over the host's own copy of the folder's tables. Those withheld have no rows."""
        return self._findings.tables.rows(query, parameters)

    def input_file(self, name: str) -> bytes | None:
        """The image or PDF that is `files/NAME`, from the host's own copy."""
        return self._findings.input_file(name)

    def tree(self, version: str) -> Tree:
        """The files of a `version` in the table `candidates`."""
        return self._findings.tree(version)

    def drafts(self) -> list[Draft]:
        return self._findings.drafts()

    def record(self, step: Step) -> None:
        if self.member > 1:
            step = step._replace(detail=json.dumps(json.loads(step.detail or "{}") | {"member": self.member}))
        self.transcript.add(step)

    async def check(self, *, warnings_alone: bool = True) -> dict[str, list[str]]:
        """What to repair in each proposal now in the folder. An empty list means that it passes.

        Without `warnings_alone`, what would not reject a proposal is listed only beside something that would.
        """
        results = await self.checker.judge(self.drafts())
        listed = warnings_alone or any(result.problems for result in results)
        return {result.draft.name: result.problems + result.warnings if listed else [] for result in results}

    def diff(self, candidate: str, other: str | None = None) -> str:
        """A candidate, or a draft in `proposals/`, against `other` or its parent."""
        is_app = self.config.app is not None
        if candidate in self._findings.names:
            return diff.compare(self.sql, self._findings.tree, candidate, other, is_app=is_app)
        drafted = self.checker.candidate(self._draft(candidate, "candidate or draft"))
        if not (name := other or drafted.parent):
            raise RequestError(f"{candidate} has no parent. Name a candidate to compare it with.")
        name, _, version = (name, "", "") if other else name.partition("@")
        before = self._findings.tree(version or diff.find_candidate(self.sql, name)["version"])
        return diff.tree_diff(before, drafted.tree, name, candidate, is_app=is_app)

    async def try_draft(self, name: str, sample_ids: Sequence[str], max_calls: int | None = None) -> str:
        """Runs a draft on search samples, at the search's expense, and returns their traces."""
        return await self._lab("try").try_on(self._runnable(name), sample_ids, max_calls)

    async def run_draft(self, name: str, text: str, max_calls: int | None = None) -> str:
        """Runs a draft or a candidate on any input, at the search's expense, and returns its trace."""
        return await self._lab("run").run_on(self._runnable(name), text, max_calls)

    async def cross_validate(self, name: str, rows: int | None = None, max_calls: int | None = None) -> str:
        """Scores a draft or a candidate on train rows that it has not learned from or quoted."""
        lab, candidate = self._lab("cv"), self._runnable(name)
        parent = candidate.parent if candidate.parent in self._findings.names else None
        return await lab.cross_validate(candidate, self._stored(parent) if parent else None, rows, max_calls)

    async def ask(self, prompt: str, **options: Any) -> str:
        """One call to the model that is evaluated, with the options of `Model.chat`."""
        return await self._lab("ask").ask(prompt, options)

    def _lab(self, tool: str) -> Lab:
        if not self.config.proposer.sees_traces:
            raise RequestError(
                f'`{tool}` returns traces, which `sees = "{self.config.proposer.sees}"` withholds.'
            )
        return self._experiments

    def _runnable(self, name: str) -> Candidate:
        """A draft, or else the candidate of that name."""
        if name in self._findings.names and name not in (draft.name for draft in self.drafts()):
            if name in self.checker.dropped:
                raise RequestError(f"The owner dropped `{name}`, so it is not run again.")
            return self._stored(name)
        return self.checker.candidate(self._draft(name, "draft or candidate"))

    def _stored(self, name: str) -> Candidate:
        """Not as a seed, whose failure for want of a setting would stop the run."""
        candidate = self._evaluator.results.candidate(name)
        return replace(candidate, origin=self.checker.origin)

    def _draft(self, name: str, kind: str) -> Draft:
        folder = name.removeprefix("proposals/")
        draft = next((draft for draft in self.drafts() if draft.name == folder), None)
        if draft is None:
            raise RequestError(f"There is no {kind} {name[:80]!r}. A draft is a folder proposals/NAME/.")
        # Its harness.py can be tried and compared though its proposal.json is wrong.
        if (problem := self.checker.problem(draft)) and (draft.described or not draft.source.strip()):
            raise RequestError(problem)
        return draft


def needs_repair(problems: Problems) -> bool:
    return not problems or any(problems.values())


def describe(problems: Problems) -> str:
    if not problems:
        return "There is no proposal yet. Write proposals/NAME/proposal.json, and the files that you change."
    return "\n".join(
        f"proposals/{name}: " + ("fails" + "".join(f"\n- {each}" for each in found) if found else "passes")
        for name, found in problems.items()
    )


def repair_request(problems: Problems) -> str:
    return (
        f"Your proposals were checked.\n\n{describe(problems)}\n\n"
        "Mend what fails, in place, and leave what passes as it is. A proposal that still fails is rejected."
    )
