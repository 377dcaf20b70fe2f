import os

import pytest

from meta_harness.errors import BudgetExhaustedError, ProposerError, ProviderRefusedError, RequestError
from meta_harness.evaluation.evaluator import Evaluator
from meta_harness.proposer import iteration
from meta_harness.proposer.checks import smoke
from meta_harness.proposer.checks.predicate import predicate_problems
from meta_harness.proposer.iteration import open_context, propose
from meta_harness.records import Candidate, Step, Tree
from tests.support.proposals import asking, store_history, write_proposal
from tests.support.workspaces import harness, rows, write_rows


class Killed(BaseException):
    """Ends the work where it stands: nothing that we wrote catches it."""


@pytest.fixture
def seeded(folder):
    with folder.open() as run:
        store_history(run, "ask", origin="seed")
    return folder


def turn(folder, number=1):
    with folder.open() as run:
        return run.loop.wait(propose(run.evaluator, run.analyze(), number, 3))


def test_an_iteration_stores_accepted_and_rejected_proposals(seeded, scripted_proposer):
    async def write(context):
        write_proposal(context.folder, "a_crash", harness("def solve(self, query):\n    return {}[query]"))
        write_proposal(context.folder, "a_same", asking("ask") + "# new")
        write_proposal(context.folder, "ask", asking("one"))
        write_proposal(context.folder, "b_twin", asking("one"))
        (write_proposal(context.folder, "c sloppy", asking("two")) / "proposal.json").unlink()
        write_proposal(context.folder, "d_extra", asking("three"))
        (context.folder / "notes.md").write_text("lesson")
        context.checkpoint.write_text("conversation")
        context.record(Step("text", output="done \ud800"))

    scripted_proposer(write)
    result = turn(seeded)
    assert (result.status, result.candidates, result.error) == ("proposed", ("ask-2", "c_sloppy"), None)
    expected = {"a_crash": "KeyError", "a_same": "No change", "b_twin": "duplicate", "d_extra": "at most 2"}
    assert result.rejected.keys() == expected.keys()
    assert all(words in result.rejected[name] for name, words in expected.items())
    pending = "select candidate, parent, origin, iteration from candidates where status = 'pending'"
    assert seeded.sql(pending) == [("ask-2", "ask", "rules", 1), ("c_sloppy", None, "rules", 1)]
    assert seeded.sql("select distinct candidate from trials") == [("ask",)]
    assert seeded.sql("select accepted, rejected, target from iterations") == [(2, 4, 3)]
    assert seeded.sql("select kind, output from proposer_steps") == [("text", "done ?"), ("notes", "lesson")]
    view = seeded.root / "view"
    assert os.listdir(view / "proposals") == []
    (view / "notes.md").unlink()
    with seeded.open() as run:
        assert not open_context(run.evaluator).checkpoint.exists()
    assert (view / "notes.md").read_text() == "lesson"


@pytest.mark.parametrize("error", [ProposerError("it broke"), BudgetExhaustedError("it broke", "iteration")])
def test_a_failed_proposer_keeps_what_it_finished(seeded, scripted_proposer, error):
    async def fail(context):
        write_proposal(context.folder, "whole", asking("one"))
        (write_proposal(context.folder, "cut", asking("two")) / "proposal.json").unlink()
        raise error

    scripted_proposer(fail)
    result = turn(seeded)
    assert (result.status, result.error, result.candidates) == ("failed", "it broke", ("whole",))
    assert "Unfinished" in result.rejected["cut"]


def test_another_error_propagates_and_the_next_run_goes_on_from_the_drafts(seeded, scripted_proposer):
    async def stop(context):
        write_proposal(context.folder, "paid", asking("one"))
        context.record(Step("text", output="thought"))
        raise BudgetExhaustedError("no money")

    async def idle(context):
        pass

    scripted_proposer(stop)
    with pytest.raises(BudgetExhaustedError):
        turn(seeded)
    assert seeded.sql("from iterations") == []
    assert seeded.sql("select output from proposer_steps") == [("thought",)]
    scripted_proposer(idle)
    assert turn(seeded).candidates == ("paid",)
    assert turn(seeded, 2).status == "empty"


def test_a_provider_failure_in_the_smoke_run_rejects_nothing(seeded, scripted_proposer, monkeypatch):
    async def write(context):
        calls.append(1)
        write_proposal(context.folder, "fine", asking("one"))

    async def refuse(*_):
        raise ProviderRefusedError("bad key")

    calls = []
    scripted_proposer(write)
    with monkeypatch.context() as patch, pytest.raises(ProviderRefusedError):
        patch.setattr(Evaluator, "try_samples", refuse)
        turn(seeded)
    assert (turn(seeded).candidates, calls) == (("fine",), [1])


@pytest.mark.parametrize(
    "moment", ["proposer", "Journal.save", "Checker.judge", "Results.register", "_close", "remove"]
)
def test_a_killed_iteration_ends_as_an_unbroken_one(seeded, scripted_proposer, monkeypatch, moment):
    async def write(context):
        notes = context.folder / "notes.md"
        notes.write_text(notes.read_text() + "lesson;")
        with (context.folder / "count").open("a") as file:
            file.write("x")
        name = (
            f"idea_{len(os.listdir(context.folder / 'proposals'))}_{(context.folder / 'count').read_text()}"
        )
        folder = write_proposal(context.folder, name, asking(notes.read_text()))
        if moment == "proposer" and not killed:
            (folder / "harness.py").write_text("half = 1")
            die()
        finished.append(1)

    def die(*_, **__):
        killed.append(1)
        raise Killed

    killed, finished = [], []
    scripted_proposer(write)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        owners = {"Checker": "checks.checker", "Journal": "journal"}
        if moment != "proposer":
            patch.setattr(
                f"meta_harness.proposer.{owners.get(moment.split('.')[0], 'iteration')}.{moment}", die
            )
        turn(seeded)
    with seeded.open() as run:
        run.analyze()
        assert run.loop.wait(propose(run.evaluator, run.analyze(), 1, 3)) == iteration.Iteration(
            1, "proposed", ("idea_0_x",), {}
        )
    assert finished == [1]
    assert seeded.sql("select source from versions where iteration = 1") == [(asking("lesson;"),)]
    assert seeded.sql("select iteration, target from iterations") == [(1, 3)]
    assert (seeded.root / "view/notes.md").read_text() == "lesson;"
    assert os.listdir(seeded.root / "view/proposals") == []


def test_a_checkpoint_keeps_the_drafts_unless_the_data_has_changed(seeded, scripted_proposer):
    async def resume(context):
        seen.append((context.checkpoint.exists(), os.listdir(context.folder / "proposals")))
        write_proposal(context.folder, "half", asking("one"))
        context.checkpoint.write_text("conversation")
        raise Killed

    seen = []
    scripted_proposer(resume)
    for count in (12, 12, 11):
        write_rows(seeded.root / "search.csv", rows("search", count))
        with pytest.raises(Killed):
            turn(seeded)
    assert seen == [(False, []), (True, ["half"]), (False, ["half"])]


def test_try_returns_traces_of_search_samples_within_an_allowance(seeded):
    seeded.configure(limits={"try_samples": 3})
    with seeded.open() as run:
        context, splits = open_context(run.evaluator), run.results.task.datasets["main"].splits
        ids = [sample.sample_id for sample in splits["search"][:2]]
        write_proposal(context.folder, "draft", asking(" please" + "." * 50_000))
        report = run.loop.wait(context.try_draft("draft", ids))
        assert f"## {ids[1]}: ok, score 1" in report and "about my password please" in report
        assert len(report) < 35_000
        held_out = splits["test"][0].sample_id
        for name, wanted, words in [
            ("draft", ids, "1 samples left"),
            ("draft", [held_out], "not the id of a search sample"),
            ("../candidates/ask", ids[:1], "no draft"),
        ]:
            with pytest.raises(RequestError, match=words):
                run.loop.wait(context.try_draft(name, wanted))


def test_the_smoke_run_learns_from_a_large_train_split_only_to_confirm_a_failure(folder, model):
    write_rows(folder.root / "train.csv", rows("train", 1001))
    body = "def solve(self, query):\n    self.model(f'{{len(self.examples)}} rows')\n"
    body += "    assert len(self.examples) > {}"
    with folder.open() as run:
        for needed, asked in ((0, {"200 rows"}), (1000, {"200 rows", "1001 rows"})):
            source = harness(body.format(needed) + "\n    return {'label': 'login'}")
            assert (
                run.loop.wait(smoke.smoke_problems(run.evaluator, Candidate("draft", Tree.of(source)))) == []
            )
            assert set(model.prompts) == asked


def test_the_smoke_run_passes_a_partial_crash_and_shows_no_more_than_sees_allows(seeded):
    seeded.configure(proposer={"sees": "scores"})
    with seeded.open() as run:
        context = open_context(run.evaluator)
        write_proposal(
            context.folder, "always", harness("def solve(self, query):\n    raise ValueError(query)")
        )
        mostly = "def solve(self, query):\n    return {'label': {'parcel': 'shipping'}[query.split()[-1]]}"
        write_proposal(context.folder, "mostly", harness(mostly))
        write_proposal(context.folder, "classless", "x = 1", parent="nobody")
        found = run.loop.wait(context.check())
    assert found["mostly"] == []
    assert "ValueError at line" in found["always"][0] and "ticket" not in found["always"][0]
    assert "class Harness" in found["classless"][0] and "`parent`" in found["classless"][1]


def test_a_predicate_is_judged_by_its_gap_alone(seeded):
    write_rows(seeded.root / "far.csv", rows("faraway", 15))
    seeded.configure(task={"ood": ["far.csv"]})
    with seeded.open() as run:

        def judge(predicate):
            return " ".join(
                run.loop.wait(
                    predicate_problems(
                        run.evaluator.runner.runtime.sandbox, predicate, run.results.task.datasets.values()
                    )
                )
            )

        assert judge("re.search('invoice', text)") == ""
        assert "differs by 0.20" in judge("text.startswith('faraway') and int(text.split()[2]) < 3")
        for broken in ("print(text)", "{}[text]", "exit(text)", "not python!"):
            assert "one quick Python expression" in judge(broken) and "faraway" not in judge(broken)
        context = open_context(run.evaluator)
        write_proposal(context.folder, "narrow", asking("one"), predicate="'search' in text")
        assert "differs by 1.00" in run.loop.wait(context.check())["narrow"][0]


def test_proposing_by_hand(folder):
    view = folder.root / "view"
    assert "ask: 1.000" in folder.invoke("brief").stdout
    assert "nothing to submit" in folder.invoke("submit", status=2).stderr
    splits = folder.invoke("brief", "sql", "select distinct split from samples").stdout
    assert "search" in splits and "test" not in splits
    write_proposal(view, "polite", asking(" please"))
    sample_id = next(path.stem for path in view.glob("candidates/ask/trajectory/*") if path.stem != "learn")
    assert "please" in folder.invoke("brief", "try", "polite", sample_id).stdout
    assert "passes" in folder.invoke("brief", "check").stdout
    assert "polite: accepted" in folder.invoke("submit").stdout
    assert folder.sql("select status, origin from candidates where iteration = 1") == [("evaluated", "hand")]
    assert (view / "candidates/polite/trajectory").is_dir()
