"""The commands that show stored results. They start no server and wait for no running search."""

from __future__ import annotations

import codecs
import json
import sys
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import click

from meta_harness.errors import InputError, RequestError
from meta_harness.records import HARNESS_FILE, Tree

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation


_FILES_SHOWN = 40
_SHOWN = 20
_EXEMPLARS = 3

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.command()
@json_option
@click.pass_obj
def status(root: Path, as_json: bool) -> None:
    """Show the last run, the leaderboard, what is pending, and the spend."""
    from meta_harness.analysis.formatting import (
        SCORE_HEADERS,
        dollars,
        goal,
        run_text,
        score_cells,
        wear_text,
    )
    from meta_harness.cli.console import print_pass_k, print_table, say
    from meta_harness.core.text import counted
    from meta_harness.workspace import Workspace

    workspace = Workspace(root)
    totals = workspace.status()
    if as_json:
        click.echo(json.dumps(totals))
        return
    rows, set_aside = totals["candidates"], totals["set_aside"]
    unscored = [row for row in rows if row["status"] == "pending"]
    config = workspace.config
    say(f"{config.task.domain} with {config.model.name}; proposer {config.proposer.kind}", style="bold")
    for run in totals["runs"]:
        say(run_text(run), style="red" if run["state"] == "failed" else "")
    for batch in totals["open_batches"]:
        calls = f"{counted(batch['calls'], 'call')} to {batch['model']}"
        say(f"Open batch {batch['batch'] or '(no id yet)'}: {calls}, at most {dollars(batch['most_usd'])}.")
    if totals["live"]:
        say(f"Live: {totals['live']} (release {totals['release_id']})")
    if not rows:
        say("Nothing has been evaluated yet. Run `meta-harness search`.")
        _say_skipped(totals["skipped_tasks"])
        return
    scored = [row for row in rows if row["score"] is not None]
    say(f"Search split, {counted(totals['n'], 'sample')}; score is {config.metric_name()}")
    if leaders := [row for index, row in enumerate(scored) if index < _SHOWN or row["on_frontier"]]:
        say()
        cells = [[*score_cells(row), row["iteration"], _remark(row)] for row in leaders]
        print_table([*SCORE_HEADERS, "iteration", ""], cells)
    if sentence := goal(config.objective):
        say(f"\n{sentence}")
    print_pass_k(scored[:_SHOWN], config.search.repeats)
    if set_aside:
        say("\nSet aside, because they could not be scored (the view `set_aside` has all):")
    for row in set_aside[:_SHOWN]:
        reason = row["reason"].partition("\n")[0][:200]
        say(f"  {row['split']} sample {row['sample_id']}, under {row['candidate']}: {reason}")
    _say_skipped(totals["skipped_tasks"])
    if totals["upgraded"]:
        say(
            "\nAn earlier version of meta-harness scored this workspace, and this one runs and grades trials "
            "differently. Those trials are still stored, but do not count.\n"
            "`meta-harness search --iterations 0` scores the leaders again, from the call cache."
        )
    elif totals["changes"]:
        say(f"\nSince the earlier results, which the viewer still shows, {'; '.join(totals['changes'])}.")
    if waiting := [row["candidate"] for row in unscored if not row["reason"]]:
        say(f"\nNo score under the present source, data, model and image: {', '.join(waiting[:_SHOWN])}.")
        say("`search` evaluates them.")
    if left := [row["candidate"] for row in unscored if row["reason"]]:
        say(f"\nNot among the leaders when the data, model or objective changed: {', '.join(left[:_SHOWN])}.")
        say("`search` leaves them with no score; `eval NAME` scores one.")
    if dropped := [row for row in rows if row["status"] == "dropped"]:
        say("\nDropped (the view `drops` has all):")
    for row in dropped[:_SHOWN]:
        say(f"  {row['candidate']}" + (f": {row['reason']}" if row["reason"] else ""))
    counts = ", ".join(f"{n} {state}" for state, n in Counter(row["status"] for row in rows).items())
    say(f"\nIterations: {totals['iterations']}. Candidates: {counts}.")
    if totals["wear"]["mean_looks"]:
        say(wear_text(totals["wear"]))
    say(f"Spent in all: {dollars(totals['spent_usd'])} and {totals['spent_tokens']:,} tokens.")


def _say_skipped(rows: list[dict[str, Any]]) -> None:
    from meta_harness.cli.console import say

    if rows:
        say("\nSkipped, and in no score (the view `skipped_tasks` has all):")
    for row in rows[:_SHOWN]:
        say(f"  {row['split']} task {row['task']}: {row['reason']}")


def _remark(row: dict[str, Any]) -> str:
    if row["status"] != "evaluated":
        return str(row["status"])
    return ", ".join(["no worse"] * row["no_worse"] + ["frontier"] * row["on_frontier"])


@click.command()
@click.argument("name")
@click.option(
    "--source", "source_only", is_flag=True, help="Print only harness.py or the prompt, ready to save."
)
@click.option("--file", "path", metavar="PATH", help="Print only this file of the candidate, ready to save.")
@click.pass_obj
def show(root: Path, name: str, source_only: bool, path: str | None) -> None:
    """Show a candidate: hypothesis, metrics, failure groups, files and source."""
    from meta_harness.analysis.formatting import group_examples, interval, percent, result_line
    from meta_harness.analysis.lookup import family, find_candidate, parent_version, trees_by_version
    from meta_harness.cli.console import print_source, print_table, say
    from meta_harness.workspace import Workspace

    workspace = Workspace(root)
    with workspace.analysis() as analysis, analysis.snapshot("versions", "parents"):
        candidate = find_candidate(analysis, name)
        tree_of = trees_by_version(analysis, workspace.for_reading().layout)
        tree = tree_of(candidate["version"])
        app = workspace.config.app
        main_file = app.prompt and PurePosixPath(app.prompt).as_posix() if app else HARNESS_FILE
        if source_only or path:
            if not (path := path or main_file):
                raise InputError(
                    f"An app has no one source. `show {name} --file PATH` prints a file, and "
                    f"`export patch {name}` its changes."
                )
            _print_file(name, tree, path)
            return
        parent = tree_of(parent_version(analysis, candidate))
        # A constraint's `max_drop` is measured from the best seed.
        seeds = analysis.rows("from versions where is_current and origin = 'seed'")
        related = family([candidate, *seeds])
        with analysis.snapshot("trial_totals", "label_outcomes", candidate=related):
            say(result_line(analysis, name), style="bold")
            metrics = analysis.rows(
                "from metrics where candidate = ? and low is not null "
                "and (family <> 'label' or not contains(metric, ':'))",
                [name],
            )
            groups = analysis.rows("from failure_groups where candidate = ? limit ?", [name, _SHOWN])
    say(f"From: {candidate['origin']}, iteration {candidate['iteration']}, commit {candidate['commit'][:10]}")
    say(f"Hypothesis: {candidate['hypothesis']}\n")
    if metrics:
        shown = workspace.config.metric_name
        cells = [
            [row["split"], shown(row["metric"]), percent(row["value"]), interval(row)] for row in metrics
        ]
        print_table(["split", "metric", "value", "95% interval"], cells)
        say()
    if groups:
        names = [": ".join(filter(None, [g["cause"], g["signature"]])) for g in groups]
        cells = [[name, g["n"], group_examples(g, _EXEMPLARS)] for name, g in zip(names, groups, strict=True)]
        print_table(["failure", "trials", "samples to `trace`"], cells)
        say()
    if app or not tree.is_lone_harness:
        changes = {
            each: tree.describe_change(parent, each) for each in tree.differences(parent) if parent.files
        }
        paths = list(dict.fromkeys([*changes, *tree.files]))
        sizes = {each: file.size for each, file in tree.files.items()}
        cells = [[each, sizes.get(each), changes.get(each, "")] for each in paths[:_FILES_SHOWN]]
        print_table(["file", "bytes", "against its parent"], cells)
        more = f"{len(paths) - _FILES_SHOWN:,} more are in the SQL view `files`. " * (
            len(paths) > _FILES_SHOWN
        )
        say(f"{more}`show {name} --file PATH` prints one.\n")
    if main_file and main_file in tree.files:
        print_source(tree.text(main_file) or "", "text" if app else "python")


def _print_file(name: str, tree: Tree, path: str) -> None:
    from meta_harness.cli.console import printable

    if path not in tree.files:
        raise InputError(f"`{name}` has no file {path}. `show {name}` lists its files.")
    if not sys.stdout.isatty():
        click.echo(tree.read(path), nl=False)
    elif (text := tree.text(path)) is None:
        raise InputError(f"{path} is binary. Send the output to a file.")
    else:
        click.echo(printable(text), nl=False)


@click.command()
@click.argument("name")
@click.argument("other", required=False)
@click.pass_obj
def diff(root: Path, name: str, other: str | None) -> None:
    """Compare a candidate's files and behaviour with its parent's, or with OTHER's."""
    from meta_harness.analysis.lookup import family, find_candidate, trees_by_version
    from meta_harness.cli.console import print_source
    from meta_harness.proposer.diff import compare
    from meta_harness.workspace import Workspace

    workspace = Workspace(root)
    with workspace.analysis() as analysis, analysis.snapshot("versions", "parents"):
        named = [find_candidate(analysis, given) for given in (name, other) if given]
        try:
            with analysis.snapshot("stored_trials", candidate=family(named)):
                tree_of = trees_by_version(analysis, workspace.for_reading().layout)
                is_app = workspace.config.app is not None
                print_source(compare(analysis.rows, tree_of, name, other, is_app=is_app), "diff")
        except RequestError as error:
            raise InputError(str(error)) from None


@click.command()
@click.argument("name")
@click.argument("sample", required=False)
@click.option("--repeat", type=click.IntRange(min=0), default=0, help="Which attempt, from 0.")
@json_option
@click.pass_obj
def trace(root: Path, name: str, sample: str | None, repeat: int, as_json: bool) -> None:
    """Show one trial step by step.

    SAMPLE is an id, its start, or `learn`. Default: a sample that the candidate failed.
    """
    from meta_harness.analysis.lookup import find_trajectory
    from meta_harness.cli.console import say
    from meta_harness.workspace import Workspace

    with Workspace(root).analysis() as analysis:
        trial = find_trajectory(analysis, name, sample, repeat)
    if as_json:
        click.echo(json.dumps(trial))
        return
    say(f"{name} on {trial['split']} sample {trial['sample_id']}: {trial['status']}", style="bold")
    for field in ("input", "target", "prediction", "score", "error", "feedback"):
        if trial[field] not in (None, ""):
            say(f"{field}: {trial[field]}")
    for step in trial["steps"]:
        usage = f", {step['input_tokens']} + {step['output_tokens']} tokens" if step["input_tokens"] else ""
        cached = ", cached" if step["cached"] else ""
        say(
            f"\n{step['step']}. {step['kind']} ({step['duration_s']:.3f} s{usage}{cached})", style="bold cyan"
        )
        for field, style in (("input", "dim"), ("detail", "dim"), ("thinking", "dim"), ("output", "")):
            if step[field]:
                say(f"{field}: {step[field]}", style=style)


_TABLE_ROWS = 200
_FILE_FORMATS = ("json", "csv", "parquet")


@click.command()
@click.argument("query", required=False)
@click.option("-p", "pairs", metavar="KEY=VALUE", multiple=True, help="A parameter: `$KEY` in the query.")
@click.option("--list", "listing", is_flag=True, help="List the named queries and their parameters.")
@click.option(
    "--format",
    type=click.Choice(["table", *_FILE_FORMATS]),
    help="Default: the suffix of --output, or else a table of the first 200 rows.",
)
@click.option("--json", "as_json", is_flag=True, help="Short for --format json: a list of row objects.")
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Write this new file.")
@click.pass_obj
def sql(
    root: Path,
    query: str | None,
    pairs: tuple[str, ...],
    listing: bool,
    format: str | None,
    as_json: bool,
    output: Path | None,
) -> None:
    """Query the history. QUERY is DuckDB's SQL, or a name from --list. `show tables` lists the views."""
    from meta_harness.analysis.library import answer
    from meta_harness.workspace import Workspace

    if as_json and format not in (None, "json"):
        raise click.UsageError("Give either --json or --format.")
    format = _format("json" if as_json else format, output)
    if listing == (query is not None):
        raise click.UsageError("Give either a query or --list.")
    if query is None:
        _list(format, output)
        return
    parameters = _parameters(pairs)
    with Workspace(root).analysis() as analysis, answer(analysis, query, parameters) as relation:
        _emit(relation, format, output)


def _format(chosen: str | None, output: Path | None) -> str:
    from meta_harness.store.files import require_new

    if output is None:
        if chosen == "parquet" and sys.stdout.isatty():
            raise InputError("Parquet is not text. Give --output FILE.")
        return chosen or "table"
    require_new(output)
    chosen = chosen or output.suffix[1:].lower()
    if chosen not in _FILE_FORMATS:
        raise InputError(f"For {output}, give --format json, csv or parquet, or such a suffix.")
    return chosen


def _parameters(pairs: tuple[str, ...]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise InputError(f"`-p {wrong[0]}` has no value. Write `-p {wrong[0]}=VALUE`.")
    return dict(pair.split("=", 1) for pair in pairs)


def _list(format: str, output: Path | None) -> None:
    from meta_harness.analysis.library import library
    from meta_harness.core.resources import connect_duckdb

    rows = [
        {"name": each.name, "parameters": each.usage, "description": each.description}
        for each in library().values()
    ]
    with connect_duckdb() as connection:
        _emit(connection.sql("select unnest(?, recursive := true)", params=[rows]), format, output)


def _emit(relation: DuckDBPyRelation | None, format: str, output: Path | None) -> None:
    from meta_harness.analysis.library import WRITERS
    from meta_harness.store.files import atomic

    if output:
        with atomic(output) as temporary, temporary.open("wb") as file:
            # Without this mark Excel reads a CSV file in the system's code page.
            file.write(codecs.BOM_UTF8 if format == "csv" else b"")
            WRITERS[format](relation, file)
    elif format != "table":
        WRITERS[format](relation, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    elif relation is not None:
        from meta_harness.cli.console import print_table, say

        rows = relation.limit(_TABLE_ROWS + 1).fetchall()
        print_table(relation.columns, rows[:_TABLE_ROWS], cut=True)
        if rows[_TABLE_ROWS:]:
            say(f"These are the first {_TABLE_ROWS} rows; --json prints them all.", stderr=True)
