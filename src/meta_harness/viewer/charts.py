"""Charts as SVG. Each carries its own light colours, which a page's style sheet may override by class."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from markupsafe import Markup

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.viewer.templating import render

WIDTH, HEIGHT = 520, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, WIDTH - 24, 14, HEIGHT - 44

Link = Callable[[str], str | None]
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


def progress(candidates: list[Row], iterations: int, link: Link | None = None) -> Markup:
    """From rows with the columns of `leaderboard`. The band is the interval of the best so far."""
    rows = sorted(_scored(candidates), key=itemgetter("iteration", "serial"))
    last = max([1, iterations, *(row["iteration"] for row in candidates)])
    ticks = [tick for tick in axis(0, last, 0, 1, least_step=1).ticks if tick <= last]
    leaders: list[Row] = []
    for _, arrivals in groupby((row for row in rows if row["feasible"]), itemgetter("iteration")):
        best = max(arrivals, key=lambda row: (row["score"], -row["tokens"]))
        if not leaders or best["score"] > leaders[-1]["score"]:
            leaders.append(best)
    # Scaled to the leaders, since one hopeless candidate would flatten their climb.
    x, y = Axis(0, 1.05 * last, _LEFT + 14, _RIGHT, ticks), _score_axis(rows, floor=leaders)
    return _draw("Score by iteration", "iteration", "iteration", rows, leaders, x, y, link)


def pareto(candidates: list[Row], link: Link | None = None) -> Markup:
    """Score against tokens, with the frontier as the line."""
    rows = _scored(candidates)
    most = max((row["tokens"] for row in rows), default=0)
    x = axis(0, most, _LEFT + 14, _RIGHT, least_step=1)
    leaders = sorted((row for row in rows if row["on_frontier"]), key=itemgetter("tokens"))
    return _draw(
        "Score against tokens",
        "tokens a sample",
        "tokens",
        rows,
        leaders,
        x,
        _score_axis(rows, floor=rows),
        link,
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
    link: Link | None,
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
