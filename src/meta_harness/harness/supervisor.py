"""Carries every channel over the one pipe to the host. It never runs a candidate's code."""

import contextlib
import os
import resource
import select
import signal
import socket
import sys
from collections import deque
from select import EPOLLIN, EPOLLOUT

from meta_harness.harness import kernel, processes, scratch, wire
from meta_harness.harness.worker import Worker


class Child:
    """A process, and the supervisor's ends of its socket, stdout and stderr."""

    def __init__(self, folder: str) -> None:
        ours, theirs = (end.detach() for end in socket.socketpair())
        (out_read, out_write), (err_read, err_write) = os.pipe(), os.pipe()
        self.channel: int | None = None
        """None while it is a spare: forked ahead, and waiting for its job."""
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
        self._events = select.epoll()
        self._channels = {wire.LEARNER: learner}
        self._owners: dict[int, Child] = {}
        """By descriptor."""
        self._ordered: deque[Child] = deque()
        self._forked: dict[int, Child] = {}
        """By process id."""
        self._spares: list[Child] = []
        self._trials = 0
        """Since the learner last worked."""
        self._received = bytearray()
        self._frames = [wire.frame(wire.LEARNER, wire.STARTED)]
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        self._exits = kernel.signalfd(signal.SIGCHLD)
        self._chores = {0: self._hear_host, control.fileno(): self._hear_fork_server, self._exits: self._reap}
        for descriptor in self._chores:
            self._events.register(descriptor, EPOLLIN)
        learner.channel = wire.LEARNER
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
        for descriptor, events in self._events.poll():
            if (child := self._owners.get(descriptor)) is None:
                chores.append(self._chores[descriptor])
            elif descriptor != child.socket:
                self._frames.append(self._read(child, descriptor))
            else:
                if events & EPOLLOUT:
                    self._write(child, b"")
                if events & ~EPOLLOUT:
                    messages.append(self._read(child, descriptor))
        if any(messages):
            # What was printed before a message must arrive before it, to keep the trace in order.
            for descriptor, _ in self._events.poll(0):
                if (child := self._owners.get(descriptor)) and descriptor != child.socket:
                    self._frames.append(self._read(child, descriptor))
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
        return b"" if child.channel is None else wire.frame(child.channel, kind, data)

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
            self._events.modify(child.socket, EPOLLIN | (EPOLLOUT if child.unsent else 0))

    def _close(self, child: Child, descriptor: int) -> None:
        if child.streams.pop(descriptor, None) is not None:
            del self._owners[descriptor]
            self._events.unregister(descriptor)
            os.close(descriptor)

    def _hear_host(self) -> None:
        data = os.read(0, wire.MAX_OUTPUT_BYTES)
        if not data:
            os._exit(0)
        self._received += data
        for channel, kind, payload in wire.take_frames(self._received):
            if kind in (wire.FORK, wire.FORK_IN_PLACE):
                self._begin_trial(channel, kind == wire.FORK_IN_PLACE)
            elif kind == wire.STOP_FORKING:
                self._stop_forking()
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

    def _begin_trial(self, channel: int, in_place: bool) -> None:
        self._trials += 1
        if in_place:
            self._discard_spares()
            self._trials = 0
        # Batches grow with use, so that a harness that learns between trials wastes few.
        batch = min(1 + self._trials // 16, processes.MAX_BATCH)
        if len(self._spares) < batch:
            self._order(batch, in_place)
        child = self._channels[channel] = self._spares.pop(0)
        child.channel = channel
        if child.pid:
            self._frames.append(wire.frame(channel, wire.STARTED))

    def _order(self, count: int, in_place: bool) -> None:
        children = []
        for _ in range(count):
            folder, rules = self._folders.open(in_place)
            children.append(child := Child(folder))
            child.far_ends += rules
        order = "\0".join(["in place" * in_place, *(child.folder for child in children)])
        descriptors = [descriptor for child in children for descriptor in child.far_ends]
        socket.send_fds(self._control, [order.encode()], descriptors)
        self._ordered += children
        self._spares += children
        for child in children:
            self._watch(child)

    def _discard_spares(self) -> None:
        """Each exits when it reads the end of its socket."""
        while self._spares:
            child = self._spares.pop()
            self._close(child, child.socket)

    def _stop_forking(self) -> None:
        self._discard_spares()
        self._trials = 0
        self._control.send(b"stop")

    def _watch(self, child: Child) -> None:
        for descriptor in child.far_ends:
            os.close(descriptor)
        for descriptor in child.streams:
            os.set_blocking(descriptor, False)
            self._owners[descriptor] = child
            self._events.register(descriptor, EPOLLIN)

    def _hear_fork_server(self) -> None:
        reports = self._control.recv(processes.REPORT.size * processes.MAX_BATCH)
        for ended, pid, code, cpu_s in processes.REPORT.iter_unpack(reports):
            child = self._forked.pop(pid) if ended else self._ordered.popleft()
            child.pid = pid
            if ended or not pid:
                self._clean_up(child, code)
                self._report_exit(child, code if pid else wire.NOT_FORKED, cpu_s)
                continue
            self._forked[pid] = child
            if child.channel is not None:
                self._frames.append(wire.frame(child.channel, wire.STARTED))
            if child.killed:
                processes.kill_group(pid)

    def _clean_up(self, trial: Child, code: int) -> None:
        # A running trial adopts its own orphans, so those that have come here belong to trials that ended.
        if trial.pid and trial.channel is not None and code != processes.NO_CHILDREN:
            processes.kill_orphans(trial.pid, but=self._learner.pid)
        self._folders.close(trial.folder)

    def _reap(self) -> None:
        os.read(self._exits, 4096)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._learner.pid:
                    self._report_exit(self._learner, os.waitstatus_to_exitcode(ended[1]), 0.0)

    def _report_exit(self, child: Child, code: int, cpu_s: float) -> None:
        for descriptor in reversed(list(child.streams)):
            for _ in range(8):  # More than a pipe or a socket holds.
                if descriptor in child.streams:
                    self._frames.append(self._read(child, descriptor))
            self._close(child, descriptor)
        if child.channel is not None:
            del self._channels[child.channel]
            self._frames.append(wire.frame(child.channel, wire.EXIT, wire.ENDING.pack(code, cpu_s)))
        elif child in self._spares:
            self._spares.remove(child)


def main() -> None:
    """The arguments name the sandbox's own folders for shared memory."""
    # A batch process that wakes lets the host finish its turn, so messages travel in fewer, larger writes.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    kernel.adopt_orphans()
    folders = scratch.Scratch(os.environ["TMPDIR"], sys.argv[1:])
    folders.receive_candidate()
    control, far_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
    learner = Child(folders.learner)

    def learn() -> int:
        os.setsid()
        control.close()
        link, stdout, stderr = learner.far_ends
        nothing = os.open(os.devnull, os.O_RDONLY)
        for target, descriptor in enumerate((nothing, stdout, stderr)):
            os.dup2(descriptor, target)
        for descriptor in (nothing, stdout, stderr, *learner.streams):
            os.close(descriptor)
        scratch.enter(learner.folder)
        folders.protect_candidate()
        return Worker(link, far_control, folders.candidate).serve()

    learner.pid = processes.fork(learn)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    Supervisor(folders, learner, control).run()
