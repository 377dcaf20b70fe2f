"""What a corpus is made from: its files, its identity, and which entries repeat a held-out input."""

import hashlib
import sqlite3
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import closing
from fractions import Fraction
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from meta_harness.core.config.task import CorpusConfig, ReadingConfig
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.harness.text import words
from meta_harness.inputs.corpus import folder as folders
from meta_harness.inputs.datasets.load import Dataset
from meta_harness.inputs.datasets.spool import Spool
from meta_harness.records import LazyText, digest, fetch

FORMAT = 1
"""Raised whenever the same files would give other documents, or other scores."""
MODEL_FILES = ("onnx/model.onnx", "tokenizer.json")

JACCARD = Fraction(4, 5)
PREFIX_CHARS = 200
_INSTRUCTION_WORDS = 8
_SHARED, _OF = JACCARD.as_integer_ratio()


class Entry(NamedTuple):
    """One document, as the host keeps it."""

    text: str
    """What is searched, and what is compared with the held-out inputs."""
    label: str | None
    id: str
    metadata: dict[str, Any]
    """JSON. A filter matches a field's value, or any item of a list."""


def corpus_files(root: Path, config: CorpusConfig) -> list[Path]:
    """The user's files that decide what a search finds."""
    folder = root / config.embedding_model
    model = [folder / file for file in MODEL_FILES] if folder.is_dir() else []
    documents = folders.DocumentFolder(root, config).files.values() if config.folder else ()
    return [*(root / file for file in config.files), *documents, *model]


def held_out(datasets: Iterable[Dataset]) -> list[LazyText]:
    """Every input that a candidate is scored on."""
    splits = (samples for each in datasets for split, samples in each.splits.items() if split != "train")
    return [sample.lazy_input for samples in splits for sample in samples]


def corpus_identity(root: Path, config: CorpusConfig, datasets: Iterable[Dataset], cleaned: bool) -> str:
    """A digest of all that decides search results, other than the train split and the domain."""
    settings = config.model_dump(exclude={"files", "folder", "exclude", "source", "solved"})
    before = [FORMAT, settings, file_digests(corpus_files(root, config))]
    after = [folders.FORMAT, list(folders.DocumentFolder(root, config).files)] if config.folder else []
    if not cleaned:
        return digest(*before, None, *after)
    avoided = held_out(datasets)
    # Added only if there are any, so that corpora without them keep their identity and stored results.
    instructions = Instructions(avoided)
    return _digest_around(before, _sorted(avoided), [*after, *instructions.openings, *instructions.endings])


def _sorted(texts: Iterable[LazyText]) -> Iterator[str]:
    """The distinct ones in order. SQLite sorts on disk what does not fit in a few megabytes."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("create table texts (data blob)")
            database.executemany("insert into texts values (?)", ((fetch(each).encode(),) for each in texts))
            for (data,) in database.execute("select data from texts group by data order by data"):
                yield data.decode()
    except sqlite3.OperationalError as error:
        raise MetaHarnessError(f"Could not sort the inputs: {error}. Free some space in TMPDIR.") from None


def _digest_around(before: list[Any], texts: Iterable[str], after: list[Any]) -> str:
    """`digest(*before, list(texts), *after)`, with one of the texts in memory at a time."""
    dumps = partial(orjson.dumps, option=orjson.OPT_SORT_KEYS)
    hashed = hashlib.sha256(dumps([*before, []]).removesuffix(b"]]"))
    for at, text in enumerate(texts):
        hashed.update(b"," * bool(at) + dumps(text))
    hashed.update(dumps([[], *after]).removeprefix(b"[["))
    return hashed.hexdigest()[: len(digest())]


def file_digests(paths: Iterable[Path]) -> list[str]:
    digests = []
    for path in paths:
        try:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}. Check [corpus].") from None
    return digests


def read_entries(path: Path, config: CorpusConfig) -> Iterator[Entry]:
    """Each row that has a text. Raises InputError naming the file and the cause."""
    # Imported here: every command needs a corpus's identity, and few need Polars.
    import polars as pl

    from meta_harness.inputs.datasets.columns import input_names, named_column
    from meta_harness.inputs.datasets.read import read_table

    reading = ReadingConfig(input=config.text, encoding=config.encoding, sheet=config.sheet)
    texts = input_names(reading)
    names = [*texts, *filter(None, [config.label]), *config.metadata]
    # The readers know the header row by its label column, which a corpus need not have.
    table = read_table(path, reading.model_copy(update={"label": names[-1]}))
    if not table.columns:
        return
    frame = pl.DataFrame({name: named_column(path, table.columns, name) for name in names})
    for cells in frame.iter_rows(named=True):
        row = {name: cell.strip() for name, cell in cells.items()}
        if text := "\n".join(filter(None, (row[name] for name in texts))):
            label = row[config.label] if config.label else ""
            metadata = {name: row[name] for name in config.metadata}
            # From the content: gaps between row numbers would tell how many documents were dropped.
            yield Entry(text, label or None, digest(text, label, metadata), metadata)


class Instructions:
    """Openings and endings that many inputs share. They are ignored when looking for repeated texts."""

    def __init__(self, inputs: Iterable[LazyText]) -> None:
        distinct: dict[int, LazyText] = {}
        starts, ends = array("q"), array("q")
        for text in inputs:
            terms = tuple(words(fetch(text)))
            if (key := hash(terms)) not in distinct:
                distinct[key] = text
                starts.append(hash(terms[:_INSTRUCTION_WORDS]))
                ends.append(hash(terms[-_INSTRUCTION_WORDS:]))
        texts = list(distinct.values())
        self.openings = _shared_openings(texts, starts, 1)
        self.endings = [terms[::-1] for terms in _shared_openings(texts, ends, -1)]

    def strip(self, terms: list[str]) -> list[str]:
        """The words between the shared opening and ending, or all words if none would be left."""
        start = next((len(each) for each in self.openings if terms[: len(each)] == each), 0)
        end = next((-len(each) for each in self.endings if terms[-len(each) :] == each), None)
        return terms[start:end] or terms


def _shared_openings(texts: Sequence[LazyText], groups: Sequence[int], step: int) -> list[list[str]]:
    """Openings shared by all texts, or by a tenth and at least five. Fewer may be parts of one problem.

    Texts that start alike have the same number in `groups`. With a `step` of -1 they are read backwards.
    """
    sizes, least = Counter(groups), max(2, min(len(texts), 5), len(texts) / 10)
    shared: dict[int, list[str]] = {}
    for text, group in zip(texts, groups, strict=True):
        if sizes[group] >= least:
            terms = words(fetch(text))[::step]
            pairs = zip(shared.get(group, terms), terms, strict=False)
            shared[group] = [term for term, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    return sorted(shared.values())


class HeldOut:
    """Inputs that no document may repeat. Texts are compared as their `words`, without case or marks.

    Of many inputs, only hashes and an index of their rarest words are in memory.
    """

    def __init__(self, inputs: Iterable[LazyText]) -> None:
        texts = list(inputs)
        self._instructions = Instructions(texts)
        self._prefixes: set[int] = set()
        self._sets: list[LazyText] = []
        """The distinct words of each input, with spaces between them."""
        self._sizes = array("I")
        counts: Counter[str] = Counter()
        distinct, spool = set(), Spool()
        for text in map(fetch, texts):
            whole = words(text)
            stripped = self._instructions.strip(whole)
            # The whole input is indexed too, for a copy whose instruction is worded a little differently.
            for terms in (whole, stripped) if len(stripped) < len(whole) else (whole,):
                self._prefixes.add(hash(prefix(text, terms)))
                if terms and (key := hash(unique := frozenset(terms))) not in distinct:
                    distinct.add(key)
                    counts.update(unique)
                    self._sets.append(spool.keep(" ".join(unique)))
                    self._sizes.append(len(unique))
        self._rank = {term: at for at, term in enumerate(sorted(counts, key=lambda t: (counts[t], t)))}
        self._by_rare_term: dict[int, array[int]] = defaultdict(partial(array, "I"))
        for number, each in enumerate(self._sets):
            ranks = sorted(map(self._rank.__getitem__, fetch(each).split(" ")))
            for rank in ranks[: _rare_count(len(ranks))]:
                self._by_rare_term[rank].append(number)

    def repeated_by(self, text: str) -> bool:
        """Whether the text starts as an input does, or their sets of words have a Jaccard index of 0.8 up."""
        terms = self._instructions.strip(words(text))
        return hash(prefix(text, terms)) in self._prefixes or self._is_near(set(terms))

    def _is_near(self, terms: Set[str]) -> bool:
        # Prefix filtering: with all terms in one order, two such sets share a term among the first few of
        # each. Terms that no input has come first in that order, and use up places without a look-up.
        known = self._rank.keys() & terms
        places = _rare_count(len(terms)) - (len(terms) - len(known))
        if places <= 0:
            return False
        ranks = sorted(map(self._rank.__getitem__, known))
        for number in {number for rank in ranks[:places] for number in self._by_rare_term.get(rank, ())}:
            size = self._sizes[number]
            if _SHARED * len(terms) <= _OF * size and _SHARED * size <= _OF * len(known):
                shared = len(known.intersection(fetch(self._sets[number]).split(" ")))
                if _OF * shared >= _SHARED * (len(terms) + size - shared):
                    return True
        return False


def prefix(text: str, terms: list[str]) -> str:
    """The start of the text's words, or of its marks if it has no words."""
    return (" ".join(terms) or "".join(text.split()))[:PREFIX_CHARS]


def _rare_count(size: int) -> int:
    """One more than the terms that a set of this size can lack in a near copy."""
    return size * (_OF - _SHARED) // _OF + 1
