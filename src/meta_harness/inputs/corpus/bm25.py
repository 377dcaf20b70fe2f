"""BM25 over a tantivy index. Terms come from our tokenizers, so no text is ever read as query syntax."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import tantivy
from tantivy import Occur, Query

from meta_harness.harness.text import Tokenizer, cjk_terms, latex_terms, words
from meta_harness.inputs.corpus.documents import Documents

TOKENIZERS: dict[str, Tokenizer] = {"words": words, "cjk": cjk_terms, "latex": latex_terms}
Hit = tuple[int, float]
"""A row and its score."""
_HEAP_BYTES = 512 << 20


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
