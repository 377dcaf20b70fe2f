"""What a connection does besides answering."""

import signal
import threading

import pytest

from meta_harness.analysis.connection import Analysis
from meta_harness.errors import MetaHarnessError
from tests.support.stored import Stored

SLOW = "select sum(hash(range)) from range(400_000_000)"


@pytest.fixture
def stored(tmp_path):
    stored = Stored(tmp_path, search=["a", "b"])
    stored.add("seed", "aa", origin="seed")
    stored.add("child", "ab", parent="seed")
    return stored


def test_a_snapshot_counts_inside_others_until_the_block_ends(stored):
    ranked = "select candidate from leaderboard"
    assert len(stored.analysis.rows(ranked)) == 2
    with stored.analysis.snapshot("trial_totals", candidate=["seed"]):
        assert stored.sql(ranked) == [("seed",)]
        assert len(stored.analysis.rows(ranked)) == 1
    with stored.analysis.snapshot("trial_totals", candidate=[]):
        assert stored.sql(ranked) == []
    assert stored.sql(ranked) == [("child",), ("seed",)]


def test_ctrl_c_during_a_query_stays_an_interrupt(stored):
    def press_soon():
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            press_soon()
            stored.analysis.rows(SLOW)
        with pytest.raises(KeyboardInterrupt), stored.analysis:
            press_soon()
            stored.sql(SLOW)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_damaged_file_is_named(stored):
    stored.store.path("trials", "cut").write_bytes(b"PAR1")
    with pytest.raises(MetaHarnessError, match=r"cut\.parquet"):
        stored.analysis.rows("from leaderboard")


def test_renamed_views_answer_to_their_earlier_names(stored):
    for earlier, name in (("tallies", "trial_totals"), ("carryover", "rescoring")):
        query = "from {} order by candidate"
        assert stored.analysis.rows(query.format(earlier)) == stored.analysis.rows(query.format(name))
    assert len(stored.sql("from tallies")) == 2


def test_the_next_connection_inherits_neither_rows_nor_settings(stored):
    path = stored.store.path("drops", "one")
    for reason in ("first", "other"):
        path.unlink(missing_ok=True)
        stored.store.append("drops", [{"candidate": reason}], name="one")
        with Analysis(stored.analysis.catalog) as analysis:
            assert analysis.rows("select candidate from stored('drops') where candidate = ?", [reason])
    with Analysis(stored.analysis.catalog) as analysis:
        analysis.user_connection().execute("create table memory.mine as select 1")
    with Analysis(stored.analysis.catalog) as analysis:
        assert analysis.rows("from duckdb_tables()") == []
