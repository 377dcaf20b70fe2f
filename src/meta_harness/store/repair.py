"""Sets damaged files aside, and rebuilds what they held from the rest of the store.

Each rebuild adds only the missing rows, and the damaged file is removed last, so it is safe to interrupt.
"""

import json
import os
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import cache
from itertools import count, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from dulwich.errors import NotGitRepository

from meta_harness.records import OPEN_SPLITS, SETUP_PREFIX, digest, input_key
from meta_harness.store.blobs import Blobs
from meta_harness.store.damage import find_damage, is_readable
from meta_harness.store.files import atomic, read_index, write_text, writing
from meta_harness.store.generations import REWRITTEN, link
from meta_harness.store.history import read_branches, read_tree, release_events
from meta_harness.store.layout import Layout
from meta_harness.store.ledger import open_cache
from meta_harness.store.schema import SCHEMAS
from meta_harness.store.tables import EMPTY, Store, microseconds, parquet_writer
from meta_harness.store.trees import Trees

_RESTORED = "+restored-"
_REDONE = "`search`, `eval` or `test` does its trials again from the call cache."
_OUTCOMES = {
    "trials": _REDONE,
    "steps": _REDONE,
    "samples": "The data is read again.",
    "candidates": "Its rows were rebuilt from history.git.",
    "trees": "Its rows were rebuilt from history.git.",
    "releases": "Its rows were rebuilt from history.git.",
    "charges": "Its rows were rebuilt from the call ledger.",
    "looks": "Its looks still count.",
    "verdicts": "The same `test` gives its verdicts again, at no cost.",
    "verdict_costs": "The same `test` gives its verdicts again, at no cost.",
    "eliminations": "`search` races those candidates again from the call cache.",
    "drops": "See `status`, and drop again any candidate that is back in the running.",
    "standings": "`search` records the leaders again.",
    "transfers": "`transfer` gives its rows again, at no cost.",
    "labels": "Labels that had joined the data are kept. Send any others again.",
}


def repair(layout: Layout, *, thorough: bool = False) -> list[str]:
    """Returns what to tell the user. Needs the writer's lock."""
    damaged = find_damage(layout, thorough=thorough)
    if not (damaged or thorough):
        return []
    store, notes = Store(layout.store), []
    with writing(layout.damaged), store.generations.rewriting():
        for table in SCHEMAS:
            if files := [path for path in damaged if path.parent.name == table]:
                kept = [_keep(layout, path) for path in files]
                outcome = _repair_table(
                    _Tables(layout, store, {(p.parent.name, p.name) for p in damaged}), files
                )
                notes += [f"A damaged file was set aside as {path}. {outcome}" for path in kept]
        for path in (path for path in damaged if path.suffix != ".parquet"):
            notes.append(f"A damaged file was set aside as {_keep(layout, path)}. It is made again.")
            _repair_index(_Tables(layout, store), path)
        if thorough:
            notes += _repair_blobs(_Tables(layout, store))
        if damaged:
            # Without it the next command reads the data, and so writes any table's missing file.
            (layout.scopes / "current.json").unlink(missing_ok=True)
    return notes


def restore_looks(store: Store) -> None:
    """Logs again each look that has verdicts but no row. Needs the writer's lock."""
    _looks(_Tables(Layout(store.folder.parent), store), [])


class _Tables:
    """The readable rows of the current generation."""

    def __init__(self, layout: Layout, store: Store, damaged: Collection[tuple[str, str]] = ()) -> None:
        self.layout, self.store, self._damaged = layout, store, damaged

    def files(self, table: str) -> list[Path]:
        paths = sorted((self.store.generations.current / table).glob("*.parquet"))
        return [path for path in paths if (table, path.name) not in self._damaged]

    def rows(self, table: str, *columns: str) -> Iterator[dict[str, Any]]:
        for path in self.files(table):
            yield from _read(path, list(columns)).to_pylist()

    def add(self, table: str, rows: list[dict[str, Any]]) -> None:
        if rows:
            self.store.append(table, rows, name=f"{_RESTORED}{secrets.token_hex(8)}")


def _read(path: Path, columns: list[str] | None = None) -> pa.Table:
    with path.open("rb") as file:
        return pq.ParquetFile(file).read(columns)


def _keep(layout: Layout, path: Path) -> Path:
    layout.damaged.mkdir(exist_ok=True)
    target = layout.damaged / f"{path.parent.name}-{secrets.token_hex(2)}-{path.name}"
    shutil.copyfile(path, target)
    return target


def _repair_table(tables: _Tables, damaged: list[Path]) -> str:
    table, generations = damaged[0].parent.name, tables.store.generations
    if _undo_merge(tables, damaged):
        return "Its rows were taken from before the last compaction."
    lost = [path for path in damaged if path.stem != EMPTY]
    if lost and table in _REBUILDS:
        _REBUILDS[table](tables, lost)
    with generations.locked():
        for generation in generations.all():
            for path in damaged:
                (generation / table / path.name).unlink(missing_ok=True)
    return _OUTCOMES.get(table, "Nothing else records its rows.") if lost else "It had no rows."


def _undo_merge(tables: _Tables, damaged: list[Path]) -> bool:
    """Starts a generation with the table as an older one has it, if that has all its rows in sound files."""
    table, generations = damaged[0].parent.name, tables.store.generations
    for older in reversed(generations.all()[:-1]):
        if all(is_readable(str(path), thorough=True) for path in (older / table).glob("*.parquet")):
            shutil.rmtree(generations.draft, ignore_errors=True)
            generations.draft.mkdir()
            with generations.locked():
                for folder in generations.current.glob("*/"):
                    for path in (older / table if folder.name == table else folder).iterdir():
                        link(path, generations.draft / folder.name / path.name)
                generations.switch()
            return True
    return False


def _candidates(tables: _Tables, _lost: list[Path]) -> None:
    """Commits of 0.2.0 and earlier have no serial, and take the free ones by time and descent."""
    known = list(tables.rows("candidates", "serial", "commit"))
    commits, taken = {row["commit"] for row in known}, {row["serial"] for row in known}
    branches = read_branches(tables.layout.history, live=False)
    missing = {
        e.commit: (depth, e)
        for branch in branches
        for depth, e in enumerate(branch)
        if e.commit not in commits
    }
    ordered = sorted(missing.values(), key=lambda each: (each[1].time_s, each[0], each[1].subject))
    stated = {int(entry.trailers.get("Serial", 0)) for _, entry in ordered}
    free = (serial for serial in count(1) if serial not in taken | stated)
    rows = []
    for _, entry in ordered:
        trailers, tree = entry.trailers, read_tree(tables.layout.history, entry.commit)
        serial = int(trailers.get("Serial") or next(free))
        # A taken serial is that of a registration which was killed before its row.
        if serial not in taken:
            taken.add(serial)
            rows.append(
                {
                    "serial": serial,
                    "candidate": entry.subject,
                    "version": tree.version,
                    "source": tree.source,
                    "parent": trailers.get("Parent"),
                    "hypothesis": entry.body,
                    "origin": trailers["Origin"],
                    "iteration": int(trailers["Iteration"]),
                    "predicate": json.loads(trailers.get("Predicate", "null")),
                    "rejection": trailers.get("Rejected"),
                    "commit": entry.commit,
                    "created_at": microseconds(entry.time_s),
                }
            )
    tables.add("candidates", rows)


def _trees(tables: _Tables, _: list[Path]) -> list[str]:
    """Stores again each tree that lacks rows or blobs. Returns a note on each."""
    layout, blobs = tables.layout, Blobs(tables.layout)
    trees = Trees(layout, lambda: tables.rows("trees", *SCHEMAS["trees"].names))
    stored = cache(blobs.__contains__)
    rows = tables.rows("candidates", "serial", "candidate", "version", "source", "commit")
    notes = []
    for row in sorted(rows, key=itemgetter("serial")):
        name, version = row["candidate"], row["version"]
        if digest(row["source"]) == version or (
            version in trees and all(stored(file.sha256) for file in trees.get(version, "").files.values())
        ):
            continue
        try:
            tree = read_tree(layout.history, row["commit"])
        except (KeyError, NotGitRepository):
            notes.append(f"Files of `{name}` are lost, and history.git lacks them too. Restore a backup.")
            continue
        trees.add(tree)
        stored.cache_clear()
        notes.append(f"Files of `{name}` were missing, and were rebuilt from history.git.")
    return notes


def _repair_blobs(tables: _Tables) -> list[str]:
    notes = []
    for path in Blobs(tables.layout).damaged():
        notes.append(f"A damaged file was set aside as {_keep(tables.layout, path)}.")
        path.unlink()
    return notes + _trees(tables, [])


def _releases(tables: _Tables, _: list[Path]) -> None:
    known = {row["serial"] for row in tables.rows("releases", "serial")}
    last = (read_index(tables.layout.live).get("event") or {}).get("serial")
    for event in release_events(tables.layout.history)[:last]:
        if event["serial"] not in known:
            tables.add("releases", [event])


def _charges(tables: _Tables, _: list[Path]) -> None:
    if not tables.layout.ledger.exists():
        return
    columns = SCHEMAS["charges"].names
    with open_cache(tables.layout.ledger) as ledger:
        written = "SELECT max(last) FROM batches WHERE written"
        rows = ledger.execute(f"SELECT {', '.join(columns)} FROM charges WHERE id <= ({written})")
        paid = [dict(zip(columns, (microseconds(row[0]), *row[1:]), strict=True)) for row in rows]
    # A merge with the remote may have given a row another iteration or candidate.
    identity = itemgetter(*(name for name in columns if name not in ("iteration", "candidate")))
    stored: Counter[Any] = Counter()
    for rows_of_file in map(_read, tables.files("charges")):
        timed = rows_of_file.set_column(0, "at", rows_of_file["at"].cast(pa.int64()))
        stored.update(map(identity, timed.to_pylist()))
    missing = []
    for row in paid:
        stored[identity(row)] -= 1
        missing += [row] * (stored[identity(row)] < 0)
    tables.add("charges", missing)


def _looks(tables: _Tables, lost: list[Path]) -> None:
    """A look that left no verdict is known only by its file's name. It counts, for every test sample."""
    known = {row["look_id"] for row in tables.rows("looks", "look_id")}
    verdicts = tables.rows("verdicts", "look_id", "look", "at", "split", "candidate", "incumbent", "alpha")
    judged = [row for row in verdicts if row["split"] == "test" and row["look_id"] not in known]
    # The first finalist is the one that was judged least strictly.
    judged.sort(key=lambda row: (row["look_id"], -row["alpha"]))
    looks = []
    for _, group in groupby(judged, itemgetter("look_id")):
        rows = list(group)
        looks.append(rows[0] | {"candidates": [rows[0]["incumbent"], *(row["candidate"] for row in rows)]})
    names = [path.name for path in lost]
    if any(name.startswith(REWRITTEN) for name in names):
        names += [name for old, _ in tables.store.generations.replacements("looks") for name in old]
    known |= {look["look_id"] for look in looks}
    for name in names:
        look_id = name.removesuffix(".parquet").removeprefix(_RESTORED)
        if not name.startswith(REWRITTEN) and not {look_id, f"lost-{look_id}"} & known:
            known.add(look_id)
            unknown = {"look_id": f"lost-{look_id}", "look": len(known), "candidates": ["(lost)", "(lost)"]}
            looks.append(unknown | {"at": microseconds(time.time())})
    if looks:
        stored = (row for table in ("samples", "trials") for row in tables.rows(table, "split", "sample_id"))
        ids = sorted({row["sample_id"] for row in stored if row["split"] == "test"})
        for look in looks:
            tables.add("looks", [look | {"sample_ids": ids}])


def _steps(tables: _Tables, lost: list[Path]) -> None:
    """Takes out the trials whose trace is gone, so that they are done again. Outdated ones cannot be."""
    traced = pa.chunked_array(
        [pc.unique(_read(path, ["trial_id"])["trial_id"]) for path in tables.files("steps")], pa.int64()
    ).combine_chunks()
    # Unless it was merged, a file is named after its candidate, and others may just have had no steps.
    owners = [path.stem.rsplit("-", 2)[0] for path in lost]
    for path in tables.files("trials"):
        trials = _read(path)
        gone = pc.and_(
            pc.invert(pc.is_in(trials["trial_id"], traced)), pc.starts_with(trials["setup"], SETUP_PREFIX)
        )
        if REWRITTEN not in owners:
            names = pc.utf8_slice_codeunits(trials["candidate"], 0, 50)
            gone = pc.and_(gone, pc.is_in(names, pa.array(owners)))
        if pc.any(gone).as_py():
            _keep(tables.layout, path)
            rest = trials.filter(pc.invert(gone)).cast(SCHEMAS["trials"])
            for generation in tables.store.generations.all():
                if (copy := generation / "trials" / path.name).exists():
                    with (
                        atomic(copy) as temporary,
                        temporary.open("wb") as file,
                        parquet_writer(file, rest.schema) as writer,
                    ):
                        writer.write_table(rest)


def _samples(tables: _Tables, _: list[Path]) -> None:
    """From the trials. Rows of earlier data must stay, since they tell what a proposer may have seen."""
    rows = tables.rows("trials", *SCHEMAS["samples"].names)
    tables.add(
        "samples", list({row["sample_id"]: row for row in rows if row["sample_id"] != "learn"}.values())
    )


def _repair_index(tables: _Tables, path: Path) -> None:
    layout = tables.layout
    if path == layout.joined:
        write_text(path, json.dumps(_joined(tables)))
    elif path == layout.sources:
        # A file elsewhere is followed again once `search` or `eval` names it.
        rows = list(tables.rows("candidates", "candidate", "origin", "version", "source"))
        names = {row["candidate"] for row in rows if row["origin"] in ("seed", "user")}
        # A folder is taken only for a candidate with several files: any other is likelier its export.
        folders = {row["candidate"] for row in rows if row["version"] != digest(row["source"])}
        places = {name: name if name in folders else f"{name}.py" for name in names}
        found = {name: place for name, place in places.items() if os.path.exists(layout.root / place)}
        write_text(path, json.dumps(found))
    elif path.parent.parent == layout.corpora:
        shutil.rmtree(path.parent)
    else:
        path.unlink()


def _joined(tables: _Tables) -> dict[str, Any]:
    """A label has joined if the data once had its input. What a search could see stays unsealed."""
    rows = sorted(tables.rows("samples", "input", "split"), key=lambda row: row["split"] in OPEN_SPLITS)
    places = {input_key(row["input"]): row["split"] for row in rows}
    joined: dict[str, Any] = {}
    for row in sorted(
        tables.rows("labels", "at", "input_key", "input", "targets"), key=itemgetter("at", "input_key")
    ):
        if split := places.get(row["input_key"]):
            joined.setdefault(row["input_key"], {"input": row["input"], "split": split})["targets"] = row[
                "targets"
            ]
    return joined


_REBUILDS: dict[str, Callable[[_Tables, list[Path]], object]] = {
    "candidates": _candidates,
    "trees": _trees,
    "releases": _releases,
    "charges": _charges,
    "looks": _looks,
    "steps": _steps,
    "samples": _samples,
}
