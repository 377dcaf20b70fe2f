"""Progress and tables for a person at a terminal. Text from data or models is never read as markup.

Rich is slow to import, so it is loaded only for progress bars, highlighting and wide characters.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from meta_harness.core.observer import Observer, WorkCount

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_WORD = re.compile(r" *[^ ]+ *")
_GAP = "   "
_READABLE_WIDTH, _CUT_CHARS = 12, 60
_WIDTH_WHEN_PIPED = 200
_QUIET_WHEN_PIPED_S = 60


def printable(text: str) -> str:
    """Shows control characters, which a terminal would obey, as escapes."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def invocation(root: Path) -> str:
    """What to type before a command to run it on this workspace, also when we are not on the PATH."""
    if shutil.which("meta-harness"):
        words = ["meta-harness"]
    elif Path(sys.argv[0]).name == "meta-harness":
        words = [sys.argv[0]]
    else:
        words = [sys.executable, "-m", "meta_harness"]
    return shlex.join(words if root == Path() else [*words, "-C", str(root)])


def _console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str = "", *, style: str = "", stderr: bool = False) -> None:
    """`style` has any of the words `bold`, `dim` and a colour. It shows only on a terminal."""
    text, words = printable(text).expandtabs(), set(style.split())
    if words and os.environ.get("TERM") != "dumb":
        colour = None if os.environ.get("NO_COLOR") else min(words - {"bold", "dim"}, default=None)
        text = click.style(text, fg=colour, bold="bold" in words or None, dim="dim" in words or None)
    click.echo(text, err=stderr)


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def print_pass_k(rows: Sequence[dict[str, Any]], repeats: int) -> None:
    """Prints nothing where no row has a `pass_k`."""
    from meta_harness.analysis.formatting import percent

    if measured := [row for row in rows if row.get("pass_k") is not None]:
        say(f"\nSamples that scored 1 in all {repeats} repeats:")
        cells = [[row.get("split", "search"), row["candidate"], percent(row["pass_k"])] for row in measured]
        print_table(["split", "candidate", f"pass^{repeats}"], cells)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], *, cut: bool = False) -> None:
    """With `cut`, a column too narrow to read in shows only the start of a long text.

    Rich's own tables take a second for a few thousand cells.
    """
    room = shutil.get_terminal_size().columns if _is_terminal(sys.stdout) else _WIDTH_WHEN_PIPED
    is_unicode = (getattr(sys.stdout, "encoding", None) or "utf").lower().startswith("utf")
    head, *body = cells = [
        [printable(_cell(value)).expandtabs().split("\n") for value in row] for row in (headers, *rows)
    ]
    wanted = [
        max(_width(line) for cell in each for line in cell) for each in zip_longest(*cells, fillvalue=[""])
    ]
    widths = _fitted(wanted, room - len(_GAP) * (len(wanted) - 1))
    narrow = [at for at, width in enumerate(widths) if cut and width < min(_READABLE_WIDTH, wanted[at])]
    long = [(row, at) for row in body for at in narrow if sum(map(len, row[at])) > _CUT_CHARS]
    for row, at in long:
        row[at] = ("\n".join(row[at])[:_CUT_CHARS] + ("…" if is_unicode else "...")).split("\n")
    say("\n".join(_lines(head, widths, at_bottom=True)), style="bold")
    rule = ("─" if is_unicode else "-") * len(_GAP.join(" " * width for width in widths))
    click.echo("\n".join([rule, *(line for row in body for line in _lines(row, widths))]))
    if long:
        say("Long texts are cut. Select fewer columns to read them, or use --json.", stderr=True)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _fitted(wanted: list[int], room: int) -> list[int]:
    """The widest columns give way, down to the width of one wide character."""
    widths = list(wanted)
    for done, at in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        widths[at] = min(wanted[at], max(2, room // (len(wanted) - done)))
        room -= widths[at]
    return widths


def _lines(row: list[list[str]], widths: list[int], *, at_bottom: bool = False) -> list[str]:
    columns = [
        [piece + " " * (width - _width(piece)) for line in cell for piece in _wrapped(line, width)]
        for cell, width in zip([*row, *[[""]] * len(widths)], widths, strict=False)
    ]
    height = max(map(len, columns), default=0)
    for column, width in zip(columns, widths, strict=True):
        at = 0 if at_bottom else height
        column[at:at] = [" " * width] * (height - len(column))
    return [_GAP.join(pieces) for pieces in zip(*columns, strict=True)]


def _wrapped(line: str, width: int) -> list[str]:
    """Breaks between words, and inside those that are too long. `textwrap` knows no wide characters."""
    if _width(line) <= width:
        return [line]
    from rich.cells import chop_cells

    pieces = [""]
    for word in _WORD.findall(line):
        if _width(pieces[-1] + (bare := word.rstrip(" "))) <= width:
            pieces[-1] += word
        else:
            parts = [bare] if _width(bare) <= width else chop_cells(bare, width)
            pieces[-1:] = filter(None, [pieces[-1], *parts])
            pieces[-1] += word[len(bare) :]
    return [piece.rstrip(" ") for piece in pieces]


def print_source(text: str, language: str) -> None:
    if _is_terminal(sys.stdout):
        from rich.syntax import Syntax

        _console().print(Syntax(printable(text), language, theme="ansi_dark", word_wrap=True))
    else:
        say(text)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e5 else f"{value:.0f}"
    return "" if value is None else str(value)


class TerminalObserver(Observer):
    """Notes and progress, on standard error: a bar on a terminal, and elsewhere a line a minute."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._noted_at = clock, clock()
        self._work: list[WorkCount] = []

    @cached_property
    def _bars(self) -> Progress | None:
        if not (_is_terminal(sys.stderr) and (screen := _console(stderr=True)).is_terminal):
            return None
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        return Progress(*columns, TimeRemainingColumn(), console=screen, transient=True)

    def note(self, message: str) -> None:
        if self._work and self._bars:
            self._bars.console.print(printable(message), soft_wrap=True)
        else:
            say(message, stderr=True)
        self._noted_at = self._clock()

    def begin(self, title: str, done: int, total: int) -> None:
        self._work.append(WorkCount(title, done, total))
        if self._bars:
            self._bars.add_task(printable(title), total=total, completed=done, visible=done < total)
            if done < total:
                self._bars.start()

    def advance(self) -> None:
        for work in self._work[-1:]:
            work.done += 1
            if self._bars:
                self._bars.advance(self._bars.task_ids[-1])
            elif self._clock() - self._noted_at >= _QUIET_WHEN_PIPED_S:
                self.note(str(work))

    def end(self) -> None:
        if self._work and self._bars:
            self._bars.remove_task(self._bars.task_ids[-1])
            if not self._bars.task_ids:
                self._bars.stop()
        del self._work[-1:]
