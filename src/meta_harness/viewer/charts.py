"""Lays out the charts: axes, the line of the leaders, and dots of which none hides another."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from meta_harness.analysis.connection import Row
from meta_harness.analysis.formatting import COST_NAMES, cost_text, percent

WIDTH, HEIGHT = 520, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, WIDTH - 24, 14, HEIGHT - 48
_LEADER_RADIUS, _RADIUS = 5.5, 4
_MOST_DOTS = 120
_MOST_SHIFTS = 4
CELL = 8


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


class Dot(NamedTuple):
    """`x` differs from `true_x` where another dot was in the way. Its height is always true."""

    row: Row
    x: float
    true_x: float
    y: float
    radius: float
    is_leader: bool


class Cell(NamedTuple):
    """A square that stands for the candidates in it that got no dot."""

    x: float
    y: float
    rows: list[Row]


def progress(candidates: list[Row], iterations: int, minimize: str | None = None) -> dict[str, Any]:
    """From rows with the columns of `leaderboard`. The band is the interval of the best so far.

    With `minimize`, it shows that cost instead, and the line is the cheapest so far that is no worse.
    """
    rows = [
        row | {"x": row["iteration"]}
        for row in sorted(_ranked(candidates), key=itemgetter("iteration", "serial"))
    ]
    last = max([1, iterations, *(row["iteration"] for row in candidates)])
    ticks = [tick for tick in axis(0, last, 0, 1, least_step=1).ticks if tick <= last]
    x = Axis(0, 1.05 * last, _LEFT + 14, _RIGHT, ticks)
    if minimize and any(row["cost"] for row in rows):
        return _savings(rows, minimize, x)
    leaders: list[Row] = []
    for _, arrivals in groupby((row for row in rows if row["feasible"]), itemgetter("iteration")):
        best = max(arrivals, key=lambda row: (row["score"], -row["rank"]))
        if not leaders or best["score"] > leaders[-1]["score"]:
            leaders.append(best)
    # Scaled to the leaders, since one hopeless candidate would flatten their climb.
    return _chart("Score by iteration", "iteration", rows, leaders, x, _score_axis(rows, floor=leaders))


def _savings(rows: list[Row], metric: str, x: Axis) -> dict[str, Any]:
    rows = [
        row | {"y": _scale(metric) * row["cost"], "low": None, "high": None}
        for row in rows
        if row["cost"] is not None
    ]
    leaders: list[Row] = []
    eligible = (row for row in rows if row["feasible"] and row["no_worse"])
    for _, arrivals in groupby(eligible, itemgetter("iteration")):
        best = min(arrivals, key=itemgetter("rank"))
        if not leaders or best["rank"] < leaders[-1]["rank"]:
            leaders.append(best)
    y = axis(0, max(row["y"] for row in rows), _BOTTOM, _TOP, least_step=0.0001)
    chart = _chart(f"{_caption(metric).capitalize()} by iteration", "iteration", rows, leaders, x, y)
    return chart | {"is_cost": True, "figure": leaders and cost_text(metric, leaders[-1]["cost"])}


def _scale(metric: str) -> int:
    return 1000 if metric == "cost_usd" else 1


def _caption(metric: str) -> str:
    name = COST_NAMES[metric]
    return {"cost_usd": "dollars a 1,000 samples", "tokens": name, "calls": name}.get(metric, f"{name}, s")


def pareto(candidates: list[Row], metric: str = "cost_usd") -> dict[str, Any]:
    """Score against cost, with the frontier as the line. With free models, the cost is tokens."""
    rows, key = _ranked(candidates), "cost"
    if not any(row["cost"] for row in rows):
        metric = key = "tokens"
    rows = [row | {"x": _scale(metric) * row[key]} for row in rows if row[key] is not None]
    most = max((row["x"] for row in rows), default=0)
    least = min((row["x"] for row in rows), default=0)
    # From zero, unless that would push all the dots into one corner.
    x = axis(
        least if 0.6 * most < least < most else 0,
        most,
        _LEFT + 14,
        _RIGHT,
        least_step=1 if metric == "tokens" else 0.0001,
    )
    leaders = sorted((row for row in rows if row["on_frontier"]), key=itemgetter("x", "score"))
    caption = _caption(metric)
    return _chart(f"Score against {caption}", caption, rows, leaders, x, _score_axis(rows, floor=rows))


def _ranked(candidates: list[Row]) -> list[Row]:
    return [row | {"y": row["score"]} for row in candidates if row["rank"] is not None]


def _end(row: Row, end: str) -> float:
    """An end of the interval, or the value itself where it has none."""
    return float(row["y"] if row[end] is None else row[end])


def _score_axis(rows: list[Row], *, floor: list[Row]) -> Axis:
    """Reaches up to all of `rows`, and down to all of `floor`."""
    low = min((_end(row, "low") for row in floor or rows), default=0)
    return axis(low, max((_end(row, "high") for row in rows), default=1), _BOTTOM, _TOP, least_step=0.01)


def _chart(title: str, caption: str, rows: list[Row], leaders: list[Row], x: Axis, y: Axis) -> dict[str, Any]:
    """What `chart.svg` takes."""
    edges = [*(x(row["x"]) for row in leaders), x.end]

    def stairs(end: str) -> list[str]:
        return [f"{edge},{y(_end(row, end))}" for n, row in enumerate(leaders) for edge in edges[n : n + 2]]

    dots, cells = _place(rows, leaders, x, y)
    return {
        "title": title,
        "caption": caption,
        "width": WIDTH,
        "height": HEIGHT,
        "left": _LEFT,
        "x": x,
        "y": y,
        "line": " ".join(stairs("y")),
        "band": " ".join([*stairs("high"), *reversed(stairs("low"))]),
        "dots": dots[::-1],
        "cells": cells,
        "cell": CELL,
        "best": dots[0] if leaders else None,
        "figure": leaders and percent(leaders[-1]["score"]),
        "is_cost": False,
    }


def _place(rows: list[Row], leaders: list[Row], x: Axis, y: Axis) -> tuple[list[Dot], list[Cell]]:
    """The best leader is placed first. In a crowd only leaders get dots, and none is moved aside."""
    names, is_crowd = {row["candidate"] for row in leaders}, len(rows) > _MOST_DOTS
    others = sorted((row for row in rows if row["candidate"] not in names), key=itemgetter("rank"))
    shifts = sorted(range(-_MOST_SHIFTS, _MOST_SHIFTS + 1), key=lambda n: (abs(n), -n))[
        : 1 if is_crowd else None
    ]
    dots: list[Dot] = []
    cells: dict[tuple[float, float], list[Row]] = defaultdict(list)
    for row in (*reversed(leaders), *others):
        is_leader = row["candidate"] in names
        radius = _LEADER_RADIUS if is_leader else _RADIUS
        across, up = x(row["x"]), min(y(row["y"]), y.start)
        places = (across + n * (_LEADER_RADIUS + radius + 1) for n in shifts if is_leader or not is_crowd)
        free = (
            place
            for place in places
            if x.start <= place <= WIDTH - radius
            and all(math.dist((place, up), (dot.x, dot.y)) > radius + dot.radius + 0.5 for dot in dots)
        )
        if (place := next(free, None)) is None:
            cells[CELL * (across // CELL), CELL * (up // CELL)].append(row)
        else:
            dots.append(Dot(row, round(place, 1), across, up, radius, is_leader))
    return dots, [Cell(*corner, inside) for corner, inside in cells.items()]
