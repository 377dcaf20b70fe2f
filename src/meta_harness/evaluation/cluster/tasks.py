"""Small tools for the asyncio tasks and queues on both sides."""

import asyncio
import math
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def drain(queue: asyncio.Queue[T], most: float = math.inf) -> list[T]:
    return [queue.get_nowait() for _ in range(int(min(queue.qsize(), most)))]


def spawn(tasks: set[asyncio.Task[T]], work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """The task is in `tasks` while it runs. Its exception is not logged, as losses are noted already."""

    def done(task: asyncio.Task[T]) -> None:
        tasks.discard(task)
        if not task.cancelled():
            task.exception()

    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(done)
    return task


async def cancel(tasks: set[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
