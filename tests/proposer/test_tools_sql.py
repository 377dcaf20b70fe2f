import asyncio
import datetime
import os

import pytest

from meta_harness.analysis.confined import MAX_QUERY_CHARS
from meta_harness.errors import RequestError
from meta_harness.proposer.tools import sql_worker
from meta_harness.proposer.tools.sql import query_folder
from tests.support.small_context import SEALED, write_table


def run_sql(view, query):
    return asyncio.run(query_folder(view, query))


@pytest.fixture
def view(small_context):
    return small_context().folder


def answer(view, query):
    """The worker's own function, without the cost of a process."""
    return sql_worker.answer(view, query, memory_mb=512)


def test_each_folder_is_a_table(view):
    at = datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC)
    write_table(view / "parquet/trials/1.parquet", sample_id=["é"], score=[1.0], at=[at])
    query = 'SELECT a.sample_id, b.sample_id AS b, a."at" FROM Trials a JOIN trials b USING (score)'
    assert run_sql(view, query + " ORDER BY 1 DESC, 2 LIMIT 1;").splitlines() == [
        '["sample_id", "b", "at"]',
        '["é", "a", "2026-01-02 00:00:00+00:00"]',
        "(1 rows)",
    ]
    assert '["trials"]' in answer(view, "SHOW TABLES")
    assert '["score", "DOUBLE"' in answer(view, "DESCRIBE trials")


def test_an_unknown_table_gets_the_list_of_tables(view):
    with pytest.raises(RequestError, match="Tables: trials"):
        run_sql(view, "FROM steps")


def test_results_are_cut_to_size(view):
    assert answer(view, "FROM range(1000000000000)").endswith(
        "[199]\n(200 rows; there are more, so filter, aggregate or use OFFSET)"
    )
    long = answer(view, "SELECT repeat('x', 100000) FROM range(50)")
    assert "more characters" in long
    assert len(long) < 40_000 and long.endswith("(50 rows)")
    assert answer(view, "SELECT repeat('x', 150), repeat('é', 300) FROM range(200)").endswith("(200 rows)")


@pytest.mark.parametrize(
    "query",
    [
        "FROM read_csv('{root}/test.csv')",
        "FROM '{root}/sealed/test.parquet'",
        "FROM read_text('{view}/../test.csv')",
        "FROM glob('{root}/*')",
        "FROM query('FROM read_text(''{root}/test.csv'')')",
        "COPY (SELECT 1) TO '{view}/parquet/trials/0.parquet'",
        "WITH w AS (COPY (SELECT 1) TO '{view}/parquet/trials/0.parquet') SELECT 1",
        "WITH w AS (COPY (SELECT 1) TO '{view}/new.csv') SELECT 1",
        "ATTACH '{view}/new.db'",
        "SET enable_external_access = true; FROM read_csv('{root}/test.csv')",
    ],
)
def test_a_query_can_open_no_file(view, query):
    def contents():
        return {path: path.read_bytes() for path in view.parent.rglob("*") if path.is_file()}

    before = contents()
    with pytest.raises(Exception, match=r"disabled by configuration|only reads"):
        answer(view, query.format(view=view, root=view.parent))
    assert contents() == before


@pytest.mark.parametrize("plant", [os.symlink, os.link, lambda _, path: os.mkfifo(path)])
def test_a_planted_file_is_refused(view, plant):
    plant(view.parent / "sealed/test.parquet", view / "parquet/trials/1.parquet")
    with pytest.raises(RequestError, match="link"):
        answer(view, "FROM trials")


def test_a_linked_folder_is_no_table(view):
    (view / "parquet/sealed").symlink_to(view.parent / "sealed")
    with pytest.raises(Exception, match="does not exist"):
        answer(view, "FROM sealed")
    (view / "parquet").rename(view / "old")
    (view / "parquet").symlink_to(view.parent)
    with pytest.raises(RequestError, match="does not exist") as refused:
        run_sql(view, "FROM sealed")
    assert SEALED not in str(refused.value)


async def test_time_memory_and_length_are_limited(view):
    with pytest.raises(RequestError, match=r"stopped after 1\.5 s"):
        await query_folder(view, "SELECT sum(hash(range)) FROM range(1000000000000)", timeout_s=1.5)
    with pytest.raises(RequestError, match=r"(?i)memory"):
        await query_folder(view, "SELECT repeat('x', 1000000000)", memory_mb=300)
    with pytest.raises(RequestError, match="Shorten"):
        await query_folder(view, " " * (MAX_QUERY_CHARS + 1))
