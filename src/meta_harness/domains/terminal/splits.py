"""Folders of task folders as samples."""

import re
from pathlib import Path

from meta_harness.core.config.task import DatasetConfig
from meta_harness.domains.terminal.task.load import load_task
from meta_harness.domains.terminal.task.records import Task
from meta_harness.domains.terminal.trial import reward_text
from meta_harness.errors import InputError
from meta_harness.inputs.datasets.load import Dataset, split_files
from meta_harness.records import OPEN_SPLITS, Sample, digest


def task_folders(folder: Path) -> list[Path]:
    """The folder itself if it is a task, else each folder in it that is not hidden."""
    if (folder / "task.toml").is_file():
        return [folder]
    found = sorted(folder.glob("[!.]*"))
    # A dangling link is a task gone missing, which must not shrink the split unnoticed.
    return [path for path in found if path.is_dir() or not path.exists()]


def load_splits(root: Path, name: str, table: DatasetConfig) -> tuple[Dataset, dict[str, Task]]:
    """The dataset, and each sample's task. A task that a search may see is left out of the sealed splits."""
    splits: dict[str, list[Sample]] = {"train": []}
    tasks: dict[str, Task] = {}
    notes: list[str] = []
    seen: set[object] = set()
    for split, folder in split_files(table).items():
        loaded = [load_task(path) for path in task_folders(root / folder)]
        if not loaded:
            raise InputError(f"{root / folder} holds no task. `{split}` must name a folder of task folders.")
        if split in OPEN_SPLITS:
            seen.update(mark for task in loaded for mark in _marks(task))
        elif shared := [task for task in loaded if not seen.isdisjoint(_marks(task))]:
            names = ", ".join(task.name for task in shared)
            notes.append(f"{folder}: left out, because the train or search split has them too: {names}.")
            loaded = [task for task in loaded if task not in shared]
            if not loaded:
                raise InputError(f"Every task in {root / folder} is in the train or search split too.")
        own = {_sample_id(name, split, task): task for task in loaded}
        target = reward_text(1)
        splits[split] = [Sample(key, name, split, t.instruction, target, (target,)) for key, t in own.items()]
        tasks |= own
    return Dataset(name, splits, (), False, tuple(notes)), tasks


def _marks(task: Task) -> tuple[object, ...]:
    """A renamed copy is the same task, and so is another version of it."""
    return task.digest, (task.name, " ".join(task.instruction.split()))


def _sample_id(dataset: str, split: str, task: Task) -> str:
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", task.name)[:60]
    return f"{readable}-{digest(dataset, split, task.name, task.digest, length=12)}"
