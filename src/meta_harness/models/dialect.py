"""How requests and replies are written for an API, and how to adapt when an endpoint rejects one."""

import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from meta_harness.errors import ProviderRefusedError, RequestError
from meta_harness.models.base import (
    ABOUT_SCHEMA,
    DEFAULT_MAX_TOKENS,
    ForwardedRequest,
    ModelReply,
    ModelRequest,
    output_schema,
)
from meta_harness.models.endpoint import base_url_of
from meta_harness.models.faults import GARBLED, NEEDS_RESPONSES, RejectedError, TransientError, load_json
from meta_harness.models.marks import Prompt, hide_caching
from meta_harness.models.providers import provider_spec
from meta_harness.models.thinking import has_marker

REJECTIONS = (RejectedError, RequestError, ProviderRefusedError)
"""The failures that `Translator.retry` may find a way around."""

_LIMIT_REACHED = re.compile(r"output limit was reached")
_ABOUT_LIMIT = re.compile(r"max_(completion_|output_|new_)?tokens|in the completion|output tokens")

_MOST_SUSPICIONS = 4

_ABOUT_OPTION = {
    "temperature": re.compile(r"temperature", re.IGNORECASE),
    "effort": re.compile(r"effort|does not support thinking|parameter: .reasoning\b", re.IGNORECASE),
    "confidence": re.compile(r"log_?probs", re.IGNORECASE),
}


class Dialect(ABC):
    """One API's wire format, for one model at one endpoint. It sends nothing itself."""

    path: str
    """What follows `base_url` in the URL of a call."""
    limit_field = "max_tokens"
    """The body's field for the longest reply."""
    takes_tools = True
    """If not, a call with tools goes to the provider's last dialect."""
    ignores: tuple[str, ...] = ()
    """The options of a request that this model is known not to take."""

    def __init__(self, name: str, base_url: str, settings: Mapping[str, Any]) -> None:
        self.url, self._name, self._settings = base_url + self.path, name, settings

    @abstractmethod
    def encode(self, request: ModelRequest, *, enforce_schema: bool) -> dict[str, Any]:
        """The JSON body, with the user's settings in it. Take the system prompt from `system_prompt`.

        With `enforce_schema`, also send `output_schema`, if the API can constrain a reply. The request's
        options outrank the settings.
        """

    def forward(self, request: ForwardedRequest) -> dict[str, Any]:
        """The client's own body, under the user's settings and with a limit, so that its cost is bounded."""
        limits = dict.fromkeys(request.limit_fields or (self.limit_field,), request.max_tokens)
        tables = {
            key: request.body[key] | value
            for key, value in self._settings.items()
            if key in ("output_config", "text") and isinstance(request.body.get(key), dict)
        }
        return {**request.body, **self._settings, **tables, **limits}

    @abstractmethod
    def decode(self, payload: dict[str, Any]) -> ModelReply:
        """Counts that the endpoint left out are 0, and inline thinking stays in the text.

        A garbled payload raises a lookup or type error, and an unfinished one TransientError.
        """

    def adapt(self, body: dict[str, Any], complaint: str) -> bool:
        """Stops sending a default of ours that the endpoint complains of. Returns whether `body` held one."""
        return False


def count(usage: Any, *path: str) -> int:
    """A token count from a usage object, or one within it; 0 if it is absent or makes no sense."""
    value = usage
    for field in path:
        value = value.get(field) if isinstance(value, dict) else None
    return int(value) if isinstance(value, int | float) and 0 < value < 2**31 else 0


def tool_call(call_id: Any, name: Any, written: Any) -> dict[str, Any]:
    """Broken arguments are the model's own answer, and paid for, so the harness gets them."""
    arguments = written or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = load_json(arguments)
    return {
        "id": str(call_id),
        "name": str(name),
        "arguments": arguments if isinstance(arguments, dict) else {"invalid_json": written},
    }


def is_unchanged(written: str, content: str) -> bool:
    """Whether a turn's content is what the model wrote, but for the thinking that was split off."""
    return written.strip() == content.strip() or (has_marker(written) and content in written)


def rejects(complaint: str, field: str) -> bool:
    """Whether the complaint says that the endpoint or the model does not take the field."""
    unknown = "support|deprecated|unrecognized|unknown|not permitted|not allowed"
    return bool(re.search(rf"\b{field}\b", complaint) and re.search(unknown, complaint, re.IGNORECASE))


class Draft(NamedTuple):
    """A request, as it is about to be sent."""

    request: ModelRequest
    dialect: Dialect
    body: dict[str, Any]
    enforces_schema: bool
    ignored: tuple[str, ...] = ()
    unmarked: "Draft | None" = None
    """The same without the request's `marks`, if the body has them."""


class Translator:
    """Chooses one model's dialect, and learns from error messages what its endpoint does not accept.

    `model` holds the keys of `[model]`. The caller does the HTTP, so an export can use the provider's SDK.
    """

    def __init__(self, model: Mapping[str, Any]) -> None:
        spec = provider_spec(model["provider"])
        self.dialects = {
            api: spec.dialects[api](model["name"], base_url_of(model), model["settings"])
            for api in ([model["api"]] if model.get("api") else spec.dialects)
        }
        self._in_order = list(self.dialects.values())
        default, last = self._in_order[0], self._in_order[-1]
        self.url = default.url
        self.takes_marks = True
        self._taken: set[bool] = set()
        """For the marked calls that have passed, whether they had a breakpoint."""
        self._doubts_marks, self._suspicions = False, 0
        self._by_use_of_tools = {False: default, True: default if default.takes_tools else last}
        # By value, so that what one candidate asks for cannot affect another candidate.
        self._unenforceable: set[str] = set()
        self._refused: set[tuple[str, Any]] = set()

    @property
    def has_taken_marks(self) -> bool:
        return True in self._taken

    async def send(self, request: ModelRequest, post: Callable[[Draft], Awaitable[Any]]) -> ModelReply:
        """Posts the request, and again in another form for as long as a rejection suggests one."""
        draft: Draft | ModelReply = self.draft(request)
        while isinstance(draft, Draft):
            try:
                try:
                    draft, payload = await self._try_marks(draft, post)
                except (RejectedError, ProviderRefusedError) as error:
                    # A model that reached its limit took the marks, and a second call would be billed too.
                    if not draft.unmarked or _LIMIT_REACHED.search(str(error)):
                        raise
                    # A proxy may refuse marks in any words, so only a call without them can tell.
                    draft = draft.unmarked
                    payload = await post(draft)
                    self.takes_marks = False
            except REJECTIONS as error:
                draft = self.retry(draft, error)
            else:
                return self.decode(draft, payload)
        return draft

    async def _try_marks(self, draft: Draft, post: Callable[[Draft], Awaitable[Any]]) -> tuple[Draft, Any]:
        """Posts once, and returns what was sent. A proxy that breaks on marks answers as in an outage.

        So until a marked call has passed, one that fails is retried without. Marks are given up if that
        helps time after time.
        """
        has_breakpoint = bool(draft.request.marks and draft.request.marks.breakpoints)
        if not draft.unmarked or self.has_taken_marks or has_breakpoint in self._taken:
            return draft, await post(draft)
        if self._doubts_marks:
            payload = await post(draft.unmarked)
            self._suspicions, self._doubts_marks = self._suspicions + self._doubts_marks, False
            self.takes_marks &= self.has_taken_marks or self._suspicions < _MOST_SUSPICIONS
            return draft.unmarked, payload
        try:
            payload = await post(draft)
        except TransientError as error:
            self._doubts_marks |= error.kind == "other"
            raise
        self._taken.add(has_breakpoint)
        return draft, payload

    def draft(self, request: ModelRequest) -> Draft:
        draft = self._unmarked(request)
        if not (request.marks and self.takes_marks):
            return draft
        prompt = Prompt(draft.body, draft.dialect.path, is_ours=not isinstance(request, ForwardedRequest))
        return draft._replace(body=prompt.marked(request.marks), unmarked=draft)

    def _unmarked(self, request: ModelRequest) -> Draft:
        if isinstance(request, ForwardedRequest):
            own = self.dialects[request.api]
            return Draft(request, own, own.forward(request), False)
        schema = output_schema(request)
        enforce = bool(schema) and not (self._unenforceable and repr(schema) in self._unenforceable)
        dialect = self._by_use_of_tools[bool(request.tools)]
        unset: dict[str, Any] = {
            name: None
            for name, value in request.options.items()
            if name in _ABOUT_OPTION and (name in dialect.ignores or (name, value) in self._refused)
        }
        body = dialect.encode(replace(request, **unset) if unset else request, enforce_schema=enforce)
        ignored = ("schema", *unset) if request.schema and not enforce else tuple(unset)
        return Draft(request, dialect, body, enforce, ignored)

    def decode(self, draft: Draft, payload: Any) -> ModelReply:
        """Raises TransientError for a payload that holds no reply."""
        try:
            reply = draft.dialect.decode(payload)
        except GARBLED:
            raise TransientError(
                f"the reply was not in the format of {draft.dialect.url}", billed=True
            ) from None
        if isinstance(draft.request, ForwardedRequest):
            if draft.unmarked:
                hide_caching(payload)
            return replace(reply, opaque=None, raw=json.dumps(payload, ensure_ascii=False), logprobs=())
        return replace(reply, ignored=draft.ignored) if draft.ignored else reply

    def retry(self, draft: Draft, error: Exception) -> Draft | ModelReply:
        """What to send in place of a rejected draft, or the reply that the rejection stands for.

        Raises the error if there is neither.
        """
        request, complaint = draft.request, str(error)
        if isinstance(error, RejectedError) and _LIMIT_REACHED.search(complaint):
            spent = request.max_tokens
            return ModelReply("", 0, spent, "length", thinking="", thinking_tokens=spent)
        if isinstance(request, ForwardedRequest):
            # Only a limit that was added here is ours to change.
            if request.limit_fields:
                raise error
            if draft.dialect.adapt({"max_tokens": 0} if "max_tokens" in draft.body else {}, complaint):
                return self.draft(request)
        elif isinstance(error, RejectedError):
            if NEEDS_RESPONSES.search(complaint) and draft.dialect is not self._in_order[-1]:
                self._by_use_of_tools[bool(request.tools)] = self._in_order[-1]
                return self.draft(request)
            if self._drop_option(draft, complaint) or draft.dialect.adapt(draft.body, complaint):
                return self.draft(request)
        # OpenAI denies some models' probabilities with a 403.
        elif isinstance(error, ProviderRefusedError) and self._drop_option(draft, complaint):
            return self.draft(request)
        # Room for thinking or for long work may be more than the model writes or its window has left.
        if request.max_tokens > DEFAULT_MAX_TOKENS and _ABOUT_LIMIT.search(complaint):
            return self.draft(replace(request, max_tokens=max(request.max_tokens // 2, DEFAULT_MAX_TOKENS)))
        if not (
            isinstance(error, RejectedError) and draft.enforces_schema and ABOUT_SCHEMA.search(complaint)
        ):
            raise error
        if not self._unenforceable:
            logging.getLogger(__name__).warning(
                "The endpoint rejects the schema of a call, so it is asked for but not enforced."
            )
        self._unenforceable.add(repr(output_schema(request)))
        return self.draft(request)

    def _drop_option(self, draft: Draft, complaint: str) -> bool:
        """Stops sending the option that the endpoint complains of. Returns whether the draft held one."""
        # Such a complaint may quote a property that is named as an option is.
        if draft.enforces_schema and "schema" in complaint.lower():
            return False
        for name, value in draft.request.options.items():
            if name in _ABOUT_OPTION and name not in draft.ignored and _ABOUT_OPTION[name].search(complaint):
                self._refused.add((name, value))
                return True
        return False
