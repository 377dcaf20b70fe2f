"""The call cache and the record of what was paid, in one SQLite file so that they cannot disagree."""

import sqlite3
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import orjson
from filelock import FileLock, Timeout

from meta_harness.errors import MetaHarnessError
from meta_harness.store.tables import Store, microseconds

BATCH_ROWS = 100_000
KEY_START_BYTES = 8
"""How much of a reply's key the table `uses` holds."""
SERVING_RUN_ID = "serve"
"""The run that served requests are charged to."""
SERVED_SPLIT = "live"
"""What their charges have as their split."""

# With WAL, NORMAL loses no commit when the process is killed, and spares an fsync a call.
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS replies (key BLOB PRIMARY KEY, reply BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS charges (
    id INTEGER PRIMARY KEY, at REAL, run_id TEXT, iteration INTEGER, role TEXT, candidate TEXT, split TEXT,
    model TEXT, input_tokens INTEGER, output_tokens INTEGER, cost_usd REAL
);
CREATE TABLE IF NOT EXISTS batches (last INTEGER PRIMARY KEY, first INTEGER, name TEXT, written INTEGER);
CREATE INDEX IF NOT EXISTS unwritten ON batches (last) WHERE NOT written;
CREATE TABLE IF NOT EXISTS starts (
    run_id TEXT, iteration INTEGER, at REAL, last_charge INTEGER, PRIMARY KEY (run_id, iteration)
);
CREATE TABLE IF NOT EXISTS uses (
    id INTEGER PRIMARY KEY, at REAL, candidate TEXT, setup TEXT, split TEXT, is_bought INTEGER, keys BLOB
);
CREATE TABLE IF NOT EXISTS buyers (key BLOB PRIMARY KEY, sample_id TEXT, served_at REAL) WITHOUT ROWID;
CREATE VIEW IF NOT EXISTS served AS SELECT key FROM buyers WHERE served_at IS NOT NULL;
CREATE TRIGGER IF NOT EXISTS buyer_removed AFTER DELETE ON replies BEGIN
    DELETE FROM buyers WHERE key = old.key;
END;
CREATE TABLE IF NOT EXISTS holders (holder TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS holds (
    id INTEGER PRIMARY KEY, holder TEXT, at REAL, run_id TEXT, iteration INTEGER, role TEXT, candidate TEXT,
    split TEXT, model TEXT, input_tokens INTEGER, output_tokens INTEGER, cost_usd REAL
);
"""
_WHOLE_RUN = -1

Statement = tuple[str, tuple[Any, ...]]


class Charge(NamedTuple):
    """One paid call at `at`, in epoch seconds. `role` is `model`, `judge`, `user`, `proposer` or `check`."""

    at: float
    run_id: str
    iteration: int
    role: str
    candidate: str | None
    split: str | None
    model: str
    input_tokens: int
    output_tokens: int
    cost_usd: float


class User(NamedTuple):
    """Whose trial looks up a reply."""

    candidate: str | None = None
    setup: str | None = None
    split: str | None = None


class LedgerError(MetaHarnessError):
    """The ledger cannot be read or written, so nothing more may be spent."""


class Ledger:
    """Usable from any thread. Every method raises LedgerError if the file fails.

    A call's worst case is stored as a hold before it is sent. A ledger that has made holds keeps a file
    locked. Once that lock is free, its process is gone, and its holds become charges.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._uses: defaultdict[tuple[User, bool], set[bytes]] = defaultdict(set)
        self._holder = uuid.uuid4().hex
        self._alive = self._lock_of(self._holder)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path, timeout=30, check_same_thread=False)
            self._db.executescript(_SCHEMA)
        except (sqlite3.Error, OSError) as error:
            raise explain(self.path, error) from None
        self._charge_abandoned()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(LedgerError):
            self._store_uses()
        if self._alive.is_locked:
            self._alive.release()
            # If it fails now, the next to open the ledger does it.
            with suppress(LedgerError):
                self._charge_abandoned()
        with self._lock:
            self._db.close()

    def lookup(self, key: bytes, user: User | None = None) -> dict[str, Any] | None:
        """The fields of a stored reply. Notes that `user` needs it, or is about to buy it, for `prune`."""
        rows = self._run(("SELECT reply FROM replies WHERE key = ?", (key,)))
        if user:
            with self._lock:
                self._uses[user, not rows].add(key[:KEY_START_BYTES])
        return orjson.loads(rows[0][0]) if rows else None

    def hold(self, worst: Charge) -> int:
        """Stores what is to be charged unless the hold is released, and returns its id."""
        if not self._alive.is_locked:
            try:
                self._alive.acquire()
            except OSError as error:
                raise explain(self.path, error) from None
        [(number,)] = self._run(
            ("INSERT OR IGNORE INTO holders VALUES (?)", (self._holder,)),
            ("INSERT INTO holds VALUES (NULL,?,?,?,?,?,?,?,?,?,?,?)", (self._holder, *worst)),
            ("SELECT last_insert_rowid()", ()),
        )
        return int(number)

    def release(self, hold: int) -> None:
        self._run(("DELETE FROM holds WHERE id = ?", (hold,)))

    def reserved_usd(self, run_id: str, since: float) -> float:
        """What all processes have reserved for this run's calls that began after `since`."""
        query = "SELECT total(cost_usd) FROM holds WHERE run_id = ? AND at > ?"
        return float(self._run((query, (run_id, since)))[0][0])

    def record(
        self,
        charge: Charge,
        entry: tuple[bytes, object] | None = None,
        hold: int | None = None,
        buyer: str | None = None,
    ) -> None:
        """Stores a charge in place of its hold, and the reply that it bought under its key: all or none.

        `buyer` is the id of the sample or the request, by which erasure and retention find the reply.
        """
        statements: list[Statement] = [("INSERT INTO charges VALUES (NULL,?,?,?,?,?,?,?,?,?,?)", charge)]
        if hold:
            statements.append(("DELETE FROM holds WHERE id = ?", (hold,)))
        if entry:
            statements.append(
                ("INSERT OR IGNORE INTO replies VALUES (?, ?)", (entry[0], orjson.dumps(entry[1])))
            )
        if entry and buyer:
            served_at = charge.at if charge.split == SERVED_SPLIT else None
            statements.append(("INSERT OR IGNORE INTO buyers VALUES (?, ?, ?)", (entry[0], buyer, served_at)))
        self._run(*statements)

    def resume(self, run_id: str, iteration: int | None = None) -> tuple[float, int, float]:
        """The dollars, tokens and seconds that a run or an iteration has used. Starts its clock if new."""
        span = (run_id, _WHOLE_RUN if iteration is None else iteration)
        [(started, last_charge)] = self._run(
            (
                "INSERT OR IGNORE INTO starts SELECT ?, ?, ?, coalesce(max(id), 0) FROM charges",
                (*span, time.time()),
            ),
            ("SELECT at, last_charge FROM starts WHERE run_id = ? AND iteration = ?", span),
        )
        totals = (
            "SELECT total(cost_usd), total(input_tokens + output_tokens) FROM charges"
            " WHERE id > ? AND run_id = ? AND iteration = coalesce(?, iteration)"
        )
        [(usd, tokens)] = self._run((totals, (last_charge, run_id, iteration)))
        return usd, int(tokens), max(0.0, time.time() - started)

    def paid_after(self, run_id: str, last: int, since: float) -> list[tuple[int, float, float]]:
        """The id, time and cost of each charge after the id `last` and `since`; 0 if it is another run's."""
        query = "SELECT id, at, (run_id = ?) * cost_usd FROM charges WHERE id > ? AND at > ? ORDER BY id"
        return self._run((query, (run_id, last, since)))

    def paid_beyond(self, last: int) -> tuple[int, float]:
        """The id of the newest charge, and the dollars of all after the id `last`."""
        [(newest, usd)] = self._run(("SELECT max(id), total(cost_usd) FROM charges WHERE id > ?", (last,)))
        return newest or last, usd

    def copy_charges(self, store: Store) -> None:
        """Copies what has been paid to Parquet."""

        def write(batch: str, charges: list[Charge]) -> None:
            store.append_tuples("charges", [(microseconds(c.at), *c[1:]) for c in charges], name=batch)

        self.export(write, store.generations.fresh_prefix())

    def export(self, write: Callable[[str, list[Charge]], object], prefix: str = "") -> None:
        """Hands each charge to `write` in one named batch. The names of new batches start with `prefix`.

        A batch's name and rows are fixed before it is written, so after a crash the same batch comes again.
        """
        self._charge_abandoned()
        self._store_uses()
        while batch := self._next_batch(prefix):
            name, first, last = batch
            rows = self._run(("SELECT * FROM charges WHERE id BETWEEN ? AND ? ORDER BY id", (first, last)))
            write(name, [Charge(*row[1:]) for row in rows])
            self._run(("UPDATE batches SET written = 1 WHERE last = ?", (last,)))

    def _store_uses(self) -> None:
        with self._lock:
            uses, self._uses = self._uses, defaultdict(set)
        rows = [(time.time(), *user, is_bought, b"".join(keys)) for (user, is_bought), keys in uses.items()]
        if rows:
            self._run(*(("INSERT INTO uses VALUES (NULL,?,?,?,?,?,?)", row) for row in rows))

    def _lock_of(self, holder: str) -> FileLock:
        return FileLock(self.path.parent / "holders" / holder, blocking=False, thread_local=False)

    def _charge_abandoned(self) -> None:
        move = f"INSERT INTO charges SELECT NULL, {', '.join(Charge._fields)} FROM holds WHERE holder = ?"
        for (holder,) in self._run(("SELECT holder FROM holders", ())):
            if holder == self._holder and self._alive.is_locked:
                continue
            try:
                with (lock := self._lock_of(holder)):
                    self._run(
                        (move, (holder,)),
                        ("DELETE FROM holds WHERE holder = ?", (holder,)),
                        ("DELETE FROM holders WHERE holder = ?", (holder,)),
                    )
                    Path(lock.lock_file).unlink(missing_ok=True)
            except Timeout:
                continue
            except OSError as error:
                raise explain(self.path, error) from None

    def _next_batch(self, prefix: str) -> tuple[str, int, int] | None:
        unwritten: Statement = (
            "SELECT name, first, last FROM batches WHERE NOT written ORDER BY last LIMIT 1",
            (),
        )
        # A random name cannot collide with the batches of a ledger that was deleted.
        plan = (
            "WITH span AS (SELECT (SELECT coalesce(max(last), 0) FROM batches) AS done,"
            " (SELECT max(id) FROM charges) AS newest)"
            " INSERT INTO batches SELECT min(newest, done + ?), done + 1, ?, 0 FROM span WHERE newest > done"
        )
        rows = self._run(unwritten) or self._run((plan, (BATCH_ROWS, prefix + uuid.uuid4().hex)), unwritten)
        return rows[0] if rows else None

    def _run(self, *statements: Statement) -> list[Any]:
        """Runs the statements in one transaction and returns the last one's rows."""
        try:
            with self._lock, self._db:
                for statement in statements:
                    rows = self._db.execute(*statement).fetchall()
        except sqlite3.Error as error:
            raise explain(self.path, error) from None
        return rows


def unwritten_batches(path: Path) -> list[str]:
    """The names under which charges may be handed to a table again."""
    with open_cache(path) as database:
        if not has_table(database, "batches"):
            return []
        return [name for (name,) in database.execute("SELECT name FROM batches WHERE NOT written")]


@contextmanager
def open_cache(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection beside any `Ledger`. A missing file reads as an empty database. Raises LedgerError."""
    try:
        with closing(sqlite3.connect(path if path.exists() else "", timeout=30)) as database:
            yield database
    except sqlite3.Error as error:
        raise explain(path, error) from None


def has_table(database: sqlite3.Connection, name: str) -> bool:
    """Or a view. A cache of an earlier release lacks some."""
    return bool(database.execute("SELECT 1 FROM sqlite_schema WHERE name = ?", (name,)).fetchall())


def explain(path: Path, error: Exception) -> LedgerError:
    if getattr(error, "sqlite_errorname", "") in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
        advice = "Move it aside and run again: scores are kept, but cached calls will be paid for anew."
    else:
        advice = "Check that the disk has free space and is writable, then run again: all stored is kept."
    return LedgerError(f"Cannot use the call cache {path}: {error}. {advice}")
