"""The commands for being the proposer by hand."""

from pathlib import Path

import click

from meta_harness.cli import bench
from meta_harness.errors import MetaHarnessError


@click.group(invoke_without_command=True, commands=[bench.sql, bench.check, bench.try_draft, bench.diff])
@click.pass_context
def brief(context: click.Context) -> None:
    """Be the proposer: evaluate what is pending, render the view and print its findings.

    The subcommands are the tools that an agent gets. They show only what the view does.
    """
    if context.invoked_subcommand:
        return
    from meta_harness import search
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.evaluation.run import Run
    from meta_harness.proposer.iteration import analyze
    from meta_harness.workspace import Workspace

    with Run(Workspace(context.obj), TerminalObserver()) as run:
        for name in search.pending(run):
            search.evaluate_candidate(run, name)
        say(analyze(run))
        say(
            f"Work in {run.workspace.view_path}: read INSTRUCTIONS.md and notes.md, then write\n"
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
    from meta_harness import search
    from meta_harness.cli.console import TerminalObserver, say
    from meta_harness.evaluation.run import Run
    from meta_harness.proposer import iteration
    from meta_harness.workspace import Workspace

    with Run(Workspace(root), TerminalObserver()) as run:
        # This registers the seeds, which proposals name as parents.
        search.pending(run)
        run.budget.begin_iteration(iteration.next_iteration(run))
        result = iteration.submit(run)
        for name, reason in result.rejected.items():
            say(f"{name}: rejected. {reason}")
        for name in result.candidates:
            say(f"{name}: accepted.")
        for name in search.pending(run) if evaluate and result.candidates else ():
            search.evaluate_candidate(run, name)
        iteration.analyze(run)
    if result.rejected:
        raise MetaHarnessError(
            f"{len(result.rejected)} rejected. The source of each is kept in the view's candidates/ folder."
            if run.config.proposer.history
            else f"{len(result.rejected)} rejected. `meta-harness show NAME` prints the source of each."
        )
