"""The text of a new `meta-harness.toml`, with the model and the proposer that this shell has a key for."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tomli_w

from meta_harness.core.config.model import BudgetConfig, ModelConfig
from meta_harness.errors import InputError
from meta_harness.models.endpoint import find_key

CLAUDE_MODEL = "claude-haiku-5-5"
_FROZEN_MODELS = {"anthropic": CLAUDE_MODEL, "openai": "gpt-6-luna"}
_AGENTS = {
    "anthropic": {"kind": "claude"},
    "openai": {"kind": "agent", "provider": "openai", "model": "gpt-6.2-sol"},
}
_KEY = "ANTHROPIC_API_KEY"
_MODEL_HEAD = f"""\
[model]
# The frozen model: "anthropic" (reads {_KEY}), "openai" (any compatible base_url) or "local" (free).
"""


def provider_with_key() -> str | None:
    """Anthropic goes first. Beside OPENAI_BASE_URL, OpenAI's variable holds the key of some other service."""
    if os.environ.get(_KEY, "").strip():
        return "anthropic"
    with contextlib.suppress(InputError):
        find_key("openai", None, None)
        return "openai"
    return None


def is_paid(free: bool) -> bool:
    return not free and provider_with_key() is not None


def default_model(paid: bool) -> dict[str, Any]:
    if paid and (provider := provider_with_key()):
        return {"provider": provider, "name": _FROZEN_MODELS[provider]}
    return {"provider": "local", "name": ModelConfig().name}


def settings_text(
    task: Mapping[str, object],
    description: str,
    paid: bool,
    app: str = "",
    models: Sequence[dict[str, Any]] = (),
) -> str:
    """`app` is that table's text, and `models` are `[model]` and the further ones."""
    use = f"Harnesses {'learn from train and ' * ('train' in task)}are scored on search."
    if app:
        use = f"Candidates are scored on search{', and train gives worked examples' * ('train' in task)}."
    tables = (app, *run_tables(paid, is_app=bool(app), models=models).values())
    rest = "\n".join(table for table in tables if table)
    return f"""\
[task]
# {use} Only `meta-harness test` scores the test split.
{tomli_w.dumps(task)}\
# The task in your words. {"The proposer sees" if app else "Harnesses and the proposer see"} it.
{tomli_w.dumps({"description": description})}
{rest}"""


def run_tables(paid: bool, *, is_app: bool, models: Sequence[dict[str, Any]] = ()) -> dict[str, str]:
    """The text of the tables that say what a run calls and may spend, by their names."""
    model, *others = models or [default_model(paid)]
    further = {re.sub(r"\W", "_", other["name"]): other for other in others}
    proposer = _AGENTS.get(default_model(paid)["provider"], {"kind": "rules"})
    kind = "candidates" if is_app else "harnesses"
    return {
        "model": f"{_MODEL_HEAD}{tomli_w.dumps(model)}",
        "models": tomli_w.dumps({"models": further}) if further else "",
        "proposer": f"""\
[proposer]
# What writes new {kind}: "agent" or "claude" (the built-in agent, paid), or "rules" (rule-based, free).
{tomli_w.dumps(proposer)}""",
        "budget": f"""\
[budget]
# The most that one run may spend, in dollars.
usd = {BudgetConfig().usd:g}
""",
    }
