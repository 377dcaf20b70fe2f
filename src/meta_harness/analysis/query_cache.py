"""What a connection keeps between queries: the views that most others read, and small files.

It relies on one rule of DuckDB: a temporary table or macro takes the place of the catalog's of the same name,
also inside the views that read it. On a small store a query's time goes on planning each view beneath it,
once for each use, and a table needs no plan.
"""

import glob
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import duckdb

from meta_harness.analysis.views import mentioned, sources, tables_behind, upstream, views_by_name
from meta_harness.core.text import literal

# Each comes after those that it reads. None has more than a short row a sample, or a few a candidate.
_VIEWS = ("scored_ids", "versions", "parents", "releases", "drops", "trial_totals", "scores", "statuses")
# A filter on other readers of `trial_totals` spares them most of the trials.
_NEED_ALL_TOTALS = {"scores", "statuses"}
# These are slow to plan, and nearly always empty: unless a parent's file was edited, whatever trials arrive.
_OF_EDITED_PARENTS = ("earlier_trials", "earlier_scores")
_AN_EDITED_PARENT = "select 1 from parents where parent_ref <> parent limit 1"
# Traces are left out: they unpack to hundreds of times their size. Of `unscored_steps`, only tiny files
# are cached, such as those that say which samples are set aside.
_TABLES = (
    *("candidates", "trials", "eliminations", "drops", "standings"),
    *("iterations", "charges", "unscored_steps", "releases"),
)
# Caching saves the cost of opening a file, which matters only for many small ones.
_MANY_FILES = 20
_SMALL_FILE_BYTES = 128_000
_ONE_STEP_BYTES = 8_000
_TABLE_BYTES = 32_000_000


@dataclass
class _Files:
    seen: set[str] = field(default_factory=set)
    on_disk: list[str] = field(default_factory=list)
    cached_bytes: int = 0


class _State:
    """The store as one query finds it. A file never changes, so the names of a table's files tell its rows.

    Names are read before rows, so a file that arrives in between makes a result look older than it is.
    """

    def __init__(self, folder: Path, pins: Mapping[str, Hashable]) -> None:
        self._folder, self._stamps = folder, dict(pins)
        self._files: dict[str, frozenset[str]] = {}

    def files(self, table: str) -> frozenset[str]:
        if table not in self._files:
            try:
                names = os.listdir(self._folder / table)
            except OSError:
                names = []  # DuckDB says what is wrong.
            self._files[table] = frozenset(name for name in names if name.endswith(".parquet"))
        return self._files[table]

    def stamp(self, name: str) -> Hashable:
        """Equal in two states only if the view has the same rows in both."""
        if name not in self._stamps:
            view = views_by_name()[name]
            own = tuple((len(files), hash(files)) for files in map(self.files, view.tables))
            self._stamps[name] = own, tuple(map(self.stamp, view.reads))
        return self._stamps[name]


class QueryCache:
    """Computes each of `_VIEWS` when a query first needs it, and again once its rows may have changed."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, folder: Path) -> None:
        self._connection, self._folder = connection, folder
        self._stamps: dict[str, Hashable] = {}
        self._pins: dict[str, Hashable] = {}
        self._may_keep_files = False
        self._files: dict[str, _Files] | None = None

    def keep_files(self) -> None:
        """Holds small files in memory too, once there are many, and adds new ones as they appear."""
        self._may_keep_files = True

    def refresh(self) -> None:
        """Call this or `prepare` before each query."""
        self._refresh(None)

    def prepare(self, query: str) -> None:
        """Also computes the views that the query needs."""
        self._compute(sources(query), self._refresh(mentioned(query)))

    def clear(self) -> None:
        """Drops the computed views, other than those of a snapshot."""
        self._drop([view for view in self._stamps if view not in self._pins])

    @contextmanager
    def pinned(self, view: str, source: str, only: Mapping[str, Sequence[str]]) -> Iterator[None]:
        """See `Analysis.snapshot`."""
        if view in self._pins and not only:
            yield
            return
        if view in _VIEWS and not (source or only):
            self._compute({view}, self._refresh({view}), whole=view)
            self._pins[view] = self._stamps[view]
        else:
            self._pin_rows(view, source or f"from catalog.{view}", only)
        try:
            yield
        finally:
            if self._pins.pop(view) is not self._stamps.get(view):
                self._connection.execute(f"drop table temp.main.{view}")

    def _pin_rows(self, view: str, rows: str, only: Mapping[str, Sequence[str]]) -> None:
        state = self._refresh(mentioned(rows))
        if view not in self._pins:
            self._drop([view] * (view in self._stamps))
        self._compute(sources(rows.replace("catalog.", "")), state, skipped=view)
        wanted = " and ".join(f"{column} in ${column}::varchar[]" for column in only) or "true"
        self._connection.execute(f"create temp table {view} as from ({rows}) where {wanted}", only)
        self._pins[view] = object()

    def _refresh(self, names: set[str] | None) -> _State:
        """Of what these names lead to; without any, of everything."""
        state = _State(self._folder, self._pins)
        views = self._stamps.keys() if names is None else self._stamps.keys() & upstream(names)
        self._drop([view for view in views if self._stamps[view] != state.stamp(_decided_by(view))])
        if self._may_keep_files:
            self._read_files(set(_TABLES) if names is None else tables_behind(names) & set(_TABLES), state)
        return state

    def _read_files(self, tables: set[str], state: _State) -> None:
        if self._files is None:
            if all(len(state.files(table)) < _MANY_FILES for table in tables):
                return
            from meta_harness.store.schema import SCHEMAS  # PyArrow is slow to import.

            self._connection.execute(
                "".join(f"create or replace temp view all_{table} as {_whole(table)};" for table in SCHEMAS)
                + "create or replace temp macro stored(name) as table from query_table('all_' || name)"
            )
            self._files = {}
        for table in tables:
            # Put back only at the end, so that after an interrupt it starts over and no row counts twice.
            files = self._files.pop(table, None)
            if not (files and files.seen <= state.files(table)):
                files = self._start(table)
            if new := state.files(table) - files.seen:
                self._add(table, files, sorted(new))
            self._files[table] = files

    def _compute(self, names: set[str], state: _State, *, whole: str = "", skipped: str = "") -> None:
        ready = self._stamps.keys() | self._pins.keys()
        missing = upstream(names, stop_at=ready) - ready - {skipped}
        if not missing & _NEED_ALL_TOTALS and whole != "trial_totals":
            missing.discard("trial_totals")
        for view in filter(missing.__contains__, _VIEWS):
            self._create(view, state)
        if (
            missing.intersection(_OF_EDITED_PARENTS)
            and not self._connection.execute(_AN_EDITED_PARENT).fetchall()
        ):
            for view in filter(missing.__contains__, _OF_EDITED_PARENTS):
                self._create(view, state, "limit 0")

    def _create(self, view: str, state: _State, limit: str = "") -> None:
        # After an interrupt the table may exist, and must count as outdated.
        stamp, self._stamps[view] = state.stamp(_decided_by(view)), None
        self._connection.execute(f"create temp table {view} as from catalog.{view} {limit}")
        self._stamps[view] = stamp

    def _drop(self, views: list[str]) -> None:
        if views:
            self._stamps.update(dict.fromkeys(views))
            self._connection.execute(";".join(f"drop table if exists temp.main.{view}" for view in views))
            for view in views:
                del self._stamps[view]

    def _start(self, table: str) -> _Files:
        self._connection.execute(f"create or replace temp table cached_{table} as {_whole(table)} limit 0")
        return _Files()

    def _add(self, table: str, files: _Files, names: list[str]) -> None:
        small: list[str] = []
        most = _ONE_STEP_BYTES if table == "unscored_steps" else _SMALL_FILE_BYTES
        for name in names:
            path = self._folder / table / name
            size = path.stat().st_size
            fits = size <= most and files.cached_bytes + size <= _TABLE_BYTES
            files.cached_bytes += size * fits
            (small if fits else files.on_disk).append(literal(glob.escape(str(path))))
        statements = [f"insert into cached_{table} {_rows(small)}"] if small else []
        if not files.seen or len(small) < len(names):
            rest = f" union all {_rows(files.on_disk)}" if files.on_disk else ""
            statements.append(f"create or replace temp view all_{table} as from cached_{table}{rest}")
        self._connection.execute(";".join(statements))
        files.seen.update(names)


def _decided_by(view: str) -> str:
    return "parents" if view in _OF_EDITED_PARENTS else view


def _whole(table: str) -> str:
    return f"from parquet_rows(store_files('{table}'))"


def _rows(files: list[str]) -> str:
    return f"from parquet_rows([{', '.join(files)}])"
