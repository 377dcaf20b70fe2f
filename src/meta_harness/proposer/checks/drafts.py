"""Reads what a proposer left in `proposals/`, trusting none of it."""

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, Field, ValidationError

from meta_harness.core.config.task import AppConfig
from meta_harness.core.validation import problems
from meta_harness.errors import InputError, RequestError
from meta_harness.inputs.app_files import is_editable
from meta_harness.proposer.syntax import MAX_SOURCE_BYTES
from meta_harness.proposer.tools import files
from meta_harness.records import (
    HARNESS_FILE,
    MAX_TREE_BYTES,
    MAX_TREE_FILES,
    RESERVED_NAMES,
    Tree,
    check_path,
    is_ignored,
)

PROPOSALS = PurePosixPath("proposals")
APP_FOLDER = "app/"
"""Holds an app's files, in the folder of a candidate or a proposal."""
MAX_DRAFTS = 200
MAX_CHANGED_FILES = 100
MAX_CHANGED_BYTES = 2_000_000
MAX_DATA_BYTES = 1_000_000
# A proposer may copy a parent's whole folder, so the drafts together may be this many times a tree's limits.
_WHOLE_COPIES = 3
_MAX_NAME_CHARS = 56
_MAX_HYPOTHESIS_CHARS = 4_000
_NO_HARNESS = "harness.py is missing or empty. Write proposals/NAME/harness.py."
_NO_APP_FILES = "It changes no file. Write each changed file under proposals/NAME/app/, at its own path."
_LEFT_BY_TOOLS = re.compile(r"__pycache__|\.git|\.DS_Store|\.\w+_cache")


class _Proposal(BaseModel):
    parent: str | None = None
    hypothesis: str | None = None
    predicate: str | None = Field(default=None, max_length=2_000)
    deleted: list[str] | None = None


@dataclass(frozen=True)
class Draft:
    """One entry of `proposals/`."""

    name: str
    source: str = ""
    """Its harness.py; empty if it has none of its own."""
    parent: str | None = None
    hypothesis: str = ""
    predicate: str | None = None
    described: bool = False
    """Whether it has a readable proposal.json."""
    problem: str | None = None
    """Why it cannot be taken."""
    parent_version: str | None = None
    """The parent's version that the proposer saw. Its files may be edited before the draft is stored."""
    others: Tree = field(default_factory=Tree)
    """Its files besides harness.py and proposal.json."""
    deleted: list[str] = field(default_factory=list)
    """Files and folders of the parent that it drops."""

    def applied_to(self, parent: Tree, app: AppConfig | None = None) -> Tree:
        """The parent's files with this draft's changes. Raises RequestError if they cannot be made."""
        prefix = APP_FOLDER if app else ""
        if stray := [path for path in self.others.files if not path.startswith(prefix)]:
            raise RequestError(f"{stray[0]} is outside {prefix}. Move it there, or remove it.")
        written = {HARNESS_FILE: self.source.encode()} if self.source else {}
        executable = set()
        for shown, file in self.others.files.items():
            old = parent.files.get(path := shown.removeprefix(prefix))
            # An editor that writes a file anew does not know its mode.
            new = file._replace(executable=file.executable or bool(old and old.executable))
            if new != old:
                written[path] = self.others.read(shown)
                executable |= {path} if new.executable else set()
        dropped = self._dropped(parent, prefix)
        if app:
            _check_editable(app, [*written, *sorted(dropped)])
        _check_change(written)
        try:
            tree = parent.changed(written, dropped, executable)
        except InputError as error:
            raise RequestError(str(error)) from None
        if not app and not tree.source.strip():
            raise RequestError(_NO_HARNESS)
        if len(tree.files) > MAX_TREE_FILES or sum(f.size for f in tree.files.values()) > MAX_TREE_BYTES:
            raise RequestError(f"It would have over {MAX_TREE_FILES:,} files or {MAX_TREE_BYTES:,} bytes.")
        return tree

    def _dropped(self, parent: Tree, prefix: str) -> set[str]:
        dropped: set[str] = set()
        for given in self.deleted:
            name = given.rstrip("/")
            name = name if name in parent.files else name.removeprefix(prefix)
            paths = [name] if name in parent.files else [p for p in parent.files if p.startswith(f"{name}/")]
            if not paths:
                raise RequestError(f"`deleted` lists {given[:100]!a}, which its parent does not have.")
            if prefix + name in self.others.files or (name == HARNESS_FILE and self.source):
                raise RequestError(f"It both has and deletes {name!a}. Remove it from one or the other.")
            dropped.update(paths)
        # What it writes inside a deleted folder stays.
        return {path for path in dropped if prefix + path not in self.others.files}


def _check_editable(app: AppConfig, paths: list[str]) -> None:
    if not (refused := [path for path in paths if not is_editable(app, path)]):
        return
    if app.prompt:
        allowed = f"only {app.prompt}"
    elif app.editable is None:
        allowed = "source and prompts, but no tests, data, documents, dotfiles or dependency files"
    else:
        allowed = f"what matches `editable` ({', '.join(app.editable)}), but no dependency files or secrets"
    raise RequestError(
        f"Not editable: {', '.join(refused[:5])}{', …' * (len(refused) > 5)}. A proposal may change, add or "
        f"delete {allowed}. Leave the rest as the parent has it."
    )


def _check_change(written: dict[str, bytes]) -> None:
    if len(written) > MAX_CHANGED_FILES or sum(map(len, written.values())) > MAX_CHANGED_BYTES:
        raise RequestError(
            f"It changes over {MAX_CHANGED_FILES} files, or over {MAX_CHANGED_BYTES:,} bytes of them. "
            "Test one smaller change."
        )
    for path, data in written.items():
        if len(data) > MAX_DATA_BYTES:
            raise RequestError(f"{path} is over {MAX_DATA_BYTES:,} bytes. Shorten it.")


def safe_name(name: str) -> str:
    """The nearest name that serves as a folder and as a git branch."""
    plain = re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}|\.(?=lock)", "_", name)[:_MAX_NAME_CHARS]
    return plain.lstrip("_.-").rstrip(".") or "proposal"


def read_drafts(root: Path, app: AppConfig | None = None) -> list[Draft]:
    """The drafts in order of name. Hidden entries, and loose files other than Python, are not drafts."""
    try:
        entries = files.list_folder(root, PROPOSALS)
    except OSError:
        return []
    wanted = [entry for entry in entries if not entry.startswith((".", "__pycache__"))]
    names = [entry.rstrip("/") for entry in wanted if entry.endswith(("/", ".py")) or "." not in entry]
    reader = _Reader(root, is_app=app is not None)
    return [reader.draft(name) for name in sorted(names)[:MAX_DRAFTS]]


def write_draft(root: Path, draft: Draft) -> None:
    """Puts back what `read_drafts` could read of it."""
    folder = PROPOSALS / draft.name
    contents = {path: draft.others.read(path) for path in draft.others.files}
    if draft.source:
        contents[HARNESS_FILE] = draft.source.encode()
    if draft.described:
        fields = {name: getattr(draft, name) or None for name in _Proposal.model_fields}
        contents["proposal.json"] = _Proposal(**fields).model_dump_json(exclude_none=True).encode()
    for path, data in contents.items():
        files.write_file(root, folder / path, data)
        if path in draft.others.files and draft.others.files[path].executable:
            (root / folder / path).chmod(0o755)


class _Reader:
    """Counts what it reads, so that no number of drafts fills the memory."""

    def __init__(self, root: Path, is_app: bool) -> None:
        self._root, self._is_app = root, is_app
        self._entries_left, self._bytes_left = _WHOLE_COPIES * MAX_TREE_FILES, _WHOLE_COPIES * MAX_TREE_BYTES

    def draft(self, name: str) -> Draft:
        draft, folder = Draft(name), PROPOSALS / name
        try:
            source = None if self._is_app else self._text(folder / HARNESS_FILE)
            draft = Draft(name, source or "")
            if source is not None and not source.strip():
                raise RequestError(_NO_HARNESS)
            if (text := self._text(folder / "proposal.json")) is not None:
                draft = self._described(draft, _Proposal.model_validate_json(text))
            draft = replace(draft, others=self._others(folder))
            if not (draft.source or draft.others.files or draft.deleted):
                raise RequestError(_NO_APP_FILES if self._is_app else _NO_HARNESS)
        except (RequestError, InputError) as error:
            return replace(draft, problem=str(error).encode(errors="replace").decode())
        except ValidationError as error:
            problem = f"proposal.json is wrong: {problems(error)[0]}."
            return replace(draft, problem=f'{problem} Write {{"parent": "NAME", "hypothesis": "…"}}.')
        return draft

    def _described(self, draft: Draft, proposal: _Proposal) -> Draft:
        return replace(
            draft,
            parent=proposal.parent or None,
            hypothesis=(proposal.hypothesis or "").strip()[:_MAX_HYPOTHESIS_CHARS],
            predicate=(proposal.predicate or "").strip() or None,
            described=True,
            parent_version=self._shown_version(proposal.parent) if proposal.parent else None,
            deleted=proposal.deleted or [],
        )

    def _shown_version(self, parent: str) -> str | None:
        try:
            path = files.inside(self._root, f"candidates/{parent}/score.json")
            found = re.search(
                rb'^  "version": "(\w+)"', files.read_file(self._root, path, 1000), re.MULTILINE
            )
        except (OSError, RequestError, UnicodeError):
            return None
        return found[1].decode() if found else None

    def _others(self, folder: PurePosixPath) -> Tree:
        contents, executable, path = {}, set(), ""
        try:
            for path in self._walk(folder, ""):
                with files.open_file(self._root, folder / path) as descriptor:
                    status = os.fstat(descriptor)
                    self._count(0, status.st_size)
                    with open(descriptor, "rb", closefd=False) as file:
                        contents[path] = file.read(status.st_size)
                if status.st_mode & stat.S_IXUSR:
                    executable.add(path)
        except OSError:
            raise RequestError(_unreadable(path or folder.name)) from None
        return Tree().changed(contents, executable=executable)

    def _walk(self, folder: PurePosixPath, prefix: str) -> Iterator[str]:
        """Leaves out what tools leave behind, and what a copy of a candidate's folder brings along."""
        entries = files.list_folder(self._root, folder / prefix)
        self._count(len(entries), 0)
        for entry in entries:
            name = entry.rstrip("/")
            if self._is_left_out(prefix, name):
                continue
            check_path(prefix + name)
            yield from self._walk(folder, prefix + entry) if entry.endswith("/") else [prefix + name]

    def _is_left_out(self, prefix: str, name: str) -> bool:
        if not prefix:
            return is_ignored(name) or name in RESERVED_NAMES or (name == HARNESS_FILE and not self._is_app)
        # An app's dotfiles are part of it, and `editable` decides about them.
        return bool(_LEFT_BY_TOOLS.fullmatch(name)) if self._is_app else is_ignored(name)

    def _count(self, entries: int, size: int) -> None:
        if entries > self._entries_left or size > min(self._bytes_left, MAX_TREE_BYTES):
            raise RequestError("The proposals hold too many files or bytes. Keep only the files that change.")
        self._entries_left -= entries
        self._bytes_left -= size

    def _text(self, path: PurePosixPath) -> str | None:
        try:
            data = files.read_file(self._root, path, MAX_SOURCE_BYTES + 1)
            if len(data) > MAX_SOURCE_BYTES:
                raise RequestError(f"{path.name} is over {MAX_SOURCE_BYTES:,} bytes. Shorten it.")
            return data.decode("utf-8-sig")
        except FileNotFoundError:
            return None
        except UnicodeDecodeError:
            raise RequestError(f"{path.name} is not UTF-8 text. Write it again.") from None
        except OSError:
            raise RequestError(_unreadable(path.name)) from None


def _unreadable(name: str) -> str:
    return f"{name} cannot be read. It must be a plain file, not a link, in a folder proposals/NAME/."
