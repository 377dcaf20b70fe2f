"""The checks that only read a proposal's files. Each reads every file that differs from the parent's."""

import ast
from collections.abc import Mapping
from contextlib import suppress

from meta_harness.core.config.search import LimitsConfig
from meta_harness.errors import RequestError
from meta_harness.proposer import syntax
from meta_harness.proposer.checks.forms import Forms
from meta_harness.proposer.checks.imports import import_problems
from meta_harness.proposer.checks.leakage import Leakage, Text, data_text
from meta_harness.proposer.diff import edit_size
from meta_harness.records import HARNESS_FILE, Tree

EDIT_TOLERANCE = 2
_LINE_CHARS = 200
"""This much of a binary file, or of a long line of data, counts as one line."""
_COMPILED = (".pyc", ".pyd", ".so")


def source_problems(
    tree: Tree,
    parent: str | None,
    *,
    shown: Mapping[str, Tree],
    unshown: Mapping[str, Tree],
    limits: LimitsConfig,
    leakage: Leakage,
    is_app: bool = False,
    forms: Forms | None = None,
) -> list[str]:
    """`shown` and `unshown` map earlier candidates to their files; messages name only the former."""
    base = shown[parent] if parent else Tree()
    differences = tree.differences(base)
    changed = [path for path in differences if path in tree.files]
    text, inherited, imports = Text(), Text(), []
    python = None if is_app else limits.python
    for path in changed:
        if path.endswith(_COMPILED):
            return [f"{path}: Compiled code cannot be checked. Remove it."]
        is_main = path == HARNESS_FILE and not is_app
        if not is_main:
            text.add_data(path.encode())
        before = _own_module(base, path) if is_app else None
        # An app's own module may be longer, or in a newer Python, than the parser here takes.
        if not path.endswith(".py") or (is_app and path in base.files and before is None):
            text.add_data(tree.read(path))
            continue
        try:
            source = syntax.module_source(tree, path)
            module = syntax.parse(source, python=python, name=path)
            syntax.canonical(source)
            syntax.logic(source)
        except RequestError as error:
            return [f"{path}: {error}"]
        text.add_code(source, module)
        if before:
            inherited.add_code("", before)
        banned = [name for name in limits.banned_imports if not (before and import_problems(before, [name]))]
        prefix = "" if is_main else f"{path}: "
        imports += [prefix + problem for problem in import_problems(module, banned, python)]
    for path in base.files.keys() & differences:
        inherited.add_data(path.encode())
        inherited.add_data(base.read(path))
    where = "The source" if changed == [HARNESS_FILE] else f"The change to {_listed(changed)}"
    return [
        *imports,
        *leakage.problems(text, inherited, where),
        *_repetition(tree, parent, shown, unshown, is_app, forms or Forms()),
        *_size(tree, parent, shown, limits.max_edit_lines),
    ]


def _own_module(tree: Tree, path: str) -> ast.Module | None:
    if path.endswith(".py") and path in tree.files:
        with suppress(RequestError):
            return syntax.parse(syntax.module_source(tree, path))
    return None


def _listed(paths: list[str]) -> str:
    return ", ".join(paths[:5]) + ", …" * (len(paths) > 5)


def _repetition(
    tree: Tree,
    parent: str | None,
    shown: Mapping[str, Tree],
    unshown: Mapping[str, Tree],
    is_app: bool,
    forms: Forms,
) -> list[str]:
    same = []
    for name, other in {**shown, **unshown}.items():
        with suppress(RequestError):
            if (_same_app if is_app else _same_logic)(tree, other, forms):
                same.append(name)
    forms.save()
    ignored = "comments or layout" if is_app else "comments, docstrings, whitespace or names"
    if parent in same:
        return [
            f"No change in logic: it differs from its parent {parent} at most in {ignored}. "
            "Change what it does."
        ]
    return [
        f"It is a duplicate of {name if name in shown else 'an earlier candidate'}, apart from {ignored}. "
        "Try another idea."
        for name in same[:1]
    ]


def _same_app(tree: Tree, other: Tree, forms: Forms) -> bool:
    return tree.files.keys() == other.files.keys() and all(
        tree.files[path].executable == other.files[path].executable
        and forms.same(tree, other, path, is_app=True)
        for path in tree.differences(other)
    )


def _same_logic(tree: Tree, other: Tree, forms: Forms) -> bool:
    if tree.files.keys() != other.files.keys():
        return False
    paths = tree.differences(other)
    if any(not p.endswith(".py") or tree.files[p].executable != other.files[p].executable for p in paths):
        return False
    modules = [path for path in tree.files if path.endswith(".py")]
    for path in paths:
        if not forms.same(tree, other, path, is_app=False):
            return False
        ours, theirs = syntax.module_source(tree, path), syntax.module_source(other, path)
        # Another module may use a name or a docstring that this one does not.
        if len(modules) > 1 and syntax.public_names(ours) != syntax.public_names(theirs):
            return False
        if (
            len(modules) > 1
            and syntax.docstrings(ours) != syntax.docstrings(theirs)
            and any(syntax.reads_docstrings(data_text(tree.read(module))) for module in modules)
        ):
            return False
    return True


def _size(tree: Tree, parent: str | None, shown: Mapping[str, Tree], limit: int | None) -> list[str]:
    """With no parent the nearest candidate stands in, so that naming none does not lift the limit."""
    if limit is None:
        return []
    most = EDIT_TOLERANCE * limit
    sizes: list[int] = []
    for base in [shown[parent]] if parent else [Tree(), *shown.values()]:
        if parent or not sizes or len(tree.differences(base)) <= most:
            sizes.append(_lines_changed(base, tree))
        if sizes[-1] <= most:
            return []
    return [
        f"The edit is too large: {min(sizes)} lines of logic against {parent or 'the nearest candidate'}, "
        f"where max_edit_lines is {limit}. Test one smaller change, or name a closer parent."
    ]


def _lines_changed(before: Tree, after: Tree) -> int:
    """A file that was only moved or deleted counts as one line, and no file as more than its new length."""
    gone = {before.files[path].sha256: path for path in before.files.keys() - after.files.keys()}
    added = sorted(after.files.keys() - before.files.keys())
    moves = {path: old for path in added if (old := gone.pop(after.files[path].sha256, None))}
    paths = set(after.differences(before)) - {*moves, *moves.values()}
    files = ((_lines(before, path), _lines(after, path)) for path in paths)
    return len(moves) + sum(min(edit_size(old, new), len(new) or 1) for old, new in files)


def _lines(tree: Tree, path: str) -> list[str]:
    if path not in tree.files:
        return []
    if path.endswith(".py"):
        with suppress(RequestError):
            return syntax.logic(syntax.module_source(tree, path))
    text = tree.text(path)
    lines = [tree.read(path).decode("latin-1")] if text is None else text.splitlines()
    return [line[at : at + _LINE_CHARS] for line in lines for at in range(0, len(line), _LINE_CHARS)]
