"""Every page, by the name that its address and its template have."""

from collections.abc import Callable

from meta_harness.viewer import candidates, comparison, history, overview, samples, traces
from meta_harness.viewer.paging import Query
from meta_harness.viewer.reader import Reader
from meta_harness.viewer.rendering import Context

PAGES: dict[str, Callable[[Reader, Query], Context]] = {
    page.__name__: page
    for page in (
        overview.overview,
        candidates.candidates,
        candidates.lineage,
        candidates.candidate,
        history.history,
        history.iteration,
        history.release,
        samples.grid,
        samples.sample,
        comparison.compare,
        traces.trace,
    )
}


def build(reader: Reader, page: str, query: Query) -> Context:
    """What the page shows, from earlier results where `Reader.for_page` turns to them."""
    reader = reader.for_page(page, query)
    scope = {"config": reader.workspace.config, "earlier": reader.earlier, "results": reader.results}
    return PAGES[page](reader, query) | scope
