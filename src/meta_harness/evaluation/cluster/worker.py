"""The coordinator's end of a worker, and of each harness session on it."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Self

from meta_harness.errors import InputError, RequestError
from meta_harness.evaluation.cluster.link import ClusterLink, LostError
from meta_harness.records import Candidate, Outcome, SolveLimits, Step
from meta_harness.runtime.execution import Host

_numbers = itertools.count()


class RemoteWorker:
    """Answers what its sessions ask, for as long as their trials last."""

    def __init__(self, address: str, concurrency: int, comm: Any) -> None:
        self.address, self._concurrency = address, concurrency
        self.link = ClusterLink(comm, self)
        self.sessions: dict[int, RemoteSession] = {}
        self.trials = 0
        """How many it has finished."""

    @property
    def alive(self) -> bool:
        return not self.link.ended.done()

    def session(self, candidate: Candidate, task: Mapping[str, Any]) -> "RemoteSession":
        return RemoteSession(self, candidate.source, task, self._concurrency)

    def record(self, session: int, number: int, step: list[Any]) -> None:
        if host := self._host(session, number):
            host.record(Step(*step))

    def restart(self, session: int, number: int) -> None:
        if host := self._host(session, number):
            host.restart()

    async def call(self, session: int, number: int, service: str, arguments: dict[str, Any]) -> Any:
        host = self._host(session, number)
        if host is None:
            return "refused", ["The trial is over."]
        errors = self.sessions[session].errors
        try:
            return "done", await host.call(service, arguments)
        except RequestError as error:
            return "refused", [str(error), error.kind]
        except Exception as error:
            # Only its number travels, since a provider's message is none of the worker's business.
            errors[key := next(_numbers)] = error
            return "raised", key

    def _host(self, session: int, number: int) -> Host | None:
        return self.sessions[session].hosts.get(number) if session in self.sessions else None


class RemoteSession:
    """As HarnessSession, but a fault of the worker or of its sandbox raises LostError."""

    def __init__(self, worker: RemoteWorker, source: str, task: Mapping[str, Any], concurrency: int) -> None:
        self.hosts: dict[int, Host] = {}
        self.errors: dict[int, Exception] = {}
        self._worker = worker
        self._number = next(_numbers)
        self._opening = source, dict(task), concurrency
        self._teachers: dict[int, int] = {}

    async def __aenter__(self) -> Self:
        self._worker.sessions[self._number] = self
        try:
            await self._worker.link.ask("open", self._number, *self._opening)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        del self._worker.sessions[self._number]
        with suppress(LostError):
            await self._worker.link.ask("close", self._number)

    async def load(self, host: Host) -> Outcome:
        return await self._teach("load", host)

    async def learn(self, examples: Iterable[Mapping[str, Any]], host: Host) -> Outcome:
        return await self._teach("learn", host, examples=list(examples))

    async def freeze(self, host: Host) -> Outcome:
        return await self._teach("freeze", host)

    async def solve(self, query: Any, host: Host, seed: int = 0, terms: SolveLimits | None = None) -> Outcome:
        if terms:
            raise InputError("This domain times its own trials, so they cannot be spread. Remove [cluster].")
        self.hosts[number := next(_numbers)] = host
        try:
            return await self._work(number, "solve", {"query": query, "seed": seed})
        finally:
            del self.hosts[number]

    async def _teach(self, method: str, host: Host, **options: Any) -> Outcome:
        """Keeps the host, which a sandbox that restarts uses again."""
        number = self._teachers.setdefault(id(host), next(_numbers))
        self.hosts[number] = host
        return await self._work(number, method, options)

    async def _work(self, host: int, method: str, options: dict[str, Any]) -> Outcome:
        kind, value = await self._worker.link.ask("work", self._number, host, method, options)
        if kind == "raised":
            raise self.errors[value]
        return Outcome(**value)
