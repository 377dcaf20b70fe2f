"""One conversation. It only ever grows: thinking signatures and the prompt cache both bind to its past."""

import json
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from typing import Any

from meta_harness.core import media
from meta_harness.models.attachments import MAX_BASE64_BYTES, MAX_REQUEST_PAGES, Attachment
from meta_harness.models.base import AgentRequest, ModelReply
from meta_harness.models.faults import mend_unicode

Message = dict[str, Any]
_BYTES_A_TOKEN = 3
_IMAGE_TOKENS = 3_200
"""For 1,568 pixels squared, at a token for each patch of 28."""


@dataclass
class Conversation:
    """Its messages are those of `ModelRequest`, except that `files` holds names in `images`."""

    model: str
    system: str
    tools: list[dict[str, Any]]
    messages: list[Message] = field(default_factory=list)
    replies: int = 0
    counted_messages: int = 0
    counted_tokens: int = 0
    """The length up to the end of those messages, as the provider reported it."""
    images: dict[str, str] = field(default_factory=dict)
    """In base64, by name."""

    @property
    def likely_tokens(self) -> int:
        rest = self.messages[self.counted_messages :]
        text = json.dumps(
            rest if self.counted_tokens else [self.system, self.tools, rest], ensure_ascii=False
        )
        images = sum(len(message.get("files", ())) for message in rest)
        return self.counted_tokens + len(text.encode()) // _BYTES_A_TOKEN + _IMAGE_TOKENS * images

    def request(self, max_tokens: int, effort: str | None, *, recurs: bool) -> AgentRequest:
        messages = tuple(
            message | {"files": [Attachment(name, self._image) for name in message["files"]]}
            if "files" in message
            else message
            for message in self.messages
        )
        return AgentRequest(
            messages,
            max_tokens,
            self.system,
            tuple(self.tools),
            effort=effort,
            counted_messages=self.counted_messages,
            counted_tokens=self.counted_tokens,
            recurs=recurs,
        )

    def keep_images(self, pages: list[media.Media], pending: list[str]) -> list[str]:
        """The names of as many as a request has room for, beside the earlier ones and those `pending`."""
        shown = [name for message in self.messages for name in message.get("files", ())] + pending
        size = sum(len(self.images[name]) for name in shown)
        names = []
        for page in pages[: max(0, MAX_REQUEST_PAGES - len(shown))]:
            data = b64encode(page.data).decode()
            if (size := size + len(data)) > MAX_BASE64_BYTES:
                break
            names.append(media.name_of(page.data, ""))
            self.images[names[-1]] = data
        return names

    def add_result(self, call: dict[str, Any], output: str, is_error: bool) -> None:
        result = {"role": "tool", "tool_call_id": call["id"], "content": mend_unicode(output)}
        self.messages.append(result | {"is_error": is_error})

    def add_user_message(self, text: str) -> None:
        self.messages.append({"role": "user", "content": mend_unicode(text)})

    def add_images(self, names: list[str]) -> None:
        """In a message of their own, since not every API takes an image in a tool's result."""
        content = "\n".join(map(media.reference, names))
        self.messages.append({"role": "user", "content": content, "files": names})

    def add_reply(self, reply: ModelReply) -> None:
        """No API takes an empty turn back, so such a reply is only counted."""
        if reply.text.strip() or reply.tool_calls:
            message: Message = {"role": "assistant", "content": reply.text}
            message |= {"tool_calls": list(reply.tool_calls)} if reply.tool_calls else {}
            self.messages.append(message | ({"opaque": reply.opaque} if reply.opaque else {}))
        if not reply.estimated:
            self.counted_messages = len(self.messages)
            self.counted_tokens = reply.input_tokens + reply.output_tokens
        self.replies += 1

    def _image(self, name: str) -> bytes:
        return b64decode(self.images[name])
