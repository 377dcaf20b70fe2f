import pytest
from click.testing import CliRunner

from meta_harness.cli.results import status
from meta_harness.cli.search import test as command
from meta_harness.errors import InputError
from meta_harness.evaluation.sealed import references
from meta_harness.proposer.folder import ProposerFolder
from meta_harness.serving.labels import Label, add_labels
from meta_harness.workspace import Workspace
from tests.support.contests import contestant, propose
from tests.support.workspaces import Folder, rows, write_rows


@pytest.fixture
def folder(tmp_path, model):
    """A seed that gets every other sample right."""
    folder = Folder(tmp_path / "workspace", model.url, search=6, test=30)
    folder.write("ask", contestant("n % 2"))
    return folder


def verdicts(run, look, columns="candidate, verdict"):
    query = f"select {columns} from verdicts where look_id = ? and split = 'test' order by candidate"
    return run.results.analysis.connection.execute(query, [look.look_id]).fetchall()


def test_verdicts_and_looks(folder, model):
    with folder.open() as run:
        run.evaluate(*run.pending())
        assert run.test()[0].finalists == ()
        for name, right in (("good", "True"), ("bad", "False"), ("close", "n % 2 or n == 0")):
            propose(run, name, right)
        first = run.test(["good", "bad", "close"])[0]
        assert first.number == 1
        judged = [("bad", "worse"), ("close", "cannot tell"), ("good", "better")]
        assert verdicts(run, first) == judged

        calls = len(model.requests)
        again = run.test(["close", "good", "bad"])[0]
        assert (again.number, again.repeated, again.finalists) == (1, True, first.finalists)
        assert (verdicts(run, again), len(model.requests)) == (judged, calls)
        with pytest.raises(InputError, match="against itself"):
            run.test(["good"], against="good")[0]

    shown = CliRunner().invoke(command, ["close"], obj=folder.root, env={"COLUMNS": "200"}).output
    assert "look 2" in shown
    for text in (shown, CliRunner().invoke(status, obj=folder.root, env={"COLUMNS": "200"}).output):
        assert "The 30 test samples have been in 2 looks on average; 0 are fresh." in text
    assert "cannot tell with this many samples, about" in shown
    alphas = folder.sql("select alpha from verdicts order by look, alpha desc")
    assert [alpha for (alpha,) in alphas] == pytest.approx([0.032, 0.004, 0.004, 0.05 / 30])


def test_vetoes(folder):
    write_rows(folder.root / "shifted.csv", rows("shifted", 18))
    folder.configure(
        task={"ood": ["shifted.csv"]}, objective={"constraints": [{"metric": "tokens", "max": 200}]}
    )
    with folder.open() as run:
        propose(run, "brittle", "'shifted' not in query")
        propose(run, "dear", padding=300)
        look = run.test(["brittle", "dear"], against="ask.py")[0]
        brittle, dear = verdicts(run, look, "verdict, veto")
    assert brittle == ("vetoed", "worse on ood:shifted")
    assert dear[0] == "vetoed"
    assert "tokens" in dear[1]


def test_the_winner_is_tested_by_default_out_of_the_proposers_sight(folder):
    with folder.open() as run:
        propose(run, "good")
        for name in run.pending():
            run.evaluate(name)
        assert verdicts(run, run.test()[0]) == [("good", "better")]
        ProposerFolder(run.results)
    shown = b"".join(path.read_bytes() for path in (folder.root / "view").rglob("*") if path.is_file())
    assert b"search ticket" in shown
    assert b"test ticket" not in shown


def test_a_test_that_could_say_nothing_is_refused_and_costs_no_look(folder, model):
    with folder.open() as run, pytest.raises(InputError, match="No seed has a score"):
        run.test()[0]
    write_rows(folder.root / "test.csv", rows("test", 2))
    folder.configure(objective={"metric": "recall:shipping"})
    with folder.open() as run, pytest.raises(InputError, match="No test sample has the label `shipping`"):
        run.test()[0]
    del folder.settings["task"]["test"]
    folder.configure()
    with folder.open() as run, pytest.raises(InputError, match="has no test split"):
        run.test()[0]
    assert folder.sql("from looks") == model.requests == []


def test_the_same_finalists_cost_another_look_only_if_their_results_differ(folder, model):
    def look():
        with folder.open() as run:
            return run.test(["good"], against="ask.py")[0].number

    with folder.open() as run:
        propose(run, "good")
    assert look() == 1
    folder.configure(sandbox={"timeout_s": 99})
    assert (look(), look()) == (1, 1)
    folder.configure(model={"name": "another"})
    model.reply = lambda _: "login"
    assert look() == 2


def test_a_first_night_has_a_thirtieth_and_no_second_chance_by_hand(folder):
    with folder.open() as run:
        propose(run, "good")
        assert run.test(["good"], "ask.py", nightly=True)[1][1]["alpha"] == pytest.approx(0.05 / 30)
        ids, version = (
            [s.sample_id for s in run.results.task.samples("test")],
            run.results.candidate("ask").version,
        )
        assert run.results.analysis.named("earlier_gains", version=version, ids=ids) == [{"gain": 0.5}]
    folder.configure(sandbox={"timeout_s": 99})
    with folder.open() as run:
        assert run.test(["good"], "ask.py")[1][1]["alpha"] == pytest.approx(0.05 / 30)


def test_losses_within_the_margin_do_not_add_up(folder):
    folder.configure(objective={"minimize": "tokens", "margin": 0.7})
    with folder.open() as run:
        for name, right, padding in (
            ("full", "True", 60),
            ("less", "n % 3", 30),
            ("least", "n % 3 and n > 9", 0),
        ):
            propose(run, name, right, padding)
        assert verdicts(run, run.test(["less"], "full")[0]) == [("less", "no worse")]
        [found] = verdicts(run, run.test(["least"], "less")[0], "verdict, veto")
    assert found == ("vetoed", "not shown to be within the margin of the earlier full (100.0%)")
    chain = (("b", "a", 0.03), ("c", "b", -0.01), ("d", "c", -0.01))
    wins = [{"version": new, "incumbent_version": old, "gain": gain} for new, old, gain in chain]
    assert (references("d", wins), references("a", wins)) == (["a", "b"], [])


@pytest.mark.parametrize("has_record", [True, False])
def test_fresh_labels_are_sealed_and_seen_rows_never(folder, has_record):
    with folder.open() as run:
        run.evaluate(*run.pending())
    if not has_record:
        (folder.root / "store/seen.json").unlink()
    moved, *removed, kept = rows("search", 6)
    write_rows(folder.root / "search.csv", [kept])
    write_rows(folder.root / "test.csv", [(moved[0].upper(), moved[1]), *rows("test", 3)])
    add_labels(Workspace(folder.root), [Label(y, x) for x, y in (*removed, *rows("new", 20))], "python")
    with folder.open(labels=True) as run:
        sealed = {sample.input.split()[0] for sample in run.results.task.samples("test")}
        assert "The test split leaves out 1 row " in run.results.task.datasets["main"].notes[-1]
    assert sealed == {"test", "new"}
