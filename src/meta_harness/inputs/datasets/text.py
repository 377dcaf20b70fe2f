"""Bytes to text. A code page is never guessed: its bytes are valid in others too."""

import json
from collections.abc import Iterator
from pathlib import Path

from meta_harness.errors import InputError


def read_text(path: Path, encoding: str | None) -> str:
    """Unicode unless told otherwise."""
    data, name = path.read_bytes(), _codec(path, encoding)
    try:
        return data.decode(name).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(name, "replace").count("\n") + 1
        raise InputError(
            f"{path}, line {line}: not valid {name} text, so the file is damaged there or in another "
            "encoding. Save it as UTF-8, or set `encoding` (--encoding): Excel on Windows writes cp1252 in "
            "Western Europe and the Americas, cp1251 for Cyrillic, gb18030 in China and cp932 in Japan."
        ) from None
    except (LookupError, UnicodeError):
        raise InputError(
            f"There is no text encoding {name!r}. Give a name such as cp1252 or gb18030."
        ) from None


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The same text a line at a time, each with its own ending."""
    try:
        with path.open(encoding=_codec(path, encoding), newline="") as file:
            yield file.readline().lstrip("\ufeff")
            yield from file
    except (LookupError, UnicodeError) as error:
        read_text(path, encoding)  # Meets the same error, and can tell its line.
        raise InputError(f"{path} cannot be read as text: {error}.") from None


def _codec(path: Path, encoding: str | None) -> str:
    # "utf-16" leaves the byte order open.
    if encoding and encoding.lower() not in ("utf-16", "utf16"):
        return encoding
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))
