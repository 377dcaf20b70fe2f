"""The rules for classification: the mechanism for each cause of failure, and the parents that it suits."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import chain, zip_longest

from meta_harness.proposer.rules.findings import Findings, Proposal, Traits, take_name
from meta_harness.proposer.rules.source import UNEDITABLE, Source


@dataclass(frozen=True)
class Parent:
    """A fully evaluated candidate. `source` is always a Classifier, adapted if need be."""

    name: str
    source: Source
    calls_model: bool
    task: Traits

    @property
    def adapted(self) -> bool:
        return self.source.member_is("__init__", "Adapter")

    @property
    def gated(self) -> bool:
        return self.source.member_is("solve", "SkipWhenSure")

    @property
    def steerable(self) -> bool:
        """Whether its answers depend on its index."""
        if self.searches_corpus:
            return False
        return not self.adapted or self.gated or self.source.has("FallBack")

    @property
    def searches_corpus(self) -> bool:
        return any(map(self.source.has, ("HybridExamples", "DenseExamples")))

    @property
    def prompts(self) -> bool:
        """Whether the model is called through members that a rule can replace."""
        return self.calls_model and not self.adapted

    @property
    def ranks_examples(self) -> bool:
        return not any(map(self.source.has, ("Centroids", "LinearRanker", "BlendRanker", "EachLabelRanker")))

    def lacks(self, *members: str) -> bool:
        return not self.source.members.keys() & members


@dataclass(frozen=True)
class Rule:
    """One change. `mechanisms` names classes of `mechanisms.py`."""

    name: str
    change: str
    mechanisms: tuple[str, ...]
    causes: tuple[str, ...]
    suits: Callable[[Parent], bool]


MISSED = ("never_retrieved",)
MISCHOSEN = ("retrieved_not_chosen", "wrong_label")
UNKNOWN = ("label_outside_set", "cut_off")
BROKEN = ("crash", "invalid_output")
SLOW = ("timeout", "out_of_memory")


def _plain_call(parent: Parent) -> bool:
    """A rule may replace how the model is asked, unless the parent's author wrote that."""
    ours = any(map(parent.source.has, ("Constrained", "OrderVote", "VerifyDraft")))
    return parent.prompts and (ours or parent.lacks("decide"))


def _can_search_corpus(parent: Parent) -> bool:
    offered = parent.task.embeddings and parent.task.corpus_is_train
    plain = parent.prompts and parent.ranks_examples and not parent.gated
    return offered and plain and (parent.searches_corpus or parent.lacks("retrieve"))


def _ranker_alone(parent: Parent) -> bool:
    return not (parent.calls_model or parent.adapted) and parent.lacks("solve", "margin")


# These bring the model into a harness that has none.
BRIDGES = (
    Rule(
        "ask_when_unsure",
        "Letting the model choose among labels that the ranker scores within 10% of its best",
        ("SkipWhenSure", "Constrained"),
        MISCHOSEN,
        _ranker_alone,
    ),
    Rule(
        "ask_on_near_ties",
        "Letting the model choose among labels that the ranker scores within 3% of its best",
        ("SkipWhenSure", "NarrowMargin", "Constrained"),
        MISCHOSEN,
        _ranker_alone,
    ),
)

# Among rules for one cause, the earlier is tried first, and wins a tie. Rankers are in the order in which
# they cross-validate.
RULES = (
    Rule(
        "constrained",
        "Limiting the model's reply to the retrieved labels",
        ("Constrained",),
        UNKNOWN,
        lambda parent: parent.prompts and parent.lacks("decide"),
    ),
    Rule(
        "fall_back",
        "Taking the ranker's answer when the original raises or gives no known label",
        ("FallBack",),
        BROKEN + UNKNOWN,
        lambda parent: parent.adapted,
    ),
    Rule(
        "skip_when_sure",
        "Asking only about labels that the ranker scores within 10% of its best",
        ("SkipWhenSure",),
        MISCHOSEN + UNKNOWN + BROKEN + SLOW,
        lambda parent: (
            (parent.calls_model or parent.adapted)
            and parent.lacks("solve", "margin")
            and not parent.searches_corpus
        ),
    ),
    Rule(
        "each_label",
        "Ranking single labels, with a bonus for a name that the text mentions",
        ("EachLabelRanker",),
        MISCHOSEN + MISSED,
        lambda parent: parent.task.multi_label and parent.steerable and not parent.calls_model,
    ),
    Rule(
        "blend",
        "Ranking labels by logistic regression over embeddings and terms of their examples and names",
        ("BlendRanker", "LabelNames"),
        MISCHOSEN + MISSED,
        lambda parent: (
            parent.task.embeddings
            and parent.steerable
            and (parent.lacks("freeze") or parent.source.has("LabelNames"))
        ),
    ),
    Rule(
        "linear",
        "Ranking labels by logistic regression",
        ("LinearRanker",),
        MISCHOSEN + MISSED,
        lambda parent: parent.steerable,
    ),
    Rule(
        "centroids",
        "Matching the mean of each label's examples",
        ("Centroids",),
        MISCHOSEN + MISSED,
        lambda parent: parent.steerable,
    ),
    Rule(
        "hybrid_examples",
        "Retrieving examples by both their words and their embeddings",
        ("HybridExamples",),
        MISSED,
        _can_search_corpus,
    ),
    Rule(
        "dense_examples",
        "Retrieving examples by their embeddings",
        ("DenseExamples",),
        MISSED,
        _can_search_corpus,
    ),
    Rule(
        "label_names",
        "Indexing each label's name as an example of it",
        ("LabelNames",),
        MISSED + MISCHOSEN,
        lambda parent: parent.lacks("freeze") and not parent.searches_corpus,
    ),
    Rule(
        "narrow_margin",
        "Overruling the ranker only when another label scores within 3% of it",
        ("NarrowMargin",),
        MISCHOSEN + UNKNOWN,
        lambda parent: parent.gated,
    ),
    Rule(
        "char_grams",
        "Matching parts of words by cosine",
        ("CharGrams",),
        MISSED,
        lambda parent: parent.steerable and parent.ranks_examples,
    ),
    Rule(
        "neighbour_vote",
        "A weighted vote of the retrieved examples",
        ("NeighbourVote",),
        MISCHOSEN,
        lambda parent: parent.ranks_examples and not (parent.calls_model or parent.adapted),
    ),
    Rule(
        "closest_last",
        "Showing the closest example last",
        ("ClosestLast",),
        MISCHOSEN,
        lambda parent: (
            _plain_call(parent) and parent.lacks("build_context") and not parent.source.has("VerifyDraft")
        ),
    ),
    Rule(
        "order_vote",
        "A vote of the ranker and of the model under two orders of the examples",
        ("OrderVote",),
        MISCHOSEN,
        _plain_call,
    ),
    Rule(
        "verify_draft",
        "Having the model check the ranker's draft against examples for and against it",
        ("VerifyDraft",),
        MISCHOSEN,
        _plain_call,
    ),
    Rule(
        "varied_examples",
        "Retrieving at most two examples of a label",
        ("VariedExamples",),
        MISSED,
        lambda parent: parent.prompts and parent.ranks_examples and parent.lacks("retrieve"),
    ),
    Rule(
        "more_examples",
        "Retrieving ten examples",
        ("MoreExamples",),
        MISSED,
        lambda parent: (
            parent.prompts and not parent.gated and (parent.searches_corpus or parent.lacks("retrieve"))
        ),
    ),
    Rule(
        "nearest_label",
        "Replacing an unknown label with the known one spelled most like it",
        ("NearestLabel",),
        UNKNOWN,
        lambda parent: (
            parent.prompts and parent.lacks("parse_output") and not parent.source.has("Constrained")
        ),
    ),
)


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
        streams = [self._apply(work, seen, names) for work in self._agendas()]
        return filter(None, chain.from_iterable(zip_longest(*streams)))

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
        # A harness whose model trails the model-free one seldom catches up in one change, so adding the
        # model to the model-free one is tried first.
        return [without, with_model + bridges if calling and calling[0].gated else bridges + with_model]

    def _apply(self, agenda: Agenda, seen: set[frozenset[str]], names: set[str]) -> Iterator[Proposal]:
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
