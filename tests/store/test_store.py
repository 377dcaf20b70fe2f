"""The format, the git history, the lock and the disk."""

import os
import subprocess
from contextlib import suppress

import pyarrow.parquet as pq
import pytest

from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.records import Candidate, Tree
from meta_harness.store.schema import SCHEMAS
from tests.support.workspaces import ASK, Folder


def git(folder, *arguments):
    command = ["git", "-C", folder.root / "store/history.git", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_each_candidate_is_one_commit_that_git_reads(folder):
    with folder.open() as run:
        run.results.resolve("ask.py")
        run.results.resolve("ask.py")
        (folder.root / "store/history.git/HEAD.lock").touch()
        child = Candidate("child", Tree.of("# é\n"), "ask", "Shorter prompts help.", "rules", 1)
        run.results.register(
            [(child, None), (Candidate("bad", Tree.of(""), "child", origin="rules"), "It is\nempty.")]
        )
    git(folder, "fsck", "--strict")
    commits = dict(folder.sql('select candidate, "commit" from candidates'))
    assert git(folder, "rev-list", "--all", "--topo-order").split() == [
        commits[name] for name in ("bad", "child", "ask")
    ]
    assert git(folder, "show", "child:harness.py") == child.source
    assert git(folder, "log", "-1", "--format=%B", "child").strip() == (
        "child\n\nShorter prompts help.\n\nParent: ask\nOrigin: rules\nIteration: 1\nSerial: 2"
    )
    assert "Rejected: It is empty." in git(folder, "log", "-1", "bad")
    folder.write("ask", "pass")
    with folder.open():
        assert git(folder, "rev-parse", "ask~1").strip() == commits["ask"]


def test_files_have_the_declared_types_even_under_the_longest_name(folder):
    assert folder.evaluate("日" * 80, ASK)["score"] == 1
    for table, schema in SCHEMAS.items():
        assert pq.read_table(folder.root / "store/tables/0" / table).schema.types == schema.types


@pytest.mark.parametrize("name", ["a b.py", "a..b.py", "x.lock.py", "n" * 300, "absent.py"])
def test_a_bad_reference_is_refused(folder, name):
    if name[0] != "n" and name != "absent.py":
        (folder.root / name).touch()
    with folder.open() as run, pytest.raises(InputError, match=r"Rename|neither a file"):
        run.results.resolve(name)


def test_an_unknown_format_is_refused_by_readers_and_writers(folder):
    folder.sql("select 1")
    (folder.root / "store/format.json").write_text('{"version": 3}')
    for use in (lambda: folder.sql("select 1"), lambda: folder.evaluate("ask")):
        with pytest.raises(InputError, match="Upgrade"):
            use()


@pytest.mark.parametrize("name", ["store", "view"])
def test_a_folder_of_the_users_is_never_taken_over(folder, name):
    (folder.root / name).mkdir()
    (folder.root / name / "mine.txt").touch()
    with pytest.raises(InputError, match="did not write"):
        folder.run_trials("ask")


def test_what_a_crash_left_is_never_shown_and_is_swept(folder):
    folder.run_trials("ask")
    store = folder.root / "store"
    next(store.glob("tables/0/trials/ask-*")).unlink()
    left = [place / ".0123456789abcdef.tmp" for place in (folder.root, store / "tables")]
    mine = folder.root / ".mine.tmp"
    for path in (*left, mine, store / "scopes/current.json"):
        path.write_text("half")
        os.utime(path, (0, 0))
    assert folder.sql("from steps") == []
    assert folder.evaluate("ask")["score"] == 1
    assert folder.sql("select count(*) from steps where kind = 'model'") == [(12,)]
    assert mine.exists() and not any(path.exists() for path in left)


def test_a_second_writer_is_refused_and_readers_go_on(folder):
    folder.run_trials("ask")
    with folder.open():
        assert f"process {os.getpid()}" in folder.cli("eval", "nearest_neighbour", status=1).stderr
        assert folder.json("sql", "select score from leaderboard") == [{"score": 1}]
        folder.write("ask", "pass")
        assert folder.sql("select count(*) from versions") == [(1,)]
        folder.configure(model={"name": "another"})
        assert folder.sql("from leaderboard") == []


def test_first_readers_may_race(folder):
    command = folder.command("sql", "select count(*) as n from samples", "--json")
    readers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert folder.evaluate("ask")["score"] == 1
    assert [reader.communicate()[0] for reader in readers] == ['[{"n":30}]\n'] * 4
    folder.configure(model={"name": "another"})
    folder.sql("select 1")
    assert not list(folder.root.glob("catalog-*"))


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk, leaving=0):
    space = os.statvfs(disk)
    # The run under test may take some of that space first.
    with suppress(OSError), (disk / "filler").open("ab") as file:
        file.write(bytes(max(0, space.f_bavail * space.f_frsize - leaving)))


@pytest.mark.parametrize("moment", ["first use", "start", "calls", "trials"])
def test_a_full_disk_gives_a_clear_error_loses_nothing_and_resumes(small_disk, model, moment):
    folder = Folder(small_disk / "workspace", model.url)
    if moment != "first use":
        folder.run_trials("ask")
    folder.write("other", "def solve(self, query):\n    return {'label': self.model('Now: ' + query)}")
    stored = {path: path.read_bytes() for path in small_disk.rglob("*.parquet")}
    oracle = model.reply

    def filling(prompt):
        if "ticket 6 " in prompt:
            fill(small_disk)
        return oracle(prompt)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(MetaHarnessError, match=r"(?i)disk|space"):
        if moment == "calls":
            patch.setattr(model, "reply", filling)
        elif moment == "trials":
            patch.setattr(
                "meta_harness.store.trials.TrialWriter.due", property(lambda _: not fill(small_disk))
            )
        else:
            fill(small_disk, leaving=100_000 * (moment == "first use"))
        folder.run_trials("other")
    if moment != "first use":
        assert folder.sql("select candidate, score from leaderboard") == [("ask", 1)]
    (small_disk / "filler").unlink()
    assert folder.evaluate("other")["score"] == 1
    assert all(path.read_bytes() == content for path, content in stored.items())
    assert sum(prompt.startswith("Now") for prompt in model.prompts) <= 12 + 4
    git(folder, "fsck")
