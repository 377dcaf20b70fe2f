"""Grows a history quickly: each further night is a copy of what one real night stored.

A copy has its own names, sources, ids, times and cache keys. With labels it has its own data too, and is
longer by as much as the search split has grown. It goes through the store's writers, and runs no harness.
"""

import hashlib
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import duckdb
import pyarrow as pa

from benchmarks.year.night import ROWS, name_of, send_labels
from meta_harness import release
from meta_harness.evaluation.results import register
from meta_harness.inputs.datasets.split import SHARES
from meta_harness.records import SETUP_PREFIX, Candidate, Tree
from meta_harness.store.ledger import KEY_START_BYTES, SERVING_RUN_ID, Ledger
from meta_harness.store.releases import promote_to
from meta_harness.store.schema import SCHEMAS
from meta_harness.store.tables import Store
from meta_harness.workspace import Workspace

PROMOTE_EVERY = 30
# These have writers of their own.
_NOT_COPIED = ("samples", "candidates", "trees", "releases", "charges")
_SEALED = ("looks", "verdicts", "verdict_costs")
_TEXTS = ("input", "output", "detail")


def stored_rows(root):
    """Of every table."""
    with Workspace(root).analysis() as analysis:
        return {name: analysis.connection.sql(f"from stored('{name}')").to_arrow_table() for name in SCHEMAS}


def ledger_rows(root, query):
    with closing(sqlite3.connect(Workspace(root).layout.ledger)) as ledger:
        return ledger.execute(query).fetchall()


def _added(before, after, table):
    old = {row[0] for row in ledger_rows(before, f"select * from {table}")}
    return [row for row in ledger_rows(after, f"select * from {table}") if row[0] not in old]


def _starts(keys):
    return [keys[at : at + KEY_START_BYTES] for at in range(0, len(keys), KEY_START_BYTES)]


class Pattern:
    """`root` is the workspace after the real night `number`, with its test; `before`, a night earlier."""

    def __init__(self, root, before, number, labels):
        self.root, self.number, self.labels = root, number, labels
        self._db = db = duckdb.connect()
        earlier, after = stored_rows(before), stored_rows(root)
        for table, rows in after.items():
            db.register("later", rows)
            db.register("earlier", earlier[table])
            db.execute(f"create table {table} as from later except all from earlier")
        with Workspace(root).analysis() as analysis:
            db.register("later", analysis.connection.sql("from samples").to_arrow_table())
            db.execute("create or replace table samples as from later")
        self._versions = {row["candidate"]: row for row in after["candidates"].to_pylist()}
        self._known = dict(self._versions)
        self._more = Workspace(root).config.schedule.more
        [(self._records,)] = db.sql("select count(distinct serial) from standings").fetchall()
        self._charges, self._uses = (_added(before, root, table) for table in ("charges", "uses"))
        splits = {start: split for *_, split, _, starts in self._uses for start in _starts(starts)}
        replies = _added(before, root, "replies")
        self._replies = [(key, reply, splits.get(key[:KEY_START_BYTES])) for key, reply in replies]

    def copy(self, nights, clock):
        """Adds these nights, with one file for each table."""
        layout = Workspace(self.root).layout
        store, plan = Store(layout.store), []
        with Workspace(self.root).analysis() as analysis:
            entries = []
            for night in nights:
                entries += self._candidates(night)
                plan.append(self._plan(night))
            clock.set(nights[-1])
            register(layout, analysis, entries)
        self._db.register("nights", pa.Table.from_pylist(plan))
        names = [row for night in nights for row in self._names(night)]
        self._db.register("names", pa.Table.from_pylist(names))
        for table in SCHEMAS.keys() - set(_NOT_COPIED):
            if len(rows := self._db.sql(self._query(table)).to_arrow_table()):
                store._write(table, rows.cast(SCHEMAS[table]), None)
        with closing(sqlite3.connect(layout.ledger)) as calls, calls:
            calls.execute("pragma cache_size = -200000")
            for each in plan:
                self._copy_calls(calls, each, {row["old"]: row["new"] for row in self._names(each["night"])})
        with Ledger(layout.ledger) as ledger:
            ledger.copy_charges(store)
        for each in plan:
            clock.set(each["night"])
            if self.labels:
                rows = self._db.sql(self._query("samples") + f" and night = {each['night']}").to_arrow_table()
                store._write("samples", rows.cast(SCHEMAS["samples"]), f"night{each['night']}")
            if each["tested"]:
                self._promote(each["night"])
        send_labels(self.root, nights, self.labels)

    def _plan(self, night):
        def size(night):
            return ROWS["search"] + SHARES["search"] * self.labels * night

        later = night - self.number
        return {
            "night": night,
            "later": later,
            "growth": size(night) / size(self.number),
            "tested": night % PROMOTE_EVERY == 0,
        }

    def _renamed(self, name, night):
        """The candidate that has the same part in another night, or itself if there is none."""
        if not (match := re.fullmatch(r"[a-z]+_(\d+)(?:_(\d+))?", name)):
            return name
        iteration = int(match[1]) + (night - self.number) * self._more
        return name_of(iteration, int(match[2])) if match[2] else f"merge_{iteration}"

    def _candidates(self, night):
        for row in sorted(self._versions.values(), key=lambda row: row["serial"]):
            if row["iteration"] > (self.number - 1) * self._more:
                name, parent = (
                    self._renamed(row[key].partition("@")[0], night) for key in ("candidate", "parent")
                )
                made = Candidate(
                    name,
                    Tree.of(row["source"].replace("Hint 0/", f"Hint {night}/")),
                    parent if parent in self._known else row["parent"],
                    row["hypothesis"],
                    row["origin"],
                    row["iteration"] + (night - self.number) * self._more,
                )
                self._known[name] = {"version": made.version, "serial": len(self._known) + 1}
                yield made, row["rejection"]

    def _names(self, night):
        for old, row in self._versions.items():
            new = new if (new := self._renamed(old, night)) in self._known else old
            known = self._known[new]
            yield {"night": night, "old": old, "old_serial": row["serial"], "new": new} | {
                "new_version": known["version"],
                "new_serial": known["serial"],
            }

    def _query(self, table):
        schema = SCHEMAS[table]
        columns = {name: f't."{name}"' for name in schema.names}

        def serial(column):
            return f"(select new_serial from names n where n.night = nights.night and old_serial = {column})"

        changes = {
            "candidate": "coalesce(new, t.candidate)",
            "version": "coalesce(new_version, t.version)",
            "trial_id": "(hash(hash(t.trial_id, night, copy)) >> 1)::bigint",
            "behavior": "left(md5(t.behavior || night || copy), 16)",
            "duration_s": "t.duration_s * (0.5 + random())",
            "sample_id": "if(copy = 0, t.sample_id, left(md5(t.sample_id || copy), 12))",
            "iteration": f"t.iteration + later * {self._more}",
            "look": f"t.look + night // {PROMOTE_EVERY}",
            "serial": f"t.serial + later * {self._records}",
            "parent_serial": serial("parent_serial"),
            "other_serial": serial("other_serial"),
            "request_id": "printf('%08x', ('0x' || t.request_id[:8])::bigint + later * 86400)"
            " || left(md5(t.request_id || night), 16)",
            **{name: f"left(md5(t.{name} || night), length(t.{name}))" for name in ("run_id", "look_id")},
            **{name: f"replace(t.{name}, 'Hint 0/', 'Hint ' || night || '/')" for name in _TEXTS},
        }
        if table == "iterations":
            changes["target"] = f"t.target + later * {self._more}"
        if self.labels:
            changes |= {
                "setup": f"'{SETUP_PREFIX}' || left(md5(t.setup || night), 16)",
                **dict.fromkeys(("scope", "sealed_scope"), "md5(night::text)"),
            }
        for field in schema:
            if pa.types.is_timestamp(field.type):
                changes[field.name] = f't."{field.name}" + to_microseconds(later * 86400000000)'
        selected = ", ".join(f'{changes.get(name, plain)} as "{name}"' for name, plain in columns.items())
        wanted, joined = ["copy = 0"], ""
        if "sample_id" in columns:
            wanted = [
                "(copy = 0 or t.sample_id <> 'learn' and copy + hash(t.sample_id) % 1000 / 1000 < growth)"
            ]
        if table in _SEALED:
            wanted.append("tested")
        elif "split" in columns and table != "samples":
            wanted.append("(t.split is distinct from 'test' or tested)")
        if table == "labels":
            wanted.append("false")
        if "candidate" in columns:
            joined = (
                "left join (select * rename (night as its) from names) on its = night and old = t.candidate"
            )
        copies = "(select *, unnest(range(ceil(growth)::int)) as copy from nights) as nights"
        return (
            f"select {selected} from {table} as t cross join {copies} {joined} where {' and '.join(wanted)}"
        )

    def _copy_calls(self, ledger, each, names):
        """One night's charges, replies and uses of replies. The ledger would make a transaction of each."""
        night, later = each["night"], each["later"]

        def times(number, split, is_served=False):
            growth = 1 if is_served else each["growth"]
            return (int((number + 1) * growth) - int(number * growth)) * (split != "test" or each["tested"])

        charges = []
        for number, (_, at, run, iteration, role, name, split, *rest) in enumerate(self._charges):
            row = (at + later * 86400, run if run == SERVING_RUN_ID else f"{run}-{night}")
            row += (iteration and iteration + later * self._more, role, names.get(name, name), split, *rest)
            charges += [row] * times(number, split, run == SERVING_RUN_ID)
        ledger.executemany(f"insert into charges values (null{', ?' * len(charges[0])})", charges)
        keys = {}
        for number, (key, reply, split) in enumerate(self._replies):
            count = times(number, split, split not in ("search", "test"))
            made = [hashlib.shake_128(key + b"%d %d" % (night, n)).digest(len(key)) for n in range(count)]
            ledger.executemany("insert into replies values (?, ?)", [(new, reply) for new in made])
            keys[key[:KEY_START_BYTES]] = b"".join(new[:KEY_START_BYTES] for new in made)
        for _, at, name, setup, split, is_bought, starts in self._uses:
            if self.labels and setup:
                setup = SETUP_PREFIX + hashlib.md5(f"{setup}{night}".encode()).hexdigest()[:16]
            if starts := b"".join(keys.get(start, start) for start in _starts(starts)):
                row = (at + later * 86400, names.get(name, name), setup, split, is_bought, starts)
                ledger.execute("insert into uses values (null, ?, ?, ?, ?, ?, ?)", row)

    def _promote(self, night):
        workspace = Workspace(self.root)
        live, layout = release.live(workspace), workspace.layout
        # With other data, a release freezes a copy of its own.
        made = replace(
            live, release_id=f"night{night}", frozen=f"night{night}" if self.labels else live.frozen
        )
        if self.labels:
            shutil.copytree(live.workspace_path(layout), made.workspace_path(layout))
        made.save_tree(layout, live.harness(layout).tree)
        shutil.copyfile(live.terms_path(layout), made.terms_path(layout))
        promote_to(layout, made, live, forced=True, verdict=None)
