"""The pages about candidates: all of them, their lineage, and one alone."""

from meta_harness.analysis.connection import Row
from meta_harness.analysis.lookup import NotFoundError, parent_version, trees_by_version
from meta_harness.records import digest
from meta_harness.viewer import source
from meta_harness.viewer.history import releases, verdicts
from meta_harness.viewer.lineage import tree
from meta_harness.viewer.paging import Paging, Query, required
from meta_harness.viewer.reader import Reader
from meta_harness.viewer.rendering import Context


def candidates(reader: Reader, query: Query) -> Context:
    words = query.get("q", "").casefold().split()

    def matches(row: Row) -> bool:
        text = f"{row['candidate']} {row['hypothesis'] or ''} {row['status']} {row['origin']}".casefold()
        return all(word in text for word in words)

    ranked, others = Paging(query, size=50), Paging(query, "unranked")
    unranked = [row for row in reversed(reader.candidates) if row["rank"] is None]
    return {
        "title": "Candidates",
        "words": query.get("q", ""),
        "ranked": ranked.cut(list(filter(matches, ranked_rows(reader)))),
        "ranked_paging": ranked,
        "unranked": others.cut(list(filter(matches, unranked))),
        "unranked_paging": others,
    }


def lineage(reader: Reader, query: Query) -> Context:
    paging = Paging(query, size=100)
    return {"title": "Lineage", "nodes": paging.cut(tree(reader.candidates)), "paging": paging}


def candidate(reader: Reader, query: Query) -> Context:
    name = required(query, "name")
    version = reader.version(name)
    standings = {row["candidate"]: row for row in reader.candidates}
    if name not in standings:
        why = (
            "came after these results"
            if reader.earlier
            else "is only now being registered. Load the page again"
        )
        raise NotFoundError(f"{name} {why}.")
    row = standings[name]
    parent = standings.get(row["parent"])
    tree_of = trees_by_version(reader.analysis, reader.workspace.for_reading().layout)
    before = tree_of(parent_version(reader.analysis, version)) if parent else None
    release = next(iter(releases(reader.present)), None)
    children, looks = Paging(query, "children"), Paging(query, "verdicts", size=10)
    judged = [each for each in verdicts(reader) if name in (each["candidate"], each["incumbent"])]
    own = [each for each in judged if each["candidate"] == name and each["split"] == "test"]
    return _results(reader, row, query) | {
        "title": name,
        "row": row,
        "parent": parent,
        "release": release if release and release["candidate"] == name else None,
        "sealed": min(own, key=lambda each: (not each["is_current"], each["gain"] is None), default=None),
        "verdicts": looks.cut(judged),
        "verdict_paging": looks,
        "merges": reader.analysis.rows("from merges where serial = ?", [version["serial"]]),
        "children": children.cut([each for each in reader.candidates if each["parent"] == name]),
        "children_paging": children,
        "n": search_samples(reader),
        "files": source.Files(tree_of(version["version"]), before, query),
    }


def _results(reader: Reader, row: Row, query: Query) -> Context:
    analysis, name = reader.analysis, row["candidate"]
    tried = "select count(distinct sample_id) as n from trials where candidate = ? and split = 'search'"
    with reader.focus([row]):
        metrics = analysis.named("viewer_metrics", candidate=name, parent=row["parent_ref"])
        changed = analysis.named("viewer_flips", candidate=name)
        flips = {}
        for change in "fixed", "broke":
            paging = Paging(query, change)
            flips[change] = paging, paging.cut([each for each in changed if each["change"] == change])
        return _failures(reader, name, query) | {
            "tried": analysis.rows(tried, [name])[0]["n"],
            "metrics": [each for each in metrics if each["candidate"] == name and each["low"] is not None],
            "of_parent": {each["metric"]: each["value"] for each in metrics if each["candidate"] != name},
            "flips": flips,
        }


def _failures(reader: Reader, name: str, query: Query) -> Context:
    """Each example is an attempt that is itself in its group."""
    paging = Paging(query, "failures", size=20)
    groups = paging.cut(reader.analysis.rows("from failure_groups where candidate = ?", [name]))
    for group in groups:
        group["paging"] = Paging(query, f"group-{digest(group['cause'], group['signature'], length=6)}")
        group["shown"] = group["paging"].cut(list(zip(group["sample_ids"], group["repeats"], strict=True)))
    samples = [sample for group in groups for sample, _ in group["shown"]]
    rows = reader.analysis.named("viewer_failures", candidate=name, samples=samples)
    trials = {(row["sample_id"], row["repeat"]): row for row in rows}
    for group in groups:
        group["examples"] = [trials[key] for key in group["shown"]]
    return {"groups": groups, "group_paging": paging}


def ranked_rows(reader: Reader) -> list[Row]:
    """The leaderboard. With repeats, each row has `pass_k`."""
    rows = [row for row in reader.candidates if row["rank"] is not None]
    if reader.workspace.config.search.repeats == 1:
        return rows
    passes = {row["candidate"]: row["pass_k"] for row in reader.named("pass_all") if row["split"] == "search"}
    return [row | {"pass_k": passes.get(row["candidate"])} for row in rows]


def search_samples(reader: Reader) -> int:
    return int(
        reader.analysis.rows("select count(*) as n from scored_samples where split = 'search'")[0]["n"]
    )
