"""Three-way merges of trees, files and lines: each gives `now` with the changes from `before` to `after`."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from meta_harness.core.text import some
from meta_harness.inputs.git import Git
from meta_harness.records import Tree, folders_of


class OverlapError(Exception):
    """Both sides changed the same thing. From `merge_trees`, the message names the paths."""


class Content(NamedTuple):
    data: bytes
    executable: bool


def content_of(tree: Tree, path: str) -> Content | None:
    file = tree.files.get(path)
    return file and Content(tree.read(path), file.executable)


def merge_trees(before: Tree, after: Tree, now: Tree) -> Tree:
    """Raises OverlapError."""
    merged, conflicts = {}, []
    for path in after.differences(before):
        try:
            merged[path] = merge_file(*(content_of(tree, path) for tree in (before, after, now)))
        except OverlapError:
            conflicts.append(path)
    written = {path: file for path, file in merged.items() if file}
    deleted = (merged.keys() - written.keys()) & now.files.keys()
    paths = {*now.files, *written} - deleted
    if conflicts := conflicts or sorted(paths & folders_of(paths)):
        raise OverlapError(some(conflicts))
    executable = {path for path, file in written.items() if file.executable}
    return now.changed({path: file.data for path, file in written.items()}, deleted, executable)


def merge_file(before: Content | None, after: Content | None, now: Content | None) -> Content | None:
    """For a file that differs between `before` and `after`. None is no file. Raises OverlapError."""
    if now in (before, after):
        return after
    if not (before and after and now) or (data := merge_lines(before.data, after.data, now.data)) is None:
        raise OverlapError
    return Content(data, (now if before.executable == after.executable else after).executable)


def merge_lines(before: bytes, after: bytes, now: bytes) -> bytes | None:
    """None for a conflict, which any two changes to a binary file are."""
    if before in (after, now) or after == now:
        return now if before == after else after
    with tempfile.TemporaryDirectory() as scratch:
        files = {"now": now, "before": before, "after": after}
        for name, data in files.items():
            Path(scratch, name).write_bytes(data)
        done = Git(Path(scratch), own=True).attempt("merge-file", "--stdout", *files)
    return None if done.returncode else done.stdout
