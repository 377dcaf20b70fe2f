"""Turns a page's rows into HTML: templates, charts and steps. Every value is escaped, in SVG too."""

import base64
import hashlib
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache, lru_cache, partial
from itertools import groupby, zip_longest
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import orjson
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.analysis.formatting import (
    COST_NAMES,
    dollars,
    goal,
    interval,
    latency,
    percent,
    terms_of_verdict,
)
from meta_harness.core import media
from meta_harness.core.resources import resource
from meta_harness.evaluation.project import Project
from meta_harness.harness.shell_agent import ends
from meta_harness.harness.wire import FILE_REFERENCE
from meta_harness.store.blobs import Blobs
from meta_harness.store.layout import Layout

Context = dict[str, Any]
Link = Callable[..., str | None]
"""Takes a page's name and parameters. Gives None for a page that is not there to be opened."""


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
    """One page without the document around it."""
    return render(
        f"{page}.html",
        **context,
        config=workspace.config,
        link=link,
        progress_chart=progress,
        pareto_chart=partial(pareto, metric=workspace.config.objective.cost_metric),
        pictures=partial(_pictures, workspace.layout),
    )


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
        latency=latency,
        terms_of_verdict=terms_of_verdict,
        tick=lambda value: f"{value:,.10g}",
        number=lambda value: f"{value or 0:,.0f}",
        points=lambda value: f"{100 * value:+.1f}".replace("-", "−"),
        spaced=lambda name: name.replace("_", " "),
        seconds=lambda value: f"{1000 * value:.0f} ms" if value < 1 else f"{value:,.1f} s",
        counted=lambda n, noun: f"{n or 0:,} {noun}{'' if n == 1 else 's'}",
        clip=clip,
        parts=parts,
        fields=fields,
        files=media.names_in,
        short_references=lambda text: FILE_REFERENCE.sub(lambda at: f"[{at[1][:8]}{at[1][64:]}]", text or ""),
    )
    made.globals.update(lines=lines)
    return made


def render(template: str, /, **context: Any) -> Markup:
    """Characters that XML forbids become the replacement character."""
    return Markup(_NOT_XML.sub("\ufffd", environment().get_template(template).render(context)))


WIDTH, HEIGHT = 520, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, WIDTH - 24, 14, HEIGHT - 44

CandidateLink = Callable[[str], str | None]
"""The address of a candidate's page, if it has one."""


@dataclass(frozen=True)
class Axis:
    """Maps values to pixels."""

    low: float
    high: float
    start: float
    end: float
    ticks: list[float]

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)


def axis(low: float, high: float, start: float, end: float, *, least_step: float) -> Axis:
    """An axis that covers both values, and begins and ends at a round tick."""
    rough = max((high - low) / 6, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    if first == last:
        first, last = (first - 1, last) if first > 0 else (first, last + 1)
    return Axis(first * step, last * step, start, end, [step * n for n in range(first, last + 1)])


def progress_svg(analysis: Analysis) -> str:
    """A standalone SVG of each full score by iteration, and the best so far."""
    return str(progress(analysis.rows("from leaderboard"), len(analysis.rows("from iterations"))))


def progress(candidates: list[Row], iterations: int, link: CandidateLink | None = None) -> Markup:
    """From rows with the columns of `leaderboard`. The band is the interval of the best so far."""
    rows = sorted(_scored(candidates), key=itemgetter("iteration", "serial"))
    last = max([1, iterations, *(row["iteration"] for row in candidates)])
    ticks = [tick for tick in axis(0, last, 0, 1, least_step=1).ticks if tick <= last]
    leaders: list[Row] = []
    for _, arrivals in groupby((row for row in rows if row["feasible"]), itemgetter("iteration")):
        best = max(arrivals, key=lambda row: (row["score"], -row["rank"]))
        if not leaders or best["score"] > leaders[-1]["score"]:
            leaders.append(best)
    # Scaled to the leaders, since one hopeless candidate would flatten their climb.
    x, y = Axis(0, 1.05 * last, _LEFT + 14, _RIGHT, ticks), _score_axis(rows, floor=leaders)
    return _draw("Score by iteration", "iteration", "iteration", rows, leaders, x, y, link)


def pareto(candidates: list[Row], link: CandidateLink | None = None, metric: str = "cost_usd") -> Markup:
    """Score against cost, with the frontier as the line. With free models, the cost is tokens."""
    rows, key, scale = _scored(candidates), "cost", 1000 if metric == "cost_usd" else 1
    if not any(row["cost"] for row in rows):
        metric, key, scale = "tokens", "tokens", 1
    rows = [row | {"x": scale * row[key]} for row in rows if row[key] is not None]
    most = max((row["x"] for row in rows), default=0)
    x = axis(0, most, _LEFT + 14, _RIGHT, least_step=1 if metric == "tokens" else 0.0001)
    leaders = sorted((row for row in rows if row["on_frontier"]), key=itemgetter("x", "score"))
    name = COST_NAMES[metric]
    caption = {"cost_usd": "dollars a 1,000 samples", "tokens": name, "calls": name}.get(metric, f"{name}, s")
    return _draw(
        f"Score against {caption}", caption, "x", rows, leaders, x, _score_axis(rows, floor=rows), link
    )


def _scored(candidates: list[Row]) -> list[Row]:
    return [row for row in candidates if row["score"] is not None]


def _end(row: Row, end: str) -> float:
    """An end of the interval, or the score where the metric has none."""
    return float(row["score"] if row[end] is None else row[end])


def _score_axis(rows: list[Row], *, floor: list[Row]) -> Axis:
    """Reaches up to all of `rows`, and down to all of `floor`."""
    low = min((_end(row, "low") for row in floor or rows), default=0)
    return axis(low, max((_end(row, "high") for row in rows), default=1), _BOTTOM, _TOP, least_step=0.01)


def _draw(
    title: str,
    caption: str,
    key: str,
    rows: list[Row],
    leaders: list[Row],
    x: Axis,
    y: Axis,
    link: CandidateLink | None,
) -> Markup:
    edges = [*(x(row[key]) for row in leaders), x.end]

    def stairs(end: str) -> list[str]:
        return [f"{edge},{y(_end(row, end))}" for n, row in enumerate(leaders) for edge in edges[n : n + 2]]

    names = {row["candidate"] for row in leaders}
    return render(
        "chart.svg",
        title=title,
        caption=caption,
        width=WIDTH,
        height=HEIGHT,
        left=_LEFT,
        x=x,
        y=y,
        key=key,
        line=" ".join(stairs("score")),
        band=" ".join([*stairs("high"), *reversed(stairs("low"))]),
        rows=sorted(rows, key=lambda row: row["candidate"] in names),
        leaders=names,
        best=leaders[-1] if leaders else None,
        link=link,
    )


MAX_CHARS = 12_000
_MAX_PARTS = 40


class Part(NamedTuple):
    """A message, a document, a field, or a whole text."""

    label: str
    text: str


def clip(text: str | None, limit: int = MAX_CHARS) -> str:
    """The start and the end of a long text."""
    return ends(text or "", limit)


def fields(detail: str | None) -> dict[str, Any]:
    """A step's `detail`. Empty unless it is a JSON object."""
    value = _parsed(detail)
    return value if isinstance(value, dict) else {}


def parts(text: str | None) -> list[Part]:
    """A conversation by message, a retrieval by document, an object by field, and anything else whole."""
    value = _parsed(text)
    try:
        if isinstance(value, dict) and value:
            found = [Part(key, _text(each)) for key, each in value.items()]
        elif _all_have(value, "role"):
            found = [_message(each) for each in value]
        elif _all_have(value, "text"):
            found = [_document(each) for each in value]
        else:
            found = [Part("", text)] if text else []
    except orjson.JSONEncodeError:  # Nested more deeply than orjson writes.
        found = [Part("", text or "")]
    if len(found) > _MAX_PARTS:
        half = _MAX_PARTS // 2
        found[half:-half] = [Part("", f"[… {len(found) - _MAX_PARTS:,} left out …]")]
    share = MAX_CHARS if len(text or "") <= MAX_CHARS else MAX_CHARS // len(found)
    return [Part(part.label[:100], clip(part.text, share)) for part in found]


def lines(text: str | None) -> set[str]:
    """Each line that `parts` shows."""
    return {line for part in parts(text) for line in part.text.split("\n")}


def align(steps: list[Row], others: list[Row]) -> list[tuple[Row | None, Row | None]]:
    """Pairs steps of the same kind, in order. A step without a counterpart stands beside None."""
    kinds, other_kinds = ([step["kind"] for step in each] for each in (steps, others))
    pairs: list[tuple[Row | None, Row | None]] = []
    for _, start, end, other_start, other_end in SequenceMatcher(None, kinds, other_kinds).get_opcodes():
        pairs += zip_longest(steps[start:end], others[other_start:other_end])
    return pairs


def _parsed(text: str | None) -> Any:
    try:
        return orjson.loads(text or "")
    except orjson.JSONDecodeError:
        return None


def _all_have(value: Any, key: str) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(v, dict) and key in v for v in value)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def _message(message: dict[str, Any]) -> Part:
    said = [_text(value) for key, value in message.items() if key != "role" and value]
    return Part(_text(message["role"]), "\n".join(said))


def _document(document: dict[str, Any]) -> Part:
    rest = [value for key, value in document.items() if key != "text" and value is not None]
    label = " · ".join(f"{value:.3g}" if isinstance(value, float) else _text(value) for value in rest)
    return Part(label, _text(document["text"]))
