"""A candidate's `trajectory/`: for each sample, JSON Lines with a step a line.

A trial's first line also says how it ended.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import orjson
import pyarrow.compute as pc
import pyarrow.parquet as pq

from meta_harness.records import Sample

_ENDING = ("status", "score", "target", "prediction", "error", "error_site", "feedback")
_STEP = ("step", "kind", "input", "thinking", "output", "detail", "input_tokens", "output_tokens")
_COLUMNS = ("dataset", "repeat", *_STEP, "sample_id")
_JSON_OUTPUT = ("retrieve", "parse_output")
_NO_STEP = (0, "result", *[None] * (len(_STEP) - 2))

Values = Sequence[Any]


class RowFile:
    """A table's file, whose footer is read once for all the candidates that share it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as binary:
            self._footer = footer = pq.read_metadata(binary)
        at = footer.schema.names.index("candidate")
        self._ranges = [
            footer.row_group(number).column(at).statistics for number in range(footer.num_row_groups)
        ]

    def rows(self, candidate: str, columns: Sequence[str]) -> Iterator[Values]:
        with self._path.open("rb") as binary, pq.ParquetFile(binary, metadata=self._footer) as file:
            for number, known in enumerate(self._ranges):
                if known.min <= candidate <= known.max:
                    group = file.read_row_group(number, ["candidate", *columns], use_threads=False)
                    group = group.filter(pc.equal(group["candidate"], candidate))
                    yield from zip(*(group[name].to_pylist() for name in columns), strict=True)


def write_trajectories(
    candidate: str, steps: RowFile, trials: RowFile, samples: Mapping[str, Sample], folder: Path
) -> None:
    """A sample's steps are held until its last comes."""
    endings: dict[str, dict[int, Values]] = defaultdict(dict)
    for sample_id, repeat, *ending in trials.rows(candidate, ("sample_id", "repeat", *_ENDING)):
        endings[sample_id][repeat] = ending

    def write(sample_id: str, rows: list[Values]) -> None:
        ended, data = endings.pop(sample_id, {}), bytearray()
        attempts = defaultdict(list)
        for row in rows:
            attempts[row[1]].append(row[2:-1])
        for repeat in sorted({*attempts, *ended}):
            trial = None
            if repeat in ended:
                pairs = zip(_ENDING, ended[repeat], strict=True)
                trial = {name: value for name, value in pairs if value is not None}
                trial["input"] = samples[sample_id].input
            data += b"".join(_lines(repeat, trial, attempts.get(repeat) or [_NO_STEP]))
        with open(f"{folder}/{sample_id}.jsonl", "wb") as file:
            file.write(data)

    folder.mkdir()
    sizes = Counter(sample_id for (sample_id,) in steps.rows(candidate, ["sample_id"]))
    held: dict[str, list[Values]] = defaultdict(list)
    for sample_id, run in groupby(steps.rows(candidate, _COLUMNS), itemgetter(-1)):
        held[sample_id] += run
        if len(held[sample_id]) == sizes[sample_id]:
            # `learn` comes once for each dataset.
            write(sample_id, sorted(held.pop(sample_id), key=itemgetter(0, 1, 2)))
    for sample_id in list(endings):
        write(sample_id, [])


def _lines(repeat: int, trial: dict[str, Any] | None, steps: list[Values]) -> Iterator[bytes]:
    earlier = None
    for step, kind, given, thinking, output, detail, input_tokens, output_tokens in steps:
        line = {"step": step, "kind": kind}
        if repeat:
            line["repeat"] = repeat
        if trial and not step:
            line["trial"] = trial
        if given is not None:
            line["input"] = given
        if kind == "model":
            # A conversation is sent whole with each call, so showing each in full would grow with its square.
            if earlier and given and given.startswith(earlier):
                line["input"] = f"[…{given[len(earlier) - 1 :]}"
            earlier = f"{given[:-1]}," if given and given.startswith('[{"role"') else None
        if thinking is not None:
            line["thinking"] = thinking
        if (
            output is not None
            and (value := _json(output, output) if kind in _JSON_OUTPUT else output) is not None
        ):
            line["output"] = value
        if detail and (value := _json(detail, None)) is not None:
            line["detail"] = value
        if input_tokens:
            line["input_tokens"] = input_tokens
        if output_tokens:
            line["output_tokens"] = output_tokens
        yield orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)


def _json(text: str, otherwise: str | None) -> Any:
    """The value that the text holds, without the nulls of its objects. Any other is kept as written."""
    with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError, RecursionError):
        value = orjson.loads(text)
        if "null" in text or "\n" in text or "\r" in text:
            return None if value is None else orjson.Fragment(orjson.dumps(_without_nulls(value)))
        return orjson.Fragment(text)
    return otherwise


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(each) for key, each in value.items() if each is not None}
