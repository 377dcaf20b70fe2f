"""Files of problems as samples: a final answer for each, and a worked solution for each train row."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from meta_harness.core.config.task import DatasetConfig, ReadingConfig
from meta_harness.domains.math.answers import Solved, as_text, first_solution, read_cell
from meta_harness.harness.labels import normalize
from meta_harness.inputs.datasets.load import Dataset, load_dataset
from meta_harness.records import Sample, digest

if TYPE_CHECKING:
    import polars as pl

Reading = TypeVar("Reading", bound=ReadingConfig)
ANSWER_COLUMNS = ("final_answer", "answer", "solution")
"""The first that a file has is the default label."""
SIDE_COLUMNS = ("solution", "subfield", "subject", "type", "level", "difficulty")
"""Read from the train split where it has them."""


def with_label(path: Path, reading: Reading) -> Reading:
    """The settings with the answer's column named, if it has a customary name."""
    from meta_harness.inputs.datasets.read import read_table

    if reading.label:
        return reading
    names = {normalize(column.name): column.name.strip() for column in read_table(path, reading).columns}
    label = next((names[name] for name in map(normalize, ANSWER_COLUMNS) if name in names), None)
    return reading.model_copy(update={"label": label})


def side_columns(path: Path, reading: ReadingConfig, rows: "pl.DataFrame") -> "pl.DataFrame":
    """The `SIDE_COLUMNS`, other than the input and the label, of rows that were read from the file."""
    import polars as pl

    from meta_harness.inputs.datasets.columns import input_names
    from meta_harness.inputs.datasets.read import read_table

    table = read_table(path, reading)
    wanted = set(SIDE_COLUMNS) - {normalize(name) for name in (*input_names(reading), reading.label or "")}
    found = {normalize(each.name): each for each in table.columns if normalize(each.name) in wanted}
    sides = pl.DataFrame({"number": pl.Series(table.numbers, dtype=pl.Int64), **found})
    return rows.select("number").join(sides, on="number", how="left", maintain_order="left").drop("number")


def load_problems(root: Path, name: str, table: DatasetConfig) -> tuple[Dataset, dict[str, dict[str, str]]]:
    """The dataset, and each train row's metadata by its id. A sample with no answer has an empty target."""
    table = with_label(root / table.search, table.for_split("search"))
    dataset = load_dataset(root, name, table, categorical=False, cleans_train=True)
    splits = {
        split: [_graded(sample) for sample in samples]
        for split, samples in dataset.splits.items()
        if split != "train"
    }
    train = (
        list(_train(root / table.train, table.for_split("train"), dataset.splits["train"]))
        if table.train
        else []
    )
    metadata = {sample.sample_id: fields for sample, fields in train}
    return replace(dataset, splits={"train": [sample for sample, _ in train], **splits}), metadata


def _graded(sample: Sample) -> Sample:
    answer = read_cell(sample.target).answer
    return replace(sample, target=answer, targets=(answer,))


def _train(
    path: Path, reading: ReadingConfig, samples: list[Sample]
) -> Iterator[tuple[Sample, dict[str, str]]]:
    from meta_harness.inputs.datasets.read import read_rows

    rows = read_rows(path, reading, categorical=False)
    sides = side_columns(path, rows.config, rows.frame).to_dict(as_series=False)
    copies: Counter[str] = Counter()
    for at, sample in enumerate(samples):
        fields = {name: cells[at] for name, cells in sides.items()}
        answer, solution = read_cell(sample.target)
        solution = first_solution(fields.pop("solution", "")) or solution
        target = as_text(Solved(answer, solution))
        identity = digest(sample.dataset, "train", sample.input, target, fields, length=12)
        copies[identity] += 1
        identity += f"-{copies[identity]}" if copies[identity] > 1 else ""
        yield replace(sample, sample_id=identity, target=target, targets=(answer,)), fields
