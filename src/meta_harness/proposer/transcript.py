"""Stores what a proposer read, ran and spent, soon after it happens."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from meta_harness.evaluation.results import Results
from meta_harness.records import Step
from meta_harness.store.tables import microseconds

_FLUSH_AFTER_S = 2.0


def tool_step(
    tool: str,
    arguments: object,
    output: str,
    duration_s: float = 0.0,
    *,
    paths: Sequence[str] = (),
    is_error: bool = False,
    **more: object,
) -> Step:
    """One call by any kind of proposer. `paths` are the files of its folder that the call named."""
    detail = {"tool": tool, "paths": paths, "is_error": is_error, **more}
    return Step("tool", json.dumps(arguments), output, duration_s, detail=json.dumps(detail))


class Transcript:
    """One iteration's rows of `proposer_steps`. A resumed iteration continues their numbering."""

    def __init__(self, results: Results, run_id: str, iteration: int) -> None:
        self._results = results
        self._run_id, self._iteration = run_id, iteration
        stored = results.analysis.rows(
            "select count(*) as n from proposer_steps where iteration = ?", [iteration]
        )
        self._next: int = stored[0]["n"]
        self._rows: list[tuple[Any, ...]] = []

    def add(self, step: Step) -> None:
        if not self._rows:
            # With no event loop running there is no timer, and the caller flushes.
            with suppress(RuntimeError):
                asyncio.get_running_loop().call_later(_FLUSH_AFTER_S, self.flush)
        fields = (each.encode(errors="replace").decode() if isinstance(each, str) else each for each in step)
        self._rows.append((self._iteration, self._run_id, self._next, microseconds(time.time()), *fields))
        self._next += 1

    def flush(self) -> None:
        if self._rows:
            self._results.store.append_tuples("proposer_steps", self._rows)
            self._rows = []
