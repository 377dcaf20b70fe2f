"""Finds the documents that repeat a held-out input, exactly and without comparing all pairs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Set
from fractions import Fraction
from itertools import takewhile

from meta_harness.harness.text import words

JACCARD = Fraction(4, 5)
PREFIX_CHARS = 200
_INSTRUCTION_WORDS = 8
_SHARED, _OF = JACCARD.as_integer_ratio()


class Instructions:
    """The openings and endings that many inputs share, which say nothing about whether two texts repeat."""

    def __init__(self, inputs: Iterable[list[str]]) -> None:
        distinct = set(map(tuple, inputs))
        self.openings = _shared_openings(distinct)
        self.endings = [terms[::-1] for terms in _shared_openings({terms[::-1] for terms in distinct})]

    def strip(self, terms: list[str]) -> list[str]:
        """The words between them, or all if there is nothing else."""
        start = next((len(each) for each in self.openings if terms[: len(each)] == each), 0)
        end = next((-len(each) for each in self.endings if terms[-len(each) :] == each), None)
        return terms[start:end] or terms


def _shared_openings(texts: Set[tuple[str, ...]]) -> list[list[str]]:
    """Those of all texts, or of a tenth and at least five. Fewer may be the parts of one problem."""
    groups = defaultdict(list)
    for terms in texts:
        groups[terms[:_INSTRUCTION_WORDS]].append(terms)
    least = max(2, min(len(texts), 5), len(texts) / 10)
    return sorted(_common_start(group) for group in groups.values() if len(group) >= least)


def _common_start(texts: list[tuple[str, ...]]) -> list[str]:
    columns = zip(*texts, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


class HeldOut:
    """Inputs that no document may repeat. Texts are compared as their `words`, without case or marks."""

    def __init__(self, inputs: Iterable[str]) -> None:
        self._prefixes: set[str] = set()
        distinct: set[frozenset[str]] = set()
        texts = {text: words(text) for text in inputs}
        self._instructions = Instructions(texts.values())
        for text, whole in texts.items():
            # Whole as well, for a copy whose instruction is worded a little differently.
            for terms in (whole, self._instructions.strip(whole)):
                self._prefixes.add(prefix(text, terms))
                distinct.add(frozenset(terms))
        counts = Counter(term for terms in distinct for term in terms)
        self._rank = {term: at for at, term in enumerate(sorted(counts, key=lambda t: (counts[t], t)))}
        self._sets = [frozenset(map(self._rank.__getitem__, terms)) for terms in distinct if terms]
        self._by_rare_term: dict[int, list[int]] = defaultdict(list)
        for number, ranks in enumerate(self._sets):
            for rank in sorted(ranks)[: _rare_count(len(ranks))]:
                self._by_rare_term[rank].append(number)

    def repeated_by(self, text: str) -> bool:
        """Whether the text starts as an input does, or their sets of words have a Jaccard index of 0.8 up."""
        terms = self._instructions.strip(words(text))
        return prefix(text, terms) in self._prefixes or self._is_near(set(terms))

    def _is_near(self, terms: Set[str]) -> bool:
        # Prefix filtering: with all terms in one order, two such sets share a term among the first few of
        # each. Terms that no input has come first in that order, and use up places without a look-up.
        known = self._rank.keys() & terms
        places = _rare_count(len(terms)) - (len(terms) - len(known))
        if places <= 0:
            return False
        ranks = sorted(map(self._rank.__getitem__, known))
        for number in {number for rank in ranks[:places] for number in self._by_rare_term.get(rank, ())}:
            other = self._sets[number]
            if _SHARED * len(terms) <= _OF * len(other) and _SHARED * len(other) <= _OF * len(known):
                shared = len(other.intersection(ranks))
                if _OF * shared >= _SHARED * (len(terms) + len(other) - shared):
                    return True
        return False


def prefix(text: str, terms: list[str]) -> str:
    """The start of the text's words, or of its marks if it has no words."""
    return (" ".join(terms) or "".join(text.split()))[:PREFIX_CHARS]


def _rare_count(size: int) -> int:
    """One more than the terms that a set of this size can lack in a near copy."""
    return size * (_OF - _SHARED) // _OF + 1
