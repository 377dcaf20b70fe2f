"""A workspace for one of the example tasks."""

import shutil
from dataclasses import replace
from pathlib import Path

from meta_harness.core.config import CONFIG_NAME
from meta_harness.core.config.task import ReadingConfig
from meta_harness.core.resources import resource
from meta_harness.errors import InputError
from meta_harness.inputs.datasets.examples import copy_terminal_tasks, fetch_example
from meta_harness.inputs.datasets.split import Sizes
from meta_harness.scaffold.folder import (
    SPLITS_FOLDER,
    Created,
    is_paid,
    refuse_overwrite,
    settings_text,
    write_workspace,
)
from meta_harness.scaffold.from_files import create_workspace

_ORDERS_ROWS = {"train": 20, "search": 20, "test": 20}
_ORDERS_DESCRIPTION = "Decide a customer's claim about an order, by the shop's policy."
_ORDERS_SETTINGS = """
[custom]
# These run on this machine, unconfined. Harnesses and the proposer cannot read them.
scorer = "review.py:score"
tools = ["review.py:get_order", "review.py:get_policy"]
# What they read. Results belong to these files too.
files = ["orders.csv"]
"""


def create_example(
    root: Path, name: str, *, free: bool, sizes: Sizes | None = None, description: str = ""
) -> Created:
    """A workspace for `tickets`, `banking77`, `terminal` or `orders`. `free` ignores any key."""
    refuse_overwrite(root)
    sizes = sizes or Sizes()
    if create := {"terminal": _create_terminal, "orders": _create_orders}.get(name):
        if sizes.train or sizes.search or sizes.test:
            raise InputError(f"The {name} example has fixed splits. Leave out the sizes.")
        return create(root, description, is_paid(free))
    example, files, credit = fetch_example(name)
    return create_workspace(
        root,
        files,
        ReadingConfig(input="text", label="category", encoding="utf-8"),
        replace(sizes, search=sizes.search or example.search_size, even=True),
        description=description or example.description,
        free=free,
        credit=credit,
    )


def _create_terminal(root: Path, description: str, paid: bool) -> Created:
    splits = ("search", "test")
    task = {"domain": "terminal", **{name: f"{SPLITS_FOLDER}/{name}" for name in splits}}
    description = description or "Carry out an instruction in a Linux container, through its shell."
    write_workspace(root, copy_terminal_tasks, settings_text(task, description, paid))
    counts = {name: len(list((root / SPLITS_FOLDER / name).iterdir())) for name in splits}
    notes = ["The tasks run in Docker."]
    if not paid:
        notes.append(
            f"The free pair is made for classification. Set [model] and [proposer] in {CONFIG_NAME}."
        )
    return Created(root, counts, 0, paid, tuple(notes))


def _create_orders(root: Path, description: str, paid: bool) -> Created:
    source = resource("data", "examples", "orders")

    def copy_splits(folder: Path) -> None:
        for name in ("README.md", *(f"{split}.csv" for split in _ORDERS_ROWS)):
            shutil.copyfile(source / name, folder / name)

    files = {name: f"{SPLITS_FOLDER}/{name}.csv" for name in _ORDERS_ROWS}
    task = {"domain": "custom", **files, "input": ("order_id", "message"), "label": "decision"}
    settings = settings_text(task, description or _ORDERS_DESCRIPTION, paid) + _ORDERS_SETTINGS
    write_workspace(root, copy_splits, settings, [source / "review.py", source / "orders.csv"])
    return Created(root, _ORDERS_ROWS, 0, paid, ("The scorer and the tools are in review.py.",))
