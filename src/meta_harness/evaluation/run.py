"""One run of a command that writes: the lock, the budget, the model and the sandbox that it holds."""

import asyncio
import resource
import secrets
import time
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from meta_harness.analysis.scope import scope_of
from meta_harness.analysis.session import Analysis
from meta_harness.config.model import ModelConfig
from meta_harness.evaluation.observer import Observer
from meta_harness.garbage import collected_rarely
from meta_harness.models.budget import Budget
from meta_harness.models.gateway import Gateway
from meta_harness.models.ledger import Ledger
from meta_harness.records import Candidate
from meta_harness.sandbox.base import Sandbox
from meta_harness.sandbox.choose import open_sandbox
from meta_harness.store.candidates import register
from meta_harness.store.charges import store_charges
from meta_harness.store.lock import writer_lock
from meta_harness.store.repair import repair
from meta_harness.store.sources import edited
from meta_harness.store.tables import Store
from meta_harness.workspace import Workspace

if TYPE_CHECKING:
    from meta_harness.cluster.pool import Cluster
    from meta_harness.corpus.service import CorpusService

T = TypeVar("T")

# A reader holds the lock for a moment when it registers an edited file.
LOCK_WAIT_S = 2.0
_FILES_A_TRIAL = 3
_OTHER_FILES = 64


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


class Run:
    """The workspace's only writer while it is open. Opening an earlier `run_id` continues its budget."""

    def __init__(
        self, workspace: Workspace, observer: Observer | None = None, run_id: str | None = None
    ) -> None:
        self.workspace = workspace
        self.config = workspace.config
        self.domain = workspace.domain
        self.observer = observer or Observer()
        self.run_id = run_id or new_run_id()
        self.store = Store(workspace.layout.store)
        self.calls_in_flight = 0
        """Model calls that a trial is waiting for."""
        files = (*self.domain.files(), *(workspace.root / file for file in self.config.corpus.files))
        self.hidden = (workspace.root, *(path.resolve() for path in files))
        self._prepared = False
        self.cluster: Cluster | None = None
        """Where `evaluate` runs its sandboxes, if not here."""

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(writer_lock(self.workspace.layout, LOCK_WAIT_S))
            stack.enter_context(collected_rarely())
            for note in repair(self.workspace.layout):
                self.observer.note(note)
            catalog = self._load()
            # Trials may pull an image that was not there to be seen at the start.
            stack.callback(self.workspace.rebuilt_images)
            for dataset in self.datasets.values():
                for note in dataset.notes:
                    self.observer.note(note)
            self.store.sweep()
            self.analysis = stack.enter_context(Analysis(catalog))
            self.register([(candidate, None) for candidate in edited(self.workspace.layout, self.analysis)])
            self.ledger = stack.enter_context(Ledger(self.workspace.layout.ledger))
            self.store_charges()
            stack.callback(self.store_charges)
            self.budget = Budget(self.config.budget, self.ledger, self.run_id)
            self._runner = stack.enter_context(asyncio.Runner())
            self.gateway = Gateway(self.config.model, self.ledger, self.budget)
            self._gateways: dict[str, Gateway] = {}
            stack.callback(lambda: self.wait(self._close()))
            self._open_cluster(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @cached_property
    def sandbox(self) -> Sandbox:
        self.observer.begin("Preparing the sandbox", 0, 1)
        try:
            sandbox = open_sandbox(self.config.sandbox, owner=self.workspace.root, hidden=self.hidden)
        finally:
            self.observer.end()
        self.observer.note(f"Sandbox: {sandbox.description}")
        return sandbox

    @cached_property
    def concurrency(self) -> int:
        """Trials at once. Raises the limit on open files to fit, so read it before starting a sandbox."""
        wanted = self.domain.concurrency
        needed = _OTHER_FILES + _FILES_A_TRIAL * wanted
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        if soft != resource.RLIM_INFINITY and soft < allowed:
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        fitting = max(1, (allowed - _OTHER_FILES) // _FILES_A_TRIAL)
        if fitting < wanted:
            self.observer.note(
                f"Running {fitting} trials at once, not {wanted}: the limit on open files is {hard}. "
                f"`ulimit -n {needed}` allows them all."
            )
        return fitting

    @cached_property
    def corpus(self) -> "CorpusService":
        from meta_harness.corpus.service import CorpusService

        folder = self.workspace.layout.corpora
        corpus = CorpusService(
            self.domain, self.datasets, self._corpus_id, folder, self.observer.note, self.budget.check_time
        )
        self._stack.callback(corpus.close)
        return corpus

    async def prepare_domain(self) -> None:
        """Raises what would keep every trial from running. Only the first call does any work."""
        if not self._prepared:
            for note in await self.domain.prepare():
                self.observer.note(note)
            for judge in self.domain.judges:
                await self.gateway_to(judge).prepare()
            self._prepared = True

    def gateway_to(self, model: ModelConfig) -> Gateway:
        """The way to any model, under this run's one cache and budget."""
        if model == self.gateway.config:
            return self.gateway
        key = model.model_dump_json()
        if key not in self._gateways:
            self._gateways[key] = Gateway(model, self.ledger, self.budget)
        return self._gateways[key]

    @contextmanager
    def under(self, model: ModelConfig) -> Iterator[Self]:
        """This run with another base model. Only its own views call its stored trials current."""
        other = copy(self)
        # Both are made on first use, and would otherwise be made again for each model.
        other.sandbox, other.corpus = self.sandbox, self.corpus
        other.config, other.gateway = self.config.model_copy(update={"model": model}), self.gateway_to(model)
        scope = scope_of(other.config, self.domain, self.datasets, self.images)
        other.setups, other.scope, other.sealed_scope = scope.setups, scope.id, scope.sealed_id
        with Analysis(self.workspace.catalog_of(scope, self.datasets)) as other.analysis:
            yield other

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on the run's event loop. If a signal interrupts, it is cancelled and cleans up."""
        task = self._runner.get_loop().create_task(work)
        try:
            return self._runner.run(_result(task))
        finally:
            if not task.done():
                task.cancel()
                self._runner.get_loop().run_until_complete(asyncio.wait([task]))

    def join_labels(self) -> None:
        """Makes the labels that were sent in part of the data. Call it before any trial."""
        from meta_harness.serving.labels import join_labels

        if count := join_labels(self.workspace, self.analysis):
            self.observer.note(f"{count:,} new label(s) joined the data.")
            self.analysis = self._stack.enter_context(Analysis(self._load()))
            vars(self).pop("corpus", None)

    def register(self, entries: Sequence[tuple[Candidate, str | None]]) -> None:
        """Stores candidates, each with the reason for its rejection if any: all of them or none."""
        register(self.workspace.layout, self.analysis, entries)

    def store_charges(self) -> None:
        """Copies what has been paid from the ledger to Parquet."""
        store_charges(self.ledger, self.store)

    def _load(self) -> Path:
        """Reads the data, and returns its catalog."""
        loaded = self.workspace.load()
        self.datasets, self.setups, self.scope = loaded.datasets, loaded.scope.setups, loaded.scope.id
        self.sealed_scope, self.images = loaded.scope.sealed_id, loaded.scope.images
        self._corpus_id = loaded.scope.corpus
        return loaded.catalog

    def _open_cluster(self, stack: ExitStack) -> None:
        if self.config.cluster.scheduler and not self.domain.servable:
            self.observer.note(f"[cluster] is not used: `{self.domain.name}` trials run on this machine.")
        elif self.config.cluster.scheduler:
            from meta_harness.cluster.pool import Cluster

            self.cluster = cluster = Cluster(self)
            stack.callback(lambda: self.wait(cluster.close()))

    async def _close(self) -> None:
        gateways = (self.gateway, *self._gateways.values())
        await asyncio.gather(self.domain.close(), *(gateway.close() for gateway in gateways))


async def _result(task: asyncio.Task[T]) -> T:
    return await task
