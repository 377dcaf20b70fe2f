"""Every page, by the name that its address and its template have."""

from collections.abc import Callable

from meta_harness.viewer import comparison, pages, samples, traces
from meta_harness.viewer.pages import Reader
from meta_harness.viewer.paging import Query
from meta_harness.viewer.rendering import Context

PAGES: dict[str, Callable[[Reader, Query], Context]] = {
    page.__name__: page
    for page in (
        pages.overview,
        pages.lineage,
        pages.candidate,
        pages.iteration,
        samples.grid,
        samples.sample,
        comparison.compare,
        traces.trace,
    )
}
