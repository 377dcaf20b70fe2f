"""Old requests leave, and a server keeps its own store small."""

import asyncio
import os
import sqlite3
import time
from contextlib import closing

import orjson

from meta_harness.serving import upkeep
from meta_harness.serving.request_log import new_request_id
from meta_harness.store.blobs import Blobs
from meta_harness.store.compaction import compact_tables
from meta_harness.store.generations import MERGED
from meta_harness.store.ledger import Charge, Ledger, User
from meta_harness.store.tables import Store, microseconds
from meta_harness.workspace import Workspace
from tests.support.erasure import holders
from tests.support.releases import promote, served

DAY_S = 86_400


def serve_earlier(workspace, days, text, *, has_buyer=True):
    """Stores a request as a server did that many days ago; without `has_buyer`, as 0.2.0 did."""
    store, at = Store(workspace.layout.store), time.time() - days * DAY_S
    row = {"request_id": new_request_id(at), "at": microseconds(at), "input": text, "person": f"of {text}"}
    used = {"input_tokens": 3, "output_tokens": 2}
    store.append("requests", [row])
    store.append("people", [row | {"input_key": "none"}])
    store.append("request_steps", [row | used | {"output": f"Re: {text}", "cached": False}])
    with Ledger(workspace.layout.ledger) as ledger:
        entry = os.urandom(32), used | {"text": f"Re: {text}"}
        charge = Charge(at, "serve", 0, "model", "ask", "live", "m", 3, 2, 0.25)
        ledger.record(charge, entry, buyer=row["request_id"] if has_buyer else None)
        ledger.lookup(entry[0], User("ask", "setup", "train" if text == "labelled" else "live"))
        ledger.copy_charges(store)
    return row["request_id"]


def test_old_requests_go_only_when_asked_and_labels_and_spend_stay(folder):
    folder.sql("select 1")
    workspace = Workspace(folder.root)
    blobs = Blobs(workspace.layout)
    lone, twice = blobs.put(b"expired image"), blobs.put(b"sent twice")
    for each in (lone, twice):
        os.utime(blobs.path(each), (0, 0))
    serve_earlier(workspace, 32, f"expired [file:{lone}.png] [file:{twice}.png]")
    serve_earlier(workspace, 400, "expired too", has_buyer=False)
    serve_earlier(workspace, 29.9, young := f"young [file:{twice}.png]", has_buyer=False)
    workspace.label("login", request_id=(labelled := serve_earlier(workspace, 40, "labelled")))
    assert "served requests" not in str(workspace.prune()) and len(folder.sql("from requests")) == 4

    folder.configure(serve={"retention_days": 30})
    for dry_run in (True, False):
        assert {kind.kind: kind.count for kind in workspace.prune(dry_run=dry_run).kinds}[
            "served requests"
        ] == 3
    assert holders(folder.root, "expired") == set() and twice in blobs
    assert (
        folder.sql("select input from requests union all select input from request_steps") == [(young,)] * 2
    )
    with closing(sqlite3.connect(workspace.layout.ledger)) as cache:
        texts = {orjson.loads(reply)["text"] for (reply,) in cache.execute("select reply from replies")}
        assert texts == {f"Re: {young}", "Re: labelled"}
        assert cache.execute("select served_at from buyers").fetchall() == [(None,)]
    assert folder.sql("select sum(cost_usd) from spend") == [(1,)]
    assert workspace.label("billing", request_id=labelled)


async def test_a_server_compacts_and_expires_beside_a_search_while_it_answers(folder, monkeypatch):
    monkeypatch.setattr(upkeep, "POLL_S", 0.05)
    folder.configure(serve={"retention_days": 1})
    await asyncio.to_thread(folder.evaluate, "ask")
    await asyncio.to_thread(promote, folder, "ask")
    workspace = Workspace(folder.root)
    store, answered = Store(workspace.layout.store), 0
    serve_earlier(workspace, 3, "expired")
    for _ in range(upkeep.MANY_FILES):
        store.append_tuples("people", [(None,) * 5])
    writer = workspace.open()
    search = await asyncio.to_thread(writer.__enter__)
    try:
        async with served(folder) as client, asyncio.timeout(120):
            while len(store.generations.all()) < 3:
                assert (await client.predict("my parcel"))[1]["label"] == "shipping"
                answered += 1
                await asyncio.sleep(0.1)
        assert (await asyncio.to_thread(search.score, "ask"))["score"] == 1
    finally:
        await asyncio.to_thread(writer.__exit__, None, None, None)
    assert folder.sql("select input, count(*) from requests group by all") == [("my parcel", answered)]
    assert len(list(store.generations.current.glob("people/*.parquet"))) == 2
    # The record of merged files forgets the names that were made up.
    store.append_tuples("people", [(None,) * 5])
    compact_tables(store.generations)
    assert len((store.generations.current / "people" / MERGED).read_text().split()) < 10
