"""The part of the history that a proposer may see, as Parquet tables that it cannot write.

The host queries only these files, and the proposer's folder gets copies. A table that the proposer may not
see has no rows, so that a query of it still runs.
"""

import glob
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from meta_harness.analysis.catalog import SqlView, load_views, rebased
from meta_harness.analysis.connection import Analysis, Parameters, Row, literal, named_query
from meta_harness.core.config.model import ProposerConfig
from meta_harness.core.resources import connect_duckdb, sql_digest
from meta_harness.proposer.folder.cache import FileCache, make_folder
from meta_harness.records import OPEN_SPLITS, OWNER_ONLY_KINDS, digest
from meta_harness.store.files import staging

T = TypeVar("T")

SCORES = ("candidates", "samples", "metrics", "leaderboard", "frontier")
FINDINGS = ("failure_groups", "confusions", "flips", "unsolved")
TRACES = ("trials", "steps")
EARLIER = ("earlier_scores", "earlier_trials", "earlier_steps")
"""Results of parents before their files were edited, for diffs and gains. They are not copied."""
_ALL = SCORES + FINDINGS + TRACES + EARLIER + ("scores",)
_BY_CANDIDATE = (*TRACES, "candidates", "metrics", "failure_groups", "confusions", "flips")
"""These have a file for each recent candidate, so that a new candidate leaves the other files as they are."""
# Older candidates share files, this many to each, since a query opens every file of its table.
_BUNDLE = 32
# A candidate with more keeps its own files, since a file's trials are in memory together.
_MOST_BUNDLED_TRIALS = 2000
# No candidate can have this name. Its file holds those with no trials, and gives an empty table its columns.
_UNTRIED = "+untried"
_SEED_ORIGINS = ("seed", "control")
# Planning a query costs as much as running it on thousands of trials, so candidates share queries.
_BATCH_TRIALS = 5000
# Traces are far larger than trials, so fewer of them are in memory at once.
_BATCH_TOKENS, _TOKENS_BESIDE_CALLS = 2_000_000, 200
_GROUP_ROWS = 4096


def tables_shown(config: ProposerConfig) -> tuple[str, ...]:
    return SCORES + FINDINGS * config.sees_summaries + TRACES * config.sees_traces


class Tables:
    """Queries over the tables."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def connection(self) -> duckdb.DuckDBPyConnection:
        connection = connect_duckdb(temp_directory="")
        connection.execute("set timezone = 'UTC'")
        for table in _ALL:
            connection.execute(f"create view {table} as from {self.source(table)}")
        return connection

    def source(self, table: str) -> str:
        """The table as a `from` clause names it."""
        files = literal(f"{glob.escape(str(self.folder))}/{table}/*.parquet")
        return f"read_parquet({files}, hive_partitioning = false)"

    def rows(self, query: str, parameters: Parameters = None) -> list[Row]:
        rows: list[Row] = self.connection.sql(query, params=parameters).to_arrow_table().to_pylist()
        return rows

    def files(self, table: str) -> list[Path]:
        return sorted((self.folder / table).iterdir())

    def file(self, table: str, stem: str) -> Path:
        return self.folder / table / f"{stem}.parquet"


class TableWriter:
    """Brings the tables up to date with the store. `scope_id` identifies the current data and model."""

    def __init__(self, tables: Tables, analysis: Analysis, settings: ProposerConfig, scope_id: str) -> None:
        self._tables, self._analysis, self._settings = tables, analysis, settings
        states = analysis.named("folder_states")
        self.states = {
            row["candidate"]: row for row in states if settings.history or row["origin"] in _SEED_ORIGINS
        }
        """The candidates that are shown, in order of registration."""
        self.visibility = digest(scope_id, settings.sees, settings.history, sql_digest())
        """Changes when what the proposer saw before may no longer be shown."""
        self._digests = {name: digest(self.visibility, row) for name, row in self.states.items()}
        self.keys = {name: self._digests[name] for name, row in self.states.items() if row["trials"]}
        """For each candidate with trials, a digest of them."""
        newest = max((row["serial"] for row in states), default=0) // _BUNDLE
        self._stems = {name: _stem(self.states[name], newest) for name in self.keys}
        """For each of those, the name of the files that hold its rows."""
        self._members: dict[str, list[str]] = defaultdict(list)
        for name in self.states:
            self._members[self._stems.get(name, _UNTRIED)].append(name)
        self._texts: dict[str, list[tuple[str, str]]] = {}

    def write(self, files: FileCache) -> None:
        make_folder(self._tables.folder, only=_ALL)
        settings, states = self._settings, list(self.states.values())
        # The candidates shown are clustered together, and no others: a title quotes one of its members.
        listed = literal(",".join(self.keys if settings.sees_summaries else ()))
        shown = f"(from catalog.trials where candidate in (select unnest(split({listed}, ','))))"
        snapshot, derived = self._analysis.snapshot, partial(rebased, self._views)
        with (
            snapshot("failure_texts", source=derived("failure_texts", "trials", shown)),
            snapshot("wording_groups"),
        ):
            self._write_by_candidate(files)

        def whole(table: str, inputs: object, rows: Callable[[], pa.Table]) -> None:
            make_folder(self._tables.folder / table, only=["all.parquet"])
            key = digest(self.visibility, inputs)
            files.ensure(self._tables.file(table, "all"), key, partial(_write_parquet, lambda: [rows()]))

        splits = ["train"] if settings.sees == "scores" else list(OPEN_SPLITS)
        whole("samples", None, partial(self._fetch, "folder_samples", splits=splits))
        solvers, state = list(self.keys) if settings.sees_summaries else [], self._state(self.states)
        whole("unsolved", state, partial(self._fetch, "folder_unsolved", candidates=solvers))
        for table, base in (("scores", "metrics"), ("leaderboard", "scores"), ("frontier", "leaderboard")):
            whole(table, state, partial(self._derive, table, base, self._tables.source(base)))
        edited = sorted({row["parent_ref"] for row in states if row["parent_ref"] != row["parent"]} - {None})
        for table in EARLIER:
            names = edited if table == "earlier_scores" or settings.sees_traces else []
            whole(table, edited, partial(self._earlier, table, names))

    def trajectories(self, candidate: str) -> list[tuple[str, str]]:
        """Each sample's id and JSON Lines. The next candidates of its file are fetched along with it."""
        if candidate not in self._texts:
            members = self._members[stem := self._stems[candidate]]
            names = next(self._by_tokens(members[members.index(candidate) :]))
            self._texts = {name: [] for name in names}
            files = {table: glob.escape(str(self._tables.file(table, stem))) for table in TRACES}
            query, values = named_query("folder_trajectories"), {**files, "candidates": names}
            for name, sample_id, text in self._tables.connection.execute(query, values).fetchall():
                self._texts[name].append((sample_id, text))
        return self._texts.pop(candidate)

    def _by_tokens(self, names: list[str]) -> Iterator[list[str]]:
        def tokens(name: str) -> int:
            return int(self.states[name]["tokens"] + self.states[name]["trials"] * _TOKENS_BESIDE_CALLS)

        return batches(names, tokens, _BATCH_TOKENS)

    def _state(self, names: Iterable[str]) -> str:
        return " ".join(self._digests[name] for name in names)

    def _write_by_candidate(self, files: FileCache) -> None:
        file, shown, members = self._tables.file, tables_shown(self._settings), self._members
        filled = [table for table in _BY_CANDIDATE if table in shown and self.keys]
        tables = dict.fromkeys(members, filled)
        tables[_UNTRIED] = [table for table in _BY_CANDIDATE if table == "candidates" or table not in filled]
        for table in _BY_CANDIDATE:
            wanted = {f"{stem}.parquet" for stem in tables if table in tables[stem]}
            make_folder(self._tables.folder / table, only=wanted)

        def with_parents(names: list[str]) -> list[str]:
            return [*names, *(each for name in names if (each := self.states[name]["parent"]) in self.keys)]

        # Flips compare a candidate with its parent, so they change with the parent's trials too.
        keys = {stem: digest(self.visibility, self._state(with_parents(members[stem]))) for stem in tables}
        # A new candidate's failures can change the titles of an older one's groups.
        titles = {row["candidate"]: row["titles"] for row in self._analysis.named("folder_titles")}

        def key_of(table: str, stem: str) -> str:
            if table == "failure_groups":
                return digest(keys[stem], [titles.get(name) for name in members[stem]])
            return keys[stem]

        def trials(stem: str) -> int:
            return sum(self.states[name]["trials"] for name in members[stem])

        stale = [
            stem
            for stem in tables
            if not all(files.is_current(file(table, stem), key_of(table, stem)) for table in tables[stem])
        ]
        connection = self._analysis.connection
        for batch in batches(stale, trials, _BATCH_TRIALS):
            names = [name for stem in batch if stem != _UNTRIED for name in members[stem]]
            connection.execute(
                f"create or replace temp table batch_trials as {named_query('folder_trials')}",
                {"candidates": sorted(set(with_parents(names)))},
            )
            # Without this, finding the causes of a few failures would read every stored trace.
            listed = ", ".join(map(literal, names))
            steps = f"(from catalog.stored_steps where candidate in [{listed}]::varchar[])"
            derived = cache(
                partial(self._derive, base="trials", source="temp.batch_trials", stored_steps=steps)
            )
            for stem in batch:
                for table in tables[stem]:
                    rows = partial(self._rows_of, members[stem], table, derived)
                    files.ensure(file(table, stem), key_of(table, stem), partial(_write_parquet, rows))
        connection.execute("drop table if exists temp.batch_trials")

    def _rows_of(
        self, names: list[str], table: str, derived: Callable[[str], pa.Table]
    ) -> Iterator[pa.Table]:
        """In one or more parts. `derived` gives a table's rows for the whole batch that these are in."""
        if table == "steps":
            tried = [name for name in names if name in self.keys and self._settings.sees_traces]
            for part in list(self._by_tokens(tried)) or [[]]:
                yield self._fetch("folder_steps", candidates=part)
        else:
            rows = derived(table)
            yield rows.filter(pc.is_in(rows["candidate"], pa.array(names, pa.string())))

    def _earlier(self, table: str, names: list[str]) -> pa.Table:
        columns = "*"
        if table == "earlier_steps":
            columns += f" replace (if(kind in {OWNER_ONLY_KINDS}, null, output) as output)"
        query = f"select {columns} from {table} where {bool(names)} and candidate in ?::varchar[]"
        return self._analysis.connection.sql(query, params=[names]).to_arrow_table()

    def _fetch(self, query: str, **parameters: Any) -> pa.Table:
        return self._analysis.connection.sql(named_query(query), params=parameters).to_arrow_table()

    def _derive(self, view: str, base: str, source: str, **others: str) -> pa.Table:
        """The rows that one of `sql/views` would have if the view `base` held only `source`."""
        query = rebased(self._views, view, base, source, ["wording_groups"], **others)
        return self._analysis.connection.sql(query).to_arrow_table()

    @cached_property
    def _views(self) -> list[SqlView]:
        return load_views()


def _stem(state: Row, newest: int) -> str:
    """`newest` is the bundle that is still filling."""
    bundle = state["serial"] // _BUNDLE
    return (
        state["candidate"] if bundle == newest or state["trials"] > _MOST_BUNDLED_TRIALS else f"+{bundle:04}"
    )


def batches(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Consecutive groups. Each ends with the item that brings its total size to `limit`."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + size(item)) >= limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _write_parquet(rows: Callable[[], Iterable[pa.Table]], path: Path) -> None:
    parts = iter(rows())
    first = next(parts)
    # Staged outside the table's folder, where a query would read it. The store removes what a crash leaves.
    with staging(path.parents[2]) as temporary:
        with (
            temporary.open("wb") as file,
            pq.ParquetWriter(file, first.schema, compression="zstd", store_schema=False) as writer,
        ):
            for part in chain([first], parts):
                writer.write_table(part, _GROUP_ROWS)
        temporary.replace(path)
