"""Proposals of several files: how they are read, checked, shown and compared."""

import json
import os
import shutil
from pathlib import PurePosixPath

import pytest

from meta_harness.errors import RequestError
from meta_harness.flows.reporting import hypotheses_page
from meta_harness.proposer import iteration
from meta_harness.proposer.checks.drafts import Draft, read_drafts
from meta_harness.proposer.diff import tree_diff
from meta_harness.proposer.journal import Journal
from meta_harness.proposer.tools.files import read_file
from meta_harness.records import Candidate, Tree
from meta_harness.store.layout import Layout
from tests.proposer.test_checks import PARENT, SEARCH, problems
from tests.support.releases import command
from tests.support.trees import FILES, write_folder

HELPER = b'"""Ranks."""\ndef first(x):\n    y = x + 1\n    return y\ndef second(x):\n    return x\n'
BASE = Tree.of(PARENT).changed({"rank.py": HELPER, "notes.txt": b"one\ntwo\n", "table.bin": b"\0"})
INPUT = max((text for text, _ in SEARCH[:-1]), key=len)


def propose(view, name, files, parent="mine", **fields):
    described = json.dumps({"parent": parent, "hypothesis": "why", **fields})
    return write_folder(view / "proposals" / name, {**files, "proposal.json": described})


@pytest.mark.parametrize(
    ("path", "data", "expected"),
    [
        ("rank.py", HELPER + b"import socket", "rank.py: Line 7 imports `socket`"),
        ("rank.py", b"# coding: unicode_escape\n#\\nimport socket", "imports `socket`"),
        ("lib/new.py", b"def (", "lib/new.py: It is not valid Python"),
        ("rank.pyc", b"", "Compiled code"),
        ("rank.py", HELPER + f"A = {INPUT!r}".encode(), "The change to rank.py holds the input"),
        ("notes.txt", INPUT.encode(), "notes.txt holds the input"),
        ("rows.json", json.dumps([INPUT]).replace(" ", "\\u0020").encode(), "holds the input"),
        ("table.bin", b"\xff\1" + INPUT.encode("utf-16-le"), "holds the input"),
        ("rank.py", HELPER.replace(b"y", b"z").replace(b"Ranks", b"Sorts") + b"# why", "No change in logic"),
        ("notes.txt", b"line\n" * 50, "too large: 50 lines"),
        ("table.bin", b"\0" * 10_000, "too large: 50 lines"),
    ],
)
def test_each_check_reads_every_changed_file(path, data, expected):
    found = problems(BASE.changed({path: data}), base=BASE, banned_imports=["socket"], max_edit_lines=10)
    assert expected in found


@pytest.mark.parametrize(
    "tree",
    [
        BASE.changed({"notes.txt": b"one\nthree\n"}),
        BASE.changed({}, deleted=["notes.txt"]),
        BASE.changed(
            {"rank.py": HELPER.replace(b"first", b"_").replace(b"second", b"first").replace(b"_", b"second")}
        ),
        BASE.changed({"moved.py": HELPER}, deleted=["rank.py"]),
    ],
)
def test_a_change_outside_harness_py_is_a_change(tree):
    assert problems(tree, base=BASE, max_edit_lines=1) == ""


def test_a_docstring_that_another_module_reads_is_logic():
    base = BASE.changed({"ask.py": b"import rank\nPROMPT = rank.__doc__"})
    assert problems(base.changed({"rank.py": HELPER.replace(b"Ranks", b"Sorts")}), base=base) == ""


def test_the_diff_covers_each_kind_of_change():
    changes = {"notes.txt": b"one\n2\n", "table.bin": b"\0\0", "new.py": b"A = 1"}
    report = tree_diff(BASE, BASE.changed(changes, ["rank.py"], ["new.py"]))
    for part in ("differ: 4", "-two\n+2", "table.bin: edited. It is binary", "rank.py: deleted", "+A = 1"):
        assert part in report


def test_no_link_or_odd_path_is_read(tmp_path):
    view, secret = tmp_path / "view", write_folder(tmp_path / "outside", {"secret": "secret"}) / "secret"
    plants = {
        "soft": lambda path: path.symlink_to(secret),
        "folder": lambda path: path.symlink_to(secret.parent),
        "hard": lambda path: path.hardlink_to(secret),
        "pipe": os.mkfifo,
        "deep": lambda path: (path / ("a/" * 40)).mkdir(parents=True),
        "named": lambda path: path.with_name("a\nb").touch(),
        "huge": lambda path: (path.touch(), os.truncate(path, 200_000_000)),
    }
    for name, plant in plants.items():
        plant(propose(view, name, {"lib/a.py": ""}) / "lib/planted")
    drafts = read_drafts(view)
    assert len(drafts) == len(plants) and all(draft.problem and not draft.others.files for draft in drafts)


@pytest.mark.parametrize(
    ("written", "deleted", "message"),
    [
        ({}, ["../meta-harness.toml"], "does not have"),
        ({}, ["harness.py"], "harness.py is missing"),
        ({"rank.py": b""}, ["rank.py"], "both has and deletes"),
        ({"rank.py/a": b""}, [], "both a file and a folder"),
        ({str(n): b"" for n in range(101)}, [], "over 100 files"),
        ({"big": b"x" * 1_000_001}, [], "big is over"),
    ],
)
def test_changes_that_cannot_be_made(written, deleted, message):
    with pytest.raises(RequestError, match=message):
        Draft("a", others=Tree().changed(written), deleted=deleted).applied_to(BASE)


def test_the_journal_keeps_a_drafts_files_and_reads_that_of_format_1(tmp_path):
    layout = Layout(tmp_path)
    layout.ensure()
    journal = Journal(
        1, 1, "hand", "", 0.0, "", [Draft("a", others=Tree().changed({"b": b"\xff"}), deleted=["c"])]
    )
    journal.save(layout)
    assert Journal.load(layout) == journal and Journal.load(layout).drafts[0].others.read("b") == b"\xff"
    layout.journal.write_text(json.dumps(vars(journal) | {"drafts": [{"name": "a", "source": "x"}]}))
    assert Journal.load(layout).drafts == [Draft("a", "x")]


@pytest.fixture
def seeded(folder):
    write_folder(folder.root / "mine")
    folder.configure(search={"seeds": ["mine"], "candidates": 3})
    with folder.open() as run:
        run.results.register_seeds()
    return folder


def test_a_proposal_holds_only_what_changes(seeded):
    with seeded.open() as run:
        view = run.analyze().path
        propose(view, "small", {"data/prefix.txt": "Sort: "}, deleted=["data/old.bin"])
        propose(view, "crashing", {"words.py": "def ask(query):\n    return 1 / 0"})
        shutil.copytree(view / "candidates/mine", view / "proposals/copied")
        propose(view, "copied", {"data/prefix.txt": "Copy: "})
    # The parent is the version that the proposer saw.
    (seeded.root / "mine/words.py").write_text("def ask(query):\n    return query")
    with seeded.open() as run:
        run.results.register_seeds()
        result = run.loop.wait(iteration.submit(run.evaluator))
        assert result.candidates == ("copied", "small") and "words.py:ask:2" in result.rejected["crashing"]
        small = run.results.candidate("small").tree
        assert {path: small.text(path) for path in small.files} == {
            "data/prefix.txt": "Sort: ",
            "harness.py": FILES["harness.py"],
            "words.py": FILES["words.py"],
        }
        assert run.results.candidate("copied").tree.files.keys() == FILES.keys()
        assert "-Route: \n+Sort: " in iteration.open_context(run.evaluator).diff("small")
        artifact = hypotheses_page(
            run.results.analysis,
            run.results.layout,
            run.results.analysis.named("proposal_results", candidates=["small"]),
        )
    assert "+Sort: " in artifact and "data/old.bin: deleted" in command(seeded, "diff", "small")
    command(seeded, "report", seeded.root / "report.html")
    assert "deleted, binary" in (seeded.root / "report.html").read_text()


def test_shown_files_are_shared_kept_and_restored(seeded):
    with seeded.open() as run:
        child = run.results.candidate("mine").tree.changed({"words.py": b"pass"})
        run.results.register([(Candidate("child", child, "mine"), None)])
        view = run.analyze().path
        mine, shared = (view / "candidates" / name / "data/prefix.txt" for name in ("mine", "child"))
        assert mine.samefile(shared)
        assert read_file(view, PurePosixPath("candidates/child/data/prefix.txt"), 99) == b"Route: "
        before = mine.stat().st_ctime_ns
        run.analyze()
        assert mine.stat().st_ctime_ns == before
        for tamper in (lambda: mine.write_text("Other: "), shared.unlink, mine.with_name("extra").touch):
            tamper()
            run.analyze()
            assert mine.read_text() == shared.read_text() == "Route: "
            assert sorted(os.listdir(mine.parent)) == ["old.bin", "prefix.txt"]
