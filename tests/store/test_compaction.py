"""Compaction, under readers, appenders and kills; and plain clients of the catalog."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from subprocess import run
from sys import executable

import duckdb
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from meta_harness.errors import MetaHarnessError
from meta_harness.evaluation.project import Project
from meta_harness.store import compaction, generations
from meta_harness.store.compaction import Edit, compact_tables, rewrite_tables
from meta_harness.store.tables import Store
from tests.support.workspaces import ASK, compact


def charged(generation):
    """What a plain client finds: the numbers that were appended."""
    with duckdb.connect() as client:
        return [
            n
            for (n,) in client.sql(
                f"select iteration from '{generation}/charges/*.parquet' order by 1"
            ).fetchall()
        ]


def filled(folder, files=3):
    folder.mkdir(exist_ok=True)
    store = Store(folder)
    store.generations.folder.mkdir()
    for n in range(files):
        store.append("charges", [{"iteration": n}], name=f"batch{n}")
    return store


def test_views_keep_their_rows_and_an_open_client_keeps_up(folder, monkeypatch, tmp_path):
    folder.run_trials("ask")
    folder.run_trials("other", ASK.replace("(query)", "('Now ' + query)"))
    views = ("versions", "stored_trials", "steps", "charges", "leaderboard", "samples")
    before = [sorted(map(str, folder.sql(f"from {table}"))) for table in views]
    monkeypatch.chdir(tmp_path)
    with duckdb.connect(folder.root / "catalog.duckdb") as early:
        with folder.open() as writer:
            done, again = compact(writer), compact(writer)
        assert done.files_after < done.files_before and again.files_before == again.files_after
        assert [sorted(map(str, folder.sql(f"from {table}"))) for table in views] == before
        folder.run_trials("third", ASK)
        assert early.sql("select count(*), min(n) from leaderboard").fetchall() == [(3, 12)]
    monkeypatch.setattr(generations, "GRACE_S", -10)
    compact_tables(tables := Store(folder.root / "store").generations)
    assert len(tables.all()) == 1
    folder.sql("select 1")
    with duckdb.connect(folder.root / "catalog.duckdb") as late:
        assert late.sql("select count(*) from trials").fetchall() == [(36,)]
    assert not list(folder.root.glob("catalog-*"))


def test_a_plain_client_on_a_copy_never_reads_the_original(folder, tmp_path):
    folder.run_trials("ask")
    folder.root = shutil.copytree(folder.root, folder.root / "catalog copy")
    with duckdb.connect(folder.root / "catalog.duckdb", read_only=True) as client:
        for view in ("leaderboard", "trials", "steps", "samples", "spend", "candidates"):
            with pytest.raises(duckdb.Error, match="moved or copied"):
                client.sql(f"select count(*) from {view}").fetchall()
    folder.sql("select 1")
    (tmp_path / "link").symlink_to(folder.root)
    with duckdb.connect() as client:
        client.execute(f"attach '{tmp_path}/link/catalog.duckdb' as mine (read_only)")
        assert client.sql("select score from mine.leaderboard").fetchall() == [(1,)]
        [(tags,)] = client.sql("select tags from duckdb_databases() where path is not null").fetchall()
        assert "v1.0.0" in tags["storage_version"]


def test_a_name_is_taken_once_even_after_its_file_was_merged(tmp_path):
    store = filled(tmp_path)
    for n in (3, 4):
        compact_tables(store.generations)
        store.append("charges", [{"iteration": 1}], name="batch1")
        store.append("charges", [{"iteration": n}], name=f"batch{n}")
    assert [charged(each) for each in store.generations.all()] == [[0, 1, 2, 3, 4]] * 3


def test_row_groups_hold_one_candidate_each_and_large_files_are_only_linked(tmp_path, monkeypatch):
    store = filled(tmp_path, 0)
    for part in range(2):
        store.append("steps", [{"candidate": "ab"[n % 2], "sample_id": f"{n}-{part}"} for n in range(512)])
    store.append("steps", [{"input": os.urandom(50_000).hex()}], name="large")
    inode = store.path("steps", "large").stat().st_ino
    monkeypatch.setattr(compaction, "_GROUP_ROWS", 512)
    monkeypatch.setattr(compaction, "_SMALL_BYTES", 40_000)
    compact_tables(store.generations)
    [merged] = store.generations.current.glob("steps/+merged*")
    groups = [group["columns"][1]["statistics"] for group in pq.read_metadata(merged).to_dict()["row_groups"]]
    assert [(group["min"], group["max"]) for group in groups] == [("a", "a"), ("b", "b")]
    assert store.path("steps", "large").stat().st_ino == inode


def test_a_damaged_file_stops_it_and_changes_nothing(tmp_path):
    store = filled(tmp_path)
    store.path("charges", "batch1").write_text("damaged")
    with pytest.raises(MetaHarnessError, match=r"stays as it is.*batch1"):
        compact_tables(store.generations)
    assert [path.name for path in store.generations.folder.glob("*/")] == ["0"]


def test_readers_see_each_row_once_while_others_append_and_compact(tmp_path):
    store, stop = filled(tmp_path), threading.Event()
    appended = 3

    def append():
        nonlocal appended
        while not stop.wait(0.002):
            store.append("charges", [{"iteration": appended}])
            appended += 1

    def read(place):
        reads = 0
        while not stop.is_set():
            least, found = appended, charged(store.generations.all()[place])
            assert found[:least] == list(range(least)) and len(set(found)) == len(found)
            reads += 1
        return reads

    with ThreadPoolExecutor() as pool:
        appender, *readers = pool.submit(append), pool.submit(read, 0), pool.submit(read, -1)
        try:
            while len(store.generations.all()) < 7 and not appender.done():
                compact_tables(store.generations)
        finally:
            stop.set()
    appender.result()
    assert all(reader.result() for reader in readers)
    assert all(charged(each) == list(range(appended)) for each in store.generations.all())


# Forks for each store, and kills the child just before its nth change to the file system.
KILLED = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from meta_harness.store import generations
from meta_harness.store.compaction import compact_tables
from meta_harness.store.tables import Store
for n in itertools.count():
    store = Store(shutil.copytree(sys.argv[1], Path(sys.argv[2], str(n))))
    if not os.fork():
        changes = itertools.count()
        def hook(event, arguments):
            if event in ("os.rename", "os.link", "os.remove", "os.rmdir") and next(changes) == n:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        store.append("charges", [{"iteration": 3}], name="last")
        generations.GRACE_S = -10
        compact_tables(store.generations)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(status)
"""


def test_a_kill_at_any_change_loses_and_doubles_nothing(tmp_path):
    store = filled(tmp_path / "start")
    compact_tables(store.generations)
    run([executable, "-c", KILLED, store.folder, tmp_path / "killed"], check=True, timeout=300)
    killed = [Store(folder) for folder in (tmp_path / "killed").iterdir()]
    assert len(killed) > 15
    for store in killed:
        assert all(charged(each) in ([0, 1, 2], [0, 1, 2, 3]) for each in store.generations.all())
        store.append("charges", [{"iteration": 3}], name="last")
        compact_tables(store.generations)
        assert all(charged(each) == [0, 1, 2, 3] for each in store.generations.all())
        assert not list(store.generations.folder.glob(".*/"))


def odd(rows):
    return pc.equal(pc.bit_wise_and(rows["iteration"], 1), 1)


def test_a_rewrite_edits_rows_that_arrive_meanwhile_and_records_each_file(tmp_path):
    store = filled(tmp_path, 2)
    late = [[{"iteration": 2}, {"iteration": 3}]]

    def chosen(rows):
        while late:
            store.append("charges", late.pop(), name="late")
        return odd(rows)

    assert rewrite_tables(store.generations, {"charges": Edit(chosen, ["iteration"])}) == {"charges": 2}
    store.append("charges", [{"iteration": 1}], name="batch1")
    assert [charged(each) for each in store.generations.all()] == [[0, 1, 2, 3], [0, 2]]
    [new] = store.generations.current.glob("charges/+*")
    assert store.generations.replacements("charges") == [
        (["batch1.parquet"], None),
        (["late.parquet"], new.name),
    ]
    assert not rewrite_tables(store.generations, {"charges": Edit(odd)}, forget=True)
    assert [charged(each) for each in store.generations.all()] == [[0, 2]]


def test_few_generations_are_kept_but_never_without_one_that_is_read(folder, monkeypatch):
    monkeypatch.setattr(generations, "MOST_KEPT", 1)
    store = Store(folder.root / "store")
    with Project(folder.root).analysis() as analysis:
        for n in range(4):
            store.append("charges", [{"iteration": n}])
            store.append("charges", [{"iteration": n}])
            compact_tables(store.generations)
        assert len(store.generations.all()) == 3 and len(analysis.rows("from charges")) == 8
    compact_tables(store.generations)
    assert len(store.generations.all()) == 2
