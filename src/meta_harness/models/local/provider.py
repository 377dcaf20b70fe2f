"""The `local` provider: queues calls on the event loop and runs them in batches on threads."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import psutil

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import ProviderRefusedError, RequestError
from meta_harness.models.base import ModelReply, ModelRequest
from meta_harness.models.local.install import install

if TYPE_CHECKING:
    from meta_harness.models.local.engine import Engine, Job

MAX_WORKERS = 8
MAX_BATCH_TOKENS = 2048


class LocalProvider:
    """Loads its model at the first call, so a run answered wholly from the cache never does."""

    def __init__(self, config: ModelConfig) -> None:
        self._name = config.name
        self._temperature = _temperature(config)
        self._workers = min(psutil.cpu_count() or 1, config.concurrency, MAX_WORKERS)
        self._threads = ThreadPoolExecutor(self._workers, "local-model")
        self._engine: Engine | None = None
        self._loading = asyncio.Lock()
        self._waiting: dict[Job, asyncio.Future[ModelReply]] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._free_workers = asyncio.Semaphore(self._workers)

    async def prepare(self) -> None:
        """Downloads and converts the model unless that is already done. Does not load it."""
        await asyncio.to_thread(install, self._name)

    async def complete(self, request: ModelRequest) -> ModelReply:
        if request.tools or any(m["role"] == "tool" or m.get("tool_calls") for m in request.messages):
            raise RequestError("The local model has no tools. Call it without them.")
        async with self._loading:
            engine = self._engine = self._engine or await asyncio.to_thread(self._load)
        job = await asyncio.to_thread(engine.plan, request)
        reply: asyncio.Future[ModelReply] = asyncio.get_running_loop().create_future()
        self._waiting[job] = reply
        task = asyncio.create_task(self._run_next_batch(engine))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            return await reply
        finally:
            job.abandoned = True
            self._waiting.pop(job, None)

    async def close(self) -> None:
        await asyncio.gather(*self._running)
        self._threads.shutdown()
        self._engine = None

    def _load(self) -> "Engine":
        from meta_harness.models.local.engine import Engine

        folder = install(self._name)
        try:
            return Engine(folder, self._workers, self._temperature)
        except Exception as error:  # `tokenizers` reports a damaged file as a bare Exception.
            raise ProviderRefusedError(
                f"Cannot load the model in {folder}: {error}. Delete that folder to have it rebuilt."
            ) from error

    async def _run_next_batch(self, engine: "Engine") -> None:
        async with self._free_workers:
            if not (batch := self._take_batch()):
                return
            try:
                replies = await asyncio.get_running_loop().run_in_executor(
                    self._threads, engine.run, list(batch)
                )
            except Exception as error:
                for future in batch.values():
                    if not future.done():
                        future.set_exception(error)
                return
            for future, reply in zip(batch.values(), replies, strict=True):
                if not future.done():
                    future.set_result(reply)

    def _take_batch(self) -> "dict[Job, asyncio.Future[ModelReply]]":
        """The oldest waiting call, with others of its shape."""
        if not self._waiting:
            return {}
        shape = next(iter(self._waiting)).shape
        size = max(1, MAX_BATCH_TOKENS // (len(shape.prefix) + shape.length))
        jobs = [job for job in self._waiting if job.shape == shape][:size]
        return {job: self._waiting.pop(job) for job in jobs}


def _temperature(config: ModelConfig) -> float:
    if unknown := sorted(config.settings.keys() - {"temperature"}):
        raise ProviderRefusedError(
            f"The local provider's only setting is temperature. Remove {', '.join(unknown)} from "
            "model.settings."
        )
    value = config.settings.get("temperature", 0)
    if type(value) not in (int, float) or not 0 <= value <= 2:
        raise ProviderRefusedError(f"model.settings.temperature is {value!r}. Give a number from 0 to 2.")
    return float(value)
