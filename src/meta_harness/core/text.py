"""Counts and lists of names, as messages word them, and text as SQL quotes it."""

from collections.abc import Callable, Sequence


def counted(n: int | None, noun: str) -> str:
    return f"{n or 0:,} {noun}{'' if n == 1 else 's'}"


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def some(names: Sequence[str], most: int = 5, show: Callable[[str], str] = _printable) -> str:
    """The first few, and how many more there are."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(show, names[:most])) + more


def literal(text: str) -> str:
    """Text as a SQL constant, for the statements that take no parameters."""
    return "'" + text.replace("'", "''") + "'"
