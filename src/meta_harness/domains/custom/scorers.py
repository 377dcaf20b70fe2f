"""The built-in scorers that call no model."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from meta_harness.core.config.task import CustomConfig
from meta_harness.domains.custom.api import Case, answer_of, parsed, text_of
from meta_harness.domains.custom.verdict import ScorerVerdict
from meta_harness.harness.answers import json_values, stated_text, stated_value
from meta_harness.harness.labels import fold

VERSION = 2
"""Raised whenever a built-in scorer would grade an answer differently."""
_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
)
_SHOWN_CHARS = 200


def exact(case: Case, output: Any, config: CustomConfig) -> ScorerVerdict:
    given = answer_of(output)
    if isinstance(given, str) and not isinstance(case.expected, dict | list):
        right = _same(given, case.label) or _states(given, case.label or "")
    else:
        offered = _offered(given, lambda value: isinstance(value, type(case.expected)))
        right = _same(offered, [case.expected]) or _same(text_of(given), case.label)
    return (
        ScorerVerdict(1.0)
        if right
        else ScorerVerdict(0.0, f"expected {_shown(case.label)}, got {_shown(given)}")
    )


def numeric(case: Case, output: Any, config: CustomConfig) -> ScorerVerdict:
    text = text_of(answer_of(output))
    stated = stated_value(text)
    if stated == "":
        return ScorerVerdict(0.0, "the answer is hedged; give one number")
    (wanted,), found = _numbers(case.label or ""), _numbers(_results(stated or text))
    if len(found) != 1:
        return ScorerVerdict(
            0.0, "the answer holds " + ("several numbers; give one" if found else "no number")
        )
    (given,) = found
    if abs(given - wanted) <= max(Decimal(str(config.abs_tol)), Decimal(str(config.rel_tol)) * abs(wanted)):
        return ScorerVerdict(1.0)
    return ScorerVerdict(
        0.0, f"too {'high' if given > wanted else 'low'}: expected {wanted}, got {given:.15g}"
    )


def json_fields(case: Case, output: Any, config: CustomConfig) -> ScorerVerdict:
    expected = case.expected
    offered = _offered(
        answer_of(output), lambda value: isinstance(value, dict) and bool(value.keys() & expected.keys())
    )
    if len(offered) > 1:
        return ScorerVerdict(0.0, "the answer holds several JSON objects; give one", {"all_fields": 0.0})
    given = offered[0] if offered else None
    if not isinstance(given, dict) and "answer" in expected:
        given = output
    if not isinstance(given, dict):
        return ScorerVerdict(0.0, "the answer is not a JSON object", {"all_fields": 0.0})
    keys = config.fields or tuple(expected)
    complaints = [
        f"field {key}: expected {_shown(expected[key])}, got {_shown(given[key])}"
        if key in given
        else f"field {key} is missing"
        for key in keys
        if key not in given or not _same(given[key], expected[key])
    ]
    return ScorerVerdict(
        1 - len(complaints) / len(keys), "\n".join(complaints), {"all_fields": float(not complaints)}
    )


SCORERS = {"exact": exact, "numeric": numeric, "json_fields": json_fields}


def label_problem(label: str, config: CustomConfig) -> str | None:
    """Why the configured scorer could not grade against this label, if so."""
    if config.scorer in SCORERS and not label:
        return "it has no label"
    if config.scorer == "numeric" and len(_numbers(label)) != 1:
        return "its label is not one number"
    if config.scorer == "json_fields":
        expected = parsed(label)
        if not isinstance(expected, dict) or not expected:
            return "its label is not a JSON object with fields"
        if absent := [key for key in config.fields if key not in expected]:
            return f"its label has no field `{absent[0]}`"
    return None


def _offered(answer: Any, fits: Callable[[Any], bool]) -> list[Any]:
    """The answer as JSON, or else the JSON values among its prose that could be meant as the answer."""
    value = parsed(answer)
    return list(filter(fits, json_values(value))) if isinstance(value, str) else [value]


def _states(reply: str, label: str) -> bool:
    """Whether the label is the one answer in a reply, apart from quotes and a full stop that it lacks."""

    def key(text: str) -> str:
        text, wanted = fold(text), fold(label)
        bare = text.removesuffix(".")
        forms = [bare, re.sub(r"^[\"'“](.*?)\.?[\"'”]$", r"\1", bare)]
        return wanted if wanted in forms else text

    return stated_text(reply, key) == fold(label)


def _same(given: Any, wanted: Any) -> bool:
    """Equal as JSON, with texts compared regardless of case and spacing."""
    if isinstance(given, str) and isinstance(wanted, str):
        return fold(given) == fold(wanted)
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(_same(given[key], wanted[key]) for key in wanted)
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_same, given, wanted))
    return bool(given == wanted) and isinstance(given, bool) == isinstance(wanted, bool)


def _results(text: str) -> str:
    """Without the sums that lead up to them, as in `20 + 21 = 41`."""
    return re.sub(
        r"(?<![\d.])\$?[\d.]+(?: ?(?:[-+*/×÷x]|\\times|\\cdot|\\div) ?\$?[\d.]+){1,20} ?=", "", text
    )


def _numbers(text: str) -> set[Decimal]:
    plain = re.sub(r"\\?[$€£¥]", "", text.replace("\N{MINUS SIGN}", "-").replace("{,}", ","))
    return {Decimal(number.replace(",", "")) for number in _NUMBER.findall(plain) if len(number) < 1000}


def _shown(value: Any) -> str:
    return '"' + " ".join(text_of(value)[:_SHOWN_CHARS].replace('"', "'").split()) + '"'
