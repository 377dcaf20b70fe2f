"""The viewer on loopback, in a thread of its own."""

import asyncio
import threading
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from aiohttp import web

from meta_harness.viewer.server import Viewer


@contextmanager
def serving(root):
    """Yields the address, without a closing slash."""
    application = web.Application()
    application.add_routes(Viewer(root).routes())
    runner, loop = web.AppRunner(application), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def wait(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    try:
        wait(runner.setup())
        wait(web.TCPSite(runner, "127.0.0.1", 0).start())
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        wait(runner.cleanup())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def markup(place):
    """Text that would add an element and run a script in a page that failed to escape it."""
    return f"</pre></title>\"'><img class=injected src=x onerror=alert(1)><script>alert(1)</script>{place}"


def get(url):
    """The status and the text of the reply."""
    try:
        with build_opener(ProxyHandler({})).open(url) as reply:
            return reply.status, reply.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()
