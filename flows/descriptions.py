"""What a deployment's page says that its runs will do. Importing this module does not import Prefect."""

from typing import Any

from meta_harness.analysis.formatting import dollars
from meta_harness.core.config import Config
from meta_harness.core.text import counted
from meta_harness.flows.markdown import text

TAG_MARK = "» "
"""Begins the tags that are ours to replace. A run starts with its deployment's, or a copied run's."""


def described(name: str, config: Config) -> dict[str, Any]:
    """A deployment's `description` and `tags`, where it has any beyond its flow's."""
    fields = {"description": _description(name, config), "tags": _tags(name, config)}
    return {field: value for field, value in fields.items() if value}


def _description(name: str, config: Config) -> str | None:
    """Markdown. None where the flow's own description says all."""
    schedule, won = config.schedule, config.objective.winning_verdict
    models = f"**Model:** {text(config.model.name)}. **Proposer:** {text(config.proposer.kind)}."
    budget = (
        f"**Budget:** {_caps(config)}. A run that reaches it ends as `BudgetReached`, and keeps its work."
    )
    adds = f"**Iterations:** {schedule.more} more in each run"
    if schedule.promote:
        release = f"yes. A new leader takes the sealed test, and goes live if the verdict is `{won}`."
    elif schedule.test:
        release = "no. A new leader takes the sealed test, and `meta-harness promote` releases it."
    else:
        release = "no, and the test split stays sealed. `[schedule] test` and `promote` change that."
    parts = {
        "nightly": ["Searches for a better harness.", f"{adds}.", budget, f"**Releases:** {release}", models],
        "search": [
            "Searches for a better harness. It neither tests nor releases.",
            f"{adds}, unless you fill in `iterations` or `more`.",
            budget,
            models,
        ],
        "regression": [
            "Scores the live release again with no cached reply. If its score has dropped beyond noise, the "
            "run ends as `Regression`. It never rolls back.",
            budget,
        ],
        "evaluate": ["Scores one candidate on the search split, or all that are pending.", budget, models],
        "propose": ["Has the proposer write one iteration's candidates, left pending.", budget, models],
    }.get(name)
    return "\n\n".join([*parts, "Each run reads these from `meta-harness.toml`."]) if parts else None


def _tags(name: str, config: Config) -> list[str]:
    """The gist, since a deployment's page shows its description only on a tab of its own."""
    schedule, budget = config.schedule, f"{dollars(config.budget.usd)} a run"
    release = "releases" if schedule.promote else "no release"
    gist = {
        "nightly": [counted(schedule.more, "iteration"), budget, release],
        **{each: [budget] for each in ("search", "regression", "evaluate", "propose")},
    }
    return [TAG_MARK + tag for tag in gist.get(name, [])]


def _caps(config: Config) -> str:
    caps, spans = config.budget, []
    for span, usd, tokens, time_s in (
        ("a run", caps.usd, caps.tokens, caps.time_s),
        ("an iteration", caps.iteration_usd, caps.iteration_tokens, caps.iteration_time_s),
    ):
        parts = [] if usd is None else [dollars(usd)]
        parts += [] if tokens is None else [f"{tokens:,} tokens"]
        parts += [] if time_s is None else [f"{time_s:,g} seconds"]
        spans += [f"{' and '.join(parts)} {span}"] if parts else []
    return "; ".join(spans)
