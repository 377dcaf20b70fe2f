"""The record of runs: what each is doing, and how it ended.

A run adds a row to `run_events` at each stage and at its end. While it lasts, it holds a lock on a file in
`store/running`, which has its last row and its progress. The system frees that lock when the process dies,
so whoever finds such a file unlocked stores the end that the run could not.
"""

import fcntl
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from meta_harness.core.observer import Observer
from meta_harness.errors import InputError, MetaHarnessError, ProviderRefusedError
from meta_harness.store.files import staging, writing
from meta_harness.store.generations import Generations
from meta_harness.store.layout import Layout

KILLED = "Its process ended without warning: it was killed, or the machine went down."
_PROGRESS_S = 1.0
# The view `runs` gives up on a run after three of these are missed.
_HEARTBEAT_S = 300.0
_MAX_CHARS = 1000


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


@dataclass(frozen=True)
class RunEvent:
    """A row of `run_events`. The view `runs` describes the columns."""

    run_id: str
    command: str
    host: str
    pid: int
    at: int = 0
    state: str = "running"
    stage: str = "load"
    candidate: str | None = None
    iteration: int | None = None
    turn: int | None = None
    turns: int | None = None
    cause: str | None = None


class Run(Observer):
    """A run's stage and, as an observer, its progress within that. Only those of `record_run` are stored."""

    def __init__(self, command: str, run_id: str) -> None:
        self.event = RunEvent(run_id, command, socket.gethostname(), os.getpid())
        self.remark: str | None = None
        """Why it ended early, if it finishes."""
        self._work: list[dict[str, Any]] = []
        self._lock = threading.RLock()

    def enter(self, stage: str, candidate: str | None = None) -> None:
        if (stage, candidate) != (self.event.stage, self.event.candidate):
            self.update(stage=stage, candidate=candidate)

    def count(self, iteration: int | None, turn: int | None = None, turns: int | None = None) -> None:
        """The next stages belong to this iteration, which is the run's `turn` of `turns`."""
        with self._lock:
            self.event = replace(self.event, iteration=iteration, turn=turn, turns=turns)

    def update(self, **changes: Any) -> None:
        with self._lock:
            self.event = replace(self.event, at=max(time.time_ns() // 1000, self.event.at + 1), **changes)

    def note(self, message: str) -> None:
        """Notes are not kept."""

    def begin(self, title: str, done: int, total: int) -> None:
        self._work.append({"title": title[:200], "done": done, "total": total})

    def advance(self) -> None:
        for work in self._work[-1:]:
            work["done"] += 1

    def end(self) -> None:
        del self._work[-1:]


class _StoredRun(Run):
    def __init__(self, command: str, run_id: str, layout: Layout, name: str, descriptor: int) -> None:
        super().__init__(command, run_id)
        self._layout, self._name, self._descriptor = layout, name, descriptor

    def update(self, **changes: Any) -> None:
        with self._lock:
            super().update(**changes)
            self._show()
            _store(self._layout, asdict(self.event), None if self.event.state == "running" else self._name)

    def beat(self, ended: threading.Event) -> None:
        while not ended.wait(_PROGRESS_S):
            # A full disk is for the run's own writes to report.
            with suppress(MetaHarnessError):
                if time.time() - self.event.at / 1e6 > _HEARTBEAT_S:
                    self.update()
                else:
                    self._show()

    def finish(self, error: BaseException | None) -> None:
        if error is None:
            self.update(state="finished", cause=self.remark)
        else:
            state, cause = _ending(error, self.event.stage)
            self.update(state=state, cause=cause.encode(errors="replace").decode()[:_MAX_CHARS])

    def _show(self) -> None:
        """One write, padded so that nothing of a longer one is left over."""
        with self._lock, writing(self._layout.running):
            state = json.dumps({"event": asdict(self.event), "work": next(iter(self._work[-1:]), None)})
            os.pwrite(self._descriptor, state.encode().ljust(os.fstat(self._descriptor).st_size), 0)


@contextmanager
def record_run(layout: Layout, command: str, run_id: str) -> Iterator[Run]:
    """The block is the run. An exception's `run_state` says how it ended; the default is `failed`."""
    from meta_harness.store.tables import Store

    Store(layout.store).create()
    settle_runs(layout)
    name = Generations(layout.store).fresh_prefix() + secrets.token_hex(8)
    with ExitStack() as stack:
        with writing(layout.running), staging(layout.running) as temporary:
            layout.running.mkdir(exist_ok=True)
            descriptor = stack.enter_context(temporary.open("wb")).fileno()
            run = _StoredRun(command, run_id, layout, name, descriptor)
            # Locked before it has its name, or a reader could take the run for dead.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            path = temporary.rename(layout.running / f"{name}.json")
        ended = threading.Event()
        heartbeat = threading.Thread(target=run.beat, args=(ended,), name="run-record", daemon=True)
        failure = None
        try:
            run.update()
            heartbeat.start()
            yield run
        except BaseException as error:
            failure = error
            raise
        finally:
            ended.set()
            if heartbeat.is_alive():
                heartbeat.join()
            # If the row cannot be stored now, the file has it for the next reader.
            with suppress(MetaHarnessError):
                run.finish(failure)
                path.unlink(missing_ok=True)


def settle_runs(layout: Layout) -> dict[str, dict[str, Any] | None]:
    """Stores the end of each run whose process is gone. Gives the others' innermost work, by run id."""
    alive = {}
    for path in layout.running.glob("*.json"):
        with suppress(OSError, MetaHarnessError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                if state := _parsed(file.read()):
                    alive[state["event"]["run_id"]] = state["work"]
            else:
                _settle(layout, path, _parsed(file.read()))
    return alive


def _settle(layout: Layout, path: Path, state: dict[str, Any]) -> None:
    if event := state.get("event"):
        if event["state"] == "running":
            last_seen = max(path.stat().st_mtime_ns // 1000, event["at"] + 1)
            event |= {"state": "failed", "cause": KILLED, "at": last_seen}
            _copy_charges(layout)
        # Under the name of the run's own last row, so that it has one end whoever stores it.
        _store(layout, event, path.stem)
    path.unlink()


def _copy_charges(layout: Layout) -> None:
    """So that what a killed run paid, or may have paid for its open calls, shows at once."""
    from meta_harness.store.ledger import Ledger, LedgerError
    from meta_harness.store.tables import Store

    if layout.ledger.exists() and not layout.mirror:
        with suppress(LedgerError), Ledger(layout.ledger) as ledger:
            ledger.copy_charges(Store(layout.store))


def _parsed(content: bytes) -> dict[str, Any]:
    """Empty if it is being written, or was lost with the machine."""
    try:
        state = json.loads(content)
        return {"event": asdict(RunEvent(**state["event"])), "work": state["work"]}
    except (ValueError, TypeError, KeyError):
        return {}


def _store(layout: Layout, row: dict[str, Any], name: str | None) -> None:
    from meta_harness.store.tables import Store  # PyArrow is slow to import.

    Store(layout.store).append("run_events", [row], name=name)


def _ending(error: BaseException, stage: str) -> tuple[str, str]:
    """The state and the cause. The viewer shows the cause, so it must not quote a sealed row."""
    if not isinstance(error, Exception) or isinstance(error.__context__, KeyboardInterrupt):
        return "stopped", "Interrupted. Finished work is kept, and running it again resumes."
    state = getattr(error, "run_state", "failed")
    if state == "failed" and not isinstance(error, ProviderRefusedError):
        if stage == "load" and isinstance(error, InputError):
            return state, "The data or settings could not be read. `meta-harness doctor` says why."
        if stage == "test" and type(error) is not InputError:
            return state, f"{type(error).__name__}. Its message may quote sealed rows: see the run's output."
    is_ours = isinstance(error, MetaHarnessError) or state != "failed"
    return state, str(error) if is_ours else f"{type(error).__name__}: {error}"
