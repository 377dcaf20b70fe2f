import errno
from types import SimpleNamespace

import numpy as np
import pytest

from meta_harness.core.config.task import CorpusConfig
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.inputs.corpus.embedding import Embedder
from meta_harness.inputs.corpus.entries import Entry, read_entries
from meta_harness.inputs.corpus.library import Library, Search, write_documents
from tests.support.classifiers import hashed_embeddings

HASHED = SimpleNamespace(version="hashed", embed=lambda texts: np.array(hashed_embeddings(texts), "f"))
MODES = ["bm25", "dense", "hybrid"]


def library(folder, texts, check=lambda: None):
    entries = (
        Entry(t, f"L{n % 2}", str(n), {"n": n, "tags": ["all", f"t{n % 3}"]}) for n, t in enumerate(texts)
    )
    return Library(folder, lambda draft: write_documents(draft, entries, None), HASHED, check)


def ids(corpus, query, shown=None, **options):
    return [int(found["id"]) for found in corpus.search(Search(query=query, **options), shown)]


@pytest.mark.parametrize("mode", MODES)
def test_ties_filters_and_unshown_rows_past_the_first_batch(tmp_path, mode):
    corpus = library(tmp_path, ["red apple"] * 10_005 + ["red"])
    assert ids(corpus, "red", mode=mode, k=3) == [10_005, 0, 1]
    assert ids(corpus, "red", 2, mode=mode) == [0, 1]
    assert ids(corpus, "red", mode=mode, k=2, where={"label": "L0", "tags": "t1"}) == [4, 10]
    assert ids(corpus, "red", mode=mode, where={"n": [10_002, "7"]}) == [7, 10_002]
    assert ids(corpus, "red", mode=mode, where={"n": []}) == ids(corpus, "red", mode=mode, k=0) == []


def test_scores_are_bm25_and_a_filter_adds_nothing(tmp_path):
    corpus = library(tmp_path, ["red red apple", "pear"])
    expected = np.log(2) * 2 * 2.2 / (2 + 1.2 * (0.25 + 0.75 * 3 / 2))
    for query, where, times in (("red", None, 1), ("red red", {"tags": "all"}, 2)):
        (found,) = corpus.search(Search(query=query, where=where))
        assert found["score"] == pytest.approx(times * expected)


def test_a_query_is_never_syntax(tmp_path):
    corpus = library(tmp_path, ["red apple", "green pear"])
    assert ids(corpus, '-red AND "(facets:* \0') == [0]
    assert ids(corpus, "pear", where={"tags": "all"}) == [1]
    assert ids(corpus, "*") == ids(corpus, "") == ids(corpus, "", where={"tags": "all"}) == []


def test_each_tokenizer_finds_what_it_is_for(tmp_path):
    corpus = library(tmp_path, [r"$x_2 + \sqrt{y}$", r"$\dfrac{x^{2}}{y}$", "他偷了车"])
    assert ids(corpus, r"\frac", tokenizer="latex") == ids(corpus, "^2", tokenizer="latex") == [1]
    assert ids(corpus, "车", tokenizer="cjk") == ids(corpus, "偷了") == [2]
    assert ids(corpus, "车") == []


@pytest.mark.parametrize("mode", MODES)
def test_an_empty_corpus_finds_nothing(tmp_path, mode):
    assert ids(library(tmp_path, []), "red", mode=mode) == []


def test_a_failed_build_leaves_nothing_and_a_finished_one_is_kept(tmp_path):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(MetaHarnessError, match="disk is full"):
        ids(library(tmp_path, ["red"], full), "red")
    assert [path.name for path in tmp_path.iterdir()] == ["documents"]
    (tmp_path / "bm25-words.draft").mkdir()
    (tmp_path / "bm25-words.draft/meta.json").write_text("left by a killed process")
    assert ids(library(tmp_path, []), "red") == [0]
    assert ids(library(tmp_path, [], full), "red") == [0]


def test_a_file_needs_only_a_text_column(tmp_path):
    path = tmp_path / "notes.csv"
    path.write_text("Text\nfirst note\n\nsecond note\n")
    entries = list(read_entries(path, CorpusConfig()))
    assert [(entry.text, entry.label) for entry in entries] == [("first note", None), ("second note", None)]
    with pytest.raises(InputError, match="no column 'answer'"):
        list(read_entries(path, CorpusConfig(label="answer")))


def test_a_vector_depends_on_its_text_alone_and_is_computed_once(embedder, tmp_path, monkeypatch):
    texts = ["short", "a much longer text " * 200, "", "short"]
    monkeypatch.setattr("meta_harness.inputs.corpus.embedding.user_cache_path", lambda _: tmp_path / "one")
    together = embedder.embed(texts)
    monkeypatch.setattr("meta_harness.inputs.corpus.embedding.user_cache_path", lambda _: tmp_path / "two")
    assert (together == np.concatenate([embedder.embed([text]) for text in texts])).all()
    assert np.linalg.norm(together, axis=1) == pytest.approx(1)
    monkeypatch.delattr(Embedder, "_compute")
    assert (embedder.embed(texts) == together).all()
