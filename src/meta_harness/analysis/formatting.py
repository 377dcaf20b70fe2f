"""Results as short text, the same wherever they are shown."""

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.core.config.search import LATENCY_QUANTILES, ObjectiveConfig


def percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.1f}%"


def interval(row: Row) -> str:
    return "" if row["low"] is None else f"{100 * row['low']:.1f} to {100 * row['high']:.1f}"


def points(gain: float, low: float, high: float, unit: str = " points") -> str:
    """A gain with its interval. `unit` is empty where a table's heading has it."""
    return f"{100 * gain:+.1f}{unit} ({100 * low:+.1f} to {100 * high:+.1f})"


def dollars(amount: float) -> str:
    if 0 < amount < 0.00005:
        return "<$0.0001"
    return f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def size(amount: int) -> str:
    """Of so many bytes."""
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if amount >= s), ("kB", 1e3))
    return f"{amount / scale:,.1f} {unit}"


def seconds(amount: float) -> str:
    return f"{amount:.2f} s" if amount < 10 else f"{amount:,.0f} s"


def latency(row: Row) -> str:
    """The median and the 95th percentile, where the row has them."""
    if row.get("latency_p50_s") is None:
        return ""
    return f"{seconds(row['latency_p50_s'])[:-2]}, {seconds(row['latency_p95_s'])}"


COST_NAMES = {
    "cost_usd": "cost a 1,000",
    "tokens": "tokens a sample",
    "calls": "calls a sample",
    "latency_p50_s": "median latency",
    "latency_p95_s": "p95 latency",
}
COST_UNITS = {
    "cost_usd": "a 1,000",
    "tokens": "tokens",
    "calls": "calls",
    "latency_p50_s": "at p50",
    "latency_p95_s": "at p95",
}


def cost_value(metric: str, value: float) -> str:
    """To go with its name in `COST_NAMES`."""
    if metric in LATENCY_QUANTILES:
        return seconds(value)
    return dollars(1000 * value) if metric == "cost_usd" else f"{value:,.1f}"


def cost_text(metric: str, value: float) -> str:
    """A cost with its unit, to stand alone."""
    return f"{cost_value(metric, value)} {COST_UNITS[metric]}"


def goal(objective: ObjectiveConfig) -> str:
    """One sentence; empty if the goal is the highest score."""
    if not objective.minimize:
        return ""
    name = "cost" if objective.minimize == "cost_usd" else COST_NAMES[objective.minimize]
    return (
        f"Goal: minimize {name}, at a score that is at most "
        f"{100 * objective.margin:g} points under the best seed's and the live release's."
    )


def terms_of_verdict(row: Row) -> str:
    """The margin and the costs in a row of `verdicts` that has them."""
    metric = row["cost_metric"]
    before, after = (cost_value(metric, row[key]) for key in ("incumbent_cost", "cost"))
    return f"at a margin of {100 * row['margin']:g} points; {COST_NAMES[metric]} from {before} to {after}"


def check_outcome(row: Row) -> str:
    """Of a row of `release_checks`. On few samples even a large fall is within noise, and is only `lower`."""
    return "dropped" if row["dropped"] else "lower" if row["gain"] <= -0.0005 else "holds"


def verdict_text(row: Row) -> str:
    """From a row of `verdicts`."""
    text = ": ".join(filter(None, [row["verdict"], row["veto"]]))
    if row["samples_needed"]:
        text = f"cannot tell with this many samples, about {row['samples_needed']:,} needed"
    return f"{text} ({terms_of_verdict(row)})" if row["margin"] else text


SCORE_HEADERS = ("candidate", "score", "95% interval", "tokens a sample", "cost a 1,000", "latency p50, p95")


def score_cells(row: Row) -> list[str]:
    """A leaderboard row under `SCORE_HEADERS`."""
    cost = dollars(1000 * row["cost_usd"])
    return [
        row["candidate"],
        percent(row["score"]),
        interval(row),
        f"{row['tokens']:,.0f}",
        cost,
        latency(row),
    ]


def shortcoming(row: Row) -> str | None:
    """What keeps a scored candidate off the frontier whatever its score."""
    if row["feasible"]:
        return None
    return "breaks a constraint" if row["works"] else "does not run"


def result_line(analysis: Analysis, name: str) -> str:
    """How a candidate's evaluation ended."""
    return describe_result(analysis.named("result", candidate=name)[0])


def describe_result(row: Row) -> str:
    """A row of the query `result`, as one line."""
    name = row["candidate"]
    if row["status"] != "evaluated":
        return f"{name}: {row['status']}" + (f": {row['reason']}" if row["reason"] else "")
    parts = [f"{name}: {percent(row['score'])} of {row['n']}", f"{row['tokens']:,.0f} tokens a sample"]
    if row["cost_usd"]:
        parts.append(f"{dollars(1000 * row['cost_usd'])} a 1,000")
    if row["parent_score"] is not None:
        parts.append(f"{100 * (row['score'] - row['parent_score']):+.1f} points on {row['parent']}")
    if row["faults"]:
        parts.append(f"{row['faults']} gave no answer, most often: {row['fault']}")
    return ", ".join(filter(None, [*parts, shortcoming(row), row["reason"]]))


_STAGES = {
    "load": "reading the data",
    "check": "checking its settings",
    "evaluate": "evaluating",
    "analyze": "analyzing the history",
    "propose": "proposing",
    "test": "taking the sealed test",
    "transfer": "scoring under other models",
    "promote": "promoting",
}


def stage_text(run: Row) -> str:
    """Where a row of `runs` is, or ended: `evaluating few_shot in iteration 7 (2 of 3)`."""
    text = " ".join(filter(None, [_STAGES.get(run["stage"], run["stage"]), run["candidate"]]))
    if not run["iteration"]:
        return text
    if run["iteration"] == run["turn"]:
        return f"{text} in iteration {run['turn']} of {run['turns']}"
    return f"{text} in iteration {run['iteration']} ({run['turn']} of {run['turns']} in this run)"


def run_text(run: Row) -> str:
    """A row of `runs` with its times in ISO format, as a sentence or two."""
    name, stage = f"`{run['command']}`", stage_text(run)
    began, seen = (f"{run[key][:16].replace('T', ' ')} UTC" for key in ("started_at", "seen_at"))
    text = {
        "running": f"Running: {name} since {began}, {stage} (process {run['pid']} on {run['host']}).",
        "finished": f"Finished: {name} at {seen}.",
        "unknown": f"Unknown: {name} was {stage} at {seen}.",
    }.get(run["state"], f"{run['state'].capitalize()}: {name} at {seen}, while {stage}.")
    return " ".join(filter(None, [text, run["cause"]]))


def attempt_name(sample: str, repeat: int) -> str:
    """A sample alone stands for its first attempt."""
    return f"{sample} (repeat {repeat})" if repeat else sample


def group_examples(group: Row, most: int) -> str:
    """The first attempts in a row of `failure_groups`."""
    return " ".join(map(attempt_name, group["sample_ids"][:most], group["repeats"]))


WORN_LOOKS = 10
"""From about here on, choosing changes by their test scores breaks the sealed test's error rate."""


def wear_text(wear: Row) -> str:
    """From the row of the query `wear`."""
    looks = round(wear["mean_looks"], 1)
    text = (
        f"The {wear['samples']:,} test samples have been in "
        f"{looks:g} look{'s' * (looks != 1)} on average; "
        f"{wear['fresh']:,} are fresh."
    )
    if wear["mean_looks"] < WORN_LOOKS:
        return text
    return (
        f"{text} The split is worn: if test scores guided any change, gains on it are overstated. "
        "Add new rows to the test file, or send in labels."
    )
