"""Rules for math. Each sets one attribute of a `MathSolver`, in answer to a cause of failure."""

from collections.abc import Iterator

from meta_harness.harness.math_solver import MathSolver
from meta_harness.proposer.rules.findings import AttributeRule, Findings, Proposal, take_name
from meta_harness.proposer.rules.source import UNEDITABLE

_PARENTS = 3
_UNANSWERED = ("cut_off", "no_answer")
_WRONG = ("wrong_answer",)
_BRIEF = "Solve the last problem in a few short lines, and end with the final answer in \\boxed{}."
_CHECKED = "Solve the last problem step by step, check it, and end with the final answer in \\boxed{}."
_RETRIEVAL = ("retrieval",)
RULES = (
    AttributeRule("guess", "Taking the last number when no answer is stated", "guesses", True, _UNANSWERED),
    AttributeRule("conclude", "Asking again when no answer is stated", "concludes", True, _UNANSWERED),
    AttributeRule("brief", "Asking for a short solution", "instruction", _BRIEF, ("cut_off",)),
    AttributeRule(
        "short_shots",
        "Shortening the solutions shown",
        "solution_chars",
        400,
        ("cut_off", "crash"),
        _RETRIEVAL,
    ),
    AttributeRule(
        "one_shot", "Showing only the first solved problem", "shots", 1, (*_WRONG, "crash"), _RETRIEVAL
    ),
    AttributeRule("check", "Asking for a check of the result", "instruction", _CHECKED, _WRONG),
    AttributeRule("more_shots", "Showing up to five solved problems", "shots", 5, _WRONG, _RETRIEVAL),
    AttributeRule("vote", "Taking the commonest of three answers", "votes", 3, _WRONG),
)


def proposals(findings: Findings, iteration: int) -> Iterator[Proposal]:
    """Every idea that is left: the best parent first, and for each its largest failure group first."""
    sources, names = findings.sources, findings.names()
    seen = {source.fingerprint() for source in sources.values()}
    ranked = [row["candidate"] for row in findings.leaderboard if row["candidate"] in sources]
    for parent in [name for name in ranked if sources[name].extends(MathSolver.__name__)][:_PARENTS]:
        for rule, claim in _ideas(findings, parent, "retrieve" in sources[parent].members):
            hypothesis = f"{rule.change} will {claim}."
            try:
                child = sources[parent].assign(rule.attribute, rule.value).describe(hypothesis)
            except UNEDITABLE:
                continue
            if child.fingerprint() not in seen:
                seen.add(child.fingerprint())
                yield Proposal(take_name(f"{rule.name}_{iteration}", names), parent, hypothesis, child.text)


def _ideas(findings: Findings, parent: str, retrieves: bool) -> Iterator[tuple[AttributeRule, str]]:
    rules = [rule for rule in RULES if retrieves or not rule.needs]
    for cause, claim in findings.claims(parent):
        yield from ((rule, claim) for rule in rules if cause is None or cause in rule.causes)
