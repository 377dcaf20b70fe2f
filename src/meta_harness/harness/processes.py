"""Forks a process for each trial, and ends all that a trial started."""

import _signal  # type: ignore[import-not-found]
import contextlib
import gc
import os
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable, Iterable
from functools import partial

from meta_harness.harness import kernel, landlock, scratch
from meta_harness.harness.link import Link

MAX_BATCH = 12
"""Trials in one order. An order is whether they run in place, then their folders, with their descriptors."""
REPORT = struct.Struct(">?iid")
"""From the fork server: whether a trial has ended, its id or 0 if it has none, exit code and CPU seconds.

Starts come in the order that was given.
"""
NO_CHILDREN = 113
"""The exit code of a trial that left no process behind, which spares the search for one."""

_MAX_PIDS_SEARCHED = 200_000
_FIRST_RECYCLED_PID = 300


def fork(run: Callable[[], int]) -> int:
    """Returns the id of a copy of this process, which exits with the result of `run`."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        code = run()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


class ForkServer:
    """A copy of the trained process that does nothing but fork, so that every trial starts the same.

    It has none of the learner's threads or children. In a trial, `link` is its own by the time of `run`.

    Most of a trial's cost is the pages that it touches, which the kernel must copy. So it forks in batches,
    and a trial's first steps call the system directly.
    """

    def __init__(self, control: socket.socket, link: Link, run: Callable[[], object]) -> None:
        self._control = control
        self._link = link
        self._run = run

    def serve(self) -> None:
        """Returns when the learner is to learn again. If the server dies, this process ends as it did."""
        self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        code = os.waitstatus_to_exitcode(os.waitpid(fork(self._take_orders), 0)[1])
        if code == -signal.SIGKILL:
            signal.raise_signal(signal.SIGKILL)
        if code:
            os._exit(1)
        signal.signal(signal.SIGCHLD, self._on_child or signal.SIG_DFL)

    def _take_orders(self) -> int:
        # The harness may have closed a standard stream, whose number a trial's descriptor must not take.
        while (spare := os.open(os.devnull, os.O_RDWR)) < 3:
            pass
        os.close(spare)
        self._link.reset()
        self._files = scratch.open_files()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGUSR2])
        exits = kernel.signalfd(signal.SIGCHLD)
        self._own = [exits, self._control.fileno()]
        events = select.poll()
        for descriptor in self._own:
            events.register(descriptor, select.POLLIN)
        gc.freeze()  # Or each trial's collector would copy every page of the harness.
        while True:
            for descriptor, _ in events.poll():
                if descriptor == exits:
                    os.read(exits, 4096)
                    self._reap(os.WNOHANG)
                elif not self._start():
                    self._reap(0)
                    return 0

    def _start(self) -> bool:
        """Carries out one order. Returns False at the order to stop, which has no descriptors."""
        order, descriptors, _, _ = socket.recv_fds(self._control, 1 << 17, 4 * MAX_BATCH)
        if not descriptors:
            return False
        in_place, *folders = order.decode().split("\0")
        each = len(descriptors) // len(folders)
        trials = [
            partial(self._become_trial, folder, bool(in_place), descriptors, *descriptors[at : at + each])
            for folder, at in zip(folders, range(0, len(descriptors), each), strict=True)
        ]
        pids = [0] * len(trials)
        for at, trial in enumerate(trials):
            try:
                pids[at] = fork(trial)
            except OSError:
                break
        self._control.send(b"".join([REPORT.pack(False, pid, 0, 0.0) for pid in pids]))
        for descriptor in descriptors:
            os.close(descriptor)
        return True

    def _reap(self, options: int) -> None:
        try:
            while (ended := os.wait4(-1, options))[0]:
                pid, status, usage = ended
                code, cpu_s = os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
                self._control.send(REPORT.pack(True, pid, code, cpu_s))
        except ChildProcessError:
            return

    def _become_trial(
        self, folder: str, in_place: bool, batch: list[int], link: int, out: int, err: int, rules: int = 0
    ) -> int:
        os.setpgid(0, 0)
        kernel.adopt_orphans()
        self._link.move(link)
        os.dup2(out, 1)
        os.dup2(err, 2)
        scratch.enter(folder)
        for descriptor in self._files:
            scratch.reopen(descriptor, in_place)
        if rules:
            landlock.enforce(os.dup(rules))
        for descriptor in self._own + batch:
            os.close(descriptor)
        if self._on_child:
            signal.signal(signal.SIGCHLD, self._on_child)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        self._run()
        return 0 if kernel.has_children() else NO_CHILDREN


def kill_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def kill_orphans(after: int, but: int) -> None:
    """Kills this process's children that are younger than process `after`, but for one.

    There may be no /proc to list them, but `waitid` answers only for one's own children. An orphan's children
    are adopted when it dies, and come later in the same pass.
    """
    for pid in _pids_since(after):
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            continue
        if pid != but:
            kill_group(pid)
            os.waitpid(pid, 0)


def _pids_since(first: int) -> Iterable[int]:
    import threading

    probe = threading.Thread()  # Threads and processes draw their ids from one counter.
    with contextlib.suppress(RuntimeError):
        probe.start()
        probe.join()
    last = probe.native_id or first + _MAX_PIDS_SEARCHED
    if last > first:
        return range(max(first + 1, last - _MAX_PIDS_SEARCHED), last)
    wrapped = range(_FIRST_RECYCLED_PID, last)
    return [*range(first + 1, first + _MAX_PIDS_SEARCHED), *wrapped[-_MAX_PIDS_SEARCHED:]]
