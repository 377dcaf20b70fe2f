"""How requests and replies are written for each API. Standard library only, since exports carry it."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from meta_harness.errors import ProviderRefusedError, RequestError
from meta_harness.models.base import ABOUT_SCHEMA, DEFAULT_MAX_TOKENS, ModelReply, ModelRequest
from meta_harness.models.dialects.base import Dialect, Json
from meta_harness.models.dialects.chat import ChatDialect
from meta_harness.models.dialects.messages import MessagesDialect
from meta_harness.models.dialects.responses import ResponsesDialect
from meta_harness.models.endpoint import ANTHROPIC_HEADERS, DEFAULT_URLS, host_of
from meta_harness.models.faults import NEEDS_RESPONSES, RejectedError, TransientError

DIALECTS: dict[str, type[ChatDialect | MessagesDialect | ResponsesDialect]] = {
    "chat": ChatDialect,
    "messages": MessagesDialect,
    "responses": ResponsesDialect,
}
REJECTIONS = (RejectedError, RequestError, ProviderRefusedError)
"""The failures that `Translator.retry` may find a way around."""

_LIMIT_REACHED = re.compile(r"output limit was reached")
_ABOUT_LIMIT = re.compile(r"max_(completion_|output_|new_)?tokens|in the completion|output tokens")


class Draft(NamedTuple):
    """A request, as it is about to be sent."""

    request: ModelRequest
    dialect: Dialect
    body: dict[str, Any]
    enforces_choices: bool


class Translator:
    """Chooses one model's dialect, and learns from complaints what its endpoint does not take.

    `model` holds the keys of `[model]`. It sends nothing itself.
    """

    def __init__(self, model: Mapping[str, Any], json: Json) -> None:
        self.headers: dict[str, str] = {}
        self._api = model.get("api")
        if model["provider"] == "anthropic":
            self._api, self.headers = "messages", dict(ANTHROPIC_HEADERS)
            if workspace := model.get("workspace_id"):
                self.headers["anthropic-workspace-id"] = workspace
        self._dialects = {
            api: DIALECTS[api](model["name"], model["base_url"], model["settings"], json)
            for api in ([self._api] if self._api else ["chat", "responses"])
        }
        self.url = self._dialects[self._api or "chat"].url
        # For calls with tools and without. OpenAI's current models take tools only through Responses.
        self._needs_responses = {True: host_of(self.url) == host_of(DEFAULT_URLS["openai"]), False: False}
        self._unenforceable: set[int] = set()

    def draft(self, request: ModelRequest) -> Draft:
        api = self._api or ("responses" if self._needs_responses[bool(request.tools)] else "chat")
        enforce = bool(request.choices) and hash(request.choices) not in self._unenforceable
        dialect = self._dialects[api]
        return Draft(request, dialect, dialect.encode(request, enforce_choices=enforce), enforce)

    def decode(self, draft: Draft, payload: Any) -> ModelReply:
        """Raises TransientError for a payload that holds no reply."""
        try:
            return draft.dialect.decode(payload)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise TransientError(
                f"the reply was not in the format of {draft.dialect.url}", billed=True
            ) from None

    def retry(self, draft: Draft, error: Exception) -> Draft | ModelReply:
        """What to send in place of a rejected draft, or the reply that the rejection stands for.

        Raises the error if there is neither.
        """
        request, complaint = draft.request, str(error)
        if isinstance(error, RejectedError):
            if _LIMIT_REACHED.search(complaint):
                spent = request.max_tokens
                return ModelReply("", 0, spent, "length", thinking="", thinking_tokens=spent)
            if NEEDS_RESPONSES.search(complaint) and not self._api and isinstance(draft.dialect, ChatDialect):
                self._needs_responses[bool(request.tools)] = True
                return self.draft(request)
            if draft.dialect.adapt(draft.body, complaint):
                return self.draft(request)
        # Room for thinking or for long work may be more than the model writes or its window has left.
        if request.max_tokens > DEFAULT_MAX_TOKENS and _ABOUT_LIMIT.search(complaint):
            return self.draft(replace(request, max_tokens=max(request.max_tokens // 2, DEFAULT_MAX_TOKENS)))
        if not (
            isinstance(error, RejectedError) and draft.enforces_choices and ABOUT_SCHEMA.search(complaint)
        ):
            raise error
        if not self._unenforceable:
            logging.getLogger(__name__).warning(
                "The endpoint rejects the schema for `choices`, so they are asked for but not enforced."
            )
        # Kept for each list, so that one candidate's odd list changes nothing for another.
        self._unenforceable.add(hash(request.choices))
        return self.draft(request)
