"""Which words of a text to mark: those that were searched for, or those that another text lacks."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby, takewhile
from operator import eq
from typing import NamedTuple

# A word, a run of spaces, or one other character. Chinese and Japanese go by character.
_TOKEN = re.compile(r"[^\W\u2e80-\u9fff]+|[ \t]+|.", re.DOTALL)
# Matching takes time by the product of the lengths. Past this, all from the first to the last change differs.
_MOST_PAIRS = 100_000
_ALIKE = 0.4
_LEAD_CHARS = 60


class Piece(NamedTuple):
    text: str
    is_marked: bool


def differences(text: str, other: str) -> list[Piece]:
    """All of `text`, with the lines that `other` lacks marked, or only the words where a line is alike."""
    lines, others = text.splitlines(keepends=True), other.splitlines(keepends=True)
    pieces: list[Piece] = []
    for is_same, own, theirs in _runs(lines, others):
        pieces += [Piece("".join(own), False)] if is_same else _words("".join(own), "".join(theirs))
    return _joined(pieces)


def _words(text: str, other: str) -> list[Piece]:
    runs = _runs(_TOKEN.findall(text), _TOKEN.findall(other))
    pieces = [Piece("".join(own), not is_same) for is_same, own, _ in runs]
    shared = sum(len(piece.text.strip()) for piece in pieces if not piece.is_marked)
    # Unrelated texts share a word here and there, which would only speckle the mark.
    return pieces if shared >= _ALIKE * min(len(text), len(other)) else [Piece(text, True)]


def _runs(own: list[str], other: list[str]) -> Iterator[tuple[bool, list[str], list[str]]]:
    """Both lists in runs, each with whether it is the same in both."""
    head = _shared_start(own, other)
    tail = _shared_start(own[head:][::-1], other[head:][::-1])
    middle, theirs = own[head : len(own) - tail], other[head : len(other) - tail]
    yield True, own[:head], own[:head]
    if len(middle) * len(theirs) > _MOST_PAIRS:
        yield False, middle, theirs
    else:
        for tag, start, end, other_start, other_end in SequenceMatcher(None, middle, theirs).get_opcodes():
            yield tag == "equal", middle[start:end], theirs[other_start:other_end]
    yield True, own[len(own) - tail :], own[len(own) - tail :]


def _shared_start(own: list[str], other: list[str]) -> int:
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
    return _joined([Piece(part, n % 2 == 1) for n, part in enumerate(pattern.split(shown))])


def _joined(pieces: list[Piece]) -> list[Piece]:
    runs = groupby((piece for piece in pieces if piece.text), lambda piece: piece.is_marked)
    return [Piece("".join(piece.text for piece in run), is_marked) for is_marked, run in runs]
