"""The sockets of a program with `hosts`, which the local sandbox's supervisor connects on its behalf.

The program may never connect a socket itself, so it gains nothing by changing an address after the check.
The supervisor creates each socket, shares it with the program, and acts on its own copy.
"""

import _thread
import contextlib
import errno
import os
import select
import socket
import time

_LOOPBACK = "127.0.0.1"
_MAPPED = "::ffff:"
_RESOLVE_EVERY_S = 30

Destination = tuple[str, int] | str
"""An address and a port, or the path of a Unix socket."""


class Connector:
    """Connects sockets to the given hosts and ports, and to no others. `names` are the hosts to resolve."""

    def __init__(self, hosts: list[tuple[str, int]], names: list[str], max_unconnected: int) -> None:
        self._hosts = hosts
        self._allowed = {(host, port) for host, port in hosts if host not in names}
        self._addresses: dict[str, list[str]] = {name: [] for name in names}
        self._resolve_at = 0.0
        self._resolving = _thread.allocate_lock()
        self._unconnected: dict[int, socket.socket] = {}
        """By inode, oldest first. Nothing tells when the program closes one, so the oldest are let go."""
        self._max_unconnected = max_unconnected
        self._lock = _thread.allocate_lock()

    def hosts_file(self) -> bytes:
        """What the program reads as /etc/hosts, its only way to resolve a name. May wait for DNS."""
        with self._resolving:
            if time.monotonic() >= self._resolve_at:
                self._resolve()
            lines = [f"{address} {name}\n" for name, found in self._addresses.items() for address in found]
        return "".join([f"{_LOOPBACK} localhost\n", *lines]).encode()

    def _resolve(self) -> None:
        for name in self._addresses:
            # A name that fails now keeps the addresses that it had.
            with contextlib.suppress(OSError):
                found = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
                # IPv4 first, since the C library may read only a name's first line.
                self._addresses[name] = [str(each[4][0]) for each in sorted(found, key=lambda each: each[0])]
        self._allowed |= {
            (each, port) for host, port in self._hosts for each in self._addresses.get(host, ())
        }
        if all(self._addresses.values()):
            self._resolve_at = time.monotonic() + _RESOLVE_EVERY_S

    def create(self, family: int, kind: int) -> socket.socket:
        """A stream socket to share with the program."""
        created = socket.socket(family, socket.SOCK_STREAM | kind & socket.SOCK_NONBLOCK)
        with self._lock:
            self._unconnected[os.fstat(created.fileno()).st_ino] = created
            if len(self._unconnected) > self._max_unconnected:
                del self._unconnected[next(iter(self._unconnected))]
        return created

    def destination(self, family: int, address: bytes) -> tuple[str, int]:
        """Where a `struct sockaddr` leads. Raises PermissionError unless that is allowed."""
        host, port = "", int.from_bytes(address[2:4], "big")
        if family == socket.AF_INET:
            host = socket.inet_ntop(family, address[4:8])
        elif family == socket.AF_INET6:
            host = socket.inet_ntop(family, address[8:24])
        if host == "::1" and (host, port) not in self._allowed:
            # Some clients try only the first address of `localhost`.
            host = _MAPPED + _LOOPBACK
        if (host.removeprefix(_MAPPED), port) not in self._allowed:
            raise PermissionError(errno.EPERM, host)
        return host, port

    def connect(self, inode: int, destination: Destination) -> int:
        """The error number, or 0. Blocks if the program's socket does.

        A repeated call answers like the first, since a signal makes the kernel repeat it.
        """
        if not (shared := self._unconnected.get(inode)):
            return 0
        if isinstance(destination, str) != (shared.family == socket.AF_UNIX):
            return errno.EAFNOSUPPORT
        try:
            error = shared.connect_ex(destination)
        except socket.gaierror:
            return errno.EAFNOSUPPORT
        return {errno.EISCONN: 0, errno.EALREADY: errno.EINPROGRESS}.get(error, error)

    def release(self, inode: int) -> None:
        """Waits for the attempt to end. A socket that it connected is then the program's alone to close."""
        if shared := self._unconnected.get(inode):
            attempt = select.poll()
            attempt.register(shared, select.POLLOUT)
            attempt.poll()
            with contextlib.suppress(OSError), self._lock:
                shared.getpeername()
                self._unconnected.pop(inode, None)

    def listen(self, inode: int, backlog: int) -> None:
        """Only on a Unix socket with a path, which Landlock has kept among the program's own files."""
        shared = self._unconnected.get(inode)
        # An abstract name comes as bytes, and an address with its port as a tuple.
        if not (shared and isinstance(shared.getsockname(), str)):
            raise PermissionError(errno.EPERM, "listen")
        shared.listen(backlog)
        with self._lock:
            self._unconnected.pop(inode, None)
