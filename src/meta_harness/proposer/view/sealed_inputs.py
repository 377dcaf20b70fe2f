"""Tells which imported trajectories touch a sealed split. In doubt, it says that they do."""

import re
from collections.abc import Iterable

import polars as pl

from meta_harness.analysis.connection import Row
from meta_harness.core.text import fold
from meta_harness.records import OPEN_SPLITS, Sample

# Shorter texts occur by chance.
_QUOTED_FROM = 12
_PIECE = 50
_ESCAPE = re.compile(r"\\+(?:(u[0-9a-fA-F]{4})|[bfnrt])?")
_SIGNS = re.compile(r"[\W_]+")
_ID_DIGEST = re.compile(r"-[0-9a-f]{12}$")


class Sealed:
    """The samples of the splits that a proposer may not see."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        samples = list(samples)
        held = [sample for sample in samples if sample.split not in OPEN_SPLITS]
        self._inputs = {_bare(sample.input) for sample in held}
        self._long = [text for text in self._inputs if len(text) >= _QUOTED_FROM]
        self._long += _own_pieces(self._inputs, (s.input for s in samples if s.split in OPEN_SPLITS))
        self._tasks = {_task(sample.sample_id) for sample in held}

    def touched(self, trajectories: list[tuple[Row, list[Row]]]) -> list[bool]:
        """For each row of `imports` with its steps: whether it names a sealed task or quotes from one."""
        texts = [
            " ".join(
                _bare(value) for each in (row, *steps) for value in each.values() if isinstance(value, str)
            )
            for row, steps in trajectories
        ]
        quoted = pl.Series(texts, dtype=pl.String).str.contains_any(self._long) if self._long else None
        return [
            (quoted is not None and quoted[place]) or self._names(row) or self._asks(steps)
            for place, (row, steps) in enumerate(trajectories)
        ]

    def _names(self, row: Row) -> bool:
        if row["split"] not in (None, *OPEN_SPLITS):
            return True
        return row["task"] is not None and _task(row["task"].rpartition("/")[2]) in self._tasks

    def _asks(self, steps: list[Row]) -> bool:
        """A short input counts where it is a user's message, a line of it, or a line's end after a colon."""
        messages = [step["message"] for step in steps if step["source"] == "user"]
        lines = [line for message in messages for line in (message, *message.splitlines())]
        pieces = (
            piece for line in lines for piece in (line, line.partition(":")[2], line.rpartition(":")[2])
        )
        return any(_bare(piece) in self._inputs for piece in pieces if piece.strip())


def _own_pieces(sealed: Iterable[str], shown: Iterable[str]) -> list[str]:
    """Any quotation of twice a piece's length holds one. Those that open inputs have too are left out."""
    pieces = {text[at : at + _PIECE] for text in sealed for at in range(0, len(text) - _PIECE + 1, _PIECE)}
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
