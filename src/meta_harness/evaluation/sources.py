"""The user's harness files and folders, and which of them were edited after they were registered."""

import json
import os
import re
import stat
import tokenize
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from meta_harness.analysis.connection import Analysis
from meta_harness.core.config import Config
from meta_harness.errors import InputError
from meta_harness.records import (
    HARNESS_FILE,
    MAX_TREE_BYTES,
    MAX_TREE_FILES,
    RESERVED_NAMES,
    Candidate,
    Tree,
    is_ignored,
)
from meta_harness.store.files import read_index, write_text
from meta_harness.store.layout import Layout

if TYPE_CHECKING:
    from meta_harness.domains.base import Domain

MAX_SOURCE_BYTES = 1_000_000
# Safe as a folder name and as a git branch.
_NAME = re.compile(r"\w(?:\w|-|\.(?!\.|lock$|$)){0,79}")

Hidden = Callable[[], Collection[Path]]
"""Gives the resolved paths that no candidate may hold. It is called only for a folder."""


def hidden_paths(root: Path, config: Config, domain: "Domain") -> tuple[Path, ...]:
    """The workspace, its data and the app's own folder, which no untrusted code may read."""
    files = [*domain.files(), *(root / file for file in config.corpus.files)]
    if config.app:
        from meta_harness.inputs.app import app_root

        files.append(app_root(config.app, root))
    return (root, *(path.resolve() for path in files))


def is_harness(path: Path) -> bool:
    """Whether it is a file, or a folder that holds harness.py."""
    return os.path.isfile(path) or os.path.isfile(path / HARNESS_FILE)


def name_of(path: Path) -> str:
    return Path(os.path.abspath(path)).name if os.path.isdir(path) else path.stem


def seed_paths(domain: "Domain") -> dict[str, Path]:
    bundled = domain.seeds()
    paths = [bundled.get(seed) or domain.root / seed for seed in domain.config.search.seeds or bundled]
    named = {name_of(path): path for path in paths}
    if len(named) < len(paths):
        raise InputError("Two of [search] seeds have the same name. Rename one.")
    return named


def locate(layout: Layout, domain: "Domain", known: Collection[str], reference: str) -> Path | None:
    """The file or folder that a user means. None for one of the `known` candidates, as it is stored."""
    seeds, bundled = seed_paths(domain), domain.seeds()
    # A folder that only shares a candidate's name, such as its export, must not replace it.
    # It does once the candidate's own file is gone, as when NAME.py has become NAME/harness.py.
    is_name = reference in {*seeds, *bundled} or (reference in known and not is_gone(layout, reference))
    places = (domain.root / reference, Path(reference))
    path = next(filter(os.path.isfile if is_name else is_harness, places), None) or seeds.get(reference)
    if path or reference in known:
        return path
    if reference not in bundled:
        if any(map(os.path.isdir, places)):
            raise InputError(f"The folder `{reference}` has no harness.py. Add one, or name a file.")
        names = ", ".join(list(dict.fromkeys([*bundled, *known]))[:20])
        raise InputError(f"`{reference}` is neither a file nor a candidate. Known names: {names}.")
    return bundled[reference]


def read_harness(path: Path, origin: str, hidden: Hidden) -> Candidate:
    """Its name is the file's stem or the folder's name, and its hypothesis the docstring's first line."""
    is_folder = os.path.isdir(path)
    try:
        tree = Tree.of(_read_source(path / HARNESS_FILE if is_folder else path))
        if is_folder:
            tree = _with_other_files(tree, path, hidden())
    except OSError as error:
        raise InputError(f"Cannot read the harness {error.filename or path}: {error.strerror}.") from None
    if not _NAME.fullmatch(name := name_of(path)):
        raise InputError(
            f"Rename {path.name}: a candidate's name has up to 80 letters, digits, `_`, `-` or `.`."
        )
    docstring = re.match(r'\s*"""\s*(.*?)(?:"""|\n)', tree.source)
    return Candidate(name, tree, hypothesis=docstring[1] if docstring else "", origin=origin)


def _read_source(path: Path) -> str:
    if path.stat().st_size > MAX_SOURCE_BYTES:
        raise InputError(f"{path} is larger than the {MAX_SOURCE_BYTES:,} bytes that a harness may have.")
    try:
        with tokenize.open(path) as file:
            return file.read()
    except (SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not Python source in UTF-8: {error}") from None


def _with_other_files(tree: Tree, folder: Path, hidden: Collection[Path]) -> Tree:
    contents: dict[str, bytes] = {}
    executable, size = set(), 0
    for path, entry in _walk([folder.resolve()], "", set(map(str, hidden))):
        status = entry.stat()
        size += status.st_size
        if len(contents) >= MAX_TREE_FILES or size > MAX_TREE_BYTES:
            raise InputError(
                f"{folder} has more than the {MAX_TREE_FILES:,} files or {MAX_TREE_BYTES:,} bytes that a "
                "harness may have. Move out what it does not need."
            )
        if (top := path.partition("/")[0]) in RESERVED_NAMES:
            raise InputError(f"Rename or remove {folder / top}: meta-harness uses that name itself.")
        if path != HARNESS_FILE:
            with open(entry, "rb") as file:
                contents[path] = file.read()
            if status.st_mode & stat.S_IXUSR:
                executable.add(path)
    try:
        return tree.changed(contents, executable=executable)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None


def _walk(folders: list[Path], prefix: str, hidden: set[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """The plain files below the last of these resolved folders, by relative path. Follows links."""
    _refuse_hidden(str(folders[-1]), hidden)
    for entry in list(os.scandir(folders[-1])):
        if is_ignored(entry.name) or entry.name.endswith(".pyc"):
            continue
        target = os.path.realpath(entry) if entry.is_symlink() else entry.path
        if entry.is_file():
            _refuse_hidden(target, hidden)
            yield prefix + entry.name, entry
        elif entry.is_dir() and not os.path.exists(f"{target}/pyvenv.cfg"):
            if any(folder.is_relative_to(target) for folder in folders):
                raise InputError(f"The link {entry.path} leads to a folder that holds it. Remove it.")
            yield from _walk([*folders, Path(target)], f"{prefix}{entry.name}/", hidden)


def _refuse_hidden(path: str, hidden: set[str]) -> None:
    if path in hidden:
        raise InputError(
            f"A harness's folder cannot hold {path}: it is the workspace or its data, and trials and the "
            "proposer read all of that folder. Give the harness a folder of its own."
        )


def follow(layout: Layout, paths: list[Path]) -> None:
    """Notes the file or folder behind each name. One inside the workspace moves with it. Needs the lock."""
    before = read_index(layout.sources)
    if (files := before | dict(_entry(layout, path) for path in paths)) != before:
        write_text(layout.sources, json.dumps(files))


def is_followed(layout: Layout, path: Path) -> bool:
    return _entry(layout, path) in read_index(layout.sources).items()


def _entry(layout: Layout, given: Path) -> tuple[str, str]:
    whole = Path(os.path.abspath(given)) if given.name in ("", "..") else given
    path = whole.parent.resolve() / whole.name
    return name_of(path), str(path.relative_to(layout.root) if path.is_relative_to(layout.root) else path)


def is_gone(layout: Layout, name: str) -> bool:
    """Whether the name was registered from a file or folder that no longer exists."""
    file = read_index(layout.sources).get(name)
    return file is not None and not is_harness(layout.root / file)


def edited(layout: Layout, analysis: Analysis, hidden: Hidden) -> list[Candidate]:
    """Those that differ from the version under their name. A deleted one keeps its version."""
    paths = {name: layout.root / file for name, file in read_index(layout.sources).items()}
    if not paths:
        return []
    rows = analysis.rows(
        "select candidate, version, origin from versions "
        "where is_current and origin in ('seed', 'user') order by serial"
    )
    found = [
        (read_harness(paths[row["candidate"]], row["origin"], hidden), row["version"])
        for row in rows
        if row["candidate"] in paths and is_harness(paths[row["candidate"]])
    ]
    return [candidate for candidate, version in found if candidate.version != version]
