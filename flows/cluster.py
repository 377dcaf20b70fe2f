"""Spreads a flow's evaluations through Prefect's task runner for Dask: one task for each worker."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from typing import Any
from urllib.parse import urlsplit

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.settings import get_current_settings
from pydantic import BaseModel, SecretStr

from meta_harness.cluster.connector import Connector
from meta_harness.cluster.pool import Cluster
from meta_harness.cluster.station import host_sandboxes
from meta_harness.evaluation.run import Run
from meta_harness.models.endpoint import host_of, is_loopback


@task(name="sandboxes", task_run_name="sandboxes on {worker}", cache_policy=NO_CACHE, persist_result=False)
def sandboxes(worker: str, ticket: str) -> None:
    host_sandboxes(ticket)


@contextmanager
def spread(run: Run, cluster: Cluster) -> Iterator[None]:
    """The workers' tasks belong to the current flow run, and end before it does."""
    earlier, cluster.connector = cluster.connector, _PrefectConnector()
    try:
        yield
    finally:
        cluster.connector = earlier
        run.wait(cluster.close())


class _PrefectConnector(Connector):
    def __init__(self) -> None:
        # Prefect sends a worker the parameters of the calling task, which hold the run and all its labels.
        self._flow_context = copy_context()

    def open_client(self, stack: ExitStack, address: str, options: dict[str, Any]) -> Any:
        from prefect_dask import DaskTaskRunner

        return stack.enter_context(DaskTaskRunner(address=address, client_kwargs=options)).client

    def submit(self, client: Any, worker: str, ticket: str) -> Any:
        if not self._flow_context.run(can_report, worker):
            return super().submit(client, worker, ticket)
        return self._flow_context.run(client.submit, sandboxes, worker, ticket, workers=[worker], pure=False)


def can_report(worker: str) -> bool:
    """Whether a worker can be a Prefect task run: it is sent Prefect's settings, and calls its server."""
    settings = get_current_settings()
    if _holds_secret(settings) or settings.client.custom_headers or not settings.api.url:
        return False
    server = settings.api.url
    return not urlsplit(server).username and (
        not is_loopback(host_of(server)) or is_loopback(host_of(worker))
    )


def _holds_secret(value: object) -> bool:
    if isinstance(value, SecretStr):
        # Prefect's defaults for its own database and queue are typed as secrets.
        return not value.get_secret_value().startswith(("sqlite", "memory://"))
    return isinstance(value, BaseModel) and any(_holds_secret(field) for _, field in value)
