"""Keeps the inputs of a large file out of memory."""

import os
import tempfile
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from meta_harness.records import LazyText
from meta_harness.store.files import writing

HELD_CHARS = 8_000_000
"""So much of a file's inputs stays in memory."""
# A shorter text takes no more memory than the note of where it is.
_SHORT_CHARS = 100


class Spool:
    """A temporary file with no name. It lasts as long as any text in it is in use."""

    def __init__(self) -> None:
        self._room = HELD_CHARS
        self._size = 0

    def keep(self, texts: list[str]) -> list[LazyText]:
        self._room -= sum(map(len, texts))
        if self._room >= 0:
            return list(texts)
        kept: list[LazyText] = []
        data = bytearray()
        for text in texts:
            if len(text) <= _SHORT_CHARS:
                kept.append(text)
            else:
                start = len(data)
                data += text.encode()
                kept.append(_Spooled(self, self._size + start, len(data) - start))
        with writing(Path(tempfile.gettempdir())), open(self.descriptor, "ab", closefd=False) as file:
            self._size += file.write(data)
        return kept

    @cached_property
    def descriptor(self) -> int:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor


@dataclass(slots=True)
class _Spooled:
    spool: Spool
    start: int
    size: int

    def __call__(self) -> str:
        return os.pread(self.spool.descriptor, self.size, self.start).decode()
