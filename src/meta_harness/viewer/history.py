"""The pages about what happened: runs, iterations, sealed tests and releases."""

from datetime import UTC, datetime

from meta_harness.analysis.connection import Row
from meta_harness.analysis.lookup import NotFoundError, trees_by_version
from meta_harness.store.releases import LiveState
from meta_harness.viewer import source
from meta_harness.viewer.paging import Paging, Query, required, whole_number
from meta_harness.viewer.reader import Reader
from meta_harness.viewer.rendering import Context

_STEPS = 40
_ROWS = 15


def history(reader: Reader, query: Query) -> Context:
    lists = {
        "runs": reader.analysis.rows("from runs"),
        "iterations": reader.iterations,
        "verdicts": verdicts(reader),
        "releases": releases(reader),
        "scopes": reader.named("viewer_scopes"),
    }
    pagings = {name: Paging(query, name, 5 if name == "scopes" else _ROWS) for name in lists}
    shown = {name: pagings[name].cut(rows) for name, rows in lists.items()}
    scopes = [row | {"earlier": reader.find_earlier(row["scope"])} for row in shown["scopes"]]
    return {**shown, "title": "History", "pagings": pagings, "scopes": scopes}


def iteration(reader: Reader, query: Query) -> Context:
    required(query, "number")
    number, analysis = whole_number(query, "number", 1), reader.analysis
    numbers = {each["iteration"]: each for each in reader.iterations}
    if number not in numbers:
        raise NotFoundError(f"There is no iteration {number}.")
    steps = analysis.rows("from proposer_steps where iteration = ?", [number])
    said = [step for step in steps if step["kind"] != "model" and (step["input"] or step["output"])]
    paging, reads = Paging(query, size=_STEPS), Paging(query, "read", size=50)
    return {
        "title": f"Iteration {number}",
        "number": number,
        "neighbours": [each for each in (number - 1, number + 1) if each in numbers],
        "row": numbers[number],
        "proposals": [each for each in reader.candidates if each["iteration"] == number],
        "spend": analysis.named("viewer_spend", iteration=number),
        "read": reads.cut(analysis.named("viewer_reads", iteration=number)),
        "read_paging": reads,
        "steps": paging.cut(said),
        "paging": paging,
    }


def release(reader: Reader, query: Query) -> Context:
    """The files that were released, whatever their candidate's name means now. By default, the live ones."""
    rows = releases(reader)
    if "number" in query:
        number = whole_number(query, "number", 1)
        rows = (
            [row for row in rows if row["serial"] <= number]
            if any(row["serial"] == number for row in rows)
            else []
        )
    if not rows:
        raise NotFoundError("There is no such release. `meta-harness promote NAME` makes one.")
    row, replaced = rows[0], next(iter(rows[1:]), None)
    tree_of = trees_by_version(reader.analysis, reader.workspace.for_reading().layout)
    checks = Paging(query, "checks", _ROWS)
    checked = 'from release_checks where release_id = ? order by "at" desc'
    return {
        "title": "Live release" if row["is_live"] else "Earlier release",
        "row": row,
        "replaced": replaced,
        "files": source.Files(
            tree_of(row["version"]), tree_of(replaced["version"]) if replaced else None, query
        ),
        "checks": checks.cut(reader.analysis.rows(checked, [row["release_id"]])),
        "check_paging": checks,
    }


def releases(reader: Reader) -> list[Row]:
    """The rows of `viewer_releases`, the live one first."""
    rows = reader.named("viewer_releases", "releases", "release_checks", "candidates")
    event = LiveState.read(reader.workspace.layout).event
    if not event or (rows and rows[0]["serial"] >= event["serial"]):
        return rows
    # A crash came between the switch and its row.
    at = datetime.fromtimestamp(event["at"] / 1e6, UTC)
    is_edited = reader.version(event["candidate"])["version"] != event["version"]
    switch = {"verdict": None, **event, "at": at, "is_live": True, "is_edited": is_edited, "last_check": None}
    return [switch, *(row | {"is_live": False} for row in rows)]


def verdicts(reader: Reader) -> list[Row]:
    """The rows of `viewer_verdicts`. A look with no challenger is current if its incumbent has a score."""
    rows = reader.named("viewer_verdicts", "looks", "verdicts", "verdict_costs", "candidates")
    alone = sorted({row["candidate"] for row in rows if row["incumbent"] is None})
    scored = reader.named("viewer_test_scores", candidates=alone) if alone else []
    scores = {row["candidate"]: row["score"] for row in scored}

    def completed(row: Row) -> Row:
        if row["incumbent"] is not None:
            return row
        # Only its newest such look can be the one that gave the score.
        score = scores.pop(row["candidate"], None)
        return row | {"score": score, "is_current": score is not None}

    rows = list(map(completed, rows))
    if reader.earlier and reader.earlier.scope.parts:
        # The others may be later ones.
        return [row for row in rows if row["is_in_scope"] or row["is_current"]]
    return rows
