"""Harnesses of a chosen skill and cost, for races and sealed tests."""

from meta_harness.records import Candidate, Tree
from tests.support.workspaces import harness


def contestant(right="True", padding=0):
    """A class body that asks the model, and spoils the answer unless `right` holds of `n` and `query`."""
    return f"""
    def solve(self, query):
        n = int(query.split()[2])
        label = self.model("please " * {padding} + query)
        return {{"label": label if {right} else "billing" if label == "login" else "login"}}
    """


def propose(run, name, right="True", padding=0):
    """Registers a contestant as a proposal that descends from the seed."""
    candidate = Candidate(
        name, Tree.of(harness(contestant(right, padding))), parent="ask", origin="rules", iteration=1
    )
    run.results.register([(candidate, None)])
    return candidate
