"""`demo` hands the search only workspaces that are free. The search itself is tested in tests/flows."""

import pytest
from click.testing import CliRunner

from meta_harness.cli import cli
from meta_harness.core.config import load_config


def test_a_key_in_the_environment_is_ignored(tmp_path, monkeypatch):
    searched = []
    monkeypatch.setattr(
        "meta_harness.cli.search._search", lambda root, *_: searched.append(load_config(root))
    )
    keys = {"ANTHROPIC_API_KEY": "made-up", "OPENAI_API_KEY": "made-up"}
    for _ in "new", "resumed":
        CliRunner().invoke(cli, ["-C", str(tmp_path), "demo"], env=keys, catch_exceptions=False)
    assert [(config.model.provider, config.proposer.kind) for config in searched] == [("local", "rules")] * 2


@pytest.mark.parametrize("paying", ["model", "proposer"])
def test_a_workspace_that_could_spend_is_refused(folder, model, paying):
    if paying == "proposer":
        folder.settings["model"] = {"provider": "local"}
        folder.configure(
            proposer={"kind": "claude", "base_url": model.anthropic_url, "api_key_env": "MY_KEY"}
        )
    done = folder.invoke("demo", ".", env={"MY_KEY": "made-up"}, status=2)
    assert "may spend money" in done.stderr
    assert not model.requests
