"""Runs classification harnesses in this process, against a scripted model."""

import zlib
from array import array
from base64 import b64encode

import pytest

from meta_harness.core.resources import resource
from meta_harness.harness import BaseHarness, Example
from meta_harness.harness.base import connect
from meta_harness.harness.retrieval import Bm25, unit
from meta_harness.harness.text import words

SEEDS = {
    path.stem: path.read_text() for path in sorted(resource("data", "seeds", "classification").glob("*.py"))
}
ROWS = [
    ("my card was stolen on the bus", ("lost",)),
    ("I lost my card yesterday", ("lost",)),
    ("cannot find the card anywhere", ("lost",)),
    ("please refund this payment", ("refund",)),
    ("I want my money refunded", ("refund",)),
    ("refund the card payment", ("refund",)),
    ("the app crashes at start", ("bug",)),
    ("the screen freezes in the app", ("bug",)),
]


def example(text, labels):
    return Example(text, "; ".join(labels), labels)


def hashed_embeddings(texts):
    """Stands in for the embedding model: each word has one of 64 axes."""
    axes = [unit({zlib.crc32(word.encode()) % 64: 1.0 for word in words(text) or [""]}) for text in texts]
    return [[weights.get(axis, 0.0) for axis in range(64)] for weights in axes]


class ScriptedServices:
    """Replies with the first choice if there are any, else with `replies` in turn, the last for ever."""

    def __init__(self, replies):
        self.replies, self.calls = list(replies), []
        self.corpus = Bm25()

    def request(self, service, /, **arguments):
        if service == "embed":
            return [b64encode(array("f", vector)) for vector in hashed_embeddings(arguments["texts"])]
        if service == "corpus":
            return map(vars, self.corpus.search(arguments["query"], arguments["k"]))
        self.calls.append(arguments)
        if arguments["choices"]:
            return {"text": arguments["choices"][0]}
        return {"text": self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]}

    def log(self, name, value):
        pass


@pytest.fixture
def build_classifier(monkeypatch):
    """Returns a harness that has learned `rows`, and the list of its model calls."""
    for name in ("_services", "model", "corpus", "domain", "description", "labels", "multi_label"):
        monkeypatch.setattr(BaseHarness, name, getattr(BaseHarness, name, None), raising=False)

    def build(source, rows=ROWS, replies=("lost",), *, freeze=True):
        services = ScriptedServices(replies)
        labels = sorted({label for _, found in rows or ROWS for label in found})
        connect(services, {"labels": labels, "multi_label": any(len(found) > 1 for _, found in rows)})
        namespace = {}
        exec(source, namespace)
        harness = namespace["Harness"]()
        for row in rows:
            services.corpus.add(example(*row))
            harness.learn(example(*row))
        if freeze:
            harness.freeze()
        return harness, services.calls

    return build
