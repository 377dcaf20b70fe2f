"""Reads `sql/views`: each view's text, its comments, and the order to create them in."""

import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter

from meta_harness.resources import resource

_BASIC = ("samples", "trials", "stored_steps", "versions", "metrics", "leaderboard", "charges")
_SOURCE = re.compile(r"\b(?:from|join) (\w+)")
# A described column of a select list: comment lines above it, or one after it.
_COLUMN = re.compile(
    r"(?P<above>(?:^    --.*\n)+)(?s:.*?)\b(?P<name>\w+)(?:,\n(?=    [\w\"(-])|\n(?=from))"
    r"|^    \w*.*?\b(?P<short>\w+)\"?,?  -- (?P<after>.*)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class SqlView:
    """One file of `sql/views`."""

    name: str
    sql: str
    reads: list[str]
    """The views that it selects from."""

    @property
    def description(self) -> str:
        return opening_comment(self.sql)

    @property
    def column_comments(self) -> dict[str, str]:
        return {
            match["name"] or match["short"]: match["after"] or _uncomment(match["above"])
            for match in _COLUMN.finditer(self.sql)
        }


def opening_comment(sql: str) -> str:
    """What a file says one of its rows is."""
    match = re.match(r"(?:--.*\n)+", sql)
    return _uncomment(match[0]) if match else ""


def load_views() -> list[SqlView]:
    """Every view, after those that it reads."""
    texts = {path.stem: path.read_text("utf-8") for path in sorted(resource("sql", "views").glob("*.sql"))}
    reads = {
        name: sorted(set(_SOURCE.findall(re.sub("--.*", "", sql))) & texts.keys())
        for name, sql in texts.items()
    }
    return [SqlView(name, texts[name], reads[name]) for name in TopologicalSorter(reads).static_order()]


def column_comments(views: list[SqlView]) -> dict[str, Mapping[str, str]]:
    """By view. A column with no comment of its own means what it does in a view read, or in a basic one."""
    own = {view.name: view.column_comments for view in views}
    shared = [own[name] for name in (*_BASIC, *own)]
    return {
        view.name: ChainMap(own[view.name], *(own[name] for name in view.reads), *shared) for view in views
    }


def _uncomment(lines: str) -> str:
    return " ".join(line.strip().removeprefix("--").strip() for line in lines.splitlines())
