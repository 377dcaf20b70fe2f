"""What `search --dry-run` prints."""

from pathlib import Path

from meta_harness.analysis.formatting import dollars
from meta_harness.cli.console import print_table, say
from meta_harness.estimate import estimate
from meta_harness.workspace import Workspace


def print_estimate(root: Path, iterations: int | None, more: int | None) -> None:
    with Workspace(root).open() as search:
        items = estimate(search, search.plan(iterations, more))
    low, high = sum(item.low_usd for item in items), sum(item.high_usd for item in items)
    rows = [[item.what, dollars(item.low_usd), dollars(item.high_usd), item.basis] for item in items]
    print_table(["work", "low", "high", "based on"], rows)
    cap = search.project.config.budget.usd
    say(
        f"\nEstimated cost: {dollars(low)} to {dollars(high)}. The run stops at its budget of {dollars(cap)}."
    )
    say("A proposal can be dearer than any so far; calls that are cached already cost nothing.")
    if high > cap:
        say("That may come first; running it again then resumes. Raise [budget] usd to avoid the stop.")
    say("No model was called.")
