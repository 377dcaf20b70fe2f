"""The layout of an answer: wrappers, lists, tuples and plain numbers. Nothing here evaluates anything."""

import re
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

from meta_harness.harness.answers import DOUBT, SCALE

Same = Callable[[str, str], bool]
"""Whether an answer's value, the second, equals a reference's."""

_THOUSANDS = r"(?<![\d.])[1-9]\d{0,2}(?:,\d{3})+(?!\d)"
_PAIR = r"[(\[]-?\d{1,3}(?:,[1-9]\d\d)+[)\]]"
_REWRITES = (
    (r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3}(?!\d))", ""),
    (r"(?<!\\)\\[()\[\]]|\\?\$|[€£¥]|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])", ""),
    (r"(?<!\\)\\[,;:! ]|\\q?quad|~", " "),
    (r"\s+", " "),
    (r"\^ ?(?:\{ ?\\circ ?\}|\\circ)|°|\\degree|(?:\\text ?\{ ?degrees? ?\}|\bdegrees?\b)", ""),
    (r"\\(?:text(?:bf|rm|it|normal)|mbox|math(?:rm|bf))\b", r"\\text"),
    (r"\\lbrace ?", r"\\{"),
    (r"\\rbrace", r"\\}"),
    (r"\\mathbb ?([A-Z])", r"\\mathbb{\1}"),
    (r"\\middle ?\||\\(?:middle ?\\)?vert(?![a-zA-Z])", "|"),
    (
        r"^(?:[a-zA-Z] ?(?:=|\\in) ?)?\\?\{(.+?)(?:\\mid|\\colon|[|:])(.+?)\\?\}\.?$",
        lambda match: _set_builder(match),
    ),
    (r"^.*(?:[<>]|\\[lg]e).*\bor\b.*(?:[<>]|\\[lg]e).*$", lambda match: _union(match[0])),
    (r"(?:, ?)?(?:\\text ?\{ ?(?:and|or) ?\}|\b(?:and|or)\b)|;", ","),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"\\([lg]e)q(?:slant)?(?![a-zA-Z])", r"\\\1"),
    (r"\\?%", r"\\%"),
    (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"\\?sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"(?<![a-zA-Z\\])(sqrt|pi)(?![a-zA-Z])", r"\\\1"),
    (r"\*\*", "^"),
    (r"(?<=\d)\.0+(?!\d)", ""),
    (r"\^ ?(-?\d+(?:\.\d+)?)", r"^{\1}"),
    # The parser would add or multiply numbers that only a space divides.
    (r"(?<![\d.])[1-9]\d{0,2}(?: \d{3})+(?!\d)", lambda match: match[0].replace(" ", "")),
    (r"(?<![\d/.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(\\frac ?\d|_\d) (?=\d)", r"\1"),
    (r"(?<=\d) (?=\d)", ", "),
)
_SIGNS = str.maketrans(
    {"−": "-", "×": r"\times ", "·": r"\cdot ", "π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge "}
    | {"∪": r"\cup ", "±": r"\pm ", "²": "^2", "³": "^3", "，": ","}
)
_NAME = re.compile(
    r"(\\?[a-zA-Z]+(?:_(?:\w|\{[^{}]*\}))? ?(?:\([a-z, ]+\))?|\([a-z, ]+\)) ?(?:=|\\in\b)([^=]+)"
)
_UNIT = re.compile(r"(.*?[\d}a-z)]) ?\\text ?\{([a-zA-Z ./]{2,}|[a-df-hj-z])\}(?:\^\{(\d)\})?")
_BARE_UNIT = re.compile(r"(.*?[\d}]) ((?:[a-zA-Z]{3,}|[ckm]m|[km]g|ml|ft)(?: [a-zA-Z]+)*)(?:\^\{(\d)\})?")
_BOUND = re.compile(r"(?<![\\a-zA-Z])(?:not|more|less|least|most)(?![a-zA-Z])", re.IGNORECASE)
_OR = r"(?:, ?)?(?:\\text ?\{ ?or ?\}|\bor\b|\\lor\b|\\vee\b)"
_AND = r"(?:, ?)?(?:\\text ?\{ ?and ?\}|\band\b|\\land\b|\\wedge\b)"
_MEASURES = {
    "length": {
        "mm|millimet(?:er|re)": "0.001",
        "cm|centimet(?:er|re)": "0.01",
        "m|met(?:er|re)": "1",
        "km|kilomet(?:er|re)": "1000",
        "in|inch|inche": "0.0254",
        "ft|foot|feet": "0.3048",
        "yd|yard": "0.9144",
        "mi|mile": "1609.344",
    },
    "mass": {
        "mg|milligram": "0.001",
        "g|gram": "1",
        "kg|kilogram": "1000",
        "oz|ounce": "28.349523125",
        "lb|pound": "453.59237",
    },
    "volume": {"ml|millilit(?:er|re)": "0.001", "l|lit(?:er|re)": "1"},
    "time": {"s|sec|second": "1", "min|minute": "60", "h|hr|hour": "3600", "day": "86400", "week": "604800"},
    "calendar": {"month": "1", "yr|year": "12"},
    "money": {"cent": "0.01", "dollar": "1"},
}
"""For each quantity, its units' names and sizes."""
_QUALIFIER = re.compile(r"^[\da-f.]+_\{?(\d+)\}?$|\d ?(?:\\text ?\{ ?)?([ap])\.? ?m\.? ?\}?$", re.IGNORECASE)
"""A number's base, or the half of the day. An answer may leave it out, but not give another."""
_RATIONAL = re.compile(r"([-+]?)(?:(\d+\.?\d{0,5}|\.\d{1,5})|(\d+)/(\d+)|\\frac\{(\d+)\}\{(\d+)\})", re.ASCII)


def tidy(text: str) -> str:
    """One spelling for what differs only in typesetting."""
    text = re.sub(r"^\*\*(.*)\*\*$", r"\1", text.strip()).translate(_SIGNS)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return " ".join(text.split()).rstrip(". ")


def rational(text: str) -> Fraction | None:
    """The value of an integer, a plain fraction, or a decimal too short to be a rounding."""
    if not (match := _RATIONAL.fullmatch(text.replace(" ", ""))):
        return None
    top, bottom = [*filter(None, match.groups()[1:]), "1"][:2]
    return Fraction(match[1] + top) / int(bottom) if int(bottom) else None


def equivalent(reference: str, answer: str, same: Same) -> bool:
    """Whether two tidy texts hold the same values, in any order outside tuples."""
    return any(
        _same_list(wanted, given, same) for wanted in readings(reference) for given in readings(answer)
    )


def values(reference: str) -> Iterator[str]:
    """The single values of a tidy text."""
    for item in readings(reference)[0]:
        for part in _tuple(value := _unnamed(item)[1]) or [value]:
            yield _measured(part, _UNIT)[0]


def readings(text: str) -> list[list[str]]:
    """The items of a list. `12,345` is one number or two, so it has two readings. `(12,345)` is two."""
    joined = re.sub(f"({_PAIR})|{_THOUSANDS}", lambda match: match[1] or match[0].replace(",", ""), text)
    texts = [joined] if re.search(r",0\d", text) else dict.fromkeys([joined, text])
    return [[signed for item in _items(each) for signed in _both_signs(item)] for each in texts]


def set_builder(text: str) -> tuple[str, list[list[str]]] | None:
    """The element of a tidy `\\{x \\mid …\\}`, and its alternatives, each a list of conditions."""
    element, bar, conditions = _inside(text, r"\{", r"\}").partition(r"\mid")
    if not bar:
        return None
    return element.strip(), [_split(each.replace(r"\land", ",")) for each in conditions.split(r"\lor")]


def _set_builder(match: re.Match[str]) -> str:
    """Keeps "and" apart from "or", which in a list are the same."""
    if not _inside(f"{{{match[1]}{match[2]}}}", "{", "}"):
        return match[0]
    conditions = re.sub(_AND, r" \\land ", re.sub(_OR, r" \\lor ", match[2]))
    return rf"\{{{match[1].strip()} \mid {conditions.strip()}\}}"


def _union(text: str) -> str:
    """`x < 0 or x > 1` as a set."""
    letters = set(re.findall(r"[a-zA-Z]", re.sub(rf"{_OR}|\\[a-zA-Z]+", "", text)))
    if len(letters) != 1 or r"\mid" in text:
        return text
    conditions = re.sub(_OR, r" \\lor ", text).rstrip(". ")
    return rf"\{{{letters.pop()} \mid {conditions}\}}"


def _items(text: str) -> list[str]:
    items = _split(text)
    if len(items) == 1 and (inner := _inside(_unnamed(text)[1], r"\{", r"\}")):
        return items if re.search(r"\||\\mid|:", inner) else _split(inner)
    return items


def _both_signs(item: str) -> list[str]:
    sign = r"\\pm(?![a-zA-Z])"
    if len(re.findall(sign, item)) != 1:
        return [item]
    return [re.sub(sign, each, item).removeprefix("+").strip() for each in "+-"]


def _same_list(wanted: Sequence[str], given: Sequence[str], same: Same) -> bool:
    names = {_unnamed(item)[0] for item in given} - {""}
    if len(wanted) == 1 and len(names) > 1:
        # `x = 3, y = 2` for `(3, 2)`. Without distinct names it would be two guesses.
        return len(names) == len(given) and _same_tuple(_tuple(_unnamed(wanted[0])[1]), given, same)
    # A reply may state its whole answer more than once.
    wanted = list(wanted) * max(1, len(given) // max(1, len(wanted)))
    if len(wanted) != len(given):
        return False
    left = list(given)
    for item in wanted:
        likely = sorted(left, key=lambda other: other != item)
        match = next((other for other in likely if _same_item(item, other, same)), None)
        if match is None:
            return False
        left.remove(match)
    return True


def _same_tuple(wanted: Sequence[str], given: Sequence[str], same: Same) -> bool:
    return len(wanted) == len(given) and all(
        _same_item(one, other, same) for one, other in zip(wanted, given, strict=True)
    )


def _same_item(wanted: str, given: str, same: Same) -> bool:
    (name, value), (other_name, other) = _unnamed(wanted), _unnamed(given)
    if name.lower() == other_name.lower() or (
        not (name and (other_name or "=" in given)) and "=" not in value
    ):
        wanted, given = value, other
    if _tuple(wanted) and _tuple(given):
        return _same_tuple(_tuple(wanted), _tuple(given), same)
    found = filter(None, map(_QUALIFIER.search, (wanted, given)))
    if len({match[1] or match[2].lower() for match in found}) > 1:
        return False
    # As a product of letters, `not 0` would be 0.
    if any(words.search(given) and not words.search(wanted) for words in (DOUBT, _BOUND)):
        return False
    (wanted, unit), (given, other_unit) = _measured(wanted, _UNIT), _measured(given, _UNIT)
    if not unit and (bare := _measured(wanted, _BARE_UNIT))[1]:
        wanted, unit = bare
    if not other_unit and not re.search(r"[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", wanted)):
        given, other_unit = _measured(given, _BARE_UNIT)
        if unit and (short := re.fullmatch(r"(.*[\d}]) ([mglsh])", given)):
            given, other_unit = short[1], _unit(short[2], 1)
    if unit and other_unit and unit != other_unit:
        if unit[0] != other_unit[0]:
            return False
        ratio, number = other_unit[1] / unit[1], rational(given)
        given = rf"\frac{{{ratio.numerator}}}{{{ratio.denominator}}} \cdot ({given})"
        given = given if number is None else str(number * ratio)
    if wanted.replace(" ", "") == given.replace(" ", ""):
        return True
    numbers = rational(wanted), rational(given)
    return same(wanted, given) if None in numbers else numbers[0] == numbers[1]


def _measured(text: str, pattern: re.Pattern[str]) -> tuple[str, tuple[str, Fraction] | None]:
    """A value without the words after it, and the unit that they name, if any."""
    match = pattern.fullmatch(text)
    if not match or SCALE.search(match[2]) or _BOUND.search(match[2]):
        return text, None
    return match[1], _unit(match[2].strip(" ."), int(match[3] or 1))


def _unit(words: str, power: int) -> tuple[str, Fraction] | None:
    """What a unit measures, and its size."""
    if shape := re.match(r"(?:(sq)(?:uare|\.)?|cubic) ", words):
        words, power = words[shape.end() :], 2 if shape[1] else 3
    for quantity, units in _MEASURES.items():
        for names, size in units.items():
            if words != "ms" and re.fullmatch(f"(?:{names})s?", words, re.IGNORECASE):
                return f"{quantity}^{power}", Fraction(size) ** power
    return None


def _unnamed(item: str) -> tuple[str, str]:
    """The name and the value of `x = 3` or `f(n) = n`. Anything else has no name."""
    match = _NAME.fullmatch(item)
    return (match[1].replace(" ", ""), match[2].strip()) if match else ("", item)


def _tuple(text: str) -> list[str]:
    parts = _split(_inside(text, "(", ")"))
    return parts if len(parts) > 1 else []


def _inside(text: str, opening: str, closing: str) -> str:
    """What a pair of brackets around the whole text holds."""
    if not (text.startswith(opening) and text.endswith(closing)):
        return ""
    inner = text[len(opening) : -len(closing)]
    return inner if all(depth >= 0 for depth in _depths(inner)) else ""


def _split(text: str) -> list[str]:
    cuts = [at for at, depth in enumerate(_depths(text)) if text[at] == "," and not depth]
    parts = (
        text[start + 1 : end].strip() for start, end in zip([-1, *cuts], [*cuts, len(text)], strict=True)
    )
    return list(filter(None, parts))


def _depths(text: str) -> Iterator[int]:
    depth = 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        yield depth
