"""Linux calls that the standard library does not wrap, or not in every build of Python."""

import ctypes
import os

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_PIDFD_OPEN = 434
_SIGSET_BYTES = 128
_libc = ctypes.CDLL(None, use_errno=True)
_prctl, _waitpid = _libc.prctl, _libc.waitpid


def call(function: str, *arguments: int | bytes | None) -> int:
    """Calls the C library with word-sized arguments. Raises OSError on failure."""
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def adopt_orphans() -> None:
    """Makes this process the parent of its orphaned descendants."""
    if _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("This process cannot adopt its descendants.")


def has_children() -> bool:
    """Without the exception of `os.waitpid`, which costs a new process more than the call does."""
    return bool(_waitpid(-1, None, os.WNOHANG) >= 0)


def drop_privileges() -> None:
    """Gives up every capability for good: not even root regains them by running a program."""
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    call("capset", bytes((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)), bytes(24))


def pidfd_open(pid: int) -> int:
    """A descriptor that is readable once the process has ended. conda's and uv's Python lack it in `os`."""
    return call("syscall", _PIDFD_OPEN, pid, 0)


def signalfd(number: int) -> int:
    """A descriptor that is readable while this signal, which must be blocked, is pending."""
    return call("signalfd", -1, (1 << number - 1).to_bytes(_SIGSET_BYTES, "little"), os.O_CLOEXEC)
