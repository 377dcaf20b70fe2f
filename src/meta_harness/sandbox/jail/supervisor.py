"""Starts one confined program, watches it, and leaves nothing of it behind.

The host sends a `Confinement` as one line of JSON on the control socket and gets one line back: empty, or
why the program cannot be confined. When the host's end closes, for whatever reason, everything is ended.
"""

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
from meta_harness.sandbox.jail import seccomp
from meta_harness.sandbox.jail.broker import Broker
from meta_harness.sandbox.jail.tree import Tree
from meta_harness.sandbox.jail.watchdog import Watchdog

_CHECK_EVERY_S = 0.1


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
    tree = Tree(program)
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
    # Should the machine run short, the kernel takes these processes before the host.
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write("500")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_FSIZE)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_FSIZE, (plan.memory_bytes, plan.memory_bytes))
    kernel.drop_privileges()
    kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
    landlock.enforce(landlock.access_rules(plan.abi, plan.listable, plan.readable, plan.writable))
    listener = seccomp.install(plan.abi, plan.network)
    socket.send_fds(supervisor, [b"confined"], [listener])
    os.close(listener)


def _watch(plan: Confinement, tree: Tree, control: int, listener: int, program: int) -> None:
    broker = Broker(listener, tree, plan.writable)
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
