"""Copies all that decides a harness's answers into a workspace of its own, which nothing changes again."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from meta_harness.analysis.connection import Analysis, Row
from meta_harness.analysis.lookup import stored_trees
from meta_harness.core.config import CONFIG_NAME
from meta_harness.core.config.outside import PATH_SETTINGS
from meta_harness.errors import MetaHarnessError
from meta_harness.evaluation.files import store_files
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.statistics import load_terms
from meta_harness.evaluation.task import Task
from meta_harness.inputs.corpus.entries import corpus_files
from meta_harness.records import digest
from meta_harness.store.blobs import Blobs
from meta_harness.store.files import atomic, sync, writing
from meta_harness.store.layout import Layout
from meta_harness.store.releases import Release

_TABLES = {"task", "datasets", "app", "corpus", "model", "models", "objective", "sandbox"}


def freeze(workspace: Project, task: Task, analysis: Analysis, candidate: Row) -> Release:
    """Releases with the same data and settings share one copy. Needs the promotion's lock."""
    layout, name, metric = workspace.layout, candidate["candidate"], workspace.config.objective.metric
    settings = _settings(workspace)
    frozen = digest(task.scope.sealed_id, settings)
    # An erasure took a row from that copy. The row has been sent again, so this release needs a new one.
    while Layout(layout.frozen / frozen).erased.exists():
        frozen = digest(frozen)
    if not (layout.frozen / frozen).exists():
        _copy(workspace, task, settings, layout.frozen / frozen)
    ids = [sample.sample_id for dataset in task.datasets.values() for sample in dataset.splits["search"]]
    terms = load_terms(analysis, [name], "search", metric, ids)[name]
    set_aside = [row["sample_id"] for row in analysis.rows("select sample_id from set_aside")]
    left_out = np.flatnonzero([each in set_aside for each in ids])
    version = candidate["version"]
    release_id = digest(frozen, name, version, length=12)
    calls = bool(analysis.rows("select 1 from trials where candidate = ? and calls > 0 limit 1", [name]))
    release = Release(release_id, name, version, frozen, task.scope.setups, metric, terms.value, calls)
    release.save_tree(layout, stored_trees(analysis, layout).get(version, candidate["source"]))
    with atomic(release.terms_path(layout)) as temporary, temporary.open("wb") as file:
        np.savez_compressed(file, left_out=left_out, **asdict(terms))
    return release


def _place(root: Path, path: str | Path) -> str:
    """Where a file lies in the copy. Neighbours stay neighbours, since scripts import each other."""
    whole = Path(os.path.normpath(root / path))
    inside = whole.is_relative_to(root)
    return str(whole.relative_to(root) if inside else Path("outside", *whole.parts[1:]))


def _settings(workspace: Project) -> dict[str, Any]:
    """With the defaults written out, and each path leading into the copy.

    Those of `[app]` stay as they are: the runtime reads them from the workspace itself.
    """
    config, root = workspace.config, workspace.root
    settings = config.model_dump(mode="json", include=_TABLES, exclude_none=True)
    # Only where they are set, so that a release of the same candidate keeps its id.
    for table in (settings["model"], *settings["models"].values()):
        if not table["aliases"]:
            del table["aliases"]
    if not config.models:
        del settings["models"]
    settings["search"] = {"repeats": config.search.repeats}
    custom = settings["custom"] = config.custom.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def move(table: dict[str, Any], *keys: str) -> None:
        for key in table.keys() & keys:
            value = table[key]
            table[key] = _place(root, value) if isinstance(value, str) else [_place(root, v) for v in value]

    for table in (settings["task"], *settings["datasets"].values()):
        move(table, *PATH_SETTINGS["task"])
    move(settings["corpus"], "files", "folder")
    if (root / config.corpus.embedding_model).is_dir():
        move(settings["corpus"], "embedding_model")
    move(custom, *PATH_SETTINGS["custom"])
    return settings


def _copy(workspace: Project, task: Task, settings: dict[str, Any], target: Path) -> None:
    root, draft = workspace.root, target.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)
    with writing(target):
        draft.mkdir(parents=True)
        Layout(draft).ensure()
        (draft / CONFIG_NAME).write_text(tomli_w.dumps(settings), encoding="utf-8")
        files = [*workspace.domain.files(), *corpus_files(root, workspace.config.corpus)]
        for path in files + [workspace.layout.joined] * workspace.layout.joined.exists():
            copy = draft / _place(root, path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                shutil.copytree(path, copy, dirs_exist_ok=True)
            else:
                shutil.copyfile(path, copy)
        if cells := {name: each.files.cells for name, each in task.datasets.items() if each.files}:
            store_files(task.datasets.values(), Blobs(workspace.layout))
            Layout(draft).frozen_files.write_text(json.dumps(cells))
        if Project(root).read_task(task.scope.images).scope.sealed_id != task.scope.sealed_id:
            raise MetaHarnessError("The data or settings changed while they were copied. Promote again.")
        # Whatever the copy lacks must show now, not when a server needs it.
        Project(draft).datasets()
        for path in filter(Path.is_file, draft.rglob("*")):
            sync(path)
        draft.rename(target)
