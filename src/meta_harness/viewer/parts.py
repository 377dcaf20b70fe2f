"""Divides a step's text into the parts that a page shows: messages, documents or fields."""

from typing import Any, NamedTuple

import orjson

from meta_harness.harness.shell_agent import ends

MAX_CHARS = 12_000
_MAX_PARTS = 40


class Part(NamedTuple):
    """A message, a document, a field, or a whole text."""

    label: str
    text: str


def clip(text: str | None, limit: int = MAX_CHARS) -> str:
    """The start and the end of a long text."""
    return ends(text or "", limit)


def fields(detail: str | None) -> dict[str, Any]:
    """A step's `detail`. Empty unless it is a JSON object."""
    value = _parsed(detail)
    return value if isinstance(value, dict) else {}


def parts(text: str | None) -> list[Part]:
    """A conversation by message, a retrieval by document, an object by field, and anything else whole."""
    value = _parsed(text)
    try:
        if isinstance(value, dict) and value:
            found = [Part(key, _text(each)) for key, each in value.items()]
        elif _all_have(value, "role"):
            found = [_message(each) for each in value]
        elif _all_have(value, "text"):
            found = [_document(each) for each in value]
        else:
            found = [Part("", text)] if text else []
    except orjson.JSONEncodeError:  # Nested more deeply than orjson writes.
        found = [Part("", text or "")]
    if len(found) > _MAX_PARTS:
        half = _MAX_PARTS // 2
        found[half:-half] = [Part("", f"[… {len(found) - _MAX_PARTS:,} left out …]")]
    share = MAX_CHARS if len(text or "") <= MAX_CHARS else MAX_CHARS // len(found)
    return [Part(part.label[:100], clip(part.text, share)) for part in found]


def _parsed(text: str | None) -> Any:
    try:
        return orjson.loads(text or "")
    except orjson.JSONDecodeError:
        return None


def _all_have(value: Any, key: str) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(v, dict) and key in v for v in value)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def _message(message: dict[str, Any]) -> Part:
    said = [_text(value) for key, value in message.items() if key != "role" and value]
    return Part(_text(message["role"]), "\n".join(said))


def _document(document: dict[str, Any]) -> Part:
    rest = [_fact(key, value) for key, value in document.items() if key != "text" and value is not None]
    return Part(" · ".join(rest), _text(document["text"]))


def _fact(key: str, value: Any) -> str:
    """A number has its key, since alone it could be a score or an id."""
    if isinstance(value, float):
        return f"{key} {value:.3g}"
    return f"{key} {value}" if isinstance(value, int) else _text(value)
