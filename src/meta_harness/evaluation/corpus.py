"""Answers a run's requests for documents and embeddings, off the event loop."""

import asyncio
import threading
import time
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import orjson

from meta_harness.core.validation import parse_arguments
from meta_harness.domains.base import Domain
from meta_harness.errors import InputError
from meta_harness.evaluation.task import Task
from meta_harness.harness import wire
from meta_harness.inputs.corpus.embedding import Embedder
from meta_harness.inputs.corpus.entries import Entry
from meta_harness.inputs.corpus.folder import DocumentFolder
from meta_harness.inputs.corpus.library import (
    Embed,
    Library,
    Listing,
    Search,
    write_documents,
    write_passages,
)
from meta_harness.inputs.corpus.quotations import Quotations, SourceNames, plain_words
from meta_harness.inputs.corpus.repeats import HeldOut, held_out
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.records import Sample, Step, digest

Record = Callable[[Step], None]
PAGES = "pages"
"""The folder of the texts that were read from files, which all corpora share."""
_EMBEDDED_AT_ONCE = 256


class CorpusService:
    """Shared by all candidates. Each dataset has its train split, or all have the `[corpus]` documents."""

    def __init__(
        self,
        domain: Domain,
        datasets: dict[str, Dataset],
        identity: str,
        folder: Path,
        note: Callable[[str], None],
        check: Callable[[], None],
    ) -> None:
        """`note` reaches the user alone. `check` raises once a long build must stop."""
        self._domain, self._datasets, self._note, self._outer_check = domain, datasets, note, check
        self._identity, self._folder = identity, folder
        self._config = domain.config.corpus
        self._embedder = Embedder(domain.root, self._config.embedding_model)
        self._libraries: dict[str | None, Library] = {}
        self._reported: set[Library] = set()
        self._closed = threading.Event()
        self._quotations: Quotations | None = None
        self._lock = threading.Lock()

    @classmethod
    def for_reading(cls, task: Task, folder: Path) -> Self:
        return cls(task.domain, task.datasets, task.scope.corpus, folder, lambda _: None, lambda: None)

    async def prepare(self) -> None:
        """Raises InputError for a document that cannot be read, or a row that names none."""
        await asyncio.to_thread(self._prepare)

    def close(self) -> None:
        """Abandons any build, which would otherwise keep the process from ending."""
        self._closed.set()

    async def search(self, dataset: str, shown: int, arguments: dict[str, Any], record: Record) -> Any:
        """`shown` counts the train rows that the harness has been given."""
        request = parse_arguments(Search, arguments)
        started = time.monotonic()
        library = self._library(dataset)
        found = await asyncio.to_thread(library.search, request, shown if self._config.is_train else None)
        self._report(library)
        if request.traced:
            share = wire.MAX_STEP_CHARS // max(1, len(found))
            rows = [
                {
                    "text": wire.clip(each["text"], share),
                    "label": each["label"] and wire.clip(each["label"], 1000),
                    "score": each["score"],
                    "id": each["id"],
                }
                for each in found
            ]
            detail = request.model_dump_json(exclude={"query", "traced"}, exclude_none=True)
            output = orjson.dumps(rows).decode()
            record(Step("retrieve", request.query, output, time.monotonic() - started, detail=detail))
        return found

    async def documents(self, dataset: str, shown: int, arguments: dict[str, Any], record: Record) -> Any:
        """One page of the whole documents."""
        request, started, library = (
            parse_arguments(Listing, arguments),
            time.monotonic(),
            self._library(dataset),
        )
        page = await asyncio.to_thread(library.page, request, shown if self._config.is_train else None)
        self._report(library)
        record(Step("documents", None, f"{len(page['documents']):,} documents", time.monotonic() - started))
        return page

    def texts(self) -> Iterator[tuple[str, str]]:
        """The name and text of each document of the folder."""
        whole = self._library("").whole
        return ((found["id"], found["text"]) for found in map(whole.get, range(len(whole))))

    async def retrieved(self, sample: Sample, steps: Sequence[Step]) -> list[dict[str, str]]:
        """From the documents themselves, so that no candidate can pass its own words off as theirs."""
        quoted = await asyncio.to_thread(lambda: self._index().excerpts(_shown(steps), sample.input))
        return [{"source": "; ".join(self._names[row]), "text": text} for row, text in quoted.items()]

    async def check_sources(self, sample: Sample, steps: Sequence[Step]) -> list[Step]:
        """A step that says whether the sample's sources reached the model, if it names any."""
        return await asyncio.to_thread(self._check_sources, sample, steps)

    async def embed(self, arguments: dict[str, Any], record: Record) -> list[str]:
        """Each vector as float32 in base 64."""
        texts = parse_arguments(Embed, arguments).texts
        started = time.monotonic()
        vectors: list[str] = []
        for start in range(0, len(texts), _EMBEDDED_AT_ONCE):
            self._check()
            batch = await asyncio.to_thread(self._embedder.embed, texts[start : start + _EMBEDDED_AT_ONCE])
            vectors += (b64encode(vector.tobytes()).decode() for vector in batch)
        shape = f"{len(texts)} by {batch.shape[1]} numbers"
        record(Step("embed", wire.clip("\n".join(texts), 1000), shape, time.monotonic() - started))
        return vectors

    def copy_documents(self, dataset: str, target: Path) -> None:
        """Copies what a harness can find in this dataset, as a `Library` reads it."""
        self._library(dataset).copy_documents(target)

    def folders(self) -> set[Path]:
        """Where its documents and indexes are, or would be built."""
        return set(map(self._folder_of, self._datasets)) if self._config.is_train else {self._folder_of(None)}

    def _prepare(self) -> None:
        self._library("").documents  # noqa: B018 - reads the files
        for dataset in self._datasets.values() if self._config.source else ():
            for sample in (
                each for split, rows in dataset.splits.items() if split != "train" for each in rows
            ):
                cell = self._domain.source_cell(sample)
                try:
                    self._sources.read(cell)
                except InputError as error:
                    raise InputError(
                        f"In the column {self._config.source!r} of the {sample.split} split, {error}. "
                        "Mend the cell, or leave it empty."
                    ) from None

    @cached_property
    def _names(self) -> list[list[str]]:
        """What each document is called: its path, or a row's label and metadata."""
        whole = self._library("").whole
        found = map(whole.get, range(len(whole)))
        return [list(filter(None, [*each["metadata"].values(), each["label"]])) for each in found]

    @cached_property
    def _sources(self) -> SourceNames:
        return SourceNames(self._names, are_paths=bool(self._config.folder))

    def _index(self) -> Quotations:
        with self._lock:
            if self._quotations is None:
                self._quotations = Quotations(text for _, text in self.texts())
        return self._quotations

    def _check_sources(self, sample: Sample, steps: Sequence[Step]) -> list[Step]:
        try:
            sources = self._sources.read(self._domain.source_cell(sample))
        except InputError:  # A train row, or one of another task, which `prepare` does not check.
            return []
        if not sources:
            return []
        quoted, whole = self._index().find(_shown(steps), sample.input), self._library("").whole
        missing = [name for name, rows in sources.items() if set(quoted).isdisjoint(rows)]
        texts = [whole.get(row)["text"] for rows in sources.values() for row in rows]
        if missing:
            outcome = "document missed"
        elif _states(texts, sample.target) and not _states(_shown(steps), sample.target):
            outcome = "passage missed"
        else:
            outcome = "retrieved"
        detail = {"missing": missing, "shown": ["; ".join(self._names[row]) for row in quoted][:100]}
        return [Step("sources", "; ".join(sources), outcome, detail=orjson.dumps(detail).decode())]

    def _library(self, name: str) -> Library:
        dataset = name if self._config.is_train else None
        if dataset not in self._libraries:
            domain = self._domain

            def fill(folder: Path) -> None:
                avoided = HeldOut(held_out(self._datasets.values())) if domain.cleans_corpus else None
                if not self._config.folder:
                    write_documents(folder, self._entries(dataset), avoided)
                    return
                files = DocumentFolder(domain.root, self._config, self._folder / PAGES)
                write_passages(folder, files.read(self._check), avoided)
                for note in files.notes:
                    self._note(note)

            self._libraries[dataset] = Library(self._folder_of(dataset), fill, self._embedder, self._check)
        return self._libraries[dataset]

    def _folder_of(self, dataset: str | None) -> Path:
        train = dataset and [sample.sample_id for sample in self._datasets[dataset].splits["train"]]
        shape = [] if self._config.folder else [self._domain.name, self._domain.identity(), train]
        return self._folder / digest(self._identity, *shape)

    def _entries(self, dataset: str | None) -> Iterator[Entry]:
        if dataset is None:
            from meta_harness.inputs.corpus.entries import read_entries

            paths = [self._domain.root / file for file in self._config.files]
            entries = (entry for path in paths for entry in read_entries(path, self._config))
        else:
            train = self._datasets[dataset].splits["train"]
            entries = (Entry(s.input, s.target, s.sample_id, {"labels": list(s.targets)}) for s in train)
        for entry in entries:
            self._check()
            yield self._domain.shape_document(entry)

    def _report(self, library: Library) -> None:
        if self._domain.cleans_corpus and library not in self._reported:
            self._reported.add(library)
            documents = library.whole
            self._note(
                f"Corpus: {len(documents):,} documents, after dropping {documents.dropped:,} "
                "that repeat a search, test or ood input."
            )

    def _check(self) -> None:
        if self._closed.is_set():
            raise CancelledError
        self._outer_check()


def _shown(steps: Sequence[Step]) -> list[str]:
    """What the model was sent. For a candidate that calls none, what it retrieved."""
    if calls := [step for step in steps if step.kind == "model"]:
        systems = [str(orjson.loads(step.detail or "{}").get("system", "")) for step in calls]
        return [*systems, *(step.input or "" for step in calls)]
    return [step.output or "" for step in steps if step.kind == "retrieve"]


def _states(texts: Sequence[str], answer: str) -> bool:
    """Whether one holds the answer word for word. A short word such as "no" is anywhere, and never counts."""
    wanted = " ".join(plain_words(answer))
    if len(wanted) < 6 and not any(map(str.isdigit, wanted)):
        return False
    return any(f" {wanted} " in f" {' '.join(plain_words(text))} " for text in texts)
