"""Rules for the `custom` domain: each changes one attribute of a `Solver`, and none knows the data."""

import ast
import textwrap
from collections.abc import Iterator
from typing import Any

from meta_harness.proposer.rules.findings import AttributeRule, Findings, Proposal, take_name
from meta_harness.proposer.rules.source import Source

Settings = dict[str, Any]
"""The attributes that a harness turns on."""

_PARENTS = 3
RULES = (
    AttributeRule("look_up", "Showing what the tools say of the input", "look_up", True, needs=("tools",)),
    AttributeRule("shots3", "Showing three similar train rows", "shots", 3, needs=("train",)),
    AttributeRule("tools", "Letting the model call the tools", "turns", 8, needs=("tools", "hosted")),
    AttributeRule("reason", "Having the model reason before it answers", "reason", True, needs=("hosted",)),
    AttributeRule(
        "copy", "Copying the most similar train row's answer", "copy_nearest", True, needs=("train",)
    ),
    AttributeRule("shots1", "Showing one similar train row", "shots", 1, needs=("train",)),
    AttributeRule("shots6", "Showing six similar train rows", "shots", 6, needs=("train",)),
    AttributeRule("shots0", "Showing no train rows", "shots", 0),
)


def proposals(findings: Findings, iteration: int) -> Iterator[Proposal]:
    """Every untried change to the best harnesses. One of the user's own design counts as a bare `Solver`."""
    known = {name: _settings(source) for name, source in findings.sources.items()}
    names = findings.names()
    for parent in [row["candidate"] for row in findings.leaderboard[:_PARENTS]]:
        inherited = known.get(parent)
        for rule in (rule for rule in RULES if findings.task.offers.issuperset(rule.needs)):
            settings = _effective((inherited or {}) | {rule.attribute: rule.value})
            if settings in known.values():
                continue
            name = take_name(f"{rule.name}_{iteration}", names)
            known[name] = settings
            where = "" if inherited is not None else ", in a plain Solver,"
            hypothesis = f"{rule.change}{where} will score higher than {parent}."
            yield Proposal(name, parent, hypothesis, _source(settings, hypothesis))


def _effective(settings: Settings) -> Settings:
    if settings.get("copy_nearest"):
        return {"copy_nearest": True}
    return {name: value for name, value in settings.items() if value}


def _settings(source: Source) -> Settings | None:
    """None unless the harness is a `Solver` with nothing but constants of its own."""
    try:
        values = {
            name: ast.literal_eval(getattr(node, "value", node)) for name, node in source.members.items()
        }
    except (ValueError, TypeError):
        return None
    return _effective(values) if list(map(ast.unparse, source.harness.bases)) == ["Solver"] else None


def _source(settings: Settings, hypothesis: str) -> str:
    body = "\n".join(f"{name} = {value!r}" for name, value in sorted(settings.items())) or "pass"
    head = "from meta_harness.harness.solver import Solver\n\n\nclass Harness(Solver):\n"
    return Source(head + textwrap.indent(body, "    ")).describe(hypothesis).text
