"""The text of `sql/views`: what each view reads, what its columns mean, and queries derived from it."""

import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from graphlib import TopologicalSorter

from meta_harness.core.resources import resource

OBJECTIVE_FILTER = "objective_may_use(family)"
"""SQL with this filter wants no metrics but those of the objective, and costs."""
_BASIC = ("samples", "trials", "stored_steps", "versions", "metrics", "scores", "charges")
_SOURCE = re.compile(r"\b(?:from|join) (\w+)")
_TABLE = re.compile(r"\bstored\('(\w+)'\)")
_NAMES_AT_RUN_TIME = re.compile(r"\b(query|query_table|\w+_sql|stored(?!\('\w+'\)))\W*?\(", re.IGNORECASE)
# The views whose rows have a `family`, and the parts of them that give all but the family `trial`.
_WITH_FAMILY = ("metric_terms", "dataset_metrics", "metrics", "earlier_metrics")
_OTHER_FAMILIES = re.compile(r"/\* other families \*/.*?/\* end \*/", re.DOTALL)
# A step that `rebased` wrote, which takes the place of the view of its name.
_STEP = re.compile(r'(?:with |")(\w+)"? as \(')
# Stands for the query of `metrics` over another view than `trials`, so that each metric is defined once.
_METRICS_OVER = re.compile(r"metrics_over\((\w+)\)")
# The same for `constraints` over another table than `metrics`, which is slow to plan a second time.
_CONSTRAINTS_OVER = re.compile(r"constraints_over\((\w+)\)")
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
    tables: list[str]
    """The stored tables that it selects from."""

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


@cache
def load_views() -> list[SqlView]:
    """Every view, after those that it reads."""
    texts = {path.stem: path.read_text("utf-8") for path in sorted(resource("sql", "views").glob("*.sql"))}
    views = _ordered(texts)

    def metrics_over(call: re.Match[str]) -> str:
        return _subquery(rebased(views, "metrics", "trials", call[1]))

    def constraints_over(call: re.Match[str]) -> str:
        return _subquery(texts["constraints"].replace("from metrics", f"from {call[1]}"))

    expanded = {name: _METRICS_OVER.sub(metrics_over, sql) for name, sql in texts.items()}
    return _ordered({name: _CONSTRAINTS_OVER.sub(constraints_over, sql) for name, sql in expanded.items()})


@cache
def views_by_name() -> Mapping[str, SqlView]:
    return {view.name: view for view in load_views()}


def sources(sql: str) -> set[str]:
    """The names that a query selects from, other than its own steps."""
    code = re.sub("--.*", "", sql)
    return set(_SOURCE.findall(code)) - set(_STEP.findall(code))


def upstream(names: Iterable[str], stop_at: Collection[str] = ()) -> set[str]:
    """The views among `names`, and all that they read. What those in `stop_at` read is not followed."""
    found = views_by_name().keys() & names
    for view in reversed(load_views()):
        if view.name in found and view.name not in stop_at:
            found.update(view.reads)
    return found


def mentioned(sql: str) -> set[str] | None:
    """A query's words, among which is each view and table that it names. None if it can make one up."""
    return None if _NAMES_AT_RUN_TIME.search(sql) else set(re.findall(r"\w+", sql.lower()))


def tables_behind(names: Collection[str]) -> set[str]:
    """The stored tables that the views among `names` read. A name may be a table's own, so all are kept."""
    return {*names, *(table for name in upstream(names) for table in views_by_name()[name].tables)}


@cache
def sums_only(sql: str) -> str:
    """The same query, if it wants only the metrics of the family `trial`.

    DuckDB would skip the work of the others too, but takes longer to find that out than to run the rest.
    """
    for name in sorted(sources(sql).intersection(_WITH_FAMILY)):
        inner = _subquery(sums_only(views_by_name()[name].sql))
        sql = inner.join(re.split(rf"(?<=from ){name}\b", sql))
    return _OTHER_FAMILIES.sub("", sql)


def _subquery(sql: str) -> str:
    return "(" + re.sub("--.*", "", sql) + ")"


def rebased(
    views: list[SqlView], view: str, base: str, source: str, kept: Collection[str] = (), **others: str
) -> str:
    """A query for the rows that `view` would have if the view `base` held only `source`.

    The views in `kept` are read as they are. `others` are further such sources, which each use reads anew.
    """
    by_name, bases = {each.name: each for each in views}, {base, *others}
    changed, wanted = set(bases), {view}
    for each in views:
        if changed.intersection(each.reads) and each.name not in kept:
            changed.add(each.name)
    for each in reversed(views):
        if each.name in wanted and each.name not in bases:
            wanted.update(each.reads)
    steps = [f"{base} as (from {source})"]
    steps += [f'"{name}" as not materialized (from {rows})' for name, rows in others.items()]
    steps += [
        f'"{name}" as (\n{by_name[name].sql}\n)' for name in by_name if name in (changed & wanted) - bases
    ]
    return f"with {', '.join(steps)} from {view}"


def _ordered(texts: dict[str, str]) -> list[SqlView]:
    reads = {name: sorted(sources(sql) & texts.keys()) for name, sql in texts.items()}
    order = TopologicalSorter(reads).static_order()
    return [SqlView(name, texts[name], reads[name], _TABLE.findall(texts[name])) for name in order]


def column_comments(views: list[SqlView]) -> dict[str, Mapping[str, str]]:
    """By view. A column with no comment of its own means what it does in a view read, or in a basic one."""
    own = {view.name: view.column_comments for view in views}
    shared = [own[name] for name in (*_BASIC, *own)]
    return {
        view.name: ChainMap(own[view.name], *(own[name] for name in view.reads), *shared) for view in views
    }


def _uncomment(lines: str) -> str:
    return " ".join(line.strip().removeprefix("--").strip() for line in lines.splitlines())
