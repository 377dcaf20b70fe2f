"""Calls the endpoint that a harness was tested with, in the same words. No retries, cache or budget."""

import json
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from meta_harness.errors import MetaHarnessError
from meta_harness.models.base import ModelReply, ModelRequest
from meta_harness.models.dialects import REJECTIONS, Draft, Translator
from meta_harness.models.dialects.base import load, mend_unicode
from meta_harness.models.endpoint import find_key, find_proxy
from meta_harness.models.faults import RejectedError, TransientError, classify
from meta_harness.models.thinking import Asker, Calls


def _dumps(value: Any) -> bytes:
    return mend_unicode(json.dumps(value, ensure_ascii=False, separators=(",", ":"))).encode()


_JSON = SimpleNamespace(dumps=_dumps, loads=lambda text: json.loads(_dumps(json.loads(text))))


class _Sent(NamedTuple):
    reply: ModelReply


class Endpoint:
    """From the `model` of `task.json`."""

    def __init__(self, model: dict[str, Any]) -> None:
        if model["provider"] == "local":
            raise MetaHarnessError("The local model is not exported. Pass your own as `load(model=…)`.")
        self._translator, self._asker = Translator(model, _JSON), Asker(model)
        self._key = find_key(model["provider"], model["base_url"], model["api_key_env"])
        self._timeout_s = model["timeout_s"]

    def ask(self, request: ModelRequest) -> ModelReply:
        """Raises RequestError for a prompt past the window, and MetaHarnessError for any other failure."""
        try:
            # `_send` blocks and never suspends, so this needs no event loop, and works inside the caller's.
            self._asker.ask(request, Calls(self._send, self._send, lambda *_: None)).send(None)
        except StopIteration as done:
            reply: ModelReply = done.value[1]
        except RejectedError as error:
            raise MetaHarnessError(f"{self._translator.url} rejected the request: {error}") from None
        except (TransientError, OSError, ValueError) as error:
            raise MetaHarnessError(f"{self._translator.url} gave no usable reply: {error}") from None
        return reply

    async def _send(self, request: ModelRequest) -> _Sent:
        draft: Draft | ModelReply = self._translator.draft(request)
        while isinstance(draft, Draft):
            try:
                draft = self._translator.decode(draft, self._post(draft))
            except REJECTIONS as error:
                assert isinstance(draft, Draft)
                draft = self._translator.retry(draft, error)
        return _Sent(draft)

    def _post(self, draft: Draft) -> Any:
        headers = {"Content-Type": "application/json", **self._translator.headers}
        request = Request(draft.dialect.url, _dumps(draft.body), headers)
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        proxy = find_proxy(draft.dialect.url)
        opener = build_opener(ProxyHandler({request.type: proxy} if proxy else {}))
        try:
            with opener.open(request, timeout=self._timeout_s) as reply:
                return load(reply.read(), _JSON)
        except HTTPError as error:
            with error:
                detail = error.read().decode(errors="replace")
            detail = detail.replace(self._key, "[hidden]") if self._key else detail
            raise classify(error.code, detail[:2000], {}, draft.request.max_tokens) from None
