"""The trial's only name server. It asks outside about allowed names alone, and opens their addresses."""

import os
import re
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_network
from pathlib import Path

from .firewall import MARK, METADATA, Firewall, Network

ADDRESS = "127.0.0.53"
MAX_LEARNED = 4096
_HEADER = struct.Struct(">2sHHHHH")
_RECORD = struct.Struct(">HHIH")
_A, _AAAA = 1, 28
_FAILED, _NO_SUCH_NAME = 2, 3
_SO_MARK = 36
_TIMEOUT_S = 3
_WORKERS = 8
_NAME_SERVER = re.compile(r"^nameserver\s+(\S+).*$", re.MULTILINE)
_LABEL = re.compile(rb"[\w-]{1,63}")
_EVERYWHERE = (ip_network("0.0.0.0/0"), ip_network("::/0"))


def question(query: bytes) -> tuple[str, bytes]:
    """The name asked for, and the bytes of that one question. Raises ValueError or IndexError."""
    labels, at = [], _HEADER.size
    while length := query[at]:
        label = query[at + 1 : at + 1 + length]
        if length > 63 or not _LABEL.fullmatch(label) or at > 255:
            raise ValueError("not a host name")
        labels.append(label.decode().lower())
        at += 1 + length
    return ".".join(labels), query[_HEADER.size : at + 5]


def addresses(reply: bytes) -> Iterator[Network]:
    """Those in a reply's answers, which follow any aliases of the name."""
    _, _, questions, answers, _, _ = _HEADER.unpack_from(reply)
    at = _HEADER.size
    for _ in range(questions):
        at = _after_name(reply, at) + 4
    for _ in range(answers):
        at = _after_name(reply, at)
        kind, _, _, length = _RECORD.unpack_from(reply, at)
        at += _RECORD.size + length
        if kind in (_A, _AAAA):
            yield ip_network(reply[at - length : at])


def _after_name(message: bytes, at: int) -> int:
    while 0 < message[at] < 0xC0:
        at += 1 + message[at]
    return at + (2 if message[at] else 1)


def matches(name: str, pattern: str) -> bool:
    return name.endswith(pattern[1:]) if pattern.startswith("*.") else name == pattern


def _framed(message: bytes) -> bytes:
    return struct.pack(">H", len(message)) + message


def _read_framed(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.read(struct.unpack(">H", stream.read(2))[0])


class Resolver:
    def __init__(self, firewall: Firewall) -> None:
        self._firewall = firewall
        self._lock = threading.Lock()
        self._public = False
        self._patterns: list[str] = []
        self._learned: set[Network] = set()
        self._upstreams: list[str] = []

    def apply(self, mode: str, hosts: list[str]) -> None:
        patterns, networks = [], []
        for host in hosts if mode == "allowlist" else ():
            try:
                networks.append(ip_network(host, strict=False))
            except ValueError:
                patterns.append(host.lower().rstrip("."))
        with self._lock:
            public = mode == "public"
            # A client remembers the address of a name that stays allowed, and will not ask again.
            kept = self._learned if not public and set(self._patterns) <= set(patterns) else set()
            if public:
                self._firewall.replace(_EVERYWHERE, but=METADATA)
            else:
                self._firewall.replace(networks)
            for network in kept:
                self._firewall.add([network])
            self._public, self._patterns, self._learned = public, patterns, kept

    def serve(self) -> None:
        # The task shares this file and can write to it, so it is read only before the task starts.
        settings = Path("/etc/resolv.conf")
        text = settings.read_text()
        self._upstreams = _NAME_SERVER.findall(text)
        settings.write_text(f"nameserver {ADDRESS}\n{_NAME_SERVER.sub('', text)}")
        datagrams = socket.socket(type=socket.SOCK_DGRAM)
        datagrams.bind((ADDRESS, 53))
        streams = socket.create_server((ADDRESS, 53))
        for listener in [datagrams, streams] * _WORKERS:
            threading.Thread(target=self._work, args=[listener], daemon=True).start()

    def _work(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError, ValueError, IndexError, struct.error):
                if listener.type == socket.SOCK_DGRAM:
                    query, client = listener.recvfrom(4096)
                    listener.sendto(self._answer(query, socket.SOCK_DGRAM), client)
                    continue
                with listener.accept()[0] as connection:
                    connection.settimeout(_TIMEOUT_S)
                    connection.sendall(_framed(self._answer(_read_framed(connection), socket.SOCK_STREAM)))

    def _allows(self, name: str) -> bool:
        return self._public or any(matches(name, pattern) for pattern in self._patterns)

    def _answer(self, query: bytes, kind: int) -> bytes:
        name, asked = question(query)
        # Only the question goes out: the rest of a query has room for anything.
        reply = self._ask(asked, kind) if self._allows(name) else None
        with self._lock:
            allowed = self._allows(name)
            if reply is None or not allowed:
                code = _FAILED if allowed else _NO_SUCH_NAME
                return _HEADER.pack(query[:2], 0x8180 | code, 1, 0, 0, 0) + asked
            if not self._public and len(self._learned) < MAX_LEARNED:
                fresh = set(addresses(reply)) - self._learned
                self._firewall.add(fresh)
                self._learned |= fresh
        return query[:2] + reply[2:]

    def _ask(self, asked: bytes, kind: int) -> bytes | None:
        query = _HEADER.pack(os.urandom(2), 0x0100, 1, 0, 0, 0) + asked
        for server in self._upstreams:
            family = socket.AF_INET6 if ":" in server else socket.AF_INET
            with suppress(OSError, struct.error), socket.socket(family, kind) as upstream:
                upstream.setsockopt(socket.SOL_SOCKET, _SO_MARK, MARK)
                upstream.settimeout(_TIMEOUT_S)
                upstream.connect((server, 53))
                stream = kind == socket.SOCK_STREAM
                upstream.sendall(_framed(query) if stream else query)
                reply = _read_framed(upstream) if stream else upstream.recv(4096)
                if reply[:2] == query[:2]:
                    return reply
        return None
