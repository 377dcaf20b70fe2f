"""Searches every byte of a workspace, with its own readers and none of the product's."""

import sqlite3
import zlib
from contextlib import closing, suppress

import pyarrow as pa
import pyarrow.parquet as pq
from dulwich.repo import Repo


def unpacked(data):
    """The bytes, and whatever they hold in Parquet, zlib or zstd, also as a part of them."""
    yield data
    with suppress(pa.ArrowException, OSError):
        yield str(pq.ParquetFile(pa.BufferReader(data)).read().to_pydict()).encode()
    with suppress(zlib.error):
        yield zlib.decompress(data, zlib.MAX_WBITS | 32)
    with suppress(pa.ArrowException, OSError):
        yield pa.input_stream(pa.py_buffer(data), compression="zstd").read()


def holders(root, *markers):
    """The files below `root` that have any of the markers, in any case."""
    found, seen = set(), {}
    for path in (path for path in root.rglob("*") if path.is_file()):
        if (inode := path.stat().st_ino) not in seen:
            texts = [*unpacked(path.read_bytes()), *_logical(path), path.name.encode()]
            seen[inode] = any(marker.lower().encode() in text.lower() for text in texts for marker in markers)
        if seen[inode]:
            found.add(str(path.relative_to(root)))
    return found


def _logical(path):
    """A long value spans pages in a database, and git's packs are compressed by object."""
    if path.suffix == ".pack":
        with Repo(path.parents[2], bare=True) as repository:
            yield from (repository[key].as_raw_string() for key in repository.object_store)
    elif path.suffix in (".sqlite", ".db"):
        with closing(sqlite3.connect(path)) as database:
            for (table,) in database.execute(
                "select name from sqlite_schema where type = 'table'"
            ).fetchall():
                yield str(database.execute(f'select * from "{table}"').fetchall()).encode()
