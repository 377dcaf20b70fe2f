"""A corpus's documents on disk, in their order."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from meta_harness.inputs.corpus.decontaminate import HeldOut
from meta_harness.inputs.corpus.identity import Entry
from meta_harness.inputs.corpus.request import facets

_TEXTS = [(name, pa.large_string()) for name in Entry._fields]
_SCHEMA = pa.schema([*_TEXTS, ("facets", pa.list_(pa.string())), ("position", pa.int64())])
_BATCH = 10_000


def write_documents(folder: Path, entries: Iterable[Entry], held_out: HeldOut | None) -> None:
    """Keeps the entries that repeat no held-out input."""
    fields = {"label"}
    total = 0
    remaining = iter(entries)
    with pa.ipc.new_file(str(folder / "documents.arrow"), _SCHEMA) as writer:
        while batch := list(islice(remaining, _BATCH)):
            rows = [
                _row(entry, position)
                for position, entry in enumerate(batch, total)
                if not (held_out and held_out.repeated_by(entry.text))
            ]
            writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))
            fields.update(name for entry in batch for name in entry.metadata)
            total += len(batch)
    (folder / "summary.json").write_bytes(orjson.dumps({"total": total, "fields": sorted(fields)}))


def _row(entry: Entry, position: int) -> dict[str, Any]:
    fields = {"label": entry.label, **entry.metadata}
    terms = [term for name, value in fields.items() for term in facets(name, value)]
    return {
        **entry._asdict(),
        "metadata": orjson.dumps(entry.metadata),
        "facets": terms,
        "position": position,
    }


class Documents:
    """Memory-mapped. A row is a document's number among those kept."""

    def __init__(self, folder: Path) -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(folder / "documents.arrow"))).read_all()
        self._positions = self._table["position"].to_numpy()
        summary = orjson.loads((folder / "summary.json").read_bytes())
        self.fields: list[str] = summary["fields"]
        self.dropped: int = summary["total"] - len(self)

    def __len__(self) -> int:
        return len(self._positions)

    def among_first(self, entries: int | None) -> int:
        """How many of the first `entries` were kept, or of all."""
        return len(self) if entries is None else int(np.searchsorted(self._positions, entries))

    def column(self, name: str, size: int) -> Iterator[list[Any]]:
        """A column's values, `size` at a time."""
        for start in range(0, len(self), size):
            yield self._table[name].slice(start, size).to_pylist()

    def matching(self, filters: Sequence[Sequence[str]]) -> NDArray[np.bool_]:
        """Which rows have one facet of each list."""
        column = self._table["facets"]
        mask = np.ones(len(self), bool)
        for wanted in filters:
            hits = pc.is_in(pc.list_flatten(column), pa.array(wanted, pa.string()))
            has = np.zeros(len(self), bool)
            has[pc.list_parent_indices(column).filter(hits).to_numpy()] = True
            mask &= has
        return mask

    def get(self, row: int) -> dict[str, Any]:
        found = {name: self._table[name][row].as_py() for name in Entry._fields}
        return {**found, "metadata": orjson.loads(found["metadata"])}
