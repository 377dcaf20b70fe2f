"""Counts and lists of names, as messages word them."""

from collections.abc import Callable, Sequence


def counted(n: int | None, noun: str) -> str:
    return f"{n or 0:,} {noun}{'' if n == 1 else 's'}"


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def some(names: Sequence[str], most: int = 5, show: Callable[[str], str] = _printable) -> str:
    """The first few, and how many more there are."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(show, names[:most])) + more
