"""Candidates' `trajectory/` folders: JSON Lines, with a step a line. DuckDB makes the lines.

Each line names its sample, and a trial's first also says how it ended.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from meta_harness.analysis.connection import named_query
from meta_harness.proposer.folder.parquet import with_inputs
from meta_harness.records import Sample

TRAJECTORY = "trajectory"
PACKED = "all.jsonl"
EARLIER_DATA = "earlier_data.jsonl"
_ENDING = ("status", "score", "target", "prediction", "error", "error_site", "feedback")
_ORDER = ("candidate", "sample_id", "dataset", "repeat", "step")
_LINES_A_WRITE = 4096
# The value that a text holds, without its objects' nulls, or else the text. DuckDB would take NaN for JSON.
_EMBEDDED = r"""
create or replace temp macro embedded(text) as case
    when json_valid(text) and not regexp_matches(text, '(?i)(^|[\[:,])\s*-?(nan|inf|infinity)\s*($|[,\]}])')
        then nullif(json_merge_patch('{}', text)::varchar, 'null')
    else to_json(text)::varchar
end
"""


class Trajectory(NamedTuple):
    """Where a candidate's traces go."""

    folder: Path
    file: str | None
    """The one file that holds them all. With none, each sample has its own."""

    def path(self, sample_id: str) -> Path:
        return self.folder / (self.file or f"{sample_id}.jsonl")


class ShownTraces(NamedTuple):
    files: Mapping[str, str | None]
    """For each candidate that has traces, its `Trajectory.file`."""
    size: int
    """In bytes."""


class TrajectoryWriter:
    """Appends to the files of the candidates in `places`, whose folders exist.

    `endings` has the rows of `folder_endings.sql`. `connection` keeps the order of rows, and runs no other
    query meanwhile.
    """

    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        places: Mapping[str, Trajectory],
        endings: pa.Table,
        samples: Mapping[str, Sample],
    ) -> None:
        self._connection, self._places, self._samples = connection, places, samples
        self._endings = among(endings, "candidate", pa.array(places, pa.string()))
        self._earlier = pa.array([name for name in places if places[name].file == EARLIER_DATA], pa.string())
        self._traced: list[pa.Array] = []
        connection.execute(_EMBEDDED)

    def add(self, steps: pa.Table) -> None:
        """Takes whole trials, each with its steps in order."""
        if len(steps := among(steps, "trial_id", self._endings["trial_id"])):
            self._traced.append(ids := pc.unique(steps["trial_id"]))
            endings = among(self._endings, "trial_id", ids)
            self._write(steps, pa.concat_tables(self._with_inputs(endings)))

    def finish(self, schema: pa.Schema) -> None:
        """Gives each trial that had no step one of the kind `result`. `schema` is that of the steps."""
        traced = pc.is_in(self._endings["trial_id"], pa.chunked_array(self._traced, pa.int64()))
        for endings in filter(len, self._with_inputs(self._endings.filter(pc.invert(traced)))):
            keys = endings.select(["trial_id", "candidate", "dataset", "sample_id", "repeat"]).to_pylist()
            self._write(
                pa.Table.from_pylist([key | {"step": 0, "kind": "result"} for key in keys], schema), endings
            )

    def _with_inputs(self, endings: pa.Table) -> Iterator[pa.Table]:
        return with_inputs(self._samples, endings.filter(endings["is_graded"]))

    def _write(self, steps: pa.Table, endings: pa.Table) -> None:
        if not all(place.file for place in self._places.values()):
            steps = steps.sort_by([(key, "ascending") for key in _ORDER])
        firsts = pc.if_else(pc.equal(steps["step"], 0), steps["trial_id"], None)
        ended = endings.take(pc.index_in(firsts, endings["trial_id"]))
        columns = {name: ended[name] for name in _ENDING} | {
            "trial_input": ended["input"],
            "last_chat": _last_chats(steps),
            "is_earlier_data": pc.is_in(steps["candidate"], self._earlier),
        }
        self._connection.register(
            "chunk", pa.table({name: steps[name] for name in steps.column_names} | columns)
        )
        with self._connection.sql(named_query("folder_lines")).to_arrow_reader(_LINES_A_WRITE) as lines:
            for batch in filter(len, lines):
                for candidate, own in _runs(batch, "candidate"):
                    place = self._places[candidate]
                    for sample_id, rows in [("", own)] if place.file else _runs(own, "sample_id"):
                        with place.path(sample_id).open("ab") as file:
                            file.write(_joined(rows["line"]))


def _last_chats(steps: pa.Table) -> pa.ChunkedArray:
    """For a model's call, the input of its trial's call before, if that was a conversation. Else null."""
    is_call = pc.equal(steps["kind"], "model").combine_chunks()
    latest = pc.fill_null_forward(pc.if_else(is_call, pa.arange(0, len(steps)), None))
    before = pa.concat_arrays([pa.nulls(1, latest.type), latest[:-1]])
    is_chat = pc.starts_with(steps["input"], '[{"role"').take(before)
    follows = pc.and_(is_call, pc.equal(steps["trial_id"], steps["trial_id"].take(before)))
    return steps["input"].take(pc.if_else(pc.and_(follows, is_chat), before, None))


def among(rows: pa.Table, column: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    """The rows with one of these values. Nothing is copied if that is all of them."""
    wanted = pc.is_in(rows[column], values)
    return rows if pc.all(wanted, min_count=0).as_py() else rows.filter(wanted)


def _runs(rows: pa.RecordBatch, column: str) -> list[tuple[str, pa.RecordBatch]]:
    """Each value of the column, with the consecutive rows that have it."""
    runs = pc.run_end_encode(rows[column])
    ends = runs.run_ends.to_pylist()
    spans = zip(runs.values.to_pylist(), [0, *ends], ends, strict=False)
    return [(value, rows.slice(start, end - start)) for value, start, end in spans]


def _joined(texts: pa.Array) -> pa.Buffer:
    """Arrow keeps a column's texts end to end, so this copies nothing."""
    _, offsets, data = texts.buffers()
    starts = memoryview(offsets).cast("q" if pa.types.is_large_string(texts.type) else "i")
    return data[starts[texts.offset] : starts[texts.offset + len(texts)]]
