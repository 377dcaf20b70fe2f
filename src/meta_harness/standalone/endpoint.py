"""Calls the endpoint that a harness was tested with, in the same words. No retries, cache or budget."""

import json
from types import SimpleNamespace
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from meta_harness.errors import MetaHarnessError
from meta_harness.models.base import ModelReply, ModelRequest
from meta_harness.models.choices import ABOUT_SCHEMA
from meta_harness.models.dialects import DIALECTS
from meta_harness.models.endpoint import find_key, find_proxy
from meta_harness.models.faults import RejectedError, TransientError, classify

_JSON = SimpleNamespace(
    dumps=lambda value: json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(),
    loads=json.loads,
)


class Endpoint:
    """From the `model` of `task.json`."""

    def __init__(self, model: dict[str, Any]) -> None:
        if model["provider"] == "local":
            raise MetaHarnessError("The local model is not exported. Pass your own as `load(model=…)`.")
        self._dialect = DIALECTS[model["provider"]](
            model["name"], model["base_url"], model["settings"], _JSON
        )
        self._key = find_key(model["provider"], model["base_url"], model["api_key_env"])
        self._timeout_s = model["timeout_s"]

    def ask(self, request: ModelRequest) -> ModelReply:
        """Raises RequestError for a prompt past the window, and MetaHarnessError for any other failure."""
        enforce = bool(request.choices)
        while True:
            body = self._dialect.encode(request, enforce_choices=enforce)
            try:
                return self._dialect.decode(self._post(body, request.max_tokens))
            except RejectedError as error:
                if self._dialect.adapt(body, str(error)):
                    continue
                if not (enforce and ABOUT_SCHEMA.search(str(error))):
                    raise MetaHarnessError(f"{self._dialect.url} rejected the request: {error}") from None
                enforce = False
            except (TransientError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                raise MetaHarnessError(f"{self._dialect.url} gave no usable reply: {error}") from None

    def _post(self, body: dict[str, Any], max_tokens: int) -> Any:
        headers = {"Content-Type": "application/json", **self._dialect.headers}
        request = Request(self._dialect.url, _JSON.dumps(body), headers)
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        proxy = find_proxy(self._dialect.url)
        opener = build_opener(ProxyHandler({request.type: proxy} if proxy else {}))
        try:
            with opener.open(request, timeout=self._timeout_s) as reply:
                return json.load(reply)
        except HTTPError as error:
            with error:
                detail = error.read().decode(errors="replace")
            detail = detail.replace(self._key, "[hidden]") if self._key else detail
            raise classify(error.code, detail[:2000], {}, max_tokens) from None
