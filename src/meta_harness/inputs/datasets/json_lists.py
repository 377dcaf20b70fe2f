"""Walks a large JSON document a row at a time: a list of rows, or an object that holds such lists.

`json` only finds where a value ends. `orjson` gives the value, so it is the same as in a small file.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, TextIO

import orjson

CHUNK_CHARS = 2**20
_MOST_VALUE_CHARS = 2**25
_MOST_KEYS = 1000
_SPACE = re.compile(r"[ \t\n\r]*")
_DECODER = json.JSONDecoder()


class _Cursor:
    """Raises ValueError at anything but valid JSON, and at a single value that is too large."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text, self._at = file.read(CHUNK_CHARS).lstrip("\ufeff"), 0

    def read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > _MOST_VALUE_CHARS:
            raise ValueError("The value is too large.")
        more = self._file.read(max(CHUNK_CHARS, len(rest)))
        self._text, self._at = rest + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not a space. Empty at the end."""
        while True:
            self._at = space.end() if (space := _SPACE.match(self._text, self._at)) else self._at
            if self._at < len(self._text) or not self.read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, mark: str) -> None:
        if self.peek() != mark:
            raise ValueError(f"Expected {mark}.")
        self._at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                end = _DECODER.raw_decode(self._text, self._at)[1]
            except ValueError:
                if not self.read_more():
                    raise
            else:
                size = end - self._at
                # A number may go on in the next chunk, as after `1e+`.
                if len(self._text) - end > 2 or not self.read_more():
                    self._at += size
                    return orjson.loads(self._text[self._at - size : self._at])

    def members(self, brackets: str) -> Iterator[None]:
        """Stops before each member of a list or an object, which the caller then reads."""
        self.skip(brackets[0])
        if self.peek() != brackets[1]:
            yield
            while self.peek() == ",":
                self.skip(",")
                yield
        self.skip(brackets[1])

    def items(self) -> Iterator[Any]:
        return (self.value() for _ in self.members("[]"))

    def keys(self) -> Iterator[str]:
        for _ in self.members("{}"):
            if not isinstance(key := self.value(), str):
                raise ValueError("Expected a key.")
            self.skip(":")
            yield key


def outline(file: TextIO) -> list[Any] | dict[str, Any] | None:
    """The document, with only the first item of its outermost lists.

    None for a file that is small or is no such document. Reading it whole then tells what it is.
    """

    def shortened() -> Any:
        if cursor.peek() != "[":
            return cursor.value()
        first = list(islice(items := cursor.items(), 1))
        deque(items, maxlen=0)
        return first

    try:
        cursor = _Cursor(file)
        if not cursor.read_more() or cursor.peek() not in ("[", "{"):
            return None
        if cursor.peek() == "[":
            found: list[Any] | dict[str, Any] = shortened()
        else:
            found = dict(members := [(key, shortened()) for key in islice(cursor.keys(), _MOST_KEYS)])
            if len(found) < len(members):
                return None
        return None if cursor.peek() else found
    except (ValueError, LookupError, RecursionError):
        return None


def list_items(file: TextIO, key: str | None) -> Iterator[Any]:
    """The items of a document that has an `outline`, or of its list under `key`."""
    cursor = _Cursor(file)
    for name in () if key is None else cursor.keys():
        if name == key:
            yield from cursor.items()
            return
        deque(cursor.items(), maxlen=0) if cursor.peek() == "[" else cursor.value()
    yield from cursor.items()
