"""The `meta-harness` command. Each command imports what it needs when it runs, so that it starts quickly."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

from meta_harness.cli import files, init, oracle, propose, release, remote, results, search, upkeep
from meta_harness.core.memory import share_allocators
from meta_harness.errors import InputError, MetaHarnessError


class _Commands(click.Group):
    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        # Click would cut each summary in the list of commands at the edge of the terminal. These wrap.
        for each in (cmd, *getattr(cmd, "commands", {}).values()):
            each.short_help = each.get_short_help_str(limit=200)
        super().add_command(cmd, name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            raise MetaHarnessError("Interrupted. Finished work is kept, and is not done again.") from None
        except BrokenPipeError:
            raise  # Click ends quietly when the reader of our output has left.
        except OSError as error:
            raise MetaHarnessError(str(error)) from error


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.option(
    "-C",
    "root",
    type=click.Path(path_type=Path),
    default=".",
    metavar="DIR",
    help="The workspace. Default: here.",
)
@click.version_option(package_name="meta-harness-flows")
@click.pass_context
def cli(context: click.Context, root: Path) -> None:
    """Improves the code around a frozen language model. Start with `meta-harness demo`.

    Exit status: 0 done, 1 failed or incomplete, 2 bad input or usage.
    """
    try:
        Path.cwd()
    except FileNotFoundError:
        raise InputError("The current folder no longer exists. Change to another.") from None
    context.obj = root


for module in (init, search, release, results, oracle, upkeep, remote):
    for member in vars(module).values():
        if isinstance(member, click.Command):
            cli.add_command(member)
# These modules also hold subcommands, whose names must not replace a command's.
for command in (files.report, files.export, files.import_, files.skill, propose.brief, propose.submit):
    cli.add_command(command)


def main() -> None:
    # Ending by an exception lets each sandbox close and each buffer be written.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    # Pydantic would search every installed package for plug-ins, and import them.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # NumPy starts a thread for each core, which spins for 2**N cycles before it sleeps. The default is 28.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    share_allocators()
    # At the default of 700 objects, collecting slows evaluations. The first collection waits longer still,
    # since loading the libraries makes some 150,000 objects and next to no garbage.
    gc.set_threshold(250_000)
    gc.callbacks.append(lambda *_: gc.set_threshold(50_000))
    try:
        cli(prog_name="meta-harness")
    except MetaHarnessError as error:
        from meta_harness.cli.console import say

        say(f"Error: {error}", style="red", stderr=True)
        sys.exit(error.exit_status)
    finally:
        gc.freeze()  # Skips the garbage collection at exit, which would visit every object.
