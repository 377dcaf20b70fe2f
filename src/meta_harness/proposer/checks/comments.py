"""What is left of an app's file without the parts that cannot change what it does."""

import ast
import re
import tomllib
from contextlib import suppress
from importlib.util import decode_source
from pathlib import PurePosixPath

from meta_harness.errors import RequestError
from meta_harness.proposer import syntax

JINJA_SUFFIXES = (".j2", ".jinja", ".jinja2")
_LEXED = ".js .mjs .cjs .jsx .ts .tsx .go .rs .rb .java .kt .cs .php .swift .sh"
# Not every kind of `Comment`, which includes directives and the `#!` line.
_COMMENTS = ("Token.Comment", "Token.Comment.Single", "Token.Comment.Multiline")


def without_comments(path: str, data: bytes) -> object:
    """Equal for two contents of a file that differ only in comments or in the layout of code.

    Docstrings and names count, since libraries describe tools and schemas to the model with them. So does
    every character of a file of another kind, or of one that cannot be parsed.
    """
    import yaml

    suffix = PurePosixPath(path).suffix.lower()
    if len(data) > syntax.MAX_SOURCE_BYTES:
        return data
    with suppress(RequestError, SyntaxError, ValueError, LookupError, RecursionError, yaml.YAMLError):
        if suffix == ".py":
            return ast.dump(syntax.parse(decode_source(data)))
        if suffix == ".toml":
            return repr(tomllib.loads(data.decode()))
        if suffix in (".yaml", ".yml"):
            # Quotes decide whether `1` is a text or a number.
            return [(repr(event), getattr(event, "implicit", None)) for event in yaml.parse(data)]
        if suffix in JINJA_SUFFIXES:
            return re.sub(rb"(?s)\{#.*?#\}\n?", b"", data)
        if suffix in _LEXED.split():
            return _tokens(path, data.decode())
    return data


def _tokens(path: str, source: str) -> list[str]:
    from pygments.lexers import get_lexer_for_filename

    return [
        text
        for kind, text in get_lexer_for_filename(path).get_tokens(source)
        if str(kind).startswith("Token.Literal.String") or (str(kind) not in _COMMENTS and text.strip())
    ]
