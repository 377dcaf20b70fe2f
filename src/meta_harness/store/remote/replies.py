"""The call cache's replies, as immutable batches. Triggers note what is new or removed, sparing a scan.

The notes lie in the cache's own file. If that is deleted, they go with it, and a pull fetches every batch.
"""

import hashlib
import sqlite3
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from meta_harness.store.ledger import Ledger, LedgerError

_BATCH_BYTES = 4_000_000
_SIZES = struct.Struct("<II")
# `batch` holds the reply on the remote, and `sent_in` will once the push under way has landed.
_SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE shared (key BLOB PRIMARY KEY, batch TEXT, sent_in TEXT, removed INTEGER DEFAULT 0) WITHOUT ROWID;
CREATE INDEX shared_by_batch ON shared (batch);
CREATE INDEX shared_sent ON shared (sent_in) WHERE sent_in IS NOT NULL;
CREATE INDEX shared_removed ON shared (removed) WHERE removed;
CREATE TABLE shared_batches (batch TEXT PRIMARY KEY);
CREATE TRIGGER reply_added AFTER INSERT ON replies BEGIN
    INSERT INTO shared (key) VALUES (new.key) ON CONFLICT DO UPDATE SET removed = 0;
END;
CREATE TRIGGER reply_removed AFTER DELETE ON replies BEGIN
    UPDATE shared SET removed = 1 WHERE key = old.key;
END;
INSERT INTO shared (key) SELECT key FROM replies;
COMMIT;
"""


class Replies:
    """Safe beside a running search or server. Each method is whole or undone, and may be repeated."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        if not self._has("shared"):
            database.executescript(_SCHEMA)

    def batches(self) -> set[str]:
        """Those of the remote that the cache has taken in."""
        return {batch for (batch,) in self._db.execute("SELECT batch FROM shared_batches")}

    def take(self, batch: str, data: bytes) -> None:
        """The remote's reply wins, so that all caches come to agree. One that was removed here stays so."""
        with self._db:
            for key, reply in _decode(data):
                [(removed,)] = self._db.execute(
                    "INSERT INTO shared (key, batch) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET batch = ?2 "
                    "RETURNING removed",
                    (key, batch),
                )
                if not removed:
                    self._db.execute(
                        "INSERT INTO replies (key, reply) VALUES (?1, ?2) "
                        "ON CONFLICT DO UPDATE SET reply = ?2 WHERE reply <> ?2",
                        (key, reply),
                    )
            self._db.execute("INSERT OR IGNORE INTO shared_batches VALUES (?)", (batch,))

    def drop(self, batches: Iterable[str]) -> None:
        """For batches that have left the remote. Call it after `take`, which moves the replies that stay."""
        with self._db:
            for batch in batches:
                self._db.execute(
                    "DELETE FROM replies WHERE key IN (SELECT key FROM shared WHERE batch = ?)", (batch,)
                )
                self._db.execute("DELETE FROM shared WHERE batch = ?", (batch,))
                self._db.execute("DELETE FROM shared_batches WHERE batch = ?", (batch,))

    def write_new(self, folder: Path) -> tuple[set[str], list[str]]:
        """Batches that hold a removed reply; and new ones in `folder`, with the rest and the unsent."""
        rows = self._db.execute("SELECT DISTINCT batch FROM shared WHERE removed AND batch IS NOT NULL")
        outdated = {batch for (batch,) in rows}
        with self._db:
            self._db.execute("UPDATE shared SET sent_in = NULL WHERE sent_in IS NOT NULL")
        # What only `serve` bought is its users' data, and of no use to a search.
        served = "AND key NOT IN (SELECT key FROM served)" * self._has("served")
        unsent = self._db.execute(f"SELECT key FROM shared WHERE batch IS NULL {served}").fetchall()
        for batch in sorted(outdated):
            unsent += self._db.execute("SELECT key FROM shared WHERE batch = ?", (batch,))
        written = []
        for entries in self._grouped(key for (key,) in unsent):
            data = b"".join(_SIZES.pack(len(key), len(reply)) + key + reply for key, reply in entries)
            written.append(batch := hashlib.sha256(data).hexdigest())
            (folder / batch).write_bytes(data)
            with self._db:
                self._db.executemany(
                    "UPDATE shared SET sent_in = ? WHERE key = ?", ((batch, key) for key, _ in entries)
                )
        return outdated, written

    def landed(self, batches: Collection[str]) -> None:
        """After a push, which left the remote with these batches."""
        with self._db:
            self._db.execute(
                "INSERT OR IGNORE INTO shared_batches SELECT sent_in FROM shared WHERE sent_in IS NOT NULL"
            )
            self._db.execute("UPDATE shared SET batch = sent_in, sent_in = NULL WHERE sent_in IS NOT NULL")
            self._db.execute("DELETE FROM shared WHERE removed AND batch IS NULL")
        self.drop(self.batches() - set(batches))

    def forget_remote(self) -> None:
        """Makes every reply unsent."""
        with self._db:
            self._db.execute("UPDATE shared SET batch = NULL, sent_in = NULL")
            self._db.execute("DELETE FROM shared_batches")

    def _grouped(self, keys: Iterable[bytes]) -> Iterator[list[tuple[bytes, bytes]]]:
        group, size = [], 0
        for key in keys:
            for (reply,) in self._db.execute("SELECT reply FROM replies WHERE key = ?", (key,)).fetchall():
                group.append((key, reply))
                size += len(key) + len(reply)
            if size >= _BATCH_BYTES:
                yield group
                group, size = [], 0
        if group:
            yield group

    def _has(self, table: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchall())


@contextmanager
def open_replies(ledger: Ledger) -> Iterator[Replies]:
    try:
        with closing(sqlite3.connect(ledger.path, timeout=30)) as database:
            database.execute("PRAGMA secure_delete = ON")
            yield Replies(database)
    except sqlite3.Error as error:
        raise LedgerError(f"Cannot use the call cache {ledger.path}: {error}.") from None


def _decode(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = 0
    while end < len(data):
        key_size, reply_size = _SIZES.unpack_from(data, end)
        middle = end + _SIZES.size + key_size
        end = middle + reply_size
        yield data[middle - key_size : middle], data[middle:end]
