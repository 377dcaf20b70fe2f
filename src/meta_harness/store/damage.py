"""Finds the files of a store that cannot be read."""

import json
import os
from pathlib import Path

from meta_harness.store.generations import Generations
from meta_harness.store.layout import Layout

_MAGIC = b"PAR1"
# A Parquet file starts with the magic, and ends with the length of its footer and the magic.
_LEAST_BYTES = 12
# Written again by the command that needs them.
_NOTES = ("iteration.json", "corpora/*/summary.json")


def find_damage(layout: Layout, *, thorough: bool = False) -> list[Path]:
    """Looks at the end of each Parquet file, which shows a cut. If `thorough`, reads all of each."""
    damaged = []
    for table in Generations(layout.store).current.glob("*/"):
        paths = [entry.path for entry in os.scandir(table) if entry.name.endswith(".parquet")]
        damaged += [Path(path) for path in paths if not is_readable(path, thorough=thorough)]
    indexes = [layout.joined, layout.sources, *(path for name in _NOTES for path in layout.store.glob(name))]
    return sorted(damaged) + [path for path in indexes if not _is_object(path)]


def is_readable(path: str, *, thorough: bool) -> bool:
    return _ends_well(path) and (not thorough or _reads(path))


def _ends_well(path: str) -> bool:
    with open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        return size >= _LEAST_BYTES and os.pread(file.fileno(), len(_MAGIC), size - len(_MAGIC)) == _MAGIC


def _reads(path: str) -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open(path, "rb") as file:
        try:
            for _ in pq.ParquetFile(file, page_checksum_verification=True).iter_batches(1024):
                pass
        except (pa.ArrowException, OSError, UnicodeError):
            return False
    return True


def _is_object(path: Path) -> bool:
    try:
        return isinstance(json.loads(path.read_bytes()), dict)
    except FileNotFoundError:
        return True
    except ValueError:
        return False
