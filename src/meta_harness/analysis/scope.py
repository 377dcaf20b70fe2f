"""Which stored results are current: those of the present data, model and objective."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from meta_harness.core.config.search import ObjectiveConfig
from meta_harness.records import SETUP_PREFIX, digest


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
