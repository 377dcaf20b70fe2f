"""The checks that only read a proposal's files. Each reads every file that differs from the parent's."""

from collections.abc import Mapping
from contextlib import suppress

from meta_harness.core.config.search import LimitsConfig
from meta_harness.errors import RequestError
from meta_harness.proposer import syntax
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
) -> list[str]:
    """`shown` and `unshown` map earlier candidates to their files; messages name only the former."""
    base = shown[parent] if parent else Tree()
    differences = tree.differences(base)
    changed = [path for path in differences if path in tree.files]
    text, inherited, imports = Text(), Text(), []
    for path in changed:
        if path.endswith(_COMPILED):
            return [f"{path}: Compiled code cannot be checked. Remove it."]
        if path != HARNESS_FILE:
            text.add_data(path.encode())
        if not path.endswith(".py"):
            text.add_data(tree.read(path))
            continue
        try:
            source = syntax.module_source(tree, path)
            module = syntax.parse(source, python=limits.python, name=path)
            syntax.canonical(source)
            syntax.logic(source)
        except RequestError as error:
            return [f"{path}: {error}"]
        text.add_code(source, module)
        prefix = "" if path == HARNESS_FILE else f"{path}: "
        imports += [prefix + problem for problem in import_problems(module, limits)]
    for path in base.files.keys() & differences:
        inherited.add_data(path.encode())
        inherited.add_data(base.read(path))
    where = "The source" if changed == [HARNESS_FILE] else f"The change to {_listed(changed)}"
    return [
        *imports,
        *leakage.problems(text, inherited, where),
        *_repetition(tree, parent, shown, unshown),
        *_size(tree, parent, shown, limits.max_edit_lines),
    ]


def _listed(paths: list[str]) -> str:
    return ", ".join(paths[:5]) + ", …" * (len(paths) > 5)


def _repetition(
    tree: Tree, parent: str | None, shown: Mapping[str, Tree], unshown: Mapping[str, Tree]
) -> list[str]:
    same = []
    for name, other in {**shown, **unshown}.items():
        with suppress(RequestError):
            if _same_logic(tree, other):
                same.append(name)
    if parent in same:
        return [
            f"No change in logic: it differs from its parent {parent} at most in comments, docstrings, "
            "whitespace or names. Change what it does."
        ]
    return [
        f"It is a duplicate of {name if name in shown else 'an earlier candidate'}, apart from comments, "
        "whitespace and names. Try another idea."
        for name in same[:1]
    ]


def _same_logic(tree: Tree, other: Tree) -> bool:
    if tree.files.keys() != other.files.keys():
        return False
    paths = tree.differences(other)
    if any(not p.endswith(".py") or tree.files[p].executable != other.files[p].executable for p in paths):
        return False
    modules = [path for path in tree.files if path.endswith(".py")]
    for path in paths:
        ours, theirs = syntax.module_source(tree, path), syntax.module_source(other, path)
        if syntax.canonical(ours, screened=True) != syntax.canonical(theirs, screened=True):
            return False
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


def _size(tree: Tree, parent: str | None, shown: Mapping[str, Tree], limit: int) -> list[str]:
    """With no parent the nearest candidate stands in, so that naming none does not lift the limit."""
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
    """A file that was only moved counts as one line."""
    gone = {before.files[path].sha256: path for path in before.files.keys() - after.files.keys()}
    added = sorted(after.files.keys() - before.files.keys())
    moves = {path: old for path in added if (old := gone.pop(after.files[path].sha256, None))}
    paths = set(after.differences(before)) - {*moves, *moves.values()}
    return len(moves) + sum(edit_size(_lines(before, path), _lines(after, path)) for path in paths)


def _lines(tree: Tree, path: str) -> list[str]:
    if path not in tree.files:
        return []
    if path.endswith(".py"):
        with suppress(RequestError):
            return syntax.logic(syntax.module_source(tree, path), screened=True)
    text = tree.text(path)
    lines = [tree.read(path).decode("latin-1")] if text is None else text.splitlines()
    return [line[at : at + _LINE_CHARS] for line in lines for at in range(0, len(line), _LINE_CHARS)]
