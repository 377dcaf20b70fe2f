"""Gets the app for a temporary copy of a workspace, on a machine that does not have it."""

import shutil
import subprocess
from pathlib import Path

from meta_harness.analysis.lookup import stored_trees
from meta_harness.core.observer import Observer
from meta_harness.errors import InputError, MetaHarnessError
from meta_harness.evaluation.project import Project
from meta_harness.inputs.git import Git
from meta_harness.records import BASELINE, Tree


class CloneError(MetaHarnessError):
    """git does not say whether the cause will pass."""


def fetch_app(project: Project, observer: Observer) -> None:
    """Clones `[app] repository`. Without one, takes the app as the last run stored it."""
    app, folder = project.config.app, project.layout.fetched_app
    if app is None:
        return
    if app.repository:
        observer.note(f"The app is commit {_clone(app.repository, folder)} of {app.repository}.")
    elif _came_along(project):
        return
    else:
        tree = stored_baseline(project)
        if tree is None:
            raise InputError(
                "This machine cannot get the app. Where it is, run `eval baseline` or set `repository` "
                "under [app], and then `push`."
            )
        for path, file in tree.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(tree.read(path))
            (folder / path).chmod(0o755 if file.executable else 0o644)
        observer.note("The app is the stored `baseline`. To follow a branch, set `repository` under [app].")
    if app.command and (folder / "package-lock.json").exists():
        _install_node_modules(folder, observer)


def stored_baseline(project: Project) -> Tree | None:
    with project.analysis(register_edits=False) as analysis:
        rows = analysis.rows("from versions where is_current and candidate = ?", [BASELINE])
        if not rows:
            return None
        return stored_trees(analysis, project.layout).get(rows[0]["version"], rows[0]["source"])


def _came_along(project: Project) -> bool:
    """A prompt inside the workspace travels with it, and may be newer than the baseline."""
    app = project.config.app
    assert app
    prompt = (project.root / app.root / (app.prompt or "")).resolve()
    return prompt.is_relative_to(project.root) and prompt.is_file()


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
