"""The proposer's `imported/`: the imported trajectories that touch no sealed split, and an index of them."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from meta_harness.analysis.connection import Row
from meta_harness.core.media import names_in
from meta_harness.evaluation.results import Results
from meta_harness.evaluation.seen import remember
from meta_harness.harness.labels import fold
from meta_harness.inputs.atif.credentials import Credentials
from meta_harness.inputs.traces.conversation import ATTACHMENT, parsed
from meta_harness.proposer.folder.cache import FileCache, remove
from meta_harness.proposer.folder.parquet import batches
from meta_harness.records import OPEN_SPLITS, Sample, digest

IMPORTED = "imported"
_FORMAT = 4
"""Raise it when the filter becomes stricter, so that files written under the old one are replaced."""
_CHANGING = ("import_id", "outcome", "score", "target", "steps")
_INDEX = "index.jsonl"
_BATCH_STEPS = 10_000
_INDEXED_CHARS = 300
# Shorter texts occur by chance.
_QUOTED_FROM = 12
_PIECE = 50
_ESCAPE = re.compile(r"\\+(?:(u[0-9a-fA-F]{4})|[bfnrt])?")
_SIGNS = re.compile(r"[\W_]+")
_ID_DIGEST = re.compile(r"-[0-9a-f]{12}$")


def write_imported(results: Results, root: Path, files: FileCache) -> list[Row]:
    """Returns the rows of the index, failures first. The splits may change, so each rendering checks them."""
    folder = root / IMPORTED
    rows = results.analysis.named("folder_imports") if results.task.config.proposer.sees_traces else []
    if not rows:
        remove(folder)
        return []
    key = digest(_FORMAT, results.task.scope.sealed_id, [[row[name] for name in _CHANGING] for row in rows])
    files.ensure(folder, key, lambda target: _write(results, rows, target))
    return [json.loads(line) for line in (folder / _INDEX).read_bytes().splitlines()]


def _write(results: Results, rows: list[Row], folder: Path) -> None:
    sealed = SealedSamples(
        s for data in results.task.datasets.values() for split in data.splits.values() for s in split
    )
    mask = Credentials(os.environ).mask
    folder.mkdir()
    index, inputs = [], []
    for batch in batches(rows, itemgetter("steps"), _BATCH_STEPS):
        found = results.analysis.named("folder_imported_steps", ids=[row["import_id"] for row in batch])
        steps = {key: list(group) for key, group in groupby(found, itemgetter("import_id"))}
        whole = [(row, steps.get(row["import_id"], [])) for row in batch]
        shown = [mask([row, *map(_step, own)]) for row, own in whole]
        # A sample that was made from a trace has its credentials masked, so only the masked trace quotes it.
        masked = [(row, lines) for row, *lines in shown]
        for (row, lines), *touched in zip(masked, sealed.touched(whole), sealed.touched(masked), strict=True):
            if not any(touched):
                (folder / f"{row['import_id']}.jsonl").write_bytes(b"".join(map(_line, [row, *lines])))
                inputs.append(row["input"])
                index.append(
                    row | {name: row[name] and row[name][:_INDEXED_CHARS] for name in ("input", "error")}
                )
    remember(results.layout, filter(None, inputs))
    (folder / _INDEX).write_bytes(b"".join(map(_line, index)))


def _step(step: Row) -> Row:
    nested = {name: json.loads(step[name] or "null") for name in ("tool_calls", "observation")}
    return step | nested | {"import_id": None}


def _line(row: Row) -> bytes:
    shown = {name: value for name, value in row.items() if value is not None}
    return json.dumps(shown, ensure_ascii=False).encode() + b"\n"


class SealedSamples:
    """Finds the trajectories that touch a split which a proposer may not see. In doubt, it says they do."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        samples = list(samples)
        held_out = [sample for sample in samples if sample.split not in OPEN_SPLITS]
        self._inputs = {_bare(sample.input) for sample in held_out}
        self._long = [text for text in self._inputs if len(text) >= _QUOTED_FROM]
        fields = {_bare(field) for sample in held_out for field in _fields(sample.input)}
        shown = (sample.input for sample in samples if sample.split in OPEN_SPLITS)
        self._long += _distinctive_pieces(self._inputs, fields, shown)
        self._has_files = any(names_in(sample.input) for sample in held_out)
        self._tasks = {_task(sample.sample_id) for sample in held_out}

    def touched(self, trajectories: list[tuple[Row, list[Row]]]) -> list[bool]:
        """For each row of `imports` with its steps: whether it names a sealed task or quotes from one."""
        import polars as pl

        texts = [
            " ".join(
                _bare(value) for each in (row, *steps) for value in each.values() if isinstance(value, str)
            )
            for row, steps in trajectories
        ]
        quoted = pl.Series(texts, dtype=pl.String).str.contains_any(self._long) if self._long else None
        return [
            (quoted is not None and quoted[place]) or self._names(row) or self._asks(row, steps)
            for place, (row, steps) in enumerate(trajectories)
        ]

    def _names(self, row: Row) -> bool:
        if row.get("split") not in (None, *OPEN_SPLITS):
            return True
        return row.get("task") is not None and _task(row["task"].rpartition("/")[2]) in self._tasks

    def _asks(self, row: Row, steps: list[Row]) -> bool:
        """A short input counts where it is a user's message, a line of it, or a line's end after a colon."""
        messages = [step["message"] for step in steps if step["source"] == "user"]
        if self._has_files and any(map(ATTACHMENT.search, messages)):
            return True  # The file is not kept, so it may be a sealed one.
        messages += [text for asked in [row.get("input")] if asked for text in (asked, *_fields(asked))]
        lines = [line for message in messages for line in (message, *message.splitlines())]
        pieces = (
            piece for line in lines for piece in (line, line.partition(":")[2], line.rpartition(":")[2])
        )
        return any(_bare(piece) in self._inputs for piece in pieces if piece.strip())


def _fields(text: str) -> Iterator[str]:
    """The cells of an input with several columns, which an app's prompt may hold apart and in any order."""
    if isinstance(value := parsed(text), str):
        yield from (line.partition(": ")[2] for line in text.splitlines() if "\n" in text)
        return
    values = [value]
    while values:
        if isinstance(value := values.pop(), str):
            yield value
        elif isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value


def _distinctive_pieces(sealed: Iterable[str], fields: Iterable[str], shown: Iterable[str]) -> list[str]:
    """Fixed-length pieces and fields of sealed inputs, less those that also occur in an input which is shown.

    They find partial quotations: any one of twice that length contains a whole piece.
    """
    import polars as pl

    pieces = {text[at : at + _PIECE] for text in sealed for at in range(0, len(text) - _PIECE + 1, _PIECE)}
    pieces |= {field for field in fields if len(field) >= _QUOTED_FROM}
    if pieces:
        texts = pl.Series([_bare(text) for text in shown], dtype=pl.String)
        pieces -= set(texts.str.extract_many(list(pieces), overlapping=True).explode())
    return list(pieces)


def _bare(text: str) -> str:
    """Only letters and digits, folded, so that no spacing, quoting or escaping as JSON hides a match."""
    plain = _ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)) if match[1] else "", text)
    joined = plain.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "ignore")
    return _SIGNS.sub("", fold(joined)) or "".join(joined.split())


def _task(name: str) -> str:
    """A terminal sample's id is its task's name, simplified and cut, and then a digest."""
    return re.sub(r"[^a-z0-9-]+", "_", _ID_DIGEST.sub("", name).lower())[:60]
