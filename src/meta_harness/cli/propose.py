"""The commands for being the proposer by hand."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meta_harness.errors import InputError, MetaHarnessError, RequestError
from meta_harness.proposer.tools.commands import COMMANDS

if TYPE_CHECKING:
    from meta_harness.proposer.context import ProposerContext
    from meta_harness.search import Search


@click.group(invoke_without_command=True)
@click.pass_context
def brief(context: click.Context) -> None:
    """Be the proposer: evaluate what is pending, fill the proposer's folder and print its findings.

    The subcommands are the tools that an agent gets. They show only what that folder does.
    """
    if context.invoked_subcommand:
        return
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.workspace import Workspace

    with Workspace(context.obj, TerminalObserver()).open(command="brief") as search:
        search.evaluate_pending()
        say(search.analyze().briefing())
        files = "app/" if search.project.config.app else "harness.py"
        say(
            f"Work in {search.project.layout.view}: read INSTRUCTIONS.md, then write\n"
            f"proposals/NAME/{files} and proposals/NAME/proposal.json, with `parent` and `hypothesis`.\n"
            "Tools: `meta-harness brief sql|bash|ask|try|run|cv|check|diff`. "
            "When done: `meta-harness submit`."
        )


def _tool(command: click.Command) -> click.Command:
    """One of an agent's tools, as a subcommand."""

    @click.pass_obj
    def run(root: Path, /, **arguments: Any) -> None:
        from meta_harness.cli.console import say
        from meta_harness.proposer.tools.toolbox import Toolbox

        with _context(root) as (search, context):
            say(search.loop.wait(Toolbox(context, by_hand=True).answer(str(command.name), arguments)))

    return click.Command(command.name, params=command.params, help=command.help, callback=run)


_SHELL = click.Command(
    "bash",
    params=[click.Argument(["command"], metavar="SCRIPT")],
    help="Run a script in the proposer's sandbox, where Python has the harness toolkit and NumPy.",
)
for _command in (*COMMANDS.values(), _SHELL):
    if _command.name != "check":
        brief.add_command(_tool(_command))


@brief.command()
@click.pass_obj
def check(root: Path) -> None:
    """Run the checks on the proposals, and store none. Exits 1 if any needs repair."""
    from meta_harness.cli.console import say
    from meta_harness.proposer.context import describe, needs_repair
    from meta_harness.proposer.transcript import tool_step

    with _context(root) as (search, context):
        problems = search.loop.wait(context.check())
        context.record(tool_step("check", {}, describe(problems)))
        say(describe(problems))
    if needs_repair(problems):
        raise MetaHarnessError("The proposals are not ready to submit.")


@click.command()
@click.option(
    "--evaluate/--no-evaluate", default=True, help="Score the accepted ones now, or leave them pending."
)
@click.pass_obj
def submit(root: Path, evaluate: bool) -> None:
    """Check the proposals in view/proposals/, store them as one iteration, and score them.

    One that fails a check is stored as rejected, so run `brief check` first. Exits 1 if any was.
    """
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.proposer import iteration
    from meta_harness.workspace import Workspace

    with Workspace(root, TerminalObserver()).open(command="submit") as search:
        # This registers the seeds, which proposals name as parents.
        search.pending()
        search.budget.begin_iteration(iteration.next_iteration(search.results))
        result = search.loop.wait(iteration.submit(search.evaluator))
        for name, reason in result.rejected.items():
            say(f"{name}: rejected. {reason}")
        for name in result.candidates:
            say(f"{name}: accepted.")
        for step in (search.pending, search.merge) if evaluate and result.candidates else ():
            for names in search.groups(step()):
                search.evaluate(*names)
        search.analyze()
    if result.rejected:
        raise MetaHarnessError(
            f"{len(result.rejected)} rejected. The source of each is kept in view/candidates/."
            if search.project.config.proposer.history
            else f"{len(result.rejected)} rejected. `meta-harness show NAME` prints the source of each."
        )


@contextmanager
def _context(root: Path) -> Iterator[tuple[Search, ProposerContext]]:
    """What is recorded in it becomes part of the next iteration's transcript."""
    from meta_harness.proposer.iteration import open_context
    from meta_harness.workspace import Workspace

    with Workspace(root).open(quick=True) as search:
        context = open_context(search.evaluator)
        search.budget.begin_iteration(context.iteration)
        try:
            yield search, context
        except RequestError as error:
            raise InputError(str(error)) from None
        finally:
            context.transcript.flush()
