"""The rule-based proposer: free, keyless, and the control that an agent should beat. It calls no model."""

import asyncio
import json
from collections import defaultdict
from itertools import islice
from typing import TYPE_CHECKING

from meta_harness.core.config import Config
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.proposer.rules import classification, custom, math
from meta_harness.proposer.rules.findings import Findings, Traits
from meta_harness.records import Step

if TYPE_CHECKING:
    from meta_harness.proposer.workbench import Workbench

_PLANS = {"classification": classification.proposals, "math": math.proposals, "custom": custom.proposals}
"""Each domain's ideas, from the findings and the number of the iteration."""


def prepare(config: Config) -> None:
    """Refuses a domain without rules, before its seeds are paid for."""
    if config.task.domain not in _PLANS:
        raise InputError(
            f"The rules proposer has no rules for the {config.task.domain} domain. "
            'Set [proposer] kind to "claude" or "command".'
        )


async def propose(bench: "Workbench") -> None:
    """Writes up to `search.candidates` proposals, and none when no rule is left to try."""
    prepare(bench.config)
    proposals = _PLANS[bench.config.task.domain](_findings(bench, await _traits(bench)), bench.iteration)
    for proposal in islice(proposals, bench.config.search.candidates):
        folder = bench.view / "proposals" / proposal.name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "harness.py").write_text(proposal.source, encoding="utf-8")
        details = {"parent": proposal.parent, "hypothesis": proposal.hypothesis}
        (folder / "proposal.json").write_text(json.dumps(details), encoding="utf-8")
        bench.record(Step("rule", proposal.name, proposal.hypothesis))


async def _traits(bench: "Workbench") -> Traits:
    if bench.config.task.domain == "classification":
        return Traits(bench.multi_label, await _can_embed(bench), not bench.config.corpus.files)
    present = {
        "tools": bench.config.custom.tools,
        "hosted": bench.config.model.provider != "local",
        "train": bench.sql("select 1 from samples where split = 'train' and target <> '' limit 1"),
    }
    return Traits(offers=frozenset(name for name, found in present.items() if found))


async def _can_embed(bench: "Workbench") -> bool:
    from meta_harness.inputs.corpus.embedding import Embedder

    try:
        await asyncio.to_thread(Embedder(bench.root, bench.config.corpus.embedding_model).embed, [""])
    except MetaHarnessError as error:
        # A candidate that needs the model could never be scored, and would stop every later search.
        bench.record(Step("rule", "left out the rules that use embeddings", str(error)))
        return False
    return True


def _findings(bench: "Workbench", task: Traits) -> Findings:
    candidates = bench.sql("select candidate, parent, source, status from candidates order by serial")
    leaderboard = bench.sql(
        "select candidate, calls from leaderboard order by feasible desc, score desc, tokens, serial"
    )
    if not bench.config.proposer.sees_summaries:
        return Findings(candidates, leaderboard, None, task)
    failures: dict[str, dict[str, int]] = defaultdict(dict)
    for row in bench.sql(
        "select candidate, cause, sum(n) as n from failure_groups group by candidate, cause"
    ):
        failures[row["candidate"]][row["cause"]] = int(row["n"])
    return Findings(candidates, leaderboard, failures, task)
