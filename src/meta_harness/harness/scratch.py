"""The files of a trial: a folder of its own, and read-only use of what the harness wrote as it learned.

A trial that must write anywhere else runs `in_place`: alone, in the learner's folder, which is then restored.
A candidate's own files lie in a read-only folder, and the learner's folder starts with links to them.
"""

import contextlib
import fcntl
import json
import os
import stat
import sys

from meta_harness.harness import landlock
from meta_harness.harness.boot import read_block

_MAX_DESCRIPTOR = 1024


class Scratch:
    """The supervisor's side. `shared_memory` is the sandbox's own /dev/shm, where it has one."""

    def __init__(self, root: str, shared_memory: list[str]) -> None:
        self.learner = f"{root}/learner"
        self.candidate = ""
        """The folder of the candidate's files; empty for a lone harness.py."""
        self._root = root
        self._trials = f"{root}/trials"
        self._backups = {path: f"{root}/backup-{n}" for n, path in enumerate([self.learner, *shared_memory])}
        self._abi = landlock.abi()
        os.mkdir(self.learner)
        os.mkdir(self._trials, 0o300)  # It cannot be listed, so no trial finds another's folder.

    def receive_candidate(self) -> None:
        """Writes the files that the host sends on standard input: their list, then a block for each."""
        if not (files := json.loads(read_block())):
            return
        self.candidate = f"{self._root}/candidate"
        for path, executable in files:
            target = f"{self.candidate}/{path}"
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with open(
                os.open(target, os.O_WRONLY | os.O_CREAT, 0o555 if executable else 0o444), "wb"
            ) as file:
                file.write(read_block())
        for folder, _, _ in os.walk(self.candidate):
            os.chmod(folder, 0o555)
        for name in os.listdir(self.candidate):
            os.symlink(f"{self.candidate}/{name}", f"{self.learner}/{name}")

    def protect_candidate(self) -> None:
        """Keeps this process and its descendants from writing to the candidate's files, as root too."""
        if self.candidate and self._abi:
            landlock.enforce(landlock.write_rules(self._abi, [self.learner, self._trials, "/dev"]))

    def open(self, in_place: bool) -> tuple[str, list[int]]:
        """A trial's folder, and the Landlock ruleset that keeps it there, if the kernel has Landlock."""
        if in_place:
            folder, writable = self.learner, [self.learner, "/dev"]
            for path, backup in self._backups.items():
                _copy(path, backup)
        else:
            folder = f"{self._trials}/{os.urandom(8).hex()}"
            writable = [folder, os.devnull]
            os.mkdir(folder)
            for name in os.listdir(self.learner):
                os.symlink(f"{self.learner}/{name}", f"{folder}/{name}")
        return folder, [landlock.write_rules(self._abi, writable)] if self._abi else []

    def close(self, folder: str) -> None:
        """Undoes all that the trial wrote."""
        if folder != self.learner:
            remove(folder)
            return
        for path, backup in self._backups.items():
            # Files are written over and not replaced, since the harness may hold them open.
            _remove_additions(path, backup)
            _copy(backup, path)
            remove(backup)


def enter(folder: str) -> None:
    """Makes it this process's working, home and temporary folder."""
    os.chdir(folder)
    os.environ["HOME"] = os.environ["TMPDIR"] = folder
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = folder


def open_descriptors() -> dict[int, int]:
    """The mode of each file that this process holds open, by descriptor, but for the standard streams."""
    found = {}
    for descriptor in range(3, _MAX_DESCRIPTOR):
        try:
            found[descriptor] = os.fstat(descriptor).st_mode
        except OSError:
            continue
    return found


def open_files() -> list[int]:
    """The descriptors of the regular files that this process holds open."""
    return [descriptor for descriptor, mode in open_descriptors().items() if stat.S_ISREG(mode)]


def reopen(descriptor: int, in_place: bool) -> None:
    """Gives this process a position of its own in an inherited file, and no way to change it for others."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    path, status = f"/proc/self/fd/{descriptor}", os.fstat(descriptor)
    if status.st_nlink:
        own = os.open(path, flags if in_place else os.O_RDONLY)
    else:
        # A temporary file with no name, which no backup would hold.
        name = os.urandom(8).hex()
        with open(path, "rb") as original, open(name, "wb") as copy:
            copy.write(original.read())
        own = os.open(name, flags)
        os.unlink(name)
    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor, inheritable=False)
    os.close(own)


def remove(folder: str) -> None:
    with contextlib.suppress(OSError):
        return os.rmdir(folder)
    import shutil

    with contextlib.suppress(OSError, RecursionError):
        return shutil.rmtree(folder)
    # Slower, but these cope with any depth and with folders made unreadable.
    script = 'chmod -R u+rwx "$0"; rm -rf "$0"'
    os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", script, folder], {"PATH": os.defpath}), 0)
    return None


def _copy(source: str, target: str) -> None:
    """Copies what the folder holds. The target's own mode is left, since /dev/shm belongs to root."""
    import shutil

    os.makedirs(target, exist_ok=True)
    for entry in list(os.scandir(source)):
        path = f"{target}/{entry.name}"
        if entry.is_dir(follow_symlinks=False):
            _copy(entry.path, path)
        elif entry.is_symlink() or entry.is_file():
            shutil.copy2(entry.path, path, follow_symlinks=False)


def _remove_additions(folder: str, backup: str) -> None:
    """Leaves only the folders and writable files that the backup has too."""
    kept = {entry.name: entry for entry in os.scandir(backup) if not entry.is_symlink()}
    for entry in list(os.scandir(folder)):
        old, is_folder = kept.get(entry.name), entry.is_dir(follow_symlinks=False)
        if is_folder and old and old.is_dir():
            _remove_additions(entry.path, old.path)
        elif is_folder:
            remove(entry.path)
        elif not old or old.is_dir() or entry.is_symlink() or not os.access(entry, os.W_OK):
            os.unlink(entry)
