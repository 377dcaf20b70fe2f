"""Writes served requests, their steps and their charges to the store, and finds their inputs again."""

import asyncio
import glob
import os
import secrets
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.core.observer import Observer
from meta_harness.errors import MetaHarnessError
from meta_harness.records import Step, input_key
from meta_harness.release.handover import FLUSH_AFTER_S
from meta_harness.store.ledger import Ledger
from meta_harness.store.schema import SCHEMAS
from meta_harness.store.tables import Store

# Traffic writes a file a second until compaction. Ids begin with their time, and a file's name with the first
# 7 hex digits of its ids (16 seconds), so that finding a request opens few files.
_SHARED_DIGITS = 7
_MERGED = "+"


def new_request_id(at: float) -> str:
    return f"{int(at):08x}{secrets.token_hex(8)}"


def served_inputs(analysis: Analysis, ids: list[str]) -> dict[str, str]:
    """The input of each id that is stored."""
    if not ids:
        return {}
    folder, beginnings = analysis.generation / "requests", {each[:_SHARED_DIGITS] for each in ids}
    names = [n for n in os.listdir(folder) if n[:_SHARED_DIGITS] in beginnings or n.startswith(_MERGED)]
    query = "select request_id, input from {} where request_id in (select unnest($ids))"
    rows = rows_in(analysis, folder, names, query, ids=ids)
    if len(rows) < len(set(ids)):
        # The ids of release 0.1 say nothing of their files, and a label outlasts its request.
        rows = analysis.rows(f"{query.format('labels')} union all {query.format('requests')}", {"ids": ids})
    return {row["request_id"]: row["input"] for row in rows}


def rows_in(analysis: Analysis, folder: Path, names: list[str], query: str, **values: Any) -> list[Row]:
    """Runs the query with these files of a table in the place of its `{}`."""
    files = [glob.escape(str(folder / name)) for name in names if name.endswith(".parquet")]
    source = "read_parquet($files, hive_partitioning = false)"
    return analysis.rows(query.format(source), {"files": files, **values}) if files else []


class RequestLog:
    """Writes off the event loop. A kill loses about the last second of trajectories, and never a charge."""

    def __init__(self, store: Store, ledger: Ledger, observer: Observer) -> None:
        self._store, self._ledger, self._observer = store, ledger, observer
        self._requests: list[dict[str, Any]] = []
        self._steps: list[tuple[Any, ...]] = []
        self._writing = asyncio.Lock()
        self.problem: str | None = None
        """Why the last write failed."""

    def add(self, request: dict[str, Any], steps: Sequence[Step]) -> None:
        calls = [step for step in steps if step.kind == "model"]
        usage = {
            key: sum(getattr(s, key) for s in calls) for key in ("input_tokens", "output_tokens", "cost_usd")
        }
        self._requests.append({**request, **usage, "calls": len(calls)})
        self._steps += [
            (request["request_id"], request["candidate"], n, *step) for n, step in enumerate(steps)
        ]

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_AFTER_S)
            await asyncio.shield(self.flush())

    async def flush(self) -> None:
        """A full disk loses trajectories, and says so, but stops no prediction."""
        async with self._writing:
            requests, steps, self._requests, self._steps = self._requests, self._steps, [], []
            try:
                await asyncio.to_thread(self._write, requests, steps)
            except MetaHarnessError as error:
                if self.problem is None:
                    self._observer.note(f"Served requests are not being recorded: {error}")
                self.problem = str(error)
            else:
                self.problem = None if requests else self.problem

    def _write(self, requests: list[dict[str, Any]], steps: list[tuple[Any, ...]]) -> None:
        self._ledger.copy_charges(self._store)
        # First, so that no kill leaves a trace that cannot be told to be the person's.
        if people := [
            each | {"input_key": input_key(each["input"])} for each in requests if each.get("person")
        ]:
            self._store.append("people", people)
        if steps:
            self._store.append_tuples("request_steps", steps)
        requests.sort(key=lambda request: request["request_id"])
        columns = SCHEMAS["requests"].names
        for beginning, group in groupby(requests, lambda request: request["request_id"][:_SHARED_DIGITS]):
            rows = [tuple(map(request.get, columns)) for request in group]
            self._store.append_tuples("requests", rows, prefix=f"{beginning}-")
