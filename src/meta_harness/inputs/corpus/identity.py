"""What a corpus is made from, without building it."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from meta_harness.core.config.task import CorpusConfig
from meta_harness.errors import InputError
from meta_harness.harness.text import words
from meta_harness.inputs.corpus.decontaminate import Instructions
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.records import digest

FORMAT = 1
"""Raised whenever the same files would give other documents, or other scores."""
MODEL_FILES = ("onnx/model.onnx", "tokenizer.json")


class Entry(NamedTuple):
    """One document, as the host keeps it."""

    text: str
    """What is searched, and what is compared with the held-out inputs."""
    label: str | None
    id: str
    metadata: dict[str, Any]
    """JSON. A filter matches a field's value, or any item of a list."""


def corpus_files(root: Path, config: CorpusConfig) -> list[Path]:
    """The user's files that decide what a search finds."""
    folder = root / config.embedding_model
    model = [folder / file for file in MODEL_FILES] if folder.is_dir() else []
    return [*(root / file for file in config.files), *model]


def held_out(datasets: Iterable[Dataset]) -> Iterator[str]:
    """Every input that a candidate is scored on."""
    for dataset in datasets:
        for split, samples in dataset.splits.items():
            if split != "train":
                yield from (sample.input for sample in samples)


def corpus_identity(root: Path, config: CorpusConfig, datasets: Iterable[Dataset], cleaned: bool) -> str:
    """Changes whenever a search could, the train split and the domain apart."""
    avoided = sorted(set(held_out(datasets))) if cleaned else None
    parts = [FORMAT, config.model_dump(exclude={"files"}), file_digests(corpus_files(root, config)), avoided]
    # Only where there are any, so that other corpora keep their identity and their results.
    instructions = Instructions(map(words, avoided or ()))
    return digest(*parts, *instructions.openings, *instructions.endings)


def file_digests(paths: Iterable[Path]) -> list[str]:
    digests = []
    for path in paths:
        try:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}. Check [corpus].") from None
    return digests
