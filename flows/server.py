"""A Prefect server on an inherited socket. The argument `full` adds the UI and the scheduler.

It does not start without a login, `USER:PASSWORD` in `PREFECT_SERVER_API_AUTH_STRING`.
"""

import asyncio
import gc
import hmac
import os
import signal
import socket
import sys
from base64 import b64encode
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import Any

from meta_harness.store.login import COOKIE_S, VIEWER_COOKIE

App = Callable[[Any, Any, Any], Awaitable[None]]

# Both of Prefect's UIs keep their login under this key, and send it as `Authorization: Basic`.
_LOG_IN = """<!doctype html><title>Prefect</title><script>
localStorage.setItem("prefect-password", "{}");
const address = new URL(location);
address.searchParams.delete("token");
location.replace(address);
</script>"""


def main(listener: socket.socket, full: bool) -> None:
    port = listener.getsockname()[1]
    hosts = [f"{name}:{port}" for name in ("127.0.0.1", "localhost")]
    login = os.environ["PREFECT_SERVER_API_AUTH_STRING"]
    _configure(full)
    # Collecting would take a fifth of the start, and nearly all that is made by then stays.
    gc.disable()
    import uvicorn
    from filelock import FileLock
    from prefect.server.api import background_workers
    from prefect.server.api.server import create_app
    from prefect.server.database import provide_database_interface
    from prefect.settings import get_current_settings

    # Prefect has no setting for how often it polls its background task queue, and the default wastes CPU.
    pause = timedelta(seconds=1 if full else 10)
    slow_worker = partial(
        vars(background_workers)["Worker"], minimum_check_interval=pause, scheduling_resolution=pause
    )
    vars(background_workers)["Worker"] = slow_worker
    app = _guarded(create_app(ephemeral=not full, final=True), hosts, login)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2))
    # From here on, stop only between steps: a database that is half migrated would not open again.
    signal.signal(signal.SIGTERM, server.handle_exit)

    async def serve() -> None:
        with FileLock(get_current_settings().home / "meta-harness-migration.lock"):
            await provide_database_interface().create_db()
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()
        if not server.should_exit:
            await server.serve([listener])

    asyncio.new_event_loop().run_until_complete(serve())
    os._exit(0)


def _configure(full: bool) -> None:
    os.environ.update(
        PREFECT_UI_ENABLED=str(full),
        PREFECT_API_DATABASE_MIGRATE_ON_START="false",
        PREFECT_API_BLOCKS_REGISTER_ON_START=str(full),
        # Prefect would import every integration to see whether it can skip what is turned off.
        PREFECT_MEMOIZE_BLOCK_AUTO_REGISTRATION=str(full),
    )
    if full:
        os.environ.update(
            # Prefect would otherwise copy its UI into its own package, which may be read-only.
            PREFECT_UI_STATIC_DIRECTORY=os.path.join(os.environ["PREFECT_HOME"], "ui"),
            PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT="false",
        )


def _guarded(app: App, hosts: list[str], login: str) -> App:
    """Refuses other sites' pages, which Prefect would answer, and logs in a browser that brings `?token=`."""
    from starlette.datastructures import Headers, QueryParams
    from starlette.responses import HTMLResponse, PlainTextResponse

    password = login.partition(":")[2].encode()
    log_in = _LOG_IN.format(b64encode(login.encode()).decode())
    cookie_name, _, cookie = os.environ.get(VIEWER_COOKIE, "").partition("=")
    origins = [None, *(f"http://{host}" for host in hosts)]

    async def guard(scope: Any, receive: Any, send: Any) -> None:
        answer = app
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            if headers.get("host") not in hosts or headers.get("origin") not in origins:
                answer = PlainTextResponse(f"Only http://{hosts[0]} may use this server.", 403)
            elif scope["type"] == "http" and (token := QueryParams(scope["query_string"]).get("token")):
                if hmac.compare_digest(token.encode(), password):
                    private = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}
                    answer = HTMLResponse(log_in, headers=private)
                    if cookie:
                        # So the links from a run to the viewer work, and need no secret in them.
                        answer.set_cookie(cookie_name, cookie, COOKIE_S, httponly=True)
                else:
                    answer = PlainTextResponse("Wrong token. Open the link that `up` printed.", 401)
        await answer(scope, receive, send)

    return guard


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), full="full" in sys.argv[2:])
