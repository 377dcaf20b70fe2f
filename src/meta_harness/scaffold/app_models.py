"""The models that an app's source names, as tables of a new workspace's settings."""

import os
import re
from collections import Counter
from typing import Any

from pydantic import ValidationError

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import InputError
from meta_harness.models.prices import Pricing
from meta_harness.records import Tree

_HOSTED = r"(?:claude-|gpt-\d|chatgpt-|o[134](?=-(?:mini|pro)|[\"'])|text-embedding-)"
_MODEL = re.compile(
    rf"""["'`](?:(?:openai|anthropic)[/:])?({_HOSTED}(?:[\w.-]*\w)?)["'`]"""
    r"""|\b(?i:model(?:_?name)?)["']?(?: *: *str)? *[=:] *"""
    r"""["'`](?:(?:openai|anthropic)[/:])?(\w[\w./:-]+)["'`]"""
    rf"""|\bmodel(?:_name)?: +(?:(?:openai|anthropic)[/:])?({_HOSTED}[\w.-]*)"""
)
_NAMES_MODELS = re.compile(r"\.(?:py|[mc]?[jt]sx?|go|rs|rb|java|kt|cs|php|sh|ya?ml|toml|json|baml)$")
_NOT_THE_APP = re.compile(r"(?:^|/)(?:\.|(?:tests?|docs?|examples?|data)/|test_)|[._](?:test|spec)\.")
_MOST_MODELS = 5


def model_tables(tree: Tree, default: dict[str, Any]) -> tuple[list[dict[str, Any]], list[str]]:
    """`[model]` and further ones, and notes. `default` stands in where the app's own cannot be called."""
    names = _model_names(tree)[:_MOST_MODELS]
    if not names:
        return [default], [
            "The app's source names no model. If it asks for another than [model] has, set that as "
            "`name`, or list it in `aliases`."
        ]
    uses_anthropic = _mentions(tree, b"anthropic") and not _mentions(tree, b"openai")
    usable = [table for name in names if (table := _callable_model(name, uses_anthropic))]
    others = [name for name in names if name not in {table["name"] for table in usable}]
    notes, aliases = [], []
    if not usable or "embed" in usable[0]["name"]:
        aliases = [name for name in others if "embed" not in name]
        usable.insert(0, default | ({"aliases": aliases} if aliases else {}))
    if aliases:
        notes.append(
            f"The app asks for {', '.join(aliases)}, for which no key or price was found, so "
            f"{default['name']} answers instead. To score it on its own model, set `provider` and `name` "
            "under [model], and that provider's key."
        )
    if rest := [name for name in others if name not in aliases]:
        notes.append(f"The app names {', '.join(rest)} too. Give each that it calls a [models.NAME] table.")
    return usable, notes


def _own_sources(tree: Tree) -> list[bytes]:
    paths = (path for path in tree.files if _NAMES_MODELS.search(path) and not _NOT_THE_APP.search(path))
    return [tree.read(path) for path in paths]


def _mentions(tree: Tree, word: bytes) -> bool:
    return any(word in source for source in _own_sources(tree))


def _model_names(tree: Tree) -> list[str]:
    """The most often named first, and those that embed last."""
    texts = (source.decode(errors="replace") for source in _own_sources(tree))
    counts = Counter("".join(groups) for text in texts for groups in _MODEL.findall(text))
    # Most other texts that are assigned to `model` name a class or an argument.
    names = (name for name in counts if re.search(r"\d|-(?:chat|reasoner|latest)$", name))
    return sorted(names, key=lambda name: ("embed" in name, not re.match(_HOSTED, name), -counts[name]))


def _callable_model(name: str, uses_anthropic: bool) -> dict[str, Any] | None:
    """Its table, if this shell has what the app would call it with, and its price is known."""
    provider = "anthropic" if name.startswith("claude-") or uses_anthropic else "openai"
    url = os.environ.get(f"{provider.upper()}_BASE_URL", "").strip() or None
    if not os.environ.get(f"{provider.upper()}_API_KEY", "").strip():
        return None
    table: dict[str, Any] = {"provider": provider, "name": name} | ({"base_url": url} if url else {})
    try:
        Pricing(provider, name, ModelConfig(**table).base_url)
    except (InputError, ValidationError):
        return None
    return table
