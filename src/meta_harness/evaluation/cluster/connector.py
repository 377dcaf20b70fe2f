"""The way to a Dask cluster, for commands that run no flow."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from meta_harness.core.config.search import ClusterConfig
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.evaluation.cluster.station import host_sandboxes

_LOCAL_SETTINGS: dict[str, Any] = {
    # Dask would set these, such as OMP_NUM_THREADS, in this process too, and slow the local model.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}


class Connector:
    """Connects, and starts a worker's task."""

    @contextmanager
    def connect(self, config: ClusterConfig) -> Iterator[Any]:
        """Yields a Dask client."""
        if not (find_spec("distributed") and find_spec("prefect_dask")):
            raise InputError(
                "[cluster] needs Dask. Run `pip install 'meta-harness-flows[dask]'`, or remove the table."
            )
        with ExitStack() as stack:
            address, options = config.scheduler, {"timeout": config.timeout_s, "set_as_default": False}
            try:
                if address == "local":
                    local = stack.enter_context(_local_cluster(config.local_workers))
                    address, options = local.scheduler_address, {**options, "security": local.security}
                else:
                    _check_tls(str(address))
                client = self.open_client(stack, str(address), options)
            except (OSError, RuntimeError, TypeError) as error:
                raise unreachable(config, error) from None
            yield client

    def open_client(self, stack: ExitStack, address: str, options: dict[str, Any]) -> Any:
        from distributed import Client

        client = Client(address, **options)
        stack.callback(client.close)
        return client

    def submit(self, client: Any, worker: str, ticket: str) -> Any:
        """Returns the task's Dask future."""
        return client.submit(host_sandboxes, ticket, workers=[worker], pure=False)


def unreachable(config: ClusterConfig, error: Exception) -> MetaHarnessError:
    return MetaHarnessError(
        f"The Dask scheduler `{config.scheduler}` cannot be used: {error}. "
        "Start it, check Dask's TLS settings, or remove [cluster] to evaluate on this machine."
    )


def _check_tls(address: str) -> None:
    """A client that finds this out by itself takes a minute to close."""
    from distributed import Security

    security = Security().get_connection_args("client")
    if address.startswith("tls://") and not security["ssl_context"]:
        raise InputError(
            f"{address} needs a certificate. Set DASK_DISTRIBUTED__COMM__TLS__CA_FILE and "
            "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT."
        )
    if address.startswith("tcp://") and security["require_encryption"]:
        raise InputError("Dask's settings require encryption, so [cluster] scheduler must begin with tls://.")


@contextmanager
def _local_cluster(workers: int) -> Iterator[Any]:
    import dask
    from distributed import LocalCluster

    with (
        dask.config.set(_LOCAL_SETTINGS),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            memory_limit=0,
            host="127.0.0.1",
            # Whoever can connect to Dask can run code, and that would include a proposer's sandbox.
            security=True,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster
