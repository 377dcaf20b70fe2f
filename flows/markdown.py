"""Markdown for Prefect's UI, in which text from users and models stays text."""

import re
import string
from collections.abc import Callable, Iterable, Sequence

_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")
# Renderers make links of bare addresses even when they are escaped. An invisible word joiner stops that.
_ADDRESS = re.compile(r"(?<=:)(?=//)|(?<=www)(?=\.)|(?=@)", re.IGNORECASE)
_FENCE_CHARS = 20_000


class Markdown(str):
    """Is our own, or escaped already, so `escaped` and `table` leave it as it is."""


def text(value: object, limit: int = 200) -> str:
    """One line that is safe in a paragraph, a heading or a cell."""
    line = " ".join(str("" if value is None else value).replace("\0", " ").split())
    shown = line if len(line) <= limit else line[:limit] + "…"
    return _PUNCTUATION.sub(r"\\\g<0>", _ADDRESS.sub("\u2060", shown))


def link(label: object, url: str | None) -> Markdown:
    """Only the label where there is no `url`. That must be our own, with its values encoded."""
    return Markdown(f"[{text(label)}](<{url}>)" if url else text(label))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [map(text, headers), ["---"] * len(headers), *(map(escaped, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def escaped(value: object) -> str:
    return value if isinstance(value, Markdown) else text(value)


def fenced(code: str, language: str) -> str:
    shown = code if len(code) <= _FENCE_CHARS else code[:_FENCE_CHARS] + "\n…"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", shown))])
    return f"{fence}{language}\n{shown}\n{fence}".replace("\0", " ")


def outline(page: str, inline: Callable[[str], str] = lambda line: text(line, 2000)) -> str:
    """Keeps a page's headings and list items. All else in it passes through `inline`, which must escape."""
    lines = []
    for line in page.splitlines():
        mark, _, rest = line.partition(" ")
        kept = {"#": "### ", "##": "#### ", "-": "- "}.get(mark)
        lines.append(kept + inline(rest) if kept else inline(line))
    return "\n".join(lines)
