"""Runs coroutines from plain code, also where a loop is running already, as in a notebook."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from typing import Any, Self, TypeVar

T = TypeVar("T")

_POLL_S = 0.1


class EventLoop:
    """One loop for several calls of `wait`, so that connections and sandboxes outlive each."""

    def __enter__(self) -> Self:
        self._runner = asyncio.Runner(loop_factory=_new_loop)
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="event-loop")
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self._run(self._runner.close, lambda: None)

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

        return self._run(run, lambda: loop.call_soon_threadsafe(task.cancel))

    def _run(self, run: Callable[[], T], cancel: Callable[[], object]) -> T:
        """A thread can run only one loop, so if the caller's has one already, ours gets its own thread."""
        if not _in_running_loop():
            return run()
        result = self._thread.submit(run)
        try:
            # With a timeout, because importing Polars makes an untimed wait resume after SIGINT.
            while not result.done():
                futures.wait([result], _POLL_S)
            return result.result()
        except KeyboardInterrupt:
            cancel()
            # Further interrupts are ignored: the caller would release the workspace's lock and close its
            # files while the other thread still writes to them.
            while not result.done():
                with suppress(KeyboardInterrupt):
                    futures.wait([result])
            raise


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, but also inside a running loop."""
    with EventLoop() as loop:
        return loop.wait(work)


def _new_loop() -> asyncio.AbstractEventLoop:
    def report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # A signal's exception reaches the caller. It also stays on the task it met, which nobody may await.
        if not isinstance(context.get("exception"), KeyboardInterrupt):
            loop.default_exception_handler(context)

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(report)
    return loop


def _in_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def _result(task: asyncio.Task[T]) -> T:
    return await task
