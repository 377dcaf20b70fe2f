"""The pages about samples."""

from meta_harness.errors import InputError
from meta_harness.viewer.pages import Reader
from meta_harness.viewer.paging import Paging, Query
from meta_harness.viewer.rendering import Context

_GRID_FILTERS = ("all", "disputed", "unsolved")


def grid(reader: Reader, query: Query) -> Context:
    show, paging = query.get("show", "all"), Paging(query)
    if show not in _GRID_FILTERS:
        raise InputError(f"`show` must be one of {', '.join(_GRID_FILTERS)}.")
    candidates = reader.candidates
    rows = reader.analysis.named("viewer_grid", show=show, size=paging.size, skip=paging.skip)
    total = rows[0]["total"] if rows else 0
    tried = {name for row in rows for name in row["results"]}
    return {
        "paging": paging.of(total),
        "title": "Samples",
        "rows": rows,
        "total": total,
        "show": show,
        "filters": _GRID_FILTERS,
        "columns": [row for row in candidates if row["candidate"] in tried],
    }
