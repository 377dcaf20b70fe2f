"""Carries every channel over the one pipe to the host. It never runs a candidate's code."""

import contextlib
import os
import resource
import signal
import socket
import sys
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector

from meta_harness.harness import kernel, processes, scratch, wire
from meta_harness.harness.worker import Worker


class Child:
    """The process of one channel, and the supervisor's ends of its socket, stdout and stderr."""

    def __init__(self, channel: int, folder: str) -> None:
        ours, theirs = (end.detach() for end in socket.socketpair())
        (out_read, out_write), (err_read, err_write) = os.pipe(), os.pipe()
        self.channel = channel
        self.folder = folder
        self.pid = 0
        """0 until it has been forked."""
        self.killed = False
        self.socket = ours
        self.streams = {ours: wire.DATA, out_read: wire.STDOUT, err_read: wire.STDERR}
        self.far_ends = [theirs, out_write, err_write]
        self.unsent = bytearray()
        self.printed = [0, 0, 0]
        """Bytes of each stream since the host last wrote."""


class Supervisor:
    def __init__(self, folders: scratch.Scratch, learner: Child, control: socket.socket) -> None:
        self._folders = folders
        self._learner = learner
        self._control = control
        self._selector = DefaultSelector()
        self._channels: dict[int, Child] = {}
        self._received = bytearray()
        self._frames = [wire.frame(wire.LEARNER, wire.STARTED)]
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        self._exits = kernel.signalfd(signal.SIGCHLD)
        self._selector.register(0, EVENT_READ, self._hear_host)
        self._selector.register(control, EVENT_READ, self._hear_fork_server)
        self._selector.register(self._exits, EVENT_READ, self._reap)
        self._watch(learner)

    def run(self) -> None:
        with open(1, "wb", closefd=False) as host:
            while True:
                if self._frames:
                    host.write(b"".join(self._frames))
                    host.flush()
                    self._frames.clear()
                self._turn()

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
            # What was printed before a message must arrive before it, to keep the trace in order.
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
            os._exit(0)
        self._received += data
        for channel, kind, payload in wire.take_frames(self._received):
            if kind in (wire.FORK, wire.FORK_IN_PLACE):
                self._order_trial(channel, kind == wire.FORK_IN_PLACE)
            elif kind == wire.STOP_FORKING:
                self._control.send(b"stop")
            elif (child := self._channels.get(channel)) is None:
                continue
            elif kind == wire.DATA:
                child.printed = [0, 0, 0]
                self._write(child, payload)
            elif not child.pid:
                child.killed = True
            elif kind == wire.KILL:
                processes.kill_group(child.pid)
            else:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child.pid, signal.SIGUSR2)

    def _order_trial(self, channel: int, in_place: bool) -> None:
        folder, rules = self._folders.open(in_place)
        child = Child(channel, folder)
        child.far_ends += rules
        order = processes.ORDER.pack(channel, in_place) + folder.encode()
        socket.send_fds(self._control, [order], child.far_ends)
        self._watch(child)

    def _watch(self, child: Child) -> None:
        self._channels[child.channel] = child
        for descriptor in child.far_ends:
            os.close(descriptor)
        for descriptor in child.streams:
            os.set_blocking(descriptor, False)
            self._selector.register(descriptor, EVENT_READ, child)

    def _hear_fork_server(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while report := self._control.recv(processes.REPORT.size, socket.MSG_DONTWAIT):
                channel, ended, number, cpu_s = processes.REPORT.unpack(report)
                child = self._channels[channel]
                if ended:
                    self._clean_up(child, number)
                    self._report_exit(child, number, cpu_s)
                    continue
                child.pid = number
                self._frames.append(wire.frame(channel, wire.STARTED))
                if child.killed:
                    processes.kill_group(child.pid)

    def _clean_up(self, trial: Child, code: int) -> None:
        # A running trial adopts its own orphans, so those that have come here belong to trials that ended.
        if trial.pid and code != processes.NO_CHILDREN:
            processes.kill_orphans(trial.pid, but=self._learner.pid)
        self._folders.close(trial.folder)

    def _reap(self) -> None:
        os.read(self._exits, 4096)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._learner.pid:
                    self._report_exit(self._learner, os.waitstatus_to_exitcode(ended[1]), 0.0)

    def _report_exit(self, child: Child, code: int, cpu_s: float) -> None:
        del self._channels[child.channel]
        for descriptor in reversed(list(child.streams)):
            for _ in range(8):  # More than a pipe or a socket holds.
                if descriptor in child.streams:
                    self._frames.append(self._read(child, descriptor))
            self._close(child, descriptor)
        self._frames.append(wire.frame(child.channel, wire.EXIT, wire.ENDING.pack(code, cpu_s)))


def main() -> None:
    """The arguments name the sandbox's own folders for shared memory."""
    # A batch process that wakes lets the host finish its turn, so messages travel in fewer, larger writes.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    kernel.adopt_orphans()
    folders = scratch.Scratch(os.environ["TMPDIR"], sys.argv[1:])
    folders.receive_candidate()
    control, far_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
    learner = Child(wire.LEARNER, folders.learner)

    def learn() -> int:
        os.setsid()
        control.close()
        link, stdout, stderr = learner.far_ends
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        for descriptor in (nothing, *learner.streams):
            os.close(descriptor)
        processes.redirect(stdout, stderr)
        scratch.enter(learner.folder)
        folders.protect_candidate()
        return Worker(link, far_control, folders.candidate).serve()

    learner.pid = processes.fork(learn)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    Supervisor(folders, learner, control).run()
