"""The query cache changes no answer."""

import json
import re

import pytest

from meta_harness.analysis import query_cache
from meta_harness.analysis.connection import Analysis
from meta_harness.analysis.views import load_views, views_by_name
from meta_harness.core.resources import connect_duckdb
from tests.support.stored import CRASH, Stored

QUERIES = (
    "from leaderboard",
    "from candidates",
    "from earlier_scores",
    "from rescoring order by candidate",
    "from trials order by trial_id",
    "from query_table('stat' || 'uses') order by serial",
)


@pytest.fixture(autouse=True)
def few_files_are_many(monkeypatch):
    monkeypatch.setattr(query_cache, "_MANY_FILES", 2)


@pytest.mark.parametrize("table_bytes", [None, 15_000])
def test_answers_follow_the_store(tmp_path, monkeypatch, table_bytes):
    monkeypatch.setattr(query_cache, "_TABLE_BYTES", table_bytes)
    (root := tmp_path / "it's [here]").mkdir()
    stored = Stored(root, search=["a", "b", "c"])

    def judged(table, **row):
        [child] = stored.analysis.rows("select candidate, version from versions where candidate = 'child'")
        stored.store.append(table, [child | row])

    with Analysis(root / "catalog.duckdb") as cached:
        if table_bytes:
            cached.enable_cache()
        for change in (
            lambda: stored.add("seed", ["a", "a", CRASH], origin="seed"),
            lambda: stored.add("child", parent="seed"),
            lambda: judged("eliminations", scope=stored.scope.id, reason="it trailed"),
            lambda: judged("standings", serial=1, scope="earlier", place=1),
            lambda: stored.answer("child", ["a", "b", "c"]),
            lambda: judged("drops", is_undone=False),
            lambda: stored.add("seed", version="2", origin="seed"),
        ):
            change()
            for query in QUERIES:
                plain = stored.analysis.user_connection().execute(query).fetchall()
                assert cached.execute(query).fetchall() == plain


def test_an_interrupted_refresh_counts_no_row_twice(tmp_path, monkeypatch):
    stored = Stored(tmp_path, search=["a", "b"])
    stored.analysis.enable_cache()
    stored.add("seed", ["a", "b"])
    add = query_cache.QueryCache._add

    def interrupted(self, table, *arguments):
        add(self, table, *arguments)
        if table == "trials":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(query_cache.QueryCache, "_add", interrupted)
        with pytest.raises(KeyboardInterrupt):
            stored.sql("from trials")
    assert stored.sql("select count(*) from trials") == [(2,)]


def test_all_that_a_view_reads_is_known():
    """The cache would miss a change of anything else. DuckDB's parser is the judge."""
    with connect_duckdb() as connection:
        for view in load_views():
            [(tree,)] = connection.execute("select json_serialize_sql(?)", [view.sql]).fetchall()
            assert not json.loads(tree)["error"]
            named = set(re.findall(r'"table_name":"(\w+)"', tree)) & views_by_name().keys()
            steps = set(re.findall(r'"key":"(\w+)"', tree))
            assert named - steps <= set(view.reads), view.name
            assert tree.count('"function_name":"stored"') == len(view.tables), view.name
