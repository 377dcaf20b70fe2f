"""Decides the system calls that the filter defers.

It runs in the supervisor, on the standard library alone.
"""

import _thread
import contextlib
import ctypes
import errno
import fcntl
import os
import resource
import socket
import struct
from collections.abc import Callable

from meta_harness.harness.kernel import call
from meta_harness.sandbox.connector import Connector, Destination
from meta_harness.sandbox.seccomp import AT_FDCWD, FILE_CALLS, PATH_CALLS, syscall_numbers

_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CONTINUE = 1
_AT_SYMLINK_NOFOLLOW = 0x100
_PATH_MAX = 4096
_SOCKADDR_BYTES = 128
_SHARED_MEMORY = "/dev/shm/"


class Broker:
    """Lets the program change only its own files and processes."""

    def __init__(self, listener: int, owns: Callable[[int], bool], writable: list[str]) -> None:
        self._listener = listener
        self._owns = owns
        self._writable = tuple(f"{path}/" for path in writable if path != os.devnull)
        self._names = {number: name for name, number in syscall_numbers(os.uname().machine).items()}

    def answer(self) -> None:
        """Answers one waiting call. Its caller may die at any point."""
        with contextlib.suppress(FileNotFoundError, InterruptedError):
            request = fcntl.ioctl(self._listener, _RECEIVE, bytes(80))
            key, caller, _, number, _, _, *arguments = struct.unpack("QIIiIQ6q", request)
            self._attempt(self._decide, key, caller, self._names[number], arguments)

    def _attempt(self, action: Callable[..., None], key: int, *arguments: object) -> None:
        """The action replies to the call, or raises the call's error."""
        try:
            action(key, *arguments)
        except OSError as failure:
            self._reply(key, error=failure.errno or errno.EPERM)
        except (OverflowError, ValueError):
            self._reply(key, error=errno.EFAULT)

    def _decide(self, key: int, caller: int, name: str, arguments: list[int]) -> None:
        if name in FILE_CALLS:
            self._change_file(caller, name, dict(zip(FILE_CALLS[name], arguments, strict=False)))
            self._reply(key)
        elif self._owns(_int(arguments[0])):
            self._reply(key, flags=_CONTINUE)
        else:
            self._reply(key, error=errno.EPERM)

    def _reply(self, key: int, result: int = 0, error: int = 0, flags: int = 0) -> None:
        with contextlib.suppress(FileNotFoundError):
            call("ioctl", self._listener, _SEND, struct.pack("QqiI", key, result, -error, flags))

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
                call("utimensat", AT_FDCWD, target.encode(), times, 0)
        finally:
            os.close(descriptor)


class AppBroker(Broker):
    """For a program with `hosts`: also gives it sockets, an /etc/hosts and a /dev/shm of its own."""

    def __init__(
        self,
        listener: int,
        owns: Callable[[int], bool],
        writable: list[str],
        temporary: str,
        hosts: list[tuple[str, int]],
        names: list[str],
    ) -> None:
        super().__init__(listener, owns, writable)
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._limit = min(1024, most // 5)
        """For each kind of thing held for the program, so that the watchdog never lacks a descriptor."""
        self._temporary = temporary
        self._connector = Connector(hosts, names, self._limit)
        self._shared_memory: dict[tuple[int, str], int] = {}
        """Descriptors by process group and path, oldest first. Each trial is a group, and sees no other's."""

    def _decide(self, key: int, caller: int, name: str, arguments: list[int]) -> None:
        if name in PATH_CALLS:
            self._use_path(key, caller, dict(zip(PATH_CALLS[name], arguments, strict=False)))
        elif name == "socket":
            family, kind = map(_int, arguments[:2])
            created = self._connector.create(family, kind)
            self._give(key, created.fileno(), kind)
        elif name in ("bind", "connect", "listen"):
            self._use_socket(key, caller, name, arguments)
        else:
            super()._decide(key, caller, name, arguments)

    def _give(self, key: int, descriptor: int, flags: int) -> None:
        """Replies with a copy of the descriptor."""
        request = struct.pack("QIIII", key, 0, descriptor, 0, flags & os.O_CLOEXEC)
        self._reply(key, call("ioctl", self._listener, _ADD_DESCRIPTOR, request))

    def _in_thread(self, action: Callable[..., None], key: int, *arguments: object) -> None:
        """For what may wait on the network, which must hold up neither other calls nor the watchdog."""
        with contextlib.suppress(RuntimeError):
            if _thread._count() < self._limit:
                # `threading` would add to the start of every sandbox.
                _thread.start_new_thread(lambda: self._attempt(action, key, *arguments), ())
                return
        self._reply(key, error=errno.EAGAIN)

    def _use_socket(self, key: int, caller: int, name: str, arguments: list[int]) -> None:
        inode = os.stat(f"/proc/{caller}/fd/{_int(arguments[0])}").st_ino
        if name == "listen":
            self._connector.listen(inode, _int(arguments[1]))
            return self._reply(key)
        address = _read(caller, arguments[1], min(_int(arguments[2]), _SOCKADDR_BYTES))
        family = int.from_bytes(address[:2], "little")
        path = os.fsdecode(address[2:].partition(b"\0")[0]) if family == socket.AF_UNIX else ""
        if name == "bind":
            # Landlock judges the path. Swapping it for an address gains nothing, since `listen` checks again.
            return self._reply(key, flags=_CONTINUE) if path else self._reply(key, error=errno.EPERM)
        if path:
            return self._in_thread(
                self._connect_to_path, key, inode, os.path.join(f"/proc/{caller}/cwd", path)
            )
        return self._in_thread(self._connect, key, inode, self._connector.destination(family, address))

    def _connect_to_path(self, key: int, inode: int, path: str) -> None:
        descriptor = os.open(path, os.O_PATH)
        try:
            target = f"/proc/self/fd/{descriptor}"
            if not os.readlink(target).startswith(f"{self._temporary}/"):
                raise PermissionError(errno.EPERM, path)
            self._connect(key, inode, target)
        finally:
            os.close(descriptor)

    def _connect(self, key: int, inode: int, destination: Destination) -> None:
        self._reply(key, error=self._connector.connect(inode, destination))
        self._connector.release(inode)

    def _use_path(self, key: int, caller: int, arguments: dict[str, int]) -> None:
        """Every other path is left to the kernel, and so to Landlock."""
        try:
            path = _read_path(caller, arguments["path"])
        except (OSError, OverflowError):
            path = ""
        if path == "/etc/hosts" and arguments.get("flags", -1) & os.O_ACCMODE == os.O_RDONLY:
            self._in_thread(self._give_hosts_file, key, arguments["flags"])
        elif path.startswith(_SHARED_MEMORY):
            self._use_shared_memory(key, caller, path, arguments)
        else:
            self._reply(key, flags=_CONTINUE)

    def _give_hosts_file(self, key: int, flags: int) -> None:
        with open(self._unnamed_file(), "r+b") as file:
            file.write(self._connector.hosts_file())
            file.seek(0)
            self._give(key, file.fileno(), flags)

    def _use_shared_memory(self, key: int, caller: int, path: str, arguments: dict[str, int]) -> None:
        """What `sem_open` and `shm_open` do. The real folder holds other programs' files."""
        files, group, flags = self._shared_memory, os.getpgid(caller), arguments.get("flags", 0)
        if (group, path) not in files:
            if not flags & os.O_CREAT:
                raise FileNotFoundError(errno.ENOENT, path)
            files[group, path] = self._unnamed_file()
        elif flags & os.O_CREAT and flags & os.O_EXCL:
            raise FileExistsError(errno.EEXIST, path)
        if "flags" in arguments:
            with open(f"/proc/self/fd/{files[group, path]}", "r+b") as file:
                self._give(key, file.fileno(), flags)
        elif "link" in arguments:
            link = _read_path(caller, arguments["link"])
            if not link.startswith(_SHARED_MEMORY):
                raise OSError(errno.EXDEV, link)
            if (group, link) in files:
                raise FileExistsError(errno.EEXIST, link)
            files[group, link] = os.dup(files[group, path])
            self._reply(key)
        else:
            os.close(files.pop((group, path)))
            self._reply(key)
        while len(files) > self._limit:
            os.close(files.pop(next(iter(files))))

    def _unnamed_file(self) -> int:
        path = f"{self._temporary}/.{os.urandom(8).hex()}"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
        return descriptor


def _open_target(caller: int, name: str, arguments: dict[str, int]) -> int:
    descriptor = _int(arguments.get("descriptor", AT_FDCWD))
    start = f"/proc/{caller}/" + ("cwd" if descriptor == AT_FDCWD else f"fd/{descriptor}")
    address = arguments.get("path")
    path = _read_path(caller, address) if address else ""
    if not path:
        return os.open(start, os.O_PATH)
    if path.startswith("/proc/self/"):
        path = path.replace("self", str(caller), 1)
    link_itself = name == "lchown" or arguments.get("flags", 0) & _AT_SYMLINK_NOFOLLOW
    return os.open(os.path.join(start, path), os.O_PATH | (os.O_NOFOLLOW if link_itself else 0))


def _read_path(pid: int, address: int) -> str:
    return os.fsdecode(_read(pid, address, _PATH_MAX).partition(b"\0")[0])


def _read(pid: int, address: int, size: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _int(register: int) -> int:
    return ctypes.c_int(register).value
