"""What candidates are scored on: settings, domain and data, as they were read at one moment."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from meta_harness.analysis.scope import Scope
from meta_harness.core.config import Config
from meta_harness.core.config.model import ModelConfig
from meta_harness.domains.base import Domain
from meta_harness.errors import InputError
from meta_harness.inputs.corpus.entries import corpus_files, corpus_identity, file_digests
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.records import SETUP_PREFIX, Sample, digest
from meta_harness.store.machine import installed_elsewhere

_APP_KEYS = {"entry", "command", "prompt", "hosts", "env"}
_PLAIN_KEYS = {"provider", "name", "domain", "kind", "image", "entry", "metric", "minimize"}


@dataclass(frozen=True)
class Task:
    config: Config
    domain: Domain
    datasets: dict[str, Dataset]
    scope: Scope
    """Says which stored results belong to this task."""

    @classmethod
    def of(
        cls,
        config: Config,
        domain: Domain,
        datasets: dict[str, Dataset],
        images: dict[str, str] | None = None,
    ) -> Self:
        """`images` holds the id of each container image that was rebuilt."""
        return cls(config, domain, datasets, _scope_of(config, domain, datasets, images or {}))

    @property
    def root(self) -> Path:
        return self.domain.root

    @property
    def has_files(self) -> bool:
        return any(dataset.files for dataset in self.datasets.values())

    def samples(self, split: str) -> list[Sample]:
        return [sample for dataset in self.datasets.values() for sample in dataset.splits.get(split, ())]

    def with_model(self, model: ModelConfig) -> Self:
        if self.config.app:
            # The app goes on asking for the model that this one replaces.
            model = model.model_copy(update={"aliases": self.config.model.names})
        config = self.config.model_copy(update={"model": model})
        return self.of(config, self.domain, self.datasets, self.scope.images)

    def judges(self) -> dict[str, ModelConfig]:
        """The models that grade or play a user, by the tables that name them."""
        custom = self.config.custom
        own = {"custom.judge": custom.judge, "custom.user.model": custom.user and custom.user.model}
        return {
            next((table for table, model in own.items() if model == judge), "model"): judge
            for judge in self.domain.judges
        }

    def described(self, dataset: Dataset) -> dict[str, Any]:
        """What a harness is told."""
        return {
            "domain": self.domain.name,
            "description": self.config.task.description,
            "labels": list(dataset.labels),
            "multi_label": dataset.multi_label,
            "tools": self.domain.tools(),
            "has_labels": self.domain.has_labels,
            "columns": list(dataset.columns),
            "structured": dataset.structured or self.domain.conversational,
            "conversational": self.domain.conversational,
            "runs_apps": self.domain.runs_apps,
        }


def app_environment(config: Config, root: Path) -> str | None:
    """What is installed for the app: here or, where a copy of the workspace is only read, at the last run."""
    if not config.app:
        return None
    from meta_harness.runtime.installed import environment_identity

    return installed_elsewhere(root).get("app") or environment_identity(config.app, root)


def _refuse_data_as_documents(config: Config, domain: Domain) -> None:
    hidden = {path.resolve() for path in domain.files()} - {
        (domain.root / name).resolve() for name in config.custom.files
    }
    for path in corpus_files(domain.root, config.corpus):
        if hidden.intersection((whole := path.resolve(), *whole.parents)):
            raise InputError(
                f"{path} is among the documents and is the task's data, which candidates must not read. "
                "Move it, or list it in `exclude` under [corpus]."
            )


def _scope_of(config: Config, domain: Domain, datasets: dict[str, Dataset], images: dict[str, str]) -> Scope:
    if config.corpus.folder:
        _refuse_data_as_documents(config, domain)
    corpus = corpus_identity(domain.root, config.corpus, datasets.values(), domain.cleans_corpus)
    if type(domain).shape_document is not Domain.shape_document and config.corpus.is_train:
        # Such a domain may put columns into its documents that are no part of a sample's id.
        trains = [domain.root / table.train for table in config.all_datasets().values() if table.train]
        corpus = digest(corpus, file_digests(path for path in trains if path.is_file()))
    digests: dict[str, Any] = {"scorer": domain.identity(), "environment": None}
    shared: list[Any] = [
        corpus,
        domain.name,
        digests["scorer"],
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
    if config.app:
        digests["environment"] = app_environment(config, domain.root)
        shared += [config.app.model_dump(mode="json", include=_APP_KEYS), digests["environment"]]
    # Only where they are set, so that the results of a task without them keep their scope.
    if config.corpus.source:
        shared.append(config.corpus.source)
    if config.models or config.model.aliases:
        routes = sorted(config.all_models().items())
        shared.append(
            [
                (table, each.identity(), each.model_dump(include={"price", "aliases"}))
                for table, each in routes
            ]
        )
    if config.objective.is_timed:
        # Other trials may have no latency, or count parallel calls that were cached one after another.
        shared.append("timed")
    ids = {
        name: {split: [sample.sample_id for sample in samples] for split, samples in dataset.splits.items()}
        for name, dataset in datasets.items()
    }
    setups = {
        name: SETUP_PREFIX + digest(shared, name, dataset.labels, dataset.multi_label, ids[name]["train"])
        for name, dataset in datasets.items()
    }
    digests |= {"version": SETUP_PREFIX, "corpus": corpus, "images": images}
    search = {name: sorted(splits["search"]) for name, splits in ids.items()}
    return Scope(
        setups=setups,
        samples=digest(ids, setups),
        id=digest(setups, search, config.objective.identity(), config.search.repeats),
        labels={name: list(dataset.labels) for name, dataset in datasets.items() if domain.has_labels},
        objective=config.objective,
        repeats=config.search.repeats,
        corpus=corpus,
        images=images,
        is_app=config.app is not None,
        free_feedback=domain.free_feedback,
        skipped=tuple(row for dataset in datasets.values() for row in dataset.skipped),
        parts=_parts(config, ids, digests),
    )


def _parts(config: Config, ids: dict[str, dict[str, list[str]]], digests: dict[str, Any]) -> dict[str, str]:
    """A value is readable up to a `#`, after which comes a digest of what is long or may be secret."""
    settings = {
        "model": config.model.identity() | config.model.model_dump(include={"price", "aliases"}),
        "task": config.task.model_dump(include={"domain", "description", "learning"}),
        "sandbox": config.sandbox.model_dump(include={"kind", "image", "memory_mb", "max_requests"})
        | {"timeout_s": float(config.sandbox.timeout_s)},
        "app": config.app.model_dump(mode="json", include=_APP_KEYS) if config.app else {},
        "corpus": {"source": config.corpus.source},
        "objective": config.objective.identity(),
        "search": {"repeats": config.search.repeats},
        **{
            f"models.{name}": each.identity() | each.model_dump(include={"price", "aliases"})
            for name, each in config.models.items()
        },
    }
    parts = {name: f"#{digest(value)}" for name, value in digests.items()}
    for table, values in settings.items():
        for key, value in values.items():
            is_plain = isinstance(value, int | float) or key in _PLAIN_KEYS
            if value is not None:
                parts[f"[{table}] {key}"] = str(value) if is_plain else f"#{digest(value)}"
    for name, splits in ids.items():
        for split, rows in splits.items():
            parts[f"rows {split} {name}"] = f"{len(rows)}#{digest(rows)}"
    return parts
