"""What travels, by its path in a manifest. Nothing else is sent, and nothing else is taken."""

import re
from enum import Enum
from pathlib import Path

from meta_harness.errors import InputError
from meta_harness.records import check_path
from meta_harness.store.layout import Layout
from meta_harness.store.schema import SCHEMAS

TABLES, ROWS, REPLIES, STORE = "tables/", "rows/", "replies/", "store/"
"""Parquet files; the digests of each one's rows; batches of cached replies; and the rest of `store/`."""
FILES, OUTSIDE, GONE = "files/", "outside/", "gone/"
"""The user's files, inside and outside the workspace; and an empty mark for each that the user deleted."""
FOLDERS = "folders/"
"""Before the path of an empty folder of the user's, which is a part of a terminal task's identity."""
BLOBS, HISTORY, FROZEN, LIVE = "store/blobs/", "store/history.git/", "store/frozen/", "store/live.json"

STORE_PATTERNS = (
    "batches/*.json",
    "blobs/??/*",
    "history.git/HEAD",
    "history.git/packed-refs",
    "history.git/objects/??/*",
    "history.git/objects/pack/pack-*",
    "history.git/refs/heads/*",
    "environments/*.txt",
    "references/*.json",
    "proposers/*/store/iteration.json",
    "proposers/*/store/proposer.checkpoint",
    "proposer.checkpoint",
    "schedule-*.json",
    *(f"{name}.json" for name in ("iteration", "merge", "lab", "live", "joined", "sources", "seen")),
    *(f"{name}.json" for name in ("seen-data", "images", "machine", "refused-tasks")),
)
"""Beside the releases' copies in `frozen/`."""
_IN_STORE = re.compile(
    "|".join(
        re.escape(pattern).replace(r"\*", r"[^/]*(?<!\.lock)(?<!\.tmp)").replace(r"\?", "[0-9a-f]")
        for pattern in STORE_PATTERNS
    )
    + "|frozen/(?!draft/).+"
)
_DIGEST = re.compile("[0-9a-f]{64}")


class Part(Enum):
    """How much of a workspace to move."""

    ALL = "all"
    STORE = "store"
    """Without the user's files."""
    CACHE = "cache"
    """SharedReplies, what was paid, and the versions installed for an app."""

    def has(self, path: str) -> bool:
        if self is Part.CACHE:
            return path.startswith((REPLIES, "tables/charges/", "tables/erasures/", "store/environments/"))
        return self is Part.ALL or not path.startswith((FILES, OUTSIDE, GONE, FOLDERS))


def travels(path: str) -> bool:
    try:
        check_path(path)
    except InputError:
        return False
    kind, _, rest = path.partition("/")
    if path.startswith(TABLES):
        table, _, name = rest.partition("/")
        return table in SCHEMAS and "/" not in name and name.endswith(".parquet")
    if path.startswith((ROWS, REPLIES)):
        return bool(_DIGEST.fullmatch(rest))
    if path.startswith(FOLDERS):
        return rest.startswith((FILES, OUTSIDE)) and travels(rest)
    if path.startswith((FILES, GONE)):
        layout = Layout(Path())
        ours = (layout.store.name, layout.view.name, layout.catalog.name)
        return bool(rest) and rest.partition("/")[0].casefold() not in ours
    return path.startswith(OUTSIDE) or (kind == "store" and bool(_IN_STORE.fullmatch(rest)))


def is_immutable(path: str) -> bool:
    return path.startswith((BLOBS, f"{HISTORY}objects/"))


def table_of(path: str) -> str:
    return path.split("/")[1]


def place(layout: Layout, path: str) -> Path:
    """Where a pull puts anything but a table's file and replies."""
    kind, _, rest = path.partition("/")
    folders = {STORE: layout.store, FILES: layout.root, OUTSIDE: layout.outside, ROWS: layout.remote / "rows"}
    return folders[f"{kind}/"] / rest
