"""The example tasks: where their files come from, and a workspace for each."""

import re
import shutil
import tomllib
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.resources import files
from pathlib import Path

import tomli_w

from meta_harness.core.config import CONFIG_NAME
from meta_harness.core.config.task import ReadingConfig
from meta_harness.core.resources import resource
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.inputs.datasets.split import Sizes
from meta_harness.scaffold import (
    CACHES,
    SPLITS_FOLDER,
    Created,
    create_workspace,
    refuse_overwrite,
    terminal,
    write_workspace,
)
from meta_harness.scaffold.app import NewApp
from meta_harness.scaffold.settings import is_paid, run_tables, settings_text

_BANKING77_COMMIT = "57ec275d8078af65b7731c2a98be812d844a6d6b"
_BANKING77_CREDIT = f"""\
# Banking77

By PolyAI: Casanueva, Temčinas, Gerz, Henderson and Vulić, "Efficient Intent Detection with Dual Sentence
Encoders" (2020). Licensed under CC BY 4.0, https://creativecommons.org/licenses/by/4.0/.

Source: https://github.com/PolyAI-LDN/task-specific-datasets at `{_BANKING77_COMMIT}`, `banking_data`.

Changes: converted to JSON Lines and trimmed. The official train split lost its exact repeats, was shuffled,
and gave rows to the search split. The test file is the whole official test split; rows of it whose input is
in train or search too are not scored.
"""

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


@dataclass(frozen=True)
class ExampleTask:
    """CSV files named after their splits, with the columns `text` and `category`."""

    description: str
    url: str | None = None
    """Where the files are, unless they ship with the package."""
    sha256: dict[str, str] = field(default_factory=dict)
    """The checksum of each split's file."""
    credit: str = ""
    search_size: int | None = None


EXAMPLES = {
    "tickets": ExampleTask("Route a support ticket about a notes and projects app to the right queue."),
    "banking77": ExampleTask(
        "Name the intent of a customer's message to an online bank.",
        f"https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/{_BANKING77_COMMIT}/banking_data",
        {
            "train": "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
            "test": "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
        },
        _BANKING77_CREDIT,
        search_size=4 * 77,
    ),
}


def fetch_example(name: str) -> tuple[ExampleTask, dict[str, Path], str]:
    """An example, its file for each split, and its credit. Downloads are checked and cached."""
    example = EXAMPLES[name]
    if example.url is None:
        folder = Path(str(files("meta_harness") / "data" / "examples" / name))
        paths = {split: folder / f"{split}.csv" for split in ("train", "search", "test")}
        return example, paths, (folder / "README.md").read_text(encoding="utf-8")
    paths = {
        split: _download(f"{example.url}/{split}.csv", sha256, f"{name}-{split}.csv")
        for split, sha256 in example.sha256.items()
    }
    return example, paths, example.credit


def _download(url: str, sha256: str, name: str) -> Path:
    import pooch
    from platformdirs import user_cache_path

    folder = user_cache_path("meta-harness") / "examples"
    try:
        return Path(
            pooch.retrieve(url, f"sha256:{sha256}", name, folder, downloader=pooch.HTTPDownloader(timeout=30))
        )
    except ValueError:
        raise MetaHarnessError(
            f"{url} does not have the expected checksum and was discarded. Check for a proxy, and try again."
        ) from None
    except OSError as error:
        raise MetaHarnessError(
            f"Could not download {url} ({error}). Try again, or save it yourself as {folder / name}."
        ) from None


def example_names() -> list[str]:
    """Any folder of examples that holds settings is one."""
    whole = (path.parent.name for path in resource("data", "examples").glob(f"*/{CONFIG_NAME}"))
    return sorted({*EXAMPLES, "terminal", "mini-swe-agent", "orders", "support", *whole})


def create_example(
    root: Path, name: str, *, free: bool, sizes: Sizes | None = None, description: str = ""
) -> Created:
    """A workspace for one of `example_names`. `free` ignores any key."""
    if name not in (names := example_names()):
        raise InputError(f"There is no example {name!r}. Choose among {', '.join(names)}.")
    refuse_overwrite(root)
    sizes = sizes or Sizes()
    if name == "support":
        return _create_support(root, sizes, description, free)
    if name not in EXAMPLES:
        own = {"terminal": terminal.create_example, "mini-swe-agent": terminal.create_mini_example}
        create = (own | {"orders": _create_orders}).get(name, partial(_copy, name))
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


def _copy(name: str, root: Path, description: str, paid: bool) -> Created:
    """Copies an example that is a workspace already, and adds the tables that its settings leave out."""
    source = resource("data", "examples", name)
    settings = (source / CONFIG_NAME).read_text(encoding="utf-8")
    if description:
        line = tomli_w.dumps({"description": description})
        settings = re.sub(r"(?m)^description = .*\n", lambda _: line, settings, count=1)
    own = tomllib.loads(settings)
    added = [
        text for table, text in run_tables(paid, is_app="app" in own).items() if text and table not in own
    ]
    extras = [path for path in source.iterdir() if path.name not in (CONFIG_NAME, CACHES)]
    write_workspace(root, None, "\n".join([settings, *added]), extras)
    return Created(root, {}, 0, paid, (f"{root / 'README.md'} says what this example shows.",))


def _create_support(root: Path, sizes: Sizes, description: str, free: bool) -> Created:
    """Copies the app into the workspace, and goes on as `init --app` does."""
    source, app = resource("data", "examples", "support"), root / "support-agent"
    refuse_overwrite(root, app.name)
    with ExitStack() as undo:
        undo.callback(shutil.rmtree, app if root.exists() else root, ignore_errors=True)
        try:
            shutil.copytree(source / app.name, app, ignore=shutil.ignore_patterns(CACHES))
        except OSError as error:
            raise InputError(f"Cannot write to {root}: {error}. Choose another folder.") from None
        created = create_workspace(
            root,
            {"train": source / "messages.csv"},
            ReadingConfig(input="message", label="step", encoding="utf-8"),
            sizes,
            description=description or "Decide the next step for a customer's message to a kitchenware shop.",
            free=free,
            credit=(source / "README.md").read_text(encoding="utf-8"),
            app=NewApp.of(root, (), app=app, entry="support_agent.agent:triage", check="pytest -q"),
        )
        undo.pop_all()
    return replace(created, notes=(f"The app is in {app}, and is yours to change.", *created.notes))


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
