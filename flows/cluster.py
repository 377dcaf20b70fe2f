"""Runs a flow's evaluations on Prefect's Dask task runner, as a task run for each candidate and worker."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from typing import Any
from urllib.parse import urlsplit

from prefect import Flow, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.settings import get_current_settings
from pydantic import BaseModel, SecretStr

from meta_harness.evaluation.cluster import Cluster, Launcher
from meta_harness.evaluation.cluster.actor import keep_sandbox
from meta_harness.flows.embedded import flush_reports
from meta_harness.models.endpoint import host_of, is_loopback

_FLUSH_S = 10


@task(name="sandboxes", task_run_name="sandboxes on {worker}", cache_policy=NO_CACHE, persist_result=False)
def sandboxes(worker: str, candidate: str) -> None:
    keep_sandbox(candidate)


@contextmanager
def spread(cluster: Cluster) -> Iterator[None]:
    """The workers' tasks belong to the current flow run, and end before it does."""
    earlier, cluster.launcher = cluster.launcher, _PrefectLauncher()
    try:
        yield
    finally:
        cluster.launcher = earlier
        cluster.close()


class _PrefectLauncher(Launcher):
    def __init__(self) -> None:
        # Prefect sends a worker the calling task's parameters, and the flow's function and its closure.
        # Both hold labels, so this is a context from before any task, with an empty flow.
        self._flow_context = copy_context()
        if run := FlowRunContext.get():
            empty = Flow(_nothing, name=run.flow.name if run.flow else None)
            self._flow_context.run(run.model_copy(update={"flow": empty}).__enter__)
        self._reporting: set[str] = set()

    def open_client(self, stack: ExitStack, address: str, options: dict[str, Any]) -> Any:
        from prefect_dask import DaskTaskRunner

        client = stack.enter_context(DaskTaskRunner(address=address, client_kwargs=options)).client
        stack.callback(self._flush_workers, client)
        return client

    def keep_sandbox(self, client: Any, worker: str, candidate: str) -> Any:
        if not self._flow_context.run(can_report, worker):
            return super().keep_sandbox(client, worker, candidate)
        self._reporting.add(worker)
        return self._flow_context.run(
            client.submit, sandboxes, worker, candidate, workers=[worker], pure=False
        )

    def _flush_workers(self, client: Any) -> None:
        """A worker that kept its connection would send the next flow's task runs to this flow's server."""
        if self._reporting:
            with suppress(OSError):
                workers = sorted(self._reporting)
                client.run(_flush_worker, workers=workers, on_error="ignore", callback_timeout=_FLUSH_S)


def _nothing() -> None:
    pass


async def _flush_worker() -> None:
    await asyncio.to_thread(flush_reports)


def can_report(worker: str) -> bool:
    """Whether a worker can be a Prefect task run: it is sent Prefect's settings, and calls its server.

    The only secret that may go with them is the password of a server on this machine, to a worker on it.
    """
    settings = get_current_settings()
    server = settings.api.url
    if not server or urlsplit(server).username or settings.client.custom_headers:
        return False
    if is_loopback(host_of(server)):
        others = settings.model_copy(update={"api": settings.api.model_copy(update={"auth_string": None})})
        return is_loopback(host_of(worker)) and not _holds_secret(others)
    return not _holds_secret(settings)


def _holds_secret(value: object) -> bool:
    if isinstance(value, SecretStr):
        # Prefect's defaults for its own database and queue are typed as secrets.
        return not value.get_secret_value().startswith(("sqlite", "memory://"))
    return isinstance(value, BaseModel) and any(_holds_secret(field) for _, field in value)
