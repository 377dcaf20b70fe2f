"""What each page shows. Each takes the parameters of its address, and has the template of its name."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from meta_harness.analysis.connection import Row
from meta_harness.analysis.lookup import NotFoundError, parent_source
from meta_harness.errors import InputError
from meta_harness.viewer import source
from meta_harness.viewer.cost import read_cost
from meta_harness.viewer.lineage import tree
from meta_harness.viewer.reader import STANDINGS_TABLES, Reader
from meta_harness.viewer.steps import align

Query = Mapping[str, str]
Context = dict[str, Any]

_GRID_ROWS = 25
_STEPS = 40
_EXAMPLES = 25
_GRID_FILTERS = ("all", "disputed", "unsolved")


def live(reader: Reader, _: Query) -> Context:
    """The cost, and a stamp that changes when the rest of the overview does."""
    stamp = reader.stamp(*STANDINGS_TABLES, "iterations", "proposer_steps", "verdicts")
    return {"cost": read_cost(reader), "stamp": stamp}


def overview(reader: Reader, query: Query) -> Context:
    context = live(reader, query)
    ranked = [row for row in reader.candidates if row["score"] is not None]
    return context | {
        "title": "Overview",
        "candidates": reader.candidates,
        "ranked": ranked,
        "best": next((row for row in ranked if row["feasible"]), None),
        "seed": next((row for row in ranked if row["origin"] == "seed"), None),
        "n": _search_samples(reader),
        "verdicts": reader.analysis.named("viewer_verdicts"),
        "iterations": reader.iterations,
        "release": next(iter(reader.analysis.rows("from releases where is_live")), None),
    }


def lineage(reader: Reader, _: Query) -> Context:
    return {"title": "Lineage", "nodes": tree(reader.candidates)}


def candidate(reader: Reader, query: Query) -> Context:
    name = _required(query, "name")
    text = reader.version(name)["source"]
    standings = {row["candidate"]: row for row in reader.candidates}
    if name not in standings:
        raise NotFoundError(f"{name} is only now being registered. Load the page again.")
    row = standings[name]
    parent = standings.get(row["parent"])
    before = parent_source(reader.analysis, reader.version(name))
    return _results(reader, row) | {
        "title": name,
        "row": row,
        "parent": parent,
        "children": [each for each in reader.candidates if each["parent"] == name],
        "n": _search_samples(reader),
        "hunks": source.hunks(before, text) if parent else [],
        "listing": source.listing(text),
        "is_cut": source.is_cut(text) or source.is_cut(before),
    }


def _results(reader: Reader, row: Row) -> Context:
    analysis, name = reader.analysis, row["candidate"]
    tried = "select count(distinct sample_id) as n from trials where candidate = ? and split = 'search'"
    with reader.focus([row]):
        metrics = analysis.named("viewer_metrics", candidate=name, parent=row["parent_ref"])
        return {
            "tried": analysis.rows(tried, [name])[0]["n"],
            "metrics": [each for each in metrics if each["candidate"] == name and each["low"] is not None],
            "earlier": {each["metric"]: each["value"] for each in metrics if each["candidate"] != name},
            "flips": analysis.named("viewer_flips", candidate=name, shown=_EXAMPLES),
            "groups": analysis.named("viewer_failures", candidate=name, shown=_EXAMPLES),
        }


def grid(reader: Reader, query: Query) -> Context:
    show, page = query.get("show", "all"), _number(query, "page", 1)
    if show not in _GRID_FILTERS:
        raise InputError(f"`show` must be one of {', '.join(_GRID_FILTERS)}.")
    candidates = reader.candidates
    rows = reader.analysis.named("viewer_grid", show=show, size=_GRID_ROWS, skip=(page - 1) * _GRID_ROWS)
    total = rows[0]["total"] if rows else 0
    tried = {name for row in rows for name in row["results"]}
    return _paging(page, total, _GRID_ROWS) | {
        "title": "Samples",
        "rows": rows,
        "total": total,
        "show": show,
        "filters": _GRID_FILTERS,
        "columns": [row for row in candidates if row["candidate"] in tried],
    }


def trajectory(reader: Reader, query: Query) -> Row:
    """What `/api/trace` returns."""
    sample = query.get("sample") or None
    return reader.trajectory(_required(query, "candidate"), sample, _number(query, "repeat", 0))


def trace(reader: Reader, query: Query) -> Context:
    trial, other = trajectory(reader, query), None
    version = reader.version(trial["candidate"])
    parent = version["parent"]
    for row in reader.analysis.rows("select parent_ref from parents where serial = ?", [version["serial"]]):
        with suppress(NotFoundError):
            other = reader.trajectory(row["parent_ref"], trial["sample_id"], trial["repeat"])
    pairs, page = align(trial["steps"], other["steps"] if other else []), _number(query, "page", 1)
    return _paging(page, len(pairs), _STEPS) | {
        "title": f"{trial['candidate']} on {trial['sample_id']}",
        "trial": trial,
        "other": other,
        "parent": parent,
        "pairs": pairs[(page - 1) * _STEPS : page * _STEPS],
    }


def iteration(reader: Reader, query: Query) -> Context:
    _required(query, "number")
    number, page, analysis = _number(query, "number", 1), _number(query, "page", 1), reader.analysis
    row = next((each for each in reader.iterations if each["iteration"] == number), None)
    if not row:
        raise NotFoundError(f"There is no iteration {number}.")
    steps = analysis.rows("from proposer_steps where iteration = ?", [number])
    said = [step for step in steps if step["kind"] != "model" and (step["input"] or step["output"])]
    proposals = [each for each in reader.candidates if each["iteration"] == number]
    return _paging(page, len(said), _STEPS) | {
        "title": f"Iteration {number}",
        "number": number,
        "row": row,
        "proposals": proposals,
        "spend": analysis.named("viewer_spend", iteration=number),
        "read": analysis.named("viewer_reads", iteration=number),
        "steps": said[(page - 1) * _STEPS : page * _STEPS],
    }


PAGES: dict[str, Callable[[Reader, Query], Context]] = {
    page.__name__: page for page in (overview, lineage, candidate, grid, trace, iteration)
}


def _search_samples(reader: Reader) -> int:
    return int(
        reader.analysis.rows("select count(*) as n from scored_samples where split = 'search'")[0]["n"]
    )


def _paging(page: int, total: int, size: int) -> Context:
    last = max(1, math.ceil(total / size))
    if page > last:
        raise NotFoundError(f"There is no page {page}.")
    return {"page": page, "last_page": last}


def _required(query: Query, name: str) -> str:
    if not query.get(name):
        raise InputError(f"The address needs `{name}=`.")
    return query[name]


def _number(query: Query, name: str, least: int) -> int:
    text = query.get(name, str(least))
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) < least:
        raise InputError(f"`{name}` must be a whole number from {least}.")
    return int(text)
