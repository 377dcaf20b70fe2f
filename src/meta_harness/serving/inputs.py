"""An input that a client sends, as the text that a row of the task's files would have become."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Self

import orjson

from meta_harness.analysis.connection import Analysis
from meta_harness.core import media
from meta_harness.core.chats import is_json_list, read_messages, transcript
from meta_harness.core.config import Config
from meta_harness.errors import InputError
from meta_harness.evaluation.project import Project
from meta_harness.harness.conversation import messages_of
from meta_harness.harness.labels import clean
from meta_harness.harness.wire import FILE_REFERENCE
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.records import MAIN_DATASET
from meta_harness.store.blobs import Blobs

Input = str | dict[str, Any] | list[Any]

_DEPTH = 6
"""That of an image's URL in a column of messages."""
_MOST_EXAMPLES = 200


class InputFormat:
    """`examples` are inputs of the task's samples: any one first, then those that have files."""

    def __init__(self, config: Config, examples: Iterable[str], blobs: Blobs) -> None:
        names = config.task.input or ()
        self._columns = (names,) if isinstance(names, str) else names
        shown = list(islice(examples, _MOST_EXAMPLES))
        self._example = _parsed(shown[0]) if config.app else None
        """Set where an app's inputs are JSON."""
        self._is_conversation = config.custom.user is not None
        self.takes_files = any(map(media.names_in, shown))
        self._is_list = len(self._columns) < 2 and is_json_list(shown[0])
        self._is_file = all(_is_files(_parsed(each) or each) for each in shown)
        self._file_columns = [
            name for name in self._columns if any(_is_files(_cell(each, name)) for each in shown)
        ]
        self._blobs = blobs

    @classmethod
    def of(cls, config: Config, dataset: Dataset, blobs: Blobs) -> Self:
        search, train = dataset.splits["search"], dataset.splits["train"]
        inputs = (sample.input for sample in chain(search, train) if dataset.files)
        return cls(config, chain([search[0].input], filter(media.names_in, inputs)), blobs)

    @classmethod
    def stored(cls, project: Project, analysis: Analysis) -> Self:
        """From the store, without reading the data again."""
        query = """
            with main as not materialized (from samples where dataset = ? and split in ('search', 'train'))
            select input from (
                (select 0 as place, input from main where split = 'search' limit 1)
                union all
                (select 1, input from main where contains(input, '[file:') limit ?)
            )
            order by place
        """
        examples = (row["input"] for row in analysis.rows(query, [MAIN_DATASET, _MOST_EXAMPLES]))
        return cls(project.config, examples, Blobs(project.layout))

    def receive(self, given: Input | bytes) -> str:
        """As `text`, and stores the images and PDFs that it brings, as bytes or as `data:` URLs.

        A client can name no other file, neither by a path nor by a reference.
        """
        if not self.takes_files:
            if isinstance(given, bytes):
                raise InputError('This task takes no files. Send JSON such as {"input": "the text"}.')
            return self.text(given)
        brought: dict[str, bytes] = {}

        def refer(value: Any, depth: int = 0) -> Any:
            if isinstance(value, dict) and depth < _DEPTH:
                return {key: refer(each, depth + 1) for key, each in value.items()}
            if isinstance(value, list) and depth < _DEPTH:
                return [refer(each, depth + 1) for each in value]
            if isinstance(value, bytes):
                return media.bring(value, "The file", brought)
            return media.bring_url(value, brought) if isinstance(value, str) else value

        if self._example is not None and isinstance(given, str):
            given = _parsed(given) or given
        referred = refer([given] if self._is_list and isinstance(given, bytes | str) else given)
        if isinstance(referred, str) and brought and len(self._columns) > 1:
            referred = dict.fromkeys(self._file_columns[:1], referred)
        cells = referred if isinstance(referred, dict) else {}
        text = self.text(referred)
        if (
            set(media.names_in(text)) - brought.keys()
            or (
                self._is_file
                and not (brought and (self._is_conversation or _is_files(_parsed(text) or text)))
            )
            or any(cells.get(name) and not _is_files(cells[name]) for name in self._file_columns)
        ):
            raise InputError("Send each image or PDF itself, as a URL such as `data:image/png;base64,…`.")
        for data in brought.values():
            # Retention spares a file that was sent lately, since the request's own row comes later.
            with suppress(OSError):
                os.utime(self._blobs.path(hashlib.sha256(data).hexdigest()))
            self._blobs.put(data)
        return text

    def text(self, given: Input) -> str:
        if self._is_conversation and isinstance(given, list):
            if messages_of(text := _dumped(given)) != given:
                raise InputError(
                    "`input` is a text, or a list of messages with a `role` and a `content` each."
                )
            return text
        if self._example is not None and len(self._columns) > 1:
            given = _dumped(self._row(_parsed(given) if isinstance(given, str) else given, self._example))
        elif self._example is not None and not isinstance(given, str):
            given = _dumped(given)
        elif not isinstance(given, str):
            given = self._lines(given)
        if not (text := clean(given)):
            raise InputError("`input` is empty.")
        return text

    def _lines(self, given: dict[str, Any] | list[Any]) -> str:
        columns = self._columns
        row = given if isinstance(given, dict) else {"": given}
        texts = {name: self._cell_text(cell) for name, cell in row.items()}
        if isinstance(given, list) and len(columns) < 2 and texts[""]:
            return texts[""]
        if not all(name in columns and text is not None for name, text in texts.items()):
            keys = f", or an object of texts with the keys {', '.join(columns)}" if columns else ""
            raise InputError(f"`input` is a text or a list of messages{keys}.")
        cells = {name: cell for name in columns if (cell := clean(texts.get(name) or ""))}
        return "\n".join(f"{name}: {cell}" if len(columns) > 1 else cell for name, cell in cells.items())

    def _cell_text(self, cell: Any) -> str | None:
        """None for what no cell of the data could be."""
        if isinstance(cell, str):
            return cell
        if isinstance(cell, list) and (self._is_list or _is_files(cell)):
            return _dumped(cell)
        return transcript(messages, str) if (messages := read_messages(cell)) else None

    def _row(self, given: Any, example: Any) -> dict[str, Any]:
        if not (isinstance(given, dict) and given and given.keys() <= set(self._columns)):
            raise InputError(f"`input` is an object with the keys {', '.join(self._columns)}.")
        # A missing cell is empty in a column of texts, as in a CSV file.
        return {name: "" if isinstance(example.get(name), str) else None for name in self._columns} | given


def _is_files(cell: Any) -> bool:
    """Whether it is a reference, or a list of them."""
    items = cell if isinstance(cell, list) and cell else [cell]
    return all(isinstance(each, str) and FILE_REFERENCE.fullmatch(each) for each in items)


def _cell(text: str, name: str) -> Any:
    """A column's value in an input that is an object, or its first line in one that is `name: cell` lines."""
    if isinstance(row := _parsed(text), dict):
        return row.get(name)
    line = f"\n{text}".partition(f"\n{name}: ")[2].partition("\n")[0]
    return _parsed(line) or line


def _dumped(value: object) -> str:
    try:
        return orjson.dumps(value).decode()
    except orjson.JSONEncodeError as error:
        raise InputError(f"`input` cannot be written as JSON: {error}.") from None


def _parsed(text: str) -> dict[str, Any] | list[Any] | None:
    with suppress(orjson.JSONDecodeError):
        if isinstance(value := orjson.loads(text), dict | list):
            return value
    return None
