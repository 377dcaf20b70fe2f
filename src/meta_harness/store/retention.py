"""Removes the served requests that are older than `[serve] retention_days`. Labels and charges stay."""

import re
import time
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from meta_harness.store.blobs import Blobs
from meta_harness.store.compaction import EVERY_ROW, Edit, bytes_saved, chosen_rows, is_in, rewrite_tables
from meta_harness.store.files import changed_before
from meta_harness.store.generations import Generations
from meta_harness.store.layout import Layout
from meta_harness.store.replies import STEP_COLUMNS, Replies

_DAY_S = 86_400
_FILE = r"[0-9a-f]{64}\.(?:png|jpg|gif|webp|tif|bmp|pdf)"
_INPUTS = dict.fromkeys(("requests", "labels", "samples"), "input")
# A step names the files that went to a model, such as a crop. They go with it, and it keeps none alive.
_NAMING = _INPUTS | dict.fromkeys(("request_steps", "steps"), "detail")


class ExpiredRequests:
    """Only `remove` changes anything. The limit moves once a day, at midnight UTC, to spare rewriting."""

    def __init__(self, layout: Layout, days: int) -> None:
        self._layout, self._generations = layout, Generations(layout.store)
        self._replies = Replies(layout.ledger)
        self._before = before = max(0, int(time.time() // _DAY_S - days) * _DAY_S)

        def is_old(rows: pa.Table) -> Any:
            return pc.less(rows["at"].cast(pa.int64()), before * 10**6)

        # An id begins with its time, so the steps of a request whose own row was lost in a kill go too.
        def begins_early(rows: pa.Table) -> Any:
            return pc.less(rows["request_id"], f"{before:08x}")

        def is_early_or_old(rows: pa.Table) -> Any:
            return pc.or_kleene(is_old(rows), begins_early(rows))

        old: set[str] = set()
        young: set[str] = set()
        for rows in chosen_rows(self._generations, "requests", Edit(is_early_or_old, ["at", "request_id"])):
            for each, gone in zip(rows["request_id"].to_pylist(), is_old(rows).to_pylist(), strict=True):
                (old if gone else young).add(each)
        self.requests = len(old)
        # The ids of release 0.1 say nothing of their time.
        of_old, of_young = is_in("request_id", old), is_in("request_id", young)

        def is_of_old(rows: pa.Table) -> Any:
            return pc.or_(of_old(rows), pc.and_not(begins_early(rows), of_young(rows)))

        def is_spent(rows: pa.Table) -> Any:
            """A label's link to its person stays for as long as the label does."""
            unneeded = pc.and_(pc.is_null(rows["import_id"]), pc.invert(self._is_labelled(rows)))
            return pc.and_(is_old(rows), unneeded)

        self._edits = {
            "requests": Edit(is_old, ["at"]),
            "request_steps": Edit(is_of_old, ["request_id"]),
            "people": Edit(is_spent, ["at", "import_id", "input_key"]),
        }
        replies = self._find_replies()
        self._needed = self._replies.used_by_trials(replies)
        self._keys = sorted(replies - self._needed)
        self._blobs = self._find_blobs()

    def __bool__(self) -> bool:
        return bool(self.requests or self._keys)

    def size(self) -> int:
        """The bytes that they take."""
        tables = sum(bytes_saved(self._generations, table, edit) for table, edit in self._edits.items())
        return tables + self._replies.size(self._keys) + sum(path.stat().st_size for path in self._blobs)

    def remove(self) -> None:
        """The rows go last, since they lead to the rest: the next call finishes a killed one."""
        self._replies.keep(self._needed)
        self._replies.remove(self._keys)
        for path in self._blobs:
            Blobs(self._layout).remove(path)
        rewrite_tables(self._generations, self._edits)

    @cached_property
    def _is_labelled(self) -> Any:
        found = chosen_rows(self._generations, "labels", Edit(EVERY_ROW.chosen, ["input_key"]))
        return is_in("input_key", {key for rows in found for key in rows["input_key"].to_pylist()})

    def _find_replies(self) -> set[bytes]:
        bought, of_old = self._replies.served_before(self._before), self._edits["request_steps"]
        known = is_in("request_id", set(bought.values()))
        unknown = Edit(
            lambda rows: pc.and_not(of_old.chosen(rows), known(rows)), ["request_id", *STEP_COLUMNS]
        )
        steps = chosen_rows(self._generations, "request_steps", unknown) if self.requests else ()
        return {*bought, *self._replies.traced_in(steps)}

    def _find_blobs(self) -> list[Path]:
        named = files_named(self._generations, self._edits) if self.requests else set()
        released = (path.read_text("utf-8") for path in self._layout.frozen.glob("*/store/*.json"))
        paths = unneeded_blobs(self._layout, named, self._edits, released)
        # A server touches a file that is sent again, before the request's row is stored.
        return [path for path in paths if changed_before(path, time.time() - _DAY_S)]


def files_named(generations: Generations, leaving: dict[str, Edit], *, others: bool = False) -> set[str]:
    """The SHA-256 of each image and PDF that the rows which are leaving name, or that the `others` do."""
    found: set[str] = set()
    for table, column in (_INPUTS if others else _NAMING).items():
        edit = leaving.get(table)

        def chosen(rows: pa.Table, edit: Edit | None = edit, column: str = column) -> Any:
            names = pc.match_substring_regex(rows[column], _FILE)
            if edit is None:
                return names
            return (pc.and_not if others else pc.and_)(names, pc.fill_null(edit.chosen(rows), False))

        if edit or others:
            columns = list({column, *((edit and edit.columns) or ())})
            for rows in chosen_rows(generations, table, Edit(chosen, columns)):
                found.update(
                    name[:64] for text in rows[column].to_pylist() for name in re.findall(_FILE, text)
                )
    return found


def unneeded_blobs(
    layout: Layout, named: Collection[str], leaving: dict[str, Edit], staying: Iterable[str]
) -> list[Path]:
    """Those of the `named` that no row which stays, no candidate and none of the `staying` texts names."""
    if not named:
        return []
    generations, blobs = Generations(layout.store), Blobs(layout)
    needed = files_named(generations, leaving, others=True)
    for rows in chosen_rows(generations, "trees", Edit(is_in("sha256", named), ["sha256"])):
        needed.update(rows["sha256"].to_pylist())
    needed.update(name[:64] for text in staying for name in re.findall(_FILE, text))
    return [blobs.path(each) for each in sorted(named) if each not in needed and each in blobs]
