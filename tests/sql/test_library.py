"""Each named query on handwritten rows, and the forms in which results leave."""

import csv
import io
import json
import subprocess
import sys
from datetime import date

import polars as pl
import pytest
from click.testing import CliRunner

from meta_harness import Workspace
from meta_harness.analysis.library import answer, library
from meta_harness.analysis.views import load_views
from meta_harness.cli import cli
from meta_harness.errors import InputError
from tests.support.stored import CRASH, Stored
from tests.support.workspaces import Folder

READ = "candidates/seed/trajectory/search0.jsonl"
DAY_US = 86400 * 10**6


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    stored = Stored(tmp_path_factory.mktemp("store"), search=list("aabc"), test=list("ab"))
    stored.add("seed", "bbbc", origin="seed")
    stored.add("child", "aaba", parent="seed", iteration=1, hypothesis="more a")
    stored.add("broken", [CRASH, CRASH, "b", "a"], parent="child", iteration=2, hypothesis="oops")
    stored.answer("child", "aa", split="test")
    [(trial_id,)] = stored.sql(
        "select trial_id from trials where candidate = 'child' and sample_id = 'search0'"
    )
    key = {"trial_id": trial_id, "candidate": "child", "split": "search", "sample_id": "search0"}
    times = [("retrieve", 0.5), ("model", 1.0), ("model", 3.0)]
    steps = [{**key, "step": n, "kind": kind, "duration_s": s} for n, (kind, s) in enumerate(times)]
    stored.store.append("steps", steps)
    charge = {
        "at": 0,
        "iteration": 1,
        "role": "model",
        "input_tokens": 3,
        "output_tokens": 1,
        "cost_usd": 0.25,
    }
    charges = [{"candidate": "child"}, {"candidate": "child"}, {"candidate": "seed", "at": DAY_US}]
    stored.store.append("charges", [charge | each for each in (*charges, {"role": "proposer"})])
    used = [
        (1, {"tool": "sql", "paths": ["parquet/trials"], "is_error": False}),
        (1, {"tool": "bash", "paths": [READ, "proposals/x"], "is_error": False}),
        (1, {"tool": "bash", "paths": [READ], "is_error": False}),
        (1, {"tool": "bash", "paths": ["absent"], "is_error": True}),
        (2, {"exit_status": 0}),
    ]
    calls = [
        {"iteration": i, "step": n, "kind": "tool", "detail": json.dumps(d)} for n, (i, d) in enumerate(used)
    ]
    stored.store.append(
        "proposer_steps", [*calls, {"iteration": 1, "step": 9, "kind": "text", "detail": "x"}]
    )
    stored.store.append("imports", [{"import_id": each, "outcome": each} for each in ("failed", "passed")])
    return stored


def ask(stored, name, columns="*", **parameters):
    with answer(stored.analysis, name, parameters) as relation:
        return relation.project(columns).fetchall()


CASES = [
    ("regressions", {}, "sample_id, parent_prediction, prediction", [("search3", "c", "a")]),
    ("regressions", {"candidate": "seed"}, "*", []),
    ("fixes", {}, "sample_id", [("search0",), ("search1",)]),
    (
        "hardest_samples",
        {"limit": 2},
        "sample_id, candidates, solved_by",
        [("search0", 3, 1), ("search1", 3, 1)],
    ),
    ("suspect_labels", {}, "*", []),
    ("suspect_labels", {"share": "0.5"}, "sample_id, prediction, agreeing", [("search3", "a", 2)]),
    (
        "label_metrics",
        {},
        'label, n, round("precision", 2), recall, f1',
        [("c", 1, 0, 0, 0), ("a", 2, 0.67, 1, 0.8), ("b", 1, 1, 1, 1)],
    ),
    ("label_metrics", {"split": "test"}, "label, recall", [("b", 0), ("a", 1)]),
    (
        "confused_labels",
        {"candidate": "seed"},
        "target, prediction, examples",
        [("a", "b", ["search0", "search1"])],
    ),
    ("failure_causes", {"candidate": "broken"}, "cause, share", [("crash", 0.5), ("wrong_label", 0.25)]),
    ("crash_signatures", {}, "*", [("crash", "KeyError: … at solve:3", 2, ["broken"], "search0")]),
    ("crash_signatures", {"candidate": "seed"}, "*", []),
    (
        "disagreements",
        {"other": "seed"},
        "sample_id, prediction, other_prediction",
        [("search0", "a", "b"), ("search1", "a", "b"), ("search3", "a", "c")],
    ),
    ("sample_history", {"sample": "search3"}, "candidate, score", [("seed", 1), ("child", 0), ("broken", 0)]),
    ("unstable_samples", {}, "*", []),
    ("cost_by_candidate", {}, "*", [("child", 2, 8, 0.5), ("seed", 1, 4, 0.25)]),
    (
        "cost_by_day",
        {},
        "day, role, paid_usd",
        [
            (date(1970, 1, 1), "model", 0.5),
            (date(1970, 1, 1), "proposer", 0.25),
            (date(1970, 1, 2), "model", 0.25),
        ],
    ),
    ("cost_by_model", {}, "model, calls, samples, p50_s", [("model", 2, 1, 2)]),
    ("slowest_steps", {"limit": "2"}, "step, duration_s", [(2, 3), (1, 1)]),
    (
        "time_by_step",
        {},
        "kind, n, total_s, median_s, p95_s",
        [("model", 2, 4, 2, 3), ("retrieve", 1, *[0.5] * 3)],
    ),
    (
        "lineage",
        {"candidate": "broken"},
        "candidate, gain",
        [("seed", None), ("child", 0.25), ("broken", -0.5)],
    ),
    ("hypotheses", {}, "hypothesis, fixed, broke", [("more a", 2, 1), ("oops", 0, 2)]),
    ("generalization", {}, "candidate, split, search_score, gap", [("child", "test", 0.75, -0.25)]),
    (
        "evidence",
        {},
        "path, about, sample_id, times",
        [("parquet/trials", None, None, 1), (READ, "seed", "search0", 2)],
    ),
    ("proposer_commands", {"candidate": "broken"}, "tool, is_error", [("command", False)]),
    (
        "proposer_effort",
        {},
        "iteration, tool_calls, tool_errors, trajectories_read, paid_usd",
        [(1, 4, 1, 1, 0.25), (2, 1, 0, 0, 0)],
    ),
    ("imported_failures", {}, "import_id", [("failed",)]),
]


@pytest.mark.parametrize(
    ("name", "parameters", "columns", "expected"), CASES, ids=[case[0] for case in CASES]
)
def test_named_query(stored, name, parameters, columns, expected):
    assert ask(stored, name, columns, **parameters) == expected


def test_every_named_query_is_described_and_tested():
    assert library().keys() == {case[0] for case in CASES}
    assert all(query.description and "$" not in query.description for query in library().values())


def test_repeats_that_differ_and_an_empty_store(tmp_path):
    stored = Stored(tmp_path, search=list("ab"), repeats=2)
    with pytest.raises(InputError, match="No candidate is fully evaluated"):
        ask(stored, "regressions")
    assert ask(stored, "hardest_samples") == ask(stored, "proposer_effort") == []
    stored.add("loop", "ab", parent="loop")
    stored.answer("loop", "aa", repeat=1)
    assert ask(stored, "unstable_samples", "sample_id, score, predictions") == [("search1", 0.5, ["b", "a"])]
    assert ask(stored, "lineage", "candidate") == [("loop",)]


@pytest.mark.parametrize(
    ("name", "parameters", "words"),
    [
        ("regresions", {}, "Try `regressions`"),
        ("fixes", {"candidat": "seed"}, "no parameter `candidat`"),
        ("fixes", {"candidate": "sede"}, "Try seed"),
        ("fixes", {"candidate": "' or true --"}, "no candidate"),
        ("disagreements", {}, "needs the parameter `other`"),
        ("label_metrics", {"split": "dev"}, "search, test"),
        ("hardest_samples", {"limit": "many"}, "many"),
    ],
)
def test_a_mistake_is_never_an_empty_answer(stored, name, parameters, words):
    with pytest.raises(InputError, match=words):
        ask(stored, name, **parameters)


def test_views_read_files_only_through_the_macros_that_refuse_a_copied_catalog():
    assert [view.name for view in load_views() if "read_parquet" in view.sql] == []


def test_every_view_and_column_has_a_comment(stored):
    assert (
        stored.sql("select view_name from duckdb_views() where not internal and coalesce(comment, '') = ''")
        == []
    )
    columns = "select table_name, column_name from duckdb_columns() where not internal and comment is null"
    assert stored.sql(columns) == []


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return Folder(tmp_path_factory.mktemp("workspace"), "http://127.0.0.1:1/v1").root


def sql(root, *arguments):
    return CliRunner().invoke(cli, ["-C", str(root), "sql", *map(str, arguments)], catch_exceptions=False)


def test_csv_runs_no_formula_and_keeps_numbers(root, tmp_path):
    texts = ["=1+1", " @x", "-2", "\tx", 'a;=1,"é"\nb']
    query = f"select unnest({texts!r}) as \"=h\", -1.5 as n, ['=x'] as n, null as none, '+x'::enum('+x') as e"
    query = query.replace("\\t", "\t").replace("\\n", "\n")
    sql(root, query, "-o", tmp_path / "out.csv")
    written = (tmp_path / "out.csv").read_bytes()
    assert written == b"\xef\xbb\xbf" + sql(root, query, "--format", "csv").stdout_bytes
    header, *table = csv.reader(io.StringIO(written.decode("utf-8-sig"), newline=""))
    assert header == ["'=h", "n", "n", "none", "e"]
    assert [row[0] for row in table] == [*(f"'{text}" for text in texts[:4]), texts[4]]
    assert table[0][1:] == ["-1.5", '["=x"]', "", "'+x"]


def test_files_hold_every_row_or_do_not_appear(root, tmp_path):
    query = "select range as n, $word as word, 1 as n from range(30000)"
    for suffix, read in (("parquet", pl.read_parquet), ("json", pl.read_json), ("csv", pl.read_csv)):
        sql(root, query, "-p", "word=a=b", "-o", tmp_path / f"out.{suffix}")
        frame = read(tmp_path / f"out.{suffix}")
        assert frame.shape == (30000, 3) and frame.row(-1) == (29999, "a=b", 1)
        with pytest.raises(InputError, match="late"):
            failing = "select case when range < 70000 then 1 else error('late') end from range(70001)"
            sql(root, failing, "-o", tmp_path / f"failed.{suffix}")
    for name, words in (("out.csv", "never overwritten"), ("out.xlsx", "--format")):
        with pytest.raises(InputError, match=words):
            sql(root, "select 1", "-o", tmp_path / name)
    assert len(list(tmp_path.iterdir())) == 3


def test_listing_and_running_by_name(root, tmp_path):
    assert [row["name"] for row in json.loads(sql(tmp_path, "--list", "--json").stdout)] == list(library())
    assert "limit=20" in sql(tmp_path, "--list").stdout
    assert sql(root, "hardest_samples", "-p", "limit=3", "--json").stdout == "[]\n"
    assert sql(root).exit_code == sql(root, "select 1", "--json", "--format", "csv").exit_code == 2
    assert Workspace(root).sql("cost_by_candidate").schema["paid_usd"] == pl.Float64
    assert Workspace(root).sql("select count(*) from samples where split = ?", ["test"]).item() == 12


def test_importing_the_package_imports_nothing_else():
    script = "import sys; known = set(sys.modules); import meta_harness; print(*sys.modules.keys() - known)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "meta_harness\n"
