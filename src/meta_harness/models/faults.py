"""Tells apart the ways in which an endpoint fails: for now, for good, or through the request."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from meta_harness.errors import ProviderRefusedError, RequestError

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|prompt is too long|input is too long|maximum context length"
    r"|maximum model length|exceeds? (the )?(model's |available |maximum )?context (window|size|limit|length)"
    r"|context length is only|exceeds the maximum number of tokens|context length exceeded",
    re.IGNORECASE,
)
_WINDOW = re.compile(r"context length is (?:only )?(\d{1,12})")
_NO_CREDIT = re.compile(
    r"insufficient_quota|billing_error|billing_hard_limit|credit balance|key limit exceeded",
    re.IGNORECASE,
)
_SPEND_LIMIT = re.compile(r"spend_limit_(reached|exceeded)|specified (workspace )?API usage limits")
_FILTERED = re.compile(r"content_filter|content_policy_violation|invalid_prompt|content filtering policy")
NEEDS_RESPONSES = re.compile(r"v1/responses|Responses API")
"""Found in an endpoint's complaint if the request must go to the Responses API."""
_UNKNOWN_MODEL = re.compile(r"is not a valid model ID|model_not_found")
_MODERATED = re.compile(r"moderation|flagged", re.IGNORECASE)
_KEY_ADVICE = "Check the key, and that `[model] api_key_env` names its variable."


class TransientError(Exception):
    """An attempt failed for a reason that may pass.

    `kind` is `unreachable` (no connection), `rate_limit`, `timeout`, `final` (the endpoint asks for no
    retry) or `other`. `billed` says that the model may have run, so the provider may charge for the attempt.
    """

    def __init__(
        self, message: str, kind: str = "other", retry_after_s: float | None = None, *, billed: bool = False
    ) -> None:
        super().__init__(message)
        self.billed = billed
        self.kind = kind
        self.retry_after_s = retry_after_s


class RejectedError(Exception):
    """The endpoint turned a request down. The request, the settings or the endpoint may be the cause."""


def retry_after_s(headers: Mapping[str, str]) -> float | None:
    """The wait that a response asks for, by `retry-after-ms` or by `retry-after` in seconds or as a date."""
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            seconds = float(headers.get(name, "")) * unit_s
            return max(0.0, seconds) if math.isfinite(seconds) else None
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return None


def is_transient(status: int) -> bool:
    return status in (408, 409, 429) or (status >= 500 and status != 501)


def account_fault(status: int, detail: str) -> ProviderRefusedError | None:
    """The error if the account must be seen to. Its advice holds for the model and the proposer alike."""
    said = f"HTTP {status}: {detail}"
    if _SPEND_LIMIT.search(detail):
        return ProviderRefusedError(
            f"The account has reached its spend limit at the provider ({said}). Raise the limit there, or "
            "wait until it resets, then run again. All that was paid for is kept."
        )
    if status == 402 or _NO_CREDIT.search(detail):
        return ProviderRefusedError(f"The model's account has no credit ({said}). Add some, then run again.")
    if status < 500 and status != 429 and "anthropic-workspace-id" in detail.lower():
        return ProviderRefusedError(
            f"The key needs the right workspace ({said}). Set `workspace_id` under [model] and [proposer]."
        )
    return None


def classify(status: int, detail: str, headers: Mapping[str, str], max_tokens: int) -> Exception:
    """The exception for an HTTP error. `detail` is the endpoint's own account of it, with no key in it."""
    said = f"HTTP {status}: {detail}"
    if refusal := account_fault(status, detail):
        return refusal
    if status in (400, 403) and _FILTERED.search(detail):
        return RequestError(f"The provider's content filter blocked the call ({said}).", "filtered")
    if status in (400, 404) and NEEDS_RESPONSES.search(detail):
        return RejectedError(said)
    if status in (401, 407) or (status == 403 and not _MODERATED.search(detail)):
        return ProviderRefusedError(f"The model's endpoint denied access ({said}). {_KEY_ADVICE}")
    if status != 429 and _OVERFLOW.search(detail):
        window = _WINDOW.search(detail)
        if window and int(window[1]) <= max_tokens:
            return ProviderRefusedError(
                f"A reply of {max_tokens} tokens fills the window ({said}). Lower `[model] max_tokens`."
            )
        return RequestError(
            f"The prompt does not fit the model's context window ({said}).", "context_overflow"
        )
    should_retry = headers.get("x-should-retry")
    if is_transient(status) or should_retry == "true":
        kind = "final" if should_retry == "false" else "rate_limit" if status == 429 else "other"
        return TransientError(said, kind, retry_after_s(headers))
    if status in (400, 403, 413, 422) and not _UNKNOWN_MODEL.search(detail):
        return RejectedError(said)
    return ProviderRefusedError(
        f"The endpoint does not serve this model ({said}). Check `[model] name` and `base_url`; "
        "an OpenAI-compatible URL usually ends in /v1."
    )
