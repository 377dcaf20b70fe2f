"""Starts a program among the task's files, as `docker exec` would in the task's own container.

Usage: `USER[:GROUP] PROGRAM...`. The program's variables come with PREFIX, so that none acts on this one.
"""

import ctypes
import os
import signal
import sys
import warnings  # noqa: F401 - `os.execvpe` imports it, when Python's own files are out of reach.
from contextlib import suppress

PREFIX = "TASK_"
_CAP_LEASE = 28
_CAPABILITY_VERSION_3 = 0x20080522
_PR_SET_KEEPCAPS, _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 8, 47, 2
_libc = ctypes.CDLL(None, use_errno=True)


def _table(path: str, columns: int) -> "list[list[str]]":
    """Read here, since the C library's look-ups would load the task's modules."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        rows = (os.fsdecode(line).strip().split(":") for line in file)
        return [row for row in rows if len(row) >= columns]
    return []


def _find(rows: "list[list[str]]", name: str, default: "list[str]") -> "list[str]":
    found = next((row for row in rows if name in (row[0], row[2])), default)
    if not found[2].isdigit():
        sys.exit(f"The container has no user or group named {name}")
    return found


def _become(spec: str) -> str:
    """Returns the user's home. Any user keeps CAP_LEASE, which is what shuts the task's processes out."""
    user, _, group = spec.partition(":")
    name, _, uid, gid, _, home, *_ = _find(_table("/etc/passwd", 6), user, ["", "", user, "0", "", "/"])
    groups = _table("/etc/group", 4)
    if group:
        gid, groups = _find(groups, group, ["", "", group])[2], []
    os.setgroups([int(gid), *(int(row[2]) for row in groups if name and name in row[3].split(","))])
    os.setgid(int(gid))
    if int(uid):
        _libc.prctl(_PR_SET_KEEPCAPS, 1, 0, 0, 0)
        os.setuid(int(uid))
        header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
        sets = (ctypes.c_uint32 * 6)(*[1 << _CAP_LEASE] * 3)
        if _libc.capset(header, sets) or _libc.prctl(
            _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, _CAP_LEASE, 0, 0
        ):
            sys.exit(f"A capability could not be kept: {os.strerror(ctypes.get_errno())}")
    return home


if __name__ == "__main__":
    env = {name[len(PREFIX) :]: value for name, value in os.environ.items() if name.startswith(PREFIX)}
    os.chroot("/task")
    os.chdir("/")
    env.setdefault("HOME", _become(sys.argv[1]))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(sys.argv[2], sys.argv[2:], env)
    except OSError as error:
        sys.exit(f"{sys.argv[2]} could not start: {error.strerror}")
