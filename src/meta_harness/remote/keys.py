"""Keeps keys that were written into settings or code off the remote."""

import re
import secrets
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli_w

from meta_harness.core.config import CONFIG_NAME
from meta_harness.core.secrets import secret_values
from meta_harness.errors import InputError
from meta_harness.inputs.app_files import line_with_key
from meta_harness.store.remote import paths

_IN_URL = re.compile(
    r"://[^/\s:@]*:(?!\$)[^/\s@]+@|://(?!\$)[\w.-]{20,}@"
    r"|://\S*[?&;][\w-]*(?:key|token|secret|password|sig|signature)=(?!\$)[^&\s]",
    re.IGNORECASE,
)
_VARIABLES = ("env", "build_args", "settings")
_CODE = (".py", ".toml")
_LARGEST_CODE_BYTES = 5_000_000


def without_keys(path: str, file: Path, scratch: Path) -> Path:
    """The file; or for a release's settings, which cannot be edited, a copy that reads keys from variables.

    Raises InputError for a key in the user's settings or code.
    """
    is_frozen = path.startswith(paths.FROZEN)
    if not path.endswith(_CODE) or file.stat().st_size > _LARGEST_CODE_BYTES:
        return file
    if file.name == CONFIG_NAME:
        settings = tomllib.loads(file.read_text("utf-8-sig"))
        if (found := list(_keys(settings, ()))) and is_frozen:
            for table, names in found:
                table[names[-1]] = f"${names[-1]}"
            (copy := scratch / secrets.token_hex(8)).write_text(tomli_w.dumps(settings), "utf-8")
            return copy
        if found:
            raise InputError(
                f"Nothing was pushed: `{'.'.join(found[0][1])}` in {file} holds a key or password. "
                'Put it in a variable, and write "$NAME" in its place.'
            )
    # The code of a candidate is in the tables too.
    if not (is_frozen and path.count("/") == 2) and (line := line_with_key(file.read_bytes())):
        advice = "Have it read the key from a variable"
        if is_frozen:
            advice = "This is a release's copy: replace the key in it by reading a variable"
        raise InputError(f"Nothing was pushed: line {line} of {file} holds a key. {advice}.")
    return file


def _keys(table: dict[str, Any], above: tuple[str, ...]) -> Iterator[tuple[dict[str, Any], tuple[str, ...]]]:
    """The table that holds each, and its dotted name."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _keys(value, (*above, name))
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and (_is_named_secret(above, name, text) or _holds_key(text)):
                yield table, (*above, name)
                break


def _is_named_secret(above: tuple[str, ...], name: str, text: str) -> bool:
    """`MAX_TOKENS = "1024"` is none."""
    is_literal = not re.search(r"\$\{?[A-Za-z_]", text) and not text.isdecimal()
    is_variable = any(table in _VARIABLES for table in above)
    return is_variable and is_literal and bool(secret_values({name: text}, by_name_only=True))


def _holds_key(text: str) -> bool:
    return bool(_IN_URL.search(text) or line_with_key(text.encode()))
