import sqlite3
from contextlib import closing

import pyarrow.parquet as pq

from meta_harness.store.compaction import compact_tables
from meta_harness.store.generations import MERGED
from meta_harness.store.ledger import Charge, Ledger
from meta_harness.store.tables import Store

CHARGE = Charge(1.0, "serve", 0, "model", None, None, "m", 1, 1, 0.5)


def test_a_flush_reads_no_history_and_a_repeated_batch_still_counts_once(tmp_path):
    store = Store(tmp_path)
    store.create()
    with Ledger(tmp_path / "calls.sqlite") as ledger, closing(sqlite3.connect(ledger.path)) as database:

        def pay():
            ledger.record(CHARGE)
            ledger.copy_charges(store)

        pay()
        pay()
        compact_tables(store.generations)
        with database:
            database.execute("UPDATE batches SET written = 0")
        ledger.copy_charges(store)
        table = store.generations.current / "charges"
        # Reading it would now fail.
        (table / MERGED).unlink()
        (table / MERGED).mkdir()
        pay()
        plan = database.execute("EXPLAIN QUERY PLAN SELECT * FROM batches WHERE NOT written ORDER BY last")
        assert "INDEX unwritten" in str(plan.fetchall())
    assert sum(pq.read_metadata(file).num_rows for file in table.glob("*.parquet")) == 3
