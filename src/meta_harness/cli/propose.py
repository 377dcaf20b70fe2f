"""The commands for being the proposer by hand."""

from pathlib import Path

import click

from meta_harness.cli import brief_tools
from meta_harness.errors import MetaHarnessError


@click.group(
    invoke_without_command=True,
    commands=[brief_tools.sql, brief_tools.check, brief_tools.try_draft, brief_tools.diff],
)
@click.pass_context
def brief(context: click.Context) -> None:
    """Be the proposer: evaluate what is pending, render the view and print its findings.

    The subcommands are the tools that an agent gets. They show only what the view does.
    """
    if context.invoked_subcommand:
        return
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.workspace import Workspace

    with Workspace(context.obj, TerminalObserver()).open() as search:
        search.evaluate_pending()
        say(search.analyze().summary)
        say(
            f"Work in {search.project.layout.view}: read INSTRUCTIONS.md and notes.md, then write\n"
            "proposals/NAME/harness.py and proposals/NAME/proposal.json, with `parent` and `hypothesis`.\n"
            "Tools: `meta-harness brief sql|try|check|diff`. When done: `meta-harness submit`."
        )


@click.command()
@click.option(
    "--evaluate/--no-evaluate", default=True, help="Score the accepted ones now, or leave them pending."
)
@click.pass_obj
def submit(root: Path, evaluate: bool) -> None:
    """Check the view's proposals, store them as one iteration, and score them.

    One that fails a check is stored as rejected, so run `brief check` first. Exits 1 if any was.
    """
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.proposer import iteration
    from meta_harness.workspace import Workspace

    with Workspace(root, TerminalObserver()).open() as search:
        # This registers the seeds, which proposals name as parents.
        search.pending()
        search.budget.begin_iteration(iteration.next_iteration(search.results))
        result = search.loop.wait(iteration.submit(search.evaluator))
        for name, reason in result.rejected.items():
            say(f"{name}: rejected. {reason}")
        for name in result.candidates:
            say(f"{name}: accepted.")
        for name in search.pending() if evaluate and result.candidates else ():
            search.evaluate(name)
        search.analyze()
    if result.rejected:
        raise MetaHarnessError(
            f"{len(result.rejected)} rejected. The source of each is kept in the view's candidates/ folder."
            if search.project.config.proposer.history
            else f"{len(result.rejected)} rejected. `meta-harness show NAME` prints the source of each."
        )
