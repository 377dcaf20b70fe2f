"""The files of a workspace: its settings, its data, and the SQL views over what it has stored."""

from __future__ import annotations

import filecmp
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from meta_harness.analysis.connection import Analysis
from meta_harness.analysis.scope import check_measured, check_objective
from meta_harness.core.config import load_config
from meta_harness.core.resources import preloading, sql_digest
from meta_harness.errors import MetaHarnessError
from meta_harness.evaluation.sources import edited, hidden_paths
from meta_harness.records import digest
from meta_harness.sandbox.endpoint import rebuilt_images
from meta_harness.store.damage import find_damage
from meta_harness.store.files import atomic, read_index, write_text, writing
from meta_harness.store.generations import Generations
from meta_harness.store.layout import BusyError, Layout, for_reading, mirror_of, writer_lock
from meta_harness.store.machine import installed_elsewhere
from meta_harness.store.runs import settle_runs

if TYPE_CHECKING:
    from meta_harness.analysis.scope import Scope
    from meta_harness.domains.base import Domain
    from meta_harness.evaluation.task import Task
    from meta_harness.inputs.datasets.load import Dataset

_POINTER_KEYS = {"stamp", "files", "catalog", "images", "rebuilt"}
_KEEP_CATALOGS_S = 7 * 86400
# How long a writer and a reader wait for the Docker engine to name an image.
_ENGINE_WAIT_S, _READER_WAIT_S = 30.0, 1.0


class Project:
    """Reading never waits for a running search. Raises InputError where the folder is no valid workspace."""

    def __init__(self, root: str | os.PathLike[str] = ".") -> None:
        self.root = Path(root).resolve()
        self.config = load_config(self.root)
        self.layout = Layout(self.root)
        self.layout.check_path()

    @property
    def _pointer(self) -> Path:
        return self.layout.scopes / "current.json"

    @cached_property
    def domain(self) -> Domain:
        from meta_harness.domains.base import load_domain

        return load_domain(self.root, self.config)

    def analysis(self, *, register_edits: bool = True) -> Analysis:
        """Opens the views. The data is read again only if it or the settings have changed.

        With `register_edits`, an edited harness loses its score first, and a damaged file is set aside.
        """
        project = self.for_reading()
        if register_edits:
            project._repair()
        with ExitStack() as stack:
            analysis = stack.enter_context(project._open())
            settle_runs(project.layout)
            if register_edits and edited(project.layout, analysis, project.hidden):
                project._register_edits(analysis)
            stack.pop_all()
        return analysis

    def for_reading(self) -> Self:
        """Itself; or, if it is read-only, a copy that keeps what reading writes in a temporary folder."""
        if (layout := for_reading(self.layout)) is self.layout:
            return self
        other = copy(self)
        other.layout = layout
        return other

    @contextmanager
    def mirrored(self) -> Iterator[Self]:
        """A copy that reads the workspace as it is now, and whose writes are thrown away."""
        with tempfile.TemporaryDirectory(prefix="meta-harness-") as folder:
            other = copy(self)
            other.layout = mirror_of(self.layout, Path(folder).resolve(), set())
            yield other

    def image_names(self) -> list[str]:
        """The container images that trials may run in. The data must have been read."""
        sandbox = self.config.sandbox
        return sorted({*[sandbox.image] * (sandbox.kind != "local"), *self.domain.images()})

    def rebuilt_images(self) -> dict[str, str]:
        """Also notes those that are seen for the first time. The data must have been read."""
        return rebuilt_images(self.layout, self.image_names(), _ENGINE_WAIT_S)

    def datasets(self) -> dict[str, Dataset]:
        """The rows of the files, with the labels that have joined them. No sealed row was ever seen."""
        from meta_harness.evaluation.joined import read_joined, with_joined
        from meta_harness.evaluation.seen import seen_keys, without_seen

        datasets = {name: self.domain.load(name, table) for name, table in self.config.all_datasets().items()}
        return without_seen(
            with_joined(self.domain, datasets, read_joined(self.layout)), seen_keys(self.layout)
        )

    def read_task(self, images: dict[str, str] | None = None) -> Task:
        """Reads the data, and writes nothing."""
        from meta_harness.evaluation.task import Task

        return Task.of(self.config, self.domain, self.datasets(), images)

    def hidden(self) -> tuple[Path, ...]:
        """What no untrusted code may read."""
        return hidden_paths(self.root, self.config, self.domain)

    def load(self, wait_s: float = _ENGINE_WAIT_S, meanwhile: Sequence[str] = ()) -> tuple[Task, Path]:
        """Reads the data, and points `catalog.duckdb` at its results. Returns the views over them too.

        The modules named in `meanwhile` are imported while DuckDB builds those.
        """
        from meta_harness.evaluation.task import Task
        from meta_harness.inputs.corpus.entries import corpus_files

        files = [str(path) for path in (*self.domain.files(), *corpus_files(self.root, self.config.corpus))]
        files.append(str(self.layout.joined))
        if self.config.corpus.folder:
            files.append(str(self.root / self.config.corpus.folder))
        stamp = self._stamp(files)
        datasets = self.datasets()
        paths = [str(path) for each in datasets.values() if each.files for path in each.files.paths]
        # After an edit during the reading the old stamp stays, so that the next command reads again.
        if paths and stamp == self._stamp(files):
            files += sorted(paths)
            stamp = self._stamp(files)
        check_objective(self.config.objective, self.domain.metrics(datasets))
        self.layout.ensure()
        images = self.image_names()
        task = Task.of(self.config, self.domain, datasets, rebuilt_images(self.layout, images, wait_s))
        self._store_samples(task)
        with preloading(*meanwhile):
            catalog = self.catalog_of_scope(task.scope)
        if self.config.custom.own_scorer:
            with Analysis(catalog) as analysis:
                check_measured(self.config.objective, analysis)
        pointer = {
            "stamp": stamp,
            "files": files,
            "catalog": catalog.name,
            "scorer": digest(self.domain.identity()),
        }
        self._publish(catalog, pointer | {"images": images, "rebuilt": task.scope.images})
        return task, catalog

    def catalog_of(self, task: Task) -> Path:
        """The views over any task's results. What `catalog.duckdb` shows stays as it is."""
        self._store_samples(task)
        return self.catalog_of_scope(task.scope)

    def _store_samples(self, task: Task) -> None:
        from meta_harness.store.tables import Store, store_samples

        store = Store(self.layout.store)
        store.create()
        splits = (split for dataset in task.datasets.values() for split in dataset.splits.values())
        store_samples(store, task.scope.samples, chain.from_iterable(splits))

    def catalog_of_scope(self, scope: Scope) -> Path:
        """The same for a scope whose samples are stored, such as an earlier one."""
        self._build(catalog := self.catalog_path(scope), scope)
        return catalog

    def catalog_path(self, scope: Scope) -> Path:
        key = digest(self._tables(), scope.sealed_id, scope.skipped, sql_digest())
        return self.layout.scopes / f"{key}.duckdb"

    def unchanged_catalog(self) -> Path | None:
        """The views as the last command left them, unless the data or the settings have changed since."""
        pointer = read_index(self._pointer)
        if pointer.keys() >= _POINTER_KEYS and self.layout.catalog.exists():
            self.layout.ensure()
            catalog: Path = self.layout.scopes / pointer["catalog"]
            if (
                pointer["stamp"] == self._stamp(pointer["files"])
                and catalog.exists()
                and pointer["rebuilt"] == rebuilt_images(self.layout, pointer["images"], _READER_WAIT_S)
            ):
                return catalog
        return None

    def is_graded_as_before(self) -> bool:
        """Whether the scorer is that of those views. An installed package can change it, and no file."""
        return bool(read_index(self._pointer).get("scorer") == digest(self.domain.identity()))

    def _open(self) -> Analysis:
        catalog = self.unchanged_catalog() or self.load(_READER_WAIT_S)[1]
        with suppress(MetaHarnessError):
            if (analysis := Analysis(catalog)).generation.exists():
                return analysis
            analysis.close()
        # Loading builds a damaged catalog again, or one whose tables were pruned just before it was opened.
        return Analysis(self.load(_READER_WAIT_S)[1])

    def _repair(self) -> None:
        """Left to the next command while another writes."""
        if find_damage(self.layout):
            from meta_harness.store.repair import repair

            with suppress(BusyError), writer_lock(self.layout):
                for note in repair(self.layout):
                    print(note, file=sys.stderr)

    def _register_edits(self, analysis: Analysis) -> None:
        """Takes the old score from an edited file. A running writer keeps the version that it has read."""
        from meta_harness.evaluation.results import register

        with suppress(BusyError), writer_lock(self.layout):
            register(
                self.layout, analysis, [(each, None) for each in edited(self.layout, analysis, self.hidden)]
            )

    def _stamp(self, files: list[str]) -> str:
        # This file's time changes with an upgrade, which may read the same data differently.
        paths = [path for file in (__file__, *files) for path in (Path(file), *Path(file).rglob("*"))]
        found = [path.stat() for path in paths if path.exists()]
        times = [f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}" for stat in found]
        if elsewhere := installed_elsewhere(self.root):
            times.append(json.dumps(elsewhere))
        elif self.config.app:
            from meta_harness.runtime.installed import environment_identity

            times.append(environment_identity(self.config.app, self.root))
        return digest(self._tables(), self.config.model_dump(mode="json"), times, sql_digest())

    def _tables(self) -> str:
        """The folder that views read. It changes when the workspace is moved or compacted."""
        return str(Generations(self.layout.store).current)

    def _build(self, catalog: Path, scope: Scope) -> None:
        from meta_harness.analysis.catalog import build_catalog
        from meta_harness.store.tables import Store

        if catalog.exists() and not _opens(catalog):
            with writing(catalog):
                catalog.unlink(missing_ok=True)
        if not (catalog.exists() and _for_clients(catalog).exists()):
            with writing(catalog):
                catalog.parent.mkdir(exist_ok=True)
            if scope.parts:
                row = {"scope": scope.id, "sealed_scope": scope.sealed_id, "definition": scope.to_json()}
                Store(self.layout.store).append("scopes", [row], name=scope.sealed_id)
            build_catalog(catalog, self.layout.store, scope, _for_clients(catalog))

    def _publish(self, catalog: Path, pointer: dict[str, Any]) -> None:
        """Users get a copy, because a client that opens it for writing locks out all others."""
        public, previous = self.layout.catalog, read_index(self._pointer)
        with writing(public):
            if previous.get("catalog") != catalog.name or not public.exists():
                # Removed first, so that after a crash the next command makes the copy again.
                self._pointer.unlink(missing_ok=True)
                previous = {}
                if not (public.exists() and filecmp.cmp(public, _for_clients(catalog), shallow=False)):
                    self._replace_public(catalog)
        if previous != pointer:
            write_text(self._pointer, json.dumps(pointer))

    def _replace_public(self, catalog: Path) -> None:
        public = self.layout.catalog
        ours = list(self.layout.scopes.glob("*.duckdb"))
        with atomic(public) as temporary:
            shutil.copyfile(_for_clients(catalog), temporary)
            log = Path(f"{public}.wal")
            if public.exists() and (log.exists() or not any(_is_same(public, each) for each in ours)):
                # Someone has saved work of their own in it.
                kept = public.with_name(f"catalog-{time.strftime('%Y%m%d-%H%M%S')}.duckdb")
                public.rename(kept)
                if log.exists():
                    log.rename(f"{kept}.wal")
        for old in ours:
            with suppress(FileNotFoundError):
                is_old = time.time() - old.stat().st_mtime > _KEEP_CATALOGS_S
                if is_old and not old.name.startswith(catalog.stem):
                    old.unlink()


def _is_same(public: Path, catalog: Path) -> bool:
    try:
        return filecmp.cmp(public, catalog, shallow=False)
    except FileNotFoundError:
        return False


def _opens(catalog: Path) -> bool:
    try:
        with Analysis(catalog):
            return True
    except MetaHarnessError:
        return False


def _for_clients(catalog: Path) -> Path:
    return catalog.with_suffix(".public.duckdb")
