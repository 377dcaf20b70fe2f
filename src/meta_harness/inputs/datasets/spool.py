"""Keeps a large dataset's texts out of memory."""

import os
import tempfile
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from meta_harness.records import LazyText
from meta_harness.store.files import writing

IN_MEMORY_CHARS = 8_000_000
"""A spool's texts stay in memory up to this many characters."""
# A shorter text takes no more memory than a reference to the file would.
_SHORT_CHARS = 100
_BUFFER_BYTES = 2**18
_MOST_BYTES = 2**30


class Spool:
    """A temporary file that lasts while any of its texts is in use. Once filled, any thread may read it."""

    def __init__(self) -> None:
        self._room = IN_MEMORY_CHARS
        self._written = 0
        self._buffer = bytearray()

    def keep(self, text: str) -> LazyText:
        self._room -= len(text)
        if self._room >= 0 or not _SHORT_CHARS < len(text) < _MOST_BYTES // 4:
            return text
        data, start = text.encode(), self._written + len(self._buffer)
        self._buffer += data
        if len(self._buffer) >= _BUFFER_BYTES:
            with writing(Path(tempfile.gettempdir())), open(self._descriptor, "ab", closefd=False) as file:
                self._written += file.write(self._buffer)
            self._buffer.clear()
        return _Spooled(self, start * _MOST_BYTES + len(data))

    def read(self, start: int, size: int) -> str:
        if (at := start - self._written) >= 0:
            return self._buffer[at : at + size].decode()
        return os.pread(self._descriptor, size, start).decode()

    @cached_property
    def _descriptor(self) -> int:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, descriptor)
        return descriptor


@dataclass(slots=True)
class _Spooled:
    spool: Spool
    place: int
    """The start and the size, as one number to save memory."""

    def __call__(self) -> str:
        return self.spool.read(*divmod(self.place, _MOST_BYTES))
