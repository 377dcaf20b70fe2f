"""Untrusted source as a syntax tree, and what is left of it without comments, layout and names.

Nothing here runs the source.
"""

import ast
import builtins
import functools
import subprocess
import sys
import warnings
from collections.abc import Iterator
from importlib import resources
from importlib.util import decode_source

from meta_harness.errors import MetaHarnessError, RequestError
from meta_harness.records import HARNESS_FILE, Tree

MAX_SOURCE_BYTES = 100_000
MAX_DEPTH = 120
MAX_STATEMENTS = 3_000
_PARSE_CPU_S = 3
_PROBE = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, ({_PARSE_CPU_S}, {_PARSE_CPU_S}))
try:
    compile(sys.stdin.buffer.read().decode(), "harness.py", "exec", {ast.PyCF_ONLY_AST})
except (SyntaxError, ValueError, RecursionError, MemoryError):
    pass
"""
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_TOO_COMPLEX = "It is nested too deeply to check. Split long expressions and `elif` chains."


def module_source(tree: Tree, path: str) -> str:
    """A Python file's text as the sandbox would run it. Raises RequestError if it cannot be decoded."""
    try:
        # A helper is imported, so its coding line counts.
        return tree.source if path == HARNESS_FILE else decode_source(tree.read(path)).encode().decode()
    except (SyntaxError, UnicodeError, LookupError):
        raise RequestError("It is not UTF-8 text. Write it again.") from None


@functools.lru_cache(maxsize=1024)
def _parser_survives(source: str) -> bool:
    """CPython's parser can overflow its stack or take exponential time, so a child process goes first."""
    command = [sys.executable, "-I", "-S", "-c", _PROBE]
    probe = subprocess.run(command, input=source.encode(), capture_output=True)
    # A source can end it only by a signal. Any other failure is this machine's.
    if probe.returncode > 0:
        raise MetaHarnessError(
            f"A harness could not be checked: {sys.executable} ended with status {probe.returncode}. "
            f"Mend that and run again. {probe.stderr.decode(errors='replace')[-300:]}"
        )
    return probe.returncode == 0


def parse(
    source: str, *, screened: bool = False, python: str | None = None, name: str = HARNESS_FILE
) -> ast.Module:
    """A tree that is safe to recurse over. Raises RequestError saying what to fix.

    `screened` says that the source has been through here before, or is the user's own.
    """
    if len(source.encode()) > MAX_SOURCE_BYTES:
        raise RequestError(f"It is over {MAX_SOURCE_BYTES:,} bytes. Shorten it.")
    if not screened and not _parser_survives(source):
        raise RequestError(_TOO_COMPLEX)
    version = (3, int(python.split(".")[1])) if python else None
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, name, feature_version=version)
    except (SyntaxError, ValueError) as error:
        raise RequestError(f"It is not valid Python{f' {python}' if python else ''}: {error}.") from None
    except (RecursionError, MemoryError):
        raise RequestError(_TOO_COMPLEX) from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise RequestError(_TOO_COMPLEX)
    if sum(isinstance(node, ast.stmt) for node in ast.walk(tree)) > MAX_STATEMENTS:
        raise RequestError(f"It has over {MAX_STATEMENTS:,} statements. Shorten it.")
    return tree


def logic(source: str, *, screened: bool = False) -> list[str]:
    """The source's lines in one standard layout, without comments or docstrings."""
    return _unparse(_without_comments(source, screened)).splitlines()


@functools.lru_cache(maxsize=1024)
def canonical(source: str, *, screened: bool = False) -> str:
    """Equal for two sources that differ only in comments, docstrings, layout and their own names."""
    tree = _without_comments(source, screened)
    _rename_members(tree)
    _rename_variables(tree)
    return _unparse(tree)


def public_names(source: str) -> list[str]:
    """The names that another module could use, in order. The source must have passed `parse`."""
    names, waiting = [], list[ast.AST](parse(source, screened=True).body)
    while waiting:
        node = waiting.pop()
        names += [getattr(node, field, None) or "" for field in ("name", "asname", "id", "arg")]
        if isinstance(node, _FUNCTIONS):
            names += [inner.attr for inner in ast.walk(node) if isinstance(inner, ast.Attribute)]
        waiting += [node.args] if isinstance(node, _FUNCTIONS) else ast.iter_child_nodes(node)
    return list(filter(None, names))


def docstrings(source: str) -> list[str | None]:
    """The source must have passed `parse`."""
    nodes = ast.walk(parse(source, screened=True))
    return [
        ast.get_docstring(node, clean=False)
        for node in nodes
        if isinstance(node, (ast.Module, *_DEFINITIONS))
    ]


def reads_docstrings(source: str) -> bool:
    """A harness may use a docstring as its prompt."""
    return "__doc__" in source or "getdoc" in source


def _unparse(tree: ast.Module) -> str:
    try:
        return ast.unparse(tree)
    except (RecursionError, ValueError):
        raise RequestError("It has a literal or an expression too large to check. Simplify it.") from None


def _without_comments(source: str, screened: bool) -> ast.Module:
    tree = parse(source, screened=screened)
    keep_docstrings = reads_docstrings(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            node.kind = None
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, field, None), list) and block and not keep_docstrings:
                block[:] = [each for each in block if not _is_remark(each)] or [ast.Pass()]
    return tree


def _is_remark(node: ast.AST) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


@functools.cache
def _inherited_names() -> frozenset[str]:
    """Members that the harness API reads or calls: to take or drop such a name changes behaviour."""
    files = (resources.files("meta_harness") / "harness").iterdir()
    trees = [ast.parse(file.read_text(encoding="utf-8")) for file in files if file.name.endswith(".py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    members = [each for node in nodes if isinstance(node, ast.ClassDef) for each in _members(node)]
    return frozenset(
        [*(node.attr for node in nodes if isinstance(node, ast.Attribute)), *map(_name, members)]
    )


def _members(owner: ast.ClassDef) -> Iterator[ast.AST]:
    for statement in owner.body:
        if isinstance(statement, _DEFINITIONS):
            yield statement
        elif isinstance(statement, ast.AnnAssign | ast.Assign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            yield from (target for target in targets if isinstance(target, ast.Name))


def _field(node: ast.AST) -> str:
    return {ast.Name: "id", ast.arg: "arg", ast.Attribute: "attr"}.get(type(node), "name")


def _name(node: ast.AST) -> str:
    return str(getattr(node, _field(node)))


def _binds(node: ast.AST) -> bool:
    return not isinstance(getattr(node, "ctx", None), ast.Load)


def _number(nodes: list[ast.AST], names: set[str], prefix: str) -> None:
    """Renames in order of appearance, to names that no source can hold."""
    numbers: dict[str, int] = {}
    for node in nodes:
        if (name := _name(node)) in names and not name.startswith(("__", "$")):
            setattr(node, _field(node), f"${prefix}{numbers.setdefault(name, len(numbers))}")


def _texts(tree: ast.AST) -> set[str]:
    """Names that `getattr`, a format string's keywords or a call's could reach by their spelling."""
    found = (
        getattr(node, "arg" if isinstance(node, ast.keyword) else "value", None) for node in ast.walk(tree)
    )
    return {text for text in found if isinstance(text, str)}


def _rename_members(tree: ast.Module) -> None:
    """Only members that the file both defines and reads, and through `self` alone."""
    own: list[ast.AST] = []
    foreign = set(_inherited_names())
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            own += _members(node)
        elif isinstance(node, ast.Attribute):
            if isinstance(node.value, ast.Name) and node.value.id in ("self", "cls"):
                own.append(node)
            else:
                foreign.add(node.attr)
    defined = {_name(node) for node in own if _binds(node)}
    read = {_name(node) for node in own if not _binds(node)}
    _number(own, (defined & read) - foreign - _texts(tree), "m")


def _variables(scope: ast.AST) -> list[ast.AST]:
    kinds = (ast.Name, ast.arg, ast.ExceptHandler, *_DEFINITIONS)
    return [node for node in ast.walk(scope) if isinstance(node, kinds) and getattr(node, _field(node))]


def _rename_variables(tree: ast.Module) -> None:
    nodes = list(ast.walk(tree))
    members = {each for node in nodes if isinstance(node, ast.ClassDef) for each in _members(node)}
    fixed = {"Harness"} | {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    fixed |= {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    keywords = {node.arg for node in nodes if isinstance(node, ast.keyword)}
    methods = [each for node in tree.body if isinstance(node, ast.ClassDef) for each in node.body]
    for function in (node for node in (*tree.body, *methods) if isinstance(node, _FUNCTIONS)):
        inside = [node for node in _variables(function) if node is not function and node not in members]
        passed = {node.arg for node in inside if isinstance(node, ast.arg) and node.arg in keywords}
        _number(inside, {_name(node) for node in inside if _binds(node)} - fixed - passed, "v")
    rest = [node for node in _variables(tree) if node not in members]
    fixed |= {node.arg for node in rest if isinstance(node, ast.arg) and node.arg in keywords}
    _number(rest, {_name(node) for node in rest if _binds(node)} - fixed - set(dir(builtins)), "g")
