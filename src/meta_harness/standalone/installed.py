"""Corpus search and embeddings for an exported harness, where meta-harness is installed."""

from base64 import b64encode
from pathlib import Path
from typing import Any

from meta_harness.errors import MetaHarnessError
from meta_harness.inputs.corpus.embedding import Embedder
from meta_harness.inputs.corpus.library import Library
from meta_harness.inputs.corpus.request import Embed, Search, parse


class Installed:
    """Builds its indexes in the export's folder, on first use."""

    def __init__(self, folder: Path, task: dict[str, Any]) -> None:
        self._is_train = task["corpus_is_train"]
        self._embedder = Embedder(folder, task["embedding_model"])
        self._library = Library(folder / "corpus", _lost, self._embedder, lambda: None)

    def answer(self, service: str, arguments: dict[str, Any], shown: int) -> Any:
        """`shown` counts the train rows that the harness has been given."""
        if service == "corpus":
            return self._library.search(parse(Search, arguments), shown if self._is_train else None)
        vectors = self._embedder.embed(parse(Embed, arguments).texts)
        return [b64encode(vector.tobytes()).decode() for vector in vectors]


def _lost(folder: Path) -> None:
    raise MetaHarnessError(f"{folder.parent} has lost its documents. Export the harness again.")
