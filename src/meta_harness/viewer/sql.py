"""The SQL page. Its address holds the query: `q` is SQL, or `name` a named query with `$PARAMETER`s."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from meta_harness.analysis.confined import run_confined
from meta_harness.analysis.connection import Analysis
from meta_harness.analysis.library import NamedQuery, library
from meta_harness.analysis.lookup import NotFoundError
from meta_harness.analysis.views import SqlView, load_views
from meta_harness.errors import InputError
from meta_harness.records import OPEN_SPLITS
from meta_harness.store.generations import in_use
from meta_harness.viewer.paging import Paging, Query
from meta_harness.viewer.reader import Reader
from meta_harness.viewer.rendering import Context

TIMEOUT_S = 20.0
MEMORY_MB = 1024
MAX_CHARS = 20_000
_ROWS = 100
# Named queries that would give no rows here, which would look like an answer.
_OF_SEALED_ROWS = ("generalization",)


@dataclass(frozen=True)
class Statement:
    """What the page has to run before it can be shown."""

    catalog: str
    generation: Path
    sql: str
    parameters: dict[str, Any]
    paging: Paging

    async def run(self) -> Context:
        """The page's `columns` and `rows`. Raises RequestError."""
        paging = self.paging
        with in_use(self.generation):
            result = await run_confined(
                "meta_harness.viewer.sql_worker",
                *(self.sql, TIMEOUT_S, MEMORY_MB),
                catalog=self.catalog,
                parameters=self.parameters,
                size=paging.size,
                skip=paging.skip,
            )
        count = len(result["rows"])
        paging.of(paging.skip + count, is_counted=count <= paging.size)
        return {"columns": result["columns"], "rows": result["rows"][: paging.size]}


def sql(reader: Reader, query: Query) -> Context:
    """All of the page but the result of its `statement`."""
    analysis, text, paging = reader.analysis, query.get("q", "").strip(), Paging(query, size=_ROWS)
    known = library()
    named = _find(known, query["name"]) if query.get("name") else known.get(text)
    given = {key[1:]: value for key, value in query.items() if key.startswith("$") and value}
    text, statement, error = named.sql if named else text, None, None
    # A named query that was only just opened shows its form, and no complaint.
    awaits_values = named and not given and any(each.default is None for each in named.parameters)
    try:
        if text and not awaits_values:
            statement = _statement(analysis, text, _bound(analysis, named, given) if named else {}, paging)
    except InputError as wrong:
        error = str(wrong)
    words = set(re.findall(r"\w+", re.sub("--.*", "", text).lower()))
    return {
        "title": named.name if named else "SQL",
        "text": text,
        "named": named,
        "shown": re.sub(r"\A(--.*\n)+", "", text),
        "names": analysis.rows("select distinct candidate from versions order by 1") if named else [],
        "given": given,
        "statement": statement,
        "error": error,
        "earlier": reader.for_page("overview", {}).earlier,
        "columns": None,
        "paging": paging,
        "limits": {"seconds": TIMEOUT_S, "memory_mb": MEMORY_MB, "chars": MAX_CHARS},
        "library": known.values(),
        "views": _views(),
        "used": analysis.named("viewer_columns", views=[v.name for v in _views() if v.name in words]),
    }


def _bound(analysis: Analysis, named: NamedQuery, given: Query) -> dict[str, Any]:
    parameters = named.bind(analysis, given)
    if parameters.get("split") not in (None, *OPEN_SPLITS) or named.name in _OF_SEALED_ROWS:
        raise InputError("Sealed splits are not served. `meta-harness sql` reads them.")
    return parameters


def _statement(analysis: Analysis, text: str, parameters: dict[str, Any], paging: Paging) -> Statement:
    if len(text) > MAX_CHARS:
        raise InputError(f"The query is over {MAX_CHARS:,} characters. Shorten it.")
    [catalog] = analysis.rows("select path from duckdb_databases() where database_name = 'catalog'")
    return Statement(catalog["path"], analysis.generation, text, parameters, paging)


def _find(known: dict[str, NamedQuery], name: str) -> NamedQuery:
    if name not in known:
        raise NotFoundError(
            f"There is no named query `{name}`. Try {', '.join(get_close_matches(name, known) or known)}."
        )
    return known[name]


@cache
def _views() -> list[SqlView]:
    return sorted(load_views(), key=lambda view: view.name)
