"""Registers candidates: a commit and a row each."""

import time
from collections.abc import Sequence
from dataclasses import asdict

from meta_harness.analysis.session import Analysis
from meta_harness.records import Candidate
from meta_harness.store.history import commit_candidate
from meta_harness.store.layout import Layout
from meta_harness.store.tables import Store, microseconds


def register(layout: Layout, analysis: Analysis, entries: Sequence[tuple[Candidate, str | None]]) -> None:
    """Stores candidates, each with the reason for its rejection if any: all or none. Needs the lock."""
    if not entries:
        return
    known = analysis.rows('select serial, candidate, version, "commit" from versions order by serial')
    commits = {row["candidate"]: row["commit"] for row in known}
    commits |= {f"{row['candidate']}@{row['version']}": row["commit"] for row in known}
    first = known[-1]["serial"] + 1 if known else 1
    rows = []
    for serial, (candidate, rejection) in enumerate(entries, first):
        base = commits.get(candidate.name) or commits.get(candidate.parent)
        commits[candidate.name] = commit_candidate(layout.history, candidate, serial, base, rejection)
        rows.append(
            {
                **asdict(candidate),
                "candidate": candidate.name,
                "version": candidate.version,
                "serial": serial,
                "rejection": rejection,
                "commit": commits[candidate.name],
                "created_at": microseconds(time.time()),
            }
        )
    Store(layout.store).append("candidates", rows, name=f"{first:06}")
