"""Compares two values with math-verify. It may run for ever or fill the memory: only `worker` imports it."""

import re
from contextlib import suppress
from functools import lru_cache
from itertools import combinations
from string import ascii_lowercase
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

from meta_harness.domains.math import notation

# Its own removal of units takes the last letter from `2 m` and `\frac{1}{2} h`.
_LATEX = LatexExtractionConfig(
    boxed_match_priority=-1,
    normalization_config=LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none", equations=False
    ),
)
_DIGITS = 30
_LETTER = re.compile(r"\\(?:text|mathbb|begin|end|operatorname)\w* ?\{[^{}]*\}|\\[a-zA-Z]+|([a-zA-Z])")
_NUMBER_SETS = {r"\mathbb{R}": sympy.Reals, r"\mathbb{Z}": sympy.Integers}


def same(reference: str, answer: str) -> bool:
    if notation.set_builder(reference) or notation.set_builder(answer):
        return _same_set(reference, answer)
    wanted, given = map(_parse, _cases_apart(reference, answer))
    if wanted is None or given is None:
        return False
    # It would read `17 = 18` as 18.
    if "=" not in reference and not _is_true(given):
        return False
    # It takes 8% for both 8 and 0.08, as a problem's wording may ask for either.
    if "%" not in reference + answer and _apart(wanted, given):
        return False
    if _rounds_to(wanted, given):
        return True
    return bool(verify(wanted, given, timeout_seconds=None, allow_set_relation_comp=True))


def is_readable(reference: str) -> bool:
    """Whether each value of a tidy reference parses. Comparing it shows up one that is too slow to use."""
    values = list(notation.values(reference))
    for value in values:
        same(value, "0.1234567")
    return bool(values) and all(notation.set_builder(value) or _parse(value) is not None for value in values)


@lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    # Its timeouts count wall time, so a busy machine would turn right answers wrong. The worker counts CPU.
    found = parse(f"${text}$", [_LATEX], "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _letters(text: str) -> list[str]:
    return list(filter(None, _LETTER.findall(text)))


def _renamed(text: str, names: dict[str, str]) -> str:
    return _LETTER.sub(lambda match: names.get(match[1], match[0]), text)


def _spare_letters(text: str) -> list[str]:
    """The parser gives `d`, `e` and `i` meanings of their own."""
    return [letter for letter in reversed(ascii_lowercase) if letter not in f"dei{_letters(text)}".lower()]


def _cases_apart(reference: str, answer: str) -> tuple[str, str]:
    """The parser reads `R` as `r`. A word or a choice's letter is the same in either case."""
    if re.fullmatch(r"\(?[A-E]\)?|[a-zA-Z]{3,}", reference):
        return reference, answer
    used = _letters(f"{reference} {answer}")
    capitals = sorted({letter for letter in used if letter.isupper() and letter.lower() in used})
    names = dict(zip(capitals, _spare_letters(f"{reference} {answer}"), strict=False))
    return _renamed(reference, names), _renamed(answer, names)


def _same_set(reference: str, answer: str) -> bool:
    """Where either is in set-builder notation: by their real numbers, or else part by part."""
    wanted, given = _numbers_in(reference), _numbers_in(answer)
    if wanted is not None and given is not None:
        return bool(wanted == given)
    one, other = notation.set_builder(reference), notation.set_builder(answer)
    if not (one and other):
        return False
    # The names of the bound variables play no part.
    bound = [_bound(*each) for each in (one, other)]
    spare = _spare_letters(f"{reference} {answer}")
    one, other = (
        notation.set_builder(_renamed(text, dict(zip(names, spare, strict=False))))
        for text, names in zip((reference, answer), bound, strict=True)
    )
    return bool(one and other and _parts(*one)[0] and _same_parts(_parts(*one), _parts(*other)))


def _bound(element: str, alternatives: list[list[str]]) -> list[str]:
    """The variables of an element such as `x` or `(x, y)`, and those that a condition gives a domain."""
    named = element.partition(r"\in ")[0]
    members = [each.partition(r"\in ")[0] for part in alternatives for each in part if r"\in " in each]
    plain = named if re.fullmatch(r"[(, )]*(?:[a-zA-Z][(, )]*)+", named) else ""
    return list(dict.fromkeys(_letters(" ".join([plain, *members])))) or _letters(named)[:1]


def _parts(element: str, alternatives: list[list[str]]) -> tuple[str, list[list[str]]]:
    """With the element's domain as a condition, and without `x \\in \\mathbb{R}`, the default."""
    name, member, _ = element.partition(r"\in ")
    return name.strip(), [
        [each for each in [*part, *[element] * bool(member)] if not each.endswith(r"\in \mathbb{R}")]
        for part in alternatives
    ]


def _same_parts(wanted: tuple[str, list[list[str]]], given: tuple[str, list[list[str]]]) -> bool:
    def alike(one: str, other: str) -> bool:
        return one.replace(" ", "") == other.replace(" ", "") or (
            r"\in " not in one + other and same(one, other)
        )

    def covers(one: list[str], other: list[str]) -> bool:
        return all(any(alike(each, match) for match in one) for each in other)

    return notation.equivalent(wanted[0], given[0], same) and all(
        any(covers(part, match) and covers(match, part) for match in other)
        for one, other in ((wanted[1], given[1]), (given[1], wanted[1]))
        for part in one
    )


def _numbers_in(text: str) -> Any:
    """The real numbers that a set, an inequality or set-builder notation describes, if SymPy can tell."""
    # SymPy raises many kinds of error on what it cannot solve.
    with suppress(Exception):
        if not (builder := notation.set_builder(text)):
            return _solutions(text, None)
        name, alternatives = _parts(*builder)
        if len(name) == 1:
            parts = [
                sympy.Intersection(sympy.Reals, *(_solutions(each, name) for each in part))
                for part in alternatives
            ]
            # `x > 1 or x > 2` is two guesses.
            if all((one & other).is_empty for one, other in combinations(parts, 2)):
                return sympy.Union(*parts)
    return None


def _solutions(condition: str, name: str | None) -> Any:
    """Raises ValueError unless the condition is on the one variable, or is a set of numbers."""
    variable, member, domain = (part.strip() for part in condition.partition(r"\in "))
    if member and variable == (name or variable):
        return _solutions(domain, None)
    if condition in _NUMBER_SETS:
        return _NUMBER_SETS[condition]
    value = _parse(condition)
    if isinstance(value, sympy.Set) and not value.free_symbols:
        # The parser's sets are subclasses, which SymPy does not take for equal to its own.
        return sympy.Union(*map(_plain_set, value.args if isinstance(value, sympy.Union) else [value]))
    if member or [str(each) for each in value.free_symbols] != [(name or _letters(condition)[0]).lower()]:
        raise ValueError(condition)
    relations = value.args if isinstance(value, sympy.And) else [value]
    return sympy.Intersection(*(relation.doit().as_set() for relation in relations))


def _plain_set(value: Any) -> Any:
    return sympy.FiniteSet(*value.args).doit() if isinstance(value, sympy.FiniteSet) else value.doit()


def _rounds_to(wanted: Any, given: Any) -> bool:
    """Whether numbers with a decimal in them agree to six places. math-verify rounds only a lone one."""
    with suppress(Exception):
        if wanted.is_number and given.is_number and (wanted.has(sympy.Float) or given.has(sympy.Float)):
            return bool(abs(wanted.evalf(_DIGITS) - given.evalf(_DIGITS)) < 5e-7)
    return False


def _is_true(given: Any) -> bool:
    """Whether the numbers in a chain of equations agree."""
    equations = given.atoms(sympy.Eq)
    numbers = [side for each in equations for side in each.args if side.is_number]
    return not any(_apart(numbers[0], other) for other in numbers[1:])


def _apart(wanted: Any, given: Any) -> bool:
    """Whether two numbers plainly differ. math-verify's tolerance is absolute, so tiny ones all match."""
    # SymPy raises many kinds of error on what it cannot evaluate; math-verify then has the last word.
    with suppress(Exception):
        if wanted.is_number and given.is_number:
            rounded = wanted.has(sympy.Float) or given.has(sympy.Float)
            one, other = wanted.evalf(_DIGITS), given.evalf(_DIGITS)
            # An exact zero may evaluate to a tiny number.
            if rounded or (one != 0 and other != 0):
                return bool(abs(one - other) > abs(one) * (1e-3 if rounded else 1e-20))
    return False
