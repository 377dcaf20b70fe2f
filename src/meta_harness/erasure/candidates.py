"""Takes the lines that quote a person out of candidates' files, in the tables, the blobs and history.git.

A version is a digest of its files, so one that loses a line becomes another version, which has no score.
"""

import ast
import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from meta_harness.erasure.mentions import Mentions
from meta_harness.erasure.person import Row, any_of
from meta_harness.evaluation.sources import is_gone
from meta_harness.records import BASELINE, File, Tree, digest
from meta_harness.store.blobs import Blobs
from meta_harness.store.compaction import EVERY_ROW, Edit, chosen_rows, is_in
from meta_harness.store.files import read_index
from meta_harness.store.generations import Generations
from meta_harness.store.layout import Layout
from meta_harness.store.trees import Trees

_BROKEN = "An erasure took a line out of {}, which no longer parses."


class Candidates:
    """Every version that is registered."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._blobs = layout, Blobs(layout)
        self._trees = Trees(layout, lambda: self._read("trees"))

    @cached_property
    def versions(self) -> list[tuple[Row, Tree]]:
        """In order of registration."""
        rows = sorted(self._read("candidates"), key=lambda row: row["serial"])
        listed = (
            row for row in rows if digest(row["source"]) == row["version"] or row["version"] in self._trees
        )
        return [(row, self._trees.get(row["version"], row["source"])) for row in listed]

    def own(self, *, is_app: bool) -> dict[str, Tree]:
        """By name, those that are the user's files as they are now. Redacted, they would just come back."""
        current, followed = (
            {row["candidate"]: tree for row, tree in self.versions},
            read_index(self._layout.sources),
        )
        return {
            name: tree
            for name, tree in current.items()
            if (name == BASELINE if is_app else name in followed and not is_gone(self._layout, name))
        }

    def quoting(self, mentions: Mentions, since: int, others: Iterable[bytes]) -> dict[str, str]:
        """Entries for `Erasure.contents`, by their SHA-256. `others` may belong to no version.

        A file that is older than all that the person sent cannot quote it, so only words count there.
        """
        found, seen, words = {}, set(), Mentions(mentions.words)

        def look_at(sha256: str, data: bytes, wanted: Mentions) -> None:
            seen.add(sha256)
            if wanted.is_in(data):
                lines = wanted.lines(data.decode(errors="replace"))
                found[sha256] = f"{sha256}:{','.join(map(str, lines))}"

        for row, tree in self.versions:
            is_older = row["created_at"] and row["created_at"].timestamp() * 1e6 < since
            for file in tree.files.values():
                if file.sha256 not in seen and (tree.is_lone_harness or file.sha256 in self._blobs):
                    look_at(file.sha256, tree.load(file.sha256), words if is_older else mentions)
        for data in others:
            if (sha256 := hashlib.sha256(data).hexdigest()) not in seen:
                look_at(sha256, data, mentions)
        return found

    def _read(self, table: str) -> Iterator[Row]:
        for rows in chosen_rows(Generations(self._layout.store), table, EVERY_ROW):
            yield from rows.to_pylist()


class Redaction:
    """`contents` is as in `Erasure`, so every copy of the workspace comes to the same new versions."""

    def __init__(self, layout: Layout, candidates: Candidates, contents: Collection[str]) -> None:
        self._blobs = Blobs(layout)
        pairs = (each.split(":") for each in contents)
        self.lines = {sha256: set(map(int, filter(None, lines.split(",")))) for sha256, lines in pairs}
        self.names: set[str] = set()
        self.new: dict[str, Tree] = {}
        """By the old version."""
        self._broken: dict[str, str] = {}
        self._files: dict[str, bytes] = {}
        """New contents of the blobs, by their old SHA-256."""
        for row, tree in candidates.versions if contents else ():
            if old := {path: file for path, file in tree.files.items() if file.sha256 in self.lines}:
                self.names.add(row["candidate"])
                self._add(row["version"], tree, old)

    def of(self, data: bytes) -> bytes:
        """The same, unless it is one of the contents."""
        sha256 = hashlib.sha256(data).hexdigest()
        if (chosen := self.lines.get(sha256)) is None:
            return data
        # With the digest, so that two versions never become one.
        note = f"# [erased {sha256[:8]}]".encode()
        lines = enumerate(data.split(b"\n"))
        return b"\n".join(
            line[: len(line) - len(line.lstrip())] + note if n in chosen else line for n, line in lines
        )

    def store_blobs(self) -> None:
        for data in self._files.values():
            self._blobs.put(data)

    def remove_blobs(self) -> None:
        for sha256 in self.lines:
            self._blobs.remove(self._blobs.path(sha256))

    def edits(self, commits: dict[str, str], texts: dict[str, Edit]) -> dict[str, Edit]:
        """`texts` with this added, and with the new id of each commit."""
        if not (self.new or commits):
            return texts
        versions = {old: tree.version for old, tree in self.new.items()}
        files = {old: File(hashlib.sha256(data).hexdigest(), len(data)) for old, data in self._files.items()}

        def candidate(row: Row) -> Row:
            name, _, version = (row["parent"] or "").partition("@")
            if version in versions:
                row["parent"] = f"{name}@{versions[version]}"
            if tree := self.new.get(row["version"]):
                rejection = row["rejection"] or self._broken.get(row["version"])
                row |= {"version": tree.version, "source": tree.source, "rejection": rejection}
            return release(row)

        def listed(row: Row) -> Row:
            if file := files.get(row["sha256"]):
                row |= {"sha256": file.sha256, "size": file.size}
            return row | {name: versions.get(row[name], row[name]) for name in ("version", "base")}

        def release(row: Row) -> Row:
            return row | {"commit": commits.get(row["commit"], row["commit"])}

        parents = {f"{name}@{version}" for name in self.names for version in versions}
        by_commit, by_version = is_in("commit", commits), is_in("version", versions)
        return texts | {
            "candidates": _by_row(
                [by_commit, by_version, is_in("parent", parents)], candidate, texts.get("candidates")
            ),
            "trees": _by_row([by_version, is_in("base", versions)], listed),
            "releases": _by_row([by_commit], release),
        }

    def _add(self, version: str, tree: Tree, old: dict[str, File]) -> None:
        before = {path: tree.read(path) for path in old}
        after = {path: self.of(data) for path, data in before.items()}
        self.new[version] = tree.changed(after, executable=[path for path in old if old[path].executable])
        if not tree.is_lone_harness:
            self._files |= {old[path].sha256: data for path, data in after.items()}
        if broken := [path for path in old if _parses(path, before[path]) and not _parses(path, after[path])]:
            self._broken[version] = _BROKEN.format(broken[0])


def _parses(path: str, data: bytes) -> bool:
    try:
        if path.endswith(".py"):
            ast.parse(data)
        elif path.endswith(".json"):
            json.loads(data)
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True


def _by_row(choices: list[Any], change: Callable[[Row], Row], first: Edit | None = None) -> Edit:
    def changed(rows: pa.Table) -> pa.Table:
        if first and first.change:
            touched = pc.fill_null(first.chosen(rows), False)
            rows = pa.concat_tables([rows.filter(pc.invert(touched)), first.change(rows.filter(touched))])
        return pa.Table.from_pylist([change(row) for row in rows.to_pylist()], rows.schema)

    choices = choices + ([first.chosen] if first else [])
    return Edit(lambda rows: any_of(each(rows) for each in choices), None, changed)
