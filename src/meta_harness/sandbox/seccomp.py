"""A system call filter for what Landlock leaves open. It defers some calls to the broker.

It runs in the supervisor, on the standard library alone.
"""

import ctypes
import errno
import os
import socket
import struct

from meta_harness.harness import landlock
from meta_harness.harness.kernel import call

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
"""What seccomp calls each supported machine."""
_NEWEST = 451
"""Later calls, among them new ways to change a file's attributes, are reported as absent."""

# On x86-64 and ARM64, from the kernel's `asm/unistd_64.h` and `asm-generic/unistd.h`.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "add_key": (248, 217),
    "bind": (49, 200),
    "bpf": (321, 280),
    "chmod": (90, None),
    "chown": (92, None),
    "clone": (56, 220),
    "clone3": (435, 435),
    "connect": (42, 203),
    "fanotify_init": (300, 262),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "fcntl": (72, 25),
    "fremovexattr": (199, 16),
    "fsetxattr": (190, 7),
    "futimesat": (261, None),
    "io_uring_setup": (425, 425),
    "ioctl": (16, 29),
    "ioprio_set": (251, 30),
    "keyctl": (250, 219),
    "kill": (62, 129),
    "lchown": (94, None),
    "link": (86, None),
    "linkat": (265, 37),
    "listen": (50, 201),
    "lremovexattr": (198, 15),
    "lsetxattr": (189, 6),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    "msgctl": (71, 187),
    "msgget": (68, 186),
    "msgrcv": (70, 188),
    "msgsnd": (69, 189),
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "perf_event_open": (298, 241),
    "pidfd_getfd": (438, 438),
    "pidfd_send_signal": (424, 424),
    "prlimit64": (302, 261),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "ptrace": (101, 117),
    "removexattr": (197, 14),
    "request_key": (249, 218),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "seccomp": (317, 277),
    "semctl": (66, 191),
    "semget": (64, 190),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "sendmmsg": (307, 269),
    "sendmsg": (46, 211),
    "sendto": (44, 206),
    "setns": (308, 268),
    "setpriority": (141, 140),
    "setsockopt": (54, 208),
    "setxattr": (188, 5),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "shmget": (29, 194),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "syslog": (103, 116),
    "tgkill": (234, 131),
    "tkill": (200, 130),
    "truncate": (76, 45),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "unshare": (272, 97),
    "userfaultfd": (323, 282),
    "utime": (132, None),
    "utimensat": (280, 88),
    "utimes": (235, None),
}

_ALLOW, _ASK, _ERRNO, _KILL = 0x7FFF0000, 0x7FC00000, 0x00050000, 0x80000000
_DENY, _ABSENT = _ERRNO | errno.EPERM, _ERRNO | errno.ENOSYS
_LOAD, _AND, _IF_EQUAL, _IF_ABOVE, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x06
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_CLONE_NEWUSER = 0x10000000
_F_SETOWN, _F_SETOWN_EX = 8, 15
# TIOCSTI, FIOSETOWN, SIOCSPGRP, then those that change a file opened only for reading:
# FS_IOC_SETFLAGS, FS_IOC_SETVERSION, FS_IOC_FSSETXATTR, FS_IOC_ENABLE_VERITY.
_IOCTLS = (0x5412, 0x8901, 0x8902, 0x40086602, 0x40087602, 0x401C5820, 0x40806685)

_TCP_ULP, _TCP_FASTOPEN_CONNECT = 31, 30
# IP_TOS, IP_TTL, IP_MTU_DISCOVER, IP_BIND_ADDRESS_NO_PORT; IPV6_UNICAST_HOPS, IPV6_V6ONLY, IPV6_TCLASS.
_IP_OPTIONS, _IPV6_OPTIONS = (1, 2, 10, 24), (16, 26, 67)

_DENIED = """
    io_uring_setup ptrace process_vm_readv process_vm_writev pidfd_getfd keyctl add_key request_key
    shmget shmat shmctl msgget msgsnd msgrcv msgctl semget semop semtimedop semctl mq_open mq_unlink
    unshare setns bpf perf_event_open userfaultfd syslog fanotify_init memfd_secret
    utime utimes futimesat ioprio_set
"""
_EXTENDED_ATTRIBUTES = "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"

_TUNING_CALLS = ("prlimit64", "sched_setparam", "sched_setscheduler", "sched_setaffinity", "sched_setattr")
_SIGNAL_CALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
FILE_CALLS: dict[str, tuple[str, ...]] = {
    "chmod": ("path", "mode"),
    "fchmod": ("descriptor", "mode"),
    "fchmodat": ("descriptor", "path", "mode"),
    "chown": ("path", "user", "group"),
    "lchown": ("path", "user", "group"),
    "fchown": ("descriptor", "user", "group"),
    "fchownat": ("descriptor", "path", "user", "group", "flags"),
    "utimensat": ("descriptor", "path", "times", "flags"),
}
"""Calls that change a file's attributes, which Landlock does not govern, with their arguments."""

PATH_CALLS: dict[str, tuple[str, ...]] = {
    "open": ("path", "flags"),
    "openat": ("descriptor", "path", "flags"),
    "link": ("path", "link"),
    "linkat": ("descriptor", "path", "link_descriptor", "link"),
    "unlink": ("path",),
    "unlinkat": ("descriptor", "path"),
}
"""Calls by which a program with `hosts` uses its own /etc/hosts and /dev/shm, with their arguments."""

AT_FDCWD = -100


def syscall_numbers(machine: str) -> dict[str, int]:
    """The calls that the filter names, less those that the machine lacks."""
    column = list(_ARCHITECTURES).index(machine)
    return {name: number for name, row in _NUMBERS.items() if (number := row[column]) is not None}


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value)


def _always(verdict: int) -> bytes:
    return _instruction(_RETURN, verdict)


def _load(argument: int, mask: int) -> bytes:
    return _instruction(_LOAD, 16 + 8 * argument) + _instruction(_AND, mask)


def _when(argument: int, values: tuple[int, ...], then: int, mask: int = 0xFFFFFFFF) -> bytes:
    """Gives a verdict if the argument's masked low word is among the values, and otherwise goes on."""
    return _load(argument, mask) + b"".join(
        _instruction(_IF_EQUAL, value, 0, 1) + _always(then) for value in values
    )


def _within(argument: int, value: int, rule: bytes, mask: int = 0xFFFFFFFF) -> bytes:
    """Applies a rule if the argument's masked low word is the value, and otherwise goes on."""
    return _load(argument, mask) + _instruction(_IF_EQUAL, value, 0, len(rule) // 8) + rule


def _socket_rules() -> dict[str, bytes]:
    """Leaves the broker as the only way to give a socket a peer."""
    allow, deny, ask = _always(_ALLOW), _always(_DENY), _always(_ASK)
    rules = dict.fromkeys(("bind", "connect", "listen"), ask)
    families = _when(0, (socket.AF_INET, socket.AF_INET6, socket.AF_UNIX), _ASK)
    protocols = _within(2, 0, families) + _within(2, socket.IPPROTO_TCP, families)
    rules["socket"] = _within(1, socket.SOCK_STREAM, protocols, 0xF) + deny
    # With Fast Open, sending connects.
    for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        rules[name] = _when(flags, (0,), _ALLOW, socket.MSG_FASTOPEN) + deny
    # Among the other options are source routes, which send packets by way of any address.
    unknown = _always(_ERRNO | errno.ENOPROTOOPT)
    rules["setsockopt"] = (
        _when(1, (socket.SOL_SOCKET,), _ALLOW)
        + _within(1, socket.IPPROTO_IP, _when(2, _IP_OPTIONS, _ALLOW))
        + _within(1, socket.IPPROTO_IPV6, _when(2, _IPV6_OPTIONS, _ALLOW))
        + _within(1, socket.IPPROTO_TCP, _when(2, (_TCP_ULP, _TCP_FASTOPEN_CONNECT), _DENY) + allow)
        + unknown
    )
    return rules


def _rules(abi: int, network: bool, connects: bool, resolves: bool) -> dict[str, bytes]:
    allow, deny, ask = _always(_ALLOW), _always(_DENY), _always(_ASK)
    rules = dict.fromkeys(_DENIED.split(), deny)
    rules |= dict.fromkeys(_EXTENDED_ATTRIBUTES.split(), _always(_ERRNO | errno.ENOTSUP))
    # A filter cannot see the flags of these two. Callers fall back to the older calls.
    rules |= dict.fromkeys(("clone3", "openat2"), _always(_ABSENT))
    rules |= dict.fromkeys(FILE_CALLS, ask)
    rules |= dict.fromkeys(_TUNING_CALLS, _when(0, (0,), _ALLOW) + ask)
    rules["setpriority"] = _when(0, (os.PRIO_PGRP, os.PRIO_USER), _DENY) + _when(1, (0,), _ALLOW) + deny
    rules["clone"] = _when(0, (0,), _ALLOW, _CLONE_NEWUSER) + deny
    rules["ioctl"] = _when(1, _IOCTLS, _DENY) + allow
    # One end of a datagram pair could still send to any named socket.
    rules["socketpair"] = _when(1, (socket.SOCK_STREAM, socket.SOCK_SEQPACKET), _ALLOW, 0xF) + deny
    if network:
        internet = _when(0, (socket.AF_INET, socket.AF_INET6), _ALLOW)
        routes = _when(2, (socket.NETLINK_ROUTE,), _ALLOW) + deny
        rules["socket"] = internet + _instruction(_IF_EQUAL, socket.AF_NETLINK, 1, 0) + deny + routes
    else:
        rules |= dict.fromkeys(("socket", "connect", "bind"), deny)
        rules |= _socket_rules() if connects else {}
        # What is written to such a file belongs to no process, so the watchdog would miss it.
        rules["memfd_create"] = _always(_ABSENT)
    if abi < landlock.TRUNCATE_ABI:
        rules["truncate"] = deny
        for name, flags in (("open", 1), ("openat", 2)):
            unwritable = (os.O_TRUNC, os.O_TRUNC | os.O_ACCMODE)
            rules[name] = _when(flags, unwritable, _DENY, os.O_TRUNC | os.O_ACCMODE) + allow
    if abi < landlock.SIGNAL_ABI:
        rules |= dict.fromkeys(_SIGNAL_CALLS, ask)
        rules["pidfd_send_signal"] = _always(_ABSENT)
        rules["fcntl"] = _when(1, (_F_SETOWN, _F_SETOWN_EX), _DENY) + allow
    if connects:
        rules |= dict.fromkeys(("link", "unlink"), ask)
        rules |= dict.fromkeys(("linkat", "unlinkat"), _when(0, (AT_FDCWD % 2**32,), _ASK) + allow)
        # Shared memory is opened to read and write. Only names make it worth asking about all that is read.
        modes = (os.O_RDWR, os.O_RDONLY) if resolves else (os.O_RDWR,)
        for name, flags in (("open", 1), ("openat", 2)):
            # The broker may let a call go on, so what truncates is left to the rule above.
            asked = _when(flags, modes, _ASK, os.O_ACCMODE | os.O_DIRECTORY | os.O_TRUNC)
            rules[name] = asked + rules.get(name, allow)
    return rules


def install(abi: int, network: bool, connects: bool, resolves: bool) -> int:
    """Filters this process and its descendants. Returns the descriptor on which the broker is asked.

    `connects` is for a program with hosts, and `resolves` for one whose hosts include names.
    """
    machine = os.uname().machine
    numbers = syscall_numbers(machine)
    program = _instruction(_LOAD, 4) + _instruction(_IF_EQUAL, _ARCHITECTURES[machine], 1, 0) + _always(_KILL)
    program += _instruction(_LOAD, 0) + _instruction(_IF_ABOVE, _NEWEST, 0, 1) + _always(_ABSENT)
    for name, rule in _rules(abi, network, connects, resolves).items():
        if name in numbers:
            program += _instruction(_IF_EQUAL, numbers[name], 0, len(rule) // 8) + rule
    program += _always(_ALLOW)
    buffer = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
    return call("syscall", numbers["seccomp"], _SET_MODE_FILTER, _NEW_LISTENER, header)
