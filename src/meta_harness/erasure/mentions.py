"""Finds a person's words and inputs in any text, however often it was encoded as JSON, and takes them out."""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

ERASED = "[erased]"
# A prompt may quote only a part of an input, so each piece of it is looked for. Shorter ones are too common.
_PIECE_CHARS, _LEAST_CHARS, _MOST_PIECES = 48, 20, 12
_ESCAPE = re.compile(r"\\+(?:u([dD][89abAB]\w\w)\\+u([dD][c-fC-F]\w\w)|u([0-9a-fA-F]{4})|([nrt]))?")
# Prefect's artifacts have a word joiner in each address, so that it is not made a link.
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")
_BETWEEN = r"(?:\\+u[0-9a-f]{4}|\\+[nrt]|%40|[^a-z0-9])+"
_PATTERNS_AT_ONCE = 40
# Scripts that are written with spaces, in which a name can be a part of a longer one.
_LETTER = "0-9a-zà-ÿĀ-ԯ"


def plain(text: str) -> str:
    """Without case, escapes, invisible marks and extra spaces."""
    text = _ESCAPE.sub(_unescaped, text) if "\\" in text else text
    if not text.isascii():
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    return " ".join(text.lower().replace("%40", "@").split())


def _unescaped(match: re.Match[str]) -> str:
    high, low, code, space = match.groups()
    if high or code:
        try:
            return bytes.fromhex(code or high + low).decode("utf-16-be", "replace")
        except ValueError:
            return ""
    return " " if space else ""


def pieces(text: str) -> list[str]:
    """What gives away a quotation of this input: parts of its lines, and the start of the whole."""
    lines = [plain(line) for line in re.split(r"\n|\\+n", text)]
    parts = (line[at : at + _PIECE_CHARS] for line in lines for at in range(0, len(line), _PIECE_CHARS))
    found = [part.strip() for part in (plain(text)[:_PIECE_CHARS], *parts)]
    found = list(dict.fromkeys(part for part in found if len(part.encode()) >= _LEAST_CHARS))
    step = -(-len(found) // _MOST_PIECES) or 1
    return found[::step]


class Mentions:
    """`words` match as whole words. `quotes` gives the telling `pieces` of each input."""

    def __init__(self, words: Iterable[str] = (), quotes: dict[str, list[str]] | None = None) -> None:
        self.words = sorted(set(map(plain, words)))
        self._quotes = {plain(text): (text, found) for text, found in (quotes or {}).items() if found}
        self._pieces = sorted({piece for _, found in self._quotes.values() for piece in found})

    def __bool__(self) -> bool:
        return bool(self.words or self._pieces)

    def also(self, quotes: dict[str, list[str]]) -> "Mentions":
        return Mentions(self.words, quotes | dict(self._quotes.values()))

    def within(self, text: str | bytes | None) -> bool:
        if not (text and self):
            return False
        return self._has(plain(text if isinstance(text, str) else text.decode(errors="replace")))

    def is_in(self, data: bytes) -> bool:
        """As `within`, and quicker for a file that most likely has none."""
        return bool(self) and bool(self.mask(pa.array([data.decode(errors="replace")]))[0].as_py())

    def mask(self, column: Any) -> Any:
        """For an Arrow column of texts, or of lists of them."""
        found = [False] * len(column)
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        if pa.types.is_list(column.type):
            column = pc.binary_join(column, "\n")
        # Arrow's expressions are quick, and let through all that the exact test could accept.
        likely = [pc.match_substring_regex(column, each, ignore_case=True) for each in self._patterns]
        if likely and len(column):
            rows = pc.indices_nonzero(pc.fill_null(reduce(pc.or_, likely), False))
            for row, text in zip(rows.to_pylist(), column.take(rows).to_pylist(), strict=True):
                found[row] = self.within(text)
        return pa.array(found, pa.bool_())

    def rows(self, *columns: str) -> Callable[[pa.Table], Any]:
        """Chooses the rows that have one in any of these columns."""
        return lambda table: reduce(pc.or_, (self.mask(table[name]) for name in columns))

    def lines(self, text: str) -> list[int]:
        """The numbers, from 0, of the lines to take out. One that spans lines takes each of them."""
        whole, lines = plain(text), [plain(line) for line in text.split("\n")]
        if not self._has(whole):
            return []
        # Where an input is quoted, its short lines go too.
        own = {
            line
            for source, found in self._quotes.values()
            if any(piece in whole for piece in found)
            for line in filter(None, map(plain, source.split("\n")))
        }
        chosen = {n for n, line in enumerate(lines) if self._has(line) or _quotes_any(line, own)}
        for span in (2, 3, len(lines)):
            rest = ["\0" if n in chosen else line for n, line in enumerate(lines)]
            for start in range(len(rest) - span + 1) if self._has(plain(" ".join(rest))) else ():
                if self._has(plain(" ".join(rest[start : start + span]))):
                    chosen.update(range(start, start + span))
        return sorted(chosen)

    def redact(self, value: Any) -> Any:
        """A text, or what JSON can hold, with `ERASED` for each such line. A text that is JSON stays so."""
        if isinstance(value, dict):
            return {self.redact(key): self.redact(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.redact(each) for each in value]
        if isinstance(value, int | float):
            return ERASED if self.within(str(value)) else value
        if not (isinstance(value, str) and self.within(value)):
            return value
        if value.lstrip()[:1] in '{["':
            try:
                parsed = json.loads(value)
                text = json.dumps(self.redact(parsed), ensure_ascii=False).encode(errors="replace").decode()
                # What is left spans several values, as an input that is JSON itself does.
                return json.dumps(_blanked(parsed)) if self.within(text) else text
            except (ValueError, RecursionError):
                pass
        chosen = set(self.lines(value))
        return "\n".join(ERASED if n in chosen else line for n, line in enumerate(value.split("\n")))

    def _has(self, text: str) -> bool:
        if any(piece in text for piece in self._pieces):
            return True
        return any(word in text and pattern.search(text) for word, pattern in self._whole_words)

    @cached_property
    def _whole_words(self) -> list[tuple[str, re.Pattern[str]]]:
        def bounded(word: str) -> str:
            # ann@example.com is neither mary.ann@example.com nor ann@example.com.au.
            is_address = "@" in word
            before = f"(?<![{_LETTER}])" + f"(?<![{_LETTER}][._+-])" * is_address
            after = f"(?![{_LETTER}])" + f"(?![.-][{_LETTER}])" * is_address
            starts, ends = (bool(re.match(f"[{_LETTER}]", word[at])) for at in (0, -1))
            return before * starts + re.escape(word) + after * ends

        return [(word, re.compile(bounded(word))) for word in self.words]

    @cached_property
    def _patterns(self) -> list[str]:
        texts = [*self._pieces, *self.words]
        found = sorted({_likely(unicodedata.normalize(form, t)) for t in texts for form in ("NFC", "NFD")})
        return [
            "|".join(found[at : at + _PATTERNS_AT_ONCE]) for at in range(0, len(found), _PATTERNS_AT_ONCE)
        ]


def _quotes_any(line: str, own: Collection[str]) -> bool:
    """A prompt may put a name before an input's line."""
    return any(line == each or line.endswith(f" {each}") for each in own)


def _blanked(value: Any) -> Any:
    return {} if isinstance(value, dict) else [] if isinstance(value, list) else ERASED


def _likely(text: str) -> str:
    """An RE2 pattern that matches wherever `plain` would give this text."""
    tokens = re.findall("[a-z0-9]+", text)[:6]
    if sum(map(len, tokens)) >= 4:
        return _BETWEEN.join(tokens)
    longest = max(re.findall(r"\w+", text) or [""], key=len)[:8]
    return "".join(f"(?:{'|'.join(_spellings(letter))})" for letter in longest)


def _spellings(letter: str) -> Iterator[str]:
    yield letter
    for each in {letter, letter.upper()} if not letter.isascii() else ():
        yield json.dumps(each)[1:-1].replace("\\", r"\\+")
