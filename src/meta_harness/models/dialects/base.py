"""What the dialects share."""

import json as plain_json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from meta_harness.models.base import ModelReply, ModelRequest
from meta_harness.models.thinking import has_marker

_SURROGATE = re.compile("[\ud800-\udfff]")


class Json(Protocol):
    """As `orjson`, which an export lacks. `loads` raises a ValueError for what is not JSON."""

    @property
    def dumps(self) -> Callable[[Any], bytes]: ...

    @property
    def loads(self) -> Callable[[str | bytes], Any]: ...


class Dialect(ABC):
    """One model at one endpoint. It sends nothing itself."""

    def __init__(self, url: str, name: str, settings: Mapping[str, Any], json: Json) -> None:
        self.url, self._name, self._settings, self._json = url, name, settings, json

    @abstractmethod
    def encode(self, request: ModelRequest, *, enforce_choices: bool) -> dict[str, Any]: ...

    @abstractmethod
    def decode(self, payload: dict[str, Any]) -> ModelReply:
        """Counts that the endpoint left out are 0, and inline thinking stays in the text.

        A garbled payload raises a lookup or type error, and an unfinished one TransientError.
        """

    def adapt(self, body: dict[str, Any], complaint: str) -> bool:
        """Stops sending a default of ours that the endpoint complains of. Returns whether `body` held one."""
        return False


def count(usage: Any, field: str) -> int:
    """A token count from a usage object; 0 if it is absent or makes no sense."""
    value = usage.get(field) if isinstance(usage, dict) else None
    return int(value) if isinstance(value, int | float) and 0 < value < 2**31 else 0


def load(text: str | bytes, json: Json) -> Any:
    """JSON, with U+FFFD for cut UTF-8 and for half a surrogate pair. Raises ValueError if it is no JSON."""
    with suppress(ValueError):
        return json.loads(text)
    try:
        value = plain_json.loads(text if isinstance(text, str) else text.decode(errors="replace"))
        return json.loads(mend_unicode(plain_json.dumps(value, ensure_ascii=False)))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def mend_unicode(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def tool_call(call_id: Any, name: Any, written: Any, json: Json) -> dict[str, Any]:
    """Broken arguments are the model's own answer, and paid for, so the harness gets them."""
    arguments = written or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = load(arguments, json)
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
