"""What every new workspace gets: its settings, and a folder that appears whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from meta_harness.core.config import CONFIG_NAME
from meta_harness.core.config.model import BudgetConfig, ModelConfig
from meta_harness.errors import InputError

SPLITS_FOLDER = "splits"
CLAUDE_MODEL = "claude-haiku-5-5"
_KEY = "ANTHROPIC_API_KEY"


@dataclass(frozen=True)
class Created:
    """What was made, to tell the user."""

    root: Path
    rows: dict[str, int]
    labels: int
    paid: bool
    notes: tuple[str, ...]


def is_paid(free: bool) -> bool:
    return not free and bool(os.environ.get(_KEY, "").strip())


def settings_text(task: Mapping[str, object], description: str, paid: bool) -> str:
    learning = "learn from train and " if "train" in task else ""
    provider, model = ("anthropic", CLAUDE_MODEL) if paid else ("local", ModelConfig().name)
    return f"""\
[task]
# Harnesses {learning}are scored on search. Only `meta-harness test` scores the test split.
{tomli_w.dumps(task)}\
# The task in your words. Harnesses and the proposer see it.
{tomli_w.dumps({"description": description})}
[model]
# The frozen model: "anthropic" (reads {_KEY}), "openai" (any compatible base_url) or "local" (free).
provider = "{provider}"
name = "{model}"

[proposer]
# What writes new harnesses: "claude" (an agent, paid) or "rules" (rule-based, free).
kind = "{"claude" if paid else "rules"}"

[budget]
# The most that one run may spend, in dollars.
usd = {BudgetConfig().usd:g}
"""


def refuse_overwrite(root: Path, *others: str) -> None:
    for name in (CONFIG_NAME, SPLITS_FOLDER, *others):
        if os.path.lexists(root / name):
            raise InputError(f"{root} already has {name}, which is never overwritten. Choose another folder.")


def write_workspace(
    root: Path, write_splits: Callable[[Path], None], settings: str, extras: Sequence[Path] = ()
) -> None:
    """Builds everything aside and moves it in, the settings last, since they make the folder a workspace."""
    try:
        with contextlib.ExitStack() as undo:
            for folder in reversed((root, *root.parents)):
                if not folder.exists():
                    folder.mkdir()
                    undo.callback(folder.rmdir)
            with tempfile.TemporaryDirectory(prefix=".init-", dir=root) as scratch:
                staged = Path(scratch, SPLITS_FOLDER)
                staged.mkdir()
                write_splits(staged)
                Path(scratch, CONFIG_NAME).write_text(settings, encoding="utf-8")
                refuse_overwrite(root, *(extra.name for extra in extras))
                for extra in extras:
                    undo.callback(shutil.copyfile(extra, root / extra.name).unlink)
                undo.callback(shutil.rmtree, staged.rename(root / SPLITS_FOLDER))
                Path(scratch, CONFIG_NAME).rename(root / CONFIG_NAME)
                undo.pop_all()
    except OSError as error:
        raise InputError(
            f"Cannot write to {root}: {error.strerror or error}. Choose another folder."
        ) from None
