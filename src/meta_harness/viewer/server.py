"""The viewer's HTTP handlers."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import orjson
from aiohttp import web

from meta_harness.analysis.lookup import NotFoundError
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.viewer import pages, traces
from meta_harness.viewer.pages import RankingCache, Reader, reading
from meta_harness.viewer.paging import Query
from meta_harness.viewer.rendering import address, body, document, policy, render
from meta_harness.viewer.site import PAGES

_HTML, _JSON = "text/html", "application/json"
_Answer = Callable[[Reader, Query], str]


class Viewer:
    """Works in two threads of its own, so as to hold up neither the event loop nor its default executor."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._cache = RankingCache()
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="viewer")

    def routes(self) -> list[web.RouteDef]:
        """The pages and `/api/trace`, all GET. They check no token, Host or Origin: the application must."""
        answers: list[tuple[str, _Answer, str]] = [
            *((address(name)[1:], partial(_page, name), _HTML) for name in PAGES),
            ("/live", _live, _HTML),
            ("/api/trace", _trace, _JSON),
        ]
        return [web.get(path, partial(self._handle, answer, kind)) for path, answer, kind in answers]

    async def _handle(self, answer: _Answer, kind: str, request: web.Request) -> web.Response:
        work = partial(self._answer, answer, kind, request.query)
        status, text = await asyncio.get_running_loop().run_in_executor(self._threads, work)
        headers = {
            "Content-Security-Policy": policy(served=True),
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "no-referrer",
            "Cache-Control": "no-store",
        }
        return web.Response(text=text, status=status, content_type=kind, headers=headers)

    def _answer(self, answer: _Answer, kind: str, query: Query) -> tuple[int, str]:
        # Until the workspace is open, a fault is not the request's.
        input_status = 500
        try:
            with reading(self._root, self._cache) as reader:
                input_status = 400
                return 200, answer(reader, query)
        except NotFoundError as error:
            status, message = 404, str(error)
        except MetaHarnessError as error:
            status, message = input_status if isinstance(error, InputError) else 500, str(error)
            if input_status == 500:
                # An error about a data file may quote a sealed row.
                message = "The workspace cannot be read. `meta-harness status` says why."
        if kind == _JSON:
            return status, orjson.dumps({"error": message}).decode()
        page = render("error.html", status=status, message=message)
        return status, document("Error", self._root.name, {"error": page}, address)


def _page(name: str, reader: Reader, query: Query) -> str:
    context = PAGES[name](reader, query)
    page = body(name, context, reader.workspace, address)
    return document(context["title"], reader.workspace.root.name, {name: page}, address)


def _live(reader: Reader, query: Query) -> str:
    return body("live", pages.live(reader, query), reader.workspace, address)


def _trace(reader: Reader, query: Query) -> str:
    return orjson.dumps(traces.trajectory(reader, query)).decode()
