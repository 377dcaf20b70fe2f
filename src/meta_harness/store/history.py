"""Candidates as git commits: a branch each, growing from its parent's commit."""

import json
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from dulwich.file import FileLocked
from dulwich.object_store import commit_tree_changes, iter_tree_contents, tree_lookup_path
from dulwich.objects import Blob, Commit, ObjectID
from dulwich.objects import Tree as GitTree
from dulwich.refs import Ref
from dulwich.repo import Repo
from filelock import FileLock

from meta_harness.records import Candidate, Tree
from meta_harness.store.files import writing

_AUTHOR = b"meta-harness <meta-harness@localhost>"
_PLAIN, _EXECUTABLE = 0o100644, 0o100755
# More new files than this are written as one pack.
_MOST_LOOSE = 100
LIVE_BRANCH = "@live"
"""Holds the releases. No candidate can have this name."""


@dataclass(frozen=True)
class Entry:
    """A commit's message, read back into what `commit_files` was given."""

    commit: str
    time_s: int
    subject: str
    body: str
    trailers: dict[str, str]


class Base(NamedTuple):
    """A commit to build on. Given its `tree`, only what differs from that is read and written."""

    commit: str
    tree: Tree = Tree()


def read_branches(folder: Path, *, live: bool) -> list[list[Entry]]:
    """The commits of the releases' branch, or of each candidate's, oldest first."""
    if not folder.exists():
        return []
    entries: dict[ObjectID, tuple[Entry, list[ObjectID]]] = {}
    branches = []
    with Repo(folder, bare=True) as repository:
        for name, head in sorted(repository.refs.as_dict(Ref(b"refs/heads")).items()):
            branch, waiting = [], [head] * ((name.decode() == LIVE_BRANCH) == live)
            while waiting:
                if waiting[0] not in entries:
                    entries[waiting[0]] = _read(repository, waiting[0])
                entry, waiting = entries[waiting[0]]
                branch.append(entry)
            branches += [branch[::-1]] * bool(branch)
    return branches


def _read(repository: Repo, key: ObjectID) -> tuple[Entry, list[ObjectID]]:
    commit = cast(Commit, repository[key])
    subject, *body, footer = commit.message.decode().removesuffix("\n").split("\n\n")
    trailers = dict(line.split(": ", 1) for line in footer.split("\n"))
    return Entry(key.decode(), commit.commit_time, subject, "\n\n".join(body), trailers), commit.parents


def read_tree(folder: Path, commit: str) -> Tree:
    """The files of a commit, held in memory."""
    with Repo(folder, bare=True) as repository:
        items = list(iter_tree_contents(repository.object_store, _root(repository, commit)))
        contents = {item.path.decode(): cast(Blob, repository[item.sha]).data for item in items}
    return Tree().changed(
        contents, executable={item.path.decode() for item in items if item.mode == _EXECUTABLE}
    )


def _root(repository: Repo, commit: str) -> ObjectID:
    return ObjectID(cast(Commit, repository[commit.encode()]).tree)


def commit_candidate(
    folder: Path, candidate: Candidate, serial: int, base: Base | None, rejection: str | None
) -> str:
    """Commits its files on the branch of its name."""
    trailers = {
        "Parent": candidate.parent,
        "Origin": candidate.origin,
        "Iteration": str(candidate.iteration),
        "Serial": str(serial),
        "Predicate": candidate.predicate and json.dumps(candidate.predicate),
        "Rejected": " ".join(rejection.split()) if rejection else None,
    }
    paragraphs = [candidate.name, candidate.hypothesis.strip()]
    return commit_files(folder, candidate.name, candidate.tree, paragraphs, trailers, base)


def commit_files(
    folder: Path,
    name: str,
    tree: Tree,
    paragraphs: list[str],
    trailers: dict[str, str | None],
    base: Base | None,
) -> str:
    """Commits on top of `base`, and points the branch `name` there."""
    commit = Commit()
    commit.parents = [ObjectID(base.commit.encode())] if base else []
    commit.author = commit.committer = _AUTHOR
    commit.author_time = commit.commit_time = int(time.time())
    commit.author_timezone = commit.commit_timezone = 0
    commit.message = _message(paragraphs, trailers)

    def write() -> None:
        with _open(folder) as repository:
            commit.tree = _write_tree(repository, tree, base)
            repository.object_store.add_object(commit)
            branch = Ref(f"refs/heads/{name}".encode())
            repository.refs[branch] = commit.id
            repository.refs.set_symbolic_ref(Ref(b"HEAD"), branch)

    with writing(folder), history_lock(folder):
        try:
            write()
        except FileLocked:
            remove_stale_locks(folder)
            write()
    return commit.id.decode()


def recommit(
    folder: Path, old: str, name: str, trailers: Mapping[str, str | None], moved: Mapping[str, str]
) -> str | None:
    """A copy of a candidate's commit, on the `moved` copies of its parents. None if the history lacks it."""
    with writable(folder) as repository:
        if (key := ObjectID(old.encode())) not in repository.object_store:
            return None
        (entry, parents), commit = _read(repository, key), cast(Commit, repository[key].copy())
        commit.parents = [ObjectID(moved.get(each.decode(), each.decode()).encode()) for each in parents]
        commit.message = _message([name, entry.body], {**entry.trailers, **trailers})
        repository.object_store.add_object(commit)
    return commit.id.decode()


def ensure(folder: Path) -> None:
    with writing(folder), history_lock(folder):
        if not folder.exists():
            _open(folder).close()


def _message(paragraphs: list[str], trailers: Mapping[str, str | None]) -> bytes:
    footer = "\n".join(f"{key}: {value}" for key, value in trailers.items() if value)
    return "\n\n".join(filter(None, [*paragraphs, footer])).replace("\0", "").encode() + b"\n"


def _write_tree(repository: Repo, tree: Tree, base: Base | None) -> ObjectID:
    objects, root, before = repository.object_store, GitTree(), Tree()
    # The history may have been deleted since that commit.
    if base and base.tree.files and ObjectID(base.commit.encode()) in objects:
        root, before = cast(GitTree, repository[_root(repository, base.commit)]), base.tree
    paths = tree.differences(before)
    blobs = {path: Blob.from_string(tree.read(path)) for path in paths if path in tree.files}
    new = {blob.id: blob for blob in blobs.values() if blob.id not in objects}.values()
    if len(new) > _MOST_LOOSE:
        objects.add_objects([(blob, None) for blob in new])
    else:
        for blob in new:
            objects.add_object(blob)
    # Deletions go first, since a file may take the name of a folder.
    if deleted := [path for path in paths if path not in blobs]:
        commit_tree_changes(objects, root, [(path.encode(), None, None) for path in deleted])
    modes = {path: _EXECUTABLE if tree.files[path].executable else _PLAIN for path in blobs}
    return commit_tree_changes(objects, root, [(p.encode(), modes[p], blob.id) for p, blob in blobs.items()])


def _release_record(folder: Path, commit: str) -> dict[str, Any]:
    with Repo(folder, bare=True) as repository:
        _, key = tree_lookup_path(repository.__getitem__, _root(repository, commit), b"release.json")
        return dict(json.loads(cast(Blob, repository[key]).data))


def release_events(folder: Path) -> list[dict[str, Any]]:
    """Each promotion and rollback as a row of `releases`, with all fields of its release."""
    return [
        _release_record(folder, entry.commit)
        | {
            "action": "promote" if entry.subject.startswith("Promote") else "rollback",
            "forced": "Forced" in entry.trailers,
            "verdict": entry.trailers.get("Verdict"),
            "serial": serial,
            "at": entry.time_s * 10**6,
            "previous": entry.trailers.get("Replaces"),
            "commit": entry.commit,
        }
        for branch in read_branches(folder, live=True)
        for serial, entry in enumerate(branch, 1)
    ]


@contextmanager
def writable(folder: Path) -> Iterator[Repo]:
    """The repository, with other writers kept out."""
    with writing(folder), history_lock(folder), _open(folder) as repository:
        yield repository


def history_lock(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"))


def remove_stale_locks(folder: Path) -> None:
    """Needs `history_lock`. With other writers kept out, any lock of git's was left by a killed one."""
    for lock in folder.rglob("*.lock"):
        lock.unlink()


def _open(folder: Path) -> Repo:
    if not folder.exists():
        # Made under another name, so that a crash leaves no half-made repository.
        draft = folder.with_name(".history-draft")
        shutil.rmtree(draft, ignore_errors=True)
        Repo.init_bare(draft, mkdir=True).close()
        draft.rename(folder)
    return Repo(folder, bare=True)
