"""Decides what an erasure covers, from the settings and the data, and says what it has to leave."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from meta_harness.core.text import counted, some
from meta_harness.erasure import history
from meta_harness.erasure.candidates import Candidates
from meta_harness.erasure.files import files_in, holds
from meta_harness.erasure.mentions import Mentions, plain
from meta_harness.erasure.person import PersonData
from meta_harness.erasure.plan import Plan
from meta_harness.erasure.record import Erasure, fingerprint, stored_erasures, word_mark
from meta_harness.errors import InputError
from meta_harness.evaluation.project import Project
from meta_harness.inputs.corpus.entries import corpus_files
from meta_harness.records import Sample, input_key
from meta_harness.store.batches import open_batches
from meta_harness.store.compaction import is_in
from meta_harness.store.people import person_of
from meta_harness.store.releases import live_release
from meta_harness.store.tables import microseconds

_LEAST_WORD_BYTES, _MOST_WORD_CHARS = 4, 500
_AGAIN = "and erase again"


class Subject:
    """Whom the user named. Raises InputError for a name that could be anybody's."""

    def __init__(self, people: Iterable[str | int], request_ids: Iterable[str], words: Iterable[str]) -> None:
        # A lone text would otherwise count as its letters.
        request_ids, words = ([each] if isinstance(each, str) else each for each in (request_ids, words))
        self.people = {person for each in people if (person := person_of(each))}
        self.request_ids = set(request_ids)
        # An email address is searched for as a word too. A customer's number could mean anything in a text.
        self.words = {plain(each) for each in (*words, *(each for each in self.people if "@" in each[1:-1]))}
        if not (self.people or self.request_ids or self.words):
            raise InputError("Name the person: by their identifier, their requests' ids, or words of theirs.")
        for word in self.words:
            letters = "".join(filter(str.isalnum, word)).encode()
            if len(letters) < _LEAST_WORD_BYTES or len(word) > _MOST_WORD_CHARS:
                raise InputError(
                    f"Words to erase have at least {_LEAST_WORD_BYTES} letters or digits, and at most "
                    f"{_MOST_WORD_CHARS} characters. Give a whole name, address or number."
                )
        if not all(each.isalnum() and each.isascii() and len(each) <= 64 for each in self.request_ids):
            raise InputError("That is no request's id. Give the `request_id` of a reply.")


class Request:
    """Reads only. It takes up what earlier erasures of the same person had to leave."""

    def __init__(self, project: Project, subject: Subject) -> None:
        self._project, self._subject, layout = project, subject, project.layout
        named = Erasure(
            microseconds(time.time()),
            frozenset(map(fingerprint, subject.people)),
            frozenset(map(word_mark, subject.words)),
            frozenset(subject.request_ids),
        )
        self.earlier = [each for each in stored_erasures(layout) if each.overlaps(named)]
        own = _own_samples(project)
        self._refuse_labels(own)
        person = self._person = PersonData(layout, named.including(self.earlier), subject.words)
        self._kept = [each for each in own if person.keys and input_key(each.input) in person.keys]
        kept = frozenset(each.sample_id for each in self._kept)
        self._mentions, self._candidates = person.mentions(kept), Candidates(layout)
        self._live = live_release(layout)
        self._frozen = {path.name for path in layout.frozen.glob("*/") if self._has_copied(path)}
        self._spared: list[str] = []
        self.erasure = replace(
            person.erasure,
            kept_samples=kept,
            contents=person.erasure.contents | self._contents(),
            frozen=(person.erasure.frozen | self._frozen) - {self._live and self._live.frozen},
        )
        self.plan = Plan(person, self.erasure, self._candidates)

    def left(self) -> Iterator[str]:
        """What still holds the person afterwards, each with what to do. Call it before `Plan.apply`."""
        project, person, mentions, live = self._project, self._person, self._mentions, self._live
        for dataset, split in sorted({(each.dataset, each.split) for each in self._kept}):
            count = sum((each.dataset, each.split) == (dataset, split) for each in self._kept)
            file = getattr(project.config.all_datasets()[dataset], split, None) or f"The split {split}"
            yield (
                f"{file} has {counted(count, 'row')} with their words or the text of their input. Those "
                "and their trials stay, since your files are never changed. "
                f"If they are the person's, delete them {_AGAIN}."
            )
        if paths := [self._shown(path) for path in self._users_files() if holds(path, mentions)]:
            yield f"Your own files quote them: {some(paths)}. Edit or delete those, {_AGAIN}."
        rows = person.rows("imports", is_in("import_id", person.import_ids), "import_id", "path")
        if paths := sorted({row["path"] for row in rows if row["path"] and Path(row["path"]).exists()}):
            yield f"Their traces were imported from {some(paths)}. Delete them there too."
        if saved := sorted(path.name for path in project.root.glob("catalog-*.duckdb")):
            yield f"Tables that you saved in {some(saved)} were not searched. Check them yourself."
        for batch in open_batches(project.layout.batches):
            if batch.is_turn:
                yield (
                    f"The batch {batch} has the proposer's conversation at the provider, which may quote "
                    f"them. `search --iterations 0` collects and deletes it. Run that, {_AGAIN}."
                )
            elif any(call.sample_id in self.erasure.sample_ids for call in batch.calls):
                yield (
                    f"The batch {batch} has their input at the provider, and its replies are yet to be "
                    f"stored. `search --iterations 0` collects and deletes it. Run that, {_AGAIN}."
                )
        yield from self._spared
        if live and (self.plan.releases.live_has_learned or live.frozen in self._frozen):
            yield (
                f"The live release `{live.candidate}` keeps its own copy of their data, and may quote it. "
                f"Run `eval {live.candidate}` and `promote {live.candidate} --force`, {_AGAIN}."
            )
        if person.shared_keys:
            shared = counted(len(person.shared_keys), "labelled input")
            yield f"{shared} must stay, since others sent the same text."
        alike = person.rows("requests", mentions.rows("input"), "request_id", "input") if person.keys else ()
        if ids := sorted({row["request_id"] for row in alike} - person.request_ids):
            yield f"Other requests repeat what they wrote: {some(ids)}. If theirs, erase them by id."
        names = {row["candidate"] for row, _ in self._candidates.versions} if person.words else set()
        if names := set(filter(person.words.within, names)):
            yield f"Candidates cannot be renamed, and these have the words: {some(sorted(names))}."

    def notes(self) -> Iterator[str]:
        """What follows from it."""
        splits = {row["split"] for row in self._person.joined.values() if row["targets"]}
        if "train" in splits:
            yield "The train split changes, so the next search scores the leaders again."
        elif "search" in splits:
            yield "The search split changes, and scores are then those of its other rows."
        if splits:
            yield "Sealed verdicts are then no longer current, and their looks still count."
        if names := sorted(self.plan.redaction.names):
            yield f"These candidates lose the lines that quote them, and so their scores: {some(names)}."
        if dropped := [each.candidate for each in self.plan.releases.dropped]:
            yield f"`rollback` then no longer reaches {some(dropped)}."
        named = {each for earlier in self.earlier for each in earlier.request_ids}
        if unknown := sorted(self._subject.request_ids - self._person.stored_requests - named):
            yield f"No request is stored under {some(unknown)}."
        if self._subject.people - self._person.people and not self.earlier:
            yield "Nothing is stored under that identifier. What came without one needs words or ids."

    def _refuse_labels(self, own: Sequence[Sample]) -> None:
        labels = {label for each in own for label in each.targets} if self._project.domain.has_labels else ()
        if any(map(Mentions(self._subject.words).within, (*labels, *self._project.config.task.labels))):
            raise InputError("One of the task's labels has those words. Give words that only the person has.")

    def _contents(self) -> set[str]:
        if not self._mentions:
            return set()
        project, live = self._project, self._live
        others = history.stored_contents(project.layout.history)
        found = self._candidates.quoting(self._mentions, self._person.first_at, others)
        advice = "Edit the app, run `eval baseline`," if project.config.app else "Edit or delete its file,"
        needed = [
            (tree, f"Your `{name}` quotes them in {{}}. {advice} {_AGAIN}.")
            for name, tree in self._candidates.own(is_app=bool(project.config.app)).items()
        ]
        if live:
            text = f"The live release `{live.candidate}` quotes them in {{}}. Promote another, {_AGAIN}."
            needed.append((live.harness(project.layout).tree, text))
        for tree, text in needed:
            if paths := [path for path, file in tree.files.items() if file.sha256 in found]:
                self._spared.append(text.format(some(paths)))
        spared = {file.sha256 for tree, _ in needed for file in tree.files.values()}
        return {found[each] for each in found.keys() - spared}

    def _has_copied(self, folder: Path) -> bool:
        """Whether a release's copy of the user's files has what the user has since taken out of them."""
        if not self._person.may_have_spread or folder.name == "draft" or folder.name.startswith("."):
            return self._person.may_have_spread
        for path in files_in(folder, [folder / "store"]):
            place = path.relative_to(folder)
            original = (
                Path("/", *place.parts[1:]) if place.parts[0] == "outside" else self._project.root / place
            )
            if holds(path, self._mentions) and not holds(original, self._mentions):
                return True
        # Such as a spreadsheet, whose bytes show nothing.
        keys = self._person.keys - {input_key(each.input) for each in self._kept}
        try:
            return bool(keys) and any(input_key(each.input) in keys for each in _own_samples(Project(folder)))
        except InputError:
            return False

    def _users_files(self) -> list[Path]:
        project, layout = self._project, self._project.layout
        if not self._mentions:
            return []
        named = [*project.domain.files(), *corpus_files(project.root, project.config.corpus)]
        outside = [path for path in named if not path.resolve().is_relative_to(project.root)]
        inside = files_in(project.root, [layout.store, layout.view, layout.catalog])
        return [*inside, *outside, *files_in(layout.outside), *files_in(layout.conflicts)]

    def _shown(self, path: Path) -> str:
        return str(path.relative_to(self._project.root) if path.is_relative_to(self._project.root) else path)


def _own_samples(project: Project) -> list[Sample]:
    """The rows of the user's files, without the labels that were sent in."""
    datasets = (project.domain.load(name, table) for name, table in project.config.all_datasets().items())
    return [sample for dataset in datasets for samples in dataset.splits.values() for sample in samples]
