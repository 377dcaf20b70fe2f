"""A user's queries: the named ones of `sql/library`, their own SQL, and the result as a file."""

import codecs
import csv
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain, islice
from typing import Any, BinaryIO

import duckdb
from duckdb import DuckDBPyRelation

from meta_harness.analysis.connection import Analysis, Parameters
from meta_harness.analysis.lookup import find_candidate
from meta_harness.analysis.views import opening_comment
from meta_harness.core.resources import resource
from meta_harness.errors import InputError

# As in `-- $split = search: which split`. Without `= default` it is required.
_PARAMETER = re.compile(r"^-- \$(\w+)(?: = (.+?))?: (.*)\n", re.MULTILINE)
_BEST, _ANY = "(best)", "(any)"
_CANDIDATES = ("candidate", "other")
# Statements of one word.
_STATEMENTS = ("checkpoint", "describe", "show")


@dataclass(frozen=True)
class Parameter:
    name: str
    default: str | None
    meaning: str


@dataclass(frozen=True)
class NamedQuery:
    """One file of `sql/library`."""

    name: str
    sql: str

    @property
    def description(self) -> str:
        return opening_comment(_PARAMETER.sub("", self.sql))

    @property
    def parameters(self) -> list[Parameter]:
        return [Parameter(*match.groups()) for match in _PARAMETER.finditer(self.sql)]

    @property
    def usage(self) -> str:
        return " ".join(p.name + (f"={p.default}" if p.default else "") for p in self.parameters)

    def bind(self, analysis: Analysis, given: Mapping[str, Any]) -> dict[str, Any]:
        """A value for each parameter. A mistyped name is refused, since no rows would look like an answer."""
        if unknown := given.keys() - {parameter.name for parameter in self.parameters}:
            raise InputError(
                f"`{self.name}` has no parameter `{min(unknown)}`. It takes: {self.usage or 'none'}."
            )
        values: dict[str, Any] = {}
        for parameter in self.parameters:
            name, value = parameter.name, given.get(parameter.name, parameter.default)
            if value is None:
                raise InputError(f"`{self.name}` needs the parameter `{name}`: {parameter.meaning}.")
            values[name] = None if value == _ANY else _checked(analysis, name, str(value))
        return values


def library() -> dict[str, NamedQuery]:
    paths = sorted(resource("sql", "library").glob("*.sql"))
    return {path.stem: NamedQuery(path.stem, path.read_text("utf-8")) for path in paths}


@contextmanager
def answer(
    analysis: Analysis, query: str, parameters: Parameters = None
) -> Iterator[duckdb.DuckDBPyRelation | None]:
    """The result of SQL or of a name; None for a statement without one. Reading it raises InputError too."""
    try:
        if re.fullmatch(r"[\w-]+", query) and query.lower() not in _STATEMENTS:
            named = _find(query)
            if parameters and not isinstance(parameters, Mapping):
                raise InputError(f"Give the parameters of `{query}` by name, as a dict.")
            query, parameters = named.sql, named.bind(analysis, dict(parameters or {}))
        yield analysis.user_connection().sql(query, params=parameters or None)
    except duckdb.Error as error:
        raise InputError(str(error)) from None


def _find(name: str) -> NamedQuery:
    known = library()
    if name not in known:
        likely = "".join(f" Try `{each}`." for each in get_close_matches(name, known, n=1))
        raise InputError(
            f"There is no named query `{name}`.{likely} `sql --list` shows them; `from {name}` reads a view."
        )
    return known[name]


def _checked(analysis: Analysis, name: str, value: str) -> str:
    if name in _CANDIDATES and value == _BEST:
        best = analysis.named("best")
        if not best:
            raise InputError(f"No candidate is fully evaluated yet. Name one with the parameter `{name}`.")
        return str(best[0]["candidate"])
    if name in _CANDIDATES:
        find_candidate(analysis, value)
    elif name == "split":
        splits = [row["split"] for row in analysis.rows("select distinct split from samples order by split")]
        if value not in splits:
            raise InputError(f"There is no split `{value}`. Choose among {', '.join(splits)}.")
    return value


_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")


def json_chunks(relation: DuckDBPyRelation | None) -> Iterator[str]:
    """The text of a list of row objects, in pieces. Numbers that JSON lacks become null."""
    opening = "["
    if relation is not None:
        rows = _select(relation, "to_json(exported_row)").iter_rows()
        while batch := list(islice(rows, 10_000)):
            yield opening + ",\n".join(_without_nan(text) for (text,) in batch)
            opening = ",\n"
    yield "[]\n" if opening == "[" else "]\n"


def _select(relation: DuckDBPyRelation, columns: str) -> DuckDBPyRelation:
    selected = relation.query("exported_row", f"select {columns} from exported_row")
    assert selected is not None  # Only a statement that is no query gives None.
    return selected


def _without_nan(text: str) -> str:
    if "NaN" in text or "Infinity" in text:
        return json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text


def write_json(relation: DuckDBPyRelation | None, file: BinaryIO) -> None:
    file.writelines(chunk.encode() for chunk in json_chunks(relation))


def write_csv(relation: DuckDBPyRelation | None, file: BinaryIO) -> None:
    """All text is quoted, and what a spreadsheet would run as a formula gets an apostrophe before it."""
    if relation is None:
        return
    cells = [_cell(f"#{place}", kind.id) for place, kind in enumerate(relation.types, 1)]
    rows = _select(relation, ", ".join(cells)).iter_rows()
    writer = csv.writer(codecs.getwriter("utf-8")(file), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_without_formula, row) for row in chain([relation.columns], rows))


def write_parquet(relation: DuckDBPyRelation | None, file: BinaryIO) -> None:
    import pyarrow.parquet as pq

    if relation is None:
        raise InputError("This statement gives no rows to write as Parquet.")
    # Selecting from it gives repeated column names a suffix, without which Parquet cannot be read back.
    batches = _select(relation, "*").to_arrow_reader(20_000)
    with pq.ParquetWriter(file, batches.schema, compression="zstd") as writer:
        try:
            for batch in batches:
                writer.write_batch(batch)
        except OSError as error:
            # Arrow passes on a query's own error as one of these, with no number.
            raise error if error.errno else InputError(str(error)) from None


WRITERS = {"json": write_json, "csv": write_csv, "parquet": write_parquet}


def _cell(column: str, kind: str) -> str:
    if kind in ("list", "array", "struct", "map"):
        return f"to_json({column})::varchar"
    return column if kind.endswith(("int", "integer", "float", "double", "decimal")) else f"{column}::varchar"


def _without_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
