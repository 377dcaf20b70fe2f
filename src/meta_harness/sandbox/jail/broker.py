"""Answers the system calls that are safe only for some files or processes."""

import contextlib
import ctypes
import errno
import fcntl
import os
import struct

from meta_harness.harness.kernel import call
from meta_harness.sandbox.jail import syscalls
from meta_harness.sandbox.jail.tree import Tree

TUNING_CALLS = ("prlimit64", "sched_setparam", "sched_setscheduler", "sched_setaffinity", "sched_setattr")
SIGNAL_CALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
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

_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_CONTINUE = 1
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_PATH_MAX = 4096


class Broker:
    """Lets the program change only its own files and processes."""

    def __init__(self, listener: int, tree: Tree, writable: list[str]) -> None:
        self._listener = listener
        self._tree = tree
        self._writable = tuple(f"{path}/" for path in writable if path != os.devnull)
        self._names = {number: name for name, number in syscalls.numbers(os.uname().machine).items()}

    def answer(self) -> None:
        """Answers one waiting call. Its caller may die at any point."""
        with contextlib.suppress(FileNotFoundError, InterruptedError):
            request = fcntl.ioctl(self._listener, _RECEIVE, bytes(80))
            key, caller, _, number, _, _, *arguments = struct.unpack("QIIiIQ6q", request)
            name, error, flags = self._names[number], 0, 0
            try:
                if name in FILE_CALLS:
                    self._change_file(caller, name, dict(zip(FILE_CALLS[name], arguments, strict=False)))
                elif self._tree.owns(_int(arguments[0])):
                    flags = _CONTINUE
                else:
                    error = errno.EPERM
            except OSError as failure:
                error = failure.errno or errno.EPERM
            except (OverflowError, ValueError):
                error = errno.EFAULT
            fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", key, 0, -error, flags))

    def _change_file(self, caller: int, name: str, arguments: dict[str, int]) -> None:
        # The change is made here, on the very file that was checked: the caller could swap the path.
        descriptor = _open_target(caller, name, arguments)
        try:
            target = f"/proc/self/fd/{descriptor}"
            if not f"{os.readlink(target)}/".startswith(self._writable):
                raise PermissionError(errno.EPERM, name)
            if "mode" in arguments:
                os.chmod(target, arguments["mode"] & 0o1777)
            elif "user" in arguments:
                os.chown(target, _int(arguments["user"]), _int(arguments["group"]))
            else:
                times = _read(caller, arguments["times"], 32).ljust(32) if arguments["times"] else None
                call("utimensat", _AT_FDCWD, target.encode(), times, 0)
        finally:
            os.close(descriptor)


def _open_target(caller: int, name: str, arguments: dict[str, int]) -> int:
    descriptor = _int(arguments.get("descriptor", _AT_FDCWD))
    start = f"/proc/{caller}/" + ("cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}")
    address = arguments.get("path")
    path = os.fsdecode(_read(caller, address, _PATH_MAX).partition(b"\0")[0]) if address else ""
    if not path:
        return os.open(start, os.O_PATH)
    if path.startswith("/proc/self/"):
        path = path.replace("self", str(caller), 1)
    link_itself = name == "lchown" or arguments.get("flags", 0) & _AT_SYMLINK_NOFOLLOW
    return os.open(os.path.join(start, path), os.O_PATH | (os.O_NOFOLLOW if link_itself else 0))


def _read(pid: int, address: int, size: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _int(register: int) -> int:
    return ctypes.c_int(register).value
