"""The workers that a run has enlisted."""

import asyncio
import secrets
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from meta_harness.errors import MetaHarnessError, SandboxError
from meta_harness.evaluation.cluster import station
from meta_harness.evaluation.cluster.connector import Connector, unreachable
from meta_harness.evaluation.cluster.link import LostError
from meta_harness.evaluation.cluster.worker import RemoteWorker

if TYPE_CHECKING:
    from meta_harness.evaluation.trial import Runner

_POLL_S = 0.1
_FINISH_S = 5


class Cluster:
    """Connects when it is first asked for workers, and again if it is asked after `close`."""

    def __init__(self, run: "Runner") -> None:
        self.connector = Connector()
        self.workers: dict[str, RemoteWorker] = {}
        """By address."""
        self.trials = run.task.config.cluster.trials or run.task.domain.concurrency
        """How many run at once, over all workers."""
        self._run = run
        self._config = run.task.config.cluster
        self._stack = ExitStack()
        self._client: Any = None
        self._tasks: dict[str, Any] = {}

    async def muster(self) -> list[RemoteWorker]:
        """All that answer now, those that have joined or come back included. Raises if one is unfit."""
        kind = self._run.runtime.sandbox.name
        if self._client is None:
            self._client = self._stack.enter_context(self.connector.connect(self._config))
        await asyncio.gather(*(w.link.ask("ping") for w in self.workers.values()), return_exceptions=True)
        known = {address for address, worker in self.workers.items() if worker.alive}
        new = sorted(await self._addresses() - known)
        results = await asyncio.gather(*(self._enlist(each, kind) for each in new), return_exceptions=True)
        for address, result in zip(new, results, strict=True):
            if isinstance(result, OSError | LostError):
                self._run.observer.note(
                    f"Worker {address} is left out: {str(result) or 'it did not answer'}."
                )
            elif result:
                raise result
        alive = [worker for worker in self.workers.values() if worker.alive]
        if len(alive) > len(known):
            self._run.observer.note(f"Cluster: {len(alive)} worker(s) at {self._config.scheduler}")
        return alive

    async def close(self) -> None:
        workers, self.workers = list(self.workers.values()), {}
        tasks = [self._tasks[worker.address] for worker in workers if worker.alive]
        try:
            await asyncio.gather(*(worker.link.close() for worker in workers))
            deadline = time.monotonic() + _FINISH_S
            while time.monotonic() < deadline and not all(task.done() for task in tasks):
                await asyncio.sleep(_POLL_S)
        finally:
            self._tasks.clear()
            self._client = None
            self._stack.close()

    async def _addresses(self) -> set[str]:
        """Gives a cluster with no worker a while to start one."""
        timeout_s = self._config.timeout_s
        deadline = time.monotonic() + timeout_s
        while True:
            try:
                found = set(await asyncio.to_thread(self._client.nthreads, callback_timeout=timeout_s))
            except (OSError, RuntimeError, AttributeError) as error:
                raise unreachable(self._config, error) from None
            if found or time.monotonic() > deadline:
                return found
            await asyncio.sleep(_POLL_S)

    async def _enlist(self, address: str, kind: str) -> None:
        await self._check_version(address)
        ticket = f"meta-harness-{secrets.token_hex(16)}"
        await self._call(address, station.expect, ticket)
        task = self._tasks[address] = self.connector.submit(self._client, address, ticket)
        worker = RemoteWorker(address, self.trials, await self._connect(address, ticket, task))
        worker.link.watch(self._config.timeout_s)
        # With `auto`, workers could choose differently, and a score would depend on where it was made.
        settings = self._run.runtime.config.model_dump() | {"kind": kind}
        paths = str(self._run.runtime.owner), [str(path) for path in self._run.runtime.hidden]
        try:
            if obstacle := await worker.link.ask("prepare", settings, *paths):
                raise SandboxError(
                    f"Worker {address} cannot give the `{kind}` sandbox that this machine uses: {obstacle}. "
                    "Mend or retire that worker, or set a [sandbox] kind that every machine has."
                )
        except BaseException:
            await worker.link.close()
            raise
        self.workers[address] = worker
        worker.link.ended.add_done_callback(lambda ended: self._report_loss(worker, ended.result()))

    async def _check_version(self, address: str) -> None:
        try:
            theirs = await self._call(address, station.fingerprint)
        except (ImportError, AttributeError) as error:
            theirs = f"no meta-harness that can be used ({error})"
        if theirs != station.fingerprint():
            raise MetaHarnessError(
                f"Worker {address} has {theirs}, and this machine has {station.fingerprint()}. "
                "Install the same on both, and restart the worker."
            )

    async def _call(self, address: str, function: Any, *arguments: Any) -> Any:
        options = {"workers": [address], "callback_timeout": self._config.timeout_s}
        return (await asyncio.to_thread(self._client.run, function, *arguments, **options))[address]

    async def _connect(self, address: str, ticket: str, task: Any) -> Any:
        """A connection to the worker's own port, once its task has taken it over."""
        from distributed.comm import connect

        security = self._client.security.get_connection_args("client")
        comm = await connect(address, self._config.timeout_s, deserialize=False, **security)
        ready = None
        try:
            await comm.write({"op": ticket, "reply": False})
            ready = asyncio.create_task(comm.read())
            async with asyncio.timeout(station.START_TIMEOUT_S):
                while not (await asyncio.wait([ready], timeout=_POLL_S))[0]:
                    if task.done():
                        raise LostError(f"its task could not start ({_failure(task)})")
            ready.result()
        except BaseException:
            if ready:
                ready.cancel()
            comm.abort()
            raise
        return comm

    def _report_loss(self, worker: RemoteWorker, reason: str) -> None:
        if self.workers.get(worker.address) is worker:
            self._run.observer.note(
                f"Worker {worker.address} is lost after {worker.trials:,} trials: {reason.rstrip('.')}. "
                "Its samples go to the others."
            )


def _failure(task: Any) -> str:
    try:
        return repr(task.result())
    except Exception as error:
        return repr(error)
