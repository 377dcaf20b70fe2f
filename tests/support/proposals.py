"""Scripted proposers, and histories that are written straight into a store."""

import json

import pytest

from meta_harness.proposer.base import load_proposer
from meta_harness.proposer.rules import RulesProposer
from meta_harness.records import Candidate, Grade, Step, Tree, Trial
from meta_harness.store.trials import TrialWriter
from tests.support.workspaces import harness


def asking(suffix):
    """A working harness that differs from the others by its prompt."""
    return harness(f'def solve(self, query):\n    return {{"label": self.model(query + {suffix!r})}}')


def write_proposal(view, name, source, parent="ask", **fields):
    folder = view / "proposals" / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "harness.py").write_text(source)
    (folder / "proposal.json").write_text(
        json.dumps({"parent": parent, "hypothesis": f"why {name}", **fields})
    )
    return folder


async def run_proposer(context):
    """Runs the configured proposer as an iteration does."""
    proposer = load_proposer(context.root, context.config)
    proposer.check()
    await proposer.propose(context)


def store_history(run, name, right=lambda number: True, *, split="search", limit=None, **fields):
    """Registers a candidate if it is new, with scripted trials: `right` says which samples it solves."""
    candidate = Candidate(name, **{"tree": Tree.of(asking(name)), "origin": "rules", **fields})
    if not run.results.analysis.rows("from versions where candidate = ?", [name]):
        run.results.register([(candidate, None)])
    writer = TrialWriter(run.results.store, candidate, run.results.task.scope.setups)
    labels = run.results.task.datasets["main"].labels
    for number, sample in enumerate(run.results.task.samples(split)[:limit]):
        answer = sample.target if right(number) else labels[labels.index(sample.target) - 1]
        prompt = f"Label this, says {name}: {sample.input}"
        steps = [Step("build_context", sample.input, prompt), Step("model", prompt, answer, 0.1, 20, 2)]
        writer.add(Trial(sample, 0, Grade("ok", float(right(number)), answer, (answer,)), steps, None, 0, 0))
    writer.flush()
    return candidate


@pytest.fixture
def scripted_proposer(monkeypatch):
    """Call with an async function of the context, which then stands in for the `rules` proposer."""

    def install(propose):
        monkeypatch.setattr(RulesProposer, "check", lambda _: None)
        monkeypatch.setattr(RulesProposer, "propose", staticmethod(propose))

    return install
