"""The model calls of one trial or one proposer's run: picks the model, numbers the draws, and traces each."""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine, Hashable, Mapping
from dataclasses import replace
from typing import Any

import orjson

from meta_harness.errors import MetaHarnessError, NotConfiguredError, RequestError
from meta_harness.models.attachments import FileAccess
from meta_harness.models.base import ForwardedRequest, ModelReply, ModelRequest
from meta_harness.models.client import ModelClient
from meta_harness.models.dispatch import Completion
from meta_harness.models.formats import json_text
from meta_harness.models.forwarding import HttpCall, error_response, read_http, stream_response
from meta_harness.models.request import parse_request
from meta_harness.models.streams import Relay, Send
from meta_harness.records import Step
from meta_harness.store.ledger import SERVED_SPLIT

_Draw = tuple[Hashable, int]
"""A request, and how often it was asked before."""


class Caller:
    """`clients` are by their tables, the default first. `terms` go to each `ModelClient.complete`."""

    def __init__(
        self,
        clients: Mapping[str, ModelClient],
        record: Callable[[Step], None],
        files: FileAccess | None = None,
        **terms: Any,
    ) -> None:
        self.refusal: str | None = None
        """Why a call could not be made under these settings. The program may have swallowed the error."""
        self._clients, self._record, self._terms = clients, record, terms
        self._files = files or FileAccess()
        self._draws: dict[Hashable, int] = {}
        self._opaque: dict[str, str] = {}
        self._sent: dict[_Draw, asyncio.Task[Completion]] = {}
        self._traced: set[_Draw] = set()
        self._abandoned: list[_Draw] = []
        # A served request gains nothing by a stream, and should not run twice for one.
        self._streams = terms.get("split") != SERVED_SPLIT
        self._unfinished: set[Relay] = set()

    async def model(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Answers `self.model`."""
        arguments = dict(arguments)
        table = self._table_for_harness(arguments.pop("model", None))
        request = self._with_opaque(parse_request(arguments, self._clients[table].config))
        prompt, options = self._describe(table, request)
        _, draw = self._next_draw((prompt, repr(options)))
        try:
            completion = await self._complete(table, request, draw)
        except RequestError as error:
            self._record(_failed_step(prompt, options, error))
            raise
        reply = self._trace(prompt, options, completion)
        answer = {"text": reply.text, "stop_reason": reply.stop_reason, "tool_calls": reply.tool_calls}
        rarer = {"opaque": reply.opaque, "ignored": reply.ignored or None, "confidence": reply.confidence}
        return answer | {name: value for name, value in rarer.items() if value is not None}

    async def http(self, request: dict[str, Any]) -> dict[str, Any]:
        """Answers a program's own client. A fault that is not the program's is raised, never sent to it.

        With the request's `send`, a stream goes there as it comes, and the response has only its ending.
        """
        match request:
            case {"method": str(), "path": str(), "headers": dict(headers), "body": str()} if all(
                isinstance(value, str) for value in headers.values()
            ):
                pass
            case _:
                raise RequestError("This is no HTTP request.")
        names = [name for client in self._clients.values() for name in client.config.names]
        call = None
        try:
            call = read_http(request, names)
            if not isinstance(call, HttpCall):
                return call
            send = request.get("send")
            return await self._answer(call, send if callable(send) and self._streams else None)
        except RequestError as error:
            if isinstance(error, NotConfiguredError):
                self.refusal = self.refusal or str(error)
            prompt, options = "", {"path": request["path"][:200]}
            if isinstance(call, HttpCall):
                prompt, options = _prompt(call.reading.messages), {"model": call.model[:200]}
            self._record(_failed_step(prompt, options, error))
            return error_response(400, str(error), error.kind)

    async def settle(self) -> bool:
        """Waits for the calls that the program gave up on. Returns whether it missed any of a reply.

        Raises the fault that held one up.
        """
        waiting = [self._sent[draw] for draw in self._abandoned]
        for result in await asyncio.gather(*waiting, return_exceptions=True):
            if isinstance(result, BaseException) and not isinstance(result, RequestError):
                raise result
        return bool(waiting) or any(relay.has_begun for relay in self._unfinished)

    def restart(self) -> None:
        """The program runs again from its start. It gets the same replies, whole, so that none breaks."""
        self.refusal = None
        self._streams = False
        self._unfinished.clear()
        self._draws.clear()
        self._traced.clear()
        self._abandoned.clear()

    def close(self) -> None:
        for task in self._sent.values():
            task.cancel()
        self._sent.clear()
        self._unfinished.clear()
        self._traced.clear()
        self._abandoned.clear()

    async def _answer(self, call: HttpCall, send: Send | None) -> dict[str, Any]:
        table = self._table_for_app(call)
        client = self._clients[table]
        if call.is_estimated(client.config):
            return call.response(ModelReply("", 0, 0))
        request = call.request(client, table, send)
        self._files.add(call.reading.files)
        if not isinstance(request, ForwardedRequest):
            request = self._with_opaque(request)
        key = hashlib.sha256(orjson.dumps((table, request.identity))).hexdigest()
        draw = self._draw_for(key, is_retry=call.is_retry)
        if draw not in self._sent:
            self._sent[draw] = _start(self._complete(table, request, draw[1]))
        if relay := request.relay if isinstance(request, ForwardedRequest) else None:
            self._unfinished.add(relay)
        try:
            # The call goes on when the client hangs up, and keeps its place in the queue for the retry.
            completion = await asyncio.shield(self._sent[draw])
        except asyncio.CancelledError:
            if draw in self._sent:
                self._abandoned.append(draw)
            raise
        self._abandoned = [each for each in self._abandoned if each != draw]
        if draw not in self._traced and call.format.api != "count_tokens":
            self._traced.add(draw)
            prompt, options = self._describe(table, request)
            self._trace(prompt, options | {"api": call.format.api}, completion)
        if not (relay and relay.has_begun):
            return call.response(completion.reply, f"{key[:20]}{draw[1]}")
        if relay.ending is None:
            # The reply is that of a later attempt, so it waits for the client to ask again.
            self._abandoned.append(draw)
            return error_response(502, "The model's stream broke off.")
        self._unfinished.remove(relay)
        return stream_response(relay.ending.decode(errors="replace"))

    def _next_draw(self, key: Hashable) -> _Draw:
        """Asking the same again is a new draw, as voting needs."""
        self._draws[key] = self._draws.get(key, -1) + 1
        return key, self._draws[key]

    def _draw_for(self, key: Hashable, *, is_retry: bool) -> _Draw:
        """Asking again after giving up on the reply is no new draw."""
        if draw := next((each for each in self._abandoned if each[0] == key), None):
            self._abandoned.remove(draw)
            return draw
        return (key, self._draws[key]) if is_retry and key in self._draws else self._next_draw(key)

    async def _complete(self, table: str, request: ModelRequest, draw: int) -> Completion:
        client, default = self._clients[table], next(iter(self._clients.values()))
        client.preflight = client.preflight or default.preflight
        if not isinstance(request, ForwardedRequest):
            request = self._files.attach(request)
        try:
            return await client.complete(request, draw=draw, **self._terms)
        except MetaHarnessError as error:
            if not str(error).startswith("A test call"):
                error.args = (str(error).replace("`[model] ", f"`[{table}] "),)
            raise

    def _table_for_harness(self, name: Any) -> str:
        if name is None:
            return next(iter(self._clients))
        if (table := f"models.{name}") in self._clients:
            return table
        known = [table.removeprefix("models.") for table in self._clients if table != "model"]
        self.refusal = (
            f"The harness asks for the model {str(name)[:100]!r}, which is not configured. Add "
            f"[models.{str(name)[:100]}] with `provider` and `name` to meta-harness.toml"
            + (f", or ask for one of {', '.join(known)}." if known else ".")
        )
        raise NotConfiguredError(self.refusal)

    def _table_for_app(self, call: HttpCall) -> str:
        if table := self._table_named(call.model):
            return table
        name, (table, default) = json_text(call.model[:100]), next(iter(self._clients.items()))
        provider = "anthropic" if call.format.api in ("messages", "count_tokens") else "openai"
        alias = f" To run it on {default.config.name} instead, set `[{table}] aliases = [{name}]`."
        raise NotConfiguredError(
            f"The app asks for the model {name}, which is not configured. To run it on that model, add "
            f'[models.NAME] with `provider = "{provider}"` and `name = {name}` to meta-harness.toml.'
            + ("" if call.format.api == "embeddings" else alias)
        )

    def _table_named(self, name: str) -> str | None:
        """An alias outranks a name: it is how a user redirects one."""
        configs = [(table, client.config) for table, client in self._clients.items()]
        found = [table for table, config in configs if name in config.aliases]
        return next(
            iter(found or [table for table, config in configs if name in (config.name, config.deployment)]),
            None,
        )

    def _describe(self, table: str, request: ModelRequest) -> tuple[str, dict[str, Any]]:
        prompt, options = describe(request)
        if names := self._files.names(request):
            options["files"] = names
        is_default = table == next(iter(self._clients))
        return prompt, options if is_default else options | {
            "model": self._clients[table].config.name,
            "table": table,
        }

    def _trace(self, prompt: str, options: dict[str, Any], completion: Completion) -> ModelReply:
        reply = completion.reply
        if reply.tool_calls:
            options["tool_calls"] = reply.tool_calls
            if reply.opaque:
                self._opaque[json_text(reply.tool_calls)] = reply.opaque
        self._record(call_step("model", prompt, completion, options))
        return reply

    def _with_opaque(self, request: ModelRequest) -> ModelRequest:
        """Puts back what the provider needs with its tool calls, where the caller wrote the turn itself."""
        if not self._opaque:
            return request
        messages = tuple(
            message | {"opaque": opaque}
            if (opaque := self._opaque.get(json_text(message.get("tool_calls"))))
            else message
            for message in request.messages
        )
        return replace(request, messages=messages)


def call_step(kind: str, prompt: str, completion: Completion, detail: dict[str, Any]) -> Step:
    reply = completion.reply
    ending = {
        "stop_reason": reply.stop_reason,
        "stop_details": reply.stop_details,
        "thinking": reply.thinking,
        "ignored": reply.ignored,
    }
    detail = detail | {name: value for name, value in ending.items() if value}
    if reply.confidence is not None:
        detail["probability"] = reply.confidence
    usage = reply.input_tokens, reply.output_tokens, completion.cost_usd
    return Step(kind, prompt, reply.text, reply.latency_s, *usage, completion.cached, json_text(detail))


def describe(request: ModelRequest) -> tuple[str, dict[str, Any]]:
    """The prompt as a trace shows it, and the rest of the request."""
    options = {name: getattr(request, name) for name in ("system", "tools", "choices", "stop", "max_tokens")}
    return _prompt(list(request.messages)), {
        name: value for name, value in options.items() if value
    } | request.options


def _prompt(messages: list[dict[str, Any]]) -> str:
    """A lone prompt as it is, or a conversation as JSON."""
    if len(messages) == 1:
        return str(messages[0]["content"])
    return json_text([{key: value for key, value in each.items() if key != "opaque"} for each in messages])


def _failed_step(prompt: str, options: dict[str, Any], error: RequestError) -> Step:
    return Step("model", prompt, detail=json_text({**options, "error": str(error), "kind": error.kind}))


def _start(call: Coroutine[Any, Any, Completion]) -> asyncio.Task[Completion]:
    task = asyncio.create_task(call)
    # Its client may be gone by the time it fails.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task
