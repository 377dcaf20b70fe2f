"""The layout of an answer: wrappers, lists, tuples and plain numbers. Nothing here evaluates anything."""

import re
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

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
    (r"(?:, ?)?(?:\\text ?\{ ?(?:and|or) ?\}|\b(?:and|or)\b)|;", ","),
    (r"\\[dtc]frac", r"\\frac"),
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
_UNIT = re.compile(r"(.*?[\d}a-z)]) ?\\text ?\{([a-zA-Z ./]{2,}|[a-df-hj-z])\}(?:\^\{\d\})?")
_BARE_UNIT = re.compile(r"(.*?[\d}]) ((?:[a-zA-Z]{3,}|[ckm]m|[km]g|ml|ft)(?: [a-zA-Z]+)*)")
_NO_UNIT = re.compile(
    r"\b(hundred|thousand|[a-z]+illion|dozen|percent|squared|cubed|factorial|half|halves|third|quarter"
    r"|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|[a-z]+teen|[a-z]+tie|hundred|thousand|[a-z]+illion)th"
    r"|not|more|less|least|most)s?\b",
    re.IGNORECASE,
)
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
            yield _without_unit(part, _UNIT)


def readings(text: str) -> list[list[str]]:
    """The items of a list. `12,345` is one number or two, so it has two readings. `(12,345)` is two."""
    joined = re.sub(f"({_PAIR})|{_THOUSANDS}", lambda match: match[1] or match[0].replace(",", ""), text)
    texts = [joined] if re.search(r",0\d", text) else dict.fromkeys([joined, text])
    return [[signed for item in _items(each) for signed in _both_signs(item)] for each in texts]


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
    if len(wanted) == 1 and len(given) > 1:
        # `x = 3, y = 2` for `(3, 2)`. Without distinct names it would be two guesses.
        names = {_unnamed(item)[0] for item in given} - {""}
        return len(names) == len(given) and _same_tuple(_tuple(_unnamed(wanted[0])[1]), given, same)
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
    if name == other_name or (not (name and (other_name or "=" in given)) and "=" not in value):
        wanted, given = value, other
    if _tuple(wanted) and _tuple(given):
        return _same_tuple(_tuple(wanted), _tuple(given), same)
    found = filter(None, map(_QUALIFIER.search, (wanted, given)))
    if len({match[1] or match[2].lower() for match in found}) > 1:
        return False
    wanted, given = _without_unit(wanted, _UNIT), _without_unit(given, _UNIT)
    if not re.search(r"[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", wanted)):
        given = _without_unit(given, _BARE_UNIT)
    if wanted.replace(" ", "") == given.replace(" ", ""):
        return True
    numbers = rational(wanted), rational(given)
    return same(wanted, given) if None in numbers else numbers[0] == numbers[1]


def _without_unit(text: str, pattern: re.Pattern[str]) -> str:
    match = pattern.fullmatch(text)
    return match[1] if match and not _NO_UNIT.search(match[2]) else text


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
