"""Candidates as git commits: a branch each, growing from its parent's commit."""

import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from dulwich.objects import Blob, Commit, ObjectID, Tree
from dulwich.refs import Ref
from dulwich.repo import Repo
from filelock import FileLock

from meta_harness.records import Candidate
from meta_harness.store.files import writing

_AUTHOR = b"meta-harness <meta-harness@localhost>"
LIVE_BRANCH = "@live"
"""Holds the releases. No candidate can have this name."""


@dataclass(frozen=True)
class Entry:
    """A commit, read back into what `commit_files` was given."""

    commit: str
    time_s: int
    subject: str
    body: str
    trailers: dict[str, str]
    files: dict[str, str]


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
    tree = cast(Tree, repository[commit.tree])
    files = {item.path.decode(): cast(Blob, repository[item.sha]).data.decode() for item in tree.items()}
    subject, *body, footer = commit.message.decode().removesuffix("\n").split("\n\n")
    trailers = dict(line.split(": ", 1) for line in footer.split("\n"))
    return Entry(
        key.decode(), commit.commit_time, subject, "\n\n".join(body), trailers, files
    ), commit.parents


def commit_candidate(
    folder: Path, candidate: Candidate, serial: int, base: str | None, rejection: str | None
) -> str:
    """Commits the source as `harness.py` on top of commit `base`."""
    trailers = {
        "Parent": candidate.parent,
        "Origin": candidate.origin,
        "Iteration": str(candidate.iteration),
        "Serial": str(serial),
        "Predicate": candidate.predicate and json.dumps(candidate.predicate),
        "Rejected": " ".join(rejection.split()) if rejection else None,
    }
    paragraphs = [candidate.name, candidate.hypothesis.strip()]
    return commit_files(folder, candidate.name, {"harness.py": candidate.source}, paragraphs, trailers, base)


def commit_files(
    folder: Path,
    name: str,
    files: dict[str, str],
    paragraphs: list[str],
    trailers: dict[str, str | None],
    base: str | None,
) -> str:
    """Commits on top of commit `base`, and points the branch `name` there."""
    footer = "\n".join(f"{key}: {value}" for key, value in trailers.items() if value)
    message = "\n\n".join(filter(None, [*paragraphs, footer]))

    blobs = {file: Blob.from_string(text.encode()) for file, text in files.items()}
    tree = Tree()
    for file, blob in blobs.items():
        tree.add(file.encode(), 0o100644, blob.id)
    commit = Commit()
    commit.tree = tree.id
    commit.parents = [ObjectID(base.encode())] if base else []
    commit.author = commit.committer = _AUTHOR
    commit.author_time = commit.commit_time = int(time.time())
    commit.author_timezone = commit.commit_timezone = 0
    commit.message = message.replace("\0", "").encode() + b"\n"

    with writing(folder), FileLock(folder.with_suffix(".lock")), _open(folder) as repository:
        for item in (*blobs.values(), tree, commit):
            repository.object_store.add_object(item)
        branch = Ref(f"refs/heads/{name}".encode())
        repository.refs[branch] = commit.id
        repository.refs.set_symbolic_ref(Ref(b"HEAD"), branch)
    return commit.id.decode()


def release_events(folder: Path) -> list[dict[str, Any]]:
    """Each promotion and rollback as a row of `releases`, with all fields of its release."""
    return [
        json.loads(entry.files["release.json"])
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


def _open(folder: Path) -> Repo:
    if not folder.exists():
        # Made under another name, so that a crash leaves no half-made repository.
        draft = folder.with_name(".history-draft")
        shutil.rmtree(draft, ignore_errors=True)
        Repo.init_bare(draft, mkdir=True).close()
        draft.rename(folder)
    # The caller keeps other writers out, so any lock of git's was left by a killed one.
    for lock in folder.rglob("*.lock"):
        lock.unlink()
    return Repo(folder, bare=True)
