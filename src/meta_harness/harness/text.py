"""Tokenizers, which turn a text into the terms that an index matches on, and clipping for prompts."""

import re
import unicodedata
from collections.abc import Callable
from itertools import pairwise

Tokenizer = Callable[[str], list[str]]

# Kana, ideographs and Hangul: scripts in which spaces do not mark off the units of meaning.
_CJK = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af"
# `\w` leaves out the vowel signs of Indic scripts and Thai, and would break their words apart.
_RUN = rf"([{_CJK}]+)|((?:[^\W{_CJK}]|[\u0900-\u0963\u0966-\u0e4e])+)"
_LATEX = (
    r"(\\[A-Za-z]+)|([_^](?:\{[A-Za-z0-9+-]{1,12}\}|[A-Za-z0-9]))|([-+=<>!|/])"
    r"|((?:[A-Za-z0-9]|[^\x00-\x7f])+)"
)
_ASCII_WORDS = "".join(
    char.lower() if char.isalnum() or char == "_" else " " for char in map(chr, range(128))
)
_LAYOUT = {r"\left", r"\right", r"\displaystyle", r"\quad", r"\qquad", r"\text", r"\mathrm"}
_SYNONYMS = {r"\dfrac": r"\frac", r"\tfrac": r"\frac", r"\leq": r"\le", r"\geq": r"\ge", r"\neq": r"\ne"}


def words(text: str) -> list[str]:
    """Case-folded words. Chinese, Japanese and Korean become overlapping pairs of characters."""
    if text.isascii():
        return text.translate(_ASCII_WORDS).split()
    terms: list[str] = []
    for cjk, word in re.findall(_RUN, unicodedata.normalize("NFKC", text).casefold()):
        if len(cjk) > 1:
            terms.extend(map("".join, pairwise(cjk)))
        else:
            terms.append(word or cjk)
    return terms


def cjk_terms(text: str) -> list[str]:
    """Words, and each Chinese, Japanese or Korean character by itself, so that a word of one is found."""
    runs = re.findall(f"[{_CJK}]{{2,}}", unicodedata.normalize("NFKC", text))
    return [*words(text), *"".join(runs)]


def latex_terms(text: str) -> list[str]:
    """Words, LaTeX commands, powers and indices such as `^2`, and operators. Layout commands are left out."""
    terms: list[str] = []
    for command, script, operator, prose in re.findall(_LATEX, text):
        if prose:
            terms.extend(words(prose))
        elif command not in _LAYOUT:
            terms.append(_SYNONYMS.get(command, command) or operator or re.sub("[{}]", "", script))
    return terms


def phrases(text: str) -> list[str]:
    """Words, and each pair of neighbouring words."""
    terms = words(text)
    return [*terms, *map(" ".join, pairwise(terms))]


def char_grams(text: str, size: int = 4) -> list[str]:
    """Every `size` characters in a row within a word, its edges marked. Matches across endings and typos."""
    padded = [f"<{word}>" for word in words(text)]
    return [word[start : start + size] for word in padded for start in range(max(1, len(word) - size + 1))]


def phrases_and_grams(text: str) -> list[str]:
    """The terms of `phrases` and of `char_grams`, kept apart."""
    return [*phrases(text), *(f"#{gram}" for gram in char_grams(text))]


def clip(text: str, limit: int) -> str:
    """The text on one line and in at most `limit` characters. A long one loses its middle."""
    line = " ".join(text.split())
    if len(line) <= limit:
        return line
    tail = limit // 3
    return f"{line[: limit - tail - 1]}…{line[len(line) - tail :]}" if limit > 0 else ""
