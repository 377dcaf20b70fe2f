"""Finds the cached replies that a request or a sample bought, and removes them beside a running server."""

import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa

from meta_harness.store.ledger import (
    KEY_START_BYTES,
    SERVED_SPLIT,
    LedgerError,
    has_table,
    open_cache,
)

STEP_COLUMNS = ("cached", "input_tokens", "output_tokens", "duration_s", "output")
"""What `Replies.traced_in` reads."""
_START = f"u{KEY_START_BYTES}"
_KEYS_A_TRANSACTION = 200
_CHECKPOINT_S = 30.0
_READ = {"replies": "key, reply", "buyers": "key, sample_id, served_at", "uses": "keys, split"}


class Replies:
    """The replies in the call cache at `path`. If there is no such file, there are none."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def bought_by(self, sample_ids: Collection[str]) -> dict[bytes, str]:
        """By key, with the buyer. A request's id is its sample's."""
        ids = orjson.dumps(list(sample_ids)).decode()
        return self._buyers("sample_id IN (SELECT value FROM json_each(?))", ids) if sample_ids else {}

    def served_before(self, time_s: float) -> dict[bytes, str]:
        return self._buyers("served_at < ?", time_s)

    def used_by_trials(self, keys: Iterable[bytes]) -> set[bytes]:
        """Those that a trial or a release's learning has looked up too, as after a label."""
        wanted = {key[:KEY_START_BYTES]: key for key in keys}
        starts = np.frombuffer(b"".join(wanted), _START)
        used = bytearray()
        with self._open() as cache:
            for (each,) in (
                cache.execute("SELECT keys FROM uses WHERE split <> ?", (SERVED_SPLIT,)) if wanted else ()
            ):
                used += each
        return set(compress(wanted.values(), np.isin(starts, np.frombuffer(used, _START))))

    def keep(self, keys: Iterable[bytes]) -> None:
        """They no longer count as a request's, and so do not expire. Erasure still finds them."""
        with self._open() as cache, cache:
            cache.executemany("UPDATE buyers SET served_at = NULL WHERE key = ?", ((key,) for key in keys))

    def traced_in(self, steps: Iterable[pa.Table]) -> set[bytes]:
        """Those that these steps paid for, where another machine or release 0.2.0 stored no buyer.

        A reply's tokens and time tell it from any other. One with no time goes by its tokens and text, if no
        more replies have those than steps do.
        """
        timed: set[tuple[object, ...]] = set()
        texts: Counter[tuple[object, ...]] = Counter()
        for rows in steps:
            for cached, *tokens, duration_s, output in zip(
                *(rows[name].to_pylist() for name in STEP_COLUMNS), strict=True
            ):
                if not cached and any(tokens):
                    timed.add((*tokens, duration_s))
                    texts[(*tokens, (output or "").strip())] += 1
        found, alike = set(), defaultdict(list)
        for key, stored in self._without_buyer() if timed else ():
            reply = orjson.loads(stored)
            used = reply["input_tokens"], reply["output_tokens"]
            if not reply.get("latency_s"):
                if (mark := (*used, reply["text"].strip())) in texts:
                    alike[mark].append(key)
            elif (*used, reply["latency_s"]) in timed:
                found.add(key)
        return found.union(*(keys for mark, keys in alike.items() if len(keys) <= texts[mark]))

    def matching(self, mask: Callable[[pa.Array], pa.Array]) -> set[bytes]:
        """The keys of those that `mask` chooses, given an array of their JSON."""
        return self._matching(mask, "true")

    def turns_matching(self, mask: Callable[[pa.Array], pa.Array]) -> set[bytes]:
        """As `matching`, among the proposer's turns: replies from a batch that no sample bought or used."""
        is_batched = "json_extract(CAST(reply AS TEXT), '$.batch') IS NOT NULL"
        found = self._matching(mask, f"key NOT IN (SELECT key FROM buyers) AND {is_batched}")
        return found - self.used_by_trials(found)

    def _matching(self, mask: Callable[[pa.Array], pa.Array], condition: str) -> set[bytes]:
        found = set()
        with self._open() as cache:
            cursor = cache.execute(f"SELECT key, CAST(reply AS TEXT) FROM replies WHERE {condition}")
            while batch := cursor.fetchmany(2000):
                keys, texts = zip(*batch, strict=True)
                found.update(pa.array(keys).filter(mask(pa.array(texts, pa.large_string()))).to_pylist())
        return found

    def size(self, keys: Iterable[bytes]) -> int:
        with self._open() as cache:
            query = "SELECT length(key) + length(reply) FROM replies WHERE key = ?"
            return sum(size for key in keys for (size,) in cache.execute(query, (key,)))

    def remove(self, keys: Sequence[bytes]) -> None:
        """Overwrites them. In short steps, since a server cannot record a call during one."""
        with self._open() as cache:
            cache.execute("PRAGMA synchronous = NORMAL")
            cache.execute("PRAGMA secure_delete = ON")
            for start in range(0, len(keys), _KEYS_A_TRANSACTION):
                began = time.monotonic()
                with cache:
                    batch = [(key,) for key in keys[start : start + _KEYS_A_TRANSACTION]]
                    cache.executemany("DELETE FROM replies WHERE key = ?", batch)
                # SQLite has no queue of writers, so one that waits must find a gap.
                time.sleep(2 * (time.monotonic() - began))

    def scrub(self) -> None:
        """Rewrites the file, whose free space may hold any reply that it ever had."""
        with self._open() as cache:
            scrub_database(cache)

    def _buyers(self, condition: str, value: object) -> dict[bytes, str]:
        with self._open() as cache:
            return dict(cache.execute(f"SELECT key, sample_id FROM buyers WHERE {condition}", (value,)))

    def _without_buyer(self) -> Iterator[tuple[bytes, bytes]]:
        """Also those bought by `learn`, which names no single train row."""
        known = "SELECT key FROM buyers WHERE sample_id <> 'learn'"
        with self._open() as cache:
            yield from cache.execute(f"SELECT key, reply FROM replies WHERE key NOT IN ({known})")

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        with open_cache(self._path) as cache:
            # Stand-ins for what an older cache lacks, so that reading it writes nothing.
            for table, columns in _READ.items():
                if not has_table(cache, table):
                    cache.execute(f"CREATE TEMP TABLE {table} ({columns})")
            yield cache


def scrub_database(database: sqlite3.Connection) -> None:
    """Leaves no deleted byte in the file or its log. Raises LedgerError if a reader keeps the log in use."""
    database.execute("VACUUM")
    deadline = time.monotonic() + _CHECKPOINT_S
    # Another connection's own checkpoint makes this one return at once.
    while database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        if time.monotonic() > deadline:
            path = database.execute("PRAGMA database_list").fetchone()[2]
            raise LedgerError(f"Another program keeps reading {path}. Close it, and run the command again.")
        time.sleep(0.05)
