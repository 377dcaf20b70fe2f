"""The local sandbox's supervisor: starts one confined program, limits it, and kills all that it started.

It is a process of its own, on the standard library alone. The host sends a `Confinement` as one line of JSON
on the control socket and gets one line back: empty, or why the program cannot be confined. When the host's
end closes, for whatever reason, every process is killed.
"""

import contextlib
import errno
import json
import os
import resource
import select
import signal
import socket
import sys
import time
from types import SimpleNamespace

from meta_harness.harness import kernel, landlock, scratch
from meta_harness.sandbox import seccomp
from meta_harness.sandbox.broker import AppBroker, Broker

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

_OWN_MEMORY = (b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:")

_CHECK_EVERY_S = 0.1


class ProcessStat:
    """One reading of a process. Raises OSError if it is gone."""

    def __init__(self, pid: int) -> None:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(2048).rpartition(b")")[2].split()
        self.pid = pid
        self.parent, self.group = int(fields[1]), int(fields[2])
        self.faults = int(fields[7]) + int(fields[9])
        self.threads, self.started = int(fields[17]), int(fields[19])
        self.resident_bytes = int(fields[21]) * PAGE_BYTES

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)


class ProcessTree:
    """Finds, reaps and kills the descendants of this process, which adopts their orphans."""

    def __init__(self, program: int) -> None:
        self._program = program
        self._unrelated: set[tuple[str, int]] = set()
        self.status: int | None = None
        """The program's exit status, once it has one."""

    def members(self) -> list[ProcessStat]:
        """Skips processes already found unrelated. The inode tells a reused pid from the old one."""
        with os.scandir("/proc") as entries:
            present = {(entry.name, entry.inode()) for entry in entries if entry.name.isdigit()}
        self._unrelated &= present
        members, known = [], {os.getpid()}
        for key in sorted(present - self._unrelated, key=lambda key: int(key[0])):
            with contextlib.suppress(OSError):
                member = ProcessStat(int(key[0]))
                if _descends(member, known):
                    members.append(member)
                    known.add(member.pid)
                else:
                    self._unrelated.add(key)
        return members

    def owns(self, target: int) -> bool:
        """Whether a target, numbered as for `kill`, lies in the tree. Raises OSError if there is none."""
        if target in (0, -1):
            return target == 0
        if target < 0:
            # The program has its own session, so a group is wholly inside or wholly outside.
            if any(member.group == -target for member in self.members()):
                return True
        else:
            with contextlib.suppress(OSError):
                return _descends(ProcessStat(target), {os.getpid()})
        raise ProcessLookupError(errno.ESRCH, "No such process")

    def reap(self) -> bool:
        """Reaps those that have exited. Returns whether any descendant is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._program and self.status is None:
                    code = os.waitstatus_to_exitcode(ended[1])
                    self.status = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        return True

    def end(self) -> None:
        """Returns once no descendant is left."""
        while self.reap():
            members = self.members()
            # Killing a group is atomic, so a fork bomb cannot outrun it.
            for group in {member.group for member in members} - {os.getpgrp()}:
                if group > 1:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(group, signal.SIGKILL)
            for member in members:
                member.kill()
            time.sleep(0.001)
            self._unrelated.clear()


def _descends(member: ProcessStat, known: set[int]) -> bool:
    while member.parent not in known:
        if member.parent <= 1:
            return False
        member = ProcessStat(member.parent)
    return True


class Watchdog:
    """Kills the fewest processes that bring the tree within its limits. Cgroups would need privileges."""

    def __init__(self, tree: ProcessTree, memory_bytes: int, max_tasks: int) -> None:
        self._tree = tree
        self._memory_bytes = memory_bytes
        self._max_tasks = max_tasks
        self._ceiling_bytes = 0
        self._previous: dict[int, ProcessStat] = {}

    def check(self) -> None:
        members = self._tree.members()
        self._limit_tasks(members)
        # Measuring walks every page table, so it waits until a cheap upper bound passes the limit.
        self._ceiling_bytes += sum(map(self._growth_bytes, members))
        self._previous = {member.pid: member for member in members}
        if min(self._ceiling_bytes, sum(member.resident_bytes for member in members)) > self._memory_bytes:
            self._limit_memory(members)

    def _growth_bytes(self, member: ProcessStat) -> int:
        """Copying a shared page shows only as a fault, and a huge page only in the resident size."""
        before = self._previous.get(member.pid)
        inherited = before or self._previous.get(member.parent)
        faults = member.faults - (before.faults if before else 0)
        grown = member.resident_bytes - (inherited.resident_bytes if inherited else 0)
        return max(faults * PAGE_BYTES, grown, 0)

    def _limit_memory(self, members: list[ProcessStat]) -> None:
        shares = {member: _share_bytes(member) for member in members}
        self._ceiling_bytes = sum(shares.values())
        if self._ceiling_bytes <= self._memory_bytes:
            return
        # Shares read while processes fork or exit count some pages twice, so the lower reading counts.
        shares = {member: min(share, _share_bytes(member)) for member, share in shares.items()}
        excess = sum(shares.values()) - self._memory_bytes
        for member in sorted(members, key=lambda member: (shares[member], member.started), reverse=True):
            if excess <= 0:
                break
            member.kill()
            excess -= shares[member]

    def _limit_tasks(self, members: list[ProcessStat]) -> None:
        excess = sum(member.threads for member in members) - self._max_tasks
        if excess <= 0:
            return
        if len(members) > 2 * self._max_tasks:
            self._tree.end()
            return
        half = self._max_tasks // 2
        for member in sorted(members, key=lambda each: (each.threads > half, each.started), reverse=True):
            member.kill()
            excess -= member.threads
            if excess <= 0:
                break


def _share_bytes(member: ProcessStat) -> int:
    """The process's memory, with each shared page divided among those that share it."""
    try:
        with open(f"/proc/{member.pid}/smaps_rollup", "rb") as file:
            return 1024 * sum(int(line.split()[1]) for line in file if line.startswith(_OWN_MEMORY))
    except PermissionError:
        return member.resident_bytes
    except (FileNotFoundError, ProcessLookupError):
        return 0


class Confinement(SimpleNamespace):
    """What to run and how. Paths are resolved."""

    argv: list[str]
    cwd: str
    env: dict[str, str]
    temporary: str
    listable: list[str]
    readable: list[str]
    writable: list[str]
    network: bool
    hosts: list[tuple[str, int]]
    names: list[str]
    """The hosts that are not addresses."""
    abi: int
    memory_bytes: int
    max_tasks: int
    host_pid: int


def main(control_descriptor: int) -> None:
    """Exits with the program's status. Dies by a signal if it fails itself, so the host can tell."""
    try:
        os._exit(_supervise(socket.socket(fileno=control_descriptor)))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        signal.raise_signal(signal.SIGKILL)


def _supervise(control: socket.socket) -> int:
    control.set_inheritable(False)
    plan = Confinement(**json.loads(control.makefile("rb").readline()))
    kernel.adopt_orphans()
    ours, theirs = socket.socketpair()
    program = os.fork()
    if program == 0:
        _become_program(plan, theirs)
    tree = ProcessTree(program)
    try:
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
        # The broker acts for the program, so it must be able to do no more than the program's user.
        kernel.drop_privileges()
        theirs.close()
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(nothing, 1)
        complaint, listeners, _, _ = socket.recv_fds(ours, 4096, 1)
        control.sendall(b"\n" if listeners else (complaint or b"the program's process died") + b"\n")
        if listeners:
            _watch(plan, tree, control.fileno(), listeners[0], kernel.pidfd_open(program))
    finally:
        tree.end()
        scratch.remove(plan.temporary)
    return tree.status or 0


def _become_program(plan: Confinement, supervisor: socket.socket) -> None:
    try:
        _confine(plan, supervisor)
    except BaseException as error:
        supervisor.sendall(" ".join(str(error).split()).encode(errors="replace"))
        os._exit(125)
    try:
        os.execvpe(plan.argv[0], plan.argv, plan.env)
    except (OSError, ValueError) as error:
        print(f"Cannot run {plan.argv[0]}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _confine(plan: Confinement, supervisor: socket.socket) -> None:
    os.setsid()
    os.chdir(plan.cwd)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # If memory runs out, the kernel kills these processes before the host.
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write("500")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_FSIZE)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_FSIZE, (plan.memory_bytes, plan.memory_bytes))
    kernel.drop_privileges()
    kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
    landlock.enforce(landlock.access_rules(plan.abi, plan.listable, plan.readable, plan.writable))
    listener = seccomp.install(plan.abi, plan.network, bool(plan.hosts), bool(plan.names))
    socket.send_fds(supervisor, [b"confined"], [listener])
    os.close(listener)


def _watch(plan: Confinement, tree: ProcessTree, control: int, listener: int, program: int) -> None:
    broker = (
        AppBroker(listener, tree.owns, plan.writable, plan.temporary, plan.hosts, plan.names)
        if plan.hosts
        else Broker(listener, tree.owns, plan.writable)
    )
    watchdog = Watchdog(tree, plan.memory_bytes, plan.max_tasks)
    events = select.poll()
    for descriptor in (control, listener, program):
        events.register(descriptor, select.POLLIN)
    due = time.monotonic() + _CHECK_EVERY_S
    # A fork of the host can keep the control socket open after the host has died.
    while os.getppid() == plan.host_pid and tree.status is None:
        for descriptor, event in events.poll(max(0, due - time.monotonic()) * 1000):
            if descriptor != listener or not event & select.POLLIN:
                return
            broker.answer()
        if time.monotonic() >= due:
            tree.reap()
            watchdog.check()
            due = time.monotonic() + _CHECK_EVERY_S
