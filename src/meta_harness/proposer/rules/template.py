"""A prompt as a template. What the app sent to the model shows which parts are fields, and in what syntax."""

import os
import re
import textwrap
from collections.abc import Collection, Sequence

from meta_harness.proposer.rules.strings import String

_MAYBE_FIELD = re.compile(
    r"\{%[^\n]*?%\}|\{#[^\n]*?#\}|\{\{[^{}]*\}\}|\$?\{[^{}\n]*\}|\$\w+|%\(\w+\)[sdr]|%[sd]\b"
)
_BLOCK_TAG = re.compile(r"\{%[-+]?\s*(end)?(?:if|for)\b|\{\{[#^/]")
_INTRODUCES = re.compile(r'(:|<[\w-]+>|```\w*|""")\s*$|^\s*#')
_CAPTIONED_FIELD = re.compile(r"[\w \t]+: *[{$%]")


def squeezed(text: str) -> str:
    return " ".join(text.split())


def fixed_lines(text: str) -> list[str]:
    """What of a template reaches the model as it is written, whatever its syntax."""
    pieces = re.split(r"\\n|[\n{}$%]", _MAYBE_FIELD.sub("\n", text))
    return [line for line in map(squeezed, pieces) if line]


class Template:
    """`sent` is the message that holds it in each of some trials. `columns` are a lone prompt's fields."""

    def __init__(self, string: String, sent: Sequence[str], columns: Collection[str] = ()) -> None:
        self.text, self._kind, self._columns = string.text, string.kind, columns
        self._sent = [squeezed(message) for message in sent]
        self._fields = [found for found in _MAYBE_FIELD.finditer(self.text) if self._is_field(found[0])]
        # A prompt in source code may be indented, and have that removed as the app runs.
        margins = re.findall(r"\n([ \t]*)\S", self.text)
        self._margin = "" if self.text[:1].strip() else min(margins, key=len, default="")

    def escaped(self, text: str) -> str | None:
        """How to write `text` so that the model gets it. None where nothing shows how."""
        if self._columns:
            return None if any(map(self._is_field, _MAYBE_FIELD.findall(text))) else text
        if self._kind == "template literal":
            return re.sub(r"[\\`]|\$(?=\{)", r"\\\g<0>", text)
        if self._kind == "f-string":
            return _doubled(text, "{}")
        # An app that fills its fields with `str.replace` has no escape.
        if any(field[0] in text for field in self._fields):
            return None
        if not self._sent:
            return None if re.search(r"[{}$%]", text) else text
        openings = {re.split(r"[^{%#$]", found[0])[0][:2] for found in self._fields}
        if openings & {"{{", "{%", "{#"}:
            return re.sub(r"\{(?=[{%#])", "{ ", text)
        rest = _MAYBE_FIELD.sub(lambda found: "" if self._is_field(found[0]) else found[0], self.text)
        if "{{" in rest and not self._was_sent("{{"):
            return _doubled(text, "{}")
        if "{" in openings and "{" not in rest:
            return _doubled(text, "{}")
        # `${name}` may be a dollar sign before a field of `str.format`.
        passes_braces = "{" in rest or bool(openings & {"$", "%"})
        if re.search(r"[{}]", text) and not passes_braces:
            return None
        for sign in "$%":
            if any(opening.startswith(sign) for opening in openings):
                text = _doubled(text, sign)
            elif sign in text and not openings and (sign not in rest or 2 * sign in rest):
                return None
        return text

    def has(self, text: str) -> bool:
        return squeezed(self.escaped(text) or text) in squeezed(self.text)

    def with_paragraph(self, paragraph: str, below: str | None = None) -> str:
        """The template with an escaped paragraph: under the line `below`, or else before the input."""
        indented = textwrap.indent(paragraph, self._margin)
        if below and (found := re.search(rf"^[ \t]*{re.escape(below)}$", self.text, re.MULTILINE)):
            return f"{self.text[: found.end()]}\n\n{indented}{self.text[found.end() :]}"
        if (at := self._input_start()) is None:
            body = self.text.rstrip()
            return f"{body}\n\n{indented}{self.text[len(body) :]}"
        before = self.text[:at]
        gap = "\n" if before.strip() and not re.search(r"\n[ \t]*\n\Z", before) else ""
        return f"{before}{gap}{indented}\n\n{self.text[at:]}"

    def _was_sent(self, text: str) -> bool:
        return any(squeezed(text) in message for message in self._sent)

    def _is_field(self, token: str) -> bool:
        if self._columns:
            return token.lstrip("$").strip("{ }") in self._columns and "{" in token
        return not (self._was_sent(token) or (token.startswith("{{") and self._was_sent(token[1:-1])))

    def _input_start(self) -> int | None:
        """The start of the lines that bring in the input. None if it comes after the whole prompt."""
        at = self._first_varying()
        if at is None:
            if not self.text.rstrip().endswith(":"):
                return None
            at = len(self.text.rstrip())
        open_blocks: list[int] = []
        for tag in _BLOCK_TAG.finditer(self.text, 0, at):
            open_blocks = open_blocks[:-1] if tag[1] or tag[0].endswith("/") else [*open_blocks, tag.start()]
        lines = self.text[: min([at, *open_blocks])].split("\n")[:-1]
        while lines and (_INTRODUCES.search(lines[-1]) or (lines[1:] and _CAPTIONED_FIELD.match(lines[-1]))):
            lines.pop()
        return sum(len(line) + 1 for line in lines)

    def _first_varying(self) -> int | None:
        """Where the first field is whose value differs between trials."""
        if len(self._sent) < 2 or self._columns:
            return self._fields[0 if self._columns else -1].start() if self._fields else None
        shared, read = os.path.commonprefix(self._sent), 0  # noqa: RUF071 - they are not paths
        if all(message == shared for message in self._sent):
            return None
        ends = [*(field.start() for field in self._fields[1:]), len(self.text)]
        pending = None
        for field, end in zip(self._fields, ends, strict=False):
            pending = field.start() if pending is None else pending
            if after := fixed_lines(self.text[field.end() : end]):
                if (read := shared.find(after[0], read)) < 0:
                    break
                read, pending = read + len(after[0]), None
        return pending


def _doubled(text: str, signs: str) -> str:
    return "".join(2 * character if character in signs else character for character in text)
