"""Writes the reference pages from the code that they describe. Run it with `make docs`."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from meta_harness.cli import cli
from meta_harness.core.config import CONFIG_NAME, Config
from meta_harness.workspace import Workspace

_NOTICE = "<!-- Written by docs/generate.py. Change the source, then run `make docs`. -->"
_TYPES = {bool: "true or false", int: "integer", float: "number", str: "text"}
_BOUNDS = {"ge": "at least", "gt": "over", "le": "at most", "lt": "under"}


def pages() -> dict[str, str]:
    """Each page's text, by file name."""
    parts = {"commands.md": _commands(), "settings.md": _settings(), "schema.md": _schema()}
    return {name: "\n\n".join(filter(None, [_NOTICE, *blocks])) + "\n" for name, blocks in parts.items()}


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _commands() -> Iterator[str]:
    yield "# Commands"
    yield from _help(click.Context(cli, info_name="meta-harness", terminal_width=100, help_option_names=[]))


def _help(context: click.Context) -> Iterator[str]:
    yield f"```text\n{context.get_help()}\n```"
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if (command := group.get_command(context, name)) and not command.hidden:
                inner = click.Context(command, context, name)
                yield f"## {inner.command_path.partition(' ')[2]}"
                yield from _help(inner)


def _settings() -> Iterator[str]:
    yield "# Settings"
    yield f"The tables of `{CONFIG_NAME}`. Only `[task]` is required, and an unknown key is an error."
    yield from _subtables(Config, "", {})


def _subtables(model: type[BaseModel], prefix: str, shown: dict[type[BaseModel], str]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        if section := _section_in(field.annotation):
            section.model_rebuild()
            origin = get_origin(field.annotation)
            path = f"{prefix}{name}.NAME" if origin is dict else f"{prefix}{name}"
            yield f"## `[[{path}]]`" if origin is tuple else f"## `[{path}]`"
            if shown.setdefault(section, path) != path:
                yield f"{field.description or ''} Takes the keys of `[{shown[section]}]`.".strip()
                continue
            yield " ".join((section.__doc__ or "").split())
            rows = [
                [f"`{key}`", _values(setting), _default(setting), setting.description or ""]
                for key, setting in section.model_fields.items()
            ]
            yield _table(["Key", "Takes", "Default", "Meaning"], rows)
            yield from _subtables(section, f"{path}.", shown)


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _values(field: FieldInfo) -> str:
    bounds = [
        f"{words} {getattr(rule, name):,}"
        for rule in field.metadata
        for name, words in _BOUNDS.items()
        if hasattr(rule, name)
    ]
    return ", ".join([_kind(field.annotation), *bounds])


def _kind(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return ", ".join(f"`{json.dumps(value)}`" for value in arguments)
    if origin in (tuple, list):
        return "list"
    if origin is dict or not arguments:
        return _TYPES.get(annotation, "table")
    if hasattr(annotation, "__metadata__"):
        return _kind(arguments[0])
    return " or ".join(_kind(argument) for argument in arguments if argument is not NoneType)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value is None or isinstance(value, BaseModel) else f"`{json.dumps(value)}`"


def _schema() -> Iterator[str]:
    yield "# SQL views"
    yield "What `meta-harness sql` and any DuckDB client on `catalog.duckdb` can query."
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.csv").write_text("text,label\nfirst,a\nsecond,b\n")
        task = '[task]\nsearch = "rows.csv"\ninput = "text"\nlabel = "label"\nlabels = ["a", "b"]\n'
        Path(folder, CONFIG_NAME).write_text(task)
        with Workspace(folder).analysis() as analysis:
            views = analysis.rows(
                "select view_name, comment from duckdb_views() where not internal order by 1"
            )
            columns = analysis.rows("from duckdb_columns() where not internal order by column_index")
    for view in views:
        yield f"## {view['view_name']}"
        yield view["comment"]
        rows = [
            [f"`{column['column_name']}`", column["data_type"].lower(), column["comment"] or ""]
            for column in columns
            if column["table_name"] == view["view_name"]
        ]
        yield _table(["Column", "Type", "Meaning"], rows)


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
