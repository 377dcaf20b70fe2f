"""Requests in both directions over one Dask connection, as batches of JSON."""

import asyncio
import itertools
from functools import partial
from typing import Any

import orjson

_CANCEL_WAIT_S = 2.0
_PULSE_S = 0.5


class LostError(Exception):
    """The other end died, fell silent or broke. It says nothing about the candidate."""


class ClusterLink:
    """The other end names a method of `handlers`. If one raises, the link ends and both ends know why."""

    def __init__(self, comm: Any, handlers: object) -> None:
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Why, once it has."""
        self._comm = comm
        self._handlers = handlers
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._serving: dict[int, asyncio.Task[Any]] = {}
        self._unsent: list[bytes] = []
        self._wake = asyncio.Event()
        self._silent_s = 0.0
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._write())]

    def tell(self, method: str, *arguments: Any) -> None:
        """Has the other end call a plain method, in order with all else that is sent."""
        self._send("tell", 0, method, arguments)

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Has the other end await a method. Cancelling this cancels that. Raises LostError."""
        number = next(self._numbers)
        if not self.ended.done():
            self._send("ask", number, method, arguments)
            answer = self._asked[number] = asyncio.get_running_loop().create_future()
            try:
                result = await asyncio.shield(answer)
            except asyncio.CancelledError:
                self._send("cancel", number)
                await asyncio.wait([answer], timeout=_CANCEL_WAIT_S)
                raise
            finally:
                del self._asked[number]
            if not self.ended.done():
                return result
        raise LostError(self.ended.result())

    def watch(self, timeout_s: float) -> None:
        """Ends the link once the other end has been silent for this long."""
        self._tasks.append(asyncio.create_task(self._watch(timeout_s)))

    def end(self, reason: str) -> None:
        if self.ended.done():
            return
        self.ended.set_result(reason)
        self._comm.abort()
        for answer in self._asked.values():
            if not answer.done():
                answer.set_result(None)
        for task in (*self._tasks, *self._serving.values()):
            task.cancel()

    async def close(self) -> None:
        self.end("the connection was closed")
        await asyncio.gather(*self._tasks, *self._serving.values(), return_exceptions=True)

    def _send(self, *message: Any) -> None:
        if not self.ended.done():
            self._unsent.append(orjson.dumps(message))
            self._wake.set()

    async def _write(self) -> None:
        try:
            while await self._wake.wait():
                self._wake.clear()
                batch, self._unsent = self._unsent, []
                await self._comm.write(b"[" + b",".join(batch) + b"]")
        except OSError:
            self.end("its connection broke")

    async def _read(self) -> None:
        try:
            while True:
                batch = await self._comm.read()
                self._silent_s = 0.0
                for message in orjson.loads(batch):
                    self._receive(*message)
        except OSError:
            self.end("its connection broke")
        except Exception as error:
            self.end(f"its message could not be handled: {error!r}")

    def _receive(self, kind: str, number: int, subject: Any = None, arguments: Any = ()) -> None:
        if kind == "tell":
            getattr(self._handlers, subject)(*arguments)
        elif kind == "ask":
            task = self._serving[number] = asyncio.create_task(getattr(self._handlers, subject)(*arguments))
            task.add_done_callback(partial(self._reply, number))
        elif kind == "answer" and number in self._asked:
            self._asked[number].set_result(subject)
        elif kind == "cancel" and number in self._serving:
            self._serving[number].cancel()
        elif kind == "ping":
            self._send("pong", 0)
        elif kind == "broke":
            self.end(subject)

    def _reply(self, number: int, task: asyncio.Task[Any]) -> None:
        del self._serving[number]
        try:
            self._send("answer", number, None if task.cancelled() else task.result())
        except Exception as error:
            self._send("broke", number, f"{type(error).__name__}: {error}")

    async def _watch(self, timeout_s: float) -> None:
        # Counted in pulses, since this end's own loop stands still between evaluations.
        while self._silent_s < timeout_s:
            self._send("ping", 0)
            await asyncio.sleep(_PULSE_S)
            self._silent_s += _PULSE_S
        self.end(f"it was silent for {timeout_s:g} s")
