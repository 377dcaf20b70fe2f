"""What is kept of an erasure: enough for any copy of the workspace to repeat it, and none of the words."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from meta_harness.records import digest
from meta_harness.store.files import read_index, write_text
from meta_harness.store.generations import Generations
from meta_harness.store.layout import Layout

_TABLE = "erasures"
_START = re.compile(r"(?<![0-9a-z])\S|(?<=[0-9a-z])[^\s0-9a-z]")


@dataclass(frozen=True)
class Erasure:
    """A row of `erasures`. It covers the requests, labels and imports that came until `at`."""

    at: int
    """In microseconds."""
    people: frozenset[str] = frozenset()
    """The `fingerprint` of each identifier."""
    words: frozenset[str] = frozenset()
    """Each as `LENGTH:FINGERPRINT`, by which a copy that holds the word can tell it."""
    request_ids: frozenset[str] = frozenset()
    import_ids: frozenset[str] = frozenset()
    input_keys: frozenset[str] = frozenset()
    sample_ids: frozenset[str] = frozenset()
    kept_samples: frozenset[str] = frozenset()
    """Those of the person's samples that are rows of the user's own files."""
    contents: frozenset[str] = frozenset()
    """Candidates' files, each as `SHA256:LINE,LINE`."""
    frozen: frozenset[str] = frozenset()
    """The releases' copies of data that go whole."""

    @property
    def id(self) -> str:
        return digest(self.at, self._lists())

    def overlaps(self, other: Self) -> bool:
        return bool(
            self.people & other.people or self.words & other.words or self.request_ids & other.request_ids
        )

    def covers(self, other: Self) -> bool:
        """Whether it names all whom the other does, so that after `including` it does that one's work too."""
        return self.people >= other.people and self.words >= other.words

    def including(self, others: Iterable[Self]) -> Self:
        """Adds the rows and files that the others found, but not their people and words."""
        found = ("request_ids", "import_ids", "input_keys", "sample_ids", "contents", "frozen")
        every = (self, *others)
        merged: dict[str, Any] = {
            name: frozenset().union(*(getattr(e, name) for e in every)) for name in found
        }
        return replace(self, **merged)

    def store(self, layout: Layout) -> None:
        from meta_harness.store.tables import Store

        row = {"erasure_id": self.id, "at": self.at, **self._lists()}
        Store(layout.store).append(_TABLE, [row], name=self.id)

    def recall_words(self, texts: Iterable[str]) -> set[str]:
        """Those of its words that are in these `plain` texts."""
        wanted, found = set(self.words), set()
        for text in texts if wanted else ():
            lengths = {int(each.partition(":")[0]) for each in wanted}
            for start in _START.finditer(text):
                for word in (text[start.start() : start.start() + length] for length in lengths):
                    if (mark := word_mark(word)) in wanted:
                        found.add(word)
                        wanted.remove(mark)
            if not wanted:
                break
        return found

    def _lists(self) -> dict[str, list[str]]:
        return {field.name: sorted(getattr(self, field.name)) for field in fields(self)[1:]}


def fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def word_mark(word: str) -> str:
    return f"{len(word)}:{fingerprint(word)}"


def stored_erasures(layout: Layout) -> list[Erasure]:
    """Oldest first."""
    if not _file_names(layout):
        return []
    import pyarrow as pa

    from meta_harness.store.compaction import EVERY_ROW, chosen_rows

    found = {
        Erasure(row["at"], *(frozenset(row[field.name]) for field in fields(Erasure)[1:]))
        for rows in chosen_rows(Generations(layout.store), _TABLE, EVERY_ROW)
        for row in rows.set_column(1, "at", rows["at"].cast(pa.int64())).to_pylist()
    }
    return sorted(found, key=lambda each: each.at)


def unapplied(layout: Layout) -> list[Erasure]:
    """Those that were killed here, or that came from another copy. Quick if there are none."""
    applied = read_index(layout.erased)
    if _file_names(layout) == applied.get("files", []):
        return []
    return [each for each in stored_erasures(layout) if each.id not in applied.get("ids", ())]


def mark_applied(layout: Layout, erasures: Iterable[Erasure] | None = None) -> None:
    """By default all, as for a copy that holds nothing but what was pulled after them."""
    names, stored = _file_names(layout), {each.id for each in stored_erasures(layout)}
    ids = {
        *read_index(layout.erased).get("ids", ()),
        *(stored if erasures is None else (e.id for e in erasures)),
    }
    if ids:
        write_text(layout.erased, json.dumps({"ids": sorted(ids), "files": names if ids >= stored else None}))


def _file_names(layout: Layout) -> list[str]:
    folder = Generations(layout.store).current / _TABLE
    names = os.listdir(folder) if folder.exists() else []
    return sorted(name for name in names if name.endswith(".parquet") and name != "0.parquet")
