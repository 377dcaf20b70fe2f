"""The `command` proposer: any program on the host, confined to the view."""

from __future__ import annotations

import os
import time
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from meta_harness.errors import InputError, ProposerError
from meta_harness.proposer import instructions
from meta_harness.proposer.feedback import needs_repair, repair_request
from meta_harness.proposer.tools.capture import capture
from meta_harness.proposer.tools.files import write_file
from meta_harness.proposer.transcript import tool_step
from meta_harness.records import Step
from meta_harness.sandbox.base import Command

if TYPE_CHECKING:
    from meta_harness.core.config import Config
    from meta_harness.proposer.workbench import Workbench

FEEDBACK = PurePosixPath("FEEDBACK.md")
MAX_OUTPUT_BYTES = 2_000_000
# Replacing a value such as `1` would garble the output and hide nothing.
_SHORTEST_SECRET = 4
# The host's /proc leads to every process's variables and files.
_ALWAYS_HIDDEN = (Path("/proc"),)


def prepare(config: Config) -> None:
    """Raises InputError if a variable that the command needs is not set."""
    if unset := [name for name in config.proposer.env if name not in os.environ]:
        raise InputError(
            f"proposer.env names {', '.join(unset)}, which your environment lacks. Set or remove it."
        )


async def propose(bench: Workbench) -> None:
    """Runs the command, and again for each repair.

    Raises InputError for a wrong grant, and ProposerError if the command fails or proposes nothing.
    """
    prepare(bench.config)
    settings = bench.config.proposer
    command = Command(
        settings.command,
        cwd=bench.view,
        env={name: os.environ[name] for name in settings.env},
        readable=_granted(bench, "read", settings.read),
        writable=(bench.view, *_granted(bench, "write", settings.write)),
        network=True,
    )
    deadline = time.monotonic() + settings.allowed_s(bench.budget.remaining_s())
    brief = prompt = instructions.render(bench.config, bench.root, bench.domain)
    for repairs_left in range(settings.repairs, -1, -1):
        await _run(bench, command, prompt, deadline - time.monotonic())
        if not repairs_left or not needs_repair(problems := await bench.check()):
            break
        feedback = repair_request(problems)
        try:
            write_file(bench.view, FEEDBACK, feedback.encode(errors="replace"))
        except OSError as error:
            raise ProposerError(f"{FEEDBACK} cannot be written in the view: {error.strerror}.") from None
        prompt = f"{brief}\n# Feedback on your last run\n\n{feedback}\n"
    if not any(bench.view.glob("proposals/*")):
        raise ProposerError("The command wrote nothing under proposals/. Its output is in the transcript.")


def _granted(bench: Workbench, setting: str, names: tuple[str, ...]) -> tuple[Path, ...]:
    hidden = [path.resolve() for path in (bench.root, *bench.hidden, *_ALWAYS_HIDDEN)]
    granted = []
    for name in names:
        path = Path(os.path.abspath(bench.root / os.path.expanduser(name)))
        if not os.path.exists(path):
            raise InputError(f"proposer.{setting} names {path}, which does not exist. Create or remove it.")
        real = path.resolve()
        for secret in hidden:
            if secret.is_relative_to(real) or real.is_relative_to(secret):
                raise InputError(
                    f"proposer.{setting} names {path}, which would expose {secret} to the proposer. "
                    "Keep the command's files in a folder apart from the workspace and the data."
                )
        granted += [real, path]
    return tuple(dict.fromkeys(granted))


async def _run(bench: Workbench, command: Command, prompt: str, timeout_s: float) -> None:
    bench.record(Step("prompt", prompt))
    secrets = {name: value for name, value in command.env.items() if len(value) >= _SHORTEST_SECRET}
    started = time.monotonic()
    result = await capture(
        bench.host_sandbox, command, prompt, timeout_s=timeout_s, limit=MAX_OUTPUT_BYTES, secrets=secrets
    )
    status, took_s = result.exit_status, time.monotonic() - started
    bench.record(
        tool_step("command", command.argv, result.stdout, took_s, is_error=status != 0, exit_status=status)
    )
    if result.stderr:
        bench.record(Step("stderr", output=result.stderr))
    if status:
        last_words = (result.stderr or result.stdout).strip()[-1000:]
        raise ProposerError(f"The proposer's command ended with status {status}. {last_words}".strip())
    if status is None:
        bench.budget.check_time()
        raise ProposerError("The proposer's command was stopped at proposer.timeout_s. Raise that cap.")
