"""Settings that name files outside the workspace. A pull keeps copies of those in `store/outside/`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

COPIES = "store/outside"
PATH_SETTINGS = {
    "task": ("train", "search", "test", "ood"),
    "corpus": ("files", "folder", "embedding_model"),
    "custom": ("files", "tools", "environment", "scorer", "database"),
    "app": ("root",),
    "search": ("seeds",),
    "terminal": ("hooks",),
}
_FUNCTION = re.compile(r"(?<=\.py):\w+$")


def place_of(path: str) -> str | None:
    """Where in `COPIES` a path has its copy. None for one that moves with the workspace."""
    parts = Path(os.path.normpath(path)).parts
    if parts[:1] == ("/",):
        return "/".join(("root", *parts[1:]))
    if parts[:1] == ("~",):
        return "/".join(("home", *parts[1:]))
    up = parts.count("..")
    return "/".join((f"up{up}", *parts[up:])) if up else None


def outside_paths(settings: dict[str, Any]) -> list[str]:
    """As they are written."""
    values = (table[key] for table, key in _path_settings(settings))
    texts = (text for value in values for text in (value if isinstance(value, list) else [value]))
    return [_FUNCTION.sub("", text) for text in texts if isinstance(text, str) and place_of(text)]


def use_copies(root: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Points each such setting at its copy, if it has one."""

    def moved(text: Any) -> Any:
        if not (isinstance(text, str) and (place := place_of(text))):
            return text
        return f"{COPIES}/{place}" if (root / COPIES / _FUNCTION.sub("", place)).exists() else text

    for table, key in _path_settings(settings) if (root / COPIES).exists() else ():
        table[key] = list(map(moved, table[key])) if isinstance(table[key], list) else moved(table[key])
    return settings


def _path_settings(settings: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """The settings have not been validated yet."""
    tables = [(settings.get(name), keys) for name, keys in PATH_SETTINGS.items()]
    if isinstance(datasets := settings.get("datasets"), dict):
        tables += [(table, PATH_SETTINGS["task"]) for table in datasets.values()]
    return ((table, key) for table, keys in tables if isinstance(table, dict) for key in keys if key in table)
