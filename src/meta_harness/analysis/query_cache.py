"""Keeps in memory what a long-lived connection would otherwise read and work out again for each query.

A temporary macro or table takes the place of the catalog's of the same name, inside views too.
"""

import glob
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import duckdb

from meta_harness.analysis.connection import literal
from meta_harness.store.schema import SCHEMAS

# Traces are left out: they unpack to hundreds of times their size. Of `unscored_steps`, only tiny files
# are held, such as those that say which samples are set aside.
_TABLES = ("candidates", "trials", "eliminations", "iterations", "charges", "unscored_steps")
# In a larger file the rows cost more than opening it does.
_SMALL_FILE_BYTES = 128_000
_ONE_STEP_BYTES = 8_000
_TABLE_BYTES = 32_000_000
_SCORE_TABLES = {"candidates", "trials", "unscored_steps"}
# Each view worth keeping, after those that it reads: the words that call for it, and the tables behind it.
_VIEWS = {
    "versions": ("", {"candidates"}),
    "parents": ("", {"candidates"}),
    "tallies": (r"\b(coverage|statuses|candidates|leaderboard|frontier)\b", _SCORE_TABLES),
    "leaderboard": (r"\b(leaderboard|frontier)\b", _SCORE_TABLES),
}


@dataclass
class _Files:
    seen: set[str] = field(default_factory=set)
    on_disk: list[str] = field(default_factory=list)
    held_bytes: int = 0


class QueryCache:
    """Follows the generation in `folder`. Its files never change or leave, so names tell what is new."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, folder: Path) -> None:
        self._connection, self._folder = connection, folder
        self._files: dict[str, _Files] = {}
        self._views: set[str] = set()
        for table in SCHEMAS:
            connection.execute(f"create or replace temp view all_{table} as {_whole(table)}")
        connection.execute(
            "create or replace temp macro stored(name) as table from query_table('all_' || name)"
        )

    def refresh(self) -> None:
        """Call it before each query."""
        for table in _TABLES:
            # Taken out meanwhile, so that after an interrupt the table starts over and no row counts twice.
            files = self._files.pop(table, None) or self._start(table)
            names = {name for name in os.listdir(self._folder / table) if name.endswith(".parquet")}
            if new := names - files.seen:
                for view in [view for view, (_, tables) in _VIEWS.items() if table in tables]:
                    self._views.discard(view)
                    self._connection.execute(f"drop table if exists temp.main.{view}")
                self._add(table, files, sorted(new))
            self._files[table] = files

    def prepare(self, query: str) -> None:
        """Works out the views that the query names, to be kept until their rows change."""
        for view, (words, _) in _VIEWS.items():
            if view not in self._views and re.search(words, query):
                self._connection.execute(f"create or replace temp table {view} as from catalog.{view}")
                self._views.add(view)

    def _start(self, table: str) -> _Files:
        self._connection.execute(f"create or replace temp table held_{table} as {_whole(table)} limit 0")
        return _Files()

    def _add(self, table: str, files: _Files, names: list[str]) -> None:
        small: list[str] = []
        most = _ONE_STEP_BYTES if table == "unscored_steps" else _SMALL_FILE_BYTES
        for name in names:
            path = self._folder / table / name
            size = path.stat().st_size
            fits = size <= most and files.held_bytes + size <= _TABLE_BYTES
            files.held_bytes += size * fits
            (small if fits else files.on_disk).append(literal(glob.escape(str(path))))
        statements = [f"insert into held_{table} {_rows(small)}"] if small else []
        rest = f" union all {_rows(files.on_disk)}" if files.on_disk else ""
        statements.append(f"create or replace temp view all_{table} as from held_{table}{rest}")
        self._connection.execute(";".join(statements))
        files.seen.update(names)


def _whole(table: str) -> str:
    return f"from parquet_rows(store_files('{table}'))"


def _rows(files: list[str]) -> str:
    return f"from parquet_rows([{', '.join(files)}])"
