"""Stores candidates' files: their contents as blobs, and their paths in the table `trees`.

A tree's rows list all its files, or only how it differs from a `base` whose rows do. So a small change to a
large tree takes a few rows. A lone `harness.py` has no rows or blobs: `candidates.source` holds it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from meta_harness.errors import MetaHarnessError
from meta_harness.records import File, Tree, digest
from meta_harness.store.blobs import Blobs
from meta_harness.store.layout import Layout

Row = Mapping[str, Any]


class Trees:
    """The stored trees, as of the first that is asked for. `read_rows` gives the table's rows."""

    def __init__(self, layout: Layout, read_rows: Callable[[], Iterable[Row]]) -> None:
        self._layout, self._read_rows = layout, read_rows
        self._blobs = Blobs(layout)

    def get(self, version: str, source: str) -> Tree:
        """From these two columns of a candidate's row. Reads no blob."""
        if digest(source) == version:
            return Tree.of(source)
        if version not in self:
            raise MetaHarnessError(
                f"The list of files of version {version} is missing. `meta-harness doctor` rebuilds it."
            )
        return Tree(self._files(version), self._blobs.get)

    def __contains__(self, version: str) -> bool:
        return version in self._stored and (self._stored[version][0] or version) in self._stored

    def add(self, tree: Tree, similar: str | None = None) -> None:
        """`similar` is the version that it was made from. Needs the writer's lock."""
        from meta_harness.store.tables import Store

        if tree.is_lone_harness:
            return
        base = (self._stored[similar][0] or similar) if similar and similar in self else None
        before = Tree(self._files(base) if base else {})
        paths = tree.differences(before)
        self._blobs.put_files(tree, paths)
        if tree.version in self._stored:
            return
        if len(paths) > len(tree.files) / 2:
            base, paths = None, list(tree.files)
        changes = {path: tree.files.get(path) for path in paths}
        rows = [(tree.version, base, path, *(file or (None,) * 3)) for path, file in changes.items()]
        Store(self._layout.store).append_tuples("trees", rows)
        self._stored[tree.version] = base, changes

    def _files(self, version: str) -> dict[str, File]:
        base, changes = self._stored[version]
        files = self._stored[base][1] | changes if base else changes
        return {path: file for path in sorted(files) if (file := files[path])}

    @cached_property
    def _stored(self) -> dict[str, tuple[str | None, dict[str, File | None]]]:
        """By version: its base, and its own rows, where None is a deleted file."""
        found: dict[tuple[str, str | None], dict[str, File | None]] = defaultdict(dict)
        for row in self._read_rows():
            file = File(row["sha256"], row["size"], row["executable"]) if row["sha256"] else None
            found[row["version"], row["base"]][row["path"]] = file
        return {version: (base, files) for (version, base), files in found.items()}
