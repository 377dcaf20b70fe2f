"""Turns an HTTP request of a program's own client into a model's request, and the reply into a response.

A body in the endpoint's own format is forwarded. Any other is translated, as far as text, files and tools go.
Only a forwarded one is streamed as the model writes, since a translated reply is reworked once it is whole.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

import orjson

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import NotConfiguredError, RequestError
from meta_harness.models.attachments import MOST_IMAGE_TOKENS
from meta_harness.models.base import STORED_INPUT, ForwardedRequest, ModelReply, ModelRequest
from meta_harness.models.client import ModelClient
from meta_harness.models.endpoint import host_of
from meta_harness.models.events import as_stream
from meta_harness.models.faults import GARBLED, load_json
from meta_harness.models.formats import FORMATS, Format, Json, Reading, json_text
from meta_harness.models.providers import provider_spec
from meta_harness.models.request import parse_request
from meta_harness.models.streams import Relay, Send

_HEADERS = ("anthropic-beta", "anthropic-version", "openai-beta")
# The paths of the clouds' own clients, which name the model.
_AZURE_PATH = re.compile(r"^/openai(?:/v1|/deployments/(?P<model>[^/]+))?(?=/)")
_CLAUDE_PATH = re.compile(
    r"(?:/model/|/projects/.+/publishers/anthropic/models/)(?!count-tokens:)(?P<model>.+)"
    r"(?:/invoke|:rawPredict|:streamRawPredict)"
)
_MOST_REPLIES = 128
# The provider runs these itself, for fees and tokens that no request bounds, and with the network.
_HOSTED_TOOLS = re.compile(r"web_|code_(execution|interpreter)|file_search|image_generation|mcp|advisor")
_UNBOUNDED_FIELDS = (
    *("web_search_options", "mcp_servers", "plugins", "background", "audio"),
    *("models", "fallbacks", "best_of", "n_predict"),
)
_THINKING_SETTINGS = ("thinking", "reasoning", "reasoning_effort")
_PRICED_FIELDS = ("service_tier", "speed", "inference_geo")
_USUAL_TIERS = (None, "auto", "default", "standard", "standard_only", "global")
_FILE_PARTS = ("document", "file", "input_file", "item_reference", "video_url")
_IMAGE_PARTS = ("image", "image_url", "input_image")


@dataclass(frozen=True)
class HttpCall:
    """A request for a model's reply, as a client sent it."""

    format: Format
    body: Json
    headers: dict[str, str]
    """Those that are sent on."""
    reading: Reading
    is_retry: bool
    """The providers' own SDKs say so."""

    @property
    def model(self) -> str:
        return str(self.body["model"])

    @property
    def is_streamed(self) -> bool:
        return bool(self.body.get("stream") and self.format.limit_fields)

    def request(self, client: ModelClient, table: str, send: Send | None = None) -> ModelRequest:
        """Raises NotConfiguredError for what this model cannot be asked. `send` gets a stream's events."""
        if _speaks(client.config, self.format.api):
            self._check_bounded(client.config, table)
            return self._forwarded(client, send)
        try:
            if self.reading.lost:
                raise RequestError(f"It has {', '.join(dict.fromkeys(self.reading.lost))}.")
            return parse_request(self._arguments(client.config.settings), client.config)
        except RequestError as error:
            if error.kind == "context_overflow":
                raise
            provider = "anthropic" if self.format.api == "messages" else "openai"
            api = f' and `api = "{self.format.api}"`' if self.format.api in ("chat", "responses") else ""
            raise NotConfiguredError(
                f"A request in the {self.format.title} format cannot be translated for {client.config.name}. "
                f'{error} Give [{table}] an endpoint that takes it, with `provider = "{provider}"`{api}.'
            ) from None

    def is_estimated(self, config: ModelConfig) -> bool:
        """Whether it asks for a count of tokens that the endpoint cannot give."""
        return self.format.api == "count_tokens" and not _speaks(config, self.format.api)

    def response(self, reply: ModelReply, reply_id: str = "") -> Json:
        """`reply_id` is for a translated reply. Frameworks take two messages with one id to be the same."""
        reply = replace(reply, text=self.reading.answer(reply.text))
        text = reply.raw or json_text(self.format.write(reply, self.body, reply_id))
        if self.is_streamed:
            events = as_stream(self.format.api, orjson.loads(text), self.body, iter(reply.pieces))
            return stream_response(events)
        return _response(200, text)

    def _limit(self) -> int | None:
        limits = [self.body[key] for key in self.format.limit_fields if self.body.get(key) is not None]
        return min(map(_count, limits), default=None)

    def _arguments(self, settings: Json) -> Json:
        """The user's settings outrank an app's options, as they do in a body that is forwarded."""
        reading = self.reading
        sets_effort = any(map(settings.get, _THINKING_SETTINGS)) or "effort" in settings.get(
            "output_config", {}
        )
        return {
            "messages": reading.messages,
            "system": "\n\n".join([*reading.system, *reading.instructions]) or None,
            "tools": reading.tools,
            "stop": reading.stop,
            "max_tokens": self._limit(),
            "schema": reading.schema,
            "temperature": None if "temperature" in settings else reading.temperature,
            "effort": None if sets_effort else reading.effort,
        }

    def _forwarded(self, client: ModelClient, send: Send | None) -> ForwardedRequest:
        reading = self.reading
        body = {key: value for key, value in self.body.items() if key not in ("stream", "stream_options")}
        body["model"] = client.config.name
        request = ForwardedRequest(
            messages=tuple(reading.messages) or ({"role": "user", "content": ""},),
            max_tokens=client.config.max_tokens,
            system="\n\n".join(reading.system) or None,
            tools=tuple(reading.tools),
            stop=tuple(reading.stop),
            api=self.format.api,
            body=body,
            headers=self.headers,
            limit_fields=tuple(key for key in self.format.limit_fields if body.get(key) is not None),
            replies=_count(body.get("n") or 1, _MOST_REPLIES),
            unseen_tokens=_unseen_tokens(body),
            file_bytes=reading.file_bytes,
            relay=Relay(self.format.api, self.body, send) if send and self.is_streamed else None,
        )
        if not self.format.limit_fields:
            return replace(request, max_tokens=0)
        if limit := self._limit():
            return replace(request, max_tokens=min(limit, client.thinking.longest_reply))
        return replace(request, max_tokens=client.thinking.most_output_tokens(request))

    def _check_bounded(self, config: ModelConfig, table: str) -> None:
        body = self.body
        kinds = [str(tool.get("type")) for tool in body["tools"]] if self.reading.tools else []
        if used := [*filter(_HOSTED_TOOLS.match, kinds), *filter(body.get, _UNBOUNDED_FIELDS)]:
            raise NotConfiguredError(
                f"A request uses `{used[0]}`, whose cost is not known in advance, so no budget could hold. "
                "Leave it out, or use a tool that the app runs itself."
            )
        for key in _PRICED_FIELDS:
            if body.get(key) not in _USUAL_TIERS and key not in config.settings:
                raise NotConfiguredError(
                    f"A request sets `{key}`, which changes the price. To have that counted, set "
                    f"`[{table}] settings = {{ {key} = {json_text(body[key])} }}`."
                )


def read_http(request: Json, names: list[str]) -> HttpCall | Json:
    """The call that a request makes, or the response to one that needs no model. `names` are the models'."""
    path = request["path"].partition("?")[0].rstrip("/")
    path = re.sub(r"^(/v1)+(?=/)", "", path)
    named = _AZURE_PATH.match(path) or _CLAUDE_PATH.fullmatch(path)
    if named:
        path = path[named.end() :] or "/messages"
    if request["method"] != "POST":
        return _listing(path, names)
    if path not in FORMATS:
        raise NotConfiguredError(
            f"The gateway does not serve {path[:100]}, only {', '.join(FORMATS)} and /models. "
            "For another service, give its client that service's address, and add it to `[app] hosts`."
        )
    form = FORMATS[path]
    try:
        body = load_json(request["body"])
        if named and named["model"]:
            body = body | {"model": unquote(named["model"])}
        # Fails for what is nested too deeply to be sent on.
        orjson.dumps([[body]])
        if not isinstance(body["model"], str):
            raise TypeError("`model` must be a text")
        if not isinstance(body.get("stream_options") or {}, dict):
            raise TypeError("`stream_options` must be an object")
        headers = {name: request["headers"][name] for name in _HEADERS if name in request["headers"]}
        if named and path == "/messages":
            body.pop("anthropic_version", None)
            if betas := body.pop("anthropic_beta", None):
                headers["anthropic-beta"] = ",".join(betas)
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise ValueError("a header is not plain ASCII")
        is_retry = request["headers"].get("x-stainless-retry-count", "0") != "0"
        return HttpCall(form, body, headers, form.read(body), is_retry)
    except GARBLED as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise RequestError(f"The request is not in the {form.title} format: {problem}.") from None


def error_response(status: int, message: str, kind: str | None = None) -> Json:
    """In a form that both providers' clients read, and do not retry."""
    code = {"context_overflow": "context_length_exceeded", "filtered": "content_filter"}.get(kind or "", kind)
    error = {"type": "invalid_request_error", "message": message, "code": code}
    return _response(status, json_text({"type": "error", "error": error}))


def stream_response(events: str) -> Json:
    return _response(200, events, "text/event-stream")


def _listing(path: str, names: list[str]) -> Json:
    """With the fields of both providers."""
    common = {"object": "model", "type": "model", "created": 1, "created_at": "1970-01-01T00:00:01Z"}
    models = {name: {"id": name, "display_name": name, "owned_by": "system", **common} for name in names}
    if path == "/models":
        return _response(200, json_text({"object": "list", "data": list(models.values()), "has_more": False}))
    if model := models.get(path.removeprefix("/models/")):
        return _response(200, json_text(model))
    return error_response(404, f"The gateway has nothing at {path[:100]}.")


def _speaks(config: ModelConfig, api: str) -> bool:
    if api == "count_tokens":
        return config.provider == "anthropic"
    if config.provider == "local":
        return False
    if config.provider not in ("openai", "azure"):
        default, *_ = provider_spec(config.provider).dialects
        return api == (config.api or default)
    if api == "embeddings" or config.api:
        return api in ("embeddings", config.api)
    # Few compatible servers have Responses.
    own = provider_spec("openai").url
    has_responses = config.provider == "azure" or host_of(config.base_url or own) == host_of(own)
    return api == "chat" or (api == "responses" and has_responses)


def _unseen_tokens(body: Json) -> int | None:
    kinds = list(_part_types([body.get("messages"), body.get("input")]))
    if any(map(body.get, STORED_INPUT)) or any(kind in _FILE_PARTS for kind in kinds):
        return None
    return MOST_IMAGE_TOKENS * sum(kind in _IMAGE_PARTS for kind in kinds)


def _part_types(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield value.get("type")
        value = [value.get("content"), value.get("output")]
    if isinstance(value, list):
        for each in value:
            yield from _part_types(each)


def _count(value: Any, most: float = float("inf")) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise RequestError(f"{str(value)[:40]} is no valid limit on tokens or number of replies.")
    return value


def _response(status: int, body: str, content_type: str = "application/json") -> Json:
    return {"status": status, "headers": {"content-type": f"{content_type}; charset=utf-8"}, "body": body}
