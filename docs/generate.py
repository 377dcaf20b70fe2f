"""Writes the reference pages from the code that they describe. Run it with `make docs`."""

import ast
import inspect
import json
import pkgutil
import re
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from meta_harness.cli import cli
from meta_harness.core.config import CONFIG_NAME, Config
from meta_harness.core.config.model import Section
from meta_harness.workspace import Workspace

_NOTICE = "<!-- Written by docs/generate.py. Change the source, then run `make docs`. -->"
_TYPES = {bool: "true or false", int: "integer", float: "number", str: "text"}
_BOUNDS = {"ge": "at least", "gt": "over", "le": "at most", "lt": "under"}
# The public names, under the paths that users import them from.
_API = {
    "meta_harness": ["Workspace"],
    "meta_harness.workspace": ["Evaluation", "SearchResult"],
    "meta_harness.flows.search": ["search"],
    "meta_harness.flows.stages": ["evaluate", "analyze", "propose"],
    "meta_harness.release": ["live"],
    "meta_harness.release.patch": ["Patch", "Branch"],
    "meta_harness.evaluation.drops": ["Drop"],
    "meta_harness.pruning": ["Pruned", "Freed"],
    "meta_harness.erasure": ["Erased"],
    "meta_harness.gate": ["Gate"],
    "meta_harness.remote": ["pull", "lease", "Synced"],
    "meta_harness.release_check": ["check_release"],
    "meta_harness.serving.labels": ["Label", "add_labels"],
    "meta_harness.harness": ["BaseHarness", "Example", "Document", "RequestError", "messages_of"],
    "meta_harness.harness.model": ["Model", "Reply"],
    "meta_harness.harness.corpus": ["Corpus"],
    "meta_harness.harness.tools": ["Tools"],
    "meta_harness.domains.custom": ["Case", "ToolError", "answer_of", "run_code", "CodeResult"],
    "meta_harness.domains.base": ["Domain"],
    "meta_harness.proposer.base": ["Proposer"],
}
# A column that means the same in this many views, or more, is explained once, at the top of the page.
_COMMON = 3
# Views that mostly serve other views. They get one line each.
_INTERMEDIATE = re.compile(
    "earlier_.*|stored_.*|carryover|rescoring|trial_totals|constraints|coverage|dataset_metrics|label_outcomes|metric_terms|pairs|parents"
    "|scored_ids|scored_samples|scorer_measures|standings|statuses|tallies|unscored_steps|versions"
)


def pages() -> dict[str, str]:
    """Each page's text, by file name."""
    parts = {"commands.md": _commands(), "settings.md": _settings(), "schema.md": _schema(), "api.md": _api()}
    return {name: "\n\n".join(filter(None, [_NOTICE, *blocks])) + "\n" for name, blocks in parts.items()}


def _commands() -> Iterator[str]:
    yield "# Commands"
    yield from _help(click.Context(cli, info_name="meta-harness", terminal_width=100, help_option_names=[]))


def _help(context: click.Context) -> Iterator[str]:
    # Each subcommand has a section of its own, so a group's list of them is left out.
    text = context.get_help().partition("\n\nCommands:")[0]
    yield f"```text\n{text.removeprefix('Usage: ')}\n```"
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if (command := group.get_command(context, name)) and not command.hidden:
                inner = click.Context(command, context, name)
                yield f"## {inner.command_path.partition(' ')[2]}"
                yield from _help(inner)


def _settings() -> Iterator[str]:
    yield "# Settings"
    yield f"The tables of `{CONFIG_NAME}`. Only `[task]` is required, and an unknown key is an error."
    yield "Each key is shown with its default, or else with its type."
    yield from _subtables(Config, "", {})


def _subtables(model: type[BaseModel], prefix: str, shown: dict[type[BaseModel], str]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        if section := _section_in(field.annotation):
            section.model_rebuild()
            origin = get_origin(field.annotation)
            path = f"{prefix}{name}.NAME" if origin is dict else f"{prefix}{name}"
            yield f"## `[[{path}]]`" if origin is tuple else f"## `[{path}]`"
            if shown.setdefault(section, path) != path:
                yield f"{_described(model).get(name, '')} Takes the keys of `[{shown[section]}]`.".strip()
                continue
            yield " ".join((section.__doc__ or "").split())
            keys = section.model_fields
            if wider := next(
                (other for other in shown if other is not section and issubclass(other, section)), None
            ):
                yield f"Takes these keys of `[{shown[wider]}]`: {', '.join(f'`{key}`' for key in keys)}."
                continue
            yield "\n".join(_setting(key, each, _described(section)[key]) for key, each in keys.items())
            yield from _subtables(section, f"{path}.", shown)


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


@cache
def _described(model: type[BaseModel]) -> dict[str, str]:
    """The docstring under each field. Pydantic can read these too, but would at each command's start."""
    sections = [each for each in reversed(model.__mro__) if issubclass(each, Section)]
    bodies = [ast.parse(inspect.getsource(each)).body[0].body for each in sections]
    return {
        field.target.id: " ".join(after.value.value.split())
        for body in bodies
        for field, after in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _setting(key: str, field: FieldInfo, description: str) -> str:
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    has_default = default is not None and not isinstance(default, BaseModel)
    takes = ["required"] if field.is_required() else []
    if not has_default or get_origin(field.annotation) is Literal:
        takes.append(_kind(field.annotation))
    bounds = {name: getattr(rule, name) for rule in field.metadata for name in _BOUNDS if hasattr(rule, name)}
    # That a count or an amount is positive goes without saying.
    takes += [f"{_BOUNDS[name]} {value:,}" for name, value in bounds.items() if name[0] == "l" or value > 1]
    shown = f"{key} = {json.dumps(default)}" if has_default else key
    remark = f" ({', '.join(takes)})" if takes else ""
    return f"- `{shown}`{remark}: {description}"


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


def _schema() -> Iterator[str]:
    yield "# SQL views"
    yield "What [SQL](sql.md) can query. Each entry says what one row is. `describe VIEW` gives the types."
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.csv").write_text("text,label\nfirst,a\nsecond,b\n")
        task = '[task]\nsearch = "rows.csv"\ninput = "text"\nlabel = "label"\nlabels = ["a", "b"]\n'
        Path(folder, CONFIG_NAME).write_text(task)
        with Workspace(folder).analysis() as analysis:
            views = analysis.rows(
                "select view_name, comment from duckdb_views() where not internal order by 1"
            )
            columns = analysis.rows(
                "from duckdb_columns() where database_name = 'catalog' order by column_index"
            )
    intermediate = [view for view in views if _INTERMEDIATE.fullmatch(view["view_name"])]
    views = [view for view in views if view not in intermediate]
    columns = [column for column in columns if not _INTERMEDIATE.fullmatch(column["table_name"])]
    meanings = Counter((column["column_name"], column["comment"]) for column in columns if column["comment"])
    common = {name: meaning for (name, meaning), n in reversed(meanings.most_common()) if n >= _COMMON}
    yield "## Common columns"
    yield "These mean the same in every view that does not say otherwise."
    yield _listed(dict(sorted(common.items())))
    for view in views:
        own = {
            row["column_name"]: row["comment"] for row in columns if row["table_name"] == view["view_name"]
        }
        yield f"## {view['view_name']}"
        yield view["comment"]
        yield _listed({name: "" if meaning == common.get(name) else meaning for name, meaning in own.items()})
    yield "## Intermediate views"
    yield "For their columns: `select column_name, comment from duckdb_columns() where table_name = 'VIEW'`."
    yield _listed({view["view_name"]: view["comment"] for view in intermediate})


def _api() -> Iterator[str]:
    yield "# Python API"
    yield "For examples, see [Python and notebooks](python.md) and [writing a harness](harness.md)."
    for module, names in _API.items():
        yield f"## `{module}`"
        for name in names:
            found = inspect.unwrap(pkgutil.resolve_name(f"{module}:{name}"))
            [node] = ast.parse(textwrap.dedent(inspect.getsource(found))).body
            if isinstance(node, ast.ClassDef):
                yield f"### {name}"
                yield _docstring(node)
                yield _listed(dict(_members(node)))
            else:
                yield f"### {name}"
                yield _listed(dict([_function(node, name)]))


def _members(owner: ast.ClassDef) -> Iterator[tuple[str, str]]:
    for node, following in pairwise([*owner.body, None]):
        match node:
            case ast.FunctionDef(name="__init__") if owner.name == "Workspace":
                yield _function(node, owner.name)
            case ast.FunctionDef(name="__call__"):
                yield _function(node, node.name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) if not name.startswith("_"):
                yield _function(node, name)
            case ast.AnnAssign(target=ast.Name(id=name)) if not name.startswith("_"):
                text = following.value if isinstance(following, ast.Expr) else None
                yield name, text.value if isinstance(text, ast.Constant) else ""


def _function(node: Any, name: str) -> tuple[str, str]:
    """The signature without its annotations, which an editor shows, and the docstring."""
    if any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list):
        return name, _docstring(node)
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments = ast.unparse(node.args).removeprefix("self").removeprefix("cls").removeprefix(", ")
    prefix = "async " if isinstance(node, ast.AsyncFunctionDef) else ""
    return f"{prefix}{name}({arguments})", _docstring(node)


def _docstring(node: Any) -> str:
    return " ".join((ast.get_docstring(node) or "").partition("\nArgs:")[0].split())


def _listed(meanings: dict[str, str]) -> str:
    """A line of the names that have no explanation, then a line for each of the others."""
    lines = [", ".join(f"`{name}`" for name, meaning in meanings.items() if not meaning)]
    lines += [f"`{name}`: {' '.join(meaning.split())}" for name, meaning in meanings.items() if meaning]
    return "\n".join(f"- {line}" for line in lines if line)


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
