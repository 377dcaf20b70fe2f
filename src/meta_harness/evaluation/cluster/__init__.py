"""A runtime whose sandboxes are on the workers of a Dask cluster.

On each worker a candidate is a Dask actor, which the tasks `train` and `solve` are run on. The coordinator,
which holds the workspace, collects the harness's requests from the actor and answers them as it would
locally. So keys, labels, the call cache, the budget and the provider's limit never leave it.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from meta_harness.core.config.search import ClusterConfig
from meta_harness.core.observer import Observer
from meta_harness.errors import (
    InputError,
    MetaHarnessError,
)
from meta_harness.evaluation.cluster.actor import POLL_S, keep_sandbox
from meta_harness.evaluation.cluster.session import ClusterSession
from meta_harness.records import Candidate
from meta_harness.runtime import Runtime

_LOCAL_SETTINGS: dict[str, Any] = {
    # Dask would set these, such as OMP_NUM_THREADS, in this process too, and slow the local model.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}


class Launcher:
    """Opens the client, and submits the long task of each worker. A flow has Prefect do both."""

    def open_client(self, stack: ExitStack, address: str, options: dict[str, Any]) -> Any:
        from distributed import Client

        client = Client(address, **options)
        stack.callback(client.close)
        return client

    def keep_sandbox(self, client: Any, worker: str, candidate: str) -> Any:
        return client.submit(keep_sandbox, candidate, workers=[worker], pure=False)


class Cluster(Runtime):
    """Connects when a session first needs it, and again after `close`."""

    def __init__(self, config: ClusterConfig, local: Runtime, trials: int, observer: Observer) -> None:
        """`trials` is how many run at once, over all workers, unless the settings say."""
        self.concurrency = config.trials or trials
        super().__init__(local.config, local.owner, local.hidden, self.concurrency, observer, local.app)
        self.settings, self.local, self.observer = config, local, observer
        self.launcher = Launcher()
        self.client: Any = None
        self.solved: Counter[str] = Counter()
        """How many samples each worker has finished, by address."""
        self._stack = ExitStack()

    def session(self, candidate: Candidate, task: Mapping[str, Any]) -> ClusterSession:  # type: ignore[override]
        # With `auto`, workers could choose differently, and a score would depend on where it was made.
        config = self.config.model_copy(update={"kind": self.local.sandbox.name})
        runtime = Runtime(config, self.owner, self.hidden, self.concurrency, Observer(), self.app)
        return ClusterSession(self, runtime, candidate, task)

    def close(self) -> None:
        self.client = None
        self._stack.close()

    async def call(self, function: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any) -> Any:
        """Calls Dask on the client's own event loop, where its methods are asynchronous."""

        async def there() -> Any:
            with self.client.as_current():
                return await function(*arguments, **options)

        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(there(), self.client.loop.asyncio_loop)
        )

    async def addresses(self) -> list[str]:
        """Of the workers. Gives a cluster with none a while to start one."""
        timeout_s = self.settings.timeout_s
        try:
            self.client = self.client or self._connect()
            deadline = time.monotonic() + timeout_s
            while True:
                found = await self.call(self.client.nthreads, callback_timeout=timeout_s)
                if found or time.monotonic() > deadline:
                    return sorted(found)
                await asyncio.sleep(POLL_S)
        except (OSError, RuntimeError, TypeError, AttributeError) as error:
            raise MetaHarnessError(
                f"The Dask scheduler `{self.settings.scheduler}` cannot be used: {error}. "
                "Start it, check Dask's TLS settings, or remove [cluster] to evaluate on this machine."
            ) from None

    def _connect(self) -> Any:
        if not (find_spec("distributed") and find_spec("prefect_dask")):
            raise InputError(
                "[cluster] needs Dask. Run `pip install 'meta-harness-flows[dask]'`, or remove the table."
            )
        address = str(self.settings.scheduler)
        options = {"timeout": self.settings.timeout_s, "set_as_default": False, "direct_to_workers": True}
        if address == "local":
            local = _local_cluster(self._stack, self.settings.local_workers)
            address, options["security"] = local.scheduler_address, local.security
        else:
            _check_tls(address)
        return self.launcher.open_client(self._stack, address, options)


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


def _local_cluster(stack: ExitStack, workers: int) -> Any:
    import dask
    from distributed import LocalCluster

    stack.enter_context(dask.config.set(_LOCAL_SETTINGS))
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit=0,
        host="127.0.0.1",
        # Whoever can connect to Dask can run code, and that would include a proposer's sandbox.
        security=True,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )
    return stack.enter_context(cluster)
