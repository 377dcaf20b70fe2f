"""Follows a person from an identifier, request ids or words to all the rows that are theirs."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from meta_harness.core.media import names_in, sha256_of
from meta_harness.erasure.mentions import Mentions, pieces, plain
from meta_harness.erasure.record import Erasure, fingerprint
from meta_harness.evaluation.joined import read_joined
from meta_harness.records import input_key
from meta_harness.store.compaction import EVERY_ROW, Edit, chosen_in, chosen_rows, is_in
from meta_harness.store.generations import Generations
from meta_harness.store.layout import Layout

Row = dict[str, Any]
Choice = Callable[[pa.Table], Any]


class PersonData:
    """Reads, and changes nothing. Without `words`, it looks for those of the erasure by their digests.

    A request or a trajectory is the person's if its sender said so, or if the user's own part has the words.
    An input is theirs if one of those has it, unless another person's request was labelled with it.
    """

    def __init__(self, layout: Layout, erasure: Erasure, words: Collection[str] | None = None) -> None:
        self.layout, self._generations, self._at = layout, Generations(layout.store), erasure.at
        # A pull has taken the rows out of the current generation, and left them in the older ones.
        pulled = self._pulled_inputs(erasure) if words is None else set()
        if words is None:
            words = erasure.recall_words(map(plain, chain(pulled, self._likely_texts())))
        self.words = Mentions(words)
        self.request_ids, self.import_ids = set(erasure.request_ids), set(erasure.import_ids)
        self.people: set[str] = set()
        self.inputs: dict[str, set[str]] = {}
        """By `input_key`, as each was spelt."""
        self.first_at = erasure.at
        self.stored_requests: set[str] = set()
        self.stored_imports: set[str] = set()
        self.keys = set(erasure.input_keys)
        """Of the inputs that were labelled, imported or in the data: only those can reach a search."""
        self.shared_keys: set[str] = set()
        self.samples: dict[str, str] = {}
        """The split of each sample that has one of these inputs, by its id."""
        self.joined: dict[str, Any] = {}
        self._other_samples: list[str] = []
        self._given = erasure
        for text in pulled:
            self._own(text)
        claimed = self._follow_people()
        self._follow_requests()
        self._follow_imports()
        self._follow_labels(claimed)
        self._follow_samples()

    @property
    def erasure(self) -> Erasure:
        """The given one, with all that was found."""
        return replace(
            self._given,
            request_ids=frozenset(self.request_ids),
            import_ids=frozenset(self.import_ids),
            input_keys=frozenset(self.keys),
            sample_ids=self._given.sample_ids.union(self.samples),
        )

    @property
    def may_have_spread(self) -> bool:
        """Whether anything of the person's can be outside of their own requests."""
        return bool(self.words or self.keys or self.import_ids)

    def mentions(self, kept_samples: Collection[str]) -> Mentions:
        """The words, and each piece of their inputs that no sample which stays has too."""
        quotes = {text: pieces(text) for key in self.keys for text in self.inputs.get(key, ())}
        kept = [text for each in kept_samples if (text := self._sample_inputs.get(each))]
        others = pa.array([*self._other_samples, *kept], pa.large_string())
        alike = "\0".join(map(plain, others.filter(Mentions((), quotes).mask(others)).to_pylist()))
        return Mentions(
            self.words.words, {t: [p for p in found if p not in alike] for t, found in quotes.items()}
        )

    def files(self) -> set[str]:
        """The SHA-256 of each image and PDF of their inputs."""
        return {
            sha256_of(name) for texts in self.inputs.values() for text in texts for name in names_in(text)
        }

    def until_then(self, choice: Choice) -> Choice:
        def chosen(rows: pa.Table) -> Any:
            later = pc.fill_null(pc.greater(rows["at"].cast(pa.int64()), self._at), False)
            return pc.and_not(choice(rows), later)

        return chosen

    def rows(self, table: str, choice: Choice, *columns: str) -> Iterator[Row]:
        """With `at` among the columns, only those that came before the erasure."""
        chosen = self.until_then(choice) if "at" in columns else choice
        for rows in chosen_rows(self._generations, table, Edit(chosen, columns)):
            if "at" in columns:
                rows = rows.set_column(rows.column_names.index("at"), "at", rows["at"].cast(pa.int64()))
            yield from rows.to_pylist()

    def _own(self, text: str | None, at: int | None = None) -> str:
        self.inputs.setdefault(key := input_key(text or ""), set()).add(text or "")
        self.first_at = min(self.first_at, at or self.first_at)
        return key

    def _pulled_inputs(self, erasure: Erasure) -> set[str]:
        """Those of the rows that it names, in any generation."""
        found: set[str] = set()
        for table, column, ids in (
            ("labels", "input_key", erasure.input_keys),
            ("imports", "import_id", erasure.import_ids),
            ("samples", "sample_id", erasure.sample_ids),
            ("requests", "request_id", erasure.request_ids if erasure.words else ()),
        ):
            files = {path.name: path for path in self._generations.folder.glob(f"[0-9]*/{table}/*.parquet")}
            for file in files.values() if ids else ():
                for rows in chosen_in(file, Edit(is_in(column, ids), [column, "input"])):
                    found.update(filter(None, rows["input"].to_pylist()))
        return found

    def _likely_texts(self) -> Iterator[str]:
        for table in ("labels", "requests", "imports"):
            yield from (row["input"] or "" for row in self.rows(table, EVERY_ROW.chosen, "at", "input"))

    def _follow_people(self) -> set[str]:
        """Returns the inputs that were labelled for other people."""
        found = chosen_rows(self._generations, "people", Edit(EVERY_ROW.chosen, ["person"]))
        for person in {each for rows in found for each in pc.unique(rows["person"]).to_pylist()}:
            if fingerprint(person) in self._given.people or plain(person) in self.words.words:
                self.people.add(person)
        columns = ("at", "person", "request_id", "import_id", "input_key")
        for row in self.rows("people", is_in("person", self.people), *columns) if self.people else ():
            self.request_ids.update(filter(None, [row["request_id"]]))
            self.import_ids.update(filter(None, [row["import_id"]]))
            if row["input_key"]:
                self.inputs.setdefault(row["input_key"], set())

        def of_a_label(rows: pa.Table) -> Any:
            return pc.and_(pc.is_null(rows["request_id"]), pc.is_null(rows["import_id"]))

        others = self.rows("people", of_a_label, *columns[1:])
        return {row["input_key"] for row in others if row["person"] not in self.people}

    def _follow_requests(self) -> None:
        choice = _either(is_in("request_id", self.request_ids), self.words.rows("input"))
        for row in self.rows("requests", choice, "at", "request_id", "input"):
            self.stored_requests.add(row["request_id"])
            self._own(row["input"], row["at"])
        self.request_ids |= self.stored_requests

    def _follow_imports(self) -> None:
        def said(rows: pa.Table) -> Any:
            return pc.and_(pc.equal(rows["source"], "user"), self.words.mask(rows["message"]))

        steps = self.rows("imported_steps", said, "import_id", "source", "message") if self.words else ()
        named = is_in("import_id", self.import_ids | {row["import_id"] for row in steps})
        for row in self.rows("imports", _either(named, self.words.rows("input")), "at", "import_id", "input"):
            self.import_ids.add(row["import_id"])
            self.stored_imports.add(row["import_id"])
            if row["input"]:
                self.keys.add(self._own(row["input"], row["at"]))

    def _follow_labels(self, claimed: set[str]) -> None:
        choice = _either(
            is_in("request_id", self.request_ids),
            is_in("input_key", {*self.keys, *self.inputs}),
            self.words.rows("input", "targets"),
        )
        keys = {row["input_key"] for row in self.rows("labels", choice, *_LABEL)}
        rows = list(self.rows("labels", is_in("input_key", keys), *_LABEL)) if keys else []
        worded = {
            row["input_key"] for row in rows if self.words.within("\n".join([row["input"], *row["targets"]]))
        }
        claimed |= {
            row["input_key"]
            for row in rows
            if row["request_id"] and row["request_id"] not in self.request_ids
        }
        self.shared_keys = (keys & claimed) - worded
        self.keys = (self.keys | keys) - self.shared_keys
        for row in rows:
            if row["input_key"] in self.keys:
                self._own(row["input"], row["at"])

    def _follow_samples(self) -> None:
        self._sample_inputs: dict[str, str] = {}
        wanted, seen = {*self.keys, *self.inputs} - self.shared_keys, {"learn"}

        def look_at(rows: pa.Table) -> None:
            worded = self.words.rows("input", "target")(rows).to_pylist()
            for row, has_words in zip(rows.to_pylist(), worded, strict=True):
                if row["sample_id"] not in seen:
                    seen.add(row["sample_id"])
                    if has_words or input_key(row["input"] or "") in wanted:
                        self.keys.add(self._own(row["input"]))
                        self.samples[row["sample_id"]] = row["split"]
                        self._sample_inputs[row["sample_id"]] = row["input"]
                    else:
                        self._other_samples += filter(None, (row["input"], row["target"]))

        # Trials outlast the record of the data that they ran on.
        for table in ("samples", "trials"):
            if table == "samples" or self.may_have_spread:
                unseen = Edit(lambda rows: pc.invert(is_in("sample_id", seen)(rows)), _SAMPLE)
                for rows in chosen_rows(self._generations, table, unseen):
                    look_at(rows)
        for layout in (self.layout, *map(Layout, self.layout.frozen.glob("*/"))):
            for key, row in read_joined(layout).items():
                if key in wanted or self.words.within("\n".join([row["input"], *row["targets"]])):
                    self.keys.add(self._own(row["input"]))
        self.joined = {key: row for key, row in read_joined(self.layout).items() if key in self.keys}


_LABEL = ("at", "input_key", "request_id", "input", "targets")
_SAMPLE = ("sample_id", "split", "input", "target")


def _either(*choices: Choice) -> Choice:
    return lambda rows: any_of(choice(rows) for choice in choices)


def any_of(masks: Iterable[Any]) -> Any:
    return reduce(pc.or_kleene, masks)
