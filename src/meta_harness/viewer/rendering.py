"""Turns a page's rows into HTML: templates and charts. Every value is escaped, in SVG too."""

import base64
import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from meta_harness.analysis.connection import Analysis
from meta_harness.analysis.formatting import (
    COST_UNITS,
    WORN_LOOKS,
    check_outcome,
    cost_value,
    dollars,
    goal,
    interval,
    latency,
    percent,
    stage_text,
    terms_of_verdict,
    wear_text,
)
from meta_harness.core import media
from meta_harness.core.resources import resource
from meta_harness.core.text import counted
from meta_harness.evaluation.project import Project
from meta_harness.harness.wire import FILE_REFERENCE
from meta_harness.store.blobs import Blobs
from meta_harness.store.layout import Layout
from meta_harness.viewer import charts
from meta_harness.viewer.parts import clip, fields, parts

Context = dict[str, Any]
Link = Callable[..., str | None]
"""Takes a page's name and parameters. Gives None for a page that is not there to be opened."""
TIMELESS_PAGES = ("sql", "history", "release")
"""Those that never show earlier results in place of the present ones."""


def address(page: str, /, **parameters: Any) -> str:
    """Relative, so that it holds behind a proxy. Parameters at their default are left out."""
    defaults = {"page": 1, "repeat": 0, "show": "all"}
    query = urlencode(
        {name: value for name, value in parameters.items() if value not in (None, defaults.get(name))}
    )
    return "./" + ("" if page == "overview" else page) + (f"?{query}" if query else "")


@cache
def asset(name: str) -> Markup:
    return Markup(resource("viewer", "templates", name).read_text("utf-8"))


def policy(*, served: bool) -> str:
    """The Content-Security-Policy. A report runs no script at all."""
    rules = ["default-src 'none'", "base-uri 'none'", "img-src data:"]
    rules.append(f"style-src {_hash('style.css')} {_hash('explore.css')}")
    rules.append("form-action 'self'" if served else "form-action 'none'")
    if served:
        rules.append(f"script-src {_hash('place.js')} {_hash('live.js')}")
        rules += ["connect-src 'self'", "frame-ancestors 'none'"]
    return "; ".join(rules)


def body(page: str, context: Context, workspace: Project, link: Link) -> Markup:
    """One page without the document around it, under a notice if its results are earlier ones."""
    shared: Context = {"config": workspace.config, "earlier": None, "results": None} | context
    shared |= {"link": keeping(link, shared["results"]), "pictures": partial(_pictures, workspace.layout)}
    notice = render("earlier.html", **shared) if shared["earlier"] and page != "live" else Markup()
    return notice + render(f"{page}.html", **shared)


def keeping(link: Link, results: str | None) -> Link:
    """Links that stay with these earlier results."""

    def kept(page: str, /, **parameters: Any) -> str | None:
        return link(page, **(parameters if page in TIMELESS_PAGES else {"results": results} | parameters))

    return kept if results else link


def document(title: str, name: str, bodies: dict[str, Markup], link: Link, *, made_at: str = "") -> Markup:
    """`bodies` are by their element's id. Only a report has `made_at`."""
    return render(
        "document.html",
        title=title,
        name=name,
        bodies=bodies,
        link=link,
        made_at=made_at,
        asset=asset,
        policy=policy(served=False),
    )


@lru_cache(maxsize=256)
def _encoded_pictures(path: Path, edge: int, pages: int) -> list[str]:
    found = media.pictures(path.read_bytes(), edge, last=pages)
    return [f"data:{each.type};base64,{base64.b64encode(each.data).decode()}" for each in found]


def _pictures(layout: Layout, name: str, edge: int, pages: int) -> list[str]:
    """A stored file's first pages as `data:` URLs, which a report can hold. None if it cannot be shown."""
    # An app may have sent any bytes, and decoders raise errors of many kinds.
    with suppress(Exception):
        return _encoded_pictures(Blobs(layout).path(media.sha256_of(name)), edge, pages)
    return []


def _hash(name: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(asset(name).encode()).digest()).decode()}'"


def _span(length: timedelta) -> str:
    seconds = max(0, length.total_seconds())
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 172_800 else f"{seconds / 86400:.0f} days"


def _with_code(text: str) -> Markup:
    """A message, with what stands between backticks as code."""
    pieces = re.split("`([^`\n]+)`", text)
    return Markup().join(
        Markup("<code>{}</code>").format(each) if n % 2 else each for n, each in enumerate(pieces)
    )


_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@cache
def environment() -> Environment:
    made = Environment(
        loader=PackageLoader("meta_harness.viewer"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=lambda value: "" if value is None else value,
    )
    made.filters.update(
        percent=percent,
        interval=interval,
        dollars=dollars,
        goal=goal,
        check_outcome=check_outcome,
        latency=latency,
        terms_of_verdict=terms_of_verdict,
        tick=lambda value: f"{value:,.10g}",
        number=lambda value: f"{value or 0:,.0f}",
        points=lambda value: f"{100 * value:+.1f}".replace("-", "−"),
        spaced=lambda name: name.replace("_", " "),
        seconds=lambda value: f"{1000 * value:.0f} ms" if value < 1 else f"{value:,.1f} s",
        counted=counted,
        stage_text=stage_text,
        wear_text=wear_text,
        time=lambda at: at.strftime("%Y-%m-%d %H:%M"),
        span=_span,
        with_code=_with_code,
        clip=clip,
        parts=parts,
        fields=fields,
        files=media.names_in,
        short_references=lambda text: FILE_REFERENCE.sub(lambda at: f"[{at[1][:8]}{at[1][64:]}]", text or ""),
    )
    made.globals.update(charts=charts, cost_value=cost_value, now=partial(datetime.now, UTC))
    made.globals.update(COST_UNITS=COST_UNITS, WORN_LOOKS=WORN_LOOKS)
    return made


def render(template: str, /, **context: Any) -> Markup:
    """Characters that XML forbids become the replacement character."""
    return Markup(_NOT_XML.sub("\ufffd", environment().get_template(template).render(context)))


def progress_svg(analysis: Analysis, minimize: str | None = None) -> str:
    """The overview's chart of progress, as a standalone SVG."""
    rows, iterations = analysis.rows("from leaderboard"), len(analysis.rows("from iterations"))
    chart = charts.progress(rows, iterations, minimize)
    return str(render("chart.svg", chart=chart, link=None))
