"""Finds the final answer in a dataset's cell, or in what a harness returned."""

import re
from typing import NamedTuple

from meta_harness.domains.math import notation
from meta_harness.harness.answers import boxes, stated_value

_PROSE = re.compile(r"(?<![\\a-zA-Z])(?:[a-zA-Z]{2,},? ){5}|[\u4e00-\u9fff]{8}")
_MARK = re.compile(r"(?:^####|\banswer is\b:?|\banswer\*{0,2}:)(.*)", re.IGNORECASE)
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")
_GROUPED = re.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")


class Solved(NamedTuple):
    """Either part may be empty."""

    answer: str
    solution: str


def given_answer(text: str) -> str:
    """The answer in what a harness returned, which may be a whole reply. Several are a list."""
    stated = stated_value(text)
    return text if stated is None else stated


def read_cell(cell: str) -> Solved:
    """A bare answer, a worked solution, or a list of either."""
    parts = [_read(text) for text in _texts(cell)]
    if worked := next((part for part in parts if part.solution), None):
        return worked
    return Solved(", ".join(part.answer for part in parts if part.answer), "")


def first_solution(cell: str) -> str:
    """A cell of a column that is known to hold solutions, however short."""
    text = _texts(cell)[0]
    return _read(text).solution or text


def as_text(solved: Solved) -> str:
    """What `read_cell` reads back, with the answer in a box if there is a solution."""
    if not (solved.solution and solved.answer) or _marked(solved.solution) == solved.answer:
        return solved.solution or solved.answer
    unboxed = re.sub(r"\\(?:boxed|fbox)\b", "", solved.solution)
    return f"{unboxed}\nThe answer is \\boxed{{{solved.answer}}}."


def _texts(cell: str) -> list[str]:
    from meta_harness.inputs.datasets.read import as_list

    items = as_list(cell)
    # `[1, 2]` is an interval.
    if items and all(isinstance(item, str) for item in items):
        return [str(item).strip() for item in items]
    return [cell.strip()]


def _read(text: str) -> Solved:
    worked, mark, answer = text.rpartition("####")
    answer = answer.strip()
    if mark and "\n" not in answer and not boxes(answer):
        plain = answer.replace(",", "") if _GROUPED.fullmatch(answer) else answer
        return Solved(plain, _CALCULATOR_NOTE.sub("", worked).strip())
    answer = _marked(text)
    if not boxes(text) and "answer" in text.lower():
        answer = answer if _is_formula(answer) else stated_value(text) or answer
    return Solved(answer, text) if answer or _PROSE.search(text) else Solved(text, "")


def _marked(solution: str) -> str:
    """Its boxes, each value once, or else the rest of the last line that announces the answer."""
    distinct: dict[str, str] = {}
    for box in boxes(solution):
        tidy = notation.tidy(box)
        if not any(notation.equivalent(other, tidy, lambda *_: False) for other in distinct):
            distinct[tidy] = box
    marks = [mark[1] for mark in map(_MARK.search, solution.splitlines()) if mark]
    return ", ".join(distinct.values()) or "".join(marks[-1:]).strip(" *").removesuffix(".")


def _is_formula(text: str) -> bool:
    return bool(text) and not re.search(r"\*\*|[a-zA-Z]{2,}[,.]? [a-zA-Z]{2,}|\. [A-Z]", text)
