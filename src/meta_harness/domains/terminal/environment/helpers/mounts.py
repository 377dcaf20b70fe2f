"""Mounts a task's files in its verifier's container, which keeps its own /tests and /logs/verifier.

Usage: `share PID`, where PID is a process of the verifier's container, or `release`. Process 1 is the task's.
This program holds CAP_SYS_ADMIN among files that an agent wrote, so it must run and import none of them.
"""

import ctypes
import os
import stat
import sys
from contextlib import suppress

PRIVATE = ("/tests", "/logs/verifier")
# Removing or renaming a folder takes along the mounts that other namespaces have on it. The kernel refuses
# both where the folder is a mount point in the caller's own namespace.
PINNED = ("/logs", *PRIVATE)
# These numbers are the same on x86-64 and ARM64.
_OPEN_TREE, _MOVE_MOUNT = 428, 429
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_RECURSIVE = -100, 0x100, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = 1, 4
_MNT_DETACH, _UMOUNT_NOFOLLOW, _CLONE_NEWNS = 2, 8, 0x20000
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, what: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)
    return result


def _enter(namespace: int) -> None:
    _checked(_libc.setns(namespace, _CLONE_NEWNS), "setns")


def _clone(path: str) -> int:
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | _AT_SYMLINK_NOFOLLOW
    return _checked(_libc.syscall(_OPEN_TREE, _AT_FDCWD, path.encode(), flags), path)


def _attach(tree: int, path: str) -> None:
    _checked(_libc.syscall(_MOVE_MOUNT, tree, b"", _AT_FDCWD, path.encode(), _MOVE_MOUNT_F_EMPTY_PATH), path)
    if not os.path.samestat(os.fstat(tree), os.lstat(path)):
        raise OSError(f"{path} was replaced while it was being mounted")


def _pin(path: str) -> None:
    with suppress(FileNotFoundError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
    with suppress(FileExistsError):
        os.mkdir(path)
    _attach(_clone(path), path)


def share(task: int, verifier: int) -> None:
    _enter(task)
    for path in PINNED:
        _pin(path)
    root = _clone("/")
    _enter(verifier)
    _attach(root, "/task")
    for path in PRIVATE:
        _attach(_clone(path), f"/task{path}")


def release(task: int) -> None:
    _enter(task)
    for path in reversed(PINNED):
        _checked(_libc.umount2(path.encode(), _MNT_DETACH | _UMOUNT_NOFOLLOW), path)


if __name__ == "__main__":
    sys.meta_path.clear()
    try:
        namespaces = [os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY) for pid in ("1", *sys.argv[2:])]
        if sys.argv[1] == "share":
            share(*namespaces)
        else:
            release(*namespaces)
    except OSError as error:
        os.write(2, str(error).encode())
    else:
        os.write(1, b"done")
    os._exit(0)
