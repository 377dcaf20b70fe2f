"""How the library reports progress. Outside a notebook it prints nothing itself."""

import html
import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_REDRAW_S = 0.2


@dataclass
class WorkCount:
    """How far a piece of work has come."""

    title: str
    done: int
    total: int

    def __str__(self) -> str:
        return f"{self.title}: {self.done:,} of {self.total:,}"


class Observer:
    """Logs notes, and ignores the rest. The terminal and the flows override what they show."""

    def note(self, message: str) -> None:
        """Something that the user should know."""
        logging.getLogger("meta_harness").info(message)

    def begin(self, title: str, done: int, total: int) -> None:
        """A piece of work of `total` units starts, `done` of them already stored. Pieces may nest."""

    def advance(self) -> None:
        """One more unit of the innermost piece of work is done."""

    def end(self) -> None:
        """The innermost piece of work stops, finished or not."""


class NotebookObserver(Observer):
    """Prints notes, and shows progress bars that need no widgets."""

    def __init__(self, display: Any) -> None:
        """`display` is IPython's function of that name."""
        self._display = display
        self._bars: list[_NotebookBar] = []

    def note(self, message: str) -> None:
        print(message, flush=True)

    def begin(self, title: str, done: int, total: int) -> None:
        bar = _NotebookBar(title, done, total)
        if done < total:
            bar.output = self._display(bar.draw(), raw=True, display_id=True)
        self._bars.append(bar)

    def advance(self) -> None:
        for bar in self._bars[-1:]:
            bar.done += 1
            if bar.output and time.monotonic() - bar.drawn_at > _REDRAW_S:
                bar.output.update(bar.draw(), raw=True)

    def end(self) -> None:
        if self._bars and (output := self._bars.pop().output):
            output.update({"text/plain": "", "text/html": ""}, raw=True)


@dataclass
class _NotebookBar(WorkCount):
    output: Any = None
    drawn_at: float = 0

    def draw(self) -> dict[str, str]:
        self.drawn_at = time.monotonic()
        text = str(self)
        bar = f'<progress value="{self.done}" max="{self.total}"></progress>'
        return {"text/plain": text, "text/html": f"{bar} {html.escape(text)}"}


def default_observer() -> Observer:
    """One that shows progress if this process is a notebook's kernel, and else one that logs."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        # Importing huggingface_hub would warn that its own progress bars have no widgets.
        warnings.filterwarnings("ignore", "IProgress not found")
        return NotebookObserver(ipython.display.display)
    return Observer()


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
