"""The routes of `serve`, and the JSON of their answers and failures."""

import asyncio
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from meta_harness.core.media import PDF
from meta_harness.core.observer import Observer
from meta_harness.erasure import Erased
from meta_harness.errors import BudgetExhaustedError, InputError, MetaHarnessError
from meta_harness.evaluation.project import Project
from meta_harness.records import Outcome
from meta_harness.serving.access import Access
from meta_harness.serving.labels import Label, LabelWriter
from meta_harness.serving.release_pool import ReleasePool
from meta_harness.serving.request_log import RequestLog, new_request_id
from meta_harness.store.people import person_of
from meta_harness.store.tables import microseconds
from meta_harness.viewer.server import UNREADABLE, error_page, unknown_page

if TYPE_CHECKING:
    from meta_harness.erasure.request import Subject

_FILE_BODY_BYTES = 32_000_000
_STATUS_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="meta-harness", charset="UTF-8"'},
    429: {"Retry-After": "60"},
    503: {"Retry-After": "1"},
}
_LABEL_KEYS = {"label", "input", "request_id", "person"}


class Api:
    """Every failure is JSON with the key `error`, but for a reader who asked for a page."""

    def __init__(
        self, workspace: Project, access: Access, pool: ReleasePool, log: RequestLog, observer: Observer
    ) -> None:
        self._root, self._config = workspace.root, workspace.config.serve
        self._access, self._pool, self._log = access, pool, log
        self._observer, self._pending = observer, 0
        self._label_writer, self._labelling = LabelWriter(), asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/predict", self._predict),
            web.post("/labels", self._labels),
            web.post("/erase", self._erase),
            web.get("/healthz", self._health),
        ]

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if refusal := self._access.refusal(request):
            return _refuse(request, *refusal)
        if (redirect := self._access.log_in(request)) is not None:
            return redirect
        if self._pending >= self._config.max_pending and request.path != "/healthz":
            reason = f"{self._pending} requests are under way, the most that `[serve]` allows."
            return _refuse(request, 503, reason)
        self._pending += 1
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            answering, limit = self._pool.answering, self._config.max_body_bytes
            if answering and answering.input_format.takes_files:
                return _failure(413, "The body is too large. `[serve] max_body_bytes` sets the limit.")
            return _failure(413, f"The body is over {limit:,} bytes.")
        except web.HTTPClientError as error:
            if error.status == 404 and _is_for_a_page(request):
                return unknown_page(request, self._root.name)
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
            request = await self._with_room_for_files(request)
            is_file = request.content_type.startswith(("image/", PDF))
            body = {"input": await request.read()} if is_file else await _body(request)
            if not isinstance(body, dict) or not isinstance(body.get("input"), str | dict | list | bytes):
                raise InputError('Send JSON such as {"input": "the text"}.')
            person = person_of(body.get("person", request.headers.get("X-Person")))
            predictor = await self._pool.choose()
        text, release = await predictor.receive(body["input"]), predictor.release
        names = {"request_id": new_request_id(at), "candidate": release.candidate}
        row = {
            **names,
            "release_id": release.release_id,
            "at": microseconds(at),
            "input": text,
            "person": person,
        }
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
            body = await _body(await self._with_room_for_files(request))
        labels = [_label(each) for each in (body if isinstance(body, list) else [body])]
        async with self._labelling:
            await self._log.flush()
            added = await asyncio.to_thread(self._add, labels)
        return _json(200, {"received": len(labels), "new": added})

    async def _erase(self, request: web.Request) -> web.Response:
        """By person or request only: a client's free text could match anybody's traces."""
        from meta_harness.erasure.request import Subject

        async with asyncio.timeout(self._config.timeout_s):
            body = await _body(request)
        if not (
            isinstance(body, dict)
            and body.keys() <= {"person", "request_ids", "dry_run"}
            and isinstance(ids := body.get("request_ids", []), list)
            and all(isinstance(each, str) for each in ids)
            and isinstance(dry_run := body.get("dry_run", False), bool)
        ):
            raise InputError(
                'Send {"person": "…"} or {"request_ids": ["…"]}, and "dry_run": true to only count.'
            )
        subject = Subject([body["person"]] if "person" in body else [], ids, ())
        async with self._labelling:
            await self._log.flush()
            done = await asyncio.to_thread(self._erase_now, subject, dry_run)
        # What is left may tell a row's split, so it goes to the operator alone.
        for line in () if dry_run else done.left:
            self._observer.note(f"An erasure is not complete. {line}")
        return _json(200, {"erased": done.counts, "complete": not done.left, "dry_run": dry_run})

    def _erase_now(self, subject: "Subject", dry_run: bool) -> Erased:
        from meta_harness.remote.erasing import erase_everywhere

        try:
            return erase_everywhere(Project(self._root), subject, dry_run=dry_run, files=False)
        except InputError:
            raise MetaHarnessError(UNREADABLE) from None

    async def _with_room_for_files(self, request: web.Request) -> web.Request:
        """Unless the settings name a limit, a task with images or PDFs has a larger one."""
        limit = self._config.max_body_bytes
        if "max_body_bytes" not in self._config.model_fields_set and (request.content_length or 0) > limit:
            with suppress(MetaHarnessError):
                if (await self._pool.choose()).input_format.takes_files:
                    return request.clone(client_max_size=_FILE_BODY_BYTES)
        return request

    def _add(self, labels: list[Label]) -> int:
        try:
            workspace = Project(self._root)
            analysis = workspace.analysis(register_edits=False)
        except InputError:
            raise MetaHarnessError(UNREADABLE) from None
        with analysis:
            return self._label_writer.add(workspace, analysis, labels, "http")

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


def _label(item: Any) -> Label:
    # A null label is most likely a client's mistake, so taking a label back needs `withdraw`.
    withdraws = isinstance(item, dict) and "label" not in item and item.pop("withdraw", None) is True
    if isinstance(item, dict) and ("label" in item or withdraws) and item.keys() <= _LABEL_KEYS:
        if isinstance(label := item.get("label", ""), dict):
            label = item["label"] = orjson.dumps(label).decode()
        texts = [*(label if isinstance(label, list) else [label]), item.get("request_id", "")]
        if all(isinstance(text, str) for text in texts) and isinstance(
            item.get("input", ""), str | dict | list
        ):
            return Label(**{"label": None} | item)
    raise InputError(
        'Send {"request_id": "…", "label": "…"} or {"input": "…", "label": "…"}, or a list of them. '
        'To take a label back, send "withdraw": true in its place.'
    )


def _ending(outcome: Outcome) -> dict[str, Any]:
    output = None if outcome.output is None else orjson.dumps(outcome.output).decode()
    return {"status": outcome.status, "error": outcome.error, "output": output}


def _is_for_a_page(request: web.Request) -> bool:
    is_api = request.path.split("/")[1] in ("predict", "labels", "healthz", "api")
    return (
        request.method in ("GET", "HEAD") and not is_api and "json" not in request.headers.get("Accept", "")
    )


def _refuse(request: web.Request, code: int, reason: str) -> web.Response:
    """A browser gets a page, which does not name the workspace."""
    if not (_is_for_a_page(request) and "text/html" in request.headers.get("Accept", "")):
        return _failure(code, reason)
    response = error_page(request, code, reason)
    response.headers.update(_STATUS_HEADERS.get(code, {}))
    return response


def _failure(code: int, reason: str, /, **more: str) -> web.Response:
    return _json(code, {"error": reason, **more})


def _json(code: int, body: dict[str, Any]) -> web.Response:
    headers = {"X-Content-Type-Options": "nosniff", **_STATUS_HEADERS.get(code, {})}
    return web.Response(
        body=orjson.dumps(body), status=code, content_type="application/json", headers=headers
    )
