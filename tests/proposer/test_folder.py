import json
import os
import re
import shutil

import pyarrow.parquet as pq
import pytest

from meta_harness.errors import RequestError
from meta_harness.proposer.folder import ProposerFolder, summary
from meta_harness.proposer.folder.cache import remove
from meta_harness.proposer.folder.tables import tables_shown
from meta_harness.proposer.iteration import open_context
from meta_harness.records import Candidate, Tree
from meta_harness.store.compaction import Edit, is_in, rewrite_tables
from meta_harness.workspace import Workspace
from tests.support.proposals import asking, store_history, write_proposal
from tests.support.workspaces import Folder, rows, write_rows


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "work [1] 'space'", "http://127.0.0.1:9/v1", search=30)


def two_candidates(run):
    store_history(run, "ask", lambda n: n < 10, origin="seed")
    store_history(run, "child", lambda n: 1 <= n < 25, parent="ask", iteration=1, hypothesis="a better idea")


def contents(view):
    """The text of every file, Parquet decoded."""

    def read(path):
        if path.suffix != ".parquet":
            return path.read_text()
        with path.open("rb") as file:
            return "\n".join(sorted(map(str, pq.ParquetFile(file).read().to_pylist())))

    return {str(path.relative_to(view)): read(path) for path in view.rglob("*") if not path.is_dir()}


def test_the_view_holds_the_search_history_and_nothing_held_out(folder):
    write_rows(folder.root / "far.csv", rows("faraway", 6))
    folder.configure(task={"ood": ["far.csv"]})
    with folder.open() as run:
        two_candidates(run)
        text = run.analyze().summary
        before = contents(folder.root / "view")
        store_history(run, "child", split="test")
        store_history(run, "child", split="ood:far")
        assert run.analyze().summary == text
        shutil.rmtree(folder.root / "store" / "shown")
        run.analyze()
        first = run.results.task.datasets["main"].splits["search"][0]
    files = contents(folder.root / "view")
    assert files == before
    assert not any("test ticket" in text or "faraway" in text or "'test'" in text for text in files.values())
    assert json.loads(files["candidates/child/score.json"])["score"] == pytest.approx(0.8)
    assert files["candidates/child/harness.py"] == asking("child")
    steps = list(map(json.loads, files[f"candidates/child/trajectory/{first.sample_id}.jsonl"].splitlines()))
    assert [step["kind"] for step in steps] == ["build_context", "model"]
    assert (steps[0]["trial"]["target"], steps[0]["trial"]["score"]) == (first.target, 0)
    assert {"INSTRUCTIONS.md", "notes.md", "parquet/steps/child.parquet"} <= files.keys()
    assert all(path.lstat().st_nlink == 1 for path in (folder.root / "view").rglob("*.*"))


def test_results_of_another_model_leave_the_view(folder):
    with folder.open() as run:
        two_candidates(run)
        run.analyze()
    folder.configure(model={"name": "another"})
    with folder.open() as run:
        assert "2 pending" in run.analyze().summary
    assert not any("Label this" in text for text in contents(folder.root / "view").values())


def test_adding_a_candidate_leaves_the_others_files_alone(folder):
    with folder.open() as run:
        two_candidates(run)
        view = ProposerFolder(run.results).path
        old = [*view.glob("candidates/*/trajectory/*"), *view.glob("parquet/steps/*")]
        stamps = [path.stat().st_ctime_ns for path in old]
        store_history(run, "third", parent="child", iteration=2)
        assert "third" in run.analyze().summary
    assert [path.stat().st_ctime_ns for path in old] == stamps


def test_older_candidates_share_files_and_show_the_same(folder, monkeypatch):
    def shown(run):
        findings = run.analyze()
        rows = {
            name: sorted(map(str, findings.tables.rows(f"from {name}"))) for name in tables_shown(settings)
        }
        return findings.summary, rows, contents(findings.path / "candidates")

    with folder.open() as run:
        settings = run.project.config.proposer
        two_candidates(run)
        store_history(run, "third", lambda n: n % 2, parent="child", iteration=2, limit=10)
        apart = shown(run)
        monkeypatch.setattr("meta_harness.proposer.folder.tables._BUNDLE", 3)
        shutil.rmtree(folder.root / "view/candidates")
        assert shown(run) == apart
        assert sorted(os.listdir(folder.root / "view/parquet/steps")) == ["+0000.parquet", "third.parquet"]
        Workspace(folder.root).drop("child")
        assert json.loads(shown(run)[2]["child/score.json"])["status"] == "dropped"


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_a_long_history_keeps_every_line_in_fewer_files(folder, monkeypatch):
    def traces(name):
        paths = sorted((folder.root / "view/candidates" / name / "trajectory").iterdir())
        return len(paths), sorted((line for path in paths for line in lines(path)), key=str)

    with folder.open() as run:
        two_candidates(run)
        store_history(run, "third", lambda n: n % 2, parent="child", iteration=2)
        run.analyze()
        apart = {name: traces(name)[1] for name in ("ask", "child", "third")}
        monkeypatch.setattr("meta_harness.proposer.folder.traces.LOOSE_TRIALS", 60)
        run.analyze()
        assert [traces(name)[0] for name in apart] == [1, 30, 30]
        monkeypatch.setattr("meta_harness.proposer.folder.traces.LOOSE_TRIALS", 0)
        for name, value in {"GROUP_BYTES": 1, "_FEWEST_STEPS": 25}.items():
            monkeypatch.setattr(f"meta_harness.proposer.folder.traces.{name}", value)
        text = run.analyze().summary
    assert {name: traces(name) for name in apart} == {name: (1, rows) for name, rows in apart.items()}
    path, sample_id = re.search(r"(candidates/child/\S+) (\w+)", text).groups()
    first, _ = (line for line in lines(folder.root / "view" / path) if line["sample_id"] == sample_id)
    assert first["trial"]["score"] == 0 and "For 3 candidates, all samples are in one file" in text


def test_a_step_that_was_redacted_keeps_its_place_in_the_trace(folder, monkeypatch):
    monkeypatch.setattr("meta_harness.proposer.folder.traces.LOOSE_TRIALS", 0)
    with folder.open() as run:
        store_history(run, "ask", origin="seed")
        redaction = Edit(is_in("kind", {"build_context"}), change=lambda rows: rows.slice(1))
        rewrite_tables(run.results.store.generations, {"steps": redaction}, forget=True)
    with folder.open() as run:
        run.analyze()
    shown = lines(folder.root / "view/candidates/ask/trajectory/all.jsonl")
    assert [line["step"] for line in shown] == [1] + [0, 1] * 29


def test_traces_of_earlier_data_are_shown_only_while_all_that_they_can_quote_is_open(folder):
    train, search = rows("train", 12), rows("search", 30)
    path = folder.root / "view/candidates/child/trajectory/earlier_data.jsonl"

    def render(train, search):
        write_rows(folder.root / "train.csv", train)
        write_rows(folder.root / "search.csv", search)
        with folder.open() as run:
            if not run.results.analysis.rows("from versions"):
                two_candidates(run)
                store_history(run, "child", split="test")
            return run.analyze().summary, run.analyze().tables.rows("from steps")

    render(train[:10], search)
    text, steps = render(train[:11], search[1:])
    shown, stamp = lines(path), path.stat().st_ctime_ns
    assert sorted(line["trial"]["input"] for line in shown[::2]) == sorted(text for text, _ in search[1:])
    assert all(line["earlier_data"] for line in shown) and not steps
    assert "For 2 candidates with no score now" in text and "0.800" not in text
    render(train, search[1:])
    assert path.stat().st_ctime_ns == stamp
    render(train[1:], search[1:])
    assert not any("Label this" in text for text in contents(folder.root / "view").values())
    folder.configure(model={"name": "another"})
    render(train, search[1:])
    assert not path.parent.exists()


def test_a_sample_that_is_set_aside_leaves_the_tables(folder):
    with folder.open() as run:
        candidate = store_history(run, "ask", origin="seed", limit=29)
        run.analyze()
        task = run.results.task
        row = {"candidate": "ask", "version": candidate.version, "setup": task.scope.setups["main"]}
        row |= {"kind": "set_aside", "split": "search", "sample_id": task.samples("search")[29].sample_id}
        run.results.store.append("unscored_steps", [row])
        tables = run.analyze().tables
    assert len(tables.rows("from samples where split = 'search'")) == 29
    assert tables.rows("select status from candidates") == [{"status": "evaluated"}]


def test_whatever_is_planted_or_damaged_is_restored_without_following_it(folder, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "secret").write_text("secret")
    with folder.open() as run:
        two_candidates(run)
        view = ProposerFolder(run.results).path
        whole = contents(view)
        edited, deleted, piped, *_ = sorted(view.glob("candidates/ask/trajectory/*"))
        times = edited.stat()
        edited.write_text("x" * times.st_size)
        os.utime(edited, ns=(times.st_atime_ns, times.st_mtime_ns))
        for path in (deleted, piped, view / "summary.md", view / "notes.md", view / "INSTRUCTIONS.md"):
            path.unlink()
        os.mkfifo(piped)
        os.mkfifo(view / "INSTRUCTIONS.md")
        (view / "summary.md").hardlink_to(outside / "secret")
        (view / "notes.md").symlink_to(outside / "secret")
        for name in ("candidates/child", "parquet/trials", "proposals"):
            shutil.rmtree(view / name)
            (view / name).symlink_to(outside)
        (view / "parquet/steps/extra.parquet").symlink_to(folder.root / "test.csv")
        (view / "parquet/leaderboard/all.parquet").write_text("not Parquet")
        (view / "candidates/ask/locked/inner").mkdir(parents=True)
        (view / "candidates/ask/locked").chmod(0)
        run.analyze()
    assert contents(view) == whole
    assert not any(path.is_symlink() for path in view.rglob("*"))
    assert contents(outside) == {"secret": "secret"}


def test_a_nest_deeper_than_any_path_is_removed(tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    for _ in range(1200):
        os.mkdir("nested", dir_fd=descriptor)
        outer, descriptor = descriptor, os.open("nested", os.O_RDONLY, dir_fd=descriptor)
        os.close(outer)
    os.close(descriptor)
    remove(tmp_path / "nested")
    assert os.listdir(tmp_path) == []


def test_a_render_that_was_cut_short_heals(folder, monkeypatch):
    def die(self, schema):
        (folder.root / "view/candidates/child/trajectory/half.jsonl").write_text("{")
        raise KeyboardInterrupt

    with folder.open() as run:
        store_history(run, "ask", origin="seed", limit=5)
        run.analyze()
        store_history(run, "child", parent="ask")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("meta_harness.proposer.folder.trajectories.TrajectoryWriter.finish", die)
            run.analyze()
        healed = contents(ProposerFolder(run.results).path)
        shutil.rmtree(folder.root / "view")
        assert contents(ProposerFolder(run.results).path) == healed


@pytest.mark.parametrize(
    ("sees", "findings", "traces"),
    [("scores", False, False), ("summaries", True, False), ("traces", False, True)],
)
def test_sees_is_enforced_in_the_view_and_the_tools(folder, sees, findings, traces):
    with folder.open() as run:
        two_candidates(run)
        run.analyze()
    folder.configure(proposer={"sees": sees})
    with folder.open() as run:
        context = open_context(run.evaluator)
        files = contents(context.folder)
        assert any("Label this" in text for text in files.values()) == traces
        assert any("search ticket" in text for text in files.values()) == (sees != "scores")
        assert ("parquet/flips/child.parquet" in files) == findings
        assert ("wrong_label" in files["summary.md"]) == findings
        assert ("trajectory" in files["summary.md"]) == traces
        assert "child: 0.800" in files["summary.md"]
        assert bool(context.sql("from steps")) == bool(context.sql("from trials")) == traces
        assert bool(context.sql("from failure_groups")) == findings
        assert ("Label this" in context.diff("child")) == traces
        if not traces:
            write_proposal(context.folder, "draft", asking("draft"))
            with pytest.raises(RequestError, match="withholds"):
                run.loop.wait(context.try_draft("draft", ["any"]))


def test_without_history_only_the_seeds_are_shown(folder):
    with folder.open() as run:
        two_candidates(run)
        run.analyze()
    (folder.root / "view/notes.md").write_text("child was good")
    folder.configure(proposer={"history": False})
    with folder.open() as run:
        context = open_context(run.evaluator)
        files = contents(context.folder)
        del files["INSTRUCTIONS.md"]
        assert [name for name, text in files.items() if "child" in name + text] == []
        assert context.sql("select candidate from frontier") == [{"candidate": "ask"}]
        assert len(context.sql("from unsolved")) == 20
        with pytest.raises(RequestError, match="no candidate"):
            context.diff("ask", "child")
        write_proposal(context.folder, "again", asking("child"))
        (problem,) = run.loop.wait(context.check())["again"]
        assert "duplicate" in problem and "child" not in problem


def test_the_summary_gives_honest_verdicts_and_real_paths(folder, monkeypatch):
    with folder.open() as run:
        assert "none yet" in run.analyze().summary
        two_candidates(run)
        store_history(run, "lucky", lambda n: n < 13, parent="ask", iteration=2)
        dropped = store_history(run, "dropped", limit=4, parent="ask", iteration=2)
        row = {
            "candidate": "dropped",
            "version": dropped.version,
            "scope": run.results.task.scope.id,
            "reason": "too dear",
        }
        run.results.store.append("eliminations", [row])
        lines = run.analyze().summary.splitlines()
        monkeypatch.setattr(summary, "SQL_FIRST_BYTES", 1000)
        assert "Start with SQL" in run.analyze().summary
    verdicts = {line.split()[1]: line for line in lines if "->" in line}
    assert "0.800 (+0.467)" in verdicts["child"] and "beyond noise" in verdicts["child"]
    assert "0.433 (+0.100)" in verdicts["lucky"] and "within noise" in verdicts["lucky"]
    assert "no score: too dear" in verdicts["dropped"]
    text = "\n".join(lines)
    assert "fixed 15" in text and "broke 1 " in text and "fully right (5; 3 scored so far)" in text
    assert "child (from ask): fixed" in text
    assert "Start with SQL" not in text and "1.000" not in text
    paths = [word for word in text.split() if word.startswith("candidates/child")]
    assert paths and all((folder.root / "view" / path).is_file() for path in paths)


def test_the_summary_is_bounded_for_long_histories_and_huge_cjk_inputs(folder):
    write_rows(
        folder.root / "search.csv",
        [(f"{n}" + "請求書🙂" * 3000, label) for n, (_, label) in enumerate(rows("s", 30))],
    )
    with folder.open() as run:
        two_candidates(run)
        many = [
            Candidate(f"idea_{n}", Tree.of(asking(str(n))), "ask", "仮説\n# " * 900, "rules", n + 2)
            for n in range(60)
        ]
        run.results.register([(candidate, "理由" * 2000) for candidate in many])
        text = run.analyze().summary
    assert 3000 < summary.estimate_tokens(text) <= summary.MAX_TOKENS
    assert len(text.encode()) < 16_000
    assert "idea_59" in text and "more in the table `candidates`" in text and "\n# " not in text


def test_the_behavioural_diff_names_samples_and_the_first_differing_step(folder):
    with folder.open() as run:
        two_candidates(run)
        context = open_context(run.evaluator)
        report = context.diff("child")
        assert f"broke: 1 {run.results.task.datasets['main'].splits['search'][0].sample_id}" in report
        assert "fixed: 15" in report and "tokens a sample: 22 -> 22" in report
        assert "first difference: step 0 (build_context), output" in report
        assert "No effect" in context.diff("child", "child")
        write_proposal(context.folder, "draft", asking("draft"))
        assert "Logic: 1 line changed" in context.diff("draft")
        with pytest.raises(RequestError, match="no parent"):
            context.diff("ask")


def test_tables_built_a_candidate_at_a_time_equal_the_workspaces_views(folder):
    folder.configure(
        objective={"metric": "macro_f1", "constraints": [{"metric": "accuracy", "max_drop": 0.1}]}
    )
    with folder.open() as run:
        run.results.register([(Candidate("ask", Tree.of(asking("ask")), origin="seed"), None)])
        store_history(run, "child", lambda n: n % 2, parent="ask")
        store_history(run, "partial", lambda n: n % 3, parent="child", limit=9)
        run.analyze()
        store_history(run, "ask", lambda n: n < 25)
        shown = ProposerFolder(run.results).tables
        for table in (
            "candidates",
            "metrics",
            "leaderboard",
            "frontier",
            "failure_groups",
            "confusions",
            "flips",
        ):
            query = f"select columns(lambda name: name <> 'created_at') from {table} order by all"
            assert shown.rows(query) == run.results.analysis.rows(query) != []
