"""Writes history.git again without what quotes a person.

The new commits are first added beside the old, and their ids noted. Once the tables have those, the branches
move and the old objects go. Either step can be repeated after a kill.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path
from typing import cast

from dulwich.gc import garbage_collect
from dulwich.objects import Blob, Commit, ObjectID, ShaFile
from dulwich.objects import Tree as GitTree
from dulwich.refs import Ref
from dulwich.repo import Repo

from meta_harness.erasure.mentions import Mentions
from meta_harness.store.files import read_index, write_text
from meta_harness.store.history import remove_stale_locks, writable

_NOTE = "rewritten.json"


def stored_contents(folder: Path) -> Iterator[bytes]:
    """Also of registrations that were killed before their row."""
    for each in _objects(folder):
        if isinstance(each, Blob):
            yield each.data


def add_new_commits(folder: Path, redact: Callable[[bytes], bytes], mentions: Mentions) -> dict[str, str]:
    """Returns the new id of each commit that changes."""
    new: dict[str, str] = read_index(folder / _NOTE)
    if not folder.exists():
        return new
    with _after_any_kill(folder) as repository:
        store = repository.object_store
        objects: dict[ObjectID, ShaFile] = {}
        blobs: dict[ObjectID, ObjectID] = {}
        for each in _objects(folder):
            if not isinstance(each, Blob):
                objects[each.id] = each
            elif (data := redact(each.data)) != each.data:
                store.add_object(blob := Blob.from_string(data))
                blobs[each.id] = blob.id

        @cache
        def rewritten(key: ObjectID) -> ObjectID:
            if not (blobs and isinstance(old := objects.get(key), GitTree)):
                return blobs.get(key, key)
            tree = GitTree()
            for entry in old.iteritems():
                tree.add(entry.path, entry.mode, rewritten(entry.sha))
            if tree.id != key:
                store.add_object(tree)
            return tree.id

        parents = {key: each.parents for key, each in objects.items() if isinstance(each, Commit)}
        # What a killed erasure noted stands: the rows by which it found the quotations may be gone.
        for key in TopologicalSorter(parents).static_order():
            if key not in parents or key.decode() in new:
                continue
            commit = cast(Commit, objects[key].copy())
            commit.tree, commit.message = rewritten(commit.tree), _redacted(commit.message, mentions)
            commit.parents = [
                ObjectID(new.get(each.decode(), each.decode()).encode()) for each in commit.parents
            ]
            if commit.id != key:
                store.add_object(commit)
                new[key.decode()] = commit.id.decode()
        new = {old: new.get(each, each) for old, each in new.items()}
        if new or blobs:
            write_text(folder / _NOTE, json.dumps(new))
    return new


def remove_old_commits(folder: Path) -> None:
    if not (note := folder / _NOTE).exists():
        return
    new = read_index(note)
    with _after_any_kill(folder) as repository:
        for name, head in repository.refs.as_dict().items():
            if name != b"HEAD" and head.decode() in new:
                repository.refs[Ref(name)] = ObjectID(new[head.decode()].encode())
        heads = repository.refs.as_dict(Ref(b"refs/heads"))
        garbage_collect(repository, grace_period=0)
        # It packs the branches too. They go back to a file each, as they are everywhere else.
        for name, head in heads.items():
            write_text(folder / "refs" / "heads" / name.decode(), f"{head.decode()}\n")
        (folder / "packed-refs").unlink(missing_ok=True)
        note.unlink()


@contextmanager
def _after_any_kill(folder: Path) -> Iterator[Repo]:
    with writable(folder) as repository:
        remove_stale_locks(folder)
        yield repository


def _objects(folder: Path) -> Iterator[ShaFile]:
    if folder.exists():
        with Repo(folder, bare=True) as repository:
            yield from (repository.object_store[key] for key in set(repository.object_store))


def _redacted(message: bytes, mentions: Mentions) -> bytes:
    """The subject and the trailers' names stay: `doctor` rebuilds rows from them."""
    if not mentions.within(message):
        return message
    subject, *body, footer = message.decode().removesuffix("\n").split("\n\n")
    trailers = (line.partition(": ") for line in footer.split("\n"))
    free = ("Predicate", "Rejected")
    footer = "\n".join(
        f"{key}: {mentions.redact(value) if key in free else value}" for key, _, value in trailers
    )
    return "\n\n".join(filter(None, [subject, mentions.redact("\n\n".join(body)), footer])).encode() + b"\n"
