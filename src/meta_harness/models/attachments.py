"""Puts the images and PDFs that a prompt refers to into its request. Exports carry this module."""

import asyncio
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from meta_harness.core import media
from meta_harness.errors import MetaHarnessError, RequestError
from meta_harness.harness.wire import FILE_REFERENCE
from meta_harness.models.base import ForwardedRequest, ModelRequest

MAX_REQUEST_PAGES = 100
# Bedrock takes a request of 20 MB, text included.
MAX_BASE64_BYTES = 19_000_000
# For an image of `media.MAX_EDGE` squared: 3,969 patches, at the highest of OpenAI's rates, 2.46 tokens.
PAGE_TOKENS = 10_000
# gpt-4o-mini counts the most: 2,833 tokens an image, and 5,667 for each of up to eight tiles.
_COSTLY_MODEL, MOST_IMAGE_TOKENS = "gpt-4o-mini", 50_000


@dataclass(frozen=True, slots=True)
class Attachment:
    """orjson leaves out a private field, so the call cache knows it by its name, which is its digest."""

    name: str
    _read: Callable[[str], bytes] = field(compare=False, repr=False)

    def read(self) -> bytes:
        return self._read(self.name)


class Encoded(NamedTuple):
    """One image or PDF of a message."""

    type: str
    base64: str

    @property
    def is_pdf(self) -> bool:
        return self.type == media.PDF

    @property
    def url(self) -> str:
        return f"data:{self.type};base64,{self.base64}"


class FileAccess:
    """The files that one caller may use. A reference to any other stays text, whether it exists or not."""

    def __init__(
        self,
        allows: Callable[[str], bool] = lambda name: False,
        read: Callable[[str], bytes] = lambda name: b"",
        store: Callable[[bytes], object] | None = None,
    ) -> None:
        self._allows, self._read, self._store = allows, read, store
        self._own: dict[str, bytes] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._own or self._allows(name)

    def add(self, files: Mapping[str, bytes]) -> None:
        """Takes files that the caller brought itself."""
        self._own |= files
        if self._store:
            for data in files.values():
                self._store(data)

    def answer(self, arguments: Mapping[str, Any]) -> str:
        """The service `file`: a file in base64."""
        found = FILE_REFERENCE.fullmatch(str(arguments.get("reference")))
        if not (found and found[1] in self):
            raise RequestError("This is no reference to a file of the sample or of the train split.")
        return b64encode(self._reader(found[1])(found[1])).decode()

    def names(self, request: ModelRequest) -> list[str]:
        """The files that the request refers to anywhere, each once."""
        texts = (request.system or "", *(message["content"] for message in request.messages))
        return list(dict.fromkeys(name for text in texts for name in self._named(text)))

    def attach(self, request: ModelRequest) -> ModelRequest:
        """Gives each user's message its `files`. No API takes one in the system prompt, so those move."""
        if not self.names(request):
            return request
        first, *rest = request.messages
        moved = "".join(f"{media.reference(name)}\n" for name in self._named(request.system or ""))
        messages = tuple(
            message | {"files": [Attachment(name, self._reader(name)) for name in names]}
            if message["role"] == "user" and (names := self._named(message["content"]))
            else message
            for message in (first | {"content": moved + first["content"]}, *rest)
        )
        return replace(request, messages=messages)

    def _named(self, text: str) -> list[str]:
        return [name for name in media.names_in(text) if name in self]

    def _reader(self, name: str) -> Callable[[str], bytes]:
        return {name: self._own[name]}.__getitem__ if name in self._own else self._read


def attachments_of(request: ModelRequest) -> list[Attachment]:
    return [each for message in request.messages for each in message.get("files", ())]


def has_files(request: ModelRequest) -> bool:
    return bool(attachments_of(request) or (isinstance(request, ForwardedRequest) and request.file_bytes))


def attachment_tokens(request: ModelRequest, model: str) -> int:
    """A bound on the input tokens of its files. Blocks while it reads one for the first time."""
    sizes = list(map(_measured, attachments_of(request)))
    if (pages := sum(pages for pages, _ in sizes)) > MAX_REQUEST_PAGES:
        message = f"The prompt has {pages:,} images and pages; the limit is {MAX_REQUEST_PAGES}."
        raise RequestError(message, "context_overflow")
    each = MOST_IMAGE_TOKENS if _COSTLY_MODEL in model else PAGE_TOKENS
    return pages * each + sum(text_bytes for _, text_bytes in sizes)


async def prepare_attachments(request: ModelRequest) -> None:
    """Does ahead of `content_of`, and in a thread, what takes time. Raises where they are too large."""
    if not (files := attachments_of(request)):
        return
    size = await asyncio.to_thread(
        sum, (len(part.base64) for each in files for part in _encoded(each, False))
    )
    if size > MAX_BASE64_BYTES:
        message = f"The prompt's files take {size:,} bytes in base64; the limit is {MAX_BASE64_BYTES:,}."
        raise RequestError(message, "context_overflow")


def content_of(
    message: Mapping[str, Any],
    text_type: str,
    write: Callable[[Encoded], dict[str, Any]],
    *,
    as_pages: bool = False,
) -> Any:
    """Its text; or, if it has files, a list of parts, with each file in the place of its reference."""
    files = {each.name: each for each in message.get("files", ())}
    if not files:
        return message["content"]
    text, start = message["content"], 0
    parts: list[dict[str, Any]] = []
    for found in FILE_REFERENCE.finditer(text):
        if found[1] in files:
            parts.append({"type": text_type, "text": text[start : found.start()]})
            parts += map(write, _encoded(files[found[1]], as_pages and found[1].endswith(".pdf")))
            start = found.end()
    parts.append({"type": text_type, "text": text[start:]})
    # Anthropic's API refuses a text of white space alone.
    return [part for part in parts if part["type"] != text_type or part["text"].strip()]


def blank_image() -> tuple[str, list[Attachment]]:
    """The content and the `files` of a message that any model with vision takes."""
    data = media.blank_image()
    name = media.name_of(data, "")
    return media.reference(name), [Attachment(name, lambda _: data)]


@lru_cache(maxsize=1024)
def _measured(attachment: Attachment) -> tuple[int, int]:
    with _decoding():
        return media.measure(attachment.read())


# Worked examples are sent with every call.
@lru_cache(maxsize=32)
def _encoded(attachment: Attachment, as_pages: bool) -> list[Encoded]:
    with _decoding():
        found = (media.pictures if as_pages else media.for_model)(attachment.read())
    return [Encoded(each.type, b64encode(each.data).decode()) for each in found]


@contextmanager
def _decoding() -> Iterator[None]:
    """A dataset's files were checked when they were stored, so a damaged one is the caller's own."""
    try:
        yield
    except (MetaHarnessError, ImportError, MemoryError):
        raise
    except Exception:
        raise RequestError("An image or a PDF of the request cannot be opened.") from None
