"""The Prefect server that flows report to: one that the user chose, the workspace's `up`, or our own."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import prefect.context
from prefect.client.orchestration import get_client
from prefect.context import SettingsContext, get_settings_context
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import Profile, Settings, get_current_settings, temporary_settings
from prefect.settings.base import PrefectBaseSettings
from prefect.settings.sources import (
    FilteredDotEnvSettingsSource,
    ProfileSettingsTomlLoader,
    TomlConfigSettingsSourceBase,
)

from meta_harness.errors import MetaHarnessError
from meta_harness.flows.server_process import EmbeddedServer
from meta_harness.flows.up import bypass_proxies, running_api
from meta_harness.store.layout import Layout
from meta_harness.store.login import USER, password

_FLUSH_S = 10

_ignoring_files: ContextVar[bool] = ContextVar("ignoring_files", default=False)
_all_sources = vars(PrefectBaseSettings)["settings_customise_sources"].__func__


def _sources(cls: type, /, *arguments: Any, **options: Any) -> tuple[Any, ...]:
    """Prefect has no switch for its settings files, and reads them again whenever a setting changes.

    The user's own flows in this process still get them all.
    """
    sources: tuple[Any, ...] = _all_sources(cls, *arguments, **options)
    # The sources are emptied, since leaving one out causes a warning.
    for source in sources if _ignoring_files.get() else ():
        if isinstance(source, FilteredDotEnvSettingsSource):
            source.env_vars = {}
        elif isinstance(source, TomlConfigSettingsSourceBase):
            source.toml_data = {}
        elif isinstance(source, ProfileSettingsTomlLoader) and not os.environ.get("PREFECT_PROFILE"):
            source.profile_settings = {}
    return sources


PrefectBaseSettings.settings_customise_sources = classmethod(_sources)  # type: ignore[method-assign, assignment]


@contextmanager
def existing_server(layout: Layout) -> Iterator[str | None]:
    """Points Prefect at the server that the user chose, or else at the workspace's `up`. Yields its URL.

    A user chooses one by environment variables, `PREFECT_PROFILE` or settings in code. The active profile,
    `.env`, `prefect.toml` and `pyproject.toml` are not read, since they may be meant for other projects.
    """
    if _chosen_in_code():
        yield get_current_settings().api.url
        return
    with ExitStack() as stack:
        stack.callback(_ignoring_files.reset, _ignoring_files.set(True))
        stack.enter_context(SettingsContext(profile=Profile(name="meta-harness"), settings=Settings()))
        # Prefect keeps one queue of events in a process, which stays connected to the first server it used.
        flush_reports()
        stack.callback(flush_reports)
        chosen, own = get_current_settings().api.url, running_api(layout)
        if own and chosen in (None, "", own):
            stack.enter_context(_logged_in(own, password(layout)))
        yield chosen or own


@contextmanager
def prefect_server(layout: Layout) -> Iterator[Future[None]]:
    """Yields at once. The future is done when flows can run, or holds the reason why they cannot."""
    with existing_server(layout) as existing:
        if existing:
            _check(existing)
            ready: Future[None] = Future()
            ready.set_result(None)
            yield ready
        else:
            server = EmbeddedServer.shared(get_current_settings().home)
            with _logged_in(server.url, server.password):
                yield server.ready


def flush_reports() -> None:
    """Sends the events and logs that this process has queued, and closes their connections."""
    # In a thread, since on one that runs an event loop these would only return something to await.
    for worker in EventsWorker, APILogWorker:
        thread = threading.Thread(target=worker.drain_all, args=[_FLUSH_S], daemon=True)
        thread.start()
        thread.join()


def _chosen_in_code() -> bool:
    """Whether the caller is within `use_profile` or `temporary_settings` for a server."""
    now, at_import = get_settings_context(), prefect.context.GLOBAL_SETTINGS_CONTEXT
    url = now.settings.api.url
    return bool(url) and (
        now.profile is not at_import.profile or url not in (at_import.settings.api.url, Settings().api.url)
    )


@contextmanager
def _logged_in(url: str, secret: str) -> Iterator[None]:
    bypass_proxies()
    with temporary_settings({"api.url": url, "api.auth_string": f"{USER}:{secret}", "api.key": None}):
        yield


def _check(url: str) -> None:
    try:
        with get_client(sync_client=True) as client:
            # The health check needs no login, so it would pass a server that refuses every report.
            client.read_flows(limit=1)
    except Exception as error:
        raise MetaHarnessError(
            f"The Prefect server at {url} does not answer ({error}). Start it, and set "
            "PREFECT_API_AUTH_STRING or PREFECT_API_KEY if it needs one. "
            "With PREFECT_API_URL and PREFECT_PROFILE unset, an embedded server is used."
        ) from None
