"""The viewer's pages in one HTML file."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meta_harness.analysis.lookup import family
from meta_harness.records import digest
from meta_harness.store.files import write_text
from meta_harness.viewer.pages import build
from meta_harness.viewer.reader import Reader, reading
from meta_harness.viewer.rendering import Context, address, body, document

MAX_BYTES = 4_000_000
_FRAME_BYTES = 50_000
_CANDIDATES = 20
_ITERATIONS = 10
_TRACES = 24

_Page = tuple[str, dict[str, Any], Context]


def write_report(root: Path, out: Path) -> int:
    """Writes the overview, and further pages while they fit in `MAX_BYTES`. Returns the number of pages."""
    with reading(root) as reader:
        kept: dict[str, tuple[str, Context]] = {}
        room = MAX_BYTES - _FRAME_BYTES
        for name, parameters, context in _pages(reader.for_page("overview", {})):
            # Measured with every link in place, which is the most that it can take.
            size = len(body(name, context, reader.workspace, _any_link).encode()) + 100
            if size <= room or not kept:
                kept[_anchor(name, **parameters)] = name, context
                room -= size

    def link(page: str, /, **parameters: Any) -> str | None:
        anchor = _anchor(page, **parameters)
        return f"#{anchor}" if anchor in kept else None

    bodies = {anchor: body(name, context, reader.workspace, link) for anchor, (name, context) in kept.items()}
    made_at = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    write_text(out, document("Report", reader.workspace.root.name, bodies, link, made_at=made_at))
    return len(bodies)


def _anchor(page: str, /, **parameters: Any) -> str:
    where = address(page, **parameters)
    return f"page-{page}" + f"-{digest(where, length=10)}" * ("?" in where)


def _any_link(page: str, /, **parameters: Any) -> str:
    return f"#{_anchor(page, **parameters)}"


def _pages(reader: Reader) -> Iterator[_Page]:
    """The most important first."""

    def made(page: str, /, **parameters: Any) -> _Page:
        query = {key: str(value) for key, value in parameters.items()}
        # A report has one set of results, so its links need not say which.
        return page, parameters, build(reader, page, query | {"results": "now"}) | {"results": None}

    first = [made(page) for page in ("overview", "grid", "history", "candidates", "lineage")]
    yield from first
    overview, grid = first[0][2], first[1][2]
    if overview["release"]:
        yield made("release")
    live = overview["release"] or {}
    shown = [row for row in reader.candidates if not row["is_earlier"] or reader.earlier]
    shown.sort(key=lambda row: not (row["on_frontier"] or row["candidate"] == live.get("candidate")))
    del shown[_CANDIDATES:]
    with reader.focus(shown):
        candidates = [made("candidate", name=row["candidate"]) for row in shown]
    yield from candidates
    # A cell of the grid whose trace is left out leads to its sample.
    for row in grid["rows"]:
        yield made("sample", id=row["sample_id"])
    for row in reader.iterations[:_ITERATIONS]:
        yield made("iteration", number=row["iteration"])
    examples = [cause["example"] for cause in overview["causes"][:4]]
    listed = [(overview["best"]["candidate"], each["sample_id"], each["repeat"]) for each in examples]
    listed += [trial for *_, context in candidates for trial in _listed_trials(context)]
    traces = list(dict.fromkeys(listed))[:_TRACES]
    traced = {name for name, _, _ in traces}
    wanted: dict[str, Any] = {
        "candidate": family([row for row in shown if row["candidate"] in traced]),
        "sample_id": [sample for _, sample, _ in traces],
    }
    with reader.analysis.snapshot("stored_trials", "stored_steps", **wanted):
        for name, sample, repeat in traces:
            yield made("trace", candidate=name, sample=sample, repeat=repeat)


def _listed_trials(page: Context) -> list[tuple[str, str, int]]:
    """The trials that a candidate's page lists first."""
    failed = [example for group in page["groups"] for example in group["examples"][:4]]
    flips = [each for _, rows in page["flips"].values() for each in rows]
    return [(page["row"]["candidate"], each["sample_id"], each["repeat"]) for each in (*failed, *flips)]
