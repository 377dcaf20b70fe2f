"""Gets the app for a temporary copy of a workspace, on a machine that does not have it."""

import shutil
import subprocess
from pathlib import Path

from meta_harness.core.observer import Observer
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.evaluation.project import Project
from meta_harness.inputs.app import app_root
from meta_harness.inputs.git import Git


class CloneError(MetaHarnessError):
    """git does not say whether the cause will pass."""


def fetch_app(project: Project, observer: Observer) -> None:
    """Clones `[app] repository`, which takes the place of the app as it was last pushed."""
    if (app := project.config.app) is None:
        return
    if app.repository:
        commit = _clone(app.repository, project.layout.fetched_app)
        observer.note(f"The app is commit {commit} of {app.repository}.")
    folder = app_root(app, project.root)
    is_copy = folder.is_relative_to(project.root)
    if not (is_copy or (Path(app.root).expanduser().is_absolute() and folder.is_dir())):
        raise InputError(
            "The remote lacks the app. Where the app is, `push` without --store-only, or set `repository` "
            "under [app] and push."
        )
    if is_copy and app.command and (folder / "package-lock.json").exists():
        _install_node_modules(folder, observer)


def _clone(repository: str, folder: Path) -> str:
    """With this machine's own login to the host. Returns the commit."""
    url, _, branch = repository.partition("#")
    branch, _, below = branch.partition(":")
    clone = folder.with_name("repository")
    shutil.rmtree(clone, ignore_errors=True)
    options = ["--quiet", "--depth=1", "--recurse-submodules", *[f"--branch={branch}"] * bool(branch)]
    done = Git(folder.parent).attempt("clone", *options, "--", url, str(clone), GIT_TERMINAL_PROMPT="0")
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise CloneError(f"Cannot clone {url}. Give git a login here, or mend `[app] repository`.\n{reason}")
    commit, root = Git(clone).line("rev-parse", "--short", "HEAD"), (clone / below).resolve()
    if not (root.is_dir() and root.is_relative_to(clone)):
        raise InputError(f"{url} has no folder {below}. Mend `[app] repository`.")
    root.rename(folder)
    return commit


def _install_node_modules(folder: Path, observer: Observer) -> None:
    """No package's script is run, since this is outside the sandbox."""
    if not (npm := shutil.which("npm")):
        raise InputError("The app has a package-lock.json, and this machine has no `npm`. Install Node.js.")
    observer.note("Installing the app's dependencies from package-lock.json.")
    command = [npm, "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise MetaHarnessError(f"`npm ci` failed for the app:\n{done.stderr.strip()[-2000:]}")
