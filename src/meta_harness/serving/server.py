"""The server of `serve`: puts its parts together, starts it and stops it."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from meta_harness.core.observer import Observer
from meta_harness.errors import MetaHarnessError
from meta_harness.evaluation.project import Project
from meta_harness.models.gateway import Gateway
from meta_harness.release import live, require_servable
from meta_harness.release.handover import registered_server
from meta_harness.remote.sharing import following
from meta_harness.serving.access import Access
from meta_harness.serving.api import Api
from meta_harness.serving.budget import RollingBudget
from meta_harness.serving.release_pool import Predictor, ReleasePool
from meta_harness.serving.request_log import RequestLog
from meta_harness.serving.upkeep import keep_tidy
from meta_harness.store.ledger import Ledger
from meta_harness.store.login import viewer_link
from meta_harness.store.releases import Release
from meta_harness.store.tables import Store
from meta_harness.viewer.location import listed_viewer
from meta_harness.viewer.server import MAX_ADDRESS_BYTES, Viewer

_FINISH_S = 10.0


@asynccontextmanager
async def serving(
    workspace: Project,
    host: str = "127.0.0.1",
    port: int = 0,
    observer: Observer | None = None,
    *,
    viewer_only: bool = False,
) -> AsyncIterator[str]:
    """Yields the server's URL. On leaving, requests under way may finish, and all are recorded.

    With `viewer_only`, no release is started, so it needs no model, sandbox or environment.
    """
    config, layout, notes = workspace.config.serve, workspace.layout, observer or Observer()
    access, store = Access(config, host, layout), Store(layout.store)
    layout.ensure()
    store.create()
    async with AsyncExitStack() as stack:
        stack.enter_context(following(workspace, notes, sending=not viewer_only))
        ledger = stack.enter_context(Ledger(layout.ledger))
        budget, log = RollingBudget(config, ledger), RequestLog(store, ledger, notes)
        stack.push_async_callback(log.flush)

        def start(release: Release) -> Predictor:
            return Predictor(workspace, release, Gateway(ledger, budget))

        pool = ReleasePool(workspace, start, notes)
        stack.push_async_callback(pool.close)
        if not viewer_only:
            report = stack.enter_context(registered_server(layout))
            for background in (
                pool.follow(report),
                log.keep_writing(),
                keep_tidy(layout, config.retention_days, notes),
            ):
                stack.callback(asyncio.create_task(background).cancel)
        api = Api(workspace, access, pool, log, notes)
        app = web.Application(middlewares=[api.guard], client_max_size=config.max_body_bytes)
        app.add_routes([*([] if viewer_only else api.routes()), *Viewer(workspace.root).routes()])
        runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=_FINISH_S, max_line_size=MAX_ADDRESS_BYTES
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise MetaHarnessError(
                f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or --host."
            ) from None
        url = f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
        with listed_viewer(layout, url):
            yield url


async def serve(
    workspace: Project, host: str, port: int, observer: Observer, *, viewer_only: bool = False
) -> None:
    """Serves until a signal asks it to stop."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(workspace, host, port, observer, viewer_only=viewer_only) as url:
        observer.note(
            f"Serving {workspace.root.name} at {viewer_link(url, workspace.layout, workspace.config.serve)}"
        )
        try:
            if not (viewer_only or live(workspace)):
                require_servable(workspace)
        except MetaHarnessError as error:
            observer.note(f"Only the viewer works here. {error}")
        await stop.wait()
