"""Which words of a text to mark: those that were searched for, or those that another text lacks."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby, islice, takewhile
from operator import eq
from typing import NamedTuple

# A word, a run of spaces, or one other character. Chinese and Japanese go by character.
_TOKEN = re.compile(r"[^\W\u2e80-\u9fff]+|[ \t]+|.", re.DOTALL)
# Matching takes time by the product of the lengths. Past this, all from the first to the last change differs.
_MOST_PAIRS = 1_000_000
_ALIKE = 0.4
_LEAD_CHARS = 60
_KEPT_LINES, _FEWEST_FOLDED = 2, 4


class Piece(NamedTuple):
    text: str
    is_marked: bool


def differences(texts: list[str], others: list[str]) -> list[list[Piece]]:
    """Each text with the lines that the others lack marked, or only the words where a line is alike.

    The texts are compared as one, so it does not matter where each side divides them.
    """
    lines, other_lines = (
        [f"{line}\n" for text in each for line in text.split("\n")] for each in (texts, others)
    )
    marks: list[bool] = []
    for is_same, own, theirs in _runs(lines, other_lines):
        marks += [False] * sum(map(len, own)) if is_same else _marks_of_words("".join(own), "".join(theirs))
    result, start = [], 0
    for text in texts:
        letters = iter(text)
        runs = groupby(marks[start : start + len(text)])
        result.append([Piece("".join(islice(letters, len(list(run)))), is_marked) for is_marked, run in runs])
        start += len(text) + 1
    return result


def _marks_of_words(text: str, other: str) -> list[bool]:
    """One for each character."""
    runs = [(is_same, "".join(own)) for is_same, own, _ in _runs(_TOKEN.findall(text), _TOKEN.findall(other))]
    # Unrelated texts share a space or a word here and there, which would only speckle the mark.
    if sum(len(run.strip()) for is_same, run in runs if is_same) < _ALIKE * min(len(text), len(other)):
        return [True] * len(text)
    return [not is_same or run == " " for is_same, run in runs for _ in run]


def folded(text: str) -> tuple[str, str, str]:
    """The first lines, the middle and the last lines of an unmarked text. A short one has no middle."""
    lines = text.split("\n")
    if len(lines) < 2 * _KEPT_LINES + _FEWEST_FOLDED:
        return text, "", ""
    first, middle, last = lines[:_KEPT_LINES], lines[_KEPT_LINES:-_KEPT_LINES], lines[-_KEPT_LINES:]
    return "\n".join(first), "\n".join(middle) or "\n", "\n".join(last)


def _runs(own: list[str], other: list[str]) -> Iterator[tuple[bool, list[str], list[str]]]:
    """Both lists in runs, each with whether it is the same in both."""
    head = shared_start(own, other)
    tail = shared_start(own[head:][::-1], other[head:][::-1])
    middle, theirs = own[head : len(own) - tail], other[head : len(other) - tail]
    yield True, own[:head], own[:head]
    if len(middle) * len(theirs) > _MOST_PAIRS:
        yield False, middle, theirs
    else:
        for tag, start, end, other_start, other_end in SequenceMatcher(None, middle, theirs).get_opcodes():
            yield tag == "equal", middle[start:end], theirs[other_start:other_end]
    yield True, own[len(own) - tail :], own[len(own) - tail :]


def shared_start(own: list[str], other: list[str]) -> int:
    """How many items both begin with."""
    return len(list(takewhile(bool, map(eq, own, other))))


def excerpt(text: str | None, words: Sequence[str], chars: int = 240) -> list[Piece]:
    """The part of a text around the first of these words, with each marked, in any letter case."""
    text = " ".join(unicodedata.normalize("NFC", text or "").split())
    wanted = sorted((unicodedata.normalize("NFC", word) for word in words), key=len, reverse=True)
    pattern = re.compile(f"({'|'.join(map(re.escape, wanted)) or '(?!)'})", re.IGNORECASE)
    first = pattern.search(text)
    start = first.start() - _LEAD_CHARS if first and first.end() > chars else 0
    start = max(0, start)
    shown = "…" * (start > 0) + text[start : start + chars] + "…" * (len(text) > start + chars)
    return [Piece(part, n % 2 == 1) for n, part in enumerate(pattern.split(shown)) if part]
