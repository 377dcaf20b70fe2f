"""Carries every channel over the one pipe to the host. It never runs a candidate's code."""

import contextlib
import os
import signal
import socket
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector

from meta_harness.harness import processes, wire
from meta_harness.harness.worker import Worker


class Child:
    """The process of one channel."""

    def __init__(self, channel: int, pid: int, descriptors: list[int]) -> None:
        self.channel = channel
        self.pid = pid
        self.socket = descriptors[0]
        self.streams = dict(zip(descriptors, (wire.DATA, wire.STDOUT, wire.STDERR), strict=True))
        self.unsent = bytearray()
        self.printed = [0, 0, 0]
        """Bytes of each stream since the host last wrote."""


class Supervisor:
    def __init__(self, control: socket.socket, adopts: bool) -> None:
        self._control = control
        self._adopts = adopts
        self._selector = DefaultSelector()
        self._channels: dict[int, Child] = {}
        self._pids: dict[int, Child] = {}
        self._received = bytearray()
        self._frames: list[bytes] = []
        self._wakeup, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        control.setblocking(False)
        self._selector.register(0, EVENT_READ, self._hear_host)
        self._selector.register(control, EVENT_READ, self._admit)
        self._selector.register(self._wakeup, EVENT_READ, self._reap)

    def run(self) -> None:
        with open(1, "wb", closefd=False) as host:
            while True:
                self._turn()
                if self._frames:
                    host.write(b"".join(self._frames))
                    host.flush()
                    self._frames.clear()

    def _turn(self) -> None:
        messages, chores = [], []
        for key, events in self._selector.select():
            if type(key.data) is not Child:
                chores.append(key.data)
            elif key.fd != key.data.socket:
                self._frames.append(self._read(key.data, key.fd))
            else:
                if events & EVENT_WRITE:
                    self._write(key.data, b"")
                if events & EVENT_READ:
                    messages.append(self._read(key.data, key.fd))
        if messages:
            # What was printed before a result must arrive before it, or the next sample would get it.
            for key, _ in self._selector.select(0):
                if type(key.data) is Child and key.fd != key.data.socket:
                    self._frames.append(self._read(key.data, key.fd))
            self._frames += messages
        for chore in chores:
            chore()

    def _read(self, child: Child, descriptor: int) -> bytes:
        """The next frame from one of the child's streams, or nothing."""
        kind = child.streams[descriptor]
        try:
            data = os.read(descriptor, wire.MAX_OUTPUT_BYTES)
        except BlockingIOError:
            return b""
        except ConnectionError:
            data = b""
        if not data:
            self._close(child, descriptor)
            if kind == wire.DATA and not self._adopts:
                self._bury(child, 1, 0.0)
            return b""
        if kind != wire.DATA:
            if child.printed[kind] > wire.MAX_OUTPUT_BYTES:
                return b""
            child.printed[kind] += len(data)
        return wire.frame(child.channel, kind, data)

    def _write(self, child: Child, data: bytes) -> None:
        if child.socket not in child.streams:
            return
        was_blocked = bool(child.unsent)
        child.unsent += data
        try:
            del child.unsent[: os.write(child.socket, child.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            child.unsent.clear()
        if was_blocked != bool(child.unsent):
            self._selector.modify(child.socket, EVENT_READ | (EVENT_WRITE if child.unsent else 0), child)

    def _close(self, child: Child, descriptor: int) -> None:
        if child.streams.pop(descriptor, None) is not None:
            self._selector.unregister(descriptor)
            os.close(descriptor)

    def _hear_host(self) -> None:
        data = os.read(0, wire.MAX_OUTPUT_BYTES)
        if not data:
            for pid in self._pids:
                processes.kill_group(pid)
            os._exit(0)
        self._received += data
        for channel, kind, payload in wire.take_frames(self._received):
            if (child := self._channels.get(channel)) is None:
                continue
            if kind == wire.DATA:
                child.printed = [0, 0, 0]
                self._write(child, payload)
            elif kind == wire.KILL:
                processes.kill_group(child.pid)
            else:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child.pid, signal.SIGUSR2)

    def _admit(self) -> None:
        while True:
            try:
                data, descriptors, _, _ = socket.recv_fds(self._control, processes.ANNOUNCEMENT.size, 3)
            except BlockingIOError:
                return
            channel, pid = processes.ANNOUNCEMENT.unpack(data)
            child = self._channels[channel] = self._pids[pid] = Child(channel, pid, descriptors)
            for descriptor in descriptors:
                os.set_blocking(descriptor, False)
                self._selector.register(descriptor, EVENT_READ, child)
            self._frames.append(wire.frame(channel, wire.STARTED))

    def _is_known(self, pid: int) -> bool:
        self._admit()
        return pid in self._pids

    def _reap(self) -> None:
        os.read(self._wakeup, 4096)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                if self._is_known(pid):
                    code = os.waitstatus_to_exitcode(status)
                    self._bury(self._pids[pid], code, usage.ru_utime + usage.ru_stime)

    def _bury(self, child: Child, code: int, cpu_s: float) -> None:
        del self._channels[child.channel], self._pids[child.pid]
        processes.kill_group(child.pid)
        if self._adopts and child.channel != wire.LEARNER:
            processes.kill_strays(child.pid, self._is_known)
        for descriptor in reversed(list(child.streams)):
            for _ in range(8):  # More than a pipe or a socket holds.
                if descriptor in child.streams:
                    self._frames.append(self._read(child, descriptor))
            self._close(child, descriptor)
        self._frames.append(wire.frame(child.channel, wire.EXIT, wire.ENDING.pack(code, cpu_s)))


def main() -> None:
    # A batch process that wakes lets the host finish its turn, so messages travel in fewer, larger writes.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    adopts = processes.adopt_orphans()
    control, learners_end = socket.socketpair()

    def learn(descriptor: int) -> None:
        control.close()
        empty, writer = os.pipe()
        os.dup2(empty, 0)
        os.close(empty)
        os.close(writer)
        Worker(descriptor, learners_end).serve()

    processes.start_channel(wire.LEARNER, learners_end, learn)
    Supervisor(control, adopts).run()
