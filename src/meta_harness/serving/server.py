"""Puts the server together, and takes it apart in order."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from meta_harness import viewer
from meta_harness.core.observer import Observer
from meta_harness.errors import MetaHarnessError
from meta_harness.evaluation.project import Project
from meta_harness.models.gateway import Gateway
from meta_harness.release import live, require_servable
from meta_harness.release.standby import enlisted
from meta_harness.serving.access import Access
from meta_harness.serving.api import Api
from meta_harness.serving.predictor import Predictor
from meta_harness.serving.release_pool import ReleasePool
from meta_harness.serving.request_log import RequestLog
from meta_harness.serving.spend import RollingBudget
from meta_harness.store.ledger import Ledger
from meta_harness.store.login import viewer_link
from meta_harness.store.releases import Release
from meta_harness.store.tables import Store

_FINISH_S = 10.0


@asynccontextmanager
async def serving(
    workspace: Project, host: str = "127.0.0.1", port: int = 0, observer: Observer | None = None
) -> AsyncIterator[str]:
    """Yields the server's URL. On leaving, requests under way may finish, and all are recorded."""
    config, layout, notes = workspace.config.serve, workspace.layout, observer or Observer()
    access, store = Access(config, host, layout), Store(layout.store)
    layout.ensure()
    store.create()
    async with AsyncExitStack() as stack:
        ledger = stack.enter_context(Ledger(layout.ledger))
        budget, log = RollingBudget(config, ledger), RequestLog(store, ledger, notes)
        stack.push_async_callback(log.flush)

        def start(release: Release) -> Predictor:
            return Predictor(workspace, release, Gateway(ledger, budget))

        pool = ReleasePool(workspace, start, notes)
        stack.push_async_callback(pool.close)
        for chore in (pool.follow(stack.enter_context(enlisted(layout))), log.keep_writing()):
            stack.callback(asyncio.create_task(chore).cancel)
        api = Api(workspace, access, pool, log)
        app = web.Application(middlewares=[api.guard], client_max_size=config.max_body_bytes)
        app.add_routes([*api.routes(), *viewer.routes(workspace.root)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=_FINISH_S)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise MetaHarnessError(
                f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or --host."
            ) from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"


async def serve(workspace: Project, host: str, port: int, observer: Observer) -> None:
    """Serves until a signal asks it to stop."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(workspace, host, port, observer) as url:
        observer.note(
            f"Serving {workspace.root.name} at {viewer_link(url, workspace.layout, workspace.config.serve)}"
        )
        try:
            if not live(workspace):
                require_servable(workspace)
        except MetaHarnessError as error:
            observer.note(f"Only the viewer works here. {error}")
        await stop.wait()
