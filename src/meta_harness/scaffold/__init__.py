"""Makes a workspace from the user's files: its splits and its `meta-harness.toml`."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import orjson
import polars as pl
import tomli_w

from meta_harness.core.config import CONFIG_NAME
from meta_harness.core.config.task import CustomConfig, ReadingConfig
from meta_harness.core.media import Files
from meta_harness.domains.custom.rows import all_columns, read_whole_rows
from meta_harness.domains.custom.scorers import SCORERS, label_problem
from meta_harness.domains.math import data as math_data
from meta_harness.errors import InputError
from meta_harness.harness.labels import normalize
from meta_harness.inputs.datasets.columns import input_names, is_positional
from meta_harness.inputs.datasets.files import copy_files
from meta_harness.inputs.datasets.nested import REPLY
from meta_harness.inputs.datasets.read import (
    Rows,
    is_structured,
    lacks_labels,
    read_rows,
    read_table,
    tables_in,
    with_chat_columns,
)
from meta_harness.inputs.datasets.split import (
    CAPS,
    Sizes,
    carve,
    inspect,
    is_repeat,
    is_seen,
    joined_labels,
    require_known_label,
    require_rows,
    sample,
    with_keys,
)
from meta_harness.inputs.datasets.table import split_tables
from meta_harness.scaffold.app import SHARES, NewApp
from meta_harness.scaffold.documents import RUBRIC, NewCorpus
from meta_harness.scaffold.settings import default_model, is_paid, settings_text

SPLITS_FOLDER = "splits"
CACHES = "__pycache__"
_SHORT_ANSWER_WORDS = 5


@dataclass(frozen=True)
class Created:
    """What was made, to tell the user."""

    root: Path
    rows: dict[str, int]
    labels: int
    paid: bool
    notes: tuple[str, ...]


def refuse_overwrite(root: Path, *others: str) -> None:
    for name in (CONFIG_NAME, SPLITS_FOLDER, *others):
        if os.path.lexists(root / name):
            raise InputError(f"{root} already has {name}, which is never overwritten. Choose another folder.")


def write_workspace(
    root: Path, write_splits: Callable[[Path], None] | None, settings: str, extras: Sequence[Path] = ()
) -> None:
    """Builds everything aside and moves it in, the settings last, since they make the folder a workspace.

    `extras` are files and folders to copy into it.
    """
    try:
        with contextlib.ExitStack() as undo:
            for folder in reversed((root, *root.parents)):
                if not folder.exists():
                    folder.mkdir()
                    undo.callback(folder.rmdir)
            with (
                tempfile.TemporaryDirectory(prefix=".init-", dir=root) as scratch,
                contextlib.ExitStack() as move_back,
            ):
                staged = Path(scratch)
                if write_splits:
                    (staged / SPLITS_FOLDER).mkdir()
                    write_splits(staged / SPLITS_FOLDER)
                for extra in extras:
                    if extra.is_dir():
                        shutil.copytree(extra, staged / extra.name, ignore=shutil.ignore_patterns(CACHES))
                    else:
                        shutil.copyfile(extra, staged / extra.name)
                names = os.listdir(staged)
                (staged / CONFIG_NAME).write_text(settings, encoding="utf-8")
                refuse_overwrite(root, *names)
                for name in (*names, CONFIG_NAME):
                    move_back.callback((staged / name).rename(root / name).rename, staged / name)
                move_back.pop_all()
                undo.pop_all()
    except OSError as error:
        raise InputError(
            f"Cannot write to {root}: {error.strerror or error}. Choose another folder."
        ) from None


def create_workspace(
    root: Path,
    files: dict[str, Path],
    reading: ReadingConfig,
    sizes: Sizes,
    *,
    description: str = "",
    free: bool = False,
    skip_incomplete: bool = False,
    credit: str = "",
    domain: str | None = None,
    scorer: Mapping[str, str] | None = None,
    downloads: Sequence[Path] = (),
    app: NewApp | None = None,
    corpus: NewCorpus | None = None,
) -> Created:
    """Copies `files`, keyed by split, into a new workspace; it is made whole or not at all.

    With no search file, the search split is carved out of train, and so is the test split if it has no file.
    `scorer` holds settings of `[custom]`, and `downloads` the folders that files were fetched into.
    """
    refuse_overwrite(root)
    attached = Files(Path.cwd())
    attached.downloads += downloads
    reading = reading.gathering(attached).for_init()
    files, reading_of, found = _with_own_splits(files, reading)
    carved = [] if "search" in files else [name for name in ("search", "test") if name not in files]
    for name in ("train", "search", "test"):
        is_sized = (carved and name in ("train", *carved)) or name in reading_of
        if getattr(sizes, name) is not None and not is_sized:
            raise InputError(f"--{name}-size has no use here: only a split carved out of train can be sized.")
    first = "search" if "search" in files else "train"
    reading, domain, chat_notes = _with_chats(files[first], reading.for_split(first), domain)
    categorical = domain == "classification"
    if domain == "math":
        reading = math_data.with_label(files[first], reading.for_split(first))
    if app:
        reading = app.with_inputs(files[first], reading.for_split(first))
        reading = reading.for_app(is_prompt=bool(app.config.prompt))
        sizes = replace(sizes, shares=SHARES)
    reader = read_whole_rows if domain == "custom" else partial(read_rows, categorical=categorical)
    read = partial(reader, skip_incomplete=skip_incomplete)
    splits, sources, notes = _prepare(files, reading, reading_of, sizes, carved, read, domain)
    notes = found + chat_notes + notes
    structured = None
    for name in files:
        structured = is_structured(files[name], sources[name], structured)
    reading = sources["search"].config
    train = (
        {label for cell in splits["train"]["cell"].unique() for label in sources["train"].targets[cell]}
        if "train" in splits and categorical
        else set()
    )
    cells = splits["search"]["cell"].unique()
    if "search" in files:
        labels = {label for cell in cells for label in sources["search"].targets[cell]}
        require_known_label(files["search"], labels, train)
    notes += joined_labels(train)
    if is_positional(reading.label or ""):
        text, cell = splits["search"].select("input", "cell").row(0)
        label = orjson.loads(cell)["label"] if domain == "custom" else cell
        notes.append(f"There is no header, so every row is data, such as {text[:40]!r} with {label[:40]!r}.")
    if categorical and not train:
        notes.append(f"No train rows give the label set: list it as `labels` under [task] in {CONFIG_NAME}.")
    paid = is_paid(free)
    if attached.sources and not (paid or app):
        notes.append(
            f"The local model reads no images or PDFs. Set [model] in {CONFIG_NAME} to one that does."
        )
    records = {
        name: all_columns(frame) if domain == "custom" else _records(frame, sources[name])
        for name, frame in splits.items()
    }
    if domain == "math" and "train" in splits:
        records["train"] = records["train"].hstack(
            math_data.side_columns(files["train"], sources["train"].config, splits["train"])
        )
    objects = {name: _objects(frame, reading) for name, frame in splits.items() if structured}
    task = _task_table(domain, list(splits), reading)
    if app:
        (table, app_notes), (models, model_notes) = app.table(root), app.models(default_model(paid))
        settings = settings_text(task, description, paid, table, models)
        notes += app_notes + model_notes
    else:
        settings = settings_text(task, description, paid)
    if scorer:
        settings += f"\n[custom]\n{tomli_w.dumps(scorer)}"
    elif domain == "custom":
        table, note = _scorer(splits["search"], has_documents=corpus is not None)
        settings += table
        notes.append(note)
    if corpus:
        table, corpus_notes = corpus.table(root, list(records.values()), reading)
        settings += table
        notes += corpus_notes

    def write_splits(folder: Path) -> None:
        _write_rows(records, objects, credit, folder)
        copy_files(folder, attached)

    write_workspace(root, write_splits, settings)
    if app and not os.path.lexists(root / ".gitignore"):
        # An app's workspace is often committed with it, for `gate`.
        (root / ".gitignore").write_text("/store/\n/view/\n/catalog*.duckdb*\n/report.html\n")
    counts = {name: frame.height for name, frame in splits.items()}
    return Created(root, counts, len(set(map(normalize, train))), paid, tuple(notes))


def _with_own_splits(
    files: dict[str, Path], reading: ReadingConfig
) -> tuple[dict[str, Path], dict[str, str], list[str]]:
    """With the splits that the train file or folder has tables for, unless they have a file, and notes.

    Between the two, for each split that is found in a folder, the split that it is there.
    """
    path = files.get("train")
    names = tables_in(path, reading) if path else ()
    if not (path and (tables := split_tables(names)).keys() - {"test"}):
        return files, {}, []
    given = {split: file for split, file in files.items() if split != "train"}
    used = {split: split for split in tables if given.get(split, path) == path}
    notes = []
    if path.is_dir():
        first = next(iter(tables))
        if "test" in used and first != "test" and lacks_labels(path, reading, "test", first):
            notes.append(f"The split {tables[used.pop('test')]!r} of {path.name} has no labels.")
        if used.keys() == {"train", "search"} and not given:
            # Without this there would be no sealed test. Search is carved out of train.
            used["test"] = used.pop("search")
    roles = ", ".join(f"{tables[own]!r} is {split}" for split, own in used.items())
    note = f"{path.name} has its own splits: {roles}."
    if unused := [name for name in names if name not in map(tables.get, used.values())]:
        note += f" Not read: {', '.join(map(repr, unused))}."
    return dict.fromkeys(used, path) | given, used if path.is_dir() else {}, [*notes, note]


def _with_chats(path: Path, given: ReadingConfig, domain: str | None) -> tuple[ReadingConfig, str, list[str]]:
    """The settings, the domain and notes. Replies that seldom repeat are no labels to choose among."""
    reading = with_chat_columns(path, given)
    if reading.label == given.label:
        return reading, domain or "classification", []
    if domain is None:
        replies = next(column for column in read_table(path, reading).columns if column.name == REPLY)
        is_free = 2 * replies.n_unique() > len(replies) or replies.str.starts_with("{").any()
        domain = "custom" if is_free else "classification"
    return reading, domain, ["Each chat's last assistant turn is the label, and what precedes it the input."]


def _scorer(search: pl.DataFrame, *, has_documents: bool) -> tuple[str, str]:
    """The `[custom]` table with the built-in scorer that suits the labels, and a note that says so."""
    labels = [orjson.loads(cell)["label"] for cell in search["cell"]]
    if all(not label_problem(label, CustomConfig(scorer="json_fields")) for label in labels):
        scorer, reason = (
            "json_fields",
            "every label is a JSON object, and an answer scores its share of right fields",
        )
    elif all(
        re.fullmatch(r"-?[$€£]?(?:0|[1-9]\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?", label) for label in labels
    ):
        scorer, reason = "numeric", "every label is a number, and an answer must have its value"
    elif has_documents and not all(0 < len(label.split()) <= _SHORT_ANSWER_WORDS for label in labels):
        scorer, reason = "judge", "answers are free text, so the model grades them against the documents"
    elif all(labels):
        scorer, reason = "exact", "an answer must be the label, apart from case, spacing and Markdown"
    else:
        scorer, reason = (
            "exact",
            ("it needs a label in every row, so run `init` again with --label COL, or choose another scorer"),
        )
    built_in = ", ".join(f'"{name}"' for name in SCORERS)
    choices = f'{built_in}, "judge" (with a `rubric`), or your own as "FILE.py:FUNCTION"'
    return (
        f'\n[custom]\n# How an answer is scored: {choices}.\nscorer = "{scorer}"\n'
        + tomli_w.dumps({"rubric": RUBRIC} if scorer == "judge" else {}),
        f'The scorer is "{scorer}": {reason}. To change it, set `scorer` under [custom] in {CONFIG_NAME} '
        f"to {choices}.",
    )


def _prepare(
    files: dict[str, Path],
    reading: ReadingConfig,
    in_folder: Mapping[str, str],
    sizes: Sizes,
    carved: list[str],
    read: Callable[[Path, ReadingConfig], Rows],
    domain: str,
) -> tuple[dict[str, pl.DataFrame], dict[str, Rows], list[str]]:
    """Each split's rows, the file that they are from, and notes. Those `in_folder` are sampled to size."""
    categorical = domain == "classification"
    splits: dict[str, pl.DataFrame] = {}
    sources: dict[str, Rows] = {}
    notes: list[str] = []
    for name in (name for name in ("train", "search", "test") if name in files):
        rows = read(files[name], reading.for_split(in_folder.get(name, name)))
        reading, frame = rows.config, with_keys(rows, categorical=categorical)
        # The math domain keeps a search problem that is in train too, and takes it out of train.
        seen = [] if (domain, name) == ("math", "search") else [earlier["key"] for earlier in splits.values()]
        require_rows(files[name], name, rows, frame.filter(~is_seen(seen)))
        carving = name == "train" and bool(carved)
        notes += inspect(files[name].name, name, rows, frame, seen, repeats="left out" if carving else "kept")
        if carving and not categorical:
            # Free-form targets cannot be stratified.
            frame = frame.filter(~is_repeat()).with_columns(meaning=pl.lit(""))
        if name in in_folder and not carving and (size := getattr(sizes, name) or CAPS.get(name)):
            frame = frame.filter(~is_seen(seen))
            frame = sample(frame if categorical else frame.with_columns(meaning=pl.lit("")), size, sizes.seed)
        parts: dict[str, pl.DataFrame] = carve(frame, carved, sizes) if carving else {name: frame}
        splits |= parts
        sources |= dict.fromkeys(parts, rows)
    notes += [
        f"The {name} split is capped at {CAPS[name]:,} inputs to keep runs affordable; see --{name}-size."
        for name in CAPS
        if name in (*carved, *in_folder)
        and getattr(sizes, name) is None
        and splits[name]["key"].n_unique() == CAPS[name]
    ]
    return splits, sources, notes


def _records(frame: pl.DataFrame, rows: Rows) -> pl.DataFrame:
    """The chosen columns under their own names, with no prefix or separator left to configure."""
    label = pl.col("cell").replace({cell: labels[0] for cell, labels in rows.targets.items()})
    if any(len(labels) > 1 for labels in rows.targets.values()):
        lines = {cell: "\n".join(labels) for cell, labels in rows.targets.items()}
        label = pl.col("cell").replace(lines).str.split("\n")
    inputs = [pl.col(f"part{at}").alias(name) for at, name in enumerate(input_names(rows.config))]
    return frame.select(*inputs, label.alias(rows.config.label or "label"))


def _objects(frame: pl.DataFrame, reading: ReadingConfig) -> list[dict[str, Any]]:
    """The input columns of an app's rows, with the types that they had."""
    first, *others = input_names(reading)
    return [row if others else {first: row} for row in map(orjson.loads, frame["input"])]


def _task_table(domain: str, splits: list[str], reading: ReadingConfig) -> dict[str, object]:
    inputs = input_names(reading)
    return {
        "domain": domain,
        **{name: f"{SPLITS_FOLDER}/{name}.jsonl" for name in splits},
        "input": inputs[0] if len(inputs) == 1 else inputs,
        **({"label": reading.label} if reading.label else {}),
        **({"file_inputs": False} if reading.file_inputs is False else {}),
    }


def _write_rows(
    records: dict[str, pl.DataFrame], objects: dict[str, list[dict[str, Any]]], credit: str, folder: Path
) -> None:
    for name, frame in records.items():
        if name in objects:
            rows = map(_with_inputs, frame.iter_rows(named=True), objects[name])
            (folder / f"{name}.jsonl").write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))
        else:
            frame.write_ndjson(folder / f"{name}.jsonl")
    if credit:
        (folder / "README.md").write_text(credit, encoding="utf-8")


def _with_inputs(record: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    """The custom domain keeps a file's own spelling of a column's name, which the settings may not have."""
    spelt = {normalize(name): name for name in record} | {name: name for name in record}
    return record | {
        spelt.get(name) or spelt.get(normalize(name), name): value for name, value in inputs.items()
    }
