"""One corpus on disk. Each part is built when it is first needed, and appears whole or not at all."""

import fcntl
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from meta_harness.errors import MetaHarnessError, RequestError
from meta_harness.inputs.corpus.bm25 import TOKENIZERS, Bm25Index, Hit, write_index
from meta_harness.inputs.corpus.documents import Documents
from meta_harness.inputs.corpus.embedding import Embedder
from meta_harness.inputs.corpus.request import Search
from meta_harness.store.files import writing

T = TypeVar("T")
FUSED_DEPTH = 100
"""How far down each ranking a hybrid search looks, at least."""
_FUSION_OFFSET = 60
_EMBEDDED_AT_ONCE = 256


class Library:
    """Safe to use from several threads. Its own failures are MetaHarnessError, never RequestError."""

    def __init__(
        self, folder: Path, fill: Callable[[Path], None], embedder: Embedder, check: Callable[[], None]
    ) -> None:
        """`fill` writes the documents into a folder. `check` raises to abandon a long build."""
        self._folder, self._fill, self._embedder, self._check = folder, fill, embedder, check
        self._parts: dict[str, Any] = {}
        self._lock = threading.RLock()

    @property
    def documents(self) -> Documents:
        return self._part("documents", self._fill, Documents)

    def copy_documents(self, target: Path) -> None:
        self._part("documents", self._fill, Documents)
        shutil.copytree(self._folder / "documents", target / "documents")

    def search(self, request: Search, shown: int | None = None) -> list[dict[str, Any]]:
        """Each document found, with its score. With `shown`, only the first so many entries can be found."""
        documents = self.documents
        rows = documents.among_first(shown)
        if not (rows and request.k):
            return []
        if unknown := sorted(set(request.where or ()) - set(documents.fields)):
            raise RequestError(f"`where` cannot filter on {unknown[0][:60]!r}, only on {documents.fields}.")
        if request.mode == "hybrid":
            depth = max(request.k, FUSED_DEPTH)
            hits = fuse(self._bm25(request, depth, rows), self._dense(request, depth, rows))[: request.k]
        else:
            hits = (self._bm25 if request.mode == "bm25" else self._dense)(request, request.k, rows)
        return [{**documents.get(row), "score": score} for row, score in hits]

    def _bm25(self, request: Search, k: int, rows: int) -> list[Hit]:
        tokenize = TOKENIZERS[request.tokenizer]

        def checked(text: str) -> list[str]:
            self._check()
            return tokenize(text)

        index = self._part(
            f"bm25-{request.tokenizer}",
            lambda folder: write_index(folder, self.documents, checked),
            lambda folder: Bm25Index(folder, tokenize),
        )
        return index.search(request.query, k, request.filters, rows)

    def _dense(self, request: Search, k: int, rows: int) -> list[Hit]:
        query = self._embedder.embed([request.query])[0]
        vectors = self._part(
            f"vectors-{self._embedder.version}",
            self._write_vectors,
            lambda folder: np.memmap(
                folder / "float32", np.float32, "r", shape=(len(self.documents), len(query))
            ),
        )
        # Not `@`: BLAS rounds by a row's position, and equal documents must tie.
        scores = np.einsum("ij,j->i", vectors[:rows], query)
        allowed = np.flatnonzero(self.documents.matching(request.filters)[:rows])
        if len(allowed) > k:
            allowed = allowed[scores[allowed] >= np.partition(scores[allowed], -k)[-k]]
        best = allowed[np.argsort(-scores[allowed], kind="stable")[:k]]
        return [(int(row), float(scores[row])) for row in best]

    def _write_vectors(self, folder: Path) -> None:
        with (folder / "float32").open("wb") as file:
            for texts in self.documents.column("text", _EMBEDDED_AT_ONCE):
                self._check()
                file.write(self._embedder.embed(texts).tobytes())

    def _part(self, name: str, write: Callable[[Path], None], read: Callable[[Path], T]) -> T:
        if name not in self._parts:
            with self._lock:
                if name not in self._parts:
                    target = self._folder / name
                    try:
                        if not target.is_dir():
                            _build(target, write)
                        self._parts[name] = read(target)
                    except (OSError, ValueError) as error:  # tantivy reports every failure as a ValueError.
                        raise MetaHarnessError(
                            f"The corpus in {self._folder} cannot be built or read: {error}. "
                            "Check the free space, delete that folder, and run the command again."
                        ) from error
        part: T = self._parts[name]
        return part


def fuse(*rankings: list[Hit]) -> list[Hit]:
    """Reciprocal rank fusion, scaled so that a document that leads every ranking scores 1."""
    scores: dict[int, float] = defaultdict(float)
    for ranking in rankings:
        for rank, (row, _) in enumerate(ranking, 1):
            scores[row] += (_FUSION_OFFSET + 1) / (_FUSION_OFFSET + rank) / len(rankings)
    return sorted(scores.items(), key=lambda hit: (-hit[1], hit[0]))


def _build(target: Path, write: Callable[[Path], None]) -> None:
    """A search and a server may both want the part."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(target.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        if not target.is_dir():
            _build_alone(target, write)
    finally:
        os.close(folder)


def _build_alone(target: Path, write: Callable[[Path], None]) -> None:
    # A draft found here belongs to a process that died.
    draft = target.with_name(f"{target.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing(target):
            draft.mkdir(parents=True)
            write(draft)
            for path in draft.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
