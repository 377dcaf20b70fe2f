"""Who looked up which replies in the call cache, and the removal of those that nobody needs any more.

A lookup only adds the start of its key to a set in memory. The sets are stored in batches, as rows of `uses`.
A reply can go only if a row says that it was bought, in any copy. So one that an earlier release cached
stays, since what needs it is unknown. Two replies whose keys have the same start both stay.
"""

import sqlite3
from collections.abc import Callable
from pathlib import Path

import numpy as np

from meta_harness.store.ledger import KEY_START_BYTES, User, has_table, open_cache

_KEY = np.dtype(f">u{KEY_START_BYTES}")
_STARTS_WITH = "key BETWEEN ?1 AND ?2"
_REPLIES_A_TRANSACTION = 1000
# Rewriting the file keeps `serve` from recording a call meanwhile.
_MOST_VACUUMED_BYTES = 256_000_000
_FREE_SHARE_TO_VACUUM = 0.1


class UnneededReplies:
    """Reads the cache. A use counts if it came at `since` or later, or if its user `is_needed`."""

    def __init__(self, path: Path, since: float, is_needed: Callable[[User], bool]) -> None:
        self._path = path
        self._expired: dict[int, bytes] = {}
        """By row: the keys that it bought, and that others still need."""
        self._ranges: list[tuple[bytes, bytes]] = []
        self.count = self.bytes = 0
        with open_cache(self._path) as cache:
            if has_table(cache, "uses"):
                self._read(cache, since, is_needed)

    def remove(self) -> None:
        """The replies go before the rows that name them, so that the next call finishes a killed one."""
        if not (self._ranges or self._expired):
            return
        with open_cache(self._path) as cache:
            for start in range(0, len(self._ranges), _REPLIES_A_TRANSACTION):
                with cache:
                    batch = self._ranges[start : start + _REPLIES_A_TRANSACTION]
                    cache.executemany(f"DELETE FROM replies WHERE {_STARTS_WITH}", batch)
            with cache:
                rows = self._expired.items()
                cache.executemany("DELETE FROM uses WHERE id = ?", [(n,) for n, left in rows if not left])
                cache.executemany("UPDATE uses SET keys = ?2 WHERE id = ?1", [row for row in rows if row[1]])
            pages, free, size = (
                cache.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("page_count", "freelist_count", "page_size")
            )
            is_worth_it = max(free * size, self.bytes) > _FREE_SHARE_TO_VACUUM * pages * size
            if is_worth_it and (pages - free) * size <= _MOST_VACUUMED_BYTES:
                cache.execute("VACUUM")
                cache.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _read(self, cache: sqlite3.Connection, since: float, is_needed: Callable[[User], bool]) -> None:
        kept, bought, expired = bytearray(), {}, []
        for number, at, is_bought, keys, *user in cache.execute(
            "SELECT id, at, is_bought, keys, candidate, setup, split FROM uses"
        ):
            if at >= since or is_needed(User(*user)):
                kept += keys
            elif is_bought:
                bought[number] = np.frombuffer(keys, _KEY)
            else:
                expired.append(number)
        self._expired = dict.fromkeys(expired, b"")
        if not bought:
            return
        keys = np.concatenate(list(bought.values())).astype(_KEY)
        needed = np.isin(keys.astype(np.uint64), np.frombuffer(kept, _KEY).astype(np.uint64))
        ends = np.cumsum([len(each) for each in bought.values()])
        for (number, own), stay in zip(bought.items(), np.split(needed, ends[:-1]), strict=True):
            if not stay.all():
                self._expired[number] = own[stay].tobytes()
        for key in np.unique(keys[~needed]).tolist():
            start = key.to_bytes(KEY_START_BYTES)
            span = start, start + b"\xff" * 32
            query = f"SELECT length(key) + length(reply) FROM replies WHERE {_STARTS_WITH}"
            if len(found := cache.execute(query, span).fetchall()) == 1:
                self._ranges.append(span)
                self.count, self.bytes = self.count + 1, self.bytes + found[0][0]
