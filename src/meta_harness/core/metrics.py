"""The names of metrics. Apart from the settings, which a scorer's process need not load."""

from typing import Literal, get_args

RATIOS = ("precision", "recall", "f1")
CostMetric = Literal["cost_usd", "tokens", "calls", "latency_p50_s", "latency_p95_s"]
COST_METRICS: tuple[str, ...] = get_args(CostMetric)
"""The metrics that every task has, and of which less is better."""


def stored_name(metric: str) -> str:
    """A plain ratio is its macro average, since with one label a row the micro averages repeat accuracy."""
    return f"macro_{metric}" if metric in RATIOS else metric
