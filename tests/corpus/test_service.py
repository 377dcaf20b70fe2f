"""The corpus as a harness in a real sandbox meets it."""

import json

import pytest

from meta_harness.core.observer import Observer
from meta_harness.domains.classification import Classification
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.workspace import Workspace
from tests.support.workspaces import write_rows

NEAREST = """
def solve(self, query):
    return {"label": self.corpus.search(query.split()[-1], 1)[0].label}
"""
STAGED = """
def retrieve(self, query, context):
    return self.corpus.search(query.split()[-1], 4)[:1]

def solve(self, query):
    return {"label": self.retrieve(query, {})[0].label}
"""


def logged(folder, name):
    rows = folder.sql("select output from steps where kind = 'state' and input = ? order by output", name)
    return [json.loads(output) for (output,) in rows]


@pytest.mark.parametrize("body", [NEAREST, STAGED], ids=["in solve", "in retrieve"])
def test_a_search_is_one_step_with_scores_and_labels(folder, body):
    assert folder.evaluate("near", body)["score"] == 1
    steps = folder.sql("select output from steps where kind = 'retrieve'")
    assert len(steps) == 12
    assert all(json.loads(output)[0]["score"] > 0 for (output,) in steps)
    assert folder.sql("select distinct retrieved_labels = [target] from trials where split = 'search'") == [
        (True,)
    ]


def test_online_a_row_is_found_only_once_it_has_been_shown(folder):
    body = """
    online = True

    def __init__(self):
        self.log("loaded", len(self.corpus.search("ticket", 99)))

    def solve(self, query):
        found = [each.text for each in self.corpus.search("ticket", 99)]
        self.log("fair", found == [example.input for example in self.examples])
        return {"label": "login"}
    """
    folder.run_trials("online", body)
    assert logged(folder, "loaded") == [0]
    assert logged(folder, "fair") == [True] * (6 + 12)


def test_bad_arguments_can_be_caught_by_the_harness(folder):
    body = """
    def freeze(self):
        import re

        filters = [{"where": {"nope": 1}}, {"where": {"label": {}}}]
        for arguments in [{"k": -1}, {"k": "5"}, {"mode": "x"}, *filters]:
            try:
                self.corpus.search("ticket", **arguments)
            except RequestError as error:
                self.log("refused", [re.search(r"\\b(k|mode|where)\\b", str(error))[1]])
        for texts in ["one text", [1], None]:
            try:
                self.embed(texts)
            except RequestError as error:
                self.log("refused", [str(error).split("`")[1]])
        self.log("nothing", self.embed([]))
    """
    folder.run_trials("bad", body)
    assert [name for (name,) in logged(folder, "refused")] == [
        *["embed"] * 3,
        "k",
        "k",
        "mode",
        *["where"] * 2,
    ]
    assert logged(folder, "nothing") == [[]]


def test_files_are_cleaned_and_only_the_user_hears_of_it(folder):
    rows = [
        {"problem": "Search ticket 0, about my INVOICE!", "solution": "leak", "topic": "a"},
        {"problem": "test ticket 1 about my password please", "solution": "leak", "topic": "a"},
        {"problem": "a ticket on fractions", "solution": "1/2", "topic": "a"},
        {"problem": "a ticket on circles", "solution": "pi", "topic": "b"},
    ]
    (folder.root / "solved.jsonl").write_text("\n".join(map(json.dumps, rows)))
    folder.configure(
        corpus={"files": ["solved.jsonl"], "text": "problem", "label": "solution", "metadata": ["topic"]}
    )
    body = """
    def freeze(self):
        self.log("all", [each.label for each in self.corpus.search("ticket")])
        self.log("some", [each.metadata for each in self.corpus.search("ticket", where={"topic": "b"})])
    """
    folder.write("reader", body)
    notes, observer = [], Observer()
    observer.note = notes.append
    with folder.open(observer=observer) as run:
        run.loop.wait(run.evaluator.evaluate(run.results.resolve("reader.py")))
    assert logged(folder, "all") == [["1/2", "pi"]]
    assert logged(folder, "some") == [[{"topic": "b"}]]
    assert sum("2 documents, after dropping 2" in note for note in notes) == 1
    assert not folder.sql("select 1 from steps where concat(input, output, detail) like '%dropp%'")


def test_a_domain_can_shape_and_clean_its_train_split(folder):
    train = [("test ticket 0 about my invoice again", "login"), ("old invoice", "billing")]
    write_rows(folder.root / "train.csv", train)
    with folder.open() as run:
        run.project.domain.decontaminates_train = True
        run.project.domain.shape_document = lambda entry: entry._replace(label=entry.label.upper())
        found = [
            run.loop.wait(run.evaluator.runner.corpus.search("main", n, {"query": "invoice"}, print))
            for n in (1, 2)
        ]
    assert [[each["label"] for each in hits] for hits in found] == [[], ["BILLING"]]


def test_results_belong_to_the_corpus_and_the_embedding_model(folder):
    def scope():
        return Workspace(folder.root).load()[0].scope.id

    scopes = [scope()]
    folder.configure(corpus={"embedding_model": "another/model"})
    scopes.append(scope())
    folder.configure(corpus={"files": ["notes.csv"]})
    with pytest.raises(InputError, match=r"notes\.csv"):
        scope()
    for text in ("one", "two"):
        write_rows(folder.root / "notes.csv", [(text, "x")])
        scopes.append(scope())
    assert len(set(scopes)) == 4
    assert scope() == scopes[-1]


def test_every_column_counts_where_a_domain_shapes_its_documents(folder, monkeypatch):
    monkeypatch.setattr(Classification, "shape_document", lambda self, entry: entry)
    corpora = set()
    for topic in ("algebra", "geometry"):
        (folder.root / "train.csv").write_text(f"text,category,topic\nan invoice,billing,{topic}\n")
        corpora.add(Workspace(folder.root).load()[0].scope.corpus)
    assert len(corpora) == 2


def test_a_broken_embedding_model_is_not_the_candidates_fault(folder):
    (folder.root / "model/onnx").mkdir(parents=True)
    for name in ("onnx/model.onnx", "tokenizer.json"):
        (folder.root / "model" / name).write_text("damaged")
    folder.configure(corpus={"embedding_model": "model"})
    with pytest.raises(MetaHarnessError, match="Cannot run the embedding model"):
        folder.run_trials("dense", "def solve(self, query):\n    return self.embed([query])")
    assert not folder.sql("select 1 from trials where split = 'search'")


def test_meaning_is_found_without_a_shared_word(folder, embedder):
    body = """
    def freeze(self):
        self.log("found", [self.corpus.search("package delivery", 1, mode="dense")[0].label])
        self.log("vectors", self.embed(["a parcel"]))
    """
    folder.run_trials("dense", body)
    assert logged(folder, "found") == [["shipping"]]
    assert logged(folder, "vectors") == [embedder.embed(["a parcel"]).tolist()]
    assert folder.sql("select input, output from steps where kind = 'embed'") == [
        ("a parcel", "1 by 384 numbers")
    ]
