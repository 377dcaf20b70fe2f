"""The history that a proposer may see, as Parquet. The host reads only these files; the view gets copies.

A table that the proposer may not see is here too, with no rows, so that every query binds.
"""

import glob
from functools import cached_property
from pathlib import Path

import duckdb

from meta_harness.analysis.connection import Parameters, Row, literal
from meta_harness.core.config.model import ProposerConfig
from meta_harness.core.resources import OFFLINE

SCORES = ("candidates", "samples", "metrics", "leaderboard", "frontier")
FINDINGS = ("failure_groups", "confusions", "flips", "unsolved")
TRACES = ("trials", "steps")
EARLIER = ("earlier_scores", "earlier_trials", "earlier_steps")
"""Of parents whose files were edited. The host reads them for diffs and gains, and the view gets no copy."""


def tables_shown(config: ProposerConfig) -> tuple[str, ...]:
    return SCORES + FINDINGS * config.sees_summaries + TRACES * config.sees_traces


class Tables:
    """Queries over the tables."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def connection(self) -> duckdb.DuckDBPyConnection:
        connection = duckdb.connect(config={**OFFLINE, "temp_directory": ""})
        connection.execute("set timezone = 'UTC'; set enable_progress_bar = false")
        for table in SCORES + FINDINGS + TRACES + EARLIER:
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

    def file(self, table: str, candidate: str) -> Path:
        return self.folder / table / f"{candidate}.parquet"
