"""The modules of `meta_harness.harness` that a harness builds on: their source, and their signatures."""

import ast
from collections.abc import Collection, Iterator
from functools import cache
from importlib import import_module

from meta_harness.core.resources import resource

MODULES = (
    *("base", "model", "corpus", "tools", "conversation", "text", "labels", "retrieval", "linear"),
    *("classifier", "solver", "passages", "math_solver", "shell_agent"),
)
_LONGEST_DEFAULT = 40


def source(module: str) -> str:
    return resource("harness", f"{module}.py").read_text(encoding="utf-8")


def signatures(module: str, without: Collection[str] = ()) -> str:
    """The public classes and functions, each with the first line of its docstring as a comment.

    `without` names the classes, functions, members and keyword-only parameters to leave out.
    """
    return _signatures(module, frozenset(without))


@cache
def _signatures(module: str, without: frozenset[str]) -> str:
    lines = []
    for node in ast.parse(source(module)).body:
        if isinstance(node, ast.FunctionDef) and _is_shown(node.name, without):
            lines.append(_function(node, without))
        elif isinstance(node, ast.ClassDef) and _is_shown(node.name, without):
            bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases else ""
            lines += [f"@{ast.unparse(each)}" for each in node.decorator_list]
            lines.append(_commented(f"class {node.name}{bases}:", ast.get_docstring(node)))
            parents = getattr(import_module(f"meta_harness.harness.{module}"), node.name).__mro__[1:-1]
            lines += [f"    {line}" for line in _members(node, parents, without)]
    return "\n".join(lines)


def _members(node: ast.ClassDef, parents: Collection[type], without: Collection[str]) -> Iterator[str]:
    overridden = []
    for member, after in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(member, ast.FunctionDef):
            if member.name == "__init__":
                # The host builds the objects that take its `request`, and a harness takes no arguments.
                if [each.arg for each in member.args.args[1:2]] not in ([], ["request"], ["services"]):
                    yield _function(member, without)
            elif not _is_shown(member.name, without):
                continue
            elif not ast.get_docstring(member) and any(hasattr(each, member.name) for each in parents):
                overridden.append(member.name)
            else:
                yield from ("@property" for each in member.decorator_list if ast.unparse(each) == "property")
                yield _function(member, without)
        elif isinstance(member, ast.Assign | ast.AnnAssign):
            declared, _, default = ast.unparse(member).partition(" = ")
            if _is_shown(declared.partition(":")[0], without):
                value = default and f" = {default if len(default) <= _LONGEST_DEFAULT else '...'}"
                docstring = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else None
                yield _commented(declared + value, docstring)
    if overridden:
        yield f"# Overrides {', '.join(overridden)}."


def _function(node: ast.FunctionDef, without: Collection[str]) -> str:
    given = node.args
    kept = [place for place, each in enumerate(given.kwonlyargs) if each.arg not in without]
    given.kwonlyargs = [given.kwonlyargs[place] for place in kept]
    given.kw_defaults = [given.kw_defaults[place] for place in kept]
    for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        # The default of an optional argument already says that it may be None.
        if each.annotation and isinstance(each.annotation, ast.BinOp) and default:
            each.annotation = each.annotation.left if ast.unparse(default) == "None" else each.annotation
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    line = f"def {node.name}({ast.unparse(given)}){returns.removesuffix(' -> None')}"
    return _commented(line, ast.get_docstring(node))


def _commented(line: str, docstring: str | None) -> str:
    return f"{line}  # {docstring.splitlines()[0]}" if docstring else line


def _is_shown(name: str, without: Collection[str]) -> bool:
    return name not in without and (name == "__call__" or not name.startswith("_"))
