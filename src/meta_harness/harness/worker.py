"""Runs a candidate: as the learner, which imports and trains it, and as each trial forked from that."""

import faulthandler
import os
import signal
import socket
import sys
import time
import traceback
from types import FrameType, ModuleType
from typing import Any, NoReturn

from meta_harness.harness import processes, seeding, tracing, wire
from meta_harness.harness.base import BaseHarness, Example, connect
from meta_harness.harness.boot import run_source
from meta_harness.harness.link import Link, encode

_PROGRESS_INTERVAL_S = 0.01


class Worker:
    """Each job is the method of the same name."""

    _harness: BaseHarness

    def __init__(self, descriptor: int, control: socket.socket, folder: str) -> None:
        """`folder` holds the candidate's files, and is empty for a lone harness.py."""
        self._folder = folder
        self._link = Link(descriptor)
        self._fork_server = processes.ForkServer(control, self._link, self._run_trial)
        self._module = sys.modules["harness"] = ModuleType("harness")
        seeding.install()
        faulthandler.enable()
        signal.signal(signal.SIGUSR2, self._stop)

    def serve(self) -> NoReturn:
        while True:
            job, *arguments = self._link.receive(wire.JOB)
            if job == "fork":
                self._fork_server.serve()
            else:
                self._run(job, arguments)

    def load(self, source: str, task: dict[str, Any]) -> dict[str, bool]:
        connect(self._link, task)
        seeding.seed(0)
        if self._folder:
            sys.path.insert(0, self._folder)
        run_source(source, self._module, self._folder)
        kind = getattr(self._module, "Harness", None)
        if not (isinstance(kind, type) and issubclass(kind, BaseHarness)):
            raise TypeError("the file must define `class Harness(BaseHarness)`, from meta_harness.harness")
        self._harness = kind()
        for name in ("learn", "freeze", "solve", *tracing.STAGES):
            if not callable(getattr(self._harness, name)):
                raise TypeError(f"Harness.{name} must be a method")
        for name in tracing.STAGES:
            # On the instance, so that an override that calls super() makes one step, not two.
            vars(self._harness)[name] = self._link.trace.stage(name, getattr(self._harness, name))
        return {"online": bool(self._harness.online)}

    def learn(self, rows: list[dict[str, Any]]) -> None:
        before = tracing.attributes(self._harness)
        reported = time.monotonic()
        for self._link.row, row in enumerate(rows):
            if time.monotonic() - reported > _PROGRESS_INTERVAL_S:
                self._link.send("progress")
                reported = time.monotonic()
            labels = tuple(row.get("labels", (row["label"],)))
            self._harness.learn(Example(row["input"], row["label"], labels, row.get("prediction")))
        self._report_state("learn", before)

    def freeze(self) -> None:
        before = tracing.attributes(self._harness)
        self._harness.freeze()
        self._report_state("freeze", before)

    def solve(self, query: Any, seed: int) -> Any:
        seeding.seed(seed)
        return self._harness.solve(query)

    def load_app(self, settings: dict[str, Any], variables: dict[str, str] | None) -> str | None:
        """Imports it only if `variables` are given. Returns why trials cannot be forked, if so."""
        from meta_harness.harness.app import App

        sys.modules.pop("harness", None)
        seeding.seed(0)
        self._app = App(settings, self._folder, self._link.request)
        return None if variables is None else self._app.load(variables)

    def solve_app(self, given: Any, seed: int, anew: bool, variables: dict[str, str]) -> Any:
        seeding.seed(seed)
        return self._app.solve(given, seed, anew, variables)

    def _report_state(self, name: str, before: dict[str, str]) -> None:
        self._link.send("state", name, tracing.state_change(before, tracing.attributes(self._harness)))

    def _run(self, job: str, arguments: list[Any]) -> None:
        self._link.trace.begin(arguments[0] if job == "solve" else None)
        self._link.row = 0
        result, failure = None, None
        try:
            value = getattr(self, job)(*arguments)
        except tracing.ReportedError as error:
            failure = list(error.args)
        except BaseException as error:
            status = "oom" if isinstance(error, MemoryError) else "error"
            traceback.clear_frames(error.__traceback__)
            failure = [status, *tracing.report(error, self._folder)]
        else:
            try:
                result = encode(value, wire.MAX_RESULT_BYTES).decode()
            except ValueError as error:
                failure = ["invalid_output", f"The result cannot be sent as JSON: {error}", None, None]
        if os.getpid() != self._link.pid:
            os._exit(0)  # The harness forked, and its child came back here.
        self._link.send("done", result, failure)

    def _run_trial(self) -> None:
        job, *arguments = self._link.receive(wire.JOB)
        self._run(job, arguments)

    def _stop(self, number: int, frame: FrameType | None) -> None:
        """On a timeout, reports where the code is before the host kills it."""
        try:
            self._link.send("stuck", *tracing.report_stack(traceback.extract_stack(frame), self._folder))
        finally:
            os._exit(1)
