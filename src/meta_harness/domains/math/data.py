"""Files of problems as samples: a final answer for each, and a worked solution for each train row."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from meta_harness.core.config.task import DatasetConfig, ReadingConfig
from meta_harness.domains.math import notation
from meta_harness.harness.answers import boxes, stated_value
from meta_harness.harness.labels import normalize
from meta_harness.inputs.datasets.load import Dataset, load_dataset
from meta_harness.inputs.datasets.spool import Spool
from meta_harness.records import Sample, digest

if TYPE_CHECKING:
    import polars as pl

    from meta_harness.inputs.datasets.read import Rows

_PROSE = re.compile(r"(?<![\\a-zA-Z])(?:[a-zA-Z]{2,},? ){5}|[\u4e00-\u9fff]{8}")
_MARK = re.compile(r"(?:^####|\banswer is\b:?|\banswer\*{0,2}:)(.*)", re.IGNORECASE)
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")
_GROUPED = re.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")

Reading = TypeVar("Reading", bound=ReadingConfig)
ANSWER_COLUMNS = ("final_answer", "answer", "solution")
"""The first that a file has is the default label."""
SIDE_COLUMNS = ("solution", "subfield", "subject", "type", "level", "difficulty")
"""Read from the train split where it has them."""


class Solved(NamedTuple):
    """Either part may be empty."""

    answer: str
    solution: str


def given_answer(text: str) -> str:
    """The answer in what a harness returned, which may be a whole reply. Several are a list."""
    stated = stated_value(text)
    return text if stated is None else stated


def read_cell(cell: str) -> Solved:
    """A bare answer, a worked solution, or a list of either."""
    parts = [_read(text) for text in _texts(cell)]
    if worked := next((part for part in parts if part.solution), None):
        return worked
    return Solved(", ".join(part.answer for part in parts if part.answer), "")


def first_solution(cell: str) -> str:
    """A cell of a column that is known to hold solutions, however short."""
    text = _texts(cell)[0]
    return _read(text).solution or text


def as_text(solved: Solved) -> str:
    """Text that `read_cell` reads as `solved`, with the answer in a box if there is a solution."""
    if not (solved.solution and solved.answer):
        return solved.solution or solved.answer
    if solved.answer == (_boxed(solved.solution) or _announced(solved.solution)):
        return solved.solution
    unboxed = re.sub(r"\\(?:boxed|fbox)\b", "", solved.solution)
    return f"{unboxed}\nThe answer is \\boxed{{{solved.answer}}}."


def _texts(cell: str) -> list[str]:
    from meta_harness.inputs.datasets.table import as_list

    items = as_list(cell)
    # `[1, 2]` is an interval.
    if items and all(isinstance(item, str) for item in items):
        return [str(item).strip() for item in items]
    return [cell.strip()]


def _read(text: str) -> Solved:
    worked, mark, answer = text.rpartition("####")
    answer = answer.strip()
    if mark and "\n" not in answer and not boxes(answer):
        plain = answer.replace(",", "") if _GROUPED.fullmatch(answer) else answer
        return Solved(plain, _CALCULATOR_NOTE.sub("", worked).strip())
    if boxed := _boxed(text):
        return Solved(boxed, text)
    answer = _announced(text)
    if "answer" in text.lower():
        answer = answer if _is_formula(answer) else stated_value(text) or answer
    return Solved(answer, text) if answer or _PROSE.search(text) else Solved(text, "")


def _boxed(solution: str) -> str:
    """Its boxes, each value once."""
    if len(found := boxes(solution)) == 1:
        return found[0]
    distinct: dict[str, str] = {}
    for box in found:
        tidy = notation.tidy(box)
        if not any(notation.equivalent(other, tidy, lambda *_: False) for other in distinct):
            distinct[tidy] = box
    return ", ".join(distinct.values())


def _announced(solution: str) -> str:
    """The rest of the last line that announces the answer."""
    marks = [mark[1] for mark in map(_MARK.search, solution.splitlines()) if mark]
    return "".join(marks[-1:]).strip(" *").removesuffix(".")


def _is_formula(text: str) -> bool:
    return bool(text) and not re.search(r"\*\*|[a-zA-Z]{2,}[,.]? [a-zA-Z]{2,}|\. [A-Z]", text)


def with_label(path: Path, reading: Reading) -> Reading:
    """The settings with the answer's column named, if it has a customary name."""
    from meta_harness.inputs.datasets.read import read_even_parts

    if reading.label:
        return reading
    columns = next(read_even_parts(path, reading)).columns
    names = {normalize(column.name): column.name.strip() for column in columns}
    label = next((names[name] for name in map(normalize, ANSWER_COLUMNS) if name in names), None)
    return reading.model_copy(update={"label": label})


def side_columns(path: Path, reading: ReadingConfig, rows: "pl.DataFrame") -> "pl.DataFrame":
    """The `SIDE_COLUMNS`, other than the input and the label, of rows that were read from the file."""
    import polars as pl

    sides = pl.concat(_side_parts(path, reading))
    return rows.select("number").join(sides, on="number", how="left", maintain_order="left").drop("number")


def _side_parts(path: Path, reading: ReadingConfig) -> Iterator["pl.DataFrame"]:
    import polars as pl

    from meta_harness.inputs.datasets.columns import input_names
    from meta_harness.inputs.datasets.read import read_even_parts

    wanted = set(SIDE_COLUMNS) - {normalize(name) for name in (*input_names(reading), reading.label or "")}
    for part in read_even_parts(path, reading):
        found = {normalize(each.name): each for each in part.columns if normalize(each.name) in wanted}
        yield pl.DataFrame({"number": pl.Series(part.numbers, dtype=pl.Int64), **found})


def load_problems(root: Path, name: str, table: DatasetConfig) -> tuple[Dataset, dict[str, dict[str, str]]]:
    """The dataset, and each train row's metadata by its id. A sample with no answer has an empty target."""
    table = with_label(root / table.search, table.for_split("search"))
    dataset = load_dataset(root, name, table, categorical=False, cleans_train=True)
    for split, samples in dataset.splits.items():
        for at, sample in enumerate(samples if split != "train" else ()):
            samples[at] = sample.with_target(read_cell(sample.target).answer)
    train = (
        list(_train(root / table.train, table.for_split("train"), dataset.splits["train"]))
        if table.train
        else []
    )
    metadata = {sample.sample_id: fields for sample, fields in train}
    return replace(dataset, splits=dataset.splits | {"train": [sample for sample, _ in train]}), metadata


def _train(
    path: Path, reading: ReadingConfig, samples: list[Sample]
) -> Iterator[tuple[Sample, dict[str, str]]]:
    import polars as pl

    from meta_harness.inputs.datasets.read import read_rows

    def numbers_only(rows: "Rows") -> "Rows":
        frame = rows.frame.drop("input", "^part.*$")
        return replace(rows, frame=frame.with_columns(cell=pl.lit("")), targets={"": ()})

    rows = read_rows(path, reading, categorical=False, shrink=numbers_only)
    is_read = pl.col("number").is_in(rows.frame["number"].implode())
    sides = (row for part in _side_parts(path, rows.config) for row in part.filter(is_read).to_dicts())
    copies: Counter[str] = Counter()
    # Few rows differ in their metadata, so rows share it.
    shared: dict[tuple[str, ...], dict[str, str]] = {}
    spool = Spool()
    for sample, fields in zip(samples, sides, strict=True):
        del fields["number"]
        answer, solution = read_cell(sample.target)
        solution = first_solution(fields.pop("solution", "")) or solution
        target = as_text(Solved(answer, solution))
        identity = digest(sample.dataset, "train", sample.input, target, fields, length=12)
        copies[identity] += 1
        identity += f"-{copies[identity]}" if copies[identity] > 1 else ""
        fields = shared.setdefault(tuple(fields.values()), fields)
        yield sample.with_target(spool.keep(target), (answer,), identity), fields
