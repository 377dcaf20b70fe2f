"""Single cases, on a bucket in memory."""

import json
import os
import random
import shutil
import sqlite3
import time
from contextlib import closing

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from meta_harness.core.observer import Observer
from meta_harness.erasure.rows import with_column
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.records import Candidate, Tree
from meta_harness.store.blobs import Blobs
from meta_harness.store.compaction import Edit, compact_tables, rewrite_tables
from meta_harness.store.history import commit_candidate
from meta_harness.store.layout import BusyError, writer_lock
from meta_harness.store.ledger import Charge, Ledger, User
from meta_harness.store.remote import transfer
from meta_harness.store.remote.lease import Lease, hold_lease
from meta_harness.store.remote.manifest import HEAD, object_name, put_object, read_head, read_index
from meta_harness.store.remote.paths import Part
from meta_harness.store.reply_uses import UnneededReplies
from meta_harness.store.schema import SCHEMAS
from tests.remote.copies import Copy, MemoryBucket


@pytest.fixture
def bucket():
    return MemoryBucket()


@pytest.fixture
def one(tmp_path, bucket):
    return Copy(tmp_path / "one", bucket)


@pytest.fixture
def two(tmp_path, bucket):
    return Copy(tmp_path / "two", bucket)


def register(copy, serial, name, version, **fields):
    row = {"serial": serial, "candidate": name, "version": version, "iteration": 0, "origin": "agent"}
    row |= {"commit": os.urandom(20).hex(), "created_at": time.time_ns() // 1000}
    copy.store.append("candidates", [row | fields], name=f"{serial:06}")


def buy(copy, key, reply="reply"):
    with Ledger(copy.layout.ledger) as ledger:
        ledger.lookup(key, User("seed", "setup", "search"))
        ledger.record(Charge(time.time(), "run", 0, "model", "seed", "search", "m", 1, 1, 1.0), (key, reply))


def replies(copy):
    with closing(sqlite3.connect(copy.layout.ledger)) as ledger:
        return sorted(key for (key,) in ledger.execute("SELECT key FROM replies"))


def test_only_what_is_new_moves(one, two, bucket, monkeypatch):
    monkeypatch.setattr(transfer, "PIECE_BYTES", 300_000)
    data = random.Random(0).randbytes(700_000)
    blob = Blobs(one.layout).put(data)
    buy(one, b"large key 1", data.hex())
    one.push(), two.pull()
    assert Blobs(two.layout).get(blob) == data
    buy(one, b"small key 2")
    assert max(one.push().bytes, two.pull().bytes) < 10_000
    assert replies(two) == replies(one)
    bucket.requests.clear()
    one.push(), one.pull(), two.push(), two.pull()
    assert bucket.requests == {"get": 4}


def test_small_pushes_are_joined_into_few_objects(one, two, bucket, monkeypatch):
    monkeypatch.setattr(transfer, "_MOST_SMALL_PACKS", 2)
    blobs = []
    for number in range(6):
        blobs.append(Blobs(one.layout).put(b"%d" % number))
        one.push()
    assert len(bucket.list("objects")) <= 4
    two.pull()
    assert [Blobs(two.layout).get(blob) for blob in blobs] == [b"%d" % number for number in range(6)]


def test_what_a_copy_lost_comes_back_and_stays_on_the_remote(one):
    register(one, 1, "seed", "v")
    buy(one, b"a long key")
    blob = Blobs(one.layout).put(b"content")
    one.push()
    one.store.path("candidates", "000001").unlink()
    Blobs(one.layout).path(blob).write_bytes(b"damaged")
    one.layout.ledger.unlink()
    assert one.push().files == 0
    assert one.rows("candidates", "candidate") == [("seed",)]
    assert (Blobs(one.layout).get(blob), replies(one)) == (b"content", [b"a long key"])


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_remote_that_was_put_back_or_lost_is_restored_as_it_was(one, two, bucket, is_gone):
    def advance(number):
        register(one, number, f"idea{number}", f"v{number}", iteration=number)
        one.store.append("releases", [{"serial": number}])
        buy(one, b"long key %d" % number)
        one.push()

    advance(1)
    earlier = {} if is_gone else dict(bucket.objects)
    advance(2)
    compact_tables(one.store.generations)
    bucket.objects = earlier
    one.push(), two.pull()
    assert two.rows("candidates", "serial", "iteration") == [(1, 1), (2, 2)]
    assert len(two.rows("releases", "serial")) == len(two.rows("charges", "at")) == len(replies(two)) == 2


def test_a_name_that_both_took_gives_way_with_all_that_refers_to_it(one, two):
    register(one, 1, "baseline", "base", origin="seed")
    one.push(), two.pull()
    register(one, 2, "idea", "first", iteration=1)
    register(one, 3, "same", "equal", iteration=1)
    register(one, 4, "baseline", "edited", origin="seed")
    register(two, 2, "idea", "second", iteration=1)
    register(two, 3, "same", "equal", iteration=1)
    register(two, 4, "child", "third", iteration=2, parent="idea@second")
    two.store.append("trials", [{"trial_id": 1, "candidate": "idea", "version": "second"}])
    two.store.append("merges", [{"iteration": 2, "candidate": "both", "parent_serial": 2, "other_serial": 3}])
    two.layout.journal.write_text('{"iteration": 3}')
    one.push()
    assert "this copy's is now `idea-second`" in " ".join(two.push().notes)
    one.pull()
    assert one.rows("candidates", "serial", "candidate", "version", "iteration", "parent")[3:] == [
        (4, "baseline", "edited", 0, None),
        (5, "baseline", "base", 0, None),
        (6, "idea-second", "second", 2, None),
        (7, "child", "third", 3, "idea-second@second"),
    ]
    assert one.rows("trials", "candidate") == [("idea-second",)]
    assert one.rows("merges", "iteration", "parent_serial", "other_serial") == [(3, 6, 3)]
    assert json.loads(one.layout.journal.read_text()) == {"iteration": 4}


def test_a_new_copy_does_not_take_a_name_that_was_compacted_away(one, two):
    for number in (1, 2):
        one.store.append("merges", [{"iteration": number}], name=f"{number:06}")
    compact_tables(one.store.generations)
    one.push(), two.pull()
    two.store.append("merges", [{"iteration": 2}], name="000002")
    assert two.rows("merges", "iteration") == [(1,), (2,)]


def test_any_copy_can_prune_the_replies_that_no_copy_needs(one, two):
    buy(one, b"unneeded key"), buy(one, b"needed key")
    one.push(), two.pull()
    with Ledger(one.layout.ledger) as ledger:
        ledger.lookup(b"needed key", User("leader", "setup", "search"))
    one.push(), two.pull()
    UnneededReplies(two.layout.ledger, time.time() + 1, lambda user: user.candidate == "leader").remove()
    two.push(), one.pull()
    assert replies(one) == replies(two) == [b"needed key"]
    assert one.push().files == 0


def test_a_removed_blob_leaves_everywhere_unless_a_new_row_names_it(one, two, bucket):
    blobs = Blobs(one.layout)
    expired, sent_again = blobs.put(b"expired"), blobs.put(b"sent again")
    one.push(), two.pull()
    for each in (expired, sent_again):
        blobs.remove(blobs.path(each))
    two.store.append("requests", [{"request_id": "r", "input": f"[file:{sent_again}.png]"}])
    commit_candidate(two.layout.history, Candidate("idea", Tree.of("#"), origin="agent"), 1, None, None)
    one.push()
    with writer_lock(two.layout):
        two.push()
    one.pull()
    for copy in (one, two):
        assert [each in Blobs(copy.layout) for each in (expired, sent_again)] == [False, True]
    assert expired not in {c.sha256 for c in read_index(bucket, read_head(bucket)[0]).contents().values()}


def test_rows_that_both_copies_redacted_are_there_once(one, two):
    tables = {"steps": "input", "imported_steps": "message"}
    for table, column in tables.items():
        key = {"trial_id": 1, "import_id": "i", "batch": 1}
        one.store.append(table, [key | {"step": n, column: text} for n, text in enumerate(["a", "b", "ab"])])
    one.push(), two.pull()
    for copy, word in ((one, "a"), (two, "b")):
        edits = {
            table: Edit(
                lambda rows, column=column, word=word: pc.match_substring(rows[column], word),
                change=lambda rows, column=column, word=word: with_column(rows, column, [f"no {word}"] * 2),
            )
            for table, column in tables.items()
        }
        rewrite_tables(copy.store.generations, edits)
    one.push(), two.push()
    for table, column in tables.items():
        assert two.rows(table, "step", column) == [(0, "no a"), (1, "no b"), (2, "no a")]


def test_steps_keep_their_order_when_a_merge_takes_some_out(one, two):
    def step(number):
        return tuple({"trial_id": 1, "step": number}.get(column) for column in SCHEMAS["steps"].names)

    groups = ([step(number) for number in range(at, at + 50)] for at in range(0, 1000, 50))
    one.store.append_groups("steps", groups, name="long")
    one.push(), two.pull()
    for copy, edit in (
        (one, Edit(lambda rows: pc.equal(rows["step"], 0))),
        (two, Edit(lambda rows: pc.equal(rows["step"], 999))),
    ):
        rewrite_tables(copy.store.generations, {"steps": edit})
    one.push(), two.push()
    [file] = two.store.generations.current.glob("steps/+*.parquet")
    assert pq.ParquetFile(file).read()["step"].to_pylist() == list(range(1, 999))


def test_a_cache_moves_alone(one, two):
    register(one, 1, "seed", "v")
    buy(one, b"long key 1")
    one.push(), two.pull(Part.CACHE)
    assert (replies(two), two.rows("candidates", "serial")) == ([b"long key 1"], [])
    buy(two, b"long key 2")
    two.push(Part.CACHE), one.pull(), two.pull()
    for copy in (one, two):
        assert (
            len(replies(copy)),
            len(copy.rows("charges", "at")),
            len(copy.rows("candidates", "serial")),
        ) == (2, 2, 1)


def test_another_workspaces_remote_is_refused_unless_joined(one, two):
    register(one, 1, "seed", "v")
    one.push()
    with pytest.raises(InputError, match="belongs to another workspace"):
        two.push()
    register(two, 1, "other", "w")
    with pytest.raises(InputError, match="belongs to another workspace"):
        two.pull()
    two.pull(join=True), two.push(), one.pull()
    assert one.rows("candidates", "serial", "candidate") == [(1, "seed"), (2, "other")]


@pytest.mark.parametrize(
    "path",
    [
        *("files/../escaped", "files//escaped", "/escaped", "outside/../../../escaped", "files/.git/config"),
        *("files/Store/prefect/password", "store/prefect/password", "store/history.git/config", "rows/../x"),
        "tables/unknown/a.parquet",
    ],
)
def test_a_manifest_cannot_name_what_does_not_travel(one, two, bucket, path):
    listing_instead(one, bucket, path)
    with pytest.raises(InputError, match="no part of a workspace"):
        two.pull()


def test_a_pull_does_not_write_through_a_link(one, two, bucket, tmp_path):
    listing_instead(one, bucket, "files/data/escaped")
    (tmp_path / "private").mkdir()
    (two.root / "data").symlink_to(tmp_path / "private")
    assert two.pull().conflicts == ("data/escaped",)
    assert os.listdir(tmp_path / "private") == []


def listing_instead(copy, bucket, path):
    Blobs(copy.layout).put(b"content")
    copy.push()
    head, _ = read_head(bucket)
    index = read_index(bucket, head)
    index.files = {path: next(iter(index.files.values()))}
    data = index.model_dump_json().encode()
    head.index = object_name(head.serial, data)
    put_object(bucket, head.index, data)
    bucket.put(HEAD, head.model_dump_json().encode())


def test_a_damaged_or_newer_remote_is_refused(one, two, bucket):
    Blobs(one.layout).put(b"content")
    one.push()
    head, _ = read_head(bucket)
    [name] = read_index(bucket, head).objects()
    for spoil in (lambda: put_object(bucket, name, b"CONTENT"), lambda: bucket.delete(f"objects/{name}")):
        spoil()
        with pytest.raises(MetaHarnessError, match="missing or fails its checksum"):
            two.pull()
    assert not two.layout.blobs.exists()
    for data, cause in ((b'{"format": 2}', "a newer release"), (b"<html>", "is damaged")):
        bucket.put(HEAD, data)
        with pytest.raises(InputError, match=cause):
            one.push()


def test_a_server_that_ignores_conditions_is_refused(one, bucket):
    put = bucket.put
    bucket.put = lambda key, data, over=None: put(key, data)
    with pytest.raises(InputError, match="no conditional writes"):
        one.push()
    assert HEAD not in bucket.objects


def test_a_copied_folder_doubles_nothing(one, bucket, tmp_path):
    one.push()
    register(one, 1, "idea", "v", iteration=1)
    buy(one, b"a long key")
    shutil.copytree(one.root, tmp_path / "twin")
    twin = Copy(tmp_path / "twin", bucket)
    register(twin, 2, "next", "w", iteration=2)
    compact_tables(twin.store.generations)
    one.push(), twin.push()
    assert twin.rows("candidates", "serial", "iteration") == [(1, 1), (2, 2)]
    assert len(twin.rows("charges", "at")) == 1


def test_a_lease_is_renewed_ends_with_its_holder_and_says_when_it_was_lost(bucket):
    def hold(holder, wait_s=0, term_s=60):
        return hold_lease(bucket, holder, wait_s, Observer(), term_s)

    assert Lease(bucket, "dead", -1).take() is None
    with hold("first", term_s=0.5):
        puts = bucket.requests["put"]
        while bucket.requests["put"] == puts:
            time.sleep(0.01)
    with hold("second") as lease:
        with pytest.raises(BusyError, match="second has the lease"), hold("third"):
            pass
        assert Lease(bucket, "second", 60).take() is None
    assert lease.lost
    assert Lease(bucket, "third", 60).take() == "second"


def test_a_slow_push_that_is_overtaken_does_not_start_afresh_each_time(one, two, bucket):
    one.push(), two.pull()
    Blobs(one.layout).put(random.Random(0).randbytes(300_000))
    overtakes, sent = iter(range(4)), []

    def overtake(verb, key):
        sent.extend([key] * (verb == "put" and "-300000-" in key))
        if (verb, key) == ("put", HEAD) and (number := next(overtakes, None)) is not None:
            bucket.before = lambda *_: None
            buy(two, b"long key %d" % number)
            two.push()
            bucket.before = overtake

    bucket.before = overtake
    one.push()
    head, _ = read_head(bucket)
    assert (len(sent), len(replies(one))) == (2, 4)
    assert bucket.list("objects") == read_index(bucket, head).objects() | {head.index}
