"""Imports that the deployment limits forbid."""

import ast
from collections.abc import Iterable, Iterator

# The minor version of Python 3 whose standard library first had the module.
_ADDED_IN = {
    "importlib.metadata": 8,
    "graphlib": 9,
    "zoneinfo": 9,
    "tomllib": 11,
    "annotationlib": 14,
    "compression": 14,
}
_IMPORTERS = ("__import__", "import_module")


def import_problems(tree: ast.Module, banned: Iterable[str], python: str | None = None) -> list[str]:
    too_new = [name for name, added in _ADDED_IN.items() if python and added > int(python.split(".")[1])]
    reasons = dict.fromkeys(too_new, f"Python {python} lacks") | dict.fromkeys(banned, "[limits] bans")
    found = {
        name: f"Line {line} imports `{name}`, which {reason}. Do without it."
        for line, module in _imports(tree)
        for name, reason in reasons.items()
        if f"{module}.".startswith(f"{name}.")
    }
    return list(found.values())


def _imports(tree: ast.Module) -> Iterator[tuple[int, str]]:
    nodes = list(ast.walk(tree))
    aliases = (node.asname for node in nodes if isinstance(node, ast.alias) and node.name in _IMPORTERS)
    importers = {*_IMPORTERS, *filter(None, aliases)}
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{node.module}.{alias.name}") for alias in node.names)
        elif (
            isinstance(node, ast.Call)
            and getattr(node.func, "attr", getattr(node.func, "id", "")) in importers
        ):
            named = [*node.args[:1], *(keyword.value for keyword in node.keywords if keyword.arg == "name")]
            yield from ((node.lineno, str(each.value)) for each in named if isinstance(each, ast.Constant))
