"""Decides whether an answer is equivalent to a reference. All but plain cases go to a worker process."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Literal

from meta_harness.core.worker import Worker
from meta_harness.domains.math import notation
from meta_harness.errors import UnscoredError

Comparison = Literal["yes", "no", "too_costly"]
MAX_ANSWER_CHARS = 1000
CPU_S = 5.0
_TIMEOUT_S = 600.0
_ENV = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}


class _NotPlainError(Exception):
    """Only SymPy can tell."""


class Grader:
    """Raises UnscoredError where the worker fails or stalls, which says nothing about the answer."""

    def __init__(self, cpu_s: float = CPU_S) -> None:
        self._cpu_s = cpu_s
        self._worker: Worker | None = None
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "grader")
        self._ask = lru_cache(maxsize=20_000)(self._ask_worker)

    def is_readable(self, reference: str) -> bool:
        """Whether answers can be compared with this reference."""
        if len(reference) > MAX_ANSWER_CHARS:
            return False
        reference = notation.tidy(reference)
        numbers = [notation.rational(value) for value in notation.values(reference)]
        return self._ask(reference, None) == "yes" if None in numbers else bool(numbers)

    async def compare(self, reference: str, answer: str) -> Comparison:
        if len(answer) > MAX_ANSWER_CHARS:
            return "too_costly"
        reference, answer = notation.tidy(reference), notation.tidy(answer)
        with suppress(_NotPlainError):
            return "yes" if notation.equivalent(reference, answer, _not_plain) else "no"
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, reference, answer)

    def close(self) -> None:
        """Ends the worker. The next question that needs one starts another."""
        with self._lock:
            if self._worker:
                self._worker.kill()
            self._worker = None

    def _ask_worker(self, reference: str, answer: str | None) -> Comparison:
        with self._lock:
            worker, self._worker = self._worker, None
            try:
                worker = worker or Worker("meta_harness.domains.math.worker", env=_ENV)
                verdict: Comparison = worker.call(
                    "compare", _TIMEOUT_S, reference=reference, answer=answer, cpu_s=self._cpu_s
                )
            except TimeoutError:
                raise UnscoredError(
                    f"The math grader failed: no verdict in {_TIMEOUT_S:g} s. Is the machine overloaded?"
                ) from None
            except OSError as error:
                raise UnscoredError(f"The math grader failed: its process ended. {error}") from error
            self._worker = worker
            return verdict


def _not_plain(reference: str, answer: str) -> bool:
    raise _NotPlainError
