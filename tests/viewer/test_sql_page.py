import asyncio
import re
from html import unescape
from urllib.parse import urlencode

import aiohttp
import duckdb
import psutil
import pytest

from meta_harness.analysis.confined_worker import confine
from meta_harness.analysis.views import load_views
from meta_harness.errors import RequestError
from meta_harness.serving.server import serving
from meta_harness.store.login import password
from meta_harness.store.schema import SCHEMAS
from meta_harness.store.tables import Store
from meta_harness.viewer import sql
from meta_harness.viewer.sql_worker import MAX_CELL_CHARS, open_views, page_of
from meta_harness.workspace import Workspace
from tests.support.viewer import get, markup

ENDLESS = "select sum(hash(range)) from range(1000000000000)"


def views_of(folder):
    """The worker's own connection, without the cost of a process."""
    with Workspace(folder.root).analysis() as analysis:
        [row] = analysis.rows("select path from duckdb_databases() where database_name = 'catalog'")
    return open_views(row["path"], memory_mb=512)


def everything(connection):
    """All rows that DuckDB can reach: those of the tables that the shipped views are made from."""
    views = {view.name for view in load_views()}
    names = [name for (name,) in connection.execute("show tables").fetchall() if name not in views]
    # Each `~TABLE` is the union of its parts.
    names = [name for name in names if " " not in name]
    return {name: str(connection.execute(f'select t::varchar from "{name}" t').fetchall()) for name in names}


def test_the_views_answer_as_in_the_command_but_without_sealed_rows(history):
    connection = views_of(history)
    confine(connection, "select 1")
    found = everything(connection)
    assert "search ticket" in found["~samples"]
    sealed = [sample for (sample,) in history.sql("select sample_id from samples where split = 'test'")]
    secrets = ("test ticket", "HIDDEN_TEST", *sealed)
    assert [(name, secret) for name, text in found.items() for secret in secrets if secret in text] == []
    for query in (
        "select candidate, score, low, rank from leaderboard",
        "select candidate, verdict, is_current from verdicts",
        "select count(*), count(input) from steps where split = 'search'",
        "select count(*) from trials where split = 'search'",
    ):
        assert connection.execute(query).fetchall() == history.sql(query) != []
    assert connection.execute("select count(*) from trials where split = 'test'").fetchall() == [(0,)]
    assert confine(views_of(history), "pivot (select split from samples) on split").columns == [
        "search",
        "train",
    ]


def test_text_that_may_be_a_sealed_row_or_a_rubric_is_left_out(folder):
    layout = Workspace(folder.root).layout
    layout.ensure()
    store = Store(layout.store)
    store.create()
    given = {"input": "SECRET", "output": "SECRET", "message": "SECRET", "targets": ["SECRET"], "calls": 7}
    for table in ("requests", "request_steps", "labels", "imports", "imported_steps"):
        store.append(table, [{name: given.get(name) for name in SCHEMAS[table].names}])
    judged = {"split": "search", "kind": "judge", "output": "Too long.", "detail": '{"thinking": "SECRET"}'}
    store.append("steps", [dict.fromkeys(SCHEMAS["steps"].names) | judged])
    connection = views_of(folder)
    assert "SECRET" not in str(everything(connection))
    assert connection.execute("select calls, input from requests").fetchall() == [(7, None)]
    assert connection.execute("select output from stored_steps").fetchall() == [("Too long.",)]


def test_a_query_can_open_no_file(history):
    def contents():
        return {path: path.read_bytes() for path in history.root.rglob("*.*") if path.is_file()}

    connection = views_of(history)
    trials, catalog = (
        next(history.root.glob(f"store/{at}")) for at in ("tables/*/trials/*", "scopes/*.duckdb")
    )
    before = contents()
    confine(connection, "select 1")
    for query in (
        f"from read_csv('{history.root}/test.csv')",
        f"from '{trials}'",
        f"from read_blob('{catalog}')",
        f"with w as (copy (select 1) to '{trials}') select 1",
        f"with w as (copy (select 1) to '{history.root}/new.csv') select 1",
    ):
        with pytest.raises(duckdb.PermissionException):
            connection.execute(query)
    assert connection.execute("select current_setting('allowed_paths')").fetchall() == [([],)]
    assert contents() == before


def test_a_result_is_cut_to_a_page():
    page = page_of(
        duckdb.sql("select range as n, repeat('x', 9999) as n, null from range(1000000000000)"), 2, 4
    )
    assert [row[0] for row in page["rows"]] == ["4", "5", "6"]
    assert page["rows"][0][1:] == ["x" * MAX_CELL_CHARS + "… [cut]", None]
    with pytest.raises(RequestError, match="over 100 columns"):
        page_of(duckdb.sql("select " + "1, " * 101), 2, 0)


@pytest.mark.parametrize(
    ("query", "status", "words"),
    [
        ({}, 200, "suspect_labels"),
        ({"name": "fixes", "$candidate": "careful"}, 200, "8 rows"),
        ({"q": "select scor from leaderboard"}, 400, 'column "scor" not found'),
        ({"q": "fixes", "$candidate": "carefull"}, 400, "Try careful"),
        ({"name": "sample_history"}, 200, 'name="$sample"'),
        ({"name": "label_metrics", "$split": "test"}, 400, "Sealed splits are not served"),
        ({"name": "fixs"}, 404, "Try fixes"),
    ],
)
def test_the_page_answers_or_says_why_not(site, query, status, words):
    got, text = get(f"{site}/sql?{urlencode(query)}")
    assert (got, words in unescape(text)) == (status, True)


async def test_the_server_shares_no_secret_and_outlasts_heavy_queries(folder, monkeypatch):
    def workers():
        children = psutil.Process().children()
        return [each for each in children if each.status() != "zombie" and "sql_worker" in each.cmdline()[-1]]

    async def until(count):
        async with asyncio.timeout(30):
            while len(workers()) != count:
                await asyncio.sleep(0.02)

    monkeypatch.delenv("META_HARNESS_TOKEN", raising=False)
    workspace = Workspace(folder.root)
    token = password(workspace.layout)
    async with serving(workspace) as url, aiohttp.ClientSession(url) as client:

        async def ask(query, **more):
            async with client.get("/sql", params={"q": query, "token": token, **more}) as reply:
                return reply.status, await reply.text()

        # Its address is far longer than a server takes by default.
        long = f"select range, $${markup('cell')}$$ from range(250) -- {'語' * 15_000}"
        status, text = await ask(long, page=2)
        assert (status, "101–200" in text, token in text, markup("cell") in text) == (200, True, False, False)
        assert re.search(r'page=3" rel="next"', text) and markup("cell") in unescape(text)

        heavy = [asyncio.create_task(ask(ENDLESS)) for _ in range(2)]
        await until(2)
        assert (await ask("select 1"))[0] == 503
        assert (
            (await client.get("/healthz")).status == (await client.get(f"/grid?token={token}")).status == 200
        )
        for task in heavy:
            task.cancel()
        await until(0)

        monkeypatch.setattr(sql, "TIMEOUT_S", 0.1)
        status, text = await ask(ENDLESS)
        assert (status, "stopped after 0.1 s" in text, ENDLESS in text) == (400, True, True)
