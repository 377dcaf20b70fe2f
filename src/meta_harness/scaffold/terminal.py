"""Workspaces for terminal tasks: the user's own, and the example with an agent from PyPI."""

import os
import random
import shutil
import tempfile
from pathlib import Path

from meta_harness.core.config import CONFIG_NAME
from meta_harness.core.resources import resource
from meta_harness.domains.terminal.splits import task_folders
from meta_harness.errors import InputError
from meta_harness.inputs.datasets.split import Sizes
from meta_harness.scaffold import (
    CACHES,
    SPLITS_FOLDER,
    Created,
    refuse_overwrite,
    write_workspace,
)
from meta_harness.scaffold.app import NewApp
from meta_harness.scaffold.settings import default_model, settings_text

_SPLITS = ("search", "test")
_TASK = {"domain": "terminal", **{name: f"{SPLITS_FOLDER}/{name}" for name in _SPLITS}}
_DESCRIPTION = "Carry out an instruction in a Linux container, through its shell."

_MINI = "mini-swe-agent==2.4.6"
_MINI_APP = """\
[app]
root = "agent"
# It runs in each task's container. {model} is [model], and {instruction} the task's text.
command = ["mini", "--yolo", "--exit-immediately", "--config", "mini.yaml", "--model", "{model}", \
"--task={instruction}"]
editable = ["mini.yaml"]

[app.env]
# No questions on its first start, and no failure for a model that it knows no price of.
MSWEA_CONFIGURED = "true"
MSWEA_COST_TRACKING = "ignore_errors"
"""


def create_for_tasks(
    root: Path, tasks: Path, sizes: Sizes, description: str, paid: bool, app: NewApp | None
) -> Created:
    """Deals the tasks into the two splits, as links."""
    refuse_overwrite(root)
    found = [path for path in task_folders(tasks) if (path / "task.toml").is_file()] if tasks.is_dir() else []
    if len(found) < len(_SPLITS):
        raise InputError(f"--tasks is a folder of two or more task folders, each with a task.toml: {tasks}")
    if sizes.train:
        raise InputError("Terminal tasks have no train split. Leave out --train-size.")
    search = sizes.search or len(found) - (sizes.test or len(found) // 2)
    test = sizes.test or len(found) - search
    if min(search, test) < 1 or search + test > len(found):
        raise InputError(f"{tasks} has only {len(found)} tasks. Lower --search-size or --test-size.")
    random.Random(sizes.seed).shuffle(found)
    dealt = {"search": found[:search], "test": found[search : search + test]}

    def link(folder: Path) -> None:
        for split, paths in dealt.items():
            (folder / split).mkdir()
            for path in paths:
                goal = os.path.relpath(path.resolve(), root.resolve() / SPLITS_FOLDER / split)
                (folder / split / path.name).symlink_to(goal)

    table, models, notes = "", [default_model(paid)], [f"The splits are links to the tasks in {tasks}."]
    if app:
        from meta_harness.runtime.bundle import check_settings, takes_model

        check_settings(app.config)
        table, _ = app.table(root, hosts=False)
        if not takes_model(app.config):
            models, more = app.models(models[0])
            notes += more
    write_workspace(root, link, settings_text(_TASK, description or _DESCRIPTION, paid, table, models))
    return _created(root, paid, notes)


def create_example(root: Path, description: str, paid: bool) -> Created:
    write_workspace(root, copy_terminal_tasks, settings_text(_TASK, description or _DESCRIPTION, paid))
    return _created(root, paid, [])


def create_mini_example(root: Path, description: str, paid: bool) -> Created:
    """Takes the prompts from the package itself, so that the baseline is that agent as it is published."""
    from meta_harness.runtime.installer import install_alone

    with tempfile.TemporaryDirectory(prefix="meta-harness-") as scratch:
        (agent := Path(scratch, "agent")).mkdir()
        install_alone(_MINI, package := Path(scratch, "package"))
        shutil.copyfile(package / "minisweagent/config/mini.yaml", agent / "mini.yaml")
        (agent / "requirements.txt").write_text(f"{_MINI}\n")
        settings = settings_text(_TASK, description or _DESCRIPTION, paid, _MINI_APP)
        readme = resource("data", "examples", "mini-swe-agent", "README.md")
        write_workspace(root, copy_terminal_tasks, settings, [agent, readme])
    return _created(root, paid, [f"The agent's prompts are in {root / 'agent' / 'mini.yaml'}."])


def copy_terminal_tasks(target: Path) -> None:
    """Copies the bundled task folders into `target`, undoing what an installer does to them."""
    source = resource("data", "examples", "terminal")
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(CACHES), dirs_exist_ok=True)
    for script in (*target.rglob("test.sh"), *target.rglob("solve.sh")):
        script.chmod(0o755)


def _created(root: Path, paid: bool, notes: list[str]) -> Created:
    counts = {name: len(list((root / SPLITS_FOLDER / name).iterdir())) for name in _SPLITS}
    free = f"The free pair is made for classification. Set [model] and [proposer] in {CONFIG_NAME}."
    return Created(root, counts, 0, paid, ("The tasks run in Docker.", *notes, *[free] * (not paid)))
