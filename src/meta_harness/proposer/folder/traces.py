"""Writes the table `steps` and the candidates' `trajectory/`, in one pass over the store's steps."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from threading import Event
from typing import NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from meta_harness.analysis.connection import Analysis, named_query
from meta_harness.core.resources import sql_digest
from meta_harness.evaluation.results import Results
from meta_harness.proposer.folder.cache import FileCache, make_folder, remove
from meta_harness.proposer.folder.earlier_data import earlier_trials
from meta_harness.proposer.folder.parquet import GROUP_BYTES, batches, write_parquet
from meta_harness.proposer.folder.tables import UNTRIED, Tables, TableWriter
from meta_harness.proposer.folder.trajectories import (
    EARLIER_DATA,
    PACKED,
    TRAJECTORY,
    ShownTraces,
    Trajectory,
    TrajectoryWriter,
    among,
)
from meta_harness.records import digest

LOOSE_TRIALS = 5000
"""At most this many have a file for each sample. Making and checking files costs more than their text."""
_CHUNK_BYTES = 8_000_000
_SAMPLED_INPUTS, _TOKEN_BYTES, _FEWEST_STEPS, _MOST_STEPS = 20, 4, 8, 4096
_EARLIER_A_PASS = 32
_MOST_THREADS = 4
# Each thread would unpack a row group of its own, and the order of rows would be lost.
_READ_IN_ORDER = "set threads = 1; set async_threads = 0; set enable_external_file_cache = false"


class _Pass(NamedTuple):
    """One reading of some candidates' steps."""

    candidates: list[str]
    table: Path | None
    """The file of `steps` to write, if it is out of date."""
    places: dict[str, Trajectory]
    """The trajectories that are."""
    step_bytes: int
    """A guess at the size of a long step."""

    @property
    def is_heavy(self) -> bool:
        """Whether even a few steps take much memory. Such a pass runs alone, on smaller chunks."""
        return self.step_bytes * _FEWEST_STEPS >= GROUP_BYTES


class TraceWriter:
    """Brings both up to date. `view/candidates` must be a real folder."""

    def __init__(
        self, results: Results, tables: TableWriter, shown: Tables, view: Path, files: FileCache
    ) -> None:
        self._results, self._tables, self._shown, self._files = results, tables, shown, files
        self._stopped = Event()
        sees_traces = results.task.config.proposer.sees_traces
        self._keys = dict(tables.keys) if sees_traces else {}
        self._members = {
            stem: names for stem, names in tables.members.items() if sees_traces and stem != UNTRIED
        } or {UNTRIED: []}
        layout: dict[str, str | None] = dict.fromkeys(self._keys, PACKED) | dict.fromkeys(self._loose())
        untried = tables.members.get(UNTRIED, []) if sees_traces else []
        self._earlier = earlier_trials(results.analysis, results.task.scope, untried)
        # Without the scope, so that these are not written again each time that the data grows.
        self._keys |= {name: digest(sql_digest(), ids) for name, ids in self._earlier.items()}
        layout |= dict.fromkeys(self._earlier, EARLIER_DATA)
        self.places = {
            name: Trajectory(view / "candidates" / name / TRAJECTORY, file) for name, file in layout.items()
        }
        self._rewritten: dict[Path, str] = {}

    def shown(self) -> ShownTraces:
        """Call it after `writing`."""
        size = sum(self._files.sizes[place.folder] for place in self.places.values())
        return ShownTraces({name: place.file for name, place in self.places.items()}, size)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Writes on other threads while the block runs, and waits for them at its end."""
        passes = self._plan()
        with ExitStack() as stack:
            if passes:
                reader = stack.enter_context(Analysis(self._results.analysis.catalog)).connection
                reader.execute(_READ_IN_ORDER)
            pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
            stack.callback(pool.shutdown, cancel_futures=True)
            stack.callback(self._stopped.set)
            running = [pool.submit(self._write, reader, each) for each in passes if not each.is_heavy]
            yield
            for future in running:
                future.result()
            for each in passes:
                if each.is_heavy:
                    self._write(reader, each)
        for path, key in self._rewritten.items():
            self._files.record(path, key)

    def _loose(self) -> list[str]:
        """The candidates that are read most: the leader, and then the newest."""
        states, names = self._tables.states, list(reversed(self._keys))
        if sum(states[name]["trials"] for name in names) > LOOSE_TRIALS:
            leaders = [row["candidate"] for row in self._results.analysis.named("best")]
            names.sort(key=lambda name: name not in leaders)
        loose, left = [], LOOSE_TRIALS
        for name in names:
            if (left := left - states[name]["trials"]) >= 0:
                loose.append(name)
        return loose

    def _plan(self) -> list[_Pass]:
        """Removes what is out of date. The longest pass comes first."""

        def is_stale(path: Path, key: str) -> bool:
            if self._files.is_current(path, key):
                return False
            remove(path)
            self._rewritten[path] = key
            return True

        def stale_places(names: Iterable[str]) -> dict[str, Trajectory]:
            stale = {}
            for name in names:
                make_folder((place := self.places[name]).folder.parent)
                if is_stale(place.folder, digest(self._keys[name], place.file)):
                    place.folder.mkdir()
                    stale[name] = place
            return stale

        make_folder(self._shown.folder)
        make_folder(self._shown.folder / "steps", only=[f"{stem}.parquet" for stem in self._members])
        passes = []
        for stem, names in self._members.items():
            table, places = self._shown.file("steps", stem), stale_places(names)
            if is_stale(table, digest(self._tables.visibility, [self._keys[name] for name in names])):
                passes.append(self._pass(names, table, places))
            elif places:
                passes.append(self._pass(list(places), None, places))
        for names in batches(stale_places(self._earlier), lambda _: 1, _EARLIER_A_PASS):
            passes.append(self._pass(names, None, {name: self.places[name] for name in names}))
        return sorted(passes, key=lambda each: -len(each.candidates))

    def _pass(self, names: list[str], table: Path | None, places: dict[str, Trajectory]) -> _Pass:
        # Traces of earlier data are taken to be like the present ones.
        alike = [name for name in names if name in self._tables.keys] or self._tables.keys
        states = (self._tables.states[name] for name in alike)
        step_bytes = max(
            [len(sample.input) for sample in islice(self._tables.samples.values(), _SAMPLED_INPUTS)]
            + [_TOKEN_BYTES * state["tokens"] // state["trials"] for state in states]
            + [GROUP_BYTES // _MOST_STEPS]
        )
        return _Pass(names, table, places, step_bytes)

    def _write(self, reader: duckdb.DuckDBPyConnection, work: _Pass) -> None:
        with _cursor(reader) as store, _cursor(reader) as lines:
            earlier = [trial_id for name in work.candidates for trial_id in self._earlier.get(name, ())]
            chosen = {"candidates": work.candidates}
            endings = store.sql(
                named_query("folder_endings"), params=chosen | {"earlier": earlier}
            ).to_arrow_table()
            writer = TrajectoryWriter(lines, work.places, endings, self._tables.samples)
            stored = store.sql(named_query("folder_steps"), params=chosen)
            with stored.to_arrow_reader(max(_FEWEST_STEPS, GROUP_BYTES // work.step_bytes)) as stream:

                def chunks() -> Iterator[pa.Table]:
                    for steps in _whole_trials(stream, 1 if work.is_heavy else _CHUNK_BYTES):
                        if self._stopped.is_set():
                            raise CancelledError
                        # Not a join, which could change their order.
                        writer.add(chunk := among(steps, "trial_id", endings["trial_id"]))
                        yield chunk

                if work.table:
                    write_parquet(chunks(), work.table)
                else:
                    for _ in chunks():
                        pass
                writer.finish(stream.schema)


def _cursor(reader: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyConnection:
    cursor = reader.cursor()
    # With caching, a filter gathers 2,048 rows, however long they are.
    cursor.execute("use catalog; set enable_caching_operators = false")
    return cursor


def _whole_trials(stream: pa.RecordBatchReader, chunk_bytes: int) -> Iterator[pa.Table]:
    """At least one chunk. The store keeps a trial's steps together, so no trial is cut in two."""
    held, size = [stream.schema.empty_table()], 0
    for part in filter(len, stream):
        held.append(pa.table(part))
        if (size := size + part.nbytes) >= chunk_bytes:
            rows = pa.concat_tables(held)
            last = pc.index(rows["trial_id"], rows["trial_id"][-1]).as_py()
            yield rows.slice(0, last)
            held, size = [rows.slice(last)], 0
    yield pa.concat_tables(held)
