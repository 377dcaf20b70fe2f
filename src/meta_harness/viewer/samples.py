"""The pages about samples: all against all candidates, those with some words, and one with every attempt."""

import re
from itertools import groupby
from operator import itemgetter

from meta_harness.analysis.connection import Row
from meta_harness.analysis.lookup import NotFoundError
from meta_harness.errors import InputError
from meta_harness.viewer.marks import excerpt
from meta_harness.viewer.paging import Paging, Query, required
from meta_harness.viewer.reader import Reader
from meta_harness.viewer.rendering import Context

MAX_SEARCH_CHARS = 1000
_MAX_WORDS = 20
_FILTERS = ("all", "disputed", "unsolved")
_COLUMNS = 25


def grid(reader: Reader, query: Query) -> Context:
    """With `q`, the samples that have all its words."""
    show, paging, words = query.get("show", "all"), Paging(query), _words(query.get("q", ""))
    if show not in _FILTERS:
        raise InputError(f"`show` must be one of {', '.join(_FILTERS)}.")
    page = {"show": show, "size": paging.size, "skip": paging.skip}
    context: Context = {"title": "Samples", "asked": query, "words": words, "show": show, "filters": _FILTERS}
    if words:
        rows = reader.analysis.named("viewer_find", words=words, **page)
        context |= {"title": f"Samples with {' '.join(words)}", "excerpt": excerpt}
    else:
        rows, across = reader.analysis.named("viewer_grid", **page), Paging(query, "columns", _COLUMNS)
        tried = set(rows[0]["tried"]) if rows else set()
        columns = [row for row in reader.candidates if row["candidate"] in tried]
        context |= {"columns": across.cut(columns) if rows else [], "across": across}
    return context | {
        "rows": rows,
        "paging": paging.of(rows[0]["total"] if rows else 0),
        "chars": MAX_SEARCH_CHARS,
    }


def _words(text: str) -> list[str]:
    """Words in double quotes count as one."""
    if len(text) > MAX_SEARCH_CHARS:
        raise InputError(f"Search for at most {MAX_SEARCH_CHARS:,} characters.")
    found = [
        " ".join((phrase or word).split()) for phrase, word in re.findall(r'"([^"]*)"(?!\S)|(\S+)', text)
    ]
    # Each word costs a pass over the texts. Of a pasted paragraph, the longest tell enough.
    distinct = list(dict.fromkeys(filter(None, found)))
    return distinct if len(distinct) <= _MAX_WORDS else sorted(distinct, key=len)[-_MAX_WORDS:]


def sample(reader: Reader, query: Query) -> Context:
    row, paging = _find_sample(reader, required(query, "id")), Paging(query)
    trials = reader.analysis.named("viewer_attempts", sample=row["sample_id"])
    attempts = {name: list(each) for name, each in groupby(trials, itemgetter("candidate"))}
    tried = [
        each | {"attempts": attempts[name]}
        for each in reader.candidates
        if (name := each["candidate"]) in attempts
    ]
    answers = Paging(query, "answers", 5)
    return {
        "title": f"Sample {row['sample_id']}",
        "row": row,
        "trials": len(trials),
        "right": sum(trial["score"] >= 1 for trial in trials),
        "tried": paging.cut(tried),
        "paging": paging,
        "answers": answers.cut(_answers(trials)),
        "answers_paging": answers,
        "untried": len(reader.candidates) - len(tried),
    }


def _find_sample(reader: Reader, start: str) -> Row:
    """A sealed sample reads as one that does not exist."""
    rows = reader.analysis.rows(
        "select *, sample_id not in (select sample_id from scored_samples) as is_set_aside from samples "
        "where split in ('train', 'search') and starts_with(sample_id, ?) limit 2",
        [start],
    )
    if not rows:
        raise NotFoundError(
            "No train or search sample has that id. It may have been edited, removed or erased, "
            "and sealed splits are not served."
        )
    if len(rows) > 1:
        raise InputError(f"Several samples start with `{start}`. Give more of the id.")
    return rows[0]


def _answers(trials: list[Row]) -> list[Row]:
    """One trial for each answer that was given, with how many gave it. The commonest come first."""
    alike: dict[tuple[object, ...], list[Row]] = {}
    for trial in trials:
        alike.setdefault((trial["answer_key"], trial["status"], trial["score"]), []).append(trial)
    return [each[0] | {"n": len(each)} for each in sorted(alike.values(), key=len, reverse=True)]
