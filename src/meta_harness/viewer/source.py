"""A candidate's files and their diffs, highlighted."""

from collections import Counter
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

from markupsafe import Markup
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.lexers.special import TextLexer
from pygments.util import ClassNotFound

from meta_harness.core.text import counted
from meta_harness.records import HARNESS_FILE, Tree, digest
from meta_harness.viewer.marks import shared_start
from meta_harness.viewer.paging import Paging, Query

MAX_CHARS = 60_000
MAX_LINES = 1500
MAX_FILES = 20
_CONTEXT = 3
# A lexer is a set of regular expressions run on untrusted text, so only these much used ones are.
_HIGHLIGHTED = {"py", "js", "ts", "go", "json", "toml", "sql"}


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
    is_cut: bool = False

    @property
    def anchor(self) -> str:
        return digest(self.path, length=8)

    @property
    def counts(self) -> Counter[str]:
        """Its lines, by their `change`."""
        return Counter(line.change for hunk in self.hunks for line in hunk)


class Files:
    """What a page shows of a tree of files, and of how it differs from `before`. Both lists have pages."""

    def __init__(self, tree: Tree, before: Tree | None, query: Query | None = None) -> None:
        self._tree = tree
        paths = tree.differences(before) if before else []
        self.change_paging = Paging(query or {}, "changes", MAX_FILES)
        self.listing_paging = Paging(query or {}, "source", MAX_FILES)
        self.changes = [_change(tree, before, path) for path in self.change_paging.cut(paths) if before]
        ordered = sorted(tree.files, key=lambda path: (path != HARNESS_FILE, path not in paths))
        self._listed = self.listing_paging.cut(ordered)
        self.are_named = {*tree.files, *paths} != {HARNESS_FILE}

    @cached_property
    def listings(self) -> list[ShownFile]:
        return [_listing(self._tree, path) for path in self._listed]


def _change(tree: Tree, before: Tree, path: str) -> ShownFile:
    old, new, note = _lines(before, path), _lines(tree, path), tree.describe_change(before, path)
    if old is None or new is None:
        return ShownFile(path, f"{note}, binary", [])
    # A long file's common start and end are left out first, so that a change far down in it is shown.
    start = end = 0
    if _is_long(old) or _is_long(new):
        start = max(0, shared_start(old, new) - _CONTEXT)
        end = max(0, shared_start(old[start:][::-1], new[start:][::-1]) - _CONTEXT)
    old, new = (lines[start : len(lines) - end] for lines in (old, new))
    hunks = _hunks(_highlighted(path, old), _highlighted(path, new), start)
    if not hunks and note == "edited" and not (_is_long(old) or _is_long(new)):
        note = "edited, only in its line endings"
    return ShownFile(path, note, hunks, _is_long(old) or _is_long(new))


def _listing(tree: Tree, path: str) -> ShownFile:
    size = tree.files[path].size
    note = counted(size, "byte")
    if (lines := _lines(tree, path)) is None:
        return ShownFile(path, f"{note}, binary", [])
    shown = [Line("same", None, n, code) for n, code in enumerate(_highlighted(path, lines), 1)]
    return ShownFile(path, note, [shown] if shown else [], _is_long(lines))


def _lines(tree: Tree, path: str) -> list[str] | None:
    """None for a binary file."""
    if (text := tree.text(path) if path in tree.files else "") is None:
        return None
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n") if text else []


def _is_long(lines: list[str]) -> bool:
    return len(lines) > MAX_LINES or sum(map(len, lines)) + len(lines) > MAX_CHARS


def _highlighted(path: str, lines: list[str]) -> list[Markup]:
    """The first of these lines. Pygments escapes the text, and closes its spans at the end of each line."""
    if not lines:
        return []
    html = highlight(
        "\n".join(lines[:MAX_LINES])[:MAX_CHARS] + "\n", _lexer(path), HtmlFormatter(nowrap=True)
    )
    return [Markup(line) for line in html.removesuffix("\n").split("\n")]


def _lexer(path: str) -> Lexer:
    if (suffix := PurePosixPath(path).suffix[1:]) in _HIGHLIGHTED:
        with suppress(ClassNotFound):
            return get_lexer_by_name(suffix, stripnl=False)
    return TextLexer(stripnl=False)


def _hunks(old: list[Markup], new: list[Markup], skipped: int) -> list[list[Line]]:
    """Each change with some lines around it. Both lists begin after `skipped` lines."""
    result, first = [], skipped + 1
    for group in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT):
        lines = []
        for tag, old_start, old_end, start, end in group:
            if tag == "equal":
                lines += [
                    Line("same", old_start + n - start + first, n + first, new[n]) for n in range(start, end)
                ]
            else:
                lines += [Line("removed", n + first, None, old[n]) for n in range(old_start, old_end)]
                lines += [Line("added", None, n + first, new[n]) for n in range(start, end)]
        result.append(lines)
    return result
