"""Results as short text, the same wherever they are shown."""

from meta_harness.analysis.connection import Analysis, Row


def percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.1f}%"


def interval(row: Row) -> str:
    return "" if row["low"] is None else f"{100 * row['low']:.1f} to {100 * row['high']:.1f}"


def dollars(amount: float) -> str:
    if 0 < amount < 0.00005:
        return "<$0.0001"
    return f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


SCORE_HEADERS = ("candidate", "score", "95% interval", "tokens a sample", "cost a 1,000")


def score_cells(row: Row) -> list[str]:
    """A leaderboard row under `SCORE_HEADERS`."""
    cost = dollars(1000 * row["cost_usd"])
    return [row["candidate"], percent(row["score"]), interval(row), f"{row['tokens']:,.0f}", cost]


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
    if row["parent_score"] is not None:
        parts.append(f"{100 * (row['score'] - row['parent_score']):+.1f} points on {row['parent']}")
    if row["faults"]:
        parts.append(f"{row['faults']} gave no answer, most often: {row['fault']}")
    return ", ".join(filter(None, [*parts, shortcoming(row), row["reason"]]))
