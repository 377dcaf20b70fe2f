"""Prefect's logs, artifacts and states, which may quote an error or a sample."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from meta_harness.erasure.mentions import Mentions
from meta_harness.errors import MetaHarnessError
from meta_harness.store.layout import Layout
from meta_harness.store.replies import scrub_database

_TEXTS = ("message", "data", "description", "payload", "resource", "related")
_OUR_RUNS = "SELECT id FROM flow_run WHERE json_extract(parameters, '$.workspace') = :root"
# How a row of each kind of table belongs to one of those.
_OURS = {
    "flow_run_id": f"flow_run_id IN ({_OUR_RUNS})",
    "task_run_id": f"task_run_id IN (SELECT id FROM task_run WHERE flow_run_id IN ({_OUR_RUNS}))",
    "related": f"EXISTS (SELECT 1 FROM ({_OUR_RUNS}) AS run WHERE instr(resource || related, run.id))",
}


def redact_prefect(layout: Layout, mentions: Mentions, *, dry_run: bool) -> int:
    """In the database of `up`; and for this workspace's runs in the user's own, where `search` records.

    Returns the number of texts.
    """
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()
    count = 0
    for folder, is_shared in {home.resolve(): True, layout.prefect: False}.items():
        if mentions and (path := folder / "prefect.db").is_file():
            try:
                with closing(sqlite3.connect(path, timeout=30)) as database:
                    count += _redact(database, mentions, layout.root if is_shared else None, dry_run)
            except sqlite3.Error as error:
                raise MetaHarnessError(
                    f"Cannot erase in Prefect's {path}: {error}. "
                    "Stop Prefect, or delete that file, and erase again."
                ) from None
    return count


def _redact(database: sqlite3.Connection, mentions: Mentions, root: Path | None, dry_run: bool) -> int:
    tables = [name for (name,) in database.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
    if root and not ("flow_run" in tables and database.execute(_OUR_RUNS, {"root": str(root)}).fetchall()):
        return 0
    found = [each for table in tables for each in _find(database, table, mentions, root)]
    if not dry_run:
        with database:
            for table, column, row, text in found:
                database.execute(
                    f'UPDATE "{table}" SET {column} = ? WHERE rowid = ?', (mentions.redact(text), row)
                )
        # Also where none was found: a row that Prefect has deleted may lie in the free space.
        scrub_database(database)
    return len(found)


def _find(
    database: sqlite3.Connection, table: str, mentions: Mentions, root: Path | None
) -> Iterator[tuple[str, str, int, str]]:
    names = {name for (name,) in database.execute("SELECT name FROM pragma_table_info(?)", (table,))}
    ours = " OR ".join(sql for name, sql in _OURS.items() if name in names) or "false" if root else "true"
    for column in filter(names.__contains__, _TEXTS):
        cursor = database.execute(f"SELECT rowid, {column} FROM \"{table}\" WHERE typeof({column}) = 'text'")
        query = f'SELECT 1 FROM "{table}" WHERE rowid = :row AND ({ours})'
        while batch := cursor.fetchmany(2000):
            for (row, text), has in zip(
                batch, mentions.mask(pa.array([t for _, t in batch])).to_pylist(), strict=True
            ):
                if has and database.execute(query, {"row": row, "root": str(root)}).fetchall():
                    yield table, column, row, text
