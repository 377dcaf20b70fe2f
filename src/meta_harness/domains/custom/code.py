"""`run_code`, which a workspace's own scorer calls to run a candidate's output in the sandbox."""

import asyncio
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from meta_harness.errors import SandboxError
from meta_harness.records import check_path

if TYPE_CHECKING:
    from meta_harness.core.config import Config
    from meta_harness.core.config.search import SandboxConfig
    from meta_harness.runtime.code import CodeRunner


@dataclass(frozen=True)
class CodeResult:
    """How a program ended."""

    status: Literal["ok", "error", "timeout", "oom", "output_limit"]
    """`ok` is an exit code of 0, which the program can choose: compare what it printed."""
    exit_code: int | None = None
    """Negative for a signal."""
    stdout: str = ""
    stderr: str = ""


def run_code(
    program: str | Sequence[str],
    *,
    stdin: str = "",
    files: Mapping[str, str] | None = None,
    timeout_s: int | None = None,
) -> CodeResult:
    """Runs Python source, or a command such as `["node", "main.js"]`, in a new folder in the sandbox.

    `files` are texts by their paths in that folder. `timeout_s` is processor time, and defaults to
    `[custom] code_timeout_s`. If the sandbox fails, the sample is not scored, even if the scorer goes on.
    """
    files = dict(files or {})
    for path in files:
        check_path(path)
    if isinstance(program, str):
        files["main.py"], program = program, ["python", "main.py"]
    if not program or (timeout_s is not None and (type(timeout_s) is not int or timeout_s < 1)):
        raise ValueError("run_code needs a program, and its `timeout_s` is a whole number of seconds")
    return CodeResult(**SANDBOX.run({"command": list(program), "files": files, "stdin": stdin}, timeout_s))


def code_sandbox(config: "Config") -> "SandboxConfig":
    """The candidates' kind of sandbox, with the memory that their output may use."""
    return config.sandbox.model_copy(update={"memory_mb": config.custom.code_memory_mb})


class ScorerSandbox:
    """This process's sandbox. It starts at first use, and ends when the process does."""

    def __init__(self) -> None:
        self.failure: str | None = None
        """Set when it fails, for the worker to report."""
        self._lock = threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, CodeRunner] | None = None
        self.configure({}, [], None)

    def configure(self, sandbox: dict[str, Any], hidden: list[str], timeout_s: int | None) -> None:
        """What is left out takes the default of `[custom]`."""
        self._settings, self._timeout_s = sandbox, timeout_s
        self._root, self._hidden = Path.cwd(), list(map(Path, hidden))

    def run(self, arguments: dict[str, Any], timeout_s: int | None) -> dict[str, Any]:
        from meta_harness.core.config.search import SandboxConfig
        from meta_harness.core.config.task import CustomConfig
        from meta_harness.runtime.code import CodeRunner

        defaults = CustomConfig()
        with self._lock:
            if self._running is None:
                # A loop of its own serves plain and async scorers, and their threads, alike.
                loop = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, daemon=True).start()
                config = SandboxConfig.model_validate({"memory_mb": defaults.code_memory_mb} | self._settings)
                self._running = loop, CodeRunner(config, self._root, [self._root, *self._hidden], 1)
        loop, runner = self._running
        try:
            work = runner.run("program", arguments, timeout_s or self._timeout_s or defaults.code_timeout_s)
            return asyncio.run_coroutine_threadsafe(work, loop).result()
        except SandboxError as error:
            self.failure = str(error)
            raise


SANDBOX = ScorerSandbox()
