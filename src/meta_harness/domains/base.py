"""What a domain provides, and how one is found."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import cached_property
from importlib.metadata import distribution, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from meta_harness.core.config import Config
from meta_harness.core.config.model import ModelConfig
from meta_harness.core.config.task import DatasetConfig
from meta_harness.core.metrics import COST_METRICS
from meta_harness.core.observer import Observer
from meta_harness.core.resources import load_plugin, resource
from meta_harness.errors import InputError
from meta_harness.inputs.corpus.entries import Entry
from meta_harness.inputs.datasets.load import Dataset, load_dataset
from meta_harness.records import Grade, Outcome, Sample, SolveLimits, Step
from meta_harness.store.machine import installed_elsewhere

if TYPE_CHECKING:
    from meta_harness.runtime.bundle import Bundle

ENTRY_POINT_GROUP = "meta_harness.domains"

Service = Callable[[dict[str, Any]], Awaitable[Any]]
"""Answers one kind of request from a harness. Its arguments are untrusted: raise RequestError if bad."""


class Attempt(Protocol):
    """One trial under way."""

    services: dict[str, Service]
    """What the harness may ask of the host. A domain may add to it."""

    steps: list[Step]
    """The trace so far."""

    resets: list[Callable[[], None]]
    """Called at each `restart`, and when the trial ends. A domain adds what undoes the trial's effects."""

    repeat: int

    @property
    def bundle(self) -> "Bundle | None":
        """The candidate, if it is an app and the domain `runs_apps`."""

    @property
    def refusal(self) -> str | None:
        """Why a model call could not be made under these settings, which fails the trial."""

    async def call(self, service: str, arguments: dict[str, Any]) -> Any:
        """Answers a request. `http` is one of an app's own client."""

    async def run(
        self, work: Callable[[], Awaitable[Outcome]], reruns: int = 0, terms: SolveLimits | None = None
    ) -> Outcome:
        """What `solve` does around the harness, for work that runs the candidate in another way."""

    def record(self, step: Step) -> None: ...

    def restart(self) -> None:
        """Forgets the last `solve`, so that the next is given the same replies by the call cache."""

    async def solve(self, query: str, terms: SolveLimits | None = None) -> Outcome:
        """Runs the harness's `solve` in the sandbox."""

    def file_paths(self) -> dict[str, str]:
        """Where the store has each of the sample's images and PDFs, by its reference."""

    async def retrieved(self) -> list[dict[str, str]]:
        """The `source` and `text` of what the prompts so far quote of the workspace's documents."""

    async def consult(self, model: ModelConfig, arguments: dict[str, Any], *, fresh: bool = False) -> str:
        """A call to one of the domain's `judges`: metered, cached and traced, but not as the candidate's."""

    async def play_user(self, model: ModelConfig, arguments: dict[str, Any], *, fresh: bool = False) -> Step:
        """As `consult`, under the role `user`. Returns a step to record, which has none of the request."""


class Domain(ABC):
    """Subclass this, and name the class in the `meta_harness.domains` entry point group."""

    name: ClassVar[str]
    has_labels: ClassVar[bool] = False
    """Whether answers come from a set of labels, which gives precision, recall and F1 a meaning."""
    control: ClassVar[str | None] = None
    """The seed that calls no model."""
    open_ended: bool = False
    """Whether the model's replies decide how long a trial goes on, so that no dry run can price one."""
    free_feedback: str = ""
    """Set it to `feedback` to have each line of a grade's feedback clustered into failure groups."""
    keeps_unscored: ClassVar[bool] = False
    """Whether to store the steps of an attempt that ends in an exception, in `unscored_steps`."""
    servable: ClassVar[bool] = True
    """Whether a harness needs only an input, so that it can be served and exported."""
    runs_apps: ClassVar[bool] = False
    """Whether it runs an app in a container of its own, from `Attempt.bundle`, in place of `solve`."""
    decontaminates_train: ClassVar[bool] = False
    """Whether train rows that repeat a search, test or ood input are kept out of the corpus."""
    conversational: bool = False
    """Whether a query is the JSON list of a conversation's messages."""

    def __init__(self, root: Path, config: Config) -> None:
        self.root = root
        self.config = config

    @property
    def instructions(self) -> Path:
        """Markdown that tells the proposer about this domain."""
        return resource("proposer", "prompts", f"{self.name}.md")

    @property
    def concurrency(self) -> int:
        """Trials at once."""
        return self.config.model.concurrency

    async def survey(self, observer: Observer, quick: bool) -> bool:
        """Called under the writer's lock, after `load`. True if that would now give other samples.

        With `quick`, it does nothing slow, such as building images.
        """
        return False

    async def prepare(self) -> list[str]:
        """Called once a run, before anything is spent. Raises if no trial could run; returns notes."""
        return []

    async def close(self) -> None:  # noqa: B027 - most domains hold nothing open
        """Called when a run ends, whether or not `prepare` was."""

    @property
    def judges(self) -> list[ModelConfig]:
        """The models that grade or play a user, whose keys and prices are checked before any spending."""
        return []

    def tools(self) -> list[dict[str, Any]]:
        """The schemas that a harness finds in `self.tools`. The service `tool` answers their calls."""
        return []

    def services(self, attempt: Attempt) -> dict[str, Service]:
        """What a harness may ask of the host besides the model and the corpus, while it learns too."""
        return {}

    def seeds(self) -> dict[str, Path]:
        """The bundled harnesses by name, in the order to evaluate them."""
        return {path.stem: path for path in sorted(resource("data", "seeds", self.name).glob("[!_]*.py"))}

    def files(self) -> list[Path]:
        """Every file that decides a score. Untrusted code is kept from them."""
        return [
            self.root / name
            for table in self.config.all_datasets().values()
            for name in (table.train, table.search, table.test, *table.ood)
            if name
        ]

    def images(self) -> list[str]:
        """The container images that decide a score, besides the sandbox's. Asked once the data is loaded."""
        return []

    def installed_packages(self) -> dict[str, str]:
        """The version on this machine of each package that grading depends on."""
        return {}

    @cached_property
    def packages(self) -> dict[str, str]:
        """Those versions for `identity`: where a copy of the workspace is only read, the last run's."""
        record = installed_elsewhere(self.root)
        return dict(record["packages"]) if "packages" in record else self.installed_packages()

    def identity(self) -> Any:
        """JSON that changes whenever the same answer would be graded differently."""
        return 1

    def load(self, name: str, table: DatasetConfig) -> Dataset:
        return load_dataset(self.root, name, table, categorical=self.has_labels)

    def labelled(self, sample: Sample, replaced: Sample | None = None) -> Sample:
        """A row whose label was sent in, as `load` would give it. Raises InputError if it is unusable."""
        return sample

    def can_grade(self, sample: Sample) -> bool:
        """Whether a train row has all that grading needs, as the other splits' rows must."""
        return True

    def missing_columns(self) -> list[str]:
        """Columns that grading may read and a label for a new input lacks. If any, such rows join train."""
        return []

    @property
    def cleans_corpus(self) -> bool:
        """Only solved problems can give a held-out answer away. A help page is there to hold the answer."""
        corpus = self.config.corpus
        if corpus.solved is not None:
            return corpus.solved
        return not corpus.folder and (self.decontaminates_train or bool(corpus.files and corpus.label))

    def source_cell(self, sample: Sample) -> str:
        """The sample's cell in the column `[corpus] source`."""
        raise InputError('[corpus] source needs [task] domain = "custom". Leave it out.')

    def shape_document(self, entry: Entry) -> Entry:
        """A train row or a row of `[corpus]` as a harness finds it. `identity` must change when this does."""
        return entry

    def metrics(self, datasets: dict[str, Dataset]) -> set[str]:
        """The metrics that an objective may name."""
        return {"accuracy", *COST_METRICS}

    async def answer(self, text: str, attempt: Attempt) -> Outcome:
        """Has the harness solve a request that `serve` was sent."""
        return await attempt.solve(text)

    @abstractmethod
    async def run_trial(self, sample: Sample, dataset: Dataset, attempt: Attempt) -> Grade:
        """Has the harness solve the sample, and grades it. Raises where the fault is not the candidate's."""


def load_domain(root: Path, config: Config) -> Domain:
    # Our own first, since reading every installed package's entry points is slow.
    found = distribution("meta-harness-flows").entry_points.select(group=ENTRY_POINT_GROUP)
    if config.task.domain not in found.names:
        found = entry_points(group=ENTRY_POINT_GROUP)
    if config.task.domain not in found.names:
        raise InputError(
            f"There is no domain `{config.task.domain}`. Set [task] domain to one of: "
            f"{', '.join(sorted(found.names))}."
        )
    entry = found[config.task.domain]
    kind: type[Domain] = load_plugin(entry, Domain)
    if getattr(kind, "name", None) != entry.name:
        raise InputError(f'{entry.value} must set `name = "{entry.name}"`, as its entry point does.')
    return kind(root, config)


def failed(outcome: Outcome) -> Grade:
    """The grade of an attempt that gave no answer."""
    return Grade(outcome.status, error=outcome.error, error_site=outcome.error_site)
