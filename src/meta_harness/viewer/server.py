"""The viewer's HTTP handlers."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import orjson
from aiohttp import web

from meta_harness.analysis.lookup import NoCandidateError, NotFoundError
from meta_harness.errors import InputError, MetaHarnessError, RequestError
from meta_harness.viewer import overview, sql, traces
from meta_harness.viewer.pages import PAGES, build
from meta_harness.viewer.paging import NoPageError, Query
from meta_harness.viewer.reader import QueryCache, Reader, reading
from meta_harness.viewer.rendering import Context, address, body, document, keeping, policy, render

MAX_ADDRESS_BYTES = 9 * sql.MAX_CHARS + 1000
"""Room for the longest query of the SQL page, at the nine bytes that a Chinese character takes."""
UNREADABLE = "The workspace cannot be read. `meta-harness status` says why."
"""In place of an error about a data file, which may quote a sealed row."""
_QUERIES_AT_ONCE = 2
_POLL_S = 0.25

T = TypeVar("T")


class Viewer:
    """Works in two threads of its own, so as to hold up neither the event loop nor its default executor."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._cache = QueryCache()
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="viewer")
        self._queries = asyncio.Semaphore(_QUERIES_AT_ONCE)

    def routes(self) -> list[web.RouteDef]:
        """The pages and `/api/trace`, all GET. They check no token, Host or Origin: the application must."""
        answers: dict[str, Callable[[web.Request], Awaitable[web.Response]]] = {
            **{address(name)[1:]: partial(self._html, partial(_page, name)) for name in PAGES},
            "/live": partial(self._html, _live),
            "/sql": self._sql,
            "/api/trace": self._api_trace,
        }
        return [web.get(path, partial(self._handle, answer)) for path, answer in answers.items()]

    async def _handle(
        self, answer: Callable[[web.Request], Awaitable[web.Response]], request: web.Request
    ) -> web.Response:
        try:
            return await answer(request)
        except MetaHarnessError as error:
            status = (
                404 if isinstance(error, NotFoundError) else 400 if isinstance(error, InputError) else 500
            )
            if request.path.startswith("/api/"):
                return _json(status, {"error": str(error)})
            return error_page(request, status, str(error), self._root.name, _instead(request, error))

    async def _read(self, answer: Callable[[Reader, Query], T], request: web.Request) -> T:
        def work() -> T:
            is_open = False
            try:
                with reading(self._root, self._cache) as reader:
                    is_open = True
                    return answer(reader, _parameters(request))
            except MetaHarnessError:
                if is_open:
                    raise
                raise MetaHarnessError(UNREADABLE) from None

        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def _html(self, answer: Callable[[Reader, Query], str], request: web.Request) -> web.Response:
        return _response(200, await self._read(answer, request))

    async def _api_trace(self, request: web.Request) -> web.Response:
        return _json(200, await self._read(_trajectory, request))

    async def _sql(self, request: web.Request) -> web.Response:
        """Each runs in its own process. None is queued, or it would count against `[serve] max_pending`."""
        context = await self._read(sql.sql, request)
        status = 400 if context["error"] else 200
        if context["statement"] and self._queries.locked():
            status = 503
            context["error"] = f"{_QUERIES_AT_ONCE} other queries are running. Run it again in a moment."
        elif context["statement"]:
            try:
                async with self._queries:
                    context |= await _while_connected(request, context["statement"].run())
            except RequestError as error:
                status, context["error"] = 400, str(error)
        page = await asyncio.get_running_loop().run_in_executor(self._threads, self._sql_page, context)
        return _response(status, page)

    def _sql_page(self, context: Context) -> str:
        page = render("sql.html", **context, link=address)
        return document(context["title"], self._root.name, {"sql": page}, address)


async def _while_connected(request: web.Request, work: Awaitable[T]) -> T:
    """Cancels the work once the reader has left, which aiohttp does not do by itself."""
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=_POLL_S))[0]:
            if request.transport is None or request.transport.is_closing():
                raise RequestError("The query was given up.")
        return task.result()
    finally:
        task.cancel()


def error_page(
    request: web.Request, status: int, message: str, workspace: str = "", instead: Sequence[str] = ()
) -> web.Response:
    """`instead` has addresses that the reader may have meant."""
    up = "../" * (request.rel_url.raw_path.count("/") - 1)

    def link(page: str, /, **parameters: Any) -> str:
        return up + address(page, **parameters)

    page = render("error.html", status=status, message=message, instead=instead, up=up, link=link)
    return _response(status, document("Error", workspace, {"error": page}, link))


def unknown_page(request: web.Request, workspace: str) -> web.Response:
    """For a path that names no page. It offers the page with the nearest name."""
    likely = get_close_matches(request.path.split("/")[1].lower(), [*PAGES, "sql"], n=1)
    instead = [address(page, **_parameters(request)) for page in likely]
    return error_page(request, 404, f"There is no page at `{request.path}`.", workspace, instead)


def _instead(request: web.Request, error: MetaHarnessError) -> list[str]:
    """The same address at the first page of its list, or with each likely name."""
    page, asked = request.path[1:] or "overview", _parameters(request)
    if isinstance(error, NoPageError):
        return [address(page, **error.first)]
    if isinstance(error, NoCandidateError) and (keys := [key for key in asked if asked[key] == error.name]):
        return [address(page, **{**asked, **dict.fromkeys(keys, name)}) for name in error.likely[:3]]
    return []


def _parameters(request: web.Request) -> Query:
    """Links repeat these, and must never carry the secret."""
    return {key: value for key, value in request.query.items() if key != "token"}


def _response(status: int, text: str, kind: str = "text/html") -> web.Response:
    headers = {
        "Content-Security-Policy": policy(served=True),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
    }
    return web.Response(text=text, status=status, content_type=kind, headers=headers)


def _json(status: int, value: Any) -> web.Response:
    return _response(status, orjson.dumps(value).decode(), "application/json")


def _page(name: str, reader: Reader, query: Query) -> str:
    context = build(reader, name, query)
    page = body(name, context, reader.workspace, address)
    link = keeping(address, query.get("results"))
    return document(context["title"], reader.workspace.root.name, {name: page}, link)


def _trajectory(reader: Reader, query: Query) -> Context:
    """Earlier results only if they are asked for, since a program would not see a notice."""
    return traces.trajectory(reader.for_page("trace", query) if "results" in query else reader, query)


def _live(reader: Reader, query: Query) -> str:
    return body("live", overview.live(reader, query), reader.workspace, address)
