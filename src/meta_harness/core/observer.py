"""How the library reports progress. It prints nothing itself."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


class Observer:
    """Logs notes, and ignores the rest. The terminal and the flows override what they show."""

    def note(self, message: str) -> None:
        """Something that the user should know."""
        logging.getLogger("meta_harness").info(message)

    def begin(self, title: str, done: int, total: int) -> None:
        """A piece of work of `total` units starts, `done` of them already stored."""

    def advance(self) -> None:
        """One more unit is done."""

    def end(self) -> None:
        """The piece of work stops, finished or not."""


class Observers(Observer):
    """Passes everything on to several, which may come and go."""

    def __init__(self, *observers: Observer) -> None:
        self._observers = list(observers)

    @contextmanager
    def including(self, observer: Observer) -> Iterator[None]:
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)

    def note(self, message: str) -> None:
        for observer in self._observers:
            observer.note(message)

    def begin(self, title: str, done: int, total: int) -> None:
        for observer in self._observers:
            observer.begin(title, done, total)

    def advance(self) -> None:
        for observer in self._observers:
            observer.advance()

    def end(self) -> None:
        for observer in self._observers:
            observer.end()
