"""Carries out one erasure in one copy of a workspace. It needs neither the settings nor the data."""

import json
from pathlib import Path

from meta_harness.core.media import kind_of
from meta_harness.erasure import files, history
from meta_harness.erasure.candidates import Candidates, Redaction
from meta_harness.erasure.person import PersonData
from meta_harness.erasure.prefect import redact_prefect
from meta_harness.erasure.record import Erasure
from meta_harness.erasure.releases import Releases
from meta_harness.erasure.rows import QUOTING, Rows
from meta_harness.evaluation.joined import read_joined
from meta_harness.evaluation.seen import remember
from meta_harness.inputs.corpus.embedding import forget_vectors
from meta_harness.proposer.folder.cache import remove
from meta_harness.store.blobs import Blobs
from meta_harness.store.compaction import rewrite_tables
from meta_harness.store.files import write_text
from meta_harness.store.generations import Generations
from meta_harness.store.releases import live_release
from meta_harness.store.replies import Replies
from meta_harness.store.retention import files_named, unneeded_blobs


class Plan:
    """Only `apply` changes anything. Without `candidates`, it searches them for quotations itself."""

    def __init__(self, person: PersonData, erasure: Erasure, candidates: Candidates | None = None) -> None:
        layout = self._layout = person.layout
        self._person, self._candidates = person, candidates or Candidates(layout)
        self._mentions = person.mentions(erasure.kept_samples)
        self.redaction = Redaction(layout, self._candidates, self._contents(erasure, search=not candidates))
        self.releases = Releases(layout, person.keys, erasure.frozen, self.redaction.lines)
        self._gone = (person.samples.keys() | erasure.sample_ids) - erasure.kept_samples
        self._keeps_learning = self._is_learned_by_live(erasure)
        self._rows = Rows(person, self._mentions, self._gone, keeps_learning=self._keeps_learning)
        self._replies = Replies(layout.ledger)
        self._keys = self._find_replies()
        leaving = self._rows.leaving()
        named = person.files() | files_named(Generations(layout.store), leaving)
        self._blobs = unneeded_blobs(layout, named, leaving, self.releases.staying())
        self._unreadable = files.unreadable(layout)
        self._in_prefect = 0

    def count(self) -> dict[str, int]:
        """What `apply` would return."""
        self._rows.count()
        self._in_prefect = redact_prefect(self._layout, self._mentions, dry_run=True)
        return self._counts()

    def apply(self) -> dict[str, int]:
        """Needs every lock. Whatever is found through the person's rows goes before those do."""
        layout, mentions, generations = self._layout, self._mentions, Generations(self._layout.store)
        self._replies.remove(sorted(self._keys))
        self._replies.scrub()
        for path in self._blobs:
            Blobs(layout).remove(path)
        for path in self._unreadable:
            remove(path)
        forget_vectors(text for texts in self._person.inputs.values() for text in texts)
        self._in_prefect = redact_prefect(layout, mentions, dry_run=False)
        commits: dict[str, str] = {}
        if self._person.may_have_spread:
            files.remove_copies(layout, mentions, self._rows.for_proposer)
            self._remove_loose_blobs()
            self.redaction.store_blobs()
            commits = history.add_new_commits(layout.history, self.redaction.of, mentions)
        if self._gone and not layout.seen.exists():
            # Until now `samples` may have been all that told which inputs a search has seen.
            remember(layout, ())
        if self._person.joined:
            kept = {key: row for key, row in read_joined(layout).items() if key not in self._person.joined}
            write_text(layout.joined, json.dumps(kept))
        self.releases.forget(commits)
        rewrite_tables(generations, self.redaction.edits(commits, self._rows.edits), forget=True)
        history.remove_old_commits(layout.history)
        self.redaction.remove_blobs()
        self.releases.remove()
        return self._counts()

    def _counts(self) -> dict[str, int]:
        rows = self._rows.counts
        counts = {
            "requests": rows["requests"],
            "labels": rows["labels"],
            "imported trajectories": len(self._person.stored_imports),
            "samples": len(self._gone & self._person.samples.keys()),
            "trials": rows["trials"],
            "steps": sum(rows[table] for table in rows if table.endswith("steps")),
            "cached replies": len(self._keys),
            "images and PDFs": len(self._blobs),
            "quotations in other rows": rows[QUOTING],
            "quotations in candidates": len(self.redaction.names),
            "quotations in Prefect": self._in_prefect,
            "earlier releases": len(self.releases.dropped),
            "damaged files": len(self._unreadable),
        }
        return {kind: count for kind, count in counts.items() if count}

    def _contents(self, erasure: Erasure, *, search: bool) -> list[str]:
        """The files to redact. `search` adds those of candidates that the erasure's first copy lacked."""
        layout, contents = self._layout, {each[:64]: each for each in sorted(erasure.contents)}
        if search and self._mentions:
            others = history.stored_contents(layout.history)
            found = self._candidates.quoting(self._mentions, self._person.first_at, others)
            own = self._candidates.own(is_app=True) | self._candidates.own(is_app=False)
            spared = {file.sha256 for tree in own.values() for file in tree.files.values()}
            contents = {each: found[each] for each in found.keys() - spared} | contents
        live = live_release(layout) if contents else None
        served = {file.sha256 for file in live.harness(layout).tree.files.values()} if live else set()
        return [each for sha256, each in contents.items() if sha256 not in served]

    def _is_learned_by_live(self, erasure: Erasure) -> bool:
        """Whether the live release learns from the person's label, or from their row in the user's files."""
        if not (live := self.releases.live):
            return False
        copy = live.workspace_path(self._layout)
        return (
            self.releases.live_has_learned
            or any(self._person.samples.get(each) == "train" for each in erasure.kept_samples)
            or any(files.holds(path, self._mentions) for path in files.files_in(copy, [copy / "store"]))
        )

    def _find_replies(self) -> set[bytes]:
        replies, person = self._replies, self._person
        keys = {
            *replies.bought_by({*person.request_ids, *self._gone}),
            *replies.traced_in(self._rows.own_steps()),
        }
        if self._mentions:
            keys |= replies.matching(self._mentions.mask)
        if self._rows.for_proposer:
            keys |= replies.turns_matching(self._rows.for_proposer.mask)
        if self._keeps_learning:
            # The live release needs these replies, to learn as it did when it was tested.
            train = [each for each, split in person.samples.items() if split == "train"]
            keys -= replies.bought_by(["learn", *train]).keys()
        return keys

    def _remove_loose_blobs(self) -> None:
        """Drafts that never became a candidate."""
        listed = {f.sha256 for _, tree in self._candidates.versions for f in tree.files.values()}
        for path in self._layout.blobs.glob("??/*") if self._mentions else ():
            if (
                path.parent.name + path.name not in listed
                and not _is_media(path)
                and files.holds(path, self._mentions)
            ):
                Blobs(self._layout).remove(path)


def _is_media(path: Path) -> bool:
    """An image or a PDF is another sample's input, even if it has the words."""
    with path.open("rb") as file:
        return kind_of(file.read(1024)) is not None
