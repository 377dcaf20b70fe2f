"""Judges keys that the format does not define. Ignoring a misspelt network key would mean public access."""

import difflib
from collections.abc import Iterator
from pathlib import Path

from meta_harness.domains.terminal.task.tables import (
    AgentTable,
    EnvironmentTable,
    StepTable,
    TaskTable,
    TomlTable,
    VerifierTable,
)
from meta_harness.errors import InputError

_SIMILARITY = 0.75
_HOMES: dict[str, type[TomlTable]] = {
    "in [environment]": EnvironmentTable,
    "in [agent]": AgentTable,
    "in [verifier]": VerifierTable,
    "above the first table": TaskTable,
    "in [[steps]]": StepTable,
}
_DESCRIPTIVE = {"name", "version", "schema_version", "task", "metadata", "source"}
_SYNONYMS = {"internet": "allow_internet", "allowlist": "allowed_hosts", "offline": "network_mode"}


def ignored_keys(config: TaskTable, file: Path) -> tuple[str, ...]:
    """The dotted names of unknown keys. Raises InputError for one that looks misspelt or misplaced."""
    ignored = []
    for prefix, table in _tables(config, ""):
        for key in table.model_extra or {}:
            if meaning := _likely_meaning(key, type(table)):
                raise InputError(f"{file}: unknown key {prefix + key!r}. Did you mean {meaning}?")
            ignored.append(prefix + key)
    return tuple(ignored)


def _tables(value: object, prefix: str) -> Iterator[tuple[str, TomlTable]]:
    if isinstance(value, TomlTable):
        yield prefix, value
        for name in type(value).model_fields:
            yield from _tables(getattr(value, name), f"{prefix}{name}.")
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _tables(item, f"{prefix}{index}.")


def _likely_meaning(key: str, table: type[TomlTable]) -> str | None:
    word = key[:100].lower().replace("-", "_")
    word = _SYNONYMS.get(word, word)
    known = list(table.model_fields)
    close = difflib.get_close_matches(word, known, n=1, cutoff=_SIMILARITY)
    shortened = [
        name for name in known if word in name.split("_") or word.startswith(f"{name.split('_')[0]}_")
    ]
    if matches := close + [name for name in shortened if name not in _DESCRIPTIVE]:
        return repr(matches[0])
    for place, home in _HOMES.items():
        if close := difflib.get_close_matches(word, set(home.model_fields) - _DESCRIPTIVE, n=1, cutoff=0.85):
            return f"{close[0]!r} {place}"
    return None
