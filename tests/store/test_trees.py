"""Trees in the store: their identity, their rows and blobs, their history and their repair."""

import os
import pickle
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meta_harness import release
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.records import Candidate, Tree, digest
from meta_harness.store.blobs import Blobs
from meta_harness.store.history import Base, commit_files, read_tree
from meta_harness.store.layout import Layout
from meta_harness.store.repair import repair
from meta_harness.store.tables import Store
from meta_harness.store.trees import Trees
from meta_harness.workspace import Workspace
from tests.support.releases import command
from tests.support.trees import write_folder
from tests.support.workspaces import run_read_only

BIG = Tree.of("pass").changed(
    {f"src/{n % 7}/{n}.txt": b"%d" % n for n in range(120)}, executable=["src/1/1.txt"]
)
CHILD = BIG.changed({"src/0/0.txt": b"edited", "new.bin": b"\xff\0"}, deleted=["src/2/2.txt"])
GRANDCHILD = CHILD.changed({"src/3/3.txt": b"again"})
FAMILY = {"big": (BIG, None), "child": (CHILD, "big"), "grandchild": (GRANDCHILD, "child")}


def test_a_lone_harness_keeps_the_digest_of_its_source():
    assert Tree.of("# é\r\n").version == digest("# é\r\n")
    others = [Tree().changed({"harness.py": b"x"}, executable=["harness.py"]), Tree().changed({"a.py": b"x"})]
    assert len({Tree.of("x").version, *(tree.version for tree in others)}) == 3


@pytest.mark.parametrize(
    "path",
    ["../x", "/x", "a//b", "a/./b", ".git/config", "a\\b", "a\nb", "\udcff", "x" * 300, "harness.py/x"],
)
def test_an_unsafe_path_is_refused(path):
    with pytest.raises(InputError, match="Rename"):
        Tree.of("").changed({path: b""})


EDITS = st.dictionaries(
    st.sampled_from(["a", "b", "c/d", "c/e", "f", "g"]), st.sampled_from([None, b"", b"\xff"])
)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(EDITS, min_size=1, max_size=5))
def test_any_line_of_edits_is_read_back(tmp_path_factory, edits):
    import pyarrow.parquet as pq

    layout = Layout(tmp_path_factory.mktemp("trees"))
    layout.ensure()
    Store(layout.store).generations.folder.mkdir()

    def stored():
        files = list(layout.store.glob("tables/0/trees/*.parquet"))
        return Trees(layout, lambda: [row for file in files for row in pq.read_table(file).to_pylist()])

    line = [Tree.of("pass")]
    for edit in edits:
        written = {path: data for path, data in edit.items() if data is not None}
        line.append(line[-1].changed(written, line[-1].files.keys() & edit.keys() - written.keys()))
        stored().add(line[-1], line[-2].version)
    for tree in line:
        copy = pickle.loads(pickle.dumps(stored().get(tree.version, tree.source)))
        assert {path: copy.read(path) for path in copy.files} == {
            path: tree.read(path) for path in tree.files
        }


@pytest.fixture
def family(folder):
    with folder.open() as run:
        for name, (tree, parent) in FAMILY.items():
            run.results.register([(Candidate(name, tree, parent), None)])
    return folder


def assert_whole(folder):
    with folder.open() as run:
        for name, (tree, _) in FAMILY.items():
            found = run.results.candidate(name).tree
            assert found == tree and all(found.read(path) == tree.read(path) for path in tree.files)


def test_only_what_changed_is_stored(family):
    layout = Layout(family.root)
    assert len(list(layout.blobs.glob("*/*"))) == len(BIG.files) + 3
    assert family.sql("select count(*) from stored('trees')") == [(len(BIG.files) + 3 + 4,)]
    assert_whole(family)
    for name, commit in family.sql('select candidate, "commit" from versions'):
        assert read_tree(layout.history, commit) == FAMILY[name][0]
    subprocess.run(["git", "-C", layout.history, "fsck", "--strict"], check=True, capture_output=True)


def test_the_history_follows_a_file_that_becomes_a_folder_and_back(tmp_path):
    one = Tree.of("").changed({"a": b"1", "b/c": b"2", "d": b"3"})
    two = one.changed({"a/x": b"1", "b": b"2", "d": b"3"}, ["a", "b/c"], executable=["d"])
    base = None
    for tree in (one, two, one):
        base = Base(commit_files(tmp_path / "history.git", "a", tree, ["a"], {"Origin": "user"}, base), tree)
        assert read_tree(tmp_path / "history.git", base.commit) == tree


def test_the_view_lists_each_file_and_its_change(family):
    family.evaluate("ask")
    listed = "select path, sha256, size, executable from files where candidate = ?"
    ask = Tree.of((family.root / "ask.py").read_text())
    for name, tree in (("ask", ask), ("big", BIG), ("grandchild", GRANDCHILD)):
        assert family.sql(listed, name) == [(path, *file) for path, file in tree.files.items()]
    assert family.sql("select candidate, path, change from files where change <> 'same'") == [
        ("child", "new.bin", "added"),
        ("child", "src/0/0.txt", "edited"),
        ("grandchild", "src/3/3.txt", "edited"),
    ]


def test_cut_rows_are_rebuilt_from_the_history(family):
    # The largest file is the base of the others.
    base = max(family.root.glob("store/tables/0/trees/*.parquet"), key=os.path.getsize)
    for path in (base, *family.root.glob("store/tables/0/candidates/*.parquet")):
        os.truncate(path, 20)
    assert_whole(family)


def test_damaged_and_lost_blobs_are_reported_and_rebuilt(family):
    layout = Layout(family.root)
    blobs, keys = Blobs(layout), [CHILD.files[path].sha256 for path in ("new.bin", "src/5/5.txt")]
    blobs.path(keys[0]).write_bytes(b"other")
    blobs.path(keys[1]).unlink()
    for key in keys:
        with pytest.raises(MetaHarnessError, match="doctor"):
            blobs.get(key)
    assert any("rebuilt" in note for note in repair(layout, thorough=True))
    assert repair(layout, thorough=True) == []
    assert_whole(family)
    shutil.rmtree(layout.history)
    blobs.path(keys[0]).unlink()
    assert "Files of `child` are lost" in " ".join(repair(layout, thorough=True))


def test_a_folder_is_scored_followed_released_and_exported(folder, tmp_path):
    mine = write_folder(folder.root / "mine.v1")
    (mine / ".env").write_text("KEY=secret")
    (mine / "release.json").write_text("{}")
    assert "100" in command(folder, "eval", "mine.v1")
    assert ".env" not in command(folder, "show", "mine.v1") and "data/prefix.txt" in command(
        folder, "show", "mine.v1"
    )
    released = release.promote(Workspace(folder.root), "mine.v1")

    (mine / "data/prefix.txt").write_text("Edited: ")
    assert folder.sql("select status from candidates where candidate = 'mine.v1'") == [("pending",)]
    assert command(folder, "show", "mine.v1", "--file", "data/prefix.txt") == "Edited: "
    (folder.root / "store/live.json").write_text("cut")
    assert release.live(Workspace(folder.root)) == released

    command(folder, "export", "harness", "mine.v1", str(tmp_path / "out"))
    shutil.rmtree(folder.root)
    script = "from predict import load; print(load(model=str).predict('x'))"
    done = subprocess.run(
        [sys.executable, "-S", "-c", script], cwd=tmp_path / "out", capture_output=True, text=True
    )
    assert done.stdout == "{'label': 'Route: x'}\n", done.stderr


def test_a_folder_with_a_candidates_name_is_taken_as_a_path_or_once_the_file_is_gone(folder):
    folder.run_trials("other", "pass")
    write_folder(folder.root / "other")
    with folder.open() as run:
        assert run.results.resolve("other").tree.is_lone_harness
        assert not run.results.resolve("other/").tree.is_lone_harness
        run.results.resolve("other.py")
        (folder.root / "other.py").unlink()
        assert not run.results.resolve("other").tree.is_lone_harness


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("rows.csv", "../test.csv", "cannot hold"),
        ("loop", ".", "holds it"),
        ("score.json", "words.py", "uses that name"),
    ],
)
def test_a_folder_is_refused_for_what_it_holds(folder, name, target, message):
    (write_folder(folder.root / "mine") / name).symlink_to(target)
    with folder.open() as run, pytest.raises(InputError, match=message):
        run.results.resolve("mine")


def test_the_workspace_is_no_harness_folder(folder):
    write_folder(folder.root)
    with folder.open() as run, pytest.raises(InputError, match="folder of its own"):
        run.results.resolve(".")


def test_a_read_only_workspace_gives_stored_and_edited_files(folder, tmp_path):
    with folder.open() as run:
        run.results.resolve(str(write_folder(folder.root / "mine")))
    (folder.root / "mine/data/prefix.txt").write_text("Edited: ")
    script = '"$@" show mine --file data/prefix.txt; "$@" show mine --file words.py'
    assert run_read_only(folder, script, tmp_path).startswith("Edited: def ask")
