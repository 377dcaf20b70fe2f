"""What an app runs on: an interpreter, and its dependencies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from meta_harness.core.config.task import AppConfig
from meta_harness.core.observer import Observer
from meta_harness.records import Tree
from meta_harness.sandbox import Sandbox


@dataclass(frozen=True)
class Environment:
    python: tuple[str, ...]
    """The command that starts the app's interpreter in the sandbox."""
    host_python: str
    """The interpreter of the sandbox's supervisor, 3.11 or later."""
    can_fork: bool = True
    """Whether that is the app's too."""
    packages: tuple[Path, ...] = ()
    """Folders of installed packages."""
    links: Mapping[str, Path] = field(default_factory=dict)
    """What is linked into the app's folder, such as `node_modules`."""
    readable: tuple[Path, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


def open_environment(
    app: AppConfig, workspace: Path, tree: Tree, sandbox: Sandbox, observer: Observer
) -> Environment:
    """Blocks while dependencies are installed."""
    return Environment((sandbox.python, "-B"), sandbox.python)
