"""The grader's process. It compares values with math-verify, which may run for ever or fill the memory."""

import importlib
import logging
import os
import re
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import combinations
from string import ascii_lowercase
from typing import Any, NoReturn

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify
from sympy.parsing import sympy_parser

from meta_harness.core.worker import Channel
from meta_harness.domains.math import notation

MEMORY_BYTES = 2**30
_FORBIDDEN = ("os.system", "os.exec", "os.fork", "os.posix_spawn", "os.remove", "os.rename", "os.kill")
_FORBIDDEN_FAMILIES = ("subprocess.", "socket.", "shutil.", "ctypes.")
_ATOM = re.compile(r"[-+]?(Integer \(\d+ \)|Float \('[-+\d.eE]+' \)|Symbol \('\w+' \))")
_WARM_UP = (r"\frac{\sqrt{2}}{2} + n^{2} - 1", r"(n-1)(n+1) + 0.5 \sqrt{2}")

# math-verify's removal of units takes the last letter from `2 m` and `\frac{1}{2} h`.
_LATEX = LatexExtractionConfig(
    boxed_match_priority=-1,
    normalization_config=LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none", equations=False
    ),
)
_DIGITS = 30
_LETTER = re.compile(r"\\(?:text|mathbb|begin|end|operatorname)\w* ?\{[^{}]*\}|\\[a-zA-Z]+|([a-zA-Z])")
_NUMBER_SETS = {r"\mathbb{R}": sympy.Reals, r"\mathbb{Z}": sympy.Integers}


def main() -> None:
    """Loads SymPy once, and serves from a fork of itself, which is cheap to replace when a limit kills it."""
    channel = Channel()
    logging.disable()
    # `simplify` imports this on first use, and it builds its constants by evaluating strings.
    importlib.import_module("sympy.physics.units")
    # The one place where SymPy runs a string as Python. The libraries need it for single numbers and names.
    sympy_parser.eval_expr = partial(_only_atoms, sympy_parser.eval_expr)
    # math-verify hides its errors, so a broken installation would call every answer wrong.
    if not same(*_WARM_UP):
        sys.exit("math-verify cannot parse LaTeX. Reinstall it.")
    while True:
        if not (child := os.fork()):
            _serve(channel)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status not in (-signal.SIGPROF, -signal.SIGSEGV):
            sys.exit(bool(status))
        channel.reply("too_costly")


def _serve(channel: Channel) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    sys.addaudithook(_audit)
    channel.serve(compare=_compare)
    os._exit(0)


def _compare(reference: str, answer: str | None, cpu_s: float) -> str:
    """Without an answer, says whether the reference can be read."""
    # With no handler, the kernel kills the process even in the middle of one huge multiplication.
    signal.setitimer(signal.ITIMER_PROF, cpu_s)
    try:
        right = is_readable(reference) if answer is None else notation.equivalent(reference, answer, same)
    except (MemoryError, RecursionError):
        return "too_costly"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "yes" if right else "no"


def _only_atoms(evaluate: Callable[..., Any], code: Any, *scopes: Any) -> Any:
    if not (isinstance(code, str) and _ATOM.fullmatch(code)):
        raise ValueError("The grader runs no code.")
    return evaluate(code, *scopes)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in _FORBIDDEN or event.startswith(_FORBIDDEN_FAMILIES):
        raise PermissionError(f"The grader may not use {event}.")


def same(reference: str, answer: str) -> bool:
    if notation.set_builder(reference) or notation.set_builder(answer):
        return _same_set(reference, answer)
    wanted, given = map(_parse, _cases_apart(reference, answer))
    if wanted is None or given is None:
        return False
    # math-verify would read `17 = 18` as 18.
    if "=" not in reference and not _is_true(given):
        return False
    # math-verify takes 8% for both 8 and 0.08, as a problem's wording may ask for either.
    if "%" not in reference + answer and _apart(wanted, given):
        return False
    if _rounds_to(wanted, given):
        return True
    return bool(verify(wanted, given, timeout_seconds=None, allow_set_relation_comp=True))


def is_readable(reference: str) -> bool:
    """Whether each value of a tidy reference parses. A trial comparison finds one that is too slow."""
    values = list(notation.values(reference))
    for value in values:
        same(value, "0.1234567")
    return bool(values) and all(notation.set_builder(value) or _parse(value) is not None for value in values)


@lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    # math-verify's timeouts count wall time, so load would turn right answers wrong. `_compare` counts CPU.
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
    # SymPy raises many kinds of error on what it cannot evaluate; math-verify then decides.
    with suppress(Exception):
        if wanted.is_number and given.is_number:
            rounded = wanted.has(sympy.Float) or given.has(sympy.Float)
            one, other = wanted.evalf(_DIGITS), given.evalf(_DIGITS)
            # An exact zero may evaluate to a tiny number.
            if rounded or (one != 0 and other != 0):
                return bool(abs(one - other) > abs(one) * (1e-3 if rounded else 1e-20))
    return False


if __name__ == "__main__":
    main()
