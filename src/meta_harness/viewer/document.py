"""Puts pages into a whole HTML document, under a policy that allows only its own style and script."""

import base64
import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any
from urllib.parse import urlencode

from markupsafe import Markup

from meta_harness.core.resources import resource
from meta_harness.evaluation.project import Project
from meta_harness.viewer import charts
from meta_harness.viewer.pages import Context
from meta_harness.viewer.templating import render

Link = Callable[..., str | None]
"""Takes a page's name and parameters. Gives None for a page that is not there to be opened."""


def address(page: str, /, **parameters: Any) -> str:
    """Relative, so that it holds behind a proxy. Parameters at their default are left out."""
    defaults = {"page": 1, "repeat": 0, "show": "all"}
    query = urlencode({name: value for name, value in parameters.items() if value != defaults.get(name)})
    return "./" + ("" if page == "overview" else page) + (f"?{query}" if query else "")


@cache
def asset(name: str) -> Markup:
    return Markup(resource("viewer", "templates", name).read_text("utf-8"))


def policy(*, served: bool) -> str:
    """The Content-Security-Policy. A report runs no script at all."""
    rules = ["default-src 'none'", "base-uri 'none'", "form-action 'none'", "img-src data:"]
    rules.append(f"style-src {_hash('style.css')}")
    if served:
        rules += [f"script-src {_hash('live.js')}", "connect-src 'self'", "frame-ancestors 'none'"]
    return "; ".join(rules)


def body(page: str, context: Context, workspace: Project, link: Link) -> Markup:
    """One page without the document around it."""
    return render(f"{page}.html", **context, config=workspace.config, link=link, charts=charts)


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


def _hash(name: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(asset(name).encode()).digest()).decode()}'"
