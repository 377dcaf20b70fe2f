"""A system call filter for all that Landlock leaves open."""

import ctypes
import errno
import os
import socket
import struct

from meta_harness.harness import landlock
from meta_harness.harness.kernel import call
from meta_harness.sandbox.jail import broker, syscalls

_ALLOW, _ASK, _ERRNO, _KILL = 0x7FFF0000, 0x7FC00000, 0x00050000, 0x80000000
_DENY, _ABSENT = _ERRNO | errno.EPERM, _ERRNO | errno.ENOSYS
_LOAD, _AND, _IF_EQUAL, _IF_ABOVE, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x06
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_CLONE_NEWUSER = 0x10000000
_F_SETOWN, _F_SETOWN_EX = 8, 15
# TIOCSTI, FIOSETOWN, SIOCSPGRP, then those that change a file opened only for reading:
# FS_IOC_SETFLAGS, FS_IOC_SETVERSION, FS_IOC_FSSETXATTR, FS_IOC_ENABLE_VERITY.
_IOCTLS = (0x5412, 0x8901, 0x8902, 0x40086602, 0x40087602, 0x401C5820, 0x40806685)

_DENIED = """
    io_uring_setup ptrace process_vm_readv process_vm_writev pidfd_getfd keyctl add_key request_key
    shmget shmat shmctl msgget msgsnd msgrcv msgctl semget semop semtimedop semctl mq_open mq_unlink
    unshare setns bpf perf_event_open userfaultfd syslog fanotify_init memfd_secret
    utime utimes futimesat ioprio_set
"""
_EXTENDED_ATTRIBUTES = "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"


def _step(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value)


def _always(verdict: int) -> bytes:
    return _step(_RETURN, verdict)


def _when(argument: int, values: tuple[int, ...], then: int, mask: int = 0xFFFFFFFF) -> bytes:
    """Gives a verdict if the argument's masked low word is among the values, and otherwise goes on."""
    load = _step(_LOAD, 16 + 8 * argument) + _step(_AND, mask)
    return load + b"".join(_step(_IF_EQUAL, value, 0, 1) + _always(then) for value in values)


def _rules(abi: int, network: bool) -> dict[str, bytes]:
    allow, deny, ask = _always(_ALLOW), _always(_DENY), _always(_ASK)
    rules = dict.fromkeys(_DENIED.split(), deny)
    rules |= dict.fromkeys(_EXTENDED_ATTRIBUTES.split(), _always(_ERRNO | errno.ENOTSUP))
    # A filter cannot see the flags of these two. Callers fall back to the older calls.
    rules |= dict.fromkeys(("clone3", "openat2"), _always(_ABSENT))
    rules |= dict.fromkeys(broker.FILE_CALLS, ask)
    rules |= dict.fromkeys(broker.TUNING_CALLS, _when(0, (0,), _ALLOW) + ask)
    rules["setpriority"] = _when(0, (os.PRIO_PGRP, os.PRIO_USER), _DENY) + _when(1, (0,), _ALLOW) + deny
    rules["clone"] = _when(0, (0,), _ALLOW, _CLONE_NEWUSER) + deny
    rules["ioctl"] = _when(1, _IOCTLS, _DENY) + allow
    # One end of a datagram pair could still send to any named socket.
    rules["socketpair"] = _when(1, (socket.SOCK_STREAM, socket.SOCK_SEQPACKET), _ALLOW, 0xF) + deny
    if network:
        internet = _when(0, (socket.AF_INET, socket.AF_INET6), _ALLOW)
        routes = _when(2, (socket.NETLINK_ROUTE,), _ALLOW) + deny
        rules["socket"] = internet + _step(_IF_EQUAL, socket.AF_NETLINK, 1, 0) + deny + routes
    else:
        rules |= dict.fromkeys(("socket", "connect", "bind"), deny)
        # What is written to such a file belongs to no process, so the watchdog would miss it.
        rules["memfd_create"] = _always(_ABSENT)
    if abi < landlock.TRUNCATE_ABI:
        rules["truncate"] = deny
        for name, flags in (("open", 1), ("openat", 2)):
            unwritable = (os.O_TRUNC, os.O_TRUNC | os.O_ACCMODE)
            rules[name] = _when(flags, unwritable, _DENY, os.O_TRUNC | os.O_ACCMODE) + allow
    if abi < landlock.SIGNAL_ABI:
        rules |= dict.fromkeys(broker.SIGNAL_CALLS, ask)
        rules["pidfd_send_signal"] = _always(_ABSENT)
        rules["fcntl"] = _when(1, (_F_SETOWN, _F_SETOWN_EX), _DENY) + allow
    return rules


def install(abi: int, network: bool) -> int:
    """Filters this process and its descendants. Returns the descriptor on which the broker is asked."""
    machine = os.uname().machine
    numbers = syscalls.numbers(machine)
    program = _step(_LOAD, 4) + _step(_IF_EQUAL, syscalls.ARCHITECTURES[machine], 1, 0) + _always(_KILL)
    program += _step(_LOAD, 0) + _step(_IF_ABOVE, syscalls.NEWEST, 0, 1) + _always(_ABSENT)
    for name, rule in _rules(abi, network).items():
        if name in numbers:
            program += _step(_IF_EQUAL, numbers[name], 0, len(rule) // 8) + rule
    program += _always(_ALLOW)
    buffer = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
    return call("syscall", numbers["seccomp"], _SET_MODE_FILTER, _NEW_LISTENER, header)
