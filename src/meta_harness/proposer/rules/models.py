"""Rules for a task with several models: use another one, or ask a cheap one first."""

import re
from collections.abc import Iterator
from contextlib import suppress

from meta_harness.core.config import Config
from meta_harness.inputs.app_files import is_editable
from meta_harness.models.prices import list_price
from meta_harness.proposer import syntax
from meta_harness.proposer.checks.drafts import APP_FOLDER
from meta_harness.proposer.context import ProposerContext
from meta_harness.proposer.rules.findings import Findings, Proposal, take_name
from meta_harness.proposer.rules.source import UNEDITABLE, Source
from meta_harness.records import BASELINE

_PARENTS = 2
_CASCADES = {
    "CentroidCascade": ("cascade", "is not the label whose train rows are closest"),
    "AgreementCascade": ("cascade_twice", "changes when it is asked again"),
}


def _others(config: Config) -> dict[str, bool]:
    """The further models that can answer, cheapest first, and whether each costs no more than `[model]`."""
    prices = {
        name: sum(price)
        for name, model in config.models.items()
        if "embed" not in model.name.lower() and (price := list_price(model))
    }
    own = sum(list_price(config.model) or ())
    return {name: prices[name] <= own for name in sorted(prices, key=prices.__getitem__)}


def _stem(*words: object) -> str:
    return re.sub(r"[^a-z0-9]+", "_", "_".join(str(word)[:30] for word in words).lower())


def _claim(is_cheaper: bool, parent: str) -> str:
    return f"keep the score of {parent} for less" if is_cheaper else f"raise the score of {parent}"


def for_harness(context: ProposerContext, findings: Findings) -> Iterator[Proposal]:
    """Every untried one, on the best harnesses that call only the default model."""
    config, names = context.config, findings.names()
    seen = {source.fingerprint() for source in findings.sources.values()}
    parents = [
        (name, (row["score"], row["calls"]))
        for row in findings.leaderboard
        if row["calls"] and (name := row["candidate"]) in findings.sources
        if "solve_with" not in findings.sources[name].text
    ]
    if not (config.models and parents):
        return
    # A cascade solves twice, which would repeat what a tool does. Free text is seldom the same twice.
    cascades = ["AgreementCascade"] * (config.task.domain != "math" and not config.custom.has_tools)
    if config.task.domain == "classification" and context.sql("from samples where split = 'train' limit 1"):
        cascades.insert(0, "CentroidCascade")
    for at, (parent, result) in enumerate(parents[:_PARENTS]):
        is_tied = any(result == earlier for _, earlier in parents[:at])
        for other, is_cheaper in _others(config).items():
            # What sets a tied parent apart, such as tools, did nothing. Only a dearer model may use it.
            if is_tied and is_cheaper:
                continue
            with suppress(*UNEDITABLE):
                base = findings.sources[parent].subclass("OtherModel")
                for stem, change, source in _variants(base, other, is_cheaper, cascades):
                    if source.fingerprint() not in seen:
                        seen.add(source.fingerprint())
                        hypothesis = f"{change} will {_claim(is_cheaper, parent)}."
                        name = take_name(_stem(stem, other, context.iteration), names)
                        yield Proposal(name, parent, hypothesis, source.describe(hypothesis).text)


def _variants(
    base: Source, other: str, is_cheaper: bool, cascades: list[str]
) -> Iterator[tuple[str, str, Source]]:
    yield "on", f"Calling the model {other} throughout", base.assign("first_model", other)
    first, second = (other, None) if is_cheaper else (None, other)
    for mechanism in cascades:
        stem, doubt = _CASCADES[mechanism]
        change = (
            f"Asking {first or 'the default model'} first, and {second or 'the default model'} only where"
        )
        source = base.graft(mechanism).assign("first_model", first).assign("second_model", second)
        yield stem, f"{change} its answer {doubt},", source


def for_app(context: ProposerContext) -> Iterator[Proposal]:
    """Every untried change of the default model's name, in one file, to another of the same provider."""
    config = context.config
    rows = {
        row["candidate"]: row["version"] for row in context.sql("select candidate, version from candidates")
    }
    if not config.app or config.app.prompt or BASELINE not in rows:
        return
    tree, names = context.tree(rows[BASELINE]), set(rows)
    spellings = "|".join(map(re.escape, config.model.names))
    # A whole string, or a YAML value.
    literal = re.compile(rf"""(?<=["'`])(?:{spellings})(?=["'`])|(?<=: )(?:{spellings})$""", re.MULTILINE)
    for other, is_cheaper in _others(config).items():
        model = config.models[other]
        for path, file in tree.files.items() if model.provider == config.model.provider else ():
            if file.size > syntax.MAX_SOURCE_BYTES or not is_editable(config.app, path):
                continue
            source, count = literal.subn(model.name.replace("\\", r"\\"), tree.text(path) or "")
            changed = tree.changed({path: source.encode()}, executable=[path] * file.executable)
            if count and changed.version not in rows.values():
                hypothesis = f"Calling {model.name} in {path} will {_claim(is_cheaper, BASELINE)}."
                name = take_name(_stem("on", other, context.iteration), names)
                yield Proposal(name, BASELINE, hypothesis, source, APP_FOLDER + path)
