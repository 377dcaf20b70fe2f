"""Which stored results are current: those of the present data, model and objective."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from meta_harness.config import Config
from meta_harness.config.search import ObjectiveConfig
from meta_harness.corpus.identity import corpus_identity, file_digests
from meta_harness.datasets.load import Dataset
from meta_harness.domains.base import Domain
from meta_harness.records import digest

REVISION = 2
"""Raise it when a change to meta-harness itself can change a score. Stored trials then stop being current."""
SETUP_PREFIX = f"r{REVISION}-"


@dataclass(frozen=True)
class Scope:
    """What the views filter on."""

    setups: dict[str, str]
    """For each dataset, a digest of all that decides a trial besides its source and its sample."""
    samples: str
    """A digest of every split's rows."""
    id: str
    """Changes whenever a score on the search split could."""
    labels: dict[str, list[str]]
    objective: ObjectiveConfig
    repeats: int
    corpus: str = ""
    """A digest of what the corpus is made from, and of the embedding model."""
    images: dict[str, str] = field(default_factory=dict)
    """The id of each image that was rebuilt since the workspace first saw it."""

    @property
    def sealed_id(self) -> str:
        """Changes whenever a score on any split could."""
        return digest(self.id, self.samples)


def is_outdated(setups: Iterable[str]) -> bool:
    """Whether an earlier revision made all of these."""
    return not any(setup.startswith(SETUP_PREFIX) for setup in setups)


def scope_of(
    config: Config, domain: Domain, datasets: dict[str, Dataset], images: dict[str, str] | None = None
) -> Scope:
    images = images or {}
    corpus = corpus_identity(domain.root, config.corpus, datasets.values(), domain.cleans_corpus)
    if type(domain).shape_document is not Domain.shape_document and not config.corpus.files:
        # Such a domain may put columns into its documents that are no part of a sample's id.
        trains = [domain.root / table.train for table in config.all_datasets().values() if table.train]
        corpus = digest(corpus, file_digests(path for path in trains if path.is_file()))
    shared: list[Any] = [
        corpus,
        domain.name,
        domain.identity(),
        config.task.description,
        config.task.learning,
        config.model.identity(),
        # A trial's cost is a metric too.
        config.model.model_dump(include={"price"}),
        config.sandbox.model_dump(include={"kind", "image", "memory_mb", "max_requests"}),
        # The default is an int, and the same value read from a file is not.
        float(config.sandbox.timeout_s),
        images,
    ]
    ids = {
        name: {split: [sample.sample_id for sample in samples] for split, samples in dataset.splits.items()}
        for name, dataset in datasets.items()
    }
    setups = {
        name: SETUP_PREFIX + digest(shared, name, dataset.labels, dataset.multi_label, ids[name]["train"])
        for name, dataset in datasets.items()
    }
    search = {name: sorted(splits["search"]) for name, splits in ids.items()}
    return Scope(
        setups=setups,
        samples=digest(ids, setups),
        id=digest(setups, search, config.objective.model_dump(), config.search.repeats),
        labels={name: list(dataset.labels) for name, dataset in datasets.items() if domain.has_labels},
        objective=config.objective,
        repeats=config.search.repeats,
        corpus=corpus,
        images=images,
    )
