"""`/predict`, `/labels` and `/healthz`."""

import asyncio
import time
from typing import Any

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from meta_harness.core.text import clean
from meta_harness.errors import BudgetExhaustedError, InputError, MetaHarnessError
from meta_harness.evaluation.project import Project
from meta_harness.records import Outcome
from meta_harness.serving.access import Access
from meta_harness.serving.labels import Label, LabelBook
from meta_harness.serving.release_pool import ReleasePool
from meta_harness.serving.request_log import RequestLog, new_request_id
from meta_harness.store.tables import microseconds

_ADVICE = {
    401: {"WWW-Authenticate": 'Basic realm="meta-harness", charset="UTF-8"'},
    429: {"Retry-After": "60"},
    503: {"Retry-After": "1"},
}
_LABEL_KEYS = {"label", "input", "request_id"}


class Api:
    """Every failure is JSON with the key `error`."""

    def __init__(self, workspace: Project, access: Access, pool: ReleasePool, log: RequestLog) -> None:
        self._root, self._config = workspace.root, workspace.config.serve
        self._access, self._pool, self._log = access, pool, log
        self._pending = 0
        self._book, self._labelling = LabelBook(), asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/predict", self._predict),
            web.post("/labels", self._labels),
            web.get("/healthz", self._health),
        ]

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if refusal := self._access.refusal(request):
            return _failure(*refusal)
        if (redirect := self._access.log_in(request)) is not None:
            return redirect
        if self._pending >= self._config.max_pending and request.path != "/healthz":
            return _failure(503, f"{self._pending} requests are under way, the most that `[serve]` allows.")
        self._pending += 1
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            return _failure(413, f"The body is over {self._config.max_body_bytes:,} bytes.")
        except web.HTTPClientError as error:
            return _failure(error.status, error.reason)
        except (MetaHarnessError, TimeoutError) as error:
            return _failure(*self._explain(error))
        finally:
            self._pending -= 1

    async def _health(self, request: web.Request) -> web.Response:
        pool = self._pool
        live, answering = pool.live, pool.answering
        problem = pool.problem or self._log.problem
        learning = live and not (answering and answering.release == live)
        body: dict[str, Any] = {"status": "degraded" if problem else "learning" if learning else "ok"}
        if self._access.is_trusted(request):
            body |= {"live": live and live.candidate, "problem": problem}
            body["answering"] = answering and answering.release.candidate
        return _json(503 if live and not answering else 200, body)

    async def _predict(self, request: web.Request) -> web.Response:
        deadline = asyncio.get_running_loop().time() + self._config.timeout_s
        at, started = time.time(), time.monotonic()
        async with asyncio.timeout_at(deadline):
            body = await _body(request)
            if not isinstance(body, dict) or not isinstance(body.get("input"), str | dict):
                raise InputError('Send JSON such as {"input": "the text"}.')
            predictor = await self._pool.choose()
        text, release = _text(body["input"], predictor.columns), predictor.release
        names = {"request_id": new_request_id(at), "candidate": release.candidate}
        row = {**names, "release_id": release.release_id, "at": microseconds(at), "input": text}
        attempt = predictor.attempt(names["request_id"], text)
        ending: dict[str, Any] = {"status": "unanswered", "error": "The request was given up."}
        try:
            async with asyncio.timeout_at(deadline):
                outcome = await predictor.solve(attempt, text)
            ending = _ending(outcome)
        except (MetaHarnessError, TimeoutError) as error:
            # Here an InputError is about the server's settings, not the request.
            status, ending["error"] = (
                (503, str(error)) if isinstance(error, InputError) else self._explain(error)
            )
            return _failure(status, ending["error"], **names)
        finally:
            self._log.add({**row, **ending, "duration_s": time.monotonic() - started}, attempt.steps)
        if outcome.status != "ok":
            reason = f"The harness failed: {outcome.error}"
            return _failure(
                504 if outcome.status == "timeout" else 500, reason, status=outcome.status, **names
            )
        return _json(200, {**outcome.output, **names})

    async def _labels(self, request: web.Request) -> web.Response:
        async with asyncio.timeout(self._config.timeout_s):
            body = await _body(request)
        labels = [_label(each) for each in (body if isinstance(body, list) else [body])]
        async with self._labelling:
            await self._log.flush()
            added = await asyncio.to_thread(self._add, labels)
        return _json(200, {"received": len(labels), "new": added})

    def _add(self, labels: list[Label]) -> int:
        try:
            workspace = Project(self._root)
            analysis = workspace.analysis(register_edits=False)
        except InputError:
            # A complaint about a data file may quote a sealed row.
            raise MetaHarnessError("The workspace cannot be read. `meta-harness status` says why.") from None
        with analysis:
            return self._book.add(workspace, analysis, labels, "http")

    def _explain(self, error: Exception) -> tuple[int, str]:
        if isinstance(error, TimeoutError):
            return 503, f"No answer within the {self._config.timeout_s:g} seconds of `[serve] timeout_s`."
        status = (
            429 if isinstance(error, BudgetExhaustedError) else 400 if isinstance(error, InputError) else 503
        )
        return status, str(error)


async def _body(request: web.Request) -> Any:
    try:
        return orjson.loads(await request.read())
    except (orjson.JSONDecodeError, web.RequestPayloadError) as error:
        raise InputError(f"The body is not JSON in UTF-8: {error}") from None


def _text(given: str | dict[str, Any], columns: tuple[str, ...]) -> str:
    """As the harness was given a row of the task's files."""
    if isinstance(given, dict):
        if not (given.keys() <= set(columns) and all(isinstance(cell, str) for cell in given.values())):
            keys = f", or an object of texts with the keys {', '.join(columns)}" if columns else ""
            raise InputError(f"`input` is a text{keys}.")
        cells = {name: cell for name in columns if (cell := clean(given.get(name, "")))}
        given = "\n".join(f"{name}: {cell}" if len(columns) > 1 else cell for name, cell in cells.items())
    if not (text := clean(given)):
        raise InputError("`input` is empty.")
    return text


def _label(item: Any) -> Label:
    if isinstance(item, dict) and "label" in item and item.keys() <= _LABEL_KEYS:
        label = item["label"]
        texts = [
            *(label if isinstance(label, list) else [label]),
            *(item[key] for key in item.keys() - {"label"}),
        ]
        if all(isinstance(text, str) for text in texts):
            return Label(**item)
    raise InputError(
        'Send {"request_id": "…", "label": "…"} or {"input": "…", "label": "…"}, or a list of them.'
    )


def _ending(outcome: Outcome) -> dict[str, Any]:
    output = None if outcome.output is None else orjson.dumps(outcome.output).decode()
    return {"status": outcome.status, "error": outcome.error, "output": output}


def _failure(code: int, reason: str, /, **more: str) -> web.Response:
    return _json(code, {"error": reason, **more})


def _json(code: int, body: dict[str, Any]) -> web.Response:
    headers = {"X-Content-Type-Options": "nosniff", **_ADVICE.get(code, {})}
    return web.Response(
        body=orjson.dumps(body), status=code, content_type="application/json", headers=headers
    )
