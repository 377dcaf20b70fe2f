"""What a search prints when it ends."""

from pathlib import Path

from meta_harness.analysis.formatting import SCORE_HEADERS, dollars, score_cells
from meta_harness.cli.console import invocation, print_table, say
from meta_harness.search import Search


def print_closing(search: Search, root: Path) -> None:
    rows = search.results.analysis.named("standing", control=search.project.domain.control)
    if not rows:
        return
    roles = {row["role"]: row["candidate"] for row in rows}
    say(
        f"\nSearch split, {rows[0]['n']} samples; score is {search.project.config.objective.metric}",
        style="bold",
    )
    print_table(["", *SCORE_HEADERS], [[row["role"], *score_cells(row)] for row in rows])
    say(f"\nThis run spent {dollars(search.budget.spent_usd)} and {search.budget.spent_tokens:,} tokens.")
    say("The search chose on these samples, so only the sealed test shows whether a gain is real.\n")

    steps = {"test": "score the finalists on the test split"}
    if "best" in roles:
        steps[f"show {roles['best']}"] = "read the best harness"
    else:
        say("No candidate runs and meets the constraints yet.")
    if search.project.domain.control and "no-model control" not in roles:
        steps[f"eval {search.project.domain.control}"] = "see what no model at all scores"
    steps["search --more 3"] = "go on"
    prefix = invocation(root)
    width = max(map(len, steps))
    say("Next:", style="bold")
    for command, purpose in steps.items():
        say(f"  {prefix} {command:{width}}  # {purpose}")
