"""Runs coroutines from plain code, also where a loop is running already, as in a notebook."""

import asyncio
import gc
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar

T = TypeVar("T")


class EventLoop:
    """One loop for several calls of `wait`, so that connections and sandboxes outlive each."""

    def __enter__(self) -> Self:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        # At Python's default of 700 objects, garbage collection takes a tenth of an evaluation's time.
        self._gc_threshold = before = gc.get_threshold()[0]
        gc.set_threshold(before and max(before, 50_000))
        return self

    def __exit__(self, *_: object) -> None:
        gc.set_threshold(self._gc_threshold)
        _outside_any_loop(self._runner.close, lambda: None)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """If a signal interrupts, the coroutine is cancelled and cleans up first."""
        loop = self._runner.get_loop()
        task = loop.create_task(work)

        def run() -> T:
            try:
                return self._runner.run(_result(task))
            finally:
                if not task.done():
                    task.cancel()
                    loop.run_until_complete(asyncio.wait([task]))

        return _outside_any_loop(run, lambda: loop.call_soon_threadsafe(task.cancel))


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, from anywhere."""
    with EventLoop() as loop:
        return loop.wait(work)


def _outside_any_loop(run: Callable[[], T], interrupt: Callable[[], object]) -> T:
    """A thread runs one loop at a time, so beside a running one this takes another thread."""
    running = None
    with suppress(RuntimeError):
        running = asyncio.get_running_loop()
    if running is None:
        return run()
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(run).result()
        except KeyboardInterrupt:
            interrupt()
            raise


async def _result(task: asyncio.Task[T]) -> T:
    return await task
