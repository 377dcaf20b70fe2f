"""The `[task]` and `[datasets.NAME]` tables."""

from typing import Literal, Self

from pydantic import Field, PrivateAttr

from meta_harness.core.config.section import Section


class ReadingConfig(Section):
    """How to turn a file into inputs and labels."""

    input: str | tuple[str, ...] | None = None
    """The input column, or several. Guessed where there is only one sensible reading."""
    label: str | None = None
    """The label column. Guessed where there is only one sensible reading."""
    label_separator: str | None = Field(default=None, min_length=1)
    """What stands between labels where a row has several."""
    label_prefix: str = ""
    """Fixed text before every label cell, which is removed."""
    encoding: str | None = None
    """The encoding of text files, such as `cp1252` or `gb18030`. Default: UTF-8 or UTF-16."""
    sheet: str | None = None
    """The sheet of a workbook, or the key of a JSON document. Default: the only one, or the split's."""
    header: bool | None = None
    """Whether the first row names the columns, or they are `column_1` and so on. Default: detected."""
    _split: str | None = PrivateAttr(default=None)

    @property
    def split(self) -> str | None:
        """The split being read, which picks its table out of a file that has several."""
        return self._split

    def for_split(self, split: str) -> Self:
        copy = self.model_copy()
        copy._split = split
        return copy


class DatasetConfig(ReadingConfig):
    """Where one dataset's splits are, and how to read them. Paths are relative to the workspace."""

    train: str | None = None
    """Rows that a harness learns from."""
    search: str
    """Rows that candidates are scored on. The proposer sees their traces."""
    test: str | None = None
    """Rows for the sealed test. The proposer never sees them."""
    ood: tuple[str, ...] = ()
    """Out-of-distribution files, scored beside the sealed test, which they can veto."""
    labels: tuple[str, ...] = ()
    """Labels to offer besides those of the train split."""


class TaskConfig(DatasetConfig):
    """The task, and its main dataset."""

    domain: str = "classification"
    """How a trial runs and is scored."""
    description: str = ""
    """What the task is, in your words. Harnesses and the proposer see it."""
    learning: Literal["labels", "online"] = "labels"
    """`online` has every harness predict each train row before it sees the label."""
