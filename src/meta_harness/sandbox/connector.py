"""The local sandbox's TCP connections, which the supervisor makes on behalf of a program with `hosts`.

The program may never connect a socket itself, so it gains nothing by changing an address after the check.
The supervisor creates each socket, shares it with the program, and connects its own copy.
"""

import _thread
import contextlib
import errno
import os
import resource
import select
import socket

_LOOPBACK = "127.0.0.1"
_MAPPED = "::ffff:"
_MAX_UNCONNECTED = 2048


class Connector:
    """Connects sockets to the given hosts and ports, and to no others."""

    def __init__(self, hosts: list[tuple[str, int]]) -> None:
        self._allowed = {(host, port) for host, port in hosts}
        self._unconnected: dict[int, socket.socket] = {}
        """By inode, oldest first. Nothing tells when the program closes its copy."""
        self._lock = _thread.allocate_lock()
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def create(self, family: int, kind: int) -> socket.socket:
        """A TCP socket to share with the program."""
        created = socket.socket(family, socket.SOCK_STREAM | kind & socket.SOCK_NONBLOCK)
        with self._lock:
            self._unconnected[os.fstat(created.fileno()).st_ino] = created
            if len(self._unconnected) > _MAX_UNCONNECTED:
                del self._unconnected[next(iter(self._unconnected))]
        return created

    def destination(self, address: bytes) -> tuple[str, int]:
        """Where a `struct sockaddr` leads. Raises PermissionError unless that is allowed."""
        family, port = int.from_bytes(address[:2], "little"), int.from_bytes(address[2:4], "big")
        if family == socket.AF_INET:
            host = socket.inet_ntop(family, address[4:8])
        elif family == socket.AF_INET6:
            host = socket.inet_ntop(family, address[8:24])
            # Some clients try only the first address of `localhost`.
            host = _MAPPED + _LOOPBACK if host == "::1" else host
        else:
            host = ""
        if (host.removeprefix(_MAPPED), port) not in self._allowed:
            raise PermissionError(errno.EPERM, host)
        return host, port

    def connect(self, inode: int, destination: tuple[str, int]) -> int:
        """The error number, or 0. Blocks if the program's socket does.

        A repeated call answers like the first, since a signal makes the kernel repeat it.
        """
        shared = self._unconnected.get(inode)
        error = shared.connect_ex(destination) if shared else 0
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
