"""Runs the checks on an iteration's drafts, the free ones first."""

import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, pairwise

from meta_harness.analysis.connection import Row
from meta_harness.analysis.lookup import stored_trees
from meta_harness.errors import BudgetExhaustedError, InputError, RequestError
from meta_harness.evaluation.evaluator import Evaluator
from meta_harness.proposer.checks.drafts import MAX_CHANGED_FILES, MAX_DATA_BYTES, Draft, safe_name
from meta_harness.proposer.checks.forms import Forms
from meta_harness.proposer.checks.leakage import Leakage
from meta_harness.proposer.checks.predicate import predicate_problems
from meta_harness.proposer.checks.smoke import smoke_problems
from meta_harness.proposer.checks.source import source_problems
from meta_harness.records import BASELINE, HARNESS_FILE, Candidate, Tree
from meta_harness.runtime.check import run_check

_NO_PARENT = "`parent` names no folder of candidates/, nor an earlier one of proposals/."


@dataclass(frozen=True)
class CheckResult:
    """A draft as the candidate that it would be stored as."""

    draft: Draft
    candidate: Candidate
    problems: list[str]
    """Any of these rejects it."""
    warnings: list[str]
    """Worth repairing, but it is accepted if they stand."""


async def require_passing_baseline(evaluator: Evaluator) -> None:
    """Raises InputError if the app as it stands fails its own `check`, as every proposal then would."""
    app, results = evaluator.results.task.config.app, evaluator.results
    if (
        app
        and app.check
        and (output := await run_check(evaluator.runner.runtime, results.resolve(BASELINE).tree))
    ):
        raise InputError(
            f"Your app as it stands fails `{shlex.join(app.check)}` in the sandbox, so no proposal can be "
            f"held to it. Mend the app, or change `check` under [app].\n\n{output}"
        )


class Checker:
    """Judges drafts against the history as it was when the iteration began.

    A draft's parent may be another draft. `drafts` reads those that are in the folder now.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        shown: Collection[str],
        iteration: int,
        origin: str,
        drafts: Callable[[], Sequence[Draft]],
    ) -> None:
        self._drafts = drafts
        self._evaluator, self._task = evaluator, evaluator.results.task
        self._iteration, self._app = iteration, self._task.config.app
        self.origin = origin
        versions = evaluator.results.analysis.rows(
            "select versions.candidate, version, is_current, is_stale, parent_ref, source, rejection "
            "from versions left join parents using (serial) order by 1"
        )
        stored = stored_trees(evaluator.results.analysis, evaluator.results.layout)
        trees = {row["version"]: stored.get(row["version"], row["source"]) for row in versions}
        rows = [row for row in versions if row["is_current"]]
        current = {row["candidate"]: row["version"] for row in rows}
        self.earlier: dict[str, Tree] = {
            f"{row['candidate']}@{row['version']}": trees[row["version"]]
            for row in versions
            if row["candidate"] in shown and row["version"] != current[row["candidate"]]
        }
        """By `NAME@VERSION`, the files that names had before they were edited."""
        self._stale = trees.keys() - {row["version"] for row in versions if not row["is_stale"]}
        """The versions that are built on an earlier state of the app."""
        dropped = evaluator.results.analysis.rows("select candidate, reason from drops")
        self.dropped: dict[str, Row] = {row["candidate"]: row for row in dropped}
        self._taken = {row["candidate"].casefold() for row in rows}
        accepted = {row["candidate"]: trees[row["version"]] for row in rows if row["rejection"] is None}
        self._shown = {name: tree for name, tree in accepted.items() if name in shown}
        self._unshown = {name: tree for name, tree in accepted.items() if name not in shown}
        # A repair of a rejected candidate descends from what that one did.
        self._rejected_parents = {
            row["candidate"]: row["parent_ref"]
            for row in rows
            if row["rejection"] and row["candidate"] in shown
        }
        self._rejected = {name: trees[current[name]] for name in self._rejected_parents}
        self._outcomes: dict[tuple[str, str | None], list[str]] = {}
        self.overspent: BudgetExhaustedError | None = None
        """Set once the iteration's budget has cut a smoke run short, which is no fault of the draft."""

    @cached_property
    def _leakage(self) -> Leakage:
        task = self._task
        labels = (label for dataset in task.datasets.values() for label in dataset.labels)
        return Leakage(task.samples("search"), task.samples("train"), [task.config.task.description, *labels])

    @cached_property
    def _forms(self) -> Forms:
        return Forms(self._evaluator.results.layout.store / "shown" / "forms.json")

    def candidate(self, draft: Draft) -> Candidate:
        """The draft under a name that no candidate has, with the stored candidate that it descends from."""
        return self._candidate(self._lineage(draft), ())

    def _candidate(self, lineage: Sequence[Draft], taken: Collection[str]) -> Candidate:
        draft = lineage[-1]
        wanted = safe_name(draft.name)
        names = (wanted if number == 1 else f"{wanted}-{number}" for number in count(1))
        name = next(
            name for name in names if name.casefold() not in self._taken and name.casefold() not in taken
        )
        tree, parent = self._build(lineage)[0], self._parent(lineage[0])
        return Candidate(name, tree, parent, draft.hypothesis, self.origin, self._iteration, draft.predicate)

    def exclude(self, others: Sequence[CheckResult]) -> None:
        """Keeps its drafts from taking the names of another proposer's, or repeating those that passed."""
        self._taken |= {each.candidate.name.casefold() for each in others}
        self._unshown |= {each.candidate.name: each.candidate.tree for each in others if not each.problems}

    def problem(self, draft: Draft) -> str | None:
        """Why its files cannot be taken."""
        return self._build(self._lineage(draft))[1]

    def _lineage(self, draft: Draft, drafts: Sequence[Draft] | None = None) -> list[Draft]:
        """The drafts that it builds on, oldest first, and then itself. Drafts in a cycle build on none.

        A bare name that both a candidate and a draft have means the candidate.
        """
        lineage = [draft]
        while (name := lineage[0].parent) and name not in self._shown and name not in self._rejected:
            drafts = self._drafts() if drafts is None else drafts
            parent = next((each for each in drafts if name in (each.name, f"proposals/{each.name}")), None)
            if parent is None:
                break
            if parent.name in (names := [each.name for each in lineage]):
                return lineage[names.index(parent.name) :]
            lineage.insert(0, parent)
        return lineage

    def _build(self, lineage: Sequence[Draft]) -> tuple[Tree, str | None]:
        """The last draft's files, and why they cannot be taken."""
        tree, problem = self._apply(lineage[0], self._base(lineage[0]))
        if row := self.dropped.get(self._parent(lineage[0]) or ""):
            why = f" ({row['reason']})" if row["reason"] else ""
            problem = f"The owner dropped its parent `{row['candidate']}`{why}. Build on another candidate."
        for parent, draft in pairwise(lineage):
            inherited = problem and f"Its parent, {_folder(parent)}, must be mended first."
            tree, problem = self._apply(draft, tree)
            problem = inherited or problem
        return tree, problem

    def _apply(self, draft: Draft, base: Tree) -> tuple[Tree, str | None]:
        """If its files cannot be taken, only its harness.py is kept, for the record."""
        problem = draft.problem
        if self._app and not base.files:
            base = self._shown.get(BASELINE, base)
            problem = problem or f"{_NO_PARENT} Name the one that it changes."
        elif base.version in self._stale:
            base = self._shown.get(BASELINE, base)
            problem = (
                f"`{draft.parent}` is built on an earlier state of the app. "
                f"Make the change to `{BASELINE}`, or to a candidate on the leaderboard."
            )
        if not problem:
            try:
                return draft.applied_to(base, self._app), None
            except RequestError as error:
                problem = str(error)
        if base.files and (self._app or (len(base.files) > 1 and not draft.source)):
            return base, problem
        return base.changed({HARNESS_FILE: draft.source.encode()}), problem

    def changed_paths(self, draft: Draft) -> list[str]:
        """The first of its `others` whose content its parent lacks."""
        inherited = {file.sha256 for file in self._base(draft).files.values()}
        new = (path for path, file in draft.others.files.items() if file.sha256 not in inherited)
        return [path for path in new if draft.others.files[path].size <= MAX_DATA_BYTES][:MAX_CHANGED_FILES]

    def _parent(self, draft: Draft) -> str | None:
        named = draft.parent or (BASELINE if self._app else None)
        parent = self._rejected_parents.get(named, named)
        if (seen := f"{parent}@{draft.parent_version}") in self.earlier:
            return seen
        return parent if parent in self._shown or parent in self.earlier else None

    def _base(self, draft: Draft) -> Tree:
        """The files that it changes. For a repair, those are the rejected candidate's."""
        if draft.parent in self._rejected:
            return self._rejected[draft.parent]
        parent = self._parent(draft)
        return (self._shown | self.earlier)[parent] if parent else Tree()

    async def judge(self, drafts: Sequence[Draft], *, interrupted: bool = False) -> list[CheckResult]:
        """A draft comes after the one that it builds on, and descends from the nearest that passed.

        `interrupted`: the proposer failed, so a draft without proposal.json may be cut short.
        """
        checked: list[CheckResult] = []
        passed: dict[str, Candidate] = {}
        for lineage in sorted((self._lineage(draft, drafts) for draft in drafts), key=len):
            draft = lineage[-1]
            candidate = self._candidate(lineage, {each.candidate.name.casefold() for each in checked})
            parent = candidate.parent
            for folder in map(_folder, lineage[:-1]):
                if folder in passed:
                    parent, candidate = folder, replace(candidate, parent=passed[folder].name)
            if problem := self._build(lineage)[1]:
                problems = [problem]
            elif interrupted and not draft.described:
                problems = ["Unfinished: the proposer failed before it wrote proposal.json."]
            elif len(passed) >= (most := self._task.config.search.candidates):
                problems = [f"Too many proposals: an iteration takes at most {most}. Remove the weakest."]
            else:
                siblings = {folder: each.tree for folder, each in passed.items()}
                problems = self._static_problems(candidate.tree, parent, siblings)
                problems = problems or await self._run_problems(candidate)
            if not problems:
                passed[_folder(draft)] = candidate
            warnings = [] if draft.problem else self._warnings(draft, len(lineage) > 1)
            checked.append(CheckResult(draft, candidate, problems, warnings))
        return checked

    def _static_problems(self, tree: Tree, parent: str | None, siblings: dict[str, Tree]) -> list[str]:
        earlier = {ref: files for ref, files in self.earlier.items() if ref == parent}
        return source_problems(
            tree,
            parent,
            shown=self._shown | earlier | siblings,
            unshown=self._unshown,
            limits=self._task.config.limits,
            leakage=self._leakage,
            is_app=self._app is not None,
            forms=self._forms,
        )

    async def _run_problems(self, candidate: Candidate) -> list[str]:
        if (key := (candidate.version, candidate.predicate)) not in self._outcomes:
            problems = []
            if candidate.predicate:
                problems = await predicate_problems(
                    self._evaluator.runner.runtime.sandbox, candidate.predicate, self._task.datasets.values()
                )
            problems = problems or await self._check_problems(candidate)
            try:
                self._outcomes[key] = problems or await smoke_problems(self._evaluator, candidate)
            except BudgetExhaustedError as error:
                if error.scope != "iteration":
                    raise
                self.overspent, self._outcomes[key] = error, []
        return self._outcomes[key]

    async def _check_problems(self, candidate: Candidate) -> list[str]:
        if not (self._app and self._app.check):
            return []
        if (output := await run_check(self._evaluator.runner.runtime, candidate.tree)) is None:
            return []
        # The fault may be the app's own, or that of a service which its tests need.
        await require_passing_baseline(self._evaluator)
        return [f"It fails the app's check, `{shlex.join(self._app.check)}`:\n{output}"]

    def _warnings(self, draft: Draft, builds_on_draft: bool) -> list[str]:
        warnings = []
        if (name := safe_name(draft.name)) != draft.name:
            warnings.append(
                f"Give the folder a short name of letters, digits, `_` and `-`, or it becomes {name}."
            )
        if not draft.described:
            fallback = f"as a change to {BASELINE}" if self._app else "with neither"
            warnings.append(
                f"Write proposal.json, with `parent` and `hypothesis`, or it is stored {fallback}."
            )
        elif (
            not (self._app or builds_on_draft)
            and draft.parent
            and draft.parent not in self._shown
            and draft.parent not in self._rejected_parents
        ):
            warnings.append(f"{_NO_PARENT} Fix it, or it is stored with no parent.")
        return warnings


def _folder(draft: Draft) -> str:
    return f"proposals/{safe_name(draft.name)}"
