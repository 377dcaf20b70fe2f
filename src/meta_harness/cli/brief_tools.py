"""The subcommands of `brief`: an agent's tools, for a person."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meta_harness.errors import InputError, MetaHarnessError, RequestError

if TYPE_CHECKING:
    from meta_harness.proposer.workbench import Workbench
    from meta_harness.search import Search


def _use(root: Path, tool: str, arguments: dict[str, Any], call: Callable[[Search, Workbench], str]) -> None:
    """Prints the tool's answer, and stores the call as part of the next iteration's transcript."""
    from meta_harness.cli.console import say
    from meta_harness.proposer.iteration import open_workbench
    from meta_harness.proposer.transcript import tool_step
    from meta_harness.workspace import Workspace

    with Workspace(root).open() as search:
        bench = open_workbench(search.evaluator)
        search.budget.begin_iteration(bench.iteration)
        try:
            answer = call(search, bench)
        except RequestError as error:
            raise InputError(str(error)) from None
        bench.record(tool_step(tool, arguments, answer))
        bench.transcript.flush()
        say(answer)


@click.command()
@click.argument("query")
@click.pass_obj
def sql(root: Path, query: str) -> None:
    """Query the view's tables. `SHOW TABLES` lists them."""
    from meta_harness.proposer.tools.sql import query_view

    _use(root, "sql", {"query": query}, lambda search, bench: search.loop.wait(query_view(bench.view, query)))


@click.command("try")
@click.argument("name")
@click.argument("samples", metavar="SAMPLE...", nargs=-1, required=True)
@click.pass_obj
def try_draft(root: Path, name: str, samples: tuple[str, ...]) -> None:
    """Run proposals/NAME on a few search samples, and print their traces."""
    arguments = {"name": name, "sample_ids": samples}
    _use(root, "try", arguments, lambda search, bench: search.loop.wait(bench.try_draft(name, samples)))


@click.command()
@click.argument("name")
@click.argument("other", required=False)
@click.pass_obj
def diff(root: Path, name: str, other: str | None) -> None:
    """Compare a candidate or a draft with its parent, or with OTHER."""
    _use(root, "diff", {"candidate": name, "other": other}, lambda _, bench: bench.diff(name, other))


@click.command()
@click.pass_obj
def check(root: Path) -> None:
    """Run the checks on the proposals, and store none. Exits 1 if any needs repair."""
    from meta_harness.proposer.feedback import describe, needs_repair

    problems: dict[str, list[str]] = {}

    def call(search: Search, bench: Workbench) -> str:
        problems.update(search.loop.wait(bench.check()))
        return describe(problems)

    _use(root, "check", {}, call)
    if needs_repair(problems):
        raise MetaHarnessError("The proposals are not ready to submit.")
