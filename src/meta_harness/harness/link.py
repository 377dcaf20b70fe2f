"""A process's end of its channel: jobs and replies in; requests, steps and results out."""

import json
import os
from _thread import LockType, RLock, allocate_lock
from typing import Any

from meta_harness.harness import wire
from meta_harness.harness.model import RequestError
from meta_harness.harness.tracing import Trace, describe

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_decode = json.JSONDecoder().raw_decode


def encode(value: Any, max_bytes: int) -> bytes:
    """JSON, with `?` for a lone surrogate. Raises ValueError for what cannot be sent."""
    try:
        data = _encode(value).encode(errors="replace")
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if len(data) > max_bytes:
        raise ValueError(f"it takes {len(data)} bytes, and the limit is {max_bytes}")
    return data


class Link:
    """Safe to use from several threads."""

    def __init__(self, descriptor: int) -> None:
        self.trace = Trace()
        self.row = 0
        self._requests = 0
        self._descriptor = descriptor
        self.reset()

    def reset(self) -> None:
        """After a fork, forgets the parent's threads, steps and messages."""
        self.pid = os.getpid()
        self.trace.steps.clear()
        self._lines = open(self._descriptor, "rb", closefd=False)  # noqa: SIM115 - as long-lived as the process
        self._writing = RLock()
        self._sorting = allocate_lock()
        self._reading = False
        self._waiting: list[LockType] = []
        self._mail: dict[int, list[list[Any]]] = {}

    def move(self, descriptor: int) -> None:
        """After a fork of a process that has not used its link, takes a copy of another channel."""
        self.pid = os.getpid()
        os.dup2(descriptor, self._descriptor, False)

    def send(self, message: str, *fields: Any) -> None:
        """Sends a message, and with it the steps since the last one."""
        with self._writing:
            steps = self.trace.steps[:]
            data = encode([message, steps, self.row, *fields], wire.MAX_MESSAGE_BYTES) + b"\n"
            del self.trace.steps[: len(steps)]
            while data:
                data = data[os.write(self._descriptor, data) :]

    def receive(self, key: int) -> list[Any]:
        """Waits for a job, or for the reply to a request. One waiting thread reads for them all."""
        while True:
            with self._sorting:
                if key in self._mail:
                    fields = self._mail[key].pop(0)
                    if not self._mail[key]:
                        del self._mail[key]
                    return fields
                if another_reads := self._reading:
                    self._waiting.append(arrival := allocate_lock())
                    arrival.acquire()
                self._reading = True
            if another_reads:
                arrival.acquire()
                continue
            try:
                line = self._lines.readline() or os._exit(0)
                address, *fields = _decode(line.decode())[0]
                if address == key:
                    return list(fields)
                with self._sorting:
                    self._mail.setdefault(address, []).append(fields)
            finally:
                with self._sorting:
                    self._reading = False
                    while self._waiting:
                        self._waiting.pop().release()

    def request(self, service: str, /, **arguments: Any) -> Any:
        if os.getpid() != self.pid:
            raise RequestError("A child process cannot reach the host. Use threads.")
        if service == "corpus":
            arguments["traced"] = not self.trace.retrieving
        with self._writing:
            key = self._requests = self._requests + 1
            try:
                self.send("call", key, str(service), arguments)
            except ValueError as error:
                raise RequestError(f"The request cannot be sent as JSON: {error}") from None
        value, refusal = self.receive(key)
        if refusal:
            raise RequestError(*refusal)
        return value

    def log(self, name: str, value: Any) -> None:
        self.trace.add("state", str(name), describe(value))
