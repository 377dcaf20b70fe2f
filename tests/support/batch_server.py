"""The billing server, with Anthropic's Message Batches and OpenAI's Batch and Files APIs.

    with BatchServer(reply) as server:
        server.is_paused = True  # batches stay in progress
        ...
        server.sizes, server.batches, server.files

A batch runs when it is first looked at while the server is not paused, at half the price. Its calls run
`side_by_side` at a time, and read only what earlier ones wrote to the prompt cache.
"""

import json
import re
import time
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count

from aiohttp import web

from tests.support.billing_server import BillingServer
from tests.support.model_dialects import Chat, Messages, Rejection, require, tokens_in
from tests.support.model_server import DROP, Fault

_MESSAGES = "/v1/messages"
_ENDPOINTS = ("/v1/chat/completions", "/v1/responses", "/v1/embeddings")
_DAY_S = 86_400


@dataclass
class Batch:
    """`outcomes` has, by `custom_id`, a payload, a Fault, `canceled` or `expired`."""

    id: str
    path: str
    bodies: dict
    headers: object
    fields: dict = field(default_factory=dict)
    created_at: float = field(default_factory=time.time)
    outcomes: dict = field(default_factory=dict)
    is_cancelled: bool = False
    has_ended: bool = False
    error: dict | None = None


class BatchServer(BillingServer):
    """`sizes` has the size of each batch that was accepted; `requests` has only the ordinary calls.

    `item_script` holds the outcomes of the next items: None, an HTTP status or `expired`. `create_script`
    holds those of the next creations, where DROP creates the batch and loses the answer. A cancelled batch
    has finished `done_before_cancel` items, and never ends if that is None. `queued_tokens` is OpenAI's
    limit on the prompts of open batches.
    """

    most_bytes = 256_000_000

    def __init__(self, *arguments, side_by_side=8, **options):
        super().__init__(*arguments, **options)
        self.batches, self.files, self.sizes = {}, {}, []
        self.is_paused, self.done_before_cancel, self.queued_tokens = False, 0, None
        self.item_script, self.create_script = deque(), deque()
        self.side_by_side, self._numbers = side_by_side, count(1)

    def _application(self):
        app = super()._application()
        for dialect, base in ((Messages, f"{_MESSAGES}/batches"), (Chat, "/v1/batches")):
            routes = [
                ("POST", base, self._create),
                ("GET", base, self._list),
                ("GET", base + "/{id}", self._retrieve),
                ("POST", base + "/{id}/cancel", self._cancel),
            ]
            if dialect is Messages:
                routes += [
                    ("DELETE", base + "/{id}", self._delete),
                    ("GET", base + "/{id}/results", self._results),
                ]
            else:
                routes += [
                    ("POST", "/v1/files", self._upload),
                    ("GET", "/v1/files/{id}/content", self._download),
                    ("DELETE", "/v1/files/{id}", self._delete_file),
                ]
            for method, path, handle in routes:
                app.router.add_route(method, path, self._guarded(dialect, handle))
        return app

    def _guarded(self, dialect, handle):
        async def guarded(request):
            try:
                if self.api_key and request.headers.get("authorization") != f"Bearer {self.api_key}":
                    raise Rejection(401, "Incorrect API key provided")
                require(
                    dialect is Chat or "anthropic-version" in request.headers, "anthropic-version: required"
                )
                answer = await handle(request)
            except Rejection as rejection:
                answer = Fault(*rejection.args)
            if isinstance(answer, Fault | int):
                return await self._fail(request, dialect, answer)
            return web.Response(body=answer) if isinstance(answer, bytes) else web.json_response(answer)

        return guarded

    async def _create(self, request):
        fields = await request.json()
        fault = self.create_script.popleft() if self.create_script else None
        if fault and fault is not DROP:
            return fault
        make = self._for_anthropic if request.path.startswith(_MESSAGES) else self._for_openai
        batch = make(fields, request.headers)
        self.batches[batch.id] = batch
        self.sizes += [len(batch.bodies)] * (not batch.error)
        return fault or self._describe(batch)

    def _for_anthropic(self, fields, headers):
        bodies = {each["custom_id"]: each["params"] for each in fields["requests"]}
        require(
            0 < len(bodies) == len(fields["requests"]) <= 100_000, "requests: 1 to 100,000, each its own id"
        )
        require(all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) for name in bodies), "custom_id: bad pattern")
        return Batch(f"msgbatch_{next(self._numbers)}", _MESSAGES, bodies, headers)

    def _for_openai(self, fields, headers):
        require(fields["completion_window"] == "24h" and fields["endpoint"] in _ENDPOINTS, "Invalid value")
        lines = [json.loads(line) for line in self._found(self.files, fields["input_file_id"]).splitlines()]
        bodies = {line["custom_id"]: line["body"] for line in lines}
        batch = Batch(f"batch_{next(self._numbers)}", fields["endpoint"], bodies, headers, fields)
        queued = [batch, *(each for each in self.batches.values() if not (each.has_ended or each.error))]
        if not len(bodies) == len(lines) <= 50_000:
            batch.error = {"code": "duplicate_custom_id", "message": "Too many lines, or an id twice."}
        elif any((line["method"], line["url"]) != ("POST", batch.path) for line in lines):
            batch.error = {"code": "mismatched_url", "message": "The URL does not match the endpoint."}
        elif len({body["model"] for body in bodies.values()}) > 1:
            batch.error = {"code": "mismatched_model", "message": "A batch has one model."}
        elif self.queued_tokens and sum(tokens_in(json.dumps(b.bodies)) for b in queued) > self.queued_tokens:
            batch.error = {"code": "token_limit_exceeded", "message": "Enqueued token limit reached."}
        return batch

    async def _list(self, request):
        is_anthropic = request.path.startswith(_MESSAGES)
        batches = [
            each for each in reversed(self.batches.values()) if (each.path == _MESSAGES) == is_anthropic
        ]
        if after := request.query.get("after_id" if is_anthropic else "after"):
            batches = batches[[each.id for each in batches].index(after) + 1 :]
        limit = int(request.query.get("limit", 20))
        require(1 <= limit <= (1000 if is_anthropic else 100), "limit: out of range")
        page = [self._describe(self._advanced(each)) for each in batches[:limit]]
        ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
        return {"object": "list", "data": page, "has_more": len(batches) > limit, **ends}

    async def _retrieve(self, request):
        return self._describe(self._advanced(self._batch(request)))

    async def _cancel(self, request):
        batch = self._batch(request)
        require(not batch.has_ended, "The batch has already ended.")
        batch.is_cancelled = True
        return self._describe(batch)

    async def _delete(self, request):
        batch = self._batch(request)
        require(batch.has_ended, "A batch in progress cannot be deleted.")
        del self.batches[batch.id]
        return {"id": batch.id, "message_batch_id": batch.id, "type": "message_batch_deleted"}

    async def _results(self, request):
        batch = self._batch(request)
        if not batch.has_ended:
            return 404
        return _jsonl({"custom_id": name, "result": _result(each)} for name, each in batch.outcomes.items())

    async def _upload(self, request):
        form = await request.post()
        require(
            form["purpose"] == "batch" and form["file"].filename.endswith(".jsonl"), "Invalid file format"
        )
        require(
            3600 <= int(form.get("expires_after[seconds]", 3600)) <= 30 * _DAY_S, "expires_after: invalid"
        )
        with form["file"].file as file:
            file_id = self._store(file.read())
        described = {"bytes": len(self.files[file_id]), "filename": form["file"].filename, "purpose": "batch"}
        return {
            "id": file_id,
            "object": "file",
            "created_at": int(time.time()),
            "status": "processed",
        } | described

    async def _download(self, request):
        return self._found(self.files, request.match_info["id"])

    async def _delete_file(self, request):
        self._found(self.files, file_id := request.match_info["id"])
        del self.files[file_id]
        return {"id": file_id, "object": "file", "deleted": True}

    def _batch(self, request):
        return self._found(self.batches, request.match_info["id"])

    def _found(self, things, name):
        if name not in things:
            raise Rejection(404, f"No such object: {name}")
        return things[name]

    def _store(self, content):
        self.files[file_id := f"file-{next(self._numbers)}"] = content
        return file_id

    def _advanced(self, batch):
        is_stuck = self.done_before_cancel is None if batch.is_cancelled else self.is_paused
        if batch.has_ended or (is_stuck and not batch.error):
            return batch
        batch.has_ended = True
        if batch.error:
            return batch
        names = list(batch.bodies)[: self.done_before_cancel if batch.is_cancelled else None]
        for start in range(0, len(names), self.side_by_side):
            begun = {name: self._begin_item(batch, name) for name in names[start : start + self.side_by_side]}
            batch.outcomes |= {name: finish() for name, finish in begun.items()}
        # Results come in no particular order.
        batch.outcomes = {name: batch.outcomes.get(name, "canceled") for name in reversed(batch.bodies)}
        if batch.path != _MESSAGES:
            for kind, is_good in (("output", True), ("error", False)):
                lines = [
                    _line(*each) for each in batch.outcomes.items() if isinstance(each[1], dict) == is_good
                ]
                batch.fields[f"{kind}_file_id"] = self._store(_jsonl(lines)) if lines else None
        return batch

    def _begin_item(self, batch, name):
        """Returns a function that gives its outcome."""
        scripted = self.item_script.popleft() if self.item_script else None
        try:
            require(not batch.bodies[name].get("stream"), "stream: not supported in a batch")
            prompt, respond = self._begin(batch.path, batch.bodies[name], batch.headers, share=0.5)
        except Rejection as rejection:
            scripted = Fault(*rejection.args)

        def finish():
            answer = scripted or self._ask(prompt)
            if isinstance(answer, int):
                return Fault(answer)
            return answer if scripted or isinstance(answer, Fault) else respond(answer)

        return finish

    def _describe(self, batch):
        kinds = [_result(each)["type"] for each in batch.outcomes.values()]
        if batch.path != _MESSAGES:
            return _as_openai(batch, kinds)
        counts = {kind: kinds.count(kind) for kind in ("succeeded", "errored", "canceled", "expired")}
        status = "ended" if batch.has_ended else "canceling" if batch.is_cancelled else "in_progress"
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": status,
            "request_counts": counts | {"processing": len(batch.bodies) - len(kinds)},
            "created_at": _rfc3339(batch.created_at),
            "expires_at": _rfc3339(batch.created_at + _DAY_S),
            "results_url": f"{self.url}/messages/batches/{batch.id}/results" if batch.has_ended else None,
        }


def _as_openai(batch, kinds):
    if not batch.has_ended:
        status = "cancelling" if batch.is_cancelled else "validating" if batch.error else "in_progress"
    elif batch.error:
        status = "failed"
    else:
        status = "cancelled" if batch.is_cancelled else "expired" if "expired" in kinds else "completed"
    completed = kinds.count("succeeded")
    return batch.fields | {
        "id": batch.id,
        "object": "batch",
        "status": status,
        "created_at": int(batch.created_at),
        "errors": {"object": "list", "data": [batch.error]} if status == "failed" else None,
        "request_counts": {
            "total": len(batch.bodies),
            "completed": completed,
            "failed": len(kinds) - completed,
        },
    }


def _result(outcome):
    if isinstance(outcome, Fault):
        return {"type": "errored", "error": Messages.error(outcome)}
    return {"type": "succeeded", "message": outcome} if isinstance(outcome, dict) else {"type": outcome}


def _line(name, outcome):
    line = {"id": f"batch_req_{name}", "custom_id": name, "response": None, "error": None}
    if isinstance(outcome, str):
        code = "batch_expired" if outcome == "expired" else "batch_cancelled"
        return line | {"error": {"code": code, "message": "This request could not be executed."}}
    status, body = (outcome.status, Chat.error(outcome)) if isinstance(outcome, Fault) else (200, outcome)
    return line | {"response": {"status_code": status, "request_id": name, "body": body}}


def _jsonl(values):
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def _rfc3339(time_s):
    return datetime.fromtimestamp(time_s, UTC).isoformat().replace("+00:00", "Z")
