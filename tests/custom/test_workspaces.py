import json
import shlex

import pytest
from click.testing import CliRunner

from meta_harness.cli import cli
from meta_harness.domains.custom import ScorerVerdict
from meta_harness.domains.custom.scorers import SCORERS, Scorer
from meta_harness.errors import InputError
from meta_harness.scaffold.examples import create_example
from meta_harness.workspace import Workspace
from tests.support.custom import blocks


def command(*arguments):
    done = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.fixture
def orders(tmp_path, model):
    root = create_example(tmp_path / "orders", "orders", free=True).root
    path = root / "meta-harness.toml"
    settings = path.read_text().replace(
        'provider = "local"', f'provider = "openai"\nbase_url = "{model.url}"'
    )
    path.write_text(settings + 'workers = 1\n[sandbox]\nkind = "local"\n[search]\nseeds = ["look_up"]\n')
    return root


def test_the_tutorial_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *files, (_, _, session) = blocks("custom.md", "Example")
    for name, _, text in files:
        (tmp_path / name).write_text(text)
    exchanges = [part.split("\n", 1) for part in session.split("$ meta-harness ")[1:]]
    assert len(exchanges) == 2
    for line, printed in exchanges:
        assert command(*shlex.split(line)) == printed


def test_a_new_built_in_scorer_is_offered_and_its_recall_can_be_the_objective(tmp_path, monkeypatch):
    scorer = Scorer(lambda *_: ScorerVerdict(0.5, metrics={"recall": 0.25}), "Overlap.", metrics=("recall",))
    monkeypatch.setitem(SCORERS, "overlap", scorer)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("q,a\nsky,blue\ngrass,green\n")
    (tmp_path / "echo.py").write_text(
        "from meta_harness.harness import BaseHarness\n"
        "class Harness(BaseHarness):\n"
        "    def solve(self, query): return {'answer': query}\n"
    )
    made = command("init", "qa", "--search", "rows.csv", "--domain", "custom", "--input", "q", "--label", "a")
    assert '"overlap"' in made
    path = tmp_path / "qa" / "meta-harness.toml"
    settings = path.read_text().replace('scorer = "exact"', 'scorer = "overlap"')
    path.write_text(settings + '[objective]\nmetric = "recall"\n[sandbox]\nkind = "local"\n')
    assert Workspace("qa").evaluate(tmp_path / "echo.py").score == 0.25


def test_a_keyless_iteration_on_the_example(orders, model):
    model.reply = lambda prompt: "escalate" if '"price": 720' in prompt else "deny"
    with Workspace(orders).open() as run:
        for name in run.pending():
            run.evaluate(name)
        assert run.propose(run.analyze(), 1, 1) == ["shots3_1", "tools_1"]
        assert run.results.analysis.rows("select score from leaderboard") == [{"score": 0.3}]
    assert all("get_policy: Apply the first rule" in prompt for prompt in model.prompts)
    view = "".join(path.read_text() for path in (orders / "view").rglob("*.*") if path.suffix != ".parquet")
    assert "the price is over the limit" in view and "The rules for claims about" in view
    assert "WINDOW_DAYS" not in view


def test_the_tool_loop_tells_the_model_of_a_refusal(orders, model):
    call = [{"name": "get_order", "arguments": {"order_id": "none"}}]
    model.reply = lambda prompt: "deny" if "Error: There is no order none." in prompt else call
    with Workspace(orders).open() as run:
        run.loop.wait(run.evaluator.evaluate(run.results.resolve("tool_loop")))
        assert run.results.analysis.rows("select score, calls from leaderboard") == [
            {"score": 0.25, "calls": 2}
        ]
        groups = run.results.analysis.rows(
            "select signature from failure_groups where cause = 'tool_refused'"
        )
    assert groups == [{"signature": "get_order: tool_error"}]


def test_the_example_overwrites_nothing(tmp_path):
    (tmp_path / "review.py").write_text("mine")
    with pytest.raises(InputError, match=r"review\.py"):
        create_example(tmp_path, "orders", free=True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("review.py", "mine")]


@pytest.mark.parametrize("label", [None, "answer"])
def test_init_keeps_every_column_and_needs_no_label(tmp_path, label):
    rows = [{"ask": f"case {n}", "tier": "007", **({label: {"n": n}} if label else {})} for n in range(20)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    command("init", tmp_path / "w", "--domain", "custom", "--data", tmp_path / "rows.json", "--input", "ask")
    assert Workspace(tmp_path / "w").config.task.label == label
    kept = [
        json.loads(line) for path in tmp_path.glob("w/splits/*") for line in path.read_text().splitlines()
    ]
    assert sorted(row["ask"] for row in kept) == sorted(row["ask"] for row in rows)
    assert all(row["tier"] == "007" and row.keys() == rows[0].keys() for row in kept)


def test_blank_rows_and_repeated_headers_are_no_samples(tmp_path):
    (tmp_path / "s.csv").write_text("Title\n\nask,note\na,\n,\nask,note\nb,x\n")
    (tmp_path / "meta-harness.toml").write_text(
        '[task]\ndomain = "custom"\nsearch = "s.csv"\ninput = "ask"\n[custom]\nscorer = "judge"\nrubric = "x"'
    )
    samples = Workspace(tmp_path).load()[0].datasets["main"].splits["search"]
    assert [(sample.input, sample.targets) for sample in samples] == [("a", ()), ("b", ())]
