import json
import math
from itertools import combinations

from hypothesis import example, given
from hypothesis import strategies as st

from meta_harness.records import Tree
from meta_harness.viewer import parts, source
from meta_harness.viewer.charts import axis, progress
from meta_harness.viewer.lineage import tree
from meta_harness.viewer.traces import align


@given(st.lists(st.none() | st.integers(0, 40), max_size=40))
def test_the_tree_shows_everyone_once_in_few_lanes_whatever_the_parents(parents):
    rows = [{"candidate": str(n), "serial": n, "parent": str(parent)} for n, parent in enumerate(parents)]
    nodes = tree(rows)
    assert sorted(node.row["serial"] for node in nodes) == list(range(len(rows)))
    last_in_lane = {}
    for row, lane, joint, _ in nodes:
        assert lane <= math.log2(len(rows))
        if joint != "root":
            assert last_in_lane[lane - (joint == "branch")] == row["parent"]
        last_in_lane[lane] = row["candidate"]


@given(st.floats(0, 1e6), st.floats(0, 1e6))
def test_an_axis_covers_its_values_with_few_ticks(one, other):
    low, high = sorted((one, other))
    scale = axis(low, high, 0, 100, least_step=0.01)
    assert 0 <= scale(low) <= scale(high) <= 100
    assert 2 <= len(scale.ticks) <= 8


@given(st.lists(st.sampled_from("abc")), st.lists(st.sampled_from("abc")))
def test_aligning_keeps_each_step_of_both_trials_in_order(kinds, others):
    blank = {"input": None, "thinking": None}
    trials = [
        [{**blank, "kind": kind, "step": n, "output": n % 2} for n, kind in enumerate(each)]
        for each in (kinds, others)
    ]
    pairs = align(*trials)
    assert [[step for pair in pairs if (step := getattr(pair, side))] for side in ("own", "other")] == trials
    assert all(pair.own["kind"] == pair.other["kind"] for pair in pairs if pair.own and pair.other)


@given(st.text())
@example(json.dumps([{"role": "user", "content": "x" * 5000}] * 500))
@example('{"a":' + "[" * 600 + "]" * 600 + "}")
@example('[{"text": null, "score": 1.5}]')
@example("x" * 100_000)
def test_any_text_is_shown_within_a_bound(text):
    shown = parts.parts(text)
    assert bool(shown) == bool(text)
    assert sum(len(part.text) for part in shown) < 1.5 * parts.MAX_CHARS


def test_a_diff_numbers_both_sides_and_highlights_inside_long_strings():
    before = 'A = """\none\n"""\nB = 1\n'
    [change] = source.Files(Tree.of(before.replace("one", "<two>\nthree")), Tree.of(before)).changes
    [hunk] = change.hunks
    assert [line[:3] for line in hunk] == [
        *(("same", 1, 1), ("removed", 2, None), ("added", None, 2), ("added", None, 3)),
        *(("same", 3, 4), ("same", 4, 5)),
    ]
    assert hunk[2].code == '<span class="s2">&lt;two&gt;</span>'
    assert source.Files(Tree.of(before), Tree.of(before)).changes == []
    assert len(source.Files(Tree.of("x = 1\n" * 5000), None).listings[0].hunks[0]) == source.MAX_LINES


def test_a_change_far_down_in_a_long_file_is_shown_at_its_line():
    before = b"".join(b"row %d\n" % n for n in range(1, 5001))
    old = Tree().changed({"data.txt": before, "gone.txt": b"x\n"})
    new = old.changed(
        {"data.txt": before.replace(b"row 4000\n", b"other\n"), "new.bin": b"\0\xff"}, ["gone.txt"]
    )
    edited, gone, binary = source.Files(new, old).changes
    changed = [line for line in edited.hunks[0] if line.change != "same"]
    assert changed == [("removed", 4000, None, "row 4000"), ("added", None, 4000, "other")]
    assert (edited.is_cut, gone.counts, binary.note) == (False, {"removed": 1}, "added, binary")


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0.1, 0.5, 0.505, 0.9])), max_size=25))
@example([(n // 3, n % 7 / 10) for n in range(3000)])
def test_no_dot_hides_another_and_every_candidate_is_drawn(results):
    same = {"low": None, "high": None, "feasible": True}
    rows = [
        same | {"candidate": str(n), "serial": n, "rank": n, "iteration": iteration, "score": score}
        for n, (iteration, score) in enumerate(results)
    ]
    chart = progress(rows, 0)
    dots = chart["dots"]
    assert all(math.dist((a.x, a.y), (b.x, b.y)) > a.radius + b.radius for a, b in combinations(dots, 2))
    assert len(dots) + sum(len(cell.rows) for cell in chart["cells"]) == len(rows)
    assert len(dots) == len(rows) or len(rows) > 4


def test_with_minimize_progress_follows_the_cheapest_that_is_no_worse():
    same = {"score": 0.9, "low": 0.8, "high": 1, "feasible": True}
    results = [("seed", 3, 40, True), ("poor", 4, 5, False), ("lean", 1, 10, True), ("dearer", 2, 20, True)]
    rows = [
        same | {"candidate": name, "serial": n, "iteration": n, "rank": rank, "cost": cost, "no_worse": holds}
        for n, (name, rank, cost, holds) in enumerate(results)
    ]
    chart = progress(rows, 3, "tokens")
    leaders = [(dot.row["candidate"], dot.y) for dot in chart["dots"] if dot.is_leader]
    assert leaders == [("seed", chart["y"](40)), ("lean", chart["y"](10))]
    assert chart["figure"] == "10.0 tokens"
