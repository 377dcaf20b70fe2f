"""Decides whether an answer is equivalent to a reference. All but plain cases go to a worker process."""

import asyncio
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import IO, Literal, cast

from meta_harness.domains.math import notation
from meta_harness.errors import UnscoredError

Comparison = Literal["yes", "no", "too_costly"]
MAX_ANSWER_CHARS = 1000
CPU_S = 5.0
_PATIENCE_S = 600.0
_MAIN = "from meta_harness.domains.math.worker import main"


class _NotPlainError(Exception):
    """Only SymPy can tell."""


class Grader:
    """Raises UnscoredError where the worker fails or stalls, which says nothing about the answer."""

    def __init__(self, cpu_s: float = CPU_S) -> None:
        self._cpu_s = cpu_s
        self._worker: _Worker | None = None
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
            self._end_worker()

    def _end_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def _ask_worker(self, reference: str, answer: str | None) -> Comparison:
        with self._lock:
            try:
                self._worker = self._worker or _Worker(self._cpu_s)
                return self._worker.ask(reference, answer)
            except BaseException as error:
                self._end_worker()
                if isinstance(error, OSError):
                    raise UnscoredError(f"The math grader failed: {error}") from error
                raise


def _not_plain(reference: str, answer: str) -> bool:
    raise _NotPlainError


class _Worker:
    def __init__(self, cpu_s: float) -> None:
        with ExitStack() as stack:
            self._errors = stack.enter_context(tempfile.TemporaryFile())
            # It gets the host's import path, and none of its variables, which hold keys.
            code = f"import sys; sys.path[:] = {sys.path!r}; {_MAIN}; main({cpu_s})"
            self._process = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-P", "-s", "-B", "-c", code],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._errors,
                    bufsize=0,
                    env={"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,
                )
            )
            stack.callback(_kill, self._process.pid)
            self.close = weakref.finalize(self, stack.pop_all().close)

    def ask(self, reference: str, answer: str | None) -> Comparison:
        requests, replies = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        requests.write(json.dumps([reference, answer]).encode() + b"\n")
        waiting = select.poll()
        waiting.register(replies, select.POLLIN)
        if not waiting.poll(_PATIENCE_S * 1000):
            raise TimeoutError(f"it gave no verdict in {_PATIENCE_S:g} s. Is the machine overloaded?")
        verdict = replies.readline().decode().strip()
        if verdict not in ("yes", "no", "too_costly"):
            self._errors.seek(0)
            raise ChildProcessError(
                f"its process ended. {self._errors.read()[-300:].decode(errors='replace')}"
            )
        return cast(Comparison, verdict)


def _kill(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
