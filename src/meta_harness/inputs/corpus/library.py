"""One corpus on disk, and searches of it. Each index is built when first needed, whole or not at all."""

import fcntl
import os
import shutil
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import tantivy
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from tantivy import Occur, Query

from meta_harness.errors import MetaHarnessError, RequestError
from meta_harness.harness.corpus import EMBEDDED_CHARS, MAX_RESULTS, MAX_TEXTS, Document
from meta_harness.harness.passages import chunk
from meta_harness.harness.text import Tokenizer, cjk_terms, latex_terms, words
from meta_harness.inputs.corpus.embedding import Embedder
from meta_harness.inputs.corpus.entries import Entry
from meta_harness.inputs.corpus.repeats import HeldOut
from meta_harness.records import digest
from meta_harness.store.files import sync, writing

MAX_QUERY_CHARS = 100_000
Value = str | bool | int | float

_TEXTS = [(name, pa.large_string()) for name in Entry._fields]
_SCHEMA = pa.schema([*_TEXTS, ("facets", pa.list_(pa.string())), ("position", pa.int64())])
_BATCH = 10_000
_PAGE_CHARS = 8_000_000
_WHOLE = "whole-"

TOKENIZERS: dict[str, Tokenizer] = {"words": words, "cjk": cjk_terms, "latex": latex_terms}
Hit = tuple[int, float]
"""A row and its score."""
_HEAP_BYTES = 512 << 20

T = TypeVar("T")
FUSED_DEPTH = 100
"""How far down each ranking a hybrid search looks, at least."""
_FUSION_OFFSET = 60
_EMBEDDED_AT_ONCE = 256


class _Request(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class Search(_Request):
    query: str = Field(max_length=MAX_QUERY_CHARS)
    k: int = Field(default=5, ge=0, le=MAX_RESULTS)
    mode: Literal["bm25", "dense", "hybrid"] = "bm25"
    tokenizer: Literal["words", "cjk", "latex"] = "words"
    where: dict[str, Value | Annotated[list[Value], Field(max_length=10_000)]] | None = Field(
        default=None, max_length=32
    )
    traced: bool = True
    """False inside `retrieve`, whose own step shows what was found."""

    @property
    def filters(self) -> list[list[str]]:
        """A document must have one facet of each list."""
        return [facets(name, value) for name, value in (self.where or {}).items()]


class Embed(_Request):
    texts: list[Annotated[str, Field(max_length=EMBEDDED_CHARS)]] = Field(min_length=1, max_length=MAX_TEXTS)


class Listing(_Request):
    start: int = Field(ge=0)


def facets(name: str, value: Any) -> list[str]:
    """A term for the field's value, or for each item of a list. `3` and `"3"` are the same, as in a CSV."""
    items = value if isinstance(value, list | tuple) else [value]
    return [digest(name, item if isinstance(item, str) else orjson.dumps(item).decode()) for item in items]


def write_passages(folder: Path, texts: dict[str, str], held_out: HeldOut | None) -> None:
    """Keeps each text whole for listing, and its passages for searching."""
    entries = (Entry(text, None, name, {"source": name}) for name, text in texts.items())
    write_documents(folder, entries, held_out, _WHOLE)
    whole = Documents(folder, _WHOLE)
    passages = (each for row in range(len(whole)) for each in chunk(Document(**whole.get(row))))
    write_documents(folder, (Entry(each.text, None, str(each.id), each.metadata) for each in passages), None)


def write_documents(
    folder: Path, entries: Iterable[Entry], held_out: HeldOut | None, prefix: str = ""
) -> None:
    """Keeps the entries that repeat no held-out input."""
    fields = {"label"}
    total = 0
    remaining = iter(entries)
    with pa.ipc.new_file(str(folder / f"{prefix}documents.arrow"), _SCHEMA) as writer:
        while batch := list(islice(remaining, _BATCH)):
            rows = [
                _row(entry, position)
                for position, entry in enumerate(batch, total)
                if not (held_out and held_out.repeated_by(entry.text))
            ]
            writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))
            fields.update(name for entry in batch for name in entry.metadata)
            total += len(batch)
    (folder / f"{prefix}summary.json").write_bytes(orjson.dumps({"total": total, "fields": sorted(fields)}))


def _row(entry: Entry, position: int) -> dict[str, Any]:
    fields = {"label": entry.label, **entry.metadata}
    terms = [term for name, value in fields.items() for term in facets(name, value)]
    return {
        **entry._asdict(),
        "metadata": orjson.dumps(entry.metadata),
        "facets": terms,
        "position": position,
    }


class Documents:
    """Memory-mapped. A row is a document's number among those kept."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(folder / f"{prefix}documents.arrow"))).read_all()
        self._positions = self._table["position"].to_numpy()
        summary = orjson.loads((folder / f"{prefix}summary.json").read_bytes())
        self.fields: list[str] = summary["fields"]
        self.dropped: int = summary["total"] - len(self)

    def __len__(self) -> int:
        return len(self._positions)

    def among_first(self, entries: int | None) -> int:
        """How many of the first `entries` were kept, or of all."""
        return len(self) if entries is None else int(np.searchsorted(self._positions, entries))

    def column(self, name: str, size: int) -> Iterator[list[Any]]:
        """A column's values, `size` at a time."""
        for start in range(0, len(self), size):
            yield self._table[name].slice(start, size).to_pylist()

    def matching(self, filters: Sequence[Sequence[str]]) -> NDArray[np.bool_]:
        """Which rows have one facet of each list."""
        column = self._table["facets"]
        mask = np.ones(len(self), bool)
        for wanted in filters:
            hits = pc.is_in(pc.list_flatten(column), pa.array(wanted, pa.string()))
            has = np.zeros(len(self), bool)
            has[pc.list_parent_indices(column).filter(hits).to_numpy()] = True
            mask &= has
        return mask

    def get(self, row: int) -> dict[str, Any]:
        found = {name: self._table[name][row].as_py() for name in Entry._fields}
        return {**found, "metadata": orjson.loads(found["metadata"])}


def write_index(folder: Path, documents: Documents, tokenize: Tokenizer) -> None:
    builder = tantivy.SchemaBuilder()
    builder.add_text_field("terms", tokenizer_name="whitespace", index_option="freq")
    builder.add_text_field("facets", tokenizer_name="whitespace", index_option="basic")
    builder.add_unsigned_field("row", indexed=True, fast=True)
    # One thread, so that the same documents always give the same segments.
    writer = tantivy.Index(builder.build(), str(folder)).writer(_HEAP_BYTES, 1)
    row = 0
    for texts, facets in zip(documents.column("text", 1000), documents.column("facets", 1000), strict=True):
        for text, terms in zip(texts, facets, strict=True):
            document = tantivy.Document()
            document.add_text("terms", " ".join(tokenize(text)))
            document.add_text("facets", " ".join(terms))
            document.add_unsigned("row", row)
            writer.add_document(document)
            row += 1
    writer.commit()
    writer.wait_merging_threads()


class Bm25Index:
    """A tantivy index. Terms come from our tokenizers, so no text is ever read as query syntax."""

    def __init__(self, folder: Path, tokenize: Tokenizer) -> None:
        index = tantivy.Index.open(str(folder))
        index.config_reader("manual")
        self._schema, self._searcher, self._tokenize = index.schema, index.searcher(), tokenize

    def search(self, text: str, k: int, filters: Sequence[Sequence[str]], rows: int) -> list[Hit]:
        """The best `k` of the first `rows` documents, among those that share a term with the text."""
        query = self._query(text, filters, rows)
        limit = k + 8
        # The engine breaks ties by segment, so fetch every document that ties with the last.
        while len(hits := self._searcher.search(query, limit, count=False).hits) == limit:
            if hits[-1][0] < hits[k - 1][0]:
                break
            limit *= 8
        found = cast(list[int], self._searcher.fast_field_values("row", [address for _, address in hits]))
        scored = zip(found, (score for score, _ in hits), strict=True)
        return sorted(scored, key=lambda hit: (-hit[1], hit[0]))[:k]

    def _query(self, text: str, filters: Sequence[Sequence[str]], rows: int) -> Query:
        schema = self._schema
        terms = [
            (Occur.Should, Query.boost_query(Query.term_query(schema, "terms", term, "freq"), count))
            for term, count in Counter(self._tokenize(text)).items()
        ]
        limits = [Query.term_set_query(schema, "facets", wanted) for wanted in filters]
        if rows < self._searcher.num_docs:
            limits.append(Query.range_query(schema, "row", tantivy.FieldType.Unsigned, 0, rows - 1))
        query = Query.boolean_query(terms)
        if not limits:
            return query
        # Not `and_must_match`, which would make the terms optional.
        required = [query, *(Query.const_score_query(limit, 0.0) for limit in limits)]
        return Query.boolean_query([(Occur.Must, each) for each in required])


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

    @cached_property
    def whole(self) -> Documents:
        """The documents before they were cut into passages, if they were."""
        searched, folder = self.documents, self._folder / "documents"
        return Documents(folder, _WHOLE) if (folder / f"{_WHOLE}summary.json").exists() else searched

    def page(self, request: Listing, shown: int | None = None) -> dict[str, Any]:
        """Whole documents from `start` on, as many as suit one message."""
        rows, found, chars = self.whole.among_first(shown), [], 0
        for row in range(request.start, rows):
            found.append(self.whole.get(row))
            if (chars := chars + len(found[-1]["text"]) + len(found[-1]["label"] or "")) > _PAGE_CHARS:
                break
        return {"documents": found, "more": request.start + len(found) < rows}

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
    """Builds one index under a lock, since a search and a server may both need it."""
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
                sync(path)
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
