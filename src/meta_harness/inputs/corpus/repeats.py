"""Which texts repeat a held-out input: they start as it does, or have nearly the same words.

Texts are compared as their `words`, without case or marks.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property, partial
from itertools import chain, takewhile
from typing import NamedTuple

from meta_harness.harness.text import words
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.inputs.datasets.spool import Spool
from meta_harness.records import LazyText, Sample, fetch

JACCARD = Fraction(4, 5)
PREFIX_CHARS = 200
_INSTRUCTION_WORDS = 8
_SHARED, _OF = JACCARD.as_integer_ratio()


def held_out(datasets: Iterable[Dataset]) -> list[LazyText]:
    """Every input that a candidate is scored on."""
    splits = (samples for each in datasets for split, samples in each.splits.items() if split != "train")
    return [sample.lazy_input for samples in splits for sample in samples]


class Instructions:
    """Openings and endings that many inputs share. They are ignored when looking for repeated texts."""

    def __init__(self, inputs: Iterable[LazyText]) -> None:
        distinct: dict[int, LazyText] = {}
        starts, ends = array("q"), array("q")
        for text in inputs:
            terms = words(fetch(text))
            if (key := hash(" ".join(terms))) not in distinct:
                distinct[key] = text
                starts.append(hash(tuple(terms[:_INSTRUCTION_WORDS])))
                ends.append(hash(tuple(terms[-_INSTRUCTION_WORDS:])))
        texts = list(distinct.values())
        del distinct
        self.openings = _shared_openings(texts, starts, 1)
        self.endings = [terms[::-1] for terms in _shared_openings(texts, ends, -1)]

    def strip(self, terms: list[str]) -> list[str]:
        """The words between the shared opening and ending, or all words if none would be left."""
        start = next((len(each) for each in self.openings if terms[: len(each)] == each), 0)
        end = next((-len(each) for each in self.endings if terms[-len(each) :] == each), None)
        return terms[start:end] or terms


def _shared_openings(texts: Sequence[LazyText], groups: Sequence[int], step: int) -> list[list[str]]:
    """Openings shared by all texts, or by a tenth and at least five. Fewer may be parts of one problem.

    Texts that start alike have the same number in `groups`. With a `step` of -1 they are read backwards.
    """
    sizes, least = Counter(groups), max(2, min(len(texts), 5), len(texts) / 10)
    shared: dict[int, list[str]] = {}
    for text, group in zip(texts, groups, strict=True):
        if sizes[group] >= least:
            terms = words(fetch(text))[::step]
            pairs = zip(shared.get(group, terms), terms, strict=False)
            shared[group] = [term for term, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    return sorted(shared.values())


class _Form(NamedTuple):
    """What is compared of a text."""

    start: int
    terms: set[str]

    @classmethod
    def of(cls, text: str, terms: list[str]) -> "_Form":
        """A text with no words starts with its marks."""
        start = " ".join(terms[:PREFIX_CHARS]) or "".join(text.split())
        return cls(hash(start[:PREFIX_CHARS]), set(terms))


class HeldOut:
    """Inputs that no document or train row may repeat."""

    def __init__(self, inputs: Iterable[LazyText]) -> None:
        self._texts = list(inputs)
        self._instructions = Instructions(self._texts)

    def repeated_by(self, text: str) -> bool:
        """Whether the text starts as an input does, or their sets of words have a Jaccard index of 0.8 up."""
        return next(self._index.alike(self._stripped(text)), None) is not None

    def without_repeats(self, samples: Sequence[Sample]) -> list[Sample]:
        """Likeness goes both ways, so only the smaller side is indexed, and the larger is streamed."""
        if len(samples) >= len(self._texts):
            return [sample for sample in samples if not self.repeated_by(sample.input)]
        index, repeats = _Index(self._stripped(sample.input) for sample in samples), set[int]()
        for form in self._forms():
            repeats.update(index.alike(form, known=repeats))
        return [sample for at, sample in enumerate(samples) if at not in repeats]

    @cached_property
    def _index(self) -> "_Index":
        return _Index(self._forms())

    def _stripped(self, text: str) -> _Form:
        return _Form.of(text, self._instructions.strip(words(text)))

    def _forms(self) -> Iterator[_Form]:
        for text in map(fetch, self._texts):
            # The whole input counts too, for a copy whose instruction is worded a little differently.
            yield _Form.of(text, whole := words(text))
            if len(stripped := self._instructions.strip(whole)) < len(whole):
                yield _Form.of(text, stripped)


class _Index:
    """Keeps the start and the rarest words of each form in memory, and the rest of many on disk.

    This is prefix filtering: with all terms in one order, alike sets share several of their first terms.
    """

    def __init__(self, forms: Iterable[_Form]) -> None:
        self._by_start: dict[int, array[int]] = defaultdict(partial(array, "I"))
        self._terms: list[LazyText] = []
        self._sizes = array("I")
        counts, spool = Counter[str](), Spool()
        for number, (start, terms) in enumerate(forms):
            self._by_start[start].append(number)
            self._terms.append(spool.keep(" ".join(terms)))
            self._sizes.append(len(terms))
            counts.update(terms)
        self._rank = {term: at for at, term in enumerate(sorted(counts, key=counts.__getitem__), 1)}
        self._by_rank: dict[int, array[int]] = defaultdict(partial(array, "I"))
        for number, each in enumerate(self._terms):
            for rank in self._rarest(fetch(each).split()):
                self._by_rank[rank].append(number)

    def alike(self, form: _Form, known: Container[int] = ()) -> Iterator[int]:
        """The places of the forms that are like this one. Those that are `known` may be left out."""
        yield from self._by_start.get(form.start, ())
        own = len(form.terms)
        least = -(-own * _SHARED // _OF)
        hits = Counter(chain.from_iterable(filter(None, map(self._by_rank.get, self._rarest(form.terms)))))
        needed = _first_shared(least)
        for number, count in hits.items():
            if count >= needed and least <= (size := self._sizes[number]) and _SHARED * size <= _OF * own:
                if number in known:
                    continue
                shared = len(form.terms.intersection(fetch(self._terms[number]).split()))
                if _OF * shared >= _SHARED * (own + size - shared):
                    yield number

    def _rarest(self, terms: Collection[str]) -> list[int]:
        """Enough to hold the first shared terms, even after all the terms that an alike set may lack.

        Terms that are not in the index come first in the order, and use up places.
        """
        ranks, size = list(filter(None, map(self._rank.get, terms))), len(terms)
        places = size * (_OF - _SHARED) // _OF + _first_shared(size) - (size - len(ranks))
        return sorted(ranks)[:places] if places > 0 else []


def _first_shared(size: int) -> int:
    """How many terms are looked for at the front of a set. Long texts would share just one by chance."""
    return 1 + size // 25
