"""Text files in any encoding, plain or packed with gzip."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import TextIO

from meta_harness.errors import InputError
from meta_harness.inputs.datasets.table import MAX_FILE_BYTES, too_large


def unpacked_suffix(path: PurePath) -> str:
    """The suffix, or the one before `.gz`."""
    return (PurePath(path.stem) if path.suffix.lower() == ".gz" else path).suffix.lower()


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")


def check_packed(path: Path) -> None:
    """Raises InputError for a .gz file that is damaged or unpacks to too much, before any of it is kept."""
    if path.suffix.lower() != ".gz":
        return
    try:
        with _open(path) as file:
            file.seek(MAX_FILE_BYTES)
            if file.read(1):
                raise too_large(path, "unpacks to")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be unpacked ({error}). Download or compress it again.") from None


def read_text(path: Path, encoding: str | None) -> str:
    """Unicode by default. A code page is never guessed, since its bytes are valid in others too."""
    with _open(path) as file:
        data, name = file.read(), _codec(path, encoding)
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
        with open_text(path, encoding) as file:
            yield file.readline().lstrip("\ufeff")
            yield from file
    except (LookupError, UnicodeError) as error:
        read_text(path, encoding)  # Raises the same error, with its line number.
        raise InputError(f"{path} cannot be read as text: {error}.") from None


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    with _open(path) as binary, io.TextIOWrapper(binary, _codec(path, encoding), newline="") as file:
        yield file


def _codec(path: Path, encoding: str | None) -> str:
    # "utf-16" leaves the byte order open.
    if encoding and encoding.lower() not in ("utf-16", "utf16"):
        return encoding
    with _open(path) as file:
        return json.detect_encoding(file.read(4))
