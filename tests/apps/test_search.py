"""Proposals for an app: what the proposer sees, what it may change, and what `rules` writes."""

import json
import os
import shutil

import pytest

from meta_harness.core.config.search import LimitsConfig
from meta_harness.errors import InputError
from meta_harness.proposer import iteration
from meta_harness.proposer.checks.leakage import Leakage
from meta_harness.proposer.checks.source import source_problems
from meta_harness.proposer.rules.app import HEADING
from meta_harness.records import Tree
from tests.proposer.test_checks import samples
from tests.proposer.test_trees import propose
from tests.support.apps import FILES
from tests.support.workspaces import LABELS, WORDS, oracle, write_rows

PROMPT = "prompts/triage.txt"
CHECK = "from bot.triage import PROMPT\nassert 'team' in PROMPT, 'the prompt must name the team'\n"
ROW = {"plan": "gold", "message": "The courier left\nmy parcel in the rain"}
TRAIN = "The invoice for March shows the wrong address"
TREE = Tree().changed(
    {
        "tools.py": b'import requests\ndef look_up(order):\n    """Finds it."""\n',
        "new.py": b"type Label = str  # newer than 3.11\n",
        "run.js": b"const text = `a // b`;\n",
        "p.yaml": b"system: |\n  Route it.\n",
        "p.txt": b"Route it.\n",
    }
)


@pytest.mark.parametrize(
    ("path", "old", "new", "problem"),
    [
        ("tools.py", "import requests", "# Why.\nimport  requests", "No change in logic"),
        ("run.js", "const", "/* Why. */ const", "No change in logic"),
        ("p.yaml", "system", "# Why.\nsystem", "No change in logic"),
        ("tools.py", "Finds it.", "Finds an order.", ""),
        ("tools.py", "order", "order_id", ""),
        ("tools.py", "requests", "requests, graphlib", ""),
        ("tools.py", "requests", "requests, socket", "imports `socket`"),
        ("tools.py", "def ", "def (", "not valid Python"),
        ("new.py", "str", "int", ""),
        ("run.js", "// b", "// c", ""),
        ("p.yaml", "Route", "# Route", ""),
        ("p.txt", "it.", f"it.\nInput: {TRAIN}\nAnswer: billing", ""),
        ("p.txt", "it.", f"it.\nInput: {ROW['message']}\nAnswer: shipping", "holds the input of 1 search"),
        ("run.js", "a //", ROW["message"], "holds the input of 1 search"),
    ],
)
def test_static_checks(path, old, new, problem):
    search = samples("search", [(json.dumps(ROW), "shipping")])
    found = source_problems(
        TREE.changed({path: TREE.text(path).replace(old, new).encode()}),
        "baseline",
        shown={"baseline": TREE},
        unshown={},
        limits=LimitsConfig(python="3.8", banned_imports=("requests", "socket")),
        leakage=Leakage(search, samples("train", [(TRAIN, "billing")]), LABELS),
        is_app=True,
    )
    assert problem in found[0] if problem else not found


def test_proposals_change_only_what_is_editable_and_pass_the_check(app):
    app.edit({"harness.py": "OWN = 1\n", "bot/old.py": "", "tests/check.py": CHECK, ".editorconfig": "a"})
    (app.app / "harness.py").chmod(0o755)
    app.configure(app={"check": ["python", "tests/check.py"]}, search={"candidates": 3})
    app.baseline()
    with app.open() as run:
        context = iteration.open_context(run.evaluator)
        view, reworded = context.folder, {f"app/{PROMPT}": "Name the team.\n"}
        assert sorted(os.listdir(view / "candidates/baseline")) == ["app", "score.json", "trajectory"]
        assert "`bot.triage:classify`" in context.instructions and "tests/check.py" in context.instructions
        assert "harness" not in context.instructions.lower()
        shutil.copytree(view / "candidates/baseline", view / "proposals/whole")
        (view / "proposals/whole/app/bot/old.py").unlink()
        own = {"app/harness.py": '"""Ours."""\nOWN = 1\n', "app/bot/new.py": "", "app/bot/__pycache__/a": ""}
        propose(view, "whole", reworded | own, None, deleted=["bot/old.py"])
        refused = {
            "breaks": ({f"app/{PROMPT}": "Answer.\n"}, [], "the prompt must name the team"),
            "cheats": ({"app/tests/check.py": ""}, [], "Not editable: tests/check.py"),
            "drops": (reworded, ["tests"], "Not editable: tests/check.py"),
            "hidden": (reworded | {"app/.env": "A=1"}, [], "Not editable: .env"),
            "installs": ({"app/requirements.txt": "rich"}, [], "Not editable: requirements.txt"),
            "stray": ({"harness.py": "OWN = 2"}, [], "harness.py is outside app/"),
        }
        for name, (files, deleted, _) in refused.items():
            propose(view, name, files, "baseline", deleted=deleted)
        propose(view, "orphan", reworded, "basline")
        sample = run.results.task.samples("search")[0]
        assert "ok, score 1" in run.loop.wait(context.try_draft("whole", [sample.sample_id]))
        assert '+"""Ours."""' in context.diff("whole")
        result = run.loop.wait(iteration.submit(run.evaluator))
        assert result.candidates == ("whole",) and "`parent` names no folder" in result.rejected["orphan"]
        assert all(reason in result.rejected[name] for name, (_, _, reason) in refused.items())
        whole, baseline = (run.results.candidate(name) for name in ("whole", "baseline"))
        assert whole.parent == "baseline" and whole.tree.files["harness.py"].executable
        assert whole.tree.differences(baseline.tree) == ["bot/new.py", "bot/old.py", "harness.py", PROMPT]
        run.analyze()
    shown = [view / "candidates" / name / "app/bot/client.py" for name in ("whole", "baseline")]
    assert shown[0].samefile(shown[1])


def test_a_check_that_the_app_itself_fails_stops_a_search_before_any_call(app, model):
    app.configure(app={"check": ["python", "-c", "raise SystemExit('no database')"]})
    with app.open() as run:
        with pytest.raises(InputError, match=r"(?s)as it stands fails.*no database"):
            run.plan(1).check()
        assert not model.requests
        propose(run.analyze().path, "next", {f"app/{PROMPT}": "Name the team.\n"}, "baseline")
        with pytest.raises(InputError, match="as it stands fails"):
            run.loop.wait(iteration.submit(run.evaluator))
    assert app.sql("select candidate from candidates") == [("baseline",)]


def iterate(app, count):
    with app.open() as run:
        run.evaluate_pending()
        for _ in range(count):
            number = run.begin_single_iteration(run.evaluate_pending)
            run.propose(run.analyze(), number, number)
            run.evaluate_pending()


def learner(prompt):
    """Knows `billing` alone until it is shown an example, and is wordy until it is told the labels."""
    label = oracle(prompt)
    label = label if f"Answer: {label}" in prompt else "billing"
    return label if "exactly one of these" in prompt else f"I would say {label}, I think"


@pytest.mark.parametrize("lone", [False, True])
def test_rules_add_labels_and_then_train_examples_for_the_mistakes(app, model, lone):
    model.reply = learner
    template = "Say which team should answer this ticket.\n\nTicket: {text}\n"
    app.edit(
        {
            PROMPT: template,
            "bot/triage.py": FILES["bot/triage.py"].replace("PROMPT, text", "'', PROMPT.format(text=text)"),
        }
    )
    write_rows(app.root / "train.csv", [(f"A {{odd}} $5 {WORDS[label]}", label) for label in LABELS])
    if lone:
        app.settings["app"] = {"root": "../bot", "prompt": PROMPT}
    app.configure(proposer={"kind": "rules"}, search={"candidates": 1})
    iterate(app, 2)
    assert app.sql("select candidate, round(score, 2) from leaderboard order by serial") == [
        ("baseline", 0),
        ("labels_1", 0.33),
        ("examples_2", 1),
    ]
    with app.open() as run:
        best = run.results.candidate("examples_2").tree.text(PROMPT)
    assert best.startswith("Say which") and best.endswith("\n\nTicket: {text}\n") and "search" not in best

    # Once the user has taken the change, the search goes on from their app, in the same list of examples.
    app.edit({PROMPT: best.replace("Say", "Tell me")})
    iterate(app, 1)
    with app.open() as run:
        [row] = run.results.analysis.rows("select candidate, parent_ref from candidates where iteration = 3")
        last = run.results.candidate(row["candidate"]).tree.text(PROMPT)
    assert row["parent_ref"] == "baseline" and last.startswith("Tell me")
    assert (last.count(HEADING), last.count("Input:"), last.count("exactly one of")) == (1, 3, 1)
