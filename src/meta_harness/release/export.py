"""Writes a harness as a folder that runs without meta-harness."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from meta_harness.analysis.connection import Row
from meta_harness.analysis.lookup import find_candidate, require_accepted, stored_trees
from meta_harness.core.chats import is_json_list
from meta_harness.core.config.model import ModelConfig
from meta_harness.core.media import sha256_of
from meta_harness.core.resources import resource
from meta_harness.errors import InputError
from meta_harness.evaluation.corpus import CorpusService
from meta_harness.evaluation.files import files_in, store_files
from meta_harness.evaluation.project import Project
from meta_harness.evaluation.task import Task
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.models.providers import provider_spec
from meta_harness.records import HARNESS_FILE, MAIN_DATASET, Tree
from meta_harness.release import live, require_servable
from meta_harness.store.blobs import Blobs
from meta_harness.store.files import new_output

_RUNTIME = (
    *("errors.py", "core/extras.py", "harness/*.py", "release/standalone*.py", "models/providers/*.py"),
    *(
        "core/chats.py",
        "core/media.py",
        "models/attachments.py",
        "models/marks.py",
        "models/structured.py",
        "inputs/atif/write.py",
    ),
    *(f"models/{name}.py" for name in ("base", "dialect", "endpoint", "faults", "request", "thinking")),
)
ORJSON = "orjson>=3.13"
SDKS = {"anthropic": "anthropic>=2.25,<3", "openai": "openai>=3.77,<4"}
_INSTALLED = "needs meta-harness installed, or a function of yours"
_NEEDS = {
    "corpus": f"`self.corpus`, which {_INSTALLED} as services['corpus']",
    "documents": f"`self.corpus.documents`, which {_INSTALLED} as services['documents']",
    "embed": f"`self.embed`, which {_INSTALLED} as services['embed']",
    "tool": "tools, which need a function of yours as services['tool']",
}


def export_harness(workspace: Project, name: str, out: Path) -> list[str]:
    """`out` appears whole or not at all, and holds no search or test row. Returns what to tell the user."""
    require_servable(workspace)
    if workspace.config.app:
        raise InputError(
            f"An app runs by itself already. `export patch {name}` prints its changes, and "
            f"`export branch {name}` commits them."
        )
    release = live(workspace)
    row, tree, used = stored_candidate(workspace, name)
    origin, how = workspace, "with the present data and model"
    if release and release.candidate == name:
        origin, how = Project(release.workspace_path(workspace.layout)), "as it was released"
        tree = release.harness(workspace.layout).tree
    else:
        require_accepted(row)
    if origin.config.corpus.folder and "documents" in used:
        used.remove("documents")
    with new_output(out) as draft:
        draft.mkdir()
        requirements, has_files = write_harness(draft, workspace, origin, name, tree)
    notes = [
        f"Wrote {name} to {out}, {how}. Try: python {out / 'predict.py'} {'FILE' if has_files else 'TEXT'}"
    ]
    notes += [f"It uses {_NEEDS[service]}." for service in used]
    if requirements:
        notes.append(f"To call the model from another environment: pip install -r {out / 'requirements.txt'}")
    else:
        notes.append("The local model is not exported: if the harness calls it, pass `model=` to `load`.")
    return notes


def stored_candidate(workspace: Project, name: str) -> tuple[Row, Tree, list[str]]:
    """Its row, its files, and the services besides the model that its trials used."""
    with workspace.analysis() as analysis:
        row = find_candidate(analysis, name)
        tree = stored_trees(analysis, workspace.for_reading().layout).get(row["version"], row["source"])
        return row, tree, [found["service"] for found in analysis.named("services_used", candidate=name)]


def write_harness(
    folder: Path, workspace: Project, origin: Project, name: str, tree: Tree
) -> tuple[list[str], bool]:
    """With the data and the model of `origin`. Returns its requirements, and whether it takes files."""
    datasets, layout = origin.datasets(), workspace.for_reading().layout
    hosted = {model.provider for model in origin.config.all_models().values()} - {"local"}
    specs = map(provider_spec, hosted)
    sdks = sorted({line for spec in specs for line in (SDKS[spec.sdk], *spec.requirements)})
    requirements = [*sdks, ORJSON] if sdks else []
    requirements += ["pillow>=11", "pypdfium2>=5"] if datasets[MAIN_DATASET].files else []
    write_runtime(folder, _RUNTIME)
    shutil.copyfile(resource("release", "predict.py"), folder / "predict.py")
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in requirements))
    _write_tree(folder, tree)
    _write_task(folder, origin, name, datasets[MAIN_DATASET])
    _write_files(folder, datasets[MAIN_DATASET], Blobs(layout))
    _write_corpus(folder, origin, datasets, layout.corpora)
    return requirements, bool(datasets[MAIN_DATASET].files)


def _write_tree(folder: Path, tree: Tree) -> None:
    """Several files get a folder of their own, so that none takes a name that the export uses."""
    if tree.is_lone_harness:
        (folder / HARNESS_FILE).write_bytes(tree.read(HARNESS_FILE))
    else:
        # Read-only, as they were when it was scored.
        tree.write(folder / "candidate", read_only=True)


def write_runtime(folder: Path, patterns: Iterable[str]) -> None:
    """Copies these modules of meta-harness."""
    package, runtime = resource(), folder / "runtime" / "meta_harness"
    for path in (path for pattern in patterns for path in package.glob(pattern)):
        copy = runtime / path.relative_to(package)
        copy.parent.mkdir(parents=True, exist_ok=True)
        for folder_above in copy.relative_to(runtime).parents:
            (runtime / folder_above / "__init__.py").touch()
        shutil.copyfile(path, copy)


def describe_model(model: ModelConfig) -> dict[str, Any]:
    access = {"api_key_env", "workspace_id", "api_version", "region", "project", "headers", "query"}
    return model.identity() | model.model_dump(include={*access, "timeout_s"})


def _write_task(folder: Path, origin: Project, name: str, dataset: Dataset) -> None:
    config = origin.config
    task: dict[str, Any] = {
        "candidate": name,
        "domain": origin.domain.name,
        "description": config.task.description,
        "labels": list(dataset.labels),
        "multi_label": dataset.multi_label,
        "tools": origin.domain.tools(),
        "conversational": origin.domain.conversational,
        "has_labels": origin.domain.has_labels,
        "columns": list(dataset.columns),
        "file_columns": dataset.file_columns,
        "inputs_are_lists": is_json_list(dataset.splits["search"][0].input),
        "online": config.task.learning == "online",
        "model": describe_model(config.model),
        "models": {key: describe_model(model) for key, model in config.models.items()},
        "corpus_is_train": config.corpus.is_train,
        "embedding_model": config.corpus.embedding_model,
    }
    if (model := origin.root / config.corpus.embedding_model).is_dir():
        shutil.copytree(model, folder / "embedding-model")
        task["embedding_model"] = "embedding-model"
    (folder / "task.json").write_text(json.dumps(task, indent=2) + "\n")
    with (folder / "train.jsonl").open("w") as file:
        for sample in dataset.splits["train"]:
            file.write(
                json.dumps({"input": sample.input, "label": sample.target, "labels": sample.targets}) + "\n"
            )


def _write_files(folder: Path, dataset: Dataset, blobs: Blobs) -> None:
    """The train split's images and PDFs."""
    store_files([dataset], blobs)
    for name in files_in(dataset, "train"):
        if sha256_of(name) in blobs:
            (folder / "files").mkdir(exist_ok=True)
            (folder / "files" / name).write_bytes(blobs.get(sha256_of(name)))


def _write_corpus(folder: Path, origin: Project, datasets: dict[str, Dataset], corpora: Path) -> None:
    service = CorpusService.for_reading(Task.of(origin.config, origin.domain, datasets), corpora)
    service.copy_documents(MAIN_DATASET, folder / "corpus")
    if origin.config.corpus.folder:
        # Plain JSON too, so that a harness with its own index needs nothing installed.
        found = [{"text": text, "id": name, "metadata": {"source": name}} for name, text in service.texts()]
        (folder / "documents.json").write_text(json.dumps(found))
