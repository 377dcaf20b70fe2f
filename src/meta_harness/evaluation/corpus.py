"""Answers a run's requests for documents and embeddings, off the event loop."""

import asyncio
import threading
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import orjson

from meta_harness.domains.base import Domain
from meta_harness.harness import wire
from meta_harness.inputs.corpus.embedding import Embedder
from meta_harness.inputs.corpus.entries import Entry, HeldOut, held_out
from meta_harness.inputs.corpus.library import Embed, Library, Search, parse, write_documents
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.records import Step, digest

Record = Callable[[Step], None]
_EMBEDDED_AT_ONCE = 256


class CorpusService:
    """Shared by all candidates. Each dataset has its train split, or all have the `[corpus]` files."""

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

    def close(self) -> None:
        """Abandons any build, which would otherwise keep the process from ending."""
        self._closed.set()

    async def search(self, dataset: str, shown: int, arguments: dict[str, Any], record: Record) -> Any:
        """`shown` counts the train rows that the harness has been given."""
        request = parse(Search, arguments)
        started = time.monotonic()
        library = self._library(None if self._config.files else dataset)
        found = await asyncio.to_thread(library.search, request, None if self._config.files else shown)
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

    async def embed(self, arguments: dict[str, Any], record: Record) -> list[str]:
        """Each vector as float32 in base 64."""
        texts = parse(Embed, arguments).texts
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
        self._library(None if self._config.files else dataset).copy_documents(target)

    def _library(self, dataset: str | None) -> Library:
        if dataset not in self._libraries:
            domain = self._domain
            train = dataset and [sample.sample_id for sample in self._datasets[dataset].splits["train"]]

            def fill(folder: Path) -> None:
                avoided = HeldOut(held_out(self._datasets.values())) if domain.cleans_corpus else None
                write_documents(folder, self._entries(dataset), avoided)

            folder = self._folder / digest(self._identity, domain.name, domain.identity(), train)
            self._libraries[dataset] = Library(folder, fill, self._embedder, self._check)
        return self._libraries[dataset]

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
            documents = library.documents
            self._note(
                f"Corpus: {len(documents):,} documents, after dropping {documents.dropped:,} "
                "that repeat a search, test or ood input."
            )

    def _check(self) -> None:
        if self._closed.is_set():
            raise CancelledError
        self._outer_check()
