"""Reads `sql/views`: each view's text, its comments, and the order to create them in."""

import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter

from meta_harness.core.resources import resource

_BASIC = ("samples", "trials", "stored_steps", "versions", "metrics", "leaderboard", "charges")
_SOURCE = re.compile(r"\b(?:from|join) (\w+)")
# A step that `rebased` wrote, which takes the place of the view of its name.
_STEP = re.compile(r'(?:with |")(\w+)"? as \(')
# Stands for the query of `metrics` over another view than `trials`, so that each metric is defined once.
_METRICS_OVER = re.compile(r"metrics_over\((\w+)\)")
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
    views = _ordered(texts)

    def expand(call: re.Match[str]) -> str:
        return "(" + re.sub("--.*", "", rebased(views, "metrics", "trials", call[1])) + ")"

    return _ordered({name: _METRICS_OVER.sub(expand, sql) for name, sql in texts.items()})


def rebased(views: list[SqlView], view: str, base: str, source: str) -> str:
    """A query for the rows that `view` would have if the view `base` held only `source`."""
    by_name = {each.name: each for each in views}
    changed, wanted = {base}, {view}
    for each in views:
        if changed.intersection(each.reads):
            changed.add(each.name)
    for each in reversed(views):
        if each.name in wanted and each.name != base:
            wanted.update(each.reads)
    steps = [
        f'"{name}" as (\n{by_name[name].sql}\n)' for name in by_name if name in (changed & wanted) - {base}
    ]
    return f"with {', '.join([f'{base} as (from {source})', *steps])} from {view}"


def _ordered(texts: dict[str, str]) -> list[SqlView]:
    reads = {}
    for name, sql in texts.items():
        code = re.sub("--.*", "", sql)
        reads[name] = sorted((set(_SOURCE.findall(code)) - set(_STEP.findall(code))) & texts.keys())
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
