"""The default embedding model, for tests that need real vectors."""

from pathlib import Path

import pytest

from meta_harness.core.config.task import CorpusConfig
from meta_harness.errors import MetaHarnessError
from meta_harness.inputs.corpus.embedding import Embedder


@pytest.fixture
def embedder(missing):
    found = Embedder(Path(), CorpusConfig().embedding_model)
    try:
        assert found.version
    except MetaHarnessError as error:
        missing(str(error))
    return found
