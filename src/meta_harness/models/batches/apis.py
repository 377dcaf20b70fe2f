"""The two providers' Batches APIs. Requests and results are streamed, so neither is held in memory."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import datetime
from typing import IO, Any, NamedTuple
from urllib.parse import quote

import aiohttp
import orjson

from meta_harness.core.config.model import ModelConfig
from meta_harness.models.endpoint import Post, base_url_of, open_access
from meta_harness.models.faults import (
    RejectedError,
    TransientError,
    load_json,
    read_response,
    without_secrets,
)
from meta_harness.models.providers import provider_spec
from meta_harness.store.batches import OpenBatch

_CONNECT_S = 10
_PAGE = 100
_CLOCK_ERROR_S = 900
_INPUT_FILE_S = 3 * 86_400
_QUEUE_FULL = re.compile(r"token_limit_exceeded|request_limit_exceeded|enqueued", re.IGNORECASE)

Result = tuple[str, Any]
"""A `custom_id`, and the reply's JSON. None stands for a call that failed or never ran, which is free."""


class MissingError(Exception):
    """The endpoint has no such batch or file, or no batches at all."""


class NoRoomError(Exception):
    """The provider's queue has no room for a batch of this size."""


class State(NamedTuple):
    has_ended: bool
    done: int
    fault: Exception | None = None
    """Why the batch was turned down as a whole."""
    results: tuple[str, ...] = ()
    """The paths of its results."""
    remains: tuple[str, ...] = ()
    """The paths to delete afterwards."""


class BatchApi(ABC):
    """Raises MissingError, NoRoomError, and what `faults.classify` gives."""

    most_calls: int
    most_bytes: int
    _batches: str

    def __init__(self, config: ModelConfig) -> None:
        self._timeout_s = config.timeout_s
        self._access = open_access(config.model_dump())
        self._url = base_url_of(config.model_dump())
        self._session: aiohttp.ClientSession | None = None

    @abstractmethod
    def encode(self, batch: OpenBatch, bodies: Iterable[bytes]) -> Iterator[bytes]:
        """What `create` sends, in pieces."""

    @abstractmethod
    async def create(self, batch: OpenBatch, content: IO[bytes], headers: dict[str, str]) -> str:
        """Returns its id. After a TransientError that is `billed`, it may exist all the same."""

    @abstractmethod
    async def find(self, batch: OpenBatch) -> str | None:
        """The id of a batch whose creation went unanswered. Raises TransientError until that is known."""

    @abstractmethod
    def _read_state(self, described: dict[str, Any]) -> State: ...

    @abstractmethod
    def _read_result(self, line: dict[str, Any]) -> Any: ...

    async def check(self) -> None:
        """Raises unless the endpoint lists batches, without which a lost one could not be found."""
        with suppress(ValueError, TypeError):
            if isinstance((await self._json("GET", f"{self._batches}?limit=1")).get("data"), list):
                return
        raise MissingError("it does not answer as that API does")

    async def state(self, batch_id: str) -> State:
        return self._read_state(await self._json("GET", self._path(batch_id)))

    async def cancel(self, batch_id: str) -> None:
        # It may have ended just now.
        with suppress(RejectedError):
            await self._json("POST", f"{self._path(batch_id)}/cancel")

    async def results(self, state: State) -> AsyncGenerator[Result]:
        for path in state.results:
            async with self._request("GET", path) as response:
                async for line in _lines(response.content):
                    result = load_json(without_secrets(line, self._access.secrets))
                    yield result["custom_id"], self._read_result(result)

    async def delete(self, state: State) -> None:
        for path in state.remains:
            with suppress(MissingError):
                await self._json("DELETE", path)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _path(self, batch_id: str) -> str:
        return f"{self._batches}/{quote(batch_id, safe='')}"

    async def _made_since(self, time_s: float, cursor: str) -> AsyncIterator[dict[str, Any]]:
        """The account's batches, the newest first."""
        after = ""
        while True:
            page = await self._json("GET", f"{self._batches}?limit={_PAGE}{after}")
            for described in page["data"]:
                if _created_s(described) < time_s - _CLOCK_ERROR_S:
                    return
                yield described
            if not (page.get("has_more") and page["data"]):
                return
            after = f"&{cursor}={quote(page['data'][-1]['id'], safe='')}"

    async def _json(
        self, method: str, path: str, data: Any = None, headers: dict[str, str] | None = None
    ) -> dict[str, Any]:
        async with self._request(method, path, data, headers) as response:
            return dict(load_json(await response.read()))

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, data: Any = None, headers: dict[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        access = self._access
        url, _, headers = access.address(
            Post(self._url + path, {}, {"user-agent": "meta-harness"} | (headers or {}))
        )
        if data is None or isinstance(data, aiohttp.FormData):
            del headers["content-type"]
        self._session = self._session or aiohttp.ClientSession(
            # A connection would not outlast the pause between two polls.
            connector=aiohttp.TCPConnector(force_close=True),
            timeout=aiohttp.ClientTimeout(
                total=6 * self._timeout_s, sock_connect=_CONNECT_S, sock_read=self._timeout_s
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        try:
            async with self._session.request(
                method, url, data=data, headers=headers, proxy=access.proxy, allow_redirects=False
            ) as response:
                if response.status != 200:
                    await self._raise_for(response, is_upload=data is not None)
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise TransientError(access.redact(str(error)), "unreachable") from None
        except (aiohttp.ClientError, OSError) as error:
            raise TransientError(access.redact(f"the connection broke: {error}"), billed=True) from None

    async def _raise_for(self, response: aiohttp.ClientResponse, *, is_upload: bool) -> None:
        access, status = self._access, response.status
        content = await response.content.read(2**16)
        if status in (404, 405, 410, 501):
            raise MissingError(f"HTTP {status}")
        if is_upload and (status == 413 or _QUEUE_FULL.search(content.decode(errors="replace"))):
            raise NoRoomError(access.redact(content.decode(errors="replace")))
        try:
            read_response(status, response.headers, content, 0, access.secrets, access.proxy)
        except TransientError as error:
            if is_upload and status == 429:
                raise NoRoomError(str(error)) from None
            error.billed = True
            raise


class AnthropicBatches(BatchApi):
    most_calls, most_bytes = 100_000, 256_000_000
    _batches = "/v1/messages/batches"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._url = self._url.removesuffix("/v1")

    def encode(self, batch: OpenBatch, bodies: Iterable[bytes]) -> Iterator[bytes]:
        yield b'{"requests":['
        for number, body in enumerate(bodies):
            request = {"custom_id": custom_id(batch, number), "params": orjson.Fragment(body)}
            yield b"," * bool(number) + orjson.dumps(request)
        yield b"]}"

    async def create(self, batch: OpenBatch, content: IO[bytes], headers: dict[str, str]) -> str:
        return str((await self._json("POST", self._batches, content, headers))["id"])

    async def find(self, batch: OpenBatch) -> str | None:
        """A batch bears no label. Its time and size make it likely, and only its results prove it ours."""
        is_likely = False
        async for described in self._made_since(batch.sent_at, "after_id"):
            size = sum(described["request_counts"].values())
            is_late = _created_s(described) > batch.sent_at + 6 * self._timeout_s + _CLOCK_ERROR_S
            if size != len(batch.calls) or is_late:
                continue
            state = self._read_state(described)
            is_likely |= not state.has_ended
            with suppress(MissingError):
                async with aclosing(self.results(state)) as results:
                    first, _ = await anext(results, ("", None))
                if first.startswith(batch.name):
                    return str(described["id"])
        if is_likely:
            raise TransientError("a batch of its size is under way")
        return None

    def _read_state(self, described: dict[str, Any]) -> State:
        if described["processing_status"] != "ended":
            # The counts move only at the end.
            return State(False, 0)
        # Not `results_url`: behind a proxy it names another host, which must not be sent the key.
        path = self._path(described["id"])
        return State(True, sum(described["request_counts"].values()), None, (f"{path}/results",), (path,))

    def _read_result(self, line: dict[str, Any]) -> Any:
        return line["result"]["message"] if line["result"]["type"] == "succeeded" else None


class OpenAIBatches(BatchApi):
    most_calls, most_bytes = 50_000, 200_000_000
    _batches = "/batches"

    def encode(self, batch: OpenBatch, bodies: Iterable[bytes]) -> Iterator[bytes]:
        line = {"method": "POST", "url": _endpoint(batch)}
        for number, body in enumerate(bodies):
            yield orjson.dumps({"custom_id": custom_id(batch, number), **line, "body": orjson.Fragment(body)})
            yield b"\n"

    async def create(self, batch: OpenBatch, content: IO[bytes], headers: dict[str, str]) -> str:
        form = aiohttp.FormData(quote_fields=False)
        form.add_field("purpose", "batch")
        # A kill may leave a file that no batch names.
        form.add_field("expires_after[anchor]", "created_at")
        form.add_field("expires_after[seconds]", str(_INPUT_FILE_S))
        form.add_field("file", content, filename=f"meta-harness-{batch.name}.jsonl")
        file_id = (await self._json("POST", "/files", form))["id"]
        fields = {
            "input_file_id": file_id,
            "endpoint": _endpoint(batch),
            "completion_window": "24h",
            "metadata": {"meta_harness": batch.name},
        }
        try:
            return str((await self._json("POST", self._batches, orjson.dumps(fields), headers))["id"])
        except Exception as error:
            if not (isinstance(error, TransientError) and error.billed):
                with suppress(Exception):
                    await self._json("DELETE", _file(file_id))
            raise

    async def find(self, batch: OpenBatch) -> str | None:
        async for described in self._made_since(batch.sent_at, "after"):
            if (described.get("metadata") or {}).get("meta_harness") == batch.name:
                return str(described["id"])
        return None

    def _read_state(self, described: dict[str, Any]) -> State:
        counts, status = described.get("request_counts") or {}, described["status"]
        done = counts.get("completed", 0) + counts.get("failed", 0)
        if status not in ("completed", "failed", "expired", "cancelled"):
            return State(False, done)
        fault: Exception | None = None
        if status == "failed":
            errors = (described.get("errors") or {}).get("data") or [{}]
            said = self._access.redact(f"{errors[0].get('code')}: {errors[0].get('message')}")
            fault = NoRoomError(said) if _QUEUE_FULL.search(said) else RejectedError(said)
        files = {kind: described.get(f"{kind}_file_id") for kind in ("input", "output", "error")}
        # The error file holds only calls that are free and will be made again, so it is not read.
        results = (f"{_file(files['output'])}/content",) if files["output"] else ()
        return State(True, done, fault, results, tuple(_file(each) for each in files.values() if each))

    def _read_result(self, line: dict[str, Any]) -> Any:
        response = line.get("response") or {}
        return response.get("body") if response.get("status_code") == 200 else None


def open_api(config: ModelConfig) -> BatchApi:
    return (AnthropicBatches if config.provider == "anthropic" else OpenAIBatches)(config)


def custom_id(batch: OpenBatch, number: int) -> str:
    """Anthropic takes up to 64 letters, digits, dashes and underscores."""
    return f"{batch.name}-{number}"


def _endpoint(batch: OpenBatch) -> str:
    return "/v1" + provider_spec("openai").dialects[batch.api].path


def _file(file_id: str) -> str:
    return f"/files/{quote(file_id, safe='')}"


def _created_s(described: dict[str, Any]) -> float:
    created = described["created_at"]
    return datetime.fromisoformat(created).timestamp() if isinstance(created, str) else float(created)


async def _lines(stream: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """aiohttp's own reader refuses a line longer than its buffer."""
    rest = bytearray()
    async for chunk in stream.iter_any():
        rest += chunk
        if b"\n" in chunk:
            *lines, rest = rest.split(b"\n")
            for line in filter(bytearray.strip, lines):
                yield bytes(line)
    if rest.strip():
        yield bytes(rest)
