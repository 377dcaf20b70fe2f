"""Chooses which of the rules for classification to apply to which parents."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain, zip_longest

from meta_harness.proposer.rules.findings import Findings, Proposal, take_name
from meta_harness.proposer.rules.source import UNEDITABLE, Source
from meta_harness.proposer.rules.table import BRIDGES, RULES, Parent, Rule

Agenda = list[tuple[Parent, Sequence[Rule]]]
_PARENTS_OF_A_KIND = 2


def proposals(findings: Findings, iteration: int) -> Iterator[Proposal]:
    """Every idea that is left, the most promising first. The same findings always give the same ones."""
    return Planner(findings, iteration).proposals()


class Planner:
    """Alternates between the best harness that calls the model and the best that does not."""

    def __init__(self, findings: Findings, iteration: int) -> None:
        self._findings, self._iteration = findings, iteration
        self._rows = {row["candidate"]: row for row in findings.candidates}
        self._sources = findings.sources
        self._parents = list(self._editable())

    def proposals(self) -> Iterator[Proposal]:
        seen = {source.fingerprint() for source in self._sources.values()}
        names = self._findings.names()
        lines = [self._line(work, seen, names) for work in self._agendas()]
        return filter(None, chain.from_iterable(zip_longest(*lines)))

    def _editable(self) -> Iterator[Parent]:
        for row in self._findings.leaderboard:
            if source := self._sources.get(row["candidate"]):
                with suppress(*UNEDITABLE):
                    ready = source.is_classifier or source.member_is("__init__", "Adapter")
                    source = source if ready else source.adapt()
                    yield Parent(row["candidate"], source, bool(row["calls"]), self._findings.task)

    def _agendas(self) -> list[Agenda]:
        """Parents and their rules, for harnesses with the model and without. The leader's kind is first."""
        free = [parent for parent in self._parents if not parent.calls_model][:_PARENTS_OF_A_KIND]
        calling = [parent for parent in self._parents if parent.calls_model][:_PARENTS_OF_A_KIND]
        without: Agenda = [(parent, RULES) for parent in free]
        with_model: Agenda = [(parent, RULES) for parent in calling]
        bridges: Agenda = [(parent, BRIDGES) for parent in free[:1]]
        if calling and calling[0] is self._parents[0]:
            return [with_model + bridges, without]
        # A model that trails the ranker is seldom one change from catching up, so start from the ranker.
        return [without, with_model + bridges if calling and calling[0].gated else bridges + with_model]

    def _line(self, agenda: Agenda, seen: set[frozenset[str]], names: set[str]) -> Iterator[Proposal]:
        for parent, rules in agenda:
            for rule, claim in self._ideas(parent, rules):
                hypothesis = f"{rule.change} will {claim}."
                try:
                    child = reduce(Source.graft, rule.mechanisms, parent.source).describe(hypothesis)
                except UNEDITABLE:
                    continue
                if child.fingerprint() not in seen:
                    seen.add(child.fingerprint())
                    yield Proposal(self._claim_name(parent, rule, names), parent.name, hypothesis, child.text)

    def _ideas(self, parent: Parent, rules: Sequence[Rule]) -> Iterator[tuple[Rule, str]]:
        rules = sorted(
            (rule for rule in rules if rule.suits(parent)), key=lambda r: self._doubtful(r, parent)
        )
        for cause, claim in self._findings.claims(parent.name):
            yield from ((rule, claim) for rule in rules if cause is None or cause in rule.causes)

    def _doubtful(self, rule: Rule, parent: Parent) -> bool:
        """Whether the history speaks against a rule: it was tried, and the best harness does without it."""
        best = self._parents[0]
        if rule.name == "skip_when_sure" and parent.calls_model:
            # Deferring to the ranker helps only a model that does worse than it.
            return parent is best
        tried = any(all(map(source.has, rule.mechanisms)) for source in self._sources.values())
        return tried and not all(map(best.source.has, rule.mechanisms))

    def _claim_name(self, parent: Parent, rule: Rule, names: set[str]) -> str:
        """The seed it descends from, or `hybrid` for a ranker with a model, then rule and iteration."""
        lineage = [parent.name]
        while (older := self._rows[lineage[-1]]["parent"]) in self._rows and older not in lineage:
            lineage.append(older)
        seed = re.sub("[^a-z0-9]+", "_", lineage[-1].lower())[:30].strip("_") or "seed"
        return take_name(f"{'hybrid' if parent.gated else seed}_{rule.name}_{self._iteration}", names)
