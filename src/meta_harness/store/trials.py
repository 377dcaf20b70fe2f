"""Buffers finished trials, and writes them with their steps."""

import hashlib
import random
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from meta_harness.records import Candidate, Trial
from meta_harness.store.tables import Store, microseconds

# Among the measures, since files of every version are read together and must have the same columns.
_LATENCY = "@latency_s"
_FLUSH_AFTER_S = 10.0
_FLUSH_TRIALS = 5000
_FLUSH_CHARACTERS = 8_000_000


class TrialWriter:
    """Writes one candidate's trials. What a crash takes from the buffer is redone from the call cache."""

    def __init__(self, store: Store, candidate: Candidate, setups: dict[str, str]) -> None:
        self._store = store
        self._name = candidate.name
        self._version = candidate.version
        self._setups = setups
        self._ids = random.Random()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._reset()

    def add(self, trial: Trial) -> None:
        sample, grade = trial.sample, trial.grade
        key = (
            self._ids.getrandbits(63),
            self._name,
            sample.dataset,
            sample.split,
            sample.sample_id,
            trial.repeat,
        )
        behavior = hashlib.sha256(f"{grade.status} {grade.prediction}".encode())
        calls = input_tokens = output_tokens = 0
        cost_usd = 0.0
        for number, step in enumerate(trial.steps):
            self._steps.append((*key, number, *step))
            self._characters += len(step.input or "") + len(step.output or "")
            if step.kind in ("tool", "reply"):
                behavior.update(f"{step.input or step.output}".encode())
            elif step.kind == "model":
                behavior.update(f"{step.input}{step.detail}".encode())
                calls += 1
                input_tokens += step.input_tokens
                output_tokens += step.output_tokens
                cost_usd += step.cost_usd
        text = sample.input
        self._characters += len(text)
        self._trials.append(
            (
                *key,
                self._version,
                self._setups[sample.dataset],
                text,
                sample.target,
                sample.targets,
                grade.prediction,
                grade.predictions,
                grade.score,
                grade.status,
                grade.error,
                grade.error_site,
                grade.feedback,
                grade.metrics | ({} if trial.latency_s is None else {_LATENCY: trial.latency_s}),
                trial.retrieved_labels,
                behavior.hexdigest()[:16],
                calls,
                input_tokens,
                output_tokens,
                cost_usd,
                microseconds(trial.started_at),
                trial.duration_s,
            )
        )

    @property
    def due(self) -> bool:
        """Whether the buffer is large or old enough to write."""
        return (
            len(self._trials) >= _FLUSH_TRIALS
            or self._characters >= _FLUSH_CHARACTERS
            or time.monotonic() - self._since >= _FLUSH_AFTER_S
        )

    def flush(self) -> None:
        """Returns once every trial so far is stored."""
        self.begin_flush()
        self._wait()

    def begin_flush(self) -> None:
        """Hands the buffer to a thread, so that trials go on meanwhile. A later call raises its failure."""
        self._wait()
        if self._trials:
            self._writing = self._thread.submit(self._write, self._trials, self._steps)
        self._reset()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, trials: list[tuple[Any, ...]], steps: list[tuple[Any, ...]]) -> None:
        """Steps go first: views show no step without its trial, so the pair is atomic."""
        # A file's name has 255 bytes at most, and a letter up to four.
        prefix = f"{self._name[:50]}-"
        self._store.append_tuples("steps", steps, prefix=prefix)
        self._store.append_tuples("trials", trials, prefix=prefix)

    def _reset(self) -> None:
        self._trials: list[tuple[Any, ...]] = []
        self._steps: list[tuple[Any, ...]] = []
        self._characters = 0
        self._since = time.monotonic()
