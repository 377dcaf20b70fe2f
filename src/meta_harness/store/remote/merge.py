"""A pull, once all is downloaded: the three-way merge, and making its result the workspace."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import duckdb

from meta_harness.core.config import CONFIG_NAME
from meta_harness.store import history
from meta_harness.store.files import atomic
from meta_harness.store.generations import BECAME, MERGED, Generations, link, rewritten_name
from meta_harness.store.layout import Layout
from meta_harness.store.remote import paths, rows
from meta_harness.store.remote.local import Hasher, UserFiles
from meta_harness.store.remote.manifest import Content
from meta_harness.store.remote.renumber import Renumbered, Renumbering
from meta_harness.store.remote.state import Base, Plan, State, Step, draft, incoming, install
from meta_harness.store.remote.transfer import Source
from meta_harness.store.schema import SCHEMAS

SETTINGS = paths.FILES + CONFIG_NAME
# Rows that others append beside a running search, which decides nothing by them.
_TABLES_BESIDE_A_SEARCH = {
    *("charges", "requests", "request_steps", "labels", "people", "release_checks", "run_events"),
    *("scopes", "samples", "drops", "imports", "imported_steps"),
}
# Files that may change beside a running search. A blob is among the changes only if it has expired.
_FILES_BESIDE_A_SEARCH = re.compile(
    r"store/(environments/|references/|schedule-|(machine|images)\.json|conflicts/|blobs/)"
)
_JOURNALS = ("/iteration.json", "/proposer.checkpoint", "/merge.json", "/lab.json")
_INDEXES = {f"{paths.STORE}{name}.json" for name in ("seen", "joined", "sources", "images")}
_NAMING_BLOBS = {"trees": "sha256", **dict.fromkeys(("requests", "labels", "samples"), "input")}
_BRANCHES = f"{paths.HISTORY}refs/heads/"


@dataclass
class Sides:
    """Without the user's files in `local`, and without replies."""

    base: Mapping[str, Content]
    local: Mapping[str, Source]
    remote: Mapping[str, Content]
    lost: Collection[str]
    """Synced files that the workspace lacks, though it never removed them."""

    def mine(self, path: str) -> Content | None:
        return self.local[path].content if path in self.local else None

    def changed_here(self, path: str) -> bool:
        return path not in self.lost and self.mine(path) != self.base.get(path)

    def changed_there(self, path: str) -> bool:
        return path in self.lost or self.remote.get(path) != self.base.get(path)


def conflict_copy(layout: Layout, path: str) -> Path:
    """The remote's version of a file that was edited on both sides. While it exists, the file stays here."""
    return layout.conflicts / path.removeprefix(paths.FILES)


def settings_base(layout: Layout, content: Content) -> Path:
    return layout.remote / "settings" / content.sha256


class Merge:
    """Needs `sync_lock` and `Generations.rewriting`."""

    def __init__(
        self, layout: Layout, sides: Sides, hasher: Hasher, user: UserFiles, fetch: Callable[[str], Path]
    ) -> None:
        self._layout, self._sides, self._hasher, self._user, self._fetch = layout, sides, hasher, user, fetch
        self._tables: dict[str, rows.TableMerge] = {}
        self._steps: list[Step] = []
        self._immutable: list[str] = []
        self._taken: Mapping[str, list[str]] = {}
        self.notes: list[str] = []

    def run(
        self, before: Base, after: State, taken: Mapping[str, list[str]], require_lock: Callable[[], None]
    ) -> None:
        """Calls `require_lock` before any change that a running search must not meet."""
        layout, sides, self._taken = self._layout, self._sides, taken
        scratch = incoming(layout) / "written"
        scratch.mkdir(parents=True, exist_ok=True)
        rows.store_digests(layout, sides.local)
        with rows.connect() as connection:
            for table, (base, local, remote) in self._by_table().items():
                lost = {path.rpartition("/")[2] for path in sides.lost if path.startswith(f"tables/{table}/")}
                self._tables[table] = rows.merge_table(
                    connection, layout, table, base, local, remote, lost, scratch
                )
            if any(
                merge.has_new_rows and table not in _TABLES_BESIDE_A_SEARCH
                for table, merge in self._tables.items()
            ):
                require_lock()
            blobs = self._blobs_still_named(connection)
            renumbering = Renumbering(connection, layout, self._tables, rows.by_table(sides.local))
            renumbered = renumbering.run(before.marks, after.base.marks, scratch)
        self.notes += renumbered.notes
        self._users_files()
        self._store_files(renumbered, blobs)
        if not all(_FILES_BESIDE_A_SEARCH.match(step.file) for step in self._steps):
            require_lock()
        self._commit(Plan(steps=self._steps, state=after), renumbered.withdrawn)
        # A repair may fall back on an older generation, which must not bring back the old numbers.
        # But a pulled erasure needs the old generations to find its rows, and removes them itself.
        everything = bool(renumbered.notes) and not self._tables["erasures"].has_new_rows
        Generations(layout.store).retire(everything=everything)

    def _blobs_still_named(self, connection: duckdb.DuckDBPyConnection) -> tuple[str, ...]:
        """Those that one side has removed, and that a row which is new on the other names."""
        sides, named = self._sides, set[str]()
        removed = {
            content.sha256: path
            for path, content in sides.base.items()
            if path.startswith(paths.BLOBS) and (path in sides.local) != (path in sides.remote)
        }
        for table, column in _NAMING_BLOBS.items() if removed else ():
            if files := [*self._tables[table].mine.values(), *self._tables[table].theirs.values()]:
                names = f"unnest(regexp_extract_all({column}, '[0-9a-f]{{64}}'))"
                found = connection.sql(f"select distinct {names} from {rows.reading(files)}").fetchall()
                named.update(each for (each,) in found)
        return tuple(removed[each] for each in named & removed.keys())

    def _by_table(self) -> dict[str, tuple[dict[str, Content], dict[str, Source], dict[str, Source]]]:
        found: dict[str, tuple[dict[str, Any], ...]] = {table: ({}, {}, {}) for table in SCHEMAS}
        folder, sides = incoming(self._layout), self._sides
        remote = {path: Source(content, folder / content.sha256) for path, content in sides.remote.items()}
        for number, side in enumerate((sides.base, sides.local, remote)):
            for path, value in side.items():
                if path.startswith(paths.TABLES):
                    _, table, name = path.split("/")
                    found[table][number][name] = value
        return {table: (base, local, remote) for table, (base, local, remote) in found.items()}

    def _users_files(self) -> None:
        layout, sides = self._layout, self._sides
        for path in sorted({*sides.base, *sides.remote}, key=lambda path: (path == SETTINGS, path)):
            if not (path.startswith((paths.FILES, paths.OUTSIDE)) and sides.changed_there(path)):
                continue
            base, theirs = sides.base.get(path), sides.remote.get(path)
            own = self._user.original(path) or paths.place(layout, path)
            mine, copy = self._hasher.content(path, own), conflict_copy(layout, path)
            is_inside = own.resolve() == own and own.is_relative_to(layout.root)
            if theirs is None:
                # A file that the settings no longer name leaves the remote too, and is still the user's.
                is_deleted = paths.GONE + path.removeprefix(paths.FILES) in sides.remote
                if mine and mine == base and is_inside and (is_deleted or path.startswith(paths.OUTSIDE)):
                    self._write(own, None)
                if copy.exists():
                    self._write(copy, None)
            elif mine and mine.sha256 == theirs.sha256 and (mine == theirs or not is_inside):
                if copy.exists():
                    self._write(copy, None)
            elif not is_inside or copy.exists():
                self._write(copy, theirs)
            elif mine is None or mine == base or mine.sha256 == theirs.sha256:
                self._write(own, theirs, instead=copy, before=mine)
            elif path == SETTINGS and base and (merged := self._merged_settings(base, own)):
                self._write(own, self._stage(merged), instead=copy, before=mine)
                self.notes.append(f"{CONFIG_NAME} was edited on both sides, and now has both edits.")
            else:
                self._write(copy, theirs)

    def _merged_settings(self, base: Content, own: Path) -> bytes | None:
        if not (before := settings_base(self._layout, base)).exists():
            return None
        theirs = self._fetch(SETTINGS).read_bytes()
        return self._user.merge_settings(before.read_bytes(), own.read_bytes(), theirs)

    def _store_files(self, renumbered: Renumbered, blobs: tuple[str, ...]) -> None:
        sides = self._sides
        everything = {*sides.base, *sides.local, *sides.remote}
        in_store = sorted((p for p in everything if p.startswith(paths.STORE)), key=lambda p: p == paths.LIVE)
        # What one side has removed stays, if the other's new work may build on it.
        needed_here = self._needed(sides.changed_here, in_store) + blobs
        needed_there = self._needed(sides.changed_there, in_store) + blobs
        journals = [path for path in in_store if path.endswith(_JOURNALS)]
        own_journal = any(sides.mine(path) and sides.changed_here(path) for path in journals)
        moved = {_BRANCHES + name: commit for name, commit in renumbered.branches.items()}
        if moved.get(_BRANCHES + history.LIVE_BRANCH, "") is None:
            moved[paths.LIVE] = None
        for path in (*in_store, *moved.keys() - everything):
            mine, theirs, file = sides.mine(path), sides.remote.get(path), paths.place(self._layout, path)
            if commit := moved.get(path):
                self._write(file, self._stage(f"{commit}\n".encode()))
            elif path in journals and own_journal:
                if mine and renumbered.iterations and path.endswith(("/iteration.json", "/merge.json")):
                    self._write(file, self._with_later_iteration(file, renumbered.iterations))
            elif mine == theirs:
                continue
            elif path in moved or (theirs and not mine and path.startswith(needed_there)):
                self._take(path)
            elif not sides.changed_there(path) or (not theirs and path.startswith(needed_here)):
                continue
            elif not sides.changed_here(path) or not mine:
                self._take(path)
            elif theirs and path in _INDEXES:
                self._write(file, self._stage(_joined(file, self._fetch(path))))
            elif theirs and not path.startswith((_BRANCHES, paths.LIVE)):
                self._take(path)
        if self._tables["erasures"].mine:
            # The remote's new rows may still hold whom this copy has erased, so the erasures run again.
            self._write(self._layout.erased, None)

    def _needed(self, changed: Callable[[str], bool], in_store: list[str]) -> tuple[str, ...]:
        """The folders that one side's changes may refer to."""
        new = [path for path in in_store if path not in self._sides.base and changed(path)]
        has_commits = any(
            path.startswith(f"{paths.HISTORY}objects/") and "/pack/" not in path for path in new
        )
        return (f"{paths.HISTORY}objects/",) * has_commits + (paths.FROZEN,) * changed(paths.LIVE)

    def _with_later_iteration(self, file: Path, shift: int) -> Content:
        data = file.read_bytes()
        with suppress(ValueError, KeyError, TypeError):
            fields = json.loads(data)
            data = json.dumps(fields | {"iteration": fields["iteration"] + shift}).encode()
        return self._stage(data)

    def _take(self, path: str) -> None:
        if theirs := self._sides.remote.get(path):
            self._fetch(path)
        if theirs and paths.is_immutable(path):
            self._immutable.append(path)
        else:
            self._write(paths.place(self._layout, path), theirs)

    def _stage(self, data: bytes) -> Content:
        content = Content(sha256(data).hexdigest())
        with atomic(incoming(self._layout) / content.sha256) as temporary:
            temporary.write_bytes(data)
        return content

    def _write(
        self, file: Path, after: Content | None, instead: Path | None = None, before: Content | None = None
    ) -> None:
        """With `instead`, the file must still be `before`; otherwise, as it is now."""
        root = self._layout.root
        before = before if instead else self._hasher.content(str(file), file)
        self._steps.append(
            Step(
                file=str(file.relative_to(root)),
                before=before.sha256 if before else None,
                after=after,
                instead=str(instead.relative_to(root)) if instead else None,
            )
        )

    def _commit(self, plan: Plan, withdrawn: Collection[str]) -> None:
        layout = self._layout
        for path in self._immutable:
            self._add(path)
        generations = Generations(layout.store)
        generations.draft = draft(layout)
        has_changed = any(merge.theirs or merge.leaving or merge.added for merge in self._tables.values())
        if has_changed:
            generations.draft.mkdir()
            done = {table: self._draft(generations, table, table in withdrawn) for table in SCHEMAS}
            _link_the_rest(generations, done)
        with atomic(layout.pull_plan) as temporary:
            temporary.write_text(plan.model_dump_json(), encoding="utf-8")
        if has_changed:
            with generations.locked():
                _link_the_rest(generations, done)
                generations.switch()
        with history.history_lock(layout.history):
            plan.carry_out(layout)
        self._empty_folders()

    def _empty_folders(self) -> None:
        """Comes after the files, since a folder goes with the last of its files."""
        layout, sides = self._layout, self._sides
        for path in sorted({*sides.base, *sides.remote}, reverse=True):
            if path.startswith(paths.FOLDERS) and sides.changed_there(path):
                folder = paths.place(layout, inner := path.removeprefix(paths.FOLDERS))
                if folder.resolve() == folder and not self._user.original(inner):
                    # It may have got files, or a file may have its name.
                    with suppress(OSError):
                        folder.mkdir(parents=True) if path in sides.remote else folder.rmdir()

    def _add(self, path: str) -> None:
        file, content = paths.place(self._layout, path), self._sides.remote[path]
        if file.exists():
            install(self._layout, file, content)
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            link(incoming(self._layout) / content.sha256, file)
        self._hasher.note(path, file.stat(), content.sha256)

    def _draft(self, generations: Generations, table: str, is_withdrawn: bool) -> set[str]:
        """Writes the table's new files. Returns the names that are not to be linked from the current one."""
        merge, folder, prefix = self._tables[table], generations.draft / table, f"{paths.TABLES}{table}/"
        folder.mkdir()
        files, leaving = merge.theirs | {file.name: file for file in merge.added}, set(merge.leaving)
        for name, file in merge.mine.items():
            if name in merge.theirs:
                leaving.add(name)
                files[rewritten_name()] = file
            elif file.parent != generations.current / table:
                files[name] = file
        for name, file in files.items():
            link(file, folder / name)
            if file.parent == incoming(self._layout):
                self._hasher.note(prefix + name, (folder / name).stat(), file.name)
        shared = {
            p.removeprefix(prefix) for p in (*self._sides.base, *self._sides.remote) if p.startswith(prefix)
        }
        shared.update(self._taken.get(table, ()))
        present = {*os.listdir(generations.current / table)} - leaving | files.keys()
        record = generations.current / table / MERGED
        lines = os.fsdecode(record.read_bytes()).split("\n")[1:-1] if record.exists() else []
        if gone := sorted((leaving | shared) - present - set(lines)):
            lines += [*gone, BECAME]
        if is_withdrawn:
            lines = [line for line in lines if line in shared]
        if lines:
            with atomic(folder / MERGED) as temporary:
                temporary.write_bytes(os.fsencode("\n".join(["", *lines, ""])))
        return leaving | files.keys() | {MERGED}


def _link_the_rest(generations: Generations, done: dict[str, set[str]]) -> None:
    done = defaultdict(set, done)
    for table in generations.current.glob("*/"):
        for name in set(os.listdir(table)) - done[table.name]:
            if not (target := generations.draft / table.name / name).exists():
                link(table / name, target)
            done[table.name].add(name)


def _joined(mine: Path, theirs: Path) -> bytes:
    """The entries of both. Where they differ the remote's counts, but no row that was seen is sealed."""
    try:
        own, other = dict(json.loads(mine.read_bytes())), dict(json.loads(theirs.read_bytes()))
    except (ValueError, TypeError):
        return theirs.read_bytes()
    for key, value in own.items():
        if mine.name == "seen.json":
            other[key] = sorted({*value, *other.get(key, ())})
        elif mine.name == "joined.json" and key in other and other[key]["split"] == "test":
            other[key]["split"] = value["split"]
        else:
            other.setdefault(key, value)
    return json.dumps(other).encode()
