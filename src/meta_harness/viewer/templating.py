"""The Jinja environment. Every value is escaped, in SVG too."""

import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from meta_harness.analysis import formatting as words
from meta_harness.viewer import steps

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
        percent=words.percent,
        interval=words.interval,
        dollars=words.dollars,
        number=lambda value: f"{value or 0:,.0f}",
        points=lambda value: f"{100 * value:+.1f}".replace("-", "−"),
        words=lambda name: name.replace("_", " "),
        seconds=lambda value: f"{1000 * value:.0f} ms" if value < 1 else f"{value:,.1f} s",
        counted=lambda n, noun: f"{n or 0:,} {noun}{'' if n == 1 else 's'}",
        clip=steps.clip,
        parts=steps.parts,
        fields=steps.fields,
    )
    made.globals.update(lines=steps.lines)
    return made


def render(template: str, /, **context: Any) -> Markup:
    """Characters that XML forbids become the replacement character."""
    return Markup(_NOT_XML.sub("\ufffd", environment().get_template(template).render(context)))
