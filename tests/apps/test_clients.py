"""One contract for each client library: a small app, unchanged, in real trials against a loopback provider.

The models `chat`, `responses` and `messages` each take one format, so other formats are translated for them.
"""

import os
from pathlib import Path

import pytest

from tests.support.apps import AppFolder
from tests.support.workspaces import oracle

APPS = Path(__file__).parent / "clients"
SAMPLES = 2
CALLS = {
    "with_anthropic.py": 12,
    "with_dspy.py": 4,
    "with_langgraph.py": 20,
    "with_litellm.py": 16,
    "with_node.js": 9,
    "with_openai.py": 25,
    "with_pydantic_ai.py": 16,
    "with_workers.py": 5,
}


@pytest.fixture
def clients(missing):
    if not (folder := os.environ.get("META_HARNESS_CLIENTS")):
        missing("The client libraries are absent: run `source .ci/clients`")
    return Path(folder)


def reply(prompt):
    """Answers DSPy in its own form, and any other app once it has run the tool."""
    if "<team>" in prompt:
        return f"<team>{oracle(prompt)}</team>"
    return oracle(prompt) if "found it" in prompt else [{"name": "look_up", "arguments": {"key": "it"}}]


@pytest.mark.parametrize("name", CALLS)
def test_each_call_is_answered_charged_and_traced_in_its_own_trial(name, clients, tmp_path, model):
    model.reply = reply
    files = {name: (APPS / name).read_text()}
    if name.endswith(".js"):
        files |= {"package.json": (APPS / "package.json").read_text(), ".gitignore": "node_modules"}
    app = AppFolder(tmp_path, model.url, files, search=SAMPLES)
    if name.endswith(".js"):
        (app.app / "node_modules").symlink_to(clients / "node_modules")
        app.settings["app"] = {"root": "../bot", "command": ["node", name]}
    else:
        app.configure(app={"entry": f"{Path(name).stem}:run", "python": str(clients / "venv/bin/python")})
    endpoint = {
        "provider": "openai",
        "base_url": model.url,
        "outage_s": 2,
        "price": {"input": 1, "output": 2},
    }
    app.configure(
        model=endpoint | {"name": "chat"},
        models={
            "responses": endpoint | {"name": "responses", "api": "responses"},
            "messages": endpoint | {"name": "messages", "provider": "anthropic"},
        },
        sandbox={"timeout_s": 120},
    )

    score = app.baseline()["score"]
    assert score == 1, app.sql("select output from steps where kind in ('traceback', 'stderr')")
    traced = app.sql(
        """
        select count(*), bool_and(contains(step.input, sample.input) and step.cost_usd > 0)
        from steps as step join samples as sample using (sample_id)
        where step.kind = 'model' group by step.trial_id
        """
    )
    assert traced == [(CALLS[name], True)] * SAMPLES
    [(spent,)] = app.sql("select sum(cost_usd) from spend")
    assert [(pytest.approx(spent),)] == app.sql("select sum(cost_usd) from steps where not cached")
    assert len(model.requests) >= CALLS[name] * SAMPLES
