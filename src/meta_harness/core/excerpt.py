"""The start and the end of a program's output, in bounded memory."""

import os
from collections.abc import Mapping


class Excerpt:
    """Keeps the first and the last half of `limit` bytes. Each of the `secrets` is shown by its name."""

    def __init__(self, limit: int, secrets: Mapping[str, str] | None = None) -> None:
        longest_first = sorted((secrets or {}).items(), key=lambda secret: -len(secret[1]))
        self._secrets = [(os.fsencode(value), f"[${name}]".encode()) for name, value in longest_first]
        # A cut can split a secret, so this much more is kept on each side and dropped after redacting.
        self._margin = max((len(value) for value, _ in self._secrets), default=0)
        self._head_bytes, self._most_bytes = limit // 2 + self._margin, limit + 2 * self._margin
        self._kept = bytearray()
        self.omitted = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - self._most_bytes) > 0:
            del self._kept[self._head_bytes : self._head_bytes + excess]
            self.omitted += excess

    def text(self) -> str:
        if not self.omitted:
            return self._redact(self._kept).decode(errors="replace")
        head, tail = map(self._redact, (self._kept[: self._head_bytes], self._kept[self._head_bytes :]))
        return join_ends(head[: -self._margin or None], self.omitted + 2 * self._margin, tail[self._margin :])

    def _redact(self, data: bytearray) -> bytes:
        for value, name in self._secrets:
            data = data.replace(value, name)
        return bytes(data)


def join_ends(head: bytes, omitted: int, tail: bytes) -> str:
    """Models read this, so another wording would change their requests and miss the call cache."""
    return (head + b"\n[... %d bytes omitted ...]\n" % omitted + tail).decode(errors="replace")
