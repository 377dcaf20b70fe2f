"""The support agent that ships as an example."""

import sys
import tomllib

import tomli_w

from meta_harness.inputs.datasets.split import Sizes
from meta_harness.scaffold.examples import create_example
from meta_harness.workspace import Workspace

LOOK_UP = {"name": "get_order", "arguments": {"order_id": "1001"}}


def agent(prompt):
    """Looks an order up before it answers."""
    return "cancel" if "packing" in prompt.rpartition("Customer:")[2] else [LOOK_UP]


def test_it_uses_its_tools_and_a_rules_proposal_passes_its_tests(tmp_path, model):
    model.reply = agent
    create_example(tmp_path, "support", free=True, sizes=Sizes(search=6, test=6))
    settings = tomllib.loads((file := tmp_path / "meta-harness.toml").read_text())
    settings["app"]["python"] = sys.executable
    settings["app"]["env"] = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    settings["model"] = {"provider": "openai", "name": "gpt-4.1-mini", "base_url": model.url}
    file.write_text(tomli_w.dumps(settings | {"search": {"candidates": 1}, "sandbox": {"kind": "local"}}))
    with Workspace(tmp_path).open() as run:
        run.evaluate_pending()
        assert run.results.analysis.rows("select distinct prediction, calls from trials") == [
            {"prediction": "cancel", "calls": 2}
        ]
        assert run.propose(run.analyze(), 1, 1) == ["examples_1"]
        before, after = (run.results.candidate(name).tree for name in ("baseline", "examples_1"))
    assert after.differences(before) == ["support_agent/prompts/system.md"]
