import pytest

from meta_harness.errors import InputError
from meta_harness.proposer import iteration
from meta_harness.store.login import password


def test_a_command_proposer_is_handed_no_secret_of_the_servers(folder, monkeypatch):
    monkeypatch.setenv("LOGIN", "other")
    monkeypatch.setenv("META_HARNESS_TOKEN", "a-token-of-my-own")
    folder.configure(proposer={"kind": "command", "command": ["true"], "env": ["LOGIN"]})
    with folder.open() as run:
        iteration.prepare(run.evaluator)
        for secret in f"admin:{password(run.project.layout)}", "a-token-of-my-own":
            monkeypatch.setenv("LOGIN", secret)
            with pytest.raises(InputError, match="names LOGIN"):
                iteration.prepare(run.evaluator)
            with pytest.raises(InputError, match="names LOGIN"):
                run.loop.wait(iteration.propose(run.evaluator, run.analyze(), 1, 1))
