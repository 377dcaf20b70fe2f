"""A candidate's files and their diffs, highlighted."""

from difflib import SequenceMatcher
from typing import NamedTuple

from markupsafe import Markup
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers.python import PythonLexer
from pygments.lexers.special import TextLexer

from meta_harness.records import HARNESS_FILE, Tree

MAX_CHARS = 60_000
MAX_LINES = 1500
MAX_FILES = 20


class Line(NamedTuple):
    """`change` is `same`, `added` or `removed`; `old` and `new` are line numbers."""

    change: str
    old: int | None
    new: int | None
    code: Markup


class ShownFile(NamedTuple):
    """`hunks` holds a file's changes, or all its lines as one; it is empty for a binary file."""

    path: str
    note: str
    hunks: list[list[Line]]


class Files:
    """What a candidate's page shows of its files. `before` is its parent's, if it has one."""

    def __init__(self, tree: Tree, before: Tree | None) -> None:
        self.is_cut = False
        """Whether a file was too long to show whole."""
        self.count = len(tree.files)
        paths = tree.differences(before) if before else []
        self.changed = len(paths)
        self.changes = [self._change(tree, before, path) for path in paths[:MAX_FILES] if before]
        first = sorted(tree.files, key=lambda path: (path != HARNESS_FILE, path not in paths))
        self.listings = [self._listing(tree, path) for path in first[:MAX_FILES]]
        self.are_named = {*tree.files, *paths} != {HARNESS_FILE}

    def _change(self, tree: Tree, before: Tree, path: str) -> ShownFile:
        old, new, note = (
            self._lines(before, path),
            self._lines(tree, path),
            tree.describe_change(before, path),
        )
        if old is None or new is None:
            return ShownFile(path, f"{note}, binary", [])
        return ShownFile(path, note, _hunks(old, new))

    def _listing(self, tree: Tree, path: str) -> ShownFile:
        note = f"{tree.files[path].size:,} bytes"
        if (lines := self._lines(tree, path)) is None:
            return ShownFile(path, f"{note}, binary", [])
        return ShownFile(path, note, [[Line("same", None, n, code) for n, code in enumerate(lines, 1)]])

    def _lines(self, tree: Tree, path: str) -> list[Markup] | None:
        """None for a binary file."""
        if path not in tree.files:
            return []
        if (text := tree.text(path)) is None:
            return None
        self.is_cut |= len(text) > MAX_CHARS or text.count("\n") > MAX_LINES
        start = "\n".join(text[:MAX_CHARS].split("\n")[:MAX_LINES])
        # Pygments escapes the text, and closes its spans at the end of each line.
        lexer = PythonLexer(stripnl=False) if path.endswith(".py") else TextLexer(stripnl=False)
        html = highlight(start, lexer, HtmlFormatter(nowrap=True))
        return [Markup(line) for line in html.removesuffix("\n").split("\n")]


def _hunks(old: list[Markup], new: list[Markup]) -> list[list[Line]]:
    """Each change with three lines around it."""
    result = []
    for group in SequenceMatcher(None, old, new).get_grouped_opcodes():
        lines = []
        for tag, old_start, old_end, start, end in group:
            if tag == "equal":
                lines += [Line("same", old_start + n - start + 1, n + 1, new[n]) for n in range(start, end)]
            else:
                lines += [Line("removed", n + 1, None, old[n]) for n in range(old_start, old_end)]
                lines += [Line("added", None, n + 1, new[n]) for n in range(start, end)]
        result.append(lines)
    return result
