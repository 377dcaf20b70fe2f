"""`gate`, on a repository that holds its own workspace, as in CI."""

import json

import pytest
from click.testing import CliRunner

from meta_harness.cli import cli
from meta_harness.errors import InputError
from meta_harness.store.layout import Layout, writer_lock
from meta_harness.workspace import Workspace
from tests.support.apps import AppFolder
from tests.support.workspaces import oracle

PROMPT = "prompts/triage.txt"


def gate(app, *options, **variables):
    arguments = ["-C", str(app.root), "gate", "--base", "HEAD", *options]
    return CliRunner().invoke(
        cli, arguments, env={"GITHUB_STEP_SUMMARY": None} | variables, catch_exceptions=False
    )


def test_a_worse_edit_fails_and_only_calls_are_stored(app, model, tmp_path):
    app.root = app.root.rename(app.app / "evals")
    app.configure(app={"root": ".."})
    app.commit()
    app.baseline()
    stored = " union all ".join(
        f"select count(*) from {view}" for view in ("versions", "stored_trials", "looks")
    )
    before, paid = app.sql(stored), len(model.prompts)
    model.reply = lambda prompt: "<b>|`x`" if "Guess" in prompt else oracle(prompt)
    app.edit({PROMPT: "Guess.\n"})
    summary = tmp_path / "summary.md"
    summary.write_text("An earlier step.\n")

    done = gate(app, GITHUB_STEP_SUMMARY=str(summary))
    assert done.exit_code == 1
    assert summary.read_text() == f"An earlier step.\n{done.stdout}\n"
    for part in (
        "gate: failed",
        "| `accuracy` | 100.0% | 0.0% |",
        f"Changed: `{PROMPT}`.",
        "Broken: 12 of 12",
    ):
        assert part in done.stdout
    assert "now `` <b>|`x` ``" in done.stdout
    assert len(model.prompts) == paid + 12
    with writer_lock(Layout(app.root)):  # A running search is no obstacle.
        assert json.loads(gate(app, "--json").stdout)["failures"] == ["It is worse in `accuracy`."]
    assert len(model.prompts) == paid + 12
    assert app.sql(stored) == before


def test_a_crash_fails_on_any_split_and_an_outside_fault_is_no_verdict(tmp_path, model):
    app = AppFolder(tmp_path, model.url, search=3)
    app.edit({"bot/client.py": "raise KeyError('oops')\n"})
    done = gate(app)
    assert (done.exit_code, "does not run" in done.stdout, "oops" in done.stdout) == (1, True, True)
    app.commit()
    app.git("checkout", "HEAD^", "--", ".")
    done = gate(app)
    assert (done.exit_code, "The base does not run" in done.stdout) == (0, True)

    app.edit({PROMPT: "Not cached.\n"})
    model.reply = lambda _: 401
    done = gate(app)
    assert (done.exit_code, done.stdout, "no verdict" in done.stderr) == (3, "", True)
    with pytest.raises(InputError, match="no commit"):
        Workspace(app.root).gate("nowhere")


def test_noise_passes_and_a_constraint_that_stays_broken_does_not(app, model):
    asked = set()

    def unlucky_at_first(prompt):
        first = prompt not in asked
        asked.add(prompt)
        return "login" if first and "Please" in prompt and "ticket 0" in prompt else oracle(prompt)

    model.reply = unlucky_at_first
    app.configure(objective={"constraints": [{"metric": "recall:billing", "max_drop": 0.1}]})
    app.edit({PROMPT: "Please say which team should answer this ticket.\n"})
    found = Workspace(app.root).gate("HEAD")
    assert (found.passed, found.score) == (True, pytest.approx(11 / 12))
    assert "`recall:billing` was beyond its bound, but not when it ran again." in found.markdown

    model.reply = lambda prompt: "login" if "ticket 0" in prompt else oracle(prompt)
    app.edit({PROMPT: "Say which team.\n"})
    paid = len(model.prompts)
    assert Workspace(app.root).gate("HEAD").failures == [
        "It breaks a constraint: `recall:billing` is 0.75 (max_drop 0.1)."
    ]
    assert len(model.prompts) == paid + 24  # A second run that repeats the first settles it.
