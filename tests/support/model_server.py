"""A scripted model on loopback that speaks Chat Completions, Responses and Messages, as strictly as they do.

    with ModelServer(reply=lambda prompt: "billing") as server:
        ...  # base_url is server.url for `openai`, server.anthropic_url for `anthropic`

`reply` gets the system prompt and all messages as one text. It returns a text, a list of tool calls
(`{"name", "arguments"}`) or a fault. A fault is a `Fault`, an HTTP status, or one of DROP, GARBLE and HANG.
"""

import asyncio
import json
import random
import threading
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.model_dialects import DIALECTS, Chat, Rejection, tokens_in
from tests.support.model_streams import STREAMS, encode


@dataclass(frozen=True)
class Fault:
    """An error response; with `body`, exactly that JSON or those bytes."""

    status: int
    message: str = "scripted failure"
    code: str | None = None
    headers: dict = field(default_factory=dict)
    body: object = None


DROP, GARBLE, HANG = Fault(0, "drop"), Fault(0, "garble"), Fault(0, "hang")


@dataclass(frozen=True)
class Midway:
    """A fault after so many events of a stream. None ends it cleanly. HANG lasts until `resumed`."""

    fault: Fault | None
    after: int = 8


class ModelServer:
    """Every option is an attribute that may be changed while it runs.

    `script` holds the faults of the next requests (None lets one through); after it, `fault_rate` of requests
    get one of `faults`. `api_key` and `model`, if given, are the only ones accepted. `capacity` is the most
    requests at once before a 429. `unsupported` names request fields that get a 400.
    `requests` and `headers` hold all that arrived, `prompts` what was answered, `peak` the most at once.
    `thinking` is a `Thinking`, and `usages` holds what each answer is billed.
    """

    most_bytes = 32 * 2**20

    def __init__(
        self,
        reply=lambda prompt: "ok",
        *,
        latency_s=0.0,
        fault_rate=0.0,
        faults=(429, 500, 529, DROP),
        script=(),
        seed=0,
        api_key=None,
        model=None,
        context_tokens=200_000,
        capacity=None,
        unsupported=(),
        thinking=None,
        port=0,
    ):
        self.reply, self.latency_s, self.fault_rate, self.faults = reply, latency_s, fault_rate, faults
        self.script, self.api_key, self.model, self.port = deque(script), api_key, model, port
        self.context_tokens, self.capacity, self.unsupported = context_tokens, capacity, unsupported
        self.requests, self.headers, self.prompts = [], [], []
        self.thinking, self.usages = thinking, []
        self.peak = self._active = 0
        self._random = random.Random(seed)
        self._errors = []
        self.resumed = threading.Event()

    @property
    def anthropic_url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def url(self):
        return f"{self.anthropic_url}/v1"

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._errors:
            raise AssertionError("the server's `reply` function failed") from self._errors[0]

    def _application(self):
        app = web.Application(client_max_size=self.most_bytes)
        app.router.add_post("/v1/chat/completions", self._handle)
        app.router.add_post("/v1/messages", self._handle)
        app.router.add_post("/v1/responses", self._handle)
        app.router.add_post("/v1/embeddings", self._handle)
        app.router.add_post("/v1/messages/count_tokens", self._handle)
        return app

    async def _start(self):
        app = self._application()
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=2048).start()
        self.port = self._runner.addresses[0][1]

    async def _handle(self, request):
        dialect = DIALECTS.get(request.path, Chat)
        body = json.loads(await request.read())
        self.requests.append(body)
        self.headers.append(request.headers)
        if self.capacity is not None and self._active >= self.capacity:
            return await self._fail(request, dialect, 429)
        self._active += 1
        self.peak = max(self.peak, self._active)
        try:
            prompt, respond = self._begin(request.path, body, request.headers)
            fault = self._next_fault(body.get("stream"))
            if self.latency_s:
                await asyncio.sleep(self.latency_s)
            midway, fault = (fault, None) if isinstance(fault, Midway) else (None, fault)
            answer = fault or self._ask(prompt)
            if isinstance(answer, Fault | int):
                return await self._fail(request, dialect, answer)
            self.prompts.append(prompt)
            payload = respond(answer)
            self.usages.append(payload.get("usage"))
            if body.get("stream"):
                return await self._stream(request, dialect, STREAMS[request.path](payload, body), midway)
            return web.json_response(payload)
        except Rejection as rejection:
            return await self._fail(request, dialect, Fault(*rejection.args))
        finally:
            self._active -= 1

    def _begin(self, path, body, headers):
        """The prompt, and a function from the answer to the response's payload."""
        dialect = DIALECTS.get(path, Chat)
        prompt = self._admit(dialect, body, headers)
        return prompt, lambda answer: dialect.respond(body, prompt, answer, self.thinking)

    async def _stream(self, request, dialect, events, midway):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for number, event in enumerate(events):
            if midway and number == midway.after:
                if midway.fault is not HANG:
                    await self._break(request, response, dialect, midway.fault)
                    break
                while not self.resumed.is_set():
                    await asyncio.sleep(0.005)
            await response.write(encode(event))
        return response

    async def _break(self, request, response, dialect, fault):
        # So that the events before it are read apart from it.
        await asyncio.sleep(0.02)
        if fault is DROP:
            request.transport.abort()
        elif fault:
            await response.write(encode('{"choi' if fault is GARBLE else dialect.error(fault)))

    def _admit(self, dialect, body, headers):
        if self.api_key and headers.get("authorization") != f"Bearer {self.api_key}":
            raise Rejection(
                401, f"Incorrect API key provided: {headers.get('authorization')}", "invalid_api_key"
            )
        if self.model and body.get("model") != self.model:
            raise Rejection(404, f"The model `{body.get('model')}` does not exist", "model_not_found")
        for name in body.keys() & self.unsupported:
            hint = " Use 'max_completion_tokens' instead." if name == "max_tokens" else ""
            raise Rejection(400, f"Unsupported parameter: '{name}' is not supported with this model.{hint}")
        prompt = dialect.read(body, headers, self.thinking)
        if tokens_in(prompt) > self.context_tokens:
            raise dialect.overflow(tokens_in(prompt), self.context_tokens)
        return prompt

    def _next_fault(self, streams=False):
        if self.script and (streams or not isinstance(self.script[0], Midway)):
            return self.script.popleft()
        return self._random.choice(self.faults) if self._random.random() < self.fault_rate else None

    def _ask(self, prompt):
        try:
            return self.reply(prompt)
        except Exception as error:
            self._errors.append(error)
            return Fault(404, f"the scripted model failed: {error!r}")

    async def _fail(self, request, dialect, fault):
        if fault is HANG:
            await asyncio.Event().wait()
        if fault is DROP:
            request.transport.abort()
            return web.Response()
        if fault is GARBLE:
            return web.Response(text='{"choices": [{"mess', content_type="application/json")
        fault = Fault(fault) if isinstance(fault, int) else fault
        body = dialect.error(fault) if fault.body is None else fault.body
        if isinstance(body, bytes):
            return web.Response(body=body, status=fault.status, content_type="application/json")
        return web.json_response(body, status=fault.status, headers=fault.headers)
