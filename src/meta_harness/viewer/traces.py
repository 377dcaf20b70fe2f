"""The page of a trace."""

from contextlib import suppress

from meta_harness.analysis.connection import Row
from meta_harness.analysis.lookup import NotFoundError
from meta_harness.viewer.pages import Reader
from meta_harness.viewer.paging import Paging, Query, required, whole_number
from meta_harness.viewer.rendering import Context, align

_STEPS = 40


def trajectory(reader: Reader, query: Query) -> Row:
    """What `/api/trace` returns."""
    sample = query.get("sample") or None
    return reader.trajectory(required(query, "candidate"), sample, whole_number(query, "repeat", 0))


def trace(reader: Reader, query: Query) -> Context:
    trial, other = trajectory(reader, query), None
    version = reader.version(trial["candidate"])
    parent = version["parent"]
    for row in reader.analysis.rows("select parent_ref from parents where serial = ?", [version["serial"]]):
        with suppress(NotFoundError):
            other = reader.trajectory(row["parent_ref"], trial["sample_id"], trial["repeat"])
    pairs, paging = align(trial["steps"], other["steps"] if other else []), Paging(query, size=_STEPS)
    return {
        "paging": paging,
        "title": f"{trial['candidate']} on {trial['sample_id']}",
        "trial": trial,
        "other": other,
        "parent": parent,
        "pairs": paging.cut(pairs),
    }
