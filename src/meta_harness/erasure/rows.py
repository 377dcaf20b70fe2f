"""The edits of the tables: the person's own rows go, and others lose the lines that quote the person."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from meta_harness.erasure.mentions import ERASED, Mentions, pieces
from meta_harness.erasure.person import Choice, PersonData, any_of
from meta_harness.store.compaction import EVERY_ROW, Edit, chosen_rows, is_in
from meta_harness.store.generations import Generations
from meta_harness.store.replies import STEP_COLUMNS
from meta_harness.store.schema import SCHEMAS

QUOTING = "quoting"
# The columns that can hold any text, in whichever table.
_FREE_TEXT = {
    *("input", "output", "detail", "error", "feedback", "prediction", "predictions", "retrieved_labels"),
    *("message", "reasoning", "tool_calls", "observation", "target", "task", "path"),
    *("hypothesis", "predicate", "rejection", "reason", "conflict", "veto", "cause", "definition"),
}
# The person's own rows are deleted whole. In any other, these are someone else's data, a path or a number.
_NEVER_REDACTED = {
    "samples": {"input", "target"},
    "trials": {"input", "target"},
    "requests": {"input"},
    "labels": {"input"},
    "trees": {"path"},
    "iterations": {"target"},
}
_STEP_TABLES = ("steps", "unscored_steps")
_MOST_SAID = 500


@dataclass(frozen=True)
class _Own:
    chosen: Choice
    columns: Sequence[str]


class Rows:
    """`gone` are the ids of the samples that leave. With `keeps_learning`, all steps of learning stay."""

    def __init__(
        self, person: PersonData, mentions: Mentions, gone: set[str], *, keeps_learning: bool
    ) -> None:
        self._person, self._mentions, self._gone = person, mentions, gone
        self._generations = Generations(person.layout.store)
        self.counts: Counter[str] = Counter()
        """Of own rows by table, and of the others as `QUOTING`. Filled by `count`, or by the rewriting."""
        of_request, of_import = is_in("request_id", person.request_ids), is_in("import_id", person.import_ids)
        of_sample = is_in("sample_id", gone)

        def of_sample_or_learned(rows: pa.Table) -> Any:
            """What a model made of a train row while learning may tell of it in other words."""
            learning = pc.and_(pc.equal(rows["sample_id"], "learn"), pc.equal(rows["kind"], "model"))
            asked = pc.if_else(learning, rows["input"], None)
            # An earlier erasure of the person may have had to leave such steps, without their quotations.
            left = [pc.match_substring(asked, ERASED)] if gone - person.samples.keys() else []
            return any_of([of_sample(rows), mentions.mask(asked), *left])

        def of_person(rows: pa.Table) -> Any:
            return any_of(each(rows) for each in (is_in("person", person.people), of_request, of_import))

        self._own = {
            "requests": _Own(of_request, ["request_id"]),
            "request_steps": _Own(of_request, ["request_id"]),
            "people": _Own(person.until_then(of_person), ["at", "person", "request_id", "import_id"]),
        }
        if person.import_ids:
            self._own |= dict.fromkeys(("imports", "imported_steps"), _Own(of_import, ["import_id"]))
        if person.keys:
            own = _Own(of_sample, ["sample_id"])
            steps = own if keeps_learning else _Own(of_sample_or_learned, ["sample_id", "kind", "input"])
            self._own |= {"trials": own, **dict.fromkeys(_STEP_TABLES, steps)}
            self._own["labels"] = _Own(
                person.until_then(is_in("input_key", person.keys)), ["at", "input_key"]
            )
        self.for_proposer = self._with_all_said() if person.may_have_spread else mentions
        """Also finds the rest of the person's traces, which a proposer may have read out."""
        self.edits = {table: edit for table in SCHEMAS if (edit := self._edit(table))}
        if gone:
            self.edits["samples"] = self._whole_files(of_sample)

    def leaving(self) -> dict[str, Edit]:
        """Chooses the own rows alone."""
        edits = {table: Edit(own.chosen, own.columns) for table, own in self._own.items()}
        return edits | {"samples": Edit(is_in("sample_id", self._gone), ["sample_id"])}

    def own_steps(self) -> Iterator[pa.Table]:
        for table in ("request_steps", *_STEP_TABLES):
            if own := self._own.get(table):
                yield from chosen_rows(
                    self._generations, table, Edit(own.chosen, [*own.columns, *STEP_COLUMNS])
                )

    def count(self) -> None:
        for table, edit in self.edits.items():
            for rows in chosen_rows(self._generations, table, edit) if edit.change else ():
                self._without_own(table, rows)

    def _edit(self, table: str) -> Edit | None:
        own, mentions = (
            self._own.get(table),
            self.for_proposer if table == "proposer_steps" else self._mentions,
        )
        free = _FREE_TEXT - _NEVER_REDACTED.get(table, set())
        texts = [name for name in SCHEMAS[table].names if name in free and mentions]
        if not (own or texts):
            return None
        choices = [*([own.chosen] if own else []), *([mentions.rows(*texts)] if texts else [])]
        redact = lru_cache(256)(mentions.redact)

        def change(rows: pa.Table) -> pa.Table:
            rows = self._without_own(table, rows)
            for name in texts:
                cells = zip(rows[name].to_pylist(), mentions.mask(rows[name]).to_pylist(), strict=True)
                new = [
                    cell if not found else redact(cell) if isinstance(cell, str) else mentions.redact(cell)
                    for cell, found in cells
                ]
                rows = with_column(rows, name, new)
            return rows

        columns = list({*texts, *(own.columns if own else ())})
        return Edit(lambda rows: any_of(each(rows) for each in choices), columns, change)

    def _without_own(self, table: str, rows: pa.Table) -> pa.Table:
        own = self._own.get(table)
        rest = rows.filter(pc.invert(pc.fill_null(own.chosen(rows), False))) if own else rows
        self.counts[table] += rows.num_rows - rest.num_rows
        self.counts[QUOTING] += rest.num_rows
        return rest

    def _whole_files(self, of_sample: Choice) -> Edit:
        """A file of `samples` is named after all its rows, so it cannot stay without one of them."""
        holding = {
            path.name
            for path in (self._generations.current / "samples").glob("*.parquet")
            if any(
                chosen_rows(
                    self._generations, "samples", Edit(of_sample, ["sample_id"], files=path.name.__eq__)
                )
            )
        }
        return replace(EVERY_ROW, columns=["sample_id"], files=holding.__contains__)

    def _with_all_said(self) -> Mentions:
        said: set[str] = set()
        for table, columns in (
            ("trials", ("target", "prediction")),
            ("imported_steps", ("message", "observation")),
        ):
            if own := self._own.get(table):
                for row in self._person.rows(table, own.chosen, *own.columns, *columns):
                    said.update(filter(None, (row[name] for name in columns)))
        return self._mentions.also({text: pieces(text)[:3] for text in sorted(said, key=len)[-_MOST_SAID:]})


def with_column(rows: pa.Table, name: str, values: list[Any]) -> pa.Table:
    field = rows.schema.field(name)
    return rows.set_column(rows.column_names.index(name), field, pa.array(values, field.type))
