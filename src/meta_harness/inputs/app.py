"""A user's repository or folder as a tree, without what no trial or proposer may see. It is only read."""

import os
import stat
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from meta_harness.core.config import CONFIG_NAME
from meta_harness.core.config.task import AppConfig
from meta_harness.core.text import counted, some
from meta_harness.errors import InputError
from meta_harness.inputs.app_files import CACHE, is_source, line_with_key, prompt_path, reason_by_name
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.inputs.git import Git
from meta_harness.records import MAX_TREE_BYTES, MAX_TREE_FILES, Tree, check_path, folders_of
from meta_harness.store.layout import Layout

_IGNORED, _WORKSPACE, _TASKS = "ignored by git", "the workspace and its data", "terminal tasks"
_LINK, _ODD = "links to what is outside the app or left out", "special files, or unusable names"
_NAMED = 5
_SUBMODULE = "160000"
# From so many labelled rows on, a file counts as a copy of the data: any file, and source or a prompt.
_FEWEST_COPIED, _MOST_QUOTED = 3, 20


@dataclass(frozen=True)
class Snapshot:
    tree: Tree
    notes: tuple[str, ...]
    """What was left out and why, for the user."""


def app_root(app: AppConfig, workspace: Path) -> Path:
    fetched = Layout(workspace).fetched_app
    return fetched if fetched.is_dir() else _configured_root(app, workspace)


def _configured_root(app: AppConfig, workspace: Path) -> Path:
    return (workspace / os.path.expanduser(app.root)).resolve()


def read_app(
    app: AppConfig,
    workspace: Path,
    hidden: Collection[Path],
    datasets: Collection[Dataset],
    ref: str | None = None,
) -> Snapshot:
    """The working tree, or a git revision. Raises InputError if it is missing or too large.

    No file is in it that is among the resolved `hidden` paths, or is a copy of the datasets' scored rows.
    """
    root = app_root(app, workspace)
    if not root.is_dir():
        raise InputError(f"The app's folder {root} does not exist. Mend `root` under [app].")
    meant = _configured_root(app, workspace)
    is_fetched, held = root != meant, [workspace, *hidden]
    if is_fetched and meant in workspace.parents:
        # This copy of the workspace does not lie where the repository may have its own.
        held = [path for path in held if not path.is_relative_to(workspace)]
    inside = {path.relative_to(meant).as_posix() for path in held if meant in path.parents}
    if meant == workspace:
        layout = Layout(workspace)
        inside |= {CONFIG_NAME, layout.store.name, layout.view.name, layout.catalog.name}
    try:
        if ref is None:
            return _Reader(app, root, inside, None if is_fetched else _listed_by_git).read(datasets)
        with tempfile.TemporaryDirectory(prefix="meta-harness-") as scratch:
            _check_out(root, ref, folder := Path(scratch, "app").resolve())
            return _Reader(app, folder, inside, None).read(datasets)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or root}: {error.strerror}. Mend it, or list it in `[app] exclude`."
        ) from None


Included = Callable[[str], bool]
"""Whether git would list a path of the app. A folder's ends with `/`."""


class _Reader:
    """`ask_git` is None where the folder holds only tracked files."""

    def __init__(
        self, app: AppConfig, root: Path, hidden: set[str], ask_git: Callable[[Path], set[str] | None] | None
    ) -> None:
        self._app, self._root, self._hidden, self._ask_git = app, root, hidden, ask_git
        self._left_out: dict[str, list[str]] = defaultdict(list)
        self._links: list[str] = []

    def read(self, datasets: Collection[Dataset]) -> Snapshot:
        found = dict(self._prompt() if self._app.prompt else self._walk("", lambda _: True, ()))
        self._check_size({path: status.st_size for path, status in found.items()})
        contents, notes = {}, []
        for path in found:
            with open(f"{self._root}/{path}", "rb") as file:
                data = file.read()
            if line := line_with_key(data):
                notes.append(
                    f"{path} is left out of the app, because line {line} holds a key. If the app needs the "
                    "file, have it read the key from a variable, such as OPENAI_API_KEY."
                )
            else:
                contents[path] = data
        if datasets:
            notes += self._drop_copies(datasets, contents)
        executable = {path for path in contents if found[path].st_mode & stat.S_IXUSR}
        for link, path in self._linked(list(contents)):
            contents[link] = contents[path]
            if path in executable:
                executable.add(link)
        self._check_size({path: len(data) for path, data in contents.items()})
        notes = [*self._summary(), *notes]
        if not contents:
            raise InputError(" ".join([f"The app at {self._root} has no files to run.", *notes]))
        return Snapshot(Tree().changed(contents, executable=executable), tuple(notes))

    def _drop_copies(self, datasets: Collection[Dataset], contents: dict[str, bytes]) -> list[str]:
        """A prompt or a module may quote a few rows as examples. It stays, since the app needs it."""
        from meta_harness.inputs.datasets.copies import find_files, find_rows

        notes = []
        if copies := find_files(datasets, contents):
            notes.append(
                f"Left out of the app, as inputs of the search or test split: {some(copies)}. "
                "Each trial is given its own."
            )
        for path in copies:
            del contents[path]
        for path, found in find_rows(datasets, contents).items():
            is_needed = bool(self._app.prompt) or is_source(path)
            if found.is_most or found.labelled >= (_MOST_QUOTED if is_needed else _FEWEST_COPIED):
                del contents[path]
                notes.append(
                    f"{path} is left out of the app, because it holds rows of the search or test split. If "
                    "the app needs the file, take those rows out of it or out of the splits."
                )
            else:
                notes.append(
                    f"{path} holds {counted(found.labelled, 'row')} of the search or test split, which the "
                    "app and the proposer can read. Move them to the train split, or scores will be too high."
                )
        return notes

    def _prompt(self) -> Iterator[tuple[str, os.stat_result]]:
        path = prompt_path(self._app)
        check_path(path)
        if not (self._root / path).is_file():
            raise InputError(f"The prompt {self._root / path} is not a file. Mend `prompt` under [app].")
        yield path, (self._root / path).stat()

    def _walk(
        self, prefix: str, included: Included, ignores: tuple[tuple[str, GitIgnoreSpec], ...] | None
    ) -> Iterator[tuple[str, os.stat_result]]:
        """The plain files below a folder. `ignores` is None inside a repository, where git decides."""
        folder = self._root / prefix
        entries = {entry.name: entry for entry in os.scandir(folder)}
        if prefix and ("pyvenv.cfg" in entries or "conda-meta" in entries or "CACHEDIR.TAG" in entries):
            self._left_out[CACHE].append(prefix)
            return
        if prefix and CONFIG_NAME in entries:
            self._left_out[_WORKSPACE].append(prefix)
            return
        if prefix and "task.toml" in entries and ("instruction.md" in entries or "steps" in entries):
            # Also one that is in no split yet: it holds its tests and its solution.
            self._left_out[_TASKS].append(prefix)
            return
        if self._ask_git:
            listed = self._ask_git(folder) if not prefix or ".git" in entries else None
            if listed is not None:
                known = listed | folders_of(listed)
                included, ignores = lambda path: path[len(prefix) :].rstrip("/") in known, None
            elif ignores is not None and ".gitignore" in entries:
                ignores = ((prefix, _read_ignores(folder / ".gitignore")), *ignores)
                included = lambda path: not _is_ignored(path, ignores or ())  # noqa: E731
        for name, entry in sorted(entries.items()):
            is_folder = entry.is_dir(follow_symlinks=False)
            path = prefix + name + "/" * is_folder
            if name == ".git":
                continue
            if reason := self._reason(path, included):
                self._left_out[reason].append(path)
            elif is_folder:
                yield from self._walk(path, included, ignores)
            elif entry.is_symlink():
                self._links.append(path)
            elif entry.is_file():
                yield path, entry.stat()
            else:
                self._left_out[_ODD].append(path)

    def _reason(self, path: str, included: Included) -> str | None:
        if path.rstrip("/") in self._hidden:
            return _WORKSPACE
        if reason := reason_by_name(self._app, path):
            return reason
        try:
            check_path(path.rstrip("/"))
        except InputError:
            return _ODD
        return None if included(path) else _IGNORED

    def _linked(self, paths: list[str]) -> Iterator[tuple[str, str]]:
        """A link becomes a copy of its target, if that is in the tree itself."""
        for link in self._links:
            target = os.path.relpath(os.path.realpath(self._root / link), self._root)
            below = [path for path in paths if f"{path}/".startswith(f"{target}/")]
            if not below or link.startswith(f"{target}/"):
                self._left_out[_LINK].append(link)
            else:
                yield from ((link + path[len(target) :], path) for path in below)

    def _check_size(self, sizes: Mapping[str, int]) -> None:
        if len(sizes) > MAX_TREE_FILES:
            counts: dict[str, int] = defaultdict(int)
            for path in sizes:
                counts["/".join(path.split("/")[:-1][:2]) + "/"] += 1
            limit, amounts, unit = f"{MAX_TREE_FILES:,} files", counts, "files"
        elif sum(sizes.values()) > MAX_TREE_BYTES:
            limit, amounts, unit = f"{MAX_TREE_BYTES:,} bytes", dict(sizes), "bytes"
        else:
            return
        largest = sorted(amounts, key=lambda path: -amounts[path])[:_NAMED]
        raise InputError(
            f"The app has more than the {limit} that it may have. The largest parts: "
            f"{', '.join(f'{path} ({amounts[path]:,} {unit})' for path in largest)}. "
            "List what it does not need in `exclude` under [app]."
        )

    def _summary(self) -> list[str]:
        lines = [f"  {reason}: {some(paths)}" for reason, paths in sorted(self._left_out.items())]
        return ["\n".join(["Left out of the app:", *lines])] if lines else []


def _read_ignores(path: Path) -> GitIgnoreSpec:
    lines = []
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.is_file() else ():
        try:
            GitIgnoreSpec.from_lines([line])
        except ValueError:
            continue  # Git passes over a malformed pattern too.
        lines.append(line)
    return GitIgnoreSpec.from_lines(lines)


def _is_ignored(path: str, ignores: Sequence[tuple[str, GitIgnoreSpec]]) -> bool:
    """The innermost .gitignore with a pattern for it decides."""
    verdicts = (spec.check_file(path[len(prefix) :]).include for prefix, spec in ignores)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _listed_by_git(folder: Path) -> set[str] | None:
    """Tracked files, and others that are not ignored. None outside a repository, or in an ignored folder."""
    if not any(map(_is_repository, (folder, *folder.parents))):
        return None
    skipped = ("--exclude=node_modules", "--exclude=.venv")
    listing = Git(folder).line("ls-files", "-z", "--cached", "--others", "--exclude-standard", *skipped)
    listed = {path.rstrip("/") for path in listing.split("\0")} - {"", "."}
    return listed if listed or _is_repository(folder) else None


def _is_repository(folder: Path) -> bool:
    return os.path.isfile(folder / ".git") or os.path.isfile(folder / ".git" / "HEAD")


def _check_out(root: Path, ref: str, folder: Path) -> None:
    """Writes the files that `root` has in a revision, with its submodules, through an index of its own."""
    git = Git(root)
    if not (commit := git.ask("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")):
        raise InputError(
            f"`{ref}` is no commit of a git repository at {root}. Check the name, or fetch it first."
        )
    top = Path(git.line("rev-parse", "--show-toplevel"))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="meta-harness-") as scratch:
        index = f"{scratch}/index"
        Git(top).run("read-tree", commit, GIT_INDEX_FILE=index)
        listing = git.line("ls-files", "-z", "--stage", GIT_INDEX_FILE=index).split("\0")[:-1]
        entries = {line.partition("\t")[2]: line.split(" ", 2)[:2] for line in listing}
        paths = os.fsencode("".join(f"{path}\0" for path in entries))
        git.run(
            "checkout-index", "-z", "--stdin", f"--prefix={scratch}/files/", stdin=paths, GIT_INDEX_FILE=index
        )
        if entries:
            Path(scratch, "files", root.relative_to(top)).replace(folder)
    for path, (mode, key) in entries.items():
        if mode == _SUBMODULE and _is_repository(root / path):
            _check_out(root / path, key, folder / path)
