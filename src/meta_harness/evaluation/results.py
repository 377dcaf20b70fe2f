"""A task's stored results, for the workspace's one writer: SQL to read them, and ways to add to them."""

import secrets
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.analysis.lookup import find_candidate, require_accepted, stored_trees
from meta_harness.errors import InputError
from meta_harness.evaluation.sources import follow, hidden_paths, locate, read_harness, seed_paths
from meta_harness.evaluation.task import Task
from meta_harness.records import BASELINE, Candidate, Sample, Step, Tree
from meta_harness.store.history import Base, commit_candidate
from meta_harness.store.layout import Layout
from meta_harness.store.tables import Store, microseconds

Registration = tuple[Candidate, str | None]
"""A candidate, and the reason for its rejection if any."""

_FIELDS = ("parent", "hypothesis", "origin", "iteration", "predicate")
_BEST_REMEMBERED = 3
_MOST_REMEMBERED = 8


class Results:
    """`analysis` holds the views of this task."""

    def __init__(self, task: Task, layout: Layout, analysis: Analysis) -> None:
        self.task, self.layout, self.analysis = task, layout, analysis
        self.store = Store(layout.store)

    def candidate(self, name: str) -> Candidate:
        return self.as_candidate(find_candidate(self.analysis, name))

    def as_candidate(self, row: Row) -> Candidate:
        """From a row of `versions`."""
        tree = stored_trees(self.analysis, self.layout).get(row["version"], row["source"])
        return Candidate(row["candidate"], tree, **{field: row[field] for field in _FIELDS})

    def registered(self) -> dict[str, Row]:
        """The current version of each candidate, in order of registration."""
        rows = self.analysis.rows("from versions where is_current order by serial")
        return {row["candidate"]: row for row in rows}

    def scored_samples(self, split: str) -> list[Sample]:
        """The split without the samples that are set aside."""
        rows = self.analysis.rows("select sample_id from set_aside where split <> 'train'")
        left_out = {row["sample_id"] for row in rows}
        return [sample for sample in self.task.samples(split) if sample.sample_id not in left_out]

    def register(self, entries: Sequence[Registration]) -> None:
        register(self.layout, self.analysis, entries)

    def register_seeds(self) -> list[Candidate]:
        """Registers the configured seeds that are new or edited, and returns them all."""
        if self.task.config.app:
            return [self.candidate(BASELINE)]
        return self._register_files(list(seed_paths(self.task.domain).values()), "seed")

    def resolve(self, reference: str) -> Candidate:
        """A file or folder, which is registered; or the name of a candidate or of a bundled seed.

        Raises InputError for one that was dropped, unless its file has been edited since.
        """
        candidate = self._resolve(reference)
        if self.is_dropped(name := candidate.name):
            raise InputError(f"`{name}` was dropped. `drop {name} --undo` puts it back in the running.")
        return candidate

    def is_dropped(self, name: str) -> bool:
        """As of now: `drop` does not wait for the writer."""
        return bool(self.analysis.rows("select 1 from drops where candidate = ?", [name]))

    def _resolve(self, reference: str) -> Candidate:
        if self.task.config.app:
            return self._named(reference)
        path = locate(self.layout, self.task.domain, self.registered(), reference)
        if path is None:
            return self._named(reference)
        is_seed = path.resolve() in {seed.resolve() for seed in seed_paths(self.task.domain).values()}
        return self._register_files([path], "seed" if is_seed else "user")[0]

    def eliminate(self, candidate: Candidate, reason: str) -> None:
        row = {"candidate": candidate.name, "version": candidate.version, "scope": self.task.scope.id}
        self.store.append("eliminations", [{**row, "reason": reason}])

    def add_unscored(self, candidate: Candidate, sample: Sample, repeat: int, steps: Sequence[Step]) -> None:
        """Stores the steps of an attempt that got no score."""
        key = (secrets.randbits(63), candidate.name, sample.dataset, sample.split, sample.sample_id, repeat)
        origin = candidate.version, self.task.scope.setups[sample.dataset]
        if steps:
            self.store.append_tuples(
                "unscored_steps", [(*key, n, *step, *origin) for n, step in enumerate(steps)]
            )

    def standings(self) -> list[Row]:
        """The leaders by `place`; then, with none, the judged candidates that are not remembered yet."""
        return self.analysis.named("standings_now", best=_BEST_REMEMBERED, most=_MOST_REMEMBERED)

    def record_standings(self) -> None:
        """Remembers who leads, so that after a change of data, model or objective few are scored again."""
        rows = [{**row, "scope": self.task.scope.id} for row in self.standings()]
        last = self.analysis.rows("from standings qualify serial = max(serial) over () order by place")
        serial = last[0]["serial"] if last else 0
        if rows and [{**row, "serial": serial} for row in rows] != [row for row in last if row["place"]]:
            self.store.append("standings", [{**row, "serial": serial + 1} for row in rows])

    def _named(self, name: str) -> Candidate:
        known = self.registered()
        if name not in known:
            raise InputError(
                f"`{name}` is no candidate. Known names: {', '.join(list(known)[:20])}. "
                f"To score a change of your own, make it in the app and run `eval {BASELINE}`."
            )
        require_accepted(known[name])
        if known[name]["is_stale"]:
            raise InputError(
                f"`{name}` is built on an earlier state of the app, and is no longer scored. "
                f"`export patch {name}` gives those of its changes that the app lacks."
            )
        return self.as_candidate(known[name])

    def _register_files(self, paths: list[Path], origin: str) -> list[Candidate]:
        hidden = partial(hidden_paths, self.task.root, self.task.config, self.task.domain)
        candidates = [read_harness(path, origin, hidden) for path in paths]
        follow(self.layout, paths)
        known = self.registered()

        def is_new(candidate: Candidate) -> bool:
            row = known.get(candidate.name)
            if row is None or row["version"] != candidate.version or row["rejection"]:
                return True
            return candidate.origin == "seed" and row["origin"] != "seed"

        new = [candidate for candidate in candidates if is_new(candidate)]
        self.register([(candidate, None) for candidate in new])
        return [c if c in new else self.as_candidate(known[c.name]) for c in candidates]


def register(layout: Layout, analysis: Analysis, entries: Sequence[Registration]) -> None:
    """Stores all of them or none, with a commit and a row each. Needs the lock."""
    if not entries:
        return
    known = analysis.rows('select serial, candidate, version, "commit" from versions order by serial')
    latest = {row["candidate"]: row for row in known}
    latest |= {f"{row['candidate']}@{row['version']}": row for row in known}
    first = known[-1]["serial"] + 1 if known else 1
    trees, rows = stored_trees(analysis, layout), []
    for serial, (candidate, rejection) in enumerate(entries, first):
        before, base = latest.get(candidate.name) or latest.get(candidate.parent), None
        trees.add(candidate.tree, before["version"] if before else None)
        if before:
            listed = not candidate.tree.is_lone_harness and before["version"] in trees
            base = Base(before["commit"], trees.get(before["version"], "") if listed else Tree())
        latest[candidate.name] = {
            **{field: getattr(candidate, field) for field in (*_FIELDS, "version", "source")},
            "candidate": candidate.name,
            "serial": serial,
            "rejection": rejection,
            "commit": commit_candidate(layout.history, candidate, serial, base, rejection),
            "created_at": microseconds(time.time()),
        }
        rows.append(latest[candidate.name])
    Store(layout.store).append("candidates", rows, name=f"{first:06}")
