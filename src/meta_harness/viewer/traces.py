"""The page of a trace, alone or step by step beside another of the same sample."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from operator import itemgetter

from meta_harness.analysis.connection import Row
from meta_harness.analysis.lookup import NotFoundError
from meta_harness.viewer.marks import Piece, differences, folded
from meta_harness.viewer.paging import Paging, Query, required, whole_number
from meta_harness.viewer.parts import fields, parts
from meta_harness.viewer.reader import Reader
from meta_harness.viewer.rendering import Context

_STEPS = 40
_MOST_PAIRS = 100_000
_ALONE = "-"
_content = itemgetter("kind", "input", "thinking", "output")
# Keys of a step's detail that differ between any two runs.
_INCIDENTAL = ("started_at", "attempt", "identity")


@dataclass(frozen=True)
class Pair:
    """A step of each trial, or of one where the other has no counterpart."""

    own: Row | None
    other: Row | None

    @property
    def is_same(self) -> bool:
        return bool(
            self.own and self.other and _content(self.own) == _content(self.other) and not self.details_differ
        )

    @property
    def details_differ(self) -> bool:
        return bool(self.own and self.other and _facts(self.own) != _facts(self.other))


def _facts(step: Row) -> object:
    detail = fields(step["detail"])
    return (
        {key: value for key, value in detail.items() if key not in _INCIDENTAL} if detail else step["detail"]
    )


def trajectory(reader: Reader, query: Query) -> Row:
    """What `/api/trace` returns."""
    sample = query.get("sample") or None
    return reader.trajectory(required(query, "candidate"), sample, whole_number(query, "repeat", 0))


def trace(reader: Reader, query: Query) -> Context:
    """Beside `other`, which is by default the parent, and `-` for none."""
    trial, paging = trajectory(reader, query), Paging(query, size=_STEPS)
    name, sample = query["candidate"], trial["sample_id"]
    attempts: dict[str, list[Row]] = {}
    for row in reader.analysis.named("viewer_attempts", sample=sample):
        attempts.setdefault(row["candidate"], []).append(row)
    parent = _parent(reader, trial["candidate"])
    wanted = query.get("other") or parent or _ALONE
    repeat = whole_number(query, "other_repeat", 0) if query.get("other_repeat") else None
    other = None
    if wanted != _ALONE:
        reader.version(wanted.partition("@")[0])
        if repeat is None:
            # Beside itself, a trial is compared with another repeat.
            repeat = int(not trial["repeat"]) if wanted == name else trial["repeat"]
        with suppress(NotFoundError):
            other = reader.trajectory(wanted, sample, repeat)
    pairs = align(trial["steps"], other["steps"] if other else [])
    differing = [number for number, pair in enumerate(pairs) if other and not pair.is_same]
    return {
        "title": f"{trial['candidate']} on {sample}",
        "asked": query,
        "trial": trial,
        "other": other,
        "name": name,
        "wanted": wanted,
        "parent": parent,
        "attempts": attempts,
        "pairs": paging.cut(pairs),
        "paging": paging,
        "differing": differing,
        "marked": marked,
        "folded": folded,
    }


def _parent(reader: Reader, name: str) -> str | None:
    """The version that the candidate was made from."""
    serial = reader.version(name)["serial"]
    rows = reader.analysis.rows("select parent_ref from parents where serial = ?", [serial])
    return rows[0]["parent_ref"] if rows else None


def align(steps: list[Row], others: list[Row]) -> list[Pair]:
    """Pairs equal steps first, and between those the steps of one kind. Both trials keep their order."""
    return _aligned(steps, others, [_content, itemgetter("kind", "input"), itemgetter("kind")])


def _aligned(steps: list[Row], others: list[Row], keys: Sequence[Callable[[Row], Hashable]]) -> list[Pair]:
    """Pairs the steps that agree on the first key, and tries the next keys on those between them."""
    if not (keys and steps and others):
        return [*(Pair(step, None) for step in steps), *(Pair(None, step) for step in others)]
    is_long = len(steps) * len(others) > _MOST_PAIRS
    if is_long and len(keys) == 1:
        half, other_half = len(steps) // 2, len(others) // 2
        return _aligned(steps[:half], others[:other_half], keys) + _aligned(
            steps[half:], others[other_half:], keys
        )
    # `autojunk` saves time by ignoring common keys. It never gets the last key, where all are common.
    matcher = SequenceMatcher(None, list(map(keys[0], steps)), list(map(keys[0], others)), autojunk=is_long)
    pairs: list[Pair] = []
    for tag, start, end, other_start, other_end in matcher.get_opcodes():
        run, other_run = steps[start:end], others[other_start:other_end]
        pairs += map(Pair, run, other_run) if tag == "equal" else _aligned(run, other_run, keys[1:])
    return pairs


def marked(text: str | None, other: str | None) -> list[tuple[list[Piece], list[Piece]]]:
    """The label and the text of each part of a step's text, with what the other step's text lacks marked."""
    own, theirs = ([each for part in parts(whole) for each in part] for whole in (text, other))
    pieces = differences(own, theirs)
    return list(zip(pieces[::2], pieces[1::2], strict=True))
