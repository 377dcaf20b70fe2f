"""Forks a process for each trial, and ends all that a trial started."""

import contextlib
import gc
import os
import select
import signal
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterable

from meta_harness.harness import kernel, landlock, scratch, wire

ORDER = struct.Struct(">I?")
"""To the fork server: a trial's channel and whether it runs in place. Its folder and descriptors follow."""
REPORT = struct.Struct(">I?id")
"""From it: the channel, whether the trial has ended, its exit code or else its id, and its CPU seconds."""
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


def redirect(stdout: int, stderr: int) -> None:
    for target, descriptor in enumerate((stdout, stderr), start=1):
        os.dup2(descriptor, target)
        os.close(descriptor)


class ForkServer:
    """A copy of the trained process that does nothing but fork, so that every trial starts the same.

    It has none of the learner's threads or children. `run` is given a trial's protocol descriptor.
    """

    def __init__(self, control: socket.socket, run: Callable[[int], object]) -> None:
        self._control = control
        self._run = run
        self._channels: dict[int, int] = {}

    def serve(self) -> None:
        """Returns when the learner is to learn again. If the server dies, this process ends as it did."""
        self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL) or signal.SIG_DFL
        code = os.waitstatus_to_exitcode(os.waitpid(fork(self._take_orders), 0)[1])
        if code == -signal.SIGKILL:
            signal.raise_signal(signal.SIGKILL)
        if code:
            os._exit(1)
        signal.signal(signal.SIGCHLD, self._on_child)

    def _take_orders(self) -> int:
        # The harness may have closed a standard stream, whose number a trial's descriptor must not take.
        while (spare := os.open(os.devnull, os.O_RDWR)) < 3:
            pass
        os.close(spare)
        self._files = scratch.open_files()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGUSR2])
        self._exits = kernel.signalfd(signal.SIGCHLD)
        events = select.poll()
        events.register(self._exits, select.POLLIN)
        events.register(self._control, select.POLLIN)
        gc.freeze()  # Or each trial's collector would copy every page of the harness.
        while True:
            for descriptor, _ in events.poll():
                if descriptor == self._exits:
                    self._reap()
                elif not self._start():
                    return 0

    def _start(self) -> bool:
        """Carries out one order. Returns False at the order to stop, which has no descriptors."""
        order, descriptors, _, _ = socket.recv_fds(self._control, 8192, 4)
        if not descriptors:
            return False
        channel, in_place = ORDER.unpack_from(order)
        folder = order[ORDER.size :].decode()
        try:
            pid = fork(lambda: self._become_trial(folder, in_place, *descriptors))
        except OSError:
            self._control.send(REPORT.pack(channel, True, wire.NOT_FORKED, 0.0))
        else:
            self._channels[pid] = channel
            self._control.send(REPORT.pack(channel, False, pid, 0.0))
        for descriptor in descriptors:
            os.close(descriptor)
        return True

    def _reap(self) -> None:
        os.read(self._exits, 4096)
        while self._channels and (ended := os.wait4(-1, os.WNOHANG))[0]:
            pid, status, usage = ended
            code, cpu_s = os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
            self._control.send(REPORT.pack(self._channels.pop(pid), True, code, cpu_s))

    def _become_trial(self, folder: str, in_place: bool, link: int, out: int, err: int, *rules: int) -> int:
        os.setpgid(0, 0)
        kernel.adopt_orphans()
        self._control.close()
        os.close(self._exits)
        os.set_inheritable(link, False)
        redirect(out, err)
        scratch.enter(folder)
        for descriptor in self._files:
            scratch.reopen(descriptor, in_place)
        for ruleset in rules:
            landlock.enforce(ruleset)
        if self._on_child != signal.SIG_DFL:
            signal.signal(signal.SIGCHLD, self._on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._run(link)
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return NO_CHILDREN
        return 0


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
    probe = threading.Thread()  # Threads and processes draw their ids from one counter.
    with contextlib.suppress(RuntimeError):
        probe.start()
        probe.join()
    last = probe.native_id or first + _MAX_PIDS_SEARCHED
    if last > first:
        return range(max(first + 1, last - _MAX_PIDS_SEARCHED), last)
    wrapped = range(_FIRST_RECYCLED_PID, last)
    return [*range(first + 1, first + _MAX_PIDS_SEARCHED), *wrapped[-_MAX_PIDS_SEARCHED:]]
