"""A Prefect server for one command, where none is configured. It starts while the command works."""

import os
import secrets
import socket
import tempfile
import threading
import urllib.request
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import IO, Any

from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)

from meta_harness.config import load_config
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.flows import lifeline
from meta_harness.flows.service import bypass_proxies, running_api
from meta_harness.store.layout import Layout
from meta_harness.store.login import USER, read_password

_START_TIMEOUT_S = 300


@contextmanager
def existing_server(layout: Layout) -> Iterator[str | None]:
    """Points Prefect at the configured server, or else at the workspace's `up`. Yields its URL, if any."""
    configured = get_current_settings().api.url
    if not configured:
        bypass_proxies()
    own = running_api(layout)
    url = configured or own
    settings: dict[Any, str] = {PREFECT_API_URL: url} if url else {}
    if own and url == own and (password := read_password(layout)):
        settings[PREFECT_API_AUTH_STRING] = f"{USER}:{password}"
    with temporary_settings(settings):
        yield url


@contextmanager
def prefect_server(layout: Layout) -> Iterator[Future[None]]:
    """Yields at once. The future is done when flows can run, or holds the reason why they cannot."""
    ready: Future[None] = Future()
    with existing_server(layout) as existing:
        if existing:
            _check(existing)
            ready.set_result(None)
            yield ready
            return
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryFile() as log:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        descriptor = listener.fileno()
        env = dict(os.environ)
        settings: dict[Any, str] = {PREFECT_API_URL: url}
        if _needs_login(layout):
            login = f"{USER}:{secrets.token_hex(24)}"
            env["PREFECT_SERVER_API_AUTH_STRING"] = settings[PREFECT_API_AUTH_STRING] = login
        process = lifeline.start(
            "meta_harness.flows.server", descriptor, pass_fds=[descriptor], stdout=log, stderr=log, env=env
        )
        listener.close()
        threading.Thread(target=_await_health, args=(url, log, ready), daemon=True).start()
        with process, temporary_settings(settings):
            try:
                yield ready
            finally:
                EventsWorker.drain_all(timeout=10)
                APILogWorker.drain_all(timeout=10)


def _needs_login(layout: Layout) -> bool:
    """A `command` proposer can reach the server, whose database holds past runs and outlives this one.

    With any other there is none, since a login would keep a cluster's workers from reporting.
    """
    with suppress(InputError):
        return load_config(layout.root).proposer.kind == "command"
    return False


def _await_health(url: str, log: IO[bytes], ready: Future[None]) -> None:
    # The socket listens already, so the request is answered when the server is up, or dies with it.
    try:
        urllib.request.urlopen(f"{url}/health", timeout=_START_TIMEOUT_S).close()
    except OSError as error:
        output = "" if log.closed else os.pread(log.fileno(), 100_000, 0)[-2000:].decode(errors="replace")
        advice = "Set PREFECT_HOME to an empty folder, or PREFECT_API_URL to a server."
        ready.set_exception(
            MetaHarnessError(f"The embedded Prefect server did not start ({error}). {advice}\n{output}")
        )
    else:
        ready.set_result(None)


def _check(url: str) -> None:
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise MetaHarnessError(
                f"The Prefect server at {url} does not answer ({error}). "
                "Start it, or unset PREFECT_API_URL to use an embedded one."
            )
