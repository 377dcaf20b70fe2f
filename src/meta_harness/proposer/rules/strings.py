"""The texts in an app's file that could be prompts, and how to rewrite one and nothing else."""

import ast
import json
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import PurePosixPath
from typing import Literal

import yaml

from meta_harness.errors import RequestError
from meta_harness.proposer import syntax
from meta_harness.proposer.checks.comments import JINJA_SUFFIXES

PLAIN_SUFFIXES = (
    *("", ".txt", ".md", ".prompt", ".prompty", ".tmpl", ".tpl", ".hbs", ".mustache", ".liquid"),
    *JINJA_SUFFIXES,
)
_JAVASCRIPT = (".js", ".mjs", ".cjs", ".ts", ".mts", ".cts")
_QUOTED = r'"(?:[^"\\\n]|\\.)*"'
_TOML_TOKEN = re.compile(rf'''#.*|(?s:"""(?:[^\\]|\\.)*?"{{3,5}}|\'\'\'.*?'{{3,5}})|{_QUOTED}|'[^'\n]*\'''')
_JAVASCRIPT_TOKEN = re.compile(rf"//.*|(?s:/\*.*?\*/|`(?:[^`\\]|\\.)*`)|{_QUOTED}|'(?:[^'\\\n]|\\.)*'")

Kind = Literal["text", "f-string", "template literal"]


@dataclass(frozen=True)
class String:
    """`text` is its value. That of an f-string or a template literal is as written, with its fields."""

    text: str
    start: int
    end: int
    quote: Callable[[str], str]
    """How the file spells another text in its place."""
    kind: Kind = "text"


def strings_of(path: str, source: str) -> list[String]:
    """A plain file is one text. A file of an unknown kind, or that cannot be parsed, has none."""
    suffix = PurePosixPath(path).suffix.lower()
    with suppress(RequestError, ValueError, RecursionError, yaml.YAMLError):
        if suffix in PLAIN_SUFFIXES:
            return [String(source, 0, len(source), str)]
        if suffix == ".py":
            return list(_python(source))
        if suffix in (".yaml", ".yml"):
            return list(_yaml(source))
        if suffix == ".json":
            return [String(json.loads(m[0]), *m.span(), _json_string) for m in re.finditer(_QUOTED, source)]
        if suffix == ".toml":
            tomllib.loads(source)
            found = (m for m in _TOML_TOKEN.finditer(source) if not m[0].startswith("#"))
            return [String(tomllib.loads(f"text = {m[0]}")["text"], *m.span(), _toml_string) for m in found]
        if suffix in _JAVASCRIPT:
            found = (m for m in _JAVASCRIPT_TOKEN.finditer(source) if m[0].startswith("`"))
            return [String(m[0][1:-1], m.start() + 1, m.end() - 1, str, "template literal") for m in found]
    return []


def rewritten(path: str, source: str, string: String, text: str) -> str | None:
    """The file with `text` in the string's place. None unless it reads back with that change alone."""
    result = source[: string.start] + string.quote(text) + source[string.end :]
    expected = [text if each.start == string.start else each.text for each in strings_of(path, source)]
    return result if [each.text for each in strings_of(path, result)] == expected else None


def _json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _triple_quoted(opening: str, text: str) -> str:
    return opening + re.sub(r'\\|"(?=""|\Z)', r"\\\g<0>", text) + '"""'


def _toml_string(text: str) -> str:
    return _triple_quoted('"""\n', text)


def _python(source: str) -> Iterator[String]:
    lines = source.split("\n")
    starts = [0, *accumulate(len(line) + 1 for line in lines)]

    def offset(line: int | None, column_bytes: int | None) -> int:
        assert line
        return starts[line - 1] + len(lines[line - 1].encode()[:column_bytes].decode())

    waiting: list[ast.AST] = [syntax.parse(source)]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.JoinedStr):
            text, prefix = "".join(map(_f_string_part, node.values)), "f"
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            text, prefix = node.value, ""
        else:
            waiting += reversed(list(ast.iter_child_nodes(node)))
            continue
        start, end = offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset)
        opening = prefix + '"""' + "\\\n" * source.startswith(f'{prefix}"""\\\n', start)
        yield String(text, start, end, partial(_triple_quoted, opening), "f-string" if prefix else "text")


def _f_string_part(node: ast.expr) -> str:
    return (
        re.sub(r"[{}]", r"\g<0>\g<0>", str(node.value))
        if isinstance(node, ast.Constant)
        else ast.unparse(node)
    )


def _yaml(source: str) -> Iterator[String]:
    for token in yaml.scan(source):
        if isinstance(token, yaml.ScalarToken):
            start, end = token.start_mark.index, token.end_mark.index
            quote: Callable[[str], str] = _json_string
            if token.style in ("|", ">") and (margin := re.search(r"\n( +)\S", source[start:end])):
                end = start + len(source[start:end].rstrip())
                quote = partial(_yaml_block, margin[1])
            yield String(token.value, start, end, quote)


def _yaml_block(margin: str, text: str) -> str:
    lines = (line and margin + line for line in text.removesuffix("\n").split("\n"))
    return "\n".join(["|" if text.endswith("\n") else "|-", *lines])
