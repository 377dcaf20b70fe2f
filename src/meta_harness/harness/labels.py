"""When two texts are the same label. Standard library only."""

import unicodedata
from collections.abc import Collection

from meta_harness.harness.answers import json_values, stated_text

_CLOSERS = {
    **{mark: mark for mark in "\"'`*"},
    "“": "”",
    "‘": "’",
    "„": "“",
    "«": "»",
    "「": "」",
    "『": "』",
}
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))


def clean(text: str) -> str:
    """A text as it would be read from a dataset's file."""
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").strip()


def fold(text: str) -> str:
    """`text` without its case, compatibility forms and extra spaces: how inputs are compared."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.translate(_INVISIBLE))
        # Folding the case can undo the normal form.
        text = unicodedata.normalize("NFKC", text.casefold())
    return " ".join(text.lower().split())


def normalize(text: str) -> str:
    """The form under which a reply equals a label.

    Ignores what `fold` does, enclosing quotes and Markdown emphasis, a final full stop, and `_` against a
    space. All other marks count, so `C`, `C++`, `C#`, `-1`, `1` and `007` stay apart, as do `*` and `**`.
    """
    text = fold(text)
    text = " ".join(text.replace("_", " ").split()) or text
    start, end = 0, len(text)
    # Indexes, not slices, so that a reply of a million quotes costs linear time.
    while end - start > 1:
        if text[start] == " ":
            start += 1
        elif text[end - 1] == " " or (text[end - 1] in ".。" and text[end - 2] not in ".。"):
            end -= 1
        elif _CLOSERS.get(text[start]) == text[end - 1]:
            start, end = start + 1, end - 1
        else:
            break
    core = text[start:end]
    return text if core in _CLOSERS or not core.strip() else core


def read_label(reply: str, known: Collection[str]) -> str:
    """The normal form of the one `known` label that a reply states, or else of the whole reply."""
    whole = normalize(reply)
    if whole in known or not known:
        return whole
    objects = [value for value in json_values(reply) if isinstance(value, dict)]
    fields = {normalize(each) for value in objects for each in value.values() if isinstance(each, str)}
    if named := [label for label in fields if label in known]:
        return named[0] if len(named) == 1 else whole
    return stated_text(reply, normalize, known) or whole
