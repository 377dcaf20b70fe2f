"""Writes the view's tables from the store: a file for each candidate, and only those that have changed."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from meta_harness.analysis.catalog import SqlView, load_views, rebased
from meta_harness.analysis.connection import named_query
from meta_harness.core.resources import sql_digest
from meta_harness.evaluation.results import Results
from meta_harness.proposer.view.integrity import Seals, make_folder
from meta_harness.proposer.view.moved import Moved
from meta_harness.proposer.view.tables import EARLIER, FINDINGS, SCORES, TRACES, Tables, tables_shown
from meta_harness.records import OPEN_SPLITS, OWNER_ONLY_KINDS, digest
from meta_harness.store.files import staging

_DERIVED = ("candidates", "metrics", "failure_groups", "confusions", "flips")
# No candidate can have this name. Its file holds those with no trials, and gives an empty table its columns.
_UNTRIED = "+untried"
_SEED_ORIGINS = ("seed", "control")
# Planning a query costs as much as running it on thousands of trials.
_BATCH_TRIALS = 5000


class Export:
    """Brings the tables up to date with the store."""

    def __init__(self, results: Results, tables: Tables, seals: Seals, moved: Moved) -> None:
        self._analysis, self._settings = results.analysis, results.task.config.proposer
        self._tables, self._seals = tables, seals
        states = results.analysis.named("view_states")
        states = [row for row in states if self._settings.history or row["origin"] in _SEED_ORIGINS]
        self._moved = moved
        self.context = digest(
            results.task.scope.id,
            self._settings.sees,
            self._settings.history,
            moved.inputs,
            moved.iteration,
            sql_digest(),
        )
        """Changes when what the proposer saw before may no longer be shown."""
        self.names: list[str] = [row["candidate"] for row in states]
        self.keys = {row["candidate"]: digest(self.context, row) for row in states if row["trials"]}
        """For each candidate with trials, a digest of them."""
        self.key = digest(self.context, states)
        self.file_keys: dict[Path, str] = {}
        self._parents: dict[str, str] = {row["candidate"]: row["parent"] for row in states if row["parent"]}
        self._edited = sorted(
            {row["parent_ref"] for row in states if row["parent_ref"] != row["parent"]} - {None}
        )
        self._trials = {row["candidate"]: row["trials"] for row in states}
        self._batch: list[str] = []
        self._derived: dict[str, pa.Table] = {}
        self._untried = [name for name in self.names if name not in self.keys]
        self._untried_key = digest(self.context, [row for row in states if not row["trials"]])

    def write(self) -> None:
        make_folder(self._tables.folder, only=SCORES + FINDINGS + TRACES + EARLIER)
        shown = tables_shown(self._settings)
        parts = {table: list(self.keys) if table in shown else [] for table in (*TRACES, *_DERIVED)}
        parts["candidates"].append(_UNTRIED)
        for table, names in parts.items():
            self._keep_only(table, names or [_UNTRIED])
        # In the order of `_begin_batch`, so that a candidate's trials are read from the store once.
        for name in [*self.keys, _UNTRIED]:
            key = digest(self.keys.get(name, self._untried_key), self.keys.get(self._parents.get(name, "")))
            for table in (table for table, names in parts.items() if name in (names or [_UNTRIED])):
                self._file(table, name, key, partial(self._part, table, name))
        self._analysis.connection.execute("drop table if exists temp.family_trials")
        solvers = self.names if "unsolved" in shown else []
        splits = ["train"] if self._settings.sees == "scores" else list(OPEN_SPLITS)
        self._whole("samples", self.context, partial(self._fetch, "view_samples", splits=splits))
        self._whole("unsolved", self.key, partial(self._fetch, "view_unsolved", candidates=solvers))
        for table, base in (("leaderboard", "metrics"), ("frontier", "leaderboard")):
            self._whole(table, self.key, partial(self._derive, table, base, self._tables.source(base)))
        key = digest(self.context, self._edited)
        for table in EARLIER:
            names = self._edited if table == "earlier_scores" or self._settings.sees_traces else []
            self._whole(table, key, partial(self._earlier, table, names))

    def _earlier(self, table: str, names: list[str]) -> pa.Table:
        columns = "*"
        if table == "earlier_steps":
            columns += f" replace (if(kind in {OWNER_ONLY_KINDS}, null, output) as output)"
        query = f"select {columns} from {table} where {bool(names)} and candidate in ?::varchar[]"
        return self._analysis.connection.sql(query, params=[names]).to_arrow_table()

    def _keep_only(self, table: str, names: list[str]) -> None:
        make_folder(self._tables.folder / table, only={self._tables.file(table, name).name for name in names})

    def _whole(self, table: str, key: str, rows: Callable[[], pa.Table]) -> None:
        self._keep_only(table, ["all"])
        self._file(table, "all", key, rows)

    def _file(self, table: str, name: str, key: str, rows: Callable[[], pa.Table]) -> None:
        path = self._tables.file(table, name)
        self._seals.ensure(path, key, partial(_write_parquet, rows))
        self.file_keys[path] = key

    def _fetch(self, query: str, **parameters: Any) -> pa.Table:
        return self._analysis.connection.sql(named_query(query), params=parameters).to_arrow_table()

    def _part(self, table: str, name: str) -> pa.Table:
        if table == "steps":
            return self._fetch("view_steps", candidate=name)
        if name not in self._batch:
            self._begin_batch(name)
        if table not in self._derived:
            self._derived[table] = self._derive(table, "trials", "temp.family_trials")
        rows = _about(self._derived[table], self._untried if name == _UNTRIED else [name])
        return self._redacted(rows) if table == "candidates" else rows

    def _begin_batch(self, first: str) -> None:
        """Takes the candidates after this one along, since they are likely to be new too."""
        order = [*self.keys, _UNTRIED]
        rest = order[order.index(first) + 1 :]
        totals = accumulate((self._trials.get(name, 0) for name in rest), initial=self._trials.get(first, 0))
        self._batch = [first, *rest][: max(1, sum(total <= _BATCH_TRIALS for total in totals))]
        self._derived = {}
        self._analysis.connection.execute(
            f"create or replace temp table family_trials as {named_query('view_trials')}",
            {"candidates": [*self._batch, *(self._parents.get(name, name) for name in self._batch)]},
        )

    def _derive(self, view: str, base: str, source: str) -> pa.Table:
        """The rows that one of `sql/views` would have if the view `base` held only `source`."""
        return self._analysis.connection.sql(rebased(self._views, view, base, source)).to_arrow_table()

    @cached_property
    def _views(self) -> list[SqlView]:
        return load_views()

    def _redacted(self, table: pa.Table) -> pa.Table:
        if not self._moved.inputs:
            return table
        rows = table.to_pylist()
        for row in rows:
            if row["origin"] not in _SEED_ORIGINS and (row["iteration"] or 0) <= self._moved.iteration:
                row["hypothesis"] = None
            for column in ("source", "parent_source", "hypothesis", "reason", "predicate"):
                row[column] = row[column] and self._moved.redact(row[column])
        return pa.Table.from_pylist(rows, table.schema)


def _about(rows: pa.Table, candidates: list[str]) -> pa.Table:
    return rows.filter(pc.is_in(rows["candidate"], pa.array(candidates, pa.string())))


def _write_parquet(rows: Callable[[], pa.Table], path: Path) -> None:
    table = rows()
    # Outside the tables, in a folder that the store sweeps.
    with staging(path.parents[2]) as temporary:
        with temporary.open("wb") as file:
            pq.write_table(table, file, compression="zstd", store_schema=False, row_group_size=20_000)
        temporary.replace(path)
