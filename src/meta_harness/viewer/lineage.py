"""Lays the candidates out as rows of a tree."""

from collections import defaultdict
from operator import itemgetter
from typing import NamedTuple

from meta_harness.analysis.connection import Row


class Node(NamedTuple):
    """`joint` is how it meets its parent: `root`, `branch` from the lane before, or `trunk` from above."""

    row: Row
    lane: int
    joint: str
    has_children: bool


def tree(candidates: list[Row]) -> list[Node]:
    """Parents come before children. The child with the most descendants keeps its parent's lane."""
    rows = sorted(candidates, key=itemgetter("serial"))
    parents = _parents(rows)
    children: dict[str | None, list[Row]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    for row in rows:
        name = row["candidate"]
        children[parents[name]].append(row)
        while name is not None:
            sizes[name] += 1
            name = parents[name]

    def size(row: Row) -> int:
        return sizes[row["candidate"]]

    nodes = []
    waiting = [(row, 0, "root") for row in sorted(children[None], key=size, reverse=True)[::-1]]
    while waiting:
        row, lane, joint = waiting.pop()
        family = sorted(children[row["candidate"]], key=size)
        nodes.append(Node(row, lane, joint, bool(family)))
        waiting += [(child, lane, "trunk") for child in family[-1:]]
        waiting += [(child, lane + 1, "branch") for child in reversed(family[:-1])]
    return nodes


def _parents(rows: list[Row]) -> dict[str, str | None]:
    """Without parents that do not exist, and without a link that would close a circle."""
    parents: dict[str, str | None] = {row["candidate"]: None for row in rows}
    for row in rows:
        ancestor = parent = row["parent"] if row["parent"] in parents else None
        while ancestor is not None and ancestor != row["candidate"]:
            ancestor = parents[ancestor]
        if ancestor is None:
            parents[row["candidate"]] = parent
    return parents
