"""Reads an HTTP response, and classifies a failure as temporary, permanent, or the request's fault."""

import json
import math
import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import urlsplit

import orjson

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
GARBLED = (ValueError, LookupError, TypeError, AttributeError)
"""What reading JSON in another form than the API's raises."""
NEEDS_RESPONSES = re.compile(r"v1/responses|Responses API")
"""Found in an endpoint's complaint if the request must go to the Responses API."""
_UNKNOWN_MODEL = re.compile(r"is not a valid model ID|model_not_found|model identifier is invalid")
_MODERATED = re.compile(r"moderation|flagged", re.IGNORECASE)
_KEY_ADVICE = "Check the key, and that `[model] api_key_env` names its variable; or your login at the cloud."
_SURROGATE = re.compile("[\ud800-\udfff]")
_DETAIL_CHARACTERS = 500
REAL_KEY_LENGTH = 20
"""Self-hosted servers take placeholder keys such as "none", which a reply may well contain."""
_ERROR_STATUS = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "invalid_prompt": 400,
    "overloaded_error": 529,
    "server_is_overloaded": 503,
}
_NO_CAPACITY = (429, 503, 529)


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


def is_caused_by(error: BaseException | None, kinds: tuple[type[Exception], ...]) -> bool:
    return error is not None and (isinstance(error, kinds) or is_caused_by(error.__context__, kinds))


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
    # Bedrock answers 424 when the model itself fails.
    if is_transient(status) or status == 424 or should_retry == "true":
        kind = "final" if should_retry == "false" else "rate_limit" if status == 429 else "other"
        return TransientError(said, kind, retry_after_s(headers))
    if status in (400, 403, 413, 422) and not _UNKNOWN_MODEL.search(detail):
        return RejectedError(said)
    return ProviderRefusedError(
        f"The endpoint does not serve this model ({said}). Check `[model] name` and `base_url`; "
        "an OpenAI-compatible URL usually ends in /v1."
    )


def read_response(
    status: int,
    headers: Mapping[str, str],
    content: bytes,
    max_tokens: int,
    secrets: Collection[str],
    proxy: str | None,
) -> dict[str, Any]:
    """The JSON of a successful response, without secrets. For any other, raises what `classify` gives."""
    content = without_secrets(content, secrets)
    try:
        payload = load_json(content)
    except ValueError:
        payload = None
    error = _error_in(payload)
    if status == 200 and error is None:
        if isinstance(payload, dict):
            return payload
        raise TransientError("the reply was not a JSON object", billed=True)
    detail = redact(content.decode(errors="replace") if error is None else _describe(error), secrets, proxy)
    if status != 200:
        raise classify(status, detail, headers, max_tokens)
    fault = classify(status := _status_of(error), detail, headers, max_tokens)
    if isinstance(fault, TransientError):
        # An error within a choice came while the model wrote.
        fault.billed = status not in _NO_CAPACITY or bool(
            isinstance(payload, dict) and payload.get("choices")
        )
    raise fault


def without_secrets(content: bytes, secrets: Collection[str]) -> bytes:
    for secret in secrets:
        if len(secret) >= REAL_KEY_LENGTH:
            content = content.replace(secret.encode(), b"[hidden]")
    return content


def redact(text: str, secrets: Collection[str], proxy: str | None) -> str:
    """The text on one printable line, short, and without the secrets or the proxy's password."""
    for secret in (*sorted(secrets, key=len, reverse=True), urlsplit(proxy or "").password):
        if secret:
            text = text.replace(secret, "[hidden]")
    printable = "".join(each if each.isprintable() else " " for each in text[:_DETAIL_CHARACTERS])
    return " ".join(printable.split())


def load_json(text: str | bytes) -> Any:
    """JSON, with U+FFFD for cut UTF-8 and for half a surrogate pair. Raises ValueError if it is no JSON."""
    try:
        return orjson.loads(text)
    except ValueError:
        return _load_mended(text)


def _load_mended(text: str | bytes) -> Any:
    try:
        value = json.loads(text if isinstance(text, str) else text.decode(errors="replace"))
        return orjson.loads(mend_unicode(json.dumps(value, ensure_ascii=False)))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def mend_unicode(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def _error_in(payload: Any) -> dict[str, Any] | None:
    """The error that a body reports. Routers put one in a 200, or in its choice, when generation fails."""
    match payload:
        case {"error": dict(error)} | {"choices": [{"error": dict(error)}, *_]} if error:
            return error
        case {"error": str(message)} if message:
            return {"message": message}
        case [{"error": dict(error)}]:
            return error
        case {"object": "error"}:
            return dict(payload)
    return None


def _status_of(error: dict[str, Any] | None) -> int:
    code, kind = (error or {}).get("code"), (error or {}).get("type")
    if str(code).isdecimal() and 400 <= int(str(code)) < 600:
        return int(str(code))
    return _ERROR_STATUS.get(str(code)) or _ERROR_STATUS.get(str(kind), 500)


def _describe(error: dict[str, Any]) -> str:
    parts = [error.get(field) for field in ("type", "code", "param", "message")]
    if isinstance(error.get("details"), dict):
        parts.insert(1, error["details"].get("error_code"))
    if isinstance(error.get("metadata"), dict):
        parts.append(error["metadata"].get("raw"))
    return ": ".join(dict.fromkeys(part for part in parts if part and isinstance(part, str)))
