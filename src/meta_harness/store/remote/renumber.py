"""Puts what this workspace did since the last sync after what the remote did meanwhile.

The remote's rows never change. Of the local ones, those that it has too are dropped, numbers and names that
it has taken are changed, and verdicts and promotions that did not know of its own are withdrawn.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from meta_harness.core.text import literal
from meta_harness.records import BASELINE
from meta_harness.store.history import LIVE_BRANCH, recommit
from meta_harness.store.layout import Layout
from meta_harness.store.remote.rows import TableMerge, digest_sql, reading, write_rows
from meta_harness.store.schema import SCHEMAS

_SEQUENCES = {
    "candidates": {"candidates": "serial"},
    "iterations": {"candidates": "iteration", "iterations": "iteration"},
    "standings": {"standings": "serial"},
    "releases": {"releases": "serial"},
}
# Rows that agree in one of these are the same fact, whatever their other columns say.
_SAME = {
    "candidates": ['"commit"', "candidate, created_at"],
    "iterations": ["started_at"],
    "trials": ["trial_id", "candidate, version, setup, dataset, split, sample_id, repeat"],
    "steps": ["trial_id, step"],
    "unscored_steps": ["trial_id, step"],
    "proposer_steps": ['run_id, step, "at"'],
    "charges": ['"at", run_id, role, model, input_tokens, output_tokens'],
    "run_events": ['"at", run_id, state'],
    "looks": ["look_id"],
    "verdicts": ["look_id"],
    "verdict_costs": ["look_id"],
    "requests": ["request_id"],
    "request_steps": ["request_id, step"],
    "labels": ['"at", input_key'],
    "imports": ["import_id, batch"],
    "imported_steps": ["import_id, batch, step, part"],
}
# These name a candidate as it was released, which keeps its name.
_RELEASED = ("releases", "release_checks", "requests", "request_steps")

Row = dict[str, Any]


@dataclass
class Renumbered:
    notes: list[str] = field(default_factory=list)
    iterations: int = 0
    """What was added to the numbers of new iterations."""
    branches: dict[str, str | None] = field(default_factory=dict)
    """The new commit of each branch that has moved. None is the remote's."""
    withdrawn: set[str] = field(default_factory=set)
    """Tables that must take the names of their new files again."""


def read_marks(
    connection: duckdb.DuckDBPyConnection, files: Mapping[str, list[Path]], least: Mapping[str, int]
) -> dict[str, int]:
    """The highest number of each sequence, from each table's files."""
    marks = {sequence: least.get(sequence, 0) for sequence in _SEQUENCES}
    for sequence, columns in _SEQUENCES.items():
        for table in columns.keys() & files.keys():
            [(highest,)] = connection.sql(
                f"select max({columns[table]}) from {reading(files[table])}"
            ).fetchall()
            marks[sequence] = max(marks[sequence], highest or 0)
    return marks


class Renumbering:
    """Replaces files in the merges' `mine` by new ones in `folder`."""

    def __init__(
        self,
        connection: duckdb.DuckDBPyConnection,
        layout: Layout,
        merges: Mapping[str, TableMerge],
        local: Mapping[str, list[Path]],
    ) -> None:
        self._db, self._layout, self._merges, self._local = connection, layout, merges, local
        self._last: dict[str, int] = {}
        self._shift: dict[str, int] = {}
        self._drop: dict[str, list[str]] = defaultdict(list)
        self._change: dict[str, dict[str, str]] = defaultdict(dict)
        self._names: dict[str, str] = {}
        self._result = Renumbered()

    def run(self, before: Mapping[str, int], now: Mapping[str, int], folder: Path) -> Renumbered:
        """Takes the remote's marks, at the last sync and now."""
        self._drop_repeats()
        for sequence in _SEQUENCES:
            last, theirs = before.get(sequence, 0), now.get(sequence, 0)
            self._last[sequence] = last = self._last_shared(sequence, last) if theirs > last else last
            self._shift[sequence] = max(0, theirs - last)
        self._result.iterations = self._shift["iterations"]
        self._iterations()
        self._candidates(folder)
        self._looks()
        self._releases()
        if self._shift["standings"]:
            self._change["standings"]["serial"] = self._shifted("serial", "standings")
        for table, merge in self._merges.items():
            self._rewrite(table, merge, folder)
        return self._result

    def _last_shared(self, sequence: str, synced: int) -> int:
        """It is above the one at the last sync if both sides got the same rows by another way."""
        own = [
            row[column]
            for table, column in _SEQUENCES[sequence].items()
            for row in self._mine(table, f"{column} > {synced} order by {column} limit 1")
        ]
        if own:
            return int(min(own)) - 1
        files = {table: found for table in _SEQUENCES[sequence] if (found := self._local.get(table))}
        return read_marks(self._db, files, {sequence: synced})[sequence]

    def _drop_repeats(self) -> None:
        for table, keys in _SAME.items():
            merge = self._merges[table]
            for number, key in enumerate(keys if merge.mine and merge.theirs else ()):
                name, mine, theirs = f"{table}_{number}", merge.mine.values(), merge.theirs.values()
                self._db.execute(
                    f"create table {name} as select ({key}) from {reading(mine)} "
                    f"intersect select ({key}) from {reading(theirs)}"
                )
                self._drop[table].append(f"({key}) in (from {name})")
        if self._drop["trials"]:
            mine_sql = reading(self._merges["trials"].mine.values())
            self._db.execute(
                f"create table repeated as select trial_id from {mine_sql} "
                f"where {self._dropped('trials')} and trial_id not in (from trials_0)"
            )
            self._drop["steps"].append("trial_id in (from repeated)")

    def _iterations(self) -> None:
        if not (shift := self._shift["iterations"]):
            return
        for table, schema in SCHEMAS.items():
            if "iteration" in schema.names:
                self._change[table]["iteration"] = self._shifted("iteration", "iterations")
        for row in self._mine("iterations", f"iteration > {self._last['iterations']} order by iteration"):
            number = row["iteration"]
            self._result.notes.append(f"Iteration {number} of this copy is now iteration {number + shift}.")

    def _candidates(self, folder: Path) -> None:
        last = self._last["candidates"]
        if not self._shift["candidates"] or not (mine := self._mine("candidates", f"serial > {last}")):
            return
        mine.sort(key=lambda row: row["serial"])
        theirs = self._latest(self._merges["candidates"].theirs.values(), f"serial > {last}")
        earlier = self._latest(self._local.get("candidates", ()), f"serial <= {last}")
        names = [row["candidate"] for row in mine]
        # An app's candidate belongs to the baseline that was registered last before it.
        if BASELINE in theirs and BASELINE in earlier and names[0] != BASELINE:
            mine.insert(0, earlier[BASELINE])
        serial = last + self._shift["candidates"]
        serials, commits, kept = {}, dict[str, str](), []
        for row in mine:
            name, other = row["candidate"], theirs.get(row["candidate"])
            if other and other["version"] == row["version"] and names.count(name) == 1:
                serials[row["serial"]], commits[row["commit"]] = other["serial"], other["commit"]
                self._result.branches[name] = None
                continue
            if other and name not in {*earlier, *self._names} and row["origin"] not in ("seed", "user"):
                self._names[name] = f"{name[:70]}-{row['version'][:6]}"
                self._result.branches[name] = None
                self._result.notes.append(
                    f"The remote has another `{name}`, so this copy's is now `{self._names[name]}`."
                )
            serial += 1
            if row["serial"] > last:
                serials[row["serial"]] = serial
            kept.append(self._moved(row, serial, commits))
        self._drop["candidates"].append(f"serial > {last}")
        self._db.register("kept", pa.Table.from_pylist(kept, SCHEMAS["candidates"]))
        if file := write_rows(self._db, "candidates", "from kept", folder):
            self._merges["candidates"].added.append(file)
        for column in ("parent_serial", "other_serial"):
            self._change["merges"][column] = _mapped(column, serials)
        self._rename()

    def _moved(self, row: Row, serial: int, commits: dict[str, str]) -> Row:
        name, iteration = self._names.get(row["candidate"]) or row["candidate"], row["iteration"]
        iteration += self._shift["iterations"] * (iteration > self._last["iterations"])
        parent = row["parent"] and re.sub(r"^[^@]+", lambda m: self._names.get(m[0], m[0]), row["parent"])
        trailers = {"Serial": str(serial), "Iteration": str(iteration), "Parent": parent}
        if commit := recommit(self._layout.history, row["commit"], name, trailers, commits):
            commits[row["commit"]] = self._result.branches[name] = commit
        changes = {"serial": serial, "candidate": name, "iteration": iteration, "parent": parent}
        return row | changes | {"commit": commit or row["commit"]}

    def _rename(self) -> None:
        if not self._names:
            return
        for table, schema in SCHEMAS.items():
            for column in {"candidate", "incumbent"} & set(schema.names) if table not in _RELEASED else ():
                self._change[table][column] = _mapped(column, self._names)
        each = _mapped("name", self._names)
        self._change["looks"]["candidates"] = f"list_transform(candidates, lambda name: {each})"

    def _looks(self) -> None:
        """Both sides gave their look the next number. The remote keeps it, and ours gets a later one."""
        merge = self._merges["looks"]
        if not (merge.mine and merge.theirs):
            return
        self._db.register("old_looks", pa.table({"digest": merge.old}))
        is_new = f"{digest_sql('looks')} not in (from old_looks)"
        theirs = self._rows(merge.theirs.values(), f"{is_new} and len(candidates) > 1")
        numbers = {}
        for look in self._mine("looks", is_new):
            samples = set(look["sample_ids"])
            if unseen := sum(not samples.isdisjoint(other["sample_ids"]) for other in theirs):
                number = numbers[look["look_id"]] = look["look"] + unseen
                incumbent, *finalists = (self._names.get(name, name) for name in look["candidates"])
                if finalists:
                    self._result.notes.append(
                        f"Another copy used the sealed test first, so this copy's look is number {number}, "
                        "and its verdicts are withdrawn as too lenient. `meta-harness test "
                        f"{' '.join(finalists)} --against {incumbent}` judges them again from stored trials."
                    )
        if numbers:
            self._change["looks"]["look"] = _mapped("look_id", numbers, otherwise="look")
            for table in ("verdicts", "verdict_costs"):
                self._drop[table].append(f"look_id in ({', '.join(map(literal, numbers))})")
                self._result.withdrawn.add(table)

    def _releases(self) -> None:
        if not self._shift["releases"]:
            return
        self._result.branches[LIVE_BRANCH] = None
        is_new = f"serial > {self._last['releases']}"
        if mine := self._mine("releases", f"{is_new} order by serial"):
            self._drop["releases"].append(is_new)
            self._result.withdrawn.add("releases")
            name = self._names.get(mine[-1]["candidate"], mine[-1]["candidate"])
            self._result.notes.append(
                f"Another copy changed the live release first, and its choice is live. This copy had made "
                f"`{name}` live: to release it after all, `test {name}` and `promote {name}`."
            )

    def _rewrite(self, table: str, merge: TableMerge, folder: Path) -> None:
        changes = self._change[table]
        touched = [*self._drop[table], *(f"{old} is distinct from ({new})" for old, new in changes.items())]
        if not (touched and merge.mine):
            return
        query = f"select distinct file from {reading(merge.mine.values())} where {' or '.join(touched)}"
        files = {file for (file,) in self._db.sql(query).fetchall()}
        replaced = ", ".join(f"{new} as {old}" for old, new in changes.items())
        for name, file in list(merge.mine.items()):
            if str(file) in files:
                rows = f"(from {reading([file])} where ({self._dropped(table)}) is not true)"
                query = f"select * replace ({replaced}) from {rows}" if changes else f"from {rows}"
                merge.replace(merge.mine, name, write_rows(self._db, table, query, folder))

    def _dropped(self, table: str) -> str:
        return f"({' or '.join(self._drop[table]) or 'false'})"

    def _shifted(self, column: str, sequence: str) -> str:
        return f"{column} + if({column} > {self._last[sequence]}, {self._shift[sequence]}, 0)"

    def _mine(self, table: str, condition: str) -> list[Row]:
        files = self._merges[table].mine.values()
        return self._rows(files, f"{self._dropped(table)} is not true and {condition}")

    def _latest(self, files: Iterable[Path], condition: str) -> dict[str, Row]:
        return {row["candidate"]: row for row in self._rows(files, f"{condition} order by serial")}

    def _rows(self, files: Iterable[Path], condition: str) -> list[Row]:
        if not (files := list(files)):
            return []
        return list(self._db.sql(f"from {reading(files)} where {condition}").to_arrow_table().to_pylist())


def _mapped(column: str, values: Mapping[Any, Any], otherwise: str | None = None) -> str:
    def constant(value: str | int) -> str:
        return literal(value) if isinstance(value, str) else str(value)

    cases = " ".join(f"when {constant(old)} then {constant(new)}" for old, new in values.items())
    return f"case {column} {cases} else {otherwise or column} end"
