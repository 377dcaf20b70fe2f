"""What superseded trials leave behind: their traces, their replies, and old generations of the tables."""

import pyarrow as pa
import pyarrow.compute as pc

from meta_harness.analysis.connection import Analysis
from meta_harness.pruning.plan import Freed, Removal, size_of
from meta_harness.records import OPEN_SPLITS
from meta_harness.store.compaction import Edit, bytes_saved, chosen_rows, rewrite_tables
from meta_harness.store.generations import Generations, unless_in_use
from meta_harness.store.layout import Layout
from meta_harness.store.ledger import User
from meta_harness.store.releases import LiveState
from meta_harness.store.reply_uses import UnneededReplies

_TRIALS = """
select trial_id from stored('trials')
semi join (select unnest($candidate) as candidate, unnest($version) as version, unnest($setup) as setup)
    using (candidate, version, setup)
where split in $splits
"""


class SupersededTrials:
    """The train and search trials that were superseded before `since`. Verdicts rest on all others."""

    def __init__(self, layout: Layout, analysis: Analysis, since: float) -> None:
        self._layout, self._since = layout, since
        stack = LiveState.read(layout).stack
        rows = analysis.named(
            "prune_evaluations",
            since=since,
            releases=[f"{release.version} {setup}" for release in stack for setup in release.setups.values()],
            pending=[row["candidate"] for row in analysis.named("pending")],
        )
        self._released = {release.candidate for release in stack}
        self._scored = {(row["candidate"], row["setup"]) for row in rows}
        self._kept = {(row["candidate"], row["setup"]) for row in rows if not row["is_expired"]}
        self._ids = pa.array([], pa.int64())
        if expired := [row for row in rows if row["is_expired"]]:
            keys = {key: [row[key] for row in expired] for key in ("candidate", "version", "setup")}
            found = analysis.connection.sql(_TRIALS, params={**keys, "splits": list(OPEN_SPLITS)})
            self._ids = found.to_arrow_table()["trial_id"].combine_chunks()

    def traces(self) -> Removal:
        generations, ids = Generations(self._layout.store), self._ids
        edit = Edit(lambda steps: pc.is_in(steps["trial_id"], ids), ["trial_id"])
        left = [rows["trial_id"] for rows in chosen_rows(generations, "steps", edit)] if len(ids) else []
        if not left:
            return Removal(Freed("traces", 0, 0), lambda: None)
        # From here on `edit` looks only for the trials that still have steps, which are far fewer.
        ids = pc.unique(pa.chunked_array([chunk for column in left for chunk in column.chunks]))
        freed = Freed("traces", len(ids), bytes_saved(generations, "steps", edit))
        return Removal(freed, lambda: rewrite_tables(generations, {"steps": edit}))

    def replies(self) -> Removal:
        unneeded = UnneededReplies(self._layout.ledger, self._since, self._needs_its_replies)
        return Removal(Freed("cached replies", unneeded.count, unneeded.bytes), unneeded.remove)

    def _needs_its_replies(self, user: User) -> bool:
        split, key = user.split or "", (user.candidate, user.setup)
        # Asking the model again about a sealed sample would give the candidate a second try.
        if split == "test" or split.startswith("ood:"):
            return True
        # After an upgrade, a served release learns under a setup that has no trials.
        is_served = split == "train" and user.candidate in self._released and key not in self._scored
        return is_served or (split in OPEN_SPLITS and key in self._kept)


def old_generations(generations: Generations) -> Removal:
    """Those that no command has open."""
    *older, current = generations.all()
    unused = []
    for generation in older:
        with unless_in_use(generation) as is_free:
            unused += [generation] * is_free
    size = size_of(unused, without={current, *older} - {*unused})
    return Removal(Freed("old tables", len(unused), size), lambda: generations.retire(grace_s=0))
