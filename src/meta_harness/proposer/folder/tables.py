"""The part of the history that a proposer may see, as Parquet tables that it cannot write.

The host queries only these files, and the proposer's folder gets copies. A table that the proposer may not
see has no rows, so that a query of it still runs.

Inputs may be long, so no query here sorts or joins them. They are put in as a file is written.
"""

import glob
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from meta_harness.analysis.connection import Analysis, Parameters, Row, named_query
from meta_harness.analysis.views import load_views, rebased
from meta_harness.core.config.model import ProposerConfig
from meta_harness.core.resources import connect_duckdb, sql_digest
from meta_harness.core.text import literal
from meta_harness.evaluation.task import Task
from meta_harness.proposer.folder.cache import FileCache, make_folder
from meta_harness.proposer.folder.parquet import batches, in_groups, with_inputs, write_parquet
from meta_harness.records import OPEN_SPLITS, OWNER_ONLY_KINDS, Sample, digest

SCORES = ("candidates", "samples", "metrics", "leaderboard", "frontier")
FINDINGS = ("failure_groups", "confusions", "flips", "unsolved")
TRACES = ("trials", "steps")
EARLIER = ("earlier_scores", "earlier_trials", "earlier_steps")
"""Results of parents before their files were edited, for diffs and gains. They are not copied."""
_ALL = SCORES + FINDINGS + TRACES + EARLIER + ("scores",)
_BY_CANDIDATE = ("trials", "candidates", "metrics", "failure_groups", "confusions", "flips")
"""These and `steps` have a file for each recent candidate, so a new one leaves the others as they are."""
# Older candidates share files, this many to each, since a query opens every file of its table.
_BUNDLE = 32
# A candidate with more keeps its own files, since a file's trials are in memory together.
_MOST_BUNDLED_TRIALS = 2000
# No candidate can have this name. Its file holds those with no trials, and gives an empty table its columns.
UNTRIED = "+untried"
_SEED_ORIGINS = ("seed", "control")
# Planning a query costs as much as running it on thousands of trials, so candidates share queries.
_BATCH_TRIALS = 150_000
# A trial also holds its answer, so this many tokens of replies count as one more.
_TOKENS_A_TRIAL = 100
_WITH_INPUTS = ("samples", "trials", "flips", "unsolved")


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
    """Brings the tables up to date with the store, but for `steps`, which `TraceWriter` writes."""

    def __init__(self, tables: Tables, analysis: Analysis, task: Task) -> None:
        settings = task.config.proposer
        self._tables, self._analysis, self._task, self._settings = tables, analysis, task, settings
        states = analysis.named("folder_states")
        self.states = {
            row["candidate"]: row for row in states if settings.history or row["origin"] in _SEED_ORIGINS
        }
        """The candidates that are shown, in order of registration."""
        self.visibility = digest(task.scope.id, settings.sees, settings.history, sql_digest())
        """Changes when what the proposer saw before may no longer be shown."""
        set_aside = analysis.rows(
            "select distinct sample_id from set_aside where split = 'search' order by all"
        )
        self._basis = digest(self.visibility, set_aside)
        self._digests = {name: digest(self._basis, row) for name, row in self.states.items()}
        self.keys = {name: self._digests[name] for name, row in self.states.items() if row["trials"]}
        """For each candidate with trials, a digest of them."""
        newest = max((row["serial"] for row in states), default=0) // _BUNDLE
        self.members: dict[str, list[str]] = defaultdict(list)
        """For the name of each file, the candidates whose rows it holds."""
        for name, row in self.states.items():
            self.members[_stem(row, newest) if row["trials"] else UNTRIED].append(name)

    def write(self, files: FileCache) -> None:
        make_folder(self._tables.folder, only=_ALL)
        settings, states = self._settings, list(self.states.values())
        # The candidates shown are clustered together, and no others: a title quotes one of its members.
        listed = literal(",".join(self.keys if settings.sees_summaries else ()))
        shown = f"(from catalog.trials where candidate in (select unnest(split({listed}, ','))))"
        snapshot, derived = self._analysis.snapshot, partial(rebased, load_views())
        with (
            snapshot("failure_texts", source=derived("failure_texts", "trials", shown)),
            snapshot("wording_groups"),
        ):
            self._write_by_candidate(files)

        def whole(table: str, inputs: object, rows: Callable[[], pa.Table]) -> None:
            make_folder(self._tables.folder / table, only=["all.parquet"])
            key = digest(self._basis, inputs)
            files.ensure(self._tables.file(table, "all"), key, partial(self._write, table, rows))

        splits = ["train"] if settings.sees == "scores" else list(OPEN_SPLITS)
        whole("samples", None, partial(self._fetch, "samples", splits=splits))
        solvers, state = list(self.keys) if settings.sees_summaries else [], self._state(self.states)
        whole("unsolved", state, partial(self._fetch, "unsolved", candidates=solvers))
        for table, base in (("scores", "metrics"), ("leaderboard", "scores"), ("frontier", "leaderboard")):
            whole(table, state, partial(self._derive, table, base, self._tables.source(base)))
        edited = sorted({row["parent_ref"] for row in states if row["parent_ref"] != row["parent"]} - {None})
        for table in EARLIER:
            names = edited if table == "earlier_scores" or settings.sees_traces else []
            whole(table, edited, partial(self._earlier, table, names))

    @cached_property
    def samples(self) -> dict[str, Sample]:
        """Those of the open splits, by id."""
        return {sample.sample_id: sample for split in OPEN_SPLITS for sample in self._task.samples(split)}

    def _write(self, table: str, rows: Callable[[], pa.Table], path: Path) -> None:
        write_parquet(with_inputs(self.samples, rows()) if table in _WITH_INPUTS else in_groups(rows()), path)

    def _state(self, names: Iterable[str]) -> str:
        return " ".join(self._digests[name] for name in names)

    def _write_by_candidate(self, files: FileCache) -> None:
        file, shown, members = self._tables.file, tables_shown(self._settings), self.members
        filled = [table for table in _BY_CANDIDATE if table in shown and self.keys]
        tables = dict.fromkeys(members, filled)
        tables[UNTRIED] = [table for table in _BY_CANDIDATE if table == "candidates" or table not in filled]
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
            states = (self.states[name] for name in members[stem])
            return sum(state["trials"] + state["output_tokens"] // _TOKENS_A_TRIAL for state in states)

        stale = [
            stem
            for stem in tables
            if not all(files.is_current(file(table, stem), key_of(table, stem)) for table in tables[stem])
        ]
        connection = self._analysis.connection
        for batch in batches(stale, trials, _BATCH_TRIALS):
            names = [name for stem in batch if stem != UNTRIED for name in members[stem]]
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
                    rows = partial(_rows_of, members[stem], table, derived)
                    files.ensure(file(table, stem), key_of(table, stem), partial(self._write, table, rows))
        connection.execute("drop table if exists temp.batch_trials")

    def _earlier(self, table: str, names: list[str]) -> pa.Table:
        columns = "*"
        if table == "earlier_steps":
            columns += f" replace (if(kind in {OWNER_ONLY_KINDS}, null, output) as output)"
        query = f"select {columns} from {table} where {bool(names)} and candidate in ?::varchar[]"
        return self._analysis.connection.sql(query, params=[names]).to_arrow_table()

    def _fetch(self, table: str, **parameters: Any) -> pa.Table:
        return self._query(table, named_query(f"folder_{table}"), parameters)

    def _query(self, table: str, query: str, parameters: Parameters = None) -> pa.Table:
        if table in _WITH_INPUTS:
            query = f"select * replace (null::varchar as input) from (\n{query}\n)"
        return self._analysis.connection.sql(query, params=parameters).to_arrow_table()

    def _derive(self, view: str, base: str, source: str, **others: str) -> pa.Table:
        """The rows that one of `sql/views` would have if the view `base` held only `source`."""
        return self._query(view, rebased(load_views(), view, base, source, ["wording_groups"], **others))


def _rows_of(names: list[str], table: str, derived: Callable[[str], pa.Table]) -> pa.Table:
    """`derived` gives a table's rows for the whole batch that these candidates are in."""
    rows = derived(table)
    return rows.filter(pc.is_in(rows["candidate"], pa.array(names, pa.string())))


def _stem(state: Row, newest: int) -> str:
    """`newest` is the bundle that is still filling."""
    bundle = state["serial"] // _BUNDLE
    return (
        state["candidate"] if bundle == newest or state["trials"] > _MOST_BUNDLED_TRIALS else f"+{bundle:04}"
    )
