"""The call cache's replies, as immutable batches. Triggers note what is new or removed, sparing a scan.

The notes lie in the cache's own file. If that is deleted, they go with it, and a pull fetches every batch.
The rows of `uses` travel as replies do, under keys of their own, so that any copy can tell what to prune.
"""

import hashlib
import json
import sqlite3
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from meta_harness.store.ledger import Ledger, has_table, open_cache

_BATCH_BYTES = 4_000_000
_SIZES = struct.Struct("<II")
_USE = b"a row of uses: "
_USE_COLUMNS = "at, candidate, setup, split, is_bought, keys"
# `batch` holds the reply on the remote, and `sent_in` will once the push under way has landed.
_SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE shared (key BLOB PRIMARY KEY, batch TEXT, sent_in TEXT, removed INTEGER DEFAULT 0) WITHOUT ROWID;
CREATE INDEX shared_by_batch ON shared (batch);
CREATE INDEX shared_sent ON shared (sent_in) WHERE sent_in IS NOT NULL;
CREATE INDEX shared_removed ON shared (removed) WHERE removed;
CREATE TABLE shared_batches (batch TEXT PRIMARY KEY);
CREATE TRIGGER reply_added AFTER INSERT ON replies BEGIN
    INSERT INTO shared (key) VALUES (new.key) ON CONFLICT DO UPDATE SET removed = 0 WHERE removed;
END;
CREATE TRIGGER reply_removed AFTER DELETE ON replies BEGIN
    UPDATE shared SET removed = 1 WHERE key = old.key;
END;
INSERT INTO shared (key) SELECT key FROM replies;
COMMIT;
"""


class SharedReplies:
    """Safe beside a running search or server. Each method is whole or undone, and may be repeated."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        if not has_table(database, "shared"):
            database.executescript(_SCHEMA)
        self._uses: dict[bytes, int] = {}
        self._note_uses()

    def batches(self) -> set[str]:
        """Those of the remote that the cache has taken in."""
        return {batch for (batch,) in self._db.execute("SELECT batch FROM shared_batches")}

    def take(self, batch: str, data: bytes) -> None:
        """The remote's reply wins, so that all caches come to agree. One that was removed here stays so."""
        entries = sorted(_decode(data))
        with self._db:
            self._db.executemany(
                "INSERT INTO shared (key, batch) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET batch = ?2",
                ((key, batch) for key, _ in entries),
            )
            removed = {key for (key,) in self._db.execute("SELECT key FROM shared WHERE removed")}
            self._db.executemany(
                "INSERT INTO replies (key, reply) VALUES (?1, ?2) "
                "ON CONFLICT DO UPDATE SET reply = ?2 WHERE reply <> ?2",
                (entry for entry in entries if not (entry[0] in removed or entry[0].startswith(_USE))),
            )
            for key, use in entries:
                if key.startswith(_USE) and key not in removed:
                    self._add_use(key, use)
            self._db.execute("INSERT OR IGNORE INTO shared_batches VALUES (?)", (batch,))

    def drop(self, batches: Iterable[str]) -> None:
        """For batches that have left the remote. Call it after `take`, which moves the replies that stay."""
        with self._db:
            for batch in batches:
                self._db.execute(
                    "DELETE FROM replies WHERE key IN (SELECT key FROM shared WHERE batch = ?)", (batch,)
                )
                keys = self._db.execute(
                    "DELETE FROM shared WHERE batch = ? RETURNING key", (batch,)
                ).fetchall()
                uses = [(self._uses.pop(key),) for (key,) in keys if key in self._uses]
                self._db.executemany("DELETE FROM uses WHERE id = ?", uses)
                self._db.execute("DELETE FROM shared_batches WHERE batch = ?", (batch,))

    def write_new(self, folder: Path) -> tuple[set[str], list[str]]:
        """Batches that hold a removed reply; and new ones in `folder`, with the rest and the unsent."""
        self._note_uses()
        rows = self._db.execute("SELECT DISTINCT batch FROM shared WHERE removed AND batch IS NOT NULL")
        outdated = {batch for (batch,) in rows}
        with self._db:
            self._db.execute("UPDATE shared SET sent_in = NULL WHERE sent_in IS NOT NULL")
        # What only `serve` bought is its users' data, and of no use to a search.
        served = "AND key NOT IN (SELECT key FROM served)" * has_table(self._db, "served")
        unsent = self._db.execute(f"SELECT key FROM shared WHERE batch IS NULL {served}").fetchall()
        for batch in sorted(outdated):
            unsent += self._db.execute("SELECT key FROM shared WHERE batch = ?", (batch,))
        written = []
        # Apart, since the uses are removed sooner than the replies.
        kinds = ([key for (key,) in unsent if key.startswith(_USE) == is_use] for is_use in (False, True))
        for entries in (group for keys in kinds for group in self._grouped(keys)):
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
            for reply in self._read(key):
                group.append((key, reply))
                size += len(key) + len(reply)
            if size >= _BATCH_BYTES:
                yield group
                group, size = [], 0
        if group:
            yield group

    def _read(self, key: bytes) -> list[bytes]:
        """Empty if it has been removed."""
        if key in self._uses:
            rows = self._db.execute(f"SELECT {_USE_COLUMNS} FROM uses WHERE id = ?", (self._uses[key],))
            return [use for row in rows if _use_key(use := _encode_use(row)) == key]
        return [reply for (reply,) in self._db.execute("SELECT reply FROM replies WHERE key = ?", (key,))]

    def _note_uses(self) -> None:
        """What the triggers do for replies. A row is known by its content, and the table is small."""
        rows = self._db.execute(f"SELECT id, {_USE_COLUMNS} FROM uses")
        self._uses = {_use_key(_encode_use(row)): number for number, *row in rows}
        query = "SELECT key FROM shared WHERE key > ? AND key < ? AND NOT removed"
        known = {key for (key,) in self._db.execute(query, (_USE, _USE + b"z"))}
        with self._db:
            self._db.executemany(
                "INSERT INTO shared (key, removed) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET removed = ?2",
                [(key, key in known) for key in self._uses.keys() ^ known],
            )

    def _add_use(self, key: bytes, use: bytes) -> None:
        if key not in self._uses:
            fields, _, keys = use.partition(b"\n")
            statement = f"INSERT INTO uses ({_USE_COLUMNS}) VALUES (?,?,?,?,?,?) RETURNING id"
            [(self._uses[key],)] = self._db.execute(statement, (*json.loads(fields), keys))


@contextmanager
def open_replies(ledger: Ledger) -> Iterator[SharedReplies]:
    with open_cache(ledger.path) as database:
        # As in the ledger: a commit that a power cut loses is only done again.
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute("PRAGMA secure_delete = ON")
        database.execute("PRAGMA cache_size = -32000")
        yield SharedReplies(database)


def _encode_use(row: Sequence[Any]) -> bytes:
    return b"\n".join((json.dumps(row[:-1]).encode(), row[-1]))


def _use_key(use: bytes) -> bytes:
    return _USE + hashlib.sha256(use).hexdigest()[:32].encode()


def _decode(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = 0
    while end < len(data):
        key_size, reply_size = _SIZES.unpack_from(data, end)
        middle = end + _SIZES.size + key_size
        end = middle + reply_size
        yield data[middle - key_size : middle], data[middle:end]
